"""Maps, tunings and sweeps of a robot with an ONNX policy."""

import json

import numpy as np
import pytest

from support.arm_studies import DRIVE, SCENARIO, arm_study, write_arm
from support.cli import twinrig
from support.lab import SAMPLES
from twinrig import FileError
from twinrig.cli import progress
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.batch.simulator import Simulator
from twinrig.studies.map.build import make_map
from twinrig.studies.map.candidates import runnable_values
from twinrig.studies.map.effort import StageSizes
from twinrig.studies.sampler import Sampler
from twinrig.studies.study import load_study
from twinrig.studies.tuning.tune import tune_policy

POSTERIOR = str(SAMPLES / "calibration-1" / "posterior.json")
MASS = {"plant.masses.lower": ["0.4 kg", "1 kg"]}
VARIABLES = MASS | {
    "axes.arm.twin.coulomb_friction": ["0 N*m", "0.3 N*m"],
    "axes.arm.twin.inertia": ["0.01 kg*m^2", "0.04 kg*m^2"],
    "plant.friction.forearm": [0.3, 1],
    "policy.action.kp": ["20 N*m/rad", "40 N*m/rad"],
    "faults[delay].delay": ["0 ms", "20 ms"],
    "inputs.lift.step.to": ["0.1 rad", "0.3 rad"],
}


@pytest.mark.slow
def test_a_batch_with_every_kind_of_variable_equals_full_runs(tmp_path):
    metrics = {"error": {"of": "max(abs(arm.position - arm.command.position))", "take": "greatest"}}
    usefulness = {"done": "arm.position > 0.45 rad", "off_course": "arm.position > 0.7 rad"}
    study = arm_study(tmp_path, VARIABLES, metrics=metrics, usefulness=usefulness)
    simulator, values = Simulator(study.job), study.envelope.draw(np.random.default_rng(0), 5)[1].values
    batch = simulator.run(values, np.arange(5.0))
    assert not simulator.sequential_reason and len(set(batch["metric.peak_torque"])) == 5
    # The shoulder never gets to 0.7 rad, so the elbow alone is enough to be off course, but not to be done.
    assert (batch["off_course"] > 0).any() and ((batch["done"] > 0) == (batch["check.raised"] > 0.05)).all()
    for episode in (0, 4):
        full = simulator.run_in_full(values[episode], episode)
        assert {name: batch[name][episode] for name in full} == pytest.approx({k: v[0] for k, v in full.items()})


@pytest.mark.parametrize(
    ("keys", "fragment"),
    [
        ({"metrics": {"speed": {"of": "arm.velocity"}}}, "metrics.speed.of is a vector"),
        ({"variables": {f"axes.{name}.twin.gain": [0.9, 1] for name in ("arm", "elbow")}}, "overlaps"),
        ({"posterior": [{"file": POSTERIOR, "axis": name} for name in ("arm", "elbow")]}, r"posterior\[1\] sets"),
        ({"posterior": [{"file": POSTERIOR, "axis": "am"}]}, "Did you mean arm"),
        ({"posterior": [{"file": POSTERIOR, "axes": "arm"}]}, r"posterior\[0\].axes"),
        (
            {"variables": {"axes.arm.twin.gain": [0.9, 1]}, "rivals": {"weak": {"axes.elbow.twin.gain": 0.5}}},
            "would overwrite it",
        ),
    ],
)
def test_a_wrong_study_is_refused(tmp_path, keys, fragment):
    with pytest.raises(FileError, match=fragment):
        arm_study(tmp_path, **keys)


def test_a_change_to_a_group_reaches_every_member(tmp_path):
    twins = arm_study(tmp_path, set={"axes.arm.twin.coulomb_friction": "0.3 N*m"}).graph.rig.twins
    assert [twin.coulomb_friction for twin in twins.values()] == [0.3, 0.3]


