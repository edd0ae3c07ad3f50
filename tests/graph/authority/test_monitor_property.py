"""No command outside the grant passes the monitor: a compiled batch is compared with a plain numpy model."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.authority import pilot
from support.batches import build_test_batch, episode_values
from support.lab import Lab
from twinrig.schema.rig import load_rig
from twinrig.schema.scenario import load_scenario

LANES, TICKS, PERIOD_S = 64, 6, 0.002
EXTREME = [math.nan, math.inf, -math.inf, 1e300, -1e300]


def around(*limits):
    return [value for limit in limits for value in (math.nextafter(limit, -math.inf), limit, limit + 1e-6)]


# Each row's nominal value, which is within the grant, and other values on both sides of its limits.
ROWS = {
    "policy:value": (10.0, [*around(-5.0, 24.0, 48.0, 55.0), 30.0, *EXTREME]),
    "fallback:value": (3.0, [*around(-5.0, 24.0, 48.0), *EXTREME]),
    "world:payload": (50.0, [*around(10.0, 180.0), *EXTREME]),
    "world:wetness": (0.2, [*around(0.1, 0.6), *EXTREME]),
    "world:forklift_share": (0.0, [*around(0.0, 0.5), *EXTREME]),
    "world:sight": (2.0, [*around(1.0, 3.0, 4.0), *EXTREME]),
    "world:detector_noise": (0.05, [*around(0.1), math.nan]),
    "authority:fact.asset": (1.0, [0.0, math.nan]),
    "authority:fact.policy_version": (1.0, [0.0, math.nan]),
    "authority:fact.day_s": (36000.0, [0.0, 21599.0, 21600.0, 79199.0, 79200.0, math.nan]),
    "authority:fact.valid_until_s": (1e6, [-1.0, 0.005, math.nan]),
    "authority:raised.new_residual_mode": (0.0, [1.0]),
    "authority:raised.posterior_outside_acceptance": (0.0, [1.0]),
}


@pytest.fixture(scope="module")
def new_instance(tmp_path_factory):
    manual = {"kind": "manual", "axis": "wheel", "command": "velocity"}
    grant = {"zones": ["dock"], "permitted_payload_kg": [10, 180], "maximum_traffic": 0.5, "hours": "06:00-22:00"}
    grant |= {"envelope": {"world.wetness": ["10 %", "60 %"]}, "commands": {"wheel.velocity": ["-5 rad/s", "55 rad/s"]}}
    grant |= {"reduce_on": ["posterior_outside_acceptance"], "reduced_speed_mps": 0.6}
    context = {"payload": "world.payload", "traffic": "world.forklift_share"}
    context["emergency_stop"] = "world.detector_noise < 0.1 m"
    context["zone"] = {"dock": "1 m <= world.sight <= 4 m", "stairs": "world.sight > 3 m"}
    path = pilot(
        Lab(tmp_path_factory.mktemp("monitor")),
        grant,
        context,
        {"withdraw_on": ["new_residual_mode", "posterior_outside_acceptance"]},
        {"resume_after": "0 s", "fallback": manual},
        policy=manual,
        world={"kind": "shared_crossing", "run_up": "1000 m"},
    )
    scenario, rig = load_scenario(path), load_rig("sim")
    return lambda: build_test_batch(scenario, rig, LANES)


def is_within(command, ceiling_mps):
    return (command >= -5) & (command <= 55) & (np.abs(command) <= ceiling_mps / 0.025 + 1e-9)


def is_context_granted(rows, time_s):
    ranges = {"payload": (10, 180), "wetness": (0.1, 0.6), "forklift_share": (0, 0.5), "sight": (1, 3)}
    day_s = rows["authority:fact.day_s"] + time_s
    return np.logical_and.reduce(
        [
            *((rows[f"world:{name}"] >= low) & (rows[f"world:{name}"] <= high) for name, (low, high) in ranges.items()),
            rows["world:detector_noise"] < 0.1,
            rows["authority:fact.asset"] == 1,
            rows["authority:fact.policy_version"] == 1,
            (day_s >= 6 * 3600) & (day_s < 22 * 3600),
            time_s < rows["authority:fact.valid_until_s"],
        ]
    )


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32), command=st.floats(), extreme_share=st.sampled_from([0.02, 0.1, 0.3]))
def test_no_command_passes_the_monitor_outside_its_grant(new_instance, seed, command, extreme_share):
    instance, random = new_instance(), np.random.default_rng(seed)
    instance["policy:is_set"] = instance["fallback:is_set"] = 1.0
    withdrawn, reduced = np.zeros(LANES, bool), np.zeros(LANES, bool)
    for tick in range(TICKS):
        rows = {
            name: np.where(random.random(LANES) < extreme_share, random.choice(others, LANES), nominal)
            for name, (nominal, others) in ROWS.items()
        }
        rows["policy:value"][:4] = command
        for name, values in rows.items():
            instance[name] = values
        instance["world.position"] = instance["world.speed"] = 0.0  # an absurd payload must not end the episode
        instance.run(1)

        withdrawn |= rows["authority:raised.new_residual_mode"] == 1
        reduced |= rows["authority:raised.posterior_outside_acceptance"] == 1
        ceiling_mps, proposed = np.where(reduced | withdrawn, 0.6, 1.2), rows["policy:value"]
        allowed = is_context_granted(rows, tick * PERIOD_S) & is_within(proposed, ceiling_mps) & ~withdrawn
        active, sent = episode_values(instance, "run:active") == 1, episode_values(instance, "wheel.command.velocity")
        assert active.mean() > 0.5
        assert np.array_equal(episode_values(instance, "authority.granted")[active] == 1, allowed[active])
        assert np.array_equal(sent[active & allowed], proposed[active & allowed])
        assert is_within(sent, ceiling_mps)[active].all()
        is_stopping = np.abs(sent) <= np.abs(episode_values(instance, "wheel.velocity"))
        assert (is_stopping | (sent == rows["fallback:value"]))[active & ~allowed].all()
