"""A CiA 402 drive's firmware, at the level of CAN frames.

Where drives differ it takes the harder case for a host: targets survive a disable, it has no watchdog until one is
written and a first heartbeat has come, losing SYNC or leaving operational changes nothing, and an enabling word
ends a quick stop that holds.
"""

import math

import numpy as np

from twinrig.drivers.cia402.codec import RAD_S_PER_RPM, STEPS, is_sdo, push, to_counts
from twinrig.drivers.cia402.dictionary import DEFAULT, KEY, PENDING, ROW, VALUE, get, put
from twinrig.drivers.cia402.objects import (
    FAULT_BIT,
    MODE_CODE_SUM,
    SDO_BYTES,
    Error,
    Id,
    Nmt,
    NodeState,
    Obj,
    Sdo,
    Status,
    Word,
    word_of,
)
from twinrig.drivers.cia402.server import end_pending, receive_rpdo, send_emcy, send_tpdos, serve_sdo
from twinrig.loop.axis import FIRMWARE_INPUTS, FIRMWARE_OUTPUTS, Mode
from twinrig.loop.block import block, clamp, values_of
from twinrig.loop.io.frames import Frame, FrameClass, Queue, frame_at, get_unsigned, put_integer, to_signed
from twinrig.loop.jit.primitives import Struct, stack_record
from twinrig.loop.layout import Clock, Values

SETTINGS = (
    "heartbeat_period",
    "changes_mode_while_enabled",
    "fixed_mapping",
    "quick_stop_option",
    "old_target_velocity",
    "hears_sync",
    "loop_period",
)
_POWERED = (Status.READY_TO_SWITCH_ON, Status.SWITCHED_ON, Status.OPERATION_ENABLED)
_NEXT = {
    **{(status, Word.DISABLE_VOLTAGE): Status.SWITCH_ON_DISABLED for status in (*_POWERED, Status.QUICK_STOP_ACTIVE)},
    **{(status, Word.SHUTDOWN): Status.READY_TO_SWITCH_ON for status in (*_POWERED, Status.SWITCH_ON_DISABLED)},
    **{(status, Word.SWITCH_ON): Status.SWITCHED_ON for status in _POWERED},
    **{(status, Word.ENABLE): Status.OPERATION_ENABLED for status in (*_POWERED, Status.QUICK_STOP_ACTIVE)},
    (Status.READY_TO_SWITCH_ON, Word.QUICK_STOP): Status.SWITCH_ON_DISABLED,
    (Status.SWITCHED_ON, Word.QUICK_STOP): Status.SWITCH_ON_DISABLED,
    (Status.OPERATION_ENABLED, Word.QUICK_STOP): Status.QUICK_STOP_ACTIVE,
    (Status.FAULT, Word.FAULT_RESET): Status.SWITCH_ON_DISABLED,
}
_TRANSITIONS = np.array([(*pair, after) for pair, after in _NEXT.items()], np.int64)
_VOLTAGE_AND_REMOTE, _FOLLOWING = 0x0210, 0x1000
_FIRST_HOLDING_OPTION = 5
_QUICK_STOP_RAD_S2 = 1000.0
_AT_REST_RAD_S = 0.3
_BUS_VOLTAGE_RANGE_V = (10.0, 60.0)
_MAX_TEMPERATURE_DEGC = 130.0
_END_OF_COMMUNICATION, _END_OF_ALL = 0x200000, 0x1000000


@block(
    reads=FIRMWARE_INPUTS,
    writes=[*FIRMWARE_OUTPUTS, "dropped_requests"],
    parameters=[
        *("axis", "node", "watchdog_s", "has_own_timeout", "serial_number", "supported_modes", "ignored_mode"),
        *("temperature_key", "temperature_step_degc", *STEPS, *SETTINGS),
    ],
    state=[
        *("nmt", "status", "told_status", "word", "syncs", "sent_bytes"),
        *("watched", "fed_s", "heartbeat_s", "ramp_rad_s", "has_run", "sync_s"),
        *("is_asked", "request_low", "request_high", "answered_s"),
    ],
    memories=[Queue, Queue, Values],
)
def firmware(
    motor: Struct,
    drive: Struct,
    own: Struct,
    state: Struct,
    clock: Clock,
    commands: Struct,
    replies: Struct,
    objects: Struct,
) -> None:
    if motor.booting:
        _power_on(motor, drive, own, state, objects)
        return
    state.has_run = 1.0
    if state.nmt == NodeState.BOOT_UP:
        _beat(own, state, clock, replies)
        state.nmt = NodeState.PRE_OPERATIONAL
    if state.status == Status.NOT_READY or state.status == Status.FAULT_REACTION_ACTIVE:
        state.status = Status.SWITCH_ON_DISABLED if state.status == Status.NOT_READY else Status.FAULT
    _protect(motor, drive, own, state, clock, replies, objects)
    _measure(motor, own, objects)
    _obey(motor, own, state, clock, replies, objects)
    for index in range(commands.count):
        _receive(frame_at(commands, index), motor, drive, own, state, clock, replies, objects)
    _answer_if_due(motor, drive, own, state, clock, replies, objects)
    _drive_motor(motor, drive, own, state, clock, objects)
    if state.status != state.told_status and state.nmt == NodeState.OPERATIONAL:
        send_tpdos(0, own, clock, replies, objects)
    state.told_status = state.status
    period_s = get(objects, Obj.HEARTBEAT_PERIOD) / 1000.0
    if period_s and state.nmt != NodeState.BOOT_UP and clock.now_s - state.heartbeat_s >= period_s - 1e-9:
        _beat(own, state, clock, replies)


