"""The mailbox through which the tick exchanges inputs and outputs with a policy that runs outside it."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import Field

from twinrig.config.fields import Time, Unit
from twinrig.config.user_code import UserCode
from twinrig.loop.block import Block, block, values_of
from twinrig.loop.jit.primitives import address_of, fence, floats_at
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Values
from twinrig.sdk.component import BlockSpec, Foreign, HostedPolicy

ANSWERED_TIME, ANSWERS = "twinrig_answered_time", "twinrig_answers"


class Slot(IntEnum):
    """The indices in a mailbox. The inputs follow them, and then the outputs."""

    ASKED = 0  # the number of requests; written by the tick
    ANSWERED = 1  # the request that the outputs belong to; written by the host
    TIME = 2  # on the policy's clock
    STARTS = 3  # the number of times that the policy has started
    LATENCY = 4  # the delay before a reply is used; set by the host in virtual time
    INPUTS = 5


class ReplyOutputs(Record):
    """The outputs that follow the policy's own."""

    twinrig_answered_time: float  # when the request behind the latest reply was made
    twinrig_answers: float  # the number of replies


class MailboxParameters(Record):
    period: float


class MailboxState(Record):
    next_s: float  # when the next request is due
    asked_s: float  # when the last request was made
    is_waiting: float


@cache
def _mailbox_block(reads: tuple[str, ...], writes: tuple[str, ...]) -> Block:
    input_count, output_count = len(reads), len(writes)

    @block(reads=reads, writes=(*writes, ANSWERED_TIME, ANSWERS), own_clock=True)
    def exchange(
        inputs: Record,
        outputs: ReplyOutputs,
        parameters: MailboxParameters,
        state: MailboxState,
        clock: Clock,
        memory: Values,
    ) -> None:
        mailbox, true_time_s = values_of(memory), clock.true_time_s
        if clock.first:
            mailbox[Slot.STARTS] += 1
            outputs.twinrig_answered_time = true_time_s
        has_reply = mailbox[Slot.ANSWERED] == mailbox[Slot.ASKED]
        fence()
        if state.is_waiting and has_reply and true_time_s - state.asked_s >= mailbox[Slot.LATENCY] - 1e-9:
            for index in range(output_count):
                floats_at(address_of(outputs))[index] = mailbox[Slot.INPUTS + input_count + index]
            outputs.twinrig_answered_time, state.is_waiting = state.asked_s, 0.0
            outputs.twinrig_answers += 1
        state.next_s = min(state.next_s, clock.time_s + 2.0 * parameters.period)  # the clock may have stepped back
        if has_reply and not state.is_waiting and clock.time_s >= state.next_s - 1e-9:
            for index in range(input_count):
                mailbox[Slot.INPUTS + index] = floats_at(address_of(inputs))[index]
            mailbox[Slot.TIME] = clock.time_s
            state.next_s = max(state.next_s + parameters.period, clock.time_s)
            state.asked_s, state.is_waiting = true_time_s, 1.0
            fence()
            mailbox[Slot.ASKED] += 1

    return exchange


class Hosted(Foreign):
    """The keys of a policy that the supervisor runs outside the tick, at its own rate."""

    rate: Annotated[float, Unit("Hz", above=0)] = Field(description="The highest rate at which the policy is called.")
    latency: Time = Field(
        default=0.0,
        description="The time that a call takes in virtual time; in real time the actual computing time applies.",
    )

    def mailbox_spec(
        self, start: Callable[[], HostedPolicy], files: Sequence[Path], code: UserCode | None = None
    ) -> BlockSpec:
        """Return the mailbox block for a policy that `start` creates."""
        mailbox = [0.0] * (Slot.INPUTS + len(self.reads) + len(self.writes))
        mailbox[Slot.LATENCY] = self.latency
        exchange = _mailbox_block(tuple(self.reads), tuple(self.writes))
        return BlockSpec(
            exchange,
            {"period": 1 / self.rate},
            self.reads,
            self.writes,
            self.connect,
            [mailbox],
            hosted=start,
            files=files,
            code=code,
        )
