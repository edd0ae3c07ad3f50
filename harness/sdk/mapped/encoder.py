"""The command encoder of a mapped drive."""

import math

from twinrig.loop.axis import NEVER, Activity, EncoderInputs, Mode, State
from twinrig.loop.block import block
from twinrig.loop.io.frames import FrameClass, Queue, copy_frame, frame_at
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Values
from twinrig.sdk.codec import frame_class_of
from twinrig.sdk.mapped.sequences import HostProgress, next_step, set_controls, step_at
from twinrig.sdk.mapped.slots import Parameters, Slot
from twinrig.sdk.messages.packing import Purpose, has_bit, page_at, page_count, push_page, slots_of

CONTROL_PERIOD_S = 0.01  # a message with no setpoint is sent when it changes, and at this period
CLEAR_S = 0.03  # how long `clear` stays on, and then off
CLEAR_REQUEST_ID = -1
_SETPOINT_BITS = (1 << Slot.TORQUE_LIMIT) - 1
_RESEND_S = 0.05  # a step's message is repeated until the drive confirms it


class _EncoderParameters(Parameters):
    neutral_mode: float
    off_mode: float
    brakes: float  # 1 if the mapping has a velocity mode and a state signal
    poll_every: float
    has_polls: float


class _EncoderState(HostProgress):
    control_s: float  # when the messages without setpoints are next due
    cleared_s: float = NEVER  # when clearing errors last began
    resend_s: float
    ticks: float


def _take_clear_request(frames: Queue, axis: float) -> bool:
    """Remove any request to clear errors from the queue, and return whether there was one.

    Set-up code does not know the rolling counter, so it makes the request with a frame that is never sent.
    """
    count = frames.count
    frames.count = 0
    for index in range(count):
        frame = frame_at(frames, index)
        if not (frame.axis == axis and frame.id == CLEAR_REQUEST_ID):
            copy_frame(frame_at(frames, frames.count), frame)
            frames.count += 1
    return bool(frames.count < count)


def _fill_slots(inputs: EncoderInputs, activity: float, params: _EncoderParameters, state: _EncoderState) -> None:
    """Set the command slots for the current activity."""
    state.enable = Activity.ZERO_TORQUE <= activity <= Activity.BRAKE
    has_limits = state.is_up != 0 or not params.last_enable
    state.torque_limit = inputs.torque_limit if has_limits else 0.0
    state.velocity_limit = inputs.velocity_limit if has_limits else 0.0
    if activity == Activity.COMMAND or activity == Activity.HOLD:
        state.mode, state.position, state.velocity = inputs.mode, inputs.position, inputs.velocity
        state.torque, state.kp, state.kd = inputs.torque, inputs.kp, inputs.kd
        return
    state.position = inputs.drive_position if math.isfinite(inputs.drive_position) else 0.0
    state.velocity = state.torque = state.kp = state.kd = 0.0
    if activity == Activity.BRAKE:
        state.mode = Mode.VELOCITY
        return
    state.mode = params.neutral_mode if state.enable else params.off_mode
    if params.neutral_mode in (Mode.VELOCITY, Mode.POSITION):  # the only way to command zero torque in these modes
        state.torque_limit = 0.0


def _possible_activity(inputs: EncoderInputs, params: _EncoderParameters, state: _EncoderState, now_s: float) -> float:
    """Return the activity, or the nearest to it that this drive can do in its present state."""
    activity = inputs.activity
    if activity <= Activity.KEEPALIVE and (now_s < state.cleared_s + 2 * CLEAR_S or state.step > params.last_disable):
        return Activity.KEEPALIVE if params.has_switch else Activity.DISABLE
    if activity == Activity.BRAKE and params.brakes and inputs.drive_state == State.UNKNOWN:
        return Activity.POLL  # a brake command sets the enable signal, so wait until the drive is known to be enabled
    if activity in (Activity.HOLD, Activity.BRAKE) and not (params.brakes and inputs.drive_state == State.ENABLED):
        return Activity.DISABLE
    return Activity.POLL if activity == Activity.KEEPALIVE and not params.has_switch else activity


