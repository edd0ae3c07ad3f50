"""CANopen vectors, through the driver's blocks and SDO client and the emulator's services. All counts are worth 1."""

import pytest

from support.blocks import BlockBench
from twinrig.drivers.cia402 import codec, emulator, encoder, feedback, server
from twinrig.drivers.cia402.dictionary import IN_RPDO, IN_TPDO, ROW, WRITABLE, dictionary_table, emulated_objects
from twinrig.drivers.cia402.layout import Pdo, layout_table
from twinrig.drivers.cia402.objects import EMULATOR_NAME, Obj
from twinrig.drivers.cia402.sdo import ANSWERED_TABLE, Aborted, Client
from twinrig.loop.axis import Activity, Mode, State
from twinrig.loop.block import block
from twinrig.loop.io.frames import FrameClass, Message, Queue, frame_at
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
def services(asked, drive, own, state, clock, commands, replies, objects):
    """The emulator without its state machine and motor, so that any object can hold any value."""
    for index in range(commands.count):
        frame = frame_at(commands, index)
        if codec.is_sdo(frame, 0x600, own.node):
            reply = codec.push(replies, clock, own, 0x580 + int(own.node), 8, FrameClass.FEEDBACK)
            server.serve_sdo(frame, reply, drive, own, state, objects)
        else:
            server.receive_rpdo(frame, own, clock, replies, objects)
            server.end_pending(objects, True)
    if asked.tpdos:
        server.send_tpdos(1, own, clock, replies, objects)
    if asked.emcy:
        server.send_emcy(int(asked.emcy) - 1, own, clock, replies, objects)


def bench(of, node, *tables, **settings):
    usual = dict.fromkeys(of.parameters, 0) | dict.fromkeys(codec.STEPS, 1) | {"node": node, "poll_every": 1}
    usual |= {"supported_modes": ALL_MODES, "hears_sync": 1, "watchdog_s": 1, "maps_mode": 1}
    return BlockBench(of, usual | settings, [*tables, ANSWERED_TABLE])


def factory_table(node, pdos):
    return dictionary_table(emulated_objects(node, pdos, 0, {}), {}, [], None)


def server_with(node, objects, pdos=None):
    """`objects` maps keys to a size, traits and a value, or to None for one that it must lack."""
    table = factory_table(node, pdos)
    rows = {table[row]: table[row : row + ROW] for row in range(0, len(table), ROW)}
    for key, held in objects.items():
        rows.pop(key, None)
        if held:
            size, traits, value = held
            rows[key] = [key, size, traits, 0, value % (1 << 8 * size), -1]
    return bench(services, node, [number for key in sorted(rows) for number in rows[key]])


def firmware(node, pdos=None):
    """Just booted. Returns it and what it has said."""
    drive = bench(emulator.firmware, node, factory_table(node, pdos), heartbeat_period=0.001)
    drive.step({"booting": 1, "bus_voltage": 24})
    return drive, drive.step({"booting": 0})


def converse(procedure, answer):
    """Runs it, with `answer(message)` giving the replies to each message. Returns what was sent, and its result."""
    sent, replies, resumed = [], [], None
    try:
        while True:
            request, resumed = procedure.send(resumed), None
            if isinstance(request, Send):
                sent.append(request.message)
                replies = answer(request.message)
            else:
                resumed = next(filter(request.matches, replies), None)
    except StopIteration as finished:
        return sent, finished.value


def ask(drive, procedure):
    return converse(procedure, lambda message: drive.step(messages=[message]))


def first_message(procedure):
    return next(procedure).message


def key_of(fields):
    return fields["index"] << 8 | fields["subindex"]


def size_of(fields):
    return int(fields["type"][1:]) // 8


def statusword_reply(node, word):
    return Message(0x580 + node, b"\x4b\x41\x60\x00" + word.to_bytes(4, "little"))


