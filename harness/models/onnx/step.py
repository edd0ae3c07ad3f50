"""The block of an ONNX policy. It builds the observation, has the network evaluated, and applies the action.

The observation and the network's last output are kept in a mailbox, whether the tick or ONNX Runtime evaluates it.
"""

import math
from functools import cache

from twinrig.loop.arrays import elements
from twinrig.loop.block import VALUES_BYTES, Block, block, clamp, values_of
from twinrig.loop.jit.primitives import address_of, float32s_at, floats_at
from twinrig.loop.jit.structs import Array, Record, names_of
from twinrig.loop.layout import Clock, Values
from twinrig.models.onnx.layout import OBSERVED_COLUMNS, Layout, Source
from twinrig.models.onnx.operations import COLUMNS, run_network
from twinrig.models.policies.mailbox import (
    ANSWERED_TIME,
    ANSWERS,
    MailboxParameters,
    MailboxState,
    ReplyOutputs,
    Slot,
    accept_reply,
    is_request_due,
    post_request,
)


class Sizes(MailboxParameters):
    """The first parameters. They are followed by four numbers for each action, the gains, and the constants."""

    action_count: float
    gain_count: float
    inputs_at: float  # in the network's memory, or -1 if ONNX Runtime evaluates it
    outputs_at: float
    starts_at_once: float


_FIRST_ACTION = len(names_of(Sizes))


def parameters_of(layout: Layout, period_s: float, inputs_at: int, outputs_at: int) -> dict[str, float]:
    sizes = (period_s, len(layout.actions), len(layout.gains), inputs_at, outputs_at, float(layout.starts_at_once))
    numbers = [number for one in layout.actions for number in (one.offset, one.scale, one.low, one.high)]
    numbers += [*layout.gains, *layout.constants]
    return dict(zip((*names_of(Sizes), *elements("number", len(numbers))), (*sizes, *numbers), strict=True))


def _down(quaternion: Array[float], first: int, axis: float) -> float:
    """Return one component of the unit down vector, in the frame that the quaternion turns the world into."""
    w, x, y, z = quaternion[first], quaternion[first + 1], quaternion[first + 2], quaternion[first + 3]
    part = 2 * (w * y - x * z) if axis == 0 else -2 * (y * z + w * x) if axis == 1 else x * x + y * y - w * w - z * z
    return part / (w * w + x * x + y * y + z * z)


def _observe(signals: Array[float], sizes: Sizes, clock: Clock, mailbox: Values, terms: Values) -> None:
    observation, rows = floats_at(address_of(mailbox) + VALUES_BYTES + 8 * Slot.INPUTS), values_of(terms)
    count, first_constant = (
        terms.count // OBSERVED_COLUMNS,
        int(_FIRST_ACTION + 4 * sizes.action_count + sizes.gain_count),
    )
    for number in range(count):
        at = OBSERVED_COLUMNS * number
        source, index, argument, offset = rows[at], int(rows[at + 1]), rows[at + 2], rows[at + 3]
        if source == Source.SIGNAL:
            value = signals[index] - offset
        elif source == Source.CONSTANT:
            value = floats_at(address_of(sizes))[first_constant + index] - offset
        elif source == Source.LAST_ACTION:
            value = observation[count + index] - offset
        elif source == Source.GRAVITY:
            value = _down(signals, index, argument) - offset
        elif source == Source.PHASE:
            value = math.cos(math.tau * argument * clock.time_s + offset)
        else:
            value = observation[index]
        observation[number] = clamp(value * rows[at + 4], rows[at + 5], rows[at + 6])


def _repeat_first_observation(mailbox: Values, terms: Values) -> None:
    """Fill each history with its newest value, which is the only one so far."""
    values, rows = values_of(mailbox), values_of(terms)
    for number in range(terms.count // OBSERVED_COLUMNS - 1, -1, -1):
        if rows[OBSERVED_COLUMNS * number] == Source.OLDER:
            values[Slot.INPUTS + number] = values[Slot.INPUTS + int(rows[OBSERVED_COLUMNS * number + 1])]


def _evaluate(sizes: Sizes, mailbox: Array[float], count: int, operations: Values, memory: Values) -> None:
    address = address_of(memory) + VALUES_BYTES
    for index in range(count):
        float32s_at(address)[int(sizes.inputs_at) + index] = mailbox[Slot.INPUTS + index]
    run_network(values_of(operations), operations.count // COLUMNS, address)
    for index in range(int(sizes.action_count)):
        mailbox[Slot.INPUTS + count + index] = float32s_at(address)[int(sizes.outputs_at) + index]
    mailbox[Slot.ANSWERED] = mailbox[Slot.ASKED]


def _act(commands: Array[float], sizes: Sizes, mailbox: Array[float], count: int) -> None:
    numbers, action_count = floats_at(address_of(sizes)), int(sizes.action_count)
    for index in range(action_count):
        at = _FIRST_ACTION + 4 * index
        command = numbers[at] + numbers[at + 1] * mailbox[Slot.INPUTS + count + index]
        commands[index] = clamp(command, numbers[at + 2], numbers[at + 3])
    for index in range(int(sizes.gain_count)):
        commands[action_count + index] = numbers[_FIRST_ACTION + 4 * action_count + index]


def step_onnx(
    inputs: Record,
    outputs: ReplyOutputs,
    sizes: Sizes,
    state: MailboxState,
    clock: Clock,
    own: Values,
    terms: Values,
    operations: Values,
    memory: Values,
) -> None:
    mailbox, count, commands = values_of(own), terms.count // OBSERVED_COLUMNS, floats_at(address_of(outputs))
    latency_s = 0.0 if sizes.starts_at_once and not outputs.twinrig_answers else mailbox[Slot.LATENCY]
    if accept_reply(outputs, state, clock, mailbox, latency_s):
        _act(commands, sizes, mailbox, count)
        latency_s = mailbox[Slot.LATENCY]
    if not is_request_due(sizes, state, clock, mailbox):
        return
    is_first = not outputs.twinrig_answers
    for index in range(int(sizes.action_count) if is_first else 0):
        mailbox[Slot.INPUTS + count + index] = 0.0
    _observe(floats_at(address_of(inputs)), sizes, clock, own, terms)
    if is_first:
        _repeat_first_observation(own, terms)
        if sizes.starts_at_once:  # or else a position of 0 would be commanded until ONNX Runtime answers
            _act(commands, sizes, mailbox, count)
    post_request(sizes, state, clock, mailbox)
    if sizes.inputs_at >= 0:
        _evaluate(sizes, mailbox, count, operations, memory)
        if accept_reply(outputs, state, clock, mailbox, latency_s):
            _act(commands, sizes, mailbox, count)


@cache
def onnx_block(reads: tuple[str, ...], writes: tuple[str, ...], parameters: tuple[str, ...]) -> Block:
    outputs = (*writes, ANSWERED_TIME, ANSWERS)
    return block(reads=reads, writes=outputs, parameters=parameters, own_clock=True)(step_onnx)
