"""`twinrig demo release`."""

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.lab import ROOT, SAMPLES
from twinrig.cli import release_demo


def commands_in(text):
    return re.findall(r"^(?:\$ )?(twinrig (?!demo).*)$", text.replace(" \\\n  ", " "), re.MULTILINE)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_demo_ends_as_a_verified_rehearsal(lab):
    out = lab.folder / "a {review}, #1"
    out.mkdir()
    (out / "key.pub").write_text("the user's own")
    words = [sys.executable, "-m", "twinrig", "demo", "release", "--out", out, "--json"]
    done = subprocess.run(words, cwd=lab.folder, capture_output=True, text=True, timeout=1100, check=False)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["decision"], found["source"]) == ("rehearsal", "emulated")
    assert [(answer["answered"], answer["waived"]) for answer in found["answers"]] == [(True, False)] * 8
    assert "REHEARSAL" in (out / "report.html").read_text()
    assert (out / "key-earlier-1.pub").read_text() == "the user's own"
    assert commands_in(done.stderr) == commands_in((ROOT / "docs" / "release.md").read_text())

    assert "only for this demo" in done.stderr
    assert not [path for path in out.rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()]
    with zipfile.ZipFile(out / "bundle.zip") as bundle:
        assert not [name for name in bundle.namelist() if b"PRIVATE KEY" in bundle.read(name)]
    verified = lab.command("verify", out / "bundle.zip", "--key", out / "key.pub", "--json")
    assert (verified.returncode, json.loads(verified.stdout)["decision"]) == (0, "rehearsal")


@pytest.fixture
def signing_only(monkeypatch):
    """Replace the demo's steps by one that only writes its output files. Return the bundle's gate document."""
    gate = json.loads((SAMPLES / "gate-1.json").read_text())

    def sign():
        for name in ("report.html", "key.pub"):
            Path(name).write_text(Path.cwd().name)
        with zipfile.ZipFile("bundle.zip", "w") as bundle:
            bundle.writestr("gate.json", json.dumps(gate))

    for step in ("_calibrate", "_map", "_pilot"):
        monkeypatch.setattr(release_demo, step, lambda: None)
    monkeypatch.setattr(release_demo, "_sign", sign)
    return gate


def test_a_second_demo_overwrites_no_file(tmp_path, signing_only):
    release_demo.run_release_demo(tmp_path)
    (tmp_path / "report.html").write_text("with a reviewer's remarks")
    release_demo.run_release_demo(tmp_path)
    texts = {path.relative_to(tmp_path).as_posix(): path.read_text() for path in tmp_path.rglob("*.html")}
    assert texts == {
        "release-1/report.html": "release-1",
        "release-2/report.html": "release-2",
        "report.html": "release-2",
        "report-earlier-1.html": "with a reviewer's remarks",
    }
    assert [path.name for path in tmp_path.glob("*.pub")] == ["key.pub"]


def test_a_demo_that_ends_in_a_refusal_fails(tmp_path, signing_only):
    signing_only["decision"] = "refusal"
    with pytest.raises(release_demo.Stopped):
        release_demo.run_release_demo(tmp_path)
    assert not (tmp_path / "bundle.zip").exists()


def test_an_output_path_that_is_a_file_is_refused(lab):
    done = lab.command("demo", "release", "--out", lab.write("taken", "text"), "--json")
    assert done.returncode == 2
    assert "Give another folder" in json.loads(done.stdout)["error"]
