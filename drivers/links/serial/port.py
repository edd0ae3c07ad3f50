"""Serial links: the base class that opens a path or pyserial URL, and the plain link for a drive's own protocol."""

import contextlib
import math
import os
import socket
import termios
import tty
from collections.abc import Iterator
from importlib.util import find_spec
from pkgutil import iter_modules
from typing import Annotated, Any
from urllib.parse import urlsplit

import serial
from pydantic import Field, field_validator

from twinrig.drivers.links.bridge.process import start_bridge
from twinrig.drivers.links.serial import devices
from twinrig.sdk import (
    Blocked,
    ConfigError,
    EmulatorPort,
    Finding,
    FramingPair,
    Integer,
    Link,
    LinkTiming,
    OpenPort,
    Time,
    suggest,
)

# spy:// has a descriptor too, but would not log traffic that used it directly.
_TERMINAL_SCHEMES = ("", "alt", "hwgrep")
# Data in a socket buffer cannot be discarded, so the buffers are kept small: about 30 ticks of writes.
_SEND_BUFFER_BYTES, _MAX_UNSENT_BYTES = 12288, 1024
_BITS_PER_BYTE = 10.0  # with the start and stop bits
_URL_FIX = "Check `channel`, and that the device or server is available."


class SerialLink(Link):
    usb_latency: Time = Field(
        default=0.001, description="The interval at which an emulated adapter delivers the data that it has received."
    )

    @field_validator("channel")
    @classmethod
    def _check_url(cls, channel: str | None) -> str | None:
        scheme = devices.scheme_of(channel or "")
        if scheme and scheme not in (known := _url_schemes()):
            raise ConfigError(f"starts with {scheme}://, which pyserial does not have. {suggest(scheme, known)}")
        if scheme in devices.NETWORK_SCHEMES and not _has_host_and_port(str(channel).partition("@")[0]):
            raise ConfigError(f"is {channel}. Write {scheme}://HOST:PORT.")
        return channel

    @property
    def emulated_batch_s(self) -> float:
        return self.usb_latency if self.transfer_time else 0.0

    @property
    def device(self) -> str:
        return self.channel or ""

    @property
    def baud(self) -> int:
        raise NotImplementedError

    @property
    def port_name(self) -> str | None:
        return devices.port_name(self.device) or None

    def uart_time_s(self, characters: int) -> float:
        """Return the UART transfer time to an adapter. It is 0 for native USB adapters and ptys, which have no UART."""
        if not os.path.realpath(self.device).startswith(("/dev/ttyUSB", "/dev/ttyS", "/dev/ttyAMA", "/dev/ttyTHS")):
            return 0.0
        return characters * _BITS_PER_BYTE / self.baud

    def close_sequence(self) -> bytes:
        return b""

    def other_users(self) -> list[str]:
        return devices.other_users(self.device)

    def open(self) -> OpenPort:
        scheme = devices.scheme_of(self.device)
        opener = _open_terminal if scheme in _TERMINAL_SCHEMES else _open_socket if scheme == "socket" else _open_bridge
        port = opener(self.device, self.baud)

        def close() -> None:
            with contextlib.suppress(OSError):
                os.write(port.descriptor, self.close_sequence())
            with contextlib.suppress(OSError):
                port.close()

        try:
            if opener is _open_terminal:
                _prepare_terminal(port.descriptor)
            os.write(port.descriptor, self.open_sequence())
        except (OSError, termios.error) as error:
            close()
            raise Blocked(f"{self.device} does not accept data ({error}). Unplug it and plug it in again.") from error
        return OpenPort(port.descriptor, port.source, close)

    def serve(self) -> EmulatorPort:
        master, slave = os.openpty()
        tty.setraw(slave)
        name = os.ttyname(slave)
        os.close(slave)
        os.set_blocking(master, False)
        return EmulatorPort(master, lambda: os.close(master), name)

    def diagnose(self) -> Iterator[Finding]:
        yield from devices.diagnose(self.device)


def _url_schemes() -> list[str]:
    specs = (find_spec(package) for package in serial.protocol_handler_packages)
    folders = [folder for spec in specs if spec for folder in spec.submodule_search_locations or ()]
    return [module.name.removeprefix("protocol_") for module in iter_modules(folders)]


def _has_host_and_port(url: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(urlsplit(url).hostname and urlsplit(url).port)
    return False


def _open_terminal(channel: str, baud: int) -> OpenPort:
    try:
        port = serial.serial_for_url(channel, baud, timeout=0, write_timeout=0)
    except (serial.SerialException, ValueError, OverflowError) as error:
        raise Blocked(devices.describe_open_error(devices.port_name(channel), error)) from error
    os.set_blocking(port.fileno(), False)  # one of alt://'s classes blocks
    return OpenPort(port.fileno(), devices.source_of(str(port.port)), port.close)


def _prepare_terminal(descriptor: int) -> None:
    # With pyserial's VMIN of 0, an empty read returns 0 and looks like an unplugged port.
    settings = termios.tcgetattr(descriptor)
    settings[6][termios.VMIN] = 1
    termios.tcsetattr(descriptor, termios.TCSANOW, settings)
    termios.tcflush(descriptor, termios.TCIFLUSH)  # discard frames from before the run


def _open_socket(url: str, baud: int) -> OpenPort:
    try:
        port: Any = serial.serial_for_url(url, baud, timeout=0, write_timeout=0)
    except serial.SerialException as error:
        raise Blocked(f"{url} cannot be opened ({error.__context__ or error}). {_URL_FIX}") from error
    with socket.socket(fileno=os.dup(port.fileno())) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a command would wait for the previous ACK
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
    return OpenPort(port.fileno(), devices.source_of(url), port.close)


def _open_bridge(url: str, baud: int) -> OpenPort:
    bridge = start_bridge("byte_relay", socket.SOCK_STREAM, url, {"url": url, "baud": baud}, _URL_FIX)
    bridge.end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    return OpenPort(bridge.end.fileno(), devices.source_of(url), bridge.close)


class PlainSerial(SerialLink):
    """A UART or USB serial port, connected directly to the drive."""

    baudrate: Annotated[Integer, Field(gt=0)] = Field(
        default=115200, description="The baud rate, with 8 data bits, no parity and one stop bit."
    )

    carries = "bytes"

    @property
    def baud(self) -> int:
        return self.baudrate

    def ends(self, protocol: FramingPair | None) -> FramingPair:
        assert protocol, "a driver that accepts a serial link has a framing"
        return protocol

    def wire(self) -> LinkTiming:
        return LinkTiming(self.baudrate if self.transfer_time else math.inf, bits_per_byte=_BITS_PER_BYTE)
