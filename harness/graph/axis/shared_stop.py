"""The end of a stop that several axes share: they stay powered until none has moved for a while."""

import math

from twinrig.loop.block import block
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase
from twinrig.loop.program import Program

# A robot is at rest when its stop begins too, and takes a moment to start sinking.
SETTLING_S = 0.25
WIRING = {"moved_s": "stop:moved_s", "is_settled": "stop:is_settled"}


class Settling(Record):
    moved_s: float  # when any of the axes last moved
    is_settled: float


class SettlingState(Record):
    began_s: float = math.nan


@block
def await_settling(_i: Record, axes: Settling, _p: Record, state: SettlingState, clock: Clock) -> None:
    """Decide for all the axes before any of them acts, so that they are disabled in the same tick."""
    if math.isnan(state.began_s):
        state.began_s = clock.now_s
    axes.is_settled = clock.now_s - max(axes.moved_s, state.began_s) >= SETTLING_S


def wire_settling(program: Program) -> None:
    program.add("stop:settling", await_settling, "", WIRING, phases=Phase.STOPPING)
