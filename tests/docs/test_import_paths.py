"""Every import path that a released manual shows still works."""

import json
import pkgutil

import pytest

from twinrig.evidence.gate.decision import decide

RELEASED = [
    "twinrig.evidence.gate.decision:decide",
    "twinrig.evidence.ledger.explaining:explain_action",
    "twinrig.logs.reading:Decoding",
    "twinrig.logs.reading:read_log",
    "twinrig.models.foreign:include_folder",
    "twinrig.models.servo:DRIVE_INPUTS",
    "twinrig.models.servo:LoopGains",
    "twinrig.models.servo:MOTION",
    "twinrig.models.servo:servo_torque",
]


@pytest.mark.parametrize("name", RELEASED)
def test_it_can_be_imported(name):
    assert pkgutil.resolve_name(name)


def test_decide_returns_what_the_command_prints(lab):
    manifest = lab.write("release.json", '{"version": 1}')
    printed = json.loads(lab.command("gate", manifest, "--runs", lab.runs, "--json").stdout)
    decided = decide(manifest, lab.runs, now=printed["decided_at"])
    assert (decided["decision"], decided["answers"]) == ("refusal", printed["answers"])
