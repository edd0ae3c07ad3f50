"""Makes recordings of run folders and of logs.

Puts inputs and samples on an even grid of time.
"""

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from twinrig.analysis.recordings import recording_sha256
from twinrig.analysis.run import open_run
from twinrig.calibration.dataset import MIN_ROWS, Recording
from twinrig.calibration.model import DELAY, Floats, Model
from twinrig.calibration.schema import TwinConfig
from twinrig.config.document import Document, suggest
from twinrig.config.registry import shipped
from twinrig.config.units import parse_quantity
from twinrig.config.yaml_tree import locate
from twinrig.logs.reading import Decoding, Log, read_log
from twinrig.loop.axis import Mode, State
from twinrig.models.plants.rigid import LOOP_GAINS
from twinrig.models.servo import DRIVE_INPUTS, MOTION
from twinrig.record.reader import PLAN_FILE, RESULT_FILE, Signals
from twinrig.schema.check import FRESHNESS
from twinrig.schema.rig import Rig, load_rig, load_stored_rig
from twinrig.util.documents import sha256_of
from twinrig.util.errors import ConfigError, FileError

_IDLE_INPUTS = dict.fromkeys(DRIVE_INPUTS, 0.0) | {"enabled": 1.0, "torque_limit": math.inf, "velocity_limit": math.inf}
_GAP_PERIODS = 10
_MAX_ROWS = 20_000_000

# A twin file's names for columns, and the inputs that they are.
_INPUT_COLUMNS = {"effort": "torque", "velocity_command": "velocity", "position_command": "position"}


def on_grid(
    facts: tuple[str, str, str, str],
    time_s: Floats,
    inputs: Mapping[str, Any],
    measured: Mapping[str, Floats],
    signals: Sequence[str] | None,
    period_s: float | None,
    notes: list[str],
) -> Recording:
    """Inputs are held. A sample moves to the nearest row, along the line to its neighbour. Gaps are left out."""
    measured = {name: values for name, values in measured.items() if np.count_nonzero(np.isfinite(values)) >= MIN_ROWS}
    if not measured.keys() & {"position", "velocity"}:
        raise ConfigError(f"has fewer than {MIN_ROWS} samples of position or velocity, too few to learn from.")
    columns = [values for values in (*inputs.values(), *measured.values()) if isinstance(values, np.ndarray)]
    period_s = period_s or min(_usual_step(time_s[np.isfinite(values)]) for values in columns)
    breaks = np.flatnonzero(np.diff(time_s) > _GAP_PERIODS * period_s) + 1
    ends = zip(time_s[[0, *breaks]], time_s[[*(breaks - 1), -1]], strict=True)
    counts = {start: round((end - start) / period_s) + 1 for start, end in ends}
    if sum(counts.values()) > _MAX_ROWS:
        raise ConfigError(f"would have over {_MAX_ROWS} rows at its usual step of {period_s:.3g} s. Cut it.")
    pieces = [start + period_s * np.arange(count) for start, count in counts.items() if count >= _GAP_PERIODS]
    if sum(map(len, pieces)) < MIN_ROWS:
        raise ConfigError(f"has fewer than {MIN_ROWS} rows between its gaps, too few to learn from.")
    grid_s, starts = np.concatenate(pieces), np.cumsum([0, *map(len, pieces[:-1])])
    held, sampled = resampled(grid_s, period_s, time_s, inputs, measured)
    signals = signals or telling_signals(list(sampled), Mode(int(held["mode"].max())))
    for signal in set(signals) - set(sampled):
        raise ConfigError(f"has no samples of {signal}, which the twin file's `signals` names.")
    return Recording(*facts, period_s, grid_s, held, sampled, starts, tuple(signals), tuple(notes))


def resampled(
    grid_s: Floats, period_s: float, time_s: Floats, inputs: Mapping[str, Any], measured: Mapping[str, Floats]
) -> tuple[dict[str, Floats], dict[str, Floats]]:
    """Every input of a drive, and the samples. An input is a column, a number, or missing."""
    held = {name: _held(grid_s, time_s, inputs.get(name), idle, period_s) for name, idle in _IDLE_INPUTS.items()}
    return held, {name: _sampled(grid_s, time_s, values, period_s) for name, values in measured.items()}


def _usual_step(times_s: Floats) -> float:
    """The mean of the ordinary steps, since stamps may be rounded."""
    steps = np.diff(times_s)
    return float(steps[steps <= 1.6 * np.median(steps)].mean()) if len(steps) >= MIN_ROWS - 1 else math.inf


