"""Reads the streams of a run folder, which are mapped and not copied. One that is cut off ends at its last whole batch.

An hour in real time has 72,000 batches, and Arrow spends hundreds of bytes on each column of each. So batches are
passed through one at a time, and only `Stream.table` holds them all.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from twinrig.evidence.streams import array_values

PIECE_ROWS = 2**15
Block = Sequence[NDArray[np.float64]] | NDArray[np.float64]  # the columns of one batch


def _mapped(path: Path) -> Any:
    """As the file stands now. The mapping needs no descriptor."""
    with contextlib.suppress(OSError, pa.ArrowException), pa.memory_map(str(path)) as source:
        return source.read_buffer()
    return pa.py_buffer(b"")


def _whole_batches(source: Any) -> Iterator[Any]:
    with contextlib.suppress(OSError, pa.ArrowException):
        yield from pa.ipc.open_stream(source)


def whole_part(path: Path) -> tuple[int, int]:
    """The rows in a stream's whole batches, and the bytes up to their end."""
    source, rows, whole_bytes = pa.BufferReader(_mapped(path)), 0, 0
    with contextlib.suppress(OSError, pa.ArrowException):
        reader = pa.ipc.open_stream(source)
        whole_bytes = source.tell()
        for batch in reader:
            rows, whole_bytes = rows + batch.num_rows, source.tell()
    return rows, whole_bytes


class Stream:
    """Batches that can be gone through again and again."""

    def __init__(self, schema: Any, batches: Callable[[], Iterator[Any]], content: Any = None) -> None:
        self.schema, self._batches, self._content = schema, batches, content

    @classmethod
    def open(cls, path: Path, schema: Any) -> "Stream":
        """`schema` stands in where the file is cut off before its own."""
        content = _mapped(path)
        with contextlib.suppress(OSError, pa.ArrowException):
            schema = pa.ipc.open_stream(content).schema
        return cls(schema, lambda: _whole_batches(content), content)

    @classmethod
    def of(cls, table: Any) -> "Stream":
        return cls(table.schema, lambda: iter(table.to_batches()))

    @cached_property
    def rows(self) -> int:
        return sum(batch.num_rows for batch in self._batches())

    @cached_property
    def table(self) -> Any:
        return pa.Table.from_batches(self._batches(), self.schema)

    def pieces(self, columns: Sequence[str] | None = None, rows: int | None = None) -> Iterator[Any]:
        """The first `rows`, as tables of about PIECE_ROWS with one chunk each. With no rows, one empty table."""
        places = [self.schema.names.index(name) for name in columns or self.schema.names]
        schema = pa.schema([self.schema.field(place) for place in places])
        held, held_rows, done = [], 0, 0
        for batch in self._batches():
            if rows is not None and done + batch.num_rows > rows:
                batch = batch.slice(0, rows - done)
            if held_rows >= PIECE_ROWS and batch.num_rows:
                yield pa.Table.from_batches(held, schema).combine_chunks()
                held, held_rows = [], 0
            held.append(batch.select(places) if columns else batch)
            held_rows, done = held_rows + batch.num_rows, done + batch.num_rows
            if done == rows:
                break
        yield pa.Table.from_batches(held, schema).combine_chunks()

    def blocks(self) -> list[Block]:
        """Of a stream whose columns are all floats."""
        content = None if self._content is None else np.frombuffer(self._content, np.uint8)
        return [self._block(batch, content) for batch in self._batches() if batch.num_rows]

    def _block(self, batch: Any, content: NDArray[np.uint8] | None) -> Block:
        """One view does for all the columns where each follows the last, as twinrig writes them."""
        if content is not None:
            shape = (batch.num_columns, batch.num_rows)
            first, last = (batch.column(n).buffers()[1].address - self._content.address for n in (0, shape[0] - 1))
            if last - first == 8 * shape[1] * (shape[0] - 1) and 0 <= first <= len(content) - 8 * shape[0] * shape[1]:
                return np.ndarray(shape, np.float64, content, first)
        return [array_values(column) for column in batch.columns]
