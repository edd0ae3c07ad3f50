"""Tracking during a run, on an emulated drive whose motor has effects that the twin does not model."""

import json
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from support.changes import calibrated
from support.lab import LOOSE_TIMING, ODRIVE, Lab, assignments
from twinrig.analysis.run import open_run
from twinrig.calibration.loaders import read_recordings
from twinrig.calibration.predictor import load_calibrated_twin
from twinrig.calibration.tracking import online
from twinrig.calibration.tracking.tracker import Tracker, track
from twinrig.cli import app
from twinrig.record.events import AuthorityWithdrawn

TWIN = """
version: 1
name: wheel
model: {velocity_gain: 0.025 N*m*s/rad, velocity_integrator_gain: 0.05 N*m/rad, delay: 2 ms}
priors:
  inertia: [2e-4 kg*m^2, 1e-3 kg*m^2]
  viscous_friction: [0 N*m*s/rad, 1e-3 N*m*s/rad]
  coulomb_friction: [0 N*m, 0.04 N*m]
rivals: {}
"""
FLEXIBLE = {"inertia": "2.3e-4 kg*m^2", "load_inertia": "2.3e-4 kg*m^2", "stiffness": "0.2 N*m/rad"}
FLEXIBLE = {f"axes.wheel.emulator.{key}": value for key, value in FLEXIBLE.items()}


def prbs_scenario(lab, duration="2.5 s"):
    prbs = {"amplitude": "5 rad/s", "bit": "0.15 s"}
    return lab.scenario(
        duration=duration, policy={"kind": "profile", "axis": "wheel", "command": "velocity", "prbs": prbs}
    )


def settings(changes):
    return [word for assignment in assignments(changes) for word in ("--set", assignment)]


def command(lab, posterior, *arguments):
    result = CliRunner().invoke(app, ["track", *map(str, (posterior, "--runs", lab.runs, "--json", *arguments))])
    return result.exit_code, json.loads(result.stdout)


@pytest.fixture(scope="module")
def posterior(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TWINRIG_STATE", str(tmp_path_factory.mktemp("state")))
        lab = Lab(tmp_path_factory.mktemp("fitted"))
        return calibrated(lab.folder, TWIN, [lab.run("commissioning").path])


@pytest.mark.parametrize(("changes", "code"), [({}, 0), (FLEXIBLE, 1)])
def test_a_scenario_alarms_only_with_a_flexible_load(lab, posterior, changes, code):
    options = ["--rig", ODRIVE, "--as", "lockstep", *settings(changes)]
    exit_code, document = command(lab, posterior, "--scenario", prbs_scenario(lab), *options)
    assert (exit_code, bool(document["alarms"])) == (code, bool(changes))
    assert (document["source"], document["run"]["verdict"]) == ("emulated", "pass")


@pytest.mark.slow
def test_incremental_tracking_matches_tracking_of_the_finished_run(lab, posterior):
    run, twin = lab.run(prbs_scenario(lab), changes=FLEXIBLE), load_calibrated_twin(posterior)
    whole = track(Tracker(twin), read_recordings([run.path], twin.reading, twin.model))
    growing = shutil.copytree(run.path, lab.folder / run.path.name)
    table, alarms = run.record.signal_table, []
    content = b"".join([table.schema.serialize(), *(batch.serialize() for batch in table.to_batches(37))])
    online_tracker = online.OnlineTracker(Tracker(twin), twin.reading, growing, alarms.append)
    for end in range(0, len(content) + 30011, 30011):
        (growing / "signals.arrows").write_bytes(content[:end])
        online_tracker.poll()
    incremental = online_tracker.document()
    assert incremental.traces.time_s == whole.traces.time_s
    assert incremental.statistic == pytest.approx(whole.statistic, rel=0.02)
    assert [alarm.time_s for alarm in alarms] == pytest.approx([alarm.time_s for alarm in whole.alarms])
    assert alarms


@pytest.mark.slow
def test_a_blocked_run_is_not_reported_as_healthy(lab, posterior):
    rig = lab.rig(changes={"links.can0.channel": str(lab.folder / "no-port")})
    code, document = command(lab, posterior, "--scenario", prbs_scenario(lab), "--rig", rig)
    assert (code, document["run"]["verdict"]) == (4, "blocked")
    assert "alarms" not in document


def test_a_tracker_that_fails_stops_the_run(lab, posterior, monkeypatch):
    monkeypatch.setattr(Tracker, "process", lambda *_: 1 / 0)
    code, _ = command(lab, posterior, "--scenario", prbs_scenario(lab, "20 s"), "--rig", ODRIVE, "--as", "lockstep")
    run = open_run(next(lab.runs.glob("*/run.json")))
    assert (code, run.verdict, run.result["stop"]["confirmed"]) == (5, "aborted", True)
    assert "the tracker failed" in run.reasons[0]
    assert run["time"][-1] < 10


@pytest.mark.slow
def test_a_friction_step_in_a_closed_loop_is_drift(lab, posterior):
    live, twin = lab.start(prbs_scenario(lab, "6 s")).until(2.1), load_calibrated_twin(posterior)
    live.override("motor:coulomb_friction", 0.03)
    live.override("motor:breakaway_friction", 1.3 * 0.03)
    result = track(Tracker(twin), read_recordings([live.wait().path], twin.reading, twin.model))
    medians = {name: parameter.median for name, parameter in result.parameters.items()}
    assert result.alarms == []
    assert "coulomb_friction" in result.drifted
    # This excitation has a single speed, so only the total friction is identifiable.
    assert medians["coulomb_friction"] + 5 * medians["viscous_friction"] == pytest.approx(0.03 + 5 * 2.5e-4, rel=0.1)


@pytest.mark.slow
def test_an_alarm_withdraws_authority(lab, posterior):
    jammed = settings({"axes.wheel.emulator.coulomb_friction": "0.2 N*m"})  # far beyond the prior
    code, document = command(
        lab, posterior, "--scenario", "crossing-pilot", "--rig", ODRIVE, "--as", "lockstep", *jammed
    )
    withdrawals = open_run(document["run"]["path"]).record.events_of(AuthorityWithdrawn)
    assert code >= 1
    assert "new_residual_mode" in [withdrawal.event for withdrawal in withdrawals]


@pytest.mark.slow
@pytest.mark.realtime
def test_another_process_follows_the_next_run(lab, posterior):
    lab.runs.mkdir()
    arguments = [sys.executable, "-m", "twinrig", "track", posterior, "--follow", lab.runs, "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Waiting" in process.stderr.readline()
            run = lab.run(prbs_scenario(lab, "4 s"), form="emulated", changes=FLEXIBLE | LOOSE_TIMING)
            output, errors = process.communicate(timeout=100)
        finally:
            process.kill()
    assert process.returncode == 1, errors
    assert "ALARM new_residual_mode" in errors
    assert json.loads(output)["data"][0]["name"] == run.path.name
