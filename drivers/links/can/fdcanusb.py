"""The fdcanusb link: the line protocol of mjbots' USB adapters, which a moteus also uses on its UART.

Both ends are here: the host, and an emulated adapter.
"""

import os
import re
import select
import time
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from twinrig.drivers.links.hex_text import CR, LF, LOWER_CASE_BIT, is_hex, read_hex
from twinrig.drivers.links.serial.port import SerialLink
from twinrig.sdk import (
    NO_INDEX,
    Array,
    Finding,
    Flag,
    Frame,
    FrameClass,
    FramingPair,
    Integer,
    LinkTiming,
    Message,
    Port,
    Queue,
    emit,
    framing,
    incoming_byte,
    push_frame,
)

# Indices in `port.framing`. CHECKED: lines currently carry checksums. STAYS_CHECKED: an emulated adapter requires them
# once it has received one, as a moteus UART does. Otherwise it uses a checksum only if the request had one, so that
# mjbots' client, which treats any pty as a UART, also works.
CHECKED, STAYS_CHECKED = range(2)

_FIRST_EXTENDED_ID = 0x800
_MAX_LINE_LENGTH = 200
_CHECKSUM_CHARACTERS = 4  # " *XX"
_CRC_POLYNOMIAL = 0x97
_PADDING = 0x50
_SPACE, _STAR, _LAST_PRINTABLE = b" *~"
_EXTENDED, _SWITCH, _FD, _REMOTE = b"EBFR"  # lower case clears the flag

Rate = Annotated[Integer, Field(gt=0)]
_CHARACTERS_AROUND_DATA = 28  # in the longer direction, with a checksum and the OK
_REPLY_TIMEOUT_S, _ONE_DRIVE_FRAMES = 0.2, 5
_SETTING = re.compile(rb"^([01]|ERR.*)\r?\n", re.MULTILINE)


def _text(characters: bytes) -> NDArray[np.uint8]:
    return np.array(list(characters), np.uint8)


def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = (value << 1 ^ (_CRC_POLYNOMIAL if value & 0x80 else 0)) & 0xFF
    return value


_CRC_TABLE = _text(bytes(map(_crc_of_byte, range(256))))
_UPPER_DIGITS, _LOWER_DIGITS = _text(b"0123456789ABCDEF"), _text(b"0123456789abcdef")
_RECEIVED, _OK, _ERROR = _text(b"rcv "), _text(b"OK"), _text(b"ERR")
_SEND, _SEND_STANDARD, _SEND_EXTENDED = _text(b"can send "), _text(b"can std "), _text(b"can ext ")
_BAD_CHECKSUM, _BAD_COMMAND = _text(b"ERR checksum"), _text(b"ERR bad command")
_NO_FILTER = _text(b" x-1")


def _crc(characters: Array[int], start: int, end: int) -> int:
    crc = 0
    for index in range(start, end):
        crc = int(np.int64(_CRC_TABLE[crc ^ int(np.int64(characters[index]))]))
    return crc


def _fd_length(length: int) -> int:
    """Return the shortest valid CAN FD length that holds `length` bytes."""
    return length if length <= 8 else (length + 3) // 4 * 4 if length <= 24 else min((length + 15) // 16 * 16, 64)


def _starts_with(port: Port, start: int, end: int, word: NDArray[np.uint8]) -> bool:
    matched = 0
    while matched < min(len(word), end - start) and port.incoming[start + matched] == word[matched]:
        matched += 1
    return matched == len(word)


def _word_end(port: Port, start: int, end: int) -> int:
    while start < end and port.incoming[start] != _SPACE:
        start += 1
    return start


def _has_checksum(port: Port, start: int, end: int) -> bool:
    return bool(end - start > _CHECKSUM_CHARACTERS and port.incoming[end - 3] == _STAR)


def _is_checksum_valid(port: Port, start: int, end: int) -> bool:
    return bool(port.incoming[end - 4] == _SPACE and read_hex(port, end - 2, 2) == _crc(port.incoming, start, end - 3))


