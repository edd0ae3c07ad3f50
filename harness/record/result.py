"""The model of `run.json`: a run's verdict, and everything that was found on the way to it."""

from twinrig.config.units import DisplayUnit
from twinrig.record.events import EarlierWithdrawal, FaultCounts, LinkCounters, NegativeControl, StopResult
from twinrig.record.plan import (
    AuthorityIdentity,
    ExpectedEvent,
    PlannedCheck,
    PlannedFault,
    PlannedMeasurement,
    PlannedPlant,
    TestDefinition,
    WithExpressions,
    display_unit_among,
)
from twinrig.record.verdict import Verdict
from twinrig.util.stored import Number, Stored, stored_as

SUPPLIED = "supplied"  # the kind of a measurement from `run.measure`


class CheckResult(PlannedCheck):
    """`passed` needs data and `failed` needs proof. A check that is neither makes the run invalid."""

    passed: bool
    failed: bool = stored_as("broken", False)
    margin: float | None
    worst_at_s: float | None = None
    unit: str = ""
    vacuous: bool = False  # it says nothing about the device
    is_guarded: bool = False  # its conditions on the time, the steps or a fault's window kept it from failing
    missing: str | None = None  # why it could not be judged
    values_at_worst: dict[str, float | None] = {}
    units_at_worst: dict[str, str] = {}
    first_failed_at_s: float | None = stored_as("first_broken_at_s", None)
    active_faults: list[str] = []
    passes: int | None = None  # through the step that its `during` names
    # Of a `whenever`.
    triggers: int | None = None
    worst_trigger_at_s: float | None = None

    @property
    def is_logical(self) -> bool:
        """Whether it only tests states or codes for equality, so that the size of its margin means nothing."""
        return not (self.frames or self.unit or set(self.expression) & set("<>≤≥"))

    # Of a check on frames.
    link: str | None = None
    count: int | None = None
    stamps: str | None = None
    resolution_s: float | None = None


class Series(Stored):
    """A measurement in each of several passes through a step or a group."""

    values: list[float | None]
    times_s: list[float]  # at which each pass began
    cycles: list[int]
    variables: dict[str, list[float]] = {}  # of the `for_each` grids around it
    mean: float
    deviation: float
    drift: float | None = None  # from the first pass to the last, along a fitted line; None on a grid


class MeasurementResult(PlannedMeasurement):
    """`passed` and `margin` are None for a measurement that was taken and has no limits.

    Over several passes, `value` is the one with the least margin, or without limits their mean.
    """

    value: float | None
    unit: str
    passed: bool | None
    failed: bool = stored_as("broken", False)
    margin: float | None
    vacuous: bool = False
    missing: str | None = None
    series: Series | None = None

    @property
    def is_supplied(self) -> bool:
        """Whether the Python test computed it."""
        return self.kind == SUPPLIED


class ProcedureResult(Stored):
    is_done: bool
    steps: int  # that were completed
    cycles: int  # completed passes of the outermost `repeat`s
    ended_in: str | None = None  # the step in which an unfinished procedure ended
    timed_out: str | None = None  # what that step's `until` did not do


class WaitResult(Stored):
    condition: str
    time_s: float
    met: bool = stored_as("held")


class ExpectationResult(ExpectedEvent):
    passed: bool
    at_s: float | None


class DriveEvent(Stored):
    """A watchdog trip, reboot, drive fault or silence, at the time when twinrig learned of it."""

    axis: str
    event: str
    time_s: float


class ActionResult(Stored):
    name: str
    time_s: float | None
    succeeded: bool = stored_as("worked")
    output: str


class FaultResult(FaultCounts, PlannedFault):
    effect: str | None = None  # "observed", "baseline" or "none"; only the first is evidence for the fault
    first_effect_s: float | None = None  # when it first changed something, or reached its limit


class Timing(Stored):
    clock: str
    ticks: int
    missed: int
    emulator_missed: int = 0
    longest_gap_s: Number
    late_p99_us: Number
    work_p50_us: Number
    realtime_priority: bool
    locked_memory: bool = False


class Clamping(Stored):
    ticks: int
    first_at_s: float


class Residual(Stored):
    """Statistics of readback minus the twin's prediction."""

    rmse: float | None
    max: float | None
    ahead_rmse: float | None
    samples: int
    unit: str


class StopSummary(Stored):
    confirmed: bool
    axes: dict[str, StopResult]


class PolicyTiming(Stored):
    """How often a Python policy returned a command, and how old its commands became."""

    rate_hz: Number
    max_age_s: float | None
    runtime: str | None = None  # of a network: "tick" or "onnxruntime"


