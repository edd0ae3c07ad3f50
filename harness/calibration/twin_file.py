"""The twin file: the model to fit, its priors and alternatives, how to read the data, and the tolerances."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, model_validator

from twinrig.calibration.loaders import INPUT_COLUMNS, factor_to_si
from twinrig.calibration.model import Model, load_model
from twinrig.config.document import Document, suggest
from twinrig.config.fields import AnyQuantity, Config, Duration, ExistingFile, FileVersion, Fraction, Identifier, Label
from twinrig.config.registry import shipped
from twinrig.config.units import DisplayUnit
from twinrig.config.yaml_tree import locate
from twinrig.models.servo import MOTION
from twinrig.record.analyses.posterior import GIVEN_FORM, ColumnMapping, ReadOptions
from twinrig.schema.distribution import DistributionConfig
from twinrig.util.errors import ConfigError, KeyPath

_COLUMNS = ("time", *INPUT_COLUMNS, *MOTION)
_Value = TypeVar("_Value")


class ColumnConfig(Config):
    """A column of a log. Its name alone is short for `{column: NAME}`."""

    column: str = Field(description="The name of the column in the log.")
    unit: str | None = Field(default=None, description="The column's unit; by default, the one in the log.")
    scale: AnyQuantity | None = Field(
        default=None, description="The factor that converts the column to the signal, such as `35 N/V`."
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, given: Any) -> Any:
        return {"column": given} if isinstance(given, str) else given


class DecodeConfig(Config):
    dbc: ExistingFile | None = Field(default=None, description="The DBC file that describes the frames.")
    rig: str | None = Field(
        default=None, description="The rig whose drivers decode the frames, as a file or a shipped name."
    )


class ErrorLimitsConfig(Config):
    rmse: AnyQuantity | None = Field(default=None, description="The limit on the RMS error.")
    p99: AnyQuantity | None = Field(default=None, description="The limit on the 99th percentile of the absolute error.")
    max: AnyQuantity | None = Field(default=None, description="The limit on the largest absolute error.")


class TolerancesConfig(Config):
    position: ErrorLimitsConfig | None = Field(
        default=None, description="The limits on the position error; by default, derived from the fit."
    )
    velocity: ErrorLimitsConfig | None = Field(
        default=None, description="The limits on the velocity error; by default, derived from the fit."
    )
    torque: ErrorLimitsConfig | None = Field(
        default=None, description="The limits on the torque error; by default, derived from the fit."
    )
    coverage: Fraction = Field(default=0.85, description="The minimum share of samples within the 95% prediction band.")
    autocorrelation: Fraction = Field(
        default=1.0, description="The maximum autocorrelation of the residuals, at a lag of one sample."
    )
    extrapolation: Fraction = Field(
        default=1.0,
        description="The maximum share of samples whose velocity and torque are outside the calibrated range.",
    )


class AlternativeConfig(Config):
    """An alternative model, as changes to the file's model and priors. One of another `kind` inherits nothing."""

    model: dict[str, Any] = Field(default={}, description="The known values that replace or add to the file's `model`.")
    priors: dict[str, DistributionConfig] = Field(
        default={}, description="The priors that replace or add to the file's `priors`."
    )


class TwinConfig(Config):
    version: FileVersion = Field(description="The version of the file format, which is 1.")
    name: Label = Field(description="The twin's name in the posterior and in reports.")
    description: str = Field(default="", description="Free text.")
    model: dict[str, Any] = Field(
        default={},
        description="The twin's `kind` (by default `rigid`), its `motion` (`rotary` or `linear`), and the known "
        "values of its keys.",
    )
    priors: dict[str, DistributionConfig] = Field(
        min_length=1,
        description="The parameters to fit, each with its prior: any numeric key of the model, or `delay`.",
    )
    rivals: dict[Identifier, AlternativeConfig] | None = Field(
        default=None,
        description="The alternative models to compare, by name; by default the built-in ones, and none for `{}`.",
    )
    axis: str | None = Field(default=None, description="The axis to fit, if a run or a CAN log has several.")
    columns: dict[str, ColumnConfig] = Field(
        default={},
        description="The log's column for `time`, for each input (`effort`, `velocity_command`, `position_command`, "
        "`load`) and for each measurement (`position`, `velocity`, `torque`).",
    )
    decode: DecodeConfig = Field(default=DecodeConfig(), description="How to decode a CAN log.")
    signals: Annotated[list[Literal["position", "velocity", "torque"]], Field(min_length=1)] | None = Field(
        default=None, description="The measured signals to fit; by default, chosen from the data and its control mode."
    )
    horizon: Duration | None = Field(
        default=None,
        description="The interval at which the twin restarts from the measured motion; by default, chosen by the fit.",
    )
    run_to_run: Fraction | None = Field(
        default=None, description="The minimum relative variation of each parameter between runs, such as `2 %`."
    )
    tolerances: TolerancesConfig = Field(
        default=TolerancesConfig(),
        description="The pass/fail limits of `twinrig validate`, which are stored in the posterior.",
    )


