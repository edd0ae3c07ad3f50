"""Rival model forms, compared on data that none of them was fitted to."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from twinrig.calibration.dataset import Recording
from twinrig.calibration.fit.least_squares import Fit, search
from twinrig.calibration.model import Model
from twinrig.schema.distribution import Distribution

_FITTED_SHARE = 0.7
_WORTHWHILE = 0.95  # a form must cut the error to this share, to be chosen over a simpler one


def usual_rivals(fit: Fit) -> list[Model]:
    """For the shipped model: other friction laws, and a flexible load. Their priors follow from the fit."""
    model, recordings = fit.model, [comparison.recording for comparison in fit.comparisons]
    if model.kind != "rigid":
        return []
    best = model.numbers | dict(zip(model.names, fit.values, strict=True))
    speed = max(np.fmax.reduce(np.abs(recording.motion[:, 1])) for recording in recordings) + 1e-9
    effort = best["coulomb_friction"] + best["viscous_friction"] * speed + 1e-12
    inertia, quickest_rad_s = best["inertia"], 0.5 / max(recording.period_s for recording in recordings)
    directional = {"viscous_asymmetry": Distribution("uniform", (-1.0, 1.0))}
    stribeck = {
        "breakaway_friction": Distribution("uniform", (1e-3 * effort, 2.0 * effort)),
        "stribeck_velocity": Distribution("loguniform", (0.005 * speed, speed)),
    }
    flexible = {
        "load_inertia": Distribution("loguniform", (0.02 * inertia, 5.0 * inertia)),
        "stiffness": Distribution("loguniform", (inertia * (0.005 * quickest_rad_s) ** 2, inertia * quickest_rad_s**2)),
        "damping": Distribution("loguniform", (1e-4 * inertia * quickest_rad_s, inertia * quickest_rad_s)),
    }
    additions = {"directional": directional, "stribeck": stribeck, "directional_stribeck": directional | stribeck}
    return [
        model.with_priors(form, priors)
        for form, priors in (additions | {"flexible": flexible}).items()
        if not priors.keys() & {*model.priors, *model.keys}
    ]


def compare_forms(
    models: Sequence[Model], recordings: Sequence[Recording], horizon_s: float, progress: Callable[[str], None]
) -> list[dict[str, Any]]:
    """The end of each recording is held out. The first model is the one that the others are measured against."""
    fitted = [recording.first(round(_FITTED_SHARE * recording.rows)) for recording in recordings]
    held_out = [whole.scored_only(slice(part.rows, None)) for whole, part in zip(recordings, fitted, strict=True)]
    rows: list[dict[str, Any]] = []
    for model in models:
        progress(f"comparing forms: {model.form}")
        extends = bool(rows) and model.names[: len(models[0].names)] == models[0].names
        point = search(model, fitted, horizon_s, rows[0]["point"] if extends else None).point
        errors = Fit.at(model, held_out, horizon_s, point).rms_errors(point[None])
        rows.append({"form": model.form, "point": point, "held_out_rmse": {s: float(e[0]) for s, e in errors.items()}})
        ratios = [error / rows[0]["held_out_rmse"][signal] for signal, error in rows[-1]["held_out_rmse"].items()]
        rows[-1] |= {"held_out_error": math.exp(np.mean(np.log(ratios))), "parameter_count": len(point)}
        rows[-1]["parameters"] = dict(zip(model.names, model.values(point), strict=True))
    best = rows[0]
    for row in sorted(rows, key=lambda row: row["parameter_count"]):
        best = row if row["held_out_error"] < _WORTHWHILE * best["held_out_error"] else best
    return [{key: value for key, value in row.items() if key != "point"} | {"best": row is best} for row in rows]
