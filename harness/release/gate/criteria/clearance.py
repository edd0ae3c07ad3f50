"""Part of question 1: the map and the runs enforce the manifest's minimum clearance throughout each run.

A check with a time window, a trigger or an alternative (`or`) can pass in a run that violates the limit, so it is no
evidence for the limit.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from twinrig.analysis.judge.checks import judge_check
from twinrig.config.expressions import Expression, parse_condition
from twinrig.config.units import show
from twinrig.loop.arrays import port_of
from twinrig.loop.evaluator import Op
from twinrig.record.plan import PlannedCheck
from twinrig.release.gate import commands
from twinrig.release.gate.answer import CriterionResult
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.map_checks import map_invariants
from twinrig.release.gate.plants import joints_of
from twinrig.release.gate.run_evidence import RunEvidence
from twinrig.util.errors import ConfigError

_ROUNDING_M = 1e-6
_UNMEASURED_PARTS = {"seen", "twin", "ahead", "command", "sent"}  # of a signal's dotted name


class _Limit(NamedTuple):
    """A lower limit on one or more clearance signals."""

    minimum_m: float
    signals: tuple[str, ...]


class _Condition(NamedTuple):
    """The limits that a condition guarantees when it is true, and when it is false."""

    if_true: tuple[_Limit, ...] = ()
    if_false: tuple[_Limit, ...] = ()


_Operand = frozenset[str] | float | _Condition  # the least of some signals, a constant, or anything else


def is_measured(signal: str) -> bool:
    """Whether a signal is a measurement, as opposed to a prediction, a command or what the policy perceives."""
    return not _UNMEASURED_PARTS.intersection(signal.split("."))


def check_clearance(evidence: EvidenceSet, criterion: CriterionResult, required_m: float) -> None:
    """Require one check that enforces the limit in the map and in a run, and look for violations in the other runs."""
    runs = [run for run in evidence.driven if run.record and run.is_valid]
    limits = _loosest(pair for run in runs for pair in _limits_of_run(run).items())
    if evidence.newest_map:
        units = {name: unit for run in runs if run.record for name, unit in run.record.running.units.items()}
        mapped = _whole_run_limits(map_invariants(evidence), units)
        limits = {name: min(limit, mapped[name]) for name, limit in limits.items() if name in mapped}
    name = next((name for name, limit in limits.items() if limit.minimum_m >= required_m - _ROUNDING_M), None)
    if name is None:
        owner = "plant" if joints_of(evidence) else "world"
        weaker = "".join(f"; {name} requires only {show(limit.minimum_m, 'm')}" for name, limit in limits.items())
        criterion.add_gap(
            f"no check in both the map and the runs enforces a clearance of {show(required_m, 'm')} for the whole "
            f"run{weaker}. Add `always: {owner}.clearance >= {show(required_m, 'm')}`, with no `between`",
            commands.run(evidence.config),
        )
        return
    criterion.add_finding(
        f"The check {name} enforces a clearance of {show(limits[name].minimum_m, 'm')} for the whole run"
    )
    for signal in limits[name].signals:
        _report_unchecked_violations(criterion, runs, signal, required_m)


def _report_unchecked_violations(
    criterion: CriterionResult, runs: Sequence[RunEvidence], signal: str, minimum_m: float
) -> None:
    """Report each run that passed its own checks although it violated the limit."""
    expression = f"{signal} >= {minimum_m - _ROUNDING_M!r} m"
    check = PlannedCheck(name="minimum_clearance_m", kind="always", expression=expression)
    for run in runs:
        if not (run.passed and run.record and signal in run.record.running) or run.excuse:
            continue
        if (result := judge_check(run.record, check)).failed:
            criterion.add_gap(
                f"{run.title} passed its own checks, but {signal} fell below {show(minimum_m, 'm')} at "
                f"{show(result.first_failed_at_s or 0.0, 's')}. Fix the cause, or waive this run",
                commands.show(run.path),
                waivable=False,
            )


def _limits_of_run(run: RunEvidence) -> dict[str, _Limit]:
    assert run.record and run.result
    judged = (check for check in run.result.checks if check.margin is not None and not check.vacuous)
    return _whole_run_limits(judged, run.record.running.units)


def _loosest(named: Iterable[tuple[str, _Limit]]) -> dict[str, _Limit]:
    return dict(sorted(named, key=lambda pair: pair[1], reverse=True))


def _whole_run_limits(checks: Iterable[PlannedCheck], units: Mapping[str, str]) -> dict[str, _Limit]:
    """Return the limit that each check enforces in every tick, by the check's name."""
    limits = {}
    for check in checks:
        if check.kind not in ("always", "never") or check.between_s or check.during:
            continue
        try:
            condition = _guarantees(parse_condition(check.expression, units))
        except ConfigError:  # a check of the map, on signals that no run records
            continue
        if found := condition.if_true if check.kind == "always" else condition.if_false:
            highest_m = max(found).minimum_m  # a vector's members each have a limit of their own
            signals = {signal for limit in found if limit.minimum_m == highest_m for signal in limit.signals}
            limits[check.name] = _Limit(highest_m, tuple(sorted(signals)))
    return limits


def _guarantees(expression: Expression) -> _Condition:
    """Derive the limits from the expression's postfix code. Only a direct comparison with a constant gives one."""
    stack: list[_Operand] = []
    for op, operand in expression.code:
        if op in (Op.CONSTANT, Op.SIGNAL):
            stack.append(operand if op == Op.CONSTANT else frozenset([expression.signals[int(operand)]]))
        elif op < Op.ADD:
            top = stack.pop()
            inner = top if op == Op.NOT and isinstance(top, _Condition) else _Condition()
            stack.append(_Condition(if_true=inner.if_false, if_false=inner.if_true))
        else:
            right, left = stack.pop(), stack.pop()
            stack.append(_combine(op, left, right))
    assert isinstance(stack[0], _Condition)
    return stack[0]


def _combine(op: Op, left: _Operand, right: _Operand) -> _Operand:
    if isinstance(left, _Condition) and isinstance(right, _Condition):
        if op == Op.AND:
            return _Condition(if_true=left.if_true + right.if_true)
        if op == Op.OR:
            return _Condition(if_false=left.if_false + right.if_false)
    if op == Op.MIN and isinstance(left, frozenset) and isinstance(right, frozenset):
        return left | right
    if op in (Op.AT_LEAST, Op.ABOVE):
        return _Condition(_lower_limit(left, right), _lower_limit(right, left))
    if op in (Op.AT_MOST, Op.BELOW):
        return _Condition(_lower_limit(right, left), _lower_limit(left, right))
    return _Condition()


def _lower_limit(greater: _Operand, lesser: _Operand) -> tuple[_Limit, ...]:
    if not (isinstance(greater, frozenset) and isinstance(lesser, float)):
        return ()
    signals = tuple(sorted(name for name in greater if port_of(name).endswith("clearance") and is_measured(name)))
    return (_Limit(lesser, signals),) if signals else ()
