"""Reads and writes one node's objects, as procedures.

Keeps one SDO request outstanding for each node, since a drive drops any that arrives while it has one.
"""

from collections.abc import Callable
from dataclasses import dataclass

from twinrig.drivers.cia402.codec import fill_sdo, is_sdo, push
from twinrig.drivers.cia402.messages import describe_abort, describe_object
from twinrig.drivers.cia402.objects import LAST_SEGMENT, NEXT_SEGMENT, SDO_BYTES, Abort, Id, Nmt, Sdo
from twinrig.loop.axis import NEVER
from twinrig.loop.block import values_of
from twinrig.loop.io.frames import FrameClass, Message, Queue, copy_frame, frame_at, get_unsigned, put_integer
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock
from twinrig.loop.procedure import DeviceError, Procedure, Send, Wait, ask

SETTLE_S = 0.01
_TRIES, _SETTLE_TRIES = 3, 40
_LONGEST_BYTES = 1024

# The table that the decoder shares with the encoder. It holds the time of the node's last answer.
ANSWERED_TABLE = (NEVER,)
STATE = {"request_s": NEVER, "procedure_s": NEVER, "is_held": 0.0, "held_low": 0.0, "held_high": 0.0}
PATIENCE_S = 0.06  # three loops of a slow drive
STOP_PATIENCE_S = 0.03


class Unanswered(DeviceError):
    pass


class Aborted(DeviceError):
    def __init__(self, what: str, code: int) -> None:
        super().__init__(f"it refuses to {what}: {describe_abort(code)}.")
        self.code = code

    @property
    def is_absent(self) -> bool:
        """Drives differ in how they say that they lack an object."""
        return self.code in (Abort.NO_OBJECT, Abort.NO_SUBINDEX, Abort.UNSUPPORTED)


def _address(key: int) -> bytes:
    return (key >> 8).to_bytes(2, "little") + bytes([key & 0xFF])


