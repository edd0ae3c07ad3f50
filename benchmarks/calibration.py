"""How long one evaluation of a likelihood takes."""

import math
import time
from collections.abc import Iterator, Mapping

import numpy as np
from scipy.integrate import solve_ivp

from benchmarks.figures import Figure, Unmeasured
from benchmarks.workbench import Workbench
from twinrig.calibration.fit.least_squares import Fit
from twinrig.calibration.fit.likelihood import Likelihood
from twinrig.calibration.loaders import read_recordings
from twinrig.calibration.model import Floats
from twinrig.calibration.twin_file import load_twin_file
from twinrig.loop.threads import core_count

_TWIN = """version: 1
name: rotor
columns: {effort: torque, velocity: speed}
priors:
  inertia: [2e-4 kg*m^2, 6e-4 kg*m^2]
  viscous_friction: [2e-4 N*m*s/rad, 1e-3 N*m*s/rad]
  coulomb_friction: [0.005 N*m, 0.015 N*m]
"""
_TRUTH = {"inertia": 4e-4, "viscous_friction": 6e-4, "coulomb_friction": 0.01}
_PERIOD_S, _ROWS, _NOISE_RAD_S = 0.002, 2500, 0.1
_START_RAD_S = 30.0
_WALKERS = 12  # the points that the sampler asks for at once
_TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7)


def _solved(torque: Floats, numbers: Mapping[str, float], tolerance: float) -> Floats:
    """The velocity in each row. The torque is held between rows, as a drive holds it."""
    inertia, viscous, dry = (numbers[name] for name in _TRUTH)
    held, time_s = torque.tolist(), np.arange(_ROWS) * _PERIOD_S

    def rates(now_s: float, motion: Floats) -> list[float]:
        velocity = motion[1]
        return [velocity, (held[int(now_s / _PERIOD_S)] - viscous * velocity - math.copysign(dry, velocity)) / inertia]

    found = solve_ivp(rates, (0, time_s[-1]), [0.0, _START_RAD_S], t_eval=time_s, rtol=tolerance, atol=tolerance)
    return np.asarray(found.y[1])


def _exact(torque: Floats) -> Floats:
    decay, velocities = math.exp(-_TRUTH["viscous_friction"] / _TRUTH["inertia"] * _PERIOD_S), [_START_RAD_S]
    for final in (torque[:-1] - _TRUTH["coulomb_friction"]) / _TRUTH["viscous_friction"]:
        velocities.append(final + (velocities[-1] - final) * decay)
    return np.array(velocities)


def likelihood(bench: Workbench) -> Iterator[Figure | str]:
    """One likelihood of a rigid load, on a simulated 5 s log at 500 Hz. Baseline: the same model under solve_ivp."""
    rng = np.random.default_rng(0)
    # The shaft never stops, which spares the baseline the events that sticking would need.
    torque = np.repeat(rng.uniform(0.012, 0.05, _ROWS // 25), 25)
    exact = _exact(torque)
    measured = exact + _NOISE_RAD_S * rng.standard_normal(_ROWS)
    rows = [f"{n * _PERIOD_S:.3f},{torque[n]},{measured[n]}" for n in range(_ROWS)]
    log = bench.write(".csv", "\n".join(["time [s],torque [N*m],speed [rad/s]", *rows]))
    specification = load_twin_file(bench.write(".twin.yaml", _TWIN))
    recordings = read_recordings([log], specification.reading, specification.model)
    ours = Likelihood(Fit.at(specification.model, recordings, math.inf, np.full(len(_TRUTH), 0.5)).improve(2))
    points = rng.multivariate_normal(ours.fit.point, ours.covariance, _WALKERS)

    rounds, began_s = 20 if bench.quick else 200, time.perf_counter()
    for _ in range(rounds):
        ours(points)
    ours_ms = 1e3 * (time.perf_counter() - began_s) / ours.evaluations

    # The loosest tolerance whose own error would not show beside the noise.
    errors = ((each, float(np.sqrt(np.mean((_solved(torque, _TRUTH, each) - exact) ** 2)))) for each in _TOLERANCES)
    tolerance, error = next((pair for pair in errors if pair[1] < 0.1 * _NOISE_RAD_S), (None, None))
    if tolerance is None:
        raise Unmeasured("solve_ivp did not reach a tenth of the noise at any tolerance")
    values, began_s = specification.model.values(points[: 2 if bench.quick else None]), time.perf_counter()
    for row in values:
        np.sum((measured - _solved(torque, dict(zip(_TRUTH, row, strict=True)), tolerance)) ** 2)
    baseline_ms = 1e3 * (time.perf_counter() - began_s) / len(values)
    yield Figure(f"{_WALKERS} at a time, on {core_count()} cores", "ms", ours_ms, baseline_ms, most_ratio=1 / 50)
    yield f"solve_ivp has one core, RK45, and a tolerance of {tolerance:g}, at which it errs by {error:.2g} rad/s RMS"
