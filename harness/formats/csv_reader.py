"""A CSV file as spreadsheets and vendors' tools really save it. Logs and waveforms are both read here.

Finds, in the first lines of a CSV file, its separator, its header and its first row of data.

A column of text, read as numbers. Arrow does the work, since a log may have millions of cells.
"""

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from twinrig.formats.headings import Heading, read_heading, unit_in
from twinrig.util.errors import ConfigError
from twinrig.util.text import read_saved_text

_MISSING = r"(?i)^(|-+|nan|-nan|na|n/a|#n/a|#nv|null|none)$"
_PLAIN = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2}(%s\d{3})"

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

MAX_BYTES = 2**30
MAX_LINE_CHARACTERS = 2_000_000  # of the first lines, from which the layout is found
_SAMPLE_LINES = 1000
_MAX_FOOTER_ROWS = 50


class BadCell(Exception):
    """`words` go on from "has CELL at PLACE, "."""

    def __init__(self, row: int, words: str) -> None:
        super().__init__(words)
        self.row, self.words = row, words


def matching(cells: Any, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False), bool)


def refuse_any(is_bad: NDArray[np.bool_], words: str) -> None:
    if is_bad.any():
        raise BadCell(int(is_bad.argmax()), words)


def shows_decimal_comma(cells: Any) -> bool:
    """1,5 and 0,125 do; 1,125 does not."""
    with_comma = cells.filter(pc.match_substring(cells, ","))
    decimals = matching(with_comma, r"^[-+]?[\d. ']*,\d+([eE][-+]?\d+)?$")
    return bool((decimals & ~matching(with_comma, _THOUSANDS % "," + "$")).any())


def to_numbers(cells: Any, has_decimal_commas: bool) -> NDArray[np.float64]:
    """NaN where there is no sample. `has_decimal_commas` is what the rest of the file shows. Raises BadCell."""
    if not has_decimal_commas or not pc.any(pc.match_substring(cells, ".")).as_py():
        with contextlib.suppress(pa.ArrowInvalid):
            return _cast(pc.replace_substring(cells, ",", ".") if has_decimal_commas else cells)
    cells = _with_decimal_points(cells, has_decimal_commas)
    cells = pc.if_else(pc.match_substring_regex(cells, _MISSING), "nan", cells)
    for word, number in (("true", "1"), ("false", "0")):
        cells = pc.replace_substring_regex(cells, f"(?i)^{word}$", number)
    refuse_any(~matching(cells, _PLAIN), "where a number is needed. Correct that row.")
    return _cast(cells)


def _cast(cells: Any) -> NDArray[np.float64]:
    filled = pc.if_else(pc.equal(cells, ""), "nan", cells)
    return np.array(pc.cast(filled, pa.float64()).to_numpy(), np.float64)


def _with_decimal_points(cells: Any, has_decimal_commas: bool) -> Any:
    spaced = pc.match_substring_regex(cells, _THOUSANDS % "[ '’]" + r"+([.,]\d*)?$")  # noqa: RUF001
    if pc.any(spaced).as_py():
        cells = pc.if_else(spaced, pc.replace_substring_regex(cells, r"[^\d.,+-]", ""), cells)
    groups_by_comma = matching(cells, _THOUSANDS % "," + r"+(\.\d+|,\d{3})$").any()
    is_comma = shows_decimal_comma(cells) or (has_decimal_commas and not groups_by_comma)
    group, decimal = (r"\.", ",") if is_comma else (",", r"\.")
    grouped = matching(cells, _THOUSANDS % group + rf"+({decimal}\d+)?$")
    doubtful = matching(cells, _THOUSANDS % group + "$")
    has_own_points = is_comma and not shows_decimal_comma(cells) and (matching(cells, r"\.") & ~grouped).any()
    if has_own_points:
        return cells
    if not (grouped & ~doubtful).any():
        words = "which could be thousands or a decimal. Save it with decimal points, and no separator for thousands."
        refuse_any(doubtful, words)
    cells = pc.if_else(grouped, pc.replace_substring_regex(cells, group, ""), cells)
    return pc.replace_substring(cells, ",", ".") if is_comma else cells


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
        raise ConfigError(f"has {cells} cells at {place}, and a row may have {MAX_COLUMNS}. Give each signal a column.")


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


