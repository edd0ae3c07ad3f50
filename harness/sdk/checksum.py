"""Checksums: CRCs with the parameters of the usual catalogues, and the keys of a checksum signal."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from twinrig.config.fields import Config, Integer
from twinrig.loop.jit.structs import Array

Byte = Annotated[Integer, Field(ge=0, le=0xFF)]
# (data, start, end) returns the checksum of data[start:end]. It works in a block and, on bytes, in plain Python.
ChecksumFunction = Callable[[Array[int] | bytes, int, int], int]


def reflect(value: int, bits: int) -> int:
    """Reverse the order of a number's bits."""
    return int(f"{value:0{bits}b}"[::-1], 2)


@cache
def crc(
    width: int, polynomial: int, start: int = 0, *, reflected: bool = False, final_xor: int = 0
) -> ChecksumFunction:
    """Return a function that computes the CRC. CRC-16/MODBUS is crc(16, 0x8005, 0xFFFF, reflected=True)."""
    mask, top = (1 << width) - 1, width - 8

    def remainder_of(byte: int) -> int:
        value = byte << top
        for _ in range(8):
            value = (value << 1 ^ polynomial * (value >> width - 1)) & mask
        return value

    remainders = [reflect(remainder_of(reflect(n, 8)), width) if reflected else remainder_of(n) for n in range(256)]
    # The smallest type that fits, since the table is not in the processor's cache when a tick begins.
    table = np.array(remainders, np.min_scalar_type(mask))
    first = reflect(start, width) if reflected else start

    def compute(data: Array[int] | bytes, begin: int, end: int) -> int:
        value = first
        for index in range(begin, end):
            byte = int(np.int64(data[index]))
            if reflected:
                value = value >> 8 ^ int(np.int64(table[(value ^ byte) & 0xFF]))
            else:
                value = (value << 8 & mask) ^ int(np.int64(table[value >> top ^ byte]))
        return value ^ final_xor

    return compute


class Checksum(Config):
    """The keys that describe the checksum of a CAN message."""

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