def _beat(own: Struct, state: Struct, clock: Clock, replies: Struct) -> None:
    state.heartbeat_s = clock.now_s
    push(replies, clock, own, Id.HEARTBEAT + int(own.node), 1, FrameClass.FEEDBACK).data[0] = int(state.nmt)


def _reset(below_key: int, own: Struct, state: Struct, objects: Struct) -> None:
    table = values_of(objects)
    for row in range(0, objects.count, ROW):
        if table[row + KEY] < below_key:
            table[row + VALUE] = table[row + DEFAULT]
        table[row + PENDING] = -1.0
    put(objects, Obj.SERIAL_NUMBER, int(own.serial_number))
    put(objects, Obj.HEARTBEAT_PERIOD, round(1000.0 * own.heartbeat_period))
    state.nmt, state.sent_bytes, state.fed_s = NodeState.BOOT_UP, -1.0, math.inf
    state.is_asked, state.sync_s = 0.0, math.inf


def _power_on(motor: Struct, drive: Struct, own: Struct, state: Struct, objects: Struct) -> None:
    _reset(_END_OF_ALL, own, state, objects)
    put(objects, Obj.SUPPORTED_MODES, int(own.supported_modes))
    put(objects, Obj.RATED_TORQUE, to_counts(own.torque_step_nm, 1e-6, 32))
    put(objects, Obj.RATED_CURRENT, to_counts(own.current_step_a, 1e-6, 32))
    put(objects, Obj.ENCODER_COUNTS, to_counts(math.tau, own.position_step_rad, 32))
    put(objects, Obj.QUICK_STOP_OPTION, int(own.quick_stop_option))
    put(objects, Obj.QUICK_STOP_RAMP, to_counts(_QUICK_STOP_RAD_S2, own.velocity_step_rad_s, 32))
    if own.old_target_velocity:
        put(objects, Obj.MODE, MODE_CODE_SUM - Mode.VELOCITY)
        put(objects, Obj.TARGET_VELOCITY, to_counts(own.old_target_velocity, own.velocity_step_rad_s, 32))
    drive.enabled, state.status, state.word = 0.0, Status.NOT_READY, 0.0
    drive.origin += motor.position if state.has_run else 0.0  # an incremental encoder counts from 0 again


def _watched(objects: Struct) -> int:
    first = get(objects, Obj.WATCHED_HEARTBEAT)
    return first if first & 0xFFFF else get(objects, Obj.WATCHED_HEARTBEAT + 1)


def _answer_if_due(
    motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, replies: Struct, objects: Struct
) -> None:
    if not state.is_asked or clock.now_s - state.answered_s < own.loop_period - 1e-9:
        return
    request = stack_record(Frame)
    put_integer(request, 0, 4, int(state.request_low))
    put_integer(request, 4, 4, int(state.request_high))
    state.is_asked, state.answered_s = 0.0, clock.now_s
    reply = push(replies, clock, own, Id.SDO_REPLY + int(own.node), SDO_BYTES, FrameClass.FEEDBACK)
    serve_sdo(request, reply, drive, own, state, objects)
    _obey(motor, own, state, clock, replies, objects)


