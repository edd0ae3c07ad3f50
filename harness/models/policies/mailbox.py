"""The block that stands in the tick for code in plain Python, which runs elsewhere and at its own rate."""

from enum import IntEnum
from functools import cache
from typing import Annotated, Any

from twinrig.config.fields import Time, Unit
from twinrig.loop.block import Block, block, values_of
from twinrig.loop.jit.primitives import Struct, address_of, fence, floats_at
from twinrig.loop.layout import Clock, Values
from twinrig.sdk.component import BlockSpec, Foreign

ANSWERED_TIME, ANSWERS = "twinrig_answered_time", "twinrig_answers"


class Slot(IntEnum):
    """The places in a mailbox. The inputs follow them, and then the outputs."""

    ASKED = 0  # counts questions; written by the tick
    ANSWERED = 1  # the question that the outputs answer; written by the host
    TIME = 2  # on the policy's clock
    STARTS = 3  # counts the policy's restarts
    LATENCY = 4  # for how long an answer is held back; the host sets it in virtual time
    INPUTS = 5


@cache
def _mailbox_block(reads: tuple[str, ...], writes: tuple[str, ...]) -> Block:
    input_count, output_count = len(reads), len(writes)

    @block(
        reads=reads,
        writes=(*writes, ANSWERED_TIME, ANSWERS),
        parameters=["period"],
        state=["next_s", "asked_s", "is_waiting"],
        memories=[Values],
        own_clock=True,
    )
    def exchange(inputs: Struct, outputs: Struct, own: Struct, state: Struct, clock: Clock, memory: Struct) -> None:
        box, true_time_s = values_of(memory), clock.true_time_s
        if clock.first:
            box[Slot.STARTS] += 1
            outputs.twinrig_answered_time = true_time_s
        has_answer = box[Slot.ANSWERED] == box[Slot.ASKED]
        fence()
        if state.is_waiting and has_answer and true_time_s - state.asked_s >= box[Slot.LATENCY] - 1e-9:
            for index in range(output_count):
                floats_at(address_of(outputs))[index] = box[Slot.INPUTS + input_count + index]
            outputs.twinrig_answered_time, state.is_waiting = state.asked_s, 0.0
            outputs.twinrig_answers += 1
        state.next_s = min(state.next_s, clock.time_s + 2.0 * own.period)  # its clock may have stepped back
        if has_answer and not state.is_waiting and clock.time_s >= state.next_s - 1e-9:
            for index in range(input_count):
                box[Slot.INPUTS + index] = floats_at(address_of(inputs))[index]
            box[Slot.TIME] = clock.time_s
            state.next_s = max(state.next_s + own.period, clock.time_s)
            state.asked_s, state.is_waiting = true_time_s, 1.0
            fence()
            box[Slot.ASKED] += 1

    return exchange


class Hosted(Foreign):
    """The keys of any policy that the supervisor hosts."""

    rate: Annotated[float, Unit("Hz", above=0)]
    latency: Time = 0.0  # of its answers in virtual time; in real time they take as long as they take

    def mailbox_design(self, **more: Any) -> BlockSpec:
        box = [0.0] * (Slot.INPUTS + len(self.reads) + len(self.writes))
        box[Slot.LATENCY] = self.latency
        exchange = _mailbox_block(tuple(self.reads), tuple(self.writes))
        return BlockSpec(exchange, {"period": 1 / self.rate}, self.reads, self.writes, self.connect, [box], **more)
