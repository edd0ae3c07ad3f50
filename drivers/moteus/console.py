"""The host end of the moteus diagnostic stream, the text channel that reads and sets its configuration."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from twinrig.drivers.moteus.protocol import TEXT_CHANNEL, TEXT_FROM_DRIVE, TEXT_POLL, TEXT_TO_DRIVE
from twinrig.sdk import DeviceError, Message, Procedure, Remember, Send, ask

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?|-?nan", re.ASCII)
_CHUNK_BYTES = 45  # with its header, a frame of 48
_ATTEMPTS = 3
_MAX_POLLS = 40
_POLL_TIMEOUT_S = 0.25


def text_frame(text: bytes) -> bytes:
    return bytes([TEXT_TO_DRIVE, TEXT_CHANNEL, len(text)]) + text


def poll_frame(max_bytes: int = _CHUNK_BYTES) -> bytes:
    return bytes([TEXT_POLL, TEXT_CHANNEL, max_bytes])


def _is_close(one: str, other: str) -> bool:
    """Whether two numbers agree to the six digits that the drive prints."""
    first, second = float(one), float(other)
    return math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-6) or (math.isnan(first) and math.isnan(second))


@dataclass(frozen=True)
class Console:
    message: Callable[[bytes, bool], Message]  # builds a frame from a payload and a reply-requested flag
    is_reply: Callable[[Message], bool]

    def get(self, name: str) -> Procedure[str]:
        response = yield from self._exchange(f"conf get {name}")
        if not NUMBER.fullmatch(response):
            raise DeviceError(
                f"the drive replied {response!r} to a read of {name}. Check the name with `conf enumerate`."
            )
        return response

    def set(self, name: str, value: str) -> Procedure[None]:
        response = yield from self._exchange(f"conf set {name} {value}")
        if response != "OK":
            raise DeviceError(
                f"the drive replied {response!r} when {name} was set to {value}. Check the name with `conf enumerate`."
            )
        if not _is_close(found := (yield from self.get(name)), value):
            raise DeviceError(f"{name} was set to {value}, but reads {found}. Give a value that the drive can store.")

    def change(self, settings: Mapping[str, str]) -> Procedure[None]:
        """Set the values that differ, and record the old ones so that they can be restored."""
        for name, value in settings.items():
            if not _is_close(found := (yield from self.get(name)), value):
                yield Remember(name, found, (value,))
                yield from self.set(name, value)

    def _exchange(self, command: str) -> Procedure[str]:
        """Send a command and return the reply line. A lost frame's text is not resent, so a retry starts over."""
        line = f"{command}\n".encode()
        for _ in range(_ATTEMPTS):
            if (yield from self._drain()):
                for start in range(0, len(line), _CHUNK_BYTES):
                    yield Send(self.message(text_frame(line[start : start + _CHUNK_BYTES]), False))
                if response := (yield from self._read_line()):
                    return response
        raise DeviceError(f"the drive did not reply to `{command}`. Close tview, or power-cycle the drive.")

    def _drain(self) -> Procedure[bool]:
        for _ in range(_MAX_POLLS):
            if not (text := (yield from self._poll())):
                return text is not None
        return False

    def _read_line(self) -> Procedure[str | None]:
        received = b""
        for _ in range(_MAX_POLLS):
            if (text := (yield from self._poll())) is None:
                return None
            received = (received + text).lstrip()
            if b"\n" in received:
                return received.splitlines()[0].decode("ascii", "replace").strip()
        return None

    def _poll(self) -> Procedure[bytes | None]:
        response = yield from ask(self.message(poll_frame(), True), self._is_text, _POLL_TIMEOUT_S, tries=1)
        return response.data[3 : 3 + response.data[2]] if response else None

    def _is_text(self, message: Message) -> bool:
        data = message.data
        is_complete = len(data) >= 3 and len(data) >= 3 + data[2]
        return self.is_reply(message) and is_complete and data[:2] == bytes([TEXT_FROM_DRIVE, TEXT_CHANNEL])
