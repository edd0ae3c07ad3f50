"""What the host sends in each tick.

PDOs are used only on a node that this machine has started, since otherwise its map is not known. Stopping and
reading back work by SDO, which needs no set-up. The stop's controlword goes first, then a procedure's request, then
the tick's own settings and polls.
"""

import math

from twinrig.drivers.cia402 import sdo
from twinrig.drivers.cia402.codec import RAD_S_PER_RPM, STEPS, expedited_size, push, sdo_key, to_counts
from twinrig.drivers.cia402.layout import CAN_ID, COUNT, ENTRIES, LENGTH, MODES, STRIDE
from twinrig.drivers.cia402.objects import MODE_CODE_SUM, Id, Nmt, NodeState, Obj, Sdo, Word
from twinrig.loop.axis import ENCODER_INPUTS, NEVER, Activity, ErrorKind, Mode, State
from twinrig.loop.block import block, clamp, values_of
from twinrig.loop.io.frames import FrameClass, Queue, copy_frame, frame_at, get_unsigned, push_frame, put_integer
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase, Values

SDO_GAP_S = 0.004
SLOW_POLL_S = 0.02
HEARTBEATS_PER_WATCHDOG = 10  # so that a link must lose nearly everything to trip it
_GIVE_WAY_S = 0.03
_REPEAT_STOP_S = 0.02
_IN_FLIGHT_S = 0.005
_EVERY_MODE = -1
_EPSILON_S = 1e-9
_MOTION_POLLS = (int(Obj.STATUSWORD), int(Obj.VELOCITY_ACTUAL), int(Obj.POSITION_ACTUAL), int(Obj.TORQUE_ACTUAL))
_STOP_ROUND = 3  # a stop does without the torque and the slow polls, so that a slow drive's readback stays fresh
_ROUND = len(_MOTION_POLLS) + 1  # the last turn goes to one of the slow polls


def torque_limit_counts(limit_nm: float, step_nm: float) -> int:
    """Rounded down, so that it never exceeds the rig's."""
    return int(clamp(limit_nm / step_nm + 1e-6, 0.0, 65535.0))


def speed_limit_rpm(limit_rad_s: float) -> int:
    return to_counts(limit_rad_s, RAD_S_PER_RPM, 32)


@block(
    reads=ENCODER_INPUTS,
    parameters=[
        *("axis", "node", "master_node", "watchdog_s", "poll_every"),
        *("neutral_mode", "maps_mode", "sdo_gap_s", "limit_key", "temperature_key", "polls_torque", *STEPS),
    ],
    state={
        **dict.fromkeys(("ticks", "last_activity", "word", "was_enabled", "hold_rad", "has_fed"), 0.0),
        **dict.fromkeys(("cycle_writes", "polls", "slow_polls", "owes_word"), 0.0),
        **dict.fromkeys(("heartbeat_s", "stop_s"), NEVER),
        **sdo.STATE,
        "cut_s": math.inf,
    },
    memories=[Queue, Values, Values],
)
def encode(
    asked: Struct,
    _: Record,
    own: Struct,
    state: Struct,
    clock: Clock,
    frames: Queue,
    layout: Struct,
    answered: Struct,
) -> None:
    is_cycle = state.ticks % own.poll_every == 0.0  # counted in silence too, to keep a link's axes in step
    state.ticks += 1
    if state.was_enabled and asked.drive_state != State.ENABLED:  # a mapped controlword never enables by itself
        state.word = Word.DISABLE_VOLTAGE
    state.was_enabled = asked.drive_state == State.ENABLED
    sdo.hold_procedures_request(own, state, frames)
    state.is_held = state.is_held != 0.0 and clock.phase != Phase.STOPPING  # it might be an enable
    if state.is_held and not state.owes_word and sdo.is_free(state, clock, answered, sdo.PATIENCE_S):
        frame = sdo.release_request(own, state, clock, frames)
        if expedited_size(frame, Sdo.WRITE) and sdo_key(frame) == Obj.CONTROLWORD:
            state.word = get_unsigned(frame, 4, 2)  # for a mapped controlword to repeat
    # Without PDOs only a quick stop can hold a load. The set-up has made it one that stays enabled.
    activity = Activity.BRAKE if asked.activity == Activity.HOLD and not asked.sent_mode else asked.activity
    if activity != Activity.SILENT:
        _push_cyclic(asked, activity, is_cycle, own, state, clock, frames, layout)
    if state.owes_word:
        if sdo.is_free(state, clock, answered, sdo.STOP_PATIENCE_S):
            state.owes_word, state.stop_s = 0.0, clock.now_s
            sdo.request(Obj.CONTROLWORD, 2, int(state.word), FrameClass.STOP, own, state, clock, frames)
    elif sdo.is_free(state, clock, answered, sdo.PATIENCE_S):
        _push_request(asked, own, state, clock, frames, values_of(answered)[0])


