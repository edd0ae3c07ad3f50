"""`bundle` and `verify`, on emulated runs."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from support import release as transfer
from support.bundles import members_of, write_archive
from support.cli import twinrig
from support.lab import SAMPLES, Lab
from twinrig.ledger.store import Ledger
from twinrig.release.bundle.archive import LIST_FILE, SIGNATURE_FILE, BundleInfo, pack
from twinrig.release.bundle.signing import read_private_key, read_public_key
from twinrig.release.bundle.verify import verify_bundle

MANIFEST = {"version": 1, "profile": "requirements", "build": "1.4", "requirements": "../lists/requirements.csv"}
POLICY = """
from pathlib import Path
import twinrig
Path({mark!r}).touch()

@twinrig.policy(reads={{}}, writes={{"velocity": "rad/s"}})
def cruise(inputs, outputs, parameters, state, clock):
    outputs.velocity = 3.0
"""
slow = pytest.mark.slow


class Release:
    def __init__(self, folder):
        self.folder, self.runs, self.path = folder, folder / "runs", folder / "bundle.zip"
        self.manifest = folder / "release" / "release.json"

    def bundle(self, *more):
        return twinrig(
            "bundle", self.manifest, "--runs", self.runs, "--key", self.folder / "k", "--out", self.path, *more
        )

    def problems(self):
        found = verify_bundle(self.path, read_public_key(self.folder / "k.pub"))
        assert found.intact == (not found.problems) == bool(found.decision)
        return "\n".join(found.problems)

    def unzip(self):
        shutil.unpack_archive(self.path, self.folder / "open")
        return self.folder / "open"

    def sign_again(self, **changes):
        """Pack and sign the files from `unzip` again, as the key's owner could after editing them."""
        listed = json.loads(members_of(self.path)[LIST_FILE]) | changes
        info = BundleInfo(**{key: listed[key] for key in ("twinrig", "manifest", "runs", "ledger_head")})
        for name in (LIST_FILE, SIGNATURE_FILE):
            (self.folder / "open" / name).unlink(missing_ok=True)
        pack(self.folder / "open", info, read_private_key(self.folder / "k"), self.path)


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("made"))
    release = Release(lab.folder)
    for folder in ("release", "lists"):
        (lab.folder / folder).mkdir()
    lab.write("release/release.json", json.dumps(MANIFEST))
    lab.write("lists/requirements.csv", "id,text\nDRV-1,Keeps below its speed\n")
    lab.write("policy.py", POLICY.format(mark=str(lab.folder / "code-ran")))
    twinrig("keygen", lab.folder / "k")
    twinrig("ledger", "init", "--runs", lab.runs)
    policy = {"kind": "./policy.py:cruise", "connect": {"velocity": "wheel.command.velocity"}}
    checks = [{"name": "slow", "always": "wheel.velocity < 5 rad/s"}]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TWINRIG_STATE", str(lab.folder / "state"))
        scenario = lab.scenario(duration="0.2 s", policy=policy, checks=checks, requirements=["DRV-1"])
        assert lab.run(scenario, labels={"build": "1.4"}).verdict == "pass"
        assert lab.run(lab.scenario(duration="0.3 s", checks=checks), labels={"build": "1.3"}).verdict == "fail"
    twinrig("ledger", "risk", "no wet floor yet", "--by", "test lead", "--runs", lab.runs)
    written = release.bundle()
    assert written.exit_code == 0, written.stderr
    (lab.folder / "code-ran").unlink()
    return lab.folder


@pytest.fixture
def release(made, tmp_path):
    return Release(shutil.copytree(made, tmp_path / "copy"))


def test_a_bundle_of_format_1_is_still_intact():
    verified = twinrig("verify", SAMPLES / "bundle-format-1.zip", "--key", SAMPLES / "bundle-format-1.pub", "--json")
    assert verified.exit_code == 0, verified.stdout
    found = json.loads(verified.stdout)
    assert (found["decision"], found["current_decision"]) == ("rehearsal", "refusal")
    assert found["rule_changes"][0].startswith("the decision was rehearsal, and is now refusal: ")


@pytest.mark.parametrize(
    ("pattern", "old", "new", "named"),
    [
        ("gate.json", '"decision": "rehearsal"', '"decision": "release"', "source is hardware"),
        ("evidence/**/run.json", '"source": "emulated"', '"source": "hardware"', "source is hardware"),
        ("evidence/**/run.json", '"broken": false', '"broken": true', "broken is True"),
    ],
)
def test_earlier_rules_excuse_no_contradiction_of_the_raw_records(tmp_path, pattern, old, new, named):
    release = Release(tmp_path)
    shutil.copy(SAMPLES / "bundle-format-1.zip", release.path)
    twinrig("keygen", tmp_path / "k")
    replace(max(release.unzip().glob(pattern)), old, new)
    release.sign_again()
    assert named in release.problems()


