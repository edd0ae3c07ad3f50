"""Compiled helpers that find, remove and insert frames in a queue."""

from twinrig.sdk import Frame, Queue, copy_frame, frame_at


def is_same_message(one: Frame, other: Frame) -> bool:
    """Whether two frames have the same id, axis and frame class."""
    return one.id == other.id and one.axis == other.axis and one.role == other.role


def find_message(queue: Queue, frame: Frame) -> int:
    """Return the index of the first frame that is the same message as `frame`, or -1."""
    for index in range(queue.count):
        if is_same_message(frame_at(queue, index), frame):
            return index
    return -1


def remove_frame(queue: Queue, index: int) -> None:
    queue.count -= 1
    for slot in range(index, queue.count):
        copy_frame(frame_at(queue, slot), frame_at(queue, slot + 1))


def make_room_ahead(queue: Queue, count: int) -> None:
    """Shift every frame back by `count` slots, which must be free. The queue's count does not change."""
    for slot in range(queue.count - 1, -1, -1):
        copy_frame(frame_at(queue, slot + count), frame_at(queue, slot))
