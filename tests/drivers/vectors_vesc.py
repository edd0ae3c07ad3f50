"""Checks of VESC vectors against the compiled blocks of the driver and the emulator."""

import binascii
import math
import struct

from pytest import approx

from support.blocks import BlockBench, FramingBench
from twinrig.drivers.vesc import codec, emulator, feedback, protocol
from twinrig.drivers.vesc.client import VescClient
from twinrig.drivers.vesc.packets import FRAMING
from twinrig.drivers.vesc.protocol import Command, Packet, Tunnel
from twinrig.loop.axis import Activity, Mode, State
from twinrig.loop.io.frames import Flag, Message

POLE_PAIRS, TORQUE_CONSTANT = 7, 0.04
RAD_S_PER_ERPM, RAD_PER_STEP = math.tau / 60 / POLE_PAIRS, math.tau / 6 / POLE_PAIRS
UART = -1
# The fields of GET_VALUES that the driver reads: their bit, and their layout.
USED = {"temp_fet": 0, "temp_motor": 1, "avg_iq": 5, "erpm": 7, "v_in": 8, "tachometer": 13, "fault": 15, "status": 21}
SIZES = [struct.calcsize(">" + code) for code in (*"hhiiiihihiiiiiiBiB", "3h", *"iiB")]


def bench(block, node=UART, **changes):
    constants = {"node": node, "host_id": 253, "pole_pairs": POLE_PAIRS, "torque_constant": TORQUE_CONSTANT}
    constants |= {"motor_current": 1e7, "velocity_limit": 1e9, "poll_every": 1, "max_steps_age_s": 1}
    constants |= {"give_up_s": math.inf, "watchdog_s": math.inf, "status_rate": 1000, "fet_temperature": 24}
    constants |= {"major": 6, "minor": 6, "uuid_high": 0, "uuid_low": 0, "s_pid_min_erpm": 0, "s_pid_ramp_erpms_s": 0}
    constants |= {"speed_lag": 0, "may_lack_polls": 0, "speed_loop_lags": 0, "open_loop_erpm": 0}
    made = BlockBench(block, constants | changes, [[math.nan] * 10, [0.0] * 96, [0.0] * 1000])
    if block is emulator.firmware:
        made.step({"booting": 1, "bus_voltage": 24})
        made.instance["in.booting"] = 0
    return made


def message_of(vector):
    data = bytes.fromhex(vector["hex"])
    if vector["transport"] == "can":
        return Message(vector["can_id"], data, Flag.EXTENDED * vector["extended"] | Flag.REMOTE * vector["rtr"])
    (message,) = FramingBench(FRAMING.device if vector["direction"] == "to_device" else FRAMING.host).receive(data)
    assert message.data == data
    return message


def node_of(vector):
    return vector["node"] if vector["transport"] == "can" else UART


def listener(vector, **changes):
    """Return an emulator that the vector is addressed to, directly or by broadcast."""
    return bench(emulator.firmware, min(node_of(vector), 254), **changes)


def assert_encoded(vector, message, request):
    if vector["match"] == "decode_only":
        return
    (actual,) = [m for m in bench(codec.encode, node_of(vector)).step(request) if m.id == message.id]
    if vector["match"] == "exact":
        assert actual == message
    else:
        assert (len(actual.data), actual.flags) == (len(message.data), message.flags)
        both = [m.data if vector["transport"] == "can" else protocol.unwrap(m)[1:] for m in (actual, message)]
        for (one,), (other,) in zip(*(struct.iter_unpack(">i", data) for data in both), strict=True):
            assert abs(one - other) <= 1


def check_current(vector, message, fields):
    torque, drive = fields["current"] * TORQUE_CONSTANT, listener(vector)
    assert_encoded(vector, message, {"activity": Activity.COMMAND, "mode": Mode.TORQUE, "torque": torque})
    drive.step(messages=[message])
    released = abs(fields["current"]) < protocol.MIN_CURRENT_A
    assert drive["torque"] == approx(0 if released else torque, rel=1e-6, abs=0.0011 * TORQUE_CONSTANT)
    assert drive["enabled"] != released


def check_brake(vector, message, fields):
    torque, drive = fields["current"] * TORQUE_CONSTANT, listener(vector)
    request = {"activity": Activity.BRAKE, "drive_state": State.ENABLED, "torque_limit": torque}
    assert_encoded(vector, message, request)
    drive.step(messages=[message])
    if abs(fields["current"]) >= protocol.MIN_CURRENT_A:
        assert drive["torque_limit"] == approx(abs(torque), rel=1e-6, abs=0.0011 * TORQUE_CONSTANT)
    assert (drive["kd"] > 0) == (abs(fields["current"]) >= protocol.MIN_CURRENT_A)


