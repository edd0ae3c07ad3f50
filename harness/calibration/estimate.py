"""From a twin file and recordings to a posterior.

Whether recordings suit a twin file, and what their rigs add to it.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinrig.calibration.dataset import Recording, weakest_source
from twinrig.calibration.fit.covariance import correlation_rows
from twinrig.calibration.fit.discrepancy import fit_discrepancy
from twinrig.calibration.fit.least_squares import Fit, freed, horizon_for, search
from twinrig.calibration.fit.likelihood import Likelihood, find_confounding
from twinrig.calibration.fit.mcmc import sample
from twinrig.calibration.fit.model_selection import compare_forms, usual_rivals
from twinrig.calibration.model import DELAY, Floats, Model
from twinrig.calibration.predictor import Predictor
from twinrig.calibration.twin_file import OWN_FORM, CalibrationConfig
from twinrig.config.document import suggest
from twinrig.config.units import show
from twinrig.models.plants.rigid import LOOP_GAINS
from twinrig.util.documents import stamped
from twinrig.util.errors import FileError

Progress = Callable[[str], None]
_DEFAULT_RMSE_FACTOR = 2.0
# Of a signal's size, or clean data would ask for more than the twin's steps resolve. A loop's torque is the sharpest.
_LEAST_TOLERANCE = {"position": 0.005, "velocity": 0.005, "torque": 0.05}
_ASSUMED_RUN_TO_RUN = 0.01
_POOR_SHARE = 0.5


@dataclass(frozen=True)
class Admitted:
    specification: CalibrationConfig
    recordings: list[Recording]
    warnings: list[str]


def admit(specification: CalibrationConfig, recordings: Sequence[Recording]) -> Admitted:
    """Raises FileError."""
    document = specification.document
    for signal in specification.limits.keys() - {signal for recording in recordings for signal in recording.signals}:
        raise document.error(("tolerances", signal), "is for a signal that is not compared. Add it to `signals`.")
    kept, warnings = _without_copies(recordings)
    stated = _stated(specification, kept)
    model, *rivals = (model.knowing(stated) for model in (specification.model, *specification.rivals))
    for recording, gain in itertools.product(kept, model.guessed_gains):
        if recording.closes_loop:
            raise document.error(
                ("model", gain),
                f"is missing, and in {recording.name} the drive closes its own loop. Give its value, or a prior.",
            )
    if stated:
        values = ", ".join(f"{name} {show(value, model.unit(name))}" for name, value in stated.items())
        warnings.append(f"Taken as known from the data's rig: {values}. To fit one instead, give it a prior.")
    return Admitted(dataclasses.replace(specification, model=model, rivals=rivals), kept, warnings)


def _without_copies(recordings: Sequence[Recording]) -> tuple[list[Recording], list[str]]:
    """Repeats in virtual time are copies too."""
    kept: dict[str, Recording] = {}
    warnings = []
    for recording in recordings:
        if (first := kept.setdefault(recording.content_hash, recording)) is not recording:
            warnings.append(f"{recording.name} holds the same samples as {first.name}, so they count once.")
    for first, second in itertools.combinations(kept.values(), 2):
        if second.shares_samples_with(first.described()):
            warnings.append(
                f"{second.name} repeats samples of {first.name}. Those count twice, which narrows the intervals "
                "falsely. Leave one out."
            )
    return list(kept.values()), warnings


def _stated(specification: CalibrationConfig, recordings: Sequence[Recording]) -> dict[str, float]:
    """What the twin file leaves open of the drive, and the rigs of all the data that it bears on agree on."""
    model, stated = specification.model, {}
    looping = [recording for recording in recordings if recording.closes_loop]
    for name in filter(model.leaves_open, (*LOOP_GAINS, DELAY) if model.kind == "rigid" else (DELAY,)):
        values = {one.stated.get(name) for one in (looping if looping and name != DELAY else recordings)}
        if len(values) == 1 and (value := values.pop()) is not None and (value or name != DELAY):
            stated[name] = value
    return stated


def calibrate(
    specification: CalibrationConfig,
    recordings: Sequence[Recording],
    folder: Path,
    *,
    form: str = OWN_FORM,
    seed: int = 0,
    progress: Progress = lambda _: None,
    correlated: bool = True,
) -> dict[str, Any]:
    """The content of a posterior file that will lie in `folder`. Raises FileError."""
    keys, rng = specification.keys, np.random.default_rng(seed)
    admitted = admit(specification, recordings)
    described, source = [recording.described() for recording in recordings], weakest_source(list(recordings))
    specification, recordings = admitted.specification, admitted.recordings
    horizon_s = horizon_for(recordings, keys.horizon)
    progress("searching for the best fit")
    fit = search(specification.model, recordings, horizon_s)
    models = [fit.model, *(usual_rivals(fit) if keys.rivals is None else specification.rivals)]
    known = [model.form for model in models]
    if form not in (*known, "best"):
        raise FileError(f"--form {form}: there is no such form. {suggest(form, [*known, 'best'])}")
    forms = compare_forms(models, recordings, horizon_s, progress) if len(models) > 1 else []
    form = next((row["form"] for row in forms if row["best"]), OWN_FORM) if form == "best" else form
    if form != OWN_FORM:
        model = models[known.index(form)]
        fit = search(
            model, recordings, horizon_s, fit.point if model.names[: len(fit.point)] == fit.model.names else None
        )
    fit = fit if keys.horizon else freed(fit)
    # One recording cannot show how runs differ. But a twin that drifts from it lacks something, which may well vary.
    is_unexplained = len(recordings) == 1 and math.isfinite(fit.horizon_s)
    run_to_run = _ASSUMED_RUN_TO_RUN * is_unexplained if keys.run_to_run is None else keys.run_to_run
    likelihood = Likelihood(fit, run_to_run, correlated=correlated)
    if math.isinf(fit.horizon_s) and any(find_confounding(likelihood)):
        for comparison in fit.comparisons:
            comparison.refits_starts = True
        likelihood = Likelihood(fit, run_to_run, correlated=correlated)
    drawn = sample(likelihood, rng, progress)
    progress("fitting the discrepancy")
    model, draws = fit.model, fit.model.values(_on_another_run(drawn.points, likelihood, len(recordings), rng))
    signals = list(dict.fromkeys(signal for recording in recordings for signal in recording.signals))
    # A free position is the sum of every error so far, so it is judged over the horizon.
    horizons_s = {s: fit.horizon_s if keys.horizon or s == "position" else math.inf for s in signals}
    learnt = _learn_errors(Predictor(model, fit.values, draws, horizons_s), recordings)
    confounded, uninformed = find_confounding(likelihood, drawn.points)
    errors, sizes = ({s: learnt["fit"][s]["rmse"] for s in signals}, _still_rms(recordings, horizons_s))
    usual = {s: {"rmse": max(_DEFAULT_RMSE_FACTOR * errors[s], _LEAST_TOLERANCE[s] * sizes[s])} for s in signals}
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = np.atleast_2d(np.corrcoef(draws.T))
    content = {
        "name": keys.name,
        "source": source,
        "seed": seed,
        "form": form,
        "parameters": {name: _describe(draws[:, n], model.unit(name)) for n, name in enumerate(model.names)},
        "correlations": {"names": model.names, "matrix": correlations},
        "confounded": confounded,
        "uninformed": uninformed,
        "diagnostics": {
            "converged": drawn.has_converged,
            "rhat": drawn.rhat.max(),
            "effective_draws": drawn.effective_draws.min(),
            "likelihood_evaluations": likelihood.evaluations,
            "fit_horizon_s": fit.horizon_s,
        },
        "run_to_run": {
            "records": len(recordings),
            "assumed_share": run_to_run,
            "sd": dict(zip(model.names, likelihood.spreads * likelihood.per_coordinate, strict=True)),
        },
        "warnings": [
            *admitted.warnings,
            *_poor_fits(errors, sizes),
            *_pressed(fit, drawn.points, uninformed, [name for group in confounded for name in group]),
        ],
        "forms": forms,
        "tolerances": {
            "signals": usual | specification.limits,
            "defaulted": [signal for signal in signals if signal not in specification.limits],
            **keys.tolerances.model_dump(include={"coverage", "autocorrelation", "extrapolation"}),
        },
        "horizons_s": horizons_s,
        "model": model.stored(fit.values, folder),
        "reading": dataclasses.asdict(specification.reading.moved(Path.cwd(), folder.absolute())),
        "data": described,
        "draws": dict(zip(model.names, draws.T, strict=True)),
        **learnt,
    }
    return stamped("posterior", content)


def _on_another_run(points: Floats, likelihood: Likelihood, records: int, rng: np.random.Generator) -> Floats:
    """The spread is itself learnt from few runs, so its tails are Student's. A wall of the prior reflects."""
    deviates = rng.standard_t(records + 1, points.shape) if records > 1 else rng.standard_normal(points.shape)
    return np.asarray(np.abs((points + likelihood.spreads * deviates + 1) % 2 - 1))


