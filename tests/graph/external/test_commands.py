"""Replay, lint, emulate and doctor with an external controller."""

import os

import pytest

from support.roles import EXTERNAL, SERVED, Controller, example
from twinrig.cli.rigs import emulate
from twinrig.runner.executors.ports import _aliased
from twinrig.runner.options import Options
from twinrig.schema.rig import load_rig
from twinrig.schema.scenario import load_scenario
from twinrig.tools.doctor import examine
from twinrig.tools.lint import lint_file
from twinrig.tools.replay.ablation import negative_control
from twinrig.tools.replay.open_loop import run_open_loop
from twinrig.tools.replay.rejudge import rejudge
from twinrig.tools.replay.replay import prepare_replay
from twinrig.tools.replay.shrink import shrink
from twinrig.util.errors import Blocked, FileError


def test_a_recording_can_be_judged_again_but_not_run_again(lab):
    controller = Controller(lab, SERVED, duration="0.3 s")
    controller.enable()
    controller.hold(20, 1)
    run, graph = controller.live.wait(), controller.live.session.graph
    slow = load_scenario(lab.scenario(checks=[{"name": "slow", "never": "wheel.command.velocity > 10 rad/s"}]))
    assert rejudge(run, slow)[0].verdict == "fail"
    with pytest.raises(FileError, match=r"is external.*--checks"):
        prepare_replay(run, Options())
    with pytest.raises(FileError, match="external controller"):
        run_open_loop(run, slow)
    with pytest.raises(FileError, match="is external"):
        shrink(graph.scenario, graph.rig)
    assert "its controller cannot be simulated" in negative_control(graph, run).text


def test_lint_assumes_a_served_rig_for_an_external_policy(lab):
    def errors(expression):
        scenario = lab.scenario(policy=EXTERNAL | {"start": "ignition"}, checks=[{"name": "a", "always": expression}])
        return lint_file(str(scenario), Options())["errors"]

    assert errors("left.command.velocity < right.velocity") == []
    assert "Did you mean left.command.velocity" in errors("left.command.velocty < 1 rad/s")[0]
    assert lint_file(str(example("ecu-frozen-counter")), Options())["errors"] == []


def test_emulating_on_an_existing_port_needs_arm(lab):
    rig = str(lab.rig("emulated-odrive", {"links.can0": {"interface": "socketcan", "channel": "vcan-absent"}}))
    with pytest.raises(Blocked, match=r"not armed.*vcan-absent"):
        emulate(rig)


@pytest.mark.parametrize(
    ("rig", "scenarios"),
    [
        ("ecu-served", ["ecu-cruise", "ecu-frozen-counter", "ecu-drive-fault"]),
        ("ecu-gateway", ["ecu-cruise", "ecu-frozen-counter", "ecu-drive-fault"]),
        ("ecu-observed", ["ecu-cruise"]),
    ],
)
def test_the_shipped_files_pass_lint(rig, scenarios):
    for given in (rig, *map(example, scenarios)):
        assert lint_file(given, Options(rig)) == {"file": given, "ok": True, "errors": [], "warnings": []}


def test_a_served_drive_is_emulated_only_by_a_run():
    with pytest.raises(FileError, match="its drives are served"):
        emulate("ecu-served")
    assert "a run creates this port" in next(examine(load_rig("ecu-served", "lockstep"))).found


def test_an_alias_is_taken_over_only_from_a_dead_run(tmp_path):
    alias, (master, slave) = tmp_path / "ecu", os.openpty()
    alias.symlink_to(os.ttyname(slave))
    with pytest.raises(Blocked, match="another run"), _aliased(alias, "ours"):
        pass
    os.close(slave)
    os.close(master)
    with _aliased(alias, "ours"):
        assert os.readlink(alias) == "ours"
    assert not alias.is_symlink()