def check_speed(vector, message, fields):
    request = {"activity": Activity.COMMAND, "mode": Mode.VELOCITY, "velocity": fields["erpm"] * RAD_S_PER_ERPM}
    assert_encoded(vector, message, request)
    drive = listener(vector)
    drive.step(messages=[message])
    assert drive["velocity"] / RAD_S_PER_ERPM == approx(max(-1e5, min(fields["erpm"], 1e5)), abs=1)  # its own limit


def check_limits(vector, message, fields):
    """The driver's limits are symmetric, so each half is compared with a frame of its own."""
    for current, half in ((-fields["current_min"], slice(0, 4)), (fields["current_max"], slice(4, 8))):
        request = {
            "activity": Activity.DISABLE,
            "torque_limit": current * TORQUE_CONSTANT,
            "sent_torque_limit": math.pi,
        }
        (actual,) = [m for m in bench(codec.encode, vector["node"]).step(request) if m.id == message.id]
        (one,), (other,) = (struct.unpack(">i", m.data[half]) for m in (actual, message))
        assert abs(one - other) <= (vector["match"] != "exact")
    drive = listener(vector)
    drive.step(messages=[message])
    assert drive["torque_limit"] / TORQUE_CONSTANT == approx(abs(fields["current_max"]), abs=0.0011)


def check_query(vector, message, fields):
    name = fields.get("inner", vector["message"]).removeprefix("COMM_")
    if name not in ("FW_VERSION", "GET_VALUES_SELECTIVE") or fields.get("mode", Tunnel.REQUEST) != Tunnel.REQUEST:
        return False
    query = bytes([Command[name]]) + (struct.pack(">I", fields["mask"]) if "mask" in fields else b"")
    node, host = node_of(vector), fields.get("sender", 0)
    assert VescClient(None if node == UART else node, host).messages(query) == [message]
    if fields.get("mask") == (protocol.FEEDBACK_MASK if node == UART else protocol.HEALTH_MASK):
        assert message in bench(codec.encode, node, host_id=host).step({"activity": Activity.POLL})
    take = protocol.unwrap if node == UART else protocol.CanReassembler(min(node, 254), host).feed
    (answer,) = filter(None, map(take, listener(vector).step(messages=[message])))
    assert answer.startswith(query)
    if "mask" in fields:
        assert len(answer) == 5 + sum(size for bit, size in enumerate(SIZES) if fields["mask"] >> bit & 1)


def emulate(vector, fields, messages=()):
    """Return the messages of an emulator in the vector's state. Only in its first tick is its mean current exact."""
    timeout_s = 0 if fields.get("status", 0) & 1 else math.inf
    drive = listener(vector, fet_temperature=fields.get("temp_fet", 24), watchdog_s=timeout_s)
    motor = {"velocity": fields.get("erpm", 0) * RAD_S_PER_ERPM, "position": fields.get("tachometer", 0) * RAD_PER_STEP}
    motor |= {"torque": fields.get("avg_iq", 0) * TORQUE_CONSTANT, "temperature": fields.get("temp_motor", 25)}
    motor |= {"bus_voltage": fields.get("v_in", 24), "injected_fault": fields.get("fault", 0)}
    return drive.step(motor, messages)


def assert_fields_agree(vector, actual, reference, *spans):
    for start, size in spans:
        one, other = (int.from_bytes(data[start : start + size], "big", signed=True) for data in (actual, reference))
        assert abs(one - other) <= (vector["match"] != "exact"), f"bytes {start} to {start + size}"


def assert_decoded(host, fields):
    for name, signal, unit, step in (
        ("erpm", "velocity", RAD_S_PER_ERPM, 1),
        ("tachometer", "position", RAD_PER_STEP, 0.5),
        ("avg_iq", "torque", TORQUE_CONSTANT, 0.011),
        ("v_in", "bus_voltage", 1, 0.11),
    ):
        if name in fields:
            assert host[signal] / unit == approx(fields[name], abs=step), name
    if temperatures := [fields[name] for name in ("temp_fet", "temp_motor") if name in fields]:
        assert host["temperature"] == approx(max(temperatures), abs=0.11)


def check_status(vector, message, fields):
    host = bench(feedback.decode_can, vector["node"])
    host.step(messages=[message])
    assert_decoded(host, fields)
    (actual,) = [m for m in emulate(vector, fields) if m.id == message.id]
    spans = {Packet.STATUS: [(0, 4)], Packet.STATUS_4: [(0, 2), (2, 2)], Packet.STATUS_5: [(0, 4), (4, 2), (6, 2)]}
    assert_fields_agree(vector, actual.data, message.data, *spans[message.id >> 8])
    if "current" in fields:
        way = math.copysign(1, fields["duty"] if abs(fields["duty"]) >= 0.001 else fields["erpm"])
        assert host["current"] == approx(way * fields["current"], abs=0.11)
        # Fast enough for the duty to have the speed's sign, whatever the current.
        spinning = {"erpm": way * 1e7, "avg_iq": way * fields["current"]}
        (actual,) = [m for m in emulate(vector, spinning) if m.id == message.id]
        assert_fields_agree(vector | {"match": "one_count"}, actual.data, message.data, (4, 2))


