"""The blocks of the Damiao and RobStride drivers and of Damiao's adapter, on traps, extremes and garbage."""

import math
import random
import struct

import pytest

from support.blocks import FramingBench
from support.impedance import NODE, AxisBench, commanding, sent_by
from twinrig.drivers.damiao import protocol as damiao
from twinrig.drivers.links.can import damiao_serial
from twinrig.drivers.robstride import protocol as robstride
from twinrig.sdk import Activity, ErrorKind, Flag, Hazard, Message, Mode, State

BOTH = pytest.mark.parametrize("model", ["4310", "RS05"])
EXTREMES = [0.0, 1e-300, 0.3, 5.0, 10.0, 12.5, 4 * math.pi, 30.0, 500.0, 1e9, 1e308, math.inf, math.nan]
REPLY_ID, SET_ZERO = 0x10 + NODE, b"\xff" * 7 + b"\xfe"


def extended(kind, extra, destination, data=b""):
    return Message(kind << 24 | extra << 8 | destination, data.ljust(8, b"\0"), Flag.EXTENDED)


def answer(register, value):
    return Message(REPLY_ID, struct.pack("<HBBf", NODE, 0x33, register, value))


def feedback(**values):
    return Message(REPLY_ID, damiao.FEEDBACK.encode(**{"node": NODE} | values).data)


def decoder_of(bench):
    decoder = bench.block("decode_feedback")
    decoder["position"] = decoder["velocity"] = math.nan
    return decoder


@BOTH
def test_no_setpoint_encodes_a_frame_that_saves_zeroes_or_readdresses(model):
    bench, rng = AxisBench(model), random.Random(1)
    encoder, firmware = bench.block("encode"), bench.firmware(watchdog="0 s")
    firmware.step(messages=[sent_by(bench.axis.enable())])
    names = ["position", "velocity", "torque", "kp", "kd", "drive_position", "drive_velocity"]
    for _ in range(3000):
        inputs = {name: rng.choice(EXTREMES) * rng.choice([1, 1, 1, -1]) for name in names}
        inputs |= {name: rng.choice(EXTREMES) for name in ("torque_limit", "velocity_limit")}
        inputs |= {"mode": rng.randrange(5), "activity": rng.randrange(7), "drive_status_bits": rng.randrange(2)}
        firmware.step(messages=encoder.step(commanding(**inputs)))
        assert (firmware["forbidden_frames"], firmware["enabled"]) == (0, 1), inputs


def test_a_damiao_command_with_every_field_at_its_top_is_not_a_special_frame():
    encoder = AxisBench("4310").block("encode")
    for code in range(0xFFB, 0xFFF):
        top = {"position": 12.5, "velocity": 30, "kp": 500, "kd": 5, "torque": code / 4095 * 20 - 10}
        assert not encoder.step(commanding(**top, drive_position=12.0))[0].data.startswith(b"\xff\xff")


@BOTH
def test_the_torque_of_every_command_is_within_the_limit_and_no_target_moves_further_away(model):
    bench, rng = AxisBench(model), random.Random(2)
    encoder, decoder = bench.block("encode"), bench.block("decode_commands")
    step = {
        name: field.scale * getattr(bench.ranges, name, 0) for name, field in bench.axis.command_layout.signals.items()
    }
    for _ in range(1000):
        asked = {"position": rng.uniform(-9, 9), "velocity": rng.uniform(-9, 9), "torque": rng.uniform(-1, 1)}
        asked |= {"kp": rng.choice([0, 0.5, 20]), "kd": rng.choice([0, 0.05, 1]), "mode": rng.randint(1, 4)}
        position, velocity, limit = rng.uniform(-9, 9), rng.uniform(-9, 9), rng.choice([0.02, 0.3, 1])
        inputs = commanding(**asked, drive_position=position, drive_velocity=velocity, torque_limit=limit)
        decoder.step(messages=encoder.step(inputs))
        kp, kd = decoder["kp"], decoder["kd"]
        torque = kp * (decoder["position"] - position) + kd * (decoder["velocity"] - velocity) + decoder["torque"]
        rounding = (kp * step["position"] + kd * step["velocity"] + step["torque"]) / 2
        assert abs(torque) <= limit + rounding + bench.axis.command_layout.signals["kp"].scale * 500 * 0.015, inputs
        if kd:
            low, high = sorted((velocity, asked["velocity"]))
            assert low - step["velocity"] <= decoder["velocity"] <= high + step["velocity"], inputs


