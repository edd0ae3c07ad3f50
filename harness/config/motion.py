"""Linear motion. It has the equations of rotary motion, so only its units and its defaults differ."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import core_schema

from twinrig.config.fields import Unit
from twinrig.config.units import Dimension, Quantity, dimension_of, parse_quantity
from twinrig.util.errors import ConfigError

_LINEAR_UNITS = {
    "rad": "m",
    "rad/s": "m/s",
    "rad/s^2": "m/s^2",
    "N*m": "N",
    "N*m/s": "N/s",
    "N*m/rad": "N/m",
    "N*m*s/rad": "N*s/m",
    "kg*m^2": "kg",
}
_travel_m_per_rad: ContextVar[float | None] = ContextVar("travel_m_per_rad", default=None)


def unit_for(unit: str, is_linear: bool) -> str:
    """Return a rotary unit's linear counterpart if the motion is linear, and otherwise the unit itself."""
    pairs = _LINEAR_UNITS.items() if is_linear else ()
    return next((linear for rotary, linear in pairs if dimension_of(rotary) == dimension_of(unit)), unit)


def unit_like(unit: str, given: Quantity | None) -> str:
    """Return a rotary unit, or its linear counterpart if a quantity has that. A scenario is read without its rig."""
    linear = unit_for(unit, True)
    return linear if given and given.dimension == dimension_of(linear) else unit


def unit_name(dimension: Dimension) -> str:
    """Return the unit of a dimension that belongs to an axis, such as N/m and not kg/s^2."""
    return next((unit for unit in _LINEAR_UNITS.values() if dimension_of(unit) == dimension), str(dimension))


def check_motion(unit: str, required: str, axis: str, *where: str) -> None:
    """Raise ConfigError unless a value in `unit` fits an axis that takes `required`."""
    if dimension_of(unit) != dimension_of(required):
        motion = "linear" if required in _LINEAR_UNITS.values() else "rotary"
        raise ConfigError(f"is in {unit}, but {axis} is {motion}. Give {axis} a value in {required}.", *where)


@contextmanager
def reading_axis(travel_m_per_rad: float | None) -> Iterator[None]:
    """Read the keys that have an `OutputUnit` as those of a linear axis, or with None as those of a rotary one."""
    token = _travel_m_per_rad.set(travel_m_per_rad)
    try:
        yield
    finally:
        _travel_m_per_rad.reset(token)


def travel_being_read() -> float | None:
    """Return the argument of the innermost `reading_axis`."""
    return _travel_m_per_rad.get()


class OutputUnit(Unit):
    """The rotary unit of a key at an axis's output. On a linear axis, the key takes the linear counterpart."""

    def read(self, given: object) -> float:
        is_linear, quantity = travel_being_read() is not None, parse_quantity(given)
        unit, other = unit_for(self.unit, is_linear), unit_for(self.unit, not is_linear)
        if other != unit and quantity.dimension == dimension_of(other):
            motion, fix = ("linear", "") if is_linear else ("rotary", ", or make the axis linear with `lead`")
            problem = f"is {quantity.text}, which does not convert to {unit}: the axis is {motion}."
            raise ConfigError(f"{problem} Write it in {unit}{fix}.")
        return Unit.read(replace(self, unit=unit), quantity)


Position = Annotated[float, OutputUnit("rad")]
OutputSpeed = Annotated[float, OutputUnit("rad/s", above=0)]
OutputTorque = Annotated[float, OutputUnit("N*m", at_least=0)]


@dataclass(frozen=True)
class ByMotion:
    """The values of a key that applies to several axes: one for the rotary ones, one for the linear ones, or both."""

    unit: str  # the rotary one
    values: Mapping[bool, float]  # by whether the axis is linear

    def for_axis(self, axis: str, is_linear: bool, *where: str) -> float:
        """Raises ConfigError if the key has no value for that motion."""
        if is_linear not in self.values:
            motion, unit = "linear" if is_linear else "rotary", unit_for(self.unit, is_linear)
            fix = f"Write it in {unit}, or list one of each, as in [1 {self.unit}, 1 {unit_for(self.unit, True)}]."
            raise ConfigError(f"has no value for {axis}, which is {motion}. {fix}", *where)
        return self.values[is_linear]


class PerMotion(Unit):
    """The rotary unit of a `ByMotion` key, which takes a rotary or a linear quantity, or a list with one of each."""

    def _read_each(self, given: object) -> ByMotion:
        quantities = [parse_quantity(one) for one in (given if isinstance(given, list) and given else [given])]
        units = [unit_like(self.unit, quantity) for quantity in quantities]
        values = {
            unit != self.unit: replace(self, unit=unit).read(one) for unit, one in zip(units, quantities, strict=True)
        }
        if len(values) < len(quantities):
            raise ConfigError(
                f"can have one value in {self.unit}, and one in {unit_for(self.unit, True)}. Delete the others."
            )
        return ByMotion(self.unit, values)

    def __get_pydantic_core_schema__(self, source: object, handler: object) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(self._read_each)

    def __get_pydantic_json_schema__(self, schema: object, handler: object) -> JsonSchemaValue:
        return {**super().__get_pydantic_json_schema__(schema, handler), "type": ["string", "array"]}


def scale_defaults(keys: BaseModel, *names: str) -> None:
    """While a linear axis is read, convert these keys' defaults from radians to the travel that they amount to."""
    if travel := travel_being_read():
        fields = type(keys).model_fields
        vars(keys).update({name: fields[name].default * travel for name in names if name not in keys.model_fields_set})
