"""The calibration procedure: from a twin file and recordings to a posterior."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinrig.calibration.dataset import Recording, weakest_source
from twinrig.calibration.display_units import user_units
from twinrig.calibration.fit.covariance import autocorrelation_time
from twinrig.calibration.fit.discrepancy import fit_discrepancy
from twinrig.calibration.fit.least_squares import Fit, horizon_for, prefer_free_run, search
from twinrig.calibration.fit.likelihood import Likelihood, find_unidentifiable
from twinrig.calibration.fit.mcmc import sample_posterior
from twinrig.calibration.fit.model_selection import compare_forms, default_alternatives
from twinrig.calibration.loaders import rebase_paths
from twinrig.calibration.model import DELAY, Floats, Model
from twinrig.calibration.predictor import Predictor
from twinrig.calibration.twin_file import CalibrationConfig
from twinrig.config.document import suggest
from twinrig.config.units import show
from twinrig.models.plants.rigid import LOOP_GAINS
from twinrig.record.analyses.posterior import (
    GIVEN_FORM,
    Correlations,
    Diagnostics,
    DiscrepancyGrid,
    FitStatistics,
    FormScore,
    ParameterEstimate,
    PosteriorDocument,
    PredictionTrace,
    RunToRunVariation,
    Tolerances,
)
from twinrig.util.errors import FileError

Progress = Callable[[str], None]
_DEFAULT_RMSE_FACTOR = 2.0
# Floors on the default tolerance, relative to the signal's RMS. Without them, noise-free data would demand more
# accuracy than the integration step gives. A closed loop's torque has the sharpest transients.
_MIN_RELATIVE_TOLERANCE = {"position": 0.005, "velocity": 0.005, "torque": 0.05}
_ASSUMED_RUN_TO_RUN = 0.01
_POOR_FIT_RATIO = 0.5  # of the RMS residual to the signal's RMS


@dataclass(frozen=True)
class CalibrationInputs:
    config: CalibrationConfig
    recordings: list[Recording]
    warnings: list[str]


def prepare_inputs(config: CalibrationConfig, recordings: Sequence[Recording]) -> CalibrationInputs:
    """Check the recordings against the twin file, drop duplicates, and take known parameters from their records."""
    for signal in config.limits.keys() - {signal for recording in recordings for signal in recording.signals}:
        raise config.document.error(("tolerances", signal), "is for a signal that is not fitted. Add it to `signals`.")
    unique, warnings = _drop_duplicates(recordings)
    known = _parameters_from_rigs(config, unique)
    model, *alternatives = (model.with_known(known) for model in (config.model, *config.alternatives))
    for recording, gain in itertools.product(unique, model.missing_gains):
        if recording.is_closed_loop:
            raise config.document.error(("model", gain), _describe_missing_gains(model, recording))
    if known:
        values = ", ".join(f"{name} {show(value, model.unit(name))}" for name, value in known.items())
        warnings.append(f"These values come from the run's record: {values}. To fit one instead, give it a prior.")
    return CalibrationInputs(dataclasses.replace(config, model=model, alternatives=alternatives), unique, warnings)


def _describe_missing_gains(model: Model, recording: Recording) -> str:
    gains = model.missing_gains
    cause = "the recordings do not agree on" if gains[0] in recording.rig_parameters else "the recording does not state"
    keys = ", ".join(f"{gain}: VALUE {model.unit(gain)}" for gain in gains)
    return (
        f"is missing. In {recording.name} the drive closes its own loop, and {cause} its gains. Write them for the "
        f"output shaft, as `model: {{{keys}}}`. If you do not know a gain, give it a range under `priors` instead."
    )


def _drop_duplicates(recordings: Sequence[Recording]) -> tuple[list[Recording], list[str]]:
    """Return the distinct recordings, and warnings. Repeated runs in virtual time are duplicates too."""
    unique: dict[str, Recording] = {}
    warnings = []
    for recording in recordings:
        if (first := unique.setdefault(recording.content_hash, recording)) is not recording:
            warnings.append(f"{recording.name} has the same samples as {first.name}, so they count once.")
    for first, second in itertools.combinations(unique.values(), 2):
        if second.shares_samples_with(first.info):
            warnings.append(
                f"{second.name} repeats samples of {first.name}. They count twice, which makes the intervals too "
                "narrow. Leave one out."
            )
    return list(unique.values()), warnings


def _parameters_from_rigs(config: CalibrationConfig, recordings: Sequence[Recording]) -> dict[str, float]:
    """Return the drive parameters that the twin file omits, and on which the records of all relevant runs agree."""
    model, known = config.model, {}
    closed_loop = [recording for recording in recordings if recording.is_closed_loop]
    for name in filter(model.is_unspecified, (*LOOP_GAINS, DELAY) if model.kind == "rigid" else (DELAY,)):
        relevant = closed_loop if closed_loop and name != DELAY else recordings
        values = {recording.rig_parameters.get(name) for recording in relevant}
        if len(values) == 1 and (value := values.pop()) is not None and (value or name != DELAY):
            known[name] = value
    return known


def calibrate(
    config: CalibrationConfig,
    recordings: Sequence[Recording],
    folder: Path,
    *,
    form: str = GIVEN_FORM,
    seed: int = 0,
    progress: Progress = lambda _: None,
    correlated: bool = True,
) -> PosteriorDocument:
    """Fit the model and sample its posterior. Paths in the result are relative to `folder`. Raises FileError."""
    rng, inputs = np.random.default_rng(seed), prepare_inputs(config, recordings)
    config, unique = inputs.config, inputs.recordings
    fit, form_scores = _fit_form(config, unique, form, progress)
    run_to_run = config.keys.run_to_run
    if run_to_run is None:
        # One recording cannot show run-to-run variation. But if a free run drifts away from it, the model lacks an
        # effect, and that effect may vary.
        run_to_run = _ASSUMED_RUN_TO_RUN if len(unique) == 1 and math.isfinite(fit.horizon_s) else 0.0
    likelihood = Likelihood(fit, run_to_run, correlated=correlated)
    if math.isinf(fit.horizon_s) and any(find_unidentifiable(likelihood)):
        for residuals in fit.residuals:
            residuals.refits_initial_states = True
        likelihood = Likelihood(fit, run_to_run, correlated=correlated)
    sample = sample_posterior(likelihood, rng, progress)

    progress("fitting the model discrepancy")
    model, draws = fit.model, fit.model.values(_add_run_to_run_variation(sample.points, likelihood, len(unique), rng))
    signals = dict.fromkeys(signal for recording in unique for signal in recording.signals)
    # In a free run the position integrates every earlier error, so it is evaluated over the horizon.
    horizons_s = {s: fit.horizon_s if config.keys.horizon or s == "position" else math.inf for s in signals}
    statistics, discrepancies, traces = _analyse_residuals(Predictor(model, fit.values, draws, horizons_s), unique)
    confounded, uninformed = find_unidentifiable(likelihood, sample.points)
    at_bounds = dict(_bounds_reached(model, sample.points, {*uninformed, *itertools.chain(*confounded)}))
    signal_rms = _standstill_rms(unique, horizons_s)
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = np.atleast_2d(np.corrcoef(draws.T))
    return PosteriorDocument.create(
        name=config.keys.name,
        source=weakest_source(recordings),
        seed=seed,
        form=model.form,
        parameters={name: _estimate(draws[:, n], model.unit(name)) for n, name in enumerate(model.names)},
        correlations=Correlations.of(names=model.names, matrix=correlations),
        confounded=confounded,
        uninformed=uninformed,
        at_bounds=list(at_bounds),
        diagnostics=Diagnostics.of(
            converged=sample.has_converged,
            rhat=sample.rhat.max(),
            effective_sample_size=sample.effective_size.min(),
            likelihood_evaluations=likelihood.evaluations,
            fit_horizon_s=fit.horizon_s,
        ),
        run_to_run=RunToRunVariation.of(
            recording_count=len(unique),
            assumed_share=run_to_run,
            sd=dict(zip(model.names, likelihood.run_to_run_sd * likelihood.value_per_coordinate, strict=True)),
        ),
        warnings=[
            *inputs.warnings,
            *_poor_fit_warnings(statistics, signal_rms),
            *(_describe_bound(model, name, side) for name, side in at_bounds.items()),
        ],
        forms=form_scores,
        tolerances=_tolerances(config, statistics, signal_rms),
        horizons_s=horizons_s,
        model=model.to_stored(fit.values, folder),
        reading=rebase_paths(config.reading, Path.cwd(), folder.absolute()),
        recordings=[recording.info for recording in recordings],
        draws=dict(zip(model.names, draws.T, strict=True)),
        fit=statistics,
        discrepancy=discrepancies,
        traces=traces,
        display_units=user_units(config, recordings),
    )


def _fit_form(
    config: CalibrationConfig, recordings: Sequence[Recording], form: str, progress: Progress
) -> tuple[Fit, list[FormScore]]:
    """Compare the model forms, and return the least-squares fit of the requested one with the scores of all."""
    horizon_s = horizon_for(recordings, config.keys.horizon)
    progress("searching for the best fit")
    fit = search(config.model, recordings, horizon_s)
    models = [fit.model, *(default_alternatives(fit) if config.keys.rivals is None else config.alternatives)]
    forms = [model.form for model in models]
    if form not in (*forms, "best"):
        raise FileError(f"--form {form}: there is no such model. {suggest(form, [*forms, 'best'])}")
    scores = compare_forms(models, recordings, horizon_s, progress) if len(models) > 1 else []
    if form == "best":
        form = next((score.form for score in scores if score.best), GIVEN_FORM)
    if form != GIVEN_FORM:
        model = models[forms.index(form)]
        is_extension = model.names[: len(fit.point)] == fit.model.names
        fit = search(model, recordings, horizon_s, fit.point if is_extension else None)
    return fit if config.keys.horizon else prefer_free_run(fit), scores


def _add_run_to_run_variation(
    points: Floats, likelihood: Likelihood, recording_count: int, rng: np.random.Generator
) -> Floats:
    """Turn draws of the mean parameters into draws for a new run, reflected at the bounds of the prior.

    The variation is itself estimated from few runs, so it has Student-t tails.
    """
    shape = points.shape
    deviates = rng.standard_t(recording_count + 1, shape) if recording_count > 1 else rng.standard_normal(shape)
    return np.asarray(np.abs((points + likelihood.run_to_run_sd * deviates + 1) % 2 - 1))


def _estimate(draws: Floats, unit: str) -> ParameterEstimate:
    low, median, high = np.quantile(draws, [0.025, 0.5, 0.975])
    return ParameterEstimate.of(median=median, low=low, high=high, sd=draws.std(), unit=unit)


def _analyse_residuals(
    predictor: Predictor, recordings: Sequence[Recording]
) -> tuple[dict[str, FitStatistics], dict[str, DiscrepancyGrid], list[PredictionTrace]]:
    """Compute each signal's residual statistics, model discrepancy and plot traces at the best fit."""
    model, statistics, grids, traces = predictor.model, {}, {}, list[PredictionTrace]()
    for signal in predictor.horizons_s:
        predictions = {one.name: predictor.predict(one, signal) for one in recordings if signal in one.signals}
        residuals = np.concatenate([prediction.residuals for prediction in predictions.values()])
        if not np.isfinite(residuals).all():
            raise FileError(f"{model.kind}: predicts a {signal} that is not a number, even at its best fit.")
        operating_points = np.concatenate([prediction.operating_points for prediction in predictions.values()])
        discrepancy = fit_discrepancy(operating_points, residuals)
        grids[signal] = discrepancy.to_stored(operating_points, [model.unit("velocity"), model.unit("torque")])
        statistics[signal] = FitStatistics.of(
            unit=model.unit(signal),
            rmse=np.sqrt(np.mean(residuals**2)),
            samples=len(residuals),
            independent_samples=len(residuals) / autocorrelation_time(residuals),
        )
        traces += [prediction.trace(name, signal, discrepancy) for name, prediction in predictions.items()]
    return statistics, grids, traces