def _receive(
    frame: Frame,
    motor: Struct,
    drive: Struct,
    own: Struct,
    state: Struct,
    clock: Clock,
    replies: Struct,
    objects: Struct,
) -> None:
    if frame.flags:
        return
    watched = _watched(objects)
    if frame.id == Id.NMT:
        if frame.length == 2 and (frame.data[1] == 0 or frame.data[1] == own.node):
            _manage(get_unsigned(frame, 0, 1), drive, own, state, objects)
    elif watched & 0xFFFF and frame.id == Id.HEARTBEAT + (watched >> 16 & 0x7F) and frame.length == 1:
        state.watched, state.fed_s = watched, clock.now_s
    elif is_sdo(frame, Id.SDO_REQUEST, own.node):
        is_busy = state.is_asked != 0.0 or state.answered_s == clock.now_s
        if state.nmt != NodeState.STOPPED and frame.data[0] != Sdo.ABORT and not is_busy:
            state.is_asked, state.request_low, state.request_high = (
                1.0,
                get_unsigned(frame, 0, 4),
                get_unsigned(frame, 4, 4),
            )
            _answer_if_due(motor, drive, own, state, clock, replies, objects)
        else:
            drive.dropped_requests += is_busy
    elif state.nmt != NodeState.OPERATIONAL:
        return
    elif frame.id != Id.SYNC:
        receive_rpdo(frame, own, clock, replies, objects)
        _obey(motor, own, state, clock, replies, objects)
    elif frame.length != (1 if get(objects, Obj.SYNC_OVERFLOW) else 0):
        send_emcy(Error.SYNC_LENGTH, own, clock, replies, objects)
    elif own.hears_sync:
        state.syncs, state.sync_s = state.syncs + 1, clock.now_s
        send_tpdos(int(state.syncs), own, clock, replies, objects)
        end_pending(objects, True)
        _obey(motor, own, state, clock, replies, objects)


def _manage(command: int, drive: Struct, own: Struct, state: Struct, objects: Struct) -> None:
    if command == Nmt.START:
        state.nmt = NodeState.OPERATIONAL
    elif command == Nmt.STOP or command == Nmt.PRE_OPERATIONAL:
        state.nmt = NodeState.STOPPED if command == Nmt.STOP else NodeState.PRE_OPERATIONAL
        end_pending(objects, False)
    elif command == Nmt.RESET_NODE:
        drive.restart = 1.0
    elif command == Nmt.RESET_COMMUNICATION:
        _reset(_END_OF_COMMUNICATION, own, state, objects)


def _trouble(motor: Struct) -> int:
    if motor.injected_fault:
        return Error.OVERCURRENT
    if math.isnan(motor.position + motor.velocity):
        return Error.ENCODER
    if motor.bus_voltage < _BUS_VOLTAGE_RANGE_V[0]:
        return Error.UNDERVOLTAGE
    if motor.bus_voltage > _BUS_VOLTAGE_RANGE_V[1]:
        return Error.OVERVOLTAGE
    return Error.OVERTEMPERATURE if motor.temperature > _MAX_TEMPERATURE_DEGC else 0


def _report(code: int, own: Struct, clock: Clock, replies: Struct, objects: Struct) -> None:
    """The register has a bit for any error, and one each for current, voltage, temperature and communication."""
    family = code >> 12
    kind = 1 << family - 1 if 2 <= family <= 4 else 0x10 if family == 8 else 0
    put(objects, Obj.ERROR_CODE, code)
    put(objects, Obj.ERROR_REGISTER, kind | 1 if code else 0)
    send_emcy(code, own, clock, replies, objects)


def _protect(
    motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, replies: Struct, objects: Struct
) -> None:
    trouble, watched = _trouble(motor), _watched(objects)
    is_faulted = int(state.status) & FAULT_BIT != 0
    if trouble and not (is_faulted and get(objects, Obj.ERROR_CODE) == trouble):
        _report(trouble, own, clock, replies, objects)
        state.status = Status.FAULT if is_faulted else Status.FAULT_REACTION_ACTIVE
    sync_period_s = get(objects, Obj.SYNC_PERIOD) / 1e6
    if sync_period_s and clock.now_s - state.sync_s > 1.5 * sync_period_s and not is_faulted:
        _report(Error.SYNC_LOST, own, clock, replies, objects)
        state.status, state.sync_s = Status.FAULT_REACTION_ACTIVE, math.inf
    timeout_s = own.watchdog_s if own.has_own_timeout else (watched & 0xFFFF) / 1000.0
    if watched != state.watched:
        state.fed_s = math.inf
    if clock.now_s - state.fed_s <= timeout_s:
        return
    state.fed_s = math.inf  # the watch begins again with the next heartbeat
    reaction, behaviour = get(objects, Obj.ON_LOST_CONNECTION), get(objects, Obj.ERROR_BEHAVIOUR)
    drive.watchdog_trips += drive.enabled if reaction else 0.0
    if not trouble:
        _report(Error.HEARTBEAT_LOST, own, clock, replies, objects)
    if reaction == 1 and not is_faulted:
        state.status = Status.FAULT_REACTION_ACTIVE
    elif reaction > 1:
        put(objects, Obj.CONTROLWORD, Word.DISABLE_VOLTAGE if reaction == 2 else Word.QUICK_STOP)
    if behaviour == 2 or (behaviour == 0 and state.nmt == NodeState.OPERATIONAL):
        _manage(Nmt.STOP if behaviour else Nmt.PRE_OPERATIONAL, drive, own, state, objects)


