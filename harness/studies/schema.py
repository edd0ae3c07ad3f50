"""The keys of a study file: a scenario, its envelope of operating conditions, and the acceptance thresholds."""

from datetime import date
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from twinrig.config.fields import (
    AnyQuantity,
    Config,
    ExistingFile,
    FileVersion,
    Fraction,
    Identifier,
    Integer,
    Label,
    Unit,
)
from twinrig.schema.distribution import DistributionConfig
from twinrig.sdk.fault import Family

MAX_VARIABLES = 40


class VariableConfig(DistributionConfig):
    source: str | None = None
    uncertainty: str | None = None  # of the distribution itself, in words
    observed: date | None = None
    family: Family | None = None
    range: tuple[AnyQuantity, AnyQuantity] | None = None
    out_of_range: Literal["violation", "exclude", "clip"] | None = None


class ModeConfig(Config):
    name: Label
    probability: Annotated[float, Unit("", above=0, at_most=1)]
    variables: dict[str, DistributionConfig] = {}


class EnvelopeConfig(Config):
    variables: Annotated[dict[str, VariableConfig], Field(max_length=MAX_VARIABLES)] = {}
    correlations: list[tuple[str, str, Annotated[float, Unit("", at_least=-1, at_most=1)]]] = []
    modes: list[ModeConfig] = []
    exclusions: list[str] = []


class PosteriorConfig(Config):
    """A posterior, whose parameters set an axis's twin or the keys that `as` names. A file name alone also works."""

    file: ExistingFile
    axis: str | None = None
    keys: dict[str, str] | None = Field(None, alias="as")

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, given: object) -> object:
        return {"file": given} if isinstance(given, str) else given


class Accept(Config):
    violation_probability: Annotated[float, Unit("", above=0, at_most=1)]
    coverage: Fraction | None = None
    useful_share: Fraction = 0.9


class Usefulness(Config):
    done: str | None = None  # evaluated at the end; the default is that the world has finished
    well: str | None = None  # evaluated at the end
    off_course: str | None = None  # evaluated in every tick


class MetricConfig(Config):
    of: str
    take: Literal["last", "least", "greatest"] = "last"
    better: Literal["lower", "higher"] = "lower"


class CellAxis(Config):
    of: str  # a variable or a metric
    edges: Annotated[list[AnyQuantity], Field(min_length=1, max_length=9)]


class Effort(Config):
    """Sample sizes. `draws` is for Monte Carlo sampling, and `rare` for importance sampling."""

    draws: Annotated[Integer, Field(ge=64, le=10**8)] = 4096
    rare: Annotated[Integer, Field(ge=0, le=10**6)] = 4096
    most: Annotated[Integer, Field(ge=64, le=10**8)] = (
        50_000  # the limit on Monte Carlo samples, if `draws` are too few
    )
    coverage: Annotated[Integer, Field(ge=16, le=10**6)] = 4096
    repeats: Annotated[Integer, Field(ge=1, le=1000)] | None = None
    grid: Annotated[Integer, Field(ge=3, le=1025)] | None = None
    search: Literal["boundary", "full"] = "boundary"


class Plane(Config):
    x: str
    y: str
    x_range: tuple[AnyQuantity, AnyQuantity] | None = None
    y_range: tuple[AnyQuantity, AnyQuantity] | None = None


class StudyConfig(Config):
    version: FileVersion
    name: Label
    description: str = ""
    scenario: str
    rig: str | None = None
    seed: Annotated[Integer, Field(ge=0)] = 0
    set: dict[str, Any] = {}
    envelope: EnvelopeConfig = EnvelopeConfig()
    posterior: PosteriorConfig | None = None
    accept: Accept
    usefulness: Usefulness = Usefulness()
    metrics: dict[Identifier, MetricConfig] = {}
    objective: str | None = None  # the metric on which the policy must beat the baseline
    baseline: dict[str, Any] | None = None
    policies: dict[Identifier, dict[str, Any]] = {}
    rivals: dict[Identifier, dict[str, Any]] = {}
    plane: Plane | None = None
    cells: dict[Literal["object", "environment", "actor"], CellAxis] = {}
    candidates: Annotated[Integer, Field(ge=0, le=100)] = 6
    effort: Effort = Effort()
    tune: dict[str, Any] | None = None


class TuneConfig(Config):
    policy: str | None = None  # one of the study's `policies`, or `baseline`; by default the scenario's
    parameters: Annotated[dict[str, tuple[AnyQuantity, AnyQuantity]], Field(min_length=1, max_length=40)]
    tail: Annotated[float, Unit("", above=0, at_most=0.5)] = 0.05
    reserves: dict[str, AnyQuantity] = {}  # for each check, the minimum tail mean of its margin
    draws: Annotated[Integer, Field(ge=16, le=16_384)] = 256
    population: Annotated[Integer, Field(ge=5, le=256)] = 12
    generations: Annotated[Integer, Field(ge=1, le=10_000)] = 20
    seeds: Annotated[Integer, Field(ge=1, le=100)] = 3
    evaluation: Annotated[Integer, Field(ge=64, le=10**6)] = 4096
    ablation: Literal["families", "variables", "none"] = "families"