def _standstill_rms(recordings: Sequence[Recording], horizons_s: Mapping[str, float]) -> dict[str, float]:
    """Return each signal's magnitude, as the RMS residual of a model that predicts no motion."""
    rms = {}
    for signal, horizon_s in horizons_s.items():
        residuals = [one.standstill_residuals(signal, horizon_s) for one in recordings if signal in one.signals]
        rms[signal] = math.sqrt(np.mean(np.concatenate(residuals) ** 2))
    return rms


def _tolerances(
    config: CalibrationConfig, statistics: Mapping[str, FitStatistics], signal_rms: Mapping[str, float]
) -> Tolerances:
    defaults = {
        signal: {"rmse": max(_DEFAULT_RMSE_FACTOR * fit.rmse, _MIN_RELATIVE_TOLERANCE[signal] * signal_rms[signal])}
        for signal, fit in statistics.items()
    }
    return Tolerances.of(
        signals=defaults | config.limits,
        defaulted=[signal for signal in defaults if signal not in config.limits],
        **config.keys.tolerances.model_dump(include={"coverage", "autocorrelation", "extrapolation"}),
    )


def _poor_fit_warnings(statistics: Mapping[str, FitStatistics], signal_rms: Mapping[str, float]) -> Iterator[str]:
    for signal, fit in statistics.items():
        if signal != "torque" and fit.rmse >= _POOR_FIT_RATIO * signal_rms[signal]:
            yield (
                f"The twin predicts {signal} little better than a model that never moves, so do not use it. Check "
                "that the axis moves in the data, the sign and scale of each column, and the priors."
            )


def _bounds_reached(model: Model, points: Floats, unidentifiable: set[str]) -> Iterator[tuple[str, str]]:
    """Yield each parameter whose draws pile up at a bound of its prior, and whether that is the lower or upper one."""
    for name, coordinates in zip(model.names, points.T, strict=True):
        median, sd = np.median(coordinates), coordinates.std()
        if min(median, 1 - median) < 2 * sd and sd < 0.1 and name not in unidentifiable:
            yield name, "lower" if median < 0.5 else "upper"


def _describe_bound(model: Model, name: str, side: str) -> str:
    if side == "lower" and model.priors[name].numbers[0] == 0:  # a delay or a friction cannot be negative
        advice = "If it really is zero, give it that value under `model`. Otherwise it"
    else:
        advice = "Widen the prior. If that value is not plausible, it"
    return (
        f"{name} is at the {side} bound of its prior. {advice} may be making up for a wrong value under `model`, "
        "such as a loop gain, which biases the other estimates too."
    )