def _push_cyclic(
    asked: Struct,
    activity: float,
    is_cycle: bool,
    own: Struct,
    state: Struct,
    clock: Clock,
    frames: Queue,
    layout: Struct,
) -> None:
    is_first = activity != state.last_activity
    if activity == Activity.ZERO_TORQUE and state.last_activity == Activity.KEEPALIVE:
        state.cycle_writes = 2.0
    if activity != Activity.POLL:
        state.last_activity = activity
        state.cut_s = min(state.cut_s, clock.now_s) if activity == Activity.DISABLE else math.inf
    if activity >= Activity.BRAKE:
        _stop(asked, own, state, clock, frames, is_first)
    if asked.sent_mode and (is_cycle or (is_first and activity >= Activity.HOLD)):
        if activity >= Activity.ZERO_TORQUE:
            _push_rpdos(asked, own, state, clock, frames, layout)
        push(frames, clock, own, Id.SYNC, 0, FrameClass.QUERY)
    _feed(asked, own, state, clock, frames)


def _push_request(asked: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue, answered_s: float) -> None:
    if asked.activity == Activity.SILENT or clock.now_s - state.request_s < own.sdo_gap_s - _EPSILON_S:
        return
    if asked.drive_cause == ErrorKind.WATCHDOG and answered_s <= state.request_s and asked.activity > Activity.POLL:
        # A node without 0x1029 may stop on a lost heartbeat, and then answers no SDO.
        _push_pre_operational(own, clock, frames)
    # A poll between two segments would end a procedure's transfer.
    is_procedures = state.procedure_s == state.request_s
    gives_way = is_procedures and clock.now_s - max(answered_s, state.procedure_s) < max(_GIVE_WAY_S, 2 * clock.dt_s)
    if not (_write_setting(asked, own, state, clock, frames) or gives_way or state.cycle_writes):
        _poll(asked, own, state, clock, frames)


def _push_pre_operational(own: Struct, clock: Clock, frames: Queue) -> None:
    """It shuts out any PDO that would overwrite the controlword, and wakes a stopped node's SDO server."""
    frame = push(frames, clock, own, Id.NMT, 2, FrameClass.STOP)
    frame.data[0], frame.data[1] = Nmt.PRE_OPERATIONAL, int(own.node)


def _stop(asked: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue, is_first: bool) -> None:
    is_cut = asked.activity == Activity.DISABLE
    state.word = Word.DISABLE_VOLTAGE if is_cut else Word.QUICK_STOP
    is_done = asked.drive_state == State.IDLE and asked.drive_status_time > state.cut_s + _IN_FLIGHT_S
    # Not before the first cut has left: leaving operational while enabled makes some drives fault.
    if is_cut and not is_first and state.stop_s >= state.cut_s and (asked.sent_mode or not is_done):
        _push_pre_operational(own, clock, frames)
    if is_first or (
        not is_done
        and clock.now_s - state.stop_s >= max(_REPEAT_STOP_S, 2 * clock.dt_s)
        and (asked.sent_mode or state.polls >= _STOP_ROUND)
    ):
        state.owes_word, state.polls = 1.0, 0.0  # a round of polls goes between two words, however slow the drive


