"""Exports a run's signals or frames as CSV or Parquet, and describes the run for every export."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from twinrig.analysis.run import Run
from twinrig.formats.csv_writer import heading_of, provenance_columns, write_csv_table

FORMAT = 1

_FRAME_TIMES = ("time", "rig_time", "delay", "content_age", "policy_time", "stamp")


def describe(run: Run) -> dict[str, str]:
    facts = {key: run.result[key] for key in ("source", "verdict", "scenario", "rig", "seed")}
    facts |= {"format": FORMAT, "run": run.path.name, "started": run.record.plan.started}
    return {key: str(value) for key, value in facts.items()}


def started_s(run: Run) -> float:
    """Return the run's start as Unix time, or 0 if its plan is missing."""
    started = run.record.plan.started
    return datetime.fromisoformat(started).timestamp() if started else 0.0


def write_csv(run: Run, path: Path, signals: Sequence[str] | None) -> int:
    """Write the table piece by piece, and return the number of rows."""
    (pieces, units), rows = _pieces(run, signals), 0
    with path.open("wb") as file, tempfile.NamedTemporaryFile() as sheet:
        for piece in pieces:
            columns = [(heading_of(name, units.get(name)), piece[name]) for name in piece.column_names]
            provenance = dict(provenance_columns(piece.num_rows, run.source, run.record.plan.started))
            if rows and "started" in provenance:
                provenance["started"] = pa.nulls(piece.num_rows, pa.string())
            write_csv_table(Path(sheet.name), [*columns, *provenance.items()])
            with Path(sheet.name).open("rb") as written:
                if rows:
                    written.readline()  # its headings
                shutil.copyfileobj(written, file)
            rows += piece.num_rows
    return rows


def write_parquet(run: Run, path: Path, signals: Sequence[str] | None) -> int:
    import pyarrow.parquet

    (pieces, units), rows, writer = _pieces(run, signals), 0, None
    with ExitStack() as stack:
        for piece in pieces:
            fields = [f.with_metadata({"unit": units[f.name]}) if f.name in units else f for f in piece.schema]
            schema = pa.schema([*fields, pa.field("source", pa.string())], metadata=describe(run))
            writer = writer or stack.enter_context(pyarrow.parquet.ParquetWriter(path, schema))
            writer.write_table(pa.table([*piece.columns, pa.repeat(run.source, piece.num_rows)], schema=schema))
            rows += piece.num_rows
    return rows


def _pieces(run: Run, signals: Sequence[str] | None) -> tuple[Iterator[Any], dict[str, str]]:
    """Return the pieces of the table of those signals, or with None of the frames, and its units."""
    if signals is None:
        return run.frame_pieces(), dict.fromkeys(_FRAME_TIMES, "s")
    return (piece.select(signals) for piece in run.signal_pieces()), run.signals.units
