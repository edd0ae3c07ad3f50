"""Python implementations of `primitives`, so that blocks can run uncompiled, on the same memory.

This is for a stop that cannot wait for the compiler. A tick then takes milliseconds, which is fast enough for a stop.
"""

import ctypes
import struct
import threading
from collections.abc import Callable
from typing import Any

from twinrig.loop.jit.loader import Entry
from twinrig.loop.jit.primitives import LibcFunction, Primitive
from twinrig.loop.jit.structs import c_type_of, dtype_of

_entries: list[Entry] = []
_FLOATS, _INTEGERS = ctypes.POINTER(ctypes.c_double), ctypes.POINTER(ctypes.c_int64)


class _Stack(threading.local):
    """The records from `stack_record`. A block may keep only their addresses, so they live until it returns."""

    def __init__(self) -> None:
        self.records: list[Any] = []


_stack = _Stack()


def _stack_record(layout: Any) -> Any:
    _stack.records.append(c_type_of(dtype_of(layout))())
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
    "record_at": lambda address, layout: c_type_of(dtype_of(layout)).from_address(int(address)),
    "address_of": ctypes.addressof,
    "stack_record": _stack_record,
    "floats_at": lambda address: ctypes.cast(int(address), _FLOATS),
    "float32s_at": lambda address: ctypes.cast(int(address), ctypes.POINTER(ctypes.c_float)),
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
    """Return a handle that a step can store in place of the entry's address."""
    _entries.append(entry)
    return len(_entries)
