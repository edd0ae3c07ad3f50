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

from twinrig.evidence.streams import column_values

PIECE_ROWS = 2**15
_BATCHES_AT_ONCE = 256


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


class _TableColumns:
    def __init__(self, table: Any) -> None:
        self._table, self.rows = table, int(table.num_rows)

    def column(self, place: int) -> NDArray[np.float64]:
        return column_values(self._table, self._table.field(place).name)

    def row(self, number: int) -> list[float]:
        row = self._table.slice(number, 1)
        return [float(column_values(row, name)[0]) for name in row.column_names]


class _MappedColumns:
    """Straight from a file in which each batch has its columns end to end, as twinrig writes them."""

    def __init__(self, floats: NDArray[np.float64], width: int, batches: list[tuple[int, int]]) -> None:
        """For each batch: where among the floats it begins, and its rows."""
        self._floats, self._width = floats, width
        self._places, self._counts = np.array(batches, np.intp).reshape(-1, 2).T.copy()
        self._firsts, self.rows = np.cumsum(self._counts) - self._counts, int(self._counts.sum())

    def column(self, place: int) -> NDArray[np.float64]:
        values, shifts = np.empty(self.rows), self._places + place * self._counts - self._firsts
        for batch in range(0, len(shifts), _BATCHES_AT_ONCE):
            some, first = slice(batch, batch + _BATCHES_AT_ONCE), self._firsts[batch]
            places = np.repeat(shifts[some], self._counts[some])
            places += np.arange(first, first + len(places))
            values[first : first + len(places)] = self._floats[places]
        return values

    def row(self, number: int) -> list[float]:
        batch = np.searchsorted(self._firsts, number, "right") - 1
        first = self._places[batch] + number - self._firsts[batch]
        return list(self._floats[first :: self._counts[batch]][: self._width].tolist())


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
        held: list[Any] = []
        held_rows = done = 0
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

    def float_columns(self) -> _TableColumns | _MappedColumns:
        """Of a stream that holds nothing else."""
        if self._content is None:
            return _TableColumns(self.table)
        width, floats, batches = len(self.schema), np.frombuffer(self._content, np.float64, len(self._content) // 8), []
        for batch in (batch for batch in self._batches() if batch.num_rows):
            first, last = ((batch.column(n).buffers()[1].address - self._content.address) / 8 for n in (0, width - 1))
            if first % 1 or last - first != batch.num_rows * (width - 1) or not 0 <= first <= last < len(floats):
                return _TableColumns(self.table)
            batches.append((int(first), batch.num_rows))
        return _MappedColumns(floats, width, batches)
