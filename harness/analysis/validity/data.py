"""Validity of the data: it arrived in time, none was lost, and each check had some."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from twinrig.analysis.judge.tautologies import can_fail_in
from twinrig.analysis.judge.temporal import EPSILON_S, Timeline
from twinrig.analysis.judge.values import is_vacuous, margins_of
from twinrig.analysis.validity.placeholders import placeholder_readings
from twinrig.analysis.validity.readings import is_between, readings_of
from twinrig.config.expressions import parse_condition
from twinrig.config.satisfiable import is_possible
from twinrig.config.units import show
from twinrig.record.events import Waited
from twinrig.record.freshness import age_signal_of
from twinrig.record.reader import RunFolder
from twinrig.record.result import SUPPLIED, RunResult

_FROZEN_TRAVEL_RAD = 2.0  # more than a step of the coarsest sensor, which is three Hall sensors on one pole pair


def timing_budget_exceeded(record: RunFolder, result: RunResult) -> Iterator[str]:
    budget, timing = record.plan.timing, result.timing
    missed = timing.missed + timing.emulator_missed
    if missed > budget.max_missed * timing.ticks:
        by_emulator = f" ({timing.emulator_missed} by the emulator)" if timing.emulator_missed else ""
        yield (
            f"timing: {missed} of {timing.ticks} ticks were missed{by_emulator}, "
            f"and the rig allows {100 * budget.max_missed:g} %"
        )
    if timing.longest_gap_s > budget.max_gap_s:
        yield (
            f"timing: a tick was {show(1e3 * timing.longest_gap_s, 'ms')} late, "
            f"and the rig allows {show(1e3 * budget.max_gap_s, 'ms')}"
        )


def record_lost(record: RunFolder, _result: RunResult) -> Iterator[str]:
    if lost := [f"{count} {kind}" for kind, count in record.closing.lost or () if count]:
        yield f"{' and '.join(lost)} were lost, because the supervisor did not collect them in time"


def receive_backlog(record: RunFolder, result: RunResult) -> Iterator[str]:
    allowed_s = record.plan.timing.max_gap_s
    for name, link in result.links.items():
        if link.backlog_s > allowed_s:
            yield (
                f"{name}: frames stayed in the receive queue for up to {show(1e3 * link.backlog_s, 'ms')}, "
                f"and the rig allows {show(1e3 * allowed_s, 'ms')}. Reduce the traffic, or use a faster adapter"
            )


def queue_overflow(record: RunFolder, result: RunResult) -> Iterator[str]:
    fix = "Raise the scenario's rate, or reduce the traffic"
    for name, link in result.links.items():
        if link.overflow:
            yield f"{name}: {link.overflow} received frames were lost, because its receive queue was full. {fix}"
    if count := record.closing.queue_overflow:
        yield f"{count} frames were lost, because a queue of the tick was full. {fix}"


def observed_axes_silent(record: RunFolder, _result: RunResult) -> Iterator[str]:
    for name in record.plan.axes_with_role("observed"):
        if record.running.rows and not (record.running[f"{name}.age"] == 0).any():
            yield f"no feedback of {name} was received during the run"


class StillInterval(NamedTuple):
    """A series of samples with one unchanging position."""

    first_s: float
    last_s: float
    travel_rad: float  # to which the reported velocity adds up


def readback_frozen(record: RunFolder, _result: RunResult) -> Iterator[str]:
    for name in record.plan.axes:
        if frozen := frozen_feedback(record, name):
            yield describe_frozen(name, frozen, record.plan.axes[name].unit("rad"))


def describe_frozen(axis: str, frozen: StillInterval, unit: str) -> str:
    return (
        f"the feedback of {axis} is frozen from {show(frozen.first_s, 's')}: its position "
        f"stays the same while its velocity adds up to {show(abs(frozen.travel_rad), unit)}"
    )


def frozen_feedback(record: RunFolder, axis: str) -> StillInterval | None:
    """Find an interval with one unchanging position, over which the reported velocity adds up to a long way."""
    return still_intervals(record, axis)[0]


def still_intervals(
    record: RunFolder, axis: str, earlier: StillInterval | None = None
) -> tuple[StillInterval | None, StillInterval | None]:
    """Return the first interval that is frozen, and the last interval. `earlier` ended in the record's first sample."""
    signals = record.running
    owner = f"{axis}.drive" if f"{axis}.drive.position" in signals else axis
    is_fresh = signals[f"{owner}.age"] == 0
    if not is_fresh.any():
        return None, None
    times, position, velocity = (signals[one][is_fresh] for one in ("time", f"{owner}.position", f"{owner}.velocity"))
    starts = np.flatnonzero(np.diff(position, prepend=np.nan) != 0)
    intervals_s = np.diff(times, prepend=times[0])
    intervals_s[starts] = 0.0
    firsts_s, lasts_s = times[starts], times[np.roll(starts, -1) - 1]
    travel = np.add.reduceat(velocity * intervals_s, starts)
    if earlier and earlier.last_s == times[0]:
        firsts_s[0], travel[0] = earlier.first_s, travel[0] + earlier.travel_rad
    # Some drives send their position less often than their velocity, but never less often than its age allows.
    is_long = (
        np.add.reduceat(intervals_s, starts) + (times[starts] - firsts_s) > record.plan.axes[axis].max_ages_s["age"]
    )
    chosen = [*np.flatnonzero(is_long & (np.abs(travel) > _FROZEN_TRAVEL_RAD * record.plan.axes[axis].radian))[:1], -1]
    *frozen, last = (StillInterval(float(firsts_s[n]), float(lasts_s[n]), float(travel[n])) for n in chosen)
    return next(iter(frozen), None), last


