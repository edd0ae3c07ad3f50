"""The encoder: the frames that the host sends in each tick.

PDOs are used only once this instance has started the node, since the PDO map is otherwise unknown. Stopping and polling
use SDO, which needs no set-up.

Only one SDO request is outstanding per node, because some drives drop a second. The priority is: the stop's
controlword, a procedure's request, the encoder's own settings, and then polls.
"""

import math

from twinrig.drivers.cia402.codec import (
    HostParameters,
    expedited_size,
    fill_sdo,
    is_sdo,
    operation_of,
    push,
    sdo_key,
    to_counts,
)
from twinrig.drivers.cia402.modes import (
    ACKNOWLEDGE,
    CHANGE_IMMEDIATELY,
    ENABLE_INTERPOLATION,
    ENABLE_RAMP,
    NEW_SETPOINT,
    UNLOCK_RAMP,
    USE_REFERENCE,
    OperationMode,
)
from twinrig.drivers.cia402.objects import SDO_BYTES, CobId, Controlword, Nmt, NodeState, Obj, Sdo
from twinrig.drivers.cia402.pdo import CAN_ID, LENGTH, MODES, STRIDE, mapped_count, mapped_object
from twinrig.sdk import (
    NEVER,
    Activity,
    Clock,
    EncoderInputs,
    ErrorKind,
    Flag,
    Frame,
    FrameClass,
    Mode,
    Phase,
    Queue,
    Record,
    State,
    Values,
    block,
    clamp,
    copy_frame,
    frame_at,
    get_unsigned,
    push_frame,
    put_integer,
    values_of,
)

SDO_GAP_S = 0.004
SLOW_POLL_S = 0.02
HEARTBEATS_PER_WATCHDOG = 10  # so that only a nearly total loss of frames trips the watchdog
_PROCEDURE_PRIORITY_S = 0.03
_SDO_TIMEOUT_S = 0.06  # three loops of a slow drive
_STOP_SDO_TIMEOUT_S = 0.03
_REPEAT_STOP_S = 0.02
_IN_FLIGHT_S = 0.005
_ACKNOWLEDGE_TIMEOUT_S, _ACKNOWLEDGE_TIMEOUT_CYCLES = 0.1, 6
_EVERY_MODE = -1
_EPSILON_S = 1e-9
_MOTION_POLLS = (int(Obj.STATUSWORD), int(Obj.VELOCITY_ACTUAL), int(Obj.POSITION_ACTUAL), int(Obj.TORQUE_ACTUAL))
_POLLS_PER_STOP_ROUND = 3  # a stop skips the torque and slow polls, to keep a slow drive's feedback fresh
_POLLS_PER_ROUND = len(_MOTION_POLLS) + 1  # the last turn goes to one of the slow polls


def torque_limit_counts(limit_nm: float, step_nm: float) -> int:
    """Convert a torque limit to counts, rounding down so that it never exceeds the rig's limit."""
    return int(clamp(limit_nm / step_nm + 1e-6, 0.0, 65535.0))


class _Parameters(HostParameters):
    watchdog_s: float
    poll_every: float  # ticks per SYNC
    neutral_mode: float
    maps_mode: float  # 1 if an RPDO carries the mode of operation
    sdo_gap_s: float  # the minimum time between two of the encoder's own SDO requests
    polls_torque: float  # 1 if no TPDO carries the torque


class _State(Record):
    ticks: float
    last_activity: float
    word: float  # the current controlword
    mode_bits: float  # its bits that depend on the mode of operation
    offered_s: float  # when the new set-point bit was last low
    was_enabled: float
    hold_rad: float  # the target position outside position commands
    has_fed: float  # 1 once heartbeats have begun
    cycle_writes: float  # the number of subindices of 0x60C2 still to be written
    polls: float
    slow_polls: float
    is_stop_word_pending: float  # 1 while a stop's controlword waits for the SDO channel
    # When each was last sent: a heartbeat, a stop's controlword, any SDO request, and a procedure's SDO request.
    heartbeat_s: float = NEVER
    stop_s: float = NEVER
    request_s: float = NEVER
    procedure_s: float = NEVER
    # A procedure's SDO request that waits for the channel, as two 32-bit halves.
    is_held: float
    held_low: float
    held_high: float
    cut_s: float = math.inf  # when the disable began