@BOTH
@pytest.mark.parametrize(
    "doubt", [{"drive_status_bits": 0}, {"drive_position": 12.4, "position": 12.41}, {"position": 20}]
)
def test_no_stiffness_is_sent_while_the_turn_is_uncertain(model, doubt):
    bench = AxisBench(model)
    decoder = bench.block("decode_commands")
    decoder.step(messages=bench.block("encode").step(commanding(**{"position": 0.1, "kp": 5.0} | doubt)))
    assert decoder["kp"] == 0 and decoder["torque"] > 0.03


@pytest.mark.parametrize("model", ["10010", "RS04"])
@pytest.mark.parametrize("activity", [Activity.KEEPALIVE, Activity.ZERO_TORQUE, Activity.DISABLE])
def test_zero_torque_is_the_middle_code_and_not_zero_bytes(model, activity):
    bench = AxisBench(model)
    sent = bench.block("encode").step(commanding(activity=activity, torque=5, kp=9, kd=1))[0]
    values, step = bench.axis.command_layout.decode(sent), bench.axis.command_layout.signals["torque"].scale
    assert (values["kp"], values["kd"], abs(values["torque"])) == (0, 0, pytest.approx(step / 2))


@BOTH
def test_garbage_breaks_no_block(model):
    bench, rng = AxisBench(model), random.Random(3)
    blocks = [bench.block(name) for name in ("decode_feedback", "decode_commands", "mark_hazards")]
    firmware = bench.firmware()

    def garbage():
        data = rng.randbytes(rng.choice([0, 3, 4, 8, 8, 8, 8, 64]))
        if model == "4310":
            head = rng.choice([b"", bytes([NODE, 0, rng.choice([0x33, 0x55, 0xAA]), rng.randrange(90)]), b"\xff" * 7])
            frame_id = rng.choice([NODE + 0x100 * rng.randrange(8), REPLY_ID, 0x7FF])
            return Message(frame_id, (head + data)[: len(data)], rng.choice([0, 0, 0, 1, 2]))
        head = rng.choice([b"", struct.pack("<H", 0x6FFE + rng.randrange(0x38))])
        ends = rng.choice([NODE | rng.randrange(256) << 8, NODE << 8 | 0xFD])
        frame_id = rng.randrange(32) << 24 | rng.choice([0, rng.randrange(256)]) << 16 | ends
        return Message(frame_id, (head + data)[: len(data)], rng.choice([1, 1, 1, 0, 3]))

    for _ in range(500):
        messages = [garbage() for _ in range(10)]
        for one in (*blocks, firmware):
            one.step(messages=messages)  # which asserts that the block raised nothing
        assert all(math.isfinite(blocks[0][name]) for name in ("position", "velocity", "torque", "error"))
        assert all(math.isfinite(firmware[name]) for name in ("position", "velocity", "torque", "torque_limit"))
    assert firmware["forbidden_frames"] > 0


def test_a_damiao_gives_no_number_and_gets_no_command_until_its_ranges_are_read():
    unknown = dict.fromkeys(("position_range", "velocity_range", "torque_range"), math.nan)
    bench = AxisBench("4310", ranges_read=0, **unknown)
    polls = bench.block("encode").step(commanding(activity=Activity.BRAKE))
    assert {one.id for one in polls} == {0x7FF} and {21, 22, 23} <= {one.data[3] for one in polls}
    decoder, moving = decoder_of(bench), feedback(status=1, velocity=0.5)
    decoder.step(messages=[answer(21, 12.5), answer(22, 8), answer(23, math.nan), moving])
    assert decoder["state"] == State.ENABLED and math.isnan(decoder["velocity"])
    decoder.step(messages=[answer(23, 28), moving])
    assert decoder["velocity"] == pytest.approx(4, abs=0.01)


