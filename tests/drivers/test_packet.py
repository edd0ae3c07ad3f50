"""The `packet` driver: its framing against the standard library's checksums, its faults, and its errors."""

import binascii
import random
import struct
import zlib

import pytest

from support.blocks import FramingBench
from support.lab import on_wheel
from twinrig import FileError
from twinrig.drivers.packet.config import ChecksumConfig
from twinrig.drivers.packet.framing import checksum_of
from twinrig.schema.rig import load_rig
from twinrig.sdk.testing import BehaviourSuite, Vector, check_vector

RIG = "emulated-packet"
CRC32 = {"kind": "crc32", "polynomial": 0x04C11DB7, "start": 0xFFFFFFFF, "reflected": True, "final_xor": 0xFFFFFFFF}
XMODEM = {"kind": "crc16", "polynomial": 0x1021, "covers": ["sync", "address", "id", "data"]}
RS485 = on_wheel(
    packet={
        "sync": 0x7E,
        "reply_sync": 0x7D,
        "header": ["address", "id"],
        "checksum": XMODEM,
        "end": 0x0D,
        "byte_order": "big",
        "half_duplex": True,
    },
    node=5,
)
WIDE = on_wheel(
    packet={
        "sync": [0, 0x55, 0xAA],
        "header": ["id", "length"],
        "id_bytes": 2,
        "length_bytes": 2,
        "length_counts": ["id", "data", "checksum"],
        "checksum": CRC32 | {"covers": ["id", "length", "data"]},
    }
)


@pytest.mark.parametrize(
    ("keys", "check"),
    [
        ({"kind": "crc8", "polynomial": 0x31, "reflected": True}, 0xA1),
        ({"kind": "crc16", "polynomial": 0x8005, "start": 0xFFFF, "reflected": True}, 0x4B37),
        ({"kind": "crc16", "polynomial": 0x1021, "start": 0xFFFF}, 0x29B1),
        ({"kind": "crc16", "polynomial": 0x1021}, 0x31C3),
        (CRC32, 0xCBF43926),
        ({"kind": "sum8", "final_xor": 0xFF}, 0x22),
        ({"kind": "sum8", "negated": True}, 0x23),
        ({"kind": "sum16"}, 0x01DD),
        ({"kind": "xor8"}, 0x31),
    ],
)
def test_each_checksum_gives_its_published_check_value(keys, check):
    assert checksum_of(ChecksumConfig.model_validate(keys | {"covers": ["data"]}))(b"123456789", 0, 9) == check


def rs485(sync, message_id, data):
    body = bytes([sync, 5, message_id]) + data
    return body + struct.pack(">H", binascii.crc_hqx(body, 0)) + b"\r"


def wide(message_id, data):
    body = struct.pack("<HH", message_id, 6 + len(data)) + data
    return b"\0\x55\xaa" + body + struct.pack("<I", zlib.crc32(body))


SIGNALS = {"sent.velocity": -12.5, "sent.torque_limit": 0.3, "velocity": 7.0, "position": -2.0, "state": 2}
COMMAND, STATUS = (2, 0, -1250, 0, 3000, 6000), (-20000, 700, 0, 2400, 30)


@pytest.mark.parametrize(
    ("changes", "command", "status"),
    [
        (
            RS485,
            rs485(0x7E, 0x01, struct.pack(">BihhHH", *COMMAND)),
            rs485(0x7D, 0x90, struct.pack(">ihhHbB", *STATUS, 0x80)),
        ),
        (
            WIDE,
            wide(0x01, struct.pack("<BihhHH", *COMMAND)),
            wide(0x90, struct.pack("<ihhHbB", *STATUS, 0x01) + b"later"),
        ),
    ],
    ids=["big-endian, with no length", "with a longer reply"],
)
def test_packets_match_those_built_with_the_standard_library(lab, changes, command, status):
    rig = lab.rig(RIG, changes)
    check_vector(rig, Vector("struct", SIGNALS, [command], [status]))
    ends = load_rig(rig).ends_of("uart")
    assert FramingBench(ends.host).transmit(*FramingBench(ends.device).receive(command)) == command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "packet"), [(RS485, rs485(0x7D, 0x90, bytes(12))), (WIDE, wide(0x90, bytes(12)))], ids=["rs485", "wide"]
)
def test_noise_never_becomes_a_frame_and_the_next_packets_are_found(lab, monkeypatch, changes, packet):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    host, rng = FramingBench(load_rig(lab.rig(RIG, changes)).ends_of("uart").host), random.Random(5)
    (expected,) = host.receive(packet)
    for _ in range(500):
        damaged = bytearray(packet)
        damaged[rng.randrange(len(packet))] ^= 1 << rng.randrange(8)
        noise = rng.choice([bytes(damaged), packet[: rng.randrange(len(packet))], rng.randbytes(rng.randrange(200))])
        stream, split = noise + packet * 7, rng.randrange(1, 40)
        found = host.receive(stream[:split], stream[split:])
        assert found == [expected] * 7


class TestOnRs485(BehaviourSuite):
    @pytest.fixture
    def rig_file(self, lab):
        return lab.rig(RIG, RS485)


def test_nothing_collides_on_a_half_duplex_line(lab):
    live = lab.start(rig=lab.rig(RIG, RS485 | on_wheel(configure={"filter_hz": 50}))).until(0.9)
    assert live.session.instance["uart:emulator.bus.collisions"] == 0
    assert live.wait().verdict == "pass"


@pytest.mark.parametrize("direction", ["command", "feedback"])
def test_a_corrupted_packet_is_rejected(lab, direction):
    checks = [
        {"name": "steady", "always": "abs(wheel.seen.velocity - 20 rad/s) < 2 rad/s", "between": ["0.5 s", "1 s"]}
    ]
    fault = {"kind": "corruption", "direction": direction, "probability": "30 %"}
    run = lab.run(lab.scenario(faults=[fault], checks=checks), RIG)
    assert run.verdict == "pass", run.reasons
    assert any(frame["fate"] == "corrupted" for frame in run.frames.to_pylist())


def test_a_signal_of_a_packet_can_be_overridden(lab):
    fault = {"kind": "override", "signal": "Status.Velocity", "value": "5 rad/s", "start": "0.5 s"}
    checks = [
        {"name": "misled", "always": "abs(wheel.seen.velocity - 5 rad/s) < 0.1 rad/s", "between": ["0.6 s", "1 s"]}
    ]
    assert lab.run(lab.scenario(faults=[fault], checks=checks), RIG).reasons == []


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"packet__checksum__covers": ["length", "data"]}, r"covers must list adjacent parts.*\[length, id, data\]"),
        ({"packet__checksum__polynomial": 0x18005}, "polynomial has more than 16 bits"),
        ({"packet__sync": []}, "sync is empty"),
        ({"packet__header": ["address", "length", "id"]}, "node must be given"),
        ({"messages__Enable__id": 0x100}, "does not fit the header"),
        ({"messages__Enable__id": 0x03}, "id is also that of"),
        ({"messages__Status__fields__Running": "uint2"}, "have 97 bits.*uint7"),
        ({"messages__Status__fields__Running": "bool"}, "type is bool"),
        ({"messages__Status__fields__Supply__unit": "0.01 voltz"}, "unit"),
        ({"packet__half_duplex": True, "polling": []}, "must ask for Status"),
    ],
)
def test_a_wrong_description_is_refused_with_its_line(lab, keys, words):
    with pytest.raises(FileError, match=rf"rig.yaml:\d+: axes.wheel.*{words}"):
        load_rig(lab.rig(RIG, on_wheel(**keys)))
