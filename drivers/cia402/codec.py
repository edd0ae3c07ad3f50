"""Frame helpers that the host and the emulator share, and the decoders of commands and feedback."""

import math

from twinrig.drivers.cia402.modes import ACKNOWLEDGE, NEW_SETPOINT, OperationMode, is_relative_move, mode_of
from twinrig.drivers.cia402.objects import (
    EMCY_ID,
    FAULT_BIT,
    SDO_BYTES,
    CobId,
    Controlword,
    DriveState,
    ErrorCode,
    Nmt,
    NodeState,
    Obj,
    Sdo,
    command_of,
    drive_state_of,
)
from twinrig.drivers.cia402.pdo import CAN_ID, LENGTH, MODES, STRIDE, mapped_count, mapped_object
from twinrig.sdk import (
    NEVER,
    Clock,
    Disposition,
    ErrorKind,
    Feedback,
    Flag,
    Frame,
    FrameClass,
    Mode,
    Phase,
    Queue,
    Record,
    Sent,
    State,
    Values,
    block,
    clamp,
    frame_at,
    get_unsigned,
    push_frame,
    put_integer,
    stamp_of_pair,
    to_signed,
    values_of,
)

RAD_S_PER_RPM = math.tau / 60
# A one-value table, written by the feedback decoder and read by the encoder: the time of the last SDO response.
REPLY_TIME_TABLE = (NEVER,)

_CODE_WAIT_S = 0.05  # a statusword can show a fault before its error code arrives, and only the code shows a watchdog
_MODE_WAIT_S = 0.05
_POWERED = (DriveState.OPERATION_ENABLED, DriveState.QUICK_STOP_ACTIVE, DriveState.FAULT_REACTION_ACTIVE)
_UNPOWERED = tuple(int(state) for state in DriveState if state not in _POWERED)


class NodeParameters(Record):
    axis: float
    node: float


class TemperatureParameters(Record):
    temperature_key: float  # the vendor's temperature object, or 0
    temperature_step_degc: float


class Steps(Record):
    """The SI value of one count of each quantity."""

    position_step_rad: float
    velocity_step_rad_s: float
    vl_step_rad_s: float
    speed_limit_step_rad_s: float
    acceleration_step_rad_s2: float
    torque_step_nm: float
    current_step_a: float


class HostParameters(NodeParameters, TemperatureParameters, Steps):
    master_node: float
    uses_guarding: float
    is_observed: float  # 1 if the node may have been started before twinrig began to listen
    # The objects that hold the limits, or 0.
    limit_key: float
    speed_limit_key: float
    absent_limit: float  # what `Sent` shows for a limit that has no object
    # The mode of operation that serves each `Mode`.
    torque_operation: float
    velocity_operation: float
    position_operation: float


def operation_of(mode: float, params: HostParameters) -> int:
    """Return the mode of operation that the rig uses for a `Mode`."""
    if mode == Mode.POSITION:
        return int(params.position_operation)
    return int(params.velocity_operation if mode == Mode.VELOCITY else params.torque_operation)


def to_counts(value: float, step: float, bits: int) -> int:
    """Convert a value to a signed integer of `bits` bits, saturating. NaN becomes 0."""
    counts, half = value / step, float(1 << (bits - 1))
    return 0 if math.isnan(counts) else round(clamp(counts, -half, half - 1.0))


def unwrap(counts: int, previous: float) -> float:
    """Extend a 32-bit position to the value nearest to `previous`."""
    return previous + to_signed(counts - int(previous), 32)


def is_sdo(frame: Frame, base: int, node: float) -> bool:
    return bool(frame.id == base + int(node) and frame.length == SDO_BYTES and frame.flags == 0)


def is_nmt(frame: Frame, node: float) -> bool:
    """Whether the frame is an NMT command to this node, or to all."""
    return bool(frame.id == CobId.NMT and frame.length == 2 and (frame.data[1] == 0 or frame.data[1] == node))


def is_guard_request(frame: Frame, node: float) -> bool:
    return bool(frame.id == CobId.HEARTBEAT + int(node) and frame.flags == Flag.REMOTE)


def sdo_key(frame: Frame) -> int:
    return get_unsigned(frame, 1, 2) << 8 | get_unsigned(frame, 3, 1)


def expedited_size(frame: Frame, specifier: int) -> int:
    """Return the data size of an expedited SDO with this command specifier.

    The size is 4 if the frame does not indicate one, and 0 if it is any other kind of SDO.
    """
    command = get_unsigned(frame, 0, 1)
    if command & Sdo.SPECIFIER != specifier or not command & Sdo.EXPEDITED:
        return 0
    return 4 - (command >> 2 & 3) if command & Sdo.SIZE_INDICATED else 4


