"""Starts and ends the process that runs a machine in real time."""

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
        """It inherits the descriptors under the same numbers. `role` is there to be seen in a list of processes."""
        self._instance = instance
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "twinrig.runner.executors.engine", role],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[instance.descriptor, *descriptors],
            start_new_session=True,  # out of reach of Ctrl-C, and of signals to the supervisor's group
        )
        assert self._process.stdin and self._process.stdout
        self._orders, self._answers = self._process.stdin, self._process.stdout
        self.pid, self.lifeline = self._process.pid, self._orders.fileno()

    def launch(self, stop_flags: Sequence[int] = (), handover: bytes | None = None) -> dict[str, Any]:
        """Start the tick, and return what the kernel granted it, with its thread's id."""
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
            handover,
        )
        with contextlib.suppress(BrokenPipeError):
            pickle.dump(launch, self._orders)
            self._orders.flush()
        answers = select.poll()
        answers.register(self._answers, select.POLLIN)
        if answers.poll(1000 * _START_TIMEOUT_S) and (line := self._answers.readline()):
            answer = dict(json.loads(line))
            if "error" in answer:
                raise Blocked(f"a model could not be loaded: {answer['error']}")
            return answer
        raise Blocked("the real-time process did not start. Its own error, if any, is printed above.")

    def has_ended(self) -> bool:
        """It is left unreaped, so that its process id cannot pass to another while the guard may still use it."""
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return self._process.returncode is not None or os.waitid(os.P_PID, self.pid, flags) is not None

    def kill(self) -> None:
        if self._process.returncode is None:
            os.kill(self.pid, signal.SIGKILL)

    def end(self) -> int:
        """Returns its exit status, which is minus the signal that killed it."""
        self.kill()
        for pipe in (self._orders, self._answers):
            with contextlib.suppress(OSError):
                pipe.close()
        return self._process.wait()
