"""A plain drive that speaks the rig's mapping. A DBC holds no behaviour, so this is no vendor's firmware.

It starts only when `enable` goes from off to on, latches its errors until they are cleared, and ignores a command
with a bad checksum or a frozen counter.
"""

import math

from twinrig.drivers.dbc.codec import PARAMETERS, SLOTS, Slot, apply_command
from twinrig.drivers.dbc.packing import COUNTERS, find_page, has_bit, page_at, page_count, push_page, slots_of, unpack
from twinrig.loop.axis import FIRMWARE_INPUTS, FIRMWARE_OUTPUTS, ErrorKind, State
from twinrig.loop.block import block
from twinrig.loop.io.frames import FrameClass, Queue, frame_at
from twinrig.loop.jit.primitives import Struct, address_of, floats_at
from twinrig.loop.layout import Clock, Values

_COUNTER_COUNT, _SLOT_COUNT = len(COUNTERS), len(Slot)


@block(
    reads=FIRMWARE_INPUTS,
    writes=FIRMWARE_OUTPUTS,
    parameters=[*PARAMETERS, "watchdog_s", "self_clears", "infers_watchdog"],
    state=SLOTS | dict.fromkeys(("may_start", "fed_s", "reported_s"), 0.0),
    memories=[Queue, Queue, Values, Values],
)
def firmware(
    motor: Struct,
    drive: Struct,
    own: Struct,
    state: Struct,
    clock: Clock,
    commands: Struct,
    replies: Struct,
    pages: Struct,
    fields: Struct,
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
            _follow(apply_command(own, state, drive), drive, own, state)
    if drive.enabled and clock.now_s - state.fed_s > own.watchdog_s:
        drive.watchdog_trips += 1
        state.cause = ErrorKind.WATCHDOG
    if motor.injected_fault or math.isnan(motor.velocity):
        state.cause = ErrorKind.FAULT
    if state.cause:
        drive.enabled = state.may_start = 0.0
    _measure(motor, drive, own, state)
    for index in range(page_count(pages)):
        page = page_at(pages, index)
        is_due = math.floor(clock.now_s / page.period_s + 1e-6) > math.floor(state.reported_s / page.period_s + 1e-6)
        if is_due and page.is_sent and not page.to_drive:
            push_page(replies, clock.now_ns, FrameClass.FEEDBACK, own.axis, page, fields, slots_of(state), state)
    state.reported_s = clock.now_s


def _follow(wants_power: bool, drive: Struct, own: Struct, state: Struct) -> None:
    is_unreported = state.cause == ErrorKind.WATCHDOG and own.infers_watchdog != 0  # so nobody would think to clear it
    if state.clear or (not wants_power and (is_unreported or not has_bit(own.mapped, Slot.CLEAR))):
        state.cause = state.clear = 0.0
    if state.cause == ErrorKind.WATCHDOG and (own.self_clears or not own.has_switch):
        state.cause, state.may_start = ErrorKind.NONE, 1.0
    if not (wants_power and own.has_switch):
        state.may_start = 1.0
    drive.enabled = wants_power and state.may_start != 0 and state.cause == ErrorKind.NONE


def _measure(motor: Struct, drive: Struct, own: Struct, state: Struct) -> None:
    state.measured_position, state.measured_velocity = motor.position, motor.velocity
    state.measured_torque, state.measured_current = motor.torque, motor.torque / own.torque_constant
    state.measured_temperature, state.measured_bus_voltage = motor.temperature, motor.bus_voltage
    state.state = State.ENABLED if drive.enabled else State.IDLE
    state.flags = state.cause  # the watchdog's bit, or the first of the others
