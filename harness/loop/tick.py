"""The tick: wait for the deadline, run the steps of the present phase, record a row.

It is the same for every rig and for batch simulation. What differs is the list of steps.
"""

import errno

from twinrig.loop.clock import monotonic_ns, wait_until
from twinrig.loop.io.frames import ORDER, QUEUE, push_copy
from twinrig.loop.jit.primitives import (
    Record,
    address_of,
    call_entry,
    fence,
    floats_at,
    integers_at,
    mutex_lock,
    mutex_trylock,
    mutex_unlock,
    record_at,
)
from twinrig.loop.layout import MACHINE, RING, STEP, SUPERVISOR_MUTEX_OFFSET, TIMING_COLUMNS, Phase, Row, Trip
from twinrig.loop.rings import claim, item_address, publish

STEP_BYTES = STEP.itemsize
REVIEW = 0  # a step with this entry reviews the phase, so that a trip stops the motors in the same tick
FOREVER = 2**62
_TIMING_COUNT = len(TIMING_COLUMNS)
_BUSY = errno.EBUSY


def run_ticks(base: int, count: int) -> int:
    """Run `count` ticks, or until the machine closes. In virtual time, also return when the phase changes."""
    machine = record_at(base, MACHINE)
    if machine.guarded:
        mutex_lock(base)
    if machine.realtime and machine.origin_ns == 0:
        machine.origin_ns = monotonic_ns()
    for _ in range(count):
        entered_in = machine.phase
        woke_ns = _await_tick(machine) if machine.realtime else 0
        machine.sequence += 1
        fence()
        _begin_tick(machine)
        phase = machine.phase
        _run_steps(machine)
        _end_tick(machine)
        if phase & (Phase.RUNNING | Phase.STOPPING) and machine.recorded_count:
            _record_row(machine, phase, woke_ns)
        machine.tick += 1
        fence()
        machine.sequence += 1
        if machine.phase == Phase.CLOSED or (machine.phase != entered_in and not machine.realtime):
            break
    if machine.guarded:
        mutex_unlock(base)
    return 0


def _await_tick(machine: Record) -> int:
    # Deadlines count from the origin, not from now, or lateness would add up as drift.
    deadline_ns = machine.origin_ns + machine.tick * machine.period_ns
    woke_ns = wait_until(deadline_ns, machine.spin_ns)
    late_ns = woke_ns - deadline_ns
    # Ticks whose time has passed are skipped, so nothing is ever sent in a burst.
    machine.skipped = late_ns // machine.period_ns
    machine.tick += machine.skipped
    if machine.served_period_ns:
        machine.periods_lost += late_ns // machine.served_period_ns
        machine.longest_gap_ns = max(machine.longest_gap_ns, late_ns)
    return woke_ns


def _begin_tick(machine: Record) -> None:
    table = floats_at(address_of(machine) + machine.table)
    machine.now_ns = machine.tick * machine.period_ns
    if machine.guarded:
        _watch_supervisor(machine)
    if machine.stop_request:
        _trip(machine, machine.stop_request, 0)
    _take_orders(machine)
    if machine.phase == Phase.SETUP and machine.start_request and table[Row.TRIP * machine.lanes] == Trip.NONE:
        machine.phase = Phase.RUNNING
        machine.start_tick = machine.tick
        machine.skipped = 0
    machine.run_tick = machine.tick - machine.start_tick if machine.start_tick >= 0 else -1
    table[Row.UNSTOPPED * machine.lanes] = 0.0


def _watch_supervisor(machine: Record) -> None:
    """Silence is counted in ticks that ran, so a pause of the whole computer is not taken for a hang."""
    if not machine.supervisor_lost:
        beating = machine.supervisor_beat != machine.supervisor_seen
        machine.supervisor_seen = machine.supervisor_beat
        machine.supervisor_silent_ticks = 0 if beating else machine.supervisor_silent_ticks + 1
        if mutex_trylock(address_of(machine) + SUPERVISOR_MUTEX_OFFSET) != _BUSY:
            machine.supervisor_lost = 1
            _trip(machine, Trip.SUPERVISOR_DIED, 0)
        elif machine.supervisor_silent_ticks > machine.hang_ticks:
            _trip(machine, Trip.SUPERVISOR_HUNG, 0)
    # A run ends by itself. Set-up and restoring wait for Python, but not for ever.
    waiting = machine.conductor_beat == machine.conductor_seen and machine.phase & (Phase.SETUP | Phase.STOPPED)
    machine.conductor_seen = machine.conductor_beat
    machine.conductor_silent_ticks = machine.conductor_silent_ticks + 1 if waiting else 0
    if machine.phase == Phase.SETUP and machine.conductor_silent_ticks > machine.patience_ticks:
        _trip(machine, Trip.SUPERVISOR_HUNG, 0)


