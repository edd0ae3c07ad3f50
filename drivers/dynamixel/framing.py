"""The packets of Protocol 2.0: FF FF FD 00, id, length, instruction, stuffed parameters, and a CRC."""

from typing import Annotated

import numpy as np

from twinrig.drivers.dynamixel.protocol import Error, Instruction
from twinrig.drivers.servo_bus.frames import (
    BROADCAST,
    COUNT,
    ERROR,
    REPLY_DATA,
    TURN,
    UNPAIRED,
    Kind,
    address_in,
    answers,
    byte_of,
    expects_reply,
    has_same_layout,
    includes,
    is_intact,
    kind_of,
    push_for,
    read_count,
    set_wire_bytes,
)
from twinrig.sdk import (
    MAX_FRAME_BYTES,
    Array,
    Frame,
    Port,
    Queue,
    Struct,
    bus_framing,
    crc,
    emit,
    frame_at,
    framing,
    incoming_byte,
    stack_record,
    transactions,
)

REPLY_FRAMING_BYTES, SYNC_FRAMING_BYTES = 11, 14
_HEADER, _STUFFED_AFTER, _STUFFING = 0xFFFFFD00, 0xFFFFFD, 0xFD
_ID, _LENGTH, _INSTRUCTION = 4, 5, 7
_MAX_REPLY_LENGTH, _MAX_REQUEST_LENGTH = 128, 1024
_MAX_SERVOS_IN_PACKET = 32
_ECHOES = 0  # an index in the emulator's `port.framing`
_crc = crc(16, 0x8005)


class _Parameters(Struct):
    """A packet's parameters, without stuffing."""

    count: int
    data: Annotated[Array[int], "u1", _MAX_REQUEST_LENGTH]


def _begin(port: Port, servo: int, instruction: int) -> int:
    start = port.outgoing_count
    for byte in (0xFF, 0xFF, 0xFD, 0x00, servo, 0, 0, instruction):
        emit(port, byte)
    return int(start)


def _emit_stuffed(port: Port, byte: int) -> None:
    emit(port, byte)
    end = port.outgoing_count
    if byte == _STUFFING and port.outgoing[end - 2] == 0xFF and port.outgoing[end - 3] == 0xFF:
        emit(port, _STUFFING)


def _emit_word(port: Port, word: int) -> None:
    _emit_stuffed(port, word & 0xFF)
    _emit_stuffed(port, word >> 8)


def _emit_data(port: Port, frame: Frame, start: int) -> None:
    for index in range(start, frame.length):
        _emit_stuffed(port, byte_of(frame, index))


def _finish(port: Port, start: int, frame: Frame) -> None:
    """Write the length and the CRC, which is wrong if a fault has corrupted the frame."""
    length = port.outgoing_count + 2 - start - _INSTRUCTION
    port.outgoing[start + _LENGTH], port.outgoing[start + _LENGTH + 1] = length & 0xFF, length >> 8
    checksum = _crc(port.outgoing, start, port.outgoing_count) ^ (0 if is_intact(frame) else 0x0101)
    emit(port, checksum & 0xFF)
    emit(port, checksum >> 8)


def _shares_packet(first: Frame, other: Frame) -> bool:
    """Reads of different items can share a bulk read."""
    are_reads = kind_of(first) == Kind.READ and kind_of(other) == Kind.READ and is_intact(first) and is_intact(other)
    return are_reads or has_same_layout(first, other)


def _pack_requests(frames: Queue, first: int, port: Port) -> int:
    leader, end, is_uniform = frame_at(frames, first), first + 1, True
    while end < min(frames.count, first + _MAX_SERVOS_IN_PACKET) and _shares_packet(leader, frame_at(frames, end)):
        if frame_at(frames, end).data[0] == frame_at(frames, end - 1).data[0]:  # a duplicate needs its own packet
            break
        is_uniform &= has_same_layout(leader, frame_at(frames, end))
        end += 1
    if kind_of(leader) == Kind.INSTRUCTION:
        start = _begin(port, byte_of(leader, 0), address_in(leader))
        _emit_data(port, leader, 1)
    elif is_uniform:
        is_read = kind_of(leader) == Kind.READ
        start = _begin(port, BROADCAST, Instruction.SYNC_READ if is_read else Instruction.SYNC_WRITE)
        _emit_word(port, address_in(leader))
        _emit_word(port, read_count(leader) if is_read else leader.length - 1)
        for index in range(first, end):
            for offset in range(1 if is_read else leader.length):
                _emit_stuffed(port, byte_of(frame_at(frames, index), offset))
    else:
        start = _begin(port, BROADCAST, Instruction.BULK_READ)
        for index in range(first, end):
            _emit_stuffed(port, byte_of(frame_at(frames, index), 0))
            _emit_word(port, address_in(frame_at(frames, index)))
            _emit_word(port, read_count(frame_at(frames, index)))
    _finish(port, start, leader)
    return end


def _pack_reply(frame: Frame, port: Port) -> None:
    start = _begin(port, byte_of(frame, 0), Instruction.STATUS)
    _emit_stuffed(port, byte_of(frame, ERROR))
    _emit_data(port, frame, REPLY_DATA)
    _finish(port, start, frame)


def _packet_size(port: Port, start: int, max_length: int) -> int:
    """Return the size of the packet at `start`, 0 if it is incomplete, or -1 if there is none."""
    for index in range(min(4, port.incoming_count - start)):
        if incoming_byte(port, start + index) != _HEADER >> 8 * (3 - index) & 0xFF:
            return -1
    if start + _INSTRUCTION > port.incoming_count:
        return 0
    length = incoming_byte(port, start + _LENGTH) | incoming_byte(port, start + _LENGTH + 1) << 8
    end = start + _INSTRUCTION + length
    if not 3 <= length <= max_length:
        return -1
    if end > port.incoming_count:
        return 0
    checksum = incoming_byte(port, end - 2) | incoming_byte(port, end - 1) << 8
    return end - start if checksum == _crc(port.incoming, start, end - 2) else -1


