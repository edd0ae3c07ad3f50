"""The life of a bridge's process, whatever it carries. It imports little, so that it starts quickly."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

READ_TIMEOUT_S = 0.02
_STUCK_S = 1.0  # a library call that takes this long has hung, and only a new process will get the port back
_WATCH_S = 0.05
_SWITCH_S = 0.0005  # how long one direction may keep the other from the GIL
_NICENESS = -10


class Relay(Protocol):
    description: str

    def take(self) -> Any:
        """Wait for what the harness writes next. None once it has closed its end, and nothing is left."""

    def write(self, taken: Any) -> None:
        """Pass that to the port. Raises if the port is lost."""

    def read(self) -> None:
        """Pass on what the port has within READ_TIMEOUT_S. Raises if the port is lost."""

    def close(self) -> None: ...


class _Pumps:
    """A thread for each direction, since libraries offer only blocking calls."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._ended = threading.Event()
        self._calls_begun_s: dict[str, float] = {}
        self._loss: str | None = None

    def run(self) -> str | None:
        """Returns why the port was lost, if it was."""
        reader, writer = (
            threading.Thread(target=self._repeat, args=(step,), daemon=True) for step in (self._read, self._write)
        )
        reader.start()
        writer.start()
        suspects: set[tuple[str, float]] = set()
        while not self._ended.wait(_WATCH_S):
            late = {call for call in self._calls_begun_s.copy().items() if time.monotonic() - call[1] > _STUCK_S}
            if stuck := late & suspects:  # seen twice, since this whole process may have been paused
                return f"a {stuck.pop()[0]} has not returned for {_STUCK_S:g} s"
            suspects = late
        reader.join(_STUCK_S)
        return self._loss

    def _repeat(self, step: Callable[[], None]) -> None:
        try:
            while not self._ended.is_set():
                step()
        except Exception as error:
            self._loss = self._loss or describe(error)
            self._ended.set()

    def _read(self) -> None:
        self._calls_begun_s["read"] = time.monotonic()
        self._relay.read()

    def _write(self) -> None:
        if (taken := self._relay.take()) is None:
            self._ended.set()
            return
        self._calls_begun_s["write"] = time.monotonic()
        self._relay.write(taken)
        del self._calls_begun_s["write"]


def causes(error: BaseException | None) -> list[BaseException]:
    """Libraries wrap the error that tells what happened."""
    chain = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def describe(error: BaseException) -> str:
    words = ""
    for cause in causes(error):
        if (text := " ".join(str(cause).split()).rstrip(".")) not in words:
            words += f": {text}" if words else text
    return words or type(error).__name__


def serve(open_relay: Callable[[socket.socket, dict[str, Any]], Relay]) -> None:
    """The arguments are those of `start_bridge`. Never returns."""
    port_name, descriptor, answering, order = sys.argv[1:]
    # A service manager signals all of a run's processes at once, and the stop has yet to pass through this one.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError):
        os.nice(_NICENESS)
    sys.setswitchinterval(_SWITCH_S)
    harness = socket.socket(fileno=int(descriptor))
    try:
        relay = open_relay(harness, json.loads(order))
    except Exception as error:
        _answer(int(answering), error=describe(error))
        os._exit(1)
    _answer(int(answering), description=relay.description)
    if loss := _Pumps(relay).run():
        harness.shutdown(socket.SHUT_RDWR)
    signal.setitimer(signal.ITIMER_REAL, _STUCK_S)  # ends this process, should printing or closing hang too
    if loss:
        with contextlib.suppress(OSError):
            print(f"twinrig: {port_name} was lost: {loss}", file=sys.stderr, flush=True)
    with contextlib.suppress(Exception):
        relay.close()
    os._exit(1 if loss else 0)


def _answer(descriptor: int, **answer: str) -> None:
    with contextlib.suppress(OSError), open(descriptor, "w") as pipe:
        print(json.dumps(answer), file=pipe)
