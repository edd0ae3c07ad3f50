"""The keys with which a file refers to the signals of described messages."""

from typing import Annotated

from pydantic import BeforeValidator, Field, WithJsonSchema

from twinrig.config.fields import Config, Unit
from twinrig.config.scales import Scale
from twinrig.sdk.checksum import Checksum


def from_name(given: object) -> object:
    """Expand the shorthand `Message.Signal` to `{signal: Message.Signal}`."""
    return {"signal": given} if isinstance(given, str) else given


def as_list(given: object) -> object:
    return given if isinstance(given, list) else [given]


class NumberConfig(Config):
    """A numeric signal."""

    signal: str = Field(description="The signal, as `Message.Signal`.")
    unit: Scale | None = Field(
        default=None,
        description="The value of 1 in the scaled signal, such as `0.001 N*m`; by default, the signal's own unit.",
    )
    wraps: Annotated[float, Unit("rad", above=0)] | None = Field(
        default=None, description="The angle at which the signal wraps around, such as `1 turn`."
    )


Number = Annotated[NumberConfig, BeforeValidator(from_name, json_schema_input_type=NumberConfig | str)]
Value = Annotated[str, WithJsonSchema({"type": ["string", "number"]})]
# Names from the signal's value table, or raw integers.
Values = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=list[str | int] | str | int)]
Names = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=list[str] | str)]
Checksums = Annotated[list[Checksum], BeforeValidator(as_list, json_schema_input_type=list[Checksum] | Checksum)]


class ProtectionConfig(Config):
    """The rolling counters and checksums among the signals."""

    counter: Names = Field(
        default=[], description="The rolling counter signals, each as `Signal`, `Message.Signal` or a pattern."
    )
    checksum: Checksums = Field(
        default=[], description="The checksum, or a list of them, of which each message uses the first that matches."
    )


class FixedConfig(Config):
    fixed: dict[str, Value] = Field(
        default={},
        description="Signals with a constant value, such as a node id; frames with another value are ignored.",
    )
