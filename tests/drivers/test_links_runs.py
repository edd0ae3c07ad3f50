"""Complete real-time runs through the bridges and pyserial URLs, to an emulator on a pty."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import types

import pytest
import serial
import serial.rfc2217

from support.lab import LOOSE_TIMING, ODRIVE
from support.links import LINK_TIMEOUT_S, Host, bridges_of, random_frames
from support.retries import must_stop
from support.waiting import wait_for
from twinrig import Blocked, FileError
from twinrig.drivers.links.can import slcan
from twinrig.drivers.links.can.slcan import Slcan
from twinrig.drivers.links.serial import devices
from twinrig.loop.io.frames import Message
from twinrig.runner.executors.emulator_process import EmulatorProcess
from twinrig.schema.rig import load_rig

pytestmark = [pytest.mark.realtime, pytest.mark.slow]
LONG_TIMEOUTS = LOOSE_TIMING | {"axes.wheel.watchdog": "1 s", "axes.wheel.limits.readback_age": "1.5 s"}


@pytest.fixture
def emulation(lab):
    with EmulatorProcess(load_rig(lab.rig(ODRIVE, LONG_TIMEOUTS)), ["can0"]) as running:
        yield running


def bridged_rig(lab, emulation):
    keys = {"interface": "bridged", "via": "slcan", "channel": emulation.ports["can0"].channel, "stale_after": "1 s"}
    return lab.rig(ODRIVE, LONG_TIMEOUTS | {"links.can0": keys})


def start(lab, rig, duration="30 s"):
    return lab.start(lab.scenario(rate="100 Hz", duration=duration), rig, None, arm=True)


def assert_stopped_by_the_harness(emulation):
    with must_stop():
        assert not emulation["wheel", "firmware.enabled"]
    assert emulation["wheel", "firmware.watchdog_trips"] == 1  # only the watchdog test


@contextlib.contextmanager
def device_server(scheme, device):
    """Serve a pty to one client on a loopback port. Yield the URL and a function that disconnects."""
    ending = threading.Event()

    def serve():
        while not select.select([listener], [], [], 0.02)[0]:
            if ending.is_set():
                return
        with listener.accept()[0] as client, serial.Serial(device, timeout=0) as port, contextlib.suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            outward = inward = lambda data: [data]
            if scheme == "rfc2217":  # a pty has no modem lines, so a dummy port takes the settings
                connection = types.SimpleNamespace(write=client.sendall)
                telnet = serial.rfc2217.PortManager(serial.serial_for_url("loop://"), connection)
                outward, inward = telnet.escape, telnet.filter
            while not ending.is_set():
                ready = select.select([client, port], [], [], 0.02)[0]
                if port in ready:
                    client.sendall(b"".join(outward(port.read(4096))))
                if client in ready:
                    if not (data := client.recv(4096)):
                        return
                    port.write(b"".join(inward(data)))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = threading.Thread(target=serve)
        server.start()
        try:
            yield f"{scheme}://127.0.0.1:{listener.getsockname()[1]}", ending.set
        finally:
            ending.set()
            server.join()


def test_a_run_passes_through_python_cans_slcan_despite_noise(lab, emulation):
    live = start(lab, bridged_rig(lab, emulation), "1.5 s").until(0.3)
    os.write(emulation.ports["can0"].descriptor, b"\xff\r")  # this jams python-can's parser
    run = live.wait()
    assert (run.verdict, run.source) == ("pass", "emulated"), run.reasons
    assert run["wheel.velocity"][-1] == pytest.approx(20, abs=1)
    assert run.result["links"]["can0"]["garbled"]
    assert_stopped_by_the_harness(emulation)
    assert not bridges_of(emulation.ports["can0"].channel)


def test_a_killed_bridge_is_replaced_and_the_motor_stopped(lab, emulation):
    live = start(lab, bridged_rig(lab, emulation)).until(0.4)
    os.kill(*bridges_of(emulation.ports["can0"].channel), signal.SIGKILL)
    run = live.wait()
    assert run.verdict == "aborted"
    assert "the port was lost" in run.reasons[0]
    assert run.result["stop"]["confirmed"]
    with must_stop():
        assert not emulation["wheel", "firmware.enabled"]


def test_the_supervisor_stops_the_motor_through_the_bridge_when_the_engine_is_killed(lab, emulation):
    live = start(lab, bridged_rig(lab, emulation)).until(0.4)
    bridges = bridges_of(emulation.ports["can0"].channel)
    os.kill(live.session.executor.supervisor.engine.pid, signal.SIGKILL)
    assert bridges_of(emulation.ports["can0"].channel) == bridges
    run = live.wait()
    assert "the engine died" in run.reasons[0]
    assert run.result["stop"]["confirmed"]
    assert_stopped_by_the_harness(emulation)


def test_the_engine_stops_the_motor_through_the_bridge_when_the_supervisor_is_killed(lab, emulation):
    scenario, rig = lab.scenario(rate="100 Hz", duration="30 s"), bridged_rig(lab, emulation)
    with subprocess.Popen(
        [sys.executable, "-m", "twinrig", "run", scenario, "--rig", rig, "--arm"], cwd=lab.folder
    ) as cli:
        try:
            wait_for(lambda: emulation["wheel", "motor.true_velocity"] > 15, "it turns", 120)
        finally:
            cli.kill()
    wait_for(lambda: not bridges_of(emulation.ports["can0"].channel), "no bridge is left", LINK_TIMEOUT_S)
    assert_stopped_by_the_harness(emulation)


@pytest.mark.parametrize("scheme", ["socket", "rfc2217", "spy"])
def test_a_run_passes_through_a_url(lab, emulation, scheme):
    device, log = emulation.ports["can0"].channel, lab.folder / "spy.txt"
    spy = contextlib.nullcontext((f"spy://{device}?file={log}", None))
    with spy if scheme == "spy" else device_server(scheme, device) as (url, _):
        live = start(lab, lab.rig(ODRIVE, LONG_TIMEOUTS | {"links.can0.channel": url}), "0.8 s")
        assert len(bridges_of(url)) == (scheme != "socket")
        run = live.wait()
    assert (run.verdict, run.source) == ("pass", "emulated"), run.reasons
    assert_stopped_by_the_harness(emulation)
    assert scheme != "spy" or {"TX", "RX"} <= set(log.read_text().split())


@pytest.mark.parametrize("scheme", ["socket", "rfc2217"])
def test_a_server_that_hangs_up_is_a_lost_port_and_one_that_is_absent_blocks(emulation, scheme):
    with device_server(scheme, emulation.ports["can0"].channel) as (url, hang_up):
        link = Slcan(interface="slcan", channel=url, bitrate=1_000_000)
        with contextlib.closing(link.open()) as port:
            host = Host(slcan.HOST, port)
            assert host.receive()
            hang_up()
            wait_for(lambda: host["lost_errno"], "the link is lost", LINK_TIMEOUT_S)
    with socket.socket() as reserved:  # bound to reserve the port, but not listening
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(Blocked, match=r"refused.*Check `channel`"):
            link.model_copy(update={"channel": f"{scheme}://127.0.0.1:{reserved.getsockname()[1]}"}).open()


def test_a_loop_url_echoes_what_is_sent():
    with contextlib.closing(Slcan(interface="slcan", channel="loop://", bitrate=1_000_000).open()) as port:
        host, frames = Host(slcan.HOST, port), [*random_frames(20), Message(1)]
        host.send(*frames)
        assert host.receive(len(frames)) == frames
        assert port.source == "emulated"


def test_an_alt_url_uses_the_descriptor_without_a_bridge(emulation):
    url = f"alt://{emulation.ports['can0'].channel}?class=VTIMESerial"
    with contextlib.closing(Slcan(interface="slcan", channel=url, bitrate=1_000_000).open()) as port:
        assert os.isatty(port.descriptor)
        assert not os.get_blocking(port.descriptor)
        assert port.source == "emulated"
        assert Host(slcan.HOST, port).receive()


@pytest.mark.parametrize(
    ("channel", "words"),
    [("sockett://127.0.0.1:1", "Did you mean socket"), ("socket://127.0.0.1", "socket://HOST:PORT")],
)
def test_a_wrong_url_is_refused_when_the_rig_is_loaded(lab, channel, words):
    with pytest.raises(FileError, match=f"links.can0.channel .*{words}"):
        load_rig(lab.rig(ODRIVE, {"links.can0.channel": channel}))


@pytest.mark.parametrize(
    ("channel", "source"),
    [
        ("socket://localhost:1", "emulated"),
        ("socket://127.1:1", "emulated"),
        ("socket://0.0.0.0:1", "emulated"),
        ("rfc2217://[::ffff:127.0.0.1]:1", "emulated"),
        ("rfc2217://192.0.2.1:1", "hardware"),  # a number is not looked up, and nothing is opened
        ("spy:///dev/ttyUSB0?raw", "hardware"),
    ],
)
def test_only_a_port_that_may_lead_to_a_device_is_hardware(channel, source):
    assert devices.source_of(channel) == source
