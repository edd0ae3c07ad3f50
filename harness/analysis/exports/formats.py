"""Exports a run in the format that the file's suffix names."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from twinrig.analysis.exports.can_log import write_bus_log
from twinrig.analysis.exports.mcap_file import write_mcap
from twinrig.analysis.exports.mdf_file import write_mf4
from twinrig.analysis.exports.tables import write_csv, write_parquet
from twinrig.analysis.run import Run
from twinrig.config.document import suggest
from twinrig.record.plan import CYCLE_FIGURES
from twinrig.record.reader import RunFolder, Signals
from twinrig.record.selection import known_names, matching
from twinrig.util.atomic import replacing_output
from twinrig.util.errors import FileError

_TABLES = {".csv": write_csv, ".parquet": write_parquet}
_EXTRAS = {".mcap": (write_mcap, "mcap"), ".mf4": (write_mf4, "asammdf")}  # each is named after its suffix
BUS_LOGS = (".blf", ".asc", ".log")


def part_of(run: Run, part: str) -> Run:
    """Return a run with `record` whose signals are its `full-rate` ticks or its `cycles`. Raises FileError."""
    if not run.record.plan.reduction:
        raise FileError(f"--part {part}: {run.path} has every tick, since its scenario has no `record`. Leave it out.")
    streams = {"full-rate": run.record.full_rate_stream, "cycles": run.record.cycle_stream}
    if part not in streams:
        raise FileError(f"--part {part}: is not a part of a run. Give {' or '.join(streams)}.")
    record = RunFolder(run.path, run.record.plan, run.record.events)
    record.signal_stream, record.running, record.started_s = streams[part], Signals(streams[part]), run.record.started_s
    return Run(record, run.evaluation)


def chosen_signals(run: Run, patterns: Sequence[str]) -> list[str]:
    """Return the time and the signals that match, in that order, or all without a pattern. Raises FileError."""
    signals, plan = run.signals, run.record.plan
    chosen = [name for name in ("time", "cycle", "duration") if name in signals] if patterns else list(signals)
    # With `record`, a signal comes with its figures, such as its minimum and maximum.
    endings = ["", *(f".{figure}" for figure in CYCLE_FIGURES if plan.reduction)]
    for pattern in patterns:
        if not (found := [name for ending in endings for name in matching(pattern + ending, signals, plan.groups)]):
            hint = suggest(pattern, known_names(signals, plan.groups))
            raise FileError(f"--signal {pattern}: is not a signal of the run. {hint}")
        chosen += found
    return list(dict.fromkeys(chosen))


def export_run(run: Run, target: Path, frames: bool = False, patterns: Sequence[str] = ()) -> int:
    """Export the scenario's ticks or its frames, and return how many. `patterns` choose signals. Raises FileError."""
    suffix = target.suffix.lower()
    if suffix not in (*_TABLES, *_EXTRAS, *BUS_LOGS):
        raise FileError(
            f"--to {target}: the suffix chooses the format. End the name with .csv, .parquet, .mcap or .mf4 for "
            "signals, or with .blf, .asc or .log (candump) for CAN frames."
        )
    if suffix in _EXTRAS:
        if frames:
            raise FileError(f"--to {target}: holds signals only. Frames go to .blf, .asc, .log, .csv or .parquet.")
        if not find_spec(module := _EXTRAS[suffix][1]):
            raise FileError(f"--to {target}: needs {module}. Install it: pip install 'twinrig[{suffix[1:]}]'")
        if not run.signals.rows:
            raise FileError(f"{run.path}: has no signals, since it was {run.verdict} before its first tick.")
    if patterns and (frames or suffix in BUS_LOGS):
        raise FileError(f"--signal {patterns[0]}: chooses signals, but this is an export of frames. Leave it out.")
    signals = chosen_signals(run, patterns)
    if suffix == ".mf4" and signals == ["time"]:
        raise FileError(f"--to {target}: needs a signal besides the time. Add one with --signal.")
    with replacing_output(target) as draft:
        if suffix in _TABLES:
            return _TABLES[suffix](run, draft, None if frames else signals)
        return _EXTRAS[suffix][0](run, draft, signals) if suffix in _EXTRAS else write_bus_log(run, draft)
