"""Finding, removing and inserting frames in a queue, in compiled code."""

from twinrig.loop.io.frames import Frame, Queue, copy_frame, frame_at
from twinrig.loop.jit.primitives import Struct


def same_kind(one: Struct, other: Struct) -> bool:
    return bool(one.id == other.id and one.axis == other.axis and one.role == other.role)


def find_kind(queue: Queue, frame: Frame) -> int:
    """The place of the first frame of that one's kind, or -1."""
    for index in range(queue.count):
        if same_kind(frame_at(queue, index), frame):
            return index
    return -1


def remove_frame(queue: Queue, index: int) -> None:
    queue.count -= 1
    for place in range(index, queue.count):
        copy_frame(frame_at(queue, place), frame_at(queue, place + 1))


def make_room_ahead(queue: Queue, count: int) -> None:
    """Move every frame back by `count` places, which the queue must have free, without changing its count."""
    for place in range(queue.count - 1, -1, -1):
        copy_frame(frame_at(queue, place + count), frame_at(queue, place))