class AuthorityRefusal(Stored):
    reason: str
    from_s: float
    to_s: float


class AuthorityWithdrawal(Stored):
    event: str
    time_s: float | None
    level: str
    alerted: bool


class PeakValues(Stored):
    speed_mps: float | None
    payload_kg: float | None


class AuthorityResult(AuthorityIdentity):
    date: str | None
    granted_share: float
    refusals: list[AuthorityRefusal]
    withdrawals: list[AuthorityWithdrawal]
    earlier_withdrawals: list[EarlierWithdrawal]
    greatest: PeakValues


class AuthorityDecision(Stored):
    """The authority monitor's inputs and decision in one tick."""

    granted: bool
    refused: list[str]
    level: str
    in_control: str
    speed_mps: float | None
    context: dict[str, float | None]
    proposed: dict[str, float | None]
    command: dict[str, float | None]


class EffectAttempt(WithExpressions):
    """One attempt at an action whose effect is read back."""

    id: str
    name: str
    attempt: int
    time_s: float
    postcondition: str
    sensor: str
    deadline_s: float
    idempotent: bool
    outcome: str
    outcome_at_s: float
    cut_short: bool
    was_needed: bool = True  # its postcondition was false at some time
    readback: dict[str, float | None]
    allowed: AuthorityDecision | None


class Divergence(Stored):
    """The difference between a candidate's output and the incumbent's, for the same inputs."""

    unit: str
    share: float  # of the ticks
    first_at_s: float | None
    rms: float | None
    max: float | None
    max_at_s: float | None


class EstimatedCheck(Stored):
    """A check, judged on the twin's estimate of what the candidate would have done."""

    name: str
    failed: bool = stored_as("broken")
    margin: float | None
    unit: str | None
    worst_at_s: float | None
    missing: str | None
    first_failed_at_s: float | None = stored_as("first_broken_at_s")
    expression: str


class ShadowResult(Stored):
    candidate_fingerprint: str
    incumbent_fingerprint: str
    loop: str
    divergence: dict[str, Divergence]
    checks: list[EstimatedCheck]
    would_be_violations: list[EstimatedCheck]
    label: str


class Excerpt(Stored):
    """A stretch of a run with `record` that is kept at full rate."""

    cause: str
    time_s: float
    from_s: float
    until_s: float


class Reduction(Stored):
    """What the folder of a run with `record` keeps."""

    signals: list[str]
    interval_s: float
    segments: int
    cycles: int
    excerpts: list[Excerpt]
    not_kept: dict[str, int]  # by cause: the events beyond `max_events`


class RunResult(Stored):
    format: int
    rules_version: int = 1
    scenario: str
    rig: str
    form: str
    seed: int
    started: str
    labels: dict[str, str]
    requirements: list[str]
    case: dict[str, str] = {}
    plant: PlannedPlant | None = None
    load: str | None = None
    definition: TestDefinition | None = None
    source: str
    sources: dict[str, str] = {}
    verdict: Verdict
    reasons: list[str]
    reason_codes: list[str] = []  # one for each reason; release 0.1 stored none
    notes: list[str]
    path: str
    checks: list[CheckResult]
    measurements: list[MeasurementResult] = []
    procedure: ProcedureResult | None = None
    reduction: Reduction | None = None
    waits: list[WaitResult] = []
    expect: list[ExpectationResult]
    events: list[DriveEvent]
    actions: list[ActionResult]
    faults: list[FaultResult]
    timing: Timing
    links: dict[str, LinkCounters]
    parameters: dict[str, dict[str, str]] = {}
    clamps: dict[str, Clamping]
    residuals: dict[str, Residual]
    final: dict[str, float | None]
    stop: StopSummary
    event_count: int
    authority: AuthorityResult | None = None
    effects: list[EffectAttempt] = []
    shadow: ShadowResult | None = None
    blocked_frames: dict[str, dict[str, int]] = {}
    policy: PolicyTiming | None = None
    control: NegativeControl | None = None

    @property
    def title(self) -> str:
        """The name of its test. Seeds are repeats of one test, and the other cases of a matrix are separate tests."""
        case = ", ".join(f"{key}={value}" for key, value in self.case.items() if key != "seed")
        return f"{self.scenario}[{case}]" if case else self.scenario

    def display_unit(self, si_unit: str) -> DisplayUnit:
        return display_unit_among([*self.checks, *self.measurements], si_unit)

    @property
    def judged(self) -> list[MeasurementResult | CheckResult]:
        """The measurements that have limits, and then the checks."""
        return [*(one for one in self.measurements if one.has_limits), *self.checks]
