"""The bridge to python-can: its keys, and a mock adapter behind it."""

import contextlib
import errno
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import can
import pytest
import serial

from support.lab import ODRIVE
from support.links import LINK_TIMEOUT_S, Host, bridges_of, from_python_can, random_frames, to_python_can
from support.waiting import wait_for
from twinrig import Blocked, FileError
from twinrig.drivers.links.bridge.can_relay import BusFailure, classify
from twinrig.drivers.links.can.socketcan import RECORDS
from twinrig.loop.io.frames import Flag, Message
from twinrig.schema.rig import load_rig

OLD, NEW = Message(1, b"old"), Message(2, b"new")


def link_of(lab, **keys):
    return load_rig(lab.rig(ODRIVE, {"links.can0": keys})).links["can0"]


class Adapter:
    """The test's side of a MockBus."""

    def __init__(self, link, listener):
        self.host = Host(RECORDS, link.open())
        self._bus = listener.accept()[0]
        self._bus.settimeout(20)
        self.options = self.next_event()
        (self.pid,) = bridges_of(link.port_name)

    def next_event(self):
        received = pickle.loads(self._bus.recv(4096))
        return from_python_can(received) if isinstance(received, can.Message) else received

    def inject(self, event):
        self._bus.send(pickle.dumps(to_python_can(event) if isinstance(event, Message) else event))

    def set(self, **attributes):
        self.inject(attributes)
        while self.next_event() != "set":
            pass

    def close(self):
        self.host.port.close()
        self._bus.close()


@pytest.fixture
def plug_in(lab, monkeypatch):
    """Install MockBus as python-can's interface `mock`, in this process and in the bridge."""
    record = lab.folder / "mock-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: mock\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[can.interface]\nmock = links_mock_bus:MockBus\n")
    lab.write("links_mock_bus.py", Path(__file__).with_name("links_mock_bus.py").read_text())
    monkeypatch.setenv("PYTHONPATH", str(lab.folder), prepend=os.pathsep)
    monkeypatch.syspath_prepend(lab.folder)
    monkeypatch.setitem(can.interfaces.BACKENDS, "mock", ("links_mock_bus", "MockBus"))
    with contextlib.ExitStack() as stack:

        def open_adapter(**keys):
            channel = uuid.uuid4().hex
            listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            listener.bind(f"\0{channel}")
            listener.listen()
            link = link_of(lab, **{"interface": "mock", "channel": channel, "stale_after": "20 s", **keys})
            return stack.enter_context(contextlib.closing(Adapter(link, listener)))

        yield open_adapter


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"interface": "pcann", "bitrate": "fast"}, r"yaml:\d+: links.can0.interface is pcann.*Did you mean pcan\?$"),
        ({"interface": "fdcanusbb"}, "Did you mean fdcanusb"),
        ({"interface": "bridged"}, "via is missing"),
        ({"interface": "bridged", "via": "slcann"}, "via is slcann.*Did you mean slcan"),
        ({"interface": "pcan", "via": "kvaser"}, "via .*only with"),
        ({"interface": "pcan", "auto_rest": True}, "auto_rest is not a key.*Did you mean auto_reset"),
        ({"interface": "pcan", "bitrat": 1}, "Did you mean bitrate"),
        ({"interface": "pcan", "auto_reset": "maybe"}, "auto_reset is maybe.*true or false"),
        ({"interface": "pcan", "state": "on"}, "ACTIVE or PASSIVE"),
        ({"interface": "pcan", "timing": 5}, "can.BitTiming"),
        ({"interface": "pcan", "device_id": None}, "device_id is empty"),
        ({"interface": "kvaser", "channel": "can0"}, "channel is can0.*a whole number"),
        ({"interface": "kvaser", "receive_own_messages": True}, "look like feedback"),
        ({"interface": "gs_usb", "fd": True}, "has no CAN FD"),
    ],
)
def test_a_wrong_key_is_refused_with_its_fix(lab, keys, words):
    with pytest.raises(FileError, match=words):
        link_of(lab, **keys)


@pytest.mark.parametrize("interface", sorted(can.VALID_INTERFACES))
def test_every_interface_loads_without_its_library_and_checks_its_keys(lab, interface):
    assert pickle.loads(pickle.dumps(link_of(lab, interface="bridged", via=interface))).port_name is None
    with pytest.raises(FileError, match="nonsense is not a key"):
        link_of(lab, interface="bridged", via=interface, nonsense=1)


