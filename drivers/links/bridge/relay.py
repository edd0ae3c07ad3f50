"""The main loop of a bridge process, for CAN and serial ports. It has few imports, so that it starts quickly."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, TypedDict, TypeVar

READ_TIMEOUT_S = 0.02
_STUCK_S = 1.0  # a library call that takes this long has hung, and only a new process can recover the port
_WATCH_S = 0.05
_SWITCH_S = 0.0005  # how long one thread may hold the GIL while the other waits
_NICENESS = -10


_Item = TypeVar("_Item")
_Config = TypeVar("_Config")


class SerialPortConfig(TypedDict):
    url: str
    baud: int


class CanBusConfig(TypedDict):
    interface: str
    channel: str | int
    options: dict[str, Any]  # keyword arguments of `can.Bus`
    stale_s: float
    send_timeout_s: float


class Relay(Protocol[_Item]):
    description: str

    def receive_command(self) -> _Item | None:
        """Wait for the next item from the harness. Return None once it has closed its end and all is read."""

    def write(self, item: _Item) -> None:
        """Write an item to the port. Raise if the port is lost."""

    def read(self) -> None:
        """Forward to the harness whatever the port receives within READ_TIMEOUT_S. Raise if the port is lost."""

    def close(self) -> None: ...


class _RelayThreads:
    """One thread for each direction, since the libraries offer only blocking calls."""

    def __init__(self, relay: Relay[_Item]) -> None:
        self._relay = relay
        self._ended = threading.Event()
        self._call_start_s: dict[str, float] = {}
        self._loss_reason: str | None = None

    def run(self) -> str | None:
        """Relay until either side closes. Return the reason if the port was lost."""
        reader, writer = (
            threading.Thread(target=self._repeat, args=(step,), daemon=True) for step in (self._read, self._write)
        )
        reader.start()
        writer.start()
        previously_late: set[tuple[str, float]] = set()
        while not self._ended.wait(_WATCH_S):
            late = {call for call in self._call_start_s.copy().items() if time.monotonic() - call[1] > _STUCK_S}
            if stuck := late & previously_late:  # must be seen twice, since the whole process may have been paused
                return f"a {stuck.pop()[0]} has not returned for {_STUCK_S:g} s"
            previously_late = late
        reader.join(_STUCK_S)
        return self._loss_reason

    def _repeat(self, step: Callable[[], None]) -> None:
        try:
            while not self._ended.is_set():
                step()
        except Exception as error:
            self._loss_reason = self._loss_reason or describe(error)
            self._ended.set()

    def _read(self) -> None:
        self._call_start_s["read"] = time.monotonic()
        self._relay.read()

    def _write(self) -> None:
        if (item := self._relay.receive_command()) is None:
            self._ended.set()
            return
        self._call_start_s["write"] = time.monotonic()
        self._relay.write(item)
        del self._call_start_s["write"]


def causes(error: BaseException | None) -> list[BaseException]:
    """Return an exception and its chain of causes. Libraries often wrap the informative one."""
    chain = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def describe(error: BaseException) -> str:
    message = ""
    for cause in causes(error):
        if (text := " ".join(str(cause).split()).rstrip(".")) not in message:
            message += f": {text}" if message else text
    return message or type(error).__name__


def serve(open_relay: Callable[[socket.socket, _Config], Relay[_Item]]) -> None:
    """Run a bridge with the command-line arguments that `start_bridge` passes. Never returns."""
    port_name, descriptor, status_write, config = sys.argv[1:]
    # A service manager signals all of a run's processes at once, but the stop frames must still pass through this one.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError):
        os.nice(_NICENESS)
    sys.setswitchinterval(_SWITCH_S)
    harness = socket.socket(fileno=int(descriptor))
    try:
        relay = open_relay(harness, json.loads(config))
    except Exception as error:
        _send_status(int(status_write), error=describe(error))
        os._exit(1)
    _send_status(int(status_write), description=relay.description)
    if loss_reason := _RelayThreads(relay).run():
        harness.shutdown(socket.SHUT_RDWR)
    signal.setitimer(signal.ITIMER_REAL, _STUCK_S)  # kills this process if printing or closing also hangs
    if loss_reason:
        with contextlib.suppress(OSError):
            print(f"twinrig: {port_name} was lost: {loss_reason}", file=sys.stderr, flush=True)
    with contextlib.suppress(Exception):
        relay.close()
    os._exit(1 if loss_reason else 0)


def _send_status(descriptor: int, **status: str) -> None:
    with contextlib.suppress(OSError), open(descriptor, "w") as pipe:
        print(json.dumps(status), file=pipe)
