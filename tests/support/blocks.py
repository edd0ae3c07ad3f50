"""Fixtures that run one compiled block alone, on frames or bytes that a test supplies."""

import socket

import numpy as np

from twinrig.loop.io.frames import NO_INDEX, Frame, Message, Queue
from twinrig.loop.io.stream import Port
from twinrig.loop.program import Program


class BlockBench:
    """A program with a single block.

    `bench.step({"activity": 4}, [message])` sets inputs, fills the block's first queue, runs one tick, and returns the
    contents of its last queue. `bench["velocity"]` reads an output.
    """

    def __init__(self, block, parameters=None, tables=(), period_s=0.001):
        program = Program(round(period_s * 1e9))
        for name in block.reads:
            program.set(f"in.{name}", 0.0)
        tables, memories, self._queues = list(tables), [], []
        for struct in block.memories:
            if struct is Queue:
                self._queues.append(program.queue(256))
                memories.append(self._queues[-1])
            elif struct is Port:
                self._port = program.memory(Port)
                memories.append(self._port)
            else:
                memories.append(program.values(tables.pop(0)))
        program.add("block", block, "in.", "out.", {"axis": 0, **(parameters or {})}, memories)
        self.instance = program.build()

    def __getitem__(self, output):
        return self.instance[f"out.{output}"]

    def __setitem__(self, output, value):
        self.instance[f"out.{output}"] = value

    @property
    def port(self):
        return self.instance.array(self._port, Port.dtype)

    def frames(self, queue=-1):
        """Return a queue's frames as numpy records, which include their classes and axes."""
        count = int(self.instance.array(self._queues[queue], Queue.dtype)["count"])
        return self.instance.array(self._queues[queue], Frame.dtype, count, Queue.dtype.itemsize)

    def step(self, inputs=None, messages=(), role=0):
        for name, value in (inputs or {}).items():
            self.instance[f"in.{name}"] = value
        for number, queue in enumerate(self._queues):
            self.instance.array(queue, Queue.dtype)["count"] = 0 if number else len(messages)
        if messages:
            frames = self.frames(0)
            frames[:] = np.zeros((), Frame.dtype)
            frames["axis"] = frames["fault"] = NO_INDEX
            frames["role"] = role
            for frame, message in zip(frames, messages, strict=True):
                message.fill(frame)
        self.instance.run(1)
        assert not self.instance["run:trip"], "the block raised an exception, for example for an index out of bounds"
        return [Message.from_frame(frame) for frame in self.frames()] if self._queues else []


class FramingBench:
    """One end of a link, on a socket pair whose other end belongs to the test."""

    def __init__(self, framing, state=(0, 0, 0, 0), datagrams=False):
        self.near, self.far = socket.socketpair(type=socket.SOCK_SEQPACKET if datagrams else socket.SOCK_STREAM)
        self.near.setblocking(False)
        self.far.setblocking(False)
        self.receiver, self.transmitter = BlockBench(framing.receive), BlockBench(framing.transmit)
        for end in (self.receiver, self.transmitter):
            end.port["descriptor"], end.port["framing"] = self.near.fileno(), state

    def __del__(self):
        self.near.close()
        self.far.close()

    def receive(self, *chunks):
        """Send one chunk of bytes in each tick, and return the messages that are unpacked."""
        found = []
        for chunk in chunks:
            if chunk:
                self.far.send(chunk)
            found += self.receiver.step()
        return found

    def transmit(self, *messages):
        """Return the bytes that these messages are packed into."""
        self.transmitter.step(messages=messages)
        try:
            return self.far.recv(2**16)
        except BlockingIOError:
            return b""
