"""Where a test needs hardware, it relabels copies of emulated runs. Nothing here ran on hardware."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from support.evidence import edit_events, edit_json, gap_texts, relabel_as_hardware, unanswered
from support.lab import SAMPLES, Lab
from support.pages import Page
from support.roles import SERVED, Controller
from twinrig.analysis.run import open_run
from twinrig.ledger.append import enter_run, ledger_of
from twinrig.ledger.store import Ledger
from twinrig.record.reader import read_json
from twinrig.release.gate.decision import decide
from twinrig.release.gate.document import InputFile
from twinrig.release.gate.inventory import search
from twinrig.release.gate.summary import summarise_gate
from twinrig.release.page import write_release_report
from twinrig.util.errors import FileError

LIST = "id,text,hardware_runs\nDRV-1,Keeps below its speed,2\nDRV-2,Reaches its speed,\n"
WAIVER = {"author": "test lead", "reason": "the fixture was loose", "expires": "2999-01-01"}
SLOW = {"name": "slow", "always": "wheel.velocity < 5 rad/s"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Make emulated runs of the build 1.4, and return their folders by name."""
    lab = Lab(tmp_path_factory.mktemp("made"))
    never = {"name": "never", "whenever": "time > 9 s", "then": "time > 0 s", "within": "0.1 s"}
    wanted = {
        "first": {"requirements": ["DRV-1", "DRV-2"]},
        "second": {"requirements": ["DRV-1", "DRV-2"], "seed": 2, "name": "first"},
        "failed": {"requirements": ["DRV-1"], "checks": [SLOW]},
        "invalid": {"requirements": ["DRV-1"], "checks": [never]},
        "invalid and failed": {"requirements": ["DRV-1"], "checks": [SLOW, never]},
        "tripped": {},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TWINRIG_STATE", str(lab.folder / "state"))
        runs = {}
        for name, keys in wanted.items():
            live = lab.start(
                lab.scenario(**{"name": name.replace(" ", "-"), "duration": "0.3 s"} | keys), labels={"build": "1.4"}
            )
            if name == "tripped":
                live.until(0.1).override("injected_fault", 1)
            runs[name] = live.wait().path
    return runs


class Review:
    def __init__(self, folder, made):
        self.folder, self.runs, self._made = folder, folder / "runs", made
        (folder / "requirements.csv").write_text(LIST)

    def add(self, *names, hardware=True, into="."):
        for name in names:
            copy = Path(shutil.copytree(self._made[name], self.runs / into / self._made[name].name))
            if hardware:
                relabel_as_hardware(copy)
        return copy

    def manifest(self, **keys):
        usual = {"version": 1, "profile": "requirements", "build": "1.4", "requirements": "requirements.csv"}
        (self.folder / "release.json").write_text(json.dumps({k: v for k, v in (usual | keys).items() if v}))
        return self.folder / "release.json"

    def decide(self, now=None, **keys):
        return decide(self.manifest(**keys), self.runs, now)

    def enter(self):
        for plan in sorted(self.runs.rglob("plan.json")):
            enter_run(ledger_of(self.runs), open_run(plan.parent))


@pytest.fixture
def review(tmp_path, made):
    return Review(tmp_path, made)


@pytest.fixture
def complete(review):
    review.add("first", "second")
    return review


def statuses(gate):
    return {row.id: row.status for row in gate.requirements}


def test_a_real_controller_with_an_emulated_drive_is_hardware_for_its_build_alone(lab):
    controller = Controller(lab, {}, lab.rig(changes=SERVED), duration="0.3 s", requirements=["ECU-1"])
    controller.enable()
    controller.hold(5, 0.3)
    folder = controller.live.wait().path
    edit_json(folder / "plan.json", lambda plan: plan.update(labels={"build": "1.4", "asset": "robot"}))

    def relabel_the_controller(events):
        (identified,) = (event for event in events if event["kind"] == "identified" and event["axis"] == "policy")
        identified["source"] = "hardware"

    edit_events(folder, relabel_the_controller)
    review = Review(lab.folder, {})
    review.runs = lab.runs
    lab.write("requirements.csv", "id\nECU-1\n")
    gate = review.decide()
    assert (gate.decision, gate.source) == ("release", "hardware")
    assert "the drive was emulated (wheel)" in summarise_gate(gate).splitlines()[1]

    gate = review.decide(asset_id="robot")
    assert (gate.decision, gate.source, statuses(gate)) == ("rehearsal", "emulated", {"ECU-1": "rehearsed"})
    page = Page.read(write_release_report(gate, lab.folder / "release.json", lab.runs, lab.folder / "report.html"))
    assert page.is_in_order(
        "Caveats", "never counts as hardware", "Notes from the runs", "its controller alone emulated"
    )

    edit_json(folder / "identities.json", lambda found: found.update(policy_fingerprint="a" * 64))
    for profile in ("requirements", "transfer"):
        gate = review.decide(profile=profile, policy_fingerprint="a" * 64)
        assert [run.source for run in gate.runs] == ["emulated"]


def test_a_failure_is_never_excluded_as_the_copy_of_a_run_without_failures(complete):
    harmless, broken = complete.add("invalid"), complete.add("invalid and failed")
    edit_json(broken / "plan.json", lambda plan: plan.update(started=read_json(harmless / "plan.json")["started"]))
    gate = complete.decide()
    assert (gate.decision, gate.excluded) == ("refusal", [])


def test_enough_hardware_runs_release_the_build(complete):
    gate = complete.decide()
    assert (gate.decision, gate.source, gate.missing) == ("release", "hardware", [])
    assert statuses(gate) == {"DRV-1": "passed", "DRV-2": "passed"}
    (repeats,) = gate.repeats
    assert (repeats.passed, repeats.seeds) == (2, 2)
    assert repeats.failure_rate.high == pytest.approx(1 - 0.025**0.5)


def test_an_emulated_run_never_makes_up_the_number(review):
    review.add("first")
    review.add("second", hardware=False)
    gate = review.decide(waivers=[{"question": 2, **WAIVER}])
    assert (gate.decision, gate.source) == ("rehearsal", "emulated")
    assert gap_texts(gate.needs_hardware) == "2 runs of DRV-1 on hardware; 1 so far"
    assert [test.source for test in gate.repeats] == ["emulated", "hardware"]


def test_waiving_every_requirement_does_not_turn_emulation_into_hardware(review):
    review.add("first", "second", hardware=False)
    gate = review.decide(waivers=[{"requirement": name, **WAIVER} for name in ("DRV-1", "DRV-2")])
    assert gate.decision == "rehearsal"


def test_an_untested_requirement_is_refused_until_it_is_waived_and_once_that_expires(complete):
    (complete.folder / "requirements.csv").write_text(LIST + "DRV-3,Survives a lost link,\n")
    gate = complete.decide()
    assert (gate.decision, gap_texts(gate.missing)) == (
        "refusal",
        "the requirement DRV-3 is untested: no run names it",
    )
    assert gate.missing[0].command.endswith("--require hardware --runs RUNS --label build=1.4")
    waivers = [{**WAIVER, "requirement": "DRV-3", "expires": "2900-01-31"}]
    last_day = complete.decide(datetime(2900, 1, 31, 23, 59, tzinfo=UTC), waivers=waivers)
    assert (last_day.decision, statuses(last_day)["DRV-3"]) == ("release", "untested")
    after = complete.decide(datetime(2900, 2, 1, tzinfo=UTC), waivers=waivers)
    assert (after.decision, after.waivers[0].status) == ("refusal", "expired")


def test_a_copy_of_a_run_is_no_second_run(review):
    review.add("first")
    review.add("first", into="again")
    gate = review.decide()
    assert (gate.decision, statuses(gate)["DRV-1"]) == ("refusal", "too few runs")
    assert "a copy of" in gate.excluded[0].reason


@pytest.mark.parametrize("name", ["failed", "invalid and failed", "tripped"])
def test_no_pass_undoes_a_failure_of_any_source_at_any_depth(complete, name):
    folder = complete.add(name, hardware=False, into="old/march")
    gate = complete.decide()
    assert gate.decision == "refusal"
    assert folder.name in gap_texts(gate.answers[2].missing)
    # The waiver excuses the failure. A scenario of a requirement still needs its pass.
    assert unanswered(complete.decide(waivers=[{"run": folder.name, **WAIVER}])) == ([] if name == "tripped" else [2])


def test_an_invalid_run_is_counted_as_inconclusive(review):
    review.add("first", "invalid")
    gate = review.decide()
    assert statuses(gate)["DRV-1"] == "incomplete"
    counts = [[test.attempts, test.passed, test.failed, test.inconclusive] for test in gate.repeats]
    assert counts == [[1, 1, 0, 0], [1, 0, 0, 1]]


def test_run_json_is_not_trusted(complete):
    edit_json(complete.add("failed") / "run.json", lambda result: result.update(verdict="pass", checks=[], reasons=[]))
    assert "run.json says pass, but its raw record gives fail" in gap_texts(complete.decide().missing)


def test_a_source_typed_into_run_json_is_not_trusted(review):
    for name in ("first", "second"):
        edit_json(review.add(name, hardware=False) / "run.json", lambda result: result.update(source="hardware"))
    assert review.decide().decision == "rehearsal"


@pytest.mark.parametrize("name", ["plan.json", "identities.json"])
def test_a_run_with_an_unreadable_file_is_not_excluded(complete, name):
    (complete.add("failed") / name).write_text("{")
    gate = complete.decide()
    assert (gate.decision, gate.excluded) == ("refusal", [])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("identities.json", {"devices": ["wheel"]}),
        ("run.json", {"stop": 3}),
        ("plan.json", {"signals": {"time": "s"}}),
        ("plan.json", {"checks": [{"name": "slow", "kind": "always", "expression": "absent < 1"}]}),
    ],
)
def test_an_invalid_file_in_a_run_folder_is_an_integrity_error(complete, name, change):
    folder = complete.add("invalid")
    edit_json(folder / name, lambda found: found.update(change))
    gate = complete.decide()
    assert (gate.decision, [run.name for run in gate.runs if run.integrity_errors]) == ("refusal", [folder.name])


