"""What a function's machine code depends on: its bytecode, constants and helpers, in whatever file."""

import hashlib
from collections.abc import Iterator
from enum import EnumMeta
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

# numba implements these itself, so their functions are not helpers to be compiled.
_NATIVE_PACKAGES = frozenset({"builtins", "cmath", "math", "numba", "numpy", "operator", "random", "scipy"})
_PLAIN = frozenset({str, bytes, int, float, type(None)})


def helper_of(value: Any) -> FunctionType | None:
    """The Python function behind a helper, whether or not its author decorated it with `njit`."""
    if type(value).__module__.startswith("numba."):
        value = getattr(value, "py_func", None)
    if isinstance(value, FunctionType) and (value.__module__ or "").partition(".")[0] not in _NATIVE_PACKAGES:
        return value
    return None


def is_helper_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in _NATIVE_PACKAGES


def names_used(code: CodeType) -> list[str]:
    return sorted({name for part in _code_objects(code) for name in part.co_names})


def members_used(namespace: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: namespace[name] for name in names if name in namespace}


def fingerprint(function: FunctionType) -> str:
    """Changes when the function's behaviour may, and not when it is merely moved or commented."""
    return _Fingerprints().of_function(function)


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


@lru_cache(256)
def _describe_dtype(dtype: np.dtype[Any], _is_aligned: bool) -> str:
    """numpy spells one out slowly, and every block names the same few. Alignment is no part of their equality."""
    return repr(dtype)


class _Fingerprints:
    def __init__(self) -> None:
        self._known: dict[int, str] = {}

    def of_function(self, function: FunctionType) -> str:
        if id(function) not in self._known:
            self._known[id(function)] = "recursion"
            names = names_used(function.__code__)
            parts = [
                function.__code__,
                function.__defaults__,
                tuple(cell.cell_contents for cell in function.__closure__ or ()),
                tuple(members_used(function.__globals__, names).items()),
            ]
            text = self._describe(tuple(parts), names, ())
            self._known[id(function)] = hashlib.sha256(text.encode()).hexdigest()
        return self._known[id(function)]

    def _describe(self, value: Any, names: list[str], modules: tuple[ModuleType, ...]) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if isinstance(value, np.dtype):
            return _describe_dtype(value, value.isalignedstruct)
        if helper := helper_of(value):
            return self.of_function(helper)
        if isinstance(value, CodeType):
            value = (value.co_code, value.co_argcount, value.co_names, value.co_consts, value.co_exceptiontable)
        elif is_helper_module(value) and value not in modules:
            value, modules = tuple(members_used(vars(value), names).items()), (*modules, value)
        elif isinstance(value, EnumMeta):
            value = tuple((name, member.value) for name, member in dict[str, Any](value.__members__).items())
        if isinstance(value, tuple):
            members = ",".join(self._describe(member, names, modules) for member in value)
            return f"{getattr(value, '_fields', '')}({members})"
        if isinstance(value, np.ndarray):
            return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
        if isinstance(value, frozenset):
            return repr(sorted(map(repr, value)))
        if isinstance(value, ModuleType):
            return value.__name__
        if hasattr(value, "__qualname__"):
            return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
        return repr(value)
