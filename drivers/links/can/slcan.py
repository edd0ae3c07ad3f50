"""The SLCAN link, for serial CAN adapters such as Lawicel and CANable.

Both ends of the line protocol are here: the host, and an emulated adapter.
"""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from twinrig.drivers.links.hex_text import CR, LF, LOWER_CASE_BIT, emit_hex, is_hex, read_hex
from twinrig.drivers.links.serial.port import SerialLink
from twinrig.sdk import (
    NO_INDEX,
    ConfigError,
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

BELL = 0x07
FD_LENGTHS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 20, 24, 32, 48, 64)
_DATA, _REMOTE, _FD, _FAST_FD = b"trdb"  # in upper case for a 29-bit id
_STATE, _ERROR, _QUEUED, _BUS_OFF = b"sezb"
_OPEN, _CLOSE, _SPEED, _DATA_SPEED, _LISTEN, _MODE = b"OCSYLM"
_TIMESTAMP_DIGITS = 4
_MAX_LINE_LENGTH = 1 + 8 + 1 + 128 + _TIMESTAMP_DIGITS

# An emulated adapter's state, in `port.framing`.
IS_OPEN, SPEED_SET, BUS_SPEED, ACKNOWLEDGES = range(4)
_OPENED, _SILENT = 1, 2  # the bits of IS_OPEN

# S7 is left out: adapters disagree about what it means.
_SPEED_CODES = {10_000: 0, 20_000: 1, 50_000: 2, 100_000: 3, 125_000: 4, 250_000: 5, 500_000: 6, 1_000_000: 8}
_DATA_SPEED_CODES = {2_000_000: 2, 5_000_000: 5}


def _line_end(port: Port, start: int) -> int:
    """Return the end of the line at `start`, or -1 if it is incomplete.

    Any byte that cannot occur inside a line also ends it, so that noise or a lost CR loses one frame instead of two.
    """
    for index in range(start + 1, port.incoming_count):
        character = incoming_byte(port, index)
        letter = character | LOWER_CASE_BIT
        if character < 0x20 or character > 0x7E or letter in (_DATA, _REMOTE) or index - start > _MAX_LINE_LENGTH:
            return index
    return -1


def _parse_frame(port: Port, start: int, end: int, frames: Queue, now_ns: int) -> bool:
    first = incoming_byte(port, start)
    letter, extended = first | LOWER_CASE_BIT, not first & LOWER_CASE_BIT
    data_start = start + (10 if extended else 5)
    if letter not in (_DATA, _REMOTE, _FD, _FAST_FD) or end < data_start or not is_hex(port, start + 1, end):
        return False
    frame_id, code = read_hex(port, start + 1, data_start - start - 2), read_hex(port, data_start - 1, 1)
    is_fd = letter in (_FD, _FAST_FD)
    if frame_id >> (29 if extended else 11) or (code > 8 and not is_fd):
        return False
    length = 0 if letter == _REMOTE else FD_LENGTHS[code]
    # Some adapters print meaningless data after a remote frame.
    if letter != _REMOTE and end - data_start - 2 * length not in (0, _TIMESTAMP_DIGITS):
        return False
    frame = push_frame(frames, now_ns, frame_id, length, FrameClass.OTHER, NO_INDEX)
    frame.flags = Flag.EXTENDED * extended + Flag.REMOTE * (letter == _REMOTE) + Flag.FD * is_fd
    frame.flags += Flag.BIT_RATE_SWITCH * (letter == _FAST_FD)
    for index in range(length):
        frame.data[index] = read_hex(port, data_start + 2 * index, 2)
    return True


def unpack_at_host(port: Port, start: int, frames: Queue, now_ns: int) -> int:
    first = incoming_byte(port, start)
    if first < 0x20 or first > 0x7E:
        port.refused += first == BELL
        port.garbled += first not in (BELL, CR, LF)
        return 1
    end = _line_end(port, start)
    if end < 0:
        return 0
    if incoming_byte(port, end) != CR:
        port.garbled += 1
    elif first == _STATE and end - start == 8 and is_hex(port, start + 2, end):
        port.bus_off += incoming_byte(port, start + 1) == _BUS_OFF
    elif first == _ERROR and end - start > 2 and read_hex(port, start + 1, 1) == end - start - 2:
        port.error_frames += 1
    elif not (first | LOWER_CASE_BIT == _QUEUED and end - start == 1):
        port.garbled += not _parse_frame(port, start, end, frames, now_ns)
    return end - start


def pack_line(frame: Frame, port: Port) -> None:
    letter = _DATA
    if frame.flags & Flag.REMOTE:
        letter = _REMOTE
    elif frame.flags & Flag.FD:
        letter = _FAST_FD if frame.flags & Flag.BIT_RATE_SWITCH else _FD
    extended = frame.flags & Flag.EXTENDED
    code = 0
    while FD_LENGTHS[code] < frame.length and code < 15:
        code += 1
    emit(port, letter ^ LOWER_CASE_BIT if extended else letter)
    emit_hex(port, frame.id, 8 if extended else 3)
    emit_hex(port, code, 1)
    if letter != _REMOTE:
        for index in range(FD_LENGTHS[code]):  # an adapter would fill a short line with stale bytes
            emit_hex(port, frame.data[index] if index < frame.length else 0, 2)
    emit(port, CR)


def _is_on_bus(port: Port) -> bool:
    return bool(port.framing[IS_OPEN] & _OPENED and port.framing[SPEED_SET] == port.framing[BUS_SPEED])


