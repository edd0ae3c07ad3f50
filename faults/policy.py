"""Faults that stall, slow or restart the policy. While the policy is not running, its last command is repeated."""

from collections.abc import Mapping, Sequence

from pydantic import Field

from twinrig.sdk import (
    Clock,
    Counters,
    EdgeState,
    Family,
    Fault,
    Fraction,
    InjectedLevel,
    InjectionPoint,
    Level,
    Levels,
    Record,
    Rig,
    Time,
    Window,
    block,
    has_opened,
    injected_fraction,
)


class PolicyFault(Fault):
    injection_point = InjectionPoint.CLOCK

    @property
    def family(self) -> Family:
        return "actuation"


class StallOutputs(Counters):
    stalled: float


class RateParameters(Record):
    share: float


class RateState(Record):
    credit: float  # grows by `share` in each tick; the policy runs when it reaches 1


@block
def slow_policy(window: Window, outputs: StallOutputs, fault: RateParameters, state: RateState, _c: Clock) -> None:
    outputs.stalled = 0.0
    if window.active:
        state.credit += fault.share
        outputs.stalled = state.credit < 1.0 - 1e-9
        state.credit -= 1.0 - outputs.stalled
        outputs.eligible += 1
        outputs.applied += outputs.stalled


class PolicyStall(PolicyFault):
    """A stall: the policy does not run while the window is open."""

    block = slow_policy

    @property
    def replaces_value(self) -> bool:
        return True

    def parameters(self) -> Mapping[str, float]:
        return {"share": 0.0}

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        return injected_fraction(1.0, counters)


class PolicyRate(PolicyFault):
    """A reduced rate: the policy runs at the fraction `share` of the scenario's rate."""

    share: Fraction = Field(description="The policy's rate, as a fraction of the scenario's rate.")

    block = slow_policy

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        run_fraction = 1 - counters["applied"] / counters["eligible"]
        return InjectedLevel(
            self.share / period_s, run_fraction / period_s, "Hz", 1 / (counters["eligible"] * period_s)
        )

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {"share": Level(self.share, 1.0, "")}


class RestartOutputs(StallOutputs):
    restart: float


class RestartParameters(Record):
    downtime: float


class RestartState(EdgeState):
    left_s: float  # the remaining downtime


@block
def restart_policy(
    window: Window, outputs: RestartOutputs, fault: RestartParameters, state: RestartState, clock: Clock
) -> None:
    outputs.restart = has_opened(window, state)
    if outputs.restart:
        state.left_s = fault.downtime
        outputs.eligible += 1
        outputs.applied += clock.tick > 0  # a restart before the first step has no effect
    outputs.stalled = state.left_s > clock.dt_s / 2
    state.left_s -= clock.dt_s * outputs.stalled


class PolicyRestart(PolicyFault):
    """A restart each time the window opens: after `downtime`, the policy starts from its initial state at time 0."""

    downtime: Time = Field(default=0.0, description="How long the policy is stopped before it starts again.")

    block = restart_policy

    @property
    def takes_effect_after_s(self) -> float:
        return self.downtime

    @property
    def family(self) -> Family:
        return "state"

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        return InjectedLevel(counters["eligible"], counters["applied"], "", 0.0 if self.start else 1.0)

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {"downtime": Level(self.downtime, 0.0, "s")} if self.downtime else {}
