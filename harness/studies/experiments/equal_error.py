"""Equal error, unequal danger: two twins with one mean error, and the braking margin that each would release."""

from collections.abc import Callable
from typing import Any

import numpy as np

from twinrig.analysis.intervals import counted_probability
from twinrig.studies.envelope import Floats
from twinrig.studies.experiments.lab import Lab, friction_for

_FRICTIONS, _LATENCIES_S = (0.25, 0.75), (0.05, 0.15)
# In reality the wheels lock on a tenth of the floors, and it slides that much further.
_LOCKS_BELOW, _SLIDE_M = 0.3, 2.0
_EVEN_ERROR_M = _SLIDE_M * (_LOCKS_BELOW - _FRICTIONS[0]) / (_FRICTIONS[1] - _FRICTIONS[0])
_ASSUMED = (0.5, 0.1)  # the policy's friction and latency; its margin is what is released
_DRAWS, _ACCEPTED = 4000, 1e-3
_CLIFF_M = 0.25
_TOUCH_M = 0.01  # the step in which a margin is released


def _reality(friction: Floats) -> Floats:
    return friction_for(friction, _SLIDE_M * (friction < _LOCKS_BELOW))


# From a floor's friction to the one that each twin brakes with.
_TWINS: dict[str, Callable[[Floats], Floats]] = {
    "off everywhere": lambda friction: friction_for(_reality(friction), -_EVEN_ERROR_M),
    "off at low friction": lambda friction: friction,
}


def _floors(rng: np.random.Generator) -> tuple[Floats, Floats]:
    """One in each equal slice of friction, so that the locking floors have exactly their share."""
    shares = (np.arange(_DRAWS) + rng.random(_DRAWS)) / _DRAWS
    return np.interp(shares, (0, 1), _FRICTIONS), rng.uniform(*_LATENCIES_S, _DRAWS)


def equal_error(lab: Lab, seed: int) -> dict[str, Any]:
    """Margins are chosen on one set of floors, and judged on another."""
    rng = np.random.default_rng(seed)
    choosing, (friction, latency_s) = _floors(rng), _floors(rng)
    twins = {}
    for name, twin in _TWINS.items():
        margin_m = _least_margin_m(lab, twin(choosing[0]), choosing[1])
        believed = lab.clearances_m(twin(friction), latency_s, *_ASSUMED, margin_m)
        real = lab.clearances_m(_reality(friction), latency_s, *_ASSUMED, margin_m)
        errors = np.abs(believed - real)
        padded_m = margin_m + float(errors.mean())
        on_cliff, shown = believed < _CLIFF_M, slice(None, None, 10)
        twins[name] = {
            "error_m": {"mean": errors.mean(), "p95": np.quantile(errors, 0.95), "max": errors.max()}
            | {"on_the_cliff": errors[on_cliff].mean(), "far_from_it": errors[~on_cliff].mean()},
            "believed": _outcome(margin_m, believed),
            "real": _outcome(margin_m, real),
            "padded": _outcome(padded_m, lab.clearances_m(_reality(friction), latency_s, *_ASSUMED, padded_m)),
            "sample": {"friction": friction[shown], "believed_m": believed[shown], "real_m": real[shown]},
        }
    return {
        "name": "equal error, unequal danger",
        "setting": {"friction": _FRICTIONS, "latency_s": _LATENCIES_S, "locks_below": _LOCKS_BELOW}
        | {"slide_m": _SLIDE_M, "draws": _DRAWS, "accepted": _ACCEPTED, "cliff_m": _CLIFF_M},
        "needed_margin_m": _least_margin_m(lab, _reality(choosing[0]), choosing[1]),
        "twins": twins,
        "findings": [_finding(name, twin) for name, twin in twins.items()],
    }


def _least_margin_m(lab: Lab, friction: Floats, latency_s: Floats) -> float:
    """With which none of the floors gives a crash, as 4000 of them must to show the accepted probability."""
    margin_m = 0.0
    while (least_m := lab.clearances_m(friction, latency_s, *_ASSUMED, margin_m).min()) < 0:
        margin_m += _TOUCH_M * np.ceil(-least_m / _TOUCH_M)
    return float(margin_m)


def _outcome(margin_m: float, clearances_m: Floats) -> dict[str, Any]:
    crashes = int(np.count_nonzero(clearances_m < 0))
    probability = counted_probability(crashes, len(clearances_m))
    return {"margin_m": margin_m, "crashes": crashes, "probability": probability, "worst_m": clearances_m.min()}


def _finding(name: str, twin: dict[str, Any]) -> str:
    real, padded = twin["real"], twin["padded"]
    return (
        f"The twin that is {name} has a mean error of {twin['error_m']['mean']:.2f} m. What it releases crashes on "
        f"{real['crashes']} of {_DRAWS} floors, with a least clearance of {real['worst_m']:+.2f} m; "
        f"with that error added to its margin, on {padded['crashes']}."
    )
