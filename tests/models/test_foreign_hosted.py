"""Policies in plain Python and in ONNX, which run outside the tick."""

import sys

import numpy as np
import pytest

from support.lab import LOOSE_TIMING, ODRIVE
from twinrig.record.reader import IDENTITIES_FILE, read_json
from twinrig.schema.scenario import load_scenario
from twinrig.sdk.fingerprint import identify

WIRING = {
    "rate": "100 Hz",
    "reads": {"speed": "rad/s"},
    "writes": {"torque": "N*m"},
    "connect": {"speed": "wheel.seen.velocity", "torque": "wheel.command.torque"},
}
COUNTING = """
calls = 0

class Hold:
    def __init__(self, target, gains):
        self.target, self.gains, self.calls = target, gains, 0

    def __call__(self, inputs, time_s):
        global calls
        calls, self.calls = calls + 1, self.calls + 1
        assert dict(inputs) == {"speed": inputs.speed}
        return {"calls": calls + self.calls, "torque": self.gains[0] * (self.target - inputs["speed"])}
"""
SLEEPY = """
import itertools, time

calls = itertools.count(1)

def policy(inputs, time_s):
    if next(calls) % 10 == 0:
        time.sleep(0.03)
    return 0.004 * (20 - inputs.speed)
"""
# Multiplies each of four speeds by -0.2, and adds them up.
HOLD_MODEL = (
    "08083a6d0a110a01780a017712017922064d61744d756c1201672a2b0808080110014201774a20cdcc4cbe00000000cdcc4cbe00000000"
    "cdcc4cbe00000000cdcc4cbe000000005a130a0178120e0a0c080112080a0208010a02080862130a0179120e0a0c080112080a0208010a"
    "02080142040a001011"
)
RELEASED_FINGERPRINT = "228bf6e252819691065590b71946d7785bed1892516f0bcb623dc135e951a8b1"


def python(lab, text, name="policy", **keys):
    lab.write("mine.py", text)
    return {"kind": "python", "function": f"./mine.py:{name}", **WIRING, **keys}


def simulate(lab, policy, **keys):
    return lab.run(lab.scenario(policy=policy, **keys), "sim", None)


def code_hash_of(lab, policy):
    return identify(load_scenario(lab.scenario(policy=policy)).components["policy",]).code_hash


def design_of(lab, policy):
    return load_scenario(lab.scenario(policy=policy)).components["policy",].block_spec()


def test_a_class_gets_its_parameters_and_is_fresh_in_each_run(lab):
    parameters = {"target": "300 rpm", "gains": ["8 mNm*s/rad"]}
    policy = python(lab, COUNTING, "Hold", parameters=parameters, writes={"torque": "N*m", "calls": ""})
    scenario = lab.scenario(policy=policy)
    for _ in range(2):
        run = lab.run(scenario, "sim", None)
        assert run.verdict == "pass", run.reasons
        assert list(np.unique(run["policy.calls"])[-100:]) == list(range(2, 202, 2))
        # The speed at which the policy's torque equals the twin's friction.
        assert run["wheel.velocity"][-1] == pytest.approx((0.008 * 10 * np.pi - 0.01) / 0.0082, abs=0.01)
    start = design_of(lab, policy).hosted
    assert start().step([0.0], 0.0) == start().step([0.0], 0.0) == pytest.approx([0.08 * np.pi, 2])


def test_a_function_gets_parameters_as_keywords_and_may_return_a_bare_number(lab):
    text = "import numpy\npolicy = lambda _, time_s, count, mode, off: numpy.float32(len(mode * count) + off + time_s)"
    policy = python(lab, text, parameters={"count": 3, "mode": "ab", "off": False})
    assert design_of(lab, policy).hosted().step([0.0], 0.5) == [6.5]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ("{'torqe': 0}", "no torque; it returned torqe"),
        ("{'torque': '0.1'}", "'0.1' for torque"),
        ("None", "None for torque"),
        ("inputs.sped", "Did you mean speed?"),
        ("1 / 0", "division by zero"),
    ],
)
def test_a_bad_return_value_aborts_with_a_reason(lab, answer, words):
    run = simulate(lab, python(lab, f"def policy(inputs, time_s):\n    return {answer}"))
    assert run.verdict == "aborted"
    assert words in run.reasons[0]


