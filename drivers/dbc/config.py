"""Rig keys that refer to a DBC file, shared by the driver, the sensor, the rest bus and the faults."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from twinrig.sdk import Checksum, Config, ExistingFile, Integer, Scale, Unit


def from_name(given: object) -> object:
    """Expand the shorthand `Message.Signal` to `{signal: Message.Signal}`."""
    return {"signal": given} if isinstance(given, str) else given


def as_list(given: object) -> object:
    return given if isinstance(given, list) else [given]


class NumberConfig(Config):
    """A numeric signal."""

    signal: str = Field(description="The DBC signal, as `Message.Signal`.")
    unit: Scale | None = Field(
        default=None,
        description="The value of 1 in the DBC's scaled signal, such as `0.001 N*m`; by default, the DBC's unit.",
    )
    wraps: Annotated[float, Unit("rad", above=0)] | None = Field(
        default=None, description="The angle at which the signal wraps around, such as `1 turn`."
    )


Number = Annotated[NumberConfig, BeforeValidator(from_name, json_schema_input_type=NumberConfig | str)]
# Names from the signal's value table, or raw integers.
Values = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=list[str | int] | str | int)]
Names = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=list[str] | str)]
Checksums = Annotated[list[Checksum], BeforeValidator(as_list, json_schema_input_type=list[Checksum] | Checksum)]


class DbcFileConfig(Config):
    """A DBC file, with the id offset, rolling counters and checksums that the format cannot express."""

    file: ExistingFile = Field(description="The DBC file.")
    id_offset: Integer = Field(
        default=0, description="A number that is added to every CAN id, for a file that was written for another node."
    )
    counter: Names = Field(
        default=[], description="The rolling counter signals, each as `Signal`, `Message.Signal` or a pattern."
    )
    checksum: Checksums = Field(
        default=[], description="The checksum, or a list of them, of which each message uses the first that matches."
    )


class DbcDeviceConfig(DbcFileConfig):
    fixed: dict[str, str] = Field(
        default={},
        description="Signals with a constant value, such as a node id; frames with another value are ignored.",
    )
