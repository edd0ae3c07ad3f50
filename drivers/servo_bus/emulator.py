"""What the emulated servos share: a control table in memory, and a position loop that drives the motor's voltage."""

import math
from collections.abc import Mapping

from pydantic import Field

from twinrig.drivers.servo_bus.codec import CENTRE_COUNT, RAD_PER_COUNT, Addressing
from twinrig.drivers.servo_bus.frames import ERROR, REPLY_DATA, TURN, Kind, address_in, kind_of, push_for
from twinrig.sdk import (
    Clock,
    ConfigError,
    DriveModel,
    EmulatorConfig,
    FirmwareInputs,
    FirmwareOutputs,
    Frame,
    FrameClass,
    Integer,
    Mode,
    Queue,
    Register,
    Values,
    clamp,
    suggest,
    values_of,
)

_SPEED_FILTER_S = 0.008


class ServoEmulatorConfig(EmulatorConfig):
    node: Integer | None = Field(
        default=None, ge=0, le=252, description="The emulated servo's id; by default, the rig's."
    )
    echo: bool = Field(default=False, description="Whether the emulated adapter returns all that the host sends.")
    table: dict[str, str] = Field(
        default={}, description="Items of the control table by name, where they differ from those that suit the rig."
    )

    has_own_loop = True
    factory_settings = {}


class FirmwareParameters(Addressing):
    stall_torque: float
    no_load_speed: float
    bytes_per_s: float


class ServoState(DriveModel):
    target: float  # the goal position behind the speed limit, in rad
    speed: float  # filtered, as the servo reports it
    duty: float


def table_bytes(registers: Mapping[str, Register], values: Mapping[str, float | str], size: int) -> list[int]:
    """Return a control table with these items. Raises ConfigError."""
    table = bytearray(size)
    for name, value in values.items():
        if name not in registers:
            raise ConfigError(f"is not in the control table. {suggest(name, registers)}", "emulator", "table", name)
        try:
            table[registers[name].address : registers[name].address + registers[name].size] = registers[name].pack(
                str(value)
            )
        except ValueError:
            raise ConfigError(f"is {value}, which that item cannot hold.", "emulator", "table", name) from None
    return list(table)


def get_item(table: Values, address: int, size: int) -> int:
    value = 0
    for index in range(size):
        value |= int(values_of(table)[address + index]) << 8 * index
    return value


def put_item(table: Values, address: int, size: int, value: int) -> None:
    for index in range(size):
        values_of(table)[address + index] = value >> 8 * index & 0xFF


def copy_items(target: Values, source: Values, start: int) -> None:
    for address in range(start, target.count):
        values_of(target)[address] = values_of(source)[address]


def covers(write: Frame, address: int) -> bool:
    return bool(address_in(write) <= address < address_in(write) + write.length - 1)


def store(write: Frame, table: Values) -> None:
    for index in range(1, write.length):
        values_of(table)[address_in(write) + index - 1] = write.data[index]


def push_reply(
    replies: Queue,
    clock: Clock,
    servo: FirmwareParameters,
    request: Frame,
    node: int,
    error: int,
    count: int,
    overhead_bytes: float,
) -> Frame:
    reply = push_for(replies, clock.now_ns, Kind.REPLY, address_in(request), node, REPLY_DATA + count)
    reply.data[ERROR], reply.data[TURN] = error, request.data[TURN] if kind_of(request) == Kind.READ else 0
    reply.role, reply.axis, reply.overhead_bytes = FrameClass.FEEDBACK, int(servo.axis), int(overhead_bytes)
    return reply


def fill_reply(reply: Frame, table: Values) -> None:
    for index in range(reply.length - REPLY_DATA):
        reply.data[REPLY_DATA + index] = int(values_of(table)[address_in(reply) + index])


def position_count(motor: FirmwareInputs) -> int:
    return round(motor.position / RAD_PER_COUNT) + CENTRE_COUNT


def filter_speed(motor: FirmwareInputs, state: ServoState, clock: Clock) -> None:
    if math.isfinite(motor.velocity):
        state.speed += (motor.velocity - state.speed) * (1.0 - math.exp(-clock.dt_s / _SPEED_FILTER_S))


def follow_position(
    motor: FirmwareInputs,
    drive: FirmwareOutputs,
    servo: FirmwareParameters,
    state: ServoState,
    duty_per_rad: float,
    max_duty: float,
) -> None:
    """Drive the voltage in proportion to the distance from `state.target`. Back-EMF is the only damping."""
    demand = duty_per_rad * (state.target - motor.position)
    state.duty = clamp(demand, -max_duty, max_duty)
    drive.mode, drive.position, drive.velocity = Mode.IMPEDANCE, state.target, 0.0
    drive.kp = servo.stall_torque * duty_per_rad if state.duty == demand and max_duty else 0.0
    drive.torque, drive.kd = (
        0.0 if drive.kp else servo.stall_torque * state.duty,
        servo.stall_torque / servo.no_load_speed,
    )
    drive.torque_limit = 2 * servo.stall_torque


def follow_speed(
    drive: FirmwareOutputs, servo: FirmwareParameters, state: ServoState, goal: float, max_duty: float
) -> None:
    """Run the speed loop with the torque that the duty limit leaves at this speed."""
    back_emf = state.speed / servo.no_load_speed * math.copysign(1.0, goal - state.speed)
    drive.mode, drive.velocity, drive.velocity_limit, drive.torque = Mode.VELOCITY, goal, servo.no_load_speed, 0.0
    drive.torque_limit = servo.stall_torque * max(max_duty - back_emf, 0.0)
    state.duty = clamp(goal / servo.no_load_speed, -max_duty, max_duty)
