"""The actions of a run, each on record: those that its scenario, its faults, its brakes or a test ask for."""

import math
from collections.abc import Mapping

from twinrig.bench.actions import RunningAction, perform
from twinrig.bench.arming import Arming
from twinrig.bench.assembly.faults import choose_axis, fault_row
from twinrig.bench.assembly.run import Assembly
from twinrig.bench.brakes import Brakes
from twinrig.bench.pump import Task
from twinrig.bench.stage import Stage
from twinrig.evidence.writer import RunWriter
from twinrig.files.fault import RigFault
from twinrig.files.scenario import REARM
from twinrig.loop.layout import Phase
from twinrig.loop.procedure import Procedure, Refusal

ENDED = "the run ended first"


class Acting:
    def __init__(self, assembly: Assembly, stage: Stage, writer: RunWriter, armings: Mapping[str, Arming]) -> None:
        self._assembly, self._stage, self._writer, self._armings = assembly, stage, writer, armings
        self._machine, self._pump = stage.machine, stage.pump
        self._schedule = sorted(enumerate(assembly.scenario.keys.actions), key=lambda item: item[1].at)
        self._rig_faults = {fault.label: fault for fault in assembly.parts.faults if isinstance(fault, RigFault)}
        self._rig_faults_begun = dict.fromkeys(self._rig_faults, 0)
        axes = assembly.parts.axes
        brakes = {name: brake for name in assembly.parts.powered if (brake := axes[name].stop.brake)}
        self.brakes = Brakes(stage, brakes, lambda name: self._recorded(name, None, None, is_part_of_stop=True))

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
        return self._pump.add(self._recorded(name, rearmed, number), rearmed)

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

    def abort(self, reason: str) -> None:
        self._writer.event("aborted", reason=reason)
        self._machine.request_stop()

    def _deliver(self, fault: RigFault) -> Procedure[None]:
        yield from self._recorded(fault.action, None, None)
        self._machine.order_value(fault_row(fault, "applied"), self._pump[fault_row(fault, "applied")] + 1)

    def _recorded(
        self, name: str, rearmed: str | None, number: int | None, is_part_of_stop: bool = False
    ) -> Procedure[str]:
        if self._stage.has_reached(Phase.STOPPING) and not is_part_of_stop:
            raise Refusal(ENDED)  # a test's thread asked for it just too late
        began_s, outcome = self._machine.time_s, (False, ENDED)
        try:
            if rearmed:
                outcome = True, "" if (yield from self._armings[rearmed].rearm()) else "it was still armed"
                if rearmed in self.brakes.axes and self._stage.stop_row(f"{rearmed}:brake_engaged"):
                    yield from self.brakes.release(rearmed)
            else:
                outcome = yield from self._perform(name)
        except Refusal as refusal:
            outcome = False, str(refusal)
        finally:
            worked, output = outcome
            self._writer.event(
                "action",
                name=name,
                axis=rearmed,
                number=number,
                time_s=began_s,
                ended_s=self._machine.time_s,
                worked=worked,
                output=output,
            )
        if not worked:
            self.abort(f"the action {name} failed: {output}")
            raise Refusal(output)
        return output

    def _perform(self, name: str) -> Procedure[tuple[bool, str]]:
        rig = self._assembly.rig
        action = rig.keys.actions[name]

        def turn_knob(knob: str, value: float) -> None:
            for axis in [action.axis] if action.axis else rig.axes:
                self._stage.connections.turn_knob(axis, knob, value)

        real_part = None
        if self._stage.acts_for_real:
            real_part = RunningAction(action, rig.document.path.resolve().parent)
            self._stage.running_actions.append(real_part)
            if not rig.realtime:  # where a command takes no time
                real_part.wait()
        elif not action.emulate:
            raise Refusal("its real command needs --arm, and it has no `emulate`")
        return perform(action, real_part, turn_knob)
