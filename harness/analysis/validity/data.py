"""Validity of the data: it arrived in time, none was lost, and each check had some."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from twinrig.analysis.judge.external import axes_with_role
from twinrig.analysis.judge.temporal import EPSILON_S, Timeline
from twinrig.analysis.judge.values import is_vacuous, readings_of
from twinrig.config.expressions import parse_condition
from twinrig.config.units import show
from twinrig.record.freshness import age_signal_of
from twinrig.record.reader import RunFolder

Result = Mapping[str, Any]
_FROZEN_TRAVEL_RAD = 2.0  # more than a step of the coarsest sensor, which is three Hall sensors on one pole pair


def timing_budget_exceeded(record: RunFolder, result: Result) -> Iterator[str]:
    budget, timing = record.plan["timing"], result["timing"]
    missed = timing["missed"] + timing["emulator_missed"]
    if missed > budget["max_missed"] * timing["ticks"]:
        by_emulator = f" ({timing['emulator_missed']} by the emulator)" if timing["emulator_missed"] else ""
        yield (
            f"timing: {missed} of {timing['ticks']} ticks were missed{by_emulator}, "
            f"and the rig allows {100 * budget['max_missed']:g} %"
        )
    if timing["longest_gap_s"] > budget["max_gap"]:
        yield (
            f"timing: a tick was {show(1e3 * timing['longest_gap_s'], 'ms')} late, "
            f"and the rig allows {show(1e3 * budget['max_gap'], 'ms')}"
        )


def record_lost(record: RunFolder, _result: Result) -> Iterator[str]:
    if lost := [f"{count} {kind}" for kind, count in record.closing.get("lost", {}).items() if count]:
        yield f"{' and '.join(lost)} were lost, because the supervisor did not collect them in time"


def receive_backlog(record: RunFolder, result: Result) -> Iterator[str]:
    allowed_s = record.plan["timing"]["max_gap"]
    for name, link in result["links"].items():
        if link.get("backlog_s", 0.0) > allowed_s:
            yield (
                f"{name}: frames stayed in the receive queue for up to {show(1e3 * link['backlog_s'], 'ms')}, "
                f"and the rig allows {show(1e3 * allowed_s, 'ms')}. Reduce the traffic, or use a faster adapter"
            )


def queue_overflow(record: RunFolder, result: Result) -> Iterator[str]:
    fix = "Raise the scenario's rate, or reduce the traffic"
    for name, link in result["links"].items():
        if link.get("overflow"):
            yield f"{name}: {link['overflow']} received frames were lost, because its receive queue was full. {fix}"
    if count := record.closing.get("queue_overflow"):
        yield f"{count} frames were lost, because a queue of the tick was full. {fix}"


def observed_axes_silent(record: RunFolder, _result: Result) -> Iterator[str]:
    for name in axes_with_role(record, "observed"):
        if record.running.rows and not (record.running[f"{name}.age"] == 0).any():
            yield f"no readback of {name} was heard during the run"


def readback_frozen(record: RunFolder, _result: Result) -> Iterator[str]:
    """Find a stretch with one unchanging position, over which the reported velocity adds up to a long way."""
    signals = record.running
    for name, axis in record.plan["axes"].items() if signals.rows else ():
        owner = f"{name}.drive" if f"{name}.drive.position" in signals else name
        is_fresh = signals[f"{owner}.age"] == 0
        if not is_fresh.any():
            continue
        times, position, velocity = (
            signals[one][is_fresh] for one in ("time", f"{owner}.position", f"{owner}.velocity")
        )
        starts = np.flatnonzero(np.diff(position, prepend=np.nan) != 0)
        intervals_s = np.diff(times, prepend=times[0])
        intervals_s[starts] = 0.0
        travel = np.abs(np.add.reduceat(velocity * intervals_s, starts))
        # Some drives send their position less often than their velocity, but never less often than its age allows.
        is_long = np.add.reduceat(intervals_s, starts) > axis["max_ages_s"]["age"]
        for stretch in np.flatnonzero(is_long & (travel > _FROZEN_TRAVEL_RAD))[:1]:
            yield (
                f"the readback of {name} is frozen from {show(times[starts[stretch]], 's')}: its position "
                f"stays the same while its velocity adds up to {show(travel[stretch], 'rad')}"
            )


def data_missing(record: RunFolder, result: Result) -> Iterator[str]:
    for check in (check for check in result["checks"] if "missing" in check):
        yield f"the check {check['name']} could not be judged: {check['missing']}"
    for measurement in (measurement for measurement in result["measurements"] if "missing" in measurement):
        yield f"the measurement {measurement['name']} could not be taken: {measurement['missing']}"
    yield from _unmeasured_motion(record)


def _unmeasured_motion(record: RunFolder) -> Iterator[str]:
    """A sensorless drive turns its field blindly at low speed, and its position keeps the steps that it gained."""
    least_speeds = {name: axis.get("min_measured_speed") for name, axis in record.plan["axes"].items()}
    for name, least in ((name, least) for name, least in least_speeds.items() if least and record.running.rows):
        times = record.running["time"]
        slow_s = times[np.abs(record.running[f"{name}.velocity"]) < least]
        for reading in readings_of(record):
            is_slow = ((reading.from_s - EPSILON_S <= slow_s) & (slow_s <= reading.until_s + EPSILON_S)).any()
            if f"{name}.position" in reading.signals or (is_slow and f"{name}.velocity" in reading.signals):
                yield (
                    f"{reading.name} reads the motion of {name}, which its sensorless drive does not measure below "
                    f"{show(least, 'rad/s')}. Check only its velocity above that, or give the axis a `truth` sensor"
                )


def windows_without_sample(record: RunFolder, result: Result) -> Iterator[str]:
    timeline = Timeline.of(record)
    kinds = {"the check": result["checks"], "the measurement": result["measurements"]}
    unjudged = {f"{kind} {item['name']}" for kind, items in kinds.items() for item in items if "missing" in item}
    newest_s: dict[str, Any] = {}  # by age signal: when the newest sample of each row arrived
    for reading in (one for one in readings_of(record) if one.is_window and one.name not in unjudged):
        last = timeline.row_at(reading.until_s)
        for signal in reading.signals if last >= 0 else ():
            if not (age := age_signal_of(record.plan, signal)):
                continue
            if age not in newest_s:
                newest_s[age] = timeline.times - record.running[age]
            if newest_s[age][last] < reading.from_s - EPSILON_S:
                yield f"no sample of {signal} arrived inside the window of {reading.name}. Widen the window"


def nothing_checked(record: RunFolder, result: Result) -> Iterator[str]:
    judged = result["checks"] + [taken for taken in result["measurements"] if "min" in taken or "max" in taken]
    waited = record.events_of("waited")
    waits = (parse_condition(wait["condition"], record.running.units) for wait in waited if "frame" not in wait)
    judged += [{"vacuous": is_vacuous(record, condition)} for condition in waits] + [w for w in waited if "frame" in w]
    expects = result["expect"] or result.get("effects") or record.plan.get("authority", {}).get("expect")
    if not expects and all(check.get("vacuous") for check in judged):
        yield (
            "every check reads only the twin or a world that the twin moves, or compares the twin with itself. "
            "Check the readback"
            if judged
            else "the scenario has no checks"
        )
