"""Reader for a drive's device description: an EDS or DCF file."""

import io
import re
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from twinrig.sdk import ConfigError, read_saved_text

# CiA 301's data types, as `struct` formats. Any other is read as text or bytes, and never written.
_FORMATS = {1: "B", 2: "b", 3: "h", 4: "i", 5: "B", 6: "H", 7: "I", 8: "f"}
# EDS keys are case-insensitive, but canopen accepts only these spellings and ignores any other.
_KEYS = {
    key.lower(): key
    for key in ("ParameterName", "ObjectType", "DataType", "AccessType", "PDOMapping", "DefaultValue", "ParameterValue")
}


@dataclass(frozen=True)
class Entry:
    """An object dictionary entry, as the file describes it."""

    name: str
    format: str | None
    readable: bool
    writable: bool
    mappable: bool
    value: int | None  # a DCF's configured value, or else the default

    @property
    def size(self) -> int:
        """The size in bytes, or 0 unless it is a number of up to 32 bits."""
        return struct.calcsize(f"<{self.format}") if self.format else 0


def parse_key(text: str) -> int | None:
    """Parse `0x6065` or `0x607D:2` as an object key, or return None.

    The index is always hexadecimal. The subindex is decimal unless it starts with 0x.
    """
    match = re.fullmatch(r"(?:0x)?([0-9a-f]{4})(?::(?:0x([0-9a-f]{1,2})|(\d{1,3})))?", text.lower())
    if not match:
        return None
    subindex = int(match[2], 16) if match[2] else int(match[3] or 0)
    return int(match[1], 16) << 8 | subindex if subindex <= 0xFF else None


def read_description(path: Path, node: int) -> dict[int, Entry]:
    """Return the file's entries by object key. The result is cached until the file changes."""
    return _read(path, node, path.stat().st_mtime_ns)


@lru_cache(maxsize=16)
def _read(path: Path, node: int, _modified_ns: int) -> dict[int, Entry]:
    from canopen.objectdictionary import ODVariable, eds

    entries = {}
    text = "\n".join(map(_normalise_line, read_saved_text(path, "an EDS file").split("\n")))
    try:
        dictionary = eds.import_eds(io.StringIO(text), node)  # type: ignore[no-untyped-call]
    except Exception as error:  # canopen raises many types for a malformed file
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"cannot be read as an EDS or DCF: {reason}. Use the vendor's file.", "eds") from error
    for item in dictionary.values():
        for variable in [item] if isinstance(item, ODVariable) else item.values():
            value = variable.default if variable.value is None else variable.value
            entries[variable.index << 8 | variable.subindex] = Entry(
                variable.name if variable is item else f"{item.name}.{variable.name}",
                _FORMATS.get(variable.data_type or 0),
                variable.readable,
                variable.writable,
                bool(variable.pdo_mappable),
                value if isinstance(value, int) else None,
            )
    return entries


def _normalise_line(line: str) -> str:
    """Correct the case of a line's key, and remove any indent, which would continue the previous value."""
    key, equals, value = line.partition("=")
    return _KEYS.get(key.strip().lower(), key.strip()) + equals + value
