"""The model of `map.json`, which says where in an envelope a policy is safe and useful.

A sample is one value for each variable of the envelope, and an episode is one simulation of a sample. An episode's
margin is the smallest of its checks' margins, and is negative for a violation. All numbers are in SI. JSON has
no NaN or infinity, so a result that is not finite is None.
"""

from typing import ClassVar, Literal, TypeAlias

from pydantic import Field, JsonValue, field_validator

from twinrig.config.units import DisplayUnit
from twinrig.util.stored import Number, Stored, StoredDocument, stored_as

Better: TypeAlias = Literal["lower", "higher"]

STUDY_MODEL = "given"  # the stored name of the study's own model, as opposed to its alternative models
MONTE_CARLO, IMPORTANCE_SAMPLING = "plain draws", "importance sampling"  # the stored names of the two estimators


def model_label(name: str) -> str:
    """Return the text that reports show for a model's stored name."""
    return "study model" if name == STUDY_MODEL else name


class StudyDocument(StoredDocument):
    """The base of the results of a study file."""

    # The units that the study file wrote, by key. They are used to show a new result, and are never stored.
    display_units: dict[str, DisplayUnit] = Field({}, exclude=True)

    def unit_of(self, key: str, si_unit: str) -> DisplayUnit:
        """Return the unit in which to show a variable, a parameter, a metric or `check.NAME`."""
        return self.display_units.get(key) or DisplayUnit(name=si_unit)


class Probability(Stored):
    """A probability with its two-sided 95% confidence interval."""

    estimate: float | None  # None if the event was never seen, so that only `high` says anything
    low: float
    high: float


class ViolationProbability(Probability):
    """The probability that an episode violates, and how it was estimated."""

    method: str  # MONTE_CARLO or IMPORTANCE_SAMPLING
    rough_estimate: float | None = None  # from an importance sample with too few failures to give an interval
    effective_failures: float | None = None  # the effective sample size of the importance sample's failures

    @property
    def method_label(self) -> str:
        return "Monte Carlo sampling" if self.method == MONTE_CARLO else self.method


class Coverage(Stored):
    """The share of samples in which the policy is safe and useful, with its 95% confidence interval."""

    population: Literal["posterior", "envelope"] = stored_as("of")
    estimate: float
    low: float
    high: float
    sample_count: int = stored_as("draws")
    out_of_range_share: float
    excluded_share: float


class Thresholds(Stored):
    """The study's `accept:` keys."""

    violation_probability: float
    coverage: float | None
    useful_share: float


class AxisLimits(Stored):
    velocity: float | None
    torque: float | None


class WorldSettings(Stored):
    connect: dict[str, str]
    values: dict[str, str]  # numbers, as the text that fingerprints use

    @field_validator("values")
    @classmethod
    def _check_numbers(cls, values: dict[str, str]) -> dict[str, str]:
        for text in values.values():
            float(text)
        return values


class JobHashes(Stored):
    """The hash of what was simulated, for each policy and each alternative model."""

    policies: dict[str, str]
    alternative_models: dict[str, str] = stored_as("rivals")


class CheckDefinition(Stored):
    """A check, as a run's plan stores it. The keys that only some kinds of check have are kept as extra fields."""

    name: str
    kind: str
    expression: str
    between_s: tuple[float | None, float | None] | None
    during: str | None = None


class FaultSummary(Stored):
    name: str
    kind: str
    family: str


class EnvelopeVariable(Stored):
    """One variable of the envelope. `low` and `high` are its 0.1% and 99.9% quantiles."""

    unit: str
    distribution: str
    low: float
    median: float
    high: float
    range: tuple[float | None, float | None]
    source: str | None
    uncertainty: str | None
    family: str
    observed: str | None
    out_of_range: str | None  # the rule for a sample outside `range`, if the study states one
    out_of_range_share: float


class Mode(Stored):
    name: str
    probability: float
    variables: list[str]


class EnvelopeSummary(Stored):
    variables: dict[str, EnvelopeVariable]
    correlations: list[tuple[str, str, float]]
    modes: list[Mode]
    exclusions: list[str]
    excluded_share: float
    clipped_share: float
    posterior_sha256: str | None  # if exactly one file was sampled
    # The hash of each sampled posterior, by axis. One that was assigned with `as` is under the first key that it sets.
    posteriors: dict[str, str] | None = None

    @property
    def posterior_hashes(self) -> list[str]:
        """The hashes of the sampled files, also in a map from before `posteriors`."""
        return list(dict.fromkeys(filter(None, (self.posterior_sha256, *(self.posteriors or {}).values()))))


class MetricSummary(Stored):
    """The mean and the percentiles of one metric."""

    unit: str
    better: Better
    mean: float | None
    p05: float | None
    p50: float | None
    p95: float | None


class PolicyResult(Stored):
    """One policy's results. The counts are of its Monte Carlo episodes."""

    role: str  # "candidate", "baseline" or "other"
    fingerprint: str
    accepted: bool
    reasons: list[str]
    violation_probability: ViolationProbability
    useful_share: float
    episode_count: int = stored_as("draws")
    outcomes: dict[str, int]
    check_failures: dict[str, int] = stored_as("causes")  # for each check, the episodes in which it did not pass
    tripped: int
    clipped: int
    out_of_range: int
    metrics: dict[str, MetricSummary]


class MetricDifference(Stored):
    """The mean of policy minus baseline over paired episodes, with its 95% confidence interval."""

    unit: str
    better: Better
    difference: float | None
    low: float | None
    high: float | None

    @property
    def is_significant(self) -> bool:
        """Whether the interval excludes zero."""
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)

    @property
    def is_improvement(self) -> bool:
        """Whether the policy is significantly better than the baseline."""
        if self.better == "lower":
            return self.high is not None and self.high < 0
        return self.low is not None and self.low > 0