@pytest.mark.parametrize(
    ("text", "keys", "words"),
    [
        ("def polcy(inputs, time_s): ...", {}, "Did you mean polcy?"),
        ("def policy(inputs): ...", {}, "too many positional"),
        ("class policy: ...", {}, "lacks __call__"),
        (COUNTING + "policy = Hold", {"parameters": {"target": 1}}, "missing a required argument: 'gains'"),
        ("policy = print", {"parameters": {"gain": "3 bogus"}}, "policy.parameters.gain has the unit 'bogus'"),
        ("\nimport absent_module", {}, "policy.function cannot be imported"),
        ("", {"function": "mine.py"}, "as in ./hold.py:hold"),
        ("", {"function": "other.py:policy"}, "there is no file"),
    ],
)
def test_a_python_policy_is_checked_at_load(lab, text, keys, words):
    assert words in lab.refusal(policy=python(lab, text, **keys))


def test_the_hash_covers_the_file_its_imports_and_listed_files(lab):
    files = {"gains.py": "from deeper import GAIN", "deeper.py": "GAIN = 0.0", "weights.bin": "", "unused.py": ""}
    files["mine.py"] = "import gains\ndef policy(inputs, time_s): return gains.GAIN"
    for name, text in files.items():
        lab.write(name, text)
    policy = python(lab, files["mine.py"], files=["weights.bin"])
    for name, text in files.items():
        before = code_hash_of(lab, policy)
        lab.write(name, text + "\nEDITED = 1")
        assert (code_hash_of(lab, policy) != before) == (name != "unused.py")


@pytest.mark.realtime
def test_a_policy_that_sleeps_fails_the_age_check_without_delaying_the_tick(lab):
    checks = [{"name": "fresh", "always": "wheel.command.age <= 25 ms"}]
    run = lab.run(lab.scenario(policy=python(lab, SLEEPY), checks=checks), ODRIVE, "emulated", LOOSE_TIMING)
    assert run.verdict == "fail", run.reasons
    # If a sleep had blocked the tick, no rows would be recorded during it.
    rows_per_answer = np.unique(run["policy.answers"], return_counts=True)[1]
    assert np.median(rows_per_answer[9::10]) >= 10
    assert run["wheel.command.age"].max() >= 0.03


@pytest.mark.parametrize(("rig", "form"), [("sim", None), (ODRIVE, "lockstep")])
def test_the_late_policy_passes_in_virtual_time(lab, rig, form):
    run = lab.run("late-policy", rig, form)
    assert run.verdict == "pass", run.reasons


@pytest.mark.realtime
def test_the_late_policy_fails_in_real_time(lab):
    run = lab.run("late-policy", ODRIVE, "emulated", LOOSE_TIMING)
    assert run.verdict == "fail", run.reasons
    assert [check["passed"] for check in run.result["checks"]] == [False, False]
    assert run["wheel.command.velocity"][-1] < 18


