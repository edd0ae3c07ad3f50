"""What stands around any twin: the delay and the watchdog before it, and its restarts from readback.

The 95% band about a calibrated twin's prediction, from draws of its posterior and from its discrepancy.
"""

import math

from twinrig.loop.axis import COMMAND, Mode
from twinrig.loop.block import block, clamp, values_of
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Values

DELAYED = (*COMMAND, "enabled")
_WIDTH = len(DELAYED)

NORMAL_95 = 1.959964


def history_length(delay_s: float, period_s: float) -> int:
    return (math.ceil(delay_s / period_s) + 2) * _WIDTH


@block(
    reads=(*DELAYED, "fed_time"),
    writes=DELAYED,
    parameters=["delay", "watchdog_s"],
    state=["newest", "tripped"],
    memories=[Values],
)
def await_command(sent: Struct, felt: Struct, model: Struct, state: Struct, clock: Clock, memory: Struct) -> None:
    """What the motor feels now, of the commands that were sent up to the last tick."""
    if not sent.enabled:
        state.tripped = 0.0
    elif clock.now_s - clock.dt_s - sent.fed_time > model.watchdog_s + 1e-9:
        state.tripped = 1.0
    history, slots = values_of(memory), memory.count // _WIDTH
    state.newest = state.newest + 1 if state.newest + 1 < slots else 0
    newest = int(state.newest)
    enabled = 0.0 if state.tripped else sent.enabled
    values = (
        sent.mode,
        sent.position,
        sent.velocity,
        sent.torque,
        sent.kp,
        sent.kd,
        sent.torque_limit,
        sent.velocity_limit,
        enabled,
    )
    for index in range(_WIDTH):
        history[newest * _WIDTH + index] = values[index]
    ticks = min(model.delay / clock.dt_s, slots - 2.0)
    whole = int(ticks + 1e-9)
    later, earlier = (newest - whole) % slots * _WIDTH, (newest - whole - 1) % slots * _WIDTH
    # Between two ticks the setpoints are blended, so that the delay can be fitted like any other parameter.
    share = max(ticks - whole, 0.0) if history[later] == history[earlier] != Mode.NONE else 0.0
    felt.mode = history[later]
    felt.position = history[later + 1] + share * (history[earlier + 1] - history[later + 1])
    felt.velocity = history[later + 2] + share * (history[earlier + 2] - history[later + 2])
    felt.torque = history[later + 3] + share * (history[earlier + 3] - history[later + 3])
    felt.kp, felt.kd = history[later + 4], history[later + 5]
    felt.torque_limit, felt.velocity_limit, felt.enabled = history[later + 6], history[later + 7], history[later + 8]


@block(
    reads=["position", "velocity", "age"],
    writes=["position", "velocity"],
    parameters=["horizon"],
    state={"started_s": -math.inf},
)
def restart(readback: Struct, twin: Struct, model: Struct, state: Struct, clock: Clock) -> None:
    """With an endless horizon, this starts a twin once and lets it run free."""
    due = math.isinf(state.started_s) or (
        readback.age == 0.0 and clock.time_s - state.started_s >= model.horizon - 1e-9
    )
    if due:
        twin.position, twin.velocity = readback.position, readback.velocity
        state.started_s = clock.time_s


@block(reads=["before", "draw", "best"], writes=["squares"])
def add_square(twins: Struct, total: Struct, _p: Record, _s: Record, _c: Clock) -> None:
    total.squares = twins.before + (twins.draw - twins.best) ** 2


@block(
    reads=["best", "squares", "velocity", "torque"],
    writes=["low", "high"],
    parameters=["draws", "noise", "nodes", "velocity_low", "velocity_high", "torque_low", "torque_high"],
    memories=[Values, Values],
)
def span_band(twin: Struct, band: Struct, grid: Struct, _s: Record, _c: Clock, means: Struct, sds: Struct) -> None:
    """The grids hold the discrepancy over the twin's velocity and torque. Beyond them its deviation goes on growing."""
    middle = (grid.nodes - 1.0) / 2.0
    row = 2.0 * middle * (twin.velocity - grid.velocity_low) / (grid.velocity_high - grid.velocity_low)
    column = 2.0 * middle * (twin.torque - grid.torque_low) / (grid.torque_high - grid.torque_low)
    if not math.isfinite(row + column):
        band.low = band.high = math.nan
        return
    sd = _between_nodes(sds, grid.nodes, row, column) * max(abs(row / middle - 1.0), abs(column / middle - 1.0), 1.0)
    centre = twin.best + _between_nodes(means, grid.nodes, row, column)
    half = NORMAL_95 * math.sqrt(twin.squares / grid.draws + sd**2 + grid.noise**2)
    band.low, band.high = centre - half, centre + half


def _between_nodes(grid: Struct, nodes: float, row: float, column: float) -> float:
    values, width = values_of(grid), int(nodes)
    row, column = clamp(row, 0.0, nodes - 1.0), clamp(column, 0.0, nodes - 1.0)
    top, left = min(int(row), width - 2), min(int(column), width - 2)
    at = top * width + left
    upper: float = values[at] + (column - left) * (values[at + 1] - values[at])
    lower: float = values[at + width] + (column - left) * (values[at + width + 1] - values[at + width])
    return upper + (row - top) * (lower - upper)
