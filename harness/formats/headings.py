"""Column headings: splitting into name and unit, and look-up of a column by name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from twinrig.config.messages import suggest
from twinrig.config.units import parse_unit
from twinrig.util.errors import ConfigError

_SPELLINGS = {
    **dict.fromkeys(("1/min", "u/min", "r/min", "min-1", "min^-1", "tr/min", "rpm"), "rpm"),
    **dict.fromkeys(("sec", "secs", "second", "seconds"), "s"),
    **dict.fromkeys(("msec", "millis"), "ms"),
    **dict.fromkeys(("usec", "micros"), "us"),
    **dict.fromkeys(("deg c", "degc", "°c", "celsius"), "degC"),
    **dict.fromkeys(("n.m", "n-m", "n m", "n*m"), "N*m"),
    **dict.fromkeys(("volt", "volts"), "V"),
    **dict.fromkeys(("amps", "arms", "a_rms"), "A"),
    **dict.fromkeys(("-", "1"), ""),
}
_CAPITALS = {unit.upper(): unit for unit in ("s", "ms", "us", "rad", "deg", "mm", "rad/s", "deg/s", "m/s", "mm/s")}
_CAPITALS |= {"C": "degC", "NM": "N*m", "M": "m", "v": "V"}
_SUFFIXES = {
    **{unit: unit for unit in ("ms", "us", "ns", "rad", "deg", "rpm", "mm", "um", "kg", "V", "mV", "A", "mA", "N")},
    **{unit: unit for unit in ("W", "kW", "Hz", "degC")},
    **{f"{unit}{per}s": f"{unit}/s" for unit in ("rad", "deg", "m", "mm", "rev") for per in ("_", "_per_", "p")},
    **{f"{unit}{per}s2": f"{unit}/s^2" for unit in ("rad", "deg", "m") for per in ("_", "_per_", "p")},
    **{"sec": "s", "seconds": "s", "RPM": "rpm", "rps": "turn/s", "dps": "deg/s", "turns": "turn", "pct": "%"},
    **{"Nm": "N*m", "N_m": "N*m", "mNm": "mN*m", "km_h": "km/h", "kph": "km/h", "percent": "%", "hz": "Hz"},
}
_TIME = r"t|ts|time|times|timestamps?|time.stamp|stamp|date.?time|zeit|zeitstempel|uhrzeit|temps|tiempo|elapsed|clock"
# These are often subscripts (omega_m, i_s, phase_a), so they are units only after the name of a matching quantity.
_AMBIGUOUS_SUFFIXES = {
    "s": ("s", rf"{_TIME}|age|duration|period|delay|dt"),
    "m": ("m", "pos|position|distance|reference|ref|length|height|travel|displacement|x|y|z"),
    "v": ("V", "voltage|volts?|vbus"),
    "a": ("A", "current|iq|id"),
    "n": ("N", "force|load|thrust"),
    "nm": ("N*m", "torque|tau"),
    "c": ("degC", "temp|temperature"),
}
_BRACKETED = re.compile(r"(.*?)[\s_]*(?:\[([^\[\]]*)\]|\(((?:[^()]|\([^()]*\))*)\))", re.DOTALL)
_APPENDED = re.compile(r"(.+?)(?:\s+in\s+|\s+/\s+|,\s*|(?<=[^/]{4})/(?=[mµu]?s$))(\S+)", re.DOTALL)


@dataclass(frozen=True)
class Heading:
    """A column's heading, split into its name and unit."""

    text: str  # as written
    name: str  # without a unit in brackets
    unit: str | None = None
    stem: str = ""  # the name without its unit suffix, if it has one

    @property
    def is_time(self) -> bool:
        """Whether the name is a usual one for a time column, and the unit does not contradict it."""
        return bool(re.fullmatch(_TIME, self.stem or self.name, re.IGNORECASE)) and (
            self.unit is None or not is_unit(self.unit) or self.has_time_unit
        )

    @property
    def has_time_unit(self) -> bool:
        """Whether the unit is a unit of time."""
        return is_unit(self.unit or "") and parse_unit(self.unit or "")[1] == parse_unit("s")[1]


