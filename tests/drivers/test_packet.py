"""The `packet` driver: its framing against the standard library's checksums, its faults, and its errors."""

import binascii
import random
import struct
import zlib

import pytest

from support import sabotage
from support.blocks import BlockBench, FramingBench
from support.lab import frames_with_id, on_wheel
from twinrig import FileError
from twinrig.drivers.packet.config import ChecksumConfig
from twinrig.drivers.packet.framing import checksum_of
from twinrig.schema.rig import load_rig
from twinrig.sdk import Activity, State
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
        ({"messages__Enable__id": 0x03}, "the same id, 0x3"),
        ({"messages__Status__fields__Running": "uint2"}, "have 97 bits.*uint7"),
        ({"messages__Status__fields__Running": "bool"}, "type is bool"),
        ({"messages__Status__fields__Supply__unit": "0.01 voltz"}, "unit"),
        ({"packet__half_duplex": True, "polling": []}, "must ask for Status"),
        ({"polling": []}, "Status.period is missing"),
        ({"packet__sync": "0xEB90"}, r"\[0xEB, 0x90\]"),
        ({"messages__Status__fields__Error__values": {"0": "None"}}, "Swap them"),
        ({"messages__Status__fields__Velocity__unit": "0.01 rpm"}, "feedback.velocity holds only.*unnoticed"),
        ({"messages__Status__fields__Velocity__type": "uint16"}, "feedback.velocity holds only 0"),
        ({"messages__Status__fields__Torque__unit": "0.00001 N*m"}, "feedback.torque holds only"),
        ({"messages__Status__fields__Torque__type": "uint16"}, "feedback.torque holds only 0"),
        ({"messages__Status__fields__Torque__unit": "1 N*m"}, "feedback has its torque in steps of 1 N"),
        ({"messages__Command__fields__TorqueLimit__unit": "1 N*m"}, "command has its torque_limit in steps"),
        ({"messages__Command__fields__Velocity__unit": "50 rad/s"}, "command has its velocity in steps"),
        ({"limits__temperature": "150 degC"}, "feedback.temperature holds only"),
        ({"messages__Command__fields__TorqueLimit__unit": "0.000004 N*m"}, "torque_limit holds only.*a lower one"),
        ({"parameters__timeout": {"index": 9, "watchdog_unit": "1 s"}}, "watchdog does not fit"),
    ],
)
def test_a_wrong_description_is_refused_with_its_line(lab, keys, words):
    with pytest.raises(FileError, match=rf"rig.yaml:\d+: axes.wheel.*{words}"):
        load_rig(lab.rig(RIG, on_wheel(**keys)))


ANGLE = {"id": 0x91, "fields": {"Position": {"type": "int32", "unit": "0.0001 rad"}}}
ANGLE_APART = on_wheel(messages__GetAngle={"id": 0x11}, messages__Angle=ANGLE, feedback__position="Angle.Position")


def polling(status_every, angle_every):
    status, angle = {"request": "GetStatus", "reply": "Status"}, {"request": "GetAngle", "reply": "Angle"}
    return on_wheel(polling=[status | {"every": status_every}, angle | {"every": angle_every}])


def test_position_and_velocity_that_never_arrive_in_one_tick_are_compared(lab, monkeypatch):
    sabotage.add_overrides(monkeypatch)
    rig = lab.rig(RIG, ANGLE_APART | polling("10 ms", "10 ms"))
    assert lab.run(rig=rig).verdict == "pass"
    run = lab.start(lab.scenario(duration="2 s"), rig, emulator={"velocity_error": -0.2}).wait()
    assert run.reason_codes == ["velocity_scale_wrong"]


def test_a_slow_poll_is_sent_beside_a_fast_one_on_a_half_duplex_line(lab):
    run = lab.run(rig=lab.rig(RIG, ANGLE_APART | polling("2 ms", "20 ms") | on_wheel(packet__half_duplex=True)))
    assert run.verdict == "pass", run.reasons
    assert len(frames_with_id(run, 0x91)) >= 50


def test_no_repeat_of_a_stop_has_the_values_of_an_earlier_step(lab):
    keys = on_wheel(
        messages__Switch={"id": 0x05, "fields": {"Run": "uint8", "Halt": "uint8"}},
        enable_sequence=[{"send": "Switch", "set": {"Switch.Run": 1}, "until": {"Status.Running": 1}}],
        disable_sequence=[
            {"send": "Switch", "set": {"Switch.Halt": 1}},
            {"send": "Switch", "set": {"Switch.Run": 0, "Switch.Halt": 0}},
        ],
    )
    axis = load_rig(lab.rig(RIG, keys)).axes["wheel"]
    encoder = BlockBench(axis.blocks().encode, {"poll_every": 1, **axis.constants()}, axis.blocks().tables)
    sent = [
        frame for _ in range(3) for frame in encoder.step({"activity": Activity.DISABLE, "drive_state": State.IDLE})
    ]
    assert {frame.data for frame in sent if frame.id == 0x05} == {bytes(2)}


@pytest.mark.parametrize("count", [{"watchdog_unit": "10 ms"}, {"watchdog_unit": "1 s", "type": "float32"}], ids=str)
@pytest.mark.parametrize(("writable", "verdict"), [(True, "pass"), (False, "blocked")])
def test_a_new_drive_gets_its_watchdog_if_that_is_a_writable_parameter(lab, count, writable, verdict):
    keys = on_wheel(parameters__timeout={"index": 9, "writable": writable, **count}, emulator__settings="factory")
    assert lab.run(rig=lab.rig(RIG, keys)).verdict == verdict
    with pytest.raises(FileError, match="can be read, but not set"):
        load_rig(lab.rig(RIG, keys | on_wheel(configure={"timeout": 0})))
