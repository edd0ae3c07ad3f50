"""A port that checks for input before it reads."""

import socket

import pytest

from twinrig.loop.io.frames import FrameClass, push_frame
from twinrig.loop.io.stream import MAX_UNREAD_NS, Port, framing, incoming_byte, pack_bytes
from twinrig.loop.layout import Phase
from twinrig.loop.program import Program


def unpack_byte(port, start, frames, now_ns):
    push_frame(frames, now_ns, incoming_byte(port, start), 0, FrameClass.OTHER, 0)
    return 1


BYTES = framing(unpack_byte, pack_bytes)


@pytest.mark.parametrize(
    ("period_ns", "phase", "skipped_ticks"),
    [(100_000, Phase.SETUP, MAX_UNREAD_NS // 100_000 - 1), (1_000_000, Phase.STOPPING, 2), (1_000_000, Phase.SETUP, 0)],
)
def test_input_is_read_at_once_and_an_empty_port_only_periodically(period_ns, phase, skipped_ticks):
    near, far = socket.socketpair()  # only a read detects that its other end has closed
    with near, far:
        near.setblocking(False)
        program = Program(period_ns)
        memory = program.memory(Port, descriptor=near.fileno(), asks_first=1)
        program.add("receive", BYTES.receive, memories=[memory, program.queue(4)])
        instance = program.build()
        port = instance.array(memory, Port.dtype)

        def tick():
            instance.header.phase = phase
            instance.run(1)

        far.send(b"ab")
        tick()
        assert port["received"] == 2
        far.close()
        for _ in range(skipped_ticks):
            tick()
        assert not port["lost_errno"]
        tick()
        assert port["lost_errno"]
