"""Validity of the device: each commanded drive was enabled, and followed its commands."""

import math
from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.judge.temporal import EPSILON_S, Values, window_means
from twinrig.analysis.judge.values import known_values
from twinrig.analysis.validity.readings import (
    TICKS_TO_SHOW,
    Reading,
    decided_at_s,
    is_between,
    readings_of,
    times_when_true,
)
from twinrig.config.units import show
from twinrig.loop.axis import Mode, State
from twinrig.record.events import ActionDone
from twinrig.record.plan import PlannedCheck
from twinrig.record.reader import RunFolder
from twinrig.record.result import DriveEvent, RunResult

Flags = NDArray[np.bool_]

# A drive does not follow if, for most of a window, it is far from its setpoint and neither moves nor makes torque.
# The bounds are wide: this finds a drive that ignores its commands, and the scenario's checks judge how well it tracks.
_WINDOW_S, _SHORTEST_WINDOW_S = 0.5, 0.25
_MIN_FAR_WINDOW_FRACTION = 0.6
_FAR_FRACTION = 0.2  # of the largest setpoint
_MOVING_FRACTION = 0.02  # the readback's standard deviation, over the error
_TORQUE_FRACTION = 0.1  # of the torque limit in force, or of the torque that is requested
_MIN_TORQUE_FRACTION, _MIN_ANGLE_RAD = 0.02, 0.02  # smaller commands can vanish in a drive's resolution
_MIN_CORRELATION, _TINY_VARIANCE = 0.8, 1e-18
_MAX_IDLE_FRACTION = 0.5  # of a check's window; an external controller needs some of it to enable the drive
_EXTERNAL_ROLES = ("served", "gateway")


def commanded_axes(record: RunFolder) -> list[str]:
    axes = record.plan.axes if record.running.rows else {}
    return [name for name, axis in axes.items() if axis.role in _EXTERNAL_ROLES or axis.is_driven]


def _judged_until_s(record: RunFolder, reading: Reading) -> float:
    """Return when a reading last looks at its signals. A `whenever` does so only after a trigger."""
    check = reading.planned
    if isinstance(check, PlannedCheck) and check.trigger:
        triggers_s = times_when_true(record, check.trigger, reading.from_s, reading.until_s)
        if len(triggers_s):
            return float(triggers_s[-1] + check.within_s + check.held_for_s)
    return decided_at_s(record, reading)


def is_state_checked(record: RunFolder, axis: str, from_s: float, until_s: float, events: Collection[str] = ()) -> bool:
    """Whether the scenario checks the drive's state, its error or one of those events between the two times."""
    fields = ["state", "error", *(f"events.{event}" for event in events)]
    if record.plan.axes[axis].role in _EXTERNAL_ROLES:  # then it is the controller that enables the drive
        fields.append("command.enabled")
    watched = {f"{axis}.{field}" for field in fields}
    return any(
        reading.from_s <= until_s + EPSILON_S and from_s <= _judged_until_s(record, reading) + EPSILON_S
        for reading in readings_of(record)
        if reading.is_judged and watched.intersection(reading.signals)
    )


def _unexplained_idle_rows(record: RunFolder, result: RunResult, axis: str) -> Flags:
    """Flag each interval in which the drive was not enabled, unless it is a dropout or the scenario checks it."""
    times, is_idle = record.running["time"], record.running[f"{axis}.state"] != State.ENABLED
    dropouts_s = [(event.time_s, until_s) for event, until_s in dropouts(record, result, axis)]
    edges = np.flatnonzero(np.diff(is_idle, prepend=False, append=False))
    for first, end in edges.reshape(-1, 2):
        from_s, until_s = times[first], times[end - 1]
        is_dropout = from_s and any(began_s <= until_s and from_s <= ended_s for began_s, ended_s in dropouts_s)
        if is_dropout or is_state_checked(record, axis, from_s, until_s):
            is_idle[first:end] = False
    return np.asarray(is_idle)


def drives_not_enabled(record: RunFolder, result: RunResult) -> Iterator[str]:
    for name in commanded_axes(record):
        times, is_idle = record.running["time"], _unexplained_idle_rows(record, result, name)
        if is_idle.all():
            yield f"{name} was never enabled. Its controller should receive its status, clear its errors and enable it"
            continue
        if not is_idle.any():
            continue
        for reading in readings_of(record):
            if not reading.is_judged or not any(signal.startswith(f"{name}.") for signal in reading.signals):
                continue
            idle = is_idle[is_between(times, reading.from_s, _judged_until_s(record, reading))]
            is_met_late = reading.kind in ("eventually", "whenever", "time_from") and not idle.all()
            if len(idle) and not is_met_late and idle.mean() > _MAX_IDLE_FRACTION:
                yield (
                    f"{name} was not enabled for {idle.mean():.0%} of the window of {reading.name}. "
                    f"If that is intended, narrow the window, or check {name}.state"
                )


def dropouts(record: RunFolder, result: RunResult, axis: str) -> Iterator[tuple[DriveEvent, float]]:
    """Yield the first event of each interval in which the drive was out, and the time at which that interval ended."""
    signals, ended_s = record.running, -math.inf
    times, is_enabled = signals["time"], known_values(record, f"{axis}.state") == State.ENABLED
    is_running = is_enabled & (signals[f"{axis}.sent.enabled"] != 0)
    for event in result.events:
        if event.axis == axis and event.time_s > ended_s:
            again = np.flatnonzero(is_running & (times > event.time_s))
            ended_s = float(times[again[0]]) if len(again) else math.inf
            if record.plan.axes[axis].role is None:  # it stays off until it is re-armed
                rearmed = [one.time_s or 0.0 for one in record.events_of(ActionDone) if one.axis == axis]
                ended_s = max(ended_s, min((s for s in rearmed if s >= event.time_s), default=math.inf))
            yield event, ended_s