def test_the_members_of_a_group_draw_independently(tmp_path):
    envelope = arm_study(tmp_path, posterior=[{"file": POSTERIOR, "axis": "arm"}]).envelope
    values = envelope.draw(np.random.default_rng(0), 4000)[1].values
    shoulder, elbow = (values[:, envelope.keys.index(f"axes.{axis}.twin.inertia")] for axis in ("shoulder", "elbow"))
    assert abs(np.corrcoef(shoulder, elbow)[0, 1]) < 0.06 and elbow.std() == pytest.approx(shoulder.std(), rel=0.1)


def test_a_check_on_a_posteriors_band_does_not_prevent_sampling_it(tmp_path):
    rig = {"plant": None, "groups": {}, "axes": {"wheel": DRIVE | {"node": 1, "twin": {"posterior": POSTERIOR}}}}
    checks = [{"name": "twin", "follows_twin": "wheel.velocity", "band": "posterior"}]
    checks += [{"name": "slow", "always": "wheel.velocity < 5 rad/s"}]
    policy = {"kind": "profile", "axis": "wheel", "command": "velocity", "step": {"to": "2 rad/s"}}
    path = write_arm(tmp_path, rig, {"policy": policy, "inputs": {}, "faults": [], "checks": checks}, envelope={})
    rig_file = tmp_path / "arm.rig.yaml"
    rig_file.write_text(rig_file.read_text().replace('"plant": null,', ""))
    assert "axes.wheel.twin.inertia" in load_study(path).envelope.keys


@pytest.mark.slow
def test_a_posterior_that_a_twin_names_is_sampled_and_recorded(tmp_path):
    elbow = DRIVE | {"node": 2, "twin": {"posterior": POSTERIOR}}
    lines, rig = [], {"axes": {"shoulder": DRIVE | {"node": 1}, "elbow": elbow}}
    study = arm_study(tmp_path, rig=rig, posterior={"file": POSTERIOR, "axis": "shoulder"})
    mapped = make_map(study, tmp_path / "map", progress=lines.append)
    assert list(mapped.envelope.posteriors) == ["shoulder", "elbow"] and mapped.coverage.population == "posterior"
    assert mapped.envelope.variables["axes.elbow.twin.inertia"].distribution == "posterior"
    assert "one at a time" not in "".join(lines) and " left: " in lines[-1]
    assert mapped.episode_count < 12 * 64 and mapped.coverage.sample_count == 64


@pytest.mark.parametrize(
    ("keys", "sizes"),
    [
        ({"effort": {}}, (4096, 11, 7, 33)),
        ({"effort": {"draws": 64}}, (64, 9, 6, 5)),
        ({"effort": {"draws": 64, "coverage": 100, "grid": 65}}, (100, 9, 6, 65)),
        ({"effort": {"draws": 64}, "accept": {"violation_probability": 0.1, "coverage": 0.99}}, (4096, 9, 6, 5)),
    ],
)
def test_the_stages_follow_the_effort_unless_they_have_a_size_or_a_bound(tmp_path, keys, sizes):
    with WorkerPool() as pool:
        sampler = Sampler(arm_study(tmp_path, VARIABLES, **keys), pool)
        sampler.is_random, found = False, StageSizes(sampler)
        assert (found.coverage_samples, found.sweep_points, found.corner_variables, found.grid_nodes) == sizes


@pytest.mark.slow
def test_tuning_finds_the_least_torque_that_still_lifts_the_arm(tmp_path):
    parameters = {"policy.action.scale": ["0.2 rad", "2 rad"], "policy.action.kp": ["10 N*m/rad", "60 N*m/rad"]}
    tune = {"parameters": parameters, "draws": 16, "tail": 0.2, "population": 6, "generations": 5, "seeds": 1}
    lines, tune = [], tune | {"evaluation": 64, "ablation": "none", "reserves": {"raised": "0.01 rad"}}
    tuning = tune_policy(arm_study(tmp_path, tune=tune), tmp_path / "out", progress=lines.append)
    tuned, untuned = tuning.evaluation["tuned"], tuning.evaluation["untuned"]
    assert tuning.passed and tuning.objective.name == "peak_torque" and tuned.tail_objective < untuned.tail_objective
    assert lines[0].split()[3] == lines[-1].split()[0] == str(tuning.episode_count)
    scenario, rig = tmp_path / "out" / tuning.scenario_file, tmp_path / "arm.rig.yaml"
    assert twinrig("run", scenario, "--rig", rig, "--as", "sim", "--runs", tmp_path / "runs").exit_code == 0


