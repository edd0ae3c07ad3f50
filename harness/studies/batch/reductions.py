"""The tick step that computes the reductions of all episodes in a batch, so that no signal has to be recorded."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from twinrig.loop.block import VALUES_BYTES, Block
from twinrig.loop.evaluator import MAX_DEPTH, Op, evaluate_many, margin_of, sense_of
from twinrig.loop.jit.primitives import floats_at, record_at
from twinrig.loop.jit.structs import Array
from twinrig.loop.layout import Header, Phase, Row, Step, Values
from twinrig.loop.program import Program
from twinrig.studies.batch.job import Reduction

_KINDS = ("least", "greatest", "last")
_MINIMUM, _MAXIMUM, _LAST = range(3)
# A reduction keeps its infinite initial value if its time window never opens.
_INITIAL = {"least": math.inf, "greatest": -math.inf, "last": math.inf}
_WAS_ACTIVE_ROW, END_TIME_ROW = "tally:counting", "tally:time"
_EPSILON_S = 1e-9


def result_row(reduction: Reduction) -> str:
    return f"tally:{reduction.column}"


def add_reductions(program: Program, reductions: Sequence[Reduction]) -> None:
    """Add the step that computes the reductions, each into its `result_row`.

    The step's first memory lists the was-active row, the end-time row and the number of reductions. Then it has, for
    each reduction: its result row, its kind, its window's start and end, its number of instructions, and its code.
    """
    spec: list[float] = [program.row(program.set(_WAS_ACTIVE_ROW, 1.0)), program.row(program.set(END_TIME_ROW, 0.0))]
    spec.append(len(reductions))
    for reduction in reductions:
        expression = reduction.parse(program.signals)
        rows = [program.row(END_TIME_ROW if name == "time" else name) for name in expression.signals]
        code = [(op, rows[int(operand)] if op == Op.SIGNAL else operand) for op, operand in expression.code]
        row = program.row(program.set(result_row(reduction), _INITIAL[reduction.take]))
        spec += [row, _KINDS.index(reduction.take), *(reduction.between_s or (0, math.inf)), len(code), *np.ravel(code)]
    memories = [program.values(spec), program.values(np.zeros((MAX_DEPTH + 1) * program.lanes))]
    block = _ReductionBlock(_update_reductions, memories=(Values, Values))  # type: ignore[arg-type]
    program.add("tally", block, memories=memories, phases=Phase.RUNNING | Phase.CLOSED)


class _ReductionBlock(Block):
    """A block that loops over the batch itself, so it needs no generated entry function."""

    @cached_property
    def entry(self) -> Callable[[int, int], int]:
        return _update_reductions


def _update_reductions(base: int, step_address: int) -> int:
    instance, step = record_at(base, Header), record_at(step_address, Step)
    lanes, table, time_s = instance.lanes, base + instance.table, instance.run_tick * instance.period_ns / 1e9
    start, stack = base + step.memory[0] + VALUES_BYTES, base + step.memory[1] + VALUES_BYTES
    spec = floats_at(start)
    was_active, end_times = _row(table, lanes, spec[0]), _row(table, lanes, spec[1])
    active = _row(table, lanes, Row.ACTIVE)
    for lane in range(lanes):  # the tick in which an episode ends still counts, as it does in a full run
        end_times[lane], was_active[lane] = max(end_times[lane], time_s * was_active[lane]), active[lane]
    at = 3
    for _ in range(int(spec[2])):
        results, kind = _row(table, lanes, spec[at]), int(spec[at + 1])
        start_s, end_s, length = spec[at + 2], spec[at + 3], int(spec[at + 4])
        is_due = start_s - _EPSILON_S <= time_s <= end_s + _EPSILON_S
        if kind == _LAST:
            is_due = instance.phase == Phase.CLOSED or instance.run_tick + 1 >= instance.duration_ticks
        code = floats_at(start + 8 * (at + 5))
        if is_due and length == 1 and code[0] == Op.SIGNAL:
            _accumulate(kind, _row(table, lanes, code[1]), results, lanes)
        elif is_due and kind == _MINIMUM and start_s == 0.0 and _is_threshold(code, length):
            _accumulate_threshold(code, _row(table, lanes, code[1]), results, lanes)
        elif is_due:
            evaluate_many(code, length, floats_at(table), lanes, 0, lanes, stack)
            if start_s > 0.0:  # an episode that ended before the window opened must not contribute
                _mask_ended(floats_at(stack), results, end_times, time_s, lanes)
            _accumulate(kind, floats_at(stack), results, lanes)
        at += 5 + 2 * length
    return 0


def _row(table: int, lanes: int, number: float) -> Array[float]:
    return floats_at(table + 8 * lanes * int(number))


def _mask_ended(
    values: Array[float], results: Array[float], end_times: Array[float], time_s: float, lanes: int
) -> None:
    for lane in range(lanes):
        values[lane] = values[lane] if end_times[lane] == time_s else results[lane]


def _is_threshold(code: Array[float], length: int) -> bool:
    return bool(length == 3 and code[0] == Op.SIGNAL and code[2] == Op.CONSTANT and Op.AT_MOST <= code[4] <= Op.ABOVE)


def _accumulate_threshold(code: Array[float], values: Array[float], results: Array[float], lanes: int) -> None:
    """Handle the most common check, a signal against a constant, in one pass instead of four."""
    threshold, (sign, tie) = code[3], sense_of(int(code[4]))
    for lane in range(lanes):
        results[lane] = _combine(_MINIMUM, margin_of(values[lane], threshold, sign, tie), results[lane])


def _accumulate(kind: int, values: Array[float], results: Array[float], lanes: int) -> None:
    for lane in range(lanes):
        results[lane] = _combine(kind, values[lane], results[lane])


def _combine(kind: int, value: float, old: float) -> float:
    """Return the updated result. A minimum or maximum stays NaN once a value has been NaN.

    An episode that has ended keeps its rows and its time, so combining it again changes nothing.
    """
    bound = (value if value > old else old) if kind == _MAXIMUM else (value if value < old else old)
    # The difference is 0 or NaN. A test for NaN would compile to a masked store, which is slow on some processors.
    return value if kind == _LAST else bound + (value - value)
