"""The observation and the action of an ONNX policy, in whole runs. Most share one layout, and so one compiled block."""

import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.networks import (
    HOME,
    answer_rows,
    columns,
    leg_files,
    node,
    onnxruntime,
    refusal_on_leg,
    run_leg,
    save_model,
    save_network,
    stacked,
)
from twinrig.studies.batch.simulator import Simulator
from twinrig.studies.study import load_study

OBSERVATION = [
    {"signal": "plant.seen.gyro", "scale": 0.25, "clip": "0.4 rad/s"},
    {"projected_gravity": "plant.seen.orientation"},
    {"signal": "leg.seen.position", "offset": "home", "scale": [1, 2, -3], "history": 3},
    {"signal": "leg.seen.velocity", "scale": 0.5, "clip": [-0.2, 0.3]},
    {"signal": "last_action", "history": 2},
    {"values": ["inputs.forward", "0.5 m/s", "60 rpm"]},
    {"phase": "1.5 Hz", "offsets": ["0 turn", "0.25 turn"]},
]
SIZE = 31
ACTION = {"signal": "leg.command.position", "offset": "home", "scale": [0.1, 0.2, 0.3], "kp": [5, 6, 7], "kd": 0.3}
POLICY = {"rate": "50 Hz", "observation": OBSERVATION, "action": ACTION}
RESTART = {"kind": "policy_restart", "start": "0.11 s", "downtime": "10 ms"}


def actions_of(run, rows):
    return (columns(run, "{}.command.position")[rows] - HOME) / ACTION["scale"]


def observations_of(run, rows, actions, times_s):
    """Build the observation of each step from the record, which has the signals in these rows."""
    orientation = Rotation.from_quat(columns(run, "plant.seen.orientation[{}]", (1, 2, 3, 0))[rows])
    angles = 2 * np.pi * (1.5 * np.asarray(times_s)[:, None] + [0, 0.25])
    terms = [
        np.clip(columns(run, "plant.seen.gyro[{}]", range(3))[rows], -0.4, 0.4) * 0.25,
        orientation.inv().apply([0, 0, -1]),
        stacked((columns(run, "{}.seen.position")[rows] - HOME) * [1, 2, -3], 3),
        np.clip(columns(run, "{}.seen.velocity")[rows] * 0.5, -0.2, 0.3),
        stacked(np.vstack([np.zeros(3), actions[:-1]]), 2),
        run["inputs.forward"][rows, None] * [1, 0, 0] + [0, 0.5, 2 * np.pi],
        np.cos(angles),
        np.sin(angles),
    ]
    return np.hstack(terms)


@pytest.mark.parametrize("history", [1, 3])
def test_every_term_reaches_the_network(lab, history):
    network = save_network(lab, SIZE * history)
    run = run_leg(lab, POLICY | {"history": history})
    assert run.verdict == "pass", run.reasons
    rows = answer_rows(run)[:10]
    assert list(rows) == list(range(0, 100, 10))
    actions = actions_of(run, rows)
    observations = observations_of(run, rows, actions, rows * 0.002)
    assert actions == pytest.approx(network(stacked(observations, history)), abs=1e-5)
    # Both kinds of clip were reached.
    assert (np.abs(observations[:, :3]).max(), observations[:, 15:18].max()) == pytest.approx((0.1, 0.3))
    assert (columns(run, "{}.command.kp") == [5, 6, 7]).all()
    assert (columns(run, "{}.command.kd") == 0.3).all()


@pytest.mark.parametrize(("clip", "most"), [(0.1, np.add(HOME, [0.01, 0.02, 0.03])), ("0.05 rad", [0.05] * 3)])
def test_an_action_is_clipped_and_last_action_is_not(lab, clip, most):
    network = save_network(lab, SIZE)
    run, raw = run_leg(lab, POLICY | {"action": ACTION | {"clip": clip}}), np.zeros((10, 3))
    rows = answer_rows(run)[:10]
    for step in range(10):
        raw[step] = network(observations_of(run, rows, raw, rows * 0.002))[step]
    least = 2 * np.array(HOME) - most if clip == 0.1 else -0.05
    expected = np.clip(HOME + raw * ACTION["scale"], least, most)
    assert columns(run, "{}.command.position")[rows] == pytest.approx(expected, abs=1e-5)
    assert np.abs(raw).max() > 0.5


