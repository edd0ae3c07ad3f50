"""The `labgrid` key, and runs that get no further than it. No coordinator is reached."""

import pytest

from twinrig.record.events import EngineLaunched
from twinrig.runner.labgrid.lease import holding_place, place_environment
from twinrig.schema.rig import load_rig
from twinrig.tools.doctor import examine
from twinrig.tools.stop import load_rig_to_stop
from twinrig.util.errors import Blocked, FileError

KEYS = {"place": "bench-3", "coordinator": "127.0.0.1:1", "client": "./absent/labgrid-client"}


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in ("LG_COORDINATOR", "TWINRIG_LABGRID_CLIENT"):
        monkeypatch.delenv(name, raising=False)


def fake_client(lab, script):
    """Write a shell script that replaces labgrid-client and connects to nothing."""
    path = lab.write("client", f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def test_the_keys_are_read(lab):
    place = load_rig(lab.rig(changes={"labgrid": KEYS | {"coordinator": "[::1]", "max_silence": "5000 ms"}})).place
    assert (place.place, place.coordinator, place.max_silence) == ("bench-3", "[::1]:20408", 5.0)
    assert place.client == str(lab.folder / "absent" / "labgrid-client")


@pytest.mark.parametrize(
    ("key", "value", "fix"),
    [
        ("place", "--kick", "the name of one place"),
        ("place", "+TOKEN", "the name of one place"),
        ("place", "bench 3", "the name of one place"),
        ("coordinator", "ws://lab:20408/ws", "write HOST:PORT"),
        ("coordinator", "lab:70000", "write HOST:PORT"),
        ("client", ["labgrid-client"], "the path of labgrid-client"),
        ("max_silence", "100 ms", "at least 5 s"),
        ("cordinator", "lab", "coordinator"),
    ],
)
def test_a_bad_key_is_named_and_does_not_prevent_a_stop(lab, key, value, fix):
    rig = lab.rig(changes={"labgrid": KEYS | {key: value}})
    with pytest.raises(FileError, match=rf"{rig.name}:\d+: labgrid\.{key} .*{fix}"):
        load_rig(rig)
    assert list(load_rig_to_stop(str(rig), [])[0].axes) == ["wheel"]


@pytest.mark.parametrize("form", ["sim", "lockstep", "emulated"])
def test_a_simulated_or_emulated_rig_acquires_no_place(lab, form):
    rig = load_rig(lab.rig(changes={"labgrid": KEYS}), form)
    with holding_place(rig, 0.0):
        assert place_environment(rig) == {}


def test_a_missing_client_blocks_a_run_before_anything_starts(lab):
    run = lab.run(rig=lab.rig(changes={"labgrid": KEYS}), form=None)
    assert run.verdict == "blocked"
    assert "there is no program" in run.reasons[0] and "TWINRIG_LABGRID_CLIENT" in run.reasons[0]
    assert not run.record.events_of(EngineLaunched)


def test_the_doctor_queries_no_drive_without_the_place(lab):
    findings = examine(load_rig(lab.rig(changes={"labgrid": KEYS})))
    first, second = next(findings), next(findings)
    assert (first.level, first.subject, second.subject) == ("problem", "labgrid", "links")


@pytest.mark.parametrize(("variable", "words"), [("", "no coordinator is named"), ("a b", "LG_COORDINATOR is 'a b'")])
def test_no_coordinator_is_assumed(lab, monkeypatch, variable, words):
    monkeypatch.setenv("LG_COORDINATOR", variable)
    monkeypatch.setenv("TWINRIG_LABGRID_CLIENT", fake_client(lab, "exit 1"))
    rig = load_rig(lab.rig(changes={"labgrid": {"place": "bench-3"}}))
    with pytest.raises(Blocked, match=words), holding_place(rig, 0.0):
        pass


@pytest.mark.parametrize(
    ("script", "words"), [("echo fine", "does not describe a place"), ("echo broken >&2; exit 3", "failed: broken")]
)
def test_a_program_that_is_no_client_gives_no_place(lab, script, words):
    rig = load_rig(lab.rig(changes={"labgrid": KEYS | {"client": fake_client(lab, script)}}))
    with pytest.raises(Blocked, match=words), holding_place(rig, 0.0):
        pass
