"""The emulated firmware of a RobStride motor. Where the manuals are silent, it does what is hardest for a host.

Every frame feeds the watchdog. A disabled motor keeps its last command, and neither takes nor answers a new one. The
torque limit does not apply in impedance mode.
"""

import math

from twinrig.drivers.impedance.emulator import FirmwareParameters, clear_command, power_up, put_motion, watchdog_s
from twinrig.drivers.impedance.signals import Impedance, MotorRanges, get_command
from twinrig.drivers.robstride.protocol import (
    ACCESS_FIELDS,
    COMMAND_FIELDS,
    EMULATOR_MARK,
    FEEDBACK_FIELDS,
    HEADER_FIELDS,
    HOST,
    IDENTITY_DESTINATION,
    VERSION_ANSWER,
    VERSION_REQUEST,
    DriveMode,
    Index,
    Kind,
    RunState,
    is_extended,
    is_permanent,
)
from twinrig.sdk import (
    Clock,
    DriveModel,
    ErrorKind,
    FirmwareInputs,
    FirmwareOutputs,
    Flag,
    Frame,
    FrameClass,
    Mode,
    Queue,
    Values,
    block,
    clamp,
    frame_at,
    get_raw,
    get_unsigned,
    is_booting,
    is_due,
    latch_errors,
    push_frame,
    put_integer,
    put_raw,
    put_value,
    values_of,
)

FIRST_INDEX, INDEX_COUNT = 0x7000, 0x30  # of the table of parameters, in which NaN marks one that does not exist
_OVERCURRENT_BIT, _TORQUE_CONSTANT = 2.0, 1.0


class _Parameters(FirmwareParameters, MotorRanges):
    version: float
    serial_high: float
    serial_low: float


class _State(DriveModel, Impedance):
    is_resuming: float  # 1 in the tick of an enable, while the kept command is here and not in force
    host: float = HOST
    reports: float


def _get(ram: Values, address: int) -> float:
    return values_of(ram)[address - FIRST_INDEX]


def _exists(ram: Values, address: int) -> bool:
    return 0 <= address - FIRST_INDEX < ram.count and not math.isnan(_get(ram, address))


def _whole_bytes(address: int) -> int:
    """Return the size of an integer parameter, or 0 for a float."""
    if address == Index.MODE or address == Index.POWER_UP_RANGE or address == Index.DAMPING_SWITCH:
        return 1
    return 2 if address == Index.REPORT_PERIOD else 4 if address == Index.TIMEOUT else 0


def _push(replies: Queue, clock: Clock, params: _Parameters, kind: int, host: float) -> Frame:
    identifier = kind << 24 | int(params.node) << 8 | int(host)
    frame = push_frame(replies, clock.now_ns, identifier, 8, FrameClass.FEEDBACK, params.axis)
    frame.flags = Flag.EXTENDED
    return frame


def _put_feedback(
    frame: Frame, motor: FirmwareInputs, drive: FirmwareOutputs, params: _Parameters, state: _State
) -> None:
    put_raw(frame, FEEDBACK_FIELDS.state, float(RunState.RUNNING if drive.enabled else RunState.RESET))
    put_raw(frame, FEEDBACK_FIELDS.faults, _OVERCURRENT_BIT if state.cause == ErrorKind.FAULT else 0.0)
    put_motion(frame, FEEDBACK_FIELDS, params, params, motor)
    put_value(frame, FEEDBACK_FIELDS.temperature, motor.temperature)


def _read(address: int, reply: Frame, motor: FirmwareInputs, ram: Values) -> None:
    put_raw(reply, ACCESS_FIELDS.address, float(address))
    if not _exists(ram, address):
        put_raw(reply, ACCESS_FIELDS.result, 1.0)
        return
    value = _get(ram, address)
    if address == Index.POSITION or address == Index.VELOCITY:
        value = motor.position if address == Index.POSITION else motor.velocity
    elif address == Index.CURRENT:
        value = motor.torque / _TORQUE_CONSTANT
    elif address == Index.BUS_VOLTAGE:
        value = motor.bus_voltage
        put_raw(reply, ACCESS_FIELDS.spare, float(EMULATOR_MARK))
    put_raw(reply, ACCESS_FIELDS.whole if _whole_bytes(address) else ACCESS_FIELDS.real, value)


def _write(frame: Frame, drive: FirmwareOutputs, ram: Values) -> None:
    address = int(get_raw(frame, ACCESS_FIELDS.address))
    size = _whole_bytes(address)
    value = float(get_unsigned(frame, 4, size)) if size else get_raw(frame, ACCESS_FIELDS.real)
    drive.forbidden_frames += address == Index.POWER_UP_RANGE or 0 <= address - Index.ZERO_OFFSET <= 2
    if _exists(ram, address) and math.isfinite(value):
        if address == Index.MODE and value != _get(ram, address):
            clear_command(drive)
        values_of(ram)[address - FIRST_INDEX] = value


