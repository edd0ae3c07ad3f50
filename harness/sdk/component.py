"""Finds the policy, world or twin that a file's `kind` names.

What every policy, world and twin is to the harness: keys that give a block with its numbers and wiring.

The decorators that define a policy, a world or a twin.
"""

import dataclasses
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from numpy.typing import ArrayLike
from pydantic import BaseModel, Field, PlainValidator, WithJsonSchema, create_model

from twinrig.config.document import Document, suggest
from twinrig.config.fields import Config, Identifier, SiUnit, Unit, check_si_unit
from twinrig.config.registry import Group, load_plugin
from twinrig.config.units import parse_quantity
from twinrig.config.user_code import UserCode
from twinrig.config.yaml_tree import add_companions, locate
from twinrig.loop.block import Block, block
from twinrig.loop.jit import structs
from twinrig.loop.jit.loader import CompileError
from twinrig.loop.jit.structs import Record
from twinrig.loop.machine import Memory
from twinrig.loop.natives import Native
from twinrig.loop.program import Program
from twinrig.util.errors import ConfigError, KeyPath

HostedFunction = Callable[[Sequence[float], float], Sequence[float]]

ComponentKind = Literal["policy", "world", "twin"]

__all__ = [
    "BlockDefinition",
    "BlockSpec",
    "Component",
    "Foreign",
    "HostedPolicy",
    "component_keys",
    "keys_of",
    "load_component",
    "policy",
    "twin",
    "units_of",
    "world",
]  # fmt: skip


class HostedPolicy(NamedTuple):
    step: HostedFunction  # from inputs and time to outputs
    code: UserCode | None = None  # the copy of the user's file that `step` runs


@dataclass(frozen=True)
class BlockSpec:
    """A block with its numbers and its wiring. `reads` and `writes` map its fields to their units."""

    block: Block
    parameters: Mapping[str, float]
    reads: Mapping[str, str]
    writes: Mapping[str, str]
    connect: Mapping[str, str]
    tables: Sequence[ArrayLike] = ()  # its memories, which are `VALUES`
    native: Native | None = None  # one more memory, after those
    hosted: Callable[[], HostedPolicy] | None = None  # starts code in plain Python, afresh for each run
    files: Sequence[Path] = ()  # foreign code and its data, for the fingerprint. The main file comes first
    code: UserCode | None = None  # the user's Python file that defines it
    ignores: Sequence[str] = ()  # inputs that have no effect with these parameters

    def memories(self, program: Program) -> list[Memory]:
        return [*map(program.values, self.tables), *([program.native(self.native)] if self.native else [])]


class Component(Config):
    kind: str = ""
    connect: dict[str, str] = {}

    def settings(self) -> Mapping[str, Any]:
        """Return the keys that set its behaviour, for its fingerprint. Those at their defaults are left out."""
        fields = type(self).model_fields
        keys = sorted(fields.keys() - {"kind", "connect"})
        return {key: getattr(self, key) for key in keys if getattr(self, key) != fields[key].default}

    @property
    def schedule_ends_s(self) -> float:
        """The time until which a run must last for all of its stimulus to be sent."""
        return 0.0

    def check_timing(self, rate_hz: float, duration_s: float) -> None:
        """Raises Problem if it could not act in such a run."""

    def design(self) -> BlockSpec:
        """May raise Problem."""
        raise NotImplementedError


class Foreign(Component):
    """Code that cannot declare its own signals, so the file does: names and SI units, in the code's own order."""

    reads: dict[Identifier, SiUnit] = {}
    writes: Annotated[dict[Identifier, SiUnit], Field(min_length=1)]


def _read_undeclared(given: Any) -> float:
    quantity = parse_quantity(given)
    if quantity.text.lower().endswith("hz"):
        raise ConfigError(
            f"is {quantity.text}, which could be a rate or a speed, and the block declares no unit for it. "
            'Declare one, as in Annotated[float, "Hz"], or write 1/s or turn/s.'
        )
    return quantity.value


_UNDECLARED_UNIT = Annotated[float, PlainValidator(_read_undeclared), WithJsonSchema({"type": ["number", "string"]})]


@dataclass(frozen=True)
class BlockDefinition:
    """What `@policy`, `@world` and `@twin` return."""

    sort: ComponentKind
    block: Block
    fields: Mapping[str, tuple[Any, Any]]
    reads: Mapping[str, str]
    writes: Mapping[str, str]
    connect: Mapping[str, str] = field(default_factory=dict)
    code: UserCode | None = None  # the user's file that it was loaded from

    @cached_property
    def keys(self) -> type[Component]:
        definition = self

        class Defined(Component):
            def design(self) -> BlockSpec:
                numbers = {name: float(getattr(self, name)) for name in definition.fields}
                wiring = {**definition.connect, **self.connect}
                return BlockSpec(
                    definition.block, numbers, definition.reads, definition.writes, wiring, code=definition.code
                )

        fields: dict[str, Any] = dict(self.fields)
        if self.sort == "twin":  # the keys that the harness reads from any twin
            fields["delay"] = (Annotated[float, Unit("s", at_least=0, at_most=10)], 0.0)
            fields["horizon"] = (Annotated[float, Unit("s", above=0)], 0.1)
        return create_model(
            self.block.function.__name__, __base__=Defined, __doc__=self.block.function.__doc__, **fields
        )


