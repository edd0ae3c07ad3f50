"""What an EDS or DCF file says of a drive."""

import io
import re
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from twinrig.util.errors import ConfigError
from twinrig.util.text import read_saved_text

# CiA 301's data types, as `struct` formats. Any other is read as text or bytes, and never written.
_FORMATS = {1: "B", 2: "b", 3: "h", 4: "i", 5: "B", 6: "H", 7: "I", 8: "f"}
# A key may be in any case. canopen knows only these spellings, and would take a value under another for missing.
_KEYS = {
    key.lower(): key
    for key in ("ParameterName", "ObjectType", "DataType", "AccessType", "PDOMapping", "DefaultValue", "ParameterValue")
}


@dataclass(frozen=True)
class Entry:
    name: str
    format: str | None
    readable: bool
    writable: bool
    mappable: bool
    value: int | None  # a DCF's, or else the default

    @property
    def size(self) -> int:
        """In bytes, or 0 if it is not a number of up to 32 bits."""
        return struct.calcsize(f"<{self.format}") if self.format else 0


def parse_key(text: str) -> int | None:
    """From `0x6065` or `0x607D:2`. The index is always hexadecimal; the subindex only after 0x."""
    match = re.fullmatch(r"(?:0x)?([0-9a-f]{4})(?::(?:0x([0-9a-f]{1,2})|(\d{1,3})))?", text.lower())
    if not match:
        return None
    subindex = int(match[2], 16) if match[2] else int(match[3] or 0)
    return int(match[1], 16) << 8 | subindex if subindex <= 0xFF else None


def read_description(path: Path, node: int) -> dict[int, Entry]:
    return _read(path, node, path.stat().st_mtime_ns)


@lru_cache(maxsize=16)
def _read(path: Path, node: int, _modified_ns: int) -> dict[int, Entry]:
    from canopen.objectdictionary import ODVariable, eds

    entries = {}
    text = "\n".join(map(_as_canopen_reads, read_saved_text(path, "an EDS file").split("\n")))
    try:
        dictionary = eds.import_eds(io.StringIO(text), node)  # type: ignore[no-untyped-call]
    except Exception as error:  # canopen lets through whatever its parsing runs into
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


def _as_canopen_reads(line: str) -> str:
    """Without its indent, too, which would make it a part of the value above."""
    key, equals, value = line.partition("=")
    return _KEYS.get(key.strip().lower(), key.strip()) + equals + value
