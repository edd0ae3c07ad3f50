"""Rig keys that refer to a DBC file, shared by the driver, the sensor, the rest bus and the faults."""

from typing import Annotated

from pydantic import BeforeValidator

from twinrig.config.fields import Config, ExistingFile, Integer, Unit
from twinrig.drivers.signals import Scale
from twinrig.sdk.checksum import Checksum


def from_name(given: object) -> object:
    """Expand the shorthand `Message.Signal` to `{signal: Message.Signal}`."""
    return {"signal": given} if isinstance(given, str) else given


def as_list(given: object) -> object:
    return given if isinstance(given, list) else [given]


class NumberConfig(Config):
    """A numeric signal."""

    signal: str
    unit: Scale | None = None  # replaces the DBC's unit
    wraps: Annotated[float, Unit("rad", above=0)] | None = None  # the angle at which the signal wraps


Number = Annotated[NumberConfig, BeforeValidator(from_name, json_schema_input_type=NumberConfig | str)]
# Names from the signal's value table, or raw integers.
Values = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=list[str | int] | str | int)]
Names = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=list[str] | str)]
Checksums = Annotated[list[Checksum], BeforeValidator(as_list, json_schema_input_type=list[Checksum] | Checksum)]


class DbcFileConfig(Config):
    """A DBC file, with the id offset, rolling counters and checksums that the format cannot express."""

    file: ExistingFile
    id_offset: Integer = 0
    counter: Names = []
    checksum: Checksums = []


class DbcDeviceConfig(DbcFileConfig):
    fixed: dict[str, str] = {}  # signals with a constant value
