"""Synthetic logs of a motor with known parameters, generated without any of twinrig's code."""

import numpy as np
from scipy.signal import lfilter

PERIOD_S = 0.002
PRIORS = {
    "inertia": (2e-4, 8e-4, "kg*m^2"),
    "viscous_friction": (2e-4, 1e-3, "N*m*s/rad"),
    "coulomb_friction": (0.004, 0.015, "N*m"),
    "delay": (0.002, 0.02, "s"),
}


def twin_text(priors=PRIORS, more=""):
    lines = "".join(f"  {name}: [{low} {unit}, {high} {unit}]\n" for name, (low, high, unit) in priors.items())
    return f"version: 1\nname: known\ncolumns: {{effort: torque, velocity: speed}}\npriors:\n{lines}{more}"


def draw_truth(rng):
    """Draw true parameter values from the priors."""
    return {name: rng.uniform(low, high) for name, (low, high, _) in PRIORS.items()}


def steps_of_torque(rng, rows=2500, largest=0.05):
    levels = rng.uniform(0.4, 1.0, rows) * rng.choice([-largest, largest], rows)
    return np.repeat(levels, rng.integers(40, 220, rows))[:rows]


def speeds(torque, inertia, viscous_friction, coulomb_friction, delay=0.0):
    """Simulate the velocity, using the exact solution over each tenth of a period."""
    step_s = PERIOD_S / 10
    cumulative_impulse = np.concatenate([[0.0], np.cumsum(torque) * PERIOD_S])
    edges_s = np.arange(10 * len(torque) + 1) * step_s - delay
    impulses = np.where(
        edges_s < 0,
        edges_s * torque[0],
        np.interp(edges_s, np.arange(len(cumulative_impulse)) * PERIOD_S, cumulative_impulse),
    )
    decay, speed, history = np.exp(-viscous_friction / inertia * step_s), 0.0, []
    for applied in (np.diff(impulses) / step_s).tolist():
        history.append(speed)
        if speed or abs(applied) > coulomb_friction:
            direction = 1.0 if (speed or applied) > 0 else -1.0
            final = (applied - direction * coulomb_friction) / viscous_friction
            speed = final + (speed - final) * decay
            speed = speed if speed * direction > 0 else 0.0
    return np.array(history[::10])


def coloured_noise(rng, rows, sd, correlation=0.9):
    return lfilter([sd * np.sqrt(1 - correlation**2)], [1, -correlation], rng.standard_normal(rows + 200))[200:]


def write_log(path, torque, speed):
    table = np.column_stack([np.arange(len(torque)) * PERIOD_S, torque, speed])
    np.savetxt(path, table, "%.9g", ",", header="time [s],torque [N*m],speed [rad/s]", comments="")
    return path


def noisy_log(path, rng, truth, sd=0.5):
    torque = steps_of_torque(rng)
    return write_log(path, torque, speeds(torque, **truth) + coloured_noise(rng, len(torque), sd))