@block
def encode(
    inputs: EncoderInputs,
    _: Record,
    params: _Parameters,
    state: _State,
    clock: Clock,
    frames: Queue,
    layout: Values,
    reply_time: Values,
) -> None:
    is_cycle = state.ticks % params.poll_every == 0.0  # also counted while silent, to keep a link's axes in step
    state.ticks += 1
    if state.was_enabled and inputs.drive_state != State.ENABLED:  # a mapped controlword must not re-enable it
        state.word = Controlword.DISABLE_VOLTAGE
    state.was_enabled = inputs.drive_state == State.ENABLED
    is_taken_over = clock.phase == Phase.STOPPING and _has_command(inputs) and state.was_enabled and inputs.sent_enabled
    if is_taken_over and state.word == Controlword.DISABLE_VOLTAGE:  # an external controller enabled it, to hold a load
        state.word = Controlword.ENABLE
    _hold_procedure_request(params, state, frames)
    state.is_held = state.is_held != 0.0 and clock.phase != Phase.STOPPING  # drop it: it could be an enable
    if state.is_held and not state.is_stop_word_pending and _is_sdo_free(state, clock, reply_time, _SDO_TIMEOUT_S):
        frame = _release_procedure_request(params, state, clock, frames)
        if expedited_size(frame, Sdo.DOWNLOAD) and sdo_key(frame) == Obj.CONTROLWORD:
            state.word = get_unsigned(frame, 4, 2)  # a mapped controlword repeats this value
    # Without PDOs only a quick stop can hold a load. The set-up selected a quick stop that stays enabled.
    activity = Activity.BRAKE if inputs.activity == Activity.HOLD and not inputs.sent_mode else inputs.activity
    if activity != Activity.SILENT:
        _push_cyclic(inputs, activity, is_cycle, params, state, clock, frames, layout)
    if state.is_stop_word_pending:
        if _is_sdo_free(state, clock, reply_time, _STOP_SDO_TIMEOUT_S):
            state.is_stop_word_pending, state.stop_s = 0.0, clock.now_s
            _push_sdo(Obj.CONTROLWORD, 2, int(state.word), FrameClass.STOP, params, state, clock, frames)
    elif _is_sdo_free(state, clock, reply_time, _SDO_TIMEOUT_S):
        _push_request(inputs, params, state, clock, frames, values_of(reply_time)[0])


def _is_sdo_free(state: _State, clock: Clock, reply_time: Values, timeout_s: float) -> bool:
    """Whether the last SDO request has been answered or has timed out."""
    return values_of(reply_time)[0] > state.request_s or clock.now_s - state.request_s >= timeout_s


def _push_sdo(
    key: int, size: int, value: int, role: int, params: _Parameters, state: _State, clock: Clock, frames: Queue
) -> None:
    """Send an SDO download, or an upload request if `size` is 0."""
    frame = push(frames, clock, params, CobId.SDO_REQUEST + int(params.node), SDO_BYTES, role)
    fill_sdo(frame, Sdo.DOWNLOAD if size else Sdo.UPLOAD, key, size, value)
    state.request_s = clock.now_s


def _hold_procedure_request(params: _Parameters, state: _State, frames: Queue) -> None:
    """Move a procedure's SDO request from this tick's frames to the state, where it waits for the channel."""
    count, frames.count = frames.count, 0
    for index in range(count):
        frame = frame_at(frames, index)
        if is_sdo(frame, CobId.SDO_REQUEST, params.node) and frame.role == FrameClass.SETUP:
            state.is_held, state.held_low, state.held_high = 1.0, get_unsigned(frame, 0, 4), get_unsigned(frame, 4, 4)
        else:
            copy_frame(frame_at(frames, frames.count), frame)
            frames.count += 1


