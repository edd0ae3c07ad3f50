"""Logs of a plant that has changed since its calibration, and the posterior to compare them with."""

import numpy as np

from support import calibration
from support.known_twins import PERIOD_S


def calibrated(folder, twin_text, paths):
    (folder / "calibrated.twin.yaml").write_text(twin_text)
    calibration.calibrated(folder / "calibrated.twin.yaml", *paths)
    return folder / "posterior.json"


def changing_speeds(torque, inertia, viscous_friction, coulomb_friction, delay, load_share=0.0, resonance_hz=0.0):
    """Simulate the velocity of a plant whose `coulomb_friction` may differ from row to row.

    `load_share` of the inertia is coupled through a spring, with 5 % damping.
    """
    step_s = PERIOD_S / 10
    rows = np.clip((np.arange(10 * len(torque)) + 0.5) * step_s - delay, 0, None) // PERIOD_S
    frictions = np.repeat(np.broadcast_to(coulomb_friction, len(torque)), 10)
    motor, load = (1 - load_share) * inertia, load_share * inertia
    reduced, rate = motor * load / inertia, 2 * np.pi * resonance_hz
    speed = load_speed = twist = 0.0
    history = []
    for applied, friction in zip(torque[rows.astype(int)].tolist(), frictions.tolist(), strict=True):
        history.append(speed)
        spring = reduced * rate * (rate * twist + 0.1 * (speed - load_speed))
        free = speed + (applied - spring - viscous_friction * speed) / motor * step_s
        speed = max(abs(free) - friction / motor * step_s, 0.0) * (1 if free > 0 else -1)
        load_speed += spring / load * step_s if load else 0.0
        twist += (speed - load_speed) * step_s
    return np.array(history[::10])
