"""Policies, worlds, twins and plants, together called components: their base classes, decorators and loader."""

import ast
import dataclasses
import inspect
import textwrap
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, Field, PlainValidator, WithJsonSchema, create_model
from pydantic.fields import FieldInfo

from twinrig.config.document import Document, suggest
from twinrig.config.fields import Config, Identifier, Port, PortUnits, Unit, check_port, check_si_unit
from twinrig.config.registry import Group, load_plugin
from twinrig.config.units import parse_quantity
from twinrig.config.user_code import UserCode
from twinrig.config.vectors import Vectors
from twinrig.config.yaml_tree import add_companions, locate
from twinrig.loop.arrays import elements, flattened, port_of, sizes_of
from twinrig.loop.block import Block, assigned_fields, block
from twinrig.loop.instance import Memory
from twinrig.loop.jit import structs
from twinrig.loop.jit.loader import CompileError
from twinrig.loop.jit.structs import Record
from twinrig.loop.natives import Native
from twinrig.loop.program import Program
from twinrig.util.errors import ConfigError, KeyPath

HostedFunction = Callable[[Sequence[float], float], Sequence[float]]  # (inputs, time_s) -> outputs
ComponentKind = Literal["policy", "world", "twin", "plant"]
Ports = Mapping[str, PortUnits]  # each port's unit, and for an array its size too
ANY_UNIT = "any"  # of an input that takes a signal in any unit


class HostedPolicy(NamedTuple):
    """A running policy in plain Python, which is called from outside the tick."""

    step: HostedFunction
    code: UserCode | None = None  # the copy of the user's file that `step` runs


@dataclass(frozen=True)
class BlockSpec:
    """A block with its parameter values and wiring. `reads` and `writes` map its fields to their units."""

    block: Block
    parameters: Mapping[str, float]
    reads: Mapping[str, str]
    writes: Mapping[str, str]
    connect: Mapping[str, str]
    tables: Sequence[ArrayLike] = ()  # passed to the block as `Values` memories
    native: Native | None = None  # passed as one more memory, after the tables
    hosted: Callable[[], HostedPolicy] | None = None  # starts a fresh copy of a plain Python policy for each run
    files: Sequence[Path] = ()  # foreign code and its data, for the fingerprint. The main file comes first
    code: UserCode | None = None  # the user's Python file that defines the block
    ignores: Sequence[str] = ()  # inputs that have no effect with these parameters
    lane_tables: Sequence[ArrayLike] = ()  # tables that the block changes. They come first
    exchanged: tuple[int, int] = (0, 0)  # the number of inputs and outputs in a hosted policy's mailbox
    runtime: str = ""  # what evaluates it, where that depends on the user's model
    notes: Sequence[str] = ()  # what `twinrig lint` prints about it
    keys: Mapping[str, KeyPath] = field(default_factory=dict)  # the key that connects a field, if not under `connect`
    fixed_outputs: Mapping[str, float] = field(default_factory=dict)  # those that always have one value

    def key_of(self, name: str) -> KeyPath:
        """Return the key that connects a field, for an error message."""
        return self.keys.get(name, ("connect", port_of(name)))

    def memories(self, program: Program) -> list[Memory]:
        """Allocate the block's memories in a program."""
        own = [program.values(table, per_lane=True) for table in self.lane_tables]
        return [*own, *map(program.values, self.tables), *([program.native(self.native)] if self.native else [])]


