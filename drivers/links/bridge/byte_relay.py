"""The bridge process for a pyserial URL that has no file descriptor."""

import contextlib
import socket

import serial

from twinrig.drivers.links.bridge.relay import READ_TIMEOUT_S, SerialPortConfig, serve

_CHUNK_BYTES = 4096


class ByteRelay:
    def __init__(self, harness: socket.socket, config: SerialPortConfig) -> None:
        self._harness = harness
        self._port = serial.serial_for_url(config["url"], config["baud"], timeout=READ_TIMEOUT_S)
        self.description = str(self._port.port)

    def receive_command(self) -> bytes | None:
        while True:
            # A reset means only that the harness left feedback unread.
            with contextlib.suppress(ConnectionResetError):
                return self._harness.recv(_CHUNK_BYTES) or None

    def write(self, item: bytes) -> None:
        """Write to the port. While this blocks, the socket fills and the tick drops whole frames."""
        self._port.write(item)

    def read(self) -> None:
        if data := self._port.read(1):
            if waiting := self._port.in_waiting:
                data += self._port.read(min(waiting, _CHUNK_BYTES))
            with contextlib.suppress(BlockingIOError, ConnectionError):  # unread data is lost, as in a UART overrun
                self._harness.send(data, socket.MSG_DONTWAIT)

    def close(self) -> None:
        if spy := getattr(self._port, "formatter", None):
            spy.output.flush()
        self._port.close()


if __name__ == "__main__":
    serve(ByteRelay)
