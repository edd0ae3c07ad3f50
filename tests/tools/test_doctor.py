"""`twinrig doctor`."""

import json
import os
import struct

import pytest

from twinrig.schema.rig import load_rig
from twinrig.tools.doctor import examine


def problems(rig, periods_ns=(), form="lockstep"):
    found = [finding for finding in examine(load_rig(rig, form), periods_ns) if finding.level == "problem"]
    assert all(finding.fix for finding in found)
    return " | ".join(f"{finding.found}. {finding.fix}" for finding in found)


def test_a_healthy_rig_has_no_problem(lab):
    assert problems(lab.rig()) == ""


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"axes.wheel.emulator.node": 5}, "but node 5"),
        ({"axes.wheel.emulator.heartbeat_period": "0 s"}, "`bitrate`"),
        ({"axes.wheel.serial_number": "AB", "axes.wheel.emulator.serial_number": "CD"}, "serial number"),
        ({"axes.wheel.limits.bus_voltage": ["40 V", "50 V"]}, "bus voltage"),
        ({"axes.wheel.emulator.velocity": "59 rad/s"}, "turning"),
    ],
)
def test_each_problem_is_named_with_its_fix(lab, changes, words):
    assert words in problems(lab.rig(changes=changes))


def test_a_rate_that_overloads_the_link_is_a_problem(lab):
    rig = lab.rig(changes={"links.can0.bitrate": 250000})
    assert problems(rig, [4_000_000]) == ""
    assert "Stay below about" in problems(rig, [1_000_000])
    refused = lab.command("run", lab.scenario(rate="1 kHz"), "--rig", rig)
    assert (refused.returncode, "of the link can0" in refused.stderr) == (2, True)


def test_a_missing_port_is_a_problem(lab):
    assert "does not exist" in problems(lab.rig(changes={"links.can0.channel": str(lab.folder / "absent")}), form=None)


def test_another_controller_on_the_bus_blocks_a_run(lab):
    def send_commands(live):
        live.session.instance.run(2)
        line = f"t06D8{struct.pack('<ff', 1, 0).hex()}\r".encode()
        os.write(live.far_end, line * 2000)

    session = lab.prepare().start(send_commands).session
    assert "something else on the bus is commanding" in session.wait().reasons[0]


@pytest.mark.realtime
def test_the_doctor_measures_timing_without_moving_the_motor(serve):
    bench = serve()
    done = bench.lab.command("doctor", bench.rig, "--json")
    subjects = {finding["subject"] for finding in json.loads(done.stdout)["findings"]}
    assert done.returncode == 0, done.stdout
    assert {"wheel device", "wheel round trip", "can0 load", "priority", "jitter"} <= subjects
    assert (bench["motor.true_position"], bench["firmware.watchdog_trips"]) == (0, 0)
    assert bench["firmware.velocity_limit"] == pytest.approx(120)  # still the drive's own, and not the rig's 60


@pytest.mark.realtime
def test_a_wrong_bit_rate_is_a_problem(serve):
    bench = serve()
    done = bench.lab.command("doctor", bench.rig, "--set", "links.can0.bitrate=500000")
    assert (done.returncode, "`bitrate`" in done.stdout) == (4, True)
