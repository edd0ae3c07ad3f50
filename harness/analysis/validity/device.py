"""Validity of the device: each commanded drive was enabled, and followed its commands."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.judge.temporal import EPSILON_S, Values, window_means
from twinrig.analysis.judge.values import Reading, decided_at_s, known_values, readings_of, times_when_true
from twinrig.config.units import show
from twinrig.loop.axis import Mode, State
from twinrig.record.reader import RunFolder

Result = Mapping[str, Any]
Flags = NDArray[np.bool_]

# A drive does not follow if, for most of a window, it is far from its setpoint and neither moves nor makes torque.
# The bounds are wide: this finds a drive that ignores its commands, and the scenario's checks judge how well it tracks.
_WINDOW_S, _SHORTEST_WINDOW_S = 0.5, 0.25
_MOST_OF_A_WINDOW = 0.6
_FAR_SHARE = 0.2  # of the largest setpoint
_MOVING_SHARE = 0.02  # the readback's standard deviation, over the error
_TORQUE_SHARE = 0.1  # of the torque limit in force, or of the torque that is requested
_LEAST_TORQUE_SHARE, _LEAST_ANGLE_RAD = 0.02, 0.02  # smaller commands can vanish in a drive's resolution
_MOST_IDLE_SHARE = 0.5  # of a check's window; a controller outside needs some of it to enable the drive
_OUTSIDE_ROLES = ("served", "gateway")
_REST_RAD_S = 0.5  # for a run that was stored without its rig's value


def _commanded_axes(record: RunFolder) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for name, axis in record.plan["axes"].items() if record.running.rows else ():
        if axis.get("role") in _OUTSIDE_ROLES or (axis["mode"] and axis.get("role") != "observed"):
            yield name, axis


def _judged_until_s(record: RunFolder, reading: Reading) -> float:
    """Return when a reading last looks at its signals. A `whenever` does so only after a trigger."""
    check = reading.planned or {}
    if "trigger" in check and len(
        triggers_s := times_when_true(record, check["trigger"], reading.from_s, reading.until_s)
    ):
        return float(triggers_s[-1] + check.get("within_s", 0.0) + check.get("held_for_s", 0.0))
    return decided_at_s(record, reading)


def is_state_checked(record: RunFolder, axis: str, from_s: float, until_s: float, events: Collection[str] = ()) -> bool:
    """Whether the scenario checks the drive's state, its error or one of those events between the two times."""
    fields = ["state", "error", *(f"events.{event}" for event in events)]
    if record.plan["axes"][axis].get("role") in _OUTSIDE_ROLES:  # then it is the controller that enables the drive
        fields.append("command.enabled")
    watched = {f"{axis}.{field}" for field in fields}
    return any(
        reading.from_s <= until_s + EPSILON_S and from_s <= _judged_until_s(record, reading) + EPSILON_S
        for reading in readings_of(record)
        if reading.is_judged and watched.intersection(reading.signals)
    )


def _unexplained_idle_rows(record: RunFolder, result: Result, axis: str) -> Flags:
    """Flag each stretch in which the drive was not enabled, unless it is a dropout or the scenario checks it."""
    times, is_idle = record.running["time"], record.running[f"{axis}.state"] != State.ENABLED
    dropouts_s = [(event["time_s"], until_s) for event, until_s in _dropouts(record, result, axis)]
    edges = np.flatnonzero(np.diff(is_idle, prepend=False, append=False))
    for first, end in edges.reshape(-1, 2):
        from_s, until_s = times[first], times[end - 1]
        is_dropout = first and any(began_s <= until_s and from_s <= ended_s for began_s, ended_s in dropouts_s)
        if is_dropout or is_state_checked(record, axis, from_s, until_s):
            is_idle[first:end] = False
    return np.asarray(is_idle)


def drives_not_enabled(record: RunFolder, result: Result) -> Iterator[str]:
    for name, _ in _commanded_axes(record):
        times, is_idle = record.running["time"], _unexplained_idle_rows(record, result, name)
        if is_idle.all():
            yield f"{name} was never enabled. Its controller should hear it, clear its errors and then enable it"
            continue
        for reading in readings_of(record) if is_idle.any() else ():
            is_inside = (times >= reading.from_s - EPSILON_S) & (times <= _judged_until_s(record, reading) + EPSILON_S)
            is_about_it = reading.is_judged and any(signal.startswith(f"{name}.") for signal in reading.signals)
            is_met_late = (reading.planned or {}).get("kind") in (
                "eventually",
                "whenever",
                "time_from",
            ) and not is_idle[is_inside].all()
            if is_about_it and is_inside.any() and not is_met_late and is_idle[is_inside].mean() > _MOST_IDLE_SHARE:
                yield (
                    f"{name} was not enabled for {is_idle[is_inside].mean():.0%} of the window of {reading.name}. "
                    f"If that is meant, narrow the window, or check {name}.state"
                )


