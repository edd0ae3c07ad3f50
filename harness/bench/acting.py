"""Begins the actions that a run's scenario, its faults, its brakes or a test ask for."""

import math
from collections.abc import Mapping

from twinrig.bench.arming import Arming
from twinrig.bench.assembly.faults import choose_axis, fault_row
from twinrig.bench.assembly.run import Assembly
from twinrig.bench.brakes import Brakes
from twinrig.bench.performer import Performer
from twinrig.bench.pump import Task
from twinrig.bench.stage import Stage
from twinrig.evidence.writer import RunWriter
from twinrig.files.fault import RigFault
from twinrig.files.reason_codes import ReasonCode
from twinrig.files.scenario import REARM
from twinrig.loop.procedure import Procedure


class Acting:
    def __init__(self, assembly: Assembly, stage: Stage, writer: RunWriter, armings: Mapping[str, Arming]) -> None:
        self._assembly, self._stage, self._armings = assembly, stage, armings
        self._performer = Performer(assembly, stage, writer)
        self._machine, self._pump = stage.machine, stage.pump
        self._schedule = sorted(enumerate(assembly.scenario.keys.actions), key=lambda item: item[1].at)
        self._rig_faults = {fault.label: fault for fault in assembly.parts.faults if isinstance(fault, RigFault)}
        self._rig_faults_begun = dict.fromkeys(self._rig_faults, 0)
        axes = assembly.parts.axes
        brakes = {name: brake for name in assembly.parts.powered if (brake := axes[name].stop.brake)}
        self.brakes = Brakes(stage, brakes, self._performer.act_even_in_a_stop)

    @property
    def next_due_s(self) -> float:
        return self._schedule[0][1].at if self._schedule else math.inf

    @property
    def may_be_due_in_any_tick(self) -> bool:
        return bool(self._rig_faults or self.brakes.axes)

    def begin(self, name: str, axis: str | None = None, number: int | None = None) -> Task:
        """One of the rig's actions, or a re-arming. If it fails, so does the run."""
        parts = self._assembly.parts
        rearmed = choose_axis(axis, parts.modes.keys() - set(parts.left)) if name == REARM else None
        work = self._rearm(rearmed) if rearmed else None
        return self._pump.add(self._performer.act(name, number, rearmed, work), rearmed)

    def begin_scheduled(self, time_s: float) -> None:
        while self.next_due_s <= time_s:
            number, timed = self._schedule.pop(0)
            self.begin(timed.do, timed.axis, number)
            self._pump.poll()

    def begin_those_of_faults(self) -> None:
        for label, fault in self._rig_faults.items():
            if self._pump[fault_row(fault, "eligible")] > self._rig_faults_begun[label]:
                self._rig_faults_begun[label] += 1
                self._pump.add(self._deliver(fault))
                self._pump.poll()

    def abort(self, reason: str, code: ReasonCode) -> None:
        self._performer.abort(reason, code)

    def _deliver(self, fault: RigFault) -> Procedure[None]:
        yield from self._performer.act(fault.action)
        self._machine.order_value(fault_row(fault, "applied"), self._pump[fault_row(fault, "applied")] + 1)

    def _rearm(self, axis: str) -> Procedure[str]:
        was_needed = yield from self._armings[axis].rearm()
        if axis in self.brakes.axes and self._stage.stop_row(f"{axis}:brake_engaged"):
            yield from self.brakes.release(axis)
        return "" if was_needed else "it was still armed"
