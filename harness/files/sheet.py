"""A CSV file as spreadsheets and vendors' tools really save it. Logs and waveforms are both read here."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from twinrig.files.cells import BadCell, matching, shows_decimal_comma, to_numbers
from twinrig.files.errors import Problem
from twinrig.files.sheet_layout import BLANKS, COMMENT, FIGURE, Layout, check_width, find_layout
from twinrig.files.text import read_saved_text

MAX_BYTES = 2**30
MAX_LINE_CHARACTERS = 2_000_000  # of the first lines, from which the layout is found
_SAMPLE_LINES = 1000
_MAX_FOOTER_ROWS = 50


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
                raise Problem(f"has over {MAX_LINE_CHARACTERS} characters at {path}:{number}. Give each row a line.")
        layout = find_layout(sample, path)
        if layout is None:
            raise Problem(f"has no row with two numbers in {path}. Give it a time and a value in each row.")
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
            raise Problem(f"has {what} for {name} at {self.place(bad.row)}, {bad.words}") from None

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
                raise Problem(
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
            raise Problem(f"has a quote at {path}:{numbers[ends[-1]]} that is not closed. Correct that row.") from None
        parsed.append(lines[-1].as_py().replace('"', "").split(layout.separator)[:1])  # cut off inside a quote
        ends.append(len(lines))
    return pa.array(parsed, pa.list_(pa.large_string())), numbers[ends[:-1]]
