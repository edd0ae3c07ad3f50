"""A test cannot change a drive setting that a safeguard relies on."""

import pytest

import twinrig
from twinrig import FileError
from twinrig.api import Bench
from twinrig.runner.options import Options
from twinrig.schema.rig import load_rig
from twinrig.util.errors import ConfigError


@pytest.mark.parametrize(
    ("rig", "setting"),
    [
        ("emulated-odrive-ascii", '{config.dc_max_negative_current: "-50"}'),
        ("emulated-odrive-ascii", '{axis0.motor.config.current_lim: "50"}'),
        ("emulated-moteus", '{servo.default_timeout_s: "0.05"}'),
        ("emulated-moteus", '{servo.max_current_A: "100"}'),
        ("emulated-odrive-ascii", '{axis0.controller.config.enable_overspeed_error: "0"}'),
        ("emulated-odrive-ascii", '{axis0.encoder.config.cpr: "81920"}'),
        ("emulated-cia402", '{"0x6085": "1"}'),
        ("emulated-cia402", '{"0x6072": "3000"}'),
        ("emulated-cia402", '{"0x605A": "0"}'),
    ],
)
def test_a_test_cannot_configure_a_guard_on_a_bench(lab, rig, setting):
    path = lab.rig(rig, {f"links.{'uart' if 'ascii' in rig else 'can0'}.channel": str(lab.folder / "port")})
    with pytest.raises(FileError, match="a test cannot change"):
        Bench(Options(path, runs=lab.runs), lab.folder).start(lab.scenario(), set={"axes.wheel.configure": setting})


@pytest.mark.parametrize(
    ("rig", "name", "keys"),
    [
        ("emulated-odrive-ascii", "axis0.controller.config.vel_gain", {}),
        ("emulated-moteus", "servo.pid_dq.ki", {}),
        ("emulated-cia402", "0x60F9:1", {}),
        ("emulated-cia402", "0x6065", {"axes.wheel.adjustable": ["0x6065"]}),
    ],
)
def test_a_test_may_change_loop_gains_and_what_the_rig_lists(lab, rig, name, keys):
    axis = load_rig(lab.rig(rig, keys)).axes["wheel"]
    assert axis.check_test_may_set(name) is None
    with pytest.raises(ConfigError, match="a test cannot change"):
        axis.check_test_may_set("0x6066")


@pytest.mark.parametrize(
    "change", [{"axes.wheel.limits.torque": "0.5 N*m"}, {"axes.wheel.configure": '{servo.max_current_A: "100"}'}]
)
def test_a_test_cannot_change_a_safeguard_through_the_run_function(lab, change):
    path = lab.rig("emulated-moteus", {"links.can0.channel": str(lab.folder / "port")})
    with pytest.raises(FileError, match="a test cannot change"):
        twinrig.run(lab.scenario(), path, set=change, runs=lab.runs)


def test_two_different_seeds_are_refused(lab):
    assert lab.run(changes={"seed": 5}, seed=5).result["seed"] == 5
    with pytest.raises(FileError, match="--set seed"):
        lab.run(changes={"seed": 5}, seed=1)