def data_missing(record: RunFolder, result: RunResult) -> Iterator[str]:
    for check in result.checks:
        if check.missing:
            yield f"the check {check.name} could not be judged: {check.missing}"
    for measurement in result.measurements:
        if measurement.missing:
            yield f"the measurement {measurement.name} could not be taken: {measurement.missing}"
    if record.running.rows:
        yield from unmeasured_motion(record)
        yield from _unset_commands(record)
        yield from placeholder_readings(record, result)


def unmeasured_motion(record: RunFolder) -> Iterator[str]:
    """Find readings of a sensorless drive at low speed, where it runs open loop and its position drifts for good."""
    for name, axis in record.plan.axes.items():
        if not axis.min_measured_speed:
            continue
        slow_s = record.running["time"][np.abs(record.running[f"{name}.velocity"]) < axis.min_measured_speed]
        for reading in readings_of(record):
            reads_slow_velocity = f"{name}.velocity" in reading.signals and reading.covers(slow_s).any()
            if f"{name}.position" in reading.signals or reads_slow_velocity:
                yield (
                    f"{reading.name} reads the motion of {name}, which its sensorless drive does not measure below "
                    f"{show(axis.min_measured_speed, axis.unit('rad/s'))}. Check only its velocity above that, "
                    "or give the axis a reference sensor with `truth`"
                )


def _unset_commands(record: RunFolder) -> Iterator[str]:
    """Find checks on a field of a command that nothing sets, and that is therefore always 0."""
    for reading in readings_of(record):
        for signal in reading.signals:
            if reading.is_judged and signal in record.plan.unwritten_signals and not record.running[signal].any():
                axis = signal.partition(".")[0]
                yield (
                    f"{reading.name} reads {signal}, which is always 0, because the policy commands {axis} in "
                    f"{record.plan.axes[axis].mode} mode and never sets it. Check {axis}.{signal.rpartition('.')[2]}"
                )


def windows_without_sample(record: RunFolder, result: RunResult) -> Iterator[str]:
    timeline = Timeline.of(record)
    unjudged = {f"the check {check.name}" for check in result.checks if check.missing}
    unjudged |= {f"the measurement {one.name}" for one in result.measurements if one.missing}
    for reading in readings_of(record):
        last = timeline.row_at(reading.until_s)
        if not reading.is_window or reading.name in unjudged or last < 0:
            continue
        values = record.running.row(last)
        for signal in reading.signals:
            age = age_signal_of(record.plan, signal)
            if age and values["time"] - values[age] < reading.from_s - EPSILON_S:
                yield f"no sample of {signal} arrived inside the window of {reading.name}. Widen the window"


def nothing_checked(record: RunFolder, result: RunResult) -> Iterator[str]:
    yield from list(_no_check_counts(record, result)) or _checks_that_cannot_fail(record, result)


def _checks_that_cannot_fail(record: RunFolder, result: RunResult) -> Iterator[str]:
    guarded = {f"the check {check.name}" for check in result.checks if check.is_guarded}
    for reading in {reading.name: reading for reading in readings_of(record)}.values():  # one pass of each
        if reading.planned and not can_fail_in(record, reading.planned):
            yield f"{reading.name} could not have failed in this run. Correct its limits and times, or delete it"
        elif reading.name in guarded:
            yield (
                f"{reading.name} could not have failed: its condition on the time, the step or a fault satisfies it "
                "in each of its windows. `time` counts from the start of the run, and `step.time` from that of the step"
            )


def _no_check_counts(record: RunFolder, result: RunResult) -> Iterator[str]:
    if result.expect or result.effects or (record.plan.authority and record.plan.authority.expect):
        return
    waits = record.events_of(Waited)
    # A figure that the test supplies afterwards cannot turn a run into a pass.
    judged = [item for item in result.judged if item.kind != SUPPLIED]
    if not (judged or waits):
        advice = ". An `assert` is not recorded: add a check, or use `live.wait_for`" * record.has_python_test
        yield f"the scenario has no checks{advice}"
    elif all(item.vacuous for item in judged) and all(_is_vacuous_wait(record, wait) for wait in waits):
        if early := [wait.condition for wait in waits if _was_already_met(record, wait)]:
            yield (
                f"no check shows anything: `{early[0]}` was already true before the device could respond to the "
                "test. Wait for a condition that has to become true, or add a check"
            )
        else:
            yield (
                "no check reads the device in a way that could fail: each is true for any values, reads only the time, "
                "the stimulus, the twin or a world that the twin moves, or compares the twin with itself. Check the "
                "feedback, against a limit that it could exceed"
            )


def _is_vacuous_wait(record: RunFolder, wait: Waited) -> bool:
    if wait.frame is not None:
        return False
    condition = parse_condition(wait.condition, record.running.units)
    can_time_out = is_possible((condition, False), axes=record.plan.axes)
    return is_vacuous(record, condition.signals) or not can_time_out or _was_already_met(record, wait)


def _was_already_met(record: RunFolder, wait: Waited) -> bool:
    """Whether the wait came straight after a step of the test, and its condition was true from before that step."""
    if wait.follows_s is None or not wait.met:
        return False
    margins = margins_of(record, parse_condition(wait.condition, record.running.units))
    since_step = is_between(record.running["time"], wait.follows_s - record.plan.period_s, wait.time_s)
    return not (margins[since_step] < 0).any()
