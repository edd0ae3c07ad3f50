"""Starts and ends a bridge: a process that holds a port which the tick cannot use, and relays it over a socket pair.

The engine and the supervisor both hold the other end of the pair, so the bridge outlives either of them.
"""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from twinrig.util.errors import Blocked

_START_TIMEOUT_S = 60.0
_END_TIMEOUT_S = 3.0


@dataclass(frozen=True)
class Bridge:
    end: socket.socket  # non-blocking
    description: str  # of the port, in its library's words
    close: Callable[[], None]


def start_bridge(module: str, kind: socket.SocketKind, port_name: str, order: dict[str, Any], fix: str) -> Bridge:
    """`module` is the relay to run, and `order` tells it what to open. Raises Blocked, ending with `fix`."""
    near, far = socket.socketpair(type=kind)
    answers, answering = os.pipe()
    with open(answers, "rb") as pipe:
        with far, open(answering, "wb"):
            arguments = [port_name, str(far.fileno()), str(answering), json.dumps(order)]
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.{module}", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # vendors' libraries print, and `--json` owns our stdout
                pass_fds=[far.fileno(), answering],
                start_new_session=True,  # out of reach of Ctrl-C, and of signals to the supervisor's group
            )

        def close(patience_s: float = _END_TIMEOUT_S) -> None:
            with contextlib.suppress(OSError):
                near.shutdown(socket.SHUT_WR)  # a child that a test forked may hold a copy
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(patience_s)
            process.kill()
            process.wait()
            near.close()

        try:
            waiting = select.poll()
            waiting.register(pipe, select.POLLIN)
            line = pipe.readline() if waiting.poll(1000 * _START_TIMEOUT_S) else b""
            answer = json.loads(line) if line else {"error": "its library crashed or hung"}
            if "error" in answer:
                raise Blocked(f"{port_name} cannot be opened ({answer['error']}). {fix}")
        except BaseException:
            close(patience_s=0.0)
            raise
    near.setblocking(False)
    return Bridge(near, answer["description"], close)