def linear(lab, weights, shape, **keys):
    """Return the keys of a policy whose model flattens its input and multiplies it by the weights."""
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    make, floats = onnx.helper, onnx.TensorProto.FLOAT
    constants = {"weights": np.array(weights, np.float32), "flat": np.array([1, -1])}
    graph = make.make_graph(
        [make.make_node("Reshape", ["seen", "flat"], ["row"]), make.make_node("MatMul", ["row", "weights"], ["act"])],
        "linear",
        [make.make_tensor_value_info("seen", floats, shape)],
        [make.make_tensor_value_info("act", floats, [1, len(weights[0])])],
        [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    onnx.save(make.make_model(graph, ir_version=8, opset_imports=[make.make_opsetid("", 17)]), lab.folder / "net.onnx")
    return {"kind": "onnx", "model": "net.onnx", **WIRING, **keys}


def test_an_onnx_model_holds_a_speed_and_is_hashed(lab):
    scaling = {"speed": {"offset": "300 rpm", "scale": "10 rad/s"}, "torque": {"offset": "10 mNm", "scale": "0.1 Nm"}}
    runs = [simulate(lab, linear(lab, [[-gain]], ["batch", 1], scaling=scaling)) for gain in (0.8, 0.5)]
    for run, gain in zip(runs, (0.008, 0.005), strict=True):
        assert run["wheel.velocity"][-1] == pytest.approx(gain * 10 * np.pi / (gain + 2e-4), abs=0.01)
    assert len({read_json(run.path / IDENTITIES_FILE)["policy_hash"] for run in runs}) == 2


@pytest.mark.parametrize("runtime", ["auto", "onnxruntime"])
@pytest.mark.parametrize("shape", [[6], [1, 6], ["batch", 6], [3, 2], ["batch", "steps", 2]])
def test_history_is_oldest_first_in_the_order_of_reads(lab, shape, runtime):
    keys = {"reads": {"first": "", "second": ""}, "writes": {**dict.fromkeys("abcdef", ""), "torque": "N*m"}}
    keys["connect"] = {"first": "inputs.odd", "second": "inputs.even", "torque": "wheel.command.torque"}
    policy = linear(lab, np.eye(6, 7), shape, history=3, runtime=runtime, **keys)
    # The policy's steps, 10 ms apart, read 1 and 2, then 3 and 4, and so on. It restarts just before the fifth.
    inputs = {name: {"points": [["0 s", n], ["0.1 s", n + 20]]} for name, n in (("odd", 1), ("even", 2))}
    restart = {"kind": "policy_restart", "start": "36 ms", "downtime": "4 ms"}
    run = simulate(lab, policy, inputs=inputs, faults=[restart], duration="0.1 s")
    outputs = np.column_stack([run[f"policy.{name}"] for name in "abcdef"])[1::5].round(4).tolist()
    assert outputs[0] == [1, 2, 1, 2, 1, 2]
    assert outputs[1] == [1, 2, 1, 2, 3, 4]
    assert outputs[3] == [3, 4, 5, 6, 7, 8]
    assert outputs[4] == [1, 2] * 3  # the inputs restart with the policy's clock


def released_policy(lab, **keys):
    """Return the example of the first released manual, with a model whose bytes do not depend on the package onnx."""
    pytest.importorskip("onnxruntime")
    (lab.folder / "hold.onnx").write_bytes(bytes.fromhex(HOLD_MODEL))
    scaling = {"speed": {"offset": "200 rpm", "scale": "10 rad/s"}, "torque": {"scale": "0.1 N*m"}}
    connect = {"speed": "wheel.seen.velocity", "angle": "wheel.seen.position", "torque": "wheel.command.torque"}
    keys |= {"history": 4, "reads": {"speed": "rad/s", "angle": "rad"}, "scaling": scaling, "connect": connect}
    return {"kind": "onnx", "model": "./hold.onnx", **WIRING, **keys}


def test_a_policy_of_the_released_manual_runs_and_keeps_its_fingerprint(lab):
    run = simulate(lab, released_policy(lab))
    assert run["wheel.velocity"][-1] == pytest.approx((0.008 * 200 * np.pi / 30 - 0.01) / 0.0082, abs=0.01)
    assert read_json(run.path / IDENTITIES_FILE)["policy_fingerprint"] == RELEASED_FINGERPRINT


def test_both_runtimes_give_the_same_run_at_the_same_latency(lab):
    policies = [released_policy(lab, latency="4 ms", runtime=runtime) for runtime in ("auto", "onnxruntime")]
    assert [design_of(lab, policy).runtime for policy in policies] == ["tick", "onnxruntime"]
    in_tick, outside = (simulate(lab, policy)["wheel.command.torque"] for policy in policies)
    assert np.flatnonzero(in_tick)[0] == 2
    assert in_tick == pytest.approx(outside, abs=1e-7)


@pytest.mark.parametrize(
    ("weights", "shape", "keys", "words"),
    [
        ([[1], [1]], [1, 2], {}, "takes the shape [1, 2], but 1 `reads` with a `history` of 1 give [1, 1]"),
        ([[1], [1]], [1, "free"], {}, "fails on an input of shape [1, 1]"),
        ([[1, 1]], [1, 1], {}, "policy.writes lists 1, but the model's first output, act, has 2"),
        ([[1]], [1, 1], {"scaling": {"sped": {}}}, "Did you mean speed?"),
        ([[1]], [1, 1], {"scaling": {"speed": {"scale": "2 m"}}}, "scaling.speed.scale is 2 m, which does not convert"),
        ([[1]], [1, 1], {"scaling": {"speed": {"scale": "0 rpm"}}}, "must not be zero"),
        ([[1]], [1, 1], {"model": __file__}, "cannot be loaded as an ONNX model"),
    ],
)
def test_an_onnx_policy_is_checked_at_load(lab, weights, shape, keys, words):
    assert words in lab.refusal(policy=linear(lab, weights, shape, **keys))


def test_the_missing_extra_is_named(lab, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    lab.write("net.onnx", "")
    assert "twinrig[onnx]" in lab.refusal(policy={"kind": "onnx", "model": "net.onnx", **WIRING})
