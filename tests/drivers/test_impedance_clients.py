"""Clients that we did not write drive the Damiao and RobStride emulators, as SLCAN adapters on a pty."""

import contextlib
import time

import can
import pytest
from damiao_motor import DaMiaoController
from robstride_dynamics import Motor, ParameterType, RobstrideBus

from support.impedance import DAMIAO, ROBSTRIDE
from support.lab import on_wheel
from support.retries import must_stop
from support.waiting import wait_for
from twinrig.schema.rig import load_rig
from twinrig.tools.stop import stop_rig

pytestmark = pytest.mark.realtime
NO_TIMEOUT = on_wheel(emulator__stored_watchdog="0 s")


def until(exchange, holds):
    """Repeat an exchange until its result is right, since the client may time out on a busy computer."""
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        with contextlib.suppress(RuntimeError):
            if holds(exchange()):
                return
        time.sleep(0.005)
    pytest.fail("the emulator did not get there")


def open_bus(channel):
    return can.Bus(channel, "slcan", bitrate=1_000_000, sleep_after_open=0)


def test_damiao_motor_drives_the_emulator(serve, monkeypatch):
    bench = serve(DAMIAO, NO_TIMEOUT | {"links.can0": {"interface": "slcan", "bitrate": 1000000}})
    bus = open_bus(bench.channel)
    monkeypatch.setattr(can.interface, "Bus", lambda **_: bus)  # the client has no argument for the bit rate
    controller = DaMiaoController(bench.channel, "slcan")
    motor = controller.add_motor(1, 0x11, "H3510")

    def reaches(send, name, value, tolerance):
        until(lambda: send() or motor.get_states(), lambda state: abs(state.get(name, 1e9) - value) < tolerance)

    try:
        assert motor.get_register(22, timeout=20) == 280
        motor.enable()
        reaches(lambda: motor.send_cmd_mit(2.0, 0.0, 1.0, 0.04, 0.0), "pos", 2, 0.05)
        wait_for(lambda: abs(bench["motor.true_position"] - 2) < 0.1, "the shaft is at 2 rad")
        motor.write_register(10, 2)
        reaches(lambda: motor.send_cmd_pos_vel(-3.0, 20.0), "pos", -3, 0.05)
        motor.write_register(10, 3)
        reaches(lambda: motor.send_cmd_vel(15.0), "vel", 15, 1)
        assert bench["motor.true_velocity"] == pytest.approx(15, abs=2)
        motor.set_can_timeout(50)
        reaches(motor.request_motor_feedback, "status_code", 13, 0.5)
        with must_stop():
            assert not bench["firmware.enabled"]
    finally:
        controller.shutdown()


def test_the_robstride_sdk_drives_the_emulator_and_twinrig_stops_what_it_left_turning(serve):
    bench = serve(ROBSTRIDE, NO_TIMEOUT | on_wheel(model="RS02", limits__velocity="40 rad/s"))
    client = RobstrideBus(bench.channel, {"m": Motor(127, "rs-02")})
    client.channel_handler = bus = open_bus(bench.channel)  # `connect` would open SocketCAN

    def command(**values):
        client.write_operation_frame("m", **values)
        return client.read_operation_frame("m")

    def set_mode(mode):
        until(lambda: client.write("m", ParameterType.MODE, mode), lambda _: True)

    try:
        assert client.read_id("m", timeout=20)[0] == 127
        assert client.read("m", ParameterType.VBUS) == pytest.approx(24, abs=0.1)
        until(lambda: client.enable("m"), lambda _: bench["firmware.enabled"])
        until(lambda: command(position=2.0, kp=1.0, kd=0.04), lambda status: abs(status[0] - 2) < 0.05)
        wait_for(lambda: abs(bench["motor.true_position"] - 2) < 0.1, "the shaft is at 2 rad")
        set_mode(2)
        until(lambda: client.write("m", ParameterType.VELOCITY_TARGET, -9.0), lambda _: bench["motor.velocity"] < -8)
        set_mode(0)
        until(lambda: command(position=0.0, kp=0.0, kd=0.04, velocity=15.0), lambda status: abs(status[1] - 15) < 1)
    finally:
        client.channel_handler = None
        bus.shutdown()
    assert bench["firmware.enabled"] and bench["motor.true_velocity"] == pytest.approx(15, abs=2)
    assert stop_rig(load_rig(bench.rig)).confirmed
    with must_stop():
        assert not bench["firmware.enabled"]
        assert abs(bench["motor.true_velocity"]) < 1
