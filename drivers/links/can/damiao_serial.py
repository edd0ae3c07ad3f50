"""The link for Damiao's USB-to-CAN adapter. Both ends are here: the host, and an emulated adapter.

Its packets have a fixed length and no checksum, so every byte with a known value is checked.
"""

from typing import Annotated

from pydantic import Field

from twinrig.drivers.links.serial.port import SerialLink
from twinrig.sdk import (
    NO_INDEX,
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

_SEND_HEADER = (0x55, 0xAA, 0x1E, 0x03, 0x01, 0, 0, 0, 0x0A, 0, 0, 0, 0)
_SEND_BYTES, _SEND_ID, _SEND_LENGTH, _SEND_DATA = 30, 13, 18, 21
_RECEIVED_BYTES, _RECEIVED_ID, _RECEIVED_DATA = 16, 3, 7
_START, _RECEIVED, _END = 0xAA, 0x11, 0x55
_MAX_ID, _DATA_BYTES = 0x7FF, 8


def _id_at(port: Port, start: int) -> int:
    value = 0
    for index in range(4):
        value |= incoming_byte(port, start + index) << 8 * index
    return value


def _take_frame(port: Port, start: int, length: int, frame_id: int, frames: Queue, now_ns: int) -> None:
    frame = push_frame(frames, now_ns, frame_id, length, FrameClass.OTHER, NO_INDEX)
    for index in range(length):
        frame.data[index] = incoming_byte(port, start + index)


def _skip_to(port: Port, start: int, first_byte: int) -> int:
    """Count the bytes before the next possible packet as one garbled packet."""
    port.garbled += 1
    end = start + 1
    while end < port.incoming_count and incoming_byte(port, end) != first_byte:
        end += 1
    return end - start


def _emit_data(frame: Frame, port: Port) -> None:
    for index in range(_DATA_BYTES):
        emit(port, frame.data[index] if index < frame.length else 0)


def _emit_id(frame: Frame, port: Port) -> None:
    for index in range(4):
        emit(port, frame.id >> 8 * index & 0xFF)


def _is_carried(frame: Frame) -> bool:
    """How the adapter marks other kinds of frame is unverified. A truncated id could command the wrong motor."""
    return not frame.flags & (Flag.EXTENDED | Flag.REMOTE | Flag.FD) and frame.length <= _DATA_BYTES


def unpack_at_host(port: Port, start: int, frames: Queue, now_ns: int) -> int:
    if incoming_byte(port, start) != _START:
        return _skip_to(port, start, _START)
    if port.incoming_count - start < _RECEIVED_BYTES:
        return 0
    frame_id = _id_at(port, start + _RECEIVED_ID)
    has_marks = incoming_byte(port, start + 1) == _RECEIVED and incoming_byte(port, start + _RECEIVED_BYTES - 1) == _END
    if not has_marks or frame_id > _MAX_ID:
        return _skip_to(port, start, _START)
    _take_frame(port, start + _RECEIVED_DATA, _DATA_BYTES, frame_id, frames, now_ns)
    return _RECEIVED_BYTES


def pack_at_host(frame: Frame, port: Port) -> None:
    if not _is_carried(frame):
        port.refused += 1
        return
    for byte in _SEND_HEADER:
        emit(port, byte)
    _emit_id(frame, port)
    for index in range(_SEND_ID + 4, _SEND_DATA):
        emit(port, frame.length if index == _SEND_LENGTH else 0)
    _emit_data(frame, port)
    emit(port, 0)


def unpack_at_adapter(port: Port, start: int, frames: Queue, now_ns: int) -> int:
    for index in range(min(4, port.incoming_count - start)):
        if incoming_byte(port, start + index) != _SEND_HEADER[index]:
            return _skip_to(port, start, _SEND_HEADER[0])
    if port.incoming_count - start < _SEND_BYTES:
        return 0
    frame_id, length = _id_at(port, start + _SEND_ID), incoming_byte(port, start + _SEND_LENGTH)
    if frame_id > _MAX_ID or length > _DATA_BYTES:
        return _skip_to(port, start, _SEND_HEADER[0])
    _take_frame(port, start + _SEND_DATA, length, frame_id, frames, now_ns)
    return _SEND_BYTES


def pack_at_adapter(frame: Frame, port: Port) -> None:
    if _is_carried(frame):
        emit(port, _START)
        emit(port, _RECEIVED)
        emit(port, frame.length)
        _emit_id(frame, port)
        _emit_data(frame, port)
        emit(port, _END)


HOST = framing(unpack_at_host, pack_at_host)
ADAPTER = framing(unpack_at_adapter, pack_at_adapter)


class DamiaoSerial(SerialLink):
    """Damiao's USB-to-CAN adapter, for classic frames with 11-bit ids."""

    bitrate: Annotated[Integer, Field(gt=0, le=1_000_000)] = Field(
        default=1_000_000, description="The CAN bit rate that is set in the adapter, for calculating the load."
    )
    baudrate: Annotated[Integer, Field(gt=0)] = Field(default=921_600, description="The serial port's baud rate.")

    @property
    def baud(self) -> int:
        return self.baudrate

    def ends(self, protocol: FramingPair | None) -> FramingPair:
        return FramingPair(HOST, ADAPTER)

    def wire(self) -> LinkTiming:
        return self.can_wire(self.bitrate, None)

    def bottleneck_s(self, message: Message) -> float:
        return self.uart_time_s(_SEND_BYTES)
