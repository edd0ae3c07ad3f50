"""Why an action was allowed. The ledger is moved away from its runs first, so it must say it alone."""

import json
import shutil

import pytest

from support.cli import twinrig
from support.lab import SAMPLES
from twinrig.config.registry import find_file
from twinrig.ledger.append import ledger_of
from twinrig.ledger.explain import actions, explain_action
from twinrig.ledger.store import Ledger

STORED = SAMPLES / "ledger-format-1.sqlite"
TEN = [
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


def alone(lab):
    (folder := lab.folder / "alone").mkdir()
    return Ledger(shutil.copy(ledger_of(lab.runs), folder))


def lose_the_stop(lab):
    faults = [{"kind": "blackout", "axis": "wheel", "direction": "command", "start": "1.9 s", "duration": "90 ms"}]
    effect = {"postcondition": "abs(wheel.velocity) <= 1 rad/s", "within": "40 ms"}
    changes = {"faults": faults, "duration": "3 s"} | {f"effects[0].{key}": value for key, value in effect.items()}
    return lab.run(find_file("scenario", "crossing-pilot"), changes=changes)


@pytest.mark.slow
def test_the_ten_objects_agree_with_the_record_of_that_tick(lab):
    run = lab.run(find_file("scenario", "crossing-pilot"))
    with alone(lab) as ledger:
        (action,) = actions(ledger, run.path.name)
        found = explain_action(ledger, action)
    objects = found["objects"]
    (row,) = (run["time"] == objects["action"]["time_s"]).nonzero()[0]
    assert list(objects) == TEN and found["missing"] == [] and found["source"] == "emulated"
    assert "dock crossings" in objects["intent"]["intended_use"]
    assert objects["world state"]["speed_mps"] == pytest.approx(run["world.speed"][row], abs=0.01)
    assert objects["reasoning"]["proposed"] == {"wheel.velocity": run["wheel.proposed.velocity"][row]}
    assert objects["authority"]["granted"] and objects["authority"]["maximum_speed_mps"] == 1.2
    assert abs(objects["evidence"]["readback"]["wheel.velocity"]) <= 1 and found["outcome"] == "confirmed"


@pytest.mark.slow
def test_a_lost_stop_is_traced_through_retry_withdrawal_and_restoration(lab):
    lose_the_stop(lab)
    with Ledger(ledger_of(lab.runs)) as ledger:
        assert explain_action(ledger, "stop-1.1")["objects"]["release or recovery"]["restored"] is False
    twinrig("authority", "restore", "demo-robot-1", "--by", "test lead", "--reason", "new cable", "--runs", lab.runs)
    with alone(lab) as ledger:
        first, retry = explain_action(ledger, "stop-1.1"), explain_action(ledger, "stop-1.2")
    recovery = json.dumps(first["objects"]["release or recovery"])
    assert first["outcome"] == "unknown"
    assert all(words in recovery for words in ("attempt_2", "unknown_outcome", "new cable"))
    assert "REFUSED" in retry["why"] and "withdrawn" in retry["why"] and "retry" in retry["why"]


@pytest.mark.slow
def test_an_action_that_no_kernel_allowed_is_not_explained(lab):
    twinrig("ledger", "init", "--runs", lab.runs)
    effect = {"name": "go", "when": "time > 0.1 s", "postcondition": "wheel.velocity > 10 rad/s", "within": "0.5 s"}
    lab.run(lab.scenario(effects=[effect]))
    told = twinrig("explain", "go-1.1", "--runs", lab.runs, "--json")
    assert told.exit_code == 1 and "authority" in json.loads(told.stdout)["missing"]


def test_a_ledger_of_format_1_still_explains(stored):
    assert "/stop-1.2 " in twinrig("explain", "--runs", stored).stdout
    told = twinrig("explain", "stop-1.1", "--runs", stored)
    assert told.exit_code == 0 and told.stdout.splitlines()[0].endswith("/stop-1.1: unknown (emulated)")
    assert all(f"{number} {name} " in told.stdout for number, name in enumerate(TEN, 1))


def test_a_damaged_ledger_says_so(stored):
    ledger_of(stored).write_bytes(STORED.read_bytes().replace(b'"outcome":"unknown"', b'"outcome":"UNKNOWN"'))
    told = twinrig("explain", "stop-1.1", "--runs", stored)
    assert told.exit_code == 1 and "THE LEDGER IS DAMAGED: entry" in told.stdout


def test_an_action_is_never_guessed(stored):
    with Ledger(ledger_of(stored)) as ledger:
        ledger.append("action", "other/stop-1.1", {})
    for action, cause in (("stop-1.1", "2 actions end in"), ("op-1.2", "holds no action")):
        refused = twinrig("explain", action, "--runs", stored)
        assert refused.exit_code == 2 and cause in refused.stderr and "other/stop-1.1" in refused.stderr
