"""Two columns of a CSV file as the points of a waveform. The points drive a motor, so no row is ever skipped."""

from pathlib import Path

import numpy as np

from twinrig.config.units import Quantity, parse_quantity
from twinrig.formats.headings import Heading, find_column, is_unit
from twinrig.util.errors import ConfigError
from twinrig.util.text import read_saved_text

_TimeAndValue = tuple[str | None, str | None]


def read_series(path: Path, names: _TimeAndValue, units: _TimeAndValue) -> tuple[list[tuple[float, float]], Quantity]:
    """Return the points, as times in seconds with values as written, and the values' unit as a quantity.

    Raises ConfigError and FileError.
    """
    from twinrig.formats.csv_reader import CsvTable, refuse_any  # Arrow is slow to import, and few scenarios need it

    table = CsvTable(path, read_saved_text(path))
    if None in names and len(table.headings) > 2:
        raise ConfigError(
            f"needs `time` and `value` to name two of the columns of {path}. "
            "If it should have only two columns, check it for decimal commas."
        )
    if table.dropped_lines:
        raise ConfigError(f"has an incomplete row at {path}:{table.dropped_lines[0]}. Correct or delete it.")
    columns, scales = [], []
    for default, (name, unit, key) in enumerate(zip(names, units, ("time_unit", "unit"), strict=True)):
        column = default if name is None else find_column(table.headings, name, path)
        scales.append(_column_unit(table.headings[column], unit, key, path))
        columns.append(table.numbers(column))
        with table.locating(column):
            refuse_any(~np.isfinite(columns[-1]), "where a number is needed. Correct that row.")
    time_s = columns[0] * scales[0].to("s")
    if (is_earlier := np.diff(time_s) < 0).any():
        place = table.place(int(is_earlier.argmax()) + 1)
        raise ConfigError(f"has a time at {place} that is earlier than the row before. Sort the rows.")
    return list(zip(time_s.tolist(), columns[1].tolist(), strict=True)), scales[1]


def _column_unit(heading: Heading, unit: str | None, key: str, path: Path) -> Quantity:
    """Return 1 of a column's unit, from the scenario's key or from the heading. If both give one, they must agree."""
    if unit is None and heading.unit is None:
        raise ConfigError(f"needs `{key}`, since the header of {path} gives no unit, such as `speed [rpm]`.")
    chosen = parse_quantity(f"1 {heading.unit if unit is None else unit}")
    if heading.unit and is_unit(heading.unit):  # otherwise the brackets contain a remark
        in_header = parse_quantity(f"1 {heading.unit}")
        if (in_header.value, in_header.dimension) != (chosen.value, chosen.dimension):
            raise ConfigError(f"has `{key}: {unit}`, but the header of {path} says {heading.unit}. Delete the key.")
    return chosen
