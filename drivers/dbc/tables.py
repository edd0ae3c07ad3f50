"""The tables that `packing` works from, with a page for each form that a message takes."""

from collections.abc import Set
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from twinrig.drivers.dbc.catalogue import Row
from twinrig.drivers.dbc.packing import FIELD, PAGE, Kind, has_bit
from twinrig.loop.io.frames import Flag, Message
from twinrig.sdk.link import Link
from twinrig.util.errors import ConfigError

_MAX_MASK_BITS = 52  # that a float holds


@dataclass
class MuxedMessage:
    name: str
    row: Row
    fields: list[Row]
    selection: str = ""  # what tells it from other pages with its id

    @property
    def slots(self) -> set[int]:
        return {int(row["slot"]) for row in self.fields if row["kind"] not in (Kind.FILL, Kind.MATCH)}

    def is_sent_in(self, mode: int) -> bool:
        return has_bit(self.row.get("modes", 0), mode)

    @property
    def blank(self) -> Message:
        return Message(int(self.row["id"]), bytes(int(self.row["length"])), int(self.row["flags"]))


def bit_mask(bits: Set[int]) -> int:
    return sum(1 << bit for bit in bits if bit < _MAX_MASK_BITS)


def as_tables(pages: list[MuxedMessage]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    page_rows: list[Row] = []
    field_rows: list[Row] = []
    for page in pages:
        span = {"first_field": len(field_rows), "end_field": len(field_rows) + len(page.fields)}
        page_rows.append(page.row | span | {"carries": bit_mask(page.slots)})
        field_rows += page.fields
    return _as_table(page_rows, PAGE), _as_table(field_rows, FIELD)


def _as_table(rows: list[Row], dtype: np.dtype[np.void]) -> NDArray[np.float64]:
    return np.array([[row.get(name, 0) for name in dtype.names or ()] for row in rows], np.float64)


def check_frames_fit(pages: list[MuxedMessage], link: Link) -> None:
    for page in pages:
        if page.blank.flags & Flag.FD and not link.carries_fd:
            raise ConfigError(f"carries no CAN FD, which the message {page.name} needs. Use a link that does.", "link")
