"""A generic drive that follows the rig's mapping. A DBC describes no behaviour, so it models no vendor's firmware.

It starts only on a rising edge of `enable`, latches errors until they are cleared, and ignores a command with a bad
checksum or a frozen counter.
"""

import math

from twinrig.drivers.dbc.codec import Parameters, Slot, Slots, apply_command
from twinrig.drivers.dbc.packing import COUNTERS, find_page, has_bit, page_at, page_count, push_page, slots_of, unpack
from twinrig.sdk import (
    Clock,
    ErrorKind,
    FirmwareInputs,
    FirmwareOutputs,
    FrameClass,
    Queue,
    State,
    Values,
    address_of,
    block,
    floats_at,
    frame_at,
)

_COUNTER_COUNT, _SLOT_COUNT = len(COUNTERS), len(Slot)


class _Parameters(Parameters):
    watchdog_s: float
    self_clears: float
    infers_watchdog: float


class _State(Slots):
    may_start: float  # 1 once `enable` has been off since the last boot or error
    fed_s: float  # when the last valid command was received
    reported_s: float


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
) -> None:
    if motor.booting:
        for index in range(_COUNTER_COUNT + _SLOT_COUNT):
            floats_at(address_of(state))[index] = -1.0 if index < _COUNTER_COUNT else 0.0
        drive.enabled = state.may_start = 0.0
        return
    for index in range(commands.count):
        frame = frame_at(commands, index)
        number = find_page(frame, pages, fields, True, state)
        if number >= 0:
            unpack(frame, page_at(pages, number), fields, slots_of(state))
            state.fed_s = clock.now_s
            _update_enable(apply_command(params, state, drive), drive, params, state)
    if drive.enabled and clock.now_s - state.fed_s > params.watchdog_s:
        drive.watchdog_trips += 1
        state.cause = ErrorKind.WATCHDOG
    if motor.injected_fault or math.isnan(motor.velocity):
        state.cause = ErrorKind.FAULT
    if state.cause:
        drive.enabled = state.may_start = 0.0
    _fill_feedback_slots(motor, drive, params, state)
    for index in range(page_count(pages)):
        page = page_at(pages, index)
        is_due = math.floor(clock.now_s / page.period_s + 1e-6) > math.floor(state.reported_s / page.period_s + 1e-6)
        if is_due and page.is_sent and not page.to_drive:
            push_page(replies, clock.now_ns, FrameClass.FEEDBACK, params.axis, page, fields, slots_of(state), state)
    state.reported_s = clock.now_s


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


def _fill_feedback_slots(motor: FirmwareInputs, drive: FirmwareOutputs, params: _Parameters, state: _State) -> None:
    state.measured_position, state.measured_velocity = motor.position, motor.velocity
    state.measured_torque, state.measured_current = motor.torque, motor.torque / params.torque_constant
    state.measured_temperature, state.measured_bus_voltage = motor.temperature, motor.bus_voltage
    state.state = State.ENABLED if drive.enabled else State.IDLE
    state.flags = state.cause  # sets the watchdog flag, or the first error flag
