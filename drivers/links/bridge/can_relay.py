"""The bridge's process for a python-can bus: the kernel's CAN records on one side, `can.Message` on the other.

Tells what an exception from a python-can bus means. Interfaces share no error codes, so it goes by their words.
"""

import contextlib
import errno
import re
import select
import socket
import struct
import sys
import termios
import threading
import time
from enum import Enum, auto
from typing import Any

if __name__ == "__main__":  # where that is installed, python-can would import it, and numpy and pandas with it
    sys.modules["asammdf"] = None  # type: ignore[assignment]

import can
from can.util import dlc2len, len2dlc

from twinrig.drivers.links.bridge.relay import READ_TIMEOUT_S, causes, serve
from twinrig.drivers.links.can import layout

_HEADER, _COUNTS, _TIMESPEC = struct.Struct("=IBB2x"), struct.Struct("<4H"), struct.Struct("@ll")
_MAX_COUNT = 0xFFFF
_SO_TIMESTAMPNS = 35
_STATE_EVERY_S = 0.05
_FAILING_S = 0.25  # an adapter that has given nothing but unknown errors for this long is gone
_RETRY_S = 0.002
_PCAN_BUS_OFF = 0x10
_SEND_BUFFER_BYTES = 2**22  # the kernel grants as much of it as net.core.wmem_max allows
_KERNEL_ERROR_CLASSES = ("socketcan", "gs_usb")  # their error frames have the kernel's ids


class Trouble(Enum):
    BUS_OFF = auto()
    BUS_ERRORS = auto()
    FULL = auto()
    GONE = auto()
    GARBLED = auto()
    UNKNOWN = auto()


_CODES = {
    **dict.fromkeys((errno.ENOBUFS, errno.EAGAIN, errno.ETIMEDOUT), Trouble.FULL),
    **dict.fromkeys((errno.ENODEV, errno.ENXIO, errno.EIO, errno.ENETDOWN, errno.EPIPE, errno.EBADF), Trouble.GONE),
}
# The first that is found wins. They are sought in the names of the exceptions too.
_WORDS = {
    Trouble.BUS_OFF: r"bus[ _-]?off",
    Trouble.BUS_ERRORS: r"bus error|warning limit|error passive",
    Trouble.FULL: r"full\b|overflow|overrun|time(d )?out|too late|one or more recipients",
    Trouble.GONE: r"disconnected|no such device|not[ _](found|present)|handle is invalid|SerialException",
}


def classify(error: Exception) -> Trouble:
    chain = causes(error)
    for cause in chain:
        if isinstance(cause, OSError | termios.error) and cause.args and cause.args[0] in _CODES:
            return _CODES[cause.args[0]]
        if isinstance(cause, OSError) and cause.errno in _CODES:
            return _CODES[cause.errno]
    if isinstance(chain[-1], ValueError | IndexError):  # from a parser, and quoting the noise that it was given
        return Trouble.GARBLED
    text = " ".join(f"{type(cause).__name__} {cause}" for cause in chain)
    return next((trouble for trouble, words in _WORDS.items() if re.search(words, text, re.I)), Trouble.UNKNOWN)


def to_message(record: bytes) -> can.Message:
    word, length, flags = _HEADER.unpack_from(record)
    is_fd = len(record) == layout.FD_BYTES
    length = dlc2len(len2dlc(length))  # an adapter would fill a short FD frame with stale bytes
    return can.Message(
        arbitration_id=word & (layout.ERROR_BIT - 1),
        is_extended_id=bool(word & layout.EXTENDED_BIT),
        is_remote_frame=bool(word & layout.REMOTE_BIT),
        is_fd=is_fd,
        bitrate_switch=is_fd and bool(flags & layout.SWITCH_BIT),
        dlc=length,
        data=record[layout.HEADER_BYTES :][:length],
    )


