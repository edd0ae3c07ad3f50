"""A feed-forward network as a list of operations on one array of 32-bit floats, and their evaluation in the tick."""

import math
from enum import IntEnum

import numpy as np

from twinrig.loop.jit.primitives import float32s_at
from twinrig.loop.jit.structs import Array

COLUMNS = 6  # of an operation: its code, the offsets of its result and its two operands, and their two sizes
_ONE, _ZERO = np.float32(1.0), np.float32(0.0)


class Operation(IntEnum):
    DENSE = 0  # the second operand is the bias, followed by a row of weights for each input
    GATHER = 1  # the first operand has the offset of each element
    ADD = 2
    SUB = 3
    MUL = 4
    DIV = 5
    MIN = 6
    MAX = 7
    SIGMOID = 8  # this and all that follow take one operand
    TANH = 9
    EXP = 10
    EXPM1 = 11
    LOG1P = 12
    SQRT = 13
    ABS = 14
    ERF = 15


def run_network(operations: Array[float], count: int, memory: int) -> None:
    """Run the operations on the floats at the address `memory`."""
    for index in range(count):
        at = COLUMNS * index
        code, size = int(operations[at]), int(operations[at + 4])
        result = float32s_at(memory + 4 * int(operations[at + 1]))
        first, second = float32s_at(memory + 4 * int(operations[at + 2])), memory + 4 * int(operations[at + 3])
        if code == Operation.DENSE:
            _dense(result, first, second, size, int(operations[at + 5]))
        elif code == Operation.GATHER:
            for element in range(size):
                result[element] = float32s_at(memory)[int(first[element])]
        elif code < Operation.SIGMOID:
            _combine(code, result, first, float32s_at(second), size)
        else:
            for element in range(size):
                result[element] = _function(code, first[element])


def _dense(result: Array[float], inputs: Array[float], weights: int, size: int, input_count: int) -> None:
    """Add up the rows of weights, four at a time. Unlike dot products, that vectorises without reordering a sum."""
    for element in range(size):
        result[element] = float32s_at(weights)[element]
    for index in range(0, input_count - 3, 4):
        rows = float32s_at(weights + 4 * size * (index + 1))
        a, b, c, d = inputs[index], inputs[index + 1], inputs[index + 2], inputs[index + 3]
        for n in range(size):
            result[n] += (a * rows[n] + b * rows[size + n]) + (c * rows[2 * size + n] + d * rows[3 * size + n])
    for index in range(input_count - input_count % 4, input_count):
        row, factor = float32s_at(weights + 4 * size * (index + 1)), inputs[index]
        for n in range(size):
            result[n] += factor * row[n]


def _combine(code: int, result: Array[float], first: Array[float], second: Array[float], size: int) -> None:
    for element in range(size):
        left, right = first[element], second[element]
        if code <= Operation.SUB:
            result[element] = left + right if code == Operation.ADD else left - right
        elif code <= Operation.DIV:
            result[element] = left * right if code == Operation.MUL else left / right
        else:  # NaN in either operand is passed on
            takes_right = right < left if code == Operation.MIN else right > left
            result[element] = right if takes_right or right != right else left


def _function(code: int, value: float) -> float:
    if code == Operation.SIGMOID:
        return float(_ONE / (_ONE + math.exp(-value)))
    if code == Operation.TANH:
        return math.tanh(value)
    if code == Operation.EXP:
        return math.exp(value)
    if code == Operation.EXPM1:
        return math.expm1(value) if value != _ZERO else value  # half of an ELU's elements are 0 here
    if code == Operation.LOG1P:
        return math.log1p(value)
    if code == Operation.SQRT:
        return math.sqrt(value)
    return abs(value) if code == Operation.ABS else math.erf(value)
