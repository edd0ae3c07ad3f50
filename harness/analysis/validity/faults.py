"""Validity of the faults: each was injected at its level, and its effect shows where it should act."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from twinrig.analysis.judge.tautologies import can_fail_in
from twinrig.analysis.judge.temporal import EPSILON_S, Rows, Values, max_before, window_means
from twinrig.analysis.judge.values import is_vacuous
from twinrig.analysis.summary import describe_levels
from twinrig.analysis.validity.acting import (
    GAINS,
    PAUSING_KINDS,
    acting_flags,
    impedance_setpoint,
    lacks_gain,
    repeats_own_commands,
    setpoint_changes,
    unaltered_signal,
)
from twinrig.analysis.validity.guards import judges_in
from twinrig.analysis.validity.members import axes_apart_from, parts_of
from twinrig.analysis.validity.readings import TICKS_TO_SHOW, Reading, decided_at_s, is_between, readings_of
from twinrig.config.units import show
from twinrig.loop.axis import SETPOINT, State
from twinrig.record.digest import Digest
from twinrig.record.plan import PlannedCheck, PlannedFault, PlannedMeasurement, RunPlan
from twinrig.record.reader import RunFolder
from twinrig.record.result import DriveEvent, FaultResult, RunResult

# A fault's `effect` in `run.json`. Only the first is evidence for that fault.
OBSERVED, BASELINE, NO_EFFECT = "observed", "baseline", "none"

_SETTLING_S = 0.05  # for a new limit to reach the drive and act, and the least time that torque is averaged over
_MIN_SAMPLES = 3
_EXCESS_FRACTION, _STANDARD_ERRORS = 0.1, 5.0
_FINEST_RESOLUTION_FRACTION, _COARSEST_RESOLUTION_FRACTION = 0.001, 0.01  # of the rig's torque limit


def _active_rows(record: RunFolder, fault: PlannedFault) -> Rows:
    return np.flatnonzero(record.running[fault.active_signal])


def effect_of(record: RunFolder, fault: FaultResult, events: list[DriveEvent]) -> str:
    if fault.is_baseline:
        return BASELINE
    has_acted = fault.applied and not (_unreached(fault) or _why_on_no_axis(_why_no_effect, record, fault, events))
    return OBSERVED if has_acted and not excess_torque(record, fault) else NO_EFFECT


def _unreached(fault: FaultResult) -> list[str]:
    return [axis for axis, counts in fault.members.items() if not counts.eligible]


def _why_on_no_axis(
    explain: Callable[[RunFolder, FaultResult, list[DriveEvent]], str | None],
    record: RunFolder,
    fault: FaultResult,
    events: list[DriveEvent],
) -> str | None:
    """Apply `explain` to the whole fault, and then to each axis that a check can see. One of those must pass."""
    if why := explain(record, fault, events):
        return why
    parts, reasons = parts_of(fault), []
    for part in (one for one in parts if not _is_unchecked(record, one)):
        if not (why := explain(record, part, events)):
            return None
        reasons.append(f"on {part.part_on}, which the checks read, {why}")
    return reasons[0] if reasons else None


def _why_no_effect(record: RunFolder, fault: FaultResult, events: list[DriveEvent]) -> str | None:
    causes = (_why_unchecked, _why_hidden, _why_too_mild, _why_only_without_gain, _why_effect_too_late)
    return next(filter(None, (explain(record, fault, events) for explain in causes)), None)


def _why_unseen_at_any_level(record: RunFolder, fault: FaultResult, events: list[DriveEvent]) -> str | None:
    why = _why_unchecked(record, fault, events)
    return why if why or fault.is_duration_swept else _why_hidden(record, fault, events)


def _began_s(record: RunFolder, rows: Rows) -> float:
    return record.running.row(rows[0])["time"] if len(rows) else math.inf


def _has_tripped(fault: PlannedFault, events: list[DriveEvent], began_s: float) -> bool:
    return any(event.axis in fault.axes and event.time_s >= began_s for event in events)


def _why_unchecked(record: RunFolder, fault: FaultResult, events: list[DriveEvent]) -> str | None:
    rows = _active_rows(record, fault)
    if fault.name in record.plan.unread_faults or (fault.part_on and fault.read_through == []):
        return "it changes only feedback that nothing reads. Connect the policy to that `seen` signal"
    if len(rows) and _is_unchecked(record, fault):
        return "no check reads a signal that it can change. Check the feedback of the axis that it acts on"
    if len(rows) and _is_too_late(record, fault, _began_s(record, rows)):
        return "it began too late for any check to see it. Start it earlier, or add a check that covers it"
    if _lacks_commands(record, fault, events):
        return f"nothing commands {', '.join(fault.axes)}. Correct its `axis`"
    return None


def _why_hidden(record: RunFolder, fault: FaultResult, events: list[DriveEvent]) -> str | None:
    if isinstance(record, Digest):
        return record.faults.hidden.get(fault.key)
    coverage = PassCoverage(record.plan, fault)
    coverage.advance(record)
    return why_hidden_in_its_window(record, fault, events) or coverage.why_unchecked


class PassCoverage:
    """Follows a fault that recurs in a procedure, through a whole record or one segment after another.

    In a loop, each step comes before the next pass of every other. So a check with `during` covers the fault only if
    it judges while the fault acts, or after the fault's last onset, as it would have to without the loop.
    """

    def __init__(self, plan: RunPlan, fault: PlannedFault) -> None:
        self._fault = fault
        judged: list[PlannedCheck | PlannedMeasurement] = [*plan.checks, *plan.measurements]
        self._of_steps = {(type(one), one.name) for one in judged if one.during}
        self._first_onset_s, self._last_onset_s = math.inf, -math.inf
        self._judged_until_s = -math.inf
        self._is_covered = False

    def advance(self, record: RunFolder) -> None:
        """Take in rows, which may overlap the earlier ones. Their plan has the windows that were judged in them."""
        if self._is_covered or not self._of_steps or not record.running.rows:
            return
        times_s, is_active = record.running["time"], record.running[self._fault.active_signal] != 0
        active_s, onsets_s = times_s[is_active], times_s[1:][is_active[1:] & ~is_active[:-1]]
        self._first_onset_s = float(active_s.min(initial=self._first_onset_s))
        self._last_onset_s = float(onsets_s.max(initial=self._last_onset_s))
        self._is_covered = _may_judge_anything(record)
        for reading in (one for one in _judged_readings(record) if _can_show(record, self._fault, one)):
            if self._is_covered:
                return
            # The last time at which the fault could act and still show.
            until_s = min(decided_at_s(record, reading), times_s[-1]) - TICKS_TO_SHOW * record.plan.period_s
            self._judged_until_s = max(self._judged_until_s, until_s)
            if reading.planned and (type(reading.planned), reading.planned.name) in self._of_steps:
                self._is_covered = bool(is_between(active_s, reading.from_s, until_s).any())
            else:
                self._is_covered = self._first_onset_s <= until_s + EPSILON_S

    @property
    def why_unchecked(self) -> str | None:
        is_last_unjudged = self._first_onset_s <= self._judged_until_s + EPSILON_S < self._last_onset_s
        if self._is_covered or not is_last_unjudged:
            return None
        return "in each pass it began too late for any check to see it. Add a check `during` its step, or a later one"


def why_hidden_in_its_window(record: RunFolder, fault: FaultResult, events: list[DriveEvent]) -> str | None:
    if not len(rows := _active_rows(record, fault)):
        return None
    has_tripped = _has_tripped(fault, events, _began_s(record, rows))
    if fault.read_by_checks_alone and not _is_read_by_a_check(record, fault, rows):
        return "no check read its signal while it acted. Widen that check's `between`"
    if not fault.trips_drive and _are_drives_off(record, fault, rows):
        return "its drive was off throughout. Add a `rearm` action before it"
    if masking := _masked_by(record, fault, rows):
        return f"the fault {masking} masked it throughout. Give them different windows"
    if lacks_gain(record, fault)[rows].all():
        return _describe_zero_gain(fault)
    if not has_tripped and _repeats_the_same_command(record, fault, rows):
        return "the command was constant, so the old frames equalled the new ones. Put it where the command changes"
    if not has_tripped and _holds_a_constant_command(record, fault, rows):
        return (
            "the command was constant, so the drive got the same frames as without it. Put it where the command "
            "changes, or check the axis's `command.age`"
        )
    return None


def _describe_zero_gain(fault: PlannedFault) -> str:
    field = impedance_setpoint(fault)
    return (
        f"{GAINS[field]} was 0 whenever it changed the {field}, so the drive ignored that. Command a `{GAINS[field]}`"
    )


def _why_only_without_gain(record: RunFolder, fault: FaultResult, _events: list[DriveEvent]) -> str | None:
    """The gain may be above 0 in part of the window, in which the fault then happens to change nothing."""
    has_gain = impedance_setpoint(fault) in GAINS and any(record.plan.axes[a].mode == "impedance" for a in fault.axes)
    return _describe_zero_gain(fault) if has_gain and fault.applied and not effect_times_s(record, fault) else None


def _why_too_mild(record: RunFolder, fault: FaultResult, events: list[DriveEvent]) -> str | None:
    signals, rows = record.running, _active_rows(record, fault)
    if _is_time_ignored(record, fault, rows):
        return "the policy reads neither clock.time_s nor clock.dt_s, and ran in every tick. Use `policy_rate` instead"
    if fault.part_on and not fault.applied:
        return f"it acted on none of {fault.eligible} eligible frames or ticks. Raise its level"
    if fault.bound_s == 0:
        return "its limit was never reached. Lower the limit, or demand more of the axis"
    if len(rows) and fault.trips_drive and not _has_tripped(fault, events, _began_s(record, rows)):
        return "the drive showed no fault, reboot or silence after it"
    for seen in fault.read_through or ():
        if not np.array_equal(
            signals[seen][rows], signals[unaltered_signal(record.plan, signals, seen)][rows], equal_nan=True
        ):
            return None
    return f"it never changed {', '.join(fault.read_through)}" if fault.read_through else None


def _why_effect_too_late(record: RunFolder, fault: FaultResult, _events: list[DriveEvent]) -> str | None:
    """A stronger level may act sooner, so a sweep excuses this as it does a limit that is never reached."""
    if not (times_s := effect_times_s(record, fault)) or not _is_too_late(record, fault, times_s[1]):
        return None
    in_each_pass = "" if times_s[0] == times_s[1] else " in its pass"
    return (
        f"it first changed something at {show(times_s[0], 's')}, too late for any check{in_each_pass} to see it. "
        "Add a check that covers that time, or make it act sooner"
    )


def effect_times_s(record: RunFolder, fault: PlannedFault) -> tuple[float, float] | None:
    if isinstance(record, Digest):
        return record.faults.effects_s.get(fault.key)
    effects = EffectTimes(fault)
    effects.advance(record)
    return effects.times_s


class EffectTimes:
    """Follows when a fault really acts, through a whole record or one segment after another.

    The next pass of an earlier step does not cover an effect that recurs. So unless a check was judging at the time,
    only the last pass of each step in which the fault acted counts.
    """

    def __init__(self, fault: PlannedFault) -> None:
        self._fault = fault
        self._first_s = math.inf
        self._in_last_pass: dict[str, tuple[float, float]] = {}  # by step: its `step.count`, and the first effect
        self._is_covered = False

    def advance(self, record: RunFolder) -> None:
        """Take in rows, which may overlap the earlier ones. Their plan has the windows that were judged in them."""
        if self._is_covered or not record.running.rows:
            return
        signals, procedure = record.running, record.plan.procedure
        rows = np.flatnonzero(acting_flags(record, self._fault))
        acting_s = signals["time"][rows]
        self._first_s = float(acting_s.min(initial=self._first_s))
        if math.isinf(self._first_s):
            return
        if not procedure or _may_judge_anything(record) or self._is_judged(record, acting_s):
            self._is_covered = True
            return
        counts, firsts = np.unique(signals["step.count"][rows], return_index=True)
        for count, number, time_s in zip(counts, signals["step.number"][rows[firsts]], acting_s[firsts], strict=True):
            name = procedure.steps[min(int(number), len(procedure.steps) - 1)].name
            if count > self._in_last_pass.get(name, (-1.0,))[0]:
                self._in_last_pass[name] = (float(count), float(time_s))

    def _is_judged(self, record: RunFolder, acting_s: Values) -> bool:
        for reading in (one for one in _judged_readings(record) if _can_show(record, self._fault, one)):
            until_s = decided_at_s(record, reading) - TICKS_TO_SHOW * record.plan.period_s
            if is_between(acting_s, reading.from_s, until_s).any():
                return True
        return False

    @property
    def times_s(self) -> tuple[float, float] | None:
        """The time of the first effect, and that of the effect which a check must outlast."""
        if math.isinf(self._first_s):
            return None
        return self._first_s, self._first_s if self._is_covered else min(one for _, one in self._in_last_pass.values())


def _is_too_late(record: RunFolder, fault: PlannedFault, began_s: float) -> bool:
    """Whether judging ended before the fault could show."""
    judged_until_s = min(_last_judged_s(record, fault), record.running.last()["time"])
    return began_s + TICKS_TO_SHOW * record.plan.period_s > judged_until_s + EPSILON_S


def _may_judge_anything(record: RunFolder) -> bool:
    """Whether something besides checks on signals and measurements judges the run."""
    plan = record.plan
    has_frame_checks = any(check.frames for check in plan.checks)
    return bool(plan.expect or plan.effects or plan.authority or record.has_python_test or has_frame_checks)


def _judged_readings(record: RunFolder) -> list[Reading]:
    readings = [one for one in readings_of(record) if one.is_judged and not is_vacuous(record, one.signals)]
    return [one for one in readings if not one.planned or can_fail_in(record, one.planned)]


def _can_show(record: RunFolder, fault: PlannedFault, reading: Reading) -> bool:
    """Whether the fault could change a signal that is read. It cannot change an idle axis, or an open-loop command."""
    plan = record.plan
    unaffected = ["tick.", "inputs.", "fault."]
    if plan.load != "dynamometer" and not plan.plant:
        unaffected += [f"{name}." for name, axis in plan.axes.items() if name not in fault.axes and axis.is_uncommanded]
    if apart := axes_apart_from(plan, fault):
        has_until = plan.procedure and any(step.until for step in plan.procedure.steps)
        unaffected += [f"{name}." for name in apart] + ([] if has_until else ["step."])
    if plan.open_loop and fault.stage != "clock":
        unaffected += [f"{name}.command." for name in plan.axes]
    return not all(signal == "time" or signal.startswith(tuple(unaffected)) for signal in reading.signals)


def _is_unchecked(record: RunFolder, fault: PlannedFault) -> bool:
    """Whether the run has checks, but none that the fault could change."""
    readings = _judged_readings(record)
    return bool(readings) and not (_may_judge_anything(record) or any(_can_show(record, fault, r) for r in readings))


def _last_judged_s(record: RunFolder, fault: PlannedFault) -> float:
    """Return the end of the last window in which the fault could change a verdict."""
    readings = [] if _may_judge_anything(record) else _judged_readings(record)
    return max((decided_at_s(record, one) for one in readings if _can_show(record, fault, one)), default=math.inf)


def _is_read_by_a_check(record: RunFolder, fault: PlannedFault, rows: Rows) -> bool:
    """Whether a check, a measurement or a Python test may have read the fault's signals in those rows."""
    times_s, altered = record.running["time"][rows], fault.read_through
    if altered is None:  # it changes no value, as with a duplicated frame
        altered = [name for name in record.running if name.startswith(tuple(f"{axis}.seen." for axis in fault.axes))]
    for reading in (one for one in readings_of(record) if not set(altered).isdisjoint(one.signals)):
        covered, check = rows[reading.covers(times_s)], reading.planned
        if len(covered) and (not isinstance(check, PlannedCheck) or judges_in(record, check, covered)):
            return True
    return record.has_python_test


