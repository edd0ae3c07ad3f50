"""SocketCAN on a real kernel's vcan. `.ci/vcan` runs these, under QEMU if need be, where timing means nothing.

Run as a script, this file compiles all that its tests need.
"""

import os
import select
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import can
import pytest

from support.blocks import FramingBench
from support.lab import ODRIVE, Lab, cruise
from support.retries import must_stop
from support.waiting import wait_for
from twinrig import Blocked
from twinrig.drivers.links.can.python_can import BridgedCan
from twinrig.drivers.links.can.socketcan import RECORDS, SocketCan
from twinrig.loop.io.frames import Flag, Message, stamps_s
from twinrig.runner.compilation import compile_rig, compile_run
from twinrig.runner.executors.emulator_process import EmulatorProcess
from twinrig.runner.options import Options, prepare
from twinrig.schema.rig import load_rig

pytestmark = pytest.mark.realtime
MOTEUS = "emulated-moteus-socketcan"
EMULATOR_PERIOD_NS = 4_000_000  # the default period would leave QEMU little time for anything else
SLOW = {
    "timing.max_missed": "100 %",
    "timing.max_gap": "2 s",
    "axes.wheel.watchdog": "1 s",
    "axes.wheel.limits.readback_age": "3 s",
}
FAST_FD = Flag.FD | Flag.BIT_RATE_SWITCH
FRAMES = [
    Message(0x7FF, bytes(range(8))),
    Message(0x1FFFFFFF, b"\x01", Flag.EXTENDED),
    Message(0x29, b"", Flag.REMOTE),
    Message(0x123, bytes(range(12)), Flag.FD),
    Message(0x8001, bytes(range(64)), FAST_FD | Flag.EXTENDED),
]


def ip_link(*words):
    subprocess.run(["ip", "link", *words], check=True, capture_output=True, text=True)


@pytest.fixture
def vcan():
    try:
        socket.socket(socket.AF_CAN, socket.SOCK_RAW, socket.CAN_RAW).close()
    except OSError:
        pytest.skip("this kernel has no SocketCAN; .ci/vcan runs these tests under QEMU")
    if not shutil.which("ip"):
        pytest.skip("there is no `ip` to make a vcan interface with; install iproute2, or run .ci/vcan")
    name = f"twinrig{os.getpid()}"
    try:
        ip_link("add", name, "type", "vcan")
    except subprocess.CalledProcessError as error:
        pytest.skip(f"no vcan interface can be made ({error.stderr.strip()}); .ci/vcan runs these tests under QEMU")
    ip_link("set", name, "mtu", "72", "up")
    yield name
    if Path("/sys/class/net", name).exists():
        ip_link("delete", name)


def rig_on(lab, base, channel):
    name, link = next(iter(load_rig(base).links.items()))
    keys = {"interface": "socketcan", "channel": channel, "fd": link.carries_fd}
    return lab.rig(base, SLOW | {f"links.{name}": keys})


def scenario(lab, duration):
    return lab.scenario(rate="50 Hz", duration=duration, policy=cruise("10 rad/s"))


def emulation_of(rig):
    loaded = load_rig(rig)
    with mock.patch("twinrig.runner.executors.emulator_process._LONGEST_PERIOD_NS", EMULATOR_PERIOD_NS):
        return EmulatorProcess(loaded, loaded.links, host_period_ns=20_000_000)


def bench_on(port):
    bench = FramingBench(RECORDS, datagrams=True)
    bench.receiver.port["descriptor"] = bench.transmitter.port["descriptor"] = port.descriptor
    return bench


def receive(bench, port):
    assert select.select([port.descriptor], [], [], 10)[0]
    return bench.receiver.step()


@pytest.mark.parametrize("base", [ODRIVE, MOTEUS])
def test_a_drive_is_armed_run_and_stopped(lab, vcan, base):
    rig = rig_on(lab, base, vcan)
    with emulation_of(rig) as emulation, can.Bus(vcan, "socketcan", fd=True, ignore_config=True) as witness:
        run = lab.run(scenario(lab, "2 s"), rig, None, arm=True)
        assert (run.verdict, run.source) == ("pass", "emulated"), run.reasons
        assert run["wheel.velocity"][-1] == pytest.approx(10, abs=2)
        assert run.result["stop"]["confirmed"]
        with must_stop():
            assert not emulation["wheel", "firmware.enabled"]
        assert witness.recv(1).is_fd == (base == MOTEUS)


