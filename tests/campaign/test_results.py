"""A campaign run's verdict and reports, derived from its journal."""

from xml.etree import ElementTree

import pytest

from support.campaigns import TOO_FAST, JournalBuilder, junit_totals, record_end
from support.pages import MARKUP, Page
from twinrig.analysis.history import CAMPAIGN
from twinrig.analysis.run import open_run
from twinrig.campaign.child.launcher import ChildReply, ChildResult
from twinrig.campaign.outcome import judge_attempt
from twinrig.campaign.results.causes import cause_id_of
from twinrig.campaign.results.journal import JOURNAL_FILE, CampaignRun
from twinrig.campaign.results.publish import attach_note, publish
from twinrig.campaign.results.results import results_of
from twinrig.campaign.results.summary import summarise_results
from twinrig.campaign.run_index import RunIndex
from twinrig.util.errors import FileError
from twinrig.util.journal import append_entry


@pytest.mark.parametrize(
    ("second", "code"), [("pass", 0), ("fail", 1), ("invalid", 3), ("blocked", 4), ("not run", 4), ("aborted", 5)]
)
def test_the_worst_outcome_gives_the_exit_code_and_nothing_is_a_skip(lab, second, code):
    journal = JournalBuilder(lab, "ab")
    journal.attempt(1, "pass")
    journal.attempt(2, second, ["why"])
    assert publish(journal.close()).exit_code == code
    assert junit_totals(journal.campaign_run.folder / "junit.xml") == [2, code == 1, code > 1, 0]


def test_a_truncated_journal_never_passes(lab):
    journal = JournalBuilder(lab, "ab")
    journal.attempt(1, "pass")
    journal.attempt(2, "pass")
    path = journal.close().folder / JOURNAL_FILE
    content = path.read_bytes()
    for size in range(content.index(b"\n"), len(content) - 1, 3):
        path.write_bytes(content[:size])
        results = results_of(CampaignRun(path.parent))
        assert (results.exit_code, len(results.jobs)) == (5, 2)
    assert [job.outcome for job in results.jobs] == ["pass", "pass"]
    publish(CampaignRun(path.parent))
    assert junit_totals(path.parent / "junit.xml") == [3, 0, 1, 0]
    record_end(CampaignRun(path.parent))
    assert results_of(CampaignRun(path.parent)).exit_code == 0


def test_an_unknown_journal_event_is_skipped_and_a_damaged_one_is_refused(lab):
    folder = JournalBuilder(lab, "a").close().folder
    append_entry(folder / JOURNAL_FILE, "journal", {"event": "from a later release"})
    assert results_of(CampaignRun(folder)).exit_code == 4
    append_entry(folder / JOURNAL_FILE, "journal", {"event": "began", "job": "first", "mark": "1-1"})
    with pytest.raises(FileError, match=rf"{JOURNAL_FILE}.*job"):
        CampaignRun(folder)


def test_an_attempt_excludes_runs_of_another_campaign_that_started_in_the_same_second(lab):
    journal, short = JournalBuilder(lab, "a"), lab.scenario(duration="20 ms")
    own = journal.run(1, short)
    labels = own.result["labels"]
    lab.run(short, form="sim", labels=labels | {CAMPAIGN: "other"})
    assert RunIndex(lab.runs).folders_of(labels[CAMPAIGN], journal.campaign_run.name, "1-1") == [own.path]


def test_a_test_that_leaves_its_rig_locked_out_is_aborted():
    result = judge_attempt(ChildResult(ChildReply(outcome="pass"), "", 0), [], lockout_reason="no stop")
    assert result.outcome == "aborted" and "no stop" in result.reasons[0]


@pytest.mark.parametrize(("reported", "outcome"), [("pass", "not run"), ("fail", "fail")])
def test_a_test_that_ran_only_on_another_rig_is_no_evidence_and_names_that_rig(lab, reported, outcome):
    other = lab.run(lab.scenario(duration="20 ms"), "sim", None)
    result = judge_attempt(ChildResult(ChildReply(outcome=reported, reason="why"), "", 0), [], other_runs=[other])
    assert (result.outcome, result.source, result.runs) == (outcome, None, [])
    assert "sim (simulated)" in result.reasons[-1]