def _unstuff(port: Port, start: int, end: int, target: Array[int], offset: int, capacity: int) -> int:
    """Copy bytes without their stuffing. Return the offset after the last, which may be beyond the capacity."""
    recent = incoming_byte(port, start - 1)
    for index in range(start, end):
        byte = incoming_byte(port, index)
        if not (recent & 0xFFFFFF == _STUFFED_AFTER and byte == _STUFFING):
            target[min(offset, capacity - 1)], offset = byte, offset + 1
        recent = (recent << 8 | byte) & 0xFFFFFF
    return offset


def _unpack_reply(port: Port, start: int, frames: Queue, now_ns: int) -> int:
    size = _packet_size(port, start, _MAX_REPLY_LENGTH)
    if size < 0:
        port.garbled += 1
        return 1
    # Anything else is the adapter's echo of a request.
    if size >= REPLY_FRAMING_BYTES and incoming_byte(port, start + _INSTRUCTION) == Instruction.STATUS:
        frame = push_for(frames, now_ns, Kind.REPLY, UNPAIRED, incoming_byte(port, start + _ID), REPLY_DATA)
        frame.data[ERROR] = incoming_byte(port, start + _INSTRUCTION + 1)
        end = _unstuff(port, start + _INSTRUCTION + 2, start + size - 2, frame.data, REPLY_DATA, MAX_FRAME_BYTES)
        frame.length = end if end <= MAX_FRAME_BYTES else 1
    return size


def _byte_at(parameters: _Parameters, offset: int) -> int:
    return int(np.int64(parameters.data[offset]))


def _word_at(parameters: _Parameters, offset: int) -> int:
    return _byte_at(parameters, offset) | _byte_at(parameters, offset + 1) << 8


def _push_read(frames: Queue, now_ns: int, servo: int, address: int, count: int, turn: int) -> None:
    frame = push_for(frames, now_ns, Kind.READ, address, servo, 3)
    frame.data[COUNT], frame.data[TURN] = min(count, 0xFF), min(turn, 0xFF)


def _push_bytes(
    frames: Queue, now_ns: int, kind: int, servo: int, address: int, source: _Parameters, start: int, end: int
) -> None:
    if start <= end <= source.count and end - start < MAX_FRAME_BYTES:
        frame = push_for(frames, now_ns, kind, address, servo, 1 + end - start)
        for index in range(start, end):
            frame.data[1 + index - start] = source.data[index]


def _split_request(frames: Queue, now_ns: int, servo: int, instruction: int, given: _Parameters) -> None:
    """Push a frame for each servo that the packet addresses."""
    address, count = _word_at(given, 0), _word_at(given, 2)
    if instruction == Instruction.READ and given.count == 4:
        _push_read(frames, now_ns, servo, address, count, 0)
    elif instruction == Instruction.WRITE:
        _push_bytes(frames, now_ns, Kind.ANSWERED_WRITE, servo, address, given, 2, given.count)
    elif instruction == Instruction.SYNC_READ:
        for at in range(4, given.count):
            _push_read(frames, now_ns, _byte_at(given, at), address, count, at - 4)
    elif instruction == Instruction.SYNC_WRITE:
        for at in range(4, given.count, count + 1):
            _push_bytes(frames, now_ns, Kind.WRITE, _byte_at(given, at), address, given, at + 1, at + 1 + count)
    elif instruction == Instruction.BULK_READ:
        for at in range(0, given.count - 4, 5):
            _push_read(frames, now_ns, _byte_at(given, at), _word_at(given, at + 1), _word_at(given, at + 3), at // 5)
    elif instruction == Instruction.BULK_WRITE:
        at = 0
        while at + 5 <= given.count:
            end = at + 5 + _word_at(given, at + 3)
            _push_bytes(frames, now_ns, Kind.WRITE, _byte_at(given, at), _word_at(given, at + 1), given, at + 5, end)
            at = end
    elif instruction != Instruction.STATUS:
        _push_bytes(frames, now_ns, Kind.INSTRUCTION, servo, instruction, given, 0, given.count)


def _unpack_request(port: Port, start: int, frames: Queue, now_ns: int) -> int:
    size, first = _packet_size(port, start, _MAX_REQUEST_LENGTH), frames.count
    if size < 0:
        port.garbled += 1
        size = 1
    elif size:
        given = stack_record(_Parameters)
        given.count = _unstuff(port, start + _INSTRUCTION + 1, start + size - 2, given.data, 0, _MAX_REQUEST_LENGTH)
        _split_request(
            frames, now_ns, incoming_byte(port, start + _ID), incoming_byte(port, start + _INSTRUCTION), given
        )
        set_wire_bytes(frames, first, size)
    for index in range(size if port.framing[_ECHOES] else 0):
        emit(port, incoming_byte(port, start + index))
    return size


def _reply_bytes(frame: Frame) -> int:
    return REPLY_FRAMING_BYTES + read_count(frame) if expects_reply(frame) else 0


def _answers(reply: Frame, request: Frame) -> bool:
    return answers(reply, request, byte_of(reply, ERROR) & ~Error.ALERT != 0)


HOST, DEVICE = bus_framing(_unpack_reply, _pack_requests), framing(_unpack_request, _pack_reply)
TRANSACTIONS = transactions(_reply_bytes, _answers, _shares_packet, includes)
