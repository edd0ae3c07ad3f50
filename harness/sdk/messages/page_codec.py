"""Packs and unpacks pages in plain Python, for set-up code. It runs the same functions as the tick."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from twinrig.loop.io.frames import Message
from twinrig.loop.jit.structs import view
from twinrig.loop.layout import Values
from twinrig.sdk.messages import packing
from twinrig.sdk.messages.pages import MuxedMessage, as_tables


def _as_values(table: NDArray[np.float64]) -> Values:
    values = view(Values, bytearray(Values.dtype.itemsize) + table.tobytes())
    values.count = table.size
    return values


class PageCodec:
    """One page. `counts` has the next counter value for each id, and is shared by the pages of a protocol."""

    def __init__(self, page: MuxedMessage, counts: Counter[int] | None = None) -> None:
        self.page, self._counts = page, Counter[int]() if counts is None else counts
        self._pages, self._fields = map(_as_values, as_tables([page]))
        self.row = packing.page_at(self._pages, 0)
        self._slot_count = 1 + max((int(row["slot"]) for row in page.fields), default=0)

    def encode(self, slots: Mapping[int, float]) -> Message:
        """Return a frame with these slots, and 0 in the others."""
        frame, values = self.page.blank.as_frame(), [slots.get(slot, 0.0) for slot in range(self._slot_count)]
        packing.pack(frame, self.row, self._fields, values, self._counts[frame.id])
        self._counts[self.page.blank.id] += 1
        return Message.copy_of(frame)

    def matches(self, message: Message) -> bool:
        """Whether the message is an intact frame of this page."""
        if not self.page.ids.matches(message) or len(message.data) < self.row.length:
            return False
        frame = message.as_frame()
        is_intact = packing.matches_id(frame, self.row) and packing.passes_checksum(frame, self.row)
        return is_intact and packing.matches_page(frame, self.row, self._fields)

    def decode(self, message: Message) -> Sequence[float]:
        """Return the slots of a message that `matches`."""
        slots = [0.0] * self._slot_count
        packing.unpack(message.as_frame(), self.row, self._fields, slots)
        return slots