class Component(Config):
    """The base class for the keys of a policy, a world or a twin."""

    kind: str = Field(default="", description="The name of an installed model, or your own as `./FILE.py:FUNCTION`.")
    connect: dict[str, str] = Field(default={}, description="The signal that each input and output is connected to.")

    def settings(self) -> Mapping[str, Any]:
        """Return the keys that determine the behaviour, for the fingerprint. Keys at their defaults are omitted."""
        fields = type(self).model_fields
        keys = sorted(fields.keys() - {"kind", "connect"})
        return {key: getattr(self, key) for key in keys if getattr(self, key) != fields[key].default}

    @property
    def schedule_ends_s(self) -> float:
        """The time until which a run must last for all of its stimulus to be sent."""
        return 0.0

    def check_timing(self, rate_hz: float, duration_s: float) -> None:
        """Raise ConfigError if the component cannot work at this rate, or within this duration."""

    def block_spec(self) -> BlockSpec:
        """Return the block that implements the component. Raises ConfigError if the keys do not allow one."""
        raise NotImplementedError

    def block_spec_on(self, vectors: Vectors) -> BlockSpec:
        """Return the block on a rig, with each array port connected element by element. Raises ConfigError."""
        return connect_elements(self.block_spec(), vectors)


def connect_elements(spec: BlockSpec, vectors: Vectors) -> BlockSpec:
    """Connect each array port element by element. Raises ConfigError."""
    connect = dict[str, str]()
    sizes = sizes_of(spec.reads) | sizes_of(spec.writes)
    for port, signal in spec.connect.items():
        try:
            signals, size = vectors.scalars(signal), sizes.get(port, 0)
        except ConfigError as error:
            raise ConfigError(str(error), "connect", port) from error
        if port in sizes and len(signals) != (size or 1):
            found, declared = (f"a vector of {n}" if n > 1 else "one value" for n in (len(signals), size))
            fix = "Connect another signal, or change the port's size. A group needs its rig."
            raise ConfigError(f"is {signal}, which is {found}, but the port is {declared}. {fix}", "connect", port)
        connect |= zip(elements(port, size) or [port], signals, strict=False)
    return dataclasses.replace(spec, connect=connect)


class Foreign(Component):
    """A component whose code cannot declare its signals. The file lists them with SI units, in the code's order."""

    reads: dict[Identifier, Port] = Field(
        default={}, description="The inputs in the code's order, each with its SI unit, or `[UNIT, SIZE]` for an array."
    )
    writes: dict[Identifier, Port] = Field(
        min_length=1, description="The outputs in the code's order, declared in the same way."
    )

    @property
    def inputs(self) -> dict[str, str]:
        """The unit of each input, with arrays written out."""
        return flattened(self.reads)

    @property
    def outputs(self) -> dict[str, str]:
        return flattened(self.writes)


def _parse_without_unit(given: Any) -> float:
    """Return the SI value of a parameter that is declared as a plain `float`."""
    quantity = parse_quantity(given)
    if quantity.text.lower().endswith("hz"):
        raise ConfigError(
            f"is {quantity.text}, which could be a frequency or a rotational speed, and the parameter has no unit. "
            'Declare one, as in Annotated[float, "Hz"], or write 1/s or turn/s.'
        )
    return quantity.value


_UNDECLARED_UNIT = Annotated[float, PlainValidator(_parse_without_unit), WithJsonSchema({"type": ["number", "string"]})]


@dataclass(frozen=True)
class BlockDefinition:
    """A function decorated with `@policy`, `@world`, `@twin` or `@plant`, and its declarations."""

    component_kind: ComponentKind
    block: Block
    fields: Mapping[str, tuple[Any, Any]]  # each parameter's type and default, for pydantic
    reads: Mapping[str, str]
    writes: Mapping[str, str]
    connect: Mapping[str, str] = field(default_factory=dict)
    code: UserCode | None = None  # the user's file that contains the definition

    @cached_property
    def keys(self) -> type[Component]:
        """The pydantic model that validates the block's keys in a scenario or rig file."""
        definition = self

        class Defined(Component):
            def block_spec(self) -> BlockSpec:
                numbers = {name: float(getattr(self, name)) for name in definition.fields}
                wiring = {**definition.connect, **self.connect}
                return BlockSpec(
                    definition.block,
                    numbers,
                    definition.reads,
                    definition.writes,
                    wiring,
                    code=definition.code,
                    ignores=definition.block.unused_reads,
                )

        fields: dict[str, Any] = dict(self.fields)
        if self.component_kind == "twin":  # the keys that the harness reads from any twin
            fields["delay"] = (Annotated[float, Unit("s", at_least=0, at_most=10)], 0.0)
            fields["horizon"] = (Annotated[float, Unit("s", above=0)], 0.1)
        return create_model(
            self.block.function.__name__, __base__=Defined, __doc__=self.block.function.__doc__, **fields
        )


