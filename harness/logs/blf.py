"""Vector's binary log, which holds its frames in compressed containers."""

import contextlib
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from twinrig.files.archives import allowed_expansion_bytes
from twinrig.files.errors import Problem
from twinrig.files.sheet import MAX_BYTES
from twinrig.files.text import check_size, show_size

_FILE_HEADER = struct.Struct("<4xL")  # its own length
_OBJECT_HEADER = struct.Struct("<4s4xL4x")  # the signature, and the object's length
_CONTAINER_HEADER_BYTES = 16
_PIECE_BYTES = 2**20


def read_blf(path: Path, notes: list[str]) -> list[Any]:
    """Raises Problem or FileError."""
    import can

    check_size(path, MAX_BYTES)
    _check_expansion(path)
    messages: list[Any] = []
    try:
        with path.open("rb") as file, can.BLFReader(file) as reader:
            is_cut_off = reader.file_size > path.stat().st_size
            with contextlib.suppress(*((struct.error,) if is_cut_off else ())):
                messages.extend(reader)
    except Exception as error:  # python-can raises many kinds for bytes that it cannot read
        raise Problem(f"is a BLF file that is damaged after {len(messages)} frames. Copy it again.") from error
    if is_cut_off:
        notes.append("The file is cut off, and is read as far as it goes.")
    return messages


def first_content(start: bytes) -> bytes:
    """What the first container begins with, given the file's first bytes."""
    offset = start.find(b"LOBJ") + _OBJECT_HEADER.size + _CONTAINER_HEADER_BYTES
    return next(_expanded(start[offset:]), start)


def _check_expansion(path: Path) -> None:
    """python-can expands each container whole, whatever size it declares."""
    size_bytes, expanded = path.stat().st_size, 0
    allowed = allowed_expansion_bytes(size_bytes)
    with path.open("rb") as file:
        for piece in (piece for body in _bodies(file, size_bytes) for piece in _expanded(body)):
            if (expanded := expanded + len(piece)) > allowed:
                raise Problem(
                    f"expands to over {show_size(allowed)}, the most for a BLF file of its size. Copy it again."
                )


def _bodies(file: BinaryIO, size_bytes: int) -> Iterator[bytes]:
    """As far as the file is sound."""
    with contextlib.suppress(struct.error):
        file.seek(_FILE_HEADER.unpack(file.read(_FILE_HEADER.size))[0])
        while True:
            signature, length = _OBJECT_HEADER.unpack(file.read(_OBJECT_HEADER.size))
            if signature != b"LOBJ":
                return
            rest = length - _OBJECT_HEADER.size
            yield file.read(rest if 0 <= rest < size_bytes else size_bytes)[_CONTAINER_HEADER_BYTES:]
            file.read(length % 4)


def _expanded(compressed: bytes) -> Iterator[bytes]:
    """Nothing, if it is not compressed."""
    inflater = zlib.decompressobj()
    with contextlib.suppress(zlib.error):
        while piece := inflater.decompress(compressed, _PIECE_BYTES):
            yield piece
            compressed = inflater.unconsumed_tail
