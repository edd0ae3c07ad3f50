"""The text of the monitor's tables and plots. Values are shown in the units of the rig's limits."""

import math
from collections.abc import Iterable

from rich.table import Column, Table
from rich.text import Text

from twinrig.cli.monitor.plot import plot
from twinrig.cli.monitor.trace import Entry, direction_of
from twinrig.config.units import DisplayUnit
from twinrig.loop.axis import MEASURED, State
from twinrig.loop.io.frames import Flag
from twinrig.tools.monitor.readings import HISTORY_S
from twinrig.tools.monitor.station import Station

_HEADINGS = {"temperature": "temp.", "bus_voltage": "bus"}
_SHOWN_BYTES = 8
_MIN_RANGE_SHARE, _MIN_RANGE_RAD = 0.1, 0.1


def _table(*columns: Column | str) -> Table:
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def _number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}" if abs(value) < 100 else f"{value:.5g}"


def _unit(station: Station, axis: str, field: str) -> DisplayUnit:
    return station.rig.axes[axis].limits.display_unit(MEASURED[field])


def _cell(station: Station, axis: str, selected: str, field: str) -> str:
    """Show a value in the heading's unit, or with its own if only one of the two axes is linear."""
    value, axes = station.readings.latest.get(f"{axis}.{field}", math.nan), station.rig.axes
    if axes[axis].unit(MEASURED[field]) == axes[selected].unit(MEASURED[field]):
        return _number(value / _unit(station, selected, field).scale)
    unit = _unit(station, axis, field)
    return f"{_number(value / unit.scale)} {unit.name}"


def values_table(station: Station, selected: str) -> Table:
    latest = station.readings.latest
    numbers = (
        Column(f"{_HEADINGS.get(field, field)}\n{_unit(station, selected, field).name}", justify="right", min_width=7)
        for field in MEASURED
    )
    table = _table(Column("axis", no_wrap=True), Column("state", min_width=7), *numbers)
    for name in station.rig.axes:
        state = next((one for one in State if one == latest.get(f"{name}.state")), State.UNKNOWN).name.lower()
        cells = [_cell(station, name, selected, field) for field in MEASURED]
        table.add_row(
            f"{'>' if name == selected else ' '} {name}", state, *cells, style="bold" if name == selected else ""
        )
    return table


def remarks(station: Station) -> Text:
    """Return the sensors' values, the drives' errors, and the last message."""
    latest, lines = station.readings.latest, []
    for sensor in station.rig.sensors:
        units = {name: unit for name, unit in station.readings.units.items() if name.startswith(f"{sensor}.")}
        lines.append(Text("  ".join(f"{name} {_number(latest.get(name, math.nan))} {units[name]}" for name in units)))
    for name, axis in station.rig.axes.items():
        if (error := latest.get(f"{name}.error", 0.0)) > 0:
            lines.append(Text(f"{name} reports: {axis.describe_error(int(error))}", "yellow"))
    lines += [Text(problem, "yellow") for problem in station.problems]
    return Text("\n").join([*lines, Text(station.message, "bold")])


def axis_plots(station: Station, axis: str, width: int, height: int) -> Text:
    limits, plots = station.rig.axes[axis].limits, []
    min_ranges = {
        "position": _MIN_RANGE_RAD * (limits.travel_m_per_rad or 1.0),
        "velocity": _MIN_RANGE_SHARE * limits.velocity,
        "torque": _MIN_RANGE_SHARE * limits.torque,
    }
    for field, min_range in min_ranges.items():
        unit, signals = _unit(station, axis, field), {"green": f"{axis}.{field}"}
        title = f"{axis}.{field} in {unit.name}, last {HISTORY_S:g} s"
        if (jog := station.jog) and jog.axis == axis and jog.parts.modes[axis].name.lower() == field:
            signals, title = {"magenta": f"{axis}.command.{field}", **signals}, f"{title}; its command is magenta"
        curves = {
            colour: [(time_s, value / unit.scale) for time_s, value in station.readings.series(signal)]
            for colour, signal in signals.items()
        }
        plots.append(plot(title, curves, HISTORY_S, min_range / unit.scale, width, max(height // len(min_ranges), 3)))
    return Text("\n").join(plots)


def frames_text(entries: Iterable[Entry], shows_rates: bool) -> Text:
    lines = [Text(f"{'rate, Hz' if shows_rates else 'time, s':>8} link   dir {'id':>10} {'data':17} meaning", "dim")]
    for entry in entries:
        frame, message = entry.frame, entry.frame.message
        first = (f"{entry.rate_hz:.1f}" if entry.rate_hz else "-") if shows_rates else f"{frame.time_s:.3f}"
        can_id = f"0x{message.id:0{8 if message.flags & Flag.EXTENDED else 3}X}"
        data = message.data[:_SHOWN_BYTES].hex() + "…" * (len(message.data) > _SHOWN_BYTES)
        data = "remote" if message.flags & Flag.REMOTE else data
        line = f"{first:>8} {frame.link:6} {direction_of(frame):3} {can_id:>10} {data:17} {entry.meaning}"
        lines.append(Text(line, "cyan" if frame.is_sent else ""))
    return Text("\n").join(lines)


def parameters_table(station: Station, axis: str, listed: Iterable[str]) -> Table | Text:
    values = {name: value for (owner, name), value in dict(station.parameters).items() if owner == axis}
    if not (names := list(dict.fromkeys([*reversed([name for name in values if name not in listed]), *listed]))):
        return Text("The driver lists no parameter that it can read here. Press / and type a name.", "dim")
    table = _table("parameter", "value, in the drive's units")
    for name in names:
        table.add_row(Text(name), Text(values.get(name, "")))
    return table
