"""mjbots' own client drives the emulator over a pty."""

import asyncio
import math
import time

import moteus
import pytest
from moteus import Register

from support.retries import must_stop
from twinrig.schema.rig import load_rig
from twinrig.tools.stop import stop_rig

pytestmark = pytest.mark.realtime
TIMEOUT_S = 30


async def until(exchange, holds):
    """Repeat an exchange until the reply is right, since the client may time out on a busy computer."""
    deadline, reply = time.monotonic() + TIMEOUT_S, None
    while not (reply and holds(reply.values)):
        assert time.monotonic() < deadline, reply
        await asyncio.sleep(0.005)
        reply = await exchange()
    return reply.values


async def drive(bench):
    transport = moteus.Fdcanusb(bench.channel, response_timeout=2, command_timeout=2)
    controller = moteus.Controller(id=1, transport=transport)

    def move(**command):
        return lambda: controller.set_position(maximum_torque=0.4, query=True, **command)

    try:
        stopped = await until(lambda: controller.set_stop(query=True), lambda values: True)
        assert (stopped[Register.MODE], stopped[Register.VOLTAGE]) == (moteus.Mode.STOPPED, 24)

        stream = moteus.Stream(controller)
        await stream.command(b"conf set servo.pid_position.kd 0.15")
        assert await stream.command(b"conf get servo.pid_position.kd", allow_any_response=True) == b"0.150000"

        spin = move(position=math.nan, velocity=3.0, watchdog_timeout=math.nan)
        await until(spin, lambda values: values[Register.POSITION] > 1 and abs(values[Register.VELOCITY] - 3) < 0.1)
        assert bench["motor.true_velocity"] == pytest.approx(3 * math.tau, abs=3)

        go_back = move(position=-0.5, velocity_limit=4.0, watchdog_timeout=math.nan)
        await until(go_back, lambda v: abs(v[Register.POSITION] + 0.5) < 0.01 and abs(v[Register.VELOCITY]) < 0.05)
        assert bench["motor.true_position"] == pytest.approx(-math.pi, abs=0.2)

        await move(position=-0.5)()  # with the configured watchdog, which queries do not feed
        timed_out = await until(controller.query, lambda values: values[Register.MODE] == moteus.Mode.TIMEOUT)
        assert (timed_out[Register.FAULT], bench["firmware.enabled"]) == (0, 1)

        await until(lambda: controller.set_stop(query=True), lambda v: v[Register.MODE] == moteus.Mode.STOPPED)
        with must_stop():
            assert not bench["firmware.enabled"]
    finally:
        transport.close()


def test_the_vendors_client_drives_the_emulator(serve):
    asyncio.run(asyncio.wait_for(drive(serve("emulated-moteus")), 3 * TIMEOUT_S))


async def leave_spinning(bench):
    transport = moteus.Fdcanusb(bench.channel, response_timeout=2, command_timeout=2)
    controller = moteus.Controller(id=1, transport=transport)
    spin = {"position": math.nan, "velocity": 5.0, "watchdog_timeout": math.nan, "query": True}
    try:
        await until(lambda: controller.set_position(**spin), lambda values: values[Register.VELOCITY] > 4)
    finally:
        transport.close()


def test_a_drive_that_the_vendors_client_left_spinning_is_stopped(serve):
    bench = serve("emulated-moteus")
    asyncio.run(asyncio.wait_for(leave_spinning(bench), 2 * TIMEOUT_S))
    assert bench["firmware.enabled"]
    assert stop_rig(load_rig(bench.rig)).confirmed
    with must_stop():
        assert not bench["firmware.enabled"]
        assert abs(bench["motor.true_velocity"]) < 1
