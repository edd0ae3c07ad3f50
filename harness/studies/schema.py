"""The keys of a study file: a scenario, its envelope of operating conditions, and the acceptance thresholds."""

from datetime import date
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, field_validator, model_validator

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
DEFAULT_DRAWS = 4096


class VariableConfig(DistributionConfig):
    source: str | None = Field(
        default=None, description="Where the distribution comes from, such as a survey or a data sheet."
    )
    uncertainty: str | None = Field(default=None, description="How well the distribution itself is known, in words.")
    observed: date | None = Field(default=None, description="The date on which the distribution was measured.")
    family: Family | None = Field(
        default=None,
        description="The category of the variable in reports and ablations; by default, inferred from its key.",
    )
    range: tuple[AnyQuantity, AnyQuantity] | None = Field(
        default=None, description="The lowest and highest values to simulate, as `[LOW, HIGH]`."
    )
    out_of_range: Literal["violation", "exclude", "clip"] | None = Field(
        default=None,
        description="Whether a sample outside `range` counts as a violation (the default), is excluded, or is clipped.",
    )


class ModeConfig(Config):
    name: Label = Field(description="The name of the operating mode.")
    probability: Annotated[float, Unit("", above=0, at_most=1)] = Field(
        description="The probability of the mode; those of all modes must add up to 1."
    )
    variables: dict[str, DistributionConfig] = Field(
        default={}, description="The distributions that replace the envelope's in this mode."
    )


class EnvelopeConfig(Config):
    variables: dict[str, VariableConfig] = Field(
        default={},
        max_length=MAX_VARIABLES,
        description="The distribution of each numeric key of the scenario or rig that varies, for up to 40 keys.",
    )
    correlations: list[tuple[str, str, Annotated[float, Unit("", at_least=-1, at_most=1)]]] = Field(
        default=[],
        description="Correlations of the variables' underlying normal deviates, each as `[KEY, KEY, COEFFICIENT]`.",
    )
    modes: list[ModeConfig] = Field(
        default=[], description="Operating modes, in which some variables have other distributions."
    )
    exclusions: list[str] = Field(
        default=[], description="Conditions on the variables; a sample that meets one is not part of the envelope."
    )


class PosteriorConfig(Config):
    """A posterior, whose parameters set an axis's twin or the keys that `as` names. A file name alone also works."""

    file: ExistingFile = Field(description="A posterior file from `twinrig calibrate`.")
    axis: str | None = Field(
        default=None, description="The axis whose twin it sets, or a group whose members each draw from it."
    )
    keys: dict[str, str] | None = Field(
        default=None,
        alias="as",
        description="The scenario or rig key that each parameter sets, instead of an axis's twin.",
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, given: object) -> object:
        return {"file": given} if isinstance(given, str) else given


class Accept(Config):
    violation_probability: Annotated[float, Unit("", above=0, at_most=1)] = Field(
        description="The limit on the upper 95% bound of an episode's violation probability."
    )
    coverage: Fraction | None = Field(
        default=None, description="The minimum for the lower 95% bound of the coverage, if one is required."
    )
    useful_share: Fraction = Field(default=0.9, description="The minimum share of episodes that are useful.")


class Usefulness(Config):
    done: str | None = Field(
        default=None,
        description="The end condition of a completed task; by default, that the world has finished.",
    )
    well: str | None = Field(default=None, description="The end condition of a task that was done efficiently.")
    off_course: str | None = Field(
        default=None, description="A condition, tested in every tick, that the policy is off course."
    )


class MetricConfig(Config):
    of: str = Field(description="A signal or an expression.")
    take: Literal["last", "least", "greatest"] = Field(
        default="last", description="Which of its values in an episode is the metric."
    )
    better: Literal["lower", "higher"] = Field(default="lower", description="Which direction is an improvement.")


class CellAxis(Config):
    of: str = Field(description="A variable or a metric.")
    edges: list[AnyQuantity] = Field(
        min_length=1, max_length=9, description="The values that divide it into cells, in increasing order."
    )


class Effort(Config):
    """Sample sizes. `draws` is for Monte Carlo sampling, and `rare` for importance sampling."""

    draws: Integer = Field(
        default=DEFAULT_DRAWS,
        ge=64,
        le=10**8,
        description="The number of Monte Carlo episodes for each policy, which the other stages follow.",
    )
    rare: Integer = Field(
        default=4096,
        ge=0,
        le=10**6,
        description="The number of importance sampling episodes, or 0 for no importance sampling.",
    )
    most: Integer = Field(
        default=50_000,
        ge=64,
        le=10**8,
        description="The limit on Monte Carlo episodes, when `draws` are too few to decide.",
    )
    coverage: Annotated[Integer, Field(ge=16, le=10**6)] | None = Field(
        default=None,
        description="The number of samples for the coverage; by default 4096, or `draws` if that is less and `accept` "
        "requires no coverage.",
    )
    repeats: Annotated[Integer, Field(ge=1, le=1000)] | None = Field(
        default=None,
        description="The episodes for each sample of a random scenario; by default 4, or 8 for each node of the grid.",
    )
    grid: Annotated[Integer, Field(ge=3, le=1025)] | None = Field(
        default=None,
        description="The nodes along each axis of the plane; by default 129, or 33 if a node needs several episodes, "
        "and fewer with under 4096 `draws`.",
    )
    search: Literal["boundary", "full"] = Field(
        default="boundary",
        description="Whether to simulate only the grid nodes near the pass/fail boundary, or all of them.",
    )