def check_values(vector, message, fields):
    """Check a GET_VALUES reply. The driver polls selectively, so it gets the reply with every mask bit set."""
    payload, mask = protocol.unwrap(message), fields.get("mask", 2 ** len(SIZES) - 1)
    values = payload[5 if "mask" in fields else 1 :]
    selective = protocol.select(Command.GET_VALUES_SELECTIVE, mask)
    host = bench(feedback.decode_uart)
    for _ in range(2):
        host.step({"sent_enabled": 1}, [protocol.wrap(selective + values)])
    assert_decoded(host, fields)
    if {"fault", "status", "avg_iq"} <= fields.keys():
        assert host["error"] == fields["fault"] | fields["status"] << 8
    query = selective if "mask" in fields else bytes([Command.GET_VALUES])
    (actual,) = map(protocol.unwrap, emulate(vector, fields, [protocol.wrap(query)]))
    assert actual.startswith(query)
    # The emulator has no kill switch, and raises its own fault at an extreme voltage or temperature.
    is_healthy = 8 <= fields.get("v_in", 24) <= 57 and fields.get("temp_motor", 25) <= 100
    skipped = {"status": fields.get("status", 0) > 1, "fault": not (is_healthy or fields.get("fault"))}
    bits = [bit for name, bit in USED.items() if name in fields and not skipped.get(name)]
    spans = [(sum(SIZES[lower] for lower in range(bit) if mask >> lower & 1), SIZES[bit]) for bit in bits]
    assert_fields_agree(vector, actual[len(query) :], values, *spans)


def check_version(vector, message, fields):
    major, minor, board, uuid = protocol.parse_version(protocol.unwrap(message))
    assert (major, minor, board.decode()) == (fields["major"], fields["minor"], fields["hw_name"])
    assert uuid.hex() == fields["uuid"]
    drive = listener(
        vector, major=major, minor=minor, uuid_high=int(uuid[:6].hex(), 16), uuid_low=int(uuid[6:].hex(), 16)
    )
    (actual,) = drive.step(messages=[protocol.wrap(bytes([Command.FW_VERSION]))])
    assert protocol.parse_version(protocol.unwrap(actual)) == (major, minor, protocol.EMULATOR_BOARD, uuid)


def check_tunnelled(vector, message, fields):
    """Check one frame of a tunnelled reply, by constructing the remaining frames to match it."""
    node, host_id, health = vector["node"], fields["target"], protocol.select(50, protocol.HEALTH_MASK)
    if "data" in fields:
        payload = bytes(fields["offset"]) + bytes.fromhex(fields["data"])
        payload = payload.ljust(7, b"\0")
    else:  # any CRC can be reached by choosing the last two bytes
        start = health.ljust(fields["length"] - 2, b"\0")
        crc = binascii.crc_hqx(start, 0)
        ends = (n.to_bytes(2, "big") for n in range(2**16))
        payload = start + next(end for end in ends if binascii.crc_hqx(end, crc) == fields["crc"])
    if len(payload) > 255 or fields.get("mode", Tunnel.REPLY) != Tunnel.REPLY:
        return False
    frames = protocol.tunnel(payload, node, host_id, Tunnel.REPLY)
    assert message in frames
    assert list(map(protocol.CanReassembler(node, host_id).feed, frames))[-1] == payload
    if len(payload) == 7 and payload.startswith(health):
        host = bench(feedback.decode_can, node, host_id=host_id)
        host.step({"sent_enabled": 1}, frames)
        assert host["error"] == payload[5] | (payload[6] & 3) << 8
        if payload[6] <= 1:
            query = protocol.tunnel(health, host_id, node, Tunnel.REQUEST)
            assert message in emulate(vector, {"fault": payload[5], "status": payload[6]}, query)


CHECKS = {
    "to_device": {
        "SET_CURRENT": check_current,
        "SET_CURRENT_BRAKE": check_brake,
        "SET_RPM": check_speed,
        "CONF_CURRENT_LIMITS": check_limits,
        **dict.fromkeys(("FW_VERSION", "GET_VALUES_SELECTIVE", "PROCESS_SHORT_BUFFER"), check_query),
    },
    "from_device": {
        "FW_VERSION": check_version,
        **dict.fromkeys(("STATUS", "STATUS_4", "STATUS_5"), check_status),
        **dict.fromkeys(("GET_VALUES", "GET_VALUES_SELECTIVE"), check_values),
        **dict.fromkeys(("FILL_RX_BUFFER", "PROCESS_RX_BUFFER"), check_tunnelled),
    },
}


def check(vector):
    checker = CHECKS[vector["direction"]].get(vector["message"].removeprefix("CAN_PACKET_").removeprefix("COMM_"))
    return checker is not None and checker(vector, message_of(vector), vector["fields"]) is not False
