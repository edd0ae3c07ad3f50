"""Helpers for the link tests."""

import random
from pathlib import Path

import can

from support.blocks import FramingBench
from support.waiting import wait_for
from twinrig.loop.io.frames import Flag, Message

LINK_TIMEOUT_S = 20
FD_LENGTHS = (*range(9), 12, 16, 20, 24, 32, 48, 64)
KINDS = (0, Flag.REMOTE, Flag.FD, Flag.FD | Flag.BIT_RATE_SWITCH)


def random_frames(count, seed=0):
    draws = random.Random(seed)
    frames = []
    for _ in range(count):
        flags = draws.choice(KINDS) | draws.choice((0, Flag.EXTENDED))
        length = 0 if flags & Flag.REMOTE else draws.choice(FD_LENGTHS if flags & Flag.FD else range(9))
        frame_id = draws.getrandbits(29 if flags & Flag.EXTENDED else 11)
        frames.append(Message(frame_id, draws.randbytes(length), int(flags)))
    return frames


def to_python_can(frame):
    return can.Message(
        arbitration_id=frame.id,
        data=frame.data,
        is_extended_id=bool(frame.flags & Flag.EXTENDED),
        is_remote_frame=bool(frame.flags & Flag.REMOTE),
        is_fd=bool(frame.flags & Flag.FD),
        bitrate_switch=bool(frame.flags & Flag.BIT_RATE_SWITCH),
    )


def from_python_can(message):
    kinds = (message.is_extended_id, message.is_remote_frame, message.is_fd, message.bitrate_switch)
    flags = sum(flag for flag, is_set in zip(Flag, kinds, strict=True) if is_set)
    return Message(message.arbitration_id, bytes(message.data), flags)


def write_can_log(path, messages):
    with can.Logger(path) as logger:
        for message in messages:
            logger.on_message_received(message)
    return path


def bridges_of(port_name):
    """Return the process ids of the running bridges that have this port open."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            words = (process / "cmdline").read_text(errors="replace").split("\0")
        except OSError:
            continue
        if words[4:5] == [port_name] and words[3].endswith("_relay"):
            found.append(int(process.name))
    return found


class Host:
    """The tick's receive and transmit blocks, on an open port."""

    def __init__(self, framing, port):
        self.port, self._bench, self._arrived = port, FramingBench(framing), []
        self._bench.receiver.port["descriptor"] = self._bench.transmitter.port["descriptor"] = port.descriptor

    def send(self, *frames):
        self._bench.transmitter.step(messages=frames)

    def __getitem__(self, counter):
        self._arrived += self._bench.receiver.step()
        return int(self._bench.receiver.port[counter] + self._bench.transmitter.port[counter])

    def receive(self, count=1):
        wait_for(lambda: self["received"] and len(self._arrived) >= count, "the frames have arrived", LINK_TIMEOUT_S)
        arrived, self._arrived = self._arrived, []
        return arrived
