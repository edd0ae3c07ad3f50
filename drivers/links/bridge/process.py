"""Start-up and shutdown of a bridge process, which relays a port over a socket pair.

The engine and the supervisor both hold the other end of the pair, so the bridge survives the loss of either.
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

from twinrig.drivers.links.bridge.relay import CanBusConfig, SerialPortConfig
from twinrig.sdk import Blocked

_START_TIMEOUT_S = 60.0
_END_TIMEOUT_S = 3.0


@dataclass(frozen=True)
class Bridge:
    end: socket.socket  # non-blocking
    description: str  # of the port, as its library gives it
    close: Callable[[], None]


def start_bridge(
    module: str, kind: socket.SocketKind, port_name: str, config: CanBusConfig | SerialPortConfig, fix: str
) -> Bridge:
    """Start the relay in `module` on the port in `config`. If that fails, raise Blocked with `fix` appended."""
    harness_end, bridge_end = socket.socketpair(type=kind)
    status_read, status_write = os.pipe()
    with open(status_read, "rb") as pipe:
        with bridge_end, open(status_write, "wb"):
            arguments = [port_name, str(bridge_end.fileno()), str(status_write), json.dumps(config)]
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.{module}", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # vendor libraries print, which would corrupt `--json` output
                pass_fds=[bridge_end.fileno(), status_write],
                start_new_session=True,  # so that Ctrl-C and signals to the supervisor's group do not reach it
            )

        def close(timeout_s: float = _END_TIMEOUT_S) -> None:
            with contextlib.suppress(OSError):
                harness_end.shutdown(socket.SHUT_WR)  # a child that a test forked may hold a copy
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout_s)
            process.kill()
            process.wait()
            harness_end.close()

        try:
            waiting = select.poll()
            waiting.register(pipe, select.POLLIN)
            line = pipe.readline() if waiting.poll(1000 * _START_TIMEOUT_S) else b""
            status = json.loads(line) if line else {"error": "the adapter's library crashed or hung"}
            if "error" in status:
                raise Blocked(f"{port_name} cannot be opened ({status['error']}). {fix}")
        except BaseException:
            close(timeout_s=0.0)
            raise
    harness_end.setblocking(False)
    return Bridge(harness_end, status["description"], close)
