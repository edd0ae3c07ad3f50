"""The `neural` policy."""

import json

import numpy as np
import pytest

from twinrig.schema.scenario import load_scenario
from twinrig.sdk.fingerprint import identify
from twinrig.util.errors import FileError

WEIGHTS = np.random.default_rng(3).normal(0, 0.25, 2 + 3 * 5).round(3)
NETWORK = {
    "kind": "neural",
    "reads": {"target": ["-100 rpm", "200 rpm"], "speed": ["-5 rad/s", "5 rad/s"]},
    "writes": {"velocity": ["-10 rad/s", "30 rad/s"], "spare": ["0 mm", "500 mm"]},
    "hidden": 3,
    "weights": WEIGHTS.tolist(),
    "connect": {"target": "inputs.target", "speed": "wheel.seen.velocity", "velocity": "wheel.command.velocity"},
}
INPUTS = {"target": {"sine": {"amplitude": "30 rad/s", "frequency": "2 Hz"}}}


def test_the_output_matches_the_documented_network_and_scaling(lab):
    run = lab.run(lab.scenario(policy=NETWORK, inputs=INPUTS), "sim", None)
    rpm = np.pi / 30
    seen = np.clip([(run["inputs.target"] - 50 * rpm) / (150 * rpm), run["wheel.seen.velocity"] / 5], -1, 1)
    neurons = WEIGHTS[2:].reshape(3, 5)
    hidden = np.tanh(neurons[:, :1] + neurons[:, 1:3] @ seen)
    expected = np.clip(WEIGHTS[:2, None] + neurons[:, 3:].T @ hidden, -1, 1)
    assert run.verdict == "pass" and np.ptp(expected, axis=1).min() > 0.05
    assert run["wheel.command.velocity"] == pytest.approx(10 + 20 * expected[0])
    assert run["policy.spare"] == pytest.approx(0.25 + 0.25 * expected[1])


def test_different_weights_change_the_fingerprint_but_not_the_code_hash(lab):
    first, second = (
        identify(
            load_scenario(lab.scenario(policy=NETWORK | {"weights": weights.tolist()}, inputs=INPUTS)).components[
                "policy",
            ]
        )
        for weights in (WEIGHTS, -WEIGHTS)
    )
    assert first.code_hash == second.code_hash and first.fingerprint != second.fingerprint


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("weights", [1, 2], "policy.weights has 2 .* 17"),
        ("weights[0]", "nan", r"policy.weights\[0\]"),
        ("reads.speed", ["5 rad/s", "5 rad/s"], "policy.reads.speed must be .LOW, HIGH."),
        ("reads.speed", ["0 m", "5 rad/s"], "policy.reads.speed .*same dimension"),
        ("reads.speed", ["0 m", "5 m"], "speed"),
        ("writes", {"speed": [0, 1], "spare": [0, 1]}, "policy.writes.speed .*`reads`"),
        ("hidden", 17, "policy.hidden"),
    ],
)
def test_a_wrong_network_is_refused(lab, key, value, words):
    with pytest.raises(FileError, match=words):
        lab.prepare(lab.scenario(policy=NETWORK, inputs=INPUTS), "sim", None, {f"policy.{key}": json.dumps(value)})