def _held(grid_s: Floats, time_s: Floats, values: Any, idle: float, period_s: float) -> Floats:
    if not isinstance(values, np.ndarray):
        return np.full(len(grid_s), idle if values is None else float(values))
    known = ~np.isnan(values)
    return np.append(idle, values[known])[np.searchsorted(time_s[known], grid_s + 0.5 * period_s)]


def _sampled(grid_s: Floats, time_s: Floats, values: Floats, period_s: float) -> Floats:
    known = np.isfinite(values)
    if not known.any():
        return np.full(len(grid_s), np.nan)
    reach = np.searchsorted(time_s[known], [grid_s - 0.5 * period_s, grid_s + 0.5 * period_s])
    return np.where(reach[1] > reach[0], np.interp(grid_s, time_s[known], values[known]), np.nan)


def telling_signals(measured: list[str], mode: Mode) -> list[str]:
    """Position repeats what velocity says, unless a loop holds it; and a torque that was commanded says nothing."""
    mute = {"position"} if "velocity" in measured and mode < Mode.POSITION else set()
    return [name for name in measured if name not in mute | ({"torque"} if mode == Mode.TORQUE else set())]


_INPUT_COLUMNS |= {"load": "load_torque"}
_COLUMNS = ("time", *_INPUT_COLUMNS, *MOTION)
# The advice of `import` names its options, and here a twin file has keys for them.
_KEY_OF_OPTION = {
    "--dbc FILE or --rig RIG": "the twin file `decode: {dbc: FILE}` or `decode: {rig: RIG}`",
    "--time-unit": "the twin file's columns.time.unit",
    "--time-column": "the twin file's columns.time",
}


@dataclass(frozen=True)
class Reading:
    """How to find a model's signals in data. A posterior keeps it, so that later data is read alike."""

    columns: dict[str, dict[str, Any]] = field(default_factory=dict)  # column, unit and scale, as text
    axis: str | None = None
    signals: Sequence[str] | None = None
    dbc: str | None = None
    rig: str | None = None

    def moved(self, start: Path, end: Path | None = None) -> "Reading":
        """With its paths taken from one folder, and given from another or whole."""

        def move(name: str | None) -> str | None:
            if name is None or name in shipped("rig"):
                return name
            return os.path.relpath(start / name, end) if end else str(start / name)

        return dataclasses.replace(self, dbc=move(self.dbc), rig=move(self.rig))


def reading_from(document: Document, keys: TwinConfig, model: Model) -> Reading:
    columns = {}
    for name, column in keys.columns.items():
        columns[name] = {"column": column.column, "unit": column.unit, "scale": column.scale and column.scale.text}
        with document.locating("columns", name):
            if name not in _COLUMNS:
                raise ConfigError(f"is not something that a twin takes. {suggest(name, _COLUMNS)}")
            if name == "time" and column.scale:
                raise ConfigError("is not for the time. Give its `unit`.", "scale")
            if column.unit is not None:
                _factor(name, columns[name], column.unit, model)
    if columns and not (columns.keys() & MOTION.keys() and columns.keys() & _INPUT_COLUMNS.keys() - {"load"}):
        raise document.error(
            ("columns",), "needs an input (effort, velocity_command or position_command), and position or velocity."
        )
    rig = document.tree.get("decode", {}).get("rig")
    if rig is not None and rig not in shipped("rig") and not Path(rig := str(locate(rig))).is_file():
        raise document.error(("decode", "rig"), f"is {keys.decode.rig}, and there is no such file, nor a shipped rig.")
    return Reading(columns, keys.axis, keys.signals, str(keys.decode.dbc) if keys.decode.dbc else None, rig)


def _factor(name: str, column: Mapping[str, Any], unit: str, model: Model) -> float:
    one, scale = parse_quantity(f"1 {unit}"), parse_quantity(column["scale"] or 1)
    wanted = "s" if name == "time" else model.unit(_INPUT_COLUMNS.get(name, name).removeprefix("load_"))
    scaled = dataclasses.replace(one, value=one.value * scale.value, dimension=one.dimension * scale.dimension)
    try:
        return scaled.to(wanted)
    except ConfigError:
        found = (unit or "no unit") + (f" times {scale.text}" if column["scale"] else "")
        raise ConfigError(
            f"is in {found}, and a {model.motion} model needs {wanted}. Correct `unit`, `scale` or `model.motion`."
        ) from None


