"""Checks of CANopen test vectors against the driver's blocks, the SDO client and the emulator. All scales are 1."""

import pytest

from support.blocks import BlockBench
from twinrig.drivers.cia402 import codec, emulated_node, emulator, encoder
from twinrig.drivers.cia402.emulated_node import IN_RPDO, IN_TPDO, ROW, WRITABLE, dictionary_table, emulated_objects
from twinrig.drivers.cia402.objects import EMULATOR_NAME, Obj
from twinrig.drivers.cia402.pdo import Pdo, layout_table
from twinrig.drivers.cia402.sdo import SdoAbortError, SdoClient
from twinrig.loop.axis import Activity, Mode, State
from twinrig.loop.block import block
from twinrig.loop.io.frames import FrameClass, Message, Queue, frame_at
from twinrig.loop.jit.structs import names_of
from twinrig.loop.layout import Values
from twinrig.loop.procedure import Send

ALL_MODES = 0xFFFFFFFF
STATES = {"OPERATION ENABLED": State.ENABLED, "QUICK STOP ACTIVE": State.BUSY, "FAULT REACTION ACTIVE": State.BUSY}
READINGS = {
    Obj.POSITION_ACTUAL: "position",
    Obj.VELOCITY_ACTUAL: "velocity",
    Obj.TORQUE_ACTUAL: "torque",
    Obj.CURRENT_ACTUAL: "current",
}
# The mode in which the encoder sends an object, and the field that it takes it from.
SOURCES = {
    Obj.TARGET_TORQUE: (Mode.TORQUE, "torque"),
    Obj.TARGET_VELOCITY: (Mode.VELOCITY, "velocity"),
    Obj.TARGET_POSITION: (Mode.POSITION, "position"),
    Obj.TORQUE_OFFSET: (Mode.VELOCITY, "torque"),
    Obj.VELOCITY_OFFSET: (Mode.POSITION, "velocity"),
    Obj.MAX_TORQUE: (Mode.TORQUE, "torque_limit"),
}
NMT_STATES = {0x01: 0x05, 0x02: 0x04, 0x80: 0x7F}


@block(
    reads=["tpdos", "emcy"],
    writes=["forbidden_frames"],
    parameters=["axis", "node", "supported_modes", "fixed_mapping"],
    state=["sent_bytes"],
    memories=[Queue, Queue, Values],
)
def services(inputs, drive, params, state, clock, commands, replies, objects):
    """Run the emulator's CiA 301 services without its state machine, so that any object can hold any value."""
    for index in range(commands.count):
        frame = frame_at(commands, index)
        if codec.is_sdo(frame, 0x600, params.node):
            reply = codec.push(replies, clock, params, 0x580 + int(params.node), 8, FrameClass.FEEDBACK)
            emulated_node.serve_sdo(frame, reply, drive, params, state, objects)
        else:
            emulated_node.receive_rpdo(frame, params, clock, replies, objects)
            emulated_node.flush_pending_rpdos(objects, True)
    if inputs.tpdos:
        emulated_node.send_tpdos(1, params, clock, replies, objects)
    if inputs.emcy:
        emulated_node.send_emcy(int(inputs.emcy) - 1, params, clock, replies, objects)


def bench(tested_block, node, *tables, **settings):
    defaults = (
        dict.fromkeys(tested_block.parameters, 0)
        | dict.fromkeys(names_of(codec.Steps), 1)
        | {"node": node, "poll_every": 1}
    )
    defaults |= {"supported_modes": ALL_MODES, "hears_sync": 1, "watchdog_s": 1, "maps_mode": 1}
    defaults |= {"torque_operation": 10, "velocity_operation": 9, "position_operation": 8}
    return BlockBench(tested_block, defaults | settings, [*tables, codec.REPLY_TIME_TABLE])


def factory_table(node, pdos):
    return dictionary_table(emulated_objects(node, pdos, 0, {}, lambda key: True), {}, [], None)


