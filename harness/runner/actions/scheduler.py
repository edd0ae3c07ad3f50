"""Starts the actions that a scenario, its faults, its brakes or a test ask for. A failed action aborts the run."""

import math
from collections.abc import Mapping

from twinrig.graph.build import RunGraph
from twinrig.graph.faults.wiring import choose_axis, fault_row
from twinrig.loop.layout import Phase
from twinrig.loop.procedure import DeviceError, Procedure
from twinrig.record.events import ActionDone
from twinrig.record.writer import RunWriter
from twinrig.runner.actions.brakes import Brakes
from twinrig.runner.actions.command import ActionOutcome, RunningAction, perform
from twinrig.runner.arming import ArmingSequence
from twinrig.runner.executors.base import Executor
from twinrig.runner.messages import RUN_ENDED_FIRST
from twinrig.runner.options import Options
from twinrig.runner.procedure_scheduler import Task
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import REARM
from twinrig.sdk.fault import RigFault
from twinrig.util.reason_codes import ReasonCode


class ActionScheduler:
    def __init__(
        self,
        graph: RunGraph,
        options: Options,
        writer: RunWriter,
        executor: Executor,
        armings: Mapping[str, ArmingSequence],
    ) -> None:
        self._parts = graph.parts
        self._executor, self._procedures, self._armings = executor, executor.procedures, armings
        self._runner = _ActionRunner(graph.rig, options.runs_real_actions(graph.rig), writer, executor)
        self._schedule = sorted(enumerate(graph.scenario.keys.actions), key=lambda item: item[1].at)
        self._faults = [fault for fault in graph.parts.faults if isinstance(fault, RigFault)]
        self._fault_starts = {fault.label: 0 for fault in self._faults}
        self.brakes = Brakes(executor, graph.parts, self._runner.run)

    @property
    def next_due_s(self) -> float:
        return self._schedule[0][1].at if self._schedule else math.inf

    @property
    def needs_every_tick(self) -> bool:
        """Whether a fault or a brake may ask for an action in any tick."""
        return bool(self._faults or self.brakes.axes)

    def start(self, name: str, axis: str | None = None, number: int | None = None) -> Task[str]:
        """Start one of the rig's actions, or `rearm`. `number` is its position in the scenario's list."""
        driven = self._parts.modes.keys() - set(self._parts.external_axes)
        rearmed = choose_axis(axis, driven) if name == REARM else None
        return self._procedures.add(self._run_unless_stopping(name, number, rearmed), rearmed)

    def start_scheduled(self, time_s: float) -> None:
        while self.next_due_s <= time_s:
            number, timed = self._schedule.pop(0)
            self.start(timed.do, timed.axis, number)
            self._procedures.poll()

    def start_for_faults(self) -> None:
        """Start the action of each fault whose window has opened again."""
        for fault in self._faults:
            if self._procedures[fault_row(fault, "eligible")] > self._fault_starts[fault.label]:
                self._fault_starts[fault.label] += 1
                self._procedures.add(self._inject(fault))
                self._procedures.poll()

    def _inject(self, fault: RigFault) -> Procedure[None]:
        yield from self._run_unless_stopping(fault.action)
        applied = fault_row(fault, "applied")
        self._executor.instance.request_value(applied, self._procedures[applied] + 1)

    def _run_unless_stopping(self, name: str, number: int | None = None, rearmed: str | None = None) -> Procedure[str]:
        if self._executor.has_reached(Phase.STOPPING):  # a test's thread asked for it just too late
            raise DeviceError(RUN_ENDED_FIRST)
        return (yield from self._runner.run(name, number, rearmed, self._rearm(rearmed) if rearmed else None))

    def _rearm(self, axis: str) -> Procedure[str]:
        was_disarmed = yield from self._armings[axis].rearm()
        if axis in self.brakes.axes and self._executor.read_stop_row(self._parts.rows[axis].brake_engaged):
            yield from self.brakes.release(axis)
        return "" if was_disarmed else "it was still armed"


class _ActionRunner:
    """Runs one action, and records it."""

    def __init__(self, rig: Rig, runs_real_actions: bool, writer: RunWriter, executor: Executor) -> None:
        self._rig, self._runs_real_actions, self._writer, self._executor = rig, runs_real_actions, writer, executor

    def run(
        self, name: str, number: int | None = None, axis: str | None = None, instead: Procedure[str] | None = None
    ) -> Procedure[str]:
        """Run the rig's action of that name, or the procedure `instead`. Returns all that it printed."""
        instance = self._executor.instance
        started_s, outcome, command = instance.time_s, ActionOutcome(False, RUN_ENDED_FIRST), None
        try:
            if instead:
                outcome = ActionOutcome(True, (yield from instead))
            else:
                command = self._start_command(name)
                outcome = yield from self._perform(name, command)
        except DeviceError as error:
            outcome = ActionOutcome(False, str(error))
        finally:  # also if the stop cancels it
            done = ActionDone(
                name=name, axis=axis, number=number, time_s=started_s, ended_s=instance.time_s, **outcome._asdict()
            )
            self._writer.add_event(done)
        if not outcome.succeeded:
            self._writer.add_abort(ReasonCode.ACTION_FAILED, f"the action {name} failed: {outcome.output}")
            instance.request_stop()
            raise DeviceError(outcome.output)
        return command.output if command else outcome.output

    def _start_command(self, name: str) -> RunningAction | None:
        """Start the action's real command or SCPI lines, unless this run only emulates actions."""
        action = self._rig.keys.actions[name]
        if not self._runs_real_actions:
            if not action.emulate:
                raise DeviceError("its real command needs --arm, and it has no `emulate`")
            return None
        command = RunningAction(action, self._rig.document.path.resolve().parent)
        self._executor.running_actions.append(command)
        if not self._rig.realtime:  # in virtual time a command takes no time
            command.wait()
        return command

    def _perform(self, name: str, command: RunningAction | None) -> Procedure[ActionOutcome]:
        action = self._rig.keys.actions[name]

        def set_override(override: str, value: float) -> None:
            for axis in [action.axis] if action.axis else self._rig.axes:
                self._executor.ports.set_override(axis, override, value)

        return perform(action, command, set_override)