def test_damiao_feedback_and_register_answers_are_told_apart():
    decoder = decoder_of(AxisBench("4310"))
    decoder.step(messages=[Message(REPLY_ID, bytes([0x10 | NODE, 0x80, 0x33, 22, 0, 0, 30, 30]))])
    assert decoder["velocity"] == pytest.approx(22 * 16 / 4095 * 60 - 30)
    decoder.step(messages=[feedback(status=1), answer(9, 1.0), feedback(node=NODE + 1, velocity=1)])
    assert (decoder["state"], decoder["velocity"]) == (State.ENABLED, pytest.approx(0, abs=0.01))


@BOTH
def test_the_position_of_a_running_motor_does_not_move_to_another_turn(model):
    """A standby that has just taken over holds the position that it first saw."""
    bench = AxisBench(model)
    decoder, firmware, encoder = decoder_of(bench), bench.firmware(), bench.block("encode")
    polls, position = encoder.step({"activity": Activity.POLL}), 1 + 4 * bench.ranges.position
    decoder.step(messages=firmware.step({"position": position}, [sent_by(bench.axis.enable()), *polls]))
    assert (decoder["position"], decoder["status_bits"]) == (pytest.approx(1, abs=0.01), 0)
    decoder.step(messages=firmware.step(messages=[sent_by(bench.axis.clear_errors()), *polls]))
    assert (decoder["position"], decoder["status_bits"]) == (pytest.approx(position, abs=0.01), 1)


def test_a_robstrides_version_and_current_are_not_taken_for_motion():
    decoder = decoder_of(AxisBench("RS02"))
    version = extended(2, NODE, 0xFD, bytes.fromhex("00c45600020309"))
    decoder.step(messages=[version, extended(17, NODE, 0xFD, struct.pack("<HHf", 0x701A, 0, 3.0))])
    assert math.isnan(decoder["position"]) and math.isnan(decoder["velocity"])


def test_a_robstrides_fault_report_outlasts_feedback_that_has_no_bit_for_it():
    bench = AxisBench("RS02")
    decoder, idle = decoder_of(bench), robstride.FEEDBACK.encode(kind=2, source=NODE)
    decoder.step(messages=[extended(21, NODE, 0xFD, b"\x08"), idle])
    assert decoder["cause"] == ErrorKind.FAULT
    assert bench.axis.describe_error(int(decoder["error"])).startswith("overvoltage")


def test_a_robstrides_old_command_is_replaced_as_it_is_enabled():
    bench = AxisBench("RS02")
    enable, zero = (request.message for request in bench.axis.enable())
    for messages, torque in (([enable], 8.5), ([enable, zero], 0)):
        firmware = bench.firmware()
        firmware.step(
            messages=[enable, robstride.COMMAND.encode(destination=NODE, torque=0.5), extended(4, 0xFD, NODE)]
        )
        firmware.step(messages=[zero, *messages])
        firmware.step()
        assert (firmware["enabled"], firmware["torque"]) == (1, pytest.approx(torque, abs=0.001))


def register_write(register, node=NODE):
    return Message(0x7FF, struct.pack("<HBBI", node, 0x55, register, 1))


