"""Rings between the tick and Python: the compiled writer's half, and Python's view."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.loop.jit.primitives import address_of, fence
from twinrig.loop.jit.structs import view
from twinrig.loop.layout import RingHeader

RING_BYTES = RingHeader.dtype.itemsize


def item_address(ring: RingHeader, count: int) -> int:
    address: int = address_of(ring) + RING_BYTES + (count & (ring.capacity - 1)) * ring.item_bytes
    return address


def claim(ring: RingHeader) -> int:
    """The address of the next free item, or 0 if the reader has fallen a whole ring behind."""
    if ring.written - ring.read < ring.capacity:
        return item_address(ring, ring.written)
    ring.lost += 1
    return 0


def publish(ring: RingHeader) -> None:
    fence()
    ring.written += 1


class Ring:
    def __init__(self, memory: Any, offset: int, dtype: np.dtype[Any]) -> None:
        self.header = view(RingHeader, memory, offset)
        self._items: NDArray[Any] = np.ndarray(self.header.capacity, dtype, memory, offset + RING_BYTES)

    @property
    def written(self) -> int:
        return self.header.written

    @property
    def lost(self) -> int:
        return self.header.lost

    def since(self, first: int) -> NDArray[Any]:
        """A copy of the items from number `first` on, none of which may have been released."""
        return self._items.take(np.arange(first, self.written) % len(self._items), axis=0)

    def unread(self) -> NDArray[Any]:
        return self.since(self.header.read)

    def release(self, count: int) -> None:
        self.header.read += count

    def take(self) -> NDArray[Any]:
        items = self.unread()
        self.release(len(items))
        return items

    def put(self, item: Any) -> None:
        if self.written - self.header.read >= len(self._items):
            raise BufferError("the tick is not taking orders")
        self._items[self.written % len(self._items)] = item
        self.header.written += 1
