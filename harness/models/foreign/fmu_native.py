"""The loader of an FMU. The engine imports this module, so it must not import FMPy or numpy."""

import contextlib
import ctypes
import subprocess
import sys
import tempfile
import weakref
import zipfile
from collections import deque
from ctypes import c_char_p, c_double, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

from twinrig.loop.natives import Library, NativeError, address_of_function

WARNING = 1  # the worst status after which an FMU may continue
_CO_SIMULATION = 1
_FORWARDED = 8  # the number of integer arguments, and of floating-point ones, that are passed on to printf
_FMI2_LOGGER = ctypes.CFUNCTYPE(
    None, c_void_p, c_char_p, c_int, c_char_p, c_char_p, *[c_void_p] * _FORWARDED, *[c_double] * _FORWARDED
)
_FMI3_LOGGER = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_char_p, c_char_p)


class Slot(IntEnum):
    """The indices of the values that `FmuNative.load` returns."""

    INSTANCE = 0
    DO_STEP = 1
    FAILED = 2  # the address of a word that the tick sets
    VARIABLES = 3  # the inputs and then the outputs, each as a `Column`


class Column(IntEnum):
    """The columns of the variable table."""

    FUNCTION = 0
    REFERENCE = 1
    ENCODING = 2
    BYTES = 3
    FACTOR = 4
    OFFSET = 5


class Encoding(IntEnum):
    FLOAT = 0
    SIGNED = 1
    UNSIGNED = 2
    BOOLEAN = 3


@dataclass(frozen=True)
class Variable:
    """An FMU variable. The signal's value is `factor` times the FMU's value, plus `offset`."""

    name: str
    reference: int
    accessor: str  # as in fmi2GetReal
    encoding: Encoding
    size_bytes: int
    factor: float = 1.0
    offset: float = 0.0


@dataclass(eq=False)
class FmuNative:
    path: Path
    version: int
    token: str
    binary: str  # within the archive
    inputs: list[Variable]
    outputs: list[Variable]
    starts: list[tuple[Variable, float]]  # in the FMU's units

    @property
    def count(self) -> int:
        return Slot.VARIABLES + len(Column) * (len(self.inputs) + len(self.outputs))

    def load(self) -> list[float]:
        instance = _Instance(self.version, self.path.name)
        close = weakref.finalize(self, instance.close)
        try:
            instance.open(self.path, self.binary, self.token)
            instance.initialise(self.starts)
            numbers: list[float] = [instance.handle, instance.address("DoStep"), ctypes.addressof(instance.failed)]
            for verb, variables in (("Set", self.inputs), ("Get", self.outputs)):
                for v in variables:
                    function = instance.address(verb + v.accessor)
                    numbers += [function, v.reference, v.encoding, v.size_bytes, v.factor, v.offset]
        except Exception:
            close()
            raise
        return numbers

    def initial_outputs(self) -> list[float]:
        """Initialise a copy of the FMU, and return its outputs in SI."""
        with contextlib.closing(_Instance(self.version, self.path.name)) as instance:
            instance.open(self.path, self.binary, self.token)
            instance.initialise(self.starts)
            return [instance.get(variable) * variable.factor + variable.offset for variable in self.outputs]


