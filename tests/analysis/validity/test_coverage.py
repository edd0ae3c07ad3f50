"""A check must be judging when a fault really acts, and its own guards must let it judge."""

import numpy as np
import pytest

from support.lab import profile
from twinrig.analysis.judge.verdict import judge
from twinrig.record.reader import RunFolder, Signals
from twinrig.record.verdict import Verdict

whole_and_in_segments = pytest.mark.parametrize("record", [None, {"segment": "1 s", "around": "20 ms"}])
STEP = profile("velocity", ("1.2 s", "0 rad/s"), ("1.2 s", "20 rad/s"))
BOUNDED = {"name": "bounded", "always": "abs(wheel.velocity) < 60 rad/s"}
SATURATION = {"kind": "saturation", "torque": "0.03 N*m"}
GAIN = {"kind": "gain", "factor": 1.02}


def ramp(name, to, within="0.3 s", duration="0.5 s"):
    return {"name": name, "duration": duration, "command": {"wheel.velocity": {"ramp": {"to": to, "duration": within}}}}


def run_steps(lab, steps, **keys):
    return lab.run(lab.scenario(policy=None, duration=None, steps=steps, **keys), "sim", None).evaluation


def run_step_at_1200_ms(lab, policy=STEP, **keys):
    return lab.run(lab.scenario(policy=policy, duration="2 s", **keys), "sim", None)


@whole_and_in_segments
@pytest.mark.parametrize(("until", "effect"), [("1.1 s", "none"), ("1.4 s", "observed")])
@pytest.mark.parametrize(
    "fault",
    [
        GAIN,
        SATURATION,
        {"kind": "rate_limit", "rate": "50 rad/s^2"},
        {"kind": "dead_zone", "width": "1 rad/s"},
        {"kind": "frozen_frames", "direction": "command", "start": "0.1 s", "duration": "1.4 s"},
        {"kind": "policy_stall", "start": "1 s", "duration": "0.3 s"},
        {"kind": "stuck", "value": "0 rad/s", "duration": "1.3 s"},
        {"kind": "stale_state", "age": "20 ms"},
    ],
    ids=lambda fault: fault["kind"],
)
def test_a_check_must_outlast_the_first_effect(lab, record, fault, until, effect):
    policy = STEP | ({"feedback_gain": 0.1} if fault["kind"] in ("stuck", "stale_state") else {})
    checks = [BOUNDED | {"between": ["0 s", until]}]
    result = run_step_at_1200_ms(lab, policy, faults=[fault], checks=checks, record=record).evaluation
    assert (result.faults[0].effect, result.reason_codes) == (effect, ["fault_no_effect"] * (effect == "none"))
    assert result.faults[0].first_effect_s == pytest.approx(1.21, abs=0.011)


@whole_and_in_segments
@pytest.mark.parametrize("repeat", [1, 2])
@pytest.mark.parametrize(("during", "effect"), [("cruise", "none"), ("sprint", "observed"), ("back", "observed")])
def test_a_limit_needs_a_check_in_the_step_that_reaches_it_or_a_later_one(lab, record, repeat, during, effect):
    steps = [ramp("cruise", "1 rad/s"), ramp("sprint", "6 rad/s", "10 ms"), ramp("back", "0 rad/s")]
    keys = {"faults": [{"kind": "rate_limit", "rate": "50 rad/s^2"}], "checks": [BOUNDED | {"during": during}]}
    assert run_steps(lab, [{"repeat": repeat, "steps": steps}], record=record, **keys).faults[0].effect == effect


def test_a_folder_without_the_time_at_the_limit_is_still_judged(lab):
    run = run_step_at_1200_ms(lab, faults=[SATURATION], checks=[BOUNDED])
    record = RunFolder.read(run.path)
    signals = {name: unit for name, unit in record.plan.signals.items() if not name.endswith(".bound_s")}
    assert len(signals) == len(record.plan.signals) - 1
    rows = np.column_stack([record.running[name] for name in signals])
    record.running = Signals.of_rows(signals, rows)
    assert judge(record).faults[0].effect == "observed"


