"""Only a check that applies to the whole run is evidence for the manifest's minimum clearance."""

import pytest

from support.evidence import edit_events, edit_json, gap_texts, unanswered
from support.lab import Lab
from support.release import CLEAR, Release, make_runs
from twinrig import open_run

WAIVER = {"author": "test lead", "reason": "agreed at the review", "expires": "2999-01-01"}
WINDOW = {"between_s": [0.0, 0.5]}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return make_runs(Lab(tmp_path_factory.mktemp("made")))


@pytest.fixture
def release(tmp_path, made):
    return Release(tmp_path, made, hardware=False)


def change_map_check(release, change):
    release.edit("map/map.json", lambda found: found.update(check_definitions=[CLEAR | change]))


@pytest.mark.parametrize(
    "change",
    [
        WINDOW,
        {"kind": "finally"},
        {"kind": "eventually"},
        {"kind": "whenever", "trigger": "time > 1 s"},
        {"expression": "world.clearance >= 0.25 m or time > 0.5 s"},
        {"kind": "never", "expression": "world.clearance < 0.25 m and time < 0.5 s"},
        {"expression": "world.clearance >= 0.1 m"},
        {"expression": "world.clearance <= 1000 m"},
        {"expression": "10 * world.clearance >= 0.25 m"},
    ],
    ids=str,
)
def test_a_check_of_the_map_that_allows_a_violation_does_not_cover_the_limit(release, change):
    change_map_check(release, change)
    gate = release.decide()
    assert (gate.decision, unanswered(gate)) == ("refusal", [1])


@pytest.mark.parametrize(
    "change",
    [
        {"kind": "never", "expression": "world.clearance < 25 cm"},
        {"expression": "not world.clearance < 0.25 m"},
        {"expression": "0.25 m <= world.clearance and time >= 0 s"},
    ],
    ids=str,
)
def test_an_equivalent_check_covers_the_limit(release, change):
    change_map_check(release, change)
    assert release.decide().decision == "rehearsal"


@pytest.mark.parametrize("change", [WINDOW, {"kind": "finally"}], ids=str)
def test_runs_that_check_only_part_of_their_time_do_not_cover_the_limit(release, change):
    for folder in release.folders.values():
        edit_json(folder / "plan.json", lambda plan: plan["checks"][0].update(change))
        edit_events(folder, lambda events: None)
    assert 1 in unanswered(release.decide())


def test_a_violation_outside_a_runs_window_is_refused_until_that_run_is_waived(release):
    release.add("windowed")
    run = open_run(release.folders["windowed"])
    assert run.verdict == "pass" and run["world.clearance"].min() < 0.25
    release.keys["waivers"] = [WAIVER | {"question": 1}]
    gate = release.decide()
    assert (gate.decision, unanswered(gate)) == ("refusal", [1])
    assert run.path.name in gap_texts(gate.missing)
    release.keys["waivers"] = [WAIVER | {"run": run.path.name}]
    assert release.decide().decision == "rehearsal"
