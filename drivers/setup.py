"""What drivers share in telling which device is on a link.

What one of a device's numbers is worth: a unit such as `rpm`, or a quantity such as `-0.01 N*m`.
"""

import re
from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema

from twinrig.config.units import Quantity, parse_quantity
from twinrig.sdk.link import OTHER_COMMANDER, Finding
from twinrig.util.errors import ConfigError

# What a sensor's signal of that name must measure, since it may stand for an axis's.
SHAFT = {"position": "rad", "velocity": "rad/s", "torque": "N*m"}


def other_commander(found: str) -> Finding:
    return Finding("problem", OTHER_COMMANDER, found, "Stop that program or unplug that controller.")


def emulated_serial_number(own: str | None, of_rig: str | None, pattern: str, default: int) -> int:
    """The emulator's own; or else the one that the rig expects, if such a device could have it."""
    given = own or (of_rig if re.fullmatch(pattern, of_rig or "") else None)
    return int(given, 16) if given else default


def parse_measure(given: Any) -> Quantity:
    is_bare_unit = isinstance(given, str) and not re.match(r"\s*[-+.\d](?!\s*/)", given)
    measure = parse_quantity(f"1 {given}" if is_bare_unit else given)
    if measure.value == 0:
        raise ConfigError("is zero. Give what 1 on the wire is worth, as in 0.01 N*m.")
    return measure


Measure = Annotated[Quantity, PlainValidator(parse_measure), WithJsonSchema({"type": ["number", "string"]})]