def server_with(node, objects, pdos=None):
    """Return a bench of `services`. `objects` maps keys to (size, flags, value), or to None to remove one."""
    table = factory_table(node, pdos)
    rows = {table[row]: table[row : row + ROW] for row in range(0, len(table), ROW)}
    for key, entry in objects.items():
        rows.pop(key, None)
        if entry:
            size, flags, value = entry
            rows[key] = [key, size, flags, 0, value % (1 << 8 * size), -1]
    return bench(services, node, [number for key in sorted(rows) for number in rows[key]])


def firmware(node, pdos=None):
    """Boot the emulator, and return it with the frames that it sent."""
    drive = bench(emulator.firmware, node, factory_table(node, pdos), heartbeat_period=0.001)
    drive.step({"booting": 1, "bus_voltage": 24})
    return drive, drive.step({"booting": 0})


def run_procedure(procedure, respond):
    """Run a procedure, with `respond(message)` supplying the replies. Return the sent messages and its result."""
    sent, replies, resumed = [], [], None
    try:
        while True:
            request, resumed = procedure.send(resumed), None
            if isinstance(request, Send):
                sent.append(request.message)
                replies = respond(request.message)
            else:
                resumed = next(filter(request.matches, replies), None)
    except StopIteration as finished:
        return sent, finished.value


def run_against(drive, procedure):
    return run_procedure(procedure, lambda message: drive.step(messages=[message]))


def first_message(procedure):
    return next(procedure).message


def key_of(fields):
    return fields["index"] << 8 | fields["subindex"]


def size_of(fields):
    return int(fields["type"][1:]) // 8


def statusword_reply(node, word):
    return Message(0x580 + node, b"\x4b\x41\x60\x00" + word.to_bytes(4, "little"))


def check_heartbeat(message, node, fields):
    host, code = bench(codec.decode_feedback, node, []), fields["state_code"]
    host.step(messages=[message])
    assert (host["reboots"], host.frames()[0]["role"]) == (code == 0, FrameClass.FEEDBACK)
    drive, replies = firmware(node)
    for command in (command for command, state in NMT_STATES.items() if state == code):
        replies = drive.step(messages=[Message(0, bytes([command, node]))])
    assert Message(message.id, bytes([message.data[0] & 0x7F])) in replies


def check_nmt(message, node, fields):
    command = fields["command"]
    assert first_message(SdoClient(node).command(command)) == message
    drive, _ = firmware(node or 5)
    drive.step(messages=[Message(0, b"\x02\0" if command == 0x01 else b"\x01\0")])
    replies = drive.step(messages=[message]) + drive.step()
    if command == 0x81:
        assert drive["restart"]
    else:
        assert Message(0x700 + (node or 5), bytes([NMT_STATES.get(command, 0)])) in replies


def check_sync(message, node, fields):
    pdo = Pdo("tpdo1", 0x181, (0x60410010,))
    drive, _ = firmware(1, [pdo])
    if "counter" in fields:  # the driver never sends a SYNC counter: its set-up disables that
        run_against(drive, SdoClient(1).write(Obj.SYNC_OVERFLOW, 1, 240))
    else:
        assert message in bench(encoder.encode, 1, []).step({"activity": Activity.POLL, "sent_mode": Mode.TORQUE})
    assert pdo.can_id in [reply.id for reply in drive.step(messages=[Message(0, b"\x01\x01"), message])]


def check_sdo_upload(message, node, fields):
    assert first_message(SdoClient(node).read_bytes(key_of(fields))) == message
    (reply,) = server_with(node, {key_of(fields): (4, 0, 7)}).step(messages=[message])
    assert SdoClient(node).is_response(reply, 0x40, key_of(fields)) and reply.data[0] != 0x80


def check_sdo_upload_reply(message, node, fields):
    key, size, value = key_of(fields), size_of(fields), fields["value"]
    _, content = run_procedure(SdoClient(node).read_bytes(key), lambda _: [message])
    assert content == value.to_bytes(size, "little", signed=value < 0)
    drive = server_with(node, {key: (size, 0, value)})
    assert drive.step(messages=[first_message(SdoClient(node).read(key))]) == [message]
    if key in READINGS:
        host = bench(codec.decode_feedback, node, [])
        host.step(messages=[message])
        assert host[READINGS[key]] == value