def _lacks_commands(record: RunFolder, fault: PlannedFault, events: list[DriveEvent]) -> bool:
    """Whether it acts on the commands of axes that get none, and so affected only polls."""
    axes = [record.plan.axes.get(name) for name in fault.axes]
    is_uncommanded = bool(axes) and all(axis and axis.is_uncommanded for axis in axes)
    return fault.acts_on_commands and is_uncommanded and all(event.axis not in fault.axes for event in events)


def _is_time_ignored(record: RunFolder, fault: PlannedFault, rows: Rows) -> bool:
    """Whether it changed only the time that the policy was given, and the policy does not read that."""
    use = record.plan.policy_use
    if not use or use.reads_time or not fault.kind.startswith("clock_") or not len(rows) or fault.is_baseline:
        return False
    has_skipped = np.diff(record.running["policy.time"], prepend=np.nan)[rows] == 0  # as a slow clock makes it do
    return not has_skipped.any()


def _are_drives_off(record: RunFolder, fault: PlannedFault, rows: Rows) -> bool:
    """Whether twinrig commands the fault's axes, and had stopped each of them before those rows."""
    names = [name for name in fault.axes if name in record.plan.axes]
    return bool(names) and all(
        record.plan.axes[name].is_driven and not (record.running[f"{name}.state"][rows] == State.ENABLED).any()
        for name in names
    )


