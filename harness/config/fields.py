"""The base class of all file schemas, and the types of their fields."""

import math
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainValidator, WithJsonSchema
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import core_schema

from twinrig.config.units import Quantity, dimension_of, parse_quantity, parse_unit
from twinrig.config.yaml_tree import locate
from twinrig.loop.arrays import MAX_ELEMENTS
from twinrig.util.errors import ConfigError

PortUnits = str | tuple[str | tuple[str, ...], int]  # an array has one unit, or one for each element, and its size


class Config(BaseModel):
    """The base class of a group of keys in a file. It refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, use_attribute_docstrings=False)


@dataclass(frozen=True)
class Unit:
    """An annotation that makes a float a quantity: `Annotated[float, Unit("rad/s", at_least=0)]`. Bounds are in SI."""

    unit: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None

    def read(self, given: object) -> float:
        """Parse a quantity, check its dimension and bounds, and return it in SI. Raises ConfigError."""
        quantity = parse_quantity(given)
        value = quantity.to(self.unit)
        if self.at_least == 0 and self.at_most == 1 and not self.unit and 1 < value <= 100 and "%" not in quantity.text:
            raise ConfigError(f"is {quantity.text}; it must be from 0 to 1. Write {value:g} % or {value / 100:g}.")
        for bound, relation, is_violated in (
            (self.at_least, "at least", value < (self.at_least or 0)),
            (self.above, "more than", value <= (self.above or 0)),
            (self.at_most, "at most", value > (self.at_most or 0)),
        ):
            if bound is not None and is_violated:
                size, unit = (100 * bound, "%") if "%" in quantity.text else (bound / self._factor, self.unit)
                raise ConfigError(f"is {quantity.text}; it must be {relation} " + f"{size:.10g} {unit}".rstrip() + ".")
        return value

    @property
    def _factor(self) -> float:
        return parse_unit(self.unit)[0]

    def __get_pydantic_core_schema__(self, source: object, handler: object) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(self.read)

    def __get_pydantic_json_schema__(self, schema: object, handler: object) -> JsonSchemaValue:
        if self.unit:
            return {"type": "string", "description": f"A number with a unit that converts to {self.unit}"}
        return {"type": ["number", "string"], "description": "A bare number or a percentage"}


def _read_integer(given: object) -> object:
    if isinstance(given, str) and re.fullmatch(r"0[xX][0-9a-fA-F]+", given):
        return int(given, 16)
    if isinstance(given, str) and re.fullmatch(r"0\d+", given):
        raise ConfigError(f"is {given}, which some tools read as octal. Write it without the leading zero.")
    return given


def _check_identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ConfigError(f"is {name!r}; it becomes part of signal names, so use letters, digits and _ only.")
    return name


def _check_label(name: str) -> str:
    if not name.strip() or any(unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp") for letter in name):
        raise ConfigError("must be one line of text.")
    return name


def check_si_unit(unit: object) -> str:
    """Return the declared unit of a signal as text. Raises ConfigError unless it is SI."""
    text = "" if unit in (None, "1") else str(unit)
    factor, dimension = parse_unit(text)
    if abs(factor - 1) > 1e-12:
        raise ConfigError(f"is in {unit}, but signals are SI. Declare it in {dimension}.")
    return text


def check_port(given: object) -> PortUnits:
    """Return the declaration of a port: an SI unit, or for an array that and its size. Raises ConfigError."""
    if not isinstance(given, list | tuple):
        return check_si_unit(given)
    if len(given) != 2 or not str(given[1]).isdecimal() or not 0 < int(given[1]) <= MAX_ELEMENTS:
        raise ConfigError(f"must be a unit, or for an array a unit and a size up to {MAX_ELEMENTS}, as in [rad, 12].")
    units, size = given[0], int(given[1])
    if not isinstance(units, list | tuple):
        return check_si_unit(units), size
    if len(units) != size:
        raise ConfigError(f"has {len(units)} units for {size} elements. Give one for all, or one for each.")
    return tuple(map(check_si_unit, units)), size


def _existing_file(given: object) -> Path:
    if not isinstance(given, str):
        raise ConfigError("must be a file's path.")
    path = locate(given)
    if not path.is_file():
        raise ConfigError(f"is {given}, but there is no file {path}. Paths are relative to the file that names them.")
    return path


def read_lead(given: object) -> float:
    """Return the travel for one turn, in m, from a length or a length per angle. Raises ConfigError."""
    quantity = parse_quantity(given)
    if quantity.dimension == dimension_of("m/rad"):
        return float(f"{Unit('m/rad', above=0).read(quantity) * math.tau:.13g}")  # 10 mm/turn is then 10 mm
    return Unit("m", above=0).read(quantity)


class _LeadUnit(Unit):
    def read(self, given: object) -> float:
        return read_lead(given)


Lead = Annotated[float, _LeadUnit("m")]
Integer = Annotated[int, BeforeValidator(_read_integer)]
Identifier = Annotated[str, AfterValidator(_check_identifier)]
Label = Annotated[str, AfterValidator(_check_label)]
ExistingFile = Annotated[Path, PlainValidator(_existing_file), WithJsonSchema({"type": "string"})]
SiUnit = Annotated[str, PlainValidator(check_si_unit), WithJsonSchema({"type": ["string", "null", "integer"]})]
Port = Annotated[
    PortUnits, PlainValidator(check_port), WithJsonSchema({"type": ["string", "null", "integer", "array"]})
]
AnyQuantity = Annotated[Quantity, PlainValidator(parse_quantity), WithJsonSchema({"type": ["number", "string"]})]
Number = Annotated[float, Unit("")]
Fraction = Annotated[float, Unit("", at_least=0, at_most=1)]
Time = Annotated[float, Unit("s", at_least=0)]
Duration = Annotated[float, Unit("s", above=0)]
Angle = Annotated[float, Unit("rad")]
Speed = Annotated[float, Unit("rad/s", above=0)]
Torque = Annotated[float, Unit("N*m", at_least=0)]
Voltage = Annotated[float, Unit("V")]
Temperature = Annotated[float, Unit("degC")]


def _check_version(given: object) -> int:
    if str(given) != "1":
        raise ConfigError(f"is {given}, but this twinrig reads version 1. Write `version: 1`, or upgrade twinrig.")
    return 1


FileVersion = Annotated[int, PlainValidator(_check_version), WithJsonSchema({"const": 1})]