def to_record(message: can.Message) -> bytes | None:
    """None if it is malformed, as when python-can has parsed a line that was cut short."""
    room = (layout.FD_BYTES if message.is_fd else layout.CLASSIC_BYTES) - layout.HEADER_BYTES
    data = b"" if message.is_remote_frame else bytes(message.data)
    # Interfaces differ on whether `dlc` is the length or its code.
    is_whole = message.is_remote_frame or len(data) in (message.dlc, min(dlc2len(message.dlc), room))
    if not is_whole or len(data) > room or message.arbitration_id >> (29 if message.is_extended_id else 11):
        return None
    word = message.arbitration_id | layout.EXTENDED_BIT * bool(message.is_extended_id)
    word |= layout.REMOTE_BIT * bool(message.is_remote_frame)
    return _HEADER.pack(word, len(data), layout.SWITCH_BIT * bool(message.bitrate_switch)) + data.ljust(room, b"\0")


def _open_bus(interface: str, channel: Any, options: dict[str, Any]) -> Any:
    if isinstance(timing := options.get("timing"), dict):
        options["timing"] = (can.BitTimingFd if "nom_brp" in timing else can.BitTiming)(**timing)
    for key, choices in (("state", can.BusState), ("protocol", can.CanProtocol)):
        if options.get(key) in choices.__members__:
            options[key] = choices[options[key]]
    bus: Any = can.Bus(channel, interface, ignore_config=True, **options)
    if interface == "slcan" and options.get("data_bitrate") and "timing" not in options:
        bus.set_bitrate(options["bitrate"], options["data_bitrate"])  # its constructor ignores the key
    return bus


def _poller_of(bus: Any) -> "select.poll | None":
    """Return a poller for the bus's descriptor, if its interface has one."""
    with contextlib.suppress(NotImplementedError, can.CanError, ValueError, OverflowError):
        poller = select.poll()
        poller.register(bus.fileno(), select.POLLIN)
        return poller
    return None