def read_recordings(paths: Sequence[Path], reading: Reading, model: Model) -> list[Recording]:
    """Each path is a log, a run, or a folder of runs. Raises FileError."""
    recordings: list[Recording] = []
    for path in paths:
        inside = sorted(plan.parent for plan in path.glob(f"*/{PLAN_FILE}")) if path.is_dir() else []
        for one in inside or [path]:
            is_run = one.is_dir() or one.name == RESULT_FILE
            try:
                recording = (_from_run if is_run else _from_log)(one, reading, model)
            except ConfigError as problem:
                raise FileError(f"{one}: {problem}") from None
            for other in recordings:
                if recording.sha256 == other.sha256:
                    raise FileError(f"{one}: is the same data as {other.name}, and would count twice. Give it once.")
            # Results are told apart by name, and loggers often keep one name for every folder.
            is_taken = any(recording.name == other.name for other in recordings)
            recordings.append(
                dataclasses.replace(recording, name=os.path.join(os.curdir, one)) if is_taken else recording
            )
    return recordings


def _choose_axis(given: str | None, axes: Sequence[str]) -> str:
    if given is None and len(axes) == 1:
        return axes[0]
    if given not in axes:
        lacking = f"drives no axis {given}" if given else f"drives {len(axes) or 'no'} axes"
        raise ConfigError(f"{lacking}. Give the twin file's `axis`. {suggest(given or '', axes)}")
    return str(given)


def _from_run(path: Path, reading: Reading, model: Model) -> Recording:
    run = open_run(path)
    plan, signals = run.record.plan, run.signals
    if model.motion != "rotary":
        raise ConfigError("is a run, whose axes turn, and the model's motion is linear. Delete `motion`.")
    axis = _choose_axis(reading.axis, [name for name, about in plan.axes.items() if about.mode])
    if signals.rows < MIN_ROWS:
        raise ConfigError(f"is {run.verdict} with {signals.rows} rows, too few to learn from. Leave it out.")
    rig, mode = load_stored_rig(run.path / "rig.yaml"), Mode[str(plan.axes[axis].mode).upper()]
    facts = (run.path.name, str(recording_sha256(run.path)), run.result["sources"][axis], plan.started)
    inputs, measured = columns_of_run(signals, rig, axis, mode)
    recording = on_grid(facts, signals["time"], inputs, measured, reading.signals, plan.period_s, [])
    return dataclasses.replace(recording, stated=_stated_by(rig, axis), axis=axis)


def columns_of_run(signals: Signals, rig: Rig, axis: str, mode: Mode) -> tuple[dict[str, Any], dict[str, Floats]]:
    """What the drive was given, and its fresh samples."""
    inputs = {"mode": mode, "velocity_limit": rig.axes[axis].limits.velocity, "tapers": rig.axes[axis].tapers_torque}
    given: dict[str, Any] = {name: signals.get(f"{axis}.sent.{name}", inputs.get(name)) for name in DRIVE_INPUTS}
    given["load_torque"] = signals.get(f"{rig.coupled_to(axis)}.torque")
    # A drive that has tripped follows nothing, whatever was sent.
    given["enabled"] = given["enabled"] * (signals[f"{axis}.state"] != State.IDLE)
    measured = {
        name: np.where(signals[f"{axis}.{age}"] == 0, signals[f"{axis}.{name}"], np.nan)
        for name, age in FRESHNESS.items()
    }
    is_fresh = np.isfinite(measured["velocity"])
    if (delay_s := rig.axes[axis].velocity_delay_s) and is_fresh.any():  # or the fit would take it for inertia
        times_s = signals["time"][is_fresh]
        measured["velocity"][is_fresh] = np.interp(
            times_s + delay_s, times_s, measured["velocity"][is_fresh], right=np.nan
        )
    return given, measured


def _stated_by(rig: Rig, axis: str) -> dict[str, float]:
    """On `sim` the twin is the drive, so even its defaults are true."""
    if (twin := rig.twins.get(axis)) is None:
        return {}
    numbers = {**twin.design().parameters, DELAY: getattr(twin, DELAY, 0.0)}
    known = numbers.keys() if rig.form == "sim" else numbers.keys() & twin.model_fields_set
    return {name: numbers[name] for name in (*LOOP_GAINS, DELAY) if name in known}


