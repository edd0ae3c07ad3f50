"""The speed of a robot's simulation: in batches, in real time, and with an ONNX policy in a map."""

import ctypes
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import mujoco
import numba
import numpy as np
import onnx
import onnxruntime

from benchmarks import walkers
from benchmarks.batches import best_times_us
from benchmarks.figures import Figure, MeasurementError
from benchmarks.walkers import ACTION_SCALE, KP, PERIOD_S, POLICY_TICKS, Walker
from benchmarks.workbench import Workbench, median_work_us
from twinrig.analysis.run import Run
from twinrig.runner.compilation import compile_run
from twinrig.runner.options import Options, prepare
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.study import load_study

_EPISODES = 8
_BLOCK = """
import math
import numpy as np
import twinrig

FIRST, SECOND = np.array({first}), np.array({second})

@twinrig.policy(reads={{"speed": "rad/s", "angle": "rad"}}, writes={{"torque": "N*m"}})
def network(inputs, outputs, parameters, state, clock):
    outputs.torque = 0.0
    for unit in range({units}):
        outputs.torque += SECOND[unit, 0] * math.tanh(FIRST[0, unit] * inputs.speed + FIRST[1, unit] * inputs.angle)
"""


def _python_loop(walker: Walker, ticks: int) -> Callable[..., None]:
    """Return a plain loop over MuJoCo and ONNX Runtime. It can store the position, velocity and force of each step."""
    model, options = _model(walker), onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session, data = onnxruntime.InferenceSession(walker.policy, options), mujoco.MjData(model)
    name, home = session.get_inputs()[0].name, model.key("home").qpos[7:]
    linear, gyro, quaternion = (data.sensor(one).data for one in ("local_linvel", "gyro", "orientation"))

    def run(states: np.ndarray | None = None) -> None:
        mujoco.mj_resetDataKeyframe(model, data, model.key("home").id)
        mujoco.mj_forward(model, data)
        action, rotation = np.zeros(len(home)), np.empty(9)
        for tick in range(ticks):
            if tick % POLICY_TICKS == 0:
                mujoco.mju_quat2Mat(rotation, quaternion)
                terms = (linear, gyro, -rotation[6:], data.qpos[7:] - home, data.qvel[6:], action, (0.8, 0, 0))
                action = session.run(None, {name: np.concatenate(terms, dtype="f4")[None]})[0][0]
                target = home + ACTION_SCALE * action
            data.qfrc_applied[6:] = np.clip(KP * (target - data.qpos[7:]), -30, 30)
            if states is not None:
                states[tick] = np.concatenate((data.qpos, data.qvel, data.qfrc_applied))
            mujoco.mj_step(model, data)

    return run


def _model(walker: Walker) -> mujoco.MjModel:
    model = mujoco.MjModel.from_xml_path(str(walker.model))
    model.opt.timestep = PERIOD_S
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION
    return model


@numba.njit(fastmath=True)
def _replay(step, model, data, qpos, qvel, force, states, layers, values):
    for tick in range(len(states)):
        for layer in range(len(layers) if tick % POLICY_TICKS == 0 else 0):
            weights = layers[layer]
            for row in range(weights.shape[0]):
                total = np.float32(0.0)
                for column in range(weights.shape[1]):
                    total += weights[row, column] * values[layer, column]
                values[layer + 1, row] = total / (np.float32(1.0) + np.exp(-total))
        qpos[:], qvel[:], force[:] = (
            states[tick, : len(qpos)],
            states[tick, len(qpos) : -len(force)],
            states[tick, -len(force) :],
        )
        step(model, data)


def _bare_steps(walker: Walker, ticks: int, python_loop: Callable[..., None]) -> Callable[[], None]:
    """Return a compiled loop of `mj_step` through the Python loop's states, and of a network with the same layers."""
    model = _model(walker)
    data, states = mujoco.MjData(model), np.empty((ticks, model.nq + 2 * model.nv))
    python_loop(states)
    step = ctypes.CDLL(str(next(Path(mujoco.__file__).parent.glob("libmujoco.so*")))).mj_step
    step.argtypes, step.restype = (ctypes.c_int64, ctypes.c_int64), None
    graph = onnx.load(walker.policy).graph
    stored = {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer}
    layers = tuple(stored[node.input[1]].T.copy() for node in graph.node if node.op_type in ("Gemm", "MatMul"))
    values = np.full((len(layers) + 1, 1024), 0.1, "f4")
    return lambda: _replay(
        step, model._address, data._address, data.qpos, data.qvel, data.qfrc_applied, states, layers, values
    )


def _study(bench: Workbench, scenario: dict[str, object], rig: Path | str, variable: str, ends: list[str]) -> Path:
    keys = {
        "version": 1,
        "name": "benchmark",
        "scenario": str(bench.write(".scenario.yaml", scenario)),
        "rig": str(rig),
    }
    keys |= {"envelope": {"variables": {variable: ends}}, "accept": {"violation_probability": 0.01}}
    return bench.write(".study.yaml", keys)


