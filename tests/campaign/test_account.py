"""A night's verdict and pages, from its journal."""

from xml.etree import ElementTree

import pytest

from support.campaigns import TOO_FAST, PaperNight, junit_totals, outcomes
from support.pages import MARKUP, Page
from twinrig.analysis.history import CAMPAIGN
from twinrig.analysis.run import open_run
from twinrig.campaign.attempt import conclude
from twinrig.campaign.child.launcher import ChildResult
from twinrig.campaign.results.journal import JOURNAL_FILE, CampaignRun
from twinrig.campaign.results.publish import annotate, publish
from twinrig.campaign.results.results import account_of, cause_of
from twinrig.campaign.results.summary import summarise_night
from twinrig.campaign.state import RunIndex
from twinrig.util.errors import FileError


@pytest.mark.parametrize(
    ("second", "code"), [("pass", 0), ("fail", 1), ("invalid", 3), ("blocked", 4), ("not run", 4), ("aborted", 5)]
)
def test_the_worst_outcome_gives_the_exit_code_and_nothing_is_a_skip(lab, second, code):
    paper = PaperNight(lab, "ab")
    paper.end(1, "pass")
    paper.end(2, second, ["why"])
    assert publish(paper.close())["exit_code"] == code
    assert junit_totals(paper.night.folder / "junit.xml") == [2, code == 1, code > 1, 0]


def test_a_journal_cut_off_at_any_byte_is_never_green(lab):
    paper = PaperNight(lab, "ab")
    paper.end(1, "pass")
    paper.end(2, "pass")
    path = paper.close().folder / JOURNAL_FILE
    whole = path.read_bytes()
    for size in range(whole.index(b"\n"), len(whole) - 1, 3):
        path.write_bytes(whole[:size])
        account = account_of(CampaignRun(path.parent))
        assert (account["exit_code"], len(account["tests"])) == (5, 2)
    assert outcomes(account) == ["pass", "pass"]
    publish(CampaignRun(path.parent))
    assert junit_totals(path.parent / "junit.xml") == [3, 0, 1, 0]
    CampaignRun(path.parent).record("closed", interruption=None, flags=[], pruned=[], remarks=[])
    assert account_of(CampaignRun(path.parent))["exit_code"] == 0


def test_a_try_has_no_run_of_another_campaign_that_began_in_the_same_second(lab):
    paper, short = PaperNight(lab, "a"), lab.scenario(duration="20 ms")
    own = paper.run(1, short)
    lab.run(short, form="sim", labels=own.result["labels"] | {CAMPAIGN: "other"})
    assert RunIndex(lab.runs).runs_of(own.result["labels"][CAMPAIGN], paper.night.name, "1-1") == [own.path]


def test_a_test_that_leaves_its_rig_dirty_is_not_green():
    found = conclude(ChildResult({"outcome": "pass"}, "", 0), [], None, "no stop")
    assert (found["outcome"], found["reasons"]) == ("aborted", ["it left the rig dirty: no stop"])


def test_a_second_try_cannot_turn_a_cut_test_green(lab):
    paper = PaperNight(lab, "ab")
    paper.end(1, "aborted", ["the campaign was killed"], was_cut=True)
    paper.end(2, "fail", ["why"])
    assert paper.night.settled_jobs() == {2}
    paper.end(1, "pass")
    assert paper.night.settled_jobs() == {1, 2}
    first = account_of(paper.close())["tests"][0]
    assert (first["outcome"], first["other_tries"][0]["outcome"]) == ("aborted", "pass")


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("the check a broke at 1 s, by 2 rad/s; faults active: x", "the check a broke at 0.5 s, by 1e-3 rad/s", True),
        ("the check a1 broke at 1 s", "the check a2 broke at 1 s", False),
        ("wheel: velocity is 61.2 rad/s, beyond 60 rad/s", "wheel: velocity is -70 rad/s, beyond 60 rad/s", True),
        ("wheel: the drive faulted: 0x40", "wheel: the drive faulted: 0x1000", False),
        ("can0: the port was lost", "can1: the port was lost", False),
        ("bench-1 was quarantined", "bench-2 was quarantined", False),
        ("assert <A at 0x7f001234abcd> is None", "assert <A at 0x7f00aaaabbbb> is None", True),
        ("the run /a/20260101-010101.001-x-y-ab12 was bad", "the run /a/20260102-010101.002-x-y-cd34 was bad", True),
    ],
)
def test_causes_differ_by_what_went_wrong_and_not_by_how_much(one, other, is_same):
    assert (cause_of("fail", one) == cause_of("fail", other)) == is_same


def test_a_users_text_stays_text_on_every_page(lab):
    nasty = f"{MARKUP} a|b [x](http://x) \x1b[2J\x00"
    paper = PaperNight(lab, [nasty], rig=nasty)
    paper.end(1, "fail", [nasty], text=nasty)
    cause = publish(paper.close())["causes"][0]["id"]
    annotate(cause, lab.runs, nasty, "javascript:alert(1)")
    folder = paper.night.folder
    page = Page.read(folder / "index.html")
    assert MARKUP in page.text and not {"i", "sup", "img"} & page.tags
    assert 'href="javascript' not in (folder / "index.html").read_text()
    assert ElementTree.parse(folder / "junit.xml").find(".//failure").text.startswith(MARKUP)
    summary = (folder / "summary.md").read_text()
    assert "a\\|b \\[x\\](http\\://x)" in summary and "<i>" not in summary and "\x1b" not in summary
    assert "\x1b" not in summarise_night(account_of(CampaignRun(folder)))


def test_a_note_is_shown_on_later_nights_and_changes_no_verdict(lab):
    scenario, first = lab.scenario(checks=TOO_FAST), PaperNight(lab, "a")
    run = first.run(1, scenario)
    files = {path: path.read_bytes() for path in run.path.iterdir()}
    before = publish(first.close())
    annotate(before["causes"][0]["id"], lab.runs, "worn belt", "https://tracker.example/7")
    annotate(str(run.path), lab.runs / "elsewhere", "seen by hand", "")
    assert Page.read(first.night.folder / "index.html").is_in_order("worn belt", "seen by hand")
    assert account_of(first.night)["exit_code"] == before["exit_code"] == 1
    assert {path: path.read_bytes() for path in run.path.iterdir()} == files
    assert open_run(run.path).verdict == "fail"
    second = PaperNight(lab, "a")
    second.run(1, scenario)
    assert [note["text"] for note in account_of(second.close())["causes"][0]["notes"]] == ["worn belt"]
    with pytest.raises(FileError, match="no cause of a night"):
        annotate("1234567", lab.runs, "text", "")