def check_heartbeat(message, node, fields):
    host, code = bench(feedback.decode_feedback, node, []), fields["state_code"]
    host.step(messages=[message])
    assert (host["reboots"], host.frames()[0]["role"]) == (code == 0, FrameClass.FEEDBACK)
    drive, said = firmware(node)
    for command in (command for command, state in NMT_STATES.items() if state == code):
        said = drive.step(messages=[Message(0, bytes([command, node]))])
    assert Message(message.id, bytes([message.data[0] & 0x7F])) in said


def check_nmt(message, node, fields):
    command = fields["command"]
    assert first_message(Client(node).command(command)) == message
    drive, _ = firmware(node or 5)
    drive.step(messages=[Message(0, b"\x02\0" if command == 0x01 else b"\x01\0")])
    said = drive.step(messages=[message]) + drive.step()
    if command == 0x81:
        assert drive["restart"]
    else:
        assert Message(0x700 + (node or 5), bytes([NMT_STATES.get(command, 0)])) in said


def check_sync(message, node, fields):
    pdo = Pdo("tpdo1", 0x181, (0x60410010,))
    drive, _ = firmware(1, [pdo])
    if "counter" in fields:  # which we never send: the set-up turns it off
        ask(drive, Client(1).write(Obj.SYNC_OVERFLOW, 1, 240))
    else:
        assert message in bench(encoder.encode, 1, []).step({"activity": Activity.POLL, "sent_mode": Mode.TORQUE})
    assert pdo.can_id in [said.id for said in drive.step(messages=[Message(0, b"\x01\x01"), message])]


def check_sdo_upload(message, node, fields):
    assert first_message(Client(node).read_bytes(key_of(fields))) == message
    (reply,) = server_with(node, {key_of(fields): (4, 0, 7)}).step(messages=[message])
    assert Client(node).answers(reply, 0x40, key_of(fields)) and reply.data[0] != 0x80


def check_sdo_upload_reply(message, node, fields):
    key, size, value = key_of(fields), size_of(fields), fields["value"]
    _, content = converse(Client(node).read_bytes(key), lambda _: [message])
    assert content == value.to_bytes(size, "little", signed=value < 0)
    drive = server_with(node, {key: (size, 0, value)})
    assert drive.step(messages=[first_message(Client(node).read(key))]) == [message]
    if key in READINGS:
        host = bench(feedback.decode_feedback, node, [])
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
    return converse(Client(node).read_bytes(key, tries=1), lambda _: [next(script)])


def start_of(node, size):
    return Message(0x580 + node, b"\x41\x08\x10\x00" + size.to_bytes(4, "little"))


