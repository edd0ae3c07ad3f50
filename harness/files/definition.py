"""The decorators that define a policy, a world or a twin."""

import dataclasses
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, PlainValidator, WithJsonSchema, create_model

from twinrig.files.design import Component, Design
from twinrig.files.errors import Problem
from twinrig.files.keys import Unit
from twinrig.files.units import parse_quantity
from twinrig.files.user_code import UserCode
from twinrig.loop.block import Block, block

Sort = Literal["policy", "world", "twin"]


def _read_undeclared(given: Any) -> float:
    quantity = parse_quantity(given)
    if quantity.text.lower().endswith("hz"):
        raise Problem(
            f"is {quantity.text}, which could be a rate or a speed, and the block declares no unit for it. "
            'Declare one, as in Annotated[float, "Hz"], or write 1/s or turn/s.'
        )
    return quantity.value


_UNDECLARED_UNIT = Annotated[float, PlainValidator(_read_undeclared), WithJsonSchema({"type": ["number", "string"]})]


@dataclass(frozen=True)
class Definition:
    """What `@policy`, `@world` and `@twin` return."""

    sort: Sort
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
            def design(self) -> Design:
                numbers = {name: float(getattr(self, name)) for name in definition.fields}
                wiring = {**definition.connect, **self.connect}
                return Design(
                    definition.block, numbers, definition.reads, definition.writes, wiring, code=definition.code
                )

        fields: dict[str, Any] = dict(self.fields)
        if self.sort == "twin":  # the keys that the harness reads from any twin
            fields["delay"] = (Annotated[float, Unit("s", at_least=0, at_most=10)], 0.0)
            fields["horizon"] = (Annotated[float, Unit("s", above=0)], 0.1)
        return create_model(
            self.block.function.__name__, __base__=Defined, __doc__=self.block.function.__doc__, **fields
        )


def _decorator(sort: Sort) -> Callable[..., Callable[[Callable[..., None]], Definition]]:
    def decorator(
        *,
        parameters: type | Mapping[str, str] | None = None,
        state: Iterable[str] | Mapping[str, float] = (),
        reads: Mapping[str, str] | None = None,
        writes: Mapping[str, str] | None = None,
        connect: Mapping[str, str] | None = None,
    ) -> Callable[[Callable[..., None]], Definition]:
        """Define a block: `function(inputs, outputs, parameters, state, clock)`, compiled into the tick.

        `reads` and `writes` map names to SI units. `connect` gives default signals for them. `parameters` is a class
        with annotated fields, or maps names to units. `state` lists names that start at 0, or gives first values.
        """
        fields = _fields_of(parameters)
        declare = block(
            reads=reads or {}, writes=writes or {}, parameters=fields, state=state, own_clock=sort == "policy"
        )
        return lambda function: Definition(sort, declare(function), fields, reads or {}, writes or {}, connect or {})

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
