"""Puts inputs and samples on an even grid of time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twinrig.belief.model import Floats
from twinrig.belief.recording import MIN_ROWS, Recording
from twinrig.files.errors import Problem
from twinrig.loop.axis import Mode
from twinrig.models.servo import DRIVE_INPUTS

_IDLE_INPUTS = dict.fromkeys(DRIVE_INPUTS, 0.0) | {"enabled": 1.0, "torque_limit": math.inf, "velocity_limit": math.inf}
_GAP_PERIODS = 10
_MAX_ROWS = 20_000_000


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
        raise Problem(f"has fewer than {MIN_ROWS} samples of position or velocity, too few to learn from.")
    columns = [values for values in (*inputs.values(), *measured.values()) if isinstance(values, np.ndarray)]
    period_s = period_s or min(_usual_step(time_s[np.isfinite(values)]) for values in columns)
    breaks = np.flatnonzero(np.diff(time_s) > _GAP_PERIODS * period_s) + 1
    ends = zip(time_s[[0, *breaks]], time_s[[*(breaks - 1), -1]], strict=True)
    counts = {start: round((end - start) / period_s) + 1 for start, end in ends}
    if sum(counts.values()) > _MAX_ROWS:
        raise Problem(f"would have over {_MAX_ROWS} rows at its usual step of {period_s:.3g} s. Cut it.")
    pieces = [start + period_s * np.arange(count) for start, count in counts.items() if count >= _GAP_PERIODS]
    if sum(map(len, pieces)) < MIN_ROWS:
        raise Problem(f"has fewer than {MIN_ROWS} rows between its gaps, too few to learn from.")
    grid_s, starts = np.concatenate(pieces), np.cumsum([0, *map(len, pieces[:-1])])
    held, sampled = resampled(grid_s, period_s, time_s, inputs, measured)
    signals = signals or telling_signals(list(sampled), Mode(int(held["mode"].max())))
    for signal in set(signals) - set(sampled):
        raise Problem(f"has no samples of {signal}, which the twin file's `signals` names.")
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
