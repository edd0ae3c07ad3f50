"""Runs the tick's blocks as plain Python, on the same memory, for a stop that cannot wait for the compiler.

It gives `primitives` their bodies through ctypes. A tick then takes milliseconds, which is enough to stop a drive.
"""

import ctypes
import struct
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from twinrig.loop.jit.primitives import LibcFunction, Primitive

Entry = Callable[[int, int], int]
_entries: list[Entry] = []
_FLOATS, _INTEGERS = ctypes.POINTER(ctypes.c_double), ctypes.POINTER(ctypes.c_int64)


class _Stack(threading.local):
    """Compiled code may keep only the address of a stack record, so each is kept until its block returns."""

    def __init__(self) -> None:
        self.records: list[Any] = []


_stack = _Stack()


class _MixedRecord(ctypes.Structure):
    def __setattr__(self, name: str, value: Any) -> None:
        try:
            super().__setattr__(name, value)
        except TypeError:  # compiled code truncates a float that is stored in an integer field
            super().__setattr__(name, int(value))


@cache
def _c_type(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        return _c_type(dtype.subdtype[0]) * dtype.shape[0]
    if dtype.fields is None:
        return np.ctypeslib.as_ctypes_type(dtype)
    fields, end = [], 0
    for name, (kind, offset, *_) in dtype.fields.items():
        fields += [(f"_before_{name}", ctypes.c_uint8 * (offset - end))] * (offset > end) + [(name, _c_type(kind))]
        end = offset + kind.itemsize
    fields.append(("_tail", ctypes.c_uint8 * (dtype.itemsize - end)))
    has_only_floats = all(kind == np.float64 for kind, *_ in dtype.fields.values())
    base = ctypes.Structure if has_only_floats else _MixedRecord
    return type("Record", (base,), {"_layout_": "ms", "_pack_": 1, "_fields_": fields})


def _stack_record(dtype: np.dtype[Any]) -> Any:
    _stack.records.append(_c_type(dtype)())
    return _stack.records[-1]


def _call_entry(handle: int, first: int, second: int) -> int:
    depth = len(_stack.records)
    result = _entries[handle - 1](first, second)
    del _stack.records[depth:]
    return result


def _gather(record: Any, table: Any, rows: Any, first: int, lane: int) -> None:
    count = ctypes.sizeof(record) // 8
    struct.pack_into(f"{count}d", record, 0, *[table[row + lane] for row in rows[first : first + count]])


def _scatter(record: Any, table: Any, rows: Any, first: int, lane: int) -> None:
    count = ctypes.sizeof(record) // 8
    for row, value in zip(rows[first : first + count], struct.unpack_from(f"{count}d", record), strict=True):
        table[row + lane] = value


def _float32_to_bits(value: float) -> int:
    return int.from_bytes(bytes(ctypes.c_float(value)), "little")


_BODIES: dict[str, Callable[..., Any]] = {
    "record_at": lambda address, dtype: _c_type(dtype).from_address(int(address)),
    "address_of": ctypes.addressof,
    "stack_record": _stack_record,
    "floats_at": lambda address: ctypes.cast(int(address), _FLOATS),
    "integers_at": lambda address: ctypes.cast(int(address), _INTEGERS),
    "copy_bytes": lambda target, source, count: ctypes.memmove(int(target), int(source), int(count)),
    "gather": _gather,
    "scatter": _scatter,
    "next_lane": lambda: None,
    "call_entry": _call_entry,
    "fence": lambda: None,
    "errno": ctypes.get_errno,
    "float32_from_bits": lambda bits: struct.unpack("<f", struct.pack("<I", bits & 0xFFFFFFFF))[0],
    "float32_to_bits": _float32_to_bits,
    "float64_from_bits": lambda bits: struct.unpack("<d", struct.pack("<Q", bits % 2**64))[0],
    "float64_to_bits": lambda value: struct.unpack("<q", struct.pack("<d", value))[0],
}


def body_of(primitive: Primitive) -> Callable[..., Any]:
    if not isinstance(primitive, LibcFunction):
        return _BODIES[primitive.name]
    function = ctypes.CDLL(None, use_errno=True)[primitive.name]
    function.restype = ctypes.c_int64 if primitive.result_bits == 64 else ctypes.c_int32
    return lambda *words: function(*(ctypes.c_int64(int(word)) for word in words))


def register(entry: Entry) -> int:
    """Return the number that stands for the entry's address in a step."""
    _entries.append(entry)
    return len(_entries)
