"""The model of `tuning.json`, which holds a policy's tuned parameters and how well they do.

A tail mean is the mean over the worst `settings.tail` of the episodes, also known as CVaR. All numbers are in SI.
"""

from typing import ClassVar

from twinrig.config.units import DisplayUnit
from twinrig.record.analyses.map import Better, Probability, StudyDocument
from twinrig.util.stored import Stored, stored_as


class TuningSettings(Stored):
    """The study's `tune:` keys, without the parameters and the reserves."""

    policy: str | None
    tail: float
    draws: int
    population: int
    generations: int
    seeds: int
    evaluation: int
    ablation: str


class Objective(Stored):
    name: str
    unit: str
    better: Better


class TunedCheck(Stored):
    unit: str
    reserve: float  # the margin that the check's tail mean must reach during the search


class TunedParameter(Stored):
    """A parameter's tuned value, the range that was searched, and the spread of the independent searches."""

    value: float
    unit: str
    low: float
    high: float
    min_found: float = stored_as("least")
    max_found: float = stored_as("greatest")


class Score(Stored):
    """The performance of one set of parameters on one set of samples."""

    tail_margins: dict[str, float | None]
    useful_share: float
    tail_objective: float | None
    violations: int
    episodes: int


class TrainingScore(Score):
    """A score on the samples that the search used."""

    feasible: bool  # whether it meets every reserve, and is useful often enough


class EvaluationScore(Score):
    """A score on held-out samples."""

    violation_probability: Probability


class SearchResult(Stored):
    """The best parameters that one search found."""

    values: dict[str, float]
    training: TrainingScore
    evaluation: EvaluationScore


class SeedResult(SearchResult):
    """One of the independent searches over the full envelope."""

    chosen: bool
    history: list[TrainingScore]  # the best score so far, after each generation


class AblationResult(SearchResult):
    """The first seed's search, repeated with some variables fixed at their medians."""

    frozen: str  # a family, a variable, or "everything"
    variables: list[str]


class TuningDocument(StudyDocument):
    """The result of `twinrig tune`."""

    KIND: ClassVar[str] = "tuning"

    name: str
    source: str
    passed: bool
    reasons: list[str]
    seed: int
    scenario: str
    job_hash: str = stored_as("subject")  # of what was simulated
    settings: TuningSettings
    objective: Objective
    checks: dict[str, TunedCheck]
    useful_share: float  # as the study requires it
    parameters: dict[str, TunedParameter]
    evaluation: dict[str, EvaluationScore]  # "tuned", "untuned" and, if the study has one, "baseline"
    seeds: list[SeedResult]
    ablation: list[AblationResult]
    notes: list[str]
    scenario_file: str
    policy_fingerprint: str
    episode_count: int = stored_as("rollouts")
    resumed: int  # episodes that were reused from an interrupted tuning

    @property
    def check_units(self) -> dict[str, DisplayUnit]:
        """The unit in which to show each check's margin."""
        return {name: self.unit_of(f"check.{name}", check.unit) for name, check in self.checks.items()}
