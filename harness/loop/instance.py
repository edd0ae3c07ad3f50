"""A built program in memory, which can be shared with another process, and Python's access to it."""

import ctypes
import mmap
import os
import time
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from twinrig.loop.io.frames import NO_INDEX, Frame, FrameClass, HostRequest, Message, Queue
from twinrig.loop.jit import loader, structs
from twinrig.loop.jit.loader import ObjectCode
from twinrig.loop.jit.structs import StructType
from twinrig.loop.layout import SAMPLE_COLUMNS, SUPERVISOR_MUTEX_OFFSET, Header, Phase, Step, Trip
from twinrig.loop.natives import Native, load_natives
from twinrig.loop.rings import Ring
from twinrig.loop.tick import run_ticks

TICK = "loop.tick"
_SNAPSHOT_TRIES = 100


@dataclass(frozen=True)
class Memory:
    """The location of a struct in an instance's memory."""

    offset: int
    stride: int  # bytes between the copies of two lanes; 0 if all lanes share one copy


@dataclass(frozen=True)
class CompiledProgram:
    """A program's code and layout: what another process needs, besides the shared memory, to run it."""

    size: int
    rows: dict[str, int]
    columns: dict[str, str]  # the columns of a recorded row, with their units
    step_labels: list[str]
    step_code: list[ObjectCode | None]
    tick_code: ObjectCode | None  # None if the blocks are interpreted
    natives: list[tuple[int, Native]]
    queues: list[Memory]


