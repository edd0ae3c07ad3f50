"""Ring buffers between the tick and Python: the compiled writer's functions, and Python's view."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from twinrig.loop.jit.primitives import address_of, fence
from twinrig.loop.jit.structs import view
from twinrig.loop.layout import RingHeader

RING_BYTES = RingHeader.dtype.itemsize


def item_address(ring: RingHeader, count: int) -> int:
    return address_of(ring) + RING_BYTES + (count & (ring.capacity - 1)) * ring.item_bytes


def claim(ring: RingHeader) -> int:
    """Return the address of the next free item. If the ring is full, count the item as lost and return 0."""
    if ring.written - ring.read < ring.capacity:
        return item_address(ring, ring.written)
    ring.lost += 1
    return 0


def publish(ring: RingHeader) -> None:
    """Make the claimed item visible to the reader."""
    fence()
    ring.written += 1


class Ring:
    """Python's view of a ring buffer in shared memory."""

    def __init__(self, memory: mmap.mmap, offset: int, dtype: np.dtype[Any]) -> None:
        self.header = view(RingHeader, memory, offset)
        self._items: NDArray[Any] = np.ndarray(self.header.capacity, dtype, memory, offset + RING_BYTES)

    @property
    def written(self) -> int:
        return self.header.written

    @property
    def lost(self) -> int:
        return self.header.lost

    def since(self, first: int) -> NDArray[Any]:
        """Return a copy of the items from number `first` on. They must not have been released."""
        return self._items.take(np.arange(first, self.written) % len(self._items), axis=0)

    def unread(self) -> NDArray[Any]:
        return self.since(self.header.read)

    def release(self, count: int) -> None:
        self.header.read += count

    def take(self) -> NDArray[Any]:
        items = self.unread()
        self.release(len(items))
        return items

    def put(self, item: ArrayLike) -> None:
        if self.written - self.header.read >= len(self._items):
            raise BufferError("the request queue is full: the tick is not reading it")
        self._items[self.written % len(self._items)] = item
        self.header.written += 1
