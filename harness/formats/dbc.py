"""Loading of DBC files with cantools."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from twinrig.util.errors import ConfigError
from twinrig.util.text import read_saved_text

MAX_LENGTH = 99_999  # of a message in bytes, and of a signal or its start in bits; cantools allocates for each bit
_LENGTHS = re.compile(r"\bBO_\s+\d+\s+\w+\s*:\s*(\d+)|\bSG_\s+\w+(?:\s+\w+)?\s*:\s*(\d+)\s*\|\s*(\d+)")
_DECIMAL_COMMA = re.compile(r"@[01][-+] *(?:\([^,()\n]*,[^,()\n]*,|\([^()\n]*\) *\[[^],\n]*,)")


def read_dbc(path: Path) -> Any:
    """Return a DBC file as a cantools database. Raises ConfigError and FileError."""
    return _parse(read_saved_text(path, "a DBC file"))


@lru_cache(maxsize=8)
def _parse(text: str) -> Any:
    import cantools

    for found in _LENGTHS.finditer(text):
        if any(float(number) > MAX_LENGTH for number in found.groups("0")):
            raise _unreadable(f"line {_line_of(found)} has a length or a start bit of over {MAX_LENGTH}")
    try:
        # Real files have overlapping signals, which matter only if a rig uses them.
        return cantools.database.load_string(text, "dbc", strict=False)
    except Exception as error:  # cantools raises many exception types for text that it cannot read
        comma = _DECIMAL_COMMA.search(text)
        cause = f"line {_line_of(comma)} has a decimal comma, where a point is needed" if comma else str(error)[:200]
        raise _unreadable(cause) from error


def _line_of(found: re.Match[str]) -> int:
    return found.string.count("\n", 0, found.start()) + 1


def _unreadable(cause: str) -> ConfigError:
    return ConfigError(f"is not a DBC file that can be read: {cause}. Correct it.", "file")