def _repeats_the_same_command(record: RunFolder, fault: PlannedFault, rows: Rows) -> bool:
    """Whether it replaced command frames by older ones that carried the same setpoints."""
    return repeats_own_commands(record, fault) and not setpoint_changes(record, fault)[rows].any()


def _holds_a_constant_command(record: RunFolder, fault: PlannedFault, rows: Rows) -> bool:
    """Whether it paused an open-loop policy whose command would not have changed anyway.

    The last command is repeated meanwhile, so the drive's watchdog cannot tell. Only a check on the policy can.
    """
    plan, signals = record.plan, record.running
    if fault.kind not in PAUSING_KINDS or not plan.open_loop:
        return False
    times_s = signals["time"][rows]
    for reading in _judged_readings(record):
        reads_policy = any(name.endswith(".command.age") or name.startswith("policy.") for name in reading.signals)
        if reads_policy and reading.covers(times_s).any():
            return False
    # If it never resumed, only its waveform can tell.
    if fault.replaces_value and rows[-1] == signals.rows - 1 and record.ran_to_its_end:
        has_ended = all(stimulus.ends_s <= times_s[0] for stimulus in plan.stimuli)
        if not (rows[0] and plan.policy_kind == "profile" and has_ended):
            return False
    # Each paused tick, and the one on either side, is compared with the tick before it.
    around = np.unique(np.clip(np.concatenate([rows - 1, rows, rows + 1]), 1, signals.rows - 1))
    names = (f"{axis}.command.{field}" for axis in plan.axes for field in SETPOINT)
    commands = (signals[name] for name in names if name in signals)
    return all(np.array_equal(values[around], values[around - 1], equal_nan=True) for values in commands)