@slow
def test_a_new_bundle_cannot_claim_earlier_rules(release):
    for old, new in (
        ('"rules_version": 2', '"rules_version": 1'),
        ('"decision": "rehearsal"', '"decision": "refusal"'),
    ):
        replace((release.folder / "open" if "decision" in old else release.unzip()) / "gate.json", old, new)
    release.sign_again()
    assert "decision is refusal, and the records give rehearsal" in release.problems()


def test_a_missing_file_is_usage_and_a_file_that_is_no_bundle_is_not_intact(tmp_path):
    bundle, key = SAMPLES / "bundle-format-1.zip", SAMPLES / "bundle-format-1.pub"
    pairs = [(bundle, tmp_path / "absent"), (tmp_path / "absent", key), (key, key)]
    assert [twinrig("verify", first, "--key", second).exit_code for first, second in pairs] == [2, 2, 1]


@slow
def test_an_intact_bundle_says_that_it_is_a_rehearsal_and_needs_nothing_else(release):
    shutil.rmtree(release.runs)
    verified = twinrig("verify", release.path, "--key", release.folder / "k.pub")
    assert verified.exit_code == 0
    assert all(words in verified.stdout for words in ("INTACT", "REHEARSAL", "(emulated)", "2 verdicts", "wet floor"))
    assert b"rehearsal" in members_of(release.path)["report.html"].lower()


@slow
def test_a_policys_bundle_holds_its_analyses_and_is_decided_again_by_another_process(lab):
    (folder := lab.folder / "review").mkdir()
    evidence = transfer.Release(folder, transfer.make_runs(lab), hardware=False)
    gate = evidence.decide()
    twinrig("keygen", lab.folder / "k")
    written = lab.command("bundle", folder / "release.json", "--runs", evidence.runs, "--key", "k")
    assert written.returncode == 0, written.stderr
    shutil.rmtree(folder)
    found = json.loads(lab.command("verify", "bundle.zip", "--key", "k.pub", "--json").stdout)
    assert (found["decision"], found["notes"]) == (gate.decision, []) == ("rehearsal", [])
    assert "evidence/runs/map/episodes.parquet" in members_of(lab.folder / "bundle.zip")


@slow
def test_a_refusal_is_intact_too(release):
    shutil.rmtree(release.runs)
    release.runs.mkdir()
    assert json.loads(release.bundle("--json").stdout)["decision"] == "refusal" and not release.problems()


@slow
def test_every_member_is_named_when_it_is_changed_dropped_or_duplicated(release):
    members = members_of(release.path)
    assert len(members) > 20
    for name, content in members.items():
        others = {other: members[other] for other in members if other != name}
        changed = bytes([content[0] ^ 1]) + content[1:]
        for more, words in (([changed], "was changed"), ([], "was dropped"), ([changed, content], "is duplicated")):
            write_archive(release.path, others, *((name, each) for each in more), method=0)
            assert name in (problems := release.problems()) and words in problems
    write_archive(release.path, members, ("evidence/runs/more.json", b"{}"))
    assert release.problems() == "evidence/runs/more.json was added"


@slow
@pytest.mark.parametrize(
    ("pattern", "old", "new", "named"),
    [
        ("evidence/runs/*/run.json", '"verdict": "fail"', '"verdict": "pass"', "verdict is pass, and the records give"),
        ("evidence/runs/*/run.json", '"source": "emulated"', '"source": "hardware"', "run.json: source is hardware"),
        ("evidence/runs/*/run.json", '"margin": -', '"margin": ', "run.json: checks[0].margin"),
        ("evidence/runs/*/events.jsonl", '"emulated"', '"hardware"', "events.jsonl was changed since entry"),
        (
            "evidence/runs/*/plan.json",
            '"checks"',
            '"cheques"',
            "run.json: verdict is fail, and the records give invalid",
        ),
        ("gate.json", '"decision": "rehearsal"', '"decision": "release"', "gate.json: decision is release"),
        ("gate.json", '"decided_at": "', '"decided_at": "x', "gate.json: is damaged at decided_at"),
        ("evidence/lists/*.csv", "speed\n", "speed\nDRV-2,Untested\n", "the records give refusal"),
        ("evidence/release/*.json", "../lists", "../../../lists", "which is outside the bundle"),
    ],
)
def test_an_edited_bundle_is_refused_though_it_is_properly_signed(release, pattern, old, new, named):
    replace(max(release.unzip().glob(pattern)), old, new)
    release.sign_again()
    assert named in release.problems()


