"""A twin file: which model to fit to recordings, what is believed beforehand, and how good it must be."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from twinrig.config.fields import AnyQuantity, Config, Duration, ExistingFile, FileVersion, Fraction, Identifier, Label
from twinrig.schema.distribution import DistributionConfig


class Column(Config):
    """Or, for short, the column's name."""

    column: str
    unit: str | None = None
    scale: AnyQuantity | None = None  # what turns it into the signal, such as N/V

    @model_validator(mode="before")
    @classmethod
    def _spell_out(cls, given: Any) -> Any:
        return {"column": given} if isinstance(given, str) else given


class Decode(Config):
    dbc: ExistingFile | None = None
    rig: str | None = None


class ErrorLimits(Config):
    rmse: AnyQuantity | None = None
    p99: AnyQuantity | None = None
    max: AnyQuantity | None = None


class Tolerances(Config):
    position: ErrorLimits | None = None
    velocity: ErrorLimits | None = None
    torque: ErrorLimits | None = None
    coverage: Fraction = 0.85  # at least, of the 95% band
    autocorrelation: Fraction = 1.0  # at most, from one sample to the next
    extrapolation: Fraction = 1.0  # at most, of the samples


class Rival(Config):
    """Changes to the file's own model and priors. A model of another `kind` inherits nothing."""

    model: dict[str, Any] = {}
    priors: dict[str, DistributionConfig] = {}


class TwinConfig(Config):
    version: FileVersion
    name: Label
    description: str = ""
    model: dict[str, Any] = {}
    priors: Annotated[dict[str, DistributionConfig], Field(min_length=1)]
    rivals: dict[Identifier, Rival] | None = None
    axis: str | None = None  # of runs and CAN logs that have several
    columns: dict[str, Column] = {}
    decode: Decode = Decode()
    signals: Annotated[list[Literal["position", "velocity", "torque"]], Field(min_length=1)] | None = None
    horizon: Duration | None = None
    run_to_run: Fraction | None = None  # the least that each parameter is taken to differ between runs
    tolerances: Tolerances = Tolerances()
