"""The window in which a fault acts: set by time, by a condition on signals, by a test, or by a recording."""

import math
from functools import cache

from twinrig.loop.arrays import elements
from twinrig.loop.block import Block, block, values_of
from twinrig.loop.evaluator import STACK, evaluate
from twinrig.loop.jit.primitives import address_of, floats_at, stack_record
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Values
from twinrig.sdk.fault import Window

MAX_SIGNALS = 128
_USUAL_SIGNALS = 16
TIME = "time"  # the row of the run's time, which conditions can read
_EPSILON_S = 1e-10  # times in files are decimal, and ticks are whole nanoseconds


class Time(Record):
    time: float


@block
def publish_time(_i: Record, outputs: Time, _p: Record, _s: Record, clock: Clock) -> None:
    outputs.time = clock.time_s


class Condition(Record):
    holds: float


def room_for(count: int) -> int:
    """Return the number of inputs of the block that evaluates so many signals. Few sizes mean little compiling."""
    return _USUAL_SIGNALS if count <= _USUAL_SIGNALS else MAX_SIGNALS


@cache
def condition_block(size: int) -> Block:
    return block(reads=elements("signal", size))(evaluate_condition)


def evaluate_condition(signals: Record, outputs: Condition, _p: Record, _s: Record, _c: Clock, code: Values) -> None:
    stack = stack_record(STACK)
    evaluate(values_of(code), code.count // 2, floats_at(address_of(signals)), 1, 0, stack)
    outputs.holds = stack.holds[0]


class WindowOutputs(Window):
    demanded_s: float  # a test writes a duration here to open the window, or a negative one to close it


class Schedule(Record):
    start: float
    duration: float
    every: float
    is_triggered: float  # 1 if the fault has a `when`
    repeat: float


class WindowState(Record):
    opened_s: float = math.nan
    was_true: float  # whether the condition was true in the previous tick
    until_s: float = -math.inf  # the end of the window that a test opened


@block
def open_window(condition: Condition, window: WindowOutputs, fault: Schedule, state: WindowState, clock: Clock) -> None:
    """Decide whether the fault is active in this tick."""
    if window.demanded_s:
        state.until_s, window.demanded_s = clock.time_s + window.demanded_s, 0.0
    elapsed_s = clock.time_s - fault.start + _EPSILON_S
    if elapsed_s < 0.0:
        is_open = False
    elif not fault.is_triggered:
        is_open = (elapsed_s % fault.every if math.isfinite(fault.every) else elapsed_s) < fault.duration
    elif math.isinf(fault.duration):
        is_open = condition.holds != 0.0
    else:
        is_open = clock.time_s - state.opened_s + _EPSILON_S < fault.duration
        if condition.holds and not state.was_true and not is_open and (fault.repeat or math.isnan(state.opened_s)):
            state.opened_s, is_open = clock.time_s, True
        state.was_true = condition.holds
    window.active = is_open or clock.time_s + _EPSILON_S < state.until_s


class ReplayState(Record):
    passed: float  # the number of edges so far


@block
def replay_window(_i: Record, window: Window, _p: Record, state: ReplayState, clock: Clock, edges: Values) -> None:
    """Open and close the window as in a recording. `edges` alternates between opening and closing times."""
    while state.passed < edges.count and values_of(edges)[int(state.passed)] <= clock.time_s + _EPSILON_S:
        state.passed += 1
    window.active = int(state.passed) % 2


@block
def stamp_command_fault(window: Window, axis: Time, _p: Record, _s: Record, clock: Clock) -> None:
    """Record when a fault on the axis's command frames was last active."""
    if window.active:
        axis.time = clock.now_s
