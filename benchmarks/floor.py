"""The cost of the bare I/O: one read and one write in each tick, replaying the bytes of a run to a new emulator."""

import socket
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np

from benchmarks.figures import Unmeasured
from benchmarks.pacing import PERIOD_NS, at_priority
from benchmarks.workbench import far_end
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


class _Script(Struct):
    """The bytes to write follow it."""

    incoming: Annotated[Array[int], "u1", BUFFER_BYTES]
    descriptor: int
    tick: int


_SCRIPT_BYTES = _Script.dtype.itemsize
_FRAME_TOLERANCE = 0.1


@block
def read_and_write(
    _i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, script: _Script, offsets: Values, took_ns: Values
) -> None:
    """It times itself, so that none of the tick's own work counts as I/O."""
    start, end = int(values_of(offsets)[script.tick]), int(values_of(offsets)[script.tick + 1])
    began_ns = monotonic_ns()
    read(script.descriptor, address_of(script), BUFFER_BYTES)
    if end > start:
        write(script.descriptor, address_of(script) + _SCRIPT_BYTES + start, end - start)
    values_of(took_ns)[script.tick] = monotonic_ns() - began_ns
    script.tick += 1


def _bytes_of_each_tick(run: Run, rig: Rig, ticks: int) -> list[bytes]:
    """From the start of set-up, packed by the link's own framing."""
    sent = defaultdict(list)
    for frame in run.frames.to_pylist():
        if frame["direction"] == "command" and frame["fate"] == "delivered":
            flags = sum(flag for flag in Flag if frame[flag.name.lower()])
            sent[round(frame["rig_time"] * 1e9 / PERIOD_NS)].append(Message(frame["id"], frame["data"], flags))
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
    """The median over the run's running ticks, with the engine's pacing, priority and core."""
    rig = load_rig(rig_file)
    running = np.round(run["tick.rig_time"] * 1e9 / PERIOD_NS).astype(int)
    first, ticks = int(running[0]), int(running[-1]) + 1
    chunks = _bytes_of_each_tick(run, rig, ticks)
    content, program = np.frombuffer(b"".join(chunks), np.uint8), Program(PERIOD_NS)
    script, took_ns = program.memory(_Script, len(content)), program.values(np.zeros(ticks))
    program.add("bare", read_and_write, memories=[script, program.values(np.cumsum([0, *map(len, chunks)])), took_ns])
    instance = program.build(realtime=1, spin_ns=scheduling.spin_ns(PERIOD_NS))
    instance.array(script, content.dtype, len(content), _SCRIPT_BYTES)[:] = content
    instance.link_here()
    (link,) = rig.links.values()
    with far_end(rig_file) as far, closing(link.model_copy(update={"channel": far.channel}).open()) as port:
        instance.view(script, _Script).descriptor = port.descriptor

        def replay() -> float:
            instance.run(first)
            before = far.frames
            instance.run(ticks - first)
            return (far.frames - before) / len(running)

        replayed = at_priority(scheduling.ENGINE_PRIORITY, replay)
    if abs(replayed / frames_per_tick(run) - 1) > _FRAME_TOLERANCE:
        raise Unmeasured(f"the replay moved {replayed:.2f} frames a tick, and the run {frames_per_tick(run):.2f}")
    return float(np.median(instance.array(took_ns, np.dtype("f8"), ticks, Values.dtype.itemsize)[running])) / 1e3
