"""`twinrig map`, as a whole."""

import json
import subprocess
import sys

import numpy as np
import pytest
from pyarrow import parquet

import twinrig
from support import studies
from support.lab import SAMPLES
from support.waiting import wait_for
from twinrig.report.rendering import write_page
from twinrig.studies.map.build import make_map
from twinrig.studies.map.summary import describe_map
from twinrig.util.documents import read_stored

TIMID = {"kind": "braking", "assumed_friction": 0.1, "assumed_latency": "0.3 s", "margin": "0 m"}
RECKLESS = {"kind": "braking", "assumed_friction": 0.6, "assumed_latency": "50 ms", "margin": "0.05 m"}
FULL = {
    "baseline": TIMID,
    "policies": {"nominal": RECKLESS},
    "rivals": {"faster": {"world.speed": "4 m/s"}},
    "usefulness": {"well": "world.clearance < 2 m"},
    "metrics": {"gap": {"of": "world.clearance"}},
    "objective": "gap",
}


def command(*arguments):
    return [sys.executable, "-m", "twinrig", "map", *map(str, arguments)]


def lasting(found):
    return {key: value for key, value in found.items() if key not in ("created", "resumed", "path", "report", "plane")}


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("map")
    return folder, make_map(studies.study(folder, **FULL), folder / "out")


def test_safety_and_usefulness_stand_beside_the_baseline_on_the_same_draws(mapped):
    folder, found = mapped
    assert {name: policy["accepted"] for name, policy in found["policies"].items()} == {
        "policy": True,
        "baseline": False,
        "nominal": False,
    }
    assert found["policies"]["baseline"]["outcomes"]["done_wastefully"] == 512
    assert found["policies"]["nominal"]["violation_probability"]["low"] > 0.9
    assert found["against_baseline"]["beats"]
    table = parquet.read_table(folder / "out" / "episodes.parquet").to_pydict()
    columns = {name: np.array(values) for name, values in table.items()}
    assert len(columns["id"]) == found["rollouts"]
    ours, theirs = ((columns["stage"] == "plain") & (columns["policy"] == name) for name in ("policy", "baseline"))
    assert np.array_equal(columns["world.friction"][ours], columns["world.friction"][theirs])
    exact = studies.clearance(columns["world.friction"][ours], columns["world.latency"][ours])
    assert columns["margin"][ours] == pytest.approx(exact, abs=1e-4)


def test_the_risk_is_placed(mapped):
    found = mapped[1]
    assert [row["key"] for row in found["sensitivity"]] == ["world.friction", "world.latency"]
    riskiest = max(found["cells"]["cells"], key=lambda cell: cell["violations"] or 0)["bounds"]
    assert riskiest["world.friction"][0] is None and riskiest["world.latency"][1] is None
    assert found["families"]["dynamics"]["risk_share"] > found["families"]["actuation"]["risk_share"] > 0
    assert not found["families"]["observation"]["covered"]


def test_candidates_tell_the_rivals_apart_and_run_as_predicted(mapped):
    folder, found = mapped
    assert found["candidates"][0]["disagree"]
    for candidate in found["candidates"][:2]:
        run = twinrig.run(folder / "out" / candidate["file"], runs=folder / "runs")
        assert run.result["scenario"] == candidate["name"]
        assert run.result["checks"][0]["margin"] == pytest.approx(candidate["margins"]["given"])


@pytest.mark.slow
def test_any_episode_is_replayed_as_a_run(mapped):
    folder, _ = mapped
    rows = parquet.read_table(folder / "out" / "episodes.parquet").to_pylist()
    row = next(row for row in rows if row["policy"] == "nominal" and row["violated"])
    arguments = (
        folder / "lab.study.yaml",
        "--out",
        folder / "out",
        "--runs",
        folder / "runs",
        "--json",
        "--replay",
        row["id"],
    )
    done = subprocess.run(command(*arguments), capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["checks"][0]["margin"] == pytest.approx(row["margin"])
    done = subprocess.run(command(*arguments, "--set", "policies.nominal.margin=1 m"), capture_output=True, text=True)
    assert done.returncode == 2 and "has changed" in done.stderr


@pytest.mark.slow
def test_the_number_of_workers_changes_nothing(mapped, tmp_path):
    assert lasting(make_map(studies.study(tmp_path, **FULL), tmp_path / "out", workers=1)) == lasting(mapped[1])


def test_a_policy_that_never_arrives_is_rejected_though_it_is_safe(tmp_path):
    found = make_map(studies.study(tmp_path, set={"world.speed": "0.1 m/s", "duration": "0.2 s"}), tmp_path / "out")
    assert found["policies"]["policy"]["outcomes"]["partly_done"] == 512
    assert any("useful in 0.0%" in reason for reason in found["reasons"])


def test_the_first_format_still_opens(tmp_path):
    found = read_stored(SAMPLES / "map-1.json", "map")
    assert "0.0004 (0.00033 to 0.00047)" in describe_map(found)
    assert "Map of lab" in write_page(found, tmp_path / "map.html").read_text()


LONG = {"effort": studies.QUICK | {"draws": 60_000}}


def finished_tasks(folder):
    return len(list(folder.glob("unfinished/*.npz")))


@pytest.mark.slow
def test_a_killed_study_resumes_to_the_same_result(tmp_path):
    path = studies.write_study(tmp_path, **LONG)
    with subprocess.Popen(command(path, "--out", tmp_path / "cut")) as victim:
        wait_for(lambda: finished_tasks(tmp_path / "cut") >= 10, "some tasks are finished", 200)
        victim.kill()
    next((tmp_path / "cut").glob("unfinished/*.npz")).write_bytes(b"PK cut short")
    resumed, whole = (make_map(studies.study(tmp_path, **LONG), tmp_path / name) for name in ("cut", "whole"))
    assert resumed["resumed"] > 2000
    assert lasting(resumed) == lasting(whole)


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_local_result(tmp_path):
    from distributed import Client

    dask, address_file = [sys.executable, "-m", "dask"], tmp_path / "scheduler.json"
    options = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        address_file,
    ]
    processes = [subprocess.Popen([*dask, "scheduler", "--port", "0", *options], stderr=subprocess.DEVNULL)]
    try:
        for _ in range(2):
            worker = [*dask, "worker", "--nthreads", "1", "--no-nanny", *options]
            processes.append(subprocess.Popen(worker, stderr=subprocess.DEVNULL))
        with Client(scheduler_file=address_file, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            arguments = (studies.write_study(tmp_path, **LONG), "--out", tmp_path / "far", "--json")
            processes.append(
                subprocess.Popen(command(*arguments, "--scheduler", client.scheduler.address), stdout=subprocess.PIPE)
            )
            wait_for(lambda: finished_tasks(tmp_path / "far") >= 20, "some tasks are finished", 200)
            assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
            processes[1].kill()
            assert processes[-1].poll() is None
            remote = json.loads(processes[-1].communicate()[0])
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert lasting(remote) == lasting(make_map(studies.study(tmp_path, **LONG), tmp_path / "near"))
