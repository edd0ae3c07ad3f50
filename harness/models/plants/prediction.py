"""Blocks that run beside any twin: command delay and watchdog, resets to feedback, and the 95 % prediction band."""

import math

from twinrig.loop.axis import Command, Mode
from twinrig.loop.block import block, clamp, values_of
from twinrig.loop.jit.structs import Record, names_of
from twinrig.loop.layout import Clock, Values


class DelayedCommand(Command):
    enabled: float


DELAYED = names_of(DelayedCommand)
_WIDTH = len(DELAYED)

NORMAL_95 = 1.959964


def history_length(delay_s: float, period_s: float) -> int:
    """Return the number of floats that `delay_command` needs as its memory."""
    return (math.ceil(delay_s / period_s) + 2) * _WIDTH


class SentCommand(DelayedCommand):
    fed_time: float


class DelayParameters(Record):
    delay: float
    watchdog_s: float


class DelayState(Record):
    newest: float  # the history's newest slot
    tripped: float  # 1 after the watchdog has expired


@block
def delay_command(
    sent: SentCommand, delayed: DelayedCommand, model: DelayParameters, state: DelayState, clock: Clock, memory: Values
) -> None:
    """Apply the delay and the drive's watchdog to the commands that were sent up to the last tick."""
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
    # Setpoints are interpolated between ticks, so that the delay is continuous and can be fitted.
    weight = max(ticks - whole, 0.0) if history[later] == history[earlier] != Mode.NONE else 0.0
    delayed.mode = history[later]
    delayed.position = history[later + 1] + weight * (history[earlier + 1] - history[later + 1])
    delayed.velocity = history[later + 2] + weight * (history[earlier + 2] - history[later + 2])
    delayed.torque = history[later + 3] + weight * (history[earlier + 3] - history[later + 3])
    delayed.kp, delayed.kd = history[later + 4], history[later + 5]
    delayed.torque_limit, delayed.velocity_limit, delayed.enabled = (
        history[later + 6],
        history[later + 7],
        history[later + 8],
    )


class TwinMotion(Record):
    position: float
    velocity: float


class MeasuredMotion(TwinMotion):
    age: float


class RestartParameters(Record):
    horizon: float


class RestartState(Record):
    started_s: float = -math.inf


@block
def restart(
    feedback: MeasuredMotion, twin: TwinMotion, model: RestartParameters, state: RestartState, clock: Clock
) -> None:
    """Reset the twin to fresh feedback once in each horizon. With an infinite horizon, reset it only at the start."""
    due = math.isinf(state.started_s) or (
        feedback.age == 0.0 and clock.time_s - state.started_s >= model.horizon - 1e-9
    )
    if due:
        twin.position, twin.velocity = feedback.position, feedback.velocity
        state.started_s = clock.time_s


class SquareInputs(Record):
    before: float  # the sum so far
    draw: float  # the prediction of one posterior draw
    best: float  # the prediction of the best fit


class SquareSum(Record):
    squares: float


@block
def add_square(twins: SquareInputs, total: SquareSum, _p: Record, _s: Record, _c: Clock) -> None:
    """Add one posterior draw's squared deviation from the best fit to a running sum."""
    total.squares = twins.before + (twins.draw - twins.best) ** 2


class BandInputs(Record):
    best: float
    squares: float
    velocity: float
    torque: float


class Band(Record):
    low: float
    high: float


class BandParameters(Record):
    draws: float
    noise: float
    nodes: float
    velocity_low: float
    velocity_high: float
    torque_low: float
    torque_high: float


@block
def prediction_band(
    twin: BandInputs, band: Band, grid: BandParameters, _s: Record, _c: Clock, means: Values, sds: Values
) -> None:
    """Compute the 95 % band of a calibrated twin from its posterior draws, model discrepancy and noise.

    `means` and `sds` are grids of the discrepancy over velocity and torque. Outside the grids, its standard deviation
    grows in proportion to the distance from their centre.
    """
    middle = (grid.nodes - 1.0) / 2.0
    row = 2.0 * middle * (twin.velocity - grid.velocity_low) / (grid.velocity_high - grid.velocity_low)
    column = 2.0 * middle * (twin.torque - grid.torque_low) / (grid.torque_high - grid.torque_low)
    if not math.isfinite(row + column):
        band.low = band.high = math.nan
        return
    sd = _interpolate(sds, grid.nodes, row, column) * max(abs(row / middle - 1.0), abs(column / middle - 1.0), 1.0)
    centre = twin.best + _interpolate(means, grid.nodes, row, column)
    half_width = NORMAL_95 * math.sqrt(twin.squares / grid.draws + sd**2 + grid.noise**2)
    band.low, band.high = centre - half_width, centre + half_width


def _interpolate(grid: Values, nodes: float, row: float, column: float) -> float:
    """Interpolate a square grid bilinearly."""
    values, width = values_of(grid), int(nodes)
    row, column = clamp(row, 0.0, nodes - 1.0), clamp(column, 0.0, nodes - 1.0)
    top, left = min(int(row), width - 2), min(int(column), width - 2)
    at = top * width + left
    upper = values[at] + (column - left) * (values[at + 1] - values[at])
    lower = values[at + width] + (column - left) * (values[at + width + 1] - values[at + width])
    return upper + (row - top) * (lower - upper)
