"""The bridge process for a python-can bus. It converts between the kernel's CAN records and `can.Message`.

python-can's interfaces share no error codes, so their exceptions are classified by errno or by message text.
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

if __name__ == "__main__":  # if asammdf is installed, python-can imports it, and numpy and pandas with it
    sys.modules["asammdf"] = None  # type: ignore[assignment]

import can
from can.util import dlc2len, len2dlc

from twinrig.drivers.links.bridge.relay import READ_TIMEOUT_S, CanBusConfig, causes, serve
from twinrig.drivers.links.can import layout

_HEADER, _COUNTS, _TIMESPEC = struct.Struct("=IBB2x"), struct.Struct("<4H"), struct.Struct("@ll")
_MAX_COUNT = 0xFFFF
_SO_TIMESTAMPNS = 35
_STATE_EVERY_S = 0.05
_FAILING_S = 0.25  # an adapter that raises only unknown errors for this long counts as disconnected
_RETRY_S = 0.002
_PCAN_BUS_OFF = 0x10
_SEND_BUFFER_BYTES = 2**22  # the kernel grants as much of it as net.core.wmem_max allows
_KERNEL_ERROR_CLASSES = ("socketcan", "gs_usb")  # their error frames have the kernel's ids


class BusFailure(Enum):
    BUS_OFF = auto()
    BUS_ERRORS = auto()
    FULL = auto()
    DISCONNECTED = auto()
    GARBLED = auto()
    UNKNOWN = auto()


_CODES = {
    **dict.fromkeys((errno.ENOBUFS, errno.EAGAIN, errno.ETIMEDOUT), BusFailure.FULL),
    **dict.fromkeys(
        (errno.ENODEV, errno.ENXIO, errno.EIO, errno.ENETDOWN, errno.EPIPE, errno.EBADF), BusFailure.DISCONNECTED
    ),
}
# The first match wins. The exceptions' class names are searched too.
_PATTERNS = {
    BusFailure.BUS_OFF: r"bus[ _-]?off",
    BusFailure.BUS_ERRORS: r"bus error|warning limit|error passive",
    BusFailure.FULL: r"full\b|overflow|overrun|time(d )?out|too late|one or more recipients",
    BusFailure.DISCONNECTED: r"disconnected|no such device|not[ _](found|present)|handle is invalid|SerialException",
}


def classify(error: Exception) -> BusFailure:
    chain = causes(error)
    for cause in chain:
        if isinstance(cause, OSError | termios.error) and cause.args and cause.args[0] in _CODES:
            return _CODES[cause.args[0]]
        if isinstance(cause, OSError) and cause.errno in _CODES:
            return _CODES[cause.errno]
    if isinstance(chain[-1], ValueError | IndexError):  # a parser error, whose message may quote line noise
        return BusFailure.GARBLED
    text = " ".join(f"{type(cause).__name__} {cause}" for cause in chain)
    return next((kind for kind, pattern in _PATTERNS.items() if re.search(pattern, text, re.I)), BusFailure.UNKNOWN)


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
    """Return the kernel record for a message, or None if the message is malformed, as from a truncated line."""
    capacity = (layout.FD_BYTES if message.is_fd else layout.CLASSIC_BYTES) - layout.HEADER_BYTES
    data = b"" if message.is_remote_frame else bytes(message.data)
    # Interfaces differ on whether `dlc` is the length or its code.
    is_complete = message.is_remote_frame or len(data) in (message.dlc, min(dlc2len(message.dlc), capacity))
    if not is_complete or len(data) > capacity or message.arbitration_id >> (29 if message.is_extended_id else 11):
        return None
    word = message.arbitration_id | layout.EXTENDED_BIT * bool(message.is_extended_id)
    word |= layout.REMOTE_BIT * bool(message.is_remote_frame)
    return _HEADER.pack(word, len(data), layout.SWITCH_BIT * bool(message.bitrate_switch)) + data.ljust(capacity, b"\0")


def _open_bus(interface: str, channel: str | int, options: dict[str, Any]) -> Any:
    if isinstance(timing := options.get("timing"), dict):
        options["timing"] = (can.BitTimingFd if "nom_brp" in timing else can.BitTiming)(**timing)
    for key, choices in (("state", can.BusState), ("protocol", can.CanProtocol)):
        if options.get(key) in choices.__members__:
            options[key] = choices[options[key]]
    bus: Any = can.Bus(channel, interface, ignore_config=True, **options)
    if interface == "slcan" and options.get("data_bitrate") and "timing" not in options:
        bus.set_bitrate(options["bitrate"], options["data_bitrate"])  # its constructor ignores the key
    return bus


def _poller_of(bus: can.BusABC) -> "select.poll | None":
    """Return a poller for the bus's descriptor, if its interface has one."""
    with contextlib.suppress(NotImplementedError, can.CanError, ValueError, OverflowError):
        poller = select.poll()
        poller.register(bus.fileno(), select.POLLIN)
        return poller
    return None