def _masked_by(record: RunFolder, fault: PlannedFault, rows: Rows) -> str | None:
    """Return the name of another fault that masks this one in all of those rows."""
    is_later = False
    for other in record.plan.faults:
        if other.name == fault.name:
            is_later = True
        elif other.replaces_value and record.running[other.active_signal][rows].all():
            is_stalled = other.stage == "clock" and fault.stage == "sensor"  # a stalled policy reads no input
            if _masks(other, fault, is_later) or (is_stalled and not _is_read_by_a_check(record, fault, rows)):
                return other.name
    return _blackout_behind_policy(record, fault, rows)


def _blackout_behind_policy(record: RunFolder, fault: PlannedFault, rows: Rows) -> str | None:
    """Return the name of a blackout that drops all the commands with which the policy answers a fault on feedback."""
    plan, signals = record.plan, record.running
    blackouts = [one for one in plan.faults if one.replaces_value and one.acts_on_commands]
    blackouts = [one for one in blackouts if signals[one.active_signal][rows].any()]
    if not (fault.read_by_policy_alone and blackouts) or _is_read_by_a_check(record, fault, rows):
        return None
    for axis in (name for name, planned in plan.axes.items() if planned.is_driven):
        if not np.any([signals[one.active_signal][rows] for one in blackouts if axis in one.axes], axis=0).all():
            return None
    answers = ("policy.", *(f"{axis}.{stage}" for axis in plan.axes for stage in ("command.", "clamped")))
    for reading in _judged_readings(record):
        if any(name.startswith(answers) for name in reading.signals) and reading.covers(signals["time"][rows]).any():
            return None
    return blackouts[0].name


