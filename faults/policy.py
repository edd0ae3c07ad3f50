"""A policy that stalls, runs below its rate, or restarts. Meanwhile the tick repeats its last command."""

from collections.abc import Mapping, Sequence

from twinrig.config.fields import Fraction, Time
from twinrig.faults.common import has_opened, share_dose
from twinrig.loop.block import block
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.schema.rig import Rig
from twinrig.sdk.fault import FAULT_COUNTERS, Delivery, Family, Fault, InjectionPoint, Severities


class PolicyFault(Fault):
    stage = InjectionPoint.CLOCK

    @property
    def family(self) -> Family:
        return "actuation"


@block(reads=["active"], writes=[*FAULT_COUNTERS, "stalled"], parameters=["share"], state=["credit"])
def slow_policy(window: Struct, outputs: Struct, fault: Struct, state: Struct, _: Record) -> None:
    outputs.stalled = 0.0
    if window.active:
        state.credit += fault.share
        outputs.stalled = state.credit < 1.0 - 1e-9
        state.credit -= 1.0 - outputs.stalled
        outputs.eligible += 1
        outputs.applied += outputs.stalled


class PolicyStall(PolicyFault):
    """Keeps the policy from running."""

    block = slow_policy

    @property
    def replaces_value(self) -> bool:
        return True

    def parameters(self) -> Mapping[str, float]:
        return {"share": 0.0}

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        return share_dose(1.0, tally)


class PolicyRate(PolicyFault):
    """Runs the policy at a `share` of the scenario's rate."""

    share: Fraction

    block = slow_policy

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        ran = 1 - tally["applied"] / tally["eligible"]
        return Delivery(self.share / period_s, ran / period_s, "Hz", 1 / (tally["eligible"] * period_s))

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {"share": (self.share, 1.0, "")}


@block(
    reads=["active"],
    writes=[*FAULT_COUNTERS, "stalled", "restart"],
    parameters=["downtime"],
    state=["was_active", "left_s"],
)
def restart_policy(window: Struct, outputs: Struct, fault: Struct, state: Struct, clock: Clock) -> None:
    outputs.restart = has_opened(window, state)
    if outputs.restart:
        state.left_s = fault.downtime
        outputs.eligible += 1
        outputs.applied += clock.tick > 0  # before its first step there is nothing to lose
    outputs.stalled = state.left_s > clock.dt_s / 2
    state.left_s -= clock.dt_s * outputs.stalled


class PolicyRestart(PolicyFault):
    """Each time the window opens, the policy is away for `downtime`, and then starts with its first state at time 0."""

    downtime: Time = 0.0

    block = restart_policy

    @property
    def takes_effect_after_s(self) -> float:
        return self.downtime

    @property
    def family(self) -> Family:
        return "state"

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        return Delivery(tally["eligible"], tally["applied"], "", 0.0 if self.start else 1.0)

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {"downtime": (self.downtime, 0.0, "s")} if self.downtime else {}
