"""Carries out one action of a run, and puts it on record. If it fails, so does the run."""

from twinrig.bench.actions import RunningAction, perform
from twinrig.bench.assembly.run import Assembly
from twinrig.bench.stage import Stage
from twinrig.evidence.writer import RunWriter
from twinrig.files.reason_codes import ReasonCode
from twinrig.loop.layout import Phase
from twinrig.loop.procedure import Procedure, Refusal

ENDED = "the run ended first"


class Performer:
    def __init__(self, assembly: Assembly, stage: Stage, writer: RunWriter) -> None:
        self._assembly, self._stage, self._writer = assembly, stage, writer

    def abort(self, reason: str, code: ReasonCode) -> None:
        self._writer.event("aborted", code=code, reason=reason)
        self._stage.machine.request_stop()

    def act(
        self, name: str, number: int | None = None, axis: str | None = None, work: Procedure[str] | None = None
    ) -> Procedure[str]:
        """Does the `work`, or else the rig's action of that name."""
        if self._stage.has_reached(Phase.STOPPING):
            raise Refusal(ENDED)  # a test's thread asked for it just too late
        return (yield from self.act_even_in_a_stop(name, number, axis, work))

    def act_even_in_a_stop(
        self, name: str, number: int | None = None, axis: str | None = None, work: Procedure[str] | None = None
    ) -> Procedure[str]:
        machine = self._stage.machine
        began_s, outcome, real_part = machine.time_s, (False, ENDED), None
        try:
            real_part = None if work else self._begin_real_part(name)
            outcome = (True, (yield from work)) if work else (yield from self._perform(name, real_part))
        except Refusal as refusal:
            outcome = False, str(refusal)
        finally:
            worked, output = outcome
            self._writer.event(
                "action",
                name=name,
                axis=axis,
                number=number,
                time_s=began_s,
                ended_s=machine.time_s,
                worked=worked,
                output=output,
            )
        if not worked:
            self.abort(f"the action {name} failed: {output}", ReasonCode.ACTION_FAILED)
            raise Refusal(output)
        return real_part.output if real_part else output

    def _begin_real_part(self, name: str) -> RunningAction | None:
        rig = self._assembly.rig
        action = rig.keys.actions[name]
        if not self._stage.acts_for_real:
            if not action.emulate:
                raise Refusal("its real command needs --arm, and it has no `emulate`")
            return None
        real_part = RunningAction(action, rig.document.path.resolve().parent)
        self._stage.running_actions.append(real_part)
        if not rig.realtime:  # where a command takes no time
            real_part.wait()
        return real_part

    def _perform(self, name: str, real_part: RunningAction | None) -> Procedure[tuple[bool, str]]:
        rig = self._assembly.rig
        action = rig.keys.actions[name]

        def turn_knob(knob: str, value: float) -> None:
            for axis in [action.axis] if action.axis else rig.axes:
                self._stage.connections.turn_knob(axis, knob, value)

        return perform(action, real_part, turn_knob)
