"""The posterior file that `twinrig calibrate` writes, and the parts that other calibration results share with it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, StrictBool, StrictInt

from twinrig.config.units import DisplayUnit
from twinrig.util.errors import FileError
from twinrig.util.stored import Number, Stored, StoredDocument, stored_as

DataSource = Literal["simulated", "emulated", "imported", "hardware"]
Signal = Annotated[str, Field(pattern="^(position|velocity|torque)$")]
Statistic = Annotated[str, Field(pattern="^(rmse|p99|max)$")]
# Predictions are computed from these values, so they must be real numbers.
_Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_Pair = Annotated[list[_Finite], Field(min_length=2, max_length=2)]
_MAX_DELAY_S = 10
GIVEN_FORM = "given"  # the model under the twin file's own `model` and `priors`


def describe_model(form: str) -> str:
    """Return the words that name a result's `form` in a heading."""
    return "model as specified" if form == GIVEN_FORM else f"alternative model {form}"


class RecordingInfo(Stored):
    """The identity of a recording that an analysis used."""

    name: str
    sha256: str
    source: DataSource
    date: str
    rows: int
    duration_s: float
    notes: list[str]
    content_sha256: str  # of the samples alone
    axis: str | None = None
    # Hashes of short windows of samples, which identify the data after it is cut, converted or saved again.
    fingerprints: list[Annotated[StrictInt, Field(ge=0, lt=2**63)]] = stored_as("marks")


class ColumnMapping(Stored):
    """The log column that holds a signal, with its unit and scale as the twin file gives them."""

    column: str
    unit: str | None
    scale: str | None


class ReadOptions(Stored):
    """How to find a model's signals in data. A posterior stores them, so that later data is read the same way."""

    model_config = ConfigDict(extra="forbid")  # data would be misread if an option were ignored

    columns: dict[str, ColumnMapping]
    axis: str | None
    signals: list[Signal] | None
    dbc: str | None
    rig: str | None


class Tolerances(Stored):
    """The acceptance limits for validation, fixed at the time of calibration."""

    signals: dict[Signal, Annotated[dict[Statistic, _Finite], Field(min_length=1)]]
    defaulted: list[Signal]  # signals whose limit was derived from the fit, as the twin file gave none
    coverage: _Finite
    autocorrelation: _Finite
    extrapolation: _Finite


class PredictionTrace(Stored):
    """One measured signal with its prediction and 95% prediction band, decimated for plotting."""

    recording: str = stored_as("data")
    signal: str
    time_s: list[float]
    measured: list[Number]
    predicted: list[Number] = stored_as("twin")
    low: list[Number]
    high: list[Number]


class ParameterEstimate(Stored):
    """The marginal posterior of one parameter. `low` and `high` bound its 95% credible interval."""

    median: Number
    low: Number
    high: Number
    sd: Number
    unit: str


class Correlations(Stored):
    names: list[str]
    matrix: list[list[float | None]]  # None where a parameter does not vary


class Diagnostics(Stored):
    converged: StrictBool
    rhat: Number
    effective_sample_size: Number = stored_as("effective_draws")
    likelihood_evaluations: int
    fit_horizon_s: float | None  # None for a free-run simulation


class RunToRunVariation(Stored):
    recording_count: int = stored_as("records")
    assumed_share: float  # the lower bound on each standard deviation, relative to the parameter's value
    sd: dict[str, Number]


class FormScore(Stored):
    """The result of one model form on held-out data."""

    form: str
    held_out_rmse: dict[str, Number]
    relative_error: Number = stored_as("held_out_error")  # relative to the first form
    parameter_count: int
    parameters: dict[str, Number]
    best: bool


class Prior(Stored):
    kind: Literal["uniform", "loguniform", "normal", "lognormal"]
    numbers: _Pair
    weights: list[_Finite]