class Sheet:
    """Cells stay text until their column is asked for. A Problem's words follow those of a key that names the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notes: list[str] = []
        self.left_out: list[int] = []  # the lines, from the first row of data on, that had figures and are not rows
        text = read_saved_text(path, MAX_BYTES).replace("\N{MINUS SIGN}", "-")
        sample = text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
        for number, line in enumerate(sample, 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise ConfigError(
                    f"has over {MAX_LINE_CHARACTERS} characters at {path}:{number}. Give each row a line."
                )
        layout = find_layout(sample, path)
        if layout is None:
            raise ConfigError(f"has no row with two numbers in {path}. Give it a time and a value in each row.")
        self._layout, self.headings, self.has_header = layout, layout.headings, bool(layout.header)
        body = text[sum(len(line) + 1 for line in sample[: layout.first_line]) :]
        rows, self.lines = _split(body, layout, path)
        self._cells, offsets = rows.values, rows.offsets.to_numpy().astype(np.int64)
        self._starts, self._widths = offsets[:-1], np.diff(offsets)
        check_width(int(self._widths.max()), self.place(int(self._widths.argmax())))
        self._drop_what_is_no_data()
        if not body.endswith("\n"):
            self._drop_cut_off_row(layout.first_line + body.count("\n") + 1)
        self._check_widths()

    def cells(self, column: int, rows: Any = slice(None)) -> Any:
        """As an Arrow array of text. A row that is too short gives an empty cell."""
        starts, is_short = self._starts[rows], self._widths[rows] <= column
        taken = self._cells.take(pa.array(starts + column, mask=is_short))
        return pc.utf8_trim_whitespace(taken.fill_null(""))

    def numbers(self, column: int) -> NDArray[np.float64]:
        """NaN where a row has no sample."""
        with self.locating(column):
            return to_numbers(self.cells(column), self._has_decimal_commas)

    def place(self, row: int) -> str:
        return f"{self.path}:{self.lines[row]}"

    @contextmanager
    def locating(self, column: int) -> Iterator[None]:
        try:
            yield
        except BadCell as bad:
            cell = self.cells(column, [bad.row])[0].as_py()
            what = repr(cell[:40]) if cell else "an empty cell"
            name = self.headings[column].name
            raise ConfigError(f"has {what} for {name} at {self.place(bad.row)}, {bad.words}") from None

    @cached_property
    def _has_decimal_commas(self) -> bool:
        rows = slice(None, None, max(1, len(self.lines) // _SAMPLE_LINES) | 1)
        return any(shows_decimal_comma(self.cells(column, rows)) for column in range(len(self.headings)))

    def _keep(self, rows: Any) -> None:
        self._starts, self._widths, self.lines = self._starts[rows], self._widths[rows], self.lines[rows]

    def _row(self, row: int) -> list[str]:
        return [cell.strip() for cell in self._cells.slice(self._starts[row], self._widths[row]).to_pylist()]

    def _drop_what_is_no_data(self) -> None:
        is_data = matching(self.cells(self._layout.key), f"^{FIGURE}$")
        odd = np.flatnonzero(~is_data)
        is_blank = np.ones(len(odd), bool)
        for column in range(int(self._widths[odd].max(initial=0))):
            is_blank &= matching(self.cells(column, odd), "^$")
        is_kept = ~matching(self.cells(0), f"^(?:{COMMENT})")
        is_kept[odd[is_blank]] = False
        last = np.flatnonzero(is_data & is_kept)[-1:].sum()
        footer = np.flatnonzero(is_kept[last + 1 :]) + last + 1
        if 0 < len(footer) <= _MAX_FOOTER_ROWS:
            is_kept[footer] = False
            self.left_out += [int(self.lines[row]) for row in footer if re.search(r"\d", "".join(self._row(row)))]
            self.notes.append(f"The footer, from line {self.lines[footer[0]]} on, is left out.")
        header = [[cell for cell in cells if cell] for cells in self._layout.header]
        again = [row for row in odd[is_kept[odd]][:_SAMPLE_LINES] if list(filter(None, self._row(row))) in header]
        if again:
            is_kept[again] = False
            self.notes.append(f"The header comes again at line {self.lines[again[0]]}, and is left out.")
        self._keep(is_kept)

    def _drop_cut_off_row(self, unfinished_line: int) -> None:
        """A logger that was killed stops anywhere, even inside a number."""
        if len(self.lines) < 3 or self.lines[-1] != unfinished_line:
            return
        *before, last = (self._row(row) for row in range(max(len(self.lines) - 21, 0), len(self.lines)))
        is_short = len(last) < min(map(len, before))
        # Where all numbers have the same shape after the point, one with less of it has lost its end.
        tails = {re.sub(r"^[-+]?\d*", "", re.sub(r"\d", "0", row[-1])).replace("-", "+") for row in before}
        own_tail = re.sub(r"^[-+]?\d*", "", re.sub(r"\d", "0", last[-1])).replace("-", "+")
        is_clipped = len(before) >= 10 and len(tails) == 1 and own_tail not in tails and min(tails).startswith(own_tail)
        if is_short or is_clipped or re.fullmatch(r"[-+]|[-+]?[\d.,]+[eE][-+]?", last[-1]):
            self.left_out.append(unfinished_line)
            self.notes.append(f"The last line, {unfinished_line}, is cut off, and is left out.")
            self._keep(slice(-1))

    def _check_widths(self) -> None:
        for column in range(len(self.headings), int(self._widths.max(initial=0))):
            wide = np.flatnonzero(self._widths > column)
            if (is_filled := matching(self.cells(column, wide), ".")).any():
                raise ConfigError(
                    f"has more cells at {self.place(wide[is_filled.argmax()])} than in its "
                    f"{'header' if self.has_header else 'other rows'}. "
                    "Name every column, and save it with decimal points."
                )


def _split(body: str, layout: Layout, path: Path) -> tuple[Any, NDArray[np.int64]]:
    """An Arrow list of cells for each row, and the line that each is on."""
    lines = pc.split_pattern(pa.array([body], pa.large_string()), "\n").values
    numbers = np.arange(len(lines)) + layout.first_line + 1
    if layout.separator == BLANKS:
        lines = pc.replace_substring_regex(pc.utf8_trim_whitespace(lines), r"\s+", BLANKS)
    rows = pc.split_pattern(lines, layout.separator)
    if '"' not in body:
        return rows, numbers
    if pc.all(pc.match_substring_regex(rows.values, r'^([^"]*|\s*"[^"]*"\s*)$')).as_py():  # no quote hides anything
        return pa.ListArray.from_arrays(rows.offsets, pc.replace_substring(rows.values, '"', "")), numbers
    text = io.StringIO("\n".join(lines.to_pylist()))
    reader = csv.reader(text, delimiter=layout.separator, skipinitialspace=True, strict=True)
    parsed, ends = [], [0]
    try:
        for cells in reader:
            parsed.append(cells)
            ends.append(reader.line_num)
    except csv.Error:
        if ends[-1] < len(lines) - 1:
            raise ConfigError(
                f"has a quote at {path}:{numbers[ends[-1]]} that is not closed. Correct that row."
            ) from None
        parsed.append(lines[-1].as_py().replace('"', "").split(layout.separator)[:1])  # cut off inside a quote
        ends.append(len(lines))
    return pa.array(parsed, pa.list_(pa.large_string())), numbers[ends[:-1]]
