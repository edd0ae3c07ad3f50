"""Two columns of a CSV file, as the points of a waveform. These move a motor, so no row may be doubtful."""

from pathlib import Path

import numpy as np

from twinrig.config.units import Quantity, parse_quantity
from twinrig.formats.headings import Heading, find_column, is_unit
from twinrig.util.errors import ConfigError

_Pair = tuple[str | None, str | None]


def read_series(path: Path, names: _Pair, units: _Pair) -> tuple[list[tuple[float, float]], Quantity]:
    """Times in seconds with their values as written, and one of the values' unit."""
    from twinrig.formats.csv_reader import (
        Sheet,
        refuse_any,  # Arrow is slow to import, and few scenarios need it
    )

    sheet = Sheet(path)
    if None in names and len(sheet.headings) > 2:
        raise ConfigError(f"needs `time` and `value` to name two of the columns of {path}. Or has it decimal commas?")
    if sheet.left_out:
        raise ConfigError(f"has a line at {path}:{sheet.left_out[0]} that is no whole row. Correct or delete it.")
    columns, scales = [], []
    for default, (name, unit, key) in enumerate(zip(names, units, ("time_unit", "unit"), strict=True)):
        column = default if name is None else find_column(sheet.headings, name, path)
        scales.append(_scale(sheet.headings[column], unit, key, path))
        columns.append(sheet.numbers(column))
        with sheet.locating(column):
            refuse_any(~np.isfinite(columns[-1]), "where a number is needed. Correct that row.")
    time_s = columns[0] * scales[0].to("s")
    if (is_earlier := np.diff(time_s) < 0).any():
        place = sheet.place(int(is_earlier.argmax()) + 1)
        raise ConfigError(f"has a time at {place} that is earlier than the row before. Sort the rows.")
    return list(zip(time_s.tolist(), columns[1].tolist(), strict=True)), scales[1]


def _scale(heading: Heading, unit: str | None, key: str, path: Path) -> Quantity:
    if unit is None and heading.unit is None:
        raise ConfigError(f"needs `{key}`, since the header of {path} gives none, as `speed [rpm]` would.")
    one = parse_quantity(f"1 {heading.unit if unit is None else unit}")
    if heading.unit and is_unit(heading.unit):  # else it is a remark
        own = parse_quantity(f"1 {heading.unit}")
        if (own.value, own.dimension) != (one.value, one.dimension):
            raise ConfigError(f"has `{key}: {unit}`, but the header of {path} says {heading.unit}. Delete the key.")
    return one
