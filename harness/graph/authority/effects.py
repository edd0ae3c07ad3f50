"""Verification of a scenario's effects. An action begins after the policy runs, and is checked before it runs again.

idle ──`when` becomes true──► pending ──postcondition──► confirmed
                               ▲   ├────contradiction──► contradicted
                               │   └────deadline───────► unknown
                               └──────retries are left─────┘
"""

from collections.abc import Mapping, Sequence

from twinrig.config.document import suggest
from twinrig.config.expressions import Expression, names_in
from twinrig.graph.authority.conditions import ZERO, Conditions, age_row
from twinrig.graph.authority.wiring import raised_row, wire_stop
from twinrig.graph.axis.rows import RowGroup
from twinrig.graph.axis.wiring import AxisWiring
from twinrig.graph.control.components import BoundComponent
from twinrig.loop.axis import Mode
from twinrig.loop.block import block
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase
from twinrig.loop.program import Program
from twinrig.schema.authority import Effect, Outcome, effect_row
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario
from twinrig.util.errors import ConfigError

SIGNALS = ("number", "attempt", "pending", "outcome", "retry")
_EPSILON_S = 1e-10


class Trigger(Record):
    when: float


class Attempt(Record):
    attempt: float
    pending: float
    began_s: float


class Action(Attempt):
    number: float


class PreviousTrigger(Record):
    was_true: float


@block
def begin_action(inputs: Trigger, action: Action, _p: Record, state: PreviousTrigger, clock: Clock) -> None:
    """Begin an action when its `when` becomes true. A repeated trigger belongs to an action that is still pending."""
    is_true = inputs.when == 1.0
    if is_true and not state.was_true and not action.pending:
        action.number += 1
        action.attempt, action.pending, action.began_s = 1.0, 1.0, clock.time_s
    state.was_true = is_true


class Evidence(Record):
    postcondition: float
    postcondition_age: float
    contradiction: float
    contradiction_age: float


class ActionResult(Attempt):
    outcome: float  # an Outcome, for one tick
    retry: float  # 1 in the tick that begins a retry
    retrying: float  # 1 while a retry is pending
    unknown_outcome: float  # raises the authority event


class EffectRules(Record):
    within: float
    retries: float


@block
def verify_action(sensor: Evidence, action: ActionResult, effect: EffectRules, _s: Record, clock: Clock) -> None:
    """Decide the outcome of a pending action, and begin a retry if it is unknown and retries are left."""
    action.outcome, action.retry = Outcome.NONE, 0.0
    if not action.pending:
        return
    elapsed_s = clock.time_s - action.began_s
    max_age_s = elapsed_s - 0.5 * clock.dt_s  # a sample from before the attempt says nothing about it
    is_in_time = elapsed_s < effect.within + clock.dt_s - _EPSILON_S  # missed ticks can make it late
    if sensor.contradiction == 1.0 and sensor.contradiction_age < max_age_s:
        action.outcome = Outcome.CONTRADICTED
    elif sensor.postcondition == 1.0 and sensor.postcondition_age < max_age_s and is_in_time:
        action.outcome = Outcome.CONFIRMED
    elif elapsed_s >= effect.within - _EPSILON_S:
        action.outcome, action.unknown_outcome = Outcome.UNKNOWN, 1.0
    else:
        return
    action.retry = action.outcome == Outcome.UNKNOWN and action.attempt <= effect.retries
    action.pending = action.retrying = action.retry
    action.attempt += action.retry
    action.began_s = clock.time_s


def _rows_of(effect: Effect) -> RowGroup:
    return RowGroup(effect_row(effect.name, ""))


