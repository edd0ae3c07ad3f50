"""Decodes what a drive says: TPDOs, answers to SDO polls, EMCY and boot-up."""

import math

from twinrig.drivers.cia402.codec import STEPS, expedited_size, find_pdo, is_sdo, sdo_key, unwrap
from twinrig.drivers.cia402.layout import COUNT, ENTRIES
from twinrig.drivers.cia402.objects import (
    EMCY_ID,
    FAULT_BIT,
    MODE_CODE_SUM,
    Error,
    Id,
    NodeState,
    Obj,
    Sdo,
    Status,
    status_of,
)
from twinrig.drivers.cia402.sdo import note_answer
from twinrig.loop.axis import FEEDBACK, NEVER, ErrorKind, State
from twinrig.loop.block import block, values_of
from twinrig.loop.io.frames import FrameClass, Queue, frame_at, get_unsigned, to_signed
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock, Phase, Values

_CODE_WAIT_S = 0.05  # a statusword can show a fault before its code has come, and only the code tells a watchdog
_MODE_WAIT_S = 0.05
_UNPOWERED = tuple(
    int(status)
    for status in Status
    if status not in (Status.OPERATION_ENABLED, Status.QUICK_STOP_ACTIVE, Status.FAULT_REACTION_ACTIVE)
)


@block(
    reads=["sent_mode"],
    writes=FEEDBACK,
    parameters=["axis", "node", "temperature_key", "temperature_step_degc", *STEPS],
    state={
        **dict.fromkeys(("status", "code", "counts", "mode_error"), 0.0),
        **dict.fromkeys(("status_s", "code_s", "position_s", "velocity_s"), NEVER),
        **dict.fromkeys(("faulted_s", "wrong_mode_s"), math.inf),
    },
    memories=[Queue, Values, Values],
)
def decode_feedback(
    host: Struct,
    drive: Struct,
    own: Struct,
    state: Struct,
    clock: Clock,
    frames: Queue,
    layout: Struct,
    answered: Struct,
) -> None:
    table = values_of(layout)
    for index in range(frames.count):
        frame = frame_at(frames, index)
        # Until this machine has started the node, a TPDO may hold anything.
        row = find_pdo(layout, frame, False) if host.sent_mode else -1
        if row >= 0:
            frame.axis, frame.role = int(own.axis), FrameClass.FEEDBACK
            offset = 0
            for place in range(int(table[row + COUNT])):
                entry = int(table[row + ENTRIES + place])
                size = (entry & 0xFF) // 8
                _take(entry >> 8, get_unsigned(frame, offset, size), size, host, drive, own, state, clock)
                offset += size
        elif is_sdo(frame, Id.SDO_REPLY, own.node):
            # All answers share one id, so a fault that swapped their contents would swap the objects.
            frame.axis, frame.role = int(own.axis), FrameClass.QUERY
            note_answer(answered, clock)
            size = expedited_size(frame, Sdo.READ)
            if size:
                _take(sdo_key(frame), get_unsigned(frame, 4, size), size, host, drive, own, state, clock)
            elif frame.data[0] == Sdo.WRITTEN and sdo_key(frame) == Obj.CONTROLWORD:
                _forget_if_over(state, 0.0)
        elif frame.id == EMCY_ID + int(own.node) and frame.length == 8 and frame.flags == 0:
            frame.axis, frame.role = int(own.axis), FrameClass.FEEDBACK
            _take_code(get_unsigned(frame, 0, 2), state, clock)
        elif frame.id == Id.HEARTBEAT + int(own.node) and frame.length == 1 and frame.flags == 0:
            frame.axis, frame.role = int(own.axis), FrameClass.FEEDBACK
            if frame.data[0] == NodeState.BOOT_UP:
                drive.reboots += 1
                state.status, state.code, state.counts, state.faulted_s = Status.NOT_READY, 0.0, 0.0, math.inf
    drive.motion_time = min(state.position_s, state.velocity_s)
    _conclude(drive, state, clock)


