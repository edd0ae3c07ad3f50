"""One axis of an ODrive with firmware 0.5.6, at the level of ASCII lines."""

import math

from twinrig.drivers.decimals import POINT
from twinrig.drivers.links.hex_text import CR, LF
from twinrig.drivers.odrive.emulator import SAVED
from twinrig.drivers.odrive.emulator_0_5 import STATE, change_state, clear_errors, protect, restart
from twinrig.drivers.odrive.protocol import EMULATOR_PRODUCT_LINE, PASSTHROUGH, AxisState
from twinrig.drivers.odrive_ascii.codec import (
    KEEPALIVE,
    MOTION,
    POSITION,
    READ,
    TORQUE,
    VELOCITY,
    WRITE,
    obey_setpoint,
    obey_write,
)
from twinrig.drivers.odrive_ascii.protocol import (
    COLUMNS,
    INVALID_MOTOR,
    LONGEST_VALUE,
    NAME,
    NAME_LENGTH,
    SPACE,
    STAR,
    VALUE,
    Kind,
    Property,
    character,
    find,
    has_checksum,
    put_checksum,
    put_digits,
    put_number,
    put_word,
    read_number,
    word,
)
from twinrig.loop.axis import FIRMWARE_INPUTS, FIRMWARE_OUTPUTS
from twinrig.loop.block import block, values_of
from twinrig.loop.io.frames import Frame, FrameClass, Queue, append_byte, frame_at, push_frame
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock, Values

_INFO, _SYSTEM, _CLEAR, _REBOOT, _SAVE, _ERASE, _COMMENT = b"iscrse;"
_ENCODER, _ENCODER_SET = ord("e"), word("encoder set to 0")
_MOTORS = 2
_UNKNOWN, _BAD_FORMAT, _NO_PROPERTY = word("unknown command"), word("invalid command format"), word("invalid property")
_HARDWARE = word(f"Hardware version: {EMULATOR_PRODUCT_LINE}.0-0V")
_FIRMWARE, _SERIAL, _HEX_DIGITS = word("Firmware version: 0."), word("Serial number: "), word("0123456789ABCDEF")
_FLOATS = tuple(
    int(Property[name])
    for name in (
        "CURRENT",
        "TEMPERATURE",
        "BUS_VOLTAGE",
        "VELOCITY_LIMIT",
        "CURRENT_LIMIT",
        "TORQUE_CONSTANT",
        "WATCHDOG_TIMEOUT",
        "REGENERATION_LIMIT",
    )
)


@block(
    reads=FIRMWARE_INPUTS,
    writes=FIRMWARE_OUTPUTS,
    parameters=[
        *("axis", "motor", "torque_constant", "motor_direction", "watchdog_s"),
        *("serial_number", "minor", "revision", *SAVED),
    ],
    state=STATE,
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
    names: Struct,
) -> None:
    if motor.booting:
        restart(motor, drive, own, state, clock)
        _reset_properties(own, names)
        return
    state.has_run = 1.0
    for index in range(commands.count):
        frame = frame_at(commands, index)
        end = find(frame, _COMMENT, 0, frame.length - 1)
        length = find(frame, STAR, 0, end)
        is_checked = length < end - 1
        if is_checked and not has_checksum(frame, length, end):
            continue
        first = replies.count
        _obey(frame, length, motor, drive, own, state, clock, replies, names)
        for number in range(first, replies.count):
            reply = frame_at(replies, number)
            if is_checked:
                put_checksum(reply)
            append_byte(reply, CR)
            append_byte(reply, LF)
    is_on = _kept(names, Property.ENABLE_WATCHDOG) != 0.0
    state.brake_resistor = _kept(names, Property.BRAKE_RESISTOR)
    state.regeneration_limit = -_kept(names, Property.REGENERATION_LIMIT)
    protect(motor, drive, own, state, clock, _kept(names, Property.WATCHDOG_TIMEOUT) if is_on else math.inf)


def _kept(names: Struct, row: int) -> float:
    return float(values_of(names)[row * COLUMNS + VALUE])


def _keep(names: Struct, row: int, value: float) -> None:
    values_of(names)[row * COLUMNS + VALUE] = value


