"""The frames that the host's blocks and the emulator share, and what the host's own commands amount to."""

import math

from twinrig.drivers.cia402.layout import CAN_ID, COUNT, ENTRIES, LENGTH, MODES, STRIDE
from twinrig.drivers.cia402.objects import MODE_CODE_SUM, SDO_BYTES, Id, Nmt, Obj, Sdo, Word, word_of
from twinrig.loop.axis import SENT, Mode
from twinrig.loop.block import block, clamp, values_of
from twinrig.loop.io.frames import Disposition, Frame, Queue, frame_at, get_unsigned, push_frame, put_integer, to_signed
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase, Values

# The SI value of one count of each kind.
STEPS = ("position_step_rad", "velocity_step_rad_s", "torque_step_nm", "current_step_a")
RAD_S_PER_RPM = math.tau / 60
_REGISTERS = ("mode", "position", "velocity", "torque", "velocity_offset", "torque_offset")


def to_counts(value: float, step: float, bits: int) -> int:
    """Saturates. A NaN, which the wire cannot say, becomes 0."""
    counts, half = value / step, float(1 << (bits - 1))
    return 0 if math.isnan(counts) else round(clamp(counts, -half, half - 1.0))


def unwrap(counts: int, previous: float) -> float:
    """A position of 32 bits, taken as the one nearest to the last."""
    return previous + to_signed(counts - int(previous), 32)


def is_sdo(frame: Frame, base: int, node: float) -> bool:
    return bool(frame.id == base + int(node) and frame.length == SDO_BYTES and frame.flags == 0)


def sdo_key(frame: Frame) -> int:
    return get_unsigned(frame, 1, 2) << 8 | get_unsigned(frame, 3, 1)


def expedited_size(frame: Frame, kind: int) -> int:
    """How many bytes of value an SDO of that kind carries in itself: 4 if it does not say, 0 if it is another kind."""
    command = get_unsigned(frame, 0, 1)
    if command & Sdo.KIND != kind or not command & Sdo.EXPEDITED:
        return 0
    return 4 - (command >> 2 & 3) if command & Sdo.SIZED else 4


def fill_sdo(frame: Frame, kind: int, key: int, size: int, value: int) -> None:
    """With a `size` of 0 it carries no value."""
    put_integer(frame, 0, 1, kind | ((4 - size) << 2 | Sdo.EXPEDITED | Sdo.SIZED if size else 0))
    put_integer(frame, 1, 2, key >> 8)
    put_integer(frame, 3, 1, key & 0xFF)
    put_integer(frame, 4, size, value)


def push(frames: Queue, clock: Clock, own: Struct, can_id: int, length: int, role: int) -> Struct:
    return push_frame(frames, clock.now_ns, can_id, length, role, own.axis)


def find_pdo(layout: Struct, frame: Frame, to_drive: bool) -> int:
    """Where its row begins, or -1 if it is not a PDO of the layout or is too short for one."""
    table = values_of(layout)
    for row in range(0, layout.count, STRIDE):
        if table[row + CAN_ID] == frame.id and (table[row + MODES] != 0.0) == to_drive:
            return row if frame.length >= table[row + LENGTH] and frame.flags == 0 else -1
    return -1


def _note(key: int, value: int, own: Struct, state: Struct, sent: Struct) -> None:
    if key == Obj.CONTROLWORD:
        state.word = word_of(value)
    elif key == Obj.MODE:
        state.mode = MODE_CODE_SUM - value if Mode.TORQUE <= MODE_CODE_SUM - value <= Mode.POSITION else 0
    elif key == Obj.TARGET_POSITION:
        state.position = unwrap(value, state.position)
    elif key == Obj.TARGET_VELOCITY:
        state.velocity = to_signed(value, 32)
    elif key == Obj.VELOCITY_OFFSET:
        state.velocity_offset = to_signed(value, 32)
    elif key == Obj.TARGET_TORQUE:
        state.torque = to_signed(value, 16)
    elif key == Obj.TORQUE_OFFSET:
        state.torque_offset = to_signed(value, 16)
    elif key == own.limit_key:
        sent.torque_limit = value * own.torque_step_nm
    elif key == Obj.MAX_SPEED:
        sent.velocity_limit = value * RAD_S_PER_RPM


@block(
    writes=SENT,
    parameters=["node", "master_node", "limit_key", *STEPS],
    state=[*_REGISTERS, "word", "is_started"],
    memories=[Queue, Values],
)
def decode_commands(
    _: Record, sent: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue, layout: Struct
) -> None:
    """`sent.mode` is NONE unless this machine has started the node. The set-up does so only once the PDO map is in
    place, so the other blocks take a mode as their leave to use PDOs."""
    table = values_of(layout)
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.disposition == Disposition.UNSENT:
            continue
        row = find_pdo(layout, frame, True)
        if row >= 0:
            offset = 0
            for place in range(int(table[row + COUNT])):
                entry = int(table[row + ENTRIES + place])
                _note(entry >> 8, get_unsigned(frame, offset, (entry & 0xFF) // 8), own, state, sent)
                offset += (entry & 0xFF) // 8
        elif frame.id == Id.HEARTBEAT + int(own.master_node):
            sent.fed_time = clock.now_s
        elif frame.id == Id.NMT and frame.length == 2 and (frame.data[1] == 0 or frame.data[1] == own.node):
            state.is_started = frame.data[0] == Nmt.START
        elif is_sdo(frame, Id.SDO_REQUEST, own.node) and clock.phase <= Phase.STOPPING:  # later ones restore settings
            size = expedited_size(frame, Sdo.WRITE)
            if size:
                _note(sdo_key(frame), get_unsigned(frame, 4, size), own, state, sent)
    sent.mode = state.mode if state.is_started else 0.0
    sent.position = state.position * own.position_step_rad
    sent.velocity = (state.velocity_offset if sent.mode == Mode.POSITION else state.velocity) * own.velocity_step_rad_s
    sent.torque = (state.torque if sent.mode == Mode.TORQUE else state.torque_offset) * own.torque_step_nm
    if state.word != Word.QUICK_STOP:
        sent.enabled = state.word == Word.ENABLE
