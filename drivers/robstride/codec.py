"""The RobStride encoder and decoders."""

from twinrig.drivers.impedance.commands import (
    EncoderState,
    Parameters,
    decode_command,
    due_polls,
    hazards_of_command,
    take_inputs,
    translate,
)
from twinrig.drivers.impedance.motion import MotionState, align, decode_motion
from twinrig.drivers.impedance.signals import Impedance, Shared, put_command, shared_of
from twinrig.drivers.robstride.protocol import (
    ACCESS_FIELDS,
    COMMAND_FIELDS,
    FEEDBACK_FIELDS,
    HEADER_FIELDS,
    HOST,
    REPORT_SHIFT,
    WATCHDOG_ERROR,
    Index,
    Kind,
    RunState,
    is_extended,
    is_version_answer,
)
from twinrig.sdk import (
    LIMIT_ROUNDING,
    NEVER,
    Activity,
    Clock,
    Disposition,
    EncoderInputs,
    ErrorKind,
    Feedback,
    Flag,
    Frame,
    FrameClass,
    Hazard,
    Queue,
    Record,
    Sent,
    State,
    Values,
    block,
    frame_at,
    frame_class_of,
    get_raw,
    get_unsigned,
    get_value,
    push_frame,
    put_raw,
)

_COMMAND_GAP_SHARE = 0.9  # of the watchdog's time-out: a gap in the commands that may have tripped it
_IN_FLIGHT_S = 0.02  # feedback this soon after such a gap may have been sent before it ended
_PROTOCOL_SWITCH_ID = 0xFFF


class _SentInputs(Record):
    sent_enabled: float
    sent_fed_time: float


class _DecoderState(MotionState):
    command_gap_s: float = NEVER  # when the commands last had a gap as long as the watchdog
    cleared_s: float = NEVER
    latched: float  # the error bits that feedback does not repeat


class _HazardParameters(Parameters):
    max_torque_nm: float


def _push(frames: Queue, clock: Clock, params: Parameters, kind: int, role: int) -> Frame:
    frame = push_frame(frames, clock.now_ns, kind << 24 | HOST << 8 | int(params.node), 8, role, params.axis)
    frame.flags = Flag.EXTENDED
    return frame


def _push_access(frames: Queue, clock: Clock, params: Parameters, kind: int, address: int) -> None:
    put_raw(_push(frames, clock, params, kind, FrameClass.POLL), ACCESS_FIELDS.address, float(address))


@block
def encode(
    request: EncoderInputs,
    _: Record,
    params: Parameters,
    state: EncoderState,
    clock: Clock,
    frames: Queue,
    table: Values,
) -> None:
    shared, role = shared_of(table), frame_class_of(request.activity)
    take_inputs(request, shared, state)
    if request.activity == Activity.SILENT:
        return
    if request.activity > Activity.POLL:  # also before a disable, since the motor may keep its last command
        translate(request, params, COMMAND_FIELDS, shared, state, clock)
        put_command(_push(frames, clock, params, Kind.COMMAND, role), COMMAND_FIELDS, shared, state)
    if request.activity == Activity.DISABLE:
        _push(frames, clock, params, Kind.DISABLE, role)
    needs_feedback, is_slow_due = due_polls(request, params, state, clock)
    if needs_feedback:
        # No read returns the state, but a write does. This one sets the target of the native velocity mode to 0.
        _push_access(frames, clock, params, Kind.WRITE, Index.VELOCITY_TARGET)
    if is_slow_due:
        _push_access(frames, clock, params, Kind.READ, Index.POSITION)
        _push_access(frames, clock, params, Kind.READ, Index.BUS_VOLTAGE)


def _decode_status(frame: Frame, drive: Feedback, state: _DecoderState, now_s: float) -> None:
    """A watchdog trip has no code. It is inferred when the motor stops running after a gap in the commands."""
    run_state, faults = get_raw(frame, FEEDBACK_FIELDS.state), int(get_raw(frame, FEEDBACK_FIELDS.faults))
    if run_state == RunState.RUNNING:
        state.latched = int(state.latched) & ~WATCHDOG_ERROR if drive.state == State.ENABLED else 0
        state.command_gap_s = state.command_gap_s if now_s - state.command_gap_s < _IN_FLIGHT_S else NEVER
    elif drive.state == State.ENABLED and state.command_gap_s != NEVER:
        state.latched, state.command_gap_s = int(state.latched) | WATCHDOG_ERROR, NEVER
    is_idle = run_state == RunState.RESET
    drive.state = State.ENABLED if run_state == RunState.RUNNING else State.IDLE if is_idle else State.BUSY
    drive.error = faults | int(state.latched)
    is_fault = int(drive.error) & ~WATCHDOG_ERROR
    drive.cause = ErrorKind.FAULT if is_fault else ErrorKind.WATCHDOG if drive.error else ErrorKind.NONE
    drive.status_time = now_s


