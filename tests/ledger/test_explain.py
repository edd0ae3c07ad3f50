"""`twinrig explain`. The ledger is first copied away from its runs, so that it is the only source."""

import json
import shutil

import pytest

from support.cli import twinrig
from support.lab import SAMPLES
from twinrig.config.registry import find_file
from twinrig.evidence.ledger.explaining import actions, explain_action
from twinrig.ledger.append import ledger_of
from twinrig.ledger.store import Ledger

STORED = SAMPLES / "ledger-format-1.sqlite"
SECTIONS = [
    "intent",
    "identity",
    "world state",
    "context",
    "reasoning",
    "authority",
    "action",
    "evidence",
    "outcome",
    "release or recovery",
]


@pytest.fixture
def stored(tmp_path):
    shutil.copy(STORED, ledger_of(tmp_path))
    return tmp_path


def ledger_without_runs(lab):
    (folder := lab.folder / "alone").mkdir()
    return Ledger(shutil.copy(ledger_of(lab.runs), folder))


def run_with_lost_stop_command(lab):
    faults = [{"kind": "blackout", "axis": "wheel", "direction": "command", "start": "1.9 s", "duration": "90 ms"}]
    effect = {"postcondition": "abs(wheel.velocity) <= 1 rad/s", "within": "40 ms"}
    changes = {"faults": faults, "duration": "3 s"} | {f"effects[0].{key}": value for key, value in effect.items()}
    return lab.run(find_file("scenario", "crossing-pilot"), changes=changes)


@pytest.mark.slow
def test_the_sections_agree_with_the_record_of_that_tick(lab):
    run = lab.run(find_file("scenario", "crossing-pilot"))
    with ledger_without_runs(lab) as ledger:
        (action,) = actions(ledger, run.path.name)
        found = explain_action(ledger, action)
    objects = found["objects"]
    (row,) = (run["time"] == objects["action"]["time_s"]).nonzero()[0]
    assert list(objects) == SECTIONS and found["missing"] == [] and found["source"] == "emulated"
    assert "dock crossings" in objects["intent"]["intended_use"]
    assert objects["world state"]["speed_mps"] == pytest.approx(run["world.speed"][row], abs=0.01)
    assert objects["reasoning"]["proposed"] == {"wheel.velocity": run["wheel.proposed.velocity"][row]}
    assert objects["authority"]["granted"] and objects["authority"]["maximum_speed_mps"] == 1.2
    assert abs(objects["evidence"]["readback"]["wheel.velocity"]) <= 1 and found["outcome"] == "confirmed"


@pytest.mark.slow
def test_a_lost_stop_is_traced_through_retry_withdrawal_and_restoration(lab):
    run_with_lost_stop_command(lab)
    with Ledger(ledger_of(lab.runs)) as ledger:
        assert explain_action(ledger, "stop-1.1")["objects"]["release or recovery"]["restored"] is False
    twinrig("authority", "restore", "demo-robot-1", "--by", "test lead", "--reason", "new cable", "--runs", lab.runs)
    with ledger_without_runs(lab) as ledger:
        first, retry = explain_action(ledger, "stop-1.1"), explain_action(ledger, "stop-1.2")
    recovery = json.dumps(first["objects"]["release or recovery"])
    assert first["outcome"] == "unknown"
    assert all(words in recovery for words in ("attempt_2", "unknown_outcome", "new cable"))
    assert "REFUSED" in retry["why"] and "withdrawn" in retry["why"] and "retry" in retry["why"]


@pytest.mark.slow
def test_an_action_without_authority_has_an_incomplete_explanation(lab):
    twinrig("ledger", "init", "--runs", lab.runs)
    effect = {"name": "go", "when": "time > 0.1 s", "postcondition": "wheel.velocity > 10 rad/s", "within": "0.5 s"}
    lab.run(lab.scenario(effects=[effect]))
    done = twinrig("explain", "go-1.1", "--runs", lab.runs, "--json")
    assert done.exit_code == 1 and "authority" in json.loads(done.stdout)["missing"]


def test_a_ledger_of_format_1_can_still_be_explained(stored):
    assert "/stop-1.2 " in twinrig("explain", "--runs", stored).stdout
    done = twinrig("explain", "stop-1.1", "--runs", stored)
    assert done.exit_code == 0 and done.stdout.splitlines()[0].endswith("/stop-1.1: unknown (emulated)")
    assert all(f"{number} {name} " in done.stdout for number, name in enumerate(SECTIONS, 1))


def test_a_damaged_ledger_is_reported(stored):
    ledger_of(stored).write_bytes(STORED.read_bytes().replace(b'"outcome":"unknown"', b'"outcome":"UNKNOWN"'))
    done = twinrig("explain", "stop-1.1", "--runs", stored)
    assert done.exit_code == 1 and "THE LEDGER IS DAMAGED: entry" in done.stdout


def test_an_ambiguous_or_unknown_action_is_refused(stored):
    with Ledger(ledger_of(stored)) as ledger:
        ledger.append("action", "other/stop-1.1", {})
    for action, cause in (("stop-1.1", "2 actions end in"), ("op-1.2", "no action op-1.2")):
        refused = twinrig("explain", action, "--runs", stored)
        assert refused.exit_code == 2 and cause in refused.stderr and "other/stop-1.1" in refused.stderr