def _describe(draws: Floats, unit: str) -> dict[str, Any]:
    low, median, high = np.quantile(draws, [0.025, 0.5, 0.975])
    return {"median": median, "low": low, "high": high, "sd": draws.std(), "unit": unit}


def _learn_errors(belief: Predictor, recordings: Sequence[Recording]) -> dict[str, Any]:
    model: Model = belief.model
    learnt: dict[str, Any] = {"fit": {}, "discrepancy": {}, "traces": []}
    for signal in belief.horizons_s:
        predictions = {one.name: belief.predict(one, signal) for one in recordings if signal in one.signals}
        errors = np.concatenate([prediction.errors for prediction in predictions.values()])
        if not np.isfinite(errors).all():
            raise FileError(f"{model.kind}: predicts a {signal} that is not a number, even at its best fit.")
        places = np.concatenate([prediction.places for prediction in predictions.values()])
        discrepancy = fit_discrepancy(places, errors)
        learnt["discrepancy"][signal] = discrepancy.stored() | {
            "rms": np.sqrt(np.mean(discrepancy.at(places)[0] ** 2)),
            "units": [model.unit("velocity"), model.unit("torque")],
        }
        learnt["fit"][signal] = {
            "unit": model.unit(signal),
            "rmse": np.sqrt(np.mean(errors**2)),
            "samples": len(errors),
        }
        learnt["fit"][signal]["independent_samples"] = len(errors) / correlation_rows(errors)
        learnt["traces"] += [
            {"data": name, "signal": signal, **p.trace(discrepancy)} for name, p in predictions.items()
        ]
    return learnt


