"""A CSV writer that keeps floats at full precision, and escapes text that a spreadsheet would run as a formula."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

_FORMULA = r"^([=+\-@\t\r])"


def heading_of(name: str, unit: str | None) -> str:
    """Return a heading such as `speed [rpm]`. A dimensionless column has `[-]`, and an unknown unit nothing."""
    return name if unit is None else f"{name} [{unit or '-'}]"


def provenance_columns(rows: int, source: str, started: str | None) -> list[tuple[str, pa.Array]]:
    """Return the columns `source` and `started`. The source is in every row, so that any excerpt keeps it."""
    columns = [("source", pa.repeat(source, rows))]
    if started and rows:
        columns.append(("started", pa.concat_arrays([pa.array([started]), pa.nulls(rows - 1, pa.string())])))
    return columns


def write_csv_table(path: Path, columns: Sequence[tuple[str, pa.Array]]) -> None:
    """Write columns, given as headings and values, to a CSV file. NaN becomes an empty cell."""
    header = io.StringIO()
    csv.writer(header, lineterminator="\n").writerow(re.sub(_FORMULA, r"'\1", heading) for heading, _ in columns)
    cells = [_as_cells(values) for _, values in columns]
    texts = [values for values in cells if pa.types.is_string(values.type)]
    needs_quotes = any(pc.any(pc.match_substring_regex(values, '[",\r\n]')).as_py() for values in texts)
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="needed" if needs_quotes else "none")
    with path.open("wb") as file:
        file.write(header.getvalue().encode())
        pyarrow.csv.write_csv(pa.table(cells, names=[str(n) for n in range(len(cells))]), file, options)


def _as_cells(values: pa.Array) -> pa.Array:
    if pa.types.is_floating(values.type):
        return pc.if_else(pc.is_nan(values), None, values)
    if pa.types.is_binary(values.type):  # without the 0x, a spreadsheet would take some for numbers
        return pa.array([f"0x{data.hex()}" if data else "" for data in values.to_pylist()], pa.string())
    return pc.replace_substring_regex(values, _FORMULA, r"'\1") if pa.types.is_string(values.type) else values