@pytest.mark.parametrize(
    "link",
    [
        lambda name: SocketCan(interface="socketcan", channel=name, fd=True),
        lambda name: BridgedCan(interface="bridged", via="socketcan", channel=name, fd=True, stale_after="10 s"),
    ],
    ids=["direct", "bridged"],
)
def test_frames_agree_with_python_can_in_both_directions(vcan, link):
    port = link(vcan).open()
    try:
        assert port.source == "emulated"
        bench = bench_on(port)
        with can.Bus(vcan, "socketcan", fd=True, ignore_config=True) as peer:
            for frame in FRAMES:
                bench.transmitter.step(messages=[frame])
                received = peer.recv(10)
                kinds = (received.is_extended_id, received.is_remote_frame, received.is_fd, received.bitrate_switch)
                flags = sum(flag for flag, is_set in zip(Flag, kinds, strict=True) if is_set)
                assert Message(received.arbitration_id, bytes(received.data), flags) == frame
                peer.send(received)
                assert receive(bench, port) == [frame]
            for error_class, expected in ((0x08, (1, 0)), (0x40, (2, 1))):
                peer.send(can.Message(arbitration_id=error_class, is_error_frame=True, is_extended_id=False, dlc=8))
                counters = bench.receiver.port
                while (counters["error_frames"], counters["bus_off"]) != expected:
                    assert receive(bench, port) == []
    finally:
        port.close()


def test_frames_that_are_read_together_keep_the_kernels_stamps(vcan):
    port = SocketCan(interface="socketcan", channel=vcan).open()
    try:
        receiver = bench_on(port).receiver
        receiver.step()
        with can.Bus(vcan, "socketcan", receive_own_messages=True, ignore_config=True) as peer:
            echoes = []
            for _ in range(2):
                peer.send(can.Message(arbitration_id=0x123, is_extended_id=False))
                echoes.append(peer.recv(10).timestamp)
                time.sleep(0.05)
        assert len(receiver.step()) == 2
        first_s, second_s = stamps_s(receiver.frames())
        assert second_s - first_s == pytest.approx(echoes[1] - echoes[0], abs=0.005)
    finally:
        port.close()


def test_an_interface_that_cannot_be_used_is_refused_with_its_fix(vcan):
    def refusal(channel, **keys):
        with pytest.raises(Blocked) as raised:
            SocketCan(interface="socketcan", channel=channel, **keys).open()
        return str(raised.value)

    ip_link("set", vcan, "down")
    assert refusal(vcan) == f"{vcan} is down. Run: sudo ip link set {vcan} up"
    ip_link("set", vcan, "mtu", "16", "up")
    assert "not set up for CAN FD" in refusal(vcan, fd=True)
    ip_link("delete", vcan)
    assert "no network interface" in refusal(vcan)


@pytest.mark.parametrize("change", [("set", "down"), ("delete",)], ids=["down", "removed"])
def test_losing_the_interface_aborts_the_run_and_claims_no_stop(lab, vcan, change):
    rig = rig_on(lab, ODRIVE, vcan)
    with emulation_of(rig) as emulation:
        live = lab.start(scenario(lab, "60 s"), rig, None, arm=True).until(0.5)
        assert emulation["wheel", "firmware.enabled"]
        ip_link(change[0], vcan, *change[1:])
        run = live.wait()
        assert run.verdict == "aborted"
        assert "the port was lost" in run.reasons[0]
        assert not run.result["stop"]["confirmed"]
        wait_for(lambda: not emulation["wheel", "firmware.enabled"], "its own watchdog has disabled it", 30)


def compile_all():
    FramingBench(RECORDS, datagrams=True).receive(b"")
    FramingBench(RECORDS, datagrams=True).transmit()
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        for base in (ODRIVE, MOTEUS):
            graph = prepare(scenario(lab, "2 s"), Options(rig_on(lab, base, "vcan0"), "emulated"))
            compile_run(graph)
            compile_rig(graph.rig)


if __name__ == "__main__":
    compile_all()
