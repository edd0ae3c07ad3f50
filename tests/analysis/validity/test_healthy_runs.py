"""The validity conditions must not refuse a test that did happen."""

import numpy as np
import pytest

from support.lab import EMULATED_RIGS, profile
from twinrig.schema.rig import load_rig

RUNS = 200


def random_policy(rng, modes, duration_s):
    mode = rng.choice([mode for mode in ("velocity", "velocity", "position", "torque") if mode in modes])
    size, unit = {"velocity": (rng.uniform(3, 40), "rad/s"), "position": (rng.uniform(0.1, 1.5), "rad")}.get(
        mode, (rng.uniform(0.002, 0.018), "N*m")
    )
    if rng.random() < 0.3:
        sine = {"amplitude": f"{size / 2:.4f} {unit}", "frequency": f"{rng.uniform(0.2, 3):.2f} Hz"}
        return {"kind": "profile", "axis": "wheel", "command": str(mode), "sine": sine}
    times_s = np.sort(rng.uniform(0.1, duration_s, rng.integers(1, 5)))
    levels = size * rng.choice([-0.5, 0, 0.3, 1], len(times_s))
    levels[0] = size
    points = [(f"{time_s:.3f} s", f"{level:.4f} {unit}") for time_s, level in zip(times_s, levels, strict=True)]
    return profile(str(mode), ("0 s", f"0 {unit}"), *points)


def random_faults(rng, duration_s, mode):
    window = {"start": f"{rng.uniform(0, 0.4) * duration_s:.2f} s", "duration": f"{0.5 * duration_s:.2f} s"}
    faults = [
        {"kind": "packet_loss", "direction": "command", "probability": f"{rng.uniform(10, 25):.0f} %"},
        {"kind": "delay", "direction": "command", "delay": f"{rng.choice([10, 20])} ms"},
        {"kind": "clock_skew", "skew": f"{rng.uniform(0.5, 3):.1f} %"},
        {"kind": "packet_loss", "name": "lost", "direction": "feedback", "probability": f"{rng.uniform(10, 40):.0f} %"},
        {"kind": "noise", "deviation": "0.2 rad/s"},
    ]
    if mode == "velocity":  # a small torque may leave the wheel at rest, and old frames then equal new ones
        faults.append({"kind": "stale_frames", "direction": "feedback", "age": "40 ms", "start": "0.1 s"})
    return [window | fault for fault in faults if rng.random() < 0.3]


@pytest.mark.parametrize("seed", [pytest.param(n, marks=pytest.mark.slow if n >= 10 else ()) for n in range(RUNS)])
def test_a_healthy_run_passes(lab, seed):
    rng, rig = np.random.default_rng(seed), EMULATED_RIGS[seed % len(EMULATED_RIGS)]
    duration_s = round(rng.uniform(0.6, 2.0), 1)
    modes = {mode.name.lower() for mode in load_rig(rig, "lockstep").axes["wheel"].modes}
    checks = [
        {"name": "overspeed", "always": "abs(wheel.velocity) < 60 rad/s and abs(wheel.seen.velocity) < 62 rad/s"},
        {"name": "torque", "always": "abs(wheel.torque) < 0.5 N*m", "between": ["0.2 s", f"{duration_s} s"]},
    ]
    policy = random_policy(rng, modes, duration_s)
    keys = {"policy": policy, "faults": random_faults(rng, duration_s, policy["command"])}
    keys |= {"rate": f"{rng.choice([200, 250, 500])} Hz", "duration": f"{duration_s} s", "seed": seed}
    run = lab.run(lab.scenario(checks=checks, **keys), rig)
    assert run.reasons == []
