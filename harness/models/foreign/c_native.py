"""The loader of a C policy. The engine imports this module, so it must not import numpy or pydantic."""

import ctypes
import mmap
import tempfile
import weakref
from enum import IntEnum
from pathlib import Path

from twinrig.loop.natives import Library, NativeError

VERSION = 1
_MAX_STATE_BYTES = 1 << 26


class Slot(IntEnum):
    """The indices of the values that `CNative.load` returns."""

    INIT = 0
    STEP = 1
    STATE = 2
    STATE_WORDS = 3


class CNative:
    count = len(Slot)

    def __init__(self, path: Path, reads: int, writes: int, parameters: int) -> None:
        self._path, self._counts = path, {"reads": reads, "writes": writes, "parameters": parameters}

    def load(self) -> list[float]:
        with tempfile.NamedTemporaryFile(prefix="twinrig-", suffix=".so") as copy:
            copy.write(self._path.read_bytes())
            copy.flush()
            library = Library(copy.name, self._path.name)
        weakref.finalize(self, library.close)
        state_words = self._state_bytes(library) // 8 + 1
        self._state = mmap.mmap(-1, 8 * state_words, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        state = ctypes.addressof(ctypes.c_char.from_buffer(self._state))
        return [library.address("twinrig_init"), library.address("twinrig_step"), state, state_words]

    def _state_bytes(self, library: Library) -> int:
        """Check the library's declaration against the scenario, and return the size of its state."""
        name = self._path.name
        try:
            sizes = library.address("twinrig_policy")
        except NativeError as error:
            raise NativeError(f"{error}. Include twinrig_policy.h, and write TWINRIG_POLICY(...) once") from error
        if (version := ctypes.c_uint64.from_address(sizes).value) != VERSION:
            raise NativeError(f"{name} was built against version {version} of the header, not {VERSION}. Rebuild it")
        _, *counts, state_bytes = (ctypes.c_uint64 * 5).from_address(sizes)
        for (key, given), declared in zip(self._counts.items(), counts, strict=True):
            if given != declared:
                raise NativeError(f"`{key}` lists {given}, but TWINRIG_POLICY in {name} declares {declared}")
        if state_bytes > _MAX_STATE_BYTES:
            raise NativeError(f"{name} declares {state_bytes} bytes of state; the maximum is {_MAX_STATE_BYTES}")
        return int(state_bytes)