def test_port_names_distinguish_adapters_and_identify_shared_ones(lab):
    links = [{"interface": "kvaser"}, {"interface": "gs_usb", "index": 0}, {"interface": "gs_usb", "index": 1}]
    assert len({link_of(lab, channel=0, **keys).port_name for keys in links}) == 3
    assert link_of(lab, interface="bridged", via="slcan", channel="/dev/ttyX@9600").port_name == "/dev/ttyX"


def test_with_no_channel_it_is_emulated(lab):
    run = lab.run(rig=lab.rig(ODRIVE, {"links.can0": {"interface": "pcan", "auto_reset": True}}))
    assert (run.verdict, run.source) == ("pass", "emulated"), run.reasons


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "failure"),
    [
        (can.CanOperationError("Failed to send: The transmit queue is full"), BusFailure.FULL),
        (can.CanOperationError("xlCanTransmit failed (XL_ERR_QUEUE_IS_FULL)"), BusFailure.FULL),
        (can.CanTimeoutError(), BusFailure.FULL),
        (caused(can.CanOperationError("Failed to transmit"), OSError(errno.ENOBUFS, "")), BusFailure.FULL),
        (caused(can.CanOperationError("Could not write"), serial.SerialTimeoutException()), BusFailure.FULL),
        (can.CanOperationError("Bus error: the CAN controller is in bus-off state"), BusFailure.BUS_OFF),
        (can.CanOperationError("Controller is in BUSOFF state"), BusFailure.BUS_OFF),
        (can.CanOperationError("Error warning limit exceeded"), BusFailure.BUS_ERRORS),
        (
            caused(can.CanOperationError("The message could not be sent"), OSError(errno.ENODEV, "")),
            BusFailure.DISCONNECTED,
        ),
        (
            caused(can.CanOperationError("Could not read"), serial.SerialException("read failed")),
            BusFailure.DISCONNECTED,
        ),
        (ValueError("invalid literal for int() with base 16: 'full'"), BusFailure.GARBLED),
        (can.CanOperationError("error 77"), BusFailure.UNKNOWN),
    ],
    ids=str,
)
def test_exceptions_are_classified(error, failure):
    assert classify(error) == failure


def test_the_bridge_has_few_imports():
    words = [sys.executable, "-X", "importtime", "-P", "-m", "twinrig.drivers.links.bridge.can_relay"]
    imported = {line.split()[-1] for line in subprocess.run(words, capture_output=True, text=True).stderr.splitlines()}
    assert imported & {"can", "numpy", "pydantic"} == {"can"}


