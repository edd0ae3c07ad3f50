"""The ledger: append-only storage, detection of damage, and concurrent writers."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys

import pytest

from support.cli import twinrig
from support.lab import SAMPLES
from twinrig.analysis.run import open_run
from twinrig.ledger.append import enter_document, enter_run, enter_start, ledger_of
from twinrig.ledger.audit import audit
from twinrig.ledger.store import Ledger, Row
from twinrig.record.events import TestFailed
from twinrig.record.writer import RunWriter
from twinrig.runner.results import judge_and_store
from twinrig.util.documents import sha256_of, stamped, write_stored
from twinrig.util.errors import FileError


def edit(path, *statements):
    """Run SQL as a user of the sqlite3 shell could: drop the triggers first, and restore them afterwards."""
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        triggers = database.execute("SELECT name, sql FROM sqlite_master WHERE type = 'trigger'").fetchall()
        for statement in (*(f"DROP TRIGGER {name}" for name, _ in triggers), *statements, *(s for _, s in triggers)):
            database.execute(statement)


def delete_from(path, number):
    edit(path, f"DELETE FROM entries WHERE number >= {number}", f"UPDATE sqlite_sequence SET seq = {number - 1}")


@pytest.fixture
def ledger(tmp_path):
    with Ledger(tmp_path / "ledger.sqlite") as opened:
        with opened.writing():
            for number in range(1, 6):
                opened.append("note", f"subject {number % 2}", {"n": number})
        yield opened


@pytest.fixture
def runs(tmp_path):
    for name in ("first", "second"):
        shutil.copytree(SAMPLES / "format-1", tmp_path / "runs" / name)
        enter_start(ledger_of(tmp_path / "runs"), tmp_path / "runs" / name)
        enter_run(ledger_of(tmp_path / "runs"), open_run(tmp_path / "runs" / name))
    return tmp_path / "runs"


def test_entries_come_back_as_they_were_appended(ledger):
    text = "'); DROP TABLE entries; -- \N{GREEK SMALL LETTER MU}"
    entry = ledger.append(text, text, {"text": text, "unknown": float("nan")})
    assert ledger.entries(text, text) == [entry]
    assert entry.body == {"text": text, "unknown": None}
    assert [entry.number for entry in ledger.entries(subject="subject 1")] == [1, 3, 5]
    assert ledger.damage() == []


def test_reading_writes_nothing(ledger, tmp_path):
    before = sha256_of(ledger.path)
    with Ledger(tmp_path / "none" / "ledger.sqlite") as absent:
        assert (absent.entries(), absent.damage(), ledger.damage()) == ([], [], [])
    assert list(tmp_path.iterdir()) == [ledger.path] and sha256_of(ledger.path) == before


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE entries SET body = '{}'",
        "DELETE FROM entries",
        "INSERT OR REPLACE INTO entries SELECT * FROM entries WHERE number = 2",
    ],
)
def test_sql_can_only_append(ledger, statement):
    with (
        contextlib.closing(sqlite3.connect(ledger.path)) as database,
        pytest.raises(sqlite3.Error, match="append-only"),
    ):
        database.execute(statement)


@pytest.mark.parametrize("column", Row._fields[1:])
def test_a_change_to_any_field_of_any_row_is_named(ledger, tmp_path, column):
    for number in range(1, 6):
        copy = shutil.copy(ledger.path, tmp_path / "copy")
        edit(copy, f"UPDATE entries SET {column} = {column} || ' ' WHERE number = {number}")
        with Ledger(copy) as changed:
            (found,) = changed.damage()
        assert found.startswith(f"entry {number} (") and "was changed" in found


@pytest.mark.parametrize("number", range(1, 6))
def test_any_deleted_row_is_named(ledger, number):
    edit(ledger.path, f"DELETE FROM entries WHERE number = {number}")
    (found,) = ledger.damage()
    assert found.startswith(f"entry {number} ") and "deleted" in found


@pytest.mark.parametrize("number", [-1, 0, 6, 9])
def test_an_added_row_is_named(ledger, number):
    edit(
        ledger.path, f"INSERT INTO entries SELECT {number}, time, kind, subject, body, hash, hash FROM entries LIMIT 1"
    )
    assert f"entry {number} (note" in ledger.damage()[-1] and "added" in ledger.damage()[-1]


def test_a_row_that_was_changed_with_its_hash_breaks_the_next_link(ledger):
    row = ledger.rows()[2]._replace(body="{}")
    edit(ledger.path, f"UPDATE entries SET body = '{{}}', hash = '{row.compute_hash()}' WHERE number = 3")
    (found,) = ledger.damage()
    assert found.startswith("entry 4 (note of subject 0)") and "entry 3" in found


def test_a_row_that_is_no_longer_text_is_named_and_left_out(ledger):
    edit(ledger.path, "UPDATE entries SET body = x'ff00' WHERE number = 2")
    assert [entry.number for entry in ledger.entries()] == [1, 3, 4, 5]
    assert "entry 2 " in ledger.damage()[0]


def test_a_new_entry_cannot_hide_a_deleted_last_row(ledger):
    edit(ledger.path, "DELETE FROM entries WHERE number = 5")
    with pytest.raises(FileError, match=r"entry 5 .*deleted"):
        ledger.append("note", "", {})


def test_a_changed_schema_is_never_queried(ledger):
    edit(ledger.path, "CREATE TRIGGER swallow BEFORE INSERT ON entries BEGIN SELECT RAISE(IGNORE); END")
    assert "schema" in ledger.damage()[0] and "swallow" in ledger.damage()[0]
    with pytest.raises(FileError, match="swallow"):
        ledger.append("note", "", {})


@pytest.mark.parametrize("kept_bytes", [50, 5000])
def test_a_file_that_is_truncated_is_reported_as_damaged(ledger, kept_bytes):
    ledger.close()
    ledger.path.write_bytes(ledger.path.read_bytes()[:kept_bytes])
    assert "cannot be used as a ledger" in ledger.damage()[0]


def test_entries_of_one_transaction_are_stored_atomically(ledger):
    with pytest.raises(KeyboardInterrupt), ledger.writing():
        ledger.append("note", "", {})
        raise KeyboardInterrupt
    assert len(ledger.entries()) == 5 and ledger.damage() == []


WRITER = """
import sys
from twinrig.ledger.store import Ledger
print(flush=True)
sys.stdin.read()
for n in range(int(sys.argv[3])):
    with Ledger(sys.argv[1]) as ledger:
        print(ledger.append("note", sys.argv[2], {"n": n}).number, flush=True)
