"""Fingerprints of policies, worlds and twins. They cover what the user supplied, and none of twinrig's code."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from pydantic import BaseModel

from twinrig.config.units import Quantity
from twinrig.config.user_code import is_twinrig_module
from twinrig.loop.jit import cache_key
from twinrig.sdk.component import BlockSpec, Component
from twinrig.util.digests import file_digest

# Stored with each hash. Hashes of different versions cannot be compared. A missing version means 1.
HASH_VERSION = 2
_SIGNIFICANT_DIGITS = 14  # so that 100 ms and 0.1 s are the same value


def digest_of(value: Any) -> str:
    """Return the SHA-256 of a value's canonical form."""
    return hashlib.sha256(json.dumps(canonical(value)).encode()).hexdigest()


def canonical(value: Any) -> Any:
    """Convert a value to plain data: quantities to SI, files to digests, and models to their non-default keys."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        changed = {key: item for key, item in value if key not in fields or item != fields[key].default}
        return canonical(dict(sorted(changed.items())))
    if isinstance(value, Mapping):  # unsorted: the order defines a model's inputs or a C struct
        return [[str(key), canonical(item)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    if isinstance(value, Quantity):
        return [canonical(value.value), str(value.dimension)]
    if isinstance(value, Path):
        return file_digest(value)
    if isinstance(value, np.ndarray):
        return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, Enum | np.generic):
        return canonical(value.value if isinstance(value, Enum) else value.item())
    if isinstance(value, float | complex):
        return f"{value:.{_SIGNIFICANT_DIGITS}g}"
    return value if isinstance(value, int | None) else str(value)


@dataclass(frozen=True)
class Fingerprint:
    """The identity of a component's code and settings."""

    name: str  # the installed kind, or the name of the user's function
    main: Path | None  # the file that the scenario names, if there is one
    files: Mapping[Path, str]  # every file that the code uses, with its digest at load time
    context: str  # a digest of imported packages' versions, and of the constants that are compiled in
    settings: str = ""  # a digest of its parameters and wiring

    @property
    def code_hash(self) -> str:
        """The hash of the code and its files. It does not depend on the main file's name or folder."""
        files = [(self._name_of(path), self.files[path]) for path in sorted(self.files)]
        return digest_of([self.name, sorted(files, key=lambda pair: pair[0]), self.context])

    def _name_of(self, path: Path) -> str:
        """Return a file's path relative to the main file's folder, or its name if it is outside that folder."""
        if self.main and path.is_relative_to(self.main.parent):
            return "" if path == self.main else path.relative_to(self.main.parent).as_posix()
        return path.name

    @property
    def fingerprint(self) -> str:
        """The hash of the code, parameters and wiring. A retuned policy therefore has a different fingerprint."""
        return digest_of([self.code_hash, self.settings])

    def with_files(self, files: Mapping[Path, str]) -> "Fingerprint":
        return dataclasses.replace(self, files={**self.files, **files})

    def changed_files(self) -> list[Path]:
        """Return the files that have been changed or deleted since they were loaded."""
        return [path for path, digest in self.files.items() if not path.is_file() or file_digest(path) != digest]


def identify_code(kind: str, spec: BlockSpec) -> Fingerprint:
    """Return the fingerprint of a block's code, without its parameters and wiring."""
    functions = _user_functions(spec.block.function)
    named = [*spec.files, *(Path(function.__code__.co_filename).resolve() for function in functions)]
    files = spec.code.files() if spec.code else {}
    files |= {path: file_digest(path) for path in named if path not in files and path.is_file()}
    constants = sorted({digest_of(pair) for function in functions for pair in _constants_of(function)})
    packages = sorted(spec.code.packages.items()) if spec.code else []
    main = spec.code.path if spec.code else next(iter(spec.files), None)
    return Fingerprint(str(kind).rpartition(":")[2], main, files, digest_of([packages, constants]))


def identify(component: Component, spec: BlockSpec | None = None) -> Fingerprint:
    """Return the fingerprint of a policy, a world or a twin. Pass `spec` to avoid building it again."""
    spec = spec or component.block_spec()
    settings = digest_of([component.settings(), sorted(spec.connect.items())])
    return dataclasses.replace(identify_code(component.kind, spec), settings=settings)


def _values_used(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the globals, members of modules, closure variables and defaults that a function's code can reach."""
    names = cache_key.names_used(function.__code__)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    reachable = [
        *cache_key.members_used(function.__globals__, names).items(),
        *((n, c.cell_contents) for n, c in cells),
    ]
    visited: list[ModuleType] = []
    for name, value in reachable:
        if not cache_key.is_helper_module(value):
            yield name, value
        elif value not in visited and not is_twinrig_module(value.__name__):
            visited.append(value)
            reachable += cache_key.members_used(vars(value), names).items()
    yield "defaults", function.__defaults__


def _user_functions(root: FunctionType | Any) -> list[FunctionType]:
    """Return the function and all the helpers that it calls, apart from twinrig's own."""
    functions = [] if is_twinrig_module(root.__module__) else [root]
    for function in functions:
        for helper in filter(None, (cache_key.wrapped_function(value) for _, value in _values_used(function))):
            if helper not in functions and not is_twinrig_module(helper.__module__):
                functions.append(helper)
    return functions


def _constants_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the numeric constants that a function uses.

    Hashing the source would miss a constant that comes from the environment, or from a file that C code read.
    """
    return (pair for pair in _values_used(function) if _is_data(pair[1]))


def _is_data(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_data, value))
    return isinstance(value, int | float | complex | np.ndarray | np.generic)


def differs_from_stored(stored: Mapping[str, Any], key: str, identity: Fingerprint) -> bool:
    """Whether the stored code hash is known to differ. A hash of another version cannot be compared."""
    return stored.get("hash_version") == HASH_VERSION and stored.get(key) != identity.code_hash
