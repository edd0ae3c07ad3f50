"""Generates the framing of a described packet. A frame has a message's data, and its id includes the address."""

from functools import cache
from typing import NamedTuple

import numpy as np

from twinrig.drivers.packet.config import ChecksumConfig, PacketConfig
from twinrig.sdk import (
    MAX_FRAME_BYTES,
    NO_INDEX,
    Array,
    ChecksumFunction,
    Disposition,
    Frame,
    FrameClass,
    Framing,
    Port,
    Queue,
    Transactions,
    crc,
    framing,
    get_unsigned,
    incoming_byte,
    push_frame,
    transactions,
)

ADDRESS_SHIFT = 16
_ANY_ADDRESS = (1 << ADDRESS_SHIFT) - 1


class Number(NamedTuple):
    """A part of the packet that is a number."""

    offset: int  # from the packet's start, or in the trailer from the end of the data
    size: int  # 0 if the packet lacks it
    is_big_endian: bool = False


class Format(NamedTuple):
    """The packets of one direction."""

    sync: int
    end: int
    sync_at: Number
    address_at: Number
    length_at: Number
    id_at: Number
    checksum_at: Number
    end_at: Number
    header_bytes: int
    trailer_bytes: int
    counted_bytes: int  # that the length counts besides the data
    first_covered: int  # the offset at which the checksum begins


def format_of(packet: PacketConfig, sync: list[int]) -> Format:
    sizes, is_big = packet.sizes, packet.byte_order == "big"
    offsets = dict(zip(sizes, np.cumsum([0, *sizes.values()]).tolist(), strict=False))
    header = [Number(offsets.get(part, 0), sizes.get(part, 0), is_big) for part in ("address", "length", "id")]
    return Format(
        int.from_bytes(sync),
        int.from_bytes(packet.end),
        Number(0, len(sync), True),
        header[0],
        header[1],
        header[2],
        Number(0, sizes["checksum"], (packet.checksum.byte_order or packet.byte_order) == "big"),
        Number(sizes["checksum"], sizes["end"], True),
        header_bytes=offsets["data"],
        trailer_bytes=sizes["checksum"] + sizes["end"],
        counted_bytes=sum(sizes[part] for part in set(packet.length_counts)),
        first_covered=offsets[packet.checksum.covers[0]],
    )


@cache
def _arithmetic_checksum(is_xor: bool, bits: int, start: int, sign: int, final_xor: int) -> ChecksumFunction:
    def compute(data: Array[int] | bytes, begin: int, end: int) -> int:
        total = start
        for index in range(begin, end):
            total = total ^ int(np.int64(data[index])) if is_xor else total + int(np.int64(data[index]))
        return (sign * total ^ final_xor) & (1 << bits) - 1

    return compute


def checksum_of(keys: ChecksumConfig) -> ChecksumFunction:
    if keys.polynomial:
        return crc(keys.bits, keys.polynomial, keys.start, reflected=keys.reflected, final_xor=keys.final_xor)
    return _arithmetic_checksum(keys.kind == "xor8", keys.bits, keys.start, -1 if keys.negated else 1, keys.final_xor)


def _get(data: Array[int], start: int, number: Number) -> int:
    value = 0
    for index in range(number.size):
        shift = 8 * (number.size - 1 - index if number.is_big_endian else index)
        value |= int(np.int64(data[start + number.offset + index])) << shift
    return value


def _put(data: Array[int], start: int, number: Number, value: int) -> None:
    for index in range(number.size):
        data[start + number.offset + index] = (
            value >> 8 * (number.size - 1 - index if number.is_big_endian else index) & 0xFF
        )