class BaselineComparison(Stored):
    beats: bool
    reasons: list[str]
    objective: str
    metrics: dict[str, MetricDifference]


class Sweep(Stored):
    """The margin as one variable is swept, with the others at their medians."""

    key: str
    unit: str
    values: list[float]
    margins: list[float | None]
    swing: Number  # the largest margin minus the smallest
    share: Number  # of the sensitivity to all variables


class Corner(Stored):
    values: dict[str, float]
    margin: float | None


class CornerCases(Stored):
    """The corner cases, in which each of the most influential variables is at a low or a high quantile."""

    quantiles: tuple[float, float] = stored_as("shares")
    count: int = stored_as("corners")
    violated: int
    worst: list[Corner]


class CellAxis(Stored):
    key: str = stored_as("of")  # a variable or a metric
    unit: str
    edges: list[float]


class Cell(Stored):
    """One bin of the envelope, and its contribution to the violation probability."""

    bounds: dict[str, tuple[float | None, float | None]]  # None is an open end
    share: float  # of the envelope
    episodes: int
    violations: float | None  # its contribution; None if no violation was seen
    outcomes: dict[str, int]
    risk: float  # `violations`, plus an upper bound on what too few episodes may have missed
    covered: bool  # whether it has enough episodes
    risk_share: Number


class Cells(Stored):
    axes: dict[str, CellAxis]
    cells: list[Cell]  # the highest risk first
    risk_weighted_coverage: Number  # the share of the risk that lies in covered cells


class FamilyResult(Stored):
    """One family of model mismatch, such as dynamics or actuation."""

    variables: list[str]
    faults: list[str]
    covered: bool  # whether any variable or fault exercises it
    risk_share: Number


class PlaneAxis(Stored):
    key: str
    unit: str
    values: list[float]


class Overlay(Stored):
    """Some samples of the coverage estimate, projected onto the plane."""

    x: list[float]
    y: list[float]
    violated: list[bool]


class PolicyGrid(Stored):
    """One policy's results on the plane. Each grid has a row for each y, and its flags are 0 or 1."""

    margin: list[list[float | None]]
    safe: list[list[int]]
    useful: list[list[int]]
    simulated: list[list[int]]  # 0 where the node is interpolated
    episode_count: int = stored_as("rollouts")
    boundary_nodes: int


class Plane(Stored):
    """The acceptance region on a grid of two variables."""

    x: PlaneAxis
    y: PlaneAxis
    samples_per_node: int = stored_as("companions")  # of the other variables; a node has their worst margin
    overlay: Overlay
    policies: dict[str, PolicyGrid]


class ProposedRun(Stored):
    """A scenario that a study wrote, to be run on a rig."""

    name: str
    file: str  # relative to the map's folder
    values: dict[str, float]
    episode: int
    margins: dict[str, float | None]  # as each model predicts it, the study's own first
    disagree: bool  # whether some models predict a pass and others a failure


class Candidate(ProposedRun):
    """A proposed run near the pass/fail boundary."""

    checks: dict[str, float | None]  # each check's margin in the study's own model


class MapDocument(StudyDocument):
    """The result of `twinrig map`. A field that defaults to None may be missing from a file."""

    KIND: ClassVar[str] = "map"

    name: str
    description: str
    source: str
    accepted: bool
    reasons: list[str]
    violation_probability: ViolationProbability
    coverage: Coverage
    accept: Thresholds
    seed: int
    scenario: str
    scenario_sha256: str | None = None  # of the file as it is written, like that of a run's definition
    duration_s: float | None = None
    rig: str
    policy_fingerprint: str
    world_hash: str | None = None
    plant_fingerprint: str | None = None  # of the rig's plant, before the variables change it
    joints: list[str] | None = None  # the axes that the plant moves
    axes: dict[str, dict[str, JsonValue]] | None = None  # each axis's keys, which depend on its driver
    policy_axes: list[str] | None = None
    limits: dict[str, AxisLimits] | None = None
    world_settings: WorldSettings | None = None
    job_hash: str = stored_as("subject")  # of what was simulated for the policy under study
    job_hashes: JobHashes = stored_as("subjects")
    checks: list[str]
    check_definitions: list[CheckDefinition] | None = None
    usefulness_conditions: list[str] = stored_as("useful")
    faults: list[FaultSummary]
    fault_shares: dict[str, float]  # the share of Monte Carlo episodes in which each fault was injected
    repeats: int  # episodes for each sample of the coverage, the sweeps and the corners
    is_random: bool  # whether two episodes of one sample can differ
    envelope: EnvelopeSummary
    policies: dict[str, PolicyResult]  # the policy under study first
    against_baseline: BaselineComparison | None
    sensitivity: list[Sweep]  # the most influential variable first
    corners: CornerCases = stored_as("extremes")
    cells: Cells
    families: dict[str, FamilyResult]
    plane: Plane | None  # None if the envelope has only one variable
    alternative_models: list[str] = stored_as("rivals")
    candidates: list[Candidate]
    notes: list[str]
    episode_count: int = stored_as("rollouts")
    resumed: int  # episodes that were reused from an interrupted study
    episodes_sha256: str

    @property
    def variable_units(self) -> dict[str, DisplayUnit]:
        """The unit in which to show each variable."""
        return {key: self.unit_of(key, variable.unit) for key, variable in self.envelope.variables.items()}
