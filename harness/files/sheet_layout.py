"""Finds, in the first lines of a CSV file, its separator, its header and its first row of data."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from twinrig.files.errors import Problem
from twinrig.files.headings import Heading, read_heading, unit_in

MAX_COLUMNS = 20_000  # a spreadsheet may save all its 16,384
BLANKS = " "  # as a separator, it stands for any run of them
COMMENT = r"#(?:[^A-Z]|[A-Z][a-z]|$)|//|%"  # but #N/A and #DIV/0! are cells
# Loosely a number, a date or a time of day. The cell's own reader is strict.
FIGURE = (
    r"(?:[-+]?[.,]?\d(?:[\d.,:/'TZ+-]*\d)?\.?(?:[eE][-+]?\d+)?(?: \d[\d:.,]*)*(?: ?[AaPp][Mm]| ?UTC|Z| ?[-+][\d:]+)?)"
)
_FIGURE = re.compile(FIGURE)
_COMMA = r"[-+]?[\d:.]*,\d+(?:[eE][-+]?\d+)?"
_SEPARATORS = ("\t", ";", "|", ",", BLANKS)
_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Layout:
    separator: str
    headings: list[Heading]
    header: list[list[str]]  # the cells of its one or two rows; empty if there is none
    first_line: int  # of the data, counted from 0
    key: int  # the leftmost column that is full of figures; the rows at the end without one are a footer


def split(line: str, separator: str) -> list[str]:
    line = " ".join(line.split()) if separator == BLANKS else line
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return [line]


def check_width(cells: int, place: str) -> None:
    if cells > MAX_COLUMNS:
        raise Problem(f"has {cells} cells at {place}, and a row may have {MAX_COLUMNS}. Give each signal a column.")


def find_layout(lines: list[str], path: Path) -> Layout | None:
    """None if no row has two numbers."""
    declared = re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)
    numbered = [(n, line) for n, line in enumerate(lines) if line.strip() and not (declared and n == 0)]
    plain = [(number, line) for number, line in numbered if not re.match(COMMENT, line.lstrip())]
    separator = declared[1] if declared else max(_SEPARATORS, key=lambda mark: _fit(plain[-200:], mark))
    rows = [(number, cells) for number, line in plain if any(cells := split(line, separator))]
    for number, cells in rows:
        check_width(len(cells), f"{path}:{number + 1}")
    if not any(_figures(cells) for _, cells in rows):
        return None
    counts = Counter(column for _, cells in rows[-200:] for column in _figures(cells))
    key = min(column for column, count in counts.items() if 2 * count >= max(counts.values()))
    first = _first_row(rows, key)
    if first is None:
        return None
    width = Counter(_width(cells) for _, cells in rows[first:]).most_common(1)[0][0]
    above = [cells for _, cells in rows[:first]]
    if not above or _width(above[-1]) < 2:  # as numpy writes it, the header may be a comment
        comments = [line.lstrip("#%/ ") for number, line in numbered if number < rows[first][0]][-1:]
        above += [cells for line in comments if _width(cells := split(line, separator)) == width]
    header = _header([cells for cells in above if _width(cells) >= 2][-3:], width, separator)
    names = header[0][: max(_width(header[0]), min(width, len(header[0])))] if header else [""] * width
    units = (header[1] if len(header) > 1 else []) + [""] * len(names)
    headings = [read_heading(name or f"column {n + 1}", units[n]) for n, name in enumerate(names)]
    return Layout(separator, headings, header, rows[first][0], key)


def _figures(cells: list[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if _FIGURE.fullmatch(cell)]


def _width(cells: list[str]) -> int:
    return max((column + 1 for column, cell in enumerate(cells) if cell), default=0)


def _fit(lines: list[tuple[int, str]], separator: str) -> tuple[bool, int, int]:
    """A comma splits `0,5;1,5` into numbers too, but leaves a wreck between them. Blanks are the last resort."""
    rows = [cells for _, line in lines if len(cells := split(line, separator)) > 1 and _figures(cells)]
    if separator == BLANKS:  # the blanks may be those of a date or a remark
        rows = [cells for cells in rows if not any("," in cell and not re.fullmatch(_COMMA, cell) for cell in cells)]
    figures = sum(len(_figures(cells)) for cells in rows)
    others = sum(map(len, rows)) - figures
    is_sure = separator in "\t;|" and sum(len(_figures(cells)) > 1 for cells in rows) * 2 > len(lines)
    return is_sure, figures, -others - (separator == BLANKS)


def _first_row(rows: list[_Row], key: int) -> int | None:
    figures = [_figures(cells) for _, cells in rows]
    full = [index for index, found in enumerate(figures) if key in found and len(found) > 1]
    if not full:
        return None
    # A line of settings may look like data, but then the header is still to come.
    headers = [n for n, (_, cells) in enumerate(rows[: full[-1]]) if _names_a_time(cells, key)]
    first = next(index for index in full if index > (headers[0] if headers and headers[0] < full[0] + 30 else -1))
    while first and figures[first - 1] and first - 1 not in headers:  # a first row with a bad cell is no header
        first -= 1
    return first


def _names_a_time(cells: list[str], key: int) -> bool:
    return _width(cells) > max(key, 1) and read_heading(cells[key]).is_time and not _is_setting(cells)


def _is_setting(cells: list[str]) -> bool:
    return any(re.search(r"\d[:.,/-]\d", cells[column]) for column in _figures(cells))


def _header(above: list[list[str]], width: int, separator: str) -> list[list[str]]:
    if not above or (separator == BLANKS and len(above[-1]) < width):
        return []
    if separator == BLANKS:  # `speed [rpm]` is one heading
        above = [re.split(r"\0(?![\[(])", "\0".join(cells)) if cells[0][0] not in "[(" else cells for cells in above]
        above = [[cell.replace("\0", " ") for cell in cells] for cells in above]
    *earlier, last = above
    units = [unit_in(cell) for cell in last if cell]
    # `t,V,A` are names, though each is a unit too. Under names, there is a unit of time or a bracket.
    are_units = 2 * sum(unit is not None for unit in units) >= len(units) and (
        any(unit in ("s", "ms", "us", "µs", "ns", "min", "h") for unit in units)
        or not any(read_heading(cell).is_time for cell in last)
    )
    return [earlier[-1], last] if are_units and earlier and _width(earlier[-1]) >= _width(last) else [last]
