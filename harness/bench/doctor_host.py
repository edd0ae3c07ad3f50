"""What the doctor finds out about this computer's timing."""

from collections.abc import Iterator

import numpy as np

from twinrig.bench import realtime
from twinrig.files.link import Finding
from twinrig.files.rig import Rig
from twinrig.loop.layout import TIMING_COLUMNS, Phase
from twinrig.loop.program import Program

_JITTER_S = 1.0


def examine_host(rig: Rig, period_ns: int) -> Iterator[Finding]:
    if realtime.take_priority(realtime.ENGINE_PRIORITY):
        realtime.pin(last_core=True)
        yield Finding("ok", "priority", "real-time priority is allowed")
    else:
        yield Finding("warning", "priority", "real-time priority is not allowed", realtime.HOW_TO_GET_PRIORITY)
    if not realtime.may_lock_memory():
        yield Finding("warning", "memory", "too little memory may be locked", realtime.HOW_TO_GET_PRIORITY)
    ticks = max(round(_JITTER_S * 1e9 / period_ns), 10)
    program = Program(period_ns)
    program.signal("nothing", "")
    machine = program.build(
        ring_rows=ticks, realtime=1, spin_ns=realtime.spin_ns(period_ns), phase=Phase.RUNNING, start_tick=0
    )
    machine.run(ticks)
    columns = dict(zip(TIMING_COLUMNS, machine.rows.take().T, strict=False))
    late_s, missed = columns["tick.late"], columns["tick.missed"].sum() / ticks
    found = (
        f"at {1e9 / period_ns:g} Hz ticks start {1e6 * np.percentile(late_s, 99):.3g} us late (p99), "
        f"{1e6 * late_s.max():.3g} us at worst; {missed:.1%} missed"
    )
    if missed <= rig.keys.timing.max_missed and late_s.max() <= rig.keys.timing.max_gap:
        yield Finding("ok", "jitter", found)
    else:
        yield Finding(
            "warning", "jitter", found, "That breaks the rig's timing budget. Get priority, or quieten the computer."
        )