def _release_procedure_request(params: _Parameters, state: _State, clock: Clock, frames: Queue) -> Frame:
    frame = push(frames, clock, params, CobId.SDO_REQUEST + int(params.node), SDO_BYTES, FrameClass.SETUP)
    put_integer(frame, 0, 4, int(state.held_low))
    put_integer(frame, 4, 4, int(state.held_high))
    state.is_held, state.request_s, state.procedure_s = 0.0, clock.now_s, clock.now_s
    return frame


def _push_cyclic(
    inputs: EncoderInputs,
    activity: float,
    is_cycle: bool,
    params: _Parameters,
    state: _State,
    clock: Clock,
    frames: Queue,
    layout: Values,
) -> None:
    """Handle a stop, and send the RPDOs, SYNC and heartbeat that are due."""
    is_first = activity != state.last_activity
    if activity == Activity.ZERO_TORQUE and state.last_activity == Activity.KEEPALIVE:
        state.cycle_writes = 2.0
    if activity != Activity.POLL:
        state.last_activity = activity
        state.cut_s = min(state.cut_s, clock.now_s) if activity == Activity.DISABLE else math.inf
    if activity >= Activity.BRAKE:
        _schedule_stop(inputs, params, state, clock, frames, is_first)
    if inputs.sent_mode and (is_cycle or (is_first and activity >= Activity.HOLD)):
        if activity >= Activity.ZERO_TORQUE:
            _push_rpdos(inputs, params, state, clock, frames, layout)
        push(frames, clock, params, CobId.SYNC, 0, FrameClass.QUERY)
    _push_heartbeat(inputs, params, state, clock, frames)


def _push_request(
    inputs: EncoderInputs, params: _Parameters, state: _State, clock: Clock, frames: Queue, reply_s: float
) -> None:
    """Use the free SDO channel for a pending setting, or else for a poll."""
    if inputs.activity == Activity.SILENT or clock.now_s - state.request_s < params.sdo_gap_s - _EPSILON_S:
        return
    if inputs.drive_cause == ErrorKind.WATCHDOG and reply_s <= state.request_s and inputs.activity > Activity.POLL:
        # A node without 0x1029 may enter NMT Stopped on a lost heartbeat, and then ignores SDO.
        _push_pre_operational(params, clock, frames)
    # A poll between two segments would abort a procedure's segmented transfer.
    last_was_procedure = state.procedure_s == state.request_s
    defers_to_procedure = last_was_procedure and clock.now_s - max(reply_s, state.procedure_s) < max(
        _PROCEDURE_PRIORITY_S, 2 * clock.dt_s
    )
    if not (_write_setting(inputs, params, state, clock, frames) or defers_to_procedure or state.cycle_writes):
        _poll(inputs, params, state, clock, frames)


def _push_pre_operational(params: _Parameters, clock: Clock, frames: Queue) -> None:
    """Send NMT pre-operational.

    This disables any RPDO that could overwrite the controlword, and restarts a stopped node's SDO server.
    """
    frame = push(frames, clock, params, CobId.NMT, 2, FrameClass.STOP)
    frame.data[0], frame.data[1] = Nmt.PRE_OPERATIONAL, int(params.node)


def _schedule_stop(
    inputs: EncoderInputs, params: _Parameters, state: _State, clock: Clock, frames: Queue, is_first: bool
) -> None:
    """Schedule the quick stop or disable voltage command, and repeat it until the drive reports idle."""
    is_disable = inputs.activity == Activity.DISABLE
    state.word = Controlword.DISABLE_VOLTAGE if is_disable else Controlword.QUICK_STOP
    is_done = inputs.drive_state == State.IDLE and inputs.drive_status_time > state.cut_s + _IN_FLIGHT_S
    # Wait until the first disable has been sent: some drives fault if they leave Operational while enabled.
    if is_disable and not is_first and state.stop_s >= state.cut_s and (inputs.sent_mode or not is_done):
        _push_pre_operational(params, clock, frames)
    if is_first or (
        not is_done
        and clock.now_s - state.stop_s >= max(_REPEAT_STOP_S, 2 * clock.dt_s)
        and (inputs.sent_mode or state.polls >= _POLLS_PER_STOP_ROUND)
    ):
        state.is_stop_word_pending, state.polls = 1.0, 0.0  # always poll a full round between two controlwords


