"""The end of a run, after the tick: the last resort, the dirty marks, and the facts that only the machine knows.

The supervisor does this. If it has died, the engine does it instead, from a pickled copy.
"""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinrig.config.units import show
from twinrig.graph.axis.stop_sequence import StopOutcome
from twinrig.graph.external.blocks import HAZARDS
from twinrig.graph.faults.wiring import fault_row
from twinrig.graph.pipeline import GraphIndex
from twinrig.loop.instance import CompiledProgram, Instance
from twinrig.loop.io.stream import COUNTERS, Port
from twinrig.record.writer import RunWriter
from twinrig.runner.actions.command import RunningAction
from twinrig.runner.authority_service import AuthorityService
from twinrig.runner.executors.standby import AxisStop, engage_when_held, stops_of
from twinrig.runner.ledger_entries import enter_end
from twinrig.runner.messages import STOP_OUTCOMES, code_of_trip, describe_abandoned, describe_trip
from twinrig.runner.rig_lock import UnconfirmedStops
from twinrig.schema.action import Action
from twinrig.sdk.driver import Driver
from twinrig.sdk.fault import FAULT_COUNTERS
from twinrig.util.reason_codes import ReasonCode


@dataclass(frozen=True)
class Closing:
    compiled: CompiledProgram
    parts: GraphIndex
    run_path: Path
    marks: UnconfirmedStops
    last_resort: tuple[str, Action] | None
    engage_brakes: dict[str, tuple[str, Action]]  # by axis
    rig_folder: Path

    def close(
        self, instance: Instance, writer: RunWriter, stops: dict[str, AxisStop], lost_place: bool = False, **facts: Any
    ) -> None:
        words, code = describe_trip(instance, self.parts), code_of_trip(instance)
        # The engine cannot tell a lost place's stop flag from an operator's.
        if words and not (lost_place and code == ReasonCode.OPERATOR_STOP):
            writer.event("aborted", code=code, reason=words, first=True)
        for name, stop in stops.items():
            for code, reason in _failures_of_stop(name, self.parts.axes[name], stop):
                writer.event("aborted", code=code, reason=reason)
            if stop.abandoned:
                writer.event("note", text=describe_abandoned(name, stop.abandoned))
            if stop.outcome == StopOutcome.CONFIRMED and (least := self.parts.axes[name].min_measured_speed):
                note = f"{name} is idle, but its sensorless drive cannot tell rest from {show(least, 'rad/s')}"
                writer.event("note", text=note)
        unsafe = [name for name, stop in stops.items() if not stop.is_safe]
        resort = self.last_resort if unsafe else None
        resorting = resort and (resort[0], RunningAction(resort[1], self.rig_folder))  # a print can block for ever
        for name in unsafe:
            with contextlib.suppress(OSError):  # the terminal may be what went away
                print(
                    f"twinrig: STOP NOT CONFIRMED, {name} MAY BE RUNNING: {STOP_OUTCOMES[stops[name].outcome]}",
                    file=sys.stderr,
                )
        if resorting:
            self._note_action(instance, writer, resorting[0], resorting[1].wait())
        for name in stops.keys() - set(unsafe):
            self.marks.clear(name)
        needed = {name: stop for name, stop in stops.items() if stop.outcome != StopOutcome.NOT_NEEDED}
        stopped = {
            name: {"confirmed": stop.is_safe, "found": STOP_OUTCOMES[stop.outcome], "took_s": stop.took_s}
            | ({"braking_abandoned": stop.abandoned.name.lower()} if stop.abandoned else {})
            for name, stop in needed.items()
        }
        lost = {"rows": instance.rows.lost, "frames": instance.frames.lost, "samples": instance.samples.lost}
        facts |= {"queue_overflow": instance.queue_overflow, "blocked_frames": self._blocked_frames(instance)}
        writer.close(stops=stopped, faults=self._doses(instance), links=self._counters(instance), lost=lost, **facts)

    def close_orphaned_run(self, descriptor: int, await_tick: Callable[[], None]) -> None:
        instance, writer = Instance(self.compiled, descriptor), RunWriter.resume(self.run_path)
        for axis, (name, action) in self.engage_brakes.items():
            if instance[f"{axis}:engaged"] and not instance[f"{axis}:brake_engaged"]:
                self._note_action(instance, writer, name, engage_when_held(instance, axis, action, self.rig_folder))
        await_tick()
        writer.append(instance.rows.since(writer.rows_written), instance.frames.since(writer.frames_written))
        writer.append_samples(instance.samples.since(writer.samples_written))
        reason = "the supervisor died before it had closed the run"
        writer.event("aborted", code=ReasonCode.PROCESS_LOST, reason=reason, unless_explained=True)
        self.close(instance, writer, stops_of(instance, self.parts.powered))
        if terms := self.parts.grant:
            AuthorityService.take_over(terms, writer, self.rig_folder).close(instance)
        enter_end(writer, under_authority=bool(terms))

    def _note_action(self, instance: Instance, writer: RunWriter, name: str, result: tuple[bool, str]) -> None:
        worked, output = result
        writer.event("action", name=name, time_s=instance.time_s, worked=worked, output=output)

    def _doses(self, instance: Instance) -> dict[str, dict[str, Any]]:
        doses = {}
        for fault in self.parts.faults:
            tally = {total: instance[fault_row(fault, total)] for total in FAULT_COUNTERS}
            dose = fault.dose(tally, instance.period_s) if tally["eligible"] else None
            doses[fault.label] = {
                "eligible": int(tally["eligible"]),
                "applied": int(tally["applied"]),
                **({"bound_s": tally["bound_s"]} if fault.is_limit else {}),
                **({"dose": dataclasses.asdict(dose)} if dose else {}),
            }
        return doses

    def _blocked_frames(self, instance: Instance) -> dict[str, dict[str, int]]:
        blocked: dict[str, dict[str, int]] = {}
        for name in (name for name in self.parts.external_axes if self.parts.axes[name].role == "gateway"):
            for hazard in (hazard for hazard in HAZARDS if instance[f"{name}:blocked.{hazard}"]):
                blocked.setdefault(name, {})[hazard] = int(instance[f"{name}:blocked.{hazard}"])
        return blocked

    def _counters(self, instance: Instance) -> dict[str, dict[str, float]]:
        ports = {name: instance.array(link.port, Port.dtype) for name, link in self.parts.links.items() if link.port}
        return {
            name: {counter: int(port[counter]) for counter in COUNTERS} | {"backlog_s": int(port["backlog_ns"]) / 1e9}
            for name, port in ports.items()
        }