def _feed(asked: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue) -> None:
    """After a cut only an idle drive is fed, which spares it a fault. One that missed the cut must time out."""
    if Activity.KEEPALIVE <= asked.activity <= Activity.BRAKE:
        state.has_fed = 1.0
    elif not (state.has_fed and asked.drive_state == State.IDLE):
        return
    if clock.now_s - state.heartbeat_s >= own.watchdog_s / HEARTBEATS_PER_WATCHDOG - _EPSILON_S:
        state.heartbeat_s = clock.now_s
        role = FrameClass.POLL if asked.activity == Activity.COMMAND else FrameClass.SETUP
        push(frames, clock, own, Id.HEARTBEAT + int(own.master_node), 1, role).data[0] = NodeState.OPERATIONAL


def _has_command(asked: Struct) -> bool:
    return bool(asked.activity == Activity.COMMAND or asked.activity == Activity.HOLD)


def _push_rpdos(asked: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue, layout: Struct) -> None:
    # A target that followed an enabled drive's position would let it drift.
    holds = asked.activity == Activity.ZERO_TORQUE and own.neutral_mode == Mode.POSITION and state.was_enabled
    if not holds:
        state.hold_rad = asked.drive_position
    role = (
        FrameClass.SETPOINT
        if asked.activity == Activity.COMMAND
        else FrameClass.SETUP
        if asked.activity == Activity.ZERO_TORQUE
        else FrameClass.STOP
    )
    needed = 1 << int(asked.mode) if _has_command(asked) else _EVERY_MODE
    table = values_of(layout)
    for row in range(0, layout.count, STRIDE):
        if int(table[row + MODES]) & needed:
            frame = push(frames, clock, own, int(table[row + CAN_ID]), int(table[row + LENGTH]), role)
            offset = 0
            for place in range(int(table[row + COUNT])):
                entry = int(table[row + ENTRIES + place])
                put_integer(frame, offset, (entry & 0xFF) // 8, _value_of(entry >> 8, asked, own, state))
                offset += (entry & 0xFF) // 8


def _value_of(key: int, asked: Struct, own: Struct, state: Struct) -> int:
    mode = asked.mode if _has_command(asked) else 0.0
    if key == Obj.CONTROLWORD:
        return int(state.word)
    if key == Obj.MODE:
        resting = own.neutral_mode if asked.activity == Activity.ZERO_TORQUE else asked.sent_mode
        return MODE_CODE_SUM - int(mode if mode else resting)
    if key == Obj.TARGET_POSITION:  # its low 32 bits, since the drive's count wraps too
        return to_counts(asked.position if mode == Mode.POSITION else state.hold_rad, own.position_step_rad, 53)
    if key == Obj.MAX_TORQUE or key == Obj.MAX_CURRENT:
        return torque_limit_counts(asked.torque_limit, own.torque_step_nm)
    if (key == Obj.TARGET_VELOCITY and mode == Mode.VELOCITY) or (key == Obj.VELOCITY_OFFSET and mode == Mode.POSITION):
        return to_counts(asked.velocity, own.velocity_step_rad_s, 32)
    if (key == Obj.TARGET_TORQUE and mode == Mode.TORQUE) or (key == Obj.TORQUE_OFFSET and mode > Mode.TORQUE):
        return to_counts(asked.torque, own.torque_step_nm, 16)
    return 0


def _cycle_time(period_s: float) -> tuple[int, int]:
    """As a byte and a power of ten: milliseconds where they are exact, since some drives take nothing else."""
    exponent = -3
    while exponent > -6 and period_s * 10.0**-exponent < 25.5 and abs(period_s * 10.0**-exponent % 1.0 - 0.5) < 0.499:
        exponent -= 1
    while period_s * 10.0**-exponent > 255.0:
        exponent += 1
    return round(period_s * 10.0**-exponent), exponent


def _write_setting(asked: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue) -> bool:
    """The most urgent one that the drive has not been sent, if any."""
    is_stopping = state.last_activity >= Activity.HOLD and clock.phase == Phase.STOPPING
    sets_limits = (asked.activity == Activity.COMMAND or is_stopping) and not asked.keeps_limits
    torque, speed = torque_limit_counts(asked.torque_limit, own.torque_step_nm), speed_limit_rpm(asked.velocity_limit)
    if state.cycle_writes and asked.activity == Activity.ZERO_TORQUE:  # only the tick knows its period
        state.cycle_writes -= 1
        digits, exponent = _cycle_time(clock.dt_s * own.poll_every)
        key, size, value = Obj.CYCLE_TIME + int(state.cycle_writes), 1, exponent if state.cycle_writes else digits
    elif _has_command(asked) and asked.sent_mode and asked.mode != asked.sent_mode and not own.maps_mode:
        key, size, value = Obj.MODE, 1, MODE_CODE_SUM - int(asked.mode)
    elif sets_limits and torque != torque_limit_counts(asked.sent_torque_limit, own.torque_step_nm):
        key, size, value = int(own.limit_key), 2, torque
    elif sets_limits and speed != speed_limit_rpm(asked.sent_velocity_limit):
        key, size, value = Obj.MAX_SPEED, 4, speed
    else:
        return False
    sdo.request(key, size, value, FrameClass.SETUP, own, state, clock, frames)
    return True


def _poll(asked: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue) -> None:
    """While TPDOs should come, motion is not polled: that would hide a drive that has stopped hearing SYNC."""
    if asked.sent_mode and asked.drive_cause == ErrorKind.NONE:
        if clock.now_s - state.request_s >= SLOW_POLL_S - _EPSILON_S:
            _poll_slowly(asked, own, state, clock, frames)
        return
    turn = int(state.polls) % (
        _STOP_ROUND if clock.phase == Phase.STOPPING and asked.drive_state != State.IDLE else _ROUND
    )
    state.polls += 1
    if turn < len(_MOTION_POLLS):
        sdo.request(_MOTION_POLLS[turn], 0, 0, FrameClass.QUERY, own, state, clock, frames)
    else:
        _poll_slowly(asked, own, state, clock, frames)


def _poll_slowly(asked: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue) -> None:
    if asked.activity == Activity.BRAKE:  # the stop backs off as it rises
        sdo.request(Obj.BUS_VOLTAGE, 0, 0, FrameClass.QUERY, own, state, clock, frames)
        return
    count = int(state.slow_polls)
    state.slow_polls += 1
    if own.polls_torque and count % 2 == 0:  # no TPDO carries it
        sdo.request(Obj.TORQUE_ACTUAL, 0, 0, FrameClass.QUERY, own, state, clock, frames)
        return
    turn = (count // 2 if own.polls_torque else count) % 4
    commanding = asked.activity == Activity.COMMAND
    key, size, value = int(Obj.ERROR_CODE), 0, 0
    if turn == 1:
        key = Obj.BUS_VOLTAGE
    elif turn == 3 and own.temperature_key:
        key = int(own.temperature_key)
    elif turn == 0 and commanding:
        key = Obj.MODE_DISPLAY
    elif turn == 2 and commanding:  # again and again, in case the drive was busy when it changed
        key, size, value = int(own.limit_key), 2, torque_limit_counts(asked.torque_limit, own.torque_step_nm)
    sdo.request(key, size, value, FrameClass.SETUP if size else FrameClass.QUERY, own, state, clock, frames)


@block(memories=[Queue])
def synchronise(_i: Record, _o: Record, _p: Record, _s: Record, clock: Clock, frames: Queue) -> None:
    """Each axis that wants a SYNC has pushed one. The link sends a single one, after all their RPDOs."""
    kept, axis = 0, -1
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.id == Id.SYNC and frame.length == 0 and frame.flags == 0 and frame.role == FrameClass.QUERY:
            axis = frame.axis if axis < 0 else axis
            continue
        if kept != index:
            copy_frame(frame_at(frames, kept), frame)
        kept += 1
    frames.count = kept
    if axis >= 0:
        push_frame(frames, clock.now_ns, Id.SYNC, 0, FrameClass.QUERY, axis)
