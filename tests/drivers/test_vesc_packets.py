"""The VESC's parsers and blocks on their own, with bounds checks on."""

import binascii
import itertools
import math
import random
import runpy
import struct
from pathlib import Path

import pytest

from support.blocks import FramingBench
from twinrig.drivers.vesc import codec, emulator, feedback, protocol
from twinrig.drivers.vesc.packets import FRAMING
from twinrig.drivers.vesc.protocol import Command, Packet, Tunnel, can_message, wrap
from twinrig.loop.axis import Activity, ErrorKind, Mode, State
from twinrig.loop.io.frames import Flag, Message

pytestmark = pytest.mark.slow

bench = runpy.run_path(str(Path(__file__).with_name("vectors_vesc.py")))["bench"]
NODE, HOST = 10, 253
RAD_S_PER_ERPM = math.tau / 60 / 7


@pytest.fixture(autouse=True)
def _check_bounds(monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")


def values(erpm=0, iq=0, steps=0, fault=0, status=0):
    return struct.pack(">BIhhiihiBB", 50, protocol.FEEDBACK_MASK, 240, 250, iq, erpm, 240, steps, fault, status)


def health(fault=0, node=NODE):
    return protocol.tunnel(protocol.select(50, protocol.HEALTH_MASK) + bytes([fault, 0]), node, HOST, Tunnel.REPLY)


def setpoint(command, counts):
    return wrap(struct.pack(">Bi", command, counts))


def damaged(message, noise):
    data = bytearray(message.data)
    data[noise.randrange(len(data))] ^= 1 << noise.randrange(8)
    return Message(message.id, noise.choice([bytes(data), message.data[: noise.randrange(len(data))]]), message.flags)


@pytest.mark.parametrize("end", ["host", "device"])
def test_every_whole_packet_is_found_among_noise_however_it_is_split(end):
    noise, port = random.Random(1), FramingBench(getattr(FRAMING, end))
    whole = [wrap(noise.randbytes(noise.randint(1, 91))) for _ in range(400)]
    junk = [b"", b"\xff", b"\x02", b"\x02\xff", b"\x03\x01", b"\x03\x02\x00", b"\x02\x00"]
    stream = b"".join(
        noise.choice([noise.choice(junk), noise.randbytes(30), damaged(wrap(values(n)), noise).data]) + message.data
        for n, message in enumerate(whole)
    )
    stream += bytes(520 * (end == "device"))  # pad past any false start byte
    cuts = sorted({0, len(stream), *noise.sample(range(len(stream)), 900)})
    assert port.receive(*(stream[a:b] for a, b in itertools.pairwise(cuts))) == whole
    assert port.receiver.port["garbled"] > 200


def test_a_false_start_byte_delays_the_firmware_but_not_the_host():
    stream = b"\x02\xff" + wrap(values()).data
    assert FramingBench(FRAMING.host).receive(stream) == [wrap(values())]
    device = FramingBench(FRAMING.device)
    assert device.receive(stream) == []
    assert device.receive(bytes(260)) == [wrap(values())]


def test_a_long_text_packet_arrives_in_fragments_and_is_not_counted_as_garbled():
    text, port = b"\x15" + b"x" * 299, FramingBench(FRAMING.host)
    packet = b"\x03\x01\x2c" + text + binascii.crc_hqx(text, 0).to_bytes(2, "big") + b"\x03"
    *pieces, last = port.receive(packet[:100], packet[100:] + wrap(values()).data)
    assert (b"".join(piece.data for piece in pieces), last) == (packet, wrap(values()))
    assert port.receiver.port["garbled"] == 0


def test_a_damaged_reply_never_becomes_a_reading():
    noise, host = random.Random(2), bench(feedback.decode_uart)
    for erpm in range(1, 500):
        host.step(messages=[wrap(values(erpm)), damaged(wrap(values(-9999)), noise), Message(50, noise.randbytes(96))])
        assert host["velocity"] == pytest.approx(erpm * RAD_S_PER_ERPM)


def test_a_reply_may_be_longer_or_shorter_than_expected():
    host = bench(feedback.decode_uart)
    host.step(messages=[wrap(values(erpm=700, steps=42) + b"more")])
    heard_s = host["motion_time"]
    host.step(messages=[wrap(values(erpm=-700, steps=84)[:21])])  # it ends within the tachometer
    assert (host["position"], host["motion_time"], host["status_time"]) == (pytest.approx(math.tau), heard_s, heard_s)
    assert host["velocity"] == pytest.approx(-700 * RAD_S_PER_ERPM)


def test_position_is_continuous_across_a_tachometer_wrap():
    host = bench(feedback.decode_uart)
    host.step(messages=[wrap(values(steps=2**31 - 1)), wrap(values(steps=-(2**31) + 1))])
    assert host["position"] == pytest.approx((2**31 + 1) * math.tau / 42, abs=1e-3)


def test_a_fault_is_not_hidden_by_a_later_reply_in_the_same_tick():
    host = bench(feedback.decode_uart)
    host.step(messages=[wrap(values(fault=200)), wrap(values())])
    assert (host["cause"], protocol.describe_error(int(host["error"]))) == (
        ErrorKind.FAULT,
        "unknown fault (fault 200)",
    )


def test_a_drive_with_current_flowing_is_never_reported_idle():
    host = bench(feedback.decode_uart)
    states = []
    for reply in (values(iq=40), values(iq=40), values(iq=40, status=1), values(status=1)):
        host.step(messages=[wrap(reply)])
        states.append(host["state"])
    assert states == [State.UNKNOWN, State.ENABLED, State.BUSY, State.IDLE]


def test_a_damaged_or_foreign_tunnelled_reply_is_ignored():
    noise, host = random.Random(3), bench(feedback.decode_can, NODE)
    for fault in range(1, 250):
        piece, trailer = health(255)
        bad = [[damaged(piece, noise), trailer], [piece, damaged(trailer, noise)], [trailer], health(255, NODE + 1)]
        frames, reassembler = [*noise.choice(bad), *health(fault)], protocol.CanReassembler(NODE, HOST)
        host.step(messages=frames)
        assert host["error"] == fault
        assert [payload[5] for payload in map(reassembler.feed, frames) if payload] == [fault]


def test_short_standard_and_foreign_status_frames_are_not_read():
    host, status = bench(feedback.decode_can, NODE), can_message(Packet.STATUS, NODE, b"\x01" * 8)
    short = [Message(status.id, status.data[:length], Flag.EXTENDED) for length in range(8)]
    host.step(messages=[*short, Message(status.id, status.data), Message(status.id + 1, status.data, Flag.EXTENDED)])
    assert host["velocity"] == 0
    host.step(messages=[status])
    assert host["velocity"] > 0


@pytest.mark.parametrize("node", [-1, NODE], ids=["uart", "can"])
def test_random_packets_crash_nothing(node):
    noise, drive = random.Random(4), bench(emulator.firmware, node)
    host = bench(feedback.decode_uart if node < 0 else feedback.decode_can, node)
    for _ in range(400):
        payloads = [bytes([noise.choice(list(Command))]) + noise.randbytes(noise.randint(0, 90)) for _ in range(4)]
        frames = [wrap(payload) for payload in payloads]
        if node >= 0:
            frames = [frame for payload in payloads for frame in protocol.tunnel(payload, HOST, NODE, Tunnel.REQUEST)]
            for _ in range(8):
                stray = can_message(noise.choice(list(Packet)), noise.choice([NODE, HOST]), noise.randbytes(8))
                frames.insert(noise.randrange(len(frames)), noise.choice([stray, damaged(stray, noise)]))
        drive.step(messages=frames)
        host.step(messages=frames)
    drive.step({"booting": 1})
    drive.step({"booting": 0}, [setpoint(6, 2000) if node < 0 else can_message(1, NODE, struct.pack(">i", 2000))])
    assert drive["torque"] == pytest.approx(0.08)


def test_the_emulators_timeout_and_faults_do_not_latch():
    drive, two_amps = bench(emulator.firmware, watchdog_s=0.05), [setpoint(Command.SET_CURRENT, 2000)]

    def is_driving(ticks, inputs=None, messages=()):
        for _ in range(ticks):
            drive.step(inputs, messages)
        return drive["enabled"]

    assert is_driving(1, messages=two_amps)
    assert is_driving(100, messages=[wrap(bytes([Command.ALIVE]))])
    assert not is_driving(62, messages=[wrap(protocol.select(50, protocol.FEEDBACK_MASK))])
    assert is_driving(1, messages=two_amps)
    assert not is_driving(1, {"injected_fault": 1}, two_amps)
    assert not is_driving(490, {"injected_fault": 0}, two_amps)
    assert is_driving(20, messages=two_amps)


def test_the_emulator_counts_frames_that_would_save():
    drive = bench(emulator.firmware, NODE)
    stored = protocol.tunnel(bytes([Command.SET_MCCONF_TEMP, 1]) + bytes(35), HOST, NODE, Tunnel.NO_REPLY)
    drive.step(messages=[can_message(63, 99, bytes(4)), can_message(22, NODE, bytes(8)), *stored])
    assert drive["forbidden_frames"] == 3


def setpoints_of(encoder, request):
    return [message for message in encoder.step(request) if message.id in (6, 7, 8)]


@pytest.mark.parametrize("state", list(State))
def test_only_a_drive_that_is_reported_enabled_is_braked(state):
    sent = setpoints_of(bench(codec.encode), {"activity": Activity.BRAKE, "drive_state": state, "torque_limit": 0.4})
    assert sent == ([setpoint(Command.SET_CURRENT_BRAKE, 10000)] if state == State.ENABLED else [])


def test_no_setpoint_follows_a_gap_longer_than_the_timeout():
    encoder, request = bench(codec.encode, give_up_s=0.1), {"activity": Activity.COMMAND, "mode": Mode.TORQUE}
    assert setpoints_of(encoder, request | {"sent_fed_time": -0.09})
    assert not setpoints_of(encoder, request | {"sent_fed_time": -0.11})


def test_a_setpoint_beyond_the_wires_range_keeps_its_sign():
    request = {"activity": Activity.COMMAND, "mode": Mode.VELOCITY, "velocity": 1e9}
    assert setpoints_of(bench(codec.encode), request) == [setpoint(Command.SET_RPM, 2**31 - 1)]
