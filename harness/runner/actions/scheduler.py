"""Begins the actions that a run's scenario, its faults, its brakes or a test ask for.

Carries out one action of a run, and puts it on record. If it fails, so does the run.
"""

import math
from collections.abc import Mapping

from twinrig.graph.build import RunGraph
from twinrig.graph.faults.wiring import choose_axis, fault_row
from twinrig.loop.layout import Phase
from twinrig.loop.procedure import DeviceError, Procedure
from twinrig.record.writer import RunWriter
from twinrig.runner.actions.brakes import Brakes
from twinrig.runner.actions.command import RunningAction, perform
from twinrig.runner.arming import ArmingSequence
from twinrig.runner.procedure_scheduler import Task
from twinrig.runner.resources import Stage
from twinrig.schema.scenario import REARM
from twinrig.sdk.fault import RigFault
from twinrig.util.reason_codes import ReasonCode

ENDED = "the run ended first"


class Performer:
    def __init__(self, graph: RunGraph, stage: Stage, writer: RunWriter) -> None:
        self._graph, self._stage, self._writer = graph, stage, writer

    def abort(self, reason: str, code: ReasonCode) -> None:
        self._writer.event("aborted", code=code, reason=reason)
        self._stage.instance.request_stop()

    def act(
        self, name: str, number: int | None = None, axis: str | None = None, work: Procedure[str] | None = None
    ) -> Procedure[str]:
        """Does the `work`, or else the rig's action of that name."""
        if self._stage.has_reached(Phase.STOPPING):
            raise DeviceError(ENDED)  # a test's thread asked for it just too late
        return (yield from self.act_even_in_a_stop(name, number, axis, work))

    def act_even_in_a_stop(
        self, name: str, number: int | None = None, axis: str | None = None, work: Procedure[str] | None = None
    ) -> Procedure[str]:
        instance = self._stage.instance
        began_s, outcome, real_part = instance.time_s, (False, ENDED), None
        try:
            real_part = None if work else self._begin_real_part(name)
            outcome = (True, (yield from work)) if work else (yield from self._perform(name, real_part))
        except DeviceError as refusal:
            outcome = False, str(refusal)
        finally:
            worked, output = outcome
            self._writer.event(
                "action",
                name=name,
                axis=axis,
                number=number,
                time_s=began_s,
                ended_s=instance.time_s,
                worked=worked,
                output=output,
            )
        if not worked:
            self.abort(f"the action {name} failed: {output}", ReasonCode.ACTION_FAILED)
            raise DeviceError(output)
        return real_part.output if real_part else output

    def _begin_real_part(self, name: str) -> RunningAction | None:
        rig = self._graph.rig
        action = rig.keys.actions[name]
        if not self._stage.runs_real_actions:
            if not action.emulate:
                raise DeviceError("its real command needs --arm, and it has no `emulate`")
            return None
        real_part = RunningAction(action, rig.document.path.resolve().parent)
        self._stage.running_actions.append(real_part)
        if not rig.realtime:  # where a command takes no time
            real_part.wait()
        return real_part

    def _perform(self, name: str, real_part: RunningAction | None) -> Procedure[tuple[bool, str]]:
        rig = self._graph.rig
        action = rig.keys.actions[name]

        def set_override(knob: str, value: float) -> None:
            for axis in [action.axis] if action.axis else rig.axes:
                self._stage.connections.set_override(axis, knob, value)

        return perform(action, real_part, set_override)


class Acting:
    def __init__(self, graph: RunGraph, stage: Stage, writer: RunWriter, armings: Mapping[str, ArmingSequence]) -> None:
        self._graph, self._stage, self._armings = graph, stage, armings
        self._performer = Performer(graph, stage, writer)
        self._instance, self._scheduler = stage.instance, stage.scheduler
        self._schedule = sorted(enumerate(graph.scenario.keys.actions), key=lambda item: item[1].at)
        self._rig_faults = {fault.label: fault for fault in graph.parts.faults if isinstance(fault, RigFault)}
        self._rig_faults_begun = dict.fromkeys(self._rig_faults, 0)
        axes = graph.parts.axes
        brakes = {name: brake for name in graph.parts.powered if (brake := axes[name].stop.brake)}
        self.brakes = Brakes(stage, brakes, self._performer.act_even_in_a_stop)

    @property
    def next_due_s(self) -> float:
        return self._schedule[0][1].at if self._schedule else math.inf

    @property
    def may_be_due_in_any_tick(self) -> bool:
        return bool(self._rig_faults or self.brakes.axes)

    def begin(self, name: str, axis: str | None = None, number: int | None = None) -> Task:
        """One of the rig's actions, or a re-arming. If it fails, so does the run."""
        parts = self._graph.parts
        rearmed = choose_axis(axis, parts.modes.keys() - set(parts.external_axes)) if name == REARM else None
        work = self._rearm(rearmed) if rearmed else None
        return self._scheduler.add(self._performer.act(name, number, rearmed, work), rearmed)

    def begin_scheduled(self, time_s: float) -> None:
        while self.next_due_s <= time_s:
            number, timed = self._schedule.pop(0)
            self.begin(timed.do, timed.axis, number)
            self._scheduler.poll()

    def begin_those_of_faults(self) -> None:
        for label, fault in self._rig_faults.items():
            if self._scheduler[fault_row(fault, "eligible")] > self._rig_faults_begun[label]:
                self._rig_faults_begun[label] += 1
                self._scheduler.add(self._deliver(fault))
                self._scheduler.poll()

    def abort(self, reason: str, code: ReasonCode) -> None:
        self._performer.abort(reason, code)

    def _deliver(self, fault: RigFault) -> Procedure[None]:
        yield from self._performer.act(fault.action)
        self._instance.request_value(fault_row(fault, "applied"), self._scheduler[fault_row(fault, "applied")] + 1)

    def _rearm(self, axis: str) -> Procedure[str]:
        was_needed = yield from self._armings[axis].rearm()
        if axis in self.brakes.axes and self._stage.stop_row(f"{axis}:brake_engaged"):
            yield from self.brakes.release(axis)
        return "" if was_needed else "it was still armed"
