"""Whether a model's code solves its equations. That is another question than whether they are the right ones."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from twinrig.belief.belief import Belief
from twinrig.belief.model import Floats, Model
from twinrig.belief.recording import Recording
from twinrig.belief.rollout import Rollouts
from twinrig.loop.axis import Mode
from twinrig.models.rigid import MAX_STEP_S
from twinrig.models.servo import DRIVE_INPUTS

_ERROR_SHARE = 0.25  # of the tolerance, that the step's size may use up
_CLOSED_FORM_SHARE = 0.01
_LONGEST_S = 30.0
_ROWS = 2000


def verify(belief: Belief, recording: Recording, scales: Mapping[str, float]) -> dict[str, Any]:
    """`scales` has, for each signal, an error that would matter."""
    recording = recording.first(round(_LONGEST_S / recording.period_s))
    steps = {signal: _refine(belief, recording, signal, scale) for signal, scale in scales.items()}
    closed = list(_closed_forms(belief)) if belief.model.kind == "rigid" else []
    passed = all(item["passed"] for item in (*steps.values(), *closed))
    return {"passed": passed, "step_size": steps, "closed_forms": closed}


def _refine(belief: Belief, recording: Recording, signal: str, scale: float) -> dict[str, Any]:
    """The shipped model takes short steps of its own, so refining starts below those."""
    own = math.ceil(recording.period_s / MAX_STEP_S - 1e-9) if belief.model.kind == "rigid" else 1
    rollouts, divisions = Rollouts(belief.model, recording, belief.horizons_s[signal]), [1, 2 * own, 4 * own, 16 * own]
    *coarser, finest = (rollouts.predict(belief.best[None], divisions=count)[signal][0] for count in divisions)
    errors = [float(np.sqrt(np.mean((values - finest) ** 2))) for values in coarser]
    is_exact, limit = errors[0] <= 1e-3 * scale, _ERROR_SHARE * scale
    return {
        "steps_s": [recording.period_s / max(count, own) for count in divisions[:-1]],
        "errors": errors,
        "order": math.log(errors[0] / errors[2], 4) if min(errors) > 0 else None,
        "limit": limit,
        "passed": bool(is_exact or errors[2] < errors[0] <= limit),
    }


def _closed_forms(belief: Belief) -> Iterator[dict[str, Any]]:
    """At the fitted numbers, with the terms that have no closed form left out."""
    model = belief.model
    best = model.numbers | dict(zip(model.names, belief.best, strict=True))
    best |= dict.fromkeys(("gravity_torque", "offset", "breakaway_friction", "viscous_asymmetry", "delay"), 0.0)
    best |= {"gain": 1.0, "end_stop_low": -math.inf, "end_stop_high": math.inf}
    inertia, dry = best["inertia"] + best["load_inertia"], best["coulomb_friction"]
    rate = max(best["viscous_friction"] / inertia, 1e-9)
    time_s = np.arange(_ROWS) * min(3 / rate, 2.0) / _ROWS
    rigid = best | {"inertia": inertia, "load_inertia": 0.0}
    exact = -np.expm1(-rate * time_s) / rate
    yield _compared("spin-up against friction", _pushed(model, rigid, dry + inertia, time_s), exact)
    if dry > 0:
        yield _compared("dry friction holds", 1 + _pushed(model, rigid, 0.9 * dry, time_s), np.ones(_ROWS))
    if best["load_inertia"]:
        first, second = best["inertia"], best["load_inertia"]
        frequency = math.sqrt(best["stiffness"] * inertia / (first * second))
        time_s = np.arange(_ROWS) * 2 * math.tau / frequency / _ROWS
        lossless = best | dict.fromkeys(("viscous_friction", "coulomb_friction", "damping"), 0.0)
        exact = time_s + second / first * np.sin(frequency * time_s) / frequency
        yield _compared("two masses ring", _pushed(model, lossless, inertia, time_s), exact)


def _pushed(model: Model, numbers: dict[str, float], torque: float, time_s: Floats) -> Floats:
    """The velocity from rest, under a steady torque."""
    given = {"enabled": 1.0, "mode": Mode.TORQUE, "torque": torque, "torque_limit": math.inf}
    inputs = {name: np.full(len(time_s), given.get(name, 0.0), np.float64) for name in DRIVE_INPUTS}
    recording = Recording.of_arrays("", time_s[1], time_s, inputs, {})
    fixed = dataclasses.replace(model, numbers=numbers, priors={})
    return np.asarray(Rollouts(fixed, recording).predict(np.empty((1, 0)))["velocity"][0])


def _compared(name: str, found: Floats, exact: Floats) -> dict[str, Any]:
    error = float(np.abs(found - exact).max() / np.abs(exact).max())
    return {"name": name, "relative_error": error, "limit": _CLOSED_FORM_SHARE, "passed": error <= _CLOSED_FORM_SHARE}
