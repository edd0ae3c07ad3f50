"""The firmware 0.6 emulator with SDO access, for a rig that names an endpoint table.

Most endpoints only store the value that is written.
"""

import math
from enum import IntEnum

from twinrig.drivers.odrive.codec import command_of, push
from twinrig.drivers.odrive.emulator import FirmwareParameters, FirmwareState, power_on, run_firmware
from twinrig.drivers.odrive.endpoints import Endpoints
from twinrig.drivers.odrive.parameters import paths_of
from twinrig.drivers.odrive.protocol import PASSTHROUGH, SDO_READ, SDO_WRITE, Command
from twinrig.sdk import (
    Clock,
    FirmwareInputs,
    FirmwareOutputs,
    Frame,
    FrameClass,
    Queue,
    Values,
    block,
    frame_at,
    get_float32,
    get_unsigned,
    put_float32,
    put_integer,
    values_of,
)

_ID, _EFFECT, _BITS, _COLUMNS = range(4)
_CONFIRMS_WRITES_FROM = 11  # the x of 0.6.x


class Effect(IntEnum):
    """The effect of an endpoint in the emulator."""

    STORED = 0
    FORBIDDEN = 1
    BUS_VOLTAGE = 2
    TORQUE_CONSTANT = 3
    VELOCITY_LIMIT = 4
    CURRENT_LIMIT = 5
    CONTROL_MODE = 6
    INPUT_MODE = 7
    WATCHDOG_TIMEOUT = 8
    ENABLE_WATCHDOG = 9
    MOTOR_DIRECTION = 10
    BRAKE_RESISTOR = 11
    REGENERATION_LIMIT = 12


class _State(FirmwareState):
    watchdog_s: float
    has_watchdog: float


def table_of(endpoints: Endpoints) -> list[tuple[int, int, int]]:
    """Return a row for each endpoint: its id, its effect and its stored bits."""
    paths = paths_of("0.6", 0)._asdict()
    effects = {paths[effect.name.lower()]: effect for effect in Effect if effect.name.lower() in paths}
    effects |= dict.fromkeys(
        ("save_configuration", "erase_configuration", "axis0.config.can.node_id"), Effect.FORBIDDEN
    )
    return [(endpoint.id, effects.get(name, Effect.STORED), 0) for name, endpoint in endpoints.by_name.items()]


@block
def firmware(
    motor: FirmwareInputs,
    drive: FirmwareOutputs,
    params: FirmwareParameters,
    state: _State,
    clock: Clock,
    commands: Queue,
    replies: Queue,
    memory: Values,
) -> None:
    table = values_of(memory)
    if motor.booting:
        power_on(motor, drive, params, state, clock)
        state.has_watchdog = math.isfinite(params.watchdog_s)
        state.watchdog_s = params.watchdog_s if state.has_watchdog else 0.0
        for row in range(0, memory.count, _COLUMNS):
            table[row + _BITS] = PASSTHROUGH * (table[row + _EFFECT] == Effect.INPUT_MODE)
        return
    run_firmware(
        motor, drive, params, state, clock, commands, replies, state.watchdog_s if state.has_watchdog else math.inf
    )
    for index in range(commands.count):
        frame = frame_at(commands, index)
        if command_of(frame, params.node) != Command.RX_SDO or frame.length < 4:
            continue
        operation, number = get_unsigned(frame, 0, 1), get_unsigned(frame, 1, 2)
        for row in range(0, memory.count, _COLUMNS):
            if table[row + _ID] != number:
                continue
            if operation == SDO_WRITE:
                put_integer(frame, frame.length, 8 - frame.length, 0)
                table[row + _BITS] = get_unsigned(frame, 4, 4)
                _apply(frame, table[row + _EFFECT], drive, params, state)
            if operation == SDO_READ or (int(params.version_high) >> 16 & 0xFF) >= _CONFIRMS_WRITES_FROM:
                reply = push(replies, clock, params, Command.TX_SDO, 8, FrameClass.FEEDBACK)
                put_integer(reply, 1, 2, number)
                if operation == SDO_READ:
                    put_integer(reply, 4, 4, int(table[row + _BITS]))
                    _report(reply, table[row + _EFFECT], motor, drive, params, state)


def _apply(frame: Frame, effect: float, drive: FirmwareOutputs, params: FirmwareParameters, state: _State) -> None:
    if effect == Effect.FORBIDDEN:
        drive.forbidden_frames += 1
    elif effect == Effect.VELOCITY_LIMIT:
        drive.velocity_limit = get_float32(frame, 4) * math.tau
    elif effect == Effect.CURRENT_LIMIT:
        drive.torque_limit = get_float32(frame, 4) * params.torque_constant
    elif effect == Effect.CONTROL_MODE:
        drive.mode = get_unsigned(frame, 4, 1)
    elif effect == Effect.WATCHDOG_TIMEOUT:
        state.watchdog_s = get_float32(frame, 4)
    elif effect == Effect.ENABLE_WATCHDOG:
        state.has_watchdog = get_unsigned(frame, 4, 1) != 0
    elif effect == Effect.BRAKE_RESISTOR:
        state.brake_resistor = get_unsigned(frame, 4, 1) != 0
    elif effect == Effect.REGENERATION_LIMIT:
        state.regeneration_limit = -get_float32(frame, 4)


def _report(
    reply: Frame,
    effect: float,
    motor: FirmwareInputs,
    drive: FirmwareOutputs,
    params: FirmwareParameters,
    state: _State,
) -> None:
    if effect == Effect.BUS_VOLTAGE:
        put_float32(reply, 4, motor.bus_voltage)
    elif effect == Effect.TORQUE_CONSTANT:
        put_float32(reply, 4, params.torque_constant)
    elif effect == Effect.MOTOR_DIRECTION:
        put_float32(reply, 4, params.motor_direction)
    elif effect == Effect.VELOCITY_LIMIT:
        put_float32(reply, 4, drive.velocity_limit / math.tau)
    elif effect == Effect.CURRENT_LIMIT:
        put_float32(reply, 4, drive.torque_limit / params.torque_constant)
    elif effect == Effect.CONTROL_MODE:
        put_integer(reply, 4, 4, int(drive.mode))
    elif effect == Effect.WATCHDOG_TIMEOUT:
        put_float32(reply, 4, state.watchdog_s)
    elif effect == Effect.ENABLE_WATCHDOG:
        put_integer(reply, 4, 4, int(state.has_watchdog))
    elif effect == Effect.BRAKE_RESISTOR:
        put_integer(reply, 4, 4, int(state.brake_resistor))
    elif effect == Effect.REGENERATION_LIMIT:
        put_float32(reply, 4, -state.regeneration_limit)