def is_dropout_intended(record: RunFolder, result: RunResult, first: DriveEvent, until_s: float) -> bool:
    """Whether the scenario expects or checks the dropout that began with that event."""
    name, from_s = first.axis, first.time_s
    if any(one.axis == name and one.at_s is not None and from_s <= one.at_s <= until_s for one in result.expect):
        return True
    events = {one.event for one in result.events if one.axis == name and from_s <= one.time_s <= until_s}
    return is_state_checked(record, name, from_s, until_s, events)


def describe_dropout(event: DriveEvent) -> str:
    return (
        f"the drive of {event.axis} stopped running at {show(event.time_s, 's')} ({event.event}), so the rest of "
        f"the test did not take place. If that is intended, add `expect: [{{event: {event.event}}}]`, "
        f"or check {event.axis}.state"
    )


def drives_dropped_out(record: RunFolder, result: RunResult) -> Iterator[str]:
    for name in commanded_axes(record):
        for event, until_s in dropouts(record, result, name):
            if not is_dropout_intended(record, result, event, until_s):
                yield describe_dropout(event)
                break


def _not_following(record: RunFolder, name: str, mode: Mode, rows: Flags, size: int) -> Flags:
    """Flag each window of `size` rows in which the drive ignored a large error in that mode."""
    signals, axis = record.running, record.plan.axes[name]
    velocity, torque = signals[f"{name}.velocity"], np.nan_to_num(np.abs(signals[f"{name}.torque"]))
    limit = np.minimum(signals[f"{name}.sent.torque_limit"], axis.torque_limit or math.inf)
    rest_rad_s = axis.rest_velocity
    if mode in (Mode.TORQUE, Mode.IMPEDANCE):
        effort = error = np.minimum(np.abs(_requested_torque(record, name, mode)), limit)
        threshold = max(_FAR_FRACTION * error[rows].max(), _MIN_TORQUE_FRACTION * (axis.torque_limit or 0.0))
        # A turning shaft may be at a speed where the drive has no torque left.
        is_moving = window_means(np.abs(velocity), size) > rest_rad_s
    else:
        field = mode.name.lower()
        setpoint, readback = signals[f"{name}.sent.{field}"], signals[f"{name}.{field}"]
        start = readback[0] if mode == Mode.POSITION else 0.0
        effort, error, centred = limit, np.abs(setpoint - readback), readback - readback[0]
        floor = _MIN_ANGLE_RAD * axis.radian if mode == Mode.POSITION else rest_rad_s
        threshold = max(_FAR_FRACTION * np.abs(setpoint - start)[rows].max(), floor)
        variance = window_means(centred**2, size) - window_means(centred, size) ** 2
        is_moving = variance > (_MOVING_FRACTION * window_means(error, size)) ** 2
    is_far = window_means(rows & (error > threshold), size) >= _MIN_FAR_WINDOW_FRACTION
    makes_torque = window_means(torque * rows, size) >= _TORQUE_FRACTION * window_means(effort * rows, size)
    is_ignored: Flags = is_far & ~is_moving & ~makes_torque
    if is_ignored.any() and mode in (Mode.VELOCITY, Mode.POSITION):
        is_ignored &= ~_torque_follows(setpoint - readback, signals[f"{name}.torque"], size)
    return is_ignored


def _torque_follows(error: Values, torque: Values, size: int) -> Flags:
    """Flag each window in which the torque swings with the error, as in a sweep above a soft loop's bandwidth."""

    def covariance(first: Values, second: Values) -> Values:
        return window_means(first * second, size) - window_means(first, size) * window_means(second, size)

    # Noise in the feedback also reaches the torque, so the error must swing by more than its mean.
    swings = covariance(error, error) > window_means(error, size) ** 2
    spread = np.sqrt(np.maximum(covariance(error, error) * covariance(torque, torque), _TINY_VARIANCE))
    best = np.max([covariance(np.roll(error, ticks), torque) for ticks in range(TICKS_TO_SHOW + 2)], axis=0)
    return np.asarray(swings & (best > _MIN_CORRELATION * spread))


def _requested_torque(record: RunFolder, name: str, mode: Mode) -> Values:
    signals = record.running
    torque = signals[f"{name}.sent.torque"]
    if mode == Mode.IMPEDANCE:
        for gain, field in (("kp", "position"), ("kd", "velocity")):
            torque += signals[f"{name}.sent.{gain}"] * (signals[f"{name}.sent.{field}"] - signals[f"{name}.{field}"])
    return torque


def commands_not_followed(record: RunFolder, _result: RunResult) -> Iterator[str]:
    signals, period_s = record.running, record.plan.period_s
    size = min(max(round(_WINDOW_S / period_s), 5), signals.rows)
    if size < 5 or size * period_s < _SHORTEST_WINDOW_S:
        return
    for name in commanded_axes(record):
        is_driven = (known_values(record, f"{name}.state") == State.ENABLED) & (signals[f"{name}.sent.enabled"] != 0)
        # An external controller chooses the mode, and may change it.
        has_mode = f"{name}.sent.mode" in signals
        modes = signals[f"{name}.sent.mode"] if has_mode else Mode[str(record.plan.axes[name].mode).upper()]
        for mode in Mode:
            rows = is_driven & (modes == mode)
            if mode and rows.any() and len(windows := np.flatnonzero(_not_following(record, name, mode, rows, size))):
                yield (
                    f"{name} was enabled but did not follow its {mode.name.lower()} command from "
                    f"{show(signals['time'][windows[0]], 's')}: it came no closer, and made little torque. "
                    "Check its mode, gains and limits"
                )
