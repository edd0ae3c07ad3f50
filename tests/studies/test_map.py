"""`twinrig map`, end to end."""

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
from twinrig.record.analyses.map import MapDocument
from twinrig.report.rendering import write_page
from twinrig.studies.map.build import make_map
from twinrig.studies.summary import describe_map
from twinrig.util.documents import read_stored, write_stored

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


def reproducible_part(content):
    return {
        key: value for key, value in content.items() if key not in ("created", "resumed", "path", "report", "plane")
    }


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("map")
    return folder, make_map(studies.study(folder, **FULL), folder / "out")


def test_every_policy_is_assessed_on_the_same_samples(mapped):
    folder, result = mapped
    assert {name: policy.accepted for name, policy in result.policies.items()} == {
        "policy": True,
        "baseline": False,
        "nominal": False,
    }
    assert result.policies["baseline"].outcomes["done_wastefully"] == 512
    assert result.policies["nominal"].violation_probability.low > 0.9
    assert result.against_baseline.beats
    table = parquet.read_table(folder / "out" / "episodes.parquet").to_pydict()
    columns = {name: np.array(values) for name, values in table.items()}
    assert len(columns["id"]) == result.episode_count
    ours, theirs = ((columns["stage"] == "plain") & (columns["policy"] == name) for name in ("policy", "baseline"))
    assert np.array_equal(columns["world.friction"][ours], columns["world.friction"][theirs])
    exact = studies.clearance(columns["world.friction"][ours], columns["world.latency"][ours])
    assert columns["margin"][ours] == pytest.approx(exact, abs=1e-4)


def test_the_risk_is_attributed_to_variables_cells_and_families(mapped):
    result = mapped[1]
    assert [sweep.key for sweep in result.sensitivity] == ["world.friction", "world.latency"]
    riskiest = max(result.cells.cells, key=lambda cell: cell.violations or 0).bounds
    assert riskiest["world.friction"][0] is None and riskiest["world.latency"][1] is None
    assert result.families["dynamics"].risk_share > result.families["actuation"].risk_share > 0
    assert not result.families["observation"].covered


def test_candidates_distinguish_the_models_and_run_as_predicted(mapped):
    folder, result = mapped
    assert result.candidates[0].disagree
    for candidate in result.candidates[:2]:
        run = twinrig.run(folder / "out" / candidate.file, runs=folder / "runs")
        assert run.result["scenario"] == candidate.name
        assert run.result["checks"][0]["margin"] == pytest.approx(candidate.margins["given"])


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
    serial = make_map(studies.study(tmp_path, **FULL), tmp_path / "out", workers=1)
    assert reproducible_part(serial.to_json()) == reproducible_part(mapped[1].to_json())


def test_a_policy_that_never_arrives_is_rejected_though_it_is_safe(tmp_path):
    result = make_map(studies.study(tmp_path, set={"world.speed": "0.1 m/s", "duration": "0.2 s"}), tmp_path / "out")
    assert result.policies["policy"].outcomes["partly_done"] == 512
    assert any("useful in 0.0%" in reason for reason in result.reasons)


def test_a_file_of_format_1_opens(tmp_path):
    result = MapDocument.read(SAMPLES / "map-1.json")
    assert "0.0004 (0.00033 to 0.00047)" in describe_map(result)
    assert "Map of lab" in write_page(result, tmp_path / "map.html").read_text()


@pytest.mark.parametrize("name", ["map-1.json", "map-folder-1/map.json"])
def test_the_model_preserves_a_stored_map(name):
    assert MapDocument.read(SAMPLES / name).to_json() == read_stored(SAMPLES / name, "map")


def test_a_damaged_map_is_refused_with_the_key(tmp_path):
    content = read_stored(SAMPLES / "map-1.json", "map")
    del content["coverage"]["low"]
    with pytest.raises(twinrig.FileError, match=r"coverage\.low"):
        MapDocument.read(write_stored(tmp_path / "map.json", content))


def test_the_units_of_the_study_file_are_shown_and_not_stored(mapped, tmp_path):
    folder, result = mapped
    page = write_page(result, tmp_path / "map.html")
    assert "world.latency (ms)" in page.read_text()
    stored = read_stored(folder / "out" / "map.json", "map")
    assert "display_units" not in stored
    assert stored["envelope"]["variables"]["world.latency"]["median"] == pytest.approx(0.095, rel=1e-3)


LONG = {"effort": studies.QUICK | {"draws": 60_000}}


def finished_tasks(folder):
    return len(list(folder.glob("unfinished/*.npz")))


@pytest.mark.slow
def test_a_killed_study_resumes_to_the_same_result(tmp_path):
    path = studies.write_study(tmp_path, **LONG)
    with subprocess.Popen(command(path, "--out", tmp_path / "killed")) as process:
        wait_for(lambda: finished_tasks(tmp_path / "killed") >= 10, "some tasks are finished", 200)
        process.kill()
    next((tmp_path / "killed").glob("unfinished/*.npz")).write_bytes(b"PK truncated")
    resumed, whole = (make_map(studies.study(tmp_path, **LONG), tmp_path / name) for name in ("killed", "whole"))
    assert resumed.resumed > 2000
    assert reproducible_part(resumed.to_json()) == reproducible_part(whole.to_json())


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
            arguments = (studies.write_study(tmp_path, **LONG), "--out", tmp_path / "remote", "--json")
            processes.append(
                subprocess.Popen(command(*arguments, "--scheduler", client.scheduler.address), stdout=subprocess.PIPE)
            )
            wait_for(lambda: finished_tasks(tmp_path / "remote") >= 20, "some tasks are finished", 200)
            assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
            processes[1].kill()
            assert processes[-1].poll() is None
            remote = json.loads(processes[-1].communicate()[0])
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert reproducible_part(remote) == reproducible_part(
        make_map(studies.study(tmp_path, **LONG), tmp_path / "local").to_json()
    )