@pytest.mark.parametrize("runtime", ["auto", "onnxruntime"])
def test_a_restart_clears_the_history_the_last_action_and_the_phase(lab, runtime):
    network, lag = save_network(lab, SIZE), int(runtime == "onnxruntime")
    run = run_leg(lab, POLICY | {"runtime": runtime}, faults=[RESTART])
    rows = np.arange(60, 100, 10)
    actions = actions_of(run, rows + lag)
    assert actions == pytest.approx(network(observations_of(run, rows, actions, (rows - 60) * 0.002)), abs=1e-5)


@pytest.mark.parametrize(
    ("fault", "rows", "times_s"),
    [
        # A fast clock has gained a tick's time by the first step.
        ({"kind": "clock_skew", "skew": "100 %"}, np.arange(0, 100, 5), np.arange(20) * 0.02 + 0.002),
        ({"kind": "policy_stall", "start": "30 ms", "duration": "40 ms"}, [0, 10, 35], [0, 0.02, 0.07]),
    ],
)
def test_the_steps_and_the_phase_follow_the_policys_clock(lab, fault, rows, times_s):
    network = save_network(lab, SIZE)
    run = run_leg(lab, POLICY, faults=[fault])
    assert list(answer_rows(run)[: len(rows)]) == list(rows)
    actions = actions_of(run, rows)
    assert actions == pytest.approx(network(observations_of(run, rows, actions, times_s)), abs=1e-5)


@pytest.mark.parametrize(("runtime", "first"), [("auto", 0), ("onnxruntime", 1)])
def test_latency_delays_every_action_but_the_first(lab, runtime, first):
    network = save_network(lab, SIZE)
    run = run_leg(lab, POLICY | {"runtime": runtime, "latency": "6 ms"})
    rows = answer_rows(run)[:10]
    assert list(rows) == [first, *range(13, 100, 10)]
    asked, actions = np.arange(0, 100, 10), actions_of(run, rows)
    assert actions == pytest.approx(network(observations_of(run, asked, actions, asked * 0.002)), abs=1e-5)


def test_the_offset_is_commanded_until_onnx_runtime_answers(lab):
    save_network(lab, SIZE)
    run = run_leg(lab, POLICY | {"runtime": "onnxruntime"}, faults=[RESTART])
    assert columns(run, "{}.command.position")[[0, 60]] == pytest.approx(np.array([HOME, HOME]))
    assert (columns(run, "{}.command.kp") == [5, 6, 7]).all()


def save_recurrent(lab, kind, names):
    """Save a cell and a layer, with the tensors that rsl_rl exports. `names` maps each state to its output."""
    rng, gates = np.random.default_rng(1), 4 if kind == "LSTM" else 3
    constants = {"w": rng.normal(0, 0.2, (1, gates * 5, SIZE)), "r": rng.normal(0, 0.8, (1, gates * 5, 5))}
    constants |= {"head": rng.normal(0, 0.5, (5, 3)), "axis": [0], "axes": [0, 1]}
    nodes = [
        node("Unsqueeze", ["obs", "axis"], ["steps"]),
        node(kind, ["steps", "w", "r", "", "", *names], ["all", *names.values()], hidden_size=5),
        node("Squeeze", ["all", "axes"], ["last"]),
        node("MatMul", ["last", "head"], ["act"]),
    ]
    inputs = {"obs": [1, SIZE], **dict.fromkeys(names, (1, 1, 5))}
    outputs = {"act": [1, 3], **dict.fromkeys(sorted(names.values()), (1, 1, 5))}
    return save_model(lab.folder / "net.onnx", nodes, constants, inputs, outputs)


@pytest.mark.parametrize(
    ("kind", "names"),
    [("LSTM", {"h_in": "h_out", "c_in": "c_out"}), ("LSTM", {"a": "x", "b": "y"}), ("GRU", {"h_in": "h_out"})],
)
def test_recurrent_state_is_carried_and_a_restart_clears_it(lab, kind, names):
    session = onnxruntime.InferenceSession(save_recurrent(lab, kind, names))
    run = run_leg(lab, POLICY, faults=[RESTART])
    for rows in (np.arange(0, 60, 10), np.arange(60, 100, 10)):
        actions, state = actions_of(run, rows + 1), dict.fromkeys(names, np.zeros((1, 1, 5), np.float32))
        observations = observations_of(run, rows, actions, (rows - rows[0]) * 0.002).astype(np.float32)
        for observation, action in zip(observations, actions, strict=True):
            expected, *carried = session.run(["act", *names.values()], {"obs": observation[None], **state})
            state = dict(zip(names, carried, strict=True))
            assert action == pytest.approx(expected[0], abs=1e-5)


