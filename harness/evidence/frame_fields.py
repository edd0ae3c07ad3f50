"""Counters and checksums, worked out apart from the compiled code that makes them.

`data` is one frame's bytes, or an array of integers `data[byte, frame]` for many frames of one length.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Data = bytes | NDArray[np.int64]


def read_field(data: Data, bits: Sequence[int]) -> Any:
    """`bits` go from the least significant up. None if the frame is too short to have them."""
    if max(bits) >= 8 * len(data):
        return None
    return sum((data[place // 8] >> place % 8 & 1) << index for index, place in enumerate(bits))


def _reflect(byte: Any) -> Any:
    return sum((byte >> place & 1) << 7 - place for place in range(8))


def _crc8(data: Sequence[Any], polynomial: int, start: int, is_reflected: bool) -> Any:
    crc = start
    for byte in data:
        crc = crc ^ (_reflect(byte) if is_reflected else byte)
        for _ in range(8):
            crc = (crc << 1 ^ polynomial * (crc >> 7)) & 0xFF
    return _reflect(crc) if is_reflected else crc


def checksum_of(data: Data, bits: Sequence[int], recipe: Mapping[str, Any], id_bytes: bytes) -> Any:
    """Over the frame's other bytes. Where it shares a byte, its own bits count as zeros."""
    own = sum(1 << place for place in bits).to_bytes(len(data), "little")
    others = [data[index] & ~mask for index, mask in enumerate(own) if mask != 0xFF]
    covered = [*recipe["prefix"], *(id_bytes if recipe["with_id"] else b"")]
    covered += reversed(others) if recipe["order"] == "backward" else others
    total = recipe["start"]
    if recipe["kind"] == "crc8":
        total = _crc8(covered, recipe["polynomial"], total, recipe["reflected"])
    else:
        for byte in covered:
            total = total ^ byte if recipe["kind"] == "xor" else total + byte
    return (total ^ recipe["final_xor"]) % 2 ** len(bits)
