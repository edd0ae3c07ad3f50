"""Decides whether any values of the signals could give conditions a certain result.

Each comparison is reduced to a linear sum against a threshold. Each distinct sum is then tried at its thresholds,
between them and beyond them. Sums are varied independently, even if they share a signal, so the answer errs only
towards "possible": a check that can fail is never taken for one that cannot.
"""

import itertools
import math
import operator
from collections.abc import Collection, Hashable, Mapping
from fractions import Fraction
from typing import NamedTuple

from twinrig.config.expressions import Expression
from twinrig.loop.axis import State
from twinrig.loop.evaluator import Op

_MAX_TRIALS = 2000
_ONE = ()  # the term whose coefficient is a sum's constant
_COMPARE = {
    Op.AT_MOST: operator.le,
    Op.BELOW: operator.lt,
    Op.AT_LEAST: operator.ge,
    Op.ABOVE: operator.gt,
    Op.EQUAL: operator.eq,
    Op.UNEQUAL: operator.ne,
}
# Coefficients by term. A term is a signal's name, or a non-linear operation with its operands.
_Sum = dict[Hashable, Fraction]
_Variable = frozenset[tuple[Hashable, Fraction]]  # a sum without a constant, scaled so that its first coefficient is 1


class _Comparison(NamedTuple):
    """Compares `scale * variable + constant` with 0."""

    op: Op
    variable: _Variable
    scale: Fraction
    constant: Fraction


_Logic = list[_Comparison | Op]  # postfix


def is_possible(
    *outcomes: tuple[Expression, bool],
    axes: Collection[str] = (),
    ranges: Mapping[str, tuple[float, float]] | None = None,
) -> bool:
    """Whether each condition could have its given result in the same tick, with signals within their `ranges`.

    The `state` of each of `axes` is a drive state.
    """
    if not all(math.isfinite(operand) for condition, _ in outcomes for _, operand in condition.code):
        return True
    wanted = [(_logic_of(condition), result) for condition, result in outcomes]
    thresholds: dict[_Variable, set[Fraction]] = {}
    for step in (step for logic, _ in wanted for step in logic if isinstance(step, _Comparison)):
        thresholds.setdefault(step.variable, set()).add(-step.constant / step.scale)
    bounds: dict[_Variable, tuple[float, float]] = {
        frozenset({(signal, Fraction(1))}): ends for signal, ends in (ranges or {}).items()
    }
    choices = [
        _values_within(bounds[variable], own) if variable in bounds else _values_to_try(variable, own, axes)
        for variable, own in thresholds.items()
    ]
    if math.prod(map(len, choices)) > _MAX_TRIALS:
        return True
    trials = (dict(zip(thresholds, values, strict=True)) for values in itertools.product(*choices))
    return any(all(_holds(logic, trial) == result for logic, result in wanted) for trial in trials)


def _logic_of(condition: Expression) -> _Logic:
    logic: _Logic = []
    sums: list[_Sum] = []
    for op, operand in condition.code:
        if op == Op.CONSTANT:
            sums.append(_scaled({_ONE: Fraction(operand)}, 1))
        elif op == Op.SIGNAL:
            sums.append({condition.signals[int(operand)]: Fraction(1)})
        elif op in (Op.NOT, Op.AND, Op.OR):
            logic.append(op)
        elif op < Op.ADD:
            sums.append(_apply_to_one(op, sums.pop()))
        else:
            right, left = sums.pop(), sums.pop()
            if op in _COMPARE:
                logic.append(_comparison(op, _apply_to_two(Op.SUBTRACT, left, right)))
            else:
                sums.append(_apply_to_two(op, left, right))
    return logic


def _scaled(terms: _Sum, factor: Fraction | int) -> _Sum:
    return {term: factor * coefficient for term, coefficient in terms.items() if factor * coefficient}


def _constant_of(terms: _Sum) -> Fraction | None:
    return terms.get(_ONE, Fraction(0)) if terms.keys() <= {_ONE} else None


def _apply_to_one(op: Op, terms: _Sum) -> _Sum:
    if op == Op.NEGATE:
        return _scaled(terms, -1)
    if op == Op.ABS and (constant := _constant_of(terms)) is not None:
        return _scaled(terms, -1 if constant < 0 else 1)
    return {(op, frozenset(terms.items())): Fraction(1)}


def _apply_to_two(op: Op, left: _Sum, right: _Sum) -> _Sum:
    if op in (Op.ADD, Op.SUBTRACT):
        sign = 1 if op == Op.ADD else -1
        return _scaled({term: left.get(term, Fraction(0)) + sign * right.get(term, 0) for term in left | right}, 1)
    if op == Op.MULTIPLY and (factor := _constant_of(left)) is not None:
        return _scaled(right, factor)
    if op in (Op.MULTIPLY, Op.DIVIDE) and (factor := _constant_of(right)):
        return _scaled(left, factor if op == Op.MULTIPLY else 1 / factor)
    return {(op, frozenset(left.items()), frozenset(right.items())): Fraction(1)}


def _comparison(op: Op, difference: _Sum) -> _Comparison:
    constant = difference.pop(_ONE, Fraction(0))
    scale = difference[min(difference, key=repr)] if difference else Fraction(1)
    return _Comparison(op, frozenset(_scaled(difference, 1 / scale).items()), scale, constant)


def _values_to_try(variable: _Variable, thresholds: set[Fraction], axes: Collection[str]) -> list[Fraction]:
    """Return a value of the variable in each interval, or at each point, where its comparisons give other results."""
    if not variable:
        return [Fraction(0)]
    if any(dict(variable) == {f"{axis}.state": Fraction(1)} for axis in axes):
        return [Fraction(int(state)) for state in State]
    is_never_negative = all(
        isinstance(term, tuple) and term[0] in (Op.ABS, Op.SQRT) and coefficient > 0 for term, coefficient in variable
    )
    points = sorted(thresholds | {Fraction(0)} if is_never_negative else thresholds)
    values = [points[0] - 1, *points, points[-1] + 1, *((low + high) / 2 for low, high in itertools.pairwise(points))]
    return [value for value in values if value >= 0 or not is_never_negative]


def _values_within(ends: tuple[float, float], thresholds: set[Fraction]) -> list[Fraction]:
    low, high = map(Fraction, ends)
    points = sorted(point for point in thresholds | {low, high} if low <= point <= high)
    return [*points, *((first + second) / 2 for first, second in itertools.pairwise(points))]


def _holds(logic: _Logic, values: Mapping[_Variable, Fraction]) -> bool:
    results: list[bool] = []
    for step in logic:
        if isinstance(step, _Comparison):
            results.append(_COMPARE[step.op](step.scale * values[step.variable] + step.constant, 0))
        elif step == Op.NOT:
            results.append(not results.pop())
        else:
            results.append((all if step == Op.AND else any)([results.pop(), results.pop()]))
    return results.pop()
