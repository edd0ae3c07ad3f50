"""When a fault acts: by time, by a condition on signals, on a test's demand, or as it did in a recording."""

import math

from twinrig.loop.block import block, values_of
from twinrig.loop.evaluator import STACK, evaluate
from twinrig.loop.jit.primitives import Struct, address_of, floats_at, stack_record
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Values

MAX_SIGNALS = 16
OPERANDS = tuple(f"signal_{index}" for index in range(MAX_SIGNALS))
_EPSILON_S = 1e-10  # times in files are decimal, and ticks are whole nanoseconds


@block(writes=["time"])
def tell_time(_i: Record, outputs: Struct, _p: Record, _s: Record, clock: Clock) -> None:
    outputs.time = clock.time_s


@block(reads=OPERANDS, writes=["holds"], memories=[Values])
def evaluate_condition(signals: Struct, outputs: Struct, _p: Record, _s: Record, _c: Clock, code: Struct) -> None:
    stack = stack_record(STACK)
    evaluate(values_of(code), code.count // 2, floats_at(address_of(signals)), 1, 0, stack)
    outputs.holds = stack.holds[0]


@block(
    reads=["holds"],
    writes=["active", "demanded_s"],
    parameters=["start", "duration", "every", "is_triggered", "repeat"],
    state={"opened_s": math.nan, "held": 0.0, "until_s": -math.inf},
)
def open_window(condition: Struct, window: Struct, fault: Struct, state: Struct, clock: Clock) -> None:
    """A test opens it by ordering `demanded_s`, and closes it by ordering a negative one."""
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
        if condition.holds and not state.held and not is_open and (fault.repeat or math.isnan(state.opened_s)):
            state.opened_s, is_open = clock.time_s, True
        state.held = condition.holds
    window.active = is_open or clock.time_s + _EPSILON_S < state.until_s


@block(writes=["active"], state=["passed"], memories=[Values])
def replay_window(_i: Record, window: Struct, _p: Record, state: Struct, clock: Clock, edges: Struct) -> None:
    """The edges are the times at which it opened and closed, by turns."""
    while state.passed < edges.count and values_of(edges)[int(state.passed)] <= clock.time_s + _EPSILON_S:
        state.passed += 1
    window.active = int(state.passed) % 2


@block(reads=["active"], writes=["time"])
def note_command_fault(window: Struct, axis: Struct, _p: Record, _s: Record, clock: Clock) -> None:
    if window.active:
        axis.time = clock.now_s
