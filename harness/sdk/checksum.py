"""The keys of a frame's checksum, which a DBC file does not describe."""

from typing import Annotated, Literal

from pydantic import Field

from twinrig.config.fields import Config, Integer

Byte = Annotated[Integer, Field(ge=0, le=0xFF)]


class Checksum(Config):
    signal: str = Field(description="The checksum signal, as `Signal`, `Message.Signal` or a pattern such as `*_CRC`.")
    kind: Literal["crc8", "xor", "sum"] = Field(
        description="The algorithm, which covers the message's other bytes and is cut to the signal's length."
    )
    polynomial: Byte | None = Field(default=None, description="The polynomial of a `crc8`.")
    start: Byte = Field(default=0, description="The initial value.")
    final_xor: Byte = Field(default=0, description="The value that the result is XORed with.")
    reflected: bool = Field(default=False, description="Whether a `crc8` takes the least significant bit first.")
    order: Literal["forward", "backward"] = Field(
        default="forward",
        description="Whether the first byte of the message is taken first (`forward`), or the last (`backward`).",
    )
    prefix: list[Byte] = Field(
        default=[], description="Bytes that are taken first but are not in the frame, such as a data id."
    )
    with_id: bool = Field(
        default=False,
        description="Whether the CAN id follows the prefix, high byte first, as 2 bytes or, if extended, 4.",
    )