def _from_log(path: Path, reading: Reading, model: Model) -> Recording:
    time = reading.columns.get("time", {})
    decoding = Decoding(Path(reading.dbc) if reading.dbc else None, reading.rig, reading.axis if reading.rig else None)
    try:
        log = read_log(path, time_column=time.get("column"), time_unit=time.get("unit"), decoding=decoding)
    except FileError as error:
        raise FileError(re.sub("|".join(_KEY_OF_OPTION), lambda found: _KEY_OF_OPTION[found[0]], str(error))) from None
    found = {name: _column(log, name, column, model) for name, column in reading.columns.items() if name != "time"}
    if found:
        inputs: dict[str, Any] = {field: found[name] for name, field in _INPUT_COLUMNS.items() if name in found}
        inputs["mode"] = max(Mode[field.upper()] for field in inputs if field != "load_torque")
        measured = {name: found[name] for name in MOTION if name in found}
    else:
        inputs, measured = _named_like_a_run(log, reading)
    date = log.started or datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="seconds")
    notes = [*log.notes, *([] if log.started else ["It has no date of its own, so the file's is taken."])]
    if "effort" in found and inputs["mode"] != Mode.TORQUE:
        notes.append("`effort` is added to what the drive's loop asks for. If it was measured, call it `torque`.")
    facts = (path.name, sha256_of(path), log.source, date)
    recording = on_grid(facts, log.time_s, inputs, measured, reading.signals, None, notes)
    return dataclasses.replace(recording, axis=reading.axis)


def _column(log: Log, name: str, column: Mapping[str, Any], model: Model) -> Floats:
    try:
        values, own_unit = log.column(column["column"])
        if column["unit"] is None and own_unit is None:
            raise ConfigError(f"needs a `unit`, since the log gives none for {column['column']}.")
        factor = _factor(name, column, own_unit or "" if column["unit"] is None else column["unit"], model)
        if own_unit and not math.isclose(_factor_or(factor, name, column, own_unit, model), factor, rel_tol=1e-9):
            raise ConfigError(f"has `unit: {column['unit']}`, but the log says {own_unit}. Delete the key.")
    except ConfigError as problem:
        raise ConfigError(f"the twin file's columns.{name} {problem}") from None
    return np.asarray(values * factor)


def _factor_or(fallback: float, name: str, column: Mapping[str, Any], unit: str, model: Model) -> float:
    """A log may be wrong about what a column is, which is why a twin file can say; but not about rpm or deg/s."""
    try:
        return _factor(name, column, unit, model)
    except ConfigError:
        return fallback


def _named_like_a_run(log: Log, reading: Reading) -> tuple[dict[str, Any], dict[str, Floats]]:
    axes = sorted({name.partition(".sent.")[0] for name in log.names if ".sent." in name})
    if not axes:
        raise ConfigError(f"needs the twin file's `columns` to say what is what. It has: {', '.join(log.names)}.")
    axis = _choose_axis(reading.axis, axes)

    def columns(prefix: str, fields: Sequence[str]) -> dict[str, Floats]:
        found = {field: log.column(prefix + field)[0] for field in fields if prefix + field in log.names}
        return {field: values for field, values in found.items() if np.isfinite(values).any()}

    inputs: dict[str, Any] = columns(f"{axis}.sent.", list(DRIVE_INPUTS))
    measured = columns(f"{axis}.", list(MOTION))
    for name, ages in columns(f"{axis}.", list(FRESHNESS.values())).items():
        measured |= {s: np.where(ages == 0, values, np.nan) for s, values in measured.items() if FRESHNESS[s] == name}
    if not np.nan_to_num(inputs.get("mode", 0)).any():
        # In the other modes a log's `sent.position` may be a constant: the drive's own zero, counted from the origin.
        given = {Mode[name.upper()]: np.nan_to_num(inputs.get(name, 0)) for name in MOTION}
        used = [mode for mode, values in given.items() if (np.ptp(values) if mode == Mode.POSITION else values.any())]
        inputs["mode"] = max(used or [mode for mode, values in given.items() if values.any()], default=Mode.TORQUE)
    for limit in ("torque_limit", "velocity_limit"):  # set before the log began
        if not np.nan_to_num(inputs.get(limit, 0)).any():
            inputs.pop(limit, None)
    if reading.rig and (drive := load_rig(reading.rig).axes.get(axis)):
        inputs = {"velocity_limit": drive.limits.velocity, "tapers": drive.tapers_torque} | inputs
    return inputs, measured