def robot_batches(bench: Workbench) -> Iterator[Figure]:
    """Time for one 6 s episode of a robot with an ONNX policy, on one core. Best of ten."""
    duration_s = bench.seconds(6)
    ticks = round(duration_s / PERIOD_S)
    for walker in filter(None, [walkers.go1(), *(walkers.generated(bench, legs) for legs in (4, 6, 10))]):
        rig = bench.write(".rig.yaml", walker.rig())
        job = load_study(_study(bench, walker.scenario(duration_s), rig, "faults[0].delay", ["2 ms", "8 ms"])).job
        values, python_loop = np.linspace(0.002, 0.008, _EPISODES)[:, None], _python_loop(walker, ticks)
        with WorkerPool(workers=1) as pool:
            if pool.run(job, values, np.arange(_EPISODES))["tripped"].any() or pool.simulator(job).sequential_reason:
                raise MeasurementError(f"{walker.name} tripped, or did not run in batches")
            own_us, bare_us, python_us = best_times_us(
                (partial(pool.run, job, values, np.arange(_EPISODES)), _EPISODES),
                (_bare_steps(walker, ticks, python_loop), 1),
                (python_loop, 1),
            )
        yield Figure(f"{walker.name}, against mj_step and the network", "ms", own_us / 1e3, bare_us / 1e3, 1.5)
        yield Figure(f"{walker.name}, against a Python loop", "ms", own_us / 1e3, python_us / 1e3, round(1 / 3, 3))


def _in_real_time(bench: Workbench, walker: Walker, duration_s: float) -> Run:
    options = Options(bench.write(".rig.yaml", walker.rig()), "emulated", runs=bench.folder / "runs")
    graph = prepare(bench.write(".scenario.yaml", walker.scenario(duration_s)), options)
    compile_run(graph)
    return bench.execute_run(graph, options)


def robot_ticks(bench: Workbench) -> Iterator[Figure]:
    """Robots at 500 Hz in real time, with three emulated drives on each bus."""
    for walker in filter(None, [walkers.go1(), walkers.generated(bench, 4)]):
        timing = _in_real_time(bench, walker, bench.seconds(20)).result["timing"]
        missed = 100 * (timing["missed"] + timing["emulator_missed"]) / timing["ticks"]
        yield Figure(f"{walker.name}, ticks missed by engine or emulator", "%", missed, np.nan, maximum=0.1)
    per_joint_us = {
        3 * legs: median_work_us(_in_real_time(bench, walkers.generated(bench, legs), bench.seconds(3))) / (3 * legs)
        for legs in (4, 6, 10)
    }
    for (fewer, before_us), (joints, work_us) in itertools.pairwise(per_joint_us.items()):
        yield Figure(f"work for each of {joints} joints, against {fewer}", "µs", work_us, before_us, max_ratio=1)


def onnx_map(bench: Workbench) -> Iterator[Figure]:
    """A small network as an ONNX policy. Baseline: the same network as a compiled block."""
    for units in (8, 64):
        model = bench.new_folder() / "policy.onnx"
        first, second = walkers.write_network(model, [2, units, 1], "Tanh", 0.02)
        source = bench.write(".py", _BLOCK.format(first=first.tolist(), second=second.tolist(), units=units))
        connect = {"speed": "wheel.seen.velocity", "angle": "wheel.seen.position", "torque": "wheel.command.torque"}
        as_onnx = {"kind": "onnx", "model": str(model), "rate": "500 Hz", "writes": {"torque": "N*m"}}
        as_onnx["reads"] = {"speed": "rad/s", "angle": "rad"}
        scenario = {
            "version": 1,
            "name": "hold",
            "rate": "500 Hz",
            "duration": "1 s",
            "start": {"pose": {"wheel": "1 rad"}},
        }
        scenario["checks"] = [{"name": "slow", "always": "abs(wheel.velocity) < 55 rad/s"}]
        ends = ["1e-3 kg*m^2", "2e-3 kg*m^2"]
        studies = [
            _study(bench, scenario | {"policy": policy | {"connect": connect}}, "sim", "axes.wheel.twin.inertia", ends)
            for policy in (as_onnx, {"kind": f"{source}:network"})
        ]
        values, numbers = np.linspace(1e-3, 2e-3, 544)[:, None], np.arange(544)
        with WorkerPool(workers=1) as pool:
            runs = [partial(pool.run, load_study(path).job, values, numbers) for path in studies]
            if not np.allclose(*(run()["check.slow"] for run in runs), rtol=1e-4):
                raise MeasurementError("the two policies do not give the same margins")
            yield Figure(f"{units} hidden units, one episode", "µs", *best_times_us(*((run, 544) for run in runs)), 1.5)
        if not bench.quick:
            times_us = best_times_us(*((partial(_map, bench, path), 1) for path in studies), repeats=2)
            yield Figure(f"{units} hidden units, `twinrig map`", "s", *(one / 1e6 for one in times_us), 1.5)


def _map(bench: Workbench, study: Path) -> None:
    command = [sys.executable, "-m", "twinrig", "map", str(study), "--out", str(bench.new_folder())]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode not in (0, 1):
        raise MeasurementError(f"twinrig map exited with {done.returncode}: {done.stderr.strip()}")
