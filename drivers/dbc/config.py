"""The keys with which a rig points into a DBC file. The driver and the sensor share them."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from twinrig.config.fields import Config, ExistingFile, Integer, Unit
from twinrig.drivers.setup import Measure
from twinrig.sdk.checksum import Checksum


def from_name(given: Any) -> Any:
    return {"signal": given} if isinstance(given, str) else given


def as_list(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


class NumberConfig(Config):
    signal: str
    unit: Measure | None = None  # what 1 of the DBC's scaled value is worth
    wraps: Annotated[float, Unit("rad", above=0)] | None = None  # for an angle that starts again after this much


Number = Annotated[NumberConfig, BeforeValidator(from_name, json_schema_input_type=NumberConfig | str)]
# Names from the signal's value table, or raw integers.
Values = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=list[str | int] | str | int)]
Names = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=list[str] | str)]
Checksums = Annotated[list[Checksum], BeforeValidator(as_list, json_schema_input_type=list[Checksum] | Checksum)]


class Guarded(Config):
    """A DBC file, and what it does not say about its messages."""

    file: ExistingFile
    id_offset: Integer = 0
    counter: Names = []
    checksum: Checksums = []


class Described(Guarded):
    """A device that a DBC file describes."""

    fixed: dict[str, str] = {}  # signals that always have one value
