"""Loading of run folders and logs as recordings, resampled to a uniform time grid."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from twinrig.analysis.recordings import recording_sha256
from twinrig.analysis.run import Run, open_run
from twinrig.calibration.dataset import MIN_ROWS, Recording
from twinrig.calibration.model import DELAY, Floats, Model
from twinrig.config.document import suggest
from twinrig.config.registry import shipped
from twinrig.config.units import parse_quantity
from twinrig.graph.emulation.wiring import emulator_settings
from twinrig.logs.reading import Decoding, Log, read_log
from twinrig.loop.axis import Mode, State
from twinrig.models.plants.rigid import LOOP_GAINS
from twinrig.models.servo import DRIVE_INPUTS, MOTION
from twinrig.record.analyses.posterior import ColumnMapping, ReadOptions
from twinrig.record.reader import PLAN_FILE, RESULT_FILE, Signals
from twinrig.schema.check import FRESHNESS
from twinrig.schema.rig import Rig, load_rig, load_stored_rig
from twinrig.util.documents import sha256_of
from twinrig.util.errors import ConfigError, FileError

# Each drive input is a column, a constant, or missing.
RawInputs = dict[str, Floats | float | None]

# The drive input for each name in a twin file's `columns`.
INPUT_COLUMNS = {
    "effort": "torque",
    "velocity_command": "velocity",
    "position_command": "position",
    "load": "load_torque",
}
_IDLE_INPUTS = dict.fromkeys(DRIVE_INPUTS, 0.0) | {"enabled": 1.0, "torque_limit": math.inf, "velocity_limit": math.inf}
_GAP_PERIODS = 10
_MAX_ROWS = 20_000_000
# The log reader's errors name the options of `twinrig import`. Here the same settings are keys of the twin file.
_KEY_OF_OPTION = {
    "--dbc FILE or --rig RIG": "the twin file `decode: {dbc: FILE}` or `decode: {rig: RIG}`",
    "--time-unit": "the twin file's columns.time.unit",
    "--time-column": "the twin file's columns.time",
}


def read_recordings(paths: Sequence[Path], reading: ReadOptions, model: Model) -> list[Recording]:
    """Load each path, which is a log, a run folder or a folder of runs. Raises FileError."""
    recordings: list[Recording] = []
    for given in paths:
        runs = sorted(plan.parent for plan in given.glob(f"*/{PLAN_FILE}")) if given.is_dir() else []
        for path in runs or [given]:
            is_run = path.is_dir() or path.name == RESULT_FILE
            try:
                recording = (_read_run if is_run else _read_log)(path, reading, model)
            except ConfigError as problem:
                raise FileError(f"{path}: {problem}") from None
            for other in recordings:
                if recording.sha256 == other.sha256:
                    raise FileError(f"{path}: is the same data as {other.name}, and would count twice. Give it once.")
            # Results identify recordings by name, and loggers often use the same file name in every folder.
            if any(recording.name == other.name for other in recordings):
                recording = dataclasses.replace(recording, name=os.path.join(os.curdir, path))
            recordings.append(recording)
    return recordings


def rebase_paths(reading: ReadOptions, old_folder: Path, new_folder: Path | None = None) -> ReadOptions:
    """Resolve the file paths against `old_folder`, and make them relative to `new_folder` if one is given."""

    def rebase(name: str | None) -> str | None:
        if name is None or name in shipped("rig"):
            return name
        return os.path.relpath(old_folder / name, new_folder) if new_folder else str(old_folder / name)

    return reading.model_copy(update={"dbc": rebase(reading.dbc), "rig": rebase(reading.rig)})


def informative_signals(measured: Sequence[str], mode: Mode) -> list[str]:
    """Choose the measured signals to fit.

    Position adds nothing to velocity unless a position loop is closed, and in torque mode the torque is an input.
    """
    redundant = {"position"} if "velocity" in measured and mode < Mode.POSITION else set()
    if mode == Mode.TORQUE:
        redundant.add("torque")
    return [name for name in measured if name not in redundant]


def _choose_axis(given: str | None, axes: Sequence[str]) -> str:
    if given is None and len(axes) == 1:
        return axes[0]
    if given not in axes:
        problem = f"drives no axis {given}" if given else f"drives {len(axes) or 'no'} axes"
        raise ConfigError(f"{problem}. Set `axis` in the twin file. {suggest(given or '', axes)}")
    return str(given)


def _read_run(path: Path, reading: ReadOptions, model: Model) -> Recording:
    run = open_run(path)
    run.record.require_every_tick("fitting or validating a twin")
    plan, signals = run.record.plan, run.signals
    axis = _choose_axis(reading.axis, [name for name, about in plan.axes.items() if about.mode])
    if plan.axes[axis].travel_m_per_rad and model.motion == "rotary":
        raise ConfigError(
            f"is a run in which {axis} is linear, but the model is rotary. Add `motion: linear` in the twin file."
        )
    if not plan.axes[axis].travel_m_per_rad and model.motion != "rotary":
        raise ConfigError("is a run, which has rotary axes, but the model is linear. Delete `motion` in the twin file.")
    if signals.rows < MIN_ROWS:
        raise ConfigError(f"is {run.verdict} with {signals.rows} rows, too few to fit a model to. Leave it out.")
    rig, mode = load_stored_rig(run.path / "rig.yaml"), Mode[str(plan.axes[axis].mode).upper()]
    rig.check_stands_alone(axis)
    facts = (run.path.name, str(recording_sha256(run.path)), run.result["sources"][axis], plan.started)
    inputs, measured = columns_of_run(signals, rig, axis, mode)
    recording = on_grid(facts, signals["time"], inputs, measured, reading.signals, plan.period_s, [])
    parameters = _drive_parameters(run, rig, axis, mode)
    units = {name: unit for name, si_unit in MOTION.items() if (unit := plan.display_unit(si_unit)).name != si_unit}
    return dataclasses.replace(recording, rig_parameters=parameters, axis=axis, display_units=units)


def columns_of_run(signals: Signals, rig: Rig, axis: str, mode: Mode) -> tuple[RawInputs, dict[str, Floats]]:
    """Return the inputs that were sent to a drive, and its feedback with NaN where no new sample arrived."""
    drive = rig.axes[axis]
    constants = {"mode": mode, "velocity_limit": drive.limits.velocity, "tapers": drive.tapers_torque}
    inputs: RawInputs = {name: signals.get(f"{axis}.sent.{name}", constants.get(name)) for name in DRIVE_INPUTS}
    inputs["load_torque"] = signals.get(f"{rig.coupled_to(axis)}.torque")
    # A drive that has tripped ignores its commands.
    inputs["enabled"] = signals[f"{axis}.sent.enabled"] * (signals[f"{axis}.state"] != State.IDLE)
    measured = {
        name: np.where(signals[f"{axis}.{age}"] == 0, signals[f"{axis}.{name}"], np.nan)
        for name, age in FRESHNESS.items()
    }
    is_fresh = np.isfinite(measured["velocity"])
    # Remove the lag of the velocity estimate, or the fit would attribute it to inertia.
    if (delay_s := drive.velocity_delay_s) and is_fresh.any():
        times_s = signals["time"][is_fresh]
        measured["velocity"][is_fresh] = np.interp(
            times_s + delay_s, times_s, measured["velocity"][is_fresh], right=np.nan
        )
    return inputs, measured


def _drive_parameters(run: Run, rig: Rig, axis: str, mode: Mode) -> dict[str, float]:
    """Return the loop gains and the delay that a run's record states. The drive's own gains replace its twin's."""
    drive, source, values = rig.axes[axis], run.evaluation.sources[axis], dict[str, float]()
    if twin := rig.twins.get(axis):
        numbers = {**twin.block_spec().parameters, DELAY: getattr(twin, DELAY, 0.0)}
        # A simulated axis is its twin, so the twin's defaults count too.
        values |= {
            name: value for name, value in numbers.items() if source == "simulated" or name in twin.model_fields_set
        }
    if source == "hardware":
        drive = drive.model_copy(update={"configure": drive.configure | run.evaluation.parameters.get(axis, {})})
    elif source == "emulated" and run.record.plan.form != "bench" and not drive.emulator_config.has_own_loop:
        numbers = emulator_settings(rig, axis).numbers()
        values |= {gain: numbers[gain] for gain in LOOP_GAINS}
    values |= drive.loop_gains(mode)
    return {name: values[name] for name in (*LOOP_GAINS, DELAY) if name in values}


