"""The cost of the bare I/O: one read and one write per tick, which replay a run's bytes to a new emulator."""

import socket
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np

from benchmarks.figures import MeasurementError
from benchmarks.pacing import PERIOD_NS, at_priority
from benchmarks.workbench import emulated_drive
from twinrig.analysis.run import Run
from twinrig.loop.block import block, values_of
from twinrig.loop.clock import monotonic_ns
from twinrig.loop.io.frames import Flag, Message, Queue
from twinrig.loop.io.stream import BUFFER_BYTES, MAX_FRAMES_PER_TICK, Port
from twinrig.loop.jit.primitives import address_of, read, write
from twinrig.loop.jit.structs import Array, Record, Struct
from twinrig.loop.layout import Clock, Values
from twinrig.loop.program import Program
from twinrig.runner.executors import scheduling
from twinrig.schema.rig import Rig, load_rig


class _Replay(Struct):
    """The state of the replay. The bytes to write follow it in memory."""

    incoming: Annotated[Array[int], "u1", BUFFER_BYTES]
    descriptor: int
    tick: int


_REPLAY_BYTES = _Replay.dtype.itemsize
_FRAME_TOLERANCE = 0.1


@block
def read_and_write(
    _i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, state: _Replay, offsets: Values, elapsed_ns: Values
) -> None:
    """Read and write once, and time only that, so that the tick's overhead does not count as I/O."""
    start, end = int(values_of(offsets)[state.tick]), int(values_of(offsets)[state.tick + 1])
    start_ns = monotonic_ns()
    read(state.descriptor, address_of(state), BUFFER_BYTES)
    if end > start:
        write(state.descriptor, address_of(state) + _REPLAY_BYTES + start, end - start)
    values_of(elapsed_ns)[state.tick] = monotonic_ns() - start_ns
    state.tick += 1


def bytes_of_each_tick(run: Run, rig: Rig, ticks: int, period_ns: int = PERIOD_NS) -> list[bytes]:
    """Return the bytes that the run sent in each tick, including set-up, in the link's framing."""
    sent = defaultdict(list)
    for frame in run.frames.to_pylist():
        if frame["direction"] == "command" and frame["fate"] == "delivered":
            flags = sum(flag for flag in Flag if frame[flag.name.lower()])
            sent[round(frame["rig_time"] * 1e9 / period_ns)].append(Message(frame["id"], frame["data"], flags))
    (link,) = rig.links.values()
    ends, program, chunks = link.ends(rig.axes["wheel"].framing()), Program(PERIOD_NS), []
    near, far = socket.socketpair()
    with near, far:
        port = program.memory(Port, descriptor=near.fileno(), framing=ends.host_state)
        queue = program.queue(MAX_FRAMES_PER_TICK)
        program.add("transmit", ends.host.transmit, memories=[port, queue])
        instance = program.build()
        for tick in range(ticks):
            instance.array(queue, Queue.dtype)["count"] = 0
            for message in sent[tick]:
                instance.request_frame(queue, message)
            instance.run(1)
            chunks.append(far.recv(BUFFER_BYTES, socket.MSG_DONTWAIT) if sent[tick] else b"")
    return chunks


def frames_per_tick(run: Run) -> float:
    times = run.frames["time"].to_numpy()
    return float(np.count_nonzero((times >= 0) & (times <= run["time"][-1]))) / run.signals.rows


def bare_io_us(run: Run, rig_file: Path) -> float:
    """Return the median I/O time in the running ticks, with the engine's pacing, priority and core."""
    rig = load_rig(rig_file)
    running = np.round(run["tick.rig_time"] * 1e9 / PERIOD_NS).astype(int)
    first, ticks = int(running[0]), int(running[-1]) + 1
    chunks = bytes_of_each_tick(run, rig, ticks)
    content, program = np.frombuffer(b"".join(chunks), np.uint8), Program(PERIOD_NS)
    state, elapsed_ns = program.memory(_Replay, len(content)), program.values(np.zeros(ticks))
    program.add("bare", read_and_write, memories=[state, program.values(np.cumsum([0, *map(len, chunks)])), elapsed_ns])
    instance = program.build(realtime=1, spin_ns=scheduling.spin_ns(PERIOD_NS))
    instance.array(state, content.dtype, len(content), _REPLAY_BYTES)[:] = content
    instance.link_here()
    (link,) = rig.links.values()
    with emulated_drive(rig_file) as drive, closing(link.model_copy(update={"channel": drive.channel}).open()) as port:
        instance.view(state, _Replay).descriptor = port.descriptor

        def replay() -> float:
            instance.run(first)
            before = drive.frames
            instance.run(ticks - first)
            return (drive.frames - before) / len(running)

        replayed = at_priority(scheduling.ENGINE_PRIORITY, replay)
    if abs(replayed / frames_per_tick(run) - 1) > _FRAME_TOLERANCE:
        raise MeasurementError(
            f"the replay moved {replayed:.2f} frames per tick, but the run moved {frames_per_tick(run):.2f}"
        )
    return float(np.median(instance.array(elapsed_ns, np.dtype("f8"), ticks, Values.dtype.itemsize)[running])) / 1e3
