"""The expressions that authority and effects evaluate in the tick. Stale feedback makes an expression unknown."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from twinrig.config.expressions import Expression, parse_condition, parse_value
from twinrig.config.fields import Unit
from twinrig.config.units import dimension_of
from twinrig.graph.control.components import BoundComponent
from twinrig.graph.faults import windows
from twinrig.loop.arrays import elements
from twinrig.loop.block import Block, block, values_of
from twinrig.loop.evaluator import STACK, evaluate
from twinrig.loop.jit.primitives import address_of, floats_at, stack_record
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase, Values
from twinrig.loop.program import Program
from twinrig.record.freshness import ages_of
from twinrig.schema.rig import Rig
from twinrig.sdk.component import Component
from twinrig.util.errors import ConfigError

ZERO = "formulas:zero"


class Result(Record):
    value: float
    age: float  # of the oldest sample that it used


class ResultKind(Record):
    is_condition: float


@cache
def _expression_block(size: int) -> Block:
    """Return a block with room for that many signals, and as many ages."""

    @block(
        reads=[*elements("signal", size), *elements("age", size)], parameters=[*elements("age", size), "is_condition"]
    )
    def evaluate_expression(
        inputs: Record, result: Result, limits: ResultKind, _s: Record, _c: Clock, code: Values
    ) -> None:
        """Evaluate a value, or a condition as 1 or 0. The result is NaN if any age is above its limit."""
        stack, operands = stack_record(STACK), floats_at(address_of(inputs))
        evaluate(values_of(code), code.count // 2, operands, 1, 0, stack)
        result.value = stack.holds[0] if limits.is_condition and not math.isnan(stack.value[0]) else stack.value[0]
        result.age = 0.0
        for index in range(size):
            age = operands[size + index]
            result.age = max(result.age, age)
            if not age <= floats_at(address_of(limits))[index]:
                result.value = math.nan

    return evaluate_expression


def age_row(result_row: str) -> str:
    """Return the row with the age of an expression's result."""
    return f"{result_row}:age"


def without_shadow(signals: Mapping[str, str]) -> dict[str, str]:
    """Return the signals that may be read on the path to the wire."""
    return {name: unit for name, unit in signals.items() if not name.startswith("shadow.")}


class Conditions:
    """A builder of the steps that evaluate expressions."""

    def __init__(
        self,
        program: Program,
        rig: Rig,
        max_ages_s: Mapping[str, Mapping[str, float]],
        components: Sequence[BoundComponent],
        world: Component | None,
    ) -> None:
        self._program, self._rig, self._max_ages_s = program, rig, max_ages_s
        self._world_reads = [
            signal for component in components if component.key == "world" for signal in component.inputs.values()
        ]
        parameters = {
            name for component in components if component.key == "world" for name in component.spec.block.parameters
        }
        self._parameters = {
            f"world.{name}": next((metadata.unit for metadata in field.metadata if isinstance(metadata, Unit)), "")
            for name, field in (type(world).model_fields.items() if world else ())
            if name in parameters
        }
        program.set(ZERO, 0.0)
        program.add("formulas:time", windows.publish_time, "", {"time": windows.TIME}, phases=Phase.RUNNING)

    @property
    def units(self) -> dict[str, str]:
        """The unit of each name that an expression can use so far: the signals and the world's parameters."""
        return self._parameters | without_shadow(self._program.signals) | {"time": "s"}

    def condition(self, text: str, row: str) -> Expression:
        """Evaluate a condition into `row`: 1, 0, or NaN while it is unknown. Raise ConfigError if it is invalid."""
        return self._wire(parse_condition(self._rig.vectors.condition(text), self.units), row, is_condition=True)

    def value(self, text: str, unit: str, row: str) -> Expression:
        """Evaluate a value into `row`. Raise ConfigError unless it has the dimension of `unit`."""
        expression = parse_value(self._rig.vectors.value(text), self.units)
        if dimension_of(expression.unit) != dimension_of(unit):
            found, required = (f"in {name}" if name else "a bare number" for name in (expression.unit, unit))
            raise ConfigError(f"is {text}, which is {found}; it must be {required}.")
        return self._wire(expression, row, is_condition=False)

    def is_measured(self, expression: Expression) -> bool:
        """Whether the expression reads any signal, rather than only constants and parameters."""
        return any(name in self._program.signals for name in expression.signals)

    def _wire(self, expression: Expression, row: str, is_condition: bool) -> Expression:
        program, ages = self._program, self._ages(expression.signals)
        if (count := max(len(expression.signals), len(ages))) > windows.MAX_SIGNALS:
            raise ConfigError(f"names more than {windows.MAX_SIGNALS} signals, or too many devices. Simplify it.")
        rows = [name if name in program.signals else name.replace(".", ":", 1) for name in expression.signals]
        size = windows.room_for(count)
        reads = dict(itertools.zip_longest(elements("signal", size), rows, fillvalue=ZERO))
        reads |= dict(itertools.zip_longest(elements("age", size), ages, fillvalue=ZERO))
        limits = dict.fromkeys(elements("age", size), 0.0) | dict(
            zip(elements("age", size), ages.values(), strict=False)
        )
        program.add(
            row,
            _expression_block(size),
            reads,
            {"value": row, "age": age_row(row)},
            limits | {"is_condition": is_condition},
            [program.values(expression.code)],
            phases=Phase.RUNNING,
        )
        return expression

    def _ages(self, signals: Iterable[str]) -> dict[str, float]:
        """Return the limit of each age that the signals depend on. A world is as stale as the feedback it reads."""
        limits_s: dict[str, float] = {}
        for signal in (signal for signal in signals if signal in self._program.signals):
            for name in self._world_reads if signal.startswith("world.") else [signal]:
                owner, field = self._rig.supplier_of(name) or name.partition(".")[::2]
                if owner in self._max_ages_s:
                    ages = ages_of(field, self._rig.axes[owner].blocks().extra_signals)
                    limits_s |= {f"{owner}.{age}": self._max_ages_s[owner][age] for age in ages}
                elif owner in self._rig.sensors and field != "age":
                    limits_s[f"{owner}.age"] = self._rig.sensors[owner].max_age
        return limits_s
