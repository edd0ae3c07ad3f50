"""A moteus's firmware, at the level of CAN FD frames."""

import math
from typing import Any

from twinrig.drivers.moteus import emulated_console as console
from twinrig.drivers.moteus import protocol
from twinrig.drivers.moteus.emulated_servo import SERVO_STATE, begin_command, run_servo
from twinrig.drivers.moteus.protocol import (
    COMMAND_DEFAULTS,
    FLOAT32,
    INT32,
    MAX_BYTES,
    DriveMode,
    Register,
    append_byte,
    append_header,
    append_value,
    append_varuint,
    size_of,
    wrapped,
)
from twinrig.loop.axis import FIRMWARE_INPUTS, FIRMWARE_OUTPUTS, Mode
from twinrig.loop.block import VALUES_BYTES, block
from twinrig.loop.io.frames import Flag, Frame, FrameClass, Queue, frame_at, push_frame
from twinrig.loop.jit.primitives import Struct, address_of, floats_at
from twinrig.loop.layout import Clock, Values

SERIAL_WORDS = ("serial_low", "serial_middle", "serial_high")
SETTINGS = ("register_map", "torque_constant", "board_temperature", "calibrated")
# One table holds the command being written, the one in force, the configuration and the text channel's buffers.
_COMMAND_AT, _SETTINGS_AT = len(COMMAND_DEFAULTS), 2 * len(COMMAND_DEFAULTS)
_TEXT_AT = _SETTINGS_AT + len(console.FACTORY_SETTINGS)
TABLES = ((0.0,) * (_TEXT_AT + console.TEXT_BYTES),)

_UNKNOWN_REGISTER, _READ_ONLY, _TOO_LONG = 1, 2, 2
_FULL_REPLY_BYTES = 41  # beyond which the rest of a frame is skipped
_LONGEST_ERROR_BYTES = 7
_FLOAT_COUNTER_RANGE = 2**23
_NO_SUCH = math.inf
_POLES = 14


def _part(table: Struct, start: int) -> Any:
    return floats_at(address_of(table) + VALUES_BYTES + 8 * start)


def _is_command_register(register: int) -> bool:
    return (
        Register.SET_Q_CURRENT <= register <= Register.SET_D_CURRENT
        or Register.SET_POSITION <= register <= Register.INTEGRAL_SCALE
        or register == Register.IGNORE_BOUNDS
    )


def _identity(register: int, own: Struct) -> float:
    if Register.MODEL <= register <= Register.REGISTER_MAP:
        return float((own.model, own.version, own.register_map)[register - Register.MODEL])
    if Register.SERIAL_LOW <= register <= Register.SERIAL_HIGH:
        return float((own.serial_low, own.serial_middle, own.serial_high)[register - Register.SERIAL_LOW])
    return _NO_SUCH


def _value_of(register: int, kind: int, motor: Struct, drive: Struct, own: Struct, state: Struct) -> float:
    """Of a register that is not part of the command."""
    value = _NO_SUCH
    if register <= Register.D_CURRENT:
        turns, speed, current = motor.position / math.tau, motor.velocity / math.tau, motor.torque / own.torque_constant
        value = (drive.reported_mode, wrapped(turns), speed, motor.torque, current, 0.0)[register]
    elif register == Register.MOTOR_TEMPERATURE:
        value = motor.temperature
    elif Register.VOLTAGE <= register <= Register.FAULT:
        value = (motor.bus_voltage, own.board_temperature, drive.reported_code)[register - Register.VOLTAGE]
    elif register == Register.CONTROL_POSITION:
        value = state.control_position
    elif register == Register.MILLISECONDS:
        value = state.uptime_ms % _FLOAT_COUNTER_RANGE if kind == FLOAT32 else state.uptime_ms
    elif kind == INT32:
        value = _identity(register, own)
    return value


def _append_error(reply: Struct, operation: int, register: int, code: int) -> None:
    if reply.length + _LONGEST_ERROR_BYTES <= MAX_BYTES:
        append_byte(reply, operation)
        append_varuint(reply, register)
        append_varuint(reply, code)


def _read(
    reply: Struct,
    kind: int,
    count: int,
    first: int,
    motor: Struct,
    drive: Struct,
    own: Struct,
    state: Struct,
    written: Any,
) -> bool:
    """A failed read leaves nothing but its error."""
    start = reply.length
    append_header(reply, protocol.REPLY, kind, count, first)
    for register in range(first, first + count):
        is_command = _is_command_register(register)
        value = written[register] if is_command else _value_of(register, kind, motor, drive, own, state)
        is_unknown = value == _NO_SUCH and not is_command
        if is_unknown or reply.length + size_of(kind) > MAX_BYTES:
            reply.length = start
            _append_error(reply, protocol.READ_ERROR, register, _UNKNOWN_REGISTER if is_unknown else _TOO_LONG)
            return False
        append_value(reply, kind, register, value)
    return True


