"""SLCAN's lines, the kernel's CAN records, and the serial ports beneath them."""

import contextlib
import itertools
import os
import random
import re
import select
import socket
import struct
import subprocess
import sys

import can
import pytest
from can.interfaces.socketcan.socketcan import build_can_frame

from support.blocks import FramingBench
from support.lab import ODRIVE
from support.links import FD_LENGTHS, LINK_TIMEOUT_S, Host, from_python_can, random_frames, to_python_can
from support.waiting import wait_for
from twinrig import Blocked, FileError
from twinrig.drivers.links.can import layout
from twinrig.drivers.links.can.python_can import BridgedCan
from twinrig.drivers.links.can.slcan import ADAPTER, HOST, Slcan
from twinrig.drivers.links.can.socketcan import RECORDS, SocketCan
from twinrig.drivers.links.serial import devices
from twinrig.loop.io.frames import Disposition, Flag, Message
from twinrig.schema.rig import load_rig

OPEN_CANABLE, CLOSED_LAWICEL = (1, 8, 8, 0), (0, -1, 8, 1)
GOOD, GOOD_LINE = Message(0x27, b"\x08\x00"), b"t02720800\r"
SLCAN_ENDS = pytest.mark.parametrize("end", [HOST, ADAPTER], ids=["host", "adapter"])