def _read_fields(port: Port, start: int, end: int) -> tuple[int, int, int]:
    """Parse `ID DATA`. Return the id (-1 if either field is malformed), the data's offset, and its byte count."""
    id_end = _word_end(port, start, end)
    data_start = min(id_end + 1, end)
    digits = _word_end(port, data_start, end) - data_start
    frame_id = read_hex(port, start, id_end - start) if 0 < id_end - start <= 8 else -1
    if frame_id >> 29 or digits % 2 or digits > 128 or not is_hex(port, data_start, data_start + digits):
        frame_id = -1
    return frame_id, data_start, digits // 2


def _with_letter(flags: int, letter: int) -> int:
    """Return `flags` with a flag letter applied, or -1 if the letter is unknown."""
    upper, flag = letter & ~LOWER_CASE_BIT, 0
    flag += Flag.EXTENDED * (upper == _EXTENDED) + Flag.BIT_RATE_SWITCH * (upper == _SWITCH)
    flag += Flag.FD * (upper == _FD) + Flag.REMOTE * (upper == _REMOTE)
    return -1 if flag == 0 else flags | flag if letter == upper else flags & ~flag


def _push(port: Port, frames: Queue, now_ns: int, frame_id: int, data_start: int, length: int, flags: int) -> None:
    length = 0 if flags & Flag.REMOTE else length
    frame = push_frame(frames, now_ns, frame_id, _fd_length(length), FrameClass.OTHER, NO_INDEX)
    frame.flags = flags
    for index in range(frame.length):
        frame.data[index] = read_hex(port, data_start + 2 * index, 2) if index < length else _PADDING


def _emit_text(port: Port, text: NDArray[np.uint8]) -> None:
    for index in range(len(text)):
        emit(port, text[index])


def _emit_fields(
    port: Port, frame: Frame, id_digits: int, id_alphabet: NDArray[np.uint8], data_alphabet: NDArray[np.uint8]
) -> None:
    while frame.id >> (4 * id_digits) > 0:
        id_digits += 1
    for place in range(id_digits - 1, -1, -1):
        emit(port, id_alphabet[(frame.id >> (4 * place)) & 0xF])
    emit(port, _SPACE)
    for index in range(_fd_length(int(np.int64(frame.length)))):
        byte = int(np.int64(frame.data[index])) if index < frame.length else _PADDING
        emit(port, data_alphabet[byte >> 4])
        emit(port, data_alphabet[byte & 0xF])


def _emit_flag(port: Port, letter: int, is_set: int) -> None:
    emit(port, letter if is_set else letter | LOWER_CASE_BIT)


def _end_line(port: Port, start: int, with_return: bool) -> None:
    if port.framing[CHECKED]:
        emit(port, _SPACE)
        crc = _crc(port.outgoing, start, port.outgoing_count)
        emit(port, _STAR)
        emit(port, _UPPER_DIGITS[crc >> 4])
        emit(port, _UPPER_DIGITS[crc & 0xF])
    if with_return:
        emit(port, CR)
    emit(port, LF)


def _parse_received(port: Port, start: int, end: int, frames: Queue, now_ns: int) -> bool:
    frame_id, data_start, length = _read_fields(port, start, end)
    if frame_id < 0 or length != _fd_length(length):
        return False
    flags = Flag.EXTENDED * (frame_id >= _FIRST_EXTENDED_ID) + Flag.FD * (length > 8)  # a UART sends no flags
    index = data_start + 2 * length + 1
    while index < end:
        word_end = _word_end(port, index, end)
        changed = _with_letter(flags, incoming_byte(port, index)) if word_end - index == 1 else -1
        flags, index = flags if changed < 0 else changed, word_end + 1
    _push(port, frames, now_ns, frame_id, data_start, length, flags)
    return True


