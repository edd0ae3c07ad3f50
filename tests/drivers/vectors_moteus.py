"""Checks of moteus vectors. A command has many encodings, so it is compared by register, and a reply by bytes."""

import itertools
import math

import pytest
from moteus.multiplex import SubframeType, parse_frame
from moteus.protocol import scale_register

from support.blocks import FramingBench
from support.moteus import KD, KP, Firmware, driver, host_block, registers
from twinrig.drivers.links.can.fdcanusb import Fdcanusb
from twinrig.drivers.moteus import codec, emulator
from twinrig.drivers.moteus.console import poll_frame, text_frame
from twinrig.drivers.moteus.driver import IDENTITY_QUERY, read_words
from twinrig.loop.axis import Activity, ErrorKind, Mode, State
from twinrig.loop.io.frames import Flag, Message

TYPES = ["int8", "int16", "int32", "f32"]
FAST_FD = Flag.FD | Flag.BIT_RATE_SWITCH
BROADCAST = 127
IDENTITY = dict(zip((0x100, 0x101, 0x102), ("model", "version", "register_map"), strict=True))
IDENTITY |= dict(zip((0x120, 0x121, 0x122), emulator.SERIAL_WORDS, strict=True))
SENSED = {1: ("position", math.tau), 2: ("velocity", math.tau), 3: ("torque", 1), 13: ("bus_voltage", 1)}
DECODED = SENSED | {4: ("current", 1), 14: ("temperature", 1)}


def close(value):
    return pytest.approx(value, rel=1e-6, abs=1e-9, nan_ok=True)


def entries(vector, operation):
    return [entry[1:] for entry in vector["fields"]["wire"] if entry[0] == operation]


def scaled(register, kind, raw):
    return scale_register(register, TYPES.index(kind), float(raw) if kind == "f32" else raw)


def axis_for(vector):
    fields, node = vector["fields"], vector["node"]
    host = fields.get("source", fields.get("destination", 0))
    node = (2 if host == 1 else 1) if node == BROADCAST else node
    return driver(node=node, prefix=fields.get("prefix", 0), host_node=host)


def check(vector):
    if vector["transport"] == "serial":
        message = check_line(vector)
        if message is None:
            return True
    else:
        message = Message(vector["can_id"], bytes.fromhex(vector["hex"]), FAST_FD | Flag.EXTENDED * vector["extended"])
    return (check_request if vector["direction"] == "to_device" else check_reply)(vector, message)


def check_line(vector):
    """Return the frame that the line carries, if any."""
    line, checksum = bytes.fromhex(vector["hex"]), vector["fields"]["checksum"]
    ends = Fdcanusb(interface="fdcanusb", checksum=checksum).ends(None)
    host, adapter = FramingBench(ends.host, ends.host_state), FramingBench(ends.device, (int(checksum), 0, 0, 0))
    reader, writer = (adapter, host) if vector["direction"] == "to_device" else (host, adapter)
    messages = reader.receive(line)
    assert not reader.receiver.port["garbled"]
    if line.startswith(b"ERR"):
        assert (messages, host.receiver.port["refused"]) == ([], 1)
        return None
    if line.startswith(b"OK"):
        adapter.receive(host.transmit(driver().message(b"\x11\x00", True)))
        port = adapter.receiver.port
        assert (messages, bytes(port["outgoing"][: port["outgoing_count"]])) == ([], line)
        return None
    (message,) = messages
    words = line.decode().split()[1 + (reader is adapter) :]
    assert (message.id, message.data) == (int(words[0], 16), bytes.fromhex(words[1]))
    assert writer.transmit(message) == line
    return message


def check_request(vector, message):
    axis, reply_required = axis_for(vector), vector["fields"]["reply_required"]
    actual = axis.message(message.data, reply_required, vector["node"])
    assert (actual.id, actual.flags & Flag.EXTENDED) == (message.id, message.flags & Flag.EXTENDED)
    if vector["message"] in ("diagnostic_write", "diagnostic_read"):
        return check_text(vector, message, axis)
    writes = {register: scaled(register, kind, raw) for register, kind, raw in entries(vector, "write")}
    reads = [(register, TYPES.index(kind)) for register, kind in entries(vector, "read")]
    if vector["message"] not in ("stop", "position", "query", "custom_query"):
        return False
    firmware = Firmware(axis)
    replies = firmware.step(messages=[message])
    assert len(replies) == reply_required
    if reply_required:
        assert replies[0].id == axis.prefix << 16 | axis.node << 8 | axis.host_node
        answered = list(parse_frame(replies[0].data))
        if any(subframe.type == SubframeType.READ_ERROR for subframe in answered):
            assert {register for register, _ in reads} - {0, 10, 15, 0x70, *DECODED, *IDENTITY}
            return False
        assert [(subframe.register, subframe.resolution) for subframe in answered] == reads
    if [register for register, _ in reads] == list(IDENTITY) and not writes:
        assert axis.message(IDENTITY_QUERY, True).data == message.data
    for register, value in writes.items():
        if register == 0:
            assert firmware.wait(11)[0] == value or 0 < writes.get(0x27, 0) < 0.012
        else:
            (subframe,) = parse_frame(firmware.ask(bytes([0x1D, register])))
            assert subframe.value == close(value), f"register {register:#x}"
    if vector["node"] != BROADCAST:
        check_encoder(axis, message, writes, reads)
    return True