def _read_log(path: Path, reading: ReadOptions, model: Model) -> Recording:
    time = reading.columns.get("time")
    time_column, time_unit = (time.column, time.unit) if time else (None, None)
    decoding = Decoding(Path(reading.dbc) if reading.dbc else None, reading.rig, reading.axis if reading.rig else None)
    try:
        log = read_log(path, time_column=time_column, time_unit=time_unit, decoding=decoding)
    except FileError as error:
        raise FileError(re.sub("|".join(_KEY_OF_OPTION), lambda match: _KEY_OF_OPTION[match[0]], str(error))) from None
    columns, display_units = {}, {}
    for name, mapping in reading.columns.items():
        if name != "time":
            columns[name], unit = _read_column(log, name, mapping, model)
            if name in MOTION and not mapping.scale:
                display_units[name] = parse_quantity(f"1 {unit}").display_unit
    if columns:
        inputs: RawInputs = {field: columns[name] for name, field in INPUT_COLUMNS.items() if name in columns}
        inputs["mode"] = max(Mode[field.upper()] for field in inputs if field != "load_torque")
        measured = {name: columns[name] for name in MOTION if name in columns}
    else:
        inputs, measured = _columns_by_signal_name(log, reading)
    date = log.started or datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="seconds")
    notes = [*log.notes, *([] if log.started else ["The log has no date, so the file's modification time is used."])]
    if "effort" in columns and inputs["mode"] != Mode.TORQUE:
        notes.append("`effort` is treated as feedforward to the drive's loop. If it was measured, call it `torque`.")
    facts = (path.name, sha256_of(path), log.source, date)
    recording = on_grid(facts, log.time_s, inputs, measured, reading.signals, None, notes)
    return dataclasses.replace(recording, axis=reading.axis, display_units=display_units)