def segments(node, content):
    chunks = [content[start : start + 7] for start in range(0, len(content), 7)]
    return [
        Message(
            0x580 + node, bytes([n % 2 << 4 | 7 - len(chunk) << 1 | (n == len(chunks) - 1)]) + chunk.ljust(7, b"\0")
        )
        for n, chunk in enumerate(chunks)
    ]


def read_from(node, key, replies):
    script = iter(replies)
    return run_procedure(SdoClient(node).read_bytes(key, tries=1), lambda _: [next(script)])


def start_of(node, size):
    return Message(0x580 + node, b"\x41\x08\x10\x00" + size.to_bytes(4, "little"))


def check_emulators_name(node):
    """Check the emulator's only segmented upload against `segments` and `start_of`, which the vectors check."""
    name, drive = EMULATOR_NAME.encode(), server_with(node, {})
    requests, _ = read_from(node, Obj.DEVICE_NAME, [start_of(node, len(name)), *segments(node, name)])
    assert drive.step(messages=requests) == [start_of(node, len(name)), *segments(node, name)]
    return requests


def check_sdo_upload_start(message, node, fields):
    content = b"x" * fields["size"]
    assert read_from(node, key_of(fields), [message, *segments(node, content)])[1] == content
    start = start_of(node, fields["size"]).data
    assert (start[0], start[4:]) == (message.data[0], message.data[4:])
    check_emulators_name(node)


def check_sdo_segment(message, node, fields):
    content = b"earlier" * fields["toggle"] + fields["text"].encode() + (b"" if fields["last"] else b"more")
    replies = segments(node, content)
    assert replies[fields["toggle"]] == message
    assert read_from(node, Obj.DEVICE_NAME, [start_of(node, len(content)), *replies])[1] == content
    check_emulators_name(node)


def check_sdo_segment_request(message, node, fields):
    assert check_emulators_name(node)[1 + fields["toggle"]] == message