def _push_step_messages(
    first: float,
    role: int,
    params: _EncoderParameters,
    state: _EncoderState,
    clock: Clock,
    frames: Queue,
    pages: Values,
    fields: Values,
    steps: Values,
) -> None:
    """Send the messages of the steps from `first` to the present one.

    All have the present step's values, since those of an earlier step could enable the drive again.
    """
    for index in range(int(first), int(state.step) + 1):
        step = step_at(steps, index)
        if step.page >= 0:
            push_page(
                frames, clock.now_ns, role, params.axis, page_at(pages, int(step.page)), fields, slots_of(state), state
            )
    state.resend_s = clock.now_s + _RESEND_S


def _push_polls(
    params: _EncoderParameters, state: _EncoderState, clock: Clock, frames: Queue, pages: Values, fields: Values
) -> None:
    role = FrameClass.POLL if params.polls_feed_watchdog else FrameClass.QUERY
    for index in range(page_count(pages)):
        page = page_at(pages, index)
        if page.purpose == Purpose.REQUEST and math.isfinite(page.period_s):
            every = max(int(page.period_s / clock.dt_s + 1e-6), 1) if page.period_s else int(params.poll_every)
            if (int(state.ticks) + index) % every == 0:  # the index spreads slow polls over different ticks
                push_page(frames, clock.now_ns, role, params.axis, page, fields, slots_of(state), state)


@block
def encode(
    inputs: EncoderInputs,
    _: Record,
    params: _EncoderParameters,
    state: _EncoderState,
    clock: Clock,
    frames: Queue,
    pages: Values,
    fields: Values,
    steps: Values,
) -> None:
    begins_clearing, earlier_step = _take_clear_request(frames, params.axis), state.step
    if begins_clearing:
        state.cleared_s = clock.now_s
    activity = _possible_activity(inputs, params, state, clock.now_s)
    if begins_clearing and params.last_clear > params.last_disable:
        state.step, state.is_up = params.last_disable + 1, 0.0
    elif params.last_clear:
        state.step = next_step(inputs, activity, params, state, clock.now_s, steps)
    is_new_step = state.step != earlier_step
    if is_new_step:
        state.step_s = clock.now_s
        activity = Activity.DISABLE if activity <= Activity.POLL else activity  # a disable sequence is finished
    if activity > Activity.POLL:
        before = (state.mode, state.enable, state.clear, state.torque_limit, state.velocity_limit)
        _fill_slots(inputs, activity, params, state)
        state.negative_torque_limit = -state.torque_limit
        state.clear = not state.enable and clock.now_s < state.cleared_s + CLEAR_S
        changed = is_new_step or before != (
            state.mode,
            state.enable,
            state.clear,
            state.torque_limit,
            state.velocity_limit,
        )
        sends_controls = changed or activity == Activity.DISABLE or clock.now_s >= state.control_s
        if sends_controls:
            state.control_s = clock.now_s + CONTROL_PERIOD_S - 1e-9
        role = frame_class_of(activity)
        mode = state.mode if Activity.COMMAND <= activity <= Activity.BRAKE else 0.0
        set_controls(state, step_at(steps, state.step))
        for index in range(page_count(pages)):
            page = page_at(pages, index)
            is_due = has_bit(page.modes, mode) and (sends_controls or int(page.carries) & _SETPOINT_BITS != 0)
            clears = begins_clearing and page.purpose == Purpose.ON_EVENT and has_bit(page.carries, Slot.CLEAR)
            if is_due or (clears and page.is_sent):
                push_page(frames, clock.now_ns, role, params.axis, page, fields, slots_of(state), state)
        is_unconfirmed = (
            step_at(steps, state.step).until != 0 and state.step <= params.last_enable and clock.now_s >= state.resend_s
        )
        if params.last_enable < state.step <= params.last_disable and (is_new_step or activity == Activity.DISABLE):
            _push_step_messages(params.last_enable + 1, role, params, state, clock, frames, pages, fields, steps)
        elif not state.is_up and (is_new_step or is_unconfirmed):
            _push_step_messages(state.step, role, params, state, clock, frames, pages, fields, steps)
    if params.has_polls and inputs.activity != Activity.SILENT:
        _push_polls(params, state, clock, frames, pages, fields)
    state.ticks += 1