def _follow_targets(drive: FirmwareOutputs, params: _Parameters, ram: Values) -> None:
    mode = _get(ram, Index.MODE)
    drive.mode, drive.torque_limit, drive.velocity_limit = Mode.IMPEDANCE, params.torque_range, params.velocity_range
    if mode != DriveMode.IMPEDANCE:
        drive.torque_limit = clamp(_get(ram, Index.TORQUE_LIMIT), 0.0, params.torque_range)
    if mode == DriveMode.VELOCITY:
        drive.mode, drive.velocity = Mode.VELOCITY, _get(ram, Index.VELOCITY_TARGET)
    elif mode == DriveMode.CURRENT:
        drive.mode, drive.torque = Mode.TORQUE, _get(ram, Index.CURRENT_TARGET) * _TORQUE_CONSTANT
    elif mode == DriveMode.PROFILE_POSITION or mode == DriveMode.CYCLIC_POSITION:
        speed = _get(ram, Index.SPEED_LIMIT if mode == DriveMode.CYCLIC_POSITION else Index.PROFILE_SPEED)
        drive.mode, drive.position = Mode.POSITION, _get(ram, Index.POSITION_TARGET)
        drive.velocity_limit = clamp(speed, 0.0, params.velocity_range)


def _copy_command(target: Impedance | FirmwareOutputs, source: Impedance | FirmwareOutputs) -> None:
    target.position, target.velocity, target.torque = source.position, source.velocity, source.torque
    target.kp, target.kd = source.kp, source.kd


def _execute(
    frame: Frame, motor: FirmwareInputs, drive: FirmwareOutputs, params: _Parameters, state: _State, ram: Values
) -> bool:
    """Carry out a request, and return whether feedback answers it."""
    kind = get_raw(frame, HEADER_FIELDS.kind)
    if kind == Kind.COMMAND:
        if drive.enabled and _get(ram, Index.MODE) == DriveMode.IMPEDANCE:
            get_command(frame, COMMAND_FIELDS, params, drive)
            state.is_resuming = 0.0
        return drive.enabled != 0.0
    if kind == Kind.ENABLE:
        # A command right behind the enable may fall into the next tick. The kept one must not act for all of this one.
        if not drive.enabled and not state.is_resuming:
            _copy_command(state, drive)
            clear_command(drive)
            state.is_resuming = 1.0
        drive.enabled = state.cause == ErrorKind.NONE
    elif kind == Kind.DISABLE:
        drive.enabled = 0.0
        if get_unsigned(frame, 0, 1) == 1 and not motor.injected_fault:
            state.cause = ErrorKind.NONE
    elif kind == Kind.WRITE:
        _write(frame, drive, ram)
    elif kind == Kind.REPORT:
        state.reports = get_unsigned(frame, 6, 1)
    elif kind == Kind.SET_ZERO and _get(ram, Index.MODE) != DriveMode.PROFILE_POSITION:
        drive.origin, drive.position = drive.origin + motor.position, 0.0
        values_of(ram)[Index.POSITION_TARGET - FIRST_INDEX] = 0.0
    else:
        return kind == Kind.SAVE
    return True


@block
def firmware(
    motor: FirmwareInputs,
    drive: FirmwareOutputs,
    params: _Parameters,
    state: _State,
    clock: Clock,
    commands: Queue,
    replies: Queue,
    ram: Values,
    stored: Values,
) -> None:
    if is_booting(motor, drive, state, clock):
        power_up(motor, drive, -math.pi if _get(stored, Index.POWER_UP_RANGE) else 0.0, ram, stored)
        state.reports = state.is_resuming = 0.0
        return
    if state.is_resuming:
        _copy_command(drive, state)
        state.is_resuming = 0.0
    latch_errors(motor, drive, state, clock, watchdog_s(params, _get(ram, Index.TIMEOUT)))
    if state.cause == ErrorKind.WATCHDOG:  # it only disables the motor
        state.cause = ErrorKind.NONE
    for index in range(commands.count):
        frame = frame_at(commands, index)
        if not is_extended(frame) or get_raw(frame, HEADER_FIELDS.destination) != params.node:
            continue
        kind, state.fed_s = get_raw(frame, HEADER_FIELDS.kind), clock.now_s
        drive.forbidden_frames += is_permanent(kind)
        if frame.length != 8:
            continue
        state.host = state.host if kind == Kind.COMMAND else get_raw(frame, HEADER_FIELDS.source)
        if kind == Kind.IDENTIFY:
            reply = _push(replies, clock, params, Kind.IDENTIFY, float(IDENTITY_DESTINATION))
            put_integer(reply, 0, 4, int(params.serial_low))
            put_integer(reply, 4, 4, int(params.serial_high))
        elif kind == Kind.READ:
            reply = _push(replies, clock, params, Kind.READ, state.host)
            _read(int(get_raw(frame, ACCESS_FIELDS.address)), reply, motor, ram)
        elif _execute(frame, motor, drive, params, state, ram):
            reply = _push(replies, clock, params, Kind.FEEDBACK, state.host)
            _put_feedback(reply, motor, drive, params, state)
            if kind == Kind.DISABLE and get_unsigned(frame, 0, 2) == VERSION_REQUEST:
                put_integer(reply, 0, 8, VERSION_ANSWER | int(params.version) << 24)
    _follow_targets(drive, params, ram)
    period_s = 0.005 * (1.0 + max(_get(ram, Index.REPORT_PERIOD), 1.0))
    if state.reports and is_due(period_s, clock.now_s - clock.dt_s, clock.now_s):
        _put_feedback(_push(replies, clock, params, Kind.REPORT, state.host), motor, drive, params, state)