def test_an_invalid_ledger_entry_is_refused(complete):
    with Ledger(ledger_of(complete.runs)) as ledger:
        ledger.append("run", "elsewhere", {"checks": 3})
    assert unanswered(complete.decide()) == [4]


def test_the_ledger_of_the_first_release_has_only_valid_entries(tmp_path):
    shutil.copy(SAMPLES / "ledger-format-1.sqlite", ledger_of(tmp_path))
    inventory = search(tmp_path)
    assert inventory.runs and inventory.ledger_errors == []


def test_a_failed_run_whose_folder_is_gone_still_counts(complete):
    folder = complete.add("failed")
    complete.enter()
    shutil.rmtree(folder)
    gate = complete.decide(waivers=[{"question": 4, **WAIVER}])
    assert statuses(gate)["DRV-1"] == "failed"
    assert "the ledger records it (as fail), but its folder is missing" in gap_texts(gate.missing)


def test_a_failed_run_cannot_be_moved_to_another_build_once_it_is_in_the_ledger(complete):
    folder = complete.add("failed")
    complete.enter()
    edit_json(folder / "plan.json", lambda plan: plan["labels"].update(build="1.3"))
    assert "plan.json changed after the ledger recorded its hash" in gap_texts(complete.decide().missing)


def test_a_deleted_ledger_is_detected(complete):
    complete.enter()
    assert complete.decide().decision == "release"
    ledger_of(complete.runs).unlink()
    assert "which is missing" in gap_texts(complete.decide().missing)


