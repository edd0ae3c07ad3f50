"""What set-up code yields. A procedure is a generator: it does no I/O and reads no clock, so the same one works
in virtual time and on a bench, and several can be under way at once."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from twinrig.loop.io.frames import Message

Result = TypeVar("Result")


class DeviceError(Exception):
    """The device is not fit for the run. The message says what was found, and what to do."""


@dataclass(frozen=True)
class Send:
    message: Message


@dataclass(frozen=True)
class Expect:
    """Resumes with the first matching message received from now on, or with None at the time-out."""

    matches: Callable[[Message], bool]
    timeout_s: float


@dataclass(frozen=True)
class Listen:
    """Resumes with every message that was received in that time."""

    duration_s: float


@dataclass(frozen=True)
class Wait:
    duration_s: float


@dataclass(frozen=True)
class Until:
    """Resumes with True once the condition holds, or with False at the time-out."""

    holds: Callable[[], bool]
    timeout_s: float


@dataclass(frozen=True)
class Remember:
    """Yield this before changing a setting. It resumes once the present value is journalled for `restore_setting`."""

    setting: str
    value: str
    written: tuple[str, ...] = ()  # the values that the run may leave; after a crash, only these are undone


Request: TypeAlias = Send | Expect | Listen | Wait | Until | Remember
Procedure: TypeAlias = Generator[Request, Any, Result]


def ask(
    question: Message, matches: Callable[[Message], bool], timeout_s: float = 0.1, tries: int = 3
) -> Procedure[Message | None]:
    for _ in range(tries):
        yield Send(question)
        answer: Message | None = yield Expect(matches, timeout_s)
        if answer is not None:
            return answer
    return None