def _still_rms(recordings: Sequence[Recording], horizons_s: dict[str, float]) -> dict[str, float]:
    """Each signal's size, as the error of a twin that never moves."""
    stills = {
        signal: np.concatenate([one.still_errors(signal, horizon_s) for one in recordings if signal in one.signals])
        for signal, horizon_s in horizons_s.items()
    }
    return {signal: math.sqrt(np.mean(errors**2)) for signal, errors in stills.items()}


def _poor_fits(errors: dict[str, float], sizes: dict[str, float]) -> Iterator[str]:
    for signal, error in errors.items():
        if signal != "torque" and error >= _POOR_SHARE * sizes[signal]:
            yield (
                f"The twin predicts {signal} little better than one that never moves, so do not use it. Check that "
                "the machine moves, the sign and scale of each column, and the priors."
            )


def _pressed(fit: Fit, points: Floats, *excused: list[str]) -> Iterator[str]:
    for name, own in zip(fit.model.names, points.T, strict=True):
        prior, middle, width = fit.model.priors[name], np.median(own), own.std()
        is_pressed = min(middle, 1 - middle) < 2 * width and width < 0.1
        is_natural = middle < 0.5 and prior.numbers[0] == 0  # nothing lies below no friction
        if is_pressed and not is_natural and not any(name in names for names in excused):
            yield f"{name} lies against the {'lower' if middle < 0.5 else 'upper'} end of its prior. Widen the prior."