def _dropouts(record: RunFolder, result: Result, axis: str) -> Iterator[tuple[Mapping[str, Any], float]]:
    """Yield the first event of each stretch in which the drive was out, and the time at which that stretch ended."""
    signals, ended_s = record.running, -math.inf
    times, is_enabled = signals["time"], known_values(record, f"{axis}.state") == State.ENABLED
    is_running = is_enabled & (signals[f"{axis}.sent.enabled"] != 0)
    for event in result["events"]:
        if event["axis"] == axis and event["time_s"] > ended_s:
            again = np.flatnonzero(is_running & (times > event["time_s"]))
            ended_s = float(times[again[0]]) if len(again) else math.inf
            if record.plan["axes"][axis].get("role", "driven") == "driven":  # it stays off until it is re-armed
                rearmed = [one["time_s"] for one in record.events_of("action") if one.get("axis") == axis]
                ended_s = max(ended_s, min((s for s in rearmed if s >= event["time_s"]), default=math.inf))
            yield event, ended_s


def drives_dropped_out(record: RunFolder, result: Result) -> Iterator[str]:
    for name, _ in _commanded_axes(record):
        expected_s = [one["at_s"] for one in result["expect"] if one["axis"] == name and one["at_s"] is not None]
        for event, until_s in _dropouts(record, result, name):
            is_expected = any(event["time_s"] <= time_s <= until_s for time_s in expected_s)
            events = {
                one["event"]
                for one in result["events"]
                if one["axis"] == name and event["time_s"] <= one["time_s"] <= until_s
            }
            if not is_expected and not is_state_checked(record, name, event["time_s"], until_s, events):
                yield (
                    f"{name} dropped out at {show(event['time_s'], 's')} ({event['event']}), so it was not tested as "
                    f"written. If that is meant, add `expect: [{{event: {event['event']}}}]`, or check {name}.state"
                )
                break


def _not_following(record: RunFolder, name: str, axis: Mapping[str, Any], mode: Mode, rows: Flags, size: int) -> Flags:
    """For each window of `size` rows, whether the drive ignored a large error in that mode."""
    signals = record.running
    velocity, torque = signals[f"{name}.velocity"], np.nan_to_num(np.abs(signals[f"{name}.torque"]))
    limit = np.minimum(signals[f"{name}.sent.torque_limit"], axis.get("torque_limit", math.inf))
    rest_rad_s = axis.get("rest_velocity", _REST_RAD_S)
    if mode in (Mode.TORQUE, Mode.IMPEDANCE):
        effort = error = np.minimum(np.abs(_requested_torque(record, name, mode)), limit)
        least = max(_FAR_SHARE * error[rows].max(), _LEAST_TORQUE_SHARE * axis.get("torque_limit", 0.0))
        # A turning shaft may be at a speed where the drive has no torque left.
        is_moving = window_means(np.abs(velocity), size) > rest_rad_s
    else:
        field = mode.name.lower()
        setpoint, readback = signals[f"{name}.sent.{field}"], signals[f"{name}.{field}"]
        start = readback[0] if mode == Mode.POSITION else 0.0
        effort, error, centred = limit, np.abs(setpoint - readback), readback - readback[0]
        floor = _LEAST_ANGLE_RAD if mode == Mode.POSITION else rest_rad_s
        least = max(_FAR_SHARE * np.abs(setpoint - start)[rows].max(), floor)
        variance = window_means(centred**2, size) - window_means(centred, size) ** 2
        is_moving = variance > (_MOVING_SHARE * window_means(error, size)) ** 2
    is_far = window_means(rows & (error > least), size) >= _MOST_OF_A_WINDOW
    makes_torque = window_means(torque * rows, size) >= _TORQUE_SHARE * window_means(effort * rows, size)
    is_ignored: Flags = is_far & ~is_moving & ~makes_torque
    return is_ignored


def _requested_torque(record: RunFolder, name: str, mode: Mode) -> Values:
    signals = record.running
    torque = signals[f"{name}.sent.torque"]
    for gain, field in (("kp", "position"), ("kd", "velocity")) if mode == Mode.IMPEDANCE else ():
        torque += signals[f"{name}.sent.{gain}"] * (signals[f"{name}.sent.{field}"] - signals[f"{name}.{field}"])
    return torque


def commands_not_followed(record: RunFolder, _result: Result) -> Iterator[str]:
    signals, period_s = record.running, record.plan["period_s"]
    size = min(max(round(_WINDOW_S / period_s), 5), signals.rows)
    for name, axis in _commanded_axes(record) if size >= 5 and size * period_s >= _SHORTEST_WINDOW_S else ():
        is_driven = (known_values(record, f"{name}.state") == State.ENABLED) & (signals[f"{name}.sent.enabled"] != 0)
        # A controller outside chooses the mode, and may change it.
        modes = signals[f"{name}.sent.mode"] if f"{name}.sent.mode" in signals else Mode[axis["mode"].upper()]
        for mode in (mode for mode in Mode if mode and (is_driven & (modes == mode)).any()):
            windows = np.flatnonzero(_not_following(record, name, axis, mode, is_driven & (modes == mode), size))
            for from_s in signals["time"][windows[:1]]:
                yield (
                    f"{name} was enabled but did not follow its {mode.name.lower()} command from "
                    f"{show(from_s, 's')}: it neither moved nor made torque. Check its mode, gains and limits"
                )
