"""Third-party clients start an emulated VESC through its port, and a stop with no knowledge of that brakes it."""

import struct
import time
from binascii import crc_hqx
from concurrent.futures import ThreadPoolExecutor

import can
import pytest
import serial

from support.retries import must_stop
from twinrig.runner.executors.emulator_process import EmulatorProcess
from twinrig.schema.rig import load_rig, rig_from
from twinrig.tools.stop import stop_rig

pytestmark = pytest.mark.realtime
# Nothing but the stop may end the motion, and a coasting wheel would not be at rest in time.
OVERRIDES = [
    "axes.wheel.emulator.watchdog=0 s",
    "axes.wheel.emulator.inertia=4e-3 kg*m^2",
    "axes.wheel.stop.rest_within=2 s",
    "axes.wheel.limits.readback_age=0.5 s",
]


def spin_up(emulation, send):
    deadline_s = time.monotonic() + 20
    while abs(emulation["wheel", "motor.true_velocity"] - 20) > 0.3:
        assert time.monotonic() < deadline_s, "the emulator does not follow the setpoint"
        send()
        time.sleep(0.005)


def with_pyserial(emulation, channel):
    set_rpm = struct.pack(">Bi", 8, 1337)
    packet = struct.pack(">BB5sHB", 2, len(set_rpm), set_rpm, crc_hqx(set_rpm, 0), 3)
    with serial.Serial(channel, 460800) as port:
        spin_up(emulation, lambda: port.write(packet))


def with_python_can(emulation, channel):
    with can.Bus(interface="slcan", channel=channel, bitrate=500000, sleep_after_open=0) as bus:
        spin_up(emulation, lambda: bus.send(can.Message(arbitration_id=0x30A, data=struct.pack(">i", 1337))))


@pytest.mark.parametrize(("name", "client"), [("emulated-vesc", with_pyserial), ("emulated-vesc-can", with_python_can)])
def test_a_drive_left_running_by_another_client_is_braked_within_the_rigs_limit(name, client):
    rig = load_rig(name, overrides=OVERRIDES)
    with EmulatorProcess(rig, rig.links) as emulation:
        (port,) = emulation.ports.values()
        client(emulation, port.channel)
        torques_nm = []
        with ThreadPoolExecutor(1) as thread:
            stopping = thread.submit(stop_rig, rig_from(emulation.rig_document()))
            while not stopping.done():
                torques_nm.append(emulation["wheel", "motor.torque"])
                time.sleep(0.001)
        assert stopping.result().confirmed
        assert -0.41 < min(torques_nm) < -0.05
        with must_stop():
            assert abs(emulation["wheel", "motor.true_velocity"]) < 1
            assert not emulation["wheel", "firmware.enabled"]
        assert emulation["wheel", "firmware.torque_limit"] == pytest.approx(2.4)  # unchanged: a stop writes no limit
        assert emulation["wheel", "firmware.forbidden_frames"] == 0