@dataclass(frozen=True)
class Client:
    node: int

    def command(self, command: Nmt) -> Procedure[None]:
        yield Send(Message(Id.NMT, bytes([command, self.node])))

    def answers(self, message: Message, kind: int, key: int) -> bool:
        """Whether it is the answer of that kind, or an abort, for that object."""
        if not self._is_reply(message) or message.data[1:4] != _address(key):
            return False
        return message.data[0] & Sdo.KIND in (kind, Sdo.ABORT)

    def read_bytes(self, key: int, tries: int = _TRIES) -> Procedure[bytes]:
        what = f"read {describe_object(key)}"
        for _ in range(tries):
            reply = yield from ask(self._request(Sdo.READ, key), lambda m: self.answers(m, Sdo.READ, key), tries=1)
            if reply is None:
                continue
            self.check(reply, what)
            command = reply.data[0]
            if command & Sdo.EXPEDITED:
                return reply.data[4 : SDO_BYTES - (command >> 2 & 3 if command & Sdo.SIZED else 0)]
            content = yield from self._read_segments()
            size = int.from_bytes(reply.data[4:], "little")
            if content is not None and (len(content) == size or not command & Sdo.SIZED):
                return content
        raise Unanswered(f"a request to {what} gets no whole answer. Check the wiring, and that it is the only master.")

    def read(self, key: int) -> Procedure[int]:
        """Unsigned."""
        return int.from_bytes((yield from self.read_bytes(key)), "little")

    def read_until(self, key: int, holds: Callable[[int], bool]) -> Procedure[int]:
        """For a drive that takes some time to follow. The last value read, which may still not be the one wanted."""
        for _ in range(_SETTLE_TRIES):
            if holds(value := (yield from self.read(key))):
                break
            yield Wait(SETTLE_S)
        return value

    def read_if_present(self, key: int) -> Procedure[bytes | None]:
        try:
            return (yield from self.read_bytes(key))
        except Aborted as abort:
            if abort.is_absent:
                return None
            raise

    def write(self, key: int, size: int, value: int) -> Procedure[None]:
        content = (value % (1 << 8 * size)).to_bytes(size, "little")
        request = self._request(Sdo.WRITE | (4 - size) << 2 | Sdo.EXPEDITED | Sdo.SIZED, key, content)
        what = f"set {describe_object(key)} to {value if abs(value) < 1 << 16 else hex(value)}"
        reply = yield from ask(request, lambda message: self.answers(message, Sdo.WRITTEN, key))
        if reply is None:
            raise Unanswered(f"a request to {what} goes unanswered. Check the wiring, and that it is the only master.")
        self.check(reply, what)

    @staticmethod
    def check(reply: Message, what: str) -> None:
        if reply.data[0] & Sdo.KIND == Sdo.ABORT:
            raise Aborted(what, int.from_bytes(reply.data[4:], "little"))

    def _read_segments(self) -> Procedure[bytes | None]:
        """None if the transfer broke off. A segment cannot be asked for twice."""
        content, toggle = b"", 0
        while len(content) <= _LONGEST_BYTES:
            reply = yield from ask(self._request(NEXT_SEGMENT | toggle, 0), self._is_reply, tries=1)
            if reply is None or reply.data[0] & (Sdo.KIND | Sdo.TOGGLE) != Sdo.SEGMENT | toggle:
                return None
            segment = reply.data[1 : SDO_BYTES - (reply.data[0] >> 1 & 7)]
            content += segment
            if reply.data[0] & LAST_SEGMENT:
                return content
            if not segment:
                return None
            toggle ^= Sdo.TOGGLE
        return None

    def _request(self, command: int, key: int, content: bytes = b"") -> Message:
        return Message(Id.SDO_REQUEST + self.node, bytes([command]) + _address(key) + content.ljust(4, b"\0"))

    def _is_reply(self, message: Message) -> bool:
        return message.id == Id.SDO_REPLY + self.node and len(message.data) == SDO_BYTES and not message.flags


def note_answer(answered: Struct, clock: Clock) -> None:
    values_of(answered)[0] = max(values_of(answered)[0], clock.now_s)


def is_free(state: Struct, clock: Clock, answered: Struct, patience_s: float) -> bool:
    return bool(values_of(answered)[0] > state.request_s or clock.now_s - state.request_s >= patience_s)


def request(
    key: int, size: int, value: int, role: int, own: Struct, state: Struct, clock: Clock, frames: Queue
) -> None:
    """A write, or with a `size` of 0 a read."""
    frame = push(frames, clock, own, Id.SDO_REQUEST + int(own.node), SDO_BYTES, role)
    fill_sdo(frame, Sdo.WRITE if size else Sdo.READ, key, size, value)
    state.request_s = clock.now_s


def hold_procedures_request(own: Struct, state: Struct, frames: Queue) -> None:
    """Take a procedure's request out of this tick's frames, until `release_request` finds the channel free."""
    count, frames.count = frames.count, 0
    for index in range(count):
        frame = frame_at(frames, index)
        if is_sdo(frame, Id.SDO_REQUEST, own.node) and frame.role == FrameClass.SETUP:
            state.is_held, state.held_low, state.held_high = 1.0, get_unsigned(frame, 0, 4), get_unsigned(frame, 4, 4)
        else:
            copy_frame(frame_at(frames, frames.count), frame)
            frames.count += 1


def release_request(own: Struct, state: Struct, clock: Clock, frames: Queue) -> Struct:
    frame = push(frames, clock, own, Id.SDO_REQUEST + int(own.node), SDO_BYTES, FrameClass.SETUP)
    put_integer(frame, 0, 4, int(state.held_low))
    put_integer(frame, 4, 4, int(state.held_high))
    state.is_held, state.request_s, state.procedure_s = 0.0, clock.now_s, clock.now_s
    return frame
