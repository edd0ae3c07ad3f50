"""Reads requirement lists in CSV, as spreadsheets and requirements tools export them."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from twinrig.util.errors import FileError
from twinrig.util.text import read_saved_text

_SEPARATORS = ",;\t|"
_HEADINGS = {
    "id": ("id", "requirement id", "req id", "identifier", "key"),
    "text": ("text", "requirement", "description", "title", "summary", "object text"),
    "hardware_runs": ("hardware runs", "runs"),
}
_Row = tuple[int, list[str]]  # the line on which it starts, and its cells


@dataclass(frozen=True)
class Requirement:
    id: str
    text: str
    hardware_runs: int | None


def read_requirements(path: Path) -> list[Requirement]:
    """Read the requirements, skipping title rows, empty rows and unknown columns. Raises FileError."""
    titles, header, rows = _read_table(path)
    columns = _find_columns(path, header)
    found: dict[str, tuple[int, Requirement]] = {}
    for line, cells in rows:
        if cells == header[1]:  # repeated on each page of an export
            continue
        if any(cells[len(header[1]) :]):
            raise FileError(f"{path}:{line}: has more cells than the header. Quote text that contains the separator.")
        name, text, runs = (_cell(cells, columns.get(key)) for key in _HEADINGS)
        if name.casefold() in ("total", "sum") and not text:
            continue
        if not name or "\n" in name:
            raise FileError(f"{path}:{line}: has no id, or an id with a line break. Correct or delete the row.")
        if name in found:
            raise FileError(f"{path}:{line}: the id {name} is given twice (first on line {found[name][0]}). Keep one.")
        if runs and not _parse_count(runs):
            raise FileError(f"{path}:{line}: hardware_runs is {runs}; it must be a whole number from 1 up, or empty.")
        found[name] = line, Requirement(name, text, _parse_count(runs))
    if not found:
        raise FileError(f"{path}:{header[0]}: has a header, and no requirement under it. Add a row for each.")
    patterns = set(map(_pattern_of, found))
    for line, cells in titles:
        if _pattern_of(name := _cell(cells, columns["id"])) in patterns and name not in found:
            raise FileError(f"{path}:{line}: the requirement {name} is above the header. Move it below.")
    return [requirement for _, requirement in found.values()]


def _pattern_of(name: str) -> str:
    """Return an id without the values of its numbers, so that DRV-1 and DRV-20 are alike."""
    return re.sub(r"\d+", "0", name)


def _read_table(path: Path) -> tuple[list[_Row], _Row, list[_Row]]:
    """Return the rows above the header, the header, and the rows under it.

    The separator is the one that splits a header with an `id` into the most cells. Statistical dialect detection is
    unreliable here, because the cells are prose.
    """
    text, tables, failure = read_saved_text(path), [], None
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows, line = list[_Row](), 1
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells) and not cells[0].startswith(("# ", "```")):
                    rows.append((line, cells))
                line = reader.line_num + 1
        except csv.Error as error:
            failure = f"{path}:{line}: is not CSV: {error}. Save it as CSV."
            continue
        start = next((n for n, (_, row) in enumerate(rows) if set(map(_normalise, row)) & set(_HEADINGS["id"])), None)
        if start is not None:
            tables.append((rows[:start], rows[start], rows[start + 1 :], separator))
    if not tables:
        raise FileError(failure or f"{path}:1: has no column `id`. Start it with the header id,text,hardware_runs.")
    titles, header, rows, separator = max(tables, key=lambda table: len(table[1][1]))
    _refuse_open_quote(path, text, separator)
    return titles, header, rows


def _refuse_open_quote(path: Path, text: str, separator: str) -> None:
    """Raise FileError for an unclosed quote, which would silently merge the following requirements into one cell."""
    padding = " " if separator == "\t" else " \t"
    tidy = re.sub(f'"[{padding}]+(?=[{separator}\n])', '"', text + "\n")
    reader, line = csv.reader(io.StringIO(tidy), delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for _ in reader:
            line = reader.line_num + 1
    except csv.Error:
        raise FileError(
            f'{path}:{line}: has a quote that does not end its cell. Close it, or write it as "".'
        ) from None


def _parse_count(cell: str) -> int | None:
    """Return a whole number from 1 up, or None. `1.000` gives None, since it may mean a thousand."""
    is_number = re.fullmatch(r"\+?\d{1,6}([.,]\d{1,2}|([.,]\d+)?[eE]\+?0?\d)?", cell)
    value = float(cell.replace(",", ".")) if is_number else 0.0
    return int(value) if value >= 1 and value.is_integer() else None


def _normalise(cell: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", cell.casefold()))


def _find_columns(path: Path, header: _Row) -> dict[str, int]:
    """Return the index of each known column that the header has."""
    titles, columns = [_normalise(cell) for cell in header[1]], {}
    for key, names in _HEADINGS.items():
        if name := next((name for name in names if name in titles), None):
            if titles.count(name) > 1:
                raise FileError(f"{path}:{header[0]}: has two columns called {name}. Keep one.")
            columns[key] = titles.index(name)
    similar = next((cell for cell in header[1] if {"run", "runs"} & set(_normalise(cell).split())), None)
    if similar and "hardware_runs" not in columns:
        raise FileError(
            f"{path}:{header[0]}: has a column {similar}. If it counts the runs needed, call it hardware_runs."
        )
    return columns


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""