class FittedModel(Stored):
    kind: str
    motion: Literal["rotary", "linear"]
    code_hash: str
    hash_version: StrictInt = 1
    keys: dict[str, JsonValue]  # the best fit, as a rig file would give it
    parameters: dict[str, _Finite | None]  # every parameter in SI, fitted or not; None if infinite
    priors: Annotated[dict[str, Prior], Field(min_length=1)]


class FitStatistics(Stored):
    unit: str
    rmse: Number
    samples: int
    independent_samples: Number


class DiscrepancyGrid(Stored):
    """The model discrepancy of one signal, on a square grid over the predicted velocity and torque."""

    low: _Pair
    high: _Pair
    mean: Annotated[list[list[_Finite]], Field(min_length=2)]
    sd: list[list[_Finite]]
    has_data: list[list[StrictInt]] = stored_as("visited")
    noise: _Finite
    rms: Number
    units: list[str]  # of velocity and torque


class PosteriorDocument(StoredDocument):
    KIND = "posterior"

    name: str
    source: DataSource
    seed: int
    form: str
    parameters: dict[str, ParameterEstimate]
    correlations: Correlations
    confounded: list[list[str]]  # groups of parameters that the data cannot separate
    uninformed: list[str]  # parameters whose posterior is mostly the prior
    at_bounds: list[str] = []  # parameters whose estimate is at a bound of their prior
    diagnostics: Diagnostics
    run_to_run: RunToRunVariation
    warnings: list[str]
    forms: list[FormScore]
    tolerances: Tolerances
    horizons_s: dict[Signal, Annotated[_Finite, Field(gt=0)] | None]  # None for a free-run simulation
    model: FittedModel
    reading: ReadOptions
    recordings: Annotated[list[RecordingInfo], Field(min_length=1)] = stored_as("data")
    draws: dict[str, Annotated[list[_Finite], Field(min_length=2)]]
    fit: dict[Signal, FitStatistics]
    discrepancy: Annotated[dict[Signal, DiscrepancyGrid], Field(min_length=1)]
    traces: list[PredictionTrace]
    display_units: dict[str, DisplayUnit] = {}  # by parameter or signal: the unit that the user wrote

    @classmethod
    def parse(cls, content: Mapping[str, Any], path: Path) -> Self:
        """Validate the fields and their consistency, because the tick reads the grids without bounds checks."""
        posterior = super().parse(content, path)
        if problem := posterior._find_inconsistency():
            raise FileError(f"{path}: {problem}, so it has been edited or damaged. Run twinrig calibrate again.")
        return posterior

    def _find_inconsistency(self) -> str | None:
        model = self.model
        for name in model.priors:
            is_complete = name in self.draws and name in self.parameters and name in model.keys
            if not is_complete or model.parameters.get(name) is None:
                return f"lacks the draws, the estimate or the best fit of {name}"
            if str(model.keys[name]).partition(" ")[0] != repr(model.parameters[name]):
                return f"has two different best fits of {name}"
        if len({len(draws) for draws in self.draws.values()}) > 1:
            return "has more draws of one parameter than of another"
        if not all(0 <= delay_s <= _MAX_DELAY_S for delay_s in self.draws.get("delay", ())):
            return f"has a value of `draws.delay` outside 0 s to {_MAX_DELAY_S} s"
        if not self.discrepancy.keys() == self.horizons_s.keys() == self.tolerances.signals.keys() == self.fit.keys():
            return "names different signals under `discrepancy`, `horizons_s`, `tolerances` and `fit`"
        if not all(unit.scale > 0 for unit in self.display_units.values()):
            return "has a scale under `display_units` that is not positive"
        for signal, grid in self.discrepancy.items():
            sides = {len(line) for table in (grid.mean, grid.sd, grid.has_data) for line in (table, *table)}
            if len(sides) > 1 or any(low >= high for low, high in zip(grid.low, grid.high, strict=True)):
                return f"has a malformed grid at `discrepancy.{signal}`"
        return None
