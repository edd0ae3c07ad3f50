"""The model of `transfer.json`, which says where runs on a rig agree with a map's simulation.

A run's gap is its margin on the rig minus its simulated margin, so a negative gap means that simulation was
optimistic. All numbers are in SI.
"""

from typing import ClassVar

from twinrig.config.units import DisplayUnit
from twinrig.record.analyses.map import PlaneAxis, ProposedRun, StudyDocument
from twinrig.util.stored import Number, Stored, stored_as

# The keys of these four tables are stored values. Reports show the texts beside them.
CLASS_MEANINGS = {
    "believable": "the rig should pass or fail as simulated",
    "doubtful": "the rig could pass or fail",
    "contradicted": "the rig should give the opposite result",
    "unknown": "no run is close enough to tell",
}
BAND_LABELS = {
    "on the cliff": "at the pass/fail boundary",
    "near it": "near the boundary",
    "far from it": "far from the boundary",
}
TRIP, OTHER_FAILURE = "a trip", "something that has no margin"
_FAILURE_LABELS = {TRIP: "a safety trip", OTHER_FAILURE: "a failure outside the checks"}
AROUND_FAILURE, MOST_UNCERTAIN = "around a failure that simulation missed", "the likely world that is most in doubt"
_PURPOSE_LABELS = {AROUND_FAILURE: "near a missed failure", MOST_UNCERTAIN: "a likely case with an uncertain result"}


class ComparedValue(Stored):
    on_rig: float | None = stored_as("bench")
    simulated: float | None


class ComparedRun(Stored):
    """One run on a rig, beside its simulation in each model."""

    name: str
    path: str
    source: str
    verdict: str
    scenario: str
    rig: str
    form: str | None
    seed: int
    episode: int
    values: dict[str, float]
    margin: float | None  # None if the run failed in a way that has no margin, such as a trip
    failures: list[str]  # names of checks, TRIP or OTHER_FAILURE
    trip: str | None
    missed: list[str]  # the failures that the study's own model did not predict
    gap: float | None
    margins: dict[str, float | None]
    correct_models: list[str] = stored_as("supports")  # those that predict exactly its failures
    wrong_models: list[str] = stored_as("refutes")
    closest_model: str | None = stored_as("nearest")  # with the smallest gap
    checks: dict[str, ComparedValue]
    metrics: dict[str, ComparedValue]

    @property
    def missed_labels(self) -> list[str]:
        """The missed failures, as reports name them."""
        return [f"check {name}" if name in self.checks else _FAILURE_LABELS.get(name, name) for name in self.missed]


class ExcludedRun(Stored):
    """A run that cannot be compared with simulation. `verdict` and `source` are None if it cannot be opened."""

    name: str
    path: str
    verdict: str | None
    source: str | None
    reason: str


class GapRange(Stored):
    low: float
    mean: float
    high: float


class ModelResult(Stored):
    """One model's record over all the runs."""

    correct: int = stored_as("supported")  # runs whose failures it predicts exactly
    wrong: int = stored_as("refuted")
    missed: int  # runs with a failure that it does not predict
    gap: GapRange | None


class EnvelopeClasses(Stored):
    """The share of the map's Monte Carlo samples in each class of CLASS_MEANINGS."""

    sample_count: int = stored_as("draws")
    shares: dict[str, float]


class TransferPlane(Stored):
    """The map's plane, with the predicted gap at each node. Each grid has a row for each y."""

    x: PlaneAxis
    y: PlaneAxis
    classes: list[str]
    shares: dict[str, float]
    margin: list[list[float | None]]
    class_index: list[list[int]] = stored_as("class")  # into `classes`
    gap: list[list[float | None]]  # None where no run is close enough
    half_width: list[list[float | None]] = stored_as("doubt")  # of the gap's 95% prediction interval


class ErrorStatistics(Stored):
    """Statistics of rig minus simulation. `p95` and `max` are of the absolute error."""

    count: int
    mean: float
    rms: Number
    p95: float
    max: float


class SignalErrors(Stored):
    unit: str
    bands: dict[str, ErrorStatistics | None]  # by the keys of BAND_LABELS


class Target(ProposedRun):
    """A scenario to run next."""

    purpose: str = stored_as("why")  # AROUND_FAILURE or MOST_UNCERTAIN
    run: str | None  # the run whose failure it follows up

    @property
    def purpose_label(self) -> str:
        return _PURPOSE_LABELS.get(self.purpose, self.purpose)


class TransferDocument(StudyDocument):
    """The result of `twinrig transfer`."""

    KIND: ClassVar[str] = "transfer"

    name: str
    source: str  # the weakest of the runs' sources
    missed: list[str]  # the runs with a failure that simulation did not predict
    policy_fingerprint: str
    map_sha256: str
    units: dict[str, str]  # of the variables, in SI
    runs: list[ComparedRun]
    excluded_runs: list[ExcludedRun] = stored_as("set_aside")
    models: dict[str, ModelResult]
    envelope: EnvelopeClasses
    plane: TransferPlane | None
    bands: dict[str, float | None]  # the largest margin in each band
    gaps: dict[str, ErrorStatistics | None]  # by band
    signals: dict[str, SignalErrors]
    notes: list[str]
    targets: list[Target] = stored_as("candidates")

    @property
    def variable_units(self) -> dict[str, DisplayUnit]:
        """The unit in which to show each variable."""
        return {key: self.unit_of(key, unit) for key, unit in self.units.items()}

    @property
    def errors(self) -> list[tuple[str, SignalErrors]]:
        """The errors of the runs' margins, and then those of each signal."""
        return [("margin", SignalErrors(unit="", bands=self.gaps)), *self.signals.items()]
