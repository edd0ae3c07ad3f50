"""Makes SIGTERM and SIGHUP end a run as Ctrl-C does, and keeps any of the three from cutting its stop short."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Terminated(KeyboardInterrupt):
    """pytest ends its session on this, as on Ctrl-C."""


def describe_interruption(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return f"interrupted by {error if isinstance(error, Terminated) else 'SIGINT'}"
    first_line = (str(error).strip().splitlines() or [""])[0]
    return f"interrupted by {type(error).__name__}: {first_line}".rstrip(": ")


def _terminate(number: int, _: Any) -> None:
    raise Terminated(signal.Signals(number).name)


@contextmanager
def _handling(numbers: list[signal.Signals], handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, handler) for number in numbers if signal.getsignal(number) is not None}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def ending_on_signals() -> Any:
    """A signal that the program handles is left alone, and so is SIGHUP under nohup. A shell's background job has
    SIGINT ignored without anyone asking for that, so it is heeded all the same."""
    unhandled = {signal.SIGTERM: signal.SIG_DFL, signal.SIGHUP: signal.SIG_DFL, signal.SIGINT: signal.SIG_IGN}
    return _handling([number for number, how in unhandled.items() if signal.getsignal(number) == how], _terminate)


@contextmanager
def deferring_signals() -> Iterator[None]:
    """The first that arrives is delivered at the end."""
    arrived: list[int] = []
    with _handling(
        [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM], lambda number, _: arrived.append(number)
    ):
        yield
    if arrived:
        signal.raise_signal(arrived[0])