def _read_column(log: Log, name: str, mapping: ColumnMapping, model: Model) -> tuple[Floats, str]:
    """Return a column in SI, and the unit that it was logged in."""
    try:
        values, log_unit = log.column(mapping.column)
        unit = log_unit if mapping.unit is None else mapping.unit
        if unit is None:
            raise ConfigError(f"needs a `unit`, since the log gives none for {mapping.column}.")
        factor = factor_to_si(name, unit, mapping.scale, model)
        # The twin file may override a unit of the wrong dimension, but not, say, rpm with deg/s.
        try:
            log_factor = factor_to_si(name, log_unit, mapping.scale, model) if log_unit else factor
        except ConfigError:
            log_factor = factor
        if not math.isclose(log_factor, factor, rel_tol=1e-9):
            raise ConfigError(f"has `unit: {mapping.unit}`, but the log says {log_unit}. Delete the key.")
    except ConfigError as problem:
        raise ConfigError(f"the twin file's columns.{name} {problem}") from None
    return np.asarray(values * factor), unit


def factor_to_si(name: str, unit: str, scale_text: str | None, model: Model) -> float:
    """Return the factor that converts column `name` to SI. Raises ConfigError if its dimension is wrong."""
    one, scale = parse_quantity(f"1 {unit}"), parse_quantity(scale_text or 1)
    required = "s" if name == "time" else model.unit(INPUT_COLUMNS.get(name, name).removeprefix("load_"))
    scaled = dataclasses.replace(one, value=one.value * scale.value, dimension=one.dimension * scale.dimension)
    try:
        return scaled.to(required)
    except ConfigError:
        given = (unit or "no unit") + (f" times {scale.text}" if scale_text else "")
        raise ConfigError(
            f"is in {given}, and a {model.motion} model needs {required}. Correct `unit`, `scale` or `model.motion`."
        ) from None


def _columns_by_signal_name(log: Log, reading: ReadOptions) -> tuple[RawInputs, dict[str, Floats]]:
    """Return the inputs and measurements of a log whose columns have twinrig's own signal names."""
    axes = sorted({name.partition(".sent.")[0] for name in log.names if ".sent." in name})
    if not axes:
        raise ConfigError(f"needs `columns` in the twin file to map its columns, which are: {', '.join(log.names)}.")
    axis = _choose_axis(reading.axis, axes)

    def columns(prefix: str, fields: Sequence[str]) -> dict[str, Floats]:
        present = {field: log.column(prefix + field)[0] for field in fields if prefix + field in log.names}
        return {field: values for field, values in present.items() if np.isfinite(values).any()}

    sent, measured = columns(f"{axis}.sent.", list(DRIVE_INPUTS)), columns(f"{axis}.", list(MOTION))
    for name, ages in columns(f"{axis}.", list(FRESHNESS.values())).items():
        measured |= {s: np.where(ages == 0, values, np.nan) for s, values in measured.items() if FRESHNESS[s] == name}
    inputs: RawInputs = dict(sent)
    if not np.nan_to_num(sent.get("mode", 0)).any():
        # Outside position mode, `sent.position` may be a non-zero constant: the drive's zero relative to the origin.
        commands = {Mode[name.upper()]: np.nan_to_num(sent.get(name, np.zeros(1))) for name in MOTION}
        nonzero = [mode for mode, values in commands.items() if values.any()]
        used = [mode for mode in nonzero if mode != Mode.POSITION or np.ptp(commands[mode])]
        inputs["mode"] = max(used or nonzero, default=Mode.TORQUE)
    for limit in ("torque_limit", "velocity_limit"):
        if not np.nan_to_num(sent.get(limit, 0)).any():  # it was set before the log began
            inputs.pop(limit, None)
    if reading.rig and (drive := (rig := load_rig(reading.rig)).axes.get(axis)):
        rig.check_stands_alone(axis)
        inputs = {"velocity_limit": drive.limits.velocity, "tapers": drive.tapers_torque, **inputs}
    return inputs, measured