def check_encoder(axis, message, writes, reads):
    request = {0x20: 0.0, 0x21: 0.0, 0x22: 0.0, 0x23: 1.0, 0x24: 1.0, 0x25: 100.0} | writes
    inputs = {"activity": Activity.DISABLE if writes else Activity.POLL, "drive_state": State.ENABLED}
    if writes.get(0):
        sent = host_block(codec.decode_commands, axis)
        sent.step(messages=[message])
        expected_values = {
            "position": request[0x20] * math.tau,
            "velocity": request[0x21] * math.tau,
            "torque": request[0x22],
        }
        expected_values |= {"kp": request[0x23] * KP, "kd": request[0x24] * KD, "torque_limit": request[0x25]}
        for name, value in expected_values.items():
            assert sent[name] == close(value if name != "position" or math.isfinite(value) else 0), name
        inputs |= expected_values | {"activity": Activity.COMMAND, "mode": Mode.IMPEDANCE}
    *commands, query = host_block(codec.encode, axis).step(inputs)
    assert query.id == message.id | 0x8000
    assert {register for register, _ in reads} & {0, 15, *DECODED} <= {s.register for s in parse_frame(query.data)}
    if writes:
        written = registers(commands[0].data, SubframeType.WRITE)
        assert commands[0].id == message.id & ~0x8000
        for register in (0, *range(0x20, 0x26)) if writes[0] else (0,):
            assert written[register] == close(request[register]), f"register {register:#x}"


def check_text(vector, message, axis):
    firmware = Firmware(axis)
    for channel, text in entries(vector, "stream_write"):
        if channel != 1:
            return False
        assert axis.message(text_frame(text.encode()), False).data == message.data
        firmware.step(messages=[message])
        assert firmware["restart"] == (text.strip() == "d reset")
    for channel, most in entries(vector, "stream_poll"):
        if channel != 1:
            return False
        assert poll_frame(most) == message.data
        firmware.send(text_frame(b"conf get id.id\n"))
        (reply,) = firmware.step(messages=[message])
        assert next(parse_frame(reply.data)).data == f"{axis.node}\r\n".encode()[:most]
    return True


def check_reply(vector, message):
    axis, replied = axis_for(vector), entries(vector, "reply")
    if len(replied) + len(entries(vector, "read_error") + entries(vector, "write_error")) < len(
        vector["fields"]["wire"]
    ):
        return False
    values = {register: scaled(register, kind, raw) for register, kind, raw in replied}
    decoder = host_block(codec.decode_feedback, axis)
    decoder.step(messages=[message])
    for register, (name, factor) in DECODED.items():
        if name != "temperature" or 10 not in values:
            assert decoder[name] == close(values.get(register, math.nan) * factor), name
    mode = values.get(0)
    assert decoder["state"] == {None: State.UNKNOWN, 0: State.IDLE, 1: State.IDLE, 10: State.ENABLED}.get(
        mode, State.BUSY
    )
    assert decoder["cause"] == {1: ErrorKind.FAULT, 11: ErrorKind.WATCHDOG}.get(mode, ErrorKind.NONE)
    assert decoder["error"] == {1: values.get(15, 0), 11: 11}.get(mode, 0)
    assert read_words(message.data) == {register: raw % 2**32 for register, kind, raw in replied if kind == "int32"}
    if values.keys() <= {0, 14, 15, *SENSED, *IDENTITY}:
        check_emulated_reply(vector, message, axis, replied)
    return True


def varuint(value):
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varuint(value >> 7)


def request_for(wire):
    """Return the query that produces this reply, with a subframe for each run of registers."""
    request = b""
    runs = itertools.groupby(enumerate(wire), lambda item: (item[1][0], item[1][1] - item[0], item[1][2]))
    for (operation, _, kind), members in runs:
        run = [entry[1] for _, entry in members]
        if operation == "reply":
            opcode = 0x10 + 4 * TYPES.index(kind)
            request += bytes([opcode + len(run)] if len(run) <= 3 else [opcode, len(run)]) + varuint(run[0])
        elif operation == "write_error":
            request += b"".join(b"\x01" + varuint(register) + b"\x7f" for register in run)
        else:
            request += b"\x11" + varuint(run[0])
    return request


def check_emulated_reply(vector, message, axis, replied):
    values = {}
    for register, kind, raw in replied:
        # The middle of an integer's step, since the firmware truncates.
        values[register] = scaled(register, kind, raw)
        if kind != "f32" and register in (14, *SENSED):
            values[register] += scaled(register, kind, 1) * math.copysign(0.5, raw)
    identity = {name: values[register] for register, name in IDENTITY.items() if register in values}
    firmware = Firmware(axis, board_temperature=values.get(14, 0), **identity)
    firmware["reported_mode"], firmware["reported_code"] = values.get(0, 0), values.get(15, 0)
    sensed = {name: values.get(register, 0) * factor for register, (name, factor) in SENSED.items()}
    (reply,) = firmware.step(sensed, [axis.message(request_for(vector["fields"]["wire"]), True)])
    assert (reply.id, reply.data.hex()) == (message.id, message.data.hex())