def _is_watchdog(code: float) -> bool:
    return code == Error.HEARTBEAT_LOST or code == Error.RPDO_TIMEOUT


def _take_code(code: int, state: Struct, clock: Clock) -> None:
    """A lost heartbeat must not pass a real fault off as the watchdog."""
    if code and not (_is_watchdog(code) and state.code and int(state.status) & FAULT_BIT):
        state.code, state.code_s = code, clock.now_s


def _forget_if_over(state: Struct, after_s: float) -> None:
    if not int(state.status) & FAULT_BIT and state.status_s > state.code_s + after_s:
        state.code = 0.0


def _take(
    key: int, value: int, size: int, host: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock
) -> None:
    if key == Obj.STATUSWORD and size >= 2:
        if int(state.status) & FAULT_BIT and not value & FAULT_BIT:
            state.code = 0.0
        state.status, state.status_s = status_of(value), clock.now_s
        state.faulted_s = min(state.faulted_s, clock.now_s) if value & FAULT_BIT else math.inf
        if not _is_watchdog(state.code):  # an EMCY that no fault follows was a warning
            _forget_if_over(state, _CODE_WAIT_S)
    elif key == Obj.POSITION_ACTUAL and size == 4:
        state.counts, state.position_s = unwrap(value, state.counts), clock.now_s
        drive.position = state.counts * own.position_step_rad
    elif key == Obj.VELOCITY_ACTUAL and size == 4:
        drive.velocity, state.velocity_s = to_signed(value, 32) * own.velocity_step_rad_s, clock.now_s
    elif key == Obj.TORQUE_ACTUAL and size >= 2:
        drive.torque, drive.torque_time = to_signed(value, 16) * own.torque_step_nm, clock.now_s
    elif key == Obj.CURRENT_ACTUAL and size >= 2:
        drive.current = to_signed(value, 16) * own.current_step_a
    elif key == Obj.BUS_VOLTAGE and size == 4:
        drive.bus_voltage = value / 1000.0
    elif key == Obj.ERROR_CODE and size >= 2 and int(state.status) & FAULT_BIT:  # else it may be an old one
        _take_code(value & 0xFFFF, state, clock)
    elif key == Obj.MODE_DISPLAY:
        asked, actual = MODE_CODE_SUM - int(host.sent_mode), value & 0xFF
        is_wrong = host.sent_mode != 0.0 and actual != asked and state.status == Status.OPERATION_ENABLED
        state.wrong_mode_s = min(state.wrong_mode_s, clock.now_s) if is_wrong else math.inf
        has_lasted = clock.now_s - state.wrong_mode_s > _MODE_WAIT_S
        state.mode_error = Error.WRONG_MODE | asked << 8 | actual if has_lasted else 0
    elif key == own.temperature_key and key:
        drive.temperature = to_signed(value, 8 * size) * own.temperature_step_degc


def _conclude(drive: Struct, state: Struct, clock: Clock) -> None:
    status, code = int(state.status), int(state.code)
    if state.status_s == NEVER or (status & FAULT_BIT and not code and clock.now_s - state.faulted_s < _CODE_WAIT_S):
        return
    drive.status_time = state.status_s
    # The harness's own quick stop is a brake, and the drive is still in control of the shaft.
    is_braking = status == Status.QUICK_STOP_ACTIVE and clock.phase >= Phase.STOPPING
    if status == Status.OPERATION_ENABLED or is_braking:
        drive.state = State.ENABLED
    else:
        drive.state = State.IDLE if status in _UNPOWERED else State.BUSY
    if status & FAULT_BIT or _is_watchdog(code):
        drive.error = code if code else Error.GENERIC
    elif status == Status.QUICK_STOP_ACTIVE and clock.phase == Phase.RUNNING:
        drive.error = Error.QUICK_STOPPED
    else:
        drive.error = state.mode_error if status == Status.OPERATION_ENABLED else 0.0
    drive.cause = (
        ErrorKind.NONE if not drive.error else ErrorKind.WATCHDOG if _is_watchdog(drive.error) else ErrorKind.FAULT
    )