def on_grid(
    identity: tuple[str, str, str, str],
    time_s: Floats,
    inputs: RawInputs,
    measured: Mapping[str, Floats],
    signals: Sequence[str] | None,
    period_s: float | None,
    notes: list[str],
) -> Recording:
    """Build a recording on a uniform grid that skips gaps. `identity` is its name, SHA-256, source and date."""
    measured = {name: values for name, values in measured.items() if np.count_nonzero(np.isfinite(values)) >= MIN_ROWS}
    if not measured.keys() & {"position", "velocity"}:
        raise ConfigError(f"has fewer than {MIN_ROWS} samples of position or velocity, too few to fit a model to.")
    columns = [values for values in (*inputs.values(), *measured.values()) if isinstance(values, np.ndarray)]
    period_s = period_s or min(_sample_period(time_s[np.isfinite(values)]) for values in columns)
    after_gaps = np.flatnonzero(np.diff(time_s) > _GAP_PERIODS * period_s) + 1
    spans = zip(time_s[[0, *after_gaps]], time_s[[*(after_gaps - 1), -1]], strict=True)
    counts = {start: round((end - start) / period_s) + 1 for start, end in spans}
    if sum(counts.values()) > _MAX_ROWS:
        raise ConfigError(f"would have over {_MAX_ROWS} rows at its sample period of {period_s:.3g} s. Shorten it.")
    segments = [start + period_s * np.arange(count) for start, count in counts.items() if count >= _GAP_PERIODS]
    if sum(map(len, segments)) < MIN_ROWS:
        raise ConfigError(f"has fewer than {MIN_ROWS} rows between its gaps, too few to fit a model to.")
    grid_s, starts = np.concatenate(segments), np.cumsum([0, *map(len, segments[:-1])])
    held, sampled = resample(grid_s, period_s, time_s, inputs, measured)
    signals = signals or informative_signals(list(sampled), Mode(int(held["mode"].max())))
    for signal in set(signals) - set(sampled):
        raise ConfigError(f"has no samples of {signal}, which is listed in the twin file's `signals`.")
    return Recording(*identity, period_s, grid_s, held, sampled, starts, tuple(signals), tuple(notes))


def resample(
    grid_s: Floats, period_s: float, time_s: Floats, inputs: RawInputs, measured: Mapping[str, Floats]
) -> tuple[dict[str, Floats], dict[str, Floats]]:
    """Resample every drive input by zero-order hold, and interpolate each measurement to its nearest row."""
    held = {name: _hold(grid_s, time_s, inputs.get(name), idle, period_s) for name, idle in _IDLE_INPUTS.items()}
    return held, {name: _interpolate(grid_s, time_s, values, period_s) for name, values in measured.items()}


def _sample_period(times_s: Floats) -> float:
    """Return the mean of the regular time steps. The median would be biased by rounded timestamps."""
    steps = np.diff(times_s)
    return float(steps[steps <= 1.6 * np.median(steps)].mean()) if len(steps) >= MIN_ROWS - 1 else math.inf


def _hold(grid_s: Floats, time_s: Floats, values: Floats | float | None, idle: float, period_s: float) -> Floats:
    if not isinstance(values, np.ndarray):
        return np.full(len(grid_s), idle if values is None else float(values))
    known = ~np.isnan(values)
    return np.append(idle, values[known])[np.searchsorted(time_s[known], grid_s + 0.5 * period_s)]


def _interpolate(grid_s: Floats, time_s: Floats, values: Floats, period_s: float) -> Floats:
    """Interpolate linearly, and leave NaN in rows that have no sample within half a period."""
    known = np.isfinite(values)
    if not known.any():
        return np.full(len(grid_s), np.nan)
    first, end = np.searchsorted(time_s[known], [grid_s - 0.5 * period_s, grid_s + 0.5 * period_s])
    return np.where(end > first, np.interp(grid_s, time_s[known], values[known]), np.nan)
