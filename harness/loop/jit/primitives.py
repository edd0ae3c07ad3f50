"""The low-level operations of the tick: raw memory access, and calls into libc.

They are only declared here, so that importing a block does not import numba. `lowering` implements them for compiled
code, and `interpreter` for plain Python.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, overload

import numpy as np

from twinrig.loop.jit import structs
from twinrig.loop.jit.structs import Array, StructType


@dataclass(frozen=True)
class Primitive:
    name: str

    def __call__(self, *arguments: Any) -> Any:
        return self._python_body(*arguments)

    @cached_property
    def _python_body(self) -> Callable[..., Any]:
        from twinrig.loop.jit.interpreter import body_of

        return body_of(self)


@dataclass(frozen=True)
class LibcFunction(Primitive):
    """A C function whose arguments are all integers or addresses."""

    result_bits: int = 32

    def __call__(self, *arguments: int) -> int:
        return int(self._python_body(*arguments))


class _RecordAt(Protocol):
    @overload
    def __call__(self, address: int, layout: type[StructType], /) -> StructType: ...
    @overload
    def __call__(self, address: int, layout: np.dtype[np.void], /) -> Any: ...


class _StackRecord(Protocol):
    @overload
    def __call__(self, layout: type[StructType], /) -> StructType: ...
    @overload
    def __call__(self, layout: np.dtype[np.void], /) -> Any: ...


record_at: _RecordAt = Primitive("record_at")  # the struct at an address
stack_record: _StackRecord = Primitive("stack_record")  # a zeroed struct that lives until the function returns
address_of: Callable[[structs.Struct], int] = Primitive("address_of")
floats_at: Callable[[int], Array[float]] = Primitive("floats_at")
float32s_at: Callable[[int], Array[float]] = Primitive("float32s_at")
integers_at: Callable[[int], Array[int]] = Primitive("integers_at")
copy_bytes: Callable[[int, int, int], None] = Primitive("copy_bytes")  # (target, source, count); they may overlap
gather = Primitive("gather")  # (record, table, rows, first, lane): field i = table[rows[first + i] + lane]
scatter = Primitive("scatter")  # the reverse of gather
# Call last in a loop over lanes. It declares the lanes independent of each other, so that LLVM can vectorise the loop.
next_lane = Primitive("next_lane")
call_entry = Primitive("call_entry")  # (entry_address, a, b) -> 0, or non-zero if it raised
# (address, *arguments) -> the C function's `int` result. An integer is passed as a 64-bit word, a float as a double.
call_c = Primitive("call_c")
fence = Primitive("fence")  # orders memory accesses for a reader in another process
errno: Callable[[], int] = Primitive("errno")
float32_from_bits: Callable[[int], float] = Primitive("float32_from_bits")
float32_to_bits: Callable[[float], int] = Primitive("float32_to_bits")
float64_from_bits: Callable[[int], float] = Primitive("float64_from_bits")
float64_to_bits: Callable[[float], int] = Primitive("float64_to_bits")

clock_gettime = LibcFunction("clock_gettime")
clock_nanosleep = LibcFunction("clock_nanosleep")
read = LibcFunction("read", 64)
write = LibcFunction("write", 64)
tcflush = LibcFunction("tcflush")
kill = LibcFunction("kill")
mutex_lock = LibcFunction("pthread_mutex_lock")
mutex_trylock = LibcFunction("pthread_mutex_trylock")
mutex_clocklock = LibcFunction("pthread_mutex_clocklock")
mutex_unlock = LibcFunction("pthread_mutex_unlock")
