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
from twinrig.loop.jit.structs import Array, Record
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


def accept_reply(
    outputs: ReplyOutputs, state: MailboxState, clock: Clock, mailbox: Array[float], latency_s: float
) -> bool:
    """Return whether the reply to the last request is to be used in this tick, and count it if so."""
    if clock.first and not state.is_waiting:
        mailbox[Slot.STARTS] += 1
        outputs.twinrig_answered_time = clock.true_time_s
    has_reply = mailbox[Slot.ANSWERED] == mailbox[Slot.ASKED]
    fence()
    if not (state.is_waiting and has_reply and clock.true_time_s - state.asked_s >= latency_s - 1e-9):
        return False
    outputs.twinrig_answered_time, state.is_waiting = state.asked_s, 0.0
    outputs.twinrig_answers += 1
    return True


def is_request_due(parameters: MailboxParameters, state: MailboxState, clock: Clock, mailbox: Array[float]) -> bool:
    state.next_s = min(state.next_s, clock.time_s + 2.0 * parameters.period)  # the clock may have stepped back
    is_free = mailbox[Slot.ANSWERED] == mailbox[Slot.ASKED] and not state.is_waiting
    return is_free and clock.time_s >= state.next_s - 1e-9


def post_request(parameters: MailboxParameters, state: MailboxState, clock: Clock, mailbox: Array[float]) -> None:
    """Ask for a reply to the inputs, which must be in the mailbox already."""
    mailbox[Slot.TIME] = clock.time_s
    state.next_s = max(state.next_s + parameters.period, clock.time_s)
    state.asked_s, state.is_waiting = clock.true_time_s, 1.0
    fence()
    mailbox[Slot.ASKED] += 1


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
        mailbox = values_of(memory)
        if accept_reply(outputs, state, clock, mailbox, mailbox[Slot.LATENCY]):
            for index in range(output_count):
                floats_at(address_of(outputs))[index] = mailbox[Slot.INPUTS + input_count + index]
        if is_request_due(parameters, state, clock, mailbox):
            for index in range(input_count):
                mailbox[Slot.INPUTS + index] = floats_at(address_of(inputs))[index]
            post_request(parameters, state, clock, mailbox)

    return exchange


class Hosted(Foreign):
    """The keys of a policy that runs at its own rate, usually outside the tick."""

    rate: Annotated[float, Unit("Hz", above=0)] = Field(description="The highest rate at which the policy is called.")
    latency: Time = Field(
        default=0.0,
        description="The time that a call takes. Outside the tick and in real time, the actual time applies instead.",
    )

    def mailbox_spec(
        self, start: Callable[[], HostedPolicy], files: Sequence[Path], code: UserCode | None = None
    ) -> BlockSpec:
        """Return the mailbox block for a policy that `start` creates."""
        sizes = (len(self.inputs), len(self.outputs))
        return BlockSpec(
            _mailbox_block(tuple(self.inputs), tuple(self.outputs)),
            {"period": 1 / self.rate},
            self.inputs,
            self.outputs,
            self.connect,
            hosted=start,
            files=files,
            code=code,
            lane_tables=[self.empty_mailbox(*sizes)],
            exchanged=sizes,
        )

    def empty_mailbox(self, input_count: int, output_count: int) -> list[float]:
        mailbox = [0.0] * (Slot.INPUTS + input_count + output_count)
        mailbox[Slot.LATENCY] = self.latency
        return mailbox