def check_emulators_name(node):
    """It has only the one text, so it is held to `segments` and `start_of`, and those to the vectors."""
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
    assert first_message(Client(node).write(key, size, value)) == message
    objects = {key: (size, WRITABLE, 0)}
    if 0x1400 <= fields["index"] < 0x1C00:  # as the earlier steps of a remapping would have left it
        mapping, way = (fields["index"] | 0x200) << 8, IN_RPDO | IN_TPDO
        objects = {mapping | number: (4, WRITABLE, 0x20000008) for number in range(1, 9)} | {0x200000: (1, way, 0)}
        objects |= {
            mapping - 0x20000 | 1: (4, WRITABLE, 1 << 31),
            mapping: (1, WRITABLE, 0),
            key: (size, WRITABLE, 1 << 31),
        }
        if key > mapping and value:
            objects[value >> 8] = ((value & 0xFF) // 8, way, 0)
    drive = server_with(node, objects)
    ask(drive, Client(node).write(key, size, value))
    if fields["index"] in (0x1010, 0x1011):
        assert drive["forbidden_frames"] == 1
    else:
        assert ask(drive, Client(node).read(key))[1] == value % (1 << 8 * size)


def check_sdo_download_ack(message, node, fields):
    key = key_of(fields)
    (request,), _ = converse(Client(node).write(key, 4, 0), lambda _: [message])
    off = {(fields["index"] & ~0x200) << 8 | 1: (4, WRITABLE, 1 << 31), key & ~0xFF: (1, WRITABLE, 0)}
    assert server_with(node, off | {key: (4, WRITABLE, 1 << 31)}).step(messages=[request]) == [message]


def check_sdo_abort(message, node, fields):
    key, code = key_of(fields), fields["code"]
    for procedure in (Client(node).read(key), Client(node).write(key, 4, 0)):
        with pytest.raises(Aborted) as raised:
            converse(procedure, lambda _: [message])
        assert raised.value.code == code
    provoking = {
        0x06020000: dict.fromkeys(range(key & ~0xFF, (key | 0xFF) + 1)),
        0x06090011: {key ^ 1: (4, 0, 0), key: None},
        0x06010002: {key: (4, 0, 0)},
        0x06070010: {key: (2, WRITABLE, 0)},
    }
    if code in provoking:
        request = first_message(Client(node).write(key, 4, 0))
        assert server_with(node, provoking[code]).step(messages=[request]) == [message]


def mapped_values(fields):
    """Key to size and value. A field is found by its object's name, or else by its place."""
    in_order = [value for name, value in fields.items() if name not in ("mapping", "state")]
    names = {int(key): key.name.lower() for key in Obj}
    return {
        entry >> 8: ((entry & 0xFF) // 8, fields.get(names.get(entry >> 8), by_place))
        for entry, by_place in zip(fields["mapping"], in_order, strict=True)
    }


def check_rpdo(message, node, fields):
    pdo, values = Pdo("rpdo1", message.id, tuple(fields["mapping"])), mapped_values(fields)
    drive = server_with(node, {key: (size, IN_RPDO, ~value) for key, (size, value) in values.items()}, [pdo])
    assert drive.step(messages=[message]) == []
    offset = 0
    for key, (size, value) in values.items():
        assert ask(drive, Client(node).read(key))[1] == value % (1 << 8 * size)
        # The encoder fills in only what its mode uses, so each object is made in a mode that does.
        mode, field = SOURCES.get(key, (next(mode for mode in Mode if mode and pdo.serves(mode)), None))
        mode = 11 - value if key == Obj.MODE else mode
        if (field or key in (Obj.CONTROLWORD, Obj.MODE)) and Mode.TORQUE <= mode <= Mode.POSITION:
            asked = {"activity": Activity.COMMAND, "mode": mode, "sent_mode": mode} | ({field: value} if field else {})
            word = [first_message(Client(node).write(key, 2, value))] if key == Obj.CONTROLWORD else []
            sent = bench(encoder.encode, node, layout_table([pdo])).step(asked, word, FrameClass.SETUP)
            (made,) = (frame.data for frame in sent if frame.id == message.id)
            assert (len(made), made[offset : offset + size]) == (
                len(message.data),
                message.data[offset : offset + size],
            )
        offset += size


def check_tpdo(message, node, fields):
    pdo, values = Pdo("tpdo1", message.id, tuple(fields["mapping"])), mapped_values(fields)
    drive = server_with(node, {key: (size, IN_TPDO, value) for key, (size, value) in values.items()}, [pdo])
    assert drive.step({"tpdos": 1}) == [message]
    host = bench(feedback.decode_feedback, node, layout_table([pdo]))
    for _ in range(60):  # a fault with no code is reported only after a wait for one
        host.step({"sent_mode": Mode.TORQUE}, [message])
    for key in values.keys() & READINGS:
        assert host[READINGS[key]] == values[key][1]
    if Obj.STATUSWORD in values:
        assert host["state"] == STATES.get(fields["state"], State.IDLE)
        if "FAULT" in fields["state"]:
            assert host["error"] == (values.get(Obj.ERROR_CODE, (2, 0))[1] or 0x1000)


def check_emcy(message, node, fields):
    host = bench(feedback.decode_feedback, node, [])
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