HOLD = """import twinrig

@twinrig.policy(
    parameters={"kp": "N*m/rad"},
    reads={"q": ("rad", 2), "speed": ("rad/s", 2)},
    writes={"torque": ("N*m", 2)},
    connect={"q": "arm.seen.position", "speed": "arm.seen.velocity", "torque": "arm.command.torque"},
)
def hold(inputs, outputs, gains, state, clock):
    for joint in range(2):
        outputs.torque[joint] = gains.kp * (0.6 - inputs.q[joint]) - inputs.speed[joint]
"""


@pytest.mark.slow
def test_a_compiled_policy_with_array_ports_is_tuned_in_batches(tmp_path):
    (tmp_path / "hold.py").write_text(HOLD)
    scenario = {"policy": {"kind": "./hold.py:hold", "kp": "30 N*m/rad"}, "inputs": {}}
    tune = {"parameters": {"policy.kp": ["2 N*m/rad", "40 N*m/rad"]}, "reserves": {"raised": "0.02 rad"}}
    tune |= {"draws": 16, "tail": 0.2, "population": 5, "generations": 3, "seeds": 1, "evaluation": 64}
    tuning = tune_policy(arm_study(tmp_path, scenario=scenario, tune=tune | {"ablation": "none"}), tmp_path / "out")
    assert tuning.passed and 5 < tuning.parameters["policy.kp"].value < 30
    assert "one at a time" not in "".join(tuning.notes)


@pytest.mark.slow
def test_a_cluster_needs_none_of_the_robots_files(tmp_path):
    from distributed import LocalCluster

    job, values = arm_study(tmp_path).job, np.linspace(0.4, 1, 10)[:, None]
    with WorkerPool() as pool:
        local = pool.run(job, values, np.arange(10.0))
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(n_workers=1, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options)
    with cluster, WorkerPool(scheduler=cluster.scheduler_address) as pool:
        pool.simulator(job)
        assert any(name.endswith("links.xml") for name in job.files)
        for name in ("arm.xml", "links.xml", "lift.onnx"):
            (tmp_path / name).unlink()
        remote = pool.run(job, values, np.arange(10.0))
    assert all(np.array_equal(remote[name], column) for name, column in local.items())


@pytest.mark.slow
def test_a_sweep_of_a_group_key_finds_the_boundary_and_estimates_its_time(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "FIRST_LINE_AFTER_S", 0.0)
    monkeypatch.chdir(
        write_arm(tmp_path, scenario={"checks": [{"name": "up", "finally": "elbow.position > 0.7 rad"}]}).parent
    )
    ends = ("0 N*m", "8 N*m", "--tolerance", "0.5 N*m", "--rig", "arm.rig.yaml", "--as", "sim", "--json")
    result = twinrig("sweep", f"{SCENARIO['name']}.scenario.yaml", "axes.arm.twin.coulomb_friction", *ends)
    found = json.loads(result.stdout)
    assert found["outcome"] == "boundary" and 0 < found["fails_at"] - found["passes_at"] <= 0.5
    assert "1 of about 7 runs, about" in result.stderr


def test_a_log_gets_a_line_of_progress_only_now_and_then(capfd):
    now_s = 0
    update = progress.occasional_lines(lambda: now_s)
    for now_s in range(3600):
        update(str(now_s))
    times_s = np.array(capfd.readouterr().err.split(), int)
    assert times_s[0] == 5 and np.diff(times_s).min() == 10 and np.diff(times_s).max() == 60


def test_a_candidates_delay_of_less_than_half_a_tick_is_written_as_zero(tmp_path):
    study = arm_study(tmp_path, {"faults[delay].delay": ["0 ms", "30 ms"]})
    assert runnable_values(study, np.array([[2e-17], [0.01]])).tolist() == [[0.0], [0.01]]