def _masks(other: PlannedFault, fault: PlannedFault, is_later: bool) -> bool:
    """Whether `other` replaces all that `fault` changes, on its way to the drive or to the policy."""
    has_its_axes = set(fault.axes) <= set(other.axes)
    if fault.stage == "actuator":
        return other.acts_on_commands and has_its_axes
    if fault.stage == other.stage == "link":
        is_same_way = other.acts_on_commands == fault.acts_on_commands and has_its_axes
        # Frozen frames can still be lost or late, but nothing can happen to frames that are all dropped.
        return (
            is_same_way and not other.repeats_frames and (is_later or not fault.replaces_value or fault.repeats_frames)
        )
    values = {signal for signal in fault.read_through or () if not signal.endswith(".age")}
    is_downstream = other.stage in ("sensor", None) and (is_later or fault.stage == "link")
    return is_downstream and bool(values) and values <= set(other.read_through or ())


def _faults_to_verify(record: RunFolder, result: RunResult) -> Iterator[FaultResult]:
    """Yield the faults that must show their effect. One that follows a drive's trip in a failed run cannot."""
    has_failed = (
        any(item.failed for item in result.judged)
        or not all(expected.passed for expected in result.expect)
        or not all(wait.met for wait in result.waits)
    )
    exempt_from_s = result.events[0].time_s if result.events and has_failed else math.inf
    for fault in result.faults:
        rows = _active_rows(record, fault)
        if not len(rows) or record.running.row(rows[-1])["time"] < exempt_from_s:
            yield fault