def _parse_line(port: Port, start: int, end: int, frames: Queue, now_ns: int) -> bool:
    has_checksum = _has_checksum(port, start, end)
    if has_checksum and not _is_checksum_valid(port, start, end):
        return False
    if _starts_with(port, start, end, _ERROR):  # accepted without a checksum, since the error may be about checksums
        port.refused += 1
        return True
    if port.framing[CHECKED] and not has_checksum:
        return False
    end -= _CHECKSUM_CHARACTERS * has_checksum
    if _starts_with(port, start, end, _RECEIVED):
        return _parse_received(port, start + len(_RECEIVED), end, frames, now_ns)
    return end - start == len(_OK) and _starts_with(port, start, end, _OK)


def unpack_at_host(port: Port, start: int, frames: Queue, now_ns: int) -> int:
    """Unpack one line. `rcv ` also ends a line, so that noise or a lost newline does not lose the next frame."""
    if port.incoming[start] == CR or port.incoming[start] == LF:
        return 1
    is_text = True
    for end in range(start, port.incoming_count):
        character = incoming_byte(port, end)
        if character in (CR, LF):
            port.garbled += not (is_text and _parse_line(port, start, end, frames, now_ns))
            return end - start
        is_text = is_text and _SPACE <= character <= _LAST_PRINTABLE and end - start < _MAX_LINE_LENGTH
        if end > start and character == _RECEIVED[0] and _starts_with(port, end, port.incoming_count, _RECEIVED):
            port.garbled += 1
            return end - start
    return 0


def pack_at_host(frame: Frame, port: Port) -> None:
    start = port.outgoing_count
    _emit_text(port, _SEND_EXTENDED if frame.flags & Flag.EXTENDED and frame.id < _FIRST_EXTENDED_ID else _SEND)
    _emit_fields(port, frame, 4, _LOWER_DIGITS, _UPPER_DIGITS)
    if frame.flags & Flag.REMOTE and frame.length == 0:  # the adapter refuses a line with no data
        emit(port, _UPPER_DIGITS[0])
        emit(port, _UPPER_DIGITS[0])
    emit(port, _SPACE)
    _emit_flag(port, _SWITCH, frame.flags & Flag.BIT_RATE_SWITCH)
    _emit_flag(port, _FD, frame.flags & Flag.FD)
    if frame.flags & Flag.REMOTE:
        emit(port, _REMOTE)
    _end_line(port, start, False)


def _parse_send(port: Port, start: int, end: int, frames: Queue, now_ns: int) -> bool:
    is_standard, is_extended = (
        _starts_with(port, start, end, _SEND_STANDARD),
        _starts_with(port, start, end, _SEND_EXTENDED),
    )
    if not (is_standard or is_extended or _starts_with(port, start, end, _SEND)):
        return False
    fields_start = start + (len(_SEND_STANDARD) if is_standard or is_extended else len(_SEND))
    frame_id, data_start, length = _read_fields(port, fields_start, end)
    flags = Flag.FD + Flag.BIT_RATE_SWITCH + Flag.EXTENDED * (is_extended or frame_id >= _FIRST_EXTENDED_ID)
    for index in range(data_start + 2 * length + 1, end):
        letter = incoming_byte(port, index)
        flags = -1 if flags < 0 or letter & ~LOWER_CASE_BIT == _EXTENDED else _with_letter(flags, letter)
    if frame_id < 0 or flags < 0 or length == 0 or (length > 8 and not flags & Flag.FD):
        return False
    if is_standard and frame_id >= _FIRST_EXTENDED_ID:
        return False
    _push(port, frames, now_ns, frame_id, data_start, length, flags)
    return True


def unpack_at_adapter(port: Port, start: int, frames: Queue, now_ns: int) -> int:
    end = start
    while end < port.incoming_count and port.incoming[end] != CR and port.incoming[end] != LF:
        end += 1
    if end == port.incoming_count:
        return 0
    if end > start:
        has_checksum = _has_checksum(port, start, end)
        is_valid = has_checksum and _is_checksum_valid(port, start, end)
        port.framing[CHECKED] = (
            (is_valid or port.framing[CHECKED] != 0) if port.framing[STAYS_CHECKED] else has_checksum
        )
        is_intact = is_valid or not (has_checksum or port.framing[CHECKED])
        accepted = is_intact and _parse_send(port, start, end - _CHECKSUM_CHARACTERS * has_checksum, frames, now_ns)
        port.garbled += not accepted
        reply_start = port.outgoing_count
        _emit_text(port, _OK if accepted else _BAD_COMMAND if is_intact else _BAD_CHECKSUM)
        _end_line(port, reply_start, True)
    return end + 1 - start