class CanRelay:
    def __init__(self, harness: socket.socket, config: CanBusConfig) -> None:
        self._harness, self._interface = harness, config["interface"]
        self._stale_s, self._send_timeout_s = config["stale_s"], config["send_timeout_s"]
        harness.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        harness.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._bus = _open_bus(self._interface, config["channel"], config["options"])
        self.description = str(self._bus.channel_info)
        self._counts, self._counts_lock = [0, 0, 0, 0], threading.Lock()
        self._failing_since_s: dict[str, float] = {}
        self._state_due_s = 0.0
        self._dropped = 0  # dropped frames not yet reported to the harness
        self._emptied_s = time.monotonic()  # when the library's receive queue was last known to be empty
        self._readable = _poller_of(self._bus)

    def receive_command(self) -> tuple[bytes, float] | None:
        """Return the next record and the wall-clock time, from the kernel, at which the tick wrote it."""
        while True:
            # A reset means only that the harness left feedback unread. Its own records can still be read.
            with contextlib.suppress(ConnectionResetError):
                record, stamps, _, _ = self._harness.recvmsg(layout.FD_BYTES, socket.CMSG_SPACE(_TIMESPEC.size))
                if not record:
                    return None
                seconds, nanoseconds = _TIMESPEC.unpack(stamps[0][2])
                return record, seconds + nanoseconds / 1e9

    def write(self, item: tuple[bytes, float]) -> None:
        """Send a frame once, with no retry, unless it is already stale."""
        record, written_s = item
        if time.time() - written_s > self._stale_s:
            self._report(layout.UNSENT)
            return
        try:
            self._bus.send(to_message(record), self._send_timeout_s)
            self._failing_since_s.pop("write", None)
        except Exception as error:
            if self._handle_error("write", error) == BusFailure.FULL:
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
            if self._handle_error("read", error) not in (BusFailure.BUS_OFF, BusFailure.BUS_ERRORS):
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
        """Forward a frame with the longest time that it may have been queued. Count it if the socket is full."""
        steps = int((time.monotonic() - self._emptied_s) * 1e9 / layout.WAIT_STEP_NS)
        stamped = bytearray(record)
        stamped[layout.WAIT_BYTE] = min(steps, layout.MAX_WAIT_STEPS)
        self._report_dropped()
        self._dropped += not self._try_send(bytes(stamped))

    def _report_dropped(self) -> None:
        notice = _HEADER.pack(layout.OVERFLOW_WORD, _COUNTS.size, 0)
        if self._dropped and self._try_send(notice + _COUNTS.pack(min(self._dropped, _MAX_COUNT), 0, 0, 0)):
            self._dropped = 0

    def _deliver(self, message: can.Message) -> None:
        if message.is_error_frame:
            self._report(layout.ERROR_FRAMES)
            if self._interface in _KERNEL_ERROR_CLASSES and message.arbitration_id & layout.BUS_OFF_CLASS:
                self._report(layout.BUS_OFF)
        # Skip the echoes that some adapters give. SocketCAN has none, but marks other local programs' frames as sent.
        elif message.is_rx or self._interface == "socketcan":
            if record := to_record(message):
                self._forward(record)
            else:
                self._report(layout.GARBLED)

    def _handle_error(self, call: str, error: Exception) -> BusFailure:
        """Classify an exception and report any bus error. Re-raise it if the adapter is disconnected."""
        kind = classify(error)
        if kind != BusFailure.UNKNOWN:
            self._failing_since_s.pop(call, None)
        elif time.monotonic() - self._failing_since_s.setdefault(call, time.monotonic()) > _FAILING_S:
            kind = BusFailure.DISCONNECTED
        if kind == BusFailure.DISCONNECTED:
            raise error
        self._report({BusFailure.BUS_OFF: layout.BUS_OFF, BusFailure.BUS_ERRORS: layout.ERROR_FRAMES}.get(kind))
        return kind

    def _is_bus_off(self) -> bool:
        if self._interface == "pcan":  # its `state` is only the requested state
            return bool(self._bus.status() & _PCAN_BUS_OFF)
        with contextlib.suppress(NotImplementedError):
            return self._bus.state is can.BusState.ERROR
        return False

    def _discard_queue(self) -> None:
        """Flush the adapter's transmit queue, or stale frames would be sent when the bus recovers."""
        if self._interface != "vector":  # Vector flushes by putting a frame on the bus
            with contextlib.suppress(NotImplementedError, can.CanError):
                self._bus.flush_tx_buffer()

    def _report(self, counter: int | None) -> None:
        """Increment a counter, and send the pending counts if the socket has room."""
        if counter == layout.BUS_OFF:
            self._discard_queue()
        with self._counts_lock:
            if counter is not None:
                self._counts[counter] = min(self._counts[counter] + 1, _MAX_COUNT)
            if any(self._counts) and self._try_send(
                _HEADER.pack(layout.NOTICE_WORD, _COUNTS.size, 0) + _COUNTS.pack(*self._counts)
            ):
                self._counts = [0, 0, 0, 0]

    def _try_send(self, record: bytes) -> bool:
        """Send a record to the harness without blocking. Return False if it was dropped, as on a full CAN socket."""
        try:
            self._harness.send(record, socket.MSG_DONTWAIT)
        except (BlockingIOError, ConnectionError):
            return False
        return True


if __name__ == "__main__":
    serve(CanRelay)
