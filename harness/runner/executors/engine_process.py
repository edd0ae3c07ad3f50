"""Starts and ends the process that runs an instance in real time."""

import contextlib
import json
import os
import pickle
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from twinrig.loop.instance import Instance
from twinrig.loop.layout import Header, Trip
from twinrig.runner.executors.engine import Launch
from twinrig.util.errors import Blocked

_START_TIMEOUT_S = 120.0


class EngineProcess:
    def __init__(self, instance: Instance, descriptors: Sequence[int], role: str) -> None:
        """Start the process, which inherits the descriptors. `role` only labels it in a list of processes."""
        self._instance = instance
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "twinrig.runner.executors.engine", role],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[instance.descriptor, *descriptors],
            start_new_session=True,  # out of reach of Ctrl-C, and of signals to the supervisor's group
        )
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        self.pid, self.keep_alive_pipe = self._process.pid, self._stdin.fileno()

    def launch(self, stop_flags: Sequence[int] = (), shutdown: bytes | None = None) -> dict[str, Any]:
        """Start the tick, and return its priority, core, memory lock and thread id. Raises Blocked."""
        instance, fields, tick_code = self._instance, Header.dtype.fields, self._instance.compiled.tick_code
        assert fields and tick_code
        launch = Launch(
            instance.descriptor,
            instance.compiled.size,
            instance.entry_slots(),
            tick_code,
            instance.compiled.natives,
            {name: fields[name][1] for name in ("stop_request", "sequence")},
            {trip.name: int(trip) for trip in Trip},
            os.getpid(),
            list(stop_flags),
            shutdown,
        )
        with contextlib.suppress(BrokenPipeError):
            pickle.dump(launch, self._stdin)
            self._stdin.flush()
        poller = select.poll()
        poller.register(self._stdout, select.POLLIN)
        if poller.poll(1000 * _START_TIMEOUT_S) and (line := self._stdout.readline()):
            reply = dict(json.loads(line))
            if "error" in reply:
                raise Blocked(f"a model could not be loaded: {reply['error']}")
            return reply
        raise Blocked("the real-time process did not start. Its own error, if any, is printed above.")

    def has_ended(self) -> bool:
        """Whether it has exited. It is not reaped, so that its id is not reused while the guard may signal it."""
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return self._process.returncode is not None or os.waitid(os.P_PID, self.pid, flags) is not None

    def kill(self) -> None:
        if self._process.returncode is None:
            os.kill(self.pid, signal.SIGKILL)

    def end(self) -> int:
        """Kill it, and return its exit status, which is minus the signal that killed it."""
        self.kill()
        for pipe in (self._stdin, self._stdout):
            with contextlib.suppress(OSError):
                pipe.close()
        return self._process.wait()