def _trip(machine: Record, cause: int, source: int) -> None:
    table = floats_at(address_of(machine) + machine.table)
    if machine.phase <= Phase.RUNNING:
        for lane in range(machine.lanes):
            if table[Row.TRIP * machine.lanes + lane] == Trip.NONE:
                table[Row.TRIP * machine.lanes + lane] = cause
                table[Row.TRIP_SOURCE * machine.lanes + lane] = source


def _take_orders(machine: Record) -> None:
    base = address_of(machine)
    orders = record_at(base + machine.orders, RING)
    while orders.read < orders.written:
        fence()
        order = record_at(item_address(orders, orders.read), ORDER)
        if not order.queue:
            floats_at(base + machine.table)[order.row] = order.value
        elif machine.phase != Phase.STOPPING:  # an "enable" that was on its way must not undo the stop
            frame = push_copy(record_at(base + order.queue, QUEUE), order.frame)
            frame.time_ns = machine.now_ns
            frame.due_ns = machine.now_ns
        orders.read += 1


def _run_steps(machine: Record) -> None:
    base = address_of(machine)
    for index in range(machine.step_count):
        step = record_at(base + machine.steps + index * STEP_BYTES, STEP)
        if not step.phases & machine.phase:
            continue
        machine.current_step = index
        if step.entry == REVIEW:
            _review_phase(machine)
            continue
        # Models take one fixed step for each tick that was missed.
        extra_steps = machine.skipped if step.catches_up else 0
        _shift_time(machine, -extra_steps - 1)
        for _ in range(extra_steps + 1):
            _shift_time(machine, 1)
            if call_entry(step.entry, base, address_of(step)):
                _trip(machine, Trip.BLOCK_RAISED, index)
    machine.current_step = -1


def _shift_time(machine: Record, ticks: int) -> None:
    machine.run_tick += ticks
    machine.now_ns += ticks * machine.period_ns


def _review_phase(machine: Record) -> None:
    table = floats_at(address_of(machine) + machine.table)
    lanes = machine.lanes
    going = 0
    if_ended = 0.0 if machine.batch else 1.0
    for lane in range(lanes):
        goes = (table[Row.TRIP * lanes + lane] == Trip.NONE) & (table[Row.DONE * lanes + lane] == 0.0)
        going += goes
        table[Row.ACTIVE * lanes + lane] *= 1.0 if goes else if_ended
    if going == 0:
        _end_running(machine)


def _end_running(machine: Record) -> None:
    machine.end_tick = machine.tick
    machine.phase = Phase.CLOSED if machine.batch else Phase.STOPPING


def _end_tick(machine: Record) -> None:
    if machine.phase == Phase.RUNNING:
        if machine.run_tick + 1 >= machine.duration_ticks:
            _end_running(machine)
    elif machine.phase == Phase.STOPPING:
        if floats_at(address_of(machine) + machine.table)[Row.UNSTOPPED * machine.lanes] == 0.0:
            machine.phase = Phase.STOPPED
    elif machine.phase == Phase.STOPPED:
        abandoned = machine.supervisor_lost or machine.conductor_silent_ticks > machine.patience_ticks
        if machine.close_request or abandoned:
            machine.phase = Phase.CLOSED


def _record_row(machine: Record, phase: int, woke_ns: int) -> None:
    base = address_of(machine)
    ring = record_at(base + machine.rows, RING)
    address = claim(ring) if machine.start_tick >= 0 else 0
    if not address:
        return
    row, table, recorded = floats_at(address), floats_at(base + machine.table), integers_at(base + machine.recorded)
    for column in range(machine.recorded_count):
        row[_TIMING_COUNT + column] = table[recorded[column]]
    deadline_ns = machine.origin_ns + machine.now_ns if machine.realtime else 0
    ended_ns = monotonic_ns() if machine.realtime else 0
    row[0] = machine.run_tick * machine.period_ns / 1e9
    row[1] = machine.now_ns / 1e9
    row[2] = phase
    row[3] = (woke_ns - deadline_ns + machine.skipped * machine.period_ns) / 1e9
    row[4] = (ended_ns - woke_ns) / 1e9
    row[5] = machine.skipped + (ended_ns > deadline_ns + machine.period_ns)
    publish(ring)
