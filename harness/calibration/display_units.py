"""Copies of calibration results in the user's units, for terminal summaries and pages. They are never stored."""

from collections.abc import Mapping, Sequence

import numpy as np

from twinrig.calibration.dataset import Recording
from twinrig.calibration.twin_file import CalibrationConfig
from twinrig.config.units import DisplayUnit, dimension_of
from twinrig.record.analyses.posterior import PosteriorDocument, PredictionTrace, Tolerances
from twinrig.record.analyses.suggestion import SuggestionDocument
from twinrig.record.analyses.track import TrackDocument
from twinrig.record.analyses.validation import ValidationDocument
from twinrig.util.stored import Stored

Units = Mapping[str, DisplayUnit]  # by the name of a parameter or signal


def user_units(
    config: CalibrationConfig | None, recordings: Sequence[Recording], posterior: PosteriorDocument | None = None
) -> Units:
    """Collect the units of the twin file's priors and tolerances, or else the posterior's, or else the data's."""
    logged = {name: unit for recording in reversed(recordings) for name, unit in recording.display_units.items()}
    return logged | (posterior.display_units if posterior else {}) | (config.display_units if config else {})


def posterior_in_units(stored: PosteriorDocument) -> PosteriorDocument:
    posterior, units = stored.model_copy(deep=True), stored.display_units
    for name, estimate in posterior.parameters.items():
        unit = unit_for_display(units, name, estimate.unit)
        estimate.unit = unit.name
        _convert(estimate, unit, "median", "low", "high", "sd")
        posterior.run_to_run.sd[name] /= unit.scale
        posterior.draws[name] = [value / unit.scale for value in posterior.draws[name]]
    for signal, fit in posterior.fit.items():
        unit, grid = unit_for_display(units, signal, fit.unit), posterior.discrepancy[signal]
        fit.unit = unit.name
        _convert(fit, unit, "rmse")
        _convert(grid, unit, "mean", "sd", "noise", "rms")
        _convert_signal(signal, unit, posterior.tolerances, posterior.traces)
        for score in posterior.forms:
            if signal in score.held_out_rmse:
                score.held_out_rmse[signal] /= unit.scale
        for n, name in enumerate(("velocity", "torque")):
            axis_unit = unit_for_display(units, name, grid.units[n])
            grid.units[n] = axis_unit.name
            grid.low[n] /= axis_unit.scale
            grid.high[n] /= axis_unit.scale
    return posterior


def validation_in_units(stored: ValidationDocument, units: Units) -> ValidationDocument:
    validation = stored.model_copy(deep=True)
    velocity, torque = (
        unit_for_display(units, "velocity", stored.velocity_unit),
        unit_for_display(units, "torque", stored.torque_unit),
    )
    validation.velocity_unit, validation.torque_unit = velocity.name, torque.name
    for signal, result in validation.signals.items():
        unit = unit_for_display(units, signal, result.unit)
        result.unit = unit.name
        _convert(
            result, unit, "rmse", "p99", "max", "bias", "rmse_with_discrepancy", "band_half_width", "free_run_rmse"
        )
        _convert(validation.verification.step_size[signal], unit, "errors", "limit")
        _convert_signal(signal, unit, validation.tolerances, validation.traces)
        _convert(result.extrapolation, velocity, "velocity")
        _convert(result.extrapolation, torque, "torque")
        for region in result.regions:
            _convert(region, unit, "rmse", "bias")
            _convert(region, velocity, "velocity")
    return validation


def track_in_units(stored: TrackDocument, units: Units) -> TrackDocument:
    track = stored.model_copy(deep=True)
    for name, parameter in track.parameters.items():
        unit = unit_for_display(units, name, parameter.unit)
        parameter.unit = unit.name
        for part in (parameter, parameter.calibrated, track.traces.parameters[name]):
            _convert(part, unit, "low", "median", "high")
    return track


def suggestion_in_units(stored: SuggestionDocument, units: Units) -> SuggestionDocument:
    suggestion = stored.model_copy(deep=True)
    for name, precision in suggestion.parameters.items():
        unit = unit_for_display(units, name, precision.unit)
        precision.unit = unit.name
        _convert(precision, unit, "sd", "expected_sd")
    return suggestion


def unit_for_display(units: Units, name: str, si_unit: str) -> DisplayUnit:
    """Return the user's unit for `name`, or the SI unit if there is none of the right dimension."""
    unit = units.get(name)
    return unit if unit and dimension_of(unit.name).converts_to(dimension_of(si_unit)) else DisplayUnit(name=si_unit)


def _convert(part: Stored, unit: DisplayUnit, *fields: str) -> None:
    """Convert fields that hold numbers, or lists of numbers, in place."""
    for field in fields:
        if (value := getattr(part, field)) is not None:
            setattr(part, field, np.divide(value, unit.scale).tolist())


def _convert_signal(signal: str, unit: DisplayUnit, tolerances: Tolerances, traces: Sequence[PredictionTrace]) -> None:
    tolerances.signals[signal] = {name: limit / unit.scale for name, limit in tolerances.signals[signal].items()}
    for trace in traces:
        if trace.signal == signal:
            _convert(trace, unit, "measured", "predicted", "low", "high")
