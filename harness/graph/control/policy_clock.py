"""When the policy runs, and what its clock reads."""

import numpy as np

from twinrig.loop.block import block
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.sdk.fault import CLOCK_EFFECTS


@block(reads=CLOCK_EFFECTS, writes=CLOCK_EFFECTS)
def add_effects(fault: Struct, total: Struct, _p: Record, _s: Record, _c: Clock) -> None:
    total.offset_s += fault.offset_s
    total.misreading_s += fault.misreading_s
    total.stalled += fault.stalled
    total.restart += fault.restart


@block(writes=["time", "dt", "first", "due", "issued_time"])
def pace_truly(_i: Record, policy: Struct, _p: Record, _s: Record, clock: Clock) -> None:
    """What `pace_policy` comes to in a batch with no fault of the clock, where no tick is ever missed."""
    policy.time, policy.dt, policy.issued_time = clock.tick * clock.dt_s, clock.dt_s, clock.time_s
    policy.first, policy.due = clock.first, 1.0


@block(
    writes=[*CLOCK_EFFECTS, "time", "dt", "first", "due", "issued_time"],
    state={"count": -1.0, "zero": 0.0, "fresh": 1.0},
)
def pace_policy(_i: Record, policy: Struct, _p: Record, state: Struct, clock: Clock) -> None:
    """The policy runs when its own clock has reached its next period: at most once a tick, however many have passed."""
    count = np.floor((clock.time_s + policy.offset_s) / clock.dt_s + 1e-6)  # a float, which vector units have
    state.fresh = state.fresh or policy.restart
    policy.due = (count > state.count or state.fresh) and not policy.stalled
    if policy.due:
        if state.fresh and not clock.first and state.count >= 0:  # a restarted policy's clock starts again too
            state.zero = count
        reading_s = (count - state.zero) * clock.dt_s + policy.misreading_s
        # Whole periods are counted as such, so that an unfaulted step is the period to the last bit.
        misread_s = policy.misreading_s - (policy.time - (state.count - state.zero) * clock.dt_s)
        policy.dt = clock.dt_s if state.fresh else (count - state.count) * clock.dt_s + misread_s
        policy.time, policy.issued_time, policy.first = reading_s, clock.time_s, state.fresh != 0.0
        state.count, state.fresh = count, 0.0
    policy.offset_s = policy.misreading_s = policy.stalled = policy.restart = 0.0  # summed afresh in each tick
