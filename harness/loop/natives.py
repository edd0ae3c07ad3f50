"""Native code, such as a C policy or an FMU, that a block calls by address.

Addresses differ between processes, so the process that runs the tick loads the code itself. That may be the engine,
which must start quickly, so this module imports only the standard library.
"""

import ctypes
import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol


class Native(Protocol):
    """A loader of native code. It is pickled and sent to the engine, so its module should have few imports."""

    @property
    def count(self) -> int:
        """The number of values that `load` returns."""

    def load(self) -> Sequence[float]:
        """Load a fresh copy of the code, and return the addresses and other numbers that its block needs.

        The loader must keep alive whatever the addresses point to. The message of any exception is shown to the user.
        """


@dataclass(frozen=True)
class SharedMemory:
    """A loader that maps another instance's memory through an inherited descriptor, and returns its address."""

    descriptor: int
    size: int
    _mapped: list[mmap.mmap] = field(default_factory=list, compare=False)
    count = 1

    def load(self) -> Sequence[float]:
        self._mapped.append(mmap.mmap(self.descriptor, self.size))
        return [ctypes.addressof(ctypes.c_char.from_buffer(self._mapped[-1]))]


class NativeError(Exception):
    """A failure to load native code."""


def load_natives(base: int, natives: Sequence[tuple[int, Native]]) -> None:
    """Run each loader, and store its numbers at its offset from `base`."""
    for offset, native in natives:
        try:
            (ctypes.c_double * native.count).from_address(base + offset)[:] = list(native.load())
        except Exception as error:
            raise NativeError(str(error) or type(error).__name__) from error


class Library:
    """A loaded shared library."""

    def __init__(self, path: str, name: str) -> None:
        """Load `path`, which must be a private copy: loading one file twice would share its static variables.

        `name` is used in messages.
        """
        self._name = name
        try:
            self._loaded = ctypes.CDLL(path, os.RTLD_NOW | os.RTLD_LOCAL)
        except OSError as error:
            reason = str(error).removeprefix(f"{path}: ")
            raise NativeError(f"{name} is not a shared library that this computer can load ({reason})") from error

    def address(self, symbol: str) -> int:
        try:
            return address_of_function(self._loaded[symbol])
        except AttributeError as error:
            raise NativeError(f"{self._name} does not export {symbol}") from error

    def call(self, symbol: str, *arguments: Any, result: Any = ctypes.c_int) -> Any:
        return ctypes.CFUNCTYPE(result)(self.address(symbol))(*arguments)

    def close(self) -> None:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(self._loaded._handle))


def address_of_function(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