@dataclass(frozen=True)
class CalibrationConfig:
    """A loaded twin file."""

    document: Document
    keys: TwinConfig
    model: Model
    alternatives: list[Model]
    reading: ReadOptions
    limits: dict[str, dict[str, float]]  # on the residuals in SI, by signal and statistic
    display_units: dict[str, DisplayUnit]  # of the priors and tolerances, by parameter or signal


def load_twin_file(path: str | os.PathLike[str]) -> CalibrationConfig:
    """Read and check a twin file. Raises FileError."""
    document = Document.read(Path(path))
    if document.tree.get("kind") == "posterior":
        raise document.error((), "is a posterior, and a twin file is needed here.")
    keys = document.validate(TwinConfig)
    model, *alternatives = _load_models(document, keys)
    all_priors = [*(alternative.priors for alternative in (keys.rivals or {}).values()), keys.priors]
    # The upper bound is preferred, because a lower bound of zero is often written in any unit.
    units = {
        name: (prior.high or prior.example).display_unit for priors in all_priors for name, prior in priors.items()
    }
    limits: dict[str, dict[str, float]] = {}
    for signal in MOTION:
        for statistic, limit in getattr(keys.tolerances, signal) or ():
            with document.locating("tolerances", signal, statistic):
                if limit:
                    if limit.value <= 0:
                        raise ConfigError(f"is {limit.text}; it must be more than 0.")
                    limits.setdefault(signal, {})[statistic] = limit.to(model.unit(signal))
                    units.setdefault(signal, limit.display_unit)
    return CalibrationConfig(document, keys, model, alternatives, _read_options(document, keys, model), limits, units)


def _load_models(document: Document, keys: TwinConfig) -> list[Model]:
    """Return the file's own model, followed by its alternatives."""
    values, priors = _with_paths(keys.model, "model"), _with_paths(keys.priors, "priors")
    for name in values.keys() & priors.keys():
        raise document.error(("priors", name), "also has a value under `model`. Keep one.")
    models = [load_model(document, GIVEN_FORM, values, priors, ("model",))]
    for name, alternative in (keys.rivals or {}).items():
        if name in (GIVEN_FORM, "best"):
            raise document.error(("rivals", name), "has a name that --form already uses. Rename it.")
        inherits = alternative.model.get("kind", models[0].kind) == models[0].kind
        form_values = {key: value for key, value in values.items() if inherits or key == "motion"}
        form_values |= _with_paths(alternative.model, "rivals", name, "model")
        form_priors = {key: value for key, value in priors.items() if inherits and key not in alternative.model}
        form_priors |= _with_paths(alternative.priors, "rivals", name, "priors")
        if not form_priors:
            raise document.error(("rivals", name), "has nothing to fit. Give it `priors`.")
        models.append(load_model(document, name, form_values, form_priors, ("rivals", name)))
    return models


def _with_paths(items: Mapping[str, _Value], *parent: str) -> dict[str, tuple[KeyPath, _Value]]:
    return {name: ((*parent, name), value) for name, value in items.items()}


def _read_options(document: Document, keys: TwinConfig, model: Model) -> ReadOptions:
    columns = {}
    for name, column in keys.columns.items():
        scale = column.scale.text if column.scale else None
        with document.locating("columns", name):
            if name not in _COLUMNS:
                raise ConfigError(f"is not an input or output of a twin. {suggest(name, _COLUMNS)}")
            if name == "time" and scale:
                raise ConfigError("does not apply to the time column. Give its `unit` instead.", "scale")
            if column.unit is not None:
                factor_to_si(name, column.unit, scale, model)  # checks the dimension
        columns[name] = ColumnMapping(column=column.column, unit=column.unit, scale=scale)
    if columns and not (columns.keys() & MOTION.keys() and columns.keys() & INPUT_COLUMNS.keys() - {"load"}):
        raise document.error(
            ("columns",), "needs an input (effort, velocity_command or position_command), and position or velocity."
        )
    rig = document.tree.get("decode", {}).get("rig")
    if rig is not None and rig not in shipped("rig") and not Path(rig := str(locate(rig))).is_file():
        raise document.error(("decode", "rig"), f"is {keys.decode.rig}, but there is no such file or built-in rig.")
    dbc = str(keys.decode.dbc) if keys.decode.dbc else None
    return ReadOptions.of(columns=columns, axis=keys.axis, signals=keys.signals, dbc=dbc, rig=rig)
