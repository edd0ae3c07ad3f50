"""The host's side of the drive's text channel, through which its configuration is read and set."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from twinrig.drivers.moteus.protocol import TEXT_CHANNEL, TEXT_FROM_DRIVE, TEXT_POLL, TEXT_TO_DRIVE
from twinrig.loop.io.frames import Message
from twinrig.loop.procedure import DeviceError, Procedure, Remember, Send, ask

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?|-?nan", re.ASCII)
_CHUNK_BYTES = 45  # with its header, a frame of 48
_TRIES = 3
_MAX_POLLS = 40
_POLL_PATIENCE_S = 0.25


def text_frame(text: bytes) -> bytes:
    return bytes([TEXT_TO_DRIVE, TEXT_CHANNEL, len(text)]) + text


def poll_frame(most_bytes: int = _CHUNK_BYTES) -> bytes:
    return bytes([TEXT_POLL, TEXT_CHANNEL, most_bytes])


def _same(one: str, other: str) -> bool:
    """To the six digits that the drive prints."""
    first, second = float(one), float(other)
    return math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-6) or (math.isnan(first) and math.isnan(second))


@dataclass(frozen=True)
class Console:
    message: Callable[[bytes, bool], Message]  # from a payload, and whether it wants a reply
    is_reply: Callable[[Message], bool]

    def get(self, name: str) -> Procedure[str]:
        answer = yield from self._exchange(f"conf get {name}")
        if not NUMBER.fullmatch(answer):
            raise DeviceError(f"it answers {answer!r} when asked for {name}. Check the name with `conf enumerate`.")
        return answer

    def set(self, name: str, value: str) -> Procedure[None]:
        answer = yield from self._exchange(f"conf set {name} {value}")
        if answer != "OK":
            raise DeviceError(
                f"it answers {answer!r} when {name} is set to {value}. Check the name with `conf enumerate`."
            )
        if not _same(found := (yield from self.get(name)), value):
            raise DeviceError(f"{name} was set to {value}, but reads {found}. Give a value that it can hold.")

    def change(self, wanted: Mapping[str, str]) -> Procedure[None]:
        for name, value in wanted.items():
            if not _same(found := (yield from self.get(name)), value):
                yield Remember(name, found, (value,))
                yield from self.set(name, value)

    def _exchange(self, command: str) -> Procedure[str]:
        """A lost reply takes its text with it, so all of the exchange is tried again, never one poll."""
        line = f"{command}\n".encode()
        for _ in range(_TRIES):
            if (yield from self._drain()):
                for start in range(0, len(line), _CHUNK_BYTES):
                    yield Send(self.message(text_frame(line[start : start + _CHUNK_BYTES]), False))
                if answer := (yield from self._read_line()):
                    return answer
        raise DeviceError(f"`{command}` goes unanswered on its text channel. Close tview, or cycle the drive's power.")

    def _drain(self) -> Procedure[bool]:
        for _ in range(_MAX_POLLS):
            if not (text := (yield from self._poll())):
                return text is not None
        return False

    def _read_line(self) -> Procedure[str | None]:
        heard = b""
        for _ in range(_MAX_POLLS):
            if (text := (yield from self._poll())) is None:
                return None
            heard = (heard + text).lstrip()
            if b"\n" in heard:
                return heard.splitlines()[0].decode("ascii", "replace").strip()
        return None

    def _poll(self) -> Procedure[bytes | None]:
        answer = yield from ask(self.message(poll_frame(), True), self._is_text, _POLL_PATIENCE_S, tries=1)
        return answer.data[3 : 3 + answer.data[2]] if answer else None

    def _is_text(self, message: Message) -> bool:
        data = message.data
        is_whole = len(data) >= 3 and len(data) >= 3 + data[2]
        return self.is_reply(message) and is_whole and data[:2] == bytes([TEXT_FROM_DRIVE, TEXT_CHANNEL])