def fill_sdo(frame: Frame, specifier: int, key: int, size: int, value: int) -> None:
    """Write an SDO's header and its expedited value. With a `size` of 0 it carries no value."""
    put_integer(frame, 0, 1, specifier | ((4 - size) << 2 | Sdo.EXPEDITED | Sdo.SIZE_INDICATED if size else 0))
    put_integer(frame, 1, 2, key >> 8)
    put_integer(frame, 3, 1, key & 0xFF)
    put_integer(frame, 4, size, value)


def push(frames: Queue, clock: Clock, params: NodeParameters, can_id: int, length: int, role: int) -> Frame:
    return push_frame(frames, clock.now_ns, can_id, length, role, params.axis)


def find_pdo(layout: Values, frame: Frame, is_rpdo: bool) -> int:
    """Return the offset of the frame's row in the layout table, or -1 if it is not a complete, mapped PDO."""
    table = values_of(layout)
    for row in range(0, layout.count, STRIDE):
        if table[row + CAN_ID] == frame.id and (table[row + MODES] != 0.0) == is_rpdo:
            return row if frame.length >= table[row + LENGTH] and frame.flags == 0 else -1
    return -1


class _CommandState(Record):
    """The values last written to the drive's objects. Setpoints are in counts."""

    operation: float
    position: float
    interpolation_data: float
    velocity: float
    vl_velocity: float
    torque: float
    velocity_offset: float
    torque_offset: float
    word: float  # the controlword
    is_relative: float  # 1 once a relative move has started
    is_started: float = math.nan  # 1 after NMT start, and 0 after any other NMT command


def _record_write(key: int, value: int, params: HostParameters, state: _CommandState, sent: Sent) -> None:
    """Record a value that the host wrote to an object."""
    if key == Obj.CONTROLWORD:
        is_new = value & ~int(state.word) & NEW_SETPOINT != 0
        state.is_relative = is_relative_move(state.operation, value) and (is_new or state.is_relative != 0.0)
        state.word = value
    elif key == Obj.MODE:
        state.operation = value
    elif key == Obj.INTERPOLATION_DATA:
        state.interpolation_data = unwrap(value, state.interpolation_data)
    elif key == Obj.VL_TARGET_VELOCITY:
        state.vl_velocity = to_signed(value, 16)
    elif key == Obj.TARGET_POSITION:
        state.position = unwrap(value, state.position)
    elif key == Obj.TARGET_VELOCITY:
        state.velocity = to_signed(value, 32)
    elif key == Obj.VELOCITY_OFFSET:
        state.velocity_offset = to_signed(value, 32)
    elif key == Obj.TARGET_TORQUE:
        state.torque = to_signed(value, 16)
    elif key == Obj.TORQUE_OFFSET:
        state.torque_offset = to_signed(value, 16)
    elif key and key == params.limit_key:
        sent.torque_limit = value * params.torque_step_nm
    elif key and key == params.speed_limit_key:
        sent.velocity_limit = value * params.speed_limit_step_rad_s


def _update_setpoints(params: HostParameters, state: _CommandState, sent: Sent) -> None:
    """Select the targets of the current mode of operation. The end of a relative move is unknown."""
    is_started = params.is_observed if math.isnan(state.is_started) else state.is_started
    sent.mode = mode_of(state.operation) if is_started else 0.0
    # If the mode was set before twinrig began to listen, it is taken to be one of the rig's.
    is_interpolated = (state.operation or params.position_operation) == OperationMode.INTERPOLATED_POSITION
    is_vl = (state.operation or params.velocity_operation) == OperationMode.VL_VELOCITY
    position = state.interpolation_data if is_interpolated else state.position
    sent.position = math.nan if state.is_relative else position * params.position_step_rad
    velocity = state.velocity_offset if sent.mode == Mode.POSITION else state.velocity
    sent.velocity = state.vl_velocity * params.vl_step_rad_s if is_vl else velocity * params.velocity_step_rad_s
    sent.torque = (state.torque if sent.mode == Mode.TORQUE else state.torque_offset) * params.torque_step_nm


def _feeds_watchdog(frame: Frame, params: HostParameters) -> bool:
    if params.uses_guarding:
        return is_guard_request(frame, params.node)
    return bool(frame.id == CobId.HEARTBEAT + int(params.master_node))