def _failures_of_stop(name: str, axis: Driver, stop: AxisStop) -> Iterator[tuple[ReasonCode, str]]:
    if stop.dropped:
        yield ReasonCode.LOAD_DROPPED, f"{name} lost its power before it was parked or braked: its load may have fallen"
    if axis.stop.brake and stop.sank_rad > axis.stop.brake.tolerance:
        moved = f"the load of {name} moved by {show(stop.sank_rad, 'rad')} while the drive held it"
        yield ReasonCode.LOAD_DROPPED, f"{moved}. Stiffen the drive's position loop, or raise stop.brake.tolerance"
    may_coast = not axis.stop.has_load and math.isinf(axis.limits.position[0])
    fix = "fit a brake resistor" + " or set `stop.method: coast`" * may_coast
    if stop.faulted:
        faulted = f"{name} faulted while it was being stopped: {axis.describe_error(stop.fault_code)}"
        yield ReasonCode.FAULT_DURING_STOP, f"{faulted}. If its supply cannot take the braking energy, {fix}"
    if stop.peak_voltage_v > (limit_v := axis.limits.bus_voltage[1]):
        rose = f"the stop raised the bus voltage of {name} to {show(stop.peak_voltage_v, 'V')}"
        yield (
            ReasonCode.AXIS_TRIPPED,
            f"{rose}, beyond the rig's limit of {show(limit_v, 'V')}. To take that energy, {fix}",
        )
