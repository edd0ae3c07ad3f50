"""The equal-error experiment: two twins with the same mean error lead to very different crash rates.

Each twin is used to choose the smallest safe braking margin, which is then tried in a reference model.
"""

from collections.abc import Callable

import numpy as np

from twinrig.analysis.intervals import binomial_probability
from twinrig.record.analyses.experiment import (
    BrakingResult,
    ClearanceError,
    ClearanceSample,
    EqualErrorDocument,
    EqualErrorSetting,
    TwinResult,
    label_of,
)
from twinrig.studies.envelope import Floats
from twinrig.studies.experiments.braking_lab import BrakingLab, friction_for

_Floors = tuple[Floats, Floats]  # frictions, and latencies in seconds
_FRICTIONS, _LATENCIES_S = (0.25, 0.75), (0.05, 0.15)
# In the reference model the wheels lock on a tenth of the floors, which makes the stop this much longer.
_LOCKS_BELOW, _SLIDE_M = 0.3, 2.0
_MEAN_SLIDE_M = _SLIDE_M * (_LOCKS_BELOW - _FRICTIONS[0]) / (_FRICTIONS[1] - _FRICTIONS[0])
_ASSUMED = (0.5, 0.1)  # the friction and the latency that the policy assumes
_SAMPLES, _ACCEPTED_PROBABILITY = 4000, 1e-3  # so many samples without a crash demonstrate that probability
_BOUNDARY_M = 0.25
_MARGIN_STEP_M = 0.01


def _reference(friction: Floats) -> Floats:
    return friction_for(friction, _SLIDE_M * (friction < _LOCKS_BELOW))


# Each maps a floor's friction to the effective friction in that twin.
_TWINS: dict[str, Callable[[Floats], Floats]] = {
    "off everywhere": lambda friction: friction_for(_reference(friction), -_MEAN_SLIDE_M),
    "off at low friction": lambda friction: friction,
}


def run_equal_error(lab: BrakingLab, seed: int) -> EqualErrorDocument:
    rng = np.random.default_rng(seed)
    training, held_out = _draw_floors(rng), _draw_floors(rng)
    twins = {name: _evaluate_twin(lab, twin, training, held_out) for name, twin in _TWINS.items()}
    needed_margin_m = _smallest_safe_margin_m(lab, _reference(training[0]), training[1])
    return EqualErrorDocument.create(
        **lab.common_fields(seed),
        experiment="equal-error",
        name="equal error, unequal danger",
        notes=[],
        setting=EqualErrorSetting(
            friction=_FRICTIONS,
            latency_s=_LATENCIES_S,
            locks_below=_LOCKS_BELOW,
            slide_m=_SLIDE_M,
            draws=_SAMPLES,
            accepted=_ACCEPTED_PROBABILITY,
            boundary_m=_BOUNDARY_M,
        ),
        needed_margin_m=needed_margin_m,
        twins=twins,
        findings=[_finding(name, twin) for name, twin in twins.items()],
    )


def _draw_floors(rng: np.random.Generator) -> _Floors:
    """Draw floors, stratified by friction so that exactly a tenth of them lock the wheels."""
    quantiles = (np.arange(_SAMPLES) + rng.random(_SAMPLES)) / _SAMPLES
    return np.interp(quantiles, (0, 1), _FRICTIONS), rng.uniform(*_LATENCIES_S, _SAMPLES)


def _evaluate_twin(
    lab: BrakingLab, twin: Callable[[Floats], Floats], training: _Floors, held_out: _Floors
) -> TwinResult:
    margin_m, (friction, latency_s) = _smallest_safe_margin_m(lab, twin(training[0]), training[1]), held_out
    twin_m = lab.clearances_m(twin(friction), latency_s, *_ASSUMED, margin_m)
    reference_m = lab.clearances_m(_reference(friction), latency_s, *_ASSUMED, margin_m)
    errors, is_at_boundary = np.abs(twin_m - reference_m), twin_m < _BOUNDARY_M
    padded_margin_m = margin_m + float(errors.mean())
    padded_m = lab.clearances_m(_reference(friction), latency_s, *_ASSUMED, padded_margin_m)
    return TwinResult(
        error_m=ClearanceError(
            mean=errors.mean(),
            p95=float(np.quantile(errors, 0.95)),
            max=errors.max(),
            mean_at_boundary=errors[is_at_boundary].mean(),
            mean_elsewhere=errors[~is_at_boundary].mean(),
        ),
        in_twin=_count_crashes(margin_m, twin_m),
        in_reference=_count_crashes(margin_m, reference_m),
        padded=_count_crashes(padded_margin_m, padded_m),
        sample=ClearanceSample.of(friction=friction[::10], twin_m=twin_m[::10], reference_m=reference_m[::10]),
    )


def _smallest_safe_margin_m(lab: BrakingLab, friction: Floats, latency_s: Floats) -> float:
    margin_m = 0.0
    while (worst_m := lab.clearances_m(friction, latency_s, *_ASSUMED, margin_m).min()) < 0:
        margin_m += _MARGIN_STEP_M * np.ceil(-worst_m / _MARGIN_STEP_M)
    return float(margin_m)


def _count_crashes(margin_m: float, clearances_m: Floats) -> BrakingResult:
    crashes = int(np.count_nonzero(clearances_m < 0))
    probability = binomial_probability(crashes, len(clearances_m))
    return BrakingResult(margin_m=margin_m, crashes=crashes, probability=probability, worst_m=clearances_m.min())


def _finding(name: str, twin: TwinResult) -> str:
    actual = twin.in_reference
    return (
        f"The twin with a {label_of(name)} has a mean error of {twin.error_m.mean:.2f} m. Its margin gives "
        f"{actual.crashes} crashes on {_SAMPLES} floors (worst clearance {actual.worst_m:+.2f} m), "
        f"and {twin.padded.crashes} with that error added."
    )
