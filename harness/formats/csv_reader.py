"""A reader of CSV tables of numbers, as spreadsheets and vendors' tools save them. It serves logs and waveforms.

Cells are processed with Arrow, since a log may have millions. `pyarrow.csv` cannot do the splitting, because it
needs rows of equal length, and does not give the line numbers that error messages need.
"""

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from twinrig.formats.csv_layout import BLANKS, COMMENT, NUMERIC, Layout, check_width, find_layout
from twinrig.util.errors import ConfigError

_MISSING = r"(?i)^(|-+|nan|-nan|na|n/a|#n/a|#nv|null|none)$"
_PLAIN_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2}(%s\d{3})"
_SAMPLE_LINES = 1000
_MAX_FOOTER_ROWS = 50
_Rows = slice | list[int] | NDArray[np.intp] | NDArray[np.bool_]


class CellError(Exception):
    """An invalid cell in a column. The message continues the sentence "has CELL for COLUMN at FILE:LINE, "."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


def matches(cells: pa.Array, pattern: str) -> NDArray[np.bool_]:
    """Return, for each cell, whether it matches a regular expression."""
    return np.asarray(pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False), bool)


def refuse_any(is_invalid: NDArray[np.bool_], message: str) -> None:
    """Raise CellError for the first invalid cell, if there is one."""
    if is_invalid.any():
        raise CellError(int(is_invalid.argmax()), message)


class CsvTable:
    """The data rows of a CSV file. Cells stay text until their column is requested.

    Raises ConfigError, with a message that follows the name of the key or option that gave the file.
    """

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.notes: list[str] = []
        self.dropped_lines: list[int] = []  # footer and truncated lines that contain digits
        text = text.replace("\N{MINUS SIGN}", "-")
        sample = text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
        layout = find_layout(sample, path)
        if layout is None:
            raise ConfigError(f"has no row with two numbers in {path}. Give it a time and a value in each row.")
        self._layout, self.headings, self.has_header = layout, layout.headings, bool(layout.header)
        body = text[sum(len(line) + 1 for line in sample[: layout.first_line]) :]
        rows, self.lines = _split_rows(body, layout, path)
        self._cells, offsets = rows.values, rows.offsets.to_numpy().astype(np.int64)
        self._starts, self._widths = offsets[:-1], np.diff(offsets)
        check_width(int(self._widths.max()), self.place(int(self._widths.argmax())))
        self._drop_non_data_rows()
        if not body.endswith("\n"):
            self._drop_truncated_row(layout.first_line + body.count("\n") + 1)
        self._refuse_extra_cells()

    def cells(self, column: int, rows: _Rows = slice(None)) -> pa.Array:
        """Return a column as text. A row that is too short gives an empty cell."""
        starts, is_short = self._starts[rows], self._widths[rows] <= column
        taken = self._cells.take(pa.array(starts + column, mask=is_short))
        return pc.utf8_trim_whitespace(taken.fill_null(""))

    def numbers(self, column: int) -> NDArray[np.float64]:
        """Return a column as numbers, with NaN where a row has no sample. Raises ConfigError."""
        with self.locating(column):
            return _to_numbers(self.cells(column), self._has_decimal_commas)

    def place(self, row: int) -> str:
        """Return the file and line of a row."""
        return f"{self.path}:{self.lines[row]}"

    @contextlib.contextmanager
    def locating(self, column: int) -> Iterator[None]:
        """Turn a CellError in the block into a ConfigError that gives the cell's text, column and line."""
        try:
            yield
        except CellError as error:
            cell = self.cells(column, [error.row])[0].as_py()
            shown = repr(cell[:40]) if cell else "an empty cell"
            name = self.headings[column].name
            raise ConfigError(f"has {shown} for {name} at {self.place(error.row)}, {error}") from None

    @cached_property
    def _has_decimal_commas(self) -> bool:
        rows = slice(None, None, max(1, len(self.lines) // _SAMPLE_LINES) | 1)
        return any(_has_clear_decimal_comma(self.cells(column, rows)) for column in range(len(self.headings)))

    def _keep(self, rows: _Rows) -> None:
        self._starts, self._widths, self.lines = self._starts[rows], self._widths[rows], self.lines[rows]

    def _row(self, row: int) -> list[str]:
        return [cell.strip() for cell in self._cells.slice(self._starts[row], self._widths[row]).to_pylist()]

    def _drop_non_data_rows(self) -> None:
        """Drop comments, empty rows, the footer and repeats of the header."""
        is_data = matches(self.cells(self._layout.key_column), f"^{NUMERIC}$")
        others = np.flatnonzero(~is_data)
        is_blank = np.ones(len(others), bool)
        for column in range(int(self._widths[others].max(initial=0))):
            is_blank &= matches(self.cells(column, others), "^$")
        is_kept = ~matches(self.cells(0), f"^(?:{COMMENT})")
        is_kept[others[is_blank]] = False
        last = np.flatnonzero(is_data & is_kept).max(initial=0)
        footer = np.flatnonzero(is_kept[last + 1 :]) + last + 1
        if 0 < len(footer) <= _MAX_FOOTER_ROWS:
            is_kept[footer] = False
            self.dropped_lines += [int(self.lines[row]) for row in footer if re.search(r"\d", "".join(self._row(row)))]
            self.notes.append(f"The footer, from line {self.lines[footer[0]]} on, is left out.")
        header = [[cell for cell in cells if cell] for cells in self._layout.header]
        remaining = others[is_kept[others]][:_SAMPLE_LINES]
        if repeats := [row for row in remaining if list(filter(None, self._row(row))) in header]:
            is_kept[repeats] = False
            self.notes.append(f"The header is repeated at line {self.lines[repeats[0]]}, and is left out.")
        self._keep(is_kept)

    def _drop_truncated_row(self, unterminated_line: int) -> None:
        """Drop the last row if it is incomplete. A logger that is killed may stop anywhere, even inside a number."""
        if len(self.lines) < 3 or self.lines[-1] != unterminated_line:
            return
        *before, last = (self._row(row) for row in range(max(len(self.lines) - 21, 0), len(self.lines)))
        lacks_cells = len(last) < min(map(len, before))
        # If all earlier numbers have the same format after the point, a shorter one has lost digits.
        formats, last_format = {_fraction_format(row[-1]) for row in before}, _fraction_format(last[-1])
        is_uniform = len(before) >= 10 and len(formats) == 1
        lacks_digits = is_uniform and last_format not in formats and min(formats).startswith(last_format)
        if lacks_cells or lacks_digits or re.fullmatch(r"[-+]|[-+]?[\d.,]+[eE][-+]?", last[-1]):
            self.dropped_lines.append(unterminated_line)
            self.notes.append(f"The last line, {unterminated_line}, is cut off, and is left out.")
            self._keep(slice(-1))

    def _refuse_extra_cells(self) -> None:
        for column in range(len(self.headings), int(self._widths.max(initial=0))):
            wide = np.flatnonzero(self._widths > column)
            if (is_filled := matches(self.cells(column, wide), ".")).any():
                raise ConfigError(
                    f"has more cells at {self.place(wide[is_filled.argmax()])} than in its "
                    f"{'header' if self.has_header else 'other rows'}. "
                    "Name every column, and save it with decimal points."
                )


def _fraction_format(cell: str) -> str:
    """Return the format of a number after its integer part: ".000e+00" for -12.345e-06."""
    return re.sub(r"^[-+]?\d*", "", re.sub(r"\d", "0", cell)).replace("-", "+")


def _split_rows(body: str, layout: Layout, path: Path) -> tuple[pa.ListArray, NDArray[np.int64]]:
    """Return the cells of each row, and the line on which each row starts."""
    lines = pc.split_pattern(pa.array([body], pa.large_string()), "\n").values
    line_numbers = np.arange(len(lines)) + layout.first_line + 1
    if layout.separator == BLANKS:
        lines = pc.replace_substring_regex(pc.utf8_trim_whitespace(lines), r"\s+", BLANKS)
    rows = pc.split_pattern(lines, layout.separator)
    if '"' not in body:
        return rows, line_numbers
    # The csv module is slower, and is needed only if quotes enclose a separator, a line end or a quote.
    if pc.all(pc.match_substring_regex(rows.values, r'^([^"]*|\s*"[^"]*"\s*)$')).as_py():
        return pa.ListArray.from_arrays(rows.offsets, pc.replace_substring(rows.values, '"', "")), line_numbers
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
                f"has a quote at {path}:{line_numbers[ends[-1]]} that is not closed. Correct that row."
            ) from None
        parsed.append(lines[-1].as_py().replace('"', "").split(layout.separator)[:1])  # cut off inside a quote
        ends.append(len(lines))
    return pa.array(parsed, pa.list_(pa.large_string())), line_numbers[ends[:-1]]


def _to_numbers(cells: pa.Array, file_has_decimal_commas: bool) -> NDArray[np.float64]:
    """Convert a column of text, with NaN where there is no sample. Raises CellError."""
    if not file_has_decimal_commas or not pc.any(pc.match_substring(cells, ".")).as_py():
        with contextlib.suppress(pa.ArrowInvalid):  # the fast path, for a column of plain numbers
            return _cast(pc.replace_substring(cells, ",", ".") if file_has_decimal_commas else cells)
    cells = _normalise_separators(cells, file_has_decimal_commas)
    cells = pc.if_else(pc.match_substring_regex(cells, _MISSING), "nan", cells)
    for word, number in (("true", "1"), ("false", "0")):
        cells = pc.replace_substring_regex(cells, f"(?i)^{word}$", number)
    refuse_any(~matches(cells, _PLAIN_NUMBER), "where a number is needed. Correct that row.")
    return _cast(cells)


def _cast(cells: pa.Array) -> NDArray[np.float64]:
    filled = pc.if_else(pc.equal(cells, ""), "nan", cells)
    return np.array(pc.cast(filled, pa.float64()).to_numpy(), np.float64)


def _has_clear_decimal_comma(cells: pa.Array) -> bool:
    """Whether a cell has a comma that cannot separate thousands, as in 1,5 or 0,125 but not in 1,125."""
    with_comma = cells.filter(pc.match_substring(cells, ","))
    decimals = matches(with_comma, r"^[-+]?[\d. ']*,\d+([eE][-+]?\d+)?$")
    return bool((decimals & ~matches(with_comma, _THOUSANDS % "," + "$")).any())


def _normalise_separators(cells: pa.Array, file_has_decimal_commas: bool) -> pa.Array:
    """Remove thousands separators, and turn decimal commas into points. Raises CellError if a cell is ambiguous."""
    spaced = pc.match_substring_regex(cells, _THOUSANDS % "[ '’]" + r"+([.,]\d*)?$")  # noqa: RUF001
    if pc.any(spaced).as_py():
        cells = pc.if_else(spaced, pc.replace_substring_regex(cells, r"[^\d.,+-]", ""), cells)
    groups_by_comma = matches(cells, _THOUSANDS % "," + r"+(\.\d+|,\d{3})$").any()
    column_has_decimal_commas = _has_clear_decimal_comma(cells)
    uses_comma = column_has_decimal_commas or (file_has_decimal_commas and not groups_by_comma)
    group, decimal = (r"\.", ",") if uses_comma else (",", r"\.")
    is_grouped = matches(cells, _THOUSANDS % group + rf"+({decimal}\d+)?$")
    is_ambiguous = matches(cells, _THOUSANDS % group + "$")
    if uses_comma and not column_has_decimal_commas and (matches(cells, r"\.") & ~is_grouped).any():
        return cells  # a column with decimal points, in a file whose other columns have commas
    if not (is_grouped & ~is_ambiguous).any():
        refuse_any(
            is_ambiguous,
            "which could be thousands or a decimal. Save it with decimal points, and no separator for thousands.",
        )
    cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, group, ""), cells)
    return pc.replace_substring(cells, ",", ".") if uses_comma else cells
