"""A test cannot change a drive setting that a safeguard relies on."""

import pytest

from twinrig import FileError
from twinrig.api import Bench
from twinrig.bench.options import Options


@pytest.mark.parametrize(
    ("rig", "setting"),
    [
        ("emulated-odrive-ascii", '{config.dc_max_negative_current: "-50"}'),
        ("emulated-odrive-ascii", '{axis0.motor.config.current_lim: "50"}'),
        ("emulated-moteus", '{servo.default_timeout_s: "0.05"}'),
        ("emulated-cia402", '{"0x6072": "3000"}'),
        ("emulated-cia402", '{"0x605A": "0"}'),
    ],
)
def test_a_test_cannot_configure_a_guard_on_a_bench(lab, rig, setting):
    path = lab.rig(rig, {f"links.{'uart' if 'ascii' in rig else 'can0'}.channel": str(lab.folder / "port")})
    with pytest.raises(FileError, match="a test cannot change"):
        Bench(Options(path, runs=lab.runs), lab.folder).start(lab.scenario(), set={"axes.wheel.configure": setting})
