"""The CAN ids that a protocol uses. No other message on the same bus may use them."""

from collections.abc import Sequence
from typing import NamedTuple

from twinrig.loop.io.frames import Flag, Message

ALL_ID_BITS = 2**29 - 1


class IdFilter(NamedTuple):
    """An acceptance filter. It matches the ids that equal `value` in the bits of `mask`."""

    mask: int
    value: int
    extended: int = -1  # 1 or 0, or -1 for either

    @classmethod
    def of(cls, message: Message) -> "IdFilter":
        return cls(ALL_ID_BITS, message.id, message.flags & Flag.EXTENDED)

    def matches(self, message: Message) -> bool:
        return not (message.id ^ self.value) & self.mask and self.extended in (-1, message.flags & Flag.EXTENDED)


class IdClaim(NamedTuple):
    own: Sequence[IdFilter]  # to and from this device
    shared: Sequence[IdFilter] = ()  # with others of its kind, such as a broadcast

    def matches(self, message: Message) -> bool:
        return any(ids.matches(message) for ids in (*self.own, *self.shared))
