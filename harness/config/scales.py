"""Scale factors: the physical value of 1 in a device's data."""

import re
from typing import Annotated

from pydantic import PlainValidator, WithJsonSchema

from twinrig.config.units import Quantity, parse_quantity
from twinrig.util.errors import ConfigError


def parse_scale(given: str | float) -> Quantity:
    """Parse a quantity, or a bare unit as 1 of that unit."""
    is_bare_unit = isinstance(given, str) and not re.match(r"\s*[-+.\d](?!\s*/)", given)
    scale = parse_quantity(f"1 {given}" if is_bare_unit else given)
    if scale.value == 0:
        raise ConfigError("is zero. Give the physical value of 1 in the device's data, as in 0.01 N*m.")
    return scale


# The physical value of 1 in a device's data: a unit such as `rpm`, or a quantity such as `-0.01 N*m`.
Scale = Annotated[Quantity, PlainValidator(parse_scale), WithJsonSchema({"type": ["number", "string"]})]