class CanRelay:
    def __init__(self, harness: socket.socket, order: dict[str, Any]) -> None:
        self._harness, self._interface = harness, order["interface"]
        self._stale_s, self._send_timeout_s = order["stale_s"], order["send_timeout_s"]
        harness.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        harness.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._bus = _open_bus(self._interface, order["channel"], order["options"])
        self.description = str(self._bus.channel_info)
        self._counts, self._counting = [0, 0, 0, 0], threading.Lock()
        self._failing_since_s: dict[str, float] = {}
        self._state_due_s = 0.0
        self._dropped = 0  # frames that the harness has yet to be told of
        self._emptied_s = time.monotonic()  # when the library was last known to hold no frame
        self._readable = _poller_of(self._bus)

    def take(self) -> tuple[bytes, float] | None:
        """A record, and when the tick wrote it. The kernel stamps it by the wall clock."""
        while True:
            # A reset says only that the harness left feedback unread. What it wrote is still there.
            with contextlib.suppress(ConnectionResetError):
                record, stamps, _, _ = self._harness.recvmsg(layout.FD_BYTES, socket.CMSG_SPACE(_TIMESPEC.size))
                if not record:
                    return None
                seconds, nanoseconds = _TIMESPEC.unpack(stamps[0][2])
                return record, seconds + nanoseconds / 1e9

    def write(self, taken: tuple[bytes, float]) -> None:
        """A frame is offered to the adapter once, and only while it is fresh."""
        record, written_s = taken
        if time.time() - written_s > self._stale_s:
            self._report(layout.UNSENT)
            return
        try:
            self._bus.send(to_message(record), self._send_timeout_s)
            self._failing_since_s.pop("write", None)
        except Exception as error:
            if self._judge("write", error) == Trouble.FULL:
                self._discard_queue()
            self._report(layout.UNSENT)

    def read(self) -> None:
        try:
            if time.monotonic() >= self._state_due_s:
                self._state_due_s = time.monotonic() + _STATE_EVERY_S
                self._report_dropped()
                self._report(layout.BUS_OFF if self._is_bus_off() else None)
            message = self._receive()
            self._failing_since_s.pop("read", None)
        except Exception as error:
            if self._judge("read", error) not in (Trouble.BUS_OFF, Trouble.BUS_ERRORS):
                self._report(layout.GARBLED)
            if self._interface == "slcan" and isinstance(causes(error)[-1], UnicodeDecodeError):
                self._bus.flush()  # or it would keep the bad byte, and fail on every later line
            time.sleep(_RETRY_S)
            return
        if message is not None:
            self._deliver(message)

    def close(self) -> None:
        self._bus.shutdown()

    def _receive(self) -> can.Message | None:
        """Return the next message, and note whether the library's queue was empty before it."""
        message: can.Message | None = None
        if not self._readable:
            message = self._bus.recv(0)
        elif self._readable.poll(0):
            message = self._bus.recv(READ_TIMEOUT_S)
        if message is None:
            message = self._bus.recv(READ_TIMEOUT_S)
            self._emptied_s = time.monotonic()
        return message

    def _forward(self, record: bytes) -> None:
        """Pass a frame on with the time that it may have waited. One that does not fit is counted."""
        steps = int((time.monotonic() - self._emptied_s) * 1e9 / layout.WAIT_STEP_NS)
        stamped = bytearray(record)
        stamped[layout.WAIT_BYTE] = min(steps, layout.MAX_WAIT_STEPS)
        self._report_dropped()
        self._dropped += not self._offer(bytes(stamped))

    def _report_dropped(self) -> None:
        notice = _HEADER.pack(layout.OVERFLOW_WORD, _COUNTS.size, 0)
        if self._dropped and self._offer(notice + _COUNTS.pack(min(self._dropped, _MAX_COUNT), 0, 0, 0)):
            self._dropped = 0

    def _deliver(self, message: can.Message) -> None:
        if message.is_error_frame:
            self._report(layout.ERROR_FRAMES)
            if self._interface in _KERNEL_ERROR_CLASSES and message.arbitration_id & layout.BUS_OFF_CLASS:
                self._report(layout.BUS_OFF)
        # Some adapters echo what we send. SocketCAN does not, but marks other local programs' frames that way.
        elif message.is_rx or self._interface == "socketcan":
            if record := to_record(message):
                self._forward(record)
            else:
                self._report(layout.GARBLED)

    def _judge(self, call: str, error: Exception) -> Trouble:
        """Reports trouble on the bus, and raises if the adapter is gone."""
        trouble = classify(error)
        if trouble != Trouble.UNKNOWN:
            self._failing_since_s.pop(call, None)
        elif time.monotonic() - self._failing_since_s.setdefault(call, time.monotonic()) > _FAILING_S:
            trouble = Trouble.GONE
        if trouble == Trouble.GONE:
            raise error
        self._report({Trouble.BUS_OFF: layout.BUS_OFF, Trouble.BUS_ERRORS: layout.ERROR_FRAMES}.get(trouble))
        return trouble

    def _is_bus_off(self) -> bool:
        if self._interface == "pcan":  # its `state` is only what was asked for
            return bool(self._bus.status() & _PCAN_BUS_OFF)
        with contextlib.suppress(NotImplementedError):
            return self._bus.state is can.BusState.ERROR
        return False

    def _discard_queue(self) -> None:
        """What an adapter could not send would go out, long out of date, when the bus recovers."""
        if self._interface != "vector":  # which flushes by putting a frame on the bus
            with contextlib.suppress(NotImplementedError, can.CanError):
                self._bus.flush_tx_buffer()

    def _report(self, counter: int | None) -> None:
        """Counts are kept until the harness has room for them."""
        if counter == layout.BUS_OFF:
            self._discard_queue()
        with self._counting:
            if counter is not None:
                self._counts[counter] = min(self._counts[counter] + 1, _MAX_COUNT)
            if any(self._counts) and self._offer(
                _HEADER.pack(layout.NOTICE_WORD, _COUNTS.size, 0) + _COUNTS.pack(*self._counts)
            ):
                self._counts = [0, 0, 0, 0]

    def _offer(self, record: bytes) -> bool:
        """As on a CAN socket, what nobody is reading is dropped."""
        try:
            self._harness.send(record, socket.MSG_DONTWAIT)
        except (BlockingIOError, ConnectionError):
            return False
        return True


if __name__ == "__main__":
    serve(CanRelay)