def unpack_at_adapter(port: Port, start: int, frames: Queue, now_ns: int) -> int:
    first = incoming_byte(port, start)
    if first in (CR, LF):
        return 1
    end = _line_end(port, start)
    if end < 0:
        return 0
    is_open, silence, accepted = port.framing[IS_OPEN] & _OPENED, port.framing[IS_OPEN] & _SILENT, True
    is_lawicel = port.framing[ACKNOWLEDGES] != 0
    is_complete = incoming_byte(port, end) == CR
    if is_complete and first in (_OPEN, _CLOSE) and end - start == 1:
        accepted = not (is_open and first == _OPEN)
        # A CANable leaves silent mode (M1) when it is opened.
        port.framing[IS_OPEN] = _OPENED | (silence if is_lawicel else 0) if first == _OPEN else 0
    elif is_complete and first == _LISTEN and end - start == 1:  # a CANable ignores it
        accepted = not is_open
        if accepted and is_lawicel:
            port.framing[IS_OPEN] = _OPENED | _SILENT
    elif is_complete and first == _MODE and end - start == 2:  # a Lawicel reads this as a truncated acceptance code
        accepted = not is_open and not is_lawicel
        if accepted:
            port.framing[IS_OPEN] = _SILENT if read_hex(port, start + 1, 1) == 1 else 0
    elif is_complete and first in (_SPEED, _DATA_SPEED) and end - start == 2:
        accepted = not is_open
        if accepted and first == _SPEED:
            port.framing[SPEED_SET] = read_hex(port, start + 1, 1)
    else:
        count = frames.count
        is_parsed = is_complete and _parse_frame(port, start, end, frames, now_ns)
        port.garbled += not is_parsed
        accepted = is_parsed and is_open != 0 and silence == 0
        if silence or not _is_on_bus(port):
            frames.count = count
        if accepted and port.framing[ACKNOWLEDGES]:
            emit(port, _QUEUED if first & LOWER_CASE_BIT else _QUEUED ^ LOWER_CASE_BIT)
    if port.framing[ACKNOWLEDGES]:
        emit(port, CR if accepted else BELL)
    return end - start


def pack_at_adapter(frame: Frame, port: Port) -> None:
    if _is_on_bus(port):
        pack_line(frame, port)


HOST = framing(unpack_at_host, pack_line)
ADAPTER = framing(unpack_at_adapter, pack_at_adapter)


class Slcan(SerialLink):
    """A serial CAN adapter, such as a CANable."""

    bitrate: Integer = Field(
        description="The CAN bit rate in bit/s: 10000, 20000, 50000, 100000, 125000, 250000, 500000 or 1000000."
    )
    data_bitrate: Integer | None = Field(
        default=None, description="The CAN FD data rate in bit/s, 2000000 or 5000000, which turns CAN FD on."
    )
    tty_baudrate: Annotated[Integer, Field(gt=0, validation_alias=AliasChoices("tty_baudrate", "ttyBaudrate"))] = Field(
        default=115200,
        description="The baud rate of an adapter behind a UART; python-can's `ttyBaudrate` is also accepted.",
    )
    emulated_adapter: Literal["canable", "lawicel"] = Field(
        default="canable", description="The adapter to emulate, of which only `lawicel` acknowledges and refuses lines."
    )

    _is_listen_only: bool = False

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        for key, codes in (("bitrate", _SPEED_CODES), ("data_bitrate", _DATA_SPEED_CODES)):
            if getattr(self, key) not in (None, *codes):
                raise ConfigError(f"is {getattr(self, key)}; SLCAN offers {', '.join(map(str, codes))}.", key)
        _, at, baud = (self.channel or "").partition("@")
        if at and not (baud.isdecimal() and int(baud)):
            raise ConfigError("has no baud rate after its @. Write, for example, /dev/ttyUSB0@115200.", "channel")
        return self

    @property
    def device(self) -> str:
        return (self.channel or "").partition("@")[0]

    @property
    def baud(self) -> int:
        return int((self.channel or "").partition("@")[2] or self.tty_baudrate)

    @property
    def carries_fd(self) -> bool:
        return self.data_bitrate is not None

    def ends(self, protocol: FramingPair | None) -> FramingPair:
        adapter = (0, -1, _SPEED_CODES[self.bitrate], int(self.emulated_adapter == "lawicel"))
        return FramingPair(HOST, ADAPTER, adapter)

    def wire(self) -> LinkTiming:
        return self.can_wire(self.bitrate, self.data_bitrate)

    @property
    def has_listen_only(self) -> bool:
        """False: a CANable leaves silent mode when it is opened, and cannot be distinguished from a Lawicel."""
        return False

    def listening(self) -> Self:
        silent = self.model_copy()
        silent._is_listen_only = True
        return silent

    def open_sequence(self) -> bytes:
        # No empty line: a CANable would repeat its last command.
        data_speed = f"Y{_DATA_SPEED_CODES[self.data_bitrate]}\r" if self.data_bitrate else ""
        # A Lawicel refuses M1, opens on L, and refuses to open again. A CANable ignores L, and may ignore M1.
        silence = "M1\rL\r" if self._is_listen_only else ""
        return f"C\rS{_SPEED_CODES[self.bitrate]}\r{data_speed}{silence}O\r".encode()

    def close_sequence(self) -> bytes:
        return b"C\rM0\r" if self._is_listen_only else b"C\r"  # or a CANable stays silent for its next user

    def bottleneck_s(self, message: Message) -> float:
        return self.uart_time_s((11 if message.flags & Flag.EXTENDED else 6) + 2 * len(message.data))