@pytest.mark.realtime
class TestWithAnAdapter:
    def test_keys_arrive_with_their_types(self, plug_in):
        filters = [{"can_id": "0x10", "can_mask": 2047, "extended": False}]
        adapter = plug_in(label="12", gain="1e-3", serial=12, data_bitrate=2_000_000, can_filters=filters)
        typed = {"label": "12", "gain": 0.001, "serial": 12, "fd": True, "bitrate": 10**6, "data_bitrate": 2 * 10**6}
        assert adapter.options == typed | {"can_filters": [{"can_id": 16, "can_mask": 2047, "extended": False}]}
        assert adapter.host.port.source == "hardware"
        assert os.getsid(adapter.pid) == adapter.pid

    def test_virtual_buses_are_never_hardware(self, lab, plug_in):
        assert plug_in(label="Vendor Virtual CAN Driver").host.port.source == "emulated"
        with contextlib.closing(link_of(lab, interface="virtual", channel="a", protocol="CAN_FD").open()) as port:
            assert port.source == "emulated"

    def test_a_port_that_does_not_open_blocks_with_the_librarys_message(self, lab):
        with pytest.raises(Blocked, match=r"absent cannot be opened \(.*No such file.*\)\. Plug the adapter in"):
            link_of(lab, interface="bridged", via="slcan", channel=str(lab.folder / "absent")).open()

    def test_frames_pass_both_ways_and_short_fd_frames_are_padded(self, plug_in):
        adapter, frames = plug_in(fd=True), random_frames(100)
        adapter.host.send(*frames, Message(5, b"\xff" * 10, Flag.FD))
        assert [adapter.next_event() for _ in frames] == frames
        assert adapter.next_event().data == b"\xff" * 10 + b"\0\0"
        for frame in frames:
            adapter.inject(frame)
        assert adapter.host.receive(100) == frames

    def test_error_frames_echoes_and_damage_never_become_frames(self, plug_in):
        adapter = plug_in()
        adapter.inject(can.Message(arbitration_id=0x40, is_error_frame=True))
        adapter.inject(can.Message(arbitration_id=1, is_rx=False))
        adapter.inject(can.Message(arbitration_id=1, dlc=8, data=b"cut"))
        adapter.inject(can.Message(arbitration_id=0x800, is_extended_id=False))
        adapter.inject(IndexError("string index out of range"))
        adapter.inject(NEW)
        assert adapter.host.receive() == [NEW]
        assert [adapter.host[name] for name in ("error_frames", "garbled", "bus_off", "lost_errno")] == [1, 3, 0, 0]

    @pytest.mark.parametrize(
        "injected", [{"state": can.BusState.ERROR}, can.CanOperationError("Bus off status")], ids=str
    )
    def test_bus_off_is_not_a_lost_port(self, plug_in, injected):
        adapter = plug_in()
        adapter.inject(injected)
        wait_for(lambda: adapter.host["bus_off"], "the bus is off", LINK_TIMEOUT_S)
        assert not adapter.host["lost_errno"]
        assert "flushed" in (adapter.next_event(), isinstance(injected, dict) and adapter.next_event())

    def test_a_full_queue_is_counted_emptied_and_never_replayed(self, plug_in):
        adapter = plug_in()
        adapter.set(send_error=can.CanOperationError("Transmit buffer full"))
        for count in range(1, 11):  # for longer than unknown errors are tolerated
            adapter.host.send(OLD)
            assert adapter.next_event() == "flushed"
            wait_for(
                lambda count=count: adapter.host["unsent"] == count, "the frame is counted as unsent", LINK_TIMEOUT_S
            )
            time.sleep(0.04)
        adapter.set(send_error=None)
        adapter.host.send(NEW)
        assert adapter.next_event() == NEW
        assert not adapter.host["lost_errno"]

    def test_frames_that_waited_for_a_stalled_bridge_are_dropped(self, plug_in):
        adapter = plug_in(stale_after="300 ms")
        os.kill(adapter.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, adapter.pid, os.WSTOPPED)
        adapter.host.send(*[OLD] * 20)
        time.sleep(0.35)
        os.kill(adapter.pid, signal.SIGCONT)
        wait_for(lambda: adapter.host["unsent"] == 20, "all are counted as unsent", LINK_TIMEOUT_S)
        adapter.host.send(NEW)
        assert adapter.next_event() == NEW

    @pytest.mark.parametrize(
        ("attributes", "words"),
        [
            ({"receive_error": OSError(errno.ENODEV, "No such device")}, "No such device"),
            ({"send_error": OSError(errno.ENODEV, "No such device")}, "No such device"),
            ({"receive_error": can.CanOperationError("error 77")}, "error 77"),
            ({"send_takes_s": 60}, "a write has not returned"),
        ],
    )
    def test_a_disconnected_or_hung_adapter_is_a_lost_port(self, plug_in, capfd, attributes, words):
        adapter = plug_in()
        adapter.set(**attributes)
        adapter.host.send(OLD)
        wait_for(lambda: adapter.host["lost_errno"], "the link is lost", LINK_TIMEOUT_S)
        assert not adapter.host["bus_off"]
        assert words in capfd.readouterr().err

    def test_the_bridge_survives_one_process_closing_and_drains_after_the_last(self, plug_in):
        adapter, frames = plug_in(), random_frames(20)
        descriptor = adapter.host.port.descriptor
        engine = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, pass_fds=[descriptor])
        with engine:
            adapter.inject(OLD)  # left unread, which makes the kernel report a reset
            adapter.set(send_takes_s=0.02)
            os.kill(adapter.pid, signal.SIGTERM)
            adapter.host.send(*frames[:1])
            assert adapter.next_event() == frames[0]
            adapter.host.send(*frames[1:])
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), descriptor)  # as when this process dies
            adapter.set(label="still here")
            engine.kill()
        received = list(iter(adapter.next_event, "shut down"))
        assert len(received) > 5
        assert received == frames[-len(received) :]
