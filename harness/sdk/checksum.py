"""The keys of a frame's checksum, which a DBC file does not describe."""

from typing import Annotated, Literal

from pydantic import Field

from twinrig.config.fields import Config, Integer

Byte = Annotated[Integer, Field(ge=0, le=0xFF)]


class Checksum(Config):
    signal: str
    kind: Literal["crc8", "xor", "sum"]
    polynomial: Byte | None = None
    start: Byte = 0
    final_xor: Byte = 0
    reflected: bool = False
    order: Literal["forward", "backward"] = "forward"
    prefix: list[Byte] = []  # bytes that count, but are not in the frame: a data id, say
    with_id: bool = False
