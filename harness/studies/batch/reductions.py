"""Keeps each episode's tallies inside the tick, for all lanes at once, so that nothing need be recorded."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from twinrig.config.expressions import Expression, parse_condition, parse_value
from twinrig.loop.block import VALUES_BYTES, Block
from twinrig.loop.evaluator import MAX_DEPTH, Op, evaluate_many, margin_of, sense_of
from twinrig.loop.jit.primitives import Struct, floats_at, record_at
from twinrig.loop.layout import Header, Phase, Row, Step, Values
from twinrig.loop.program import Program
from twinrig.studies.batch.job import Reduction

_TAKES = ("least", "greatest", "last")
_FIRST = {"least": math.inf, "greatest": -math.inf, "last": math.inf}  # which stays if its window never comes
_LEAST, _GREATEST, _LAST = range(3)
_COUNTING, LAST_TIME = "tally:counting", "tally:time"
_EPSILON_S = 1e-9


def parse_tally(tally: Reduction, signals: dict[str, str]) -> Expression:
    """Raises Problem."""
    return (parse_condition if tally.is_condition else parse_value)(tally.expression, signals | {"time": "s"})


def _tally_lanes(base: int, step_address: int) -> int:
    """The list holds two rows and a count. Then for each tally: its row, kind, window and length, and its code."""
    instance, step = record_at(base, Header), record_at(step_address, Step)
    lanes, table, time_s = instance.lanes, base + instance.table, instance.run_tick * instance.period_ns / 1e9
    start, stack = base + step.memory[0] + VALUES_BYTES, base + step.memory[1] + VALUES_BYTES
    listed = floats_at(start)
    counting, times, active = (
        _row(table, lanes, listed[0]),
        _row(table, lanes, listed[1]),
        _row(table, lanes, Row.ACTIVE),
    )
    for lane in range(lanes):  # the tick in which an episode ends still counts, as it does in a run
        times[lane], counting[lane] = max(times[lane], time_s * counting[lane]), active[lane]
    at = 3
    for _ in range(int(listed[2])):
        length = int(listed[at + 4])
        take, kept = int(listed[at + 1]), _row(table, lanes, listed[at])
        is_due = listed[at + 2] - _EPSILON_S <= time_s <= listed[at + 3] + _EPSILON_S
        if take == _LAST:
            is_due = instance.phase == Phase.CLOSED or instance.run_tick + 1 >= instance.duration_ticks
        code = floats_at(start + 8 * (at + 5))
        if is_due and length == 1 and code[0] == Op.SIGNAL:
            _fold(take, _row(table, lanes, code[1]), kept, lanes)
        elif is_due and take == _LEAST and listed[at + 2] == 0.0 and _is_threshold(code, length):
            _fold_threshold(code, _row(table, lanes, code[1]), kept, lanes)
        elif is_due:
            evaluate_many(code, length, floats_at(table), lanes, 0, lanes, stack)
            if listed[at + 2] > 0.0:  # an episode that ended before the window has no part in it
                _forget_ended(floats_at(stack), kept, times, time_s, lanes)
            _fold(take, floats_at(stack), kept, lanes)
        at += 5 + 2 * length
    return 0


def _row(table: int, lanes: int, number: float) -> Any:
    return floats_at(table + 8 * lanes * int(number))


def _forget_ended(values: Struct, kept: Struct, times: Struct, time_s: float, lanes: int) -> None:
    for lane in range(lanes):
        values[lane] = values[lane] if times[lane] == time_s else kept[lane]


def _is_threshold(code: Struct, length: int) -> bool:
    return bool(length == 3 and code[0] == Op.SIGNAL and code[2] == Op.CONSTANT and Op.AT_MOST <= code[4] <= Op.ABOVE)


def _fold_threshold(code: Struct, values: Struct, kept: Struct, lanes: int) -> None:
    """The commonest check, in one pass instead of four."""
    threshold, (sign, tie) = code[3], sense_of(int(code[4]))
    for lane in range(lanes):
        kept[lane] = _folded(_LEAST, margin_of(values[lane], threshold, sign, tie), kept[lane])


def _fold(take: int, values: Struct, kept: Struct, lanes: int) -> None:
    for lane in range(lanes):
        kept[lane] = _folded(take, values[lane], kept[lane])


def _folded(take: int, value: float, old: float) -> float:
    """NaN, once seen, stays. An episode that has ended keeps its rows and time, so it can be folded again."""
    bound = (value if value > old else old) if take == _GREATEST else (value if value < old else old)
    # The difference is 0 or NaN. A test for NaN would become a masked store, which is slow on some processors.
    return value if take == _LAST else bound + (value - value)


class _Tallying(Block):
    @cached_property
    def entry(self) -> Any:
        return _tally_lanes


def wire_tallies(program: Program, tallies: Sequence[Reduction]) -> None:
    """Each one's result is the row `tally:COLUMN`."""
    listed: list[float] = [program.row(program.set(_COUNTING, 1.0)), program.row(program.set(LAST_TIME, 0.0))]
    listed.append(len(tallies))
    for tally in tallies:
        expression = parse_tally(tally, program.signals)
        rows = [program.row(LAST_TIME if name == "time" else name) for name in expression.signals]
        code = [(op, rows[int(operand)] if op == Op.SIGNAL else operand) for op, operand in expression.code]
        row = program.row(program.set(f"tally:{tally.column}", _FIRST[tally.take]))
        listed += [row, _TAKES.index(tally.take), *(tally.between_s or (0, math.inf)), len(code), *np.ravel(code)]
    memories = [program.values(listed), program.values(np.zeros((MAX_DEPTH + 1) * program.lanes))]
    block = _Tallying(_tally_lanes, memories=(Values, Values))  # type: ignore[arg-type]
    program.add("tally", block, memories=memories, phases=Phase.RUNNING | Phase.CLOSED)