def _push_heartbeat(inputs: EncoderInputs, params: _Parameters, state: _State, clock: Clock, frames: Queue) -> None:
    """Send the heartbeat, or the node guarding request, if it is due.

    After a disable, only an idle drive gets heartbeats, which spares it a fault. A drive that missed the disable must
    time out.
    """
    if Activity.KEEPALIVE <= inputs.activity <= Activity.BRAKE:
        state.has_fed = 1.0
    elif not (state.has_fed and inputs.drive_state == State.IDLE):
        return
    if clock.now_s - state.heartbeat_s >= params.watchdog_s / HEARTBEATS_PER_WATCHDOG - _EPSILON_S:
        state.heartbeat_s = clock.now_s
        role = FrameClass.POLL if inputs.activity == Activity.COMMAND else FrameClass.SETUP
        if params.uses_guarding:
            push(frames, clock, params, CobId.HEARTBEAT + int(params.node), 0, role).flags = Flag.REMOTE
        else:
            frame = push(frames, clock, params, CobId.HEARTBEAT + int(params.master_node), 1, role)
            frame.data[0] = NodeState.OPERATIONAL


def _has_command(inputs: EncoderInputs) -> bool:
    return bool(inputs.activity == Activity.COMMAND or inputs.activity == Activity.HOLD)


def _operation(inputs: EncoderInputs, params: _Parameters) -> int:
    """Return the mode of operation to request."""
    if _has_command(inputs) and inputs.mode:
        return operation_of(inputs.mode, params)
    return operation_of(params.neutral_mode if inputs.activity == Activity.ZERO_TORQUE else inputs.sent_mode, params)


def _mode_bits(inputs: EncoderInputs, params: _Parameters, state: _State, clock: Clock) -> int:
    """Return the controlword's bits 4 to 6. They stay low until the drive is enabled in the mode that defines them."""
    operation, status = _operation(inputs, params), int(inputs.drive_status_bits)
    if state.word != Controlword.ENABLE or inputs.drive_state != State.ENABLED or status & 0xFF != operation:
        return 0
    if operation == OperationMode.PROFILE_POSITION:
        # The handshake repeats even for an unchanged target, so that it corrects a lost frame or a missed edge.
        timeout_s = max(_ACKNOWLEDGE_TIMEOUT_S, _ACKNOWLEDGE_TIMEOUT_CYCLES * clock.dt_s * params.poll_every)
        is_overdue = int(state.mode_bits) & NEW_SETPOINT != 0 and clock.now_s - state.offered_s > timeout_s
        return CHANGE_IMMEDIATELY | (0 if status & ACKNOWLEDGE or is_overdue else NEW_SETPOINT)
    if operation == OperationMode.VL_VELOCITY:
        return ENABLE_RAMP | UNLOCK_RAMP | USE_REFERENCE
    return ENABLE_INTERPOLATION if operation == OperationMode.INTERPOLATED_POSITION else 0


def _push_rpdos(
    inputs: EncoderInputs, params: _Parameters, state: _State, clock: Clock, frames: Queue, layout: Values
) -> None:
    # Freeze the target once enabled: a target that tracked the actual position would let the shaft drift.
    holds_position = (
        inputs.activity == Activity.ZERO_TORQUE and params.neutral_mode == Mode.POSITION and state.was_enabled
    )
    if not holds_position:
        state.hold_rad = inputs.drive_position
    if inputs.activity == Activity.COMMAND:
        role = FrameClass.SETPOINT
    else:
        role = FrameClass.SETUP if inputs.activity == Activity.ZERO_TORQUE else FrameClass.STOP
    state.mode_bits = _mode_bits(inputs, params, state, clock)
    state.offered_s = state.offered_s if int(state.mode_bits) & NEW_SETPOINT else clock.now_s
    mode_mask = 1 << int(inputs.mode) if _has_command(inputs) else _EVERY_MODE
    table = values_of(layout)
    for row in range(0, layout.count, STRIDE):
        if int(table[row + MODES]) & mode_mask:
            frame = push(frames, clock, params, int(table[row + CAN_ID]), int(table[row + LENGTH]), role)
            for number in range(mapped_count(layout, row)):
                key, offset, size = mapped_object(layout, row, number)
                put_integer(frame, offset, size, _value_of(key, inputs, params, state))


