"""The CiA 402 driver against durand, a third-party CANopen stack, with a fast and a slow device loop."""

from contextlib import closing

import pytest

from support.durand_drive import DISABLED, DurandDrive
from support.lab import LOOSE_TIMING
from support.retries import must_stop
from twinrig.record.events import AxisArmed
from twinrig.schema.rig import load_rig
from twinrig.tools.stop import stop_rig

RIG = """version: 1
name: durand
links:
  can0: {{interface: slcan, bitrate: 1000000, channel: {channel}}}
axes:
  wheel:
    driver: cia402
    link: can0
    node: 1
    eds: durand.eds
    counts_per_turn: 16384
    rated_torque: 0.5 N*m
    watchdog: 300 ms
    limits: {{velocity: 60 rad/s, torque: 0.4 N*m, readback_age: 300 ms}}
"""


@pytest.mark.realtime
@pytest.mark.parametrize(("loop_s", "velocity_mode"), [(0.001, 9), (0.02, 9), (0.005, 3)])
def test_the_drive_is_armed_run_stopped_and_restored(lab, loop_s, velocity_mode):
    check = {"name": "speed", "always": "abs(wheel.velocity - 20 rad/s) < 1 rad/s", "between": ["0.7 s", "1 s"]}
    with closing(DurandDrive(loop_s, velocity_mode)) as drive:
        lab.write("durand.eds", drive.node.eds.content)
        rig = lab.rig(lab.write("durand.rig.yaml", RIG.format(channel=drive.channel)), LOOSE_TIMING)
        run = lab.run(lab.scenario(rate="200 Hz", checks=[check]), rig, None, arm=True)
        assert run.reasons == []
        with must_stop():
            assert (drive.state, abs(drive.velocity) < 0.5) == (DISABLED, True)
        assert run.record.events_of(AxisArmed)[0].watchdog_verified
        assert drive.top_speed == pytest.approx(19.6, abs=0.2)  # its speed loop has no integrator
        assert [drive.objects.read(*key) for key in ((0x6072, 0), (0x1016, 1), (0x6060, 0))] == [3000, 0, 0]
        assert stop_rig(load_rig(rig)).confirmed
        assert drive.dropped_requests == 0
