"""The policy's own clock, which decides when the policy runs and which clock faults can disturb."""

import numpy as np

from twinrig.graph.axis.rows import RowGroup
from twinrig.loop.block import block
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock

POLICY_CLOCK = RowGroup("policy:clock.")
POLICY_DUE = POLICY_CLOCK.row("due")


class ClockEffects(Record):
    """The effects that clock faults can have, as in `sdk.fault.CLOCK_EFFECTS`."""

    offset_s: float
    misreading_s: float
    stalled: float
    restart: float


class PolicyTiming(Record):
    time: float
    dt: float
    first: float
    due: float  # 1 if the policy runs in this tick
    issued_time: float  # the run's time when it last ran


@block
def add_effects(fault: ClockEffects, total: ClockEffects, _p: Record, _s: Record, _c: Clock) -> None:
    total.offset_s += fault.offset_s
    total.misreading_s += fault.misreading_s
    total.stalled += fault.stalled
    total.restart += fault.restart


@block
def schedule_every_tick(_i: Record, policy: PolicyTiming, _p: Record, _s: Record, clock: Clock) -> None:
    """Run the policy in every tick. This is a faster `schedule_policy` for a batch without clock faults."""
    policy.time, policy.dt, policy.issued_time = clock.tick * clock.dt_s, clock.dt_s, clock.time_s
    policy.first, policy.due = clock.first, 1.0


class PolicyClock(ClockEffects, PolicyTiming):
    """The summed effects of all clock faults, and the timing that results."""


class PolicyClockState(Record):
    count: float = -1.0  # the period in which the policy last ran
    zero: float  # the period in which it last restarted
    fresh: float = 1.0  # 1 until its first run after a start or restart


@block
def schedule_policy(_i: Record, policy: PolicyClock, _p: Record, state: PolicyClockState, clock: Clock) -> None:
    """Run the policy when its own clock reaches the next period: at most once a tick, however many periods passed."""
    count = np.floor((clock.time_s + policy.offset_s) / clock.dt_s + 1e-6)  # a float, so that it vectorises
    state.fresh = state.fresh or policy.restart
    policy.due = (count > state.count or state.fresh) and not policy.stalled
    if policy.due:
        if state.fresh and not clock.first and state.count >= 0:  # a restarted policy's clock starts again too
            state.zero = count
        reading_s = (count - state.zero) * clock.dt_s + policy.misreading_s
        # Whole periods are counted as such, so that without a fault `dt` is exactly the period.
        misread_s = policy.misreading_s - (policy.time - (state.count - state.zero) * clock.dt_s)
        policy.dt = clock.dt_s if state.fresh else (count - state.count) * clock.dt_s + misread_s
        policy.time, policy.issued_time, policy.first = reading_s, clock.time_s, state.fresh != 0.0
        state.count, state.fresh = count, 0.0
    policy.offset_s = policy.misreading_s = policy.stalled = policy.restart = 0.0  # summed again in each tick