def pack_at_adapter(frame: Frame, port: Port) -> None:
    if port.framing[CHECKED] and frame.length == 0:  # a line with no data and no flags would crash mjbots' client
        return
    start = port.outgoing_count
    _emit_text(port, _RECEIVED)
    if port.framing[CHECKED]:  # as a moteus's UART writes it
        _emit_fields(port, frame, 8, _LOWER_DIGITS, _LOWER_DIGITS)
    else:
        _emit_fields(port, frame, 4, _UPPER_DIGITS, _UPPER_DIGITS)
        for letter, flag in (
            (_EXTENDED, frame.flags & Flag.EXTENDED),
            (_SWITCH, frame.flags & Flag.BIT_RATE_SWITCH),
            (_FD, frame.flags & Flag.FD),
            (_REMOTE, frame.flags & Flag.REMOTE),
        ):
            emit(port, _SPACE)
            _emit_flag(port, letter, flag)
        _emit_text(port, _NO_FILTER)
    _end_line(port, start, True)


HOST = framing(unpack_at_host, pack_at_host)
ADAPTER = framing(unpack_at_adapter, pack_at_adapter)


class Fdcanusb(SerialLink):
    """An fdcanusb or mjcanfd-usb-1x. It keeps its own bit rates; the rig's are used to calculate the bus load."""

    bitrate: Rate = Field(
        default=1_000_000,
        description="The arbitration bit rate in bit/s, which is used only to calculate the bus load.",
    )
    data_bitrate: Rate = Field(
        default=5_000_000, description="The CAN FD data rate in bit/s, which is used only to calculate the bus load."
    )
    baudrate: Rate = Field(default=921_600, description="The baud rate, for a moteus's own UART.")
    checksum: bool = Field(
        default=False,
        description="Whether each line has a CRC-8, which a moteus's UART accepts and the USB adapters refuse.",
    )

    @property
    def baud(self) -> int:
        return self.baudrate

    @property
    def carries_fd(self) -> bool:
        return True

    def ends(self, protocol: FramingPair | None) -> FramingPair:
        checked = int(self.checksum)
        return FramingPair(HOST, ADAPTER, (0, checked, 0, 0), (checked, 0, 0, 0))

    def wire(self) -> LinkTiming:
        return self.can_wire(self.bitrate, self.data_bitrate)

    def examine_adapter(self, burst_frames: int) -> Iterator[Finding]:
        """Detect old firmware, which replies OK to frames that it drops, by its lack of automatic retransmission."""
        if not self.channel or self.emulated or self.checksum:
            return
        reply, port = b"", self.open()
        try:
            os.write(port.descriptor, b"conf get can.automatic_retransmission\n")
            deadline = time.monotonic() + _REPLY_TIMEOUT_S
            while (
                not (setting := _SETTING.search(reply))
                and select.select([port.descriptor], [], [], max(deadline - time.monotonic(), 0))[0]
                and time.monotonic() < deadline
            ):
                reply += os.read(port.descriptor, 4096)
        except OSError:  # the run or the doctor will report the port
            return
        finally:
            port.close()
        if setting and setting[1] == b"0":
            found = "the adapter does not retransmit, and such old firmware drops frames when several drives share it"
            fix = "Flash fdcanusb 0.1-20250919 or later, and set can.automatic_retransmission to 1."
            yield Finding("problem" if burst_frames > _ONE_DRIVE_FRAMES else "warning", "adapter", found, fix)

    def bottleneck_s(self, message: Message) -> float:
        return self.uart_time_s(_CHARACTERS_AROUND_DATA + 2 * len(message.data))
