"""The end of a run, after the tick: the last resort, the lock-out of the rig, and the closing of the record.

The supervisor process does this. If it has died, the engine process does it instead, from a pickled copy.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from twinrig.config.units import show
from twinrig.graph.axis.stop_sequence import BrakingAbort, StopOutcome
from twinrig.graph.faults.wiring import FaultRows, fault_row
from twinrig.graph.pipeline import GraphIndex
from twinrig.loop.instance import CompiledProgram, Instance
from twinrig.loop.io.stream import COUNTERS, Port
from twinrig.record.events import (
    ActionDone,
    EmulatorTiming,
    FaultCounts,
    FaultLevel,
    LinkCounters,
    MemberCounts,
    RunAborted,
    RunClosed,
    StopResult,
    StreamCounts,
)
from twinrig.record.writer import RunWriter
from twinrig.runner.actions.command import ActionOutcome, RunningAction
from twinrig.runner.authority_service import AuthorityService
from twinrig.runner.executors.standby import AxisStop, engage_when_held, stops_of
from twinrig.runner.messages import STOP_OUTCOMES, code_of_trip, describe_abandoned, describe_trip
from twinrig.runner.results import finish_run
from twinrig.runner.rig_lock import UnconfirmedStops
from twinrig.schema.rig import Rig
from twinrig.sdk.driver import Driver
from twinrig.sdk.fault import FAULT_COUNTERS, Fault
from twinrig.util.reason_codes import ReasonCode


class Shutdown:
    def __init__(
        self,
        rig: Rig,
        parts: GraphIndex,
        compiled: CompiledProgram,
        run_path: Path,
        unconfirmed_stops: UnconfirmedStops,
        runs_real_actions: bool,
    ) -> None:
        self._parts, self._compiled, self._run_path = parts, compiled, run_path
        self._unconfirmed_stops, self._rig_folder = unconfirmed_stops, rig.document.path.resolve().parent
        self._actions = {name: rig.keys.actions[name] for name in rig.safety_actions} if runs_real_actions else {}
        self._last_resort = rig.keys.last_resort if runs_real_actions else None

    def close(
        self,
        instance: Instance,
        writer: RunWriter,
        stops: Mapping[str, AxisStop],
        is_lease_lost: bool = False,
        emulator_timing: EmulatorTiming | None = None,
    ) -> None:
        """Act on the result of the stop, and close the record."""
        reason, code = describe_trip(instance, self._parts), code_of_trip(instance)
        # The engine cannot tell a lost lease's stop flag from an operator's.
        if reason and not (is_lease_lost and code == ReasonCode.OPERATOR_STOP):
            writer.add_event(RunAborted(code=code, reason=reason, is_first_cause=True))
        for name, stop in stops.items():
            _record_stop(writer, name, self._parts.axes[name], stop)
        if unconfirmed := {name: stop for name, stop in stops.items() if not stop.is_safe}:
            self._use_last_resort(instance, writer, unconfirmed)
        for name in stops.keys() - unconfirmed.keys():
            self._unconfirmed_stops.clear(name)
        closed = RunClosed(
            stops={name: _result_of(stop) for name, stop in stops.items() if stop.outcome != StopOutcome.NOT_NEEDED},
            faults={
                fault.label: _counts_of(fault, self._parts.fault_members[fault.label], instance)
                for fault in self._parts.faults
            },
            links=self._link_counters(instance),
            lost=StreamCounts(rows=instance.rows.lost, frames=instance.frames.lost, samples=instance.samples.lost),
            emulator_timing=emulator_timing,
            queue_overflow=instance.queue_overflow,
            blocked_frames=self._blocked_frames(instance),
        )
        writer.close(closed)

    def close_orphaned_run(self, descriptor: int, await_tick: Callable[[], None]) -> None:
        """Finish the run in the engine process, whose tick is already stopping the axes."""
        instance, writer, parts = Instance(self._compiled, descriptor), RunWriter.resume(self._run_path), self._parts
        for axis in parts.armed_axes:
            brake, rows = parts.axes[axis].stop.brake, parts.rows[axis]
            if brake and self._actions and instance[rows.engaged] and not instance[rows.brake_engaged]:
                outcome = engage_when_held(instance, axis, self._actions[brake.engage], self._rig_folder)
                _record_action(writer, brake.engage, instance, outcome)
        await_tick()
        if reduction := writer.record().plan.reduction:  # the open segment is lost, but its end is still in the ring
            ring = instance.rows.header
            first = max(ring.read - reduction.around_ticks, ring.written - ring.capacity, 0)
            writer.append(instance.rows.since(first), instance.frames.unread())
            writer.append_samples(instance.samples.unread())
        else:
            writer.append(instance.rows.since(writer.rows_written), instance.frames.since(writer.frames_written))
            writer.append_samples(instance.samples.since(writer.samples_written))
        reason = "the supervisor died before it had closed the run"
        writer.add_event(RunAborted(code=ReasonCode.PROCESS_LOST, reason=reason, unless_explained=True))
        self.close(instance, writer, stops_of(instance, parts.armed_axes))
        if parts.grant:
            AuthorityService.take_over(parts.grant, writer, self._rig_folder).close(instance)
        finish_run(writer, under_authority=bool(parts.grant))

    def _use_last_resort(self, instance: Instance, writer: RunWriter, unconfirmed: Mapping[str, AxisStop]) -> None:
        name = self._last_resort
        action = RunningAction(self._actions[name], self._rig_folder) if name else None  # a print can block for ever
        for axis, stop in unconfirmed.items():
            with contextlib.suppress(OSError):  # the terminal may be gone
                warning = f"twinrig: STOP NOT CONFIRMED, {axis} MAY BE RUNNING: {STOP_OUTCOMES[stop.outcome]}"
                print(warning, file=sys.stderr)
        if name and action:
            _record_action(writer, name, instance, action.wait())

    def _blocked_frames(self, instance: Instance) -> dict[str, dict[str, int]]:
        blocked: dict[str, dict[str, int]] = {}
        for name in (name for name in self._parts.external_axes if self._parts.axes[name].role == "gateway"):
            for hazard, row in self._parts.rows[name].blocked_frames.items():
                if count := int(instance[row]):
                    blocked.setdefault(name, {})[hazard.name.lower()] = count
        return blocked

    def _link_counters(self, instance: Instance) -> dict[str, LinkCounters]:
        ports = {
            name: instance.view(link.port, Port)
            for name, link in self._parts.links.items()
            if link.port and not link.is_optional
        }
        return {
            name: LinkCounters(**{one: getattr(port, one) for one in COUNTERS}, backlog_s=port.backlog_ns / 1e9)
            for name, port in ports.items()
        }


def _record_action(writer: RunWriter, name: str, instance: Instance, outcome: ActionOutcome) -> None:
    writer.add_event(ActionDone(name=name, time_s=instance.time_s, succeeded=outcome.succeeded, output=outcome.output))


def _result_of(stop: AxisStop) -> StopResult:
    result = StopResult(confirmed=stop.is_safe, found=STOP_OUTCOMES[stop.outcome], took_s=stop.took_s)
    if stop.abandoned:
        result.braking_abandoned = stop.abandoned.name.lower()
    return result


def _member_counts(fault: Fault, axis: str, instance: Instance) -> MemberCounts:
    rows = FaultRows(fault).member(axis)
    counts = MemberCounts(eligible=int(instance[rows.row("eligible")]), applied=int(instance[rows.row("applied")]))
    if fault.is_limit:
        counts.bound_s = instance[rows.row("bound_s")]
    return counts


def _counts_of(fault: Fault, members: Sequence[str], instance: Instance) -> FaultCounts:
    counters = {name: instance[fault_row(fault, name)] for name in FAULT_COUNTERS}
    counts = FaultCounts(eligible=int(counters["eligible"]), applied=int(counters["applied"]))
    if fault.is_limit:
        counts.bound_s = counters["bound_s"]
    if members:
        counts.members = {axis: _member_counts(fault, axis, instance) for axis in members}
    if counts.eligible and (level := fault.injected_level(counters, instance.period_s)):
        counts.level = FaultLevel(
            requested=level.requested, injected=level.injected, unit=level.unit, tolerance=level.tolerance
        )
    return counts


def _record_stop(writer: RunWriter, name: str, axis: Driver, stop: AxisStop) -> None:
    for code, reason in _problems_of(name, axis, stop):
        writer.add_abort(code, reason)
    if stop.abandoned:
        writer.add_note(describe_abandoned(name, stop.abandoned))
    if stop.outcome == StopOutcome.CONFIRMED and axis.min_measured_speed:
        speed = axis.limits.show(axis.min_measured_speed, "rad/s")
        writer.add_note(f"{name} is idle, but its sensorless drive cannot measure speeds below {speed}")


def _problems_of(name: str, axis: Driver, stop: AxisStop) -> Iterator[tuple[ReasonCode, str]]:
    if stop.dropped:
        yield ReasonCode.LOAD_DROPPED, f"{name} lost power before it was parked or braked, so its load may have fallen"
    if axis.stop.brake and stop.sank_rad > axis.stop.brake.tolerance:
        moved = f"the load of {name} moved by {axis.limits.show(stop.sank_rad, 'rad')} while the drive held it"
        yield ReasonCode.LOAD_DROPPED, f"{moved}. Stiffen the drive's position loop, or raise stop.brake.tolerance"
    if stop.abandoned == BrakingAbort.OVERSPEED:
        limit = axis.limits.show(axis.limits.velocity, "rad/s")
        yield ReasonCode.AXIS_TRIPPED, f"{name} exceeded its limit of {limit} while it was damped. Raise stop.kd"
    may_coast = not axis.stop.has_load and math.isinf(axis.limits.position[0])
    fix = "fit a brake resistor" + (" or set `stop.method: coast`" if may_coast else "")
    if stop.faulted:
        faulted = f"{name} faulted while it was being stopped: {axis.describe_error(stop.fault_code)}"
        yield ReasonCode.FAULT_DURING_STOP, f"{faulted}. If its supply cannot absorb the braking energy, {fix}"
    if stop.peak_voltage_v > (limit_v := axis.limits.bus_voltage[1]):
        peak = f"the stop raised the bus voltage of {name} to {show(stop.peak_voltage_v, 'V')}"
        advice = f"To absorb the braking energy, {fix}"
        yield ReasonCode.AXIS_TRIPPED, f"{peak}, beyond the rig's limit of {show(limit_v, 'V')}. {advice}"