@cache
def framing_of(
    sent: Format, received: Format, checksum: ChecksumFunction, lengths: tuple[tuple[int, int], ...]
) -> Framing:
    """Return one end's framing. `lengths` has the data length for each received id, if the header has no length."""
    known = np.array(lengths, np.int64).reshape(-1, 2)

    def data_length(port: Port, start: int) -> int:
        if received.length_at.size:
            return _get(port.incoming, start, received.length_at) - received.counted_bytes
        for index in range(len(known)):
            if known[index, 0] == _get(port.incoming, start, received.id_at):
                return int(known[index, 1])
        return -1

    def unpack(port: Port, start: int, frames: Queue, now_ns: int) -> int:
        available, length = port.incoming_count - start, 0
        is_packet = incoming_byte(port, start) == received.sync >> 8 * (received.sync_at.size - 1)
        if is_packet:
            if available < received.header_bytes:
                return 0
            length = data_length(port, start)
            is_packet = _get(port.incoming, start, received.sync_at) == received.sync and 0 <= length <= MAX_FRAME_BYTES
        end, size = start + received.header_bytes + length, received.header_bytes + length + received.trailer_bytes
        if is_packet and available < size:
            return 0
        is_packet = is_packet and _get(port.incoming, end, received.end_at) == received.end
        if not (
            is_packet
            and _get(port.incoming, end, received.checksum_at)
            == checksum(port.incoming, start + received.first_covered, end)
        ):
            port.garbled += 1
            return 1
        frame_id = _get(port.incoming, start, received.address_at) << ADDRESS_SHIFT | _get(
            port.incoming, start, received.id_at
        )
        frame = push_frame(frames, now_ns, frame_id, length, FrameClass.OTHER, NO_INDEX)
        frame.overhead_bytes = size - length
        for index in range(length):
            frame.data[index] = port.incoming[end - length + index]
        return size

    def pack(frame: Frame, port: Port) -> None:
        """A corrupted frame gets a wrong checksum, and data in which a receiver cannot find the start of a packet."""
        start, is_intact = port.outgoing_count, frame.disposition != Disposition.CORRUPTED
        end, filler = start + sent.header_bytes + frame.length, int(sent.sync >> 8 * (sent.sync_at.size - 1) == 0)
        _put(port.outgoing, start, sent.sync_at, sent.sync)
        _put(port.outgoing, start, sent.address_at, frame.id >> ADDRESS_SHIFT)
        _put(port.outgoing, start, sent.length_at, frame.length + sent.counted_bytes)
        _put(port.outgoing, start, sent.id_at, frame.id & _ANY_ADDRESS)
        for index in range(frame.length):
            port.outgoing[start + sent.header_bytes + index] = get_unsigned(frame, index, 1) if is_intact else filler
        _put(
            port.outgoing,
            end,
            sent.checksum_at,
            checksum(port.outgoing, start + sent.first_covered, end) ^ (not is_intact),
        )
        _put(port.outgoing, end, sent.end_at, sent.end)
        port.outgoing_count = end + sent.trailer_bytes

    return framing(unpack, pack)


@cache
def transactions_of(polls: tuple[tuple[int, int, int], ...]) -> Transactions:
    """Return the half-duplex schedule. Each entry has a request's id, its last reply's id, and its replies' bytes."""
    known = np.array(polls, np.int64).reshape(-1, 3)

    def reply_bytes(frame: Frame) -> int:
        for index in range(len(known) if frame.disposition != Disposition.CORRUPTED else 0):
            if known[index, 0] == frame.id & _ANY_ADDRESS:
                return int(known[index, 2])
        return 0

    def answers(reply: Frame, request: Frame) -> bool:
        for index in range(len(known)):
            if known[index, 0] == request.id & _ANY_ADDRESS:
                return bool(reply.id == request.id & ~_ANY_ADDRESS | known[index, 1])
        return False

    return transactions(reply_bytes, answers, _shares_no_packet)


def _shares_no_packet(_first: Frame, _other: Frame) -> bool:
    return False


def corrupt(_frame: Frame, _draw: float) -> bool:
    """Leave the frame as it is. Its disposition tells the framing to damage the packet."""
    return True
