"""The key of the compile cache: a hash of a function's bytecode, its constants, and every helper that it calls."""

import hashlib
import opcode
import secrets
import sys
from collections.abc import Iterable, Iterator
from enum import Enum, EnumMeta
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from twinrig.loop.jit.primitives import Primitive
from twinrig.loop.jit.structs import dtype_of

# numba implements these itself, so their functions are not helpers to be compiled.
_NATIVE_PACKAGES = frozenset({"builtins", "cmath", "math", "numba", "numpy", "operator", "random", "scipy"})
_PLAIN = frozenset({str, bytes, bool, int, float, complex, range, type(None), type(...)})
_UNCACHEABLE = "uncacheable-"
_LOAD_GLOBAL, _NAMES_WITHOUT_EXTENDED_ARG = opcode.opmap["LOAD_GLOBAL"], 128


def helper_of(value: Any) -> FunctionType | None:
    """Return the Python function behind a helper, with or without `njit`. Return None for any other value."""
    if _is_numba_object(value):
        value = getattr(value, "py_func", None)
    if isinstance(value, FunctionType) and (value.__module__ or "").partition(".")[0] not in _NATIVE_PACKAGES:
        return value
    return None


def wrapped_function(value: Any) -> FunctionType | None:
    """Like `helper_of`, but also unwrap functions that numba compiles itself, as with `vectorize`."""
    inner = (getattr(value, name, None) for name in ("_dispatcher", "_pyfunc", "_defn") if _is_numba_object(value))
    return next(filter(None, map(helper_of, (value, *inner))), None)


def _is_numba_object(value: Any) -> bool:
    return type(value).__module__.startswith("numba.")


def is_helper_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in _NATIVE_PACKAGES


def names_used(code: CodeType) -> list[str]:
    return sorted({name for part in _code_objects(code) for name in part.co_names})


def globals_used(function: FunctionType) -> dict[str, Any]:
    """Return the globals that a function loads, ignoring attributes that have the same name as a global."""
    names = sorted({name for part in _code_objects(function.__code__) for name in _global_names(part)})
    return members_used(function.__globals__, names)


def _global_names(code: CodeType) -> Iterable[str]:
    """Read the bytecode directly, since `dis` would add a tenth of a second to every start."""
    if len(code.co_names) > _NAMES_WITHOUT_EXTENDED_ARG:
        return code.co_names
    instructions = zip(code.co_code[::2], code.co_code[1::2], strict=True)
    return [code.co_names[argument >> 1] for operation, argument in instructions if operation == _LOAD_GLOBAL]


def members_used(namespace: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: namespace[name] for name in names if name in namespace}


def cache_key(function: FunctionType) -> str:
    """Return a key that changes whenever the machine code may change. If a value cannot be hashed, it is random."""
    hasher = _Hasher()
    key = hasher.of_function(function)
    return key if hasher.is_complete else _UNCACHEABLE + secrets.token_hex(16)


def is_cacheable(key: str) -> bool:
    return not key.startswith(_UNCACHEABLE)


def _is_library_member(value: Any) -> bool:
    """Whether the value is a function, class or type that numba implements, and so is identified by its name."""
    if isinstance(value, np.ufunc):
        return value in (getattr(sys.modules.get(name), value.__name__, None) for name in ("numpy", "scipy.special"))
    module = getattr(value, "__module__", None) or ""
    is_named = getattr(sys.modules.get(module), getattr(value, "__name__", ""), None) is value
    is_random = type(getattr(value, "__self__", None)).__name__ in ("Random", "RandomState")
    return is_random or (is_named and module.lstrip("_").partition(".")[0] in _NATIVE_PACKAGES)


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


@lru_cache(256)
def _describe_dtype(dtype: np.dtype[Any], _is_aligned: bool) -> str:
    """Return a dtype's repr, which is slow to compute. Dtypes that differ only in alignment compare equal."""
    return repr(dtype)


class _Hasher:
    def __init__(self) -> None:
        self.is_complete = True
        self._known: dict[int, str] = {}

    def of_function(self, function: FunctionType) -> str:
        if id(function) not in self._known:
            self._known[id(function)] = "recursion"
            names = names_used(function.__code__)
            parts = [
                function.__code__,
                function.__defaults__,
                tuple((function.__kwdefaults__ or {}).items()),
                tuple(cell.cell_contents for cell in function.__closure__ or ()),
                tuple(globals_used(function).items()),
            ]
            text = self._describe(tuple(parts), names, ())
            self._known[id(function)] = hashlib.sha256(text.encode()).hexdigest()
        return self._known[id(function)]

    def _describe(self, value: Any, names: list[str], modules: tuple[ModuleType, ...]) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if isinstance(value := dtype_of(value), np.dtype):
            return _describe_dtype(value, value.isalignedstruct)
        if helper := helper_of(value):
            return self.of_function(helper)
        if type(value).__name__ == "DUFunc" and (helper := wrapped_function(value)):  # from `numba.vectorize`
            signatures = value.types if value._frozen else "any"
            return f"vectorize({self.of_function(helper)}, {signatures}, {value._dispatcher.targetoptions})"
        if isinstance(value, CodeType):
            value = (value.co_code, value.co_argcount, value.co_names, value.co_consts, value.co_exceptiontable)
        elif is_helper_module(value) and value not in modules:
            value, modules = tuple(members_used(vars(value), names).items()), (*modules, value)
        elif isinstance(value, EnumMeta):
            value = tuple((name, member.value) for name, member in dict[str, Any](value.__members__).items())
        elif type(value) in (dict, list):
            value = tuple(value.items() if isinstance(value, dict) else value)
        if isinstance(value, tuple):
            members = ",".join(self._describe(member, names, modules) for member in value)
            return f"{getattr(value, '_fields', '')}({members})"
        if isinstance(value, np.ndarray):
            return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
        if isinstance(value, frozenset):
            return repr(sorted(map(repr, value)))
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, Primitive | Enum | np.generic) or type(value).__module__.startswith("numba.core.types."):
            return repr(value)
        if isinstance(value, type) and issubclass(value, tuple):  # a named tuple's class
            return repr((getattr(value, "_fields", ()), getattr(value, "_field_defaults", {})))
        # Compiled code can only raise a plain class, so its name is enough. That is not true of a `jitclass`.
        self.is_complete &= (isinstance(value, type) and not _is_numba_object(value)) or _is_library_member(value)
        return f"{getattr(value, '__module__', '')}.{getattr(value, '__name__', '')}"