def check_sdo_download(message, node, fields):
    key, size, value = key_of(fields), size_of(fields), fields["value"]
    assert first_message(SdoClient(node).write(key, size, value)) == message
    objects = {key: (size, WRITABLE, 0)}
    if 0x1400 <= fields["index"] < 0x1C00:  # the state after the earlier steps of a remapping
        mapping, mappable = (fields["index"] | 0x200) << 8, IN_RPDO | IN_TPDO
        objects = {mapping | number: (4, WRITABLE, 0x20000008) for number in range(1, 9)} | {0x200000: (1, mappable, 0)}
        objects |= {
            mapping - 0x20000 | 1: (4, WRITABLE, 1 << 31),
            mapping: (1, WRITABLE, 0),
            key: (size, WRITABLE, 1 << 31),
        }
        if key > mapping and value:
            objects[value >> 8] = ((value & 0xFF) // 8, mappable, 0)
    drive = server_with(node, objects)
    run_against(drive, SdoClient(node).write(key, size, value))
    if fields["index"] in (0x1010, 0x1011):
        assert drive["forbidden_frames"] == 1
    else:
        assert run_against(drive, SdoClient(node).read(key))[1] == value % (1 << 8 * size)


def check_sdo_download_ack(message, node, fields):
    key = key_of(fields)
    (request,), _ = run_procedure(SdoClient(node).write(key, 4, 0), lambda _: [message])
    off = {(fields["index"] & ~0x200) << 8 | 1: (4, WRITABLE, 1 << 31), key & ~0xFF: (1, WRITABLE, 0)}
    assert server_with(node, off | {key: (4, WRITABLE, 1 << 31)}).step(messages=[request]) == [message]


def check_sdo_abort(message, node, fields):
    key, code = key_of(fields), fields["code"]
    for procedure in (SdoClient(node).read(key), SdoClient(node).write(key, 4, 0)):
        with pytest.raises(SdoAbortError) as raised:
            run_procedure(procedure, lambda _: [message])
        assert raised.value.code == code
    causes = {
        0x06020000: dict.fromkeys(range(key & ~0xFF, (key | 0xFF) + 1)),
        0x06090011: {key ^ 1: (4, 0, 0), key: None},
        0x06010002: {key: (4, 0, 0)},
        0x06070010: {key: (2, WRITABLE, 0)},
    }
    if code in causes:
        request = first_message(SdoClient(node).write(key, 4, 0))
        assert server_with(node, causes[code]).step(messages=[request]) == [message]


def mapped_values(fields):
    """Return (size, value) by object key. A vector's field is matched by name, or else by position."""
    in_order = [value for name, value in fields.items() if name not in ("mapping", "state")]
    names = {int(key): key.name.lower() for key in Obj}
    return {
        entry >> 8: ((entry & 0xFF) // 8, fields.get(names.get(entry >> 8), by_position))
        for entry, by_position in zip(fields["mapping"], in_order, strict=True)
    }


def check_rpdo(message, node, fields):
    pdo, values = Pdo("rpdo1", message.id, tuple(fields["mapping"])), mapped_values(fields)
    drive = server_with(node, {key: (size, IN_RPDO, ~value) for key, (size, value) in values.items()}, [pdo])
    assert drive.step(messages=[message]) == []
    offset = 0
    for key, (size, value) in values.items():
        assert run_against(drive, SdoClient(node).read(key))[1] == value % (1 << 8 * size)
        # The encoder fills in only what its mode uses, so encode each object in a mode that uses it.
        mode, field = SOURCES.get(key, (next(mode for mode in Mode if mode and pdo.serves(mode)), None))
        mode = 11 - value if key == Obj.MODE else mode
        if (field or key in (Obj.CONTROLWORD, Obj.MODE)) and Mode.TORQUE <= mode <= Mode.POSITION:
            inputs = {"activity": Activity.COMMAND, "mode": mode, "sent_mode": mode} | ({field: value} if field else {})
            word = [first_message(SdoClient(node).write(key, 2, value))] if key == Obj.CONTROLWORD else []
            sent = bench(encoder.encode, node, layout_table([pdo])).step(inputs, word, FrameClass.SETUP)
            (encoded,) = (frame.data for frame in sent if frame.id == message.id)
            assert (len(encoded), encoded[offset : offset + size]) == (
                len(message.data),
                message.data[offset : offset + size],
            )
        offset += size


def check_tpdo(message, node, fields):
    pdo, values = Pdo("tpdo1", message.id, tuple(fields["mapping"])), mapped_values(fields)
    drive = server_with(node, {key: (size, IN_TPDO, value) for key, (size, value) in values.items()}, [pdo])
    assert drive.step({"tpdos": 1}) == [message]
    host = bench(codec.decode_feedback, node, layout_table([pdo]))
    for _ in range(60):  # a fault without an error code is reported only after a delay
        host.step({"sent_mode": Mode.TORQUE}, [message])
    for key in values.keys() & READINGS:
        assert host[READINGS[key]] == values[key][1]
    if Obj.STATUSWORD in values:
        assert host["state"] == STATES.get(fields["state"], State.IDLE)
        if "FAULT" in fields["state"]:
            assert host["error"] == (values.get(Obj.ERROR_CODE, (2, 0))[1] or 0x1000)


def check_emcy(message, node, fields):
    host = bench(codec.decode_feedback, node, [])
    host.step(messages=[message, statusword_reply(node, 0x08 if fields["code"] else 0x40)])
    assert (host["error"], host["state"]) == (fields["code"], State.IDLE)
    drive = server_with(node, {Obj.ERROR_REGISTER: (1, 0, fields["register"])})
    assert drive.step({"emcy": fields["code"] + 1}) == [Message(message.id, message.data[:3] + bytes(5))]


CHECKS = {name.removeprefix("check_"): value for name, value in dict(globals()).items() if name.startswith("check_")}
CHECKS["bootup"] = check_heartbeat


def check(vector):
    checker = CHECKS.get(vector["message"].rstrip("0123456789"))
    if checker:
        checker(Message(vector["can_id"], bytes.fromhex(vector["hex"])), vector["node"], vector["fields"])
    return bool(checker)