def _write(register: int, value: float, motor: Struct, drive: Struct, own: Struct, state: Struct, written: Any) -> int:
    """Returns the error's code, or 0."""
    if register == Register.MODE:
        if not 0.0 <= value <= DriveMode.BRAKE:
            return _UNKNOWN_REGISTER
        for index in range(len(COMMAND_DEFAULTS)):
            written[index] = COMMAND_DEFAULTS[index]
        written[register] = int(value)
        state.has_command = not DriveMode.FAULT <= int(value) <= DriveMode.LAST_STARTING
    elif _is_command_register(register):
        written[register] = value
    elif register == Register.REDEFINE_POSITION:
        shift = motor.position - value * math.tau if math.isfinite(value) else 0.0
        drive.origin, motor.position = drive.origin + shift, motor.position - shift
        state.control_position -= shift / math.tau
    else:
        return _UNKNOWN_REGISTER if _value_of(register, INT32, motor, drive, own, state) == _NO_SUCH else _READ_ONLY
    return 0


def _serve(
    frame: Frame,
    reply: Struct,
    motor: Struct,
    drive: Struct,
    own: Struct,
    state: Struct,
    written: Any,
    settings: Any,
    text: Any,
) -> None:
    offset = 0
    while offset < frame.length and reply.length <= _FULL_REPLY_BYTES:
        opcode_offset = offset
        operation, kind, count, first, start, offset = protocol.read_subframe(frame, offset)
        if operation == protocol.WRITE:
            for register in range(first, first + count):
                value = protocol.read_value(frame, start + (register - first) * size_of(kind), kind, register)
                code = _write(register, value, motor, drive, own, state, written)
                if code:
                    _append_error(reply, protocol.WRITE_ERROR, register, code)
        elif operation == protocol.READ:
            if not frame.id & protocol.REPLY_WANTED:  # the firmware then takes its operands for subframes
                offset = opcode_offset + 1
            elif not _read(reply, kind, count, first, motor, drive, own, state, written):
                return
        elif operation == protocol.TEXT_TO_DRIVE and first == protocol.TEXT_CHANNEL:
            console.take_text(frame, start, offset, drive, state, text, settings)
        elif operation == protocol.TEXT_POLL and first == protocol.TEXT_CHANNEL:
            append_byte(reply, protocol.TEXT_FROM_DRIVE)
            append_byte(reply, first)
            console.give_text(reply, min(count, MAX_BYTES - reply.length - 1), state, text)
        elif operation != protocol.PADDING:
            return


def _power_on(motor: Struct, drive: Struct, own: Struct, state: Struct, now_s: float, settings: Any) -> None:
    drive.enabled = drive.reported_mode = drive.reported_code = 0.0
    drive.mode, drive.velocity_limit = Mode.IMPEDANCE, math.inf
    if state.has_run:  # its encoder is absolute within one turn
        drive.origin += math.tau * round(motor.position / math.tau)
    state.booted_s = state.ticked_s = now_s
    state.typed = state.unread = 0.0
    for index in range(len(console.FACTORY_SETTINGS)):
        settings[index] = console.FACTORY_SETTINGS[index]
    settings[console.NODE], settings[console.PREFIX], settings[console.TIMEOUT_S] = own.node, own.prefix, own.watchdog_s
    settings[console.POLES] = _POLES * own.calibrated
    settings[console.POSITION_MIN], settings[console.POSITION_MAX] = own.position_min, own.position_max


@block(
    reads=FIRMWARE_INPUTS,
    writes=[*FIRMWARE_OUTPUTS, "reported_mode", "reported_code"],
    parameters=[
        *("axis", "node", "prefix", "watchdog_s", "model", "version", "position_min", "position_max"),
        *SERIAL_WORDS,
        *SETTINGS,
    ],
    state=["has_run", "booted_s", "uptime_ms", "has_command", *SERVO_STATE, *console.CONSOLE_STATE],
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
    table: Struct,
) -> None:
    written, command, settings = _part(table, 0), _part(table, _COMMAND_AT), _part(table, _SETTINGS_AT)
    if motor.booting:
        _power_on(motor, drive, own, state, clock.now_s, settings)
        return
    state.has_run, state.uptime_ms = 1.0, int(1000.0 * (clock.now_s - state.booted_s))
    for index in range(commands.count):
        frame = frame_at(commands, index)
        node, prefix = int(settings[console.NODE]), int(settings[console.PREFIX])
        if frame.id >> 16 != prefix or frame.id & 0xFF not in (node, protocol.BROADCAST_NODE):
            continue
        count, identifier = replies.count, protocol.frame_id(prefix, node, (frame.id >> 8) & 0x7F)
        reply = push_frame(replies, clock.now_ns, identifier, 0, FrameClass.FEEDBACK, own.axis)
        reply.flags = protocol.id_flags(identifier, frame.flags & Flag.BIT_RATE_SWITCH != 0)
        state.has_command = 0.0
        _serve(frame, reply, motor, drive, own, state, written, settings, _part(table, _TEXT_AT))
        protocol.pad(reply)
        if not frame.id & protocol.REPLY_WANTED:
            replies.count = count
        if state.has_command:  # only now, so that the reply shows the state before it
            for register in range(len(COMMAND_DEFAULTS)):
                command[register] = written[register]
            begin_command(motor, drive, state, clock.now_s, command, settings)
    run_servo(motor, drive, own, state, clock, command, settings)
