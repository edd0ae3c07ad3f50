"""Pruning deletes old passed runs that nothing cites, and nothing else."""

import json
import os
import zipfile
from datetime import UTC, datetime, timedelta

import pytest

from support.campaigns import NAME, TOO_FAST, JournalBuilder
from twinrig.analysis.history import read_history
from twinrig.campaign.results.notes import add_note
from twinrig.campaign.results.publish import publish
from twinrig.campaign.results.retention import prunable, prune
from twinrig.ledger.append import enter_run
from twinrig.util.errors import FileError

DAY_S = 86_400


def to_prune(lab, days_later=31, folders=None):
    now = datetime.now(UTC) + timedelta(days=days_later)
    return prunable(lab.runs, read_history(lab.runs)[0], NAME, now, 30 * DAY_S, folders or [lab.folder])


@pytest.fixture
def short(lab):
    return lab.scenario(duration="0.3 s", rate="100 Hz")


def test_only_old_passes_of_passed_tests_are_pruned_and_their_results_kept(lab, short):
    journal = JournalBuilder(lab, "aaaaa")
    by_hand = lab.run(short, form="sim")
    old = journal.run(1, short)
    failed = journal.run(2, lab.scenario(checks=TOO_FAST))
    of_a_failed_test = journal.run(3, short, reply={"outcome": "fail", "reason": "assert 0"})
    other_seed = journal.run(4, short, seed=9)
    last = journal.run(5, short)
    publish(journal.close())
    assert to_prune(lab, days_later=29) == []
    assert prune(lab.runs, to_prune(lab)) == [old.path.name]
    kept = {run.path.name for run in (by_hand, failed, of_a_failed_test, other_seed, last)}
    assert {path.name for path in lab.runs.iterdir()} == kept | {"nights", "pruned.jsonl"}
    (pruned,) = (past for past in read_history(lab.runs)[0] if past.path is None)
    assert pruned.result.to_json() == old.result and pruned.settings["scenario.duration"] == "0.3 s"
    assert to_prune(lab) == []


def _in_a_bundle(lab, run):
    with zipfile.ZipFile(lab.folder / "release.zip", "w") as archive:
        archive.write(run.path / "run.json", f"evidence/runs/{run.path.name}/run.json")


def _in_a_truncated_bundle(lab, run):
    _in_a_bundle(lab, run)
    os.truncate(lab.folder / "release.zip", 200)


def _beside_a_virtual_environment(lab, run):
    lab.write("pyvenv.cfg", "")
    lab.write("release.yaml", f"runs: [{run.path.name}]")


CITATIONS = {
    "ledger": lambda lab, run: enter_run(lab.runs / "ledger.sqlite", run),
    "gate": lambda lab, run: lab.write("gate.json", json.dumps({"kind": "gate", "runs": [{"name": run.path.name}]})),
    "analysis": lambda lab, run: (lab.runs / "p.json").write_text(json.dumps({"data": [str(run.path)]}), "utf-16"),
    "bundle": _in_a_bundle,
    "note": lambda lab, run: add_note(lab.runs, run.path.name, "the reference", ""),
    "text of a note": lambda lab, run: add_note(lab.runs, "1234567", f"compare with {run.path.name}", ""),
    "truncated bundle": _in_a_truncated_bundle,
    "yaml": _beside_a_virtual_environment,
    "long text": lambda lab, run: lab.write("notes.md", " " * (2**20 - 9) + f"{run.path.name}-plot.png"),
    "link": lambda lab, run: (lab.folder / "golden").symlink_to(run.path),
    "new name": lambda lab, run: run.path.rename(lab.runs / "golden"),
}


@pytest.mark.parametrize("citation", CITATIONS)
def test_a_cited_run_is_kept(lab, short, citation):
    journal = JournalBuilder(lab, "aaa")
    cited, uncited, _ = (journal.run(job, short) for job in (1, 2, 3))
    CITATIONS[citation](lab, cited)
    assert [past.name for past in to_prune(lab)] == [uncited.path.name]


def test_a_tests_last_pass_and_the_retry_of_an_aborted_test_are_kept(lab, short):
    journal = JournalBuilder(lab, "aabb")
    journal.run(1, short)
    journal.run(2, short, reply={"outcome": "fail", "reason": "assert 0"})
    journal.attempt(3, "aborted", ["the campaign was killed"], was_interrupted=True)
    journal.run(3, short)
    journal.run(4, short)
    assert to_prune(lab) == []


def test_nothing_is_pruned_while_a_folder_of_releases_cannot_be_read(lab, short):
    journal = JournalBuilder(lab, "aa")
    journal.run(1, short)
    journal.run(2, short)
    with pytest.raises(FileError, match="unmounted: cannot be read"):
        to_prune(lab, folders=[lab.folder / "unmounted"])