def not_injected(record: RunFolder, result: RunResult) -> Iterator[str]:
    for fault in _faults_to_verify(record, result):
        if not len(_active_rows(record, fault)):
            yield f"the fault {fault.name} was never injected: it did not start in the run. Check `start` or `when`"
        elif not fault.applied and not (fault.eligible and (fault.is_baseline or fault.is_swept)):
            eligible = f"{fault.eligible} eligible frames or ticks"
            advice = "Raise its level" if fault.eligible else "Check its `axis` and `message`"
            yield f"the fault {fault.name} was never injected: it acted on none of {eligible}. {advice}"
        elif unreached := _unreached(fault):
            yield (
                f"the fault {fault.name} was never injected on {', '.join(unreached)}: no frame or tick was eligible "
                "there. Check its `axis`, and give the `message` of each member"
            )


def level_missed(record: RunFolder, result: RunResult) -> Iterator[str]:
    for fault in _faults_to_verify(record, result):
        level = fault.level if (fault.applied or fault.is_swept) and not fault.is_baseline else None
        if level and abs(level.injected - level.requested) > level.tolerance + 1e-9:
            injected, requested = describe_levels(fault)
            yield f"the fault {fault.name} was injected at {injected}; {requested} was requested"


def without_effect(record: RunFolder, result: RunResult) -> Iterator[str]:
    for fault in _faults_to_verify(record, result):
        explain = _why_unseen_at_any_level if fault.is_swept else _why_no_effect  # a sweep may have mild levels
        was_injected = fault.applied or (fault.is_swept and fault.eligible)
        if (
            fault.effect == NO_EFFECT
            and was_injected
            and (why := _why_on_no_axis(explain, record, fault, result.events))
        ):
            yield f"the fault {fault.name} had no effect: {why}"