def _decorator(component_kind: ComponentKind) -> Callable[..., Callable[[Callable[..., None]], BlockDefinition]]:
    def decorator(
        *,
        parameters: type | Mapping[str, str] | None = None,
        state: Iterable[str] | Mapping[str, float | Sequence[float]] | type[Record] = (),
        reads: Ports | type[Record] | None = None,
        writes: Ports | type[Record] | None = None,
        connect: Mapping[str, str] | None = None,
    ) -> Callable[[Callable[..., None]], BlockDefinition]:
        """Define a block: `function(inputs, outputs, parameters, state, clock)`, compiled into the tick.

        `reads` and `writes` map names to SI units. `connect` gives default signals for them. `parameters` is a class
        with annotated fields, or maps names to units. `state` lists names that start at 0, or gives initial values.
        A `Record` class can be given for `reads`, `writes` or `state`, so that mypy checks the function.
        An array port is declared as `("rad", 12)`, and an array in the state by a list of initial values.
        One for a group of rotary and linear axes has a unit for each element, as in `(("rad", "m"), 2)`.
        """
        fields = _fields_of(parameters)
        inputs, outputs, initial_values = _units_of_ports(reads), _units_of_ports(writes), _initial_state(state)
        declare = block(
            reads=list(inputs),
            writes=list(outputs),
            parameters=list(fields),
            state=initial_values,
            memories=(),
            own_clock=component_kind == "policy",
        )
        return lambda function: BlockDefinition(
            component_kind, declare(function), fields, inputs, outputs, connect or {}
        )

    decorator.__name__ = decorator.__qualname__ = component_kind
    return decorator


policy, world, twin, plant = _decorator("policy"), _decorator("world"), _decorator("twin"), _decorator("plant")


def _units_of_ports(ports: Ports | type[Record] | None) -> dict[str, str]:
    if isinstance(ports, type):
        return structs.units_of(ports)
    declared = dict(ports or {})
    for name in (name for name, port in declared.items() if isinstance(port, list | tuple)):
        try:
            declared[name] = check_port(declared[name])
        except ConfigError as error:
            raise TypeError(f"the port {name} {error}") from None
    return flattened(declared)


def _initial_state(state: Iterable[str] | Mapping[str, float | Sequence[float]] | type[Record]) -> dict[str, float]:
    if isinstance(state, type):
        return structs.first_values_of(state)
    values: dict[str, float] = {}
    for name, value in state.items() if isinstance(state, Mapping) else ((name, 0.0) for name in state):
        values |= zip(
            elements(name, np.size(value)) if np.ndim(value) else [name], np.ravel(value).tolist(), strict=True
        )
    return values


def _fields_of(parameters: Any) -> dict[str, tuple[Any, Any]]:
    """Return each parameter's type and default, from a mapping, dataclass, NamedTuple, pydantic model or class."""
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
        fields = {name: (_field_type(name, hints[name]), default) for name, default in defaults.items()}
    if reserved := set(fields) & set(Component.model_fields):
        raise TypeError(f"a parameter cannot be called {reserved.pop()}, since that key is reserved")
    return fields


def _field_type(name: str, hint: Any) -> Any:
    """Return a parameter's pydantic type. A `Field` as the last annotation is kept, for its description."""
    if typing.get_origin(hint) is Annotated and isinstance(info := hint.__metadata__[-1], FieldInfo):
        *rest, _ = typing.get_args(hint)
        return Annotated[_field_type(name, Annotated[*rest] if len(rest) > 1 else rest[0]), info]
    if hint is float:
        return _UNDECLARED_UNIT
    if hint in (int, bool):
        return hint
    for item in typing.get_args(hint)[1:] if typing.get_origin(hint) is Annotated else ():
        if isinstance(item, str | Unit):
            return Annotated[float, Unit(item) if isinstance(item, str) else item]
    raise TypeError(f'parameter {name} must be a float, an int, a bool, or like Annotated[float, "rad/s"]')


