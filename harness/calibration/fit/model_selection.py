"""Comparison of alternative model forms on held-out data."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from twinrig.calibration.dataset import Recording
from twinrig.calibration.fit.least_squares import Fit, Residuals, search
from twinrig.calibration.model import Floats, Model
from twinrig.record.analyses.posterior import FormScore
from twinrig.schema.distribution import Distribution

_TRAINING_FRACTION = 0.7
_REQUIRED_ERROR_RATIO = 0.95  # a form must reduce the error below this ratio for each parameter that it adds


def default_alternatives(fit: Fit) -> list[Model]:
    """Return the default alternatives to the rigid model: other friction laws, and a flexible load.

    Their priors are scaled from the fit.
    """
    model, recordings = fit.model, [residuals.recording for residuals in fit.residuals]
    if model.kind != "rigid":
        return []
    best = model.numbers | dict(zip(model.names, fit.values, strict=True))
    speed = max(np.fmax.reduce(np.abs(recording.motion[:, 1])) for recording in recordings) + 1e-9
    friction = best["coulomb_friction"] + best["viscous_friction"] * speed + 1e-12
    inertia, bandwidth_rad_s = best["inertia"], 0.5 / max(recording.period_s for recording in recordings)
    directional = {"viscous_asymmetry": Distribution("uniform", (-1.0, 1.0))}
    stribeck = {
        "breakaway_friction": Distribution("uniform", (1e-3 * friction, 2.0 * friction)),
        "stribeck_velocity": Distribution("loguniform", (0.005 * speed, speed)),
    }
    flexible = {
        "load_inertia": Distribution("loguniform", (0.02 * inertia, 5.0 * inertia)),
        "stiffness": Distribution(
            "loguniform", (inertia * (0.005 * bandwidth_rad_s) ** 2, inertia * bandwidth_rad_s**2)
        ),
        "damping": Distribution("loguniform", (1e-4 * inertia * bandwidth_rad_s, inertia * bandwidth_rad_s)),
    }
    additions = {"directional": directional, "stribeck": stribeck, "directional_stribeck": directional | stribeck}
    return [
        model.with_priors(form, priors)
        for form, priors in (additions | {"flexible": flexible}).items()
        if not priors.keys() & {*model.priors, *model.keys}
    ]


def compare_forms(
    models: Sequence[Model], recordings: Sequence[Recording], horizon_s: float, progress: Callable[[str], None]
) -> list[FormScore]:
    """Fit each model to the start of every recording, and score it on the end, relative to the first model."""
    training = [recording.first(round(_TRAINING_FRACTION * recording.rows)) for recording in recordings]
    scores: list[FormScore] = []
    points: list[Floats] = []
    for model in models:
        progress(f"comparing models: {model.form}")
        extends_first = bool(points) and model.names[: len(models[0].names)] == models[0].names
        point = search(model, training, horizon_s, points[0] if extends_first else None).point
        # The twin runs through the training rows too, so that its motion and its integrator are right at their end.
        held_out = [
            Residuals(model, recording, horizon_s, first_row=part.rows)
            for recording, part in zip(recordings, training, strict=True)
        ]
        rms_residuals = Fit(model, held_out, horizon_s, point).rms_residuals(point[None])
        rmse = {signal: float(rms[0]) for signal, rms in rms_residuals.items()}
        reference = scores[0].held_out_rmse if scores else rmse
        points.append(point)
        scores.append(
            FormScore.of(
                form=model.form,
                held_out_rmse=rmse,
                relative_error=math.exp(np.mean(np.log([rmse[signal] / reference[signal] for signal in rmse]))),
                parameter_count=len(point),
                parameters=dict(zip(model.names, model.values(point), strict=True)),
                best=False,
            )
        )
    best = scores[0]
    for score in sorted(scores, key=lambda score: score.parameter_count):
        added_parameters = max(score.parameter_count - best.parameter_count, 1)
        if score.relative_error < _REQUIRED_ERROR_RATIO**added_parameters * best.relative_error:
            best = score
    best.best = True
    return scores