def test_evidence_counts_only_for_its_build_asset_and_window(complete):
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    for gate, reason in (
        (complete.decide(build="1.5"), "it tested the build 1.4, not 1.5"),
        (complete.decide(asset_id="robot-2"), "its rig emulated-odrive is not traceable to the asset robot-2"),
        (complete.decide(tomorrow, evidence_window="10 h"), "it has expired"),
        (complete.decide(tomorrow - timedelta(days=2)), "which is after this decision"),
    ):
        assert (gate.decision, set(statuses(gate).values())) == ("refusal", {"untested"})
        assert [reason in aside.reason for aside in gate.excluded] == [True, True]
    assert complete.decide(tomorrow, evidence_window="2 d", asset_id="emulated-odrive").decision == "release"


def test_a_serial_number_ties_a_run_to_its_asset(complete):
    serial = read_json(next(complete.runs.glob("*/identities.json")))["devices"]["wheel"]["serial_number"]
    own = {"asset_id": "robot-2", "authority": {"devices": {"wheel": serial.lower()}}}
    assert complete.decide(**own).decision == "release"
    gate = complete.decide(asset_id="robot-2", authority={"devices": {"wheel": "F00D"}})
    assert (gate.decision, f"the serial number {serial}," in gate.excluded[0].reason) == ("refusal", True)
    complete.add("failed")
    assert statuses(complete.decide(**own))["DRV-1"] == "failed"


