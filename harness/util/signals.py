"""Handling of POSIX signals: SIGTERM and SIGHUP end a run as Ctrl-C does, and no signal interrupts a stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType


class Terminated(KeyboardInterrupt):
    """A termination signal. It is a KeyboardInterrupt so that pytest ends its session, as on Ctrl-C."""


def describe_interruption(error: BaseException) -> str:
    """Return a one-line reason, such as "interrupted by SIGTERM"."""
    if isinstance(error, KeyboardInterrupt):
        return f"interrupted by {error if isinstance(error, Terminated) else 'SIGINT'}"
    first_line = (str(error).strip().splitlines() or [""])[0]
    return f"interrupted by {type(error).__name__}: {first_line}".rstrip(": ")


def _terminate(number: int, _frame: FrameType | None) -> None:
    raise Terminated(signal.Signals(number).name)


@contextmanager
def _handling(numbers: list[signal.Signals], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install a handler for the duration of the block. Only the main thread can, so elsewhere this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, handler) for number in numbers if signal.getsignal(number) is not None}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def terminate_on_signals() -> AbstractContextManager[None]:
    """Raise `Terminated` on SIGTERM and SIGHUP within the block.

    A signal that the program already handles is left alone, and so is SIGHUP under nohup. A shell starts its
    background jobs with SIGINT ignored, which the user did not ask for, so an ignored SIGINT is handled too.
    """
    unhandled = {signal.SIGTERM: signal.SIG_DFL, signal.SIGHUP: signal.SIG_DFL, signal.SIGINT: signal.SIG_IGN}
    return _handling([number for number, action in unhandled.items() if signal.getsignal(number) == action], _terminate)


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Hold back signals within the block, and deliver the first of them at its end."""
    received: list[int] = []
    with _handling(
        [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM], lambda number, _: received.append(number)
    ):
        yield
    if received:
        signal.raise_signal(received[0])