def _decode_frame(frame: Frame, drive: Feedback, state: _DecoderState, shared: Shared, now_s: float) -> bool:
    kind = get_raw(frame, HEADER_FIELDS.kind)
    if (kind == Kind.FEEDBACK or kind == Kind.REPORT) and not is_version_answer(frame):
        _decode_status(frame, drive, state, now_s)
        decode_motion(frame, FEEDBACK_FIELDS, shared, drive, state, now_s)
        drive.temperature = get_value(frame, FEEDBACK_FIELDS.temperature)
    elif kind == Kind.READ and get_raw(frame, ACCESS_FIELDS.result) == 0:
        address, value = get_raw(frame, ACCESS_FIELDS.address), get_raw(frame, ACCESS_FIELDS.real)
        if address == Index.POSITION:
            align(value, shared, drive, state)
        elif address == Index.BUS_VOLTAGE:
            drive.bus_voltage = value
    elif kind == Kind.FAULT_REPORT:
        faults = get_unsigned(frame, 0, 4) << REPORT_SHIFT
        if faults != 0:
            state.latched = int(state.latched) | faults
            drive.error, drive.cause = int(drive.error) | faults, ErrorKind.FAULT
    else:
        return False
    return True


@block
def decode_feedback(
    sent: _SentInputs,
    drive: Feedback,
    params: Parameters,
    state: _DecoderState,
    clock: Clock,
    frames: Queue,
    table: Values,
) -> None:
    shared = shared_of(table)
    if state.cleared_s != shared.cleared_s:
        state.cleared_s, state.command_gap_s, state.latched = shared.cleared_s, NEVER, 0.0
    has_command_gap = clock.now_s - sent.sent_fed_time > _COMMAND_GAP_SHARE * params.watchdog_s
    if has_command_gap and sent.sent_enabled and drive.state == State.ENABLED:
        state.command_gap_s = clock.now_s
    for index in range(frames.count):
        frame = frame_at(frames, index)
        is_from_motor = is_extended(frame) and frame.length == 8 and get_raw(frame, HEADER_FIELDS.source) == params.node
        if is_from_motor and _decode_frame(frame, drive, state, shared, clock.now_s):
            frame.axis, frame.role = int(params.axis), FrameClass.FEEDBACK


@block
def decode_commands(
    _: Record, sent: Sent, params: Parameters, _s: Record, clock: Clock, frames: Queue, table: Values
) -> None:
    shared = shared_of(table)
    for index in range(frames.count):
        frame = frame_at(frames, index)
        is_to_motor = is_extended(frame) and get_raw(frame, HEADER_FIELDS.destination) == params.node
        if not is_to_motor or frame.disposition == Disposition.UNSENT:
            continue
        kind = get_raw(frame, HEADER_FIELDS.kind)
        if kind == Kind.COMMAND and frame.length == 8:
            decode_command(frame, COMMAND_FIELDS, params, shared, sent)
            sent.fed_time = clock.now_s
        elif kind == Kind.ENABLE:
            sent.enabled, sent.fed_time = 1.0, clock.now_s
        elif kind == Kind.DISABLE:
            sent.enabled = 0.0
            if frame.length and get_unsigned(frame, 0, 1) == 1:
                shared.cleared_s = clock.now_s


def _hazards_of_write(frame: Frame, params: _HazardParameters) -> int:
    address, value = get_raw(frame, ACCESS_FIELDS.address), get_raw(frame, ACCESS_FIELDS.real)
    if address == Index.TORQUE_LIMIT:
        return Hazard.NONE if 0.0 <= value <= LIMIT_ROUNDING * params.max_torque_nm else Hazard.RAISED_LIMIT
    # Commands in the native modes are not decoded, so they cannot be checked against the limits.
    if address == Index.MODE:
        return Hazard.UNKNOWN if get_unsigned(frame, 4, 1) else Hazard.NONE
    if address == Index.CURRENT_TARGET or address == Index.VELOCITY_TARGET:
        return Hazard.NONE if value == 0.0 else Hazard.UNKNOWN
    return Hazard.UNKNOWN if address == Index.POSITION_TARGET else Hazard.CONFIGURE


def _hazards_of(frame: Frame, params: _HazardParameters, shared: Shared, command: Impedance) -> int:
    kind = get_raw(frame, HEADER_FIELDS.kind)
    if kind == Kind.SET_ZERO or kind == Kind.SAVE:
        return Hazard.SAVE
    if kind == Kind.SET_NODE or kind == Kind.SET_BIT_RATE or kind == Kind.SET_PROTOCOL:
        return Hazard.READDRESS
    if kind == Kind.COMMAND and frame.length == 8:
        return hazards_of_command(frame, COMMAND_FIELDS, params, shared, command)
    if kind == Kind.WRITE and frame.length == 8:
        return _hazards_of_write(frame, params)
    if kind == Kind.IDENTIFY or kind == Kind.READ or kind == Kind.ENABLE or kind == Kind.DISABLE:
        return Hazard.NONE
    return Hazard.CONFIGURE if kind == Kind.REPORT else Hazard.UNKNOWN


@block
def mark_hazards(
    _i: Record, _o: Record, params: _HazardParameters, command: Impedance, _c: Clock, frames: Queue, table: Values
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if is_extended(frame) and frame.id == _PROTOCOL_SWITCH_ID:
            frame.hazards = Hazard.READDRESS
        elif is_extended(frame) and get_raw(frame, HEADER_FIELDS.destination) == params.node:
            frame.hazards = _hazards_of(frame, params, shared_of(table), command)