class _Instance:
    """An unpacked and instantiated FMU."""

    def __init__(self, version: int, name: str) -> None:
        self.handle, self.failed = 0, ctypes.c_int64(1)  # until it is initialised
        self._version, self._name = version, name
        self._messages: deque[str] = deque(maxlen=3)
        self._library: Library | None = None
        self._folder = Path(tempfile.mkdtemp(prefix="twinrig-fmu-"))
        # An FMU may read its resources in any step, and the engine may be killed. A separate process therefore removes
        # the folder when this process closes the pipe or dies.
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r line; rm -rf -- "$0"', self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def open(self, path: Path, binary: str, token: str) -> None:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(self._folder)
        library = self._library = Library(str(self._folder / binary), f"{binary} in {self._name}")
        resources = self._folder / "resources"
        arguments: tuple[Any, ...]
        if self._version == 2:
            libc, self._logger = ctypes.CDLL(None), _FMI2_LOGGER(self._log_formatted)
            self._callbacks = (c_void_p * 5)(*map(address_of_function, (self._logger, libc.calloc, libc.free)))
            function = "fmi2Instantiate"
            arguments = (_CO_SIMULATION, token.encode(), resources.as_uri().encode(), self._callbacks, False, False)
        else:
            self._logger = _FMI3_LOGGER(lambda _environment, _status, _category, text: self._log(text))
            function, flags = "fmi3InstantiateCoSimulation", [False] * 4  # so no event mode, and no early return
            arguments = (token.encode(), bytes(resources) + b"/", *flags, None, c_size_t(0), None, self._logger, None)
        self.handle = library.call(function, b"world", *arguments, result=c_void_p) or 0
        if not self.handle:
            raise self._error("could not be instantiated")

    def initialise(self, starts: list[tuple[Variable, float]]) -> None:
        experiment = (False, c_double(0), c_double(0), False, c_double(0))  # no tolerance, from 0 s, with no end
        if self._version == 2:
            self._require("refused to start at 0 s", "SetupExperiment", *experiment)
        for variable, value in starts:
            # A narrower integer occupies the low bytes of a wide one.
            stored: Any = ctypes.c_int64(round(value))
            if variable.encoding == Encoding.FLOAT:
                stored = c_double(value) if variable.size_bytes == 8 else ctypes.c_float(value)
            reference, one = ctypes.c_uint32(variable.reference), c_size_t(1)
            arguments = (ctypes.byref(reference), one, ctypes.byref(stored), one)
            self._require(f"refused {variable.name} = {value:g}", "Set" + variable.accessor, *arguments)
        self._require(
            "could not be initialised", "EnterInitializationMode", *(experiment if self._version == 3 else ())
        )
        self._require("could not be initialised", "ExitInitializationMode")
        self.failed.value = 0

    def get(self, variable: Variable) -> float:
        stored, reference, one = ctypes.create_string_buffer(8), ctypes.c_uint32(variable.reference), c_size_t(1)
        self._require(
            f"did not give {variable.name}", "Get" + variable.accessor, ctypes.byref(reference), one, stored, one
        )
        if variable.encoding == Encoding.FLOAT:
            return float((c_double if variable.size_bytes == 8 else ctypes.c_float).from_buffer(stored).value)
        return int.from_bytes(stored.raw[: variable.size_bytes], "little", signed=variable.encoding == Encoding.SIGNED)

    def address(self, function: str) -> int:
        assert self._library
        return self._library.address(f"fmi{self._version}{function}")

    def close(self) -> None:
        try:
            # FMI allows no call after a fatal error, so a failed instance is abandoned without being freed.
            if self._library and not self.failed.value:
                self._call("Terminate")
                self._call("FreeInstance")
                self._library.close()
        finally:
            self._cleaner.communicate(b"\n")

    def _call(self, function: str, *arguments: Any) -> int:
        assert self._library
        return int(self._library.call(f"fmi{self._version}{function}", c_void_p(self.handle), *arguments))

    def _require(self, failure: str, function: str, *arguments: Any) -> None:
        if self._call(function, *arguments) > WARNING:
            raise self._error(failure)

    def _error(self, what: str) -> NativeError:
        return NativeError(": ".join([f"{self._name} {what}", *self._messages]))

    def _log(self, text: bytes | None) -> None:
        self._messages.append((text or b"").decode(errors="replace"))
        print(f"{self._name}: {self._messages[-1]}", file=sys.stderr, flush=True)

    def _log_formatted(self, _environment: int, _name: bytes, _status: int, _category: bytes, *message: Any) -> None:
        """Format and log an FMI 2 message.

        The logger is variadic, which ctypes does not support. On Linux such arguments are passed like named ones.
        """
        template, words, floats = message[0] or b"", message[1 : 1 + _FORWARDED], message[1 + _FORWARDED :]
        if template.count(b"%") + template.count(b"*") > _FORWARDED:
            self._log(template)
            return
        text = ctypes.create_string_buffer(1024)
        ctypes.CDLL(None).snprintf(text, c_size_t(len(text)), template, *map(c_void_p, words), *map(c_double, floats))
        self._log(text.value)