def is_unit(text: str) -> bool:
    try:
        parse_unit(text)
    except ConfigError:
        return False
    return True


def respell(unit: str) -> str:
    """Translate another tool's spelling of a unit into one that `parse_unit` accepts."""
    unit = unit.strip()
    return _CAPITALS.get(unit) or _SPELLINGS.get(unit.casefold(), unit)


def unit_in(cell: str) -> str | None:
    """Return the unit in a cell of a header's second row, or None if the cell is not a unit."""
    if (bracketed := _BRACKETED.fullmatch(cell)) and not bracketed[1]:
        return respell(bracketed[2] or bracketed[3] or "")
    return respell(cell) if cell and is_unit(respell(cell)) else None


def read_heading(text: str, unit_below: str = "") -> Heading:
    """Parse a heading. `unit_below` is the cell under it in a row of units."""
    text = " ".join(text.split())
    text = text[1:] if re.match(r"'[=+\-@]", text) else text  # undo the escaping of formulas
    if unit_below:
        inline, unit = read_heading(text), respell(re.sub(r"^[\[(](.*)[\])]$", r"\1", unit_below))
        return inline if inline.unit and not (unit and inline.stem) else Heading(text, text, unit, inline.stem)
    if (found := _BRACKETED.fullmatch(text)) and found[1]:
        unit = respell(found[2] or found[3] or "")
        is_index = (found[2] or found[3] or "").isdigit()
        if not is_index and (found[2] is not None or is_unit(unit)):  # round brackets may contain a remark
            return Heading(text, found[1], unit)
    if (found := _APPENDED.fullmatch(text)) and not found[2].isdigit() and is_unit(respell(found[2])):
        return Heading(text, found[1], respell(found[2]))
    for gap in re.finditer(r"(?<=.)[_ ]", text):
        stem, suffix = text[: gap.start()], text[gap.end() :]
        if known := _SUFFIXES.get(suffix) or (len(suffix) > 2 and _SUFFIXES.get(suffix.lower())):
            return Heading(text, text, known, stem)
        unit, quantities = _AMBIGUOUS_SUFFIXES.get(suffix.lower(), ("", ""))
        if unit and re.search(rf"(?:^|[\W_])(?:{quantities})(?:$|[\W_])", stem, re.IGNORECASE):
            return Heading(text, text, unit, stem)
        if suffix.lower() in ("ms", "us", "ns") and re.fullmatch(_TIME, stem, re.IGNORECASE):
            return Heading(text, text, suffix.lower(), stem)
    return Heading(text, text)


def find_column(headings: Sequence[Heading], name: str, file: Path) -> int:
    """Return the index of a column, named with or without its unit and in any case. Raises ConfigError.

    The comparisons are tried from the strictest to the loosest, and the first that matches decides.
    """
    query = read_heading(name)
    text, stem = _normalise(query.text), _normalise(query.stem or query.name)
    for matches in (
        [query.text == heading.text for heading in headings],
        [query.text == heading.name for heading in headings],
        [text in (_normalise(heading.text), _normalise(heading.name)) for heading in headings],
        [_normalise(query.name) == _normalise(heading.name) and query.unit == heading.unit for heading in headings],
        [
            stem == _normalise(heading.stem or heading.name) and query.unit in (None, heading.unit)
            for heading in headings
        ],
        [_normalise(heading.name).endswith(f".{text}") for heading in headings],  # a signal without its message
    ):
        found = [index for index, matched in enumerate(matches) if matched]
        if len(found) == 1:
            return found[0]
        if found:
            texts = [headings[index].text for index in found]
            fix = f"Write {' or '.join(texts)}." if len(set(texts)) == len(texts) else "Rename one in the file."
            raise ConfigError(f"names the column {name}, of which {file} has {len(found)}. {fix}")
    raise ConfigError(f"names the column {name}, which {file} lacks. {suggest(name, {h.name for h in headings})}")


def _normalise(name: str) -> str:
    return re.sub(r"[\s_]+", "_", name.casefold())
