"""Wires a scenario's effects: each is read back before the policy, and begun after it.

Effect readback. An action begins after the policy has run, and is read back before it runs again.

idle ──`when` becomes true──► pending ──postcondition──► confirmed
                               ▲   ├────contradiction──► contradicted
                               │   └────deadline───────► unknown
                               └──────retries are left─────┘
"""

from collections.abc import Mapping, Sequence
from typing import Any

from twinrig.config.document import suggest
from twinrig.config.expressions import Expression, names_in
from twinrig.graph.authority.conditions import ZERO, Conditions
from twinrig.graph.authority.wiring import raised_row, wire_stop
from twinrig.graph.axis.wiring import AxisWiring
from twinrig.graph.control.components import BoundComponent
from twinrig.loop.axis import Mode
from twinrig.loop.block import block
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase
from twinrig.loop.program import Program, prefixed
from twinrig.schema.authority import Effect, Outcome, effect_row
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario
from twinrig.util.errors import ConfigError

SIGNALS = ("number", "attempt", "pending", "outcome", "retry")
_EPSILON_S = 1e-10


@block(reads=["when"], writes=["number", "attempt", "pending", "began_s"], state=["held"])
def begin_action(inputs: Struct, action: Struct, _p: Record, state: Struct, clock: Clock) -> None:
    """One that is commanded again while it is pending is the same action."""
    holds = inputs.when == 1.0
    if holds and not state.held and not action.pending:
        action.number += 1
        action.attempt, action.pending, action.began_s = 1.0, 1.0, clock.time_s
    state.held = holds


@block(
    reads=["postcondition", "postcondition_age", "contradiction", "contradiction_age"],
    writes=["attempt", "pending", "began_s", "outcome", "retry", "retrying", "unknown_outcome"],
    parameters=["within", "retries"],
)
def read_back(sensor: Struct, action: Struct, effect: Struct, _s: Record, clock: Clock) -> None:
    action.outcome, action.retry = Outcome.NONE, 0.0
    if not action.pending:
        return
    elapsed_s = clock.time_s - action.began_s
    newer_s = elapsed_s - 0.5 * clock.dt_s  # a sample from before the attempt says nothing about it
    is_in_time = elapsed_s < effect.within + clock.dt_s - _EPSILON_S  # which it is not after missed ticks
    if sensor.contradiction == 1.0 and sensor.contradiction_age < newer_s:
        action.outcome = Outcome.CONTRADICTED
    elif sensor.postcondition == 1.0 and sensor.postcondition_age < newer_s and is_in_time:
        action.outcome = Outcome.CONFIRMED
    elif elapsed_s >= effect.within - _EPSILON_S:
        action.outcome, action.unknown_outcome = Outcome.UNKNOWN, 1.0
    else:
        return
    action.retry = action.outcome == Outcome.UNKNOWN and action.attempt <= effect.retries
    action.pending = action.retrying = action.retry
    action.attempt += action.retry
    action.began_s = clock.time_s


class EffectWiring:
    def __init__(self, program: Program, rig: Rig, scenario: Scenario, formulas: Conditions) -> None:
        self._program, self._rig, self._scenario, self._formulas = program, rig, scenario, formulas
        self._effects = list(enumerate(scenario.keys.effects))
        self.planned: list[dict[str, Any]] = []

    def read_back(self, modes: Mapping[str, Mode], parts: Sequence[BoundComponent]) -> None:
        program, heeded = self._program, [part for part in parts if part.key != "shadow"]
        for index, effect in self._effects:
            with self._scenario.document.locating("effects", index):
                _check_retry(effect, modes, {signal for part in heeded for signal in part.inputs.values()})
            own = effect_row(effect.name, "")
            for name in SIGNALS:
                program.signal(own + name, "")
            postcondition = self._reading(index, "postcondition", self._scenario.postcondition_of(effect))
            reads = dict.fromkeys(read_back.reads, ZERO)
            if effect.contradiction:
                self._reading(index, "contradiction", effect.contradiction)
            for key in ("postcondition", "contradiction") if effect.contradiction else ("postcondition",):
                reads |= {key: own + key, f"{key}_age": f"{own}{key}:age"}
            writes = prefixed(own, read_back.writes) | {"unknown_outcome": raised_row("unknown_outcome")}
            rules = {"within": effect.within, "retries": effect.retries}
            program.add(f"{own}read_back", read_back, reads, writes, rules, phases=Phase.RUNNING)
            self.planned.append(
                effect.model_dump(exclude={"within"})
                | {"postcondition": postcondition.text, "deadline_s": effect.within}
                | {"signals": list(postcondition.signals), "sensor": self._sensors_of(postcondition)}
            )

    def retry(self, axis: AxisWiring, mode: Mode) -> None:
        """On the command's way to the faults, so that it is lost as any other would be."""
        for index, effect in self._effects:
            if effect.stops == axis.name and effect.retries:
                own = effect_row(effect.name, "")
                with self._scenario.document.locating("effects", index, "stops"):
                    wire_stop(
                        self._program,
                        self._rig,
                        self._scenario,
                        axis,
                        mode,
                        label=f"{own}stop",
                        last=axis.row("asked."),
                        writes=axis.row("asked."),
                        takes_over=f"{own}retry",
                        gate=f"{own}retrying",
                    )

    def begin(self) -> None:
        for index, effect in self._effects:
            own = effect_row(effect.name, "")
            with self._scenario.document.locating("effects", index, "when"):
                self._formulas.condition(effect.when, f"{own}when")
            self._program.add(f"{own}begin", begin_action, own, own, phases=Phase.RUNNING)

    def _reading(self, index: int, key: str, text: str) -> Expression:
        effect = self._scenario.keys.effects[index]
        with self._scenario.document.locating("effects", index, key):
            for name in sorted(name for name in names_in(text) if "." in name or name == "time"):
                owner, _, field = name.partition(".")
                if (owner not in self._rig.members and owner != "world") or "." in field or field == "clamped":
                    raise ConfigError(
                        f"names {name}, which is not readback. An outcome is read from an axis, a sensor or the "
                        "world, as in wheel.velocity."
                    )
            condition = self._formulas.condition(text, effect_row(effect.name, key))
            if not self._formulas.is_measured(condition):
                raise ConfigError("names nothing that is measured. Name readback, such as wheel.velocity.")
            return condition

    def _sensors_of(self, condition: Expression) -> str:
        owners = [name.partition(".")[0] for name in condition.signals]
        truths = {name: axis.truth for name, axis in self._rig.axes.items() if axis.truth}
        return ", ".join(dict.fromkeys(truths.get(owner, owner) for owner in owners))


def _check_retry(effect: Effect, modes: Mapping[str, Mode], read: set[str]) -> None:
    if effect.stops is not None and effect.stops not in modes:
        raise ConfigError(
            f"is {effect.stops}, which the scenario does not drive. {suggest(effect.stops, modes)}", "stops"
        )
    if effect.retries and not effect.stops and (retry := effect_row(effect.name, "retry")) not in read:
        raise ConfigError(
            f"is given, but nothing would act on a retry. Add `stops: AXIS`, or connect {retry}.", "retries"
        )
