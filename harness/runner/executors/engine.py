"""The process that runs a tick in real time: a run's engine, or an emulator.

It imports as little as it can, so that it starts quickly, locks little memory, and has little that can fail.
"""

import ctypes
import json
import mmap
import os
import pickle
import signal
import sys
import threading
import time
from dataclasses import dataclass, field

from twinrig.loop.jit import loader
from twinrig.loop.natives import Native, NativeError, load_natives
from twinrig.runner.executors import scheduling
from twinrig.util.locks import is_locked

_POLL_S = 0.005
_STALLED_S = 1.0
_FOREVER = 2**62


@dataclass(frozen=True)
class Launch:
    """The launch parameters, which the process reads from its standard input."""

    descriptor: int
    size: int
    slots: list[tuple[int, loader.ObjectCode]]
    tick_code: loader.ObjectCode
    natives: list[tuple[int, Native]]
    offsets: dict[str, int]  # of the header's fields
    trips: dict[str, int]
    supervisor_pid: int
    stop_flags: list[int] = field(default_factory=list)
    shutdown: bytes | None = None  # a pickled `Shutdown`, for if the supervisor dies; an emulator has none


def main() -> None:
    try:
        launch: Launch = pickle.load(sys.stdin.buffer)
    except EOFError:  # the run was cancelled before its launch
        return
    replies = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # foreign code may print
    memory = mmap.mmap(launch.descriptor, launch.size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    loader.load_all([launch.tick_code, *(code for _, code in launch.slots)])
    for offset, code in launch.slots:
        ctypes.c_int64.from_buffer(memory, offset).value = loader.load(code)
    header = {name: ctypes.c_int64.from_buffer(memory, offset) for name, offset in launch.offsets.items()}

    def request_stop(cause: str) -> None:
        header["stop_request"].value = header["stop_request"].value or launch.trips[cause]

    if launch.shutdown:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: request_stop("SIGNAL"))
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    try:
        load_natives(address, launch.natives)
    except NativeError as error:
        os.write(replies, json.dumps({"error": str(error)}).encode() + b"\n")
        return
    tick_thread = threading.Thread(target=_tick, args=(launch, address, replies), daemon=True)
    tick_thread.start()
    if launch.shutdown is None:
        sys.stdin.buffer.read()  # the engine holds this pipe too, so an emulator outlasts both
        return
    while os.getppid() == launch.supervisor_pid:  # the supervisor ends this process once the run is closed
        if any(map(is_locked, launch.stop_flags)):
            request_stop("OPERATOR")
        time.sleep(_POLL_S)

    def await_tick() -> None:
        sequence = -1
        while tick_thread.is_alive() and sequence != header["sequence"].value:
            sequence = header["sequence"].value
            tick_thread.join(_STALLED_S)

    pickle.loads(launch.shutdown).close_orphaned_run(launch.descriptor, await_tick)


def _tick(launch: Launch, address: int, replies: int) -> None:
    entry, is_engine = loader.load(launch.tick_code), launch.shutdown is not None
    has_priority = scheduling.take_priority(scheduling.ENGINE_PRIORITY if is_engine else scheduling.EMULATOR_PRIORITY)
    granted = {
        "realtime_priority": has_priority,
        # Without priority, a pinned thread would only lose its chance to move to an idle core.
        "core": scheduling.pin(last_core=is_engine) if has_priority else None,
        "locked_memory": scheduling.lock_memory(),
        "thread": threading.get_native_id(),
    }
    os.write(replies, json.dumps(granted).encode() + b"\n")
    loader.call(entry, address, _FOREVER)


if __name__ == "__main__":
    main()
    os._exit(0)  # an orderly exit would unmap the memory under the tick