@block
def decode_commands(
    _: Record, sent: Sent, params: HostParameters, state: _CommandState, clock: Clock, frames: Queue, layout: Values
) -> None:
    """Reconstruct the drive's command from the RPDOs, SDO downloads and NMT commands that were sent.

    `sent.mode` is NONE until this instance has started the node. The set-up starts it only once the PDO map is written,
    so the other blocks use PDOs only while `sent_mode` is set.
    """
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.disposition == Disposition.UNSENT:
            continue
        row = find_pdo(layout, frame, True)
        if row >= 0:
            for number in range(mapped_count(layout, row)):
                key, offset, size = mapped_object(layout, row, number)
                _record_write(key, get_unsigned(frame, offset, size), params, state, sent)
        elif _feeds_watchdog(frame, params):
            sent.fed_time = clock.now_s
        elif is_nmt(frame, params.node):
            state.is_started = frame.data[0] == Nmt.START
        elif is_sdo(frame, CobId.SDO_REQUEST, params.node) and clock.phase <= Phase.STOPPING:  # not the restoring
            size = expedited_size(frame, Sdo.DOWNLOAD)
            if size:
                _record_write(sdo_key(frame), get_unsigned(frame, 4, size), params, state, sent)
    _update_setpoints(params, state, sent)
    sent.torque_limit = sent.torque_limit if params.limit_key else params.absent_limit
    sent.velocity_limit = sent.velocity_limit if params.speed_limit_key else params.absent_limit
    if command_of(int(state.word)) != Controlword.QUICK_STOP:
        sent.enabled = command_of(int(state.word)) == Controlword.ENABLE


class _HostInputs(Record):
    sent_mode: float


class _FeedbackState(Record):
    status: float  # a DriveState
    code: float  # the current error code
    counts: float  # the unwrapped position
    mode_error: float
    acknowledge: float  # the statusword's bit 12
    operation: float  # the active mode of operation
    # When each value was last received.
    status_s: float = NEVER
    code_s: float = NEVER
    position_s: float = NEVER
    velocity_s: float = NEVER
    # When each condition began.
    faulted_s: float = math.inf
    wrong_mode_s: float = math.inf


@block
def decode_feedback(
    host: _HostInputs,
    drive: Feedback,
    params: HostParameters,
    state: _FeedbackState,
    clock: Clock,
    frames: Queue,
    layout: Values,
    reply_time: Values,
) -> None:
    """Decode TPDOs, SDO responses, EMCY frames and boot-up messages.

    `status_bits` is the active mode of operation, plus the statusword's acknowledge bit.
    """
    for index in range(frames.count):
        frame = frame_at(frames, index)
        # The PDO map is unknown until this instance has started the node. An observed node has the rig's map.
        row = find_pdo(layout, frame, False) if host.sent_mode or params.is_observed else -1
        if row >= 0:
            frame.axis, frame.role = int(params.axis), FrameClass.FEEDBACK
            for number in range(mapped_count(layout, row)):
                key, offset, size = mapped_object(layout, row, number)
                _decode_object(key, get_unsigned(frame, offset, size), size, host, drive, params, state, clock)
        elif is_sdo(frame, CobId.SDO_REPLY, params.node):
            # Keep faults off SDO responses: they share one id, so swapping their data would mix up objects.
            frame.axis, frame.role = int(params.axis), FrameClass.QUERY
            values_of(reply_time)[0] = max(values_of(reply_time)[0], clock.now_s)
            size = expedited_size(frame, Sdo.UPLOAD)
            if size:
                _decode_object(sdo_key(frame), get_unsigned(frame, 4, size), size, host, drive, params, state, clock)
            elif frame.data[0] == Sdo.DOWNLOAD_RESPONSE and sdo_key(frame) == Obj.CONTROLWORD:
                _clear_stale_code(state, 0.0)
        elif frame.id == EMCY_ID + int(params.node) and frame.length == 8 and frame.flags == 0:
            frame.axis, frame.role = int(params.axis), FrameClass.FEEDBACK
            _record_error_code(get_unsigned(frame, 0, 2), state, clock)
        elif frame.id == CobId.HEARTBEAT + int(params.node) and frame.length == 1 and frame.flags == 0:
            frame.axis, frame.role = int(params.axis), FrameClass.FEEDBACK
            if frame.data[0] == NodeState.BOOT_UP:
                drive.reboots += 1
                state.status, state.code, state.counts, state.faulted_s = DriveState.NOT_READY, 0.0, 0.0, math.inf
    drive.motion_time = stamp_of_pair(drive.motion_time, state.position_s, state.velocity_s)
    drive.status_bits = state.acknowledge + state.operation
    _update_status(drive, state, clock)