def _value_of(key: int, inputs: EncoderInputs, params: _Parameters, state: _State) -> int:
    """Return the value to send for a mapped object, in counts."""
    mode, operation = inputs.mode if _has_command(inputs) else 0.0, _operation(inputs, params)
    if key == Obj.CONTROLWORD:
        return int(state.word) | int(state.mode_bits)
    if key == Obj.MODE:
        return operation
    if key == Obj.TARGET_POSITION or key == Obj.INTERPOLATION_DATA:  # the low 32 bits; the drive's count wraps too
        return to_counts(inputs.position if mode == Mode.POSITION else state.hold_rad, params.position_step_rad, 53)
    if key == Obj.MAX_TORQUE or key == Obj.MAX_CURRENT:
        return torque_limit_counts(inputs.torque_limit, params.torque_step_nm)
    if key == Obj.PROFILE_VELOCITY:
        return to_counts(inputs.velocity_limit, params.velocity_step_rad_s, 32)
    if key == Obj.VL_TARGET_VELOCITY and mode == Mode.VELOCITY:
        return to_counts(inputs.velocity, params.vl_step_rad_s, 16)
    offset_mode = mode if operation >= OperationMode.CYCLIC_POSITION else 0.0  # only the cyclic modes have offsets
    if (key == Obj.TARGET_VELOCITY and mode == Mode.VELOCITY) or (
        key == Obj.VELOCITY_OFFSET and offset_mode == Mode.POSITION
    ):
        return to_counts(inputs.velocity, params.velocity_step_rad_s, 32)
    if (key == Obj.TARGET_TORQUE and mode == Mode.TORQUE) or (key == Obj.TORQUE_OFFSET and offset_mode > Mode.TORQUE):
        return to_counts(inputs.torque, params.torque_step_nm, 16)
    return 0


def _interpolation_period(period_s: float) -> tuple[int, int]:
    """Return a period as the byte and the power of ten of object 0x60C2.

    Milliseconds are used where they are exact, since some drives accept no other unit.
    """
    exponent = -3
    while exponent > -6 and period_s * 10.0**-exponent < 25.5 and abs(period_s * 10.0**-exponent % 1.0 - 0.5) < 0.499:
        exponent -= 1
    while period_s * 10.0**-exponent > 255.0:
        exponent += 1
    return round(period_s * 10.0**-exponent), exponent


def _write_setting(inputs: EncoderInputs, params: _Parameters, state: _State, clock: Clock, frames: Queue) -> bool:
    """Write the most urgent setting that has not been sent yet. Return whether there was one."""
    is_stopping = state.last_activity >= Activity.HOLD and clock.phase == Phase.STOPPING
    sets_limits = (inputs.activity == Activity.COMMAND or is_stopping) and not inputs.keeps_limits
    torque = torque_limit_counts(inputs.torque_limit, params.torque_step_nm)
    speed = to_counts(inputs.velocity_limit, params.speed_limit_step_rad_s, 32)
    is_torque_sent = not params.limit_key or torque == torque_limit_counts(
        inputs.sent_torque_limit, params.torque_step_nm
    )
    is_speed_sent = not params.speed_limit_key or speed == to_counts(
        inputs.sent_velocity_limit, params.speed_limit_step_rad_s, 32
    )
    if state.cycle_writes and inputs.activity == Activity.ZERO_TORQUE:  # set-up code does not know the SYNC period
        state.cycle_writes -= 1
        mantissa, exponent = _interpolation_period(clock.dt_s * params.poll_every)
        key = Obj.INTERPOLATION_PERIOD + int(state.cycle_writes)
        size, value = 1, exponent if state.cycle_writes else mantissa
    elif _has_command(inputs) and inputs.sent_mode and inputs.mode != inputs.sent_mode and not params.maps_mode:
        key, size, value = Obj.MODE, 1, operation_of(inputs.mode, params)
    elif sets_limits and not is_torque_sent:
        key, size, value = int(params.limit_key), 2, torque
    elif sets_limits and not is_speed_sent:
        key, size, value = int(params.speed_limit_key), 4, speed
    else:
        return False
    _push_sdo(key, size, value, FrameClass.SETUP, params, state, clock, frames)
    return True


