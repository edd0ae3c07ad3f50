"""Keeps one SDO request outstanding for each node, since a drive drops any that arrives while it has one."""

from twinrig.drivers.cia402.codec import fill_sdo, is_sdo, push
from twinrig.drivers.cia402.objects import SDO_BYTES, Id, Sdo
from twinrig.loop.axis import NEVER
from twinrig.loop.block import values_of
from twinrig.loop.frames import Role, copy_frame, frame_at, get_unsigned, put_integer
from twinrig.loop.primitives import Record

# The table that the decoder shares with the encoder. It holds the time of the node's last answer.
ANSWERED_TABLE = (NEVER,)
STATE = {"request_s": NEVER, "procedure_s": NEVER, "is_held": 0.0, "held_low": 0.0, "held_high": 0.0}
PATIENCE_S = 0.06  # three loops of a slow drive
STOP_PATIENCE_S = 0.03


def note_answer(answered: Record, clock: Record) -> None:
    values_of(answered)[0] = max(values_of(answered)[0], clock.now_s)


def is_free(state: Record, clock: Record, answered: Record, patience_s: float) -> bool:
    return bool(values_of(answered)[0] > state.request_s or clock.now_s - state.request_s >= patience_s)


def request(
    key: int, size: int, value: int, role: int, own: Record, state: Record, clock: Record, frames: Record
) -> None:
    """A write, or with a `size` of 0 a read."""
    frame = push(frames, clock, own, Id.SDO_REQUEST + int(own.node), SDO_BYTES, role)
    fill_sdo(frame, Sdo.WRITE if size else Sdo.READ, key, size, value)
    state.request_s = clock.now_s


def hold_procedures_request(own: Record, state: Record, frames: Record) -> None:
    """Take a procedure's request out of this tick's frames, until `release_request` finds the channel free."""
    count, frames.count = frames.count, 0
    for index in range(count):
        frame = frame_at(frames, index)
        if is_sdo(frame, Id.SDO_REQUEST, own.node) and frame.role == Role.SETUP:
            state.is_held, state.held_low, state.held_high = 1.0, get_unsigned(frame, 0, 4), get_unsigned(frame, 4, 4)
        else:
            copy_frame(frame_at(frames, frames.count), frame)
            frames.count += 1


def release_request(own: Record, state: Record, clock: Record, frames: Record) -> Record:
    frame = push(frames, clock, own, Id.SDO_REQUEST + int(own.node), SDO_BYTES, Role.SETUP)
    put_integer(frame, 0, 4, int(state.held_low))
    put_integer(frame, 4, 4, int(state.held_high))
    state.is_held, state.request_s, state.procedure_s = 0.0, clock.now_s, clock.now_s
    return frame
