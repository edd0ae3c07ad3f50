"""The loader of compiled object code. It imports neither numba nor numpy, so that the engine starts quickly."""

import ctypes
import hashlib
import json
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

Entry = Callable[[int, int], int]  # the signature of every function that is compiled on its own

# numba's own calling convention: status = entry(&result, &exception, a, b)
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_addresses: dict[str, int] = {}
_loading = threading.Lock()


class CompileError(Exception):
    """A failure to compile a function for the tick."""


@dataclass(frozen=True)
class ObjectCode:
    """An object file with one entry point, and the C functions that it imports."""

    symbol: str
    imports: list[str]
    code: bytes

    def to_bytes(self) -> bytes:
        body = json.dumps([self.symbol, self.imports]).encode() + b"\n" + self.code
        return hashlib.sha256(body).digest() + body

    @classmethod
    def from_bytes(cls, stored: bytes) -> "ObjectCode":
        digest, body = stored[:32], stored[32:]
        if hashlib.sha256(body).digest() != digest:
            raise ValueError("damaged object code")
        header, _, code = body.partition(b"\n")
        symbol, imports = json.loads(header)
        return cls(symbol, imports, code)


@cache
def target_cpu() -> tuple[str, str]:
    """Return the processor's name and features, chosen in the same way as numba chooses them."""
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return name, os.environ.get("NUMBA_CPU_FEATURES", "")
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def _linker() -> llvm.ExecutionEngine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple().create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)


def load_all(codes: Sequence[ObjectCode]) -> list[int]:
    """Load the codes, and return the address of each entry.

    Codes that are loaded together share memory pages, so a tick that starts with cold caches has fewer to fetch.
    """
    with _loading:
        linker, new = _linker(), {code.symbol: code for code in codes if code.symbol not in _addresses}
        for name in {name for code in new.values() for name in code.imports}:
            if not llvm.address_of_symbol(name):
                llvm.add_symbol(name, _find_import(name))
        for code in new.values():
            linker.add_object_file(llvm.ObjectFileRef.from_data(code.code))
        linker.finalize_object()
        _addresses.update({symbol: linker.get_function_address(symbol) for symbol in new})
        return [_addresses[code.symbol] for code in codes]


def load(code: ObjectCode) -> int:
    return load_all([code])[0]


def _find_import(name: str) -> int:
    if function := getattr(ctypes.CDLL(None), name, None):
        return ctypes.cast(function, ctypes.c_void_p).value or 0
    from numba import _helperlib  # a few of `math`'s functions live here

    if address := _helperlib.c_helpers.get(name.removeprefix("numba_")):  # type: ignore[attr-defined]  # not in its stub
        return int(address)
    raise CompileError(f"it needs the C function {name}, which this system does not have")


def call(address: int, first: int, second: int) -> int:
    """Call an entry, without the GIL."""
    result, exception = ctypes.c_int64(), ctypes.c_void_p()
    if _ENTRY(address)(ctypes.byref(result), ctypes.byref(exception), first, second):
        raise RuntimeError("compiled code raised an exception")
    return result.value