def test_a_retry_cannot_turn_an_interrupted_test_into_a_pass(lab):
    journal = JournalBuilder(lab, "ab")
    journal.attempt(1, "aborted", ["the campaign was killed"], was_interrupted=True)
    journal.attempt(2, "fail", ["why"])
    assert journal.campaign_run.completed_jobs() == {2}
    journal.attempt(1, "pass")
    assert journal.campaign_run.completed_jobs() == {1, 2}
    first = results_of(journal.close()).jobs[0]
    assert (first.outcome, first.other_attempts[0].outcome) == ("aborted", "pass")


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("the check a failed at 1 s, by 2 rad/s; faults active: x", "the check a failed at 0.5 s, by 1e-3 rad/s", True),
        ("the check a broke at 1 s", "the check a failed at 2 s", True),  # the wording of earlier releases
        ("the check a1 failed at 1 s", "the check a2 failed at 1 s", False),
        ("wheel: velocity is 61.2 rad/s, beyond 60 rad/s", "wheel: velocity is -70 rad/s, beyond 60 rad/s", True),
        ("wheel: the drive faulted: 0x40", "wheel: the drive faulted: 0x1000", False),
        ("can0: the port was lost", "can1: the port was lost", False),
        ("bench-1 was quarantined", "bench-2 was quarantined", False),
        ("assert <A at 0x7f001234abcd> is None", "assert <A at 0x7f00aaaabbbb> is None", True),
        ("the run /a/20260101-010101.001-x-y-ab12 was bad", "the run /a/20260102-010101.002-x-y-cd34 was bad", True),
    ],
)
def test_causes_differ_by_what_went_wrong_and_not_by_how_much(one, other, is_same):
    assert (cause_id_of("fail", one) == cause_id_of("fail", other)) == is_same


def test_a_users_text_is_escaped_in_every_report(lab):
    text = f"{MARKUP} a|b [x](http://x) \x1b[2J\x00 \udcff"
    journal = JournalBuilder(lab, [text], rig=text)
    journal.attempt(1, "fail", [text], output=text, properties=[("label", text)])
    attach_note(publish(journal.close()).causes[0].id, lab.runs, text, "javascript:alert(1)")
    folder = journal.campaign_run.folder
    page = Page.read(folder / "index.html")
    assert MARKUP in page.text and not {"i", "sup", "img"} & page.tags
    assert 'href="javascript' not in (folder / "index.html").read_text()
    assert ElementTree.parse(folder / "junit.xml").find(".//failure").text.startswith(MARKUP)
    summary = (folder / "summary.md").read_text()
    assert "a\\|b \\[x\\](http\\://x)" in summary and "<i>" not in summary and "\x1b" not in summary
    assert "\x1b" not in summarise_results(results_of(CampaignRun(folder)))


def test_a_note_is_shown_in_later_campaign_runs_and_changes_no_verdict(lab):
    scenario, first = lab.scenario(checks=TOO_FAST), JournalBuilder(lab, "a")
    run = first.run(1, scenario)
    files = {path: path.read_bytes() for path in run.path.iterdir()}
    before = publish(first.close())
    assert before.causes[0].id == "35cb4eb"  # as in tests/stored, whose note refers to it
    attach_note(before.causes[0].id, lab.runs, "worn belt", "https://tracker.example/7")
    attach_note(str(run.path), lab.runs / "elsewhere", "seen by hand", "")
    assert Page.read(first.campaign_run.folder / "index.html").is_in_order("worn belt", "seen by hand")
    assert results_of(first.campaign_run).exit_code == before.exit_code == 1
    assert {path: path.read_bytes() for path in run.path.iterdir()} == files
    assert open_run(run.path).verdict == "fail"
    second = JournalBuilder(lab, "a")
    second.run(1, scenario)
    assert [note.text for note in results_of(second.close()).causes[0].notes] == ["worn belt"]
    with pytest.raises(FileError, match="1234567"):
        attach_note("1234567", lab.runs, "text", "")