def _poll(inputs: EncoderInputs, params: _Parameters, state: _State, clock: Clock, frames: Queue) -> None:
    """Send the next SDO poll.

    Motion is not polled while TPDOs are expected, since that would hide a drive that no longer responds to SYNC.
    """
    if inputs.sent_mode and inputs.drive_cause == ErrorKind.NONE:
        if clock.now_s - state.request_s >= SLOW_POLL_S - _EPSILON_S:
            _poll_slowly(inputs, params, state, clock, frames)
        return
    turn = int(state.polls) % (
        _POLLS_PER_STOP_ROUND
        if clock.phase == Phase.STOPPING and inputs.drive_state != State.IDLE
        else _POLLS_PER_ROUND
    )
    state.polls += 1
    if turn < len(_MOTION_POLLS):
        _push_sdo(_MOTION_POLLS[turn], 0, 0, FrameClass.QUERY, params, state, clock, frames)
    else:
        _poll_slowly(inputs, params, state, clock, frames)


def _poll_slowly(inputs: EncoderInputs, params: _Parameters, state: _State, clock: Clock, frames: Queue) -> None:
    """Send the next of the low-rate requests: error code, bus voltage, temperature, mode and torque limit."""
    if inputs.activity == Activity.BRAKE:  # the stop reduces braking as the bus voltage rises
        _push_sdo(Obj.BUS_VOLTAGE, 0, 0, FrameClass.QUERY, params, state, clock, frames)
        return
    count = int(state.slow_polls)
    state.slow_polls += 1
    if params.polls_torque and count % 2 == 0:  # no TPDO carries it
        _push_sdo(Obj.TORQUE_ACTUAL, 0, 0, FrameClass.QUERY, params, state, clock, frames)
        return
    turn = (count // 2 if params.polls_torque else count) % 4
    commanding = inputs.activity == Activity.COMMAND
    key, size, value = int(Obj.ERROR_CODE), 0, 0
    if turn == 1:
        key = Obj.BUS_VOLTAGE
    elif turn == 3 and params.temperature_key:
        key = int(params.temperature_key)
    elif turn == 0 and commanding:
        key = Obj.MODE_DISPLAY
    elif turn == 2 and commanding and params.limit_key:  # rewrite the limit, in case a busy drive missed the change
        key, size, value = int(params.limit_key), 2, torque_limit_counts(inputs.torque_limit, params.torque_step_nm)
    _push_sdo(key, size, value, FrameClass.SETUP if size else FrameClass.QUERY, params, state, clock, frames)


@block
def synchronise(_i: Record, _o: Record, _p: Record, _s: Record, clock: Clock, frames: Queue) -> None:
    """Replace the SYNC frames that a link's axes pushed by a single one, after all their RPDOs."""
    kept, axis = 0, -1
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.id == CobId.SYNC and frame.length == 0 and frame.flags == 0 and frame.role == FrameClass.QUERY:
            axis = frame.axis if axis < 0 else axis
            continue
        if kept != index:
            copy_frame(frame_at(frames, kept), frame)
        kept += 1
    frames.count = kept
    if axis >= 0:
        push_frame(frames, clock.now_ns, CobId.SYNC, 0, FrameClass.QUERY, axis)