def contradicted(record: RunFolder, result: RunResult) -> Iterator[str]:
    for fault in result.faults:
        if fault.effect == NO_EFFECT and (excess := excess_torque(record, fault)):
            time_s, torque_nm, limit_nm = excess
            unit = record.plan.axes[fault.axes[0]].unit("N*m")
            yield (
                f"the drive ignored the fault {fault.name}: at {show(time_s, 's')} it reported "
                f"{fault.show(torque_nm, unit)}, under a limit of {fault.show(limit_nm, unit)}"
            )


def excess_torque(record: RunFolder, fault: FaultResult) -> tuple[float, float, float] | None:
    """Return the time, mean torque and limit of the first interval in which the drive exceeded its limit."""
    if not fault.limits_torque or not fault.applied:
        return None
    if isinstance(record, Digest):
        return record.faults.excess_torque.get(fault.name)
    return min(filter(None, (_excess_torque_of(record, fault, name) for name in fault.axes)), default=None)


def _excess_torque_of(record: RunFolder, fault: FaultResult, name: str) -> tuple[float, float, float] | None:
    signals = record.running
    axis, fresh = record.plan.axes[name], np.flatnonzero(signals[f"{name}.torque_age"] == 0)
    if len(fresh) < 2 * _MIN_SAMPLES:
        return None
    times, torque = signals["time"][fresh], signals[f"{name}.torque"][fresh]
    interval_s = float(np.median(np.diff(times)))
    size = min(max(math.ceil(_SETTLING_S / interval_s), _MIN_SAMPLES), len(fresh))
    sent = np.abs(signals[f"{name}.sent.torque"]) if axis.mode == "torque" else signals[f"{name}.sent.torque_limit"]
    in_force = np.where(signals[fault.active_signal] != 0, sent, math.inf)
    # Each mean is compared with the loosest limit from a settling time before it began, until it ended.
    reach_s = max(_SETTLING_S, 2 * interval_s) + size * interval_s
    limits = max_before(in_force, math.ceil(reach_s / record.plan.period_s))[fresh][size - 1 :]
    means = window_means(torque, size)
    allowed = (1 + _EXCESS_FRACTION) * limits + _uncertainty_nm(torque, size, axis.torque_limit or 0.0)
    for first in np.flatnonzero(np.abs(means) > allowed)[:1]:
        return float(times[first + size - 1]), float(means[first]), float(limits[first])
    return None


def _uncertainty_nm(torque: Values, size: int, rig_limit_nm: float) -> float:
    """Return how far a mean of `size` samples may be off, from the noise and the resolution of the readback."""
    steps = np.abs(np.diff(torque))
    noise_nm = float(np.median(steps)) / 0.954  # the median of |a - b| for two unit normal draws
    resolution_nm = float(steps[steps > 0].min(initial=math.inf)) / 2
    bounded_nm = np.clip(
        resolution_nm, _FINEST_RESOLUTION_FRACTION * rig_limit_nm, _COARSEST_RESOLUTION_FRACTION * rig_limit_nm
    )
    return float(bounded_nm) + _STANDARD_ERRORS * noise_nm / math.sqrt(size)