class Instance:
    """A running or runnable program: its header, signal table and ring buffers, in one block of shared memory."""

    def __init__(self, compiled: CompiledProgram, descriptor: int) -> None:
        """Map memory that is already initialised, and take ownership of its descriptor."""
        self.compiled, self.descriptor = compiled, descriptor
        weakref.finalize(self, os.close, descriptor)
        self._memory = mmap.mmap(descriptor, compiled.size)
        self.header = structs.view(Header, self._memory)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        shape = (len(compiled.rows), self.header.lanes)
        self.table: NDArray[np.float64] = np.ndarray(shape, np.float64, self._memory, self.header.table)
        row = np.dtype((np.float64, (len(compiled.columns),)))
        self.rows = Ring(self._memory, self.header.rows, row)
        self.frames = Ring(self._memory, self.header.frames, Frame.dtype)
        self.samples = Ring(self._memory, self.header.samples, np.dtype((np.float64, (len(SAMPLE_COLUMNS),))))
        self._requests = Ring(self._memory, self.header.requests, HostRequest.dtype)
        self._tick_entry = 0

    @classmethod
    def create(cls, compiled: CompiledProgram, contents: list[tuple[int, bytes]]) -> "Instance":
        descriptor = os.memfd_create("twinrig")
        os.ftruncate(descriptor, compiled.size)
        for offset, content in contents:
            os.pwrite(descriptor, content, offset)
        instance = cls(compiled, descriptor)
        for offset in (0, SUPERVISOR_MUTEX_OFFSET):
            _make_robust_mutex(instance.address + offset)
        return instance

    @property
    def phase(self) -> Phase:
        return Phase(self.header.phase)

    @property
    def period_s(self) -> float:
        return self.header.period_ns / 1e9

    @property
    def now_s(self) -> float:
        """The time on the rig's clock, which counts from the first tick."""
        return max(self.header.tick - 1, 0) * self.header.period_ns / 1e9

    @property
    def time_s(self) -> float | None:
        """The time since the first running tick, or None before it. It stops advancing when the run ends."""
        start_tick = self.header.start_tick
        if start_tick < 0:
            return None
        last_tick = self.header.tick - 1 if self.phase == Phase.RUNNING else self.header.end_tick
        return max(last_tick - start_tick, 0) * self.header.period_ns / 1e9

    def __getitem__(self, row: str) -> float:
        return float(self.table[self.compiled.rows[row], 0])

    def __setitem__(self, row: str, value: ArrayLike) -> None:
        """Write a row directly. While the tick is running, use `request_value` for any row that the tick writes."""
        self.table[self.compiled.rows[row]] = value

    def snapshot(self) -> NDArray[np.float64]:
        """Return a consistent copy of the first lane. If the engine died during a tick, it may be inconsistent."""
        for _ in range(_SNAPSHOT_TRIES):
            before = self.header.sequence
            values = self.table[:, 0].copy()
            if before % 2 == 0 and before == self.header.sequence:
                break
            time.sleep(20e-6)
        return values

    def save(self) -> bytes:
        return self._memory[:]

    def restore(self, saved: bytes) -> None:
        """Restore the memory from `save`. The tick must not be running."""
        self._memory[:] = saved

    def view(self, memory: Memory, struct: type[StructType]) -> StructType:
        """Return a memory's struct, in the first lane."""
        return structs.view(struct, self._memory, memory.offset)

    def array(self, memory: Memory, dtype: DTypeLike, shape: int | tuple[()] = (), skip_bytes: int = 0) -> NDArray[Any]:
        """Return part of a memory as a writable numpy array, such as the frames after a queue's header."""
        return np.ndarray(shape, dtype, self._memory, memory.offset + skip_bytes)

    @property
    def queue_overflow(self) -> int:
        """The number of frames that did not fit into the tick's own queues."""
        return sum(self.view(queue, Queue).overflow for queue in self.compiled.queues)

    @property
    def has_pending_requests(self) -> bool:
        return self._requests.written > self._requests.header.read

    def request_value(self, row: str, value: float) -> None:
        """Ask the tick to write a row at the start of its next pass."""
        request = np.zeros((), HostRequest.dtype)
        request["row"], request["value"] = self.compiled.rows[row] * self.table.shape[1], value
        self._requests.put(request)

    def request_frame(self, queue: Memory, message: Message, axis: int = NO_INDEX) -> None:
        """Ask the tick to add a set-up frame to a queue at the start of its next pass."""
        request = np.zeros((), HostRequest.dtype)
        request["queue"] = queue.offset
        frame = request["frame"]
        frame["role"], frame["axis"], frame["fault"] = FrameClass.SETUP, axis, NO_INDEX
        message.fill(frame)
        self._requests.put(request)

    def request_stop(self, cause: Trip = Trip.REQUESTED) -> None:
        if not self.header.stop_request:
            self.header.stop_request = cause

    def entry_slots(self) -> list[tuple[int, ObjectCode]]:
        """Return each step's code, and the offset at which the process that runs the tick must store its address."""
        first = self.header.steps
        return [
            (first + index * Step.dtype.itemsize, code) for index, code in enumerate(self.compiled.step_code) if code
        ]

    def link_here(self) -> int:
        """Load the code into this process, and return the tick's address."""
        if self.compiled.tick_code and not self._tick_entry:
            loader.load_all([self.compiled.tick_code, *(code for _, code in self.entry_slots())])
            for offset, code in self.entry_slots():
                ctypes.c_int64.from_address(self.address + offset).value = loader.load(code)
            load_natives(self.address, self.compiled.natives)
            self._tick_entry = loader.load(self.compiled.tick_code)
        return self._tick_entry

    def run(self, ticks: int) -> None:
        if self.phase == Phase.CLOSED:
            return
        if self.compiled.tick_code:
            loader.call(self.link_here(), self.address, ticks)
        else:
            with np.errstate(all="ignore"):  # as in compiled code, integers wrap and NaN arises without a warning
                run_ticks(self.address, ticks)


def _make_robust_mutex(address: int) -> None:
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(16)
    libc.pthread_mutexattr_init(attributes)
    libc.pthread_mutexattr_setpshared(attributes, 1)
    libc.pthread_mutexattr_setrobust(attributes, 1)
    if failure := libc.pthread_mutex_init(ctypes.c_void_p(address), attributes):
        raise OSError(failure, "cannot create a robust mutex")
