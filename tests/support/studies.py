"""Studies of the braking lab, and its closed-form solution in discrete time."""

import json

import numpy as np
from scipy.special import ndtr

from support.lab import EXAMPLES
from twinrig.studies.study import load_study

SPEED, STEP, GRAVITY = 3.2, 1e-3, 9.81
FRICTION = {"distribution": "lognormal", "median": 0.48, "sigma": 0.14}
LATENCY = {"distribution": "lognormal", "median": "95 ms", "sigma": 0.2}
QUICK = {"draws": 512, "rare": 512, "coverage": 256, "grid": 17, "most": 1024}


def write_study(folder, name="lab", **keys):
    content = {
        "version": 1,
        "name": name,
        "scenario": str(EXAMPLES / "braking-lab.scenario.yaml"),
        "envelope": {"variables": {"world.friction": FRICTION, "world.latency": LATENCY}},
        "accept": {"violation_probability": 1e-3},
        "effort": QUICK,
    }
    path = folder / "lab.study.yaml"
    path.write_text(json.dumps(content | keys, indent=1))
    return path


def study(folder, **keys):
    return load_study(write_study(folder, **keys))


def clearance(friction, latency_s, margin=0.2):
    """Return the final clearance of the braking lab's own policy."""
    onset = SPEED**2 / (2 * 0.35 * GRAVITY) + SPEED * 0.18 + margin
    steps = np.ceil((5.5 - onset) / (SPEED * STEP)) + np.ceil(np.asarray(latency_s) / STEP - 1e-9)
    return 5.5 - SPEED * STEP * steps - SPEED**2 / (2 * np.asarray(friction) * GRAVITY)


def crash_probability(margin=0.2, correlation=0.0):
    """Return the crash probability, integrating over latency numerically and over friction exactly."""
    deviates = np.linspace(-9, 9, 400_001)
    room = clearance(np.inf, 0.095 * np.exp(0.2 * deviates), margin)
    threshold = np.log(SPEED**2 / (2 * GRAVITY * np.maximum(room, 1e-9)) / 0.48) / 0.14
    probabilities = ndtr((threshold - correlation * deviates) / np.sqrt(1 - correlation**2))
    return float(np.average(probabilities, weights=np.exp(-0.5 * deviates**2)))