class EffectWiring:
    """A builder of the steps of a scenario's effects. `planned` collects their entries for the run's plan."""

    def __init__(self, program: Program, rig: Rig, scenario: Scenario, conditions: Conditions) -> None:
        self._program, self._rig, self._scenario, self._conditions = program, rig, scenario, conditions
        self._effects = list(enumerate(scenario.keys.effects))
        self.planned: list[dict[str, object]] = []

    def verify(self, modes: Mapping[str, Mode], components: Sequence[BoundComponent]) -> None:
        """Check the pending actions against feedback."""
        program = self._program
        inputs = {signal for bound in components if bound.key != "shadow" for signal in bound.inputs.values()}
        for index, effect in self._effects:
            with self._scenario.document.locating("effects", index):
                _check_retry(effect, modes, inputs)
            rows = _rows_of(effect)
            for name in SIGNALS:
                program.signal(rows.row(name), "")
            postcondition = self._wire_evidence(index, "postcondition", self._scenario.postcondition_of(effect))
            reads = dict.fromkeys(verify_action.reads, ZERO)
            if effect.contradiction:
                self._wire_evidence(index, "contradiction", effect.contradiction)
            for key in ("postcondition", "contradiction") if effect.contradiction else ("postcondition",):
                reads |= {key: rows.row(key), f"{key}_age": age_row(rows.row(key))}
            writes = rows.wiring(verify_action.writes) | {"unknown_outcome": raised_row("unknown_outcome")}
            rules = {"within": effect.within, "retries": effect.retries}
            program.add(rows.label("read_back"), verify_action, reads, writes, rules, phases=Phase.RUNNING)
            written = self._scenario.written.get(self._scenario.postcondition_of(effect))
            self.planned.append(
                effect.model_dump(exclude={"within"})
                | {"postcondition": postcondition.text, "deadline_s": effect.within}
                | {"signals": list(postcondition.signals), "sensor": self._sensors_of(postcondition)}
                | ({"written": {"postcondition": written}} if written else {})
            )

    def retry(self, axis: AxisWiring, mode: Mode) -> None:
        """Repeat a stop whose outcome is unknown. This comes before the faults, so that they act on the retry too."""
        for index, effect in self._effects:
            if effect.stops == axis.name and effect.retries:
                rows = _rows_of(effect)
                with self._scenario.document.locating("effects", index, "stops"):
                    wire_stop(
                        self._program,
                        self._rig,
                        self._scenario,
                        axis,
                        mode,
                        label=rows.label("stop"),
                        previous=axis.rows.requested,
                        output=axis.rows.requested,
                        takes_over=rows.row("retry"),
                        gate=rows.row("retrying"),
                    )

    def begin(self) -> None:
        """Begin the actions whose `when` has become true."""
        for index, effect in self._effects:
            rows = _rows_of(effect)
            with self._scenario.document.locating("effects", index, "when"):
                self._conditions.condition(effect.when, rows.row("when"))
            self._program.add(rows.label("begin"), begin_action, rows.prefix, rows.prefix, phases=Phase.RUNNING)

    def _wire_evidence(self, index: int, key: str, text: str) -> Expression:
        effect = self._scenario.keys.effects[index]
        with self._scenario.document.locating("effects", index, key):
            for name in sorted(name for name in names_in(text) if "." in name or name == "time"):
                owner, _, field = name.partition(".")
                if (owner not in self._rig.members and owner != "world") or "." in field or field == "clamped":
                    raise ConfigError(
                        f"names {name}, which is not feedback. An outcome is read from an axis, a sensor or the "
                        "world, as in wheel.velocity."
                    )
            condition = self._conditions.condition(text, effect_row(effect.name, key))
            if not self._conditions.is_measured(condition):
                raise ConfigError("names nothing that is measured. Use feedback, such as wheel.velocity.")
            return condition

    def _sensors_of(self, condition: Expression) -> str:
        owners = [name.partition(".")[0] for name in condition.signals]
        reference_sensors = {name: axis.truth for name, axis in self._rig.axes.items() if axis.truth}
        return ", ".join(dict.fromkeys(reference_sensors.get(owner, owner) for owner in owners))


def _check_retry(effect: Effect, modes: Mapping[str, Mode], inputs: set[str]) -> None:
    if effect.stops is not None and effect.stops not in modes:
        raise ConfigError(
            f"is {effect.stops}, which the scenario does not drive. {suggest(effect.stops, modes)}", "stops"
        )
    if effect.retries and not effect.stops and (retry := effect_row(effect.name, "retry")) not in inputs:
        raise ConfigError(
            f"is given, but nothing would act on a retry. Add `stops: AXIS`, or connect {retry}.", "retries"
        )
