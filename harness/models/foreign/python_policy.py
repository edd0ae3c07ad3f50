"""The `python` policy: plain Python code that the supervisor calls at its own rate."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PlainValidator, WithJsonSchema

from twinrig.config.document import suggest
from twinrig.config.fields import ExistingFile, Identifier
from twinrig.config.units import NUMBER, parse_quantity
from twinrig.config.user_code import UserCode
from twinrig.config.yaml_tree import add_companions, locate
from twinrig.loop.arrays import sizes_of
from twinrig.models.policies.mailbox import Hosted
from twinrig.sdk.component import BlockDefinition, BlockSpec, HostedPolicy
from twinrig.util.errors import ConfigError


class Inputs(Mapping[str, Any]):
    """A policy's inputs, by attribute or by key. Each is a float, or for an array port a numpy array."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update(values)

    def __getitem__(self, name: str) -> Any:
        if name not in vars(self):
            raise KeyError(self._missing_message(name))
        return vars(self)[name]

    def __getattr__(self, name: str) -> float:
        raise AttributeError(self._missing_message(name))

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __repr__(self) -> str:
        return f"Inputs({vars(self)})"

    def _missing_message(self, name: str) -> str:
        return f"{name} is not among the policy's `reads`. {suggest(str(name), vars(self))}"


@dataclass(frozen=True)
class Source:
    code: UserCode  # as loaded with the scenario; each run imports its own copy
    name: str


def _read_source(given: Any) -> Source:
    file, _, name = str(given).rpartition(":")
    if not file.endswith(".py"):
        raise ConfigError(f"is {given}. Write the file and the function or class, as in ./hold.py:hold.")
    path = locate(given, file)
    if not path.is_file():
        raise ConfigError(f"names {file}, but there is no file {path}. Paths are relative to this file.")
    try:
        code = UserCode(path)
    except ConfigError as error:
        raise ConfigError(str(error)) from error  # drop the error's key, which is `kind`
    members = vars(code.module)
    if isinstance(members.get(name), BlockDefinition):
        raise ConfigError(f"names {name}, which is decorated as a compiled block. Write kind: {given} instead.")
    if not callable(members.get(name)):
        known = [key for key, value in members.items() if callable(value)]
        raise ConfigError(f"names {name}, which is not a function or class in {file}. {suggest(name, known)}")
    add_companions(given, code.files())
    return Source(code, name)


def _in_si(given: Any) -> Any:
    """Convert the Booleans, integers and quantities in a parameter, since every scalar is read from a file as text."""
    if isinstance(given, list):
        return [_in_si(item) for item in given]
    if isinstance(given, dict):
        return {key: _in_si(item) for key, item in given.items()}
    if str(given).lower() in ("true", "false"):
        return str(given).lower() == "true"
    if re.fullmatch(r"[-+]?\d+", str(given)):
        return int(given)
    if isinstance(given, str) and re.match(rf"[-+\N{{MINUS SIGN}}]?{NUMBER}", given):
        return parse_quantity(given).value
    return given


def _inputs_of(values: Sequence[float], sizes: Mapping[str, int]) -> Inputs:
    remaining = map(float, values)
    return Inputs(
        {name: np.fromiter(remaining, float, size) if size else next(remaining) for name, size in sizes.items()}
    )


def _outputs_of(result: Any, names: Mapping[str, int], policy: str) -> list[float]:
    """Validate a policy's return value, and return its outputs in the order of `writes`."""
    if not isinstance(result, Mapping):
        if len(names) > 1:
            raise TypeError(f"{policy} returned {result!r}; it must return a mapping with {', '.join(names)}")
        result = dict.fromkeys(names, result)
    outputs = []
    for name, size in names.items():
        if name not in result:
            raise ValueError(f"{policy} returned no {name}; it returned {', '.join(map(str, result)) or 'nothing'}")
        try:
            values = np.reshape(result[name], size) if size else [result[name]]
            outputs += [float(value.__float__()) for value in values]  # unlike float() alone, this rejects text
        except (AttributeError, TypeError, ValueError):
            expected = f"{size} numbers" if size else "a number"
            raise TypeError(f"{policy} returned {result[name]!r} for {name}, which is not {expected}") from None
    return outputs


class PythonPolicy(Hosted):
    """Any Python callable, or a class of them, called at its own rate outside the tick."""

    function: Annotated[Source, PlainValidator(_read_source), WithJsonSchema({"type": "string"})] = Field(
        description="The callable or class, as `FILE.py:NAME`."
    )
    parameters: dict[Identifier, Annotated[Any, PlainValidator(_in_si), WithJsonSchema({})]] = Field(
        default={}, description="Keyword arguments for the class, or else for each call, with quantities in SI."
    )
    files: list[ExistingFile] = Field(
        default=[], description="Extra files to fingerprint, such as weights that are opened during the run."
    )

    def settings(self) -> Mapping[str, Any]:
        """Omit `files`, since files are fingerprinted by content, whether they are listed or opened by the code."""
        keys = {key: value for key, value in super().settings().items() if key != "files"}
        return keys | {"function": self.function.name, "parameters": sorted(self.parameters.items())}

    def block_spec(self) -> BlockSpec:
        found = getattr(self.function.code.module, self.function.name)
        if inspect.isclass(found):
            self._check_call(found, (), self.parameters, "parameters")
            if not any("__call__" in vars(parent) for parent in found.__mro__):
                raise ConfigError(
                    f"names {self.function.name}, which lacks __call__(self, inputs, time_s).", "function"
                )
        else:
            self._check_call(found, ("inputs", "time_s"), self.parameters, "function")
        return self.mailbox_spec(self._start, self.files, self.function.code)

    def _check_call(self, target: Any, arguments: tuple[str, ...], keywords: Mapping[str, Any], key: str) -> None:
        try:
            signature = inspect.signature(target)
        except ValueError:  # compiled code may have none
            return
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            call = f"{self.function.name}({', '.join([*arguments, *(f'{name}=...' for name in keywords)])})"
            raise ConfigError(f"would result in the call {call}, which fails: {error}.", key) from error

    def _start(self) -> HostedPolicy:
        """Create the policy for one run. The file is executed again, so that its globals are reset too."""
        name, reads, writes = self.function.name, sizes_of(self.inputs), sizes_of(self.outputs)
        code, parameters = UserCode(self.function.code.path), deepcopy(self.parameters)
        found = getattr(code.module, name)
        with code.isolated(), code.recording():
            policy: Any = found(**parameters) if inspect.isclass(found) else partial(found, **parameters)

        def step(inputs: Sequence[float], time_s: float) -> list[float]:
            named = _inputs_of(inputs, reads)
            # Isolating takes about a millisecond, so only code that imports inside a function pays for it.
            with code.isolated() if code.imports_late else nullcontext(), code.recording():
                result = policy(named, time_s)
            return _outputs_of(result, writes, name)

        return HostedPolicy(step, code)