HAZARDS = {
    "4310": [
        (Message(NODE, SET_ZERO), Hazard.SAVE),
        (Message(0x400 + NODE, SET_ZERO), Hazard.SAVE),
        (Message(0x7FF, bytes.fromhex("aa051555")), Hazard.SAVE | Hazard.READDRESS),
        (Message(0x7FF, bytes.fromhex("550102aa03000000")), Hazard.SAVE | Hazard.REBOOT),
        *((register_write(register), Hazard.READDRESS) for register in (7, 8, 35)),
        *((register_write(register), Hazard.CONFIGURE) for register in (9, 10, 22)),
        (register_write(8, NODE + 1), Hazard.NONE),
        (Message(0x200 + NODE, bytes(8)), Hazard.UNKNOWN),
        (Message(NODE, damiao.COMMAND.encode(kd=0.01, velocity=0.3).data), Hazard.NONE),
        (Message(NODE, damiao.COMMAND.encode(kp=0.1, position=0.3).data), Hazard.RAISED_LIMIT),
    ],
    "RS05": [
        *((extended(kind, 0xFD, NODE), Hazard.SAVE) for kind in (6, 22)),
        *((extended(kind, 0xFD, NODE), Hazard.READDRESS) for kind in (7, 23, 25)),
        (extended(7, 0xFD, NODE + 1), Hazard.NONE),
        (extended(18, 0xFD, NODE, struct.pack("<HHI", 0x7028, 0, 0)), Hazard.CONFIGURE),
        (extended(18, 0xFD, NODE, struct.pack("<HHI", 0x7005, 0, 2)), Hazard.UNKNOWN),
        (extended(18, 0xFD, NODE, struct.pack("<HHf", 0x700B, 0, 2)), Hazard.RAISED_LIMIT),
        (robstride.COMMAND.encode(destination=NODE, kd=0.01, velocity=0.3), Hazard.NONE),
        (robstride.COMMAND.encode(destination=NODE, kp=0.1, position=0.3), Hazard.RAISED_LIMIT),
    ],
}


@BOTH
def test_a_gateway_marks_the_hazards(model):
    marker = AxisBench(model, position=0, velocity=0, is_aligned=1).block("mark_hazards")
    messages, hazards = zip(*HAZARDS[model], strict=True)
    marker.step(messages=messages)
    assert tuple(marker.frames()["hazards"]) == hazards


@BOTH
def test_a_saturated_velocity_command_is_never_a_bare_torque(model):
    """The motor follows its last frame until its watchdog trips, so that frame must have an equilibrium."""
    bench = AxisBench(model)
    decoder, inputs = bench.block("decode_commands"), commanding(mode=Mode.VELOCITY, velocity=25, torque_limit=0.01)
    decoder.step(messages=bench.block("encode").step(inputs))
    assert decoder["kd"] > 0 and 0 < decoder["velocity"] <= 25 and abs(decoder["torque"]) < 0.003


PACKET = bytes.fromhex("55aa1e03010000000a00000000" "ff070000" "00080000" "0100331600000000" "00")  # fmt: skip
READ = Message(0x7FF, bytes.fromhex("0100331600000000"))
RECEIVED = bytes.fromhex("aa1108" "11000000" "55aa1155aa1155aa" "55")  # fmt: skip


def test_the_adapters_packets():
    host, adapter = FramingBench(damiao_serial.HOST), FramingBench(damiao_serial.ADAPTER)
    reply = Message(0x11, RECEIVED[7:15])
    assert (host.transmit(READ), adapter.transmit(reply)) == (PACKET, RECEIVED)
    assert adapter.receive(*(bytes([byte]) for byte in PACKET)) == [READ]
    assert host.receive(*(bytes([byte]) for byte in RECEIVED)) == [reply]
    assert host.transmit(Message(0x03000001, bytes(8), Flag.EXTENDED)) == b""
    assert host.transmitter.port["refused"] == 1


@pytest.mark.parametrize(("end", "packet"), [(damiao_serial.HOST, RECEIVED), (damiao_serial.ADAPTER, PACKET)])
def test_the_adapters_framing_skips_garbage_and_loses_no_packet(end, packet):
    bench, rng = FramingBench(end), random.Random(4)
    (expected,) = bench.receive(packet)
    for _ in range(500):
        noise = rng.randbytes(rng.randrange(40)) + packet[: rng.randrange(4)]
        assert bench.receive(noise + packet) == [expected]
    assert bench.receiver.port["garbled"] >= 450
