"""Wires the faults that act inside an emulated drive.

Faults that hold a knob of an emulated drive for as long as their window is open.
"""

import math
from collections.abc import Sequence

from twinrig.graph.emulation.wiring import emulator_row
from twinrig.graph.faults.wiring import PlacedFault, fault_row
from twinrig.loop.axis import State
from twinrig.loop.block import block
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase
from twinrig.loop.program import Program
from twinrig.schema.rig import Rig
from twinrig.sdk.fault import ERROR_OVERRIDE, OverrideFault

_AGES = {"position": "age", "velocity": "age"}


@block(reads=["active"], writes=["knob"], parameters=["rest"], state=["was_active"])
def release_knob(window: Struct, drive: Struct, own: Struct, state: Struct, _c: Clock) -> None:
    """Once, so that a test may turn the same knob. It comes before any fault's hold, so that windows may overlap."""
    if state.was_active and not window.active:
        drive.knob = own.rest
    state.was_active = window.active


@block(reads=["active"], writes=["knob"], parameters=["setting"])
def hold_knob(window: Struct, drive: Struct, own: Struct, _s: Record, _c: Clock) -> None:
    if window.active:
        drive.knob = own.setting


@block(reads=["active", "events", "state"], writes=["count", "after"], state={"events": math.nan, "has_raised": 0.0})
def excuse_drive_fault(drive: Struct, expected: Struct, _p: Record, state: Struct, clock: Clock) -> None:
    """Until it has been reported, which may be after the window has closed, and the drive is running again."""
    if drive.active and math.isnan(state.events):
        state.events, expected.after = drive.events, min(expected.after, clock.time_s)
    if not drive.active and drive.events > state.events and drive.state == State.ENABLED:
        expected.count = drive.events if state.has_raised else expected.count
        state.events, state.has_raised = math.nan, 0.0
    if not math.isnan(state.events) and expected.count <= drive.events:
        expected.count, state.has_raised = drive.events + 1.0, 1.0


@block(reads=["active", "age"], writes=["eligible", "applied"], state={"opened_s": math.nan})
def tally_knob(window: Struct, tally: Struct, _p: Record, state: Struct, clock: Clock) -> None:
    """`age` is that of the last news which the knob would have changed. A lie that nobody was told does not count."""
    if not window.active:
        state.opened_s = math.nan
        return
    state.opened_s = clock.now_s if math.isnan(state.opened_s) else state.opened_s
    tally.eligible += 1
    tally.applied += window.age <= clock.now_s - state.opened_s


@block(reads=["active", "age"], writes=["current"], state={"lied_s": -math.inf})
def forget_current(window: Struct, axis: Struct, _p: Record, state: Struct, clock: Clock) -> None:
    """It is known only from the drive's frames, which a false torque makes false until the next true one."""
    if window.active:
        state.lied_s = clock.now_s
    if window.age >= clock.now_s - state.lied_s:
        axis.current = math.nan


class OverrideWiring:
    def __init__(self, program: Program, rig: Rig, placed: Sequence[PlacedFault]) -> None:
        self._program, self._rig = program, rig
        self._faults = [(one.fault, one.axes[0]) for one in placed if isinstance(one.fault, OverrideFault)]

    @property
    def relayed(self) -> list[str]:
        """The axes whose drive error must be carried to an emulator in another process."""
        axes = [(axis, self._rig.axes[axis]) for _, axis in self._faults if self._rig.realtime]
        return list(dict.fromkeys(name for name, axis in axes if axis.link and axis.role != "served"))

    def turn(self) -> None:
        """After the windows, and before the drives."""
        for step, writer in (("release", release_knob), ("hold", hold_knob)):
            for fault, axis in self._faults:
                values = {"setting": fault.setting, "rest": 0.0 if fault.knob == ERROR_OVERRIDE else math.nan}
                knob = {"knob": self._program.set(emulator_row(axis, fault.knob), values["rest"])}
                self._program.add(
                    fault_row(fault, step), writer, fault_row(fault, ""), knob, values, phases=Phase.RUNNING
                )
        for fault, axis in (pair for pair in self._faults if pair[0].knob == ERROR_OVERRIDE):
            reads = {"active": fault_row(fault, "active"), "events": f"{axis}.events.drive_fault"}
            reads["state"] = f"{axis}.state"
            label, expected = fault_row(fault, "excuse"), f"{axis}:events:drive_fault_"
            self._program.add(label, excuse_drive_fault, reads, expected, phases=Phase.RUNNING)

    def tally(self) -> None:
        """Once the tick's feedback has been decoded."""
        program = self._program
        for fault, axis in self._faults:
            own, reported = fault_row(fault, ""), fault.knob.removeprefix("reported_")
            age = f"{axis}.seen.{_AGES.get(reported, f'{reported}_age')}"
            if fault.knob == ERROR_OVERRIDE:
                age = program.set(emulator_row(axis, "error_age"), math.inf if axis in self.relayed else 0.0)
            reads = {"active": f"{own}active", "age": age}
            program.add(f"{own}tally", tally_knob, reads, own, phases=Phase.RUNNING)
            if reported == "torque":
                program.add(f"{own}current", forget_current, reads, f"{axis}.", phases=Phase.RUNNING)
