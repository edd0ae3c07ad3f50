"""Exports a run's signals as ASAM MDF 4.10: one group, whose master channel is the run's time."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from twinrig.analysis.exports.tables import describe, started_s
from twinrig.analysis.run import Run
from twinrig.record.streams import column_values


def write_mf4(run: Run, path: Path, signals: Sequence[str]) -> int:
    from asammdf import MDF, Signal

    units, remark = {name: run.signals.units[name] for name in signals if name != "time"}, f"source: {run.source}"
    with MDF(version="4.10") as file:
        file.header.start_time = datetime.fromtimestamp(started_s(run) + run.record.started_s, UTC)
        file.header.description = "\n".join(f"{key}: {value}" for key, value in describe(run).items())
        for piece in run.signal_pieces():
            time_s, values = column_values(piece, "time"), {name: column_values(piece, name) for name in units}
            if file.groups:
                file.extend(0, [(column, None) for column in (time_s, *values.values())])
            else:
                channels = [Signal(values[name], time_s, name=name, unit=units[name], comment=remark) for name in units]
                file.append(channels, acq_name="twinrig", comment=remark, common_timebase=True)
        file.save(path, overwrite=True, compression=2)
    return run.signals.rows