def _is_watchdog(code: float) -> bool:
    return code == ErrorCode.HEARTBEAT_LOST or code == ErrorCode.RPDO_TIMEOUT


def _record_error_code(code: int, state: _FeedbackState, clock: Clock) -> None:
    """Record an error code. A later watchdog code does not replace the code of an active fault."""
    if code and not (_is_watchdog(code) and state.code and int(state.status) & FAULT_BIT):
        state.code, state.code_s = code, clock.now_s


def _clear_stale_code(state: _FeedbackState, after_s: float) -> None:
    """Clear the error code if a statusword received more than `after_s` after it shows no fault."""
    if not int(state.status) & FAULT_BIT and state.status_s > state.code_s + after_s:
        state.code = 0.0


def _decode_object(
    key: int,
    value: int,
    size: int,
    host: _HostInputs,
    drive: Feedback,
    params: HostParameters,
    state: _FeedbackState,
    clock: Clock,
) -> None:
    """Decode one object's value, from a TPDO or an SDO upload."""
    if key == Obj.STATUSWORD and size >= 2:
        if int(state.status) & FAULT_BIT and not value & FAULT_BIT:
            state.code = 0.0
        state.status, state.status_s, state.acknowledge = drive_state_of(value), clock.now_s, value & ACKNOWLEDGE
        state.faulted_s = min(state.faulted_s, clock.now_s) if value & FAULT_BIT else math.inf
        if not _is_watchdog(state.code):  # an EMCY with no fault after it was only a warning
            _clear_stale_code(state, _CODE_WAIT_S)
    elif key == Obj.POSITION_ACTUAL and size == 4:
        state.counts, state.position_s = unwrap(value, state.counts), clock.now_s
        drive.position = state.counts * params.position_step_rad
    elif key == Obj.VELOCITY_ACTUAL and size == 4:
        drive.velocity, state.velocity_s = to_signed(value, 32) * params.velocity_step_rad_s, clock.now_s
    elif key == Obj.TORQUE_ACTUAL and size >= 2:
        drive.torque, drive.torque_time = to_signed(value, 16) * params.torque_step_nm, clock.now_s
    elif key == Obj.CURRENT_ACTUAL and size >= 2:
        drive.current = to_signed(value, 16) * params.current_step_a
    elif key == Obj.BUS_VOLTAGE and size == 4:
        drive.bus_voltage = value / 1000.0
    elif key == Obj.ERROR_CODE and size >= 2 and int(state.status) & FAULT_BIT:  # else it may be stale
        _record_error_code(value & 0xFFFF, state, clock)
    elif key == Obj.MODE_DISPLAY:
        requested, actual = operation_of(host.sent_mode, params), value & 0xFF
        state.operation, is_enabled = actual, state.status == DriveState.OPERATION_ENABLED
        is_wrong = host.sent_mode != 0.0 and mode_of(actual) != host.sent_mode and is_enabled
        state.wrong_mode_s = min(state.wrong_mode_s, clock.now_s) if is_wrong else math.inf
        is_persistent = clock.now_s - state.wrong_mode_s > _MODE_WAIT_S
        state.mode_error = ErrorCode.WRONG_MODE | requested << 8 | actual if is_persistent else 0
    elif key == params.temperature_key and key:
        drive.temperature = to_signed(value, 8 * size) * params.temperature_step_degc


def _update_status(drive: Feedback, state: _FeedbackState, clock: Clock) -> None:
    """Derive the drive's state, error and error kind from the latest statusword and error code."""
    status, code = int(state.status), int(state.code)
    if state.status_s == NEVER or (status & FAULT_BIT and not code and clock.now_s - state.faulted_s < _CODE_WAIT_S):
        return
    drive.status_time = state.status_s
    # During the harness's own quick stop the drive is braking, and still controls the shaft.
    is_braking = status == DriveState.QUICK_STOP_ACTIVE and clock.phase >= Phase.STOPPING
    if status == DriveState.OPERATION_ENABLED or is_braking:
        drive.state = State.ENABLED
    else:
        drive.state = State.IDLE if status in _UNPOWERED else State.BUSY
    if status & FAULT_BIT or _is_watchdog(code):
        drive.error = code if code else ErrorCode.GENERIC
    elif status == DriveState.QUICK_STOP_ACTIVE and clock.phase == Phase.RUNNING:
        drive.error = ErrorCode.QUICK_STOPPED
    else:
        drive.error = state.mode_error if status == DriveState.OPERATION_ENABLED else 0.0
    drive.cause = (
        ErrorKind.NONE if not drive.error else ErrorKind.WATCHDOG if _is_watchdog(drive.error) else ErrorKind.FAULT
    )
