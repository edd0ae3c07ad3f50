"""A command's arguments and output stay out of the run folder, unless the rig says that they are public."""

import pytest

from twinrig import FileError
from twinrig.runner.actions.command import log_path
from twinrig.schema.action import WHY_WITHHELD

SCRIPT = '#!/bin/sh\necho "token $1, and $(cat key.txt)"\nexit ${STATUS:-0}\n'


def run_with(lab, action, **options):
    lab.write("relay.sh", SCRIPT).chmod(0o755)
    lab.write("key.txt", "FROM_A_FILE")
    rig = lab.rig(changes={"clock": "virtual", "actions.lamp": action})
    return lab.run(lab.scenario(actions=[{"at": "0.1 s", "do": "lamp"}]), rig, None, arm=True, **options)


def stored_text(run):
    return b"".join(path.read_bytes() for path in run.path.rglob("*") if path.is_file()).decode(errors="replace")


@pytest.mark.parametrize("status", ["0", "3"])
@pytest.mark.parametrize("argument", ["AS_TYPED", "${env:TOKEN}"])
def test_no_secret_reaches_the_run_folder(lab, monkeypatch, argument, status):
    monkeypatch.setenv("TOKEN", "FROM_THE_ENVIRONMENT")
    monkeypatch.setenv("STATUS", status)
    run = run_with(lab, {"command": f"./relay.sh {argument}"})
    assert run.verdict == ("pass" if status == "0" else "aborted")
    assert "./relay.sh" in stored_text(run)
    assert [word for word in ("AS_TYPED", "FROM_THE_ENVIRONMENT", "FROM_A_FILE") if word in stored_text(run)] == []
    if status != "0":
        assert f"exit status 3: its output is in {log_path()}" in run.reasons[0]
        assert "FROM_A_FILE" in log_path().read_text() and log_path().stat().st_mode & 0o077 == 0


def test_a_public_action_is_recorded_without_the_values_of_its_variables(lab, monkeypatch):
    monkeypatch.setenv("TOKEN", "FROM_THE_ENVIRONMENT")
    run = run_with(lab, {"command": "./relay.sh ${env:TOKEN}", "public": True})
    assert run.result["actions"][0]["output"] == "token ${env:TOKEN}, and FROM_A_FILE"
    assert "FROM_THE_ENVIRONMENT" not in stored_text(run)


def test_a_missing_variable_blocks_the_run_before_it_arms(lab):
    run = run_with(lab, {"command": "./relay.sh ${env:NO_SUCH_TOKEN}"})
    assert run.reasons == ["the action lamp needs the environment variable NO_SUCH_TOKEN. Set it."]


def test_a_run_folders_rig_does_not_run_a_command_without_its_arguments(lab):
    rig = lab.rig(changes={"clock": "virtual", "actions.lamp": {"command": f"touch {lab.folder}/lit"}})
    scenario = lab.scenario(actions=[{"at": "0.1 s", "do": "lamp"}])
    run = lab.run(scenario, lab.run(scenario, rig, None, arm=True).path / "rig.yaml", None, arm=True)
    assert (run.verdict, WHY_WITHHELD in run.reasons[0]) == ("blocked", True)


def test_a_secret_in_the_first_item_or_in_another_actions_variable_stays_out(lab, monkeypatch):
    monkeypatch.setenv("PDU_TOKEN", "s3cr3t-variable")
    actions = {
        "say": {"command": "printenv PDU_TOKEN", "public": True},
        "other": {"command": ["true", "${env:PDU_TOKEN}"]},
        "glued": {"command": ["./pdu --token s3cr3t-glued"]},
    }
    scenario = lab.scenario(actions=[{"at": "0.1 s", "do": "say"}, {"at": "0.2 s", "do": "glued"}])
    run = lab.run(scenario, lab.rig(changes={"clock": "virtual", "actions": actions}), None, arm=True)
    assert [action["worked"] for action in run.result["actions"]] == [True, False]
    assert [path.name for path in run.path.iterdir() if b"s3cr3t" in path.read_bytes()] == []
    with pytest.raises(FileError, match="sets a variable"):
        lab.prepare(rig=lab.rig(changes={"actions.pdu": {"command": "TOKEN=s3cr3t ./pdu"}}))
