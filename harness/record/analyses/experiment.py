"""The models of `experiment.json`, one for each of the two shipped experiments on the method itself."""

import math
from typing import ClassVar, Literal, TypeAlias

from twinrig.record.analyses.map import Probability
from twinrig.util.stored import Number, Stored, StoredDocument, stored_as

Conclusion: TypeAlias = Literal["supported", "undecided", "refuted"]

# The stored names of the twins, the groups of pairs and the predictors, with the text that reports show for each.
_LABELS = {
    "off everywhere": "small error everywhere",
    "off at low friction": "large error at low friction",
    "near a change of mode": "near wheel lock",
    "away from one": "far from wheel lock",
    "accepted, and near a change": "accepted, and near wheel lock",
    "overall likeness": "stopping-distance error",
    "nominal trajectories": "nominal trajectory error",
}


def label_of(name: str) -> str:
    """Return the text that reports show for the stored name of a twin, a group or a predictor."""
    return _LABELS.get(name, name)


class _Experiment(StoredDocument):
    """The fields that both experiments have."""

    KIND: ClassVar[str] = "experiment"

    experiment: str  # its name on the command line
    source: str
    label: str
    seed: int
    episode_count: int = stored_as("rollouts")
    notes: list[str]
    name: str
    findings: list[str]


class EqualErrorSetting(Stored):
    friction: tuple[float, float]
    latency_s: tuple[float, float]
    locks_below: float
    slide_m: float
    draws: int
    accepted: float
    boundary_m: float = stored_as("cliff_m")  # a clearance below this counts as at the pass/fail boundary


class ClearanceError(Stored):
    """Statistics of a twin's absolute error in clearance, in metres."""

    mean: float
    p95: float
    max: float
    mean_at_boundary: Number = stored_as("on_the_cliff")
    mean_elsewhere: Number = stored_as("far_from_it")


class BrakingResult(Stored):
    """The crashes of a policy that brakes with a safety margin of `margin_m`."""

    margin_m: float
    crashes: int
    probability: Probability
    worst_m: float  # the smallest clearance


class ClearanceSample(Stored):
    """Some of the episodes, for plotting."""

    friction: list[float]
    twin_m: list[float] = stored_as("believed_m")
    reference_m: list[float] = stored_as("real_m")


class TwinResult(Stored):
    """The smallest margin that is safe in one twin, and how that margin does in the reference model."""

    error_m: ClearanceError
    in_twin: BrakingResult = stored_as("believed")
    in_reference: BrakingResult = stored_as("real")
    padded: BrakingResult  # in the reference model, with the twin's mean error added to the margin
    sample: ClearanceSample


class EqualErrorDocument(_Experiment):
    """The result of `twinrig experiment equal-error`."""

    setting: EqualErrorSetting
    needed_margin_m: float  # by the reference model
    twins: dict[str, TwinResult]


class HypothesisSetting(Stored):
    sites: int
    policies: int
    draws: int
    fails_above: float
    near_sigmas: float
    resamples: int


class BootstrapInterval(Stored):
    """An estimate with its 95% bootstrap interval."""

    estimate: Number
    low: Number
    high: Number

    @property
    def text(self) -> str:
        if math.isnan(self.estimate) or math.isnan(self.low):
            return "unknown"
        return f"{self.estimate:.2f} ({self.low:.2f} to {self.high:.2f})"


class LeadDifference(BootstrapInterval):
    """A difference, and the conclusion on whether it is positive."""

    verdict: Conclusion


class GroupResult(Stored):
    """How well each predictor does on one group of (site, policy) pairs."""

    pairs: int
    failed: int
    areas: dict[str, BootstrapInterval]  # under each predictor's ROC curve
    leads: dict[str, BootstrapInterval]  # the area of posterior coverage minus that of each other predictor
    verdict: Conclusion  # on whether posterior coverage is the best predictor


class Pairs(Stored):
    """The raw data, with one entry for each (site, policy) pair."""

    crash_share: list[float]
    is_near: list[bool]
    scores: dict[str, list[float]] = stored_as("warnings")  # by predictor; a higher score predicts more risk


class HypothesisDocument(_Experiment):
    """The result of `twinrig experiment open-hypothesis`."""

    setting: HypothesisSetting
    groups: dict[str, GroupResult]
    # The lead of posterior coverage near wheel lock, minus its lead far from it.
    extra_lead_near_lock: LeadDifference = stored_as("above_all_near")
    pairs: Pairs

    @property
    def predictors(self) -> list[str]:
        return list(self.pairs.scores)


ExperimentDocument: TypeAlias = EqualErrorDocument | HypothesisDocument