def test_a_second_input_that_no_output_can_carry_is_refused(lab):
    nodes = [node("MatMul", ["obs", "w"], ["act"]), node("MatMul", ["goal", "v"], ["value"])]
    constants = {"w": np.ones((SIZE, 3)), "v": np.ones((2, 1))}
    shapes = {"obs": [1, SIZE], "goal": [1, 2]}, {"act": [1, 3], "value": [1, 1]}
    save_model(lab.folder / "net.onnx", nodes, constants, *shapes)
    assert "Any other must be a state" in refusal_on_leg(lab, POLICY)


@pytest.mark.parametrize("runtime", ["auto", "onnxruntime"])
def test_an_action_that_is_not_a_number_ends_the_run_in_spite_of_a_clip(lab, runtime):
    nodes = [node("MatMul", ["obs", "w"], ["sum"]), node("Sub", ["one", "sum"], ["x"]), node("Sqrt", ["x"], ["act"])]
    constants = {"w": np.outer(np.arange(SIZE) == 24, np.ones(3)), "one": 1.0}  # 24 is inputs.forward
    save_model(lab.folder / "net.onnx", nodes, constants, {"obs": [1, SIZE]}, {"act": [1, 3]})
    run = run_leg(lab, POLICY | {"runtime": runtime, "action": ACTION | {"clip": 1}})
    assert run.verdict == "aborted", run.reasons
    assert run["time"][-1] == pytest.approx(0.1, abs=0.005)


def test_a_batch_equals_single_runs(lab):
    save_network(lab, SIZE)
    faults = [{"kind": "delay", "axis": "leg", "direction": "command", "delay": "4 ms"}, RESTART]
    scenario, rig = leg_files(lab, POLICY | {"latency": "4 ms"}, faults=faults)
    variables = {"faults[delay].delay": ["2 ms", "30 ms"], "policy.action.kd": [0.1, 0.6]}
    keys = {"version": 1, "name": "leg", "scenario": str(scenario), "rig": rig, "envelope": {"variables": variables}}
    keys |= {"metrics": {"knee": {"of": "knee.position"}}, "accept": {"violation_probability": 0.01}}
    study = load_study(lab.write("leg.study.yaml", json.dumps(keys)))
    simulator, values = Simulator(study.job), study.envelope.draw(np.random.default_rng(0), 6)[1].values
    assert not simulator.sequential_reason
    batch = simulator.run(values, np.arange(6.0))["metric.knee"]
    assert len(set(batch)) == 6
    for episode in (0, 3, 5):  # the last one uses a lane for the second time
        assert simulator.run_in_full(values[episode], episode)["metric.knee"][0] == pytest.approx(batch[episode])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"observation": OBSERVATION[1:]}, "takes the shape ['batch', 31], but `observation` has 28 values"),
        ({"action": ACTION | {"kp": 900}}, "policy.action.kp is 900 for hip"),
        ({"action": ACTION | {"scale": [1, 2]}}, "action.scale has 2 values, but there are 3"),
        ({"action": ACTION | {"signal": ["hip.command.position"] * 3}}, "has hip.command.position twice"),
        ({"action": ACTION | {"signal": "leg.position"}}, "must be a command"),
        ({"observation": [{"projected_gravity": "plant.seen.gyro"}]}, "must be a quaternion"),
        ({"observation": ["plant.seen.giro"]}, "Did you mean plant.seen.gyro?"),
        ({"observation": [{"signal": "leg.seen.velocity", "offset": "home"}]}, "not the position of a joint"),
        ({"observation": [{"signal": "last_action", "sine_first": True}]}, "only with `phase`"),
        ({"history": 10_000}, "policy.history gives an observation of over 100000 values"),
        ({"rate": "60 Hz"}, "does not divide 500 Hz"),
        ({"rate": None}, "policy.rate is missing"),
    ],
)
def test_a_wrong_layout_is_refused(lab, keys, words):
    save_network(lab, SIZE)
    assert words in refusal_on_leg(lab, POLICY | keys)
