"""The emulated firmware of a Damiao motor. Its registers are a table, indexed by their addresses."""

import math

from twinrig.drivers.damiao.codec import MAX_RANGE, MIN_RANGE
from twinrig.drivers.damiao.protocol import (
    ACCESS_FIELDS,
    COMMAND_FIELDS,
    FEEDBACK_FIELDS,
    MODE_ID_STEP,
    NATIVE_FIELDS,
    REGISTER_ID,
    Address,
    DriveMode,
    Operation,
    Special,
    Status,
    hazards_of_access,
    is_standard,
    is_whole,
    special_of,
)
from twinrig.drivers.impedance.emulator import FirmwareParameters, clear_command, power_up, put_motion, watchdog_s
from twinrig.drivers.impedance.signals import MotorRanges, get_command
from twinrig.sdk import (
    Array,
    Clock,
    DriveModel,
    ErrorKind,
    FirmwareInputs,
    FirmwareOutputs,
    Frame,
    FrameClass,
    Hazard,
    Mode,
    Queue,
    Values,
    block,
    frame_at,
    get_raw,
    get_value,
    is_booting,
    latch_errors,
    push_frame,
    put_raw,
    put_value,
    values_of,
)

_FET_DEGC = 24.0


class _State(DriveModel, MotorRanges):
    kp_range: float = 500.0
    kd_range: float = 5.0


def _push_reply(replies: Queue, clock: Clock, params: FirmwareParameters, ram: Array[float]) -> Frame:
    return push_frame(replies, clock.now_ns, int(ram[Address.REPLY_ID]), 8, FrameClass.FEEDBACK, params.axis)


def _put_feedback(
    frame: Frame, motor: FirmwareInputs, drive: FirmwareOutputs, params: FirmwareParameters, state: _State
) -> None:
    status = drive.enabled
    if state.cause:
        status = float(Status.COMMUNICATION_LOST if state.cause == ErrorKind.WATCHDOG else Status.OVERCURRENT)
    put_raw(frame, FEEDBACK_FIELDS.status, status)
    put_raw(frame, FEEDBACK_FIELDS.node, params.node)
    put_motion(frame, FEEDBACK_FIELDS, state, params, motor)
    put_value(frame, FEEDBACK_FIELDS.fet_temperature, _FET_DEGC)
    put_value(frame, FEEDBACK_FIELDS.winding_temperature, motor.temperature)


def _write(frame: Frame, address: int, drive: FirmwareOutputs, ram: Array[float]) -> None:
    """Write a register. A refused write is answered with the old value."""
    value = get_raw(frame, ACCESS_FIELDS.whole if is_whole(address) else ACCESS_FIELDS.real)
    if address == Address.MODE:
        if DriveMode.IMPEDANCE <= value <= DriveMode.LIMITED_POSITION:
            ram[address] = value
            clear_command(drive)
    elif Address.POSITION_RANGE <= address <= Address.TORQUE_RANGE:
        drive.forbidden_frames += 1
        ram[address] = value if MIN_RANGE < value < MAX_RANGE else ram[address]
    elif math.isfinite(value) and (address == Address.TIMEOUT or not is_whole(address)):
        ram[address] = value


def _access(frame: Frame, reply: Frame, motor: FirmwareInputs, drive: FirmwareOutputs, ram: Array[float]) -> None:
    operation, address = get_raw(frame, ACCESS_FIELDS.operation), int(get_raw(frame, ACCESS_FIELDS.register))
    for index in range(4):
        reply.data[index] = frame.data[index]
    if operation == Operation.SAVE:
        reply.length = 4
        return
    if operation == Operation.WRITE:
        _write(frame, address, drive, ram)
    value = motor.position if address >= Address.POSITION else ram[address]
    put_raw(reply, ACCESS_FIELDS.whole if is_whole(address) else ACCESS_FIELDS.real, value)


def _follow(frame: Frame, mode: float, drive: FirmwareOutputs, state: _State) -> None:
    target = get_value(frame, NATIVE_FIELDS.target)
    drive.torque_limit, drive.velocity_limit = state.torque_range, state.velocity_range
    if mode == DriveMode.IMPEDANCE:
        drive.mode = Mode.IMPEDANCE
        get_command(frame, COMMAND_FIELDS, state, drive)
    elif mode == DriveMode.VELOCITY and math.isfinite(target):
        drive.mode, drive.velocity = Mode.VELOCITY, target
    elif math.isfinite(target):
        speed = get_value(frame, NATIVE_FIELDS.speed if mode == DriveMode.POSITION else NATIVE_FIELDS.coarse_speed)
        drive.mode, drive.position = Mode.POSITION, target
        drive.velocity_limit = abs(speed) if abs(speed) < state.velocity_range else state.velocity_range
        if mode == DriveMode.LIMITED_POSITION:
            drive.torque_limit *= min(get_raw(frame, NATIVE_FIELDS.share) / 10_000, 1.0)


def _command(frame: Frame, mode: float, motor: FirmwareInputs, drive: FirmwareOutputs, state: _State) -> None:
    special = special_of(frame)
    if special == Special.ENABLE:
        drive.enabled = state.cause == ErrorKind.NONE
    elif special == Special.SET_ZERO:
        drive.forbidden_frames += 1
        drive.origin += motor.position
    elif special:
        drive.enabled = 0.0
        if special == Special.CLEAR and not motor.injected_fault:
            state.cause = ErrorKind.NONE
        clear_command(drive)
    elif drive.enabled and frame.id // MODE_ID_STEP + 1 == mode:
        _follow(frame, mode, drive, state)


@block
def firmware(
    motor: FirmwareInputs,
    drive: FirmwareOutputs,
    params: FirmwareParameters,
    state: _State,
    clock: Clock,
    commands: Queue,
    replies: Queue,
    registers: Values,
    stored: Values,
) -> None:
    if is_booting(motor, drive, state, clock):
        power_up(motor, drive, -math.pi, registers, stored)
        return
    ram = values_of(registers)
    latch_errors(motor, drive, state, clock, watchdog_s(params, ram[Address.TIMEOUT]))
    if not drive.enabled:
        clear_command(drive)
    for index in range(commands.count):
        frame = frame_at(commands, index)
        state.position_range = ram[Address.POSITION_RANGE]
        state.velocity_range, state.torque_range = ram[Address.VELOCITY_RANGE], ram[Address.TORQUE_RANGE]
        if not is_standard(frame):
            continue
        if frame.id == REGISTER_ID:
            hazards = hazards_of_access(frame, params.node)
            drive.forbidden_frames += hazards & (Hazard.SAVE | Hazard.READDRESS) != 0
            if frame.length < 8 or get_raw(frame, ACCESS_FIELDS.node) != params.node or hazards == Hazard.UNKNOWN:
                continue
            if get_raw(frame, ACCESS_FIELDS.operation) == Operation.POLL:
                _put_feedback(_push_reply(replies, clock, params, ram), motor, drive, params, state)
            elif get_raw(frame, ACCESS_FIELDS.register) < registers.count:
                _access(frame, _push_reply(replies, clock, params, ram), motor, drive, ram)
        elif frame.id & 0xFF == params.node:
            state.fed_s = clock.now_s
            if frame.length == 8 or (frame.length >= 4 and frame.id // MODE_ID_STEP + 1 == DriveMode.VELOCITY):
                _command(frame, ram[Address.MODE], motor, drive, state)
            _put_feedback(_push_reply(replies, clock, params, ram), motor, drive, params, state)
