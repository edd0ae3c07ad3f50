"""A generic drive that follows the mapping. A mapping describes no behaviour, so it models no vendor's firmware.

It starts only on a rising edge of `enable` or after every step of its enable sequence, latches errors until they are
cleared, and ignores a command with a bad checksum or a frozen counter.
"""

import math

from twinrig.loop.axis import ErrorKind, FirmwareInputs, FirmwareOutputs, State
from twinrig.loop.block import block, values_of
from twinrig.loop.io.frames import FrameClass, Queue, frame_at
from twinrig.loop.jit.primitives import address_of, float32_from_bits, floats_at
from twinrig.loop.layout import Clock, Values
from twinrig.sdk.emulator import DriveModel, is_booting, is_due, latch_errors
from twinrig.sdk.mapped.decoders import apply_command
from twinrig.sdk.mapped.sequences import DriveProgress, follow_commands, is_step, set_controls, step_at
from twinrig.sdk.mapped.slots import FIRST_OWN_SLOT, Parameters, Slot, Slots
from twinrig.sdk.messages.packing import (
    COUNTERS,
    Purpose,
    find_page,
    has_bit,
    page_at,
    page_count,
    push_page,
    slots_of,
    unpack,
)

PARAMETER_WIDTH = 3  # each parameter has its index, its value, and its value at power-on
_COUNTER_COUNT = len(COUNTERS)


class _Parameters(Parameters):
    watchdog_s: float
    self_clears: float
    infers_watchdog: float
    first_parameter: float  # its index in the third table, after the steps
    serial_number: float
    watchdog_at: float  # the index of the watchdog's value in that table, or 0 if it is no parameter
    watchdog_unit_s: float
    watchdog_is_float: float


class _OwnSlots(Slots):
    parameter_index: float
    parameter_value: float
    serial_number: float
    version_0: float = 1.0
    version_1: float
    version_2: float


class _State(_OwnSlots, DriveProgress, DriveModel):
    may_start: float  # 1 once `enable` has been off since the last boot or error
    reported_s: float
    idle_conditions: float  # those of the last step of the disable or clear sequence that was received
    requested: float  # a bit for each page that is to be sent as a reply


def _reset(params: _Parameters, state: _State, steps: Values) -> None:
    for index in range(_COUNTER_COUNT + FIRST_OWN_SLOT):
        floats_at(address_of(state))[index] = -1.0 if index < _COUNTER_COUNT else 0.0
    set_controls(state, step_at(steps, 0))
    state.may_start, state.progress, state.serial_number = params.last_enable > 0, 0.0, params.serial_number
    for at in range(int(params.first_parameter), steps.count, PARAMETER_WIDTH):
        values_of(steps)[at + 1] = values_of(steps)[at + 2]


@block
def firmware(
    motor: FirmwareInputs,
    drive: FirmwareOutputs,
    params: _Parameters,
    state: _State,
    clock: Clock,
    commands: Queue,
    replies: Queue,
    pages: Values,
    fields: Values,
    steps: Values,
) -> None:
    if is_booting(motor, drive, state, clock):
        _reset(params, state, steps)
        return
    for index in range(commands.count):
        frame = frame_at(commands, index)
        number = find_page(frame, pages, fields, True, state)
        if number < 0:
            continue
        page = page_at(pages, number)
        unpack(frame, page, fields, slots_of(state))
        if page.purpose == Purpose.REQUEST:
            state.requested = int(state.requested) | int(page.replies)
            state.fed_s = clock.now_s if params.polls_feed_watchdog else state.fed_s
        elif page.purpose < Purpose.REQUEST:
            state.fed_s = clock.now_s
            _follow_sequences(number, params, state, steps)
            _update_enable(apply_command(params, state, drive), drive, params, state)
        elif _access_parameter(page.purpose, params, state, steps):
            answer = page_at(pages, page_count(pages) - 1)
            push_page(replies, clock.now_ns, FrameClass.OTHER, params.axis, answer, fields, slots_of(state), state)
    latch_errors(motor, drive, state, clock, _watchdog_s(params, steps))
    if state.cause:
        state.may_start = 0.0
    _fill_feedback_slots(motor, drive, params, state, steps)
    for index in range(page_count(pages)):
        page = page_at(pages, index)
        is_cyclic = page.purpose == Purpose.CYCLIC and page.is_sent != 0 and not page.to_drive
        if has_bit(state.requested, min(index, 63)) or (
            is_cyclic and is_due(page.period_s, state.reported_s, clock.now_s)
        ):
            push_page(replies, clock.now_ns, FrameClass.FEEDBACK, params.axis, page, fields, slots_of(state), state)
    state.reported_s, state.requested = clock.now_s, 0.0


