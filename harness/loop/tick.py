"""The tick: wait for the deadline, run the steps of the current phase, and record a row.

The same code serves every rig and batch simulation. Only the list of steps differs.
"""

import errno

from twinrig.loop.clock import monotonic_ns, wait_until
from twinrig.loop.io.frames import HostRequest, Queue, push_copy
from twinrig.loop.jit.primitives import (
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
from twinrig.loop.layout import SUPERVISOR_MUTEX_OFFSET, TIMING_COLUMNS, Header, Phase, RingHeader, Row, Step, Trip
from twinrig.loop.rings import claim, item_address, publish

STEP_BYTES = Step.dtype.itemsize
REVIEW = 0  # the entry of a step that runs `_review_phase`, so that a trip stops the motors in the same tick
FOREVER = 2**62
_TIMING_COUNT = len(TIMING_COLUMNS)
_BUSY = errno.EBUSY


def run_ticks(base: int, count: int) -> int:
    """Run `count` ticks, or until the instance closes. In virtual time, also return when the phase changes."""
    header = record_at(base, Header)
    if header.guarded:
        mutex_lock(base)
    if header.realtime and header.origin_ns == 0:
        header.origin_ns = monotonic_ns()
    for _ in range(count):
        initial_phase = header.phase
        woke_ns = _await_tick(header) if header.realtime else 0
        header.sequence += 1
        fence()
        _begin_tick(header)
        phase = header.phase
        _run_steps(header)
        _end_tick(header)
        if phase & (Phase.RUNNING | Phase.STOPPING) and header.recorded_count:
            _record_row(header, phase, woke_ns)
        header.tick += 1
        fence()
        header.sequence += 1
        if header.phase == Phase.CLOSED or (header.phase != initial_phase and not header.realtime):
            break
    if header.guarded:
        mutex_unlock(base)
    return 0


def _await_tick(header: Header) -> int:
    # Deadlines count from the origin, not from now, or lateness would add up as drift.
    deadline_ns = header.origin_ns + header.tick * header.period_ns
    woke_ns = wait_until(deadline_ns, header.spin_ns)
    late_ns = woke_ns - deadline_ns
    # Ticks whose deadlines have passed are skipped, so that frames are never sent in a burst.
    header.skipped = late_ns // header.period_ns
    header.tick += header.skipped
    if header.served_period_ns:
        header.periods_lost += late_ns // header.served_period_ns
        header.longest_gap_ns = max(header.longest_gap_ns, late_ns)
    return woke_ns


def _begin_tick(header: Header) -> None:
    table = floats_at(address_of(header) + header.table)
    header.now_ns = header.tick * header.period_ns
    if header.guarded:
        _watch_supervisor(header)
    if header.stop_request:
        _trip(header, header.stop_request, 0)
    _take_requests(header)
    if header.phase == Phase.SETUP and header.start_request and table[Row.TRIP * header.lanes] == Trip.NONE:
        header.phase = Phase.RUNNING
        header.start_tick = header.tick
        header.skipped = 0
    header.run_tick = header.tick - header.start_tick if header.start_tick >= 0 else -1
    table[Row.UNSTOPPED * header.lanes] = 0.0


def _watch_supervisor(header: Header) -> None:
    """Trip if the supervisor has died or hung.

    Time-outs count only ticks that ran, so a pause of the whole computer is not mistaken for a hang.
    """
    if not header.supervisor_lost:
        has_heartbeat = header.supervisor_beat != header.supervisor_seen
        header.supervisor_seen = header.supervisor_beat
        header.supervisor_silent_ticks = 0 if has_heartbeat else header.supervisor_silent_ticks + 1
        if mutex_trylock(address_of(header) + SUPERVISOR_MUTEX_OFFSET) != _BUSY:
            header.supervisor_lost = 1
            _trip(header, Trip.SUPERVISOR_DIED, 0)
        elif header.supervisor_silent_ticks > header.hang_ticks:
            _trip(header, Trip.SUPERVISOR_HUNG, 0)
    # The running phase ends without Python's help. Set-up and restoring need Python, so they have a time-out.
    waiting = header.sequencer_beat == header.sequencer_seen and header.phase & (Phase.SETUP | Phase.STOPPED)
    header.sequencer_seen = header.sequencer_beat
    header.sequencer_silent_ticks = header.sequencer_silent_ticks + 1 if waiting else 0
    if header.phase == Phase.SETUP and header.sequencer_silent_ticks > header.sequencer_timeout_ticks:
        _trip(header, Trip.SUPERVISOR_HUNG, 0)


def _trip(header: Header, cause: int, source: int) -> None:
    """Record a trip in every lane that has none yet."""
    table = floats_at(address_of(header) + header.table)
    if header.phase <= Phase.RUNNING:
        for lane in range(header.lanes):
            if table[Row.TRIP * header.lanes + lane] == Trip.NONE:
                table[Row.TRIP * header.lanes + lane] = cause
                table[Row.TRIP_SOURCE * header.lanes + lane] = source


def _take_requests(header: Header) -> None:
    """Apply the values and queue the frames that Python has requested."""
    base = address_of(header)
    requests = record_at(base + header.requests, RingHeader)
    while requests.read < requests.written:
        fence()
        request = record_at(item_address(requests, requests.read), HostRequest)
        if not request.queue:
            floats_at(base + header.table)[request.row] = request.value
        elif header.phase != Phase.STOPPING:  # a pending enable frame must not undo the stop
            frame = push_copy(record_at(base + request.queue, Queue), request.frame)
            frame.time_ns = header.now_ns
            frame.due_ns = header.now_ns
        requests.read += 1


def _run_steps(header: Header) -> None:
    base = address_of(header)
    for index in range(header.step_count):
        step = record_at(base + header.steps + index * STEP_BYTES, Step)
        if not step.phases & header.phase:  # the later steps of a cycle have no phases of their own
            continue
        header.current_step = index
        if step.entry == REVIEW:
            _review_phase(header)
            continue
        # Models take one fixed step for each tick that was missed.
        extra_steps = header.skipped if step.catches_up else 0
        _shift_time(header, -extra_steps - 1)
        for _ in range(extra_steps + 1):
            _shift_time(header, 1)
            if step.span:
                _run_cycle(header, index, step)
            elif call_entry(step.entry, base, address_of(step)):
                _trip(header, Trip.BLOCK_RAISED, index)
    header.current_step = -1


def _run_cycle(header: Header, first_index: int, first: Step) -> None:
    """Run some steps in turn, once for each fraction of the period."""
    now_ns, header.substeps = header.now_ns, first.substeps
    for substep in range(first.substeps):
        header.now_ns = now_ns + substep * header.period_ns // first.substeps
        for offset in range(first.span):
            step, header.current_step = record_at(address_of(first) + offset * STEP_BYTES, Step), first_index + offset
            if call_entry(step.entry, address_of(header), address_of(step)):
                _trip(header, Trip.BLOCK_RAISED, header.current_step)
    header.now_ns, header.substeps = now_ns, 0


def _shift_time(header: Header, ticks: int) -> None:
    header.run_tick += ticks
    header.now_ns += ticks * header.period_ns


def _review_phase(header: Header) -> None:
    """End the running phase once every episode has tripped or finished. In a batch, deactivate those that have."""
    table = floats_at(address_of(header) + header.table)
    lanes = header.lanes
    running_count = 0
    active_if_ended = 0.0 if header.batch else 1.0
    for lane in range(lanes):
        is_running = (table[Row.TRIP * lanes + lane] == Trip.NONE) & (table[Row.DONE * lanes + lane] == 0.0)
        is_running &= table[Row.FINISHED * lanes + lane] == 0.0
        running_count += is_running
        table[Row.ACTIVE * lanes + lane] *= 1.0 if is_running else active_if_ended
    if running_count == 0:
        _end_running(header)


def _end_running(header: Header) -> None:
    header.end_tick = header.tick
    header.phase = Phase.CLOSED if header.batch else Phase.STOPPING


def _end_tick(header: Header) -> None:
    if header.phase == Phase.RUNNING:
        if header.run_tick + 1 >= header.duration_ticks:
            _end_running(header)
    elif header.phase == Phase.STOPPING:
        if floats_at(address_of(header) + header.table)[Row.UNSTOPPED * header.lanes] == 0.0:
            header.phase = Phase.STOPPED
    elif header.phase == Phase.STOPPED:
        abandoned = header.supervisor_lost or header.sequencer_silent_ticks > header.sequencer_timeout_ticks
        if header.close_request or abandoned:
            header.phase = Phase.CLOSED


def _record_row(header: Header, phase: int, woke_ns: int) -> None:
    base = address_of(header)
    ring = record_at(base + header.rows, RingHeader)
    address = claim(ring) if header.start_tick >= 0 else 0
    if not address:
        return
    row, table, recorded = floats_at(address), floats_at(base + header.table), integers_at(base + header.recorded)
    for column in range(header.recorded_count):
        row[_TIMING_COUNT + column] = table[recorded[column]]
    deadline_ns = header.origin_ns + header.now_ns if header.realtime else 0
    ended_ns = monotonic_ns() if header.realtime else 0
    row[0] = header.run_tick * header.period_ns / 1e9
    row[1] = header.now_ns / 1e9
    row[2] = phase
    row[3] = (woke_ns - deadline_ns + header.skipped * header.period_ns) / 1e9
    row[4] = (ended_ns - woke_ns) / 1e9
    row[5] = header.skipped + (ended_ns > deadline_ns + header.period_ns)
    publish(ring)