"""


def start_writers(path, names, count):
    command = [sys.executable, "-c", WRITER, path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([*command, name, str(count)], **pipes) for name in names]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    return writers


def test_writers_that_start_together_lose_nothing(tmp_path):
    for writer in start_writers(tmp_path / "ledger.sqlite", "abcd", 30):
        with writer:
            assert writer.wait(60) == 0
    with Ledger(tmp_path / "ledger.sqlite") as ledger:
        assert ledger.damage() == []
        for name in "abcd":
            assert [entry.body["n"] for entry in ledger.entries(subject=name)] == list(range(30))


@pytest.mark.slow
def test_a_killed_writer_loses_no_acknowledged_entry(tmp_path):
    for acknowledged in range(1, 9):
        with start_writers(tmp_path / "ledger.sqlite", "a", 10**6)[0] as writer:
            last = [int(writer.stdout.readline()) for _ in range(acknowledged)][-1]
            writer.kill()
        with Ledger(tmp_path / "ledger.sqlite") as ledger:
            assert ledger.damage() == [] and ledger.entries()[-1].number >= last


def test_a_run_is_entered_once_and_an_amendment_is_a_new_entry(runs):
    run, path = open_run(runs / "first"), ledger_of(runs)
    assert enter_start(path, run.path) == enter_run(path, run) == []
    writer = RunWriter(run.record)
    writer.add_event(TestFailed(test="test_it", message="no"))
    failed = judge_and_store(writer)
    assert audit(runs).is_intact
    assert [(entry.kind, entry.body["verdict"]) for entry in enter_run(path, failed)] == [("run", "fail")]
    assert audit(runs).is_intact


def test_a_run_that_was_entered_while_it_ran_can_still_end(runs):
    folder = shutil.copytree(SAMPLES / "format-1", runs / "third")
    whole = (folder / "events.jsonl").read_bytes()
    (folder / "events.jsonl").write_bytes(whole.splitlines(keepends=True)[0])
    assert enter_run(ledger_of(runs), open_run(folder))[-1].body["verdict"] == "aborted"
    (folder / "events.jsonl").write_bytes(whole)
    assert enter_run(ledger_of(runs), open_run(folder))[-1].body["verdict"] == "pass"
    assert audit(runs).is_intact


@pytest.mark.parametrize("name", ["plan.json", "identities.json", "events.jsonl", "signals.arrows", "frames.arrows"])
def test_a_record_that_changed_after_its_entry_is_named_and_not_entered_again(runs, name):
    with (runs / "first" / name).open("a") as file:
        file.write('{"kind": "identified", "axis": "wheel", "source": "hardware"}\n' if "events" in name else " ")
    (found,) = audit(runs).damage
    assert found.startswith(f"first/{name} ") and "entry 2 " in found
    assert twinrig("ledger", "add", runs / "first", "--runs", runs).exit_code == 2


def test_run_folders_reveal_that_the_last_rows_were_deleted(runs):
    delete_from(ledger_of(runs), 4)
    with Ledger(ledger_of(runs)) as ledger:
        assert ledger.damage() == []
    (found,) = audit(runs).damage
    assert found.startswith("entry 4 is gone") and "run second" in found


def test_only_a_saved_head_reveals_a_row_deleted_after_the_last_run(runs):
    assert twinrig("ledger", "risk", "no wet floor yet", "--by", "test lead", "--runs", runs).exit_code == 0
    checked = twinrig("ledger", "check", "--runs", runs)
    assert audit(runs).witnessed == 4 and "entries from 5 on" in checked.stdout
    head = audit(runs).head
    delete_from(ledger_of(runs), 5)
    assert audit(runs).is_intact
    checked = twinrig("ledger", "check", "--runs", runs, "--head", head)
    assert checked.exit_code == 1 and "entry 5 is gone" in checked.stdout


def test_run_folders_reveal_a_ledger_that_was_rebuilt(runs):
    with Ledger(ledger_of(runs)) as ledger:
        entries = ledger.entries()
    ledger_of(runs).unlink()
    assert twinrig("ledger", "check", "--runs", runs).exit_code == 1
    with Ledger(ledger_of(runs)) as rebuilt:
        for entry in entries:
            rebuilt.append(entry.kind, entry.subject, entry.body | {"seed": 1})
        assert rebuilt.damage() == []
    found = audit(runs).damage[0]
    assert found.startswith("entry 1 ") and "run first" in found and "rewritten" in found


def test_runs_from_another_ledger_stay_listed_after_their_risk_is_closed(runs):
    ledger_of(runs).unlink()
    assert twinrig("ledger", "init", "--runs", runs).exit_code == 0
    assert twinrig("ledger", "risk", "disk lost", "--close", 2, "--by", "test lead", "--runs", runs).exit_code == 0
    found = audit(runs)
    assert found.is_intact and [doubt.split(": ")[:2] for doubt in found.doubts] == [
        ["open risk 5", "second"],
        ["closed risk 2", "first"],
    ]


def test_a_deleted_run_is_named(runs):
    shutil.rmtree(runs / "second")
    checked = twinrig("ledger", "check", "--runs", runs, "--json")
    assert checked.exit_code == 1 and json.loads(checked.stdout)["lost_runs"] == ["second"]


def test_adding_a_run_enters_the_verdict_of_its_record(runs):
    folder = shutil.copytree(SAMPLES / "format-1", runs / "third")
    (folder / "run.json").write_text((folder / "run.json").read_text().replace('"emulated"', '"hardware"'))
    assert (
        json.loads(twinrig("ledger", "add", folder, "--runs", runs, "--json").stdout)[-1]["body"]["source"]
        == "emulated"
    )


def test_a_posterior_is_entered_with_its_discrepancy(ledger, tmp_path):
    content = {"name": "wheel", "source": "emulated", "draws": {"a": [1]}, "discrepancy": {"velocity": {"rms": 0.2}}}
    path = write_stored(tmp_path / "wheel.json", stamped("posterior", content))
    posterior, discrepancy = enter_document(ledger, path)
    assert posterior.subject == discrepancy.subject == sha256_of(path) and "draws" not in posterior.body
    assert discrepancy.body["signals"] == content["discrepancy"] and enter_document(ledger, path) == []


def test_a_risk_is_open_until_it_is_closed_and_its_control_characters_are_escaped(runs):
    twinrig("ledger", "risk", "wet\n\x1b[2Jfloor", "--by", "test lead", "--runs", runs)
    assert r"wet\n\x1b[2Jfloor" in twinrig("ledger", "risk", "--runs", runs).stdout
    closing = ("ledger", "risk", "tested", "--close", 5, "--by", "test lead", "--runs", runs)
    assert [twinrig(*closing).exit_code for _ in range(2)] == [0, 2]
    assert twinrig("ledger", "risk", "--runs", runs).stdout == "no risk is open\n"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["add"], "at least one path"),
        (["add", SAMPLES / "format-1"], "Move it there"),
        (["add", SAMPLES / "format-1" / "plan.json"], "not a run folder"),
        (["add", "absent.json"], "cannot be read"),
        (["risk", "no author"], "--by"),
        (["check", "--head", "12"], "NUMBER:HASH"),
        (["check", "runs"], "does not take runs"),
        (["show", "--close", "1"], "does not take --close"),
    ],
)
def test_bad_usage_enters_nothing(runs, words, advice):
    refused = twinrig("ledger", *words, "--runs", runs)
    assert refused.exit_code == 2 and advice in refused.stderr and audit(runs).entries == 4


def test_a_folder_without_a_ledger_is_not_called_intact(tmp_path):
    assert twinrig("ledger", "check", "--runs", tmp_path).exit_code == 2 and not list(tmp_path.iterdir())
