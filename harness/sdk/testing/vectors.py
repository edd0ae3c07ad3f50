"""Checks a driver against bytes from outside it. An emulator that shares its table cannot find a wrong one."""

import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from twinrig.graph.axis.wiring import wire_decoders
from twinrig.graph.link.bus import BusWiring
from twinrig.loop.instance import Instance, Memory
from twinrig.loop.io import transport
from twinrig.loop.io.frames import NO_INDEX, Frame, FrameClass, Message, Queue
from twinrig.loop.io.stream import Port
from twinrig.loop.layout import Phase
from twinrig.loop.program import Program
from twinrig.schema.rig import load_rig

_QUEUE_FRAMES = 64


@dataclass(frozen=True)
class Vector:
    """Frames from the drive's manual, a capture or the vendor's own client, and the values that they stand for.

    A frame is a `Message` on CAN, and the bytes of a whole packet on a serial line. `signals` are those of the axis,
    in SI, after `sent` and then `received`: for example, {"sent.torque": 0.5} or {"velocity": -3.0, "state": 2}.
    """

    source: str
    signals: Mapping[str, float]
    sent: Sequence[Message | bytes] = ()
    received: Sequence[Message | bytes] = ()
    tolerance: float = 1e-3  # in SI, and as a fraction of the value


def _fill(instance: Instance, queue: Memory, messages: Sequence[Message]) -> None:
    instance.array(queue, Queue.dtype)["count"] = len(messages)
    frames = instance.array(queue, Frame.dtype, len(messages), Queue.dtype.itemsize)
    frames["role"], frames["axis"], frames["fault"] = FrameClass.SETPOINT, NO_INDEX, NO_INDEX
    for frame, message in zip(frames, messages, strict=True):
        message.fill(frame)


def check_vector(rig_file: str | os.PathLike[str], vector: Vector) -> None:
    """Assert that the first axis of the rig decodes the vector's frames to its signals."""
    rig = load_rig(rig_file, "lockstep")
    name, axis = next(iter(rig.axes.items()))
    program, ends = Program(period_ns=1_000_000), rig.ends_of(str(axis.link))
    queues = commands, feedback = program.queue(_QUEUE_FRAMES), program.queue(_QUEUE_FRAMES)
    ports = program.memory(Port, framing=ends.device_state), program.memory(Port, framing=ends.host_state)
    if is_serial := rig.links[str(axis.link)].carries == "bytes":
        bus, requests = BusWiring(program, rig, [name], "bus", ports[1], _QUEUE_FRAMES), program.queue(_QUEUE_FRAMES)
        program.add("commands", ends.device.receive, memories=[ports[0], commands])
        program.add("feedback", ends.host.receive, memories=[ports[1], feedback])
        program.add("requests", transport.copy_frames, memories=[commands, requests])
        bus.read(feedback)
        bus.write(requests)  # so that a reply finds its request
    wire_decoders(program, rig, name, commands, feedback)
    instance = program.build(phase=Phase.RUNNING, start_tick=0)
    with ExitStack() as cleanup:
        pairs = [[cleanup.enter_context(end) for end in socket.socketpair()] for _ in ports]
        for port, (near, _) in zip(ports, pairs, strict=True):
            near.setblocking(False)
            instance.view(port, Port).descriptor = near.fileno()
        for side, frames in enumerate((vector.sent, vector.received)):
            for frame in frames:
                assert isinstance(frame, bytes) == is_serial, "give bytes for a serial line, and a Message for CAN"
                _fill(instance, queues[1 - side], [])
                if isinstance(frame, bytes):
                    pairs[side][1].send(frame)
                else:
                    _fill(instance, queues[side], [frame])
                instance.run(1)
    decoded = {signal: instance[f"{name}.{signal}"] for signal in vector.signals}
    assert decoded == pytest.approx(vector.signals, rel=vector.tolerance, abs=vector.tolerance, nan_ok=True), (
        vector.source
    )
