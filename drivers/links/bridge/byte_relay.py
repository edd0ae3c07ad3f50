"""The bridge's process for a pyserial URL that has no descriptor to give."""

import contextlib
import socket
from typing import Any

import serial

from twinrig.drivers.links.bridge.relay import READ_TIMEOUT_S, serve

_CHUNK_BYTES = 4096


class ByteRelay:
    def __init__(self, harness: socket.socket, order: dict[str, Any]) -> None:
        self._harness = harness
        self._port = serial.serial_for_url(order["url"], order["baud"], timeout=READ_TIMEOUT_S)
        self.description = str(self._port.port)

    def take(self) -> bytes | None:
        while True:
            # A reset says only that the harness left feedback unread.
            with contextlib.suppress(ConnectionResetError):
                return self._harness.recv(_CHUNK_BYTES) or None

    def write(self, taken: bytes) -> None:
        """While this waits, the pair fills, and the tick gives up whole frames as it does on any full port."""
        self._port.write(taken)

    def read(self) -> None:
        if data := self._port.read(1):
            if waiting := self._port.in_waiting:
                data += self._port.read(min(waiting, _CHUNK_BYTES))
            with contextlib.suppress(BlockingIOError, ConnectionError):  # as a UART overruns when nobody reads
                self._harness.send(data, socket.MSG_DONTWAIT)

    def close(self) -> None:
        if spy := getattr(self._port, "formatter", None):
            spy.output.flush()
        self._port.close()


if __name__ == "__main__":
    serve(ByteRelay)