_GROUPS: dict[ComponentKind, Group] = {"policy": "policies", "world": "worlds", "twin": "twins", "plant": "plants"}


def load_component(
    document: Document, path: KeyPath, component_kind: ComponentKind, default_kind: str | None = None
) -> Component:
    """Validate the keys at `path` against the component that their `kind` names."""
    with document.locating(*path):
        keys = component_keys(document.at(path).get("kind", default_kind), component_kind)
    return document.validate(keys, path)


def component_keys(kind: Any, component_kind: ComponentKind) -> type[Component]:
    """Return the model of the keys of an installed kind, or of `./file.py:function`. Raises ConfigError."""
    if isinstance(kind, str) and ".py" in kind:
        found = _load_from_file(kind)
        if not isinstance(found, BlockDefinition) or found.component_kind != component_kind:
            raise ConfigError(f"is {kind}, which is not decorated with @twinrig.{component_kind}(...).", "kind")
    else:
        found = load_plugin(_GROUPS[component_kind], kind, "kind")
    if isinstance(found, BlockDefinition):
        _check_definition(found)
    keys: type[Component] = keys_of(found)
    return keys


def units_of(keys: type[BaseModel]) -> dict[str, Unit]:
    """Return the unit of each key that holds a single quantity."""
    units = {}
    for name, info in keys.model_fields.items():
        options = typing.get_args(info.annotation) if typing.get_origin(info.annotation) is typing.Union else ()
        metadata = [*info.metadata, *(item for option in options for item in getattr(option, "__metadata__", ()))]
        if unit := next((item for item in metadata if isinstance(item, Unit)), None):
            units[name] = unit
    return units


def keys_of(plugin: Any) -> Any:
    """Return the model of a plug-in's keys. A plug-in is either that model or a `BlockDefinition`."""
    return plugin.keys if isinstance(plugin, BlockDefinition) else plugin


def _check_definition(definition: BlockDefinition) -> None:
    try:
        definition.block.check_fields()
    except CompileError as error:
        raise ConfigError(f"has an error: {error}", "kind") from error
    if definition.component_kind != "twin":
        _check_outputs_are_assigned(definition.block)
    for name, unit in {**definition.reads, **definition.writes}.items():
        try:
            check_si_unit(unit)
        except ConfigError as error:
            raise ConfigError(f"declares {name}, which {error}", "kind") from error


def _check_outputs_are_assigned(defined: Block) -> None:
    """Refuse an output that the function never assigns. It would stay 0, and a check on it could not fail."""
    code = defined.function.__code__
    record, (lines, first_line) = code.co_varnames[1], inspect.getsourcelines(defined.function)
    nodes = list(ast.walk(ast.parse(textwrap.dedent("".join(lines)))))
    uses = {node for node in nodes if isinstance(node, ast.Name) and node.id == record}
    fields = [node for node in nodes if isinstance(node, ast.Attribute) and node.value in uses]
    if len(fields) < len(uses):  # the whole record is used, for example by a helper that may assign anything
        return
    assigned = {node.attr for node in assigned_fields(nodes) if node in fields}
    indexed = {node.value for node in nodes if isinstance(node, ast.Subscript)}
    arrays = {port_of(name) for name in defined.writes if name.endswith("]")}
    assigned |= {node.attr for node in fields if node.attr in arrays and node not in indexed}  # as when passed on
    for name in (name for name in sizes_of(defined.writes) if name not in assigned):
        same_name = (
            n.lineno for n in nodes if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store)
        )
        place = f"{code.co_filename}:{first_line + min(same_name, default=1) - 1}"
        fix = f"Write {record}.{name} = ..., or remove it from `writes`."
        raise ConfigError(f"has an error: {place}: the output {name} is never assigned. {fix}", "kind")


def _load_from_file(kind: str) -> Any:
    """Run the user's file, and return the member that `kind` names."""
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