@pytest.fixture
def bounds_checked(monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")


@pytest.fixture
def pty():
    served = slcan(None).serve()
    yield served
    with contextlib.suppress(OSError):
        served.close()


def slcan(channel, **keys):
    return Slcan(interface="slcan", channel=channel, bitrate=1_000_000, **keys)


def counters(port):
    names = ("garbled", "refused", "error_frames", "bus_off", "unsent", "lost_errno")
    return {name: int(port[name]) for name in names if port[name]}


def drain(far):
    data = b""
    with contextlib.suppress(BlockingIOError):
        while True:
            data += far.recv(2**16)
    return data


def read_until(descriptor, ending):
    data = b""
    while not data.endswith(ending):
        assert select.select([descriptor], [], [], 20)[0]
        data += os.read(descriptor, 4096)
    return data


def damage(line, draws):
    place = draws.randrange(len(line))
    noise = draws.choice(
        [draws.randbytes(draws.randint(1, 5)), bytes(draws.choices(b"0123456789ABCDEFtTdbr\r\a", k=3))]
    )
    return draws.choice(
        [line[:place], line[place:], line[:place] + noise + line[place:], line[:place] + noise + line[place + 1 :]]
    )


def well_formed(stream):
    """Return every complete frame that occurs in these bytes, independently of the parser under test."""
    frames = set()
    pattern = rb"(?=([trdb][0-7]\h{2}|[TRDB][01]\h{7})(\h)(\h*)\r)".replace(rb"\h", rb"[0-9a-fA-F]")
    for head, code, digits in re.findall(pattern, stream):
        letter, length = chr(head[0]), FD_LENGTHS[int(code, 16)]
        flags = {"t": 0, "r": 2, "d": 4, "b": 12}[letter.lower()] + letter.isupper()
        if length <= 8 and flags & Flag.REMOTE:
            frames.add(Message(int(head[1:], 16), b"", flags))
        elif (length <= 8 or flags & Flag.FD) and len(digits) - 2 * length in (0, 4):
            frames.add(Message(int(head[1:], 16), bytes.fromhex(digits[: 2 * length].decode()), flags))
    return frames


@SLCAN_ENDS
def test_slcan_lines_agree_with_python_can_in_both_directions(end):
    bench = FramingBench(end, OPEN_CANABLE)
    with can.Bus("loop://", "slcan", sleep_after_open=0, timeout=20, ignore_config=True) as reference:
        wire = reference.serialPortOrig
        wire.reset_input_buffer()
        for frame in random_frames(300):
            reference.send(to_python_can(frame))
            line = wire.read(wire.in_waiting)
            assert bench.receive(line) == [frame]
            assert bench.transmit(frame) == line
            wire.write(bench.transmit(frame))
            assert from_python_can(reference.recv(20)) == frame
    assert counters(bench.receiver.port) == {}


def test_a_short_fd_frame_is_padded():
    assert FramingBench(HOST).transmit(Message(1, b"\xff" * 10, Flag.FD)) == b"d0019" + b"FF" * 10 + b"0000\r"


@SLCAN_ENDS
def test_slcan_lines_may_be_split_or_joined_anywhere(bounds_checked, end):
    bench, frames, draws = FramingBench(end, OPEN_CANABLE), random_frames(400), random.Random(1)
    stream = b"".join(bench.transmit(frame) for frame in frames)
    for pieces in (len(stream) - 1, 300, 2, 0):
        cuts = [0, *sorted(draws.sample(range(1, len(stream)), pieces)), len(stream)]
        assert bench.receive(*(stream[a:b] for a, b in itertools.pairwise(cuts)), b"", b"") == frames
    assert counters(bench.receiver.port) == {}


@SLCAN_ENDS
def test_damaged_slcan_lines_give_no_false_frame_and_the_next_is_found(bounds_checked, end):
    bench, draws = FramingBench(end, OPEN_CANABLE), random.Random(2)
    for frame in random_frames(3000, seed=2):
        bench.receiver.port["framing"] = OPEN_CANABLE
        noise = draws.choice([damage(bench.transmit(frame), draws), draws.randbytes(draws.choice([1, 30, 300]))])
        found = bench.receive(noise)
        bench.receiver.port["framing"] = OPEN_CANABLE  # noise may form an adapter command
        found += bench.receive(GOOD_LINE)
        assert found[-1:] == [GOOD], noise
        assert set(found[:-1]) <= well_formed(noise), noise
    assert bench.receiver.port["garbled"] > 2000


@SLCAN_ENDS
@pytest.mark.parametrize("filler", [b"0", b"d", b"\xff", b"x"])
def test_endless_noise_does_not_fill_the_buffer(bounds_checked, end, filler):
    assert FramingBench(end, OPEN_CANABLE).receive(filler * 10_000, GOOD_LINE) == [GOOD]


@pytest.mark.parametrize(
    ("line", "frames", "counted"),
    [
        (b"\rz\rZ\r\n", [], {}),
        (b"\a", [], {"refused": 1}),
        (b"t02720800EA5F\r", [GOOD], {}),  # with a timestamp
        (b"t0272abcd\r\n", [Message(0x27, b"\xab\xcd")], {}),
        (b"r0292DEAD\r", [Message(0x29, b"", Flag.REMOTE)], {}),
        (b"sa000000\rsw096000\rsp128000\r", [], {}),
        (b"sb256256\r", [], {"bus_off": 1}),
        (b"e1a\r", [], {"error_frames": 1}),
        (b"e3bcO\r", [], {"error_frames": 1}),
        (b"e9a\r", [], {"garbled": 1}),
        (b"sb-noise\r", [], {"garbled": 1}),
        (b"t027208\r", [], {"garbled": 1}),
        (b"t8000\r", [], {"garbled": 1}),
        (b"t0279" + b"00" * 12 + b"\r", [], {"garbled": 1}),
        (b"t02720800", [], {"garbled": 1}),
    ],
)
def test_each_kind_of_adapter_message_increments_its_own_counter(line, frames, counted):
    bench = FramingBench(HOST)
    assert bench.receive(line + GOOD_LINE) == [*frames, GOOD]
    assert counters(bench.receiver.port) == counted


def test_an_emulated_lawicel_acknowledges_and_refuses():
    bench = FramingBench(ADAPTER, CLOSED_LAWICEL)
    exchanges = [
        (GOOD_LINE, b"\a", []),
        (b"S6\rO\r", b"\r\r", []),
        (GOOD_LINE, b"z\r", []),  # queued, but at the wrong bit rate
        (b"O\rS8\r", b"\a\a", []),
        (b"C\rS8\rO\r", b"\r\r\r", []),
        (GOOD_LINE + b"T000000010\r", b"z\rZ\r", [GOOD, Message(1, b"", Flag.EXTENDED)]),
        (b"t02\r", b"\a", []),
    ]
    port = bench.receiver.port
    for line_bytes, answer, frames in exchanges:
        port["outgoing_count"] = 0
        assert bench.receive(line_bytes) == frames
        assert port["outgoing"][: port["outgoing_count"]].tobytes() == answer


def test_a_run_passes_with_a_lawicel_adapter(lab):
    run = lab.run(changes={"links.can0.emulated_adapter": "lawicel"})
    assert run.verdict == "pass", run.reasons
    assert counters(run.result["links"]["can0"] | {"lost_errno": 0}) == {}


@pytest.mark.parametrize(
    ("link", "line_bytes"), [("slcan", b"sb256256\r"), ("socketcan", struct.pack("=IB11x", layout.ERROR_BIT | 0x40, 8))]
)
def test_bus_off_aborts_a_run_and_is_given_as_the_reason(lab, link, line_bytes):
    live = lab.start(changes={"links.can0.interface": link}).until(0.5)
    os.write(live.far_end, line_bytes)
    run = live.wait()
    assert run.verdict == "aborted"
    assert "can0: the adapter went bus-off" in run.reasons[0]


def test_a_full_serial_port_finishes_a_partial_frame_and_resends_nothing(pty):
    with contextlib.closing(slcan(pty.channel).open()) as port:
        read_until(pty.descriptor, b"O\r")
        bench, accepted = FramingBench(HOST), []
        sender = bench.transmitter
        sender.port["descriptor"] = port.descriptor
        for tick in range(400):
            frames = [Message(tick, bytes([index]) * 64, Flag.FD) for index in range(7)]
            sender.step(messages=frames)
            accepted += [
                f
                for f, disposition in zip(frames, sender.frames()["disposition"], strict=True)
                if disposition != Disposition.UNSENT
            ]
        assert sender.port["outgoing_count"], "no frame was cut short"
        assert (sender.port["sent"], sender.port["unsent"]) == (len(accepted), 2800 - len(accepted))
        assert sender.port["unsent"]
        bench.receiver.port["descriptor"], arrived = pty.descriptor, []

        def has_caught_up():
            sender.step()
            arrived.extend(bench.receiver.step())
            return len(arrived) >= len(accepted)

        wait_for(has_caught_up, "it has caught up", LINK_TIMEOUT_S)
        assert arrived == accepted
        sender.step(messages=[GOOD])
        assert read_until(pty.descriptor, b"\r") == GOOD_LINE
        assert counters(bench.receiver.port) == {}


def test_a_full_can_socket_counts_frames_as_unsent_and_replays_nothing():
    bench = FramingBench(RECORDS, datagrams=True)
    bench.near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    bench.transmitter.step(messages=[Message(1)] * 100)
    port = bench.transmitter.port
    assert 0 < port["sent"] == 100 - port["unsent"] < 100
    assert len(drain(bench.far)) == 16 * port["sent"]
    assert bench.transmit(GOOD) + drain(bench.far) == struct.pack("=IB3x8s", GOOD.id, 2, GOOD.data)


def test_can_records_agree_with_python_can_in_both_directions():
    bench = FramingBench(RECORDS, datagrams=True)
    for frame in random_frames(300):
        reference = bytearray(build_can_frame(to_python_can(frame)))
        assert bench.receive(reference) == [frame]
        reference[5] &= ~0x04  # CANFD_FDF, which the record's size implies
        reference[7] = 0  # len8_dlc, which the kernel ignores unless it is over 8
        assert bench.transmit(frame) == reference


def test_damaged_can_records_give_no_false_frame_and_the_next_is_found(bounds_checked):
    bench, draws = FramingBench(RECORDS, datagrams=True), random.Random(3)
    good = bench.transmit(GOOD)
    for frame in random_frames(3000, seed=3):
        record = bytearray(bench.transmit(frame))
        record[draws.randrange(8)] = draws.randrange(256)
        record = draws.choice([record, damage(record, draws) or b"\0", record + good, draws.randbytes(5000)])
        bench.far.send(record)
        *found, last = bench.receive(good)
        assert last == GOOD
        for read in found:
            assert len(record) == (72 if read.flags & Flag.FD else 16)
            assert read.id < 2 ** (29 if read.flags & Flag.EXTENDED else 11)
            assert not record[3] & 0x20
            assert read.data == (b"" if read.flags & Flag.REMOTE else record[8 : 8 + record[4]])
            assert record[4] <= len(record) - 8
    assert bench.receiver.port["garbled"] > 1500


def test_a_bridges_notice_moves_frames_from_sent_to_unsent():
    bench = FramingBench(RECORDS, datagrams=True)
    bench.receiver.port["sent"] = 1000
    assert bench.receive(struct.pack("<IB3x4H", layout.NOTICE_WORD, 8, 300, 2, 3, 4)) == []
    assert counters(bench.receiver.port) == {"unsent": 300, "garbled": 2, "error_frames": 3, "bus_off": 4}
    assert bench.receiver.port["sent"] == 700


def test_an_adapter_is_set_up_and_closed(pty):
    with contextlib.closing(slcan(f"{pty.channel}@9600", data_bitrate=5_000_000).open()) as port:
        assert read_until(pty.descriptor, b"O\r") == b"C\rS8\rY5\rO\r"
        assert port.source == "emulated"
    assert read_until(pty.descriptor, b"\r") == b"C\r"


@pytest.mark.parametrize(
    "keys",
    [
        {"data_bitrate": "5000000"},
        {
            "fd": "true",
            "timing": {"f_clock": "80000000"}
            | {"nom_brp": "1", "nom_tseg1": "63", "nom_tseg2": "16", "nom_sjw": "16"}
            | {"data_brp": "1", "data_tseg1": "11", "data_tseg2": "4", "data_sjw": "4"},
        },
    ],
    ids=["data_bitrate", "timing"],
)
def test_python_cans_slcan_is_set_up_for_fd(pty, keys):
    link = BridgedCan(interface="bridged", via="slcan", channel=pty.channel, stale_after="20 s", **keys)
    with contextlib.closing(link.open()) as port:
        Host(RECORDS, port).send(Message(1, b"\xff" * 9, Flag.FD | Flag.BIT_RATE_SWITCH))
        assert b"S8\rY5\rO\r" in read_until(pty.descriptor, b"b0019" + b"FF" * 9 + b"000000\r")


@pytest.mark.parametrize("is_bridged", [False, True], ids=["direct", "bridged"])
def test_a_quiet_port_is_not_lost_but_an_unplugged_one_is(is_bridged):
    served = slcan(None).serve()
    link = BridgedCan(interface="bridged", via="slcan", channel=served.channel) if is_bridged else slcan(served.channel)
    with contextlib.closing(link.open()) as port:
        host = Host(link.ends(None).host, port)
        assert not host["lost_errno"]
        served.close()
        wait_for(lambda: host["lost_errno"], "the link is lost", LINK_TIMEOUT_S)


@pytest.mark.parametrize("keys", [{}, {"interface": "bridged", "via": "slcan"}], ids=["direct", "bridged"])
def test_a_second_program_on_the_port_is_named(lab, pty, keys):
    link = {"interface": "slcan", "bitrate": 1_000_000, "channel": pty.channel, **keys}
    code = f"import os; os.open({pty.channel!r}, os.O_RDWR | os.O_NOCTTY); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        run = lab.run(rig=lab.rig(ODRIVE, {"links.can0": link}), form=None, arm=True)
        assert slcan(f"spy://{pty.channel}?raw").other_users()
        other.kill()
    assert run.verdict == "blocked"
    assert re.search(rf"{pty.channel} is open in python\S* \(process {other.pid}\)", run.reasons[0])
    assert slcan(pty.channel).other_users() == []


@pytest.mark.parametrize(("milliseconds", "level"), [(1, "ok"), (2, "warning"), (16, "warning")])
def test_a_slow_latency_timer_is_found_behind_a_symbolic_link(tmp_path, monkeypatch, milliseconds, level):
    monkeypatch.setattr(devices, "_USB_SERIAL_DEVICES", tmp_path)
    (tmp_path / "by-id").symlink_to(tmp_path / "dev" / "ttyUSB3")
    link, timer = slcan(str(tmp_path / "by-id")), tmp_path / "ttyUSB3" / "latency_timer"
    assert list(link.diagnose()) == []
    timer.parent.mkdir()
    timer.write_text(f"{milliseconds}\n")
    (finding,) = link.diagnose()
    assert (finding.level, f"is {milliseconds} ms" in finding.found) == (level, True)
    assert (str(timer) in finding.fix) == (level == "warning")


def test_a_port_that_cannot_be_used_is_refused_with_its_fix(lab):
    with pytest.raises(Blocked, match=r"does not exist\. Plug the adapter in"):
        slcan(str(lab.folder / "absent")).open()
    with pytest.raises(Blocked, match="cannot be opened as a serial port"):
        slcan(str(lab.write("file", ""))).open()
    with pytest.raises(Blocked, match="no network interface absent0"):
        SocketCan(interface="socketcan", channel="absent0").open()
    with pytest.raises(Blocked, match="lo is not a CAN interface"):
        SocketCan(interface="socketcan", channel="lo").open()


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("bitrate", 800_000, "SLCAN offers 10000"),
        ("data_bitrate", 4_000_000, "SLCAN offers 2000000"),
        ("channel", "/dev/ttyUSB0@fast", "no baud rate"),
        ("channel", "/dev/ttyUSB0@0", "no baud rate"),
    ],
)
def test_a_wrong_slcan_key_is_refused(lab, key, value, words):
    with pytest.raises(FileError, match=f"links.can0.{key} .*{words}"):
        load_rig(lab.rig(ODRIVE, {f"links.can0.{key}": value}))