def test_a_failure_that_has_expired_is_named_in_its_answer(complete):
    folder = complete.add("failed")
    gate = complete.decide(datetime.now(UTC) + timedelta(days=1), evidence_window="10 h")
    assert any(f"{folder.name} (hardware) FAILED" in finding for finding in gate.answers[2].findings)


def test_a_failure_of_another_build_is_shown_and_does_not_count(complete):
    folder = complete.add("failed")
    edit_json(folder / "plan.json", lambda plan: plan["labels"].update(build="1.3"))
    gate = complete.decide()
    assert gate.decision == "release"
    assert f"{folder.name} (hardware), which FAILED: it tested the build 1.3" in summarise_gate(gate)


def test_only_a_blocking_issue_blocks(complete):
    issue = {"id": "BUG-7", "summary": "Hums at rest", "requirements": ["DRV-2"]}
    gate = complete.decide(known_issues=[issue])
    assert (gate.decision, gate.requirements[1].known_issues) == ("release", ["BUG-7"])
    assert unanswered(complete.decide(known_issues=[issue | {"blocking": True}])) == [5]


def test_it_says_what_changed_since_a_stored_answer(complete):
    shutil.copy(SAMPLES / "gate-1.json", complete.folder / "last.json")
    differences = complete.decide(previous="last.json").changes.differences
    assert "build: 1.3 became 1.4" in differences
    assert "the requirement DRV-12 was dropped" in differences
    assert "the requirement DRV-1 is new" in differences
    assert "the scenario lossy-link is no longer run" in differences


def test_the_answer_is_the_same_elsewhere_and_nothing_is_written(complete, tmp_path_factory):
    complete.add("failed")
    complete.enter()
    first = complete.decide()
    moved = Path(shutil.copytree(complete.folder, tmp_path_factory.mktemp("moved") / "here"))
    before = {path: path.stat().st_mtime_ns for path in moved.rglob("*")}
    assert decide(moved / "release.json", moved / "runs", first.decided_at) == first
    assert before == {path: path.stat().st_mtime_ns for path in moved.rglob("*")}
    assert InputFile(root="manifest", path="requirements.csv") in first.inputs


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"requirements": "gone.csv"}, "release.json:1: requirements is gone.csv, but there is no file"),
        ({"previous": "requirements.csv"}, "is not a gate that twinrig wrote"),
        ({"waivers": [{"question": 2, "reason": "none", "expires": "2030-01-01"}]}, r"waivers\[0\].author is missing"),
        ({"waivers": [{**WAIVER, "question": 2, "expires": "01/02/2030"}]}, "YYYY-MM-DD"),
        ({"waivers": [WAIVER]}, "must name exactly one of: question"),
        ({"policy_fingerprint": "a"}, "at least its first 12"),
    ],
)
def test_a_bad_manifest_names_its_key(review, keys, words):
    with pytest.raises(FileError, match=words):
        review.decide(**keys)


@pytest.mark.slow
def test_the_command_exits_with_0_only_for_a_release(review, lab):
    manifest = review.manifest()
    assert lab.command("gate", manifest).returncode == 1
    copies = [review.add(name, hardware=False) for name in ("first", "second")]
    rehearsal = lab.command("gate", manifest, "--json", "--out", "review")
    assert (rehearsal.returncode, json.loads(rehearsal.stdout)["decision"]) == (1, "rehearsal")
    assert json.loads((lab.folder / "review" / "gate.json").read_text()) == json.loads(rehearsal.stdout)
    assert "rehearsal" in (lab.folder / "review" / "report.html").read_text().lower()
    for copy in copies:
        relabel_as_hardware(copy)
    release = lab.command("gate", manifest)
    assert (release.returncode, release.stdout.split("  ")[0]) == (0, "RELEASE (hardware)")
    kept = (lab.folder / "review" / "gate.json").read_text()
    assert lab.command("gate", review.manifest(previous="review/gate.json"), "--out", "review").returncode == 2
    assert (lab.folder / "review" / "gate.json").read_text() == kept
    assert lab.command("gate", "absent.json").returncode == 2