def _measure(motor: Struct, own: Struct, objects: Struct) -> None:
    torque = to_counts(motor.torque, own.torque_step_nm, 16)
    put(objects, Obj.POSITION_ACTUAL, to_counts(motor.position, own.position_step_rad, 53))
    put(objects, Obj.VELOCITY_ACTUAL, to_counts(motor.velocity, own.velocity_step_rad_s, 32))
    put(objects, Obj.TORQUE_ACTUAL, torque)
    put(objects, Obj.CURRENT_ACTUAL, torque)  # the rated current makes the rated torque
    put(objects, Obj.BUS_VOLTAGE, to_counts(motor.bus_voltage, 1e-3, 32))
    if own.temperature_key:
        put(objects, int(own.temperature_key), to_counts(motor.temperature, own.temperature_step_degc, 16))


def _obey(motor: Struct, own: Struct, state: Struct, clock: Clock, replies: Struct, objects: Struct) -> None:
    """Act on the controlword and the mode as they now stand."""
    word, before = word_of(get(objects, Obj.CONTROLWORD)), int(state.status)
    option = get(objects, Obj.QUICK_STOP_OPTION)
    is_void = word == Word.FAULT_RESET and (state.word == word or _trouble(motor) != 0)
    is_void |= word == Word.ENABLE and before == Status.QUICK_STOP_ACTIVE and option < _FIRST_HOLDING_OPTION
    state.word = word
    for index in range(len(_TRANSITIONS)):
        if _TRANSITIONS[index, 0] == before and _TRANSITIONS[index, 1] == word and not is_void:
            state.status = _TRANSITIONS[index, 2]
    if before == Status.FAULT and state.status != before:
        _report(0, own, clock, replies, objects)
    if state.status == Status.QUICK_STOP_ACTIVE:
        state.ramp_rad_s = state.ramp_rad_s if before == state.status else motor.velocity
        is_at_rest = state.ramp_rad_s == 0.0 and abs(motor.velocity) < _AT_REST_RAD_S
        if option == 0 or (option < _FIRST_HOLDING_OPTION and is_at_rest):
            state.status = Status.SWITCH_ON_DISABLED
    mode, is_enabled = get(objects, Obj.MODE), state.status == Status.OPERATION_ENABLED
    is_supported = mode == 0 or (0 < mode <= 32 and int(own.supported_modes) >> (mode - 1) & 1 != 0)
    if is_supported and mode != own.ignored_mode and (own.changes_mode_while_enabled or not is_enabled):
        put(objects, Obj.MODE_DISPLAY, mode)
    put(objects, Obj.STATUSWORD, int(state.status) | _VOLTAGE_AND_REMOTE | (_FOLLOWING if is_enabled else 0))


def _drive_motor(motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, objects: Struct) -> None:
    code = get(objects, Obj.MODE_DISPLAY)
    drive.enabled = state.status == Status.OPERATION_ENABLED or state.status == Status.QUICK_STOP_ACTIVE
    limit = min(get(objects, Obj.MAX_TORQUE), get(objects, Obj.MAX_CURRENT))
    drive.torque_limit = limit * own.torque_step_nm
    drive.velocity_limit = get(objects, Obj.MAX_SPEED) * RAD_S_PER_RPM
    drive.mode, drive.velocity, drive.torque = Mode.TORQUE, 0.0, 0.0
    if state.status == Status.QUICK_STOP_ACTIVE:
        change = get(objects, Obj.QUICK_STOP_RAMP) * own.velocity_step_rad_s * clock.dt_s
        state.ramp_rad_s -= clamp(state.ramp_rad_s, -change, change)
        drive.mode, drive.velocity = Mode.VELOCITY, state.ramp_rad_s
    elif code:
        drive.mode = MODE_CODE_SUM - code
        torque, velocity = get(objects, Obj.TORQUE_OFFSET), get(objects, Obj.VELOCITY_OFFSET)
        torque += get(objects, Obj.TARGET_TORQUE) if drive.mode == Mode.TORQUE else 0
        velocity += get(objects, Obj.TARGET_VELOCITY) if drive.mode == Mode.VELOCITY else 0
        drive.torque, drive.velocity = torque * own.torque_step_nm, velocity * own.velocity_step_rad_s
        here = to_counts(motor.position, own.position_step_rad, 53)
        drive.position = (here + to_signed(get(objects, Obj.TARGET_POSITION) - here, 32)) * own.position_step_rad
