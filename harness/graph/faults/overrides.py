"""Faults that override a value inside an emulated drive while their window is open."""

import math
from collections.abc import Sequence

from twinrig.graph.axis.rows import AxisRows
from twinrig.graph.faults.wiring import FaultRows, PlacedFault, count_for_member
from twinrig.loop.axis import State
from twinrig.loop.block import block
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase
from twinrig.loop.program import Program
from twinrig.schema.rig import Rig
from twinrig.sdk.fault import ERROR_OVERRIDE, OverrideFault, Window


class Override(Record):
    value: float


class RestValue(Record):
    rest: float


class PreviousWindow(Record):
    was_active: float


@block
def release_override(window: Window, drive: Override, parameters: RestValue, state: PreviousWindow, _c: Clock) -> None:
    """Reset the override once, when the window closes, so that a test can set the same override afterwards."""
    if state.was_active and not window.active:
        drive.value = parameters.rest
    state.was_active = window.active


class Setting(Record):
    setting: float


@block
def hold_override(window: Window, drive: Override, parameters: Setting, _s: Record, _c: Clock) -> None:
    if window.active:
        drive.value = parameters.setting


class DriveFaults(Window):
    events: float  # the drive faults counted so far
    state: float


class ExpectedFaults(Record):
    count: float
    after: float


class ExpectationState(Record):
    events: float = math.nan  # the count when the window opened
    has_raised: float  # 1 once the expected count has been raised


@block
def expect_drive_fault(
    drive: DriveFaults, expected: ExpectedFaults, _p: Record, state: ExpectationState, clock: Clock
) -> None:
    """Make the event monitor expect the injected drive fault.

    That lasts until the fault has been reported, which may be after the window closes, and the drive is enabled again.
    """
    if drive.active and math.isnan(state.events):
        state.events, expected.after = drive.events, min(expected.after, clock.time_s)
    if not drive.active and drive.events > state.events and drive.state == State.ENABLED:
        expected.count = drive.events if state.has_raised else expected.count
        state.events, state.has_raised = math.nan, 0.0
    if not math.isnan(state.events) and expected.count <= drive.events:
        expected.count, state.has_raised = drive.events + 1.0, 1.0


class ReportAge(Window):
    age: float  # of the last report that the override would change


class OverrideCounters(Record):
    eligible: float
    applied: float


class WindowStart(Record):
    opened_s: float = math.nan


@block
def count_override(window: ReportAge, counters: OverrideCounters, _p: Record, state: WindowStart, clock: Clock) -> None:
    """Count the ticks of the window. The override counts as applied only once a report has carried it."""
    if not window.active:
        state.opened_s = math.nan
        return
    state.opened_s = clock.now_s if math.isnan(state.opened_s) else state.opened_s
    counters.eligible += 1
    counters.applied += window.age <= clock.now_s - state.opened_s


class Current(Record):
    current: float


class LastOverride(Record):
    lied_s: float = -math.inf  # when the torque was last overridden


@block
def invalidate_current(window: ReportAge, axis: Current, _p: Record, state: LastOverride, clock: Clock) -> None:
    """Set the current to NaN while its last report is affected by a torque override, since it has no other source."""
    if window.active:
        state.lied_s = clock.now_s
    if window.age >= clock.now_s - state.lied_s:
        axis.current = math.nan


class OverrideWiring:
    """A builder of the steps of a scenario's `OverrideFault`s."""

    def __init__(self, program: Program, rig: Rig, faults: Sequence[PlacedFault]) -> None:
        self._program, self._rig = program, rig
        self._on_groups = {one.fault.label for one in faults if one.members}
        self._faults = [
            (one.fault, axis) for one in faults if isinstance(one.fault, OverrideFault) for axis in one.axes
        ]

    @property
    def relayed_axes(self) -> list[str]:
        """The axes whose injected drive error must be relayed to an emulator in another process."""
        axes = [(axis, self._rig.axes[axis]) for _, axis in self._faults if self._rig.realtime]
        return list(dict.fromkeys(name for name, axis in axes if axis.link and axis.role != "served"))

    def apply(self) -> None:
        """Set the overrides. This comes after the windows and before the drives."""
        program = self._program
        # All releases come first, so that windows on the same override can overlap.
        for step, writer in (("release", release_override), ("hold", hold_override)):
            for fault, axis in self._faults:
                rows = FaultRows(fault)
                values = {"setting": fault.setting, "rest": 0.0 if fault.override == ERROR_OVERRIDE else math.nan}
                override = {"value": program.set(AxisRows(axis).emulator.row(fault.override), values["rest"])}
                program.add(rows.label(f"{step}.{axis}"), writer, rows.prefix, override, values, phases=Phase.RUNNING)
        for fault, axis in self._faults:
            if fault.override == ERROR_OVERRIDE:
                rows, axis_rows = FaultRows(fault), AxisRows(axis)
                reads = {"active": rows.active, "events": axis_rows.events.row("drive_fault")}
                reads["state"] = axis_rows.feedback.state
                expected = axis_rows.expected_drive_faults.prefix
                program.add(rows.label(f"excuse.{axis}"), expect_drive_fault, reads, expected, phases=Phase.RUNNING)

    def count(self) -> None:
        """Update the faults' counters. This comes after the tick's feedback has been decoded."""
        program = self._program
        for fault, axis in self._faults:
            rows, axis_rows, field = FaultRows(fault), AxisRows(axis), fault.override.removeprefix("reported_")
            if fault.override == ERROR_OVERRIDE:
                age = program.set(axis_rows.emulator.error_age, math.inf if axis in self.relayed_axes else 0.0)
            else:
                age = axis_rows.seen.age if field in ("position", "velocity") else axis_rows.seen.row(f"{field}_age")
            reads = {"active": rows.active, "age": age}
            program.add(rows.label(f"tally.{axis}"), count_override, reads, rows.prefix, phases=Phase.RUNNING)
            if fault.label in self._on_groups:
                count_for_member(program, fault, axis)
            if field == "torque":
                feedback = axis_rows.feedback.prefix
                program.add(rows.label(f"current.{axis}"), invalidate_current, reads, feedback, phases=Phase.RUNNING)
