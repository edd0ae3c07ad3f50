"""The Arrow IPC streams of a run folder, and the way between their columns and numpy."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from twinrig.loop.frames import MAX_FRAME_BYTES, Direction, Fate, Flag, Role
from twinrig.loop.layout import SAMPLE_COLUMNS
from twinrig.loop.stamps import stamps_s

SIGNALS_FILE, FRAMES_FILE, SAMPLES_FILE = "signals.arrows", "frames.arrows", "samples.arrows"
FRAME_SCHEMA = pa.schema(
    [
        ("rig_time", pa.float64()),  # when it was made, or received
        ("link", pa.string()),
        ("direction", pa.string()),
        ("axis", pa.string()),
        ("role", pa.string()),
        ("id", pa.int32()),
        *((flag.name.lower(), pa.bool_()) for flag in Flag),
        ("data", pa.binary()),  # as on the wire
        ("fate", pa.string()),
        ("fault", pa.string()),
        ("delay", pa.float64()),
        ("content_age", pa.float64()),
        ("policy_time", pa.float64()),
        ("stamp", pa.float64()),  # when it came or left, finer than a tick, or null. Older runs lack the column
    ]
)


def signal_schema(units: Mapping[str, str]) -> Any:
    return pa.schema([pa.field(name, pa.float64(), metadata={"unit": unit}) for name, unit in units.items()])


SAMPLE_SCHEMA = signal_schema(SAMPLE_COLUMNS)


def _from_numpy(kind: Any, values: NDArray[Any]) -> Any:
    """By buffers, since `pa.array` imports pandas where that is installed, which takes a second."""
    packed = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(packed)])


def _ragged(kind: Any, padded: NDArray[np.uint8], lengths: NDArray[Any]) -> Any:
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    data = padded[np.arange(padded.shape[1]) < lengths[:, None]]
    return pa.Array.from_buffers(kind, len(lengths), [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def _words(names: Sequence[str], numbers: NDArray[Any]) -> Any:
    """Number -1 gives an empty word."""
    encoded = [name.encode() for name in (*names, "")]
    padded = np.array(encoded).reshape(-1, 1).view(np.uint8)
    return _ragged(pa.string(), padded[numbers], np.array([len(word) for word in encoded])[numbers])


def _enum_words(enum: type[IntEnum], numbers: NDArray[Any]) -> Any:
    return _words([member.name.lower() for member in enum], numbers)


def signal_batch(schema: Any, rows: NDArray[np.float64]) -> Any:
    return pa.RecordBatch.from_arrays([_from_numpy(pa.float64(), column) for column in rows.T.copy()], schema=schema)


def _stamps(plan: Mapping[str, Any], frames: NDArray[Any]) -> Any:
    buses = plan.get("buses", {})
    stamping = [number for number, name in enumerate(plan["link_names"]) if buses.get(name, {}).get("may_stamp")]
    is_held_back = (frames["direction"] == Direction.COMMAND) & np.isin(frames["fate"], (Fate.DROPPED, Fate.UNSENT))
    stamps = np.where(np.isin(frames["link"], stamping) & ~is_held_back, stamps_s(frames), np.nan)
    is_known = np.packbits(~np.isnan(stamps), bitorder="little")
    return pa.Array.from_buffers(pa.float64(), len(stamps), [pa.py_buffer(is_known), pa.py_buffer(stamps)])


def frame_batch(plan: Mapping[str, Any], frames: NDArray[Any]) -> Any:
    columns = [
        _from_numpy(pa.float64(), frames["time_ns"] / 1e9),
        _words(plan["link_names"], frames["link"]),
        _enum_words(Direction, frames["direction"]),
        _words(plan["axis_names"], frames["axis"]),
        _enum_words(Role, frames["role"]),
        _from_numpy(pa.int32(), frames["id"]),
        *(_from_numpy(pa.bool_(), frames["flags"] & int(flag) != 0) for flag in Flag),
        _ragged(pa.binary(), frames["data"], np.clip(frames["length"], 0, MAX_FRAME_BYTES)),
        _enum_words(Fate, frames["fate"]),
        _words([fault["name"] for fault in plan["faults"]], frames["fault"]),
        _from_numpy(pa.float64(), (frames["due_ns"] - frames["time_ns"]) / 1e9),
        _from_numpy(pa.float64(), frames["dose_ns"] / 1e9),
        _from_numpy(pa.float64(), frames["policy_time_s"]),
        _stamps(plan, frames),
    ]
    return pa.RecordBatch.from_arrays(columns, schema=FRAME_SCHEMA)


def serialized(batch: Any) -> Any:
    """Arrow's own allocator wanders by megabytes from minute to minute, in which a leak could hide."""
    return batch.serialize(pa.system_memory_pool())


def column_values(table: Any, name: str, kind: type = np.float64) -> NDArray[Any]:
    """A column of numbers of that kind, or of truths. A null among floats is NaN."""
    chunks = [_chunk_values(chunk, kind) for chunk in table[name].chunks if len(chunk)]
    return np.concatenate(chunks) if chunks else np.empty(0, kind)


def _chunk_values(chunk: Any, kind: type) -> NDArray[Any]:
    if kind is bool:
        return _bits(chunk, chunk.buffers()[1])
    values: NDArray[Any] = np.frombuffer(chunk.buffers()[1], kind, len(chunk), np.dtype(kind).itemsize * chunk.offset)
    return np.where(_bits(chunk, chunk.buffers()[0]), values, np.nan) if chunk.null_count else values


def _bits(chunk: Any, buffer: Any) -> NDArray[np.bool_]:
    bits = np.unpackbits(np.frombuffer(buffer, np.uint8), count=chunk.offset + len(chunk), bitorder="little")
    return bits[chunk.offset :].view(bool)


def is_among(table: Any, name: str, words: Sequence[str]) -> NDArray[np.bool_]:
    """For each row, whether its text in that column is one of the words."""
    import pyarrow.compute as pc

    found = pc.is_in(table[name], _words(words, np.arange(len(words))))
    return column_values({name: found}, name, bool)


def padded_bytes(table: Any, name: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """A column of frames' data, as rows that are filled with zeros up to the longest; and the length of each."""
    if not table.num_rows:
        return np.empty((0, 0), np.uint8), np.empty(0, np.uint8)
    array = table[name].combine_chunks()
    offsets = np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)
    lengths = np.diff(offsets)
    padded = np.zeros((len(array), lengths.max()), np.uint8)
    if padded.size:
        data = np.frombuffer(array.buffers()[2], np.uint8)[offsets[0] : offsets[-1]]
        padded[np.arange(padded.shape[1]) < lengths[:, None]] = data
    return padded, lengths.astype(np.uint8)


def take(table: Any, numbers: NDArray[np.intp]) -> Any:
    return table.take(_from_numpy(pa.int64(), numbers.astype(np.int64)))


def take_rows(table: Any, numbers: NDArray[np.intp]) -> list[dict[str, Any]]:
    """A few rows, by slices, since `take` would first join all the chunks of a long table."""
    stretches = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    return [row for some in stretches if len(some) for row in table.slice(int(some[0]), len(some)).to_pylist()]


def with_floats(table: Any, name: str, values: NDArray[np.float64]) -> Any:
    """The table, with these as its first column."""
    return table.add_column(0, name, _from_numpy(pa.float64(), values))
