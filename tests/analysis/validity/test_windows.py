"""A window must hold what it is meant to judge: the fault, the step's start, or the whole response."""

import numpy as np
import pytest

from support.lab import profile
from support.traces import PERIOD_S, planned, trace
from twinrig.analysis.judge.measurements import take_measurement
from twinrig.schema.measurement import Measurement

whole_and_in_segments = pytest.mark.parametrize("record", [None, {"segment": "1 s", "around": "20 ms"}])
GAIN = {"kind": "gain", "factor": 1.02}
HOLDS = {"name": "holds", "always": "wheel.velocity > 10 rad/s", "during": "hold"}
SETTLES = {"name": "it", "settling_time": "wheel.velocity", "target": "20 rad/s", "band": "1 rad/s", "max": "2 s"}


def ramp(name, to, duration="0.4 s"):
    return {
        "name": name,
        "duration": duration,
        "command": {"wheel.velocity": {"ramp": {"to": to, "duration": "0.2 s"}}},
    }


CYCLE = [ramp("up", "20 rad/s"), {"name": "hold", "duration": "0.3 s"}, ramp("down", "0 rad/s")]
TWICE = {"repeat": 2, "steps": CYCLE}
MEAN = {"name": "mean", "mean": "wheel.velocity", "min": "10 rad/s", "during": "hold"}


def run_steps(lab, steps, **keys):
    return lab.run(lab.scenario(policy=None, duration=None, steps=steps, **keys), "sim", None).evaluation


@whole_and_in_segments
@pytest.mark.parametrize(
    ("group", "fault", "keys", "effect"),
    [
        (TWICE | {"repeat": 1}, {"during": "down"}, {}, "none"),
        (TWICE, {"during": "down"}, {}, "none"),
        ({"repeat": 2, "steps": [TWICE]}, {"during": "down"}, {}, "none"),
        (
            {"for_each": {"speed": ["18 rad/s", "20 rad/s"]}, "steps": [ramp("up", "speed"), *CYCLE[1:]]},
            {"during": "down"},
            {},
            "none",
        ),
        (TWICE, {"during": "down"}, {"checks": None, "measurements": [MEAN]}, "none"),
        (TWICE, {"during": "hold", "start": "0.2 s"}, {"checks": [HOLDS | {"between": ["0 s", "0.1 s"]}]}, "none"),
        (TWICE, {"during": "hold"}, {}, "observed"),
        (TWICE, {"during": "up"}, {}, "observed"),
        (TWICE, {"start": "0.5 s", "every": "0.5 s", "duration": "0.1 s"}, {}, "observed"),
        (
            TWICE,
            {"during": "down"},
            {"checks": [HOLDS, {"name": "all", "never": "wheel.velocity > 40 rad/s"}]},
            "observed",
        ),
    ],
)
def test_a_later_pass_of_another_step_does_not_cover_a_fault(lab, record, group, fault, keys, effect):
    result = run_steps(lab, [group], faults=[GAIN | fault], record=record, **{"checks": [HOLDS]} | keys)
    assert (result.faults[0].effect, result.reason_codes) == (effect, ["fault_no_effect"] * (effect == "none"))


@whole_and_in_segments
def test_a_condition_on_the_steps_time_has_an_event_in_each_step(lab, record):
    start, is_slow = "step.time >= 0 s", "wheel.command.velocity < 9.9 rad/s"
    measurements = [
        {"name": "halved", "time_from": start, "to": is_slow, "during": "down"},
        {"name": "first", "value": "step.time", "when": start, "during": "down"},
    ]
    checks = [
        {"name": "slows", "whenever": start, "then": is_slow, "within": "0.2 s", "during": "down"},
        {"name": "each", "whenever": start, "then": "wheel.velocity < 40 rad/s", "within": "0.1 s"},
    ]
    result = run_steps(lab, [TWICE | {"repeat": 4}], checks=checks, measurements=measurements, record=record)
    assert (result.reason_codes, [check.triggers for check in result.checks]) == ([], [4, 12])
    assert [one.series.values for one in result.measurements] == [[0.102] * 4, [0.0] * 4]


def test_the_start_of_a_step_is_no_event_of_a_condition_on_the_device(lab):
    late = {"name": "it", "time_from": "step.time >= 0 s", "to": "wheel.velocity > 5 rad/s or step.time > 1 s"}
    assert run_steps(lab, CYCLE, measurements=[late | {"during": "hold"}]).reason_codes == ["data_missing"]


@whole_and_in_segments
@pytest.mark.parametrize(
    ("reached", "opens", "faults", "codes"),
    [
        ("0.982 s", "0.5 s", [], []),
        ("0.982 s", "0.98 s", [], []),
        ("0.982 s", "1.01 s", [], ["data_missing"]),
        ("0.982 s", "1.01 s", [GAIN | {"factor": 1.01}], ["data_missing"]),
        ("1.5 s", "0.98 s", [], []),
        ("1.5 s", "1.3 s", [], ["data_missing"]),
    ],
)
def test_a_settling_time_needs_the_start_of_the_response(lab, record, reached, opens, faults, codes):
    policy = profile("velocity", ("0.98 s", "0 rad/s"), (reached, "20 rad/s"))
    keys = {"measurements": [SETTLES | {"between": [opens, "3.5 s"]}], "faults": faults, "record": record}
    assert lab.run(lab.scenario(policy=policy, duration="3.5 s", **keys), "sim", None).reason_codes == codes


@pytest.mark.parametrize("turns", [0, 6])
@pytest.mark.parametrize(("opens_s", "is_taken"), [(0.5, True), (1, True), (1.3, False), (2, False)])
def test_the_signal_alone_shows_that_its_response_had_begun(turns, opens_s, is_taken):
    since_s = np.maximum(PERIOD_S * np.arange(1000) - 1, 0)
    noise = np.random.default_rng(1).uniform(-0.01, 0.01, len(since_s))
    record = trace(x=1 - np.exp(-2 * since_s) * np.cos(turns * since_s) + noise)
    keys = {"settling_time": "x", "target": "1 m", "band": "3 cm", "between": [f"{opens_s} s", "9 s"]}
    assert (take_measurement(record, planned(Measurement, record, keys)).value is not None) == is_taken