def _reset_properties(own: Struct, names: Struct) -> None:
    for row in range(names.count // COLUMNS):
        _keep(names, row, float(PASSTHROUGH) if row == Property.INPUT_MODE else 0.0)
    _keep(names, Property.TORQUE_CONSTANT, own.torque_constant)
    _keep(names, Property.MOTOR_DIRECTION, own.motor_direction)
    _keep(names, Property.BRAKE_RESISTOR, own.brake_resistor)
    _keep(names, Property.REGENERATION_LIMIT, -own.regeneration_limit)
    _keep(names, Property.MOTOR_CALIBRATED, own.calibrated)
    _keep(names, Property.ENCODER_READY, own.calibrated)
    if math.isfinite(own.watchdog_s):
        _keep(names, Property.ENABLE_WATCHDOG, 1.0)
        _keep(names, Property.WATCHDOG_TIMEOUT, own.watchdog_s)


def _reply(replies: Struct, clock: Clock, own: Struct) -> Struct:
    return push_frame(replies, clock.now_ns, Kind.OTHER, 0, FrameClass.FEEDBACK, own.axis)


def _obey(
    frame: Frame,
    length: int,
    motor: Struct,
    drive: Struct,
    own: Struct,
    state: Struct,
    clock: Clock,
    replies: Struct,
    names: Struct,
) -> None:
    letter = character(frame, 0) if length else 0
    if letter in (TORQUE, VELOCITY, POSITION, MOTION, KEEPALIVE):
        number, start = read_number(frame, 1, length)
        if start < 0 or not 0.0 <= number < 2.0**32:
            put_word(_reply(replies, clock, own), _BAD_FORMAT)
        elif number >= _MOTORS:
            reply = _reply(replies, clock, own)
            put_word(reply, INVALID_MOTOR)
            put_digits(reply, int(number))
        elif letter == MOTION:
            reply, is_ours = _reply(replies, clock, own), number == own.motor  # the other motor stands still
            put_number(reply, motor.position / math.tau if is_ours else 0.0, True)
            append_byte(reply, SPACE)
            put_number(reply, motor.velocity / math.tau if is_ours else 0.0, True)
        elif number == own.motor:
            if letter == KEEPALIVE or obey_setpoint(frame, start, length, drive):
                state.fed_s = clock.now_s
            else:
                put_word(_reply(replies, clock, own), _BAD_FORMAT)
    elif letter in (READ, WRITE):
        name_end = find(frame, SPACE, 2, length)
        row = _find_property(frame, name_end, names)
        value, end = read_number(frame, name_end, length)
        if row < 0:
            put_word(_reply(replies, clock, own), _NO_PROPERTY)
        elif letter == READ:
            _put_value(_reply(replies, clock, own), row, _value_of(row, motor, drive, own, state, names))
        elif end >= 0 and row == Property.REQUESTED_STATE:
            change_state(int(value), motor, drive, own, state)
            state.fed_s = clock.now_s if drive.enabled else state.fed_s
        elif end >= 0:
            _keep(names, row, value)
            obey_write(row, value, own.torque_constant, drive)
    elif letter == _ENCODER and character(frame, 1) == _SYSTEM:  # only `esl MOTOR 0`, which zeroes the count
        drive.origin += motor.position
        put_word(_reply(replies, clock, own), _ENCODER_SET)
    elif letter == _INFO:
        _tell_identity(replies, clock, own)
    elif letter == _SYSTEM:
        action = character(frame, 1)
        if action == _CLEAR:
            clear_errors(state)
        drive.restart += action == _REBOOT
        drive.forbidden_frames += action in (_SAVE, _ERASE)
    else:
        put_word(_reply(replies, clock, own), _UNKNOWN)


def _find_property(frame: Frame, end: int, names: Struct) -> int:
    table = values_of(names)
    for start in range(0, names.count, COLUMNS):
        if table[start + NAME_LENGTH] == end - 2:
            index = 2
            while index < end and table[start + NAME + index - 2] == frame.data[index]:
                index += 1
            if index == end:
                return start // COLUMNS
    return -1


def _value_of(row: int, motor: Struct, drive: Struct, own: Struct, state: Struct, names: Struct) -> float:
    value = _kept(names, row)
    if row == Property.STATE:
        value = AxisState.CLOSED_LOOP if drive.enabled else AxisState.IDLE
    elif row == Property.ERROR:
        value = state.error
    elif row == Property.ERROR_DETAIL:
        value = state.motor_error
    elif row == Property.CURRENT:
        value = own.motor_direction * state.current
    elif row == Property.TEMPERATURE:
        value = motor.temperature
    elif row == Property.BUS_VOLTAGE:
        value = motor.bus_voltage
    elif row == Property.VELOCITY_LIMIT:
        value = drive.velocity_limit / math.tau
    elif row == Property.CURRENT_LIMIT:
        value = drive.torque_limit / own.torque_constant
    elif row == Property.CONTROL_MODE:
        value = drive.mode
    return value


def _put_value(reply: Struct, row: int, value: float) -> None:
    put_number(reply, value, row in _FLOATS)
    reply.length = min(reply.length, LONGEST_VALUE)


def _tell_identity(replies: Struct, clock: Clock, own: Struct) -> None:
    put_word(_reply(replies, clock, own), _HARDWARE)
    reply = _reply(replies, clock, own)
    put_word(reply, _FIRMWARE)
    put_digits(reply, int(own.minor))
    append_byte(reply, POINT)
    put_digits(reply, int(own.revision))
    reply = _reply(replies, clock, own)
    put_word(reply, _SERIAL)
    for place in range(11, -1, -1):
        append_byte(reply, _HEX_DIGITS[int(own.serial_number) >> (4 * place) & 0xF])
