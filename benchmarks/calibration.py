"""The time to evaluate a likelihood."""

import math
import time
from collections.abc import Iterator, Mapping

import numpy as np
from scipy.integrate import solve_ivp

from benchmarks.figures import Figure, MeasurementError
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
_TRUE_PARAMETERS = {"inertia": 4e-4, "viscous_friction": 6e-4, "coulomb_friction": 0.01}
_PERIOD_S, _ROWS, _NOISE_RAD_S = 0.002, 2500, 0.1
_START_RAD_S = 30.0
_WALKERS = 12  # the number of points that the sampler evaluates at once
_TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7)


def _integrate(torque: Floats, parameters: Mapping[str, float], tolerance: float) -> Floats:
    """Integrate the velocity with solve_ivp. The torque has a zero-order hold, as in a drive."""
    inertia, viscous, coulomb = (parameters[name] for name in _TRUE_PARAMETERS)
    torques, time_s = torque.tolist(), np.arange(_ROWS) * _PERIOD_S

    def rates(now_s: float, motion: Floats) -> list[float]:
        velocity = motion[1]
        return [
            velocity,
            (torques[int(now_s / _PERIOD_S)] - viscous * velocity - math.copysign(coulomb, velocity)) / inertia,
        ]

    solution = solve_ivp(rates, (0, time_s[-1]), [0.0, _START_RAD_S], t_eval=time_s, rtol=tolerance, atol=tolerance)
    return np.asarray(solution.y[1])


def _exact_velocity(torque: Floats) -> Floats:
    decay, velocities = (
        math.exp(-_TRUE_PARAMETERS["viscous_friction"] / _TRUE_PARAMETERS["inertia"] * _PERIOD_S),
        [_START_RAD_S],
    )
    for final in (torque[:-1] - _TRUE_PARAMETERS["coulomb_friction"]) / _TRUE_PARAMETERS["viscous_friction"]:
        velocities.append(final + (velocities[-1] - final) * decay)
    return np.array(velocities)


def likelihood(bench: Workbench) -> Iterator[Figure | str]:
    """One likelihood of a rigid load, on a simulated 5 s log at 500 Hz. Baseline: the same model under solve_ivp."""
    rng = np.random.default_rng(0)
    # The shaft never stops, so the baseline needs no event handling for static friction.
    torque = np.repeat(rng.uniform(0.012, 0.05, _ROWS // 25), 25)
    exact = _exact_velocity(torque)
    measured = exact + _NOISE_RAD_S * rng.standard_normal(_ROWS)
    rows = [f"{n * _PERIOD_S:.3f},{torque[n]},{measured[n]}" for n in range(_ROWS)]
    log = bench.write(".csv", "\n".join(["time [s],torque [N*m],speed [rad/s]", *rows]))
    config = load_twin_file(bench.write(".twin.yaml", _TWIN))
    recordings = read_recordings([log], config.reading, config.model)
    compiled = Likelihood(Fit.at(config.model, recordings, math.inf, np.full(len(_TRUE_PARAMETERS), 0.5)).improve(2))
    points = rng.multivariate_normal(compiled.fit.point, compiled.covariance, _WALKERS)

    rounds, start_s = 20 if bench.quick else 200, time.perf_counter()
    for _ in range(rounds):
        compiled(points)
    twinrig_ms = 1e3 * (time.perf_counter() - start_s) / compiled.evaluations

    # Use the loosest tolerance whose integration error is negligible compared with the noise.
    errors = (
        (each, float(np.sqrt(np.mean((_integrate(torque, _TRUE_PARAMETERS, each) - exact) ** 2))))
        for each in _TOLERANCES
    )
    tolerance, error = next((pair for pair in errors if pair[1] < 0.1 * _NOISE_RAD_S), (None, None))
    if tolerance is None:
        raise MeasurementError("solve_ivp did not reach a tenth of the noise at any tolerance")
    values, start_s = config.model.values(points[: 2 if bench.quick else None]), time.perf_counter()
    for row in values:
        np.sum((measured - _integrate(torque, dict(zip(_TRUE_PARAMETERS, row, strict=True)), tolerance)) ** 2)
    baseline_ms = 1e3 * (time.perf_counter() - start_s) / len(values)
    yield Figure(f"{_WALKERS} at a time, on {core_count()} cores", "ms", twinrig_ms, baseline_ms, max_ratio=1 / 50)
    yield f"solve_ivp has one core, RK45, and a tolerance of {tolerance:g}, for an error of {error:.2g} rad/s RMS"