UP_AND_DOWN = [{"repeat": 2, "steps": [ramp("up", "20 rad/s"), ramp("down", "0 rad/s")]}]
FAST, SLOW = "wheel.velocity > 100 rad/s", "wheel.velocity < 100 rad/s"


@whole_and_in_segments
@pytest.mark.parametrize(
    ("check", "can_fail"),
    [
        ({"never": f"time < 0.3 s and {FAST}"}, False),
        ({"never": f"time < 0.7 s and {FAST}"}, True),
        ({"never": f"time > 1.1 s and time < 1.4 s and {FAST}"}, False),
        ({"never": f"step.cycle > 5 and {FAST}"}, False),
        ({"never": f"step.cycle > 1 and {FAST}"}, True),
        ({"never": f"fault.gain.active == 1 and {FAST}"}, False),
        ({"never": f"fault.gain.active == 0 and {FAST}"}, True),
        ({"always": f"step.time < 0.3 s or {SLOW}", "between": ["0 s", "0.2 s"]}, False),
        ({"eventually": f"time > 0.7 s or {SLOW}"}, False),
        ({"eventually": f"time > 1.2 s or {SLOW}"}, True),
        ({"finally": f"time > 0.9 s or {SLOW}"}, False),
        ({"whenever": "wheel.velocity < 10 rad/s", "then": f"time > 0.4 s or {FAST}", "within": "50 ms"}, False),
    ],
)
def test_a_guard_counts_with_its_values_in_the_steps_passes(lab, record, check, can_fail):
    checks = [BOUNDED, {"name": "it", "during": "down"} | check]
    result = run_steps(lab, UP_AND_DOWN, checks=checks, faults=[GAIN | {"during": "up"}], record=record)
    assert result.reason_codes == ["no_checks"] * (not can_fail)


@whole_and_in_segments
@pytest.mark.parametrize(
    ("guard", "fault", "effect"),
    [
        ("step.time > 0.2 s", {"during": "down", "start": "0.25 s"}, "none"),
        ("step.time > 0.2 s", {"during": "down", "start": "0.1 s"}, "observed"),
        ("step.cycle > 1", {"start": "1.2 s"}, "none"),
        ("step.cycle > 1", {"start": "0.6 s"}, "observed"),
        ("fault.gain.active == 1", {"start": "1.6 s"}, "none"),
        ("fault.gain.active == 1", {"start": "1.6 s", "duration": "0.1 s"}, "observed"),
    ],
)
def test_a_check_that_its_guard_has_ended_covers_no_fault(lab, record, guard, fault, effect):
    checks = [{"name": "it", "always": f"{guard} or {SLOW}", "during": "down"}]
    result = run_steps(lab, UP_AND_DOWN, checks=checks, faults=[GAIN | fault], record=record)
    assert (result.faults[0].effect, result.reason_codes) == (effect, ["fault_no_effect"] * (effect == "none"))


@whole_and_in_segments
@pytest.mark.parametrize(
    ("between", "faults", "codes"),
    [
        (["0.2 s", "0.8 s"], [], ["data_missing"]),
        (["0 s", "0.8 s"], [], ["data_missing"]),
        (["0.2 s", "1.2 s"], [], ["data_missing"]),
        (["0.2 s", "0.8 s"], [GAIN], ["data_missing"]),
        (["1 s", "2 s"], [], []),
    ],
)
def test_a_settling_time_of_zero_needs_a_stimulus_in_its_window(lab, record, between, faults, codes):
    settles = {"name": "it", "settling_time": "wheel.velocity", "target": "0 rad/s", "band": "50 rad/s", "max": "1 s"}
    keys = {"measurements": [settles | {"between": between}], "checks": [BOUNDED], "faults": faults, "record": record}
    assert run_step_at_1200_ms(lab, **keys).reason_codes == codes


def test_only_a_pass_is_true():
    assert [verdict for verdict in Verdict if verdict] == [Verdict.PASS]