def _decorator(sort: ComponentKind) -> Callable[..., Callable[[Callable[..., None]], BlockDefinition]]:
    def decorator(
        *,
        parameters: type | Mapping[str, str] | None = None,
        state: Iterable[str] | Mapping[str, float] | type[Record] = (),
        reads: Mapping[str, str] | type[Record] | None = None,
        writes: Mapping[str, str] | type[Record] | None = None,
        connect: Mapping[str, str] | None = None,
    ) -> Callable[[Callable[..., None]], BlockDefinition]:
        """Define a block: `function(inputs, outputs, parameters, state, clock)`, compiled into the tick.

        `reads` and `writes` map names to SI units. `connect` gives default signals for them. `parameters` is a class
        with annotated fields, or maps names to units. `state` lists names that start at 0, or gives first values.
        A `Record` class can stand for `reads`, `writes` or `state`, so that mypy checks the function.
        """
        fields = _fields_of(parameters)
        inputs, outputs = (structs.units_of(one) if isinstance(one, type) else one or {} for one in (reads, writes))
        first_values = structs.first_values_of(state) if isinstance(state, type) else state
        declare = block(
            reads=list(inputs),
            writes=list(outputs),
            parameters=list(fields),
            state=first_values,
            memories=(),
            own_clock=sort == "policy",
        )
        return lambda function: BlockDefinition(sort, declare(function), fields, inputs, outputs, connect or {})

    decorator.__name__ = decorator.__qualname__ = sort
    return decorator


policy, world, twin = _decorator("policy"), _decorator("world"), _decorator("twin")


def _fields_of(parameters: Any) -> dict[str, tuple[Any, Any]]:
    """Each parameter's type and default, from a mapping, a dataclass, a NamedTuple, a pydantic model or any class."""
    if parameters is None:
        return {}
    if isinstance(parameters, Mapping):
        fields: dict[str, tuple[Any, Any]] = {name: (Annotated[float, Unit(u)], ...) for name, u in parameters.items()}
    else:
        hints = typing.get_type_hints(parameters, include_extras=True)
        if issubclass(parameters, BaseModel):
            defaults = {name: ... if f.is_required() else f.default for name, f in parameters.model_fields.items()}
        elif dataclasses.is_dataclass(parameters):
            defaults = {
                f.name: ... if f.default is dataclasses.MISSING else f.default for f in dataclasses.fields(parameters)
            }
        elif hasattr(parameters, "_field_defaults"):
            defaults = {name: parameters._field_defaults.get(name, ...) for name in hints}
        else:
            defaults = {name: getattr(parameters, name, ...) for name in hints}
        fields = {name: (_typed(name, hints[name]), default) for name, default in defaults.items()}
    if taken := set(fields) & set(Component.model_fields):
        raise TypeError(f"a parameter cannot be called {taken.pop()}, which is a key of every block")
    return fields


def _typed(name: str, hint: Any) -> Any:
    if hint is float:
        return _UNDECLARED_UNIT
    if hint in (int, bool):
        return hint
    for note in typing.get_args(hint)[1:] if typing.get_origin(hint) is Annotated else ():
        if isinstance(note, str | Unit):
            return Annotated[float, Unit(note) if isinstance(note, str) else note]
    raise TypeError(f'parameter {name} must be a float, an int, a bool or, say, Annotated[float, "rad/s"]')


_GROUPS: dict[ComponentKind, Group] = {"policy": "policies", "world": "worlds", "twin": "twins"}


def load_component(
    document: Document, path: KeyPath, sort: ComponentKind, default_kind: str | None = None
) -> Component:
    with document.locating(*path):
        keys = component_keys(document.at(path).get("kind", default_kind), sort)
    return document.validate(keys, path)


def component_keys(kind: Any, sort: ComponentKind) -> type[Component]:
    """Raises Problem."""
    if isinstance(kind, str) and ".py" in kind:
        found = _from_file(kind)
        if not isinstance(found, BlockDefinition) or found.sort != sort:
            raise ConfigError(f"is {kind}, which is not decorated with @twinrig.{sort}(...).", "kind")
    else:
        found = load_plugin(_GROUPS[sort], kind, "kind")
    if isinstance(found, BlockDefinition):
        _check_definition(found)
    keys: type[Component] = keys_of(found)
    return keys


def units_of(keys: type[BaseModel]) -> dict[str, Unit]:
    """Of the keys that are one quantity each."""
    units = {}
    for name, about in keys.model_fields.items():
        options = typing.get_args(about.annotation) if typing.get_origin(about.annotation) is typing.Union else ()
        notes = [*about.metadata, *(note for option in options for note in getattr(option, "__metadata__", ()))]
        if unit := next((note for note in notes if isinstance(note, Unit)), None):
            units[name] = unit
    return units


def keys_of(plugin: Any) -> Any:
    return plugin.keys if isinstance(plugin, BlockDefinition) else plugin


def _check_definition(definition: BlockDefinition) -> None:
    try:
        definition.block.check_fields()
    except CompileError as error:
        raise ConfigError(f"has a mistake: {error}", "kind") from error
    for name, unit in {**definition.reads, **definition.writes}.items():
        try:
            check_si_unit(unit)
        except ConfigError as problem:
            raise ConfigError(f"declares {name}, which {problem}", "kind") from problem


def _from_file(kind: str) -> Any:
    file, colon, name = kind.rpartition(":")
    if not colon or not file.endswith(".py"):
        raise ConfigError(f"is {kind}. Write the file and the function, as in ./hold.py:hold.", "kind")
    path = locate(kind, file)
    if not path.is_file():
        raise ConfigError(f"names {file}, but there is no file {path}. Paths are relative to this file.", "kind")
    code = UserCode(path)
    members = vars(code.module)
    add_companions(kind, code.files())
    if name not in members:
        blocks = [key for key, value in members.items() if isinstance(value, BlockDefinition)]
        raise ConfigError(f"names {name}, which {file} does not define. {suggest(name, blocks)}", "kind")
    return (
        dataclasses.replace(members[name], code=code) if isinstance(members[name], BlockDefinition) else members[name]
    )
