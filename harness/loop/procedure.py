"""Procedures: set-up code written as generators that yield requests.

A procedure does no I/O and reads no clock. The same code therefore works in virtual time and on a bench, and several
procedures can run concurrently.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from twinrig.loop.io.frames import Message

Result = TypeVar("Result")


class DeviceError(Exception):
    """A device that cannot be used for the run. The message says what was found, and how to fix it."""


@dataclass(frozen=True)
class Send:
    """A request to send a message."""

    message: Message


@dataclass(frozen=True)
class Expect:
    """A request for the next matching message. The procedure resumes with it, or with None after the time-out."""

    matches: Callable[[Message], bool]
    timeout_s: float


@dataclass(frozen=True)
class Listen:
    """A request to collect messages for a time. The procedure resumes with all that were received."""

    duration_s: float


@dataclass(frozen=True)
class Wait:
    """A request to pause."""

    duration_s: float


@dataclass(frozen=True)
class Until:
    """A request to wait for a condition. The procedure resumes with True, or with False after the time-out."""

    condition: Callable[[], bool]
    timeout_s: float


@dataclass(frozen=True)
class Remember:
    """A request to journal a setting's present value for `restore_setting`. Yield it before changing the setting."""

    setting: str
    value: str
    written: tuple[str, ...] = ()  # the values that the run may write; after a crash, only these are undone


Request: TypeAlias = Send | Expect | Listen | Wait | Until | Remember
Procedure: TypeAlias = Generator[Request, Any, Result]


def ask(
    request: Message, matches: Callable[[Message], bool], timeout_s: float = 0.1, tries: int = 3
) -> Procedure[Message | None]:
    """Send a request and return the matching reply, or None if every attempt times out."""
    for _ in range(tries):
        yield Send(request)
        reply: Message | None = yield Expect(matches, timeout_s)
        if reply is not None:
            return reply
    return None