@slow
def test_another_release_may_change_the_wording_but_not_the_decision(release):
    replace(gate := release.unzip() / "gate.json", "judged again", "judged anew")
    release.sign_again()
    assert "gate.json: answers[" in release.problems()
    release.sign_again(twinrig="0.0.1")
    verified = twinrig("verify", release.path, "--key", release.folder / "k.pub")
    assert verified.exit_code == 0 and "judged anew" in verified.stdout and "0.0.1 made it" in verified.stdout
    replace(gate, '"decision": "rehearsal"', '"decision": "release"')
    release.sign_again(twinrig="0.0.1")
    assert "decision is release" in release.problems()


@slow
def test_signing_again_keeps_a_bundle_intact_and_an_edited_report_is_noted(release):
    report, words = release.unzip() / "report.html", ("verify", release.path, "--key", release.folder / "k.pub")
    release.sign_again()
    assert (verified := twinrig(*words)).exit_code == 0 and "report.html" not in verified.stdout
    replace(report, "REHEARSAL", "RELEASE")
    release.sign_again()
    assert "report.html is signed, but is NOT the page" in twinrig(*words).stdout


@slow
@pytest.mark.parametrize("number", range(1, 6))
@pytest.mark.parametrize("statement", ["DELETE FROM entries", "UPDATE entries SET time = '2020'"])
def test_any_ledger_row_is_named_in_a_properly_signed_bundle(release, statement, number):
    with closing(sqlite3.connect(release.unzip() / "evidence/runs/ledger.sqlite")) as database:
        database.executescript(
            f"DROP TRIGGER no_delete; DROP TRIGGER no_update; {statement} WHERE number = {number};"
            "UPDATE sqlite_sequence SET seq = (SELECT max(number) FROM entries)"
        )
    release.sign_again()
    assert f"evidence/runs/ledger.sqlite: entry {number} " in release.problems()


@slow
def test_a_row_beyond_the_signed_head_is_named(release):
    with Ledger(release.unzip() / "evidence/runs/ledger.sqlite") as ledger:
        ledger.append("restoration", "robot", {})
    release.sign_again()
    assert "ledger.sqlite: it ends at 6:" in release.problems()


WATCHED = """
import os, sys, tempfile
from twinrig.cli import main
tempfile.gettempdir()
def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) or event in ("os.mkdir", "sqlite3.connect")
    if writes or event.startswith(("socket.connect", "subprocess.")):
        print("touched", arguments[0], file=sys.stderr)
sys.addaudithook(watch)
main()
"""


@slow
def test_verifying_runs_no_code_of_the_bundle_and_writes_only_in_its_own_folder(release, made, tmp_path, monkeypatch):
    assert any(name.endswith("policy.py") for name in members_of(release.path))
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    words = [sys.executable, "-B", "-c", WATCHED, "verify", release.path, "--key", release.folder / "k.pub"]
    verified = subprocess.run(words, capture_output=True, text=True, check=True)
    touched = [line.removeprefix("touched ") for line in verified.stderr.splitlines()]
    assert touched and [path for path in touched if not path.startswith(f"{temporary}/twinrig-verify-")] == []
    assert not (made / "code-ran").exists() and not list(temporary.iterdir())


@slow
def test_a_key_beside_the_runs_stays_out_and_one_inside_a_run_stops_the_bundle(release):
    shutil.copy(release.folder / "k", release.runs)
    assert release.bundle().exit_code == 0
    assert not any(b"PRIVATE KEY-----" in content for content in members_of(release.path).values())
    shutil.copy(release.folder / "k", max(release.runs.glob("2*")) / "notes.txt")
    assert "notes.txt: holds a private key" in release.bundle().stderr


@slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda r: replace(max(r.runs.glob("*/run.json")), '"fail"', '"pass"'), "verdict is pass"),
        (lambda r: (max(r.runs.glob("2*")) / "link").symlink_to(r.manifest), "is a link"),
        (lambda r: (max(r.runs.glob("2*")) / "a\\b").touch(), "Rename it"),
        (lambda r: replace(r.manifest, "..", str(r.folder)), "Give a relative path"),
        (lambda r: (r.runs / "ledger.sqlite").unlink(), "is gone, though the run"),
        (lambda r: shutil.rmtree(r.runs), "is not a folder"),
    ],
)
def test_what_could_not_be_verified_is_not_signed_and_the_old_bundle_stays(release, change, cause):
    before = release.path.read_bytes()
    change(release)
    refused = release.bundle()
    assert refused.exit_code == 2 and cause in refused.stderr
    assert release.path.read_bytes() == before and not list(release.folder.glob(".*"))