def _watchdog_s(params: _Parameters, table: Values) -> float:
    if not params.watchdog_at:
        return params.watchdog_s
    raw = values_of(table)[int(params.watchdog_at)]
    count = float32_from_bits(int(raw)) if params.watchdog_is_float else raw
    return count * params.watchdog_unit_s if count > 0 else math.inf


def _follow_sequences(page: int, params: _Parameters, state: _State, steps: Values) -> None:
    follow_commands(page, params, state, steps)
    for index in range(int(params.last_enable) + 1, int(params.last_clear) + 1):
        step = step_at(steps, index)
        if is_step(state, step, page):
            state.idle_conditions = step.until
            if index > params.last_disable and (step.page >= 0 or not is_step(state, step_at(steps, 0), page)):
                state.clear = 1.0


def _access_parameter(purpose: float, params: _Parameters, state: _State, table: Values) -> bool:
    """Read or write the requested parameter, and return whether to reply."""
    for at in range(int(params.first_parameter), table.count, PARAMETER_WIDTH):
        if values_of(table)[at] == state.parameter_index:
            if purpose == Purpose.WRITE_PARAMETER:
                values_of(table)[at + 1] = state.parameter_value
            state.parameter_value = values_of(table)[at + 1]
            return bool(purpose == Purpose.READ_PARAMETER)
    return False


def _update_enable(requests_enable: bool, drive: FirmwareOutputs, params: _Parameters, state: _State) -> None:
    """Clear errors, and enable or disable the drive, as a received command requires."""
    # The host cannot see an unreported timeout, so a disable command clears it.
    is_unreported = state.cause == ErrorKind.WATCHDOG and params.infers_watchdog != 0
    if state.clear or (not requests_enable and (is_unreported or not has_bit(params.mapped, Slot.CLEAR))):
        state.cause = state.clear = 0.0
    if state.cause == ErrorKind.WATCHDOG and (params.self_clears or not params.has_switch):
        state.cause, state.may_start = ErrorKind.NONE, 1.0
    if not (requests_enable and params.has_switch):
        state.may_start = 1.0
    drive.enabled = requests_enable and state.may_start != 0 and state.cause == ErrorKind.NONE


def _fill_feedback_slots(
    motor: FirmwareInputs, drive: FirmwareOutputs, params: _Parameters, state: _State, steps: Values
) -> None:
    state.measured_position, state.measured_velocity = motor.position, motor.velocity
    state.measured_torque, state.measured_current = motor.torque, motor.torque / params.torque_constant
    state.measured_temperature, state.measured_bus_voltage = motor.temperature, motor.bus_voltage
    state.state = State.ENABLED if drive.enabled else State.IDLE
    state.flags = state.cause  # sets the watchdog flag, or the first error flag
    state.conditions = 0.0 if state.progress else state.idle_conditions
    is_refused = state.cause != ErrorKind.NONE or (state.progress == params.last_enable and not drive.enabled)
    for index in range(1, 1 if is_refused else int(state.progress) + 1):
        state.conditions = int(state.conditions) | int(step_at(steps, index).until)
