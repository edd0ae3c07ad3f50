"""A withdrawal of authority latches, alerts a person, and lasts until a person restores authority."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading

import numpy as np
import pytest
from typer.testing import CliRunner

from support.authority import ASSET, pilot, reasons_refused
from support.lab import LOOSE_TIMING, ODRIVE, assignments
from support.waiting import wait_for
from twinrig.analysis.run import open_run
from twinrig.cli import app
from twinrig.ledger.store import Ledger
from twinrig.util.state_dir import state_path

SIM = {"rig": "sim", "form": "sim"}
SIGN_OFF = ("--by", "test lead", "--reason", "the coupling was tightened")


def authority(lab, *arguments):
    result = CliRunner().invoke(app, ["authority", *arguments, "--runs", str(lab.runs), "--json"])
    return result.exit_code, json.loads(result.stdout)


def level(lab):
    return authority(lab, "status")[1]["assets"][0]["level"]


def test_a_withdrawal_applies_to_later_runs_until_a_person_restores_authority(lab):
    scenario = pilot(lab)
    live = lab.start(scenario, **SIM | {"rig": lab.rig("sim", {"actions": {}})}).until(0.5)
    tracker = threading.Thread(target=live.session.raise_event, args=["new_residual_mode"])
    tracker.start()
    tracker.join()
    run = live.wait()
    assert np.array_equal(run["authority.level"] == 0, run["time"] > 0.5)
    assert (run.verdict, run.result["final"]["wheel.command.velocity"]) == ("fail", 0)
    assert any("NOBODY WAS ALERTED" in note for note in run.result["notes"])

    later = lab.run(scenario, **SIM)
    assert (later.verdict, reasons_refused(later)) == ("invalid", {"withdrawn"})
    assert not later["wheel.sent.velocity"].any()
    assert lab.run(pilot(lab, manifest={"asset_id": "cart-8"}), **SIM).verdict == "pass"
    assert authority(lab, "status", ASSET)[0] == 1
    for refused in (
        ("restore", ASSET),
        ("restore", *SIGN_OFF),
        ("restore", "cart-9", *SIGN_OFF),
        ("restore", ASSET, *SIGN_OFF[:2]),
    ):
        assert authority(lab, *refused)[0] == 2
    assert level(lab) == "withdrawn"

    assert authority(lab, "restore", ASSET, *SIGN_OFF)[0] == 0
    assert lab.run(scenario, **SIM).verdict == "pass"
    assert authority(lab, "withdraw", ASSET, *SIGN_OFF)[0] == 0
    assert lab.run(scenario, **SIM).verdict == "invalid"


def test_a_reduction_lowers_the_ceiling_now_and_later(lab):
    grant = {"reduce_on": ["new_residual_mode"], "reduced_speed_mps": 0.3}
    live = lab.start(pilot(lab, grant), **SIM).until(0.5)
    assert live.session.raise_event("new_residual_mode")
    assert not live.session.raise_event("posterior_outside_acceptance")
    assert [withdrawal["level"] for withdrawal in live.wait().result["authority"]["withdrawals"]] == ["reduced"]
    later = lab.run(pilot(lab, grant), **SIM)
    assert 11.5 < later["wheel.sent.velocity"].max() <= 12
    assert level(lab) == "reduced"


@pytest.mark.parametrize("has_ended", [False, True])
def test_an_event_that_is_too_late_for_the_tick_still_withdraws(lab, has_ended):
    live = lab.start(pilot(lab, duration="0.3 s"), **SIM)
    live.wait() if has_ended else live.session.advance()
    live.session.raise_event("new_residual_mode")
    assert live.wait().verdict == ("pass" if has_ended else "fail")
    assert level(lab) == "withdrawn"


@pytest.mark.parametrize(("command", "verdict"), [("touch alerted", "fail"), ("false", "aborted")])
def test_the_rigs_alert_command_is_executed(lab, command, verdict):
    rig = lab.rig("sim", {"actions.alert": {"command": command}})
    assert lab.run(pilot(lab), rig, None).verdict == "blocked"
    live = lab.start(pilot(lab), rig, None, arm=True).until(0.1)
    live.session.raise_event("new_residual_mode")
    run = live.wait()
    assert run.verdict == verdict
    assert (
        run.result["authority"]["withdrawals"][0]["alerted"] == (lab.folder / "alerted").exists() == (verdict == "fail")
    )
    assert level(lab) == "withdrawn"


def test_a_ledger_that_cannot_be_written_blocks_only_a_run_under_authority(lab):
    (lab.runs / "ledger.sqlite").mkdir(parents=True)
    blocked = lab.run(pilot(lab))
    assert (blocked.verdict, blocked.frames.num_rows) == ("blocked", 0)
    plain = lab.run(lab.scenario(duration="0.3 s"), **SIM)
    assert plain.verdict == "pass"
    assert any("NOT in the ledger" in note for note in plain.result["notes"])


def test_deleting_a_withdrawal_does_not_restore_authority(lab):
    scenario = pilot(lab, duration="0.1 s")
    lab.run(scenario, **SIM)
    authority(lab, "withdraw", *SIGN_OFF)
    with contextlib.closing(sqlite3.connect(lab.runs / "ledger.sqlite")) as database:
        database.executescript("DROP TRIGGER no_delete; DELETE FROM entries WHERE kind = 'withdrawal'")
    assert lab.run(scenario, **SIM).verdict == "blocked"


def test_every_run_is_recorded_once_a_ledger_exists(lab):
    with Ledger(lab.runs / "ledger.sqlite") as ledger:
        ledger.create()
        run = lab.run(lab.scenario(duration="0.1 s"), **SIM)
        assert [entry.kind for entry in ledger.entries(subject=run.path.name)] == ["start", "run"]


@pytest.mark.slow
@pytest.mark.realtime
def test_a_person_withdraws_authority_from_a_run_that_is_under_way(lab):
    live = lab.start(pilot(lab, duration="60 s"), ODRIVE, None, LOOSE_TIMING).until(0.5)
    assert authority(lab, "withdraw", *SIGN_OFF)[0] == 0
    assert live.wait_for("authority.level == 0 and abs(wheel.velocity) < 1 rad/s", 20) is not None
    live.finish()
    assert "withdrawn" in reasons_refused(live.wait())


@pytest.mark.slow
@pytest.mark.realtime
def test_the_engine_records_the_withdrawal_if_the_supervisor_dies(lab):
    effect = {"name": "back", "when": "time > 0 s", "postcondition": "wheel.position < -9 rad", "within": "1 s"}
    scenario = pilot(lab, duration="30 s", effects=[effect])
    script = (
        "from twinrig.runner.authority_service import AuthorityService; from twinrig.cli import main\n"
        "AuthorityService._withdraw = lambda *_: print('latched', flush=True)\n"  # as if it died just then
        "main()"
    )
    changes = [argument for change in assignments(LOOSE_TIMING) for argument in ("--set", change)]
    arguments = [sys.executable, "-c", script, "run", scenario, "--rig", ODRIVE, "--runs", lab.runs, *changes]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as supervisor:
        assert supervisor.stdout.readline() == "latched\n"
        os.kill(supervisor.pid, signal.SIGKILL)
    with Ledger(lab.runs / "ledger.sqlite") as ledger:
        (entry,) = wait_for(lambda: ledger.entries("run"), "the run is in the ledger")
    assert level(lab) == "withdrawn"
    assert open_run(lab.runs / entry.subject).result["stop"]["confirmed"]


def test_a_withdrawal_applies_in_every_runs_folder_and_every_copy_of_the_ledger(lab):
    scenario, first = pilot(lab), lab.runs
    assert lab.run(scenario, **SIM).verdict == "pass"
    copy = shutil.copytree(first, lab.folder / "copy")
    assert authority(lab, "withdraw", ASSET, *SIGN_OFF)[0] == 0
    for folder in (copy, lab.folder / "new"):
        lab.runs = folder
        assert (reasons_refused(lab.run(scenario, **SIM)), level(lab)) == ({"withdrawn"}, "withdrawn")
    assert authority(lab, "restore", ASSET, *SIGN_OFF)[0] == 0
    assert lab.run(scenario, **SIM).verdict == "pass"
    lab.runs = first  # its ledger has not seen the restoration
    assert level(lab) == "withdrawn"


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"format": 1, "asset_id": ASSET, "withdrawal": {"level": "reduced", "id": "5a", "time": ""}}, "reduced"),
        ({"format": 2}, "withdrawn"),
    ],
)
def test_a_stored_withdrawal_is_read_and_an_unknown_format_counts_as_withdrawn(lab, stored, expected):
    assert lab.run(pilot(lab), **SIM).verdict == "pass"
    state_path(f"asset {ASSET}", ".5a.withdrawal").write_text(json.dumps(stored))
    assert level(lab) == expected
