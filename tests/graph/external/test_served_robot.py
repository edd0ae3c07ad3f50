"""A served Go1 with its sensors, under a controller that is not twinrig."""

import contextlib
import os
import struct
import subprocess
import sys

import numpy as np
import pytest

from support.go1_bench import IMU, JOINTS, LEGS, go1_rig
from support.lab import EXAMPLES
from support.roles import EXTERNAL, Controller
from twinrig.loop.axis import State
from twinrig.util.errors import FileError

RATES_ID, ATTITUDE_ID = 0x320, 0x321
CLEAR_ERRORS, ENABLE = (bytes([0xFF] * 7 + [code]) for code in (0xFB, 0xFC))
LIMP = bytes.fromhex("7fff7ff0000007ff")
HEIGHT = "plant.position[2]"


def read_all(port):
    received = b""
    with contextlib.suppress(BlockingIOError):
        while chunk := os.read(port.descriptor, 65536):
            received += chunk
    return received


def payloads(received, frame_id):
    return [bytes.fromhex(line[5:].decode()) for line in received.split(b"\r") if line[:4] == b"t%03X" % frame_id]


def test_the_controller_receives_the_sensors_after_the_faults(lab):
    faults = [
        {"kind": "bias", "signal": "plant.gyro[2]", "offset": "7 rad/s", "start": "0.1 s"},
        {"kind": "bias", "signal": "estimator.vy", "offset": "3 m/s", "start": "0.1 s", "name": "drift"},
        {"kind": "packet_loss", "direction": "feedback", "message": ATTITUDE_ID, "probability": 1, "start": "0.1 s"},
    ]
    checks = [
        {"name": "true", "always": "abs(plant.gyro[2]) < 1 rad/s"},
        {"name": "seen", "finally": "plant.seen.gyro[2] > 6 rad/s and plant.seen.orientation[0] > 0.9"},
    ]
    scenario = lab.scenario(policy=EXTERNAL, duration="0.2 s", faults=faults, checks=checks)
    live = lab.start(scenario, go1_rig(lab, role="served"))
    ports = {name: open_end() for name, open_end in live.session.executor.ports.far_ends.items()}
    for leg in LEGS:
        os.write(ports[leg].descriptor, b"".join(Controller.line(node, ENABLE) for node in (1, 2, 3)))
    live.wait_until(0.098)
    can_before, lines_before = read_all(ports["FR"]), read_all(ports["uart"])
    live.wait_until(0.11)
    read_all(ports["FR"])
    live.wait_until(0.18)
    can_after, lines_after = read_all(ports["FR"]), read_all(ports["uart"])
    run = live.wait()
    assert run.verdict == "pass", run.reasons
    assert struct.unpack("<4h", payloads(can_before, ATTITUDE_ID)[-1])[0] == pytest.approx(10_000, abs=100)
    assert not payloads(can_after, ATTITUDE_ID)
    yaw_rates = [struct.unpack("<3h", payloads(one, RATES_ID)[-1])[2] / 1000 for one in (can_before, can_after)]
    assert yaw_rates == pytest.approx([0, 7], abs=0.2)
    sideways = [float(one.splitlines()[-1].split(b",")[1]) for one in (lines_before, lines_after)]
    assert sideways == pytest.approx([0, 3], abs=0.2)
    assert np.ptp(run["imu.seen.qy"][run["time"] > 0.1]) == 0 < np.ptp(run["imu.qy"][run["time"] > 0.1])
    assert run.result["sources"]["imu"] == "emulated"


def test_motors_may_be_enabled_one_at_a_time_and_before_the_drives_are_set_up(lab):
    ports = {}

    def enable_first_motor(live):
        ports.update({name: open_end() for name, open_end in live.session.executor.ports.far_ends.items()})
        frames = [CLEAR_ERRORS, ENABLE, *(bytes([0x80, step]) + LIMP[2:] for step in range(10))]
        os.write(ports["FR"].descriptor, b"".join(Controller.line(1, data) for data in frames))

    checks = [{"name": "enabled", "finally": "legs.state == FR_hip_joint.state and legs.command.count > 0"}]
    scenario = lab.scenario(policy=EXTERNAL, duration="0.3 s", checks=checks)
    live = lab.prepare(scenario, go1_rig(lab, {}, role="served")).start(enable_first_motor)
    for number, joint in enumerate(JOINTS[1:], 1):
        live.wait_until(0.01 * number)
        os.write(ports[joint[:2]].descriptor, Controller.line(number % 3 + 1, ENABLE))
        if number == 1:
            read_all(ports["RL"])  # the answers to the last polls of the set-up
        elif number == 8:
            assert not read_all(ports["RL"])  # nothing has been sent to these drives yet
    os.write(ports["FR"].descriptor, Controller.line(1, LIMP))
    run = live.wait()
    assert run.verdict == "pass", run.reasons
    enabled_s = [run["time"][run[f"{joint}.state"] == State.ENABLED][0] for joint in JOINTS]
    assert enabled_s == pytest.approx(0.01 * np.arange(12), abs=0.007)


def test_a_fault_on_a_signal_that_is_not_sent_is_refused(lab):
    faults = [{"kind": "bias", "signal": "plant.accelerometer", "offset": "1 m/s^2"}]
    checks = [{"name": "up", "always": f"{HEIGHT} > 0 m"}]
    with pytest.raises(FileError, match="this one is external"):
        lab.prepare(lab.scenario(policy=EXTERNAL, faults=faults, checks=checks), go1_rig(lab, role="served"))


@pytest.mark.realtime
@pytest.mark.slow
def test_a_separate_program_makes_it_stand_and_squat(lab):
    rig = go1_rig(lab, {"imu": IMU | {"period": "20 ms"}}, role="served", watchdog="1 s")
    aliases = {f"links.{leg}.alias": str(lab.folder / leg) for leg in LEGS}
    checks = [
        {"name": "stands", "eventually": f"{HEIGHT} > 0.31 m", "between": ["0 s", "1.2 s"]},
        {"name": "squats", "eventually": f"{HEIGHT} < 0.21 m", "between": ["0.8 s", "2 s"]},
        {"name": "stands-again", "finally": f"{HEIGHT} > 0.31 m"},
        {"name": "off-the-ground", "always": f"{HEIGHT} > 0.13 m"},
        {"name": "upright", "always": "plant.upvector[2] > 0.95"},
    ]
    scenario = lab.scenario(policy={"kind": "external", "wait": "15 s"}, duration="2.6 s", checks=checks)
    prepared = lab.prepare(scenario, rig, None, aliases)
    words = [sys.executable, EXAMPLES / "go1" / "go1_squat.py", *aliases.values()]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as program:
        try:
            run = prepared.start().wait()
        finally:
            program.kill()
        assert run.verdict == "pass", run.reasons
        assert "fallen" not in program.stdout.read()
    assert all(run[f"{joint}.command.enabled"][-1] for joint in JOINTS)