class Plane(Config):
    x: str = Field(description="The variable on the horizontal axis.")
    y: str = Field(description="The variable on the vertical axis.")
    x_range: tuple[AnyQuantity, AnyQuantity] | None = Field(
        default=None, description="The range of `x`, as `[LOW, HIGH]`; by default, somewhat wider than the envelope."
    )
    y_range: tuple[AnyQuantity, AnyQuantity] | None = Field(
        default=None, description="The range of `y`, as `[LOW, HIGH]`; by default, somewhat wider than the envelope."
    )


class StudyConfig(Config):
    version: FileVersion = Field(description="The version of the file format, which is 1.")
    name: Label = Field(description="The study's name in results and reports.")
    description: str = Field(default="", description="Free text, which `twinrig list` shows.")
    scenario: str = Field(description="The scenario to simulate, as a file or a shipped name.")
    rig: str | None = Field(
        default=None,
        description="The rig whose limits and twins are simulated, as a file or a shipped name; by default, `sim`.",
    )
    seed: Integer = Field(
        default=0, ge=0, description="The seed of the study's random samples, which `--seed` overrides."
    )
    set: dict[str, Any] = Field(
        default={}, description="Changes to the scenario or rig, by the keys that `--set` takes."
    )
    envelope: EnvelopeConfig = Field(
        default=EnvelopeConfig(), description="The operating conditions that the policy is meant for."
    )
    posterior: PosteriorConfig | list[PosteriorConfig] | None = Field(
        default=None, description="A calibrated twin, or a list of them, whose parameters become variables."
    )
    accept: Accept = Field(description="The thresholds that a policy must meet.")
    usefulness: Usefulness = Field(
        default=Usefulness(), description="The conditions that decide whether an episode did its task."
    )
    metrics: dict[Identifier, MetricConfig] = Field(
        default={}, description="Figures to report for each episode, by name, in addition to the built-in ones."
    )
    objective: str | None = Field(
        default=None,
        description="The metric on which the policy must beat the baseline, and which tuning optimises; by default "
        "`travel_time`, or else a robot's `peak_torque`, or else `duration`.",
    )
    baseline: dict[str, Any] | None = Field(
        default=None, description="The policy to beat, which runs on the same samples."
    )
    policies: dict[Identifier, dict[str, Any]] = Field(
        default={}, description="Further policies to compare on the same samples, by name."
    )
    rivals: dict[Identifier, dict[str, Any]] = Field(
        default={}, description="Alternative models of the world or twin, each as a name with the keys that it changes."
    )
    plane: Plane | None = Field(
        default=None, description="The two variables of the heat map; by default, the two most influential."
    )
    cells: dict[Literal["object", "environment", "actor"], CellAxis] = Field(
        default={}, description="The variables or metrics by which the risk is broken down."
    )
    candidates: Integer = Field(default=6, ge=0, le=100, description="The number of scenarios to write for the bench.")
    effort: Effort = Field(default=Effort(), description="The sample sizes.")
    tune: dict[str, Any] | None = Field(default=None, description="The settings of `twinrig tune`.")

    @field_validator("posterior", mode="wrap")
    @classmethod
    def _read_posteriors(cls, given: object, _: object) -> PosteriorConfig | list[PosteriorConfig] | None:
        """Validate only the form that was written, so that an error does not describe the other too."""
        if isinstance(given, list):
            return TypeAdapter(list[PosteriorConfig]).validate_python(given)
        return None if given is None else PosteriorConfig.model_validate(given)

    @property
    def posteriors(self) -> list[PosteriorConfig]:
        return self.posterior if isinstance(self.posterior, list) else [self.posterior] if self.posterior else []


class TuneConfig(Config):
    policy: str | None = Field(
        default=None,
        description="The policy to tune: one of the study's `policies`, or `baseline`; by default, the scenario's.",
    )
    parameters: dict[str, tuple[AnyQuantity, AnyQuantity]] = Field(
        min_length=1,
        max_length=40,
        description="The policy's keys to tune, each with its range; `policy.weights` means all of a network's.",
    )
    tail: Annotated[float, Unit("", above=0, at_most=0.5)] = Field(
        default=0.05, description="The share of worst episodes whose mean (the CVaR) is optimised."
    )
    reserves: dict[str, AnyQuantity] = Field(
        default={}, description="For each check, the minimum tail mean of its margin; by default, 0."
    )
    draws: Integer = Field(
        default=256, ge=16, le=16_384, description="The number of episodes for each trial set of parameters."
    )
    population: Integer = Field(
        default=12, ge=5, le=256, description="The number of trials in each generation of the search."
    )
    generations: Integer = Field(default=20, ge=1, le=10_000, description="The number of generations of the search.")
    seeds: Integer = Field(
        default=3, ge=1, le=100, description="The number of independent searches, each on its own samples."
    )
    evaluation: Integer = Field(
        default=4096, ge=64, le=10**6, description="The number of new episodes on which the result is evaluated."
    )
    ablation: Literal["families", "variables", "none"] = Field(
        default="families",
        description="Whether to repeat the search with each family, or each variable, held at its median.",
    )
