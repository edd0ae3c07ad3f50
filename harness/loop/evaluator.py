"""The one evaluator of expressions. It works on `table[row, lane]`; for a recording, each tick is a lane."""

import math
from enum import IntEnum
from functools import cache

import numpy as np
from numpy.typing import NDArray

from twinrig.loop.jit import loader
from twinrig.loop.jit.cache import object_code
from twinrig.loop.jit.primitives import Struct, address_of, floats_at, record_at, stack_record

MAX_DEPTH = 64


class Op(IntEnum):
    CONSTANT = 0
    SIGNAL = 1
    NEGATE = 2
    ABS = 3
    SQRT = 4
    NOT = 5
    ADD = 6  # this and all that follow take two operands
    SUBTRACT = 7
    MULTIPLY = 8
    DIVIDE = 9
    MIN = 10
    MAX = 11
    AT_MOST = 12
    BELOW = 13
    AT_LEAST = 14
    ABOVE = 15
    EQUAL = 16
    UNEQUAL = 17
    AND = 18
    OR = 19


# A condition is a signed margin. One of 0 is moved a hair to the side of its truth, so that the sign tells it.
HAIR = 1e-300
STACK = np.dtype([("value", "f8", MAX_DEPTH), ("holds", "i8", 1)])
_JOB = np.dtype([(name, "i8") for name in ("code", "length", "table", "lanes", "margins", "truths")])


def evaluate(code: Struct, length: int, table: Struct, lanes: int, lane: int, stack: Struct) -> None:
    """For one lane. The result is `stack.value[0]`, and a condition's truth `stack.holds[0]`. NaN is never true."""
    evaluate_many(code, length, table, lanes, lane, 1, address_of(stack))
    stack.holds[0] = stack.value[0] > 0.0
    if abs(stack.value[0]) == HAIR:
        stack.value[0] = 0.0


def evaluate_many(code: Struct, length: int, table: Struct, lanes: int, first: int, count: int, stack: int) -> None:
    """Run `length` (operation, operand) pairs on `count` lanes. Each level of the stack has a value for each of them,
    and the results are left at its bottom."""
    depth = 0
    for index in range(length):
        op, operand = int(code[2 * index]), code[2 * index + 1]
        depth += 1 if op <= Op.SIGNAL else 0 if op < Op.ADD else -1
        top, above = floats_at(stack + 8 * count * (depth - 1)), floats_at(stack + 8 * count * depth)
        if op == Op.CONSTANT:
            for lane in range(count):
                top[lane] = operand
        elif op == Op.SIGNAL:
            row = int(operand) * lanes + first
            for lane in range(count):
                top[lane] = table[row + lane]
        elif op < Op.ADD:
            for lane in range(count):
                top[lane] = abs(top[lane]) if op == Op.ABS else math.sqrt(top[lane]) if op == Op.SQRT else -top[lane]
        elif Op.AT_MOST <= op <= Op.ABOVE:  # the commonest, in a loop that is plain enough for vector instructions
            sign, tie = sense_of(op)
            for lane in range(count):
                top[lane] = margin_of(top[lane], above[lane], sign, tie)
        else:
            for lane in range(count):
                left, right = top[lane], above[lane]
                top[lane] = math.nan if math.isnan(left) or math.isnan(right) else _combine(op, left, right)


def sense_of(op: int) -> tuple[float, float]:
    """The sign of a comparison from `AT_MOST` to `ABOVE`, and its margin for a tie."""
    return 1.0 if op >= Op.AT_LEAST else -1.0, -HAIR if op in (Op.BELOW, Op.ABOVE) else HAIR


def margin_of(left: float, right: float, sign: float, tie: float) -> float:
    margin = sign * (left - right)
    return tie if margin == 0.0 else margin


def _combine(op: int, left: float, right: float) -> float:
    if op == Op.ADD:
        return left + right
    if op == Op.SUBTRACT:
        return left - right
    if op == Op.MULTIPLY:
        return left * right
    if op == Op.DIVIDE:
        return left / right
    if op in (Op.MIN, Op.AND):
        return min(left, right)
    if op in (Op.MAX, Op.OR):
        return max(left, right)
    apart = abs(left - right) if left != right else -HAIR
    return apart if op == Op.UNEQUAL else -apart


def evaluate_lanes(job_address: int, _unused: int) -> int:
    job, stack = record_at(job_address, _JOB), stack_record(STACK)
    for lane in range(job.lanes):
        evaluate(floats_at(job.code), job.length, floats_at(job.table), job.lanes, lane, stack)
        floats_at(job.margins)[lane] = stack.value[0]
        floats_at(job.truths)[lane] = 1.0 if stack.holds[0] else 0.0
    return 0


ENTRIES = {"loop.evaluator": evaluate_lanes}


@cache
def _entry() -> int:
    return loader.load(object_code(ENTRIES)["loop.evaluator"])


def evaluate_table(
    code: tuple[tuple[Op, float], ...], table: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """A condition's margin and truth in each column of the table."""
    pairs, values = np.array(code, np.float64), np.ascontiguousarray(table, np.float64)
    margins, truths = np.empty(values.shape[1]), np.empty(values.shape[1])
    fields = (pairs.ctypes.data, len(pairs), values.ctypes.data, len(margins), margins.ctypes.data, truths.ctypes.data)
    job = np.array(fields, _JOB)
    loader.call(_entry(), job.ctypes.data, 0)
    return margins, truths != 0.0
