"""What an emulated VESC says: its replies to queries, and its status frames."""

import math
from typing import Any

from twinrig.drivers.vesc.configuration import CURRENT_LIMITS_OFFSET
from twinrig.drivers.vesc.packets import (
    PAYLOAD,
    crc_of,
    get_big,
    push_can,
    push_packet,
    put_big,
    put_big_float,
    put_scaled,
    seal,
)
from twinrig.drivers.vesc.protocol import (
    EMULATOR_BOARD,
    END,
    LONG_PIECE,
    LONG_START,
    RAD_S_PER_RPM,
    SETTING_COUNT,
    SHORT_BUFFER_BYTES,
    TACHOMETER_STEPS,
    UPTIME_MASK,
    VALUE_BYTES,
    Command,
    Packet,
    Tunnel,
    Value,
)
from twinrig.loop.block import VALUES_BYTES, clamp, values_of
from twinrig.loop.io.frames import MAX_FRAME_BYTES, FrameClass, append_byte, push_frame
from twinrig.loop.jit.primitives import Struct, address_of, float32_to_bits, floats_at
from twinrig.loop.layout import Clock
from twinrig.loop.random import uniform

_BOARD = tuple(EMULATOR_BOARD)
_VERSION_TAIL_BYTES = 9  # pairing, test version, kind of hardware and so on, all zero
_WINDING_OHM = 0.1
_SLOW_STATUS_PERIOD_S = 0.05


def _duty(motor: Struct, own: Struct) -> float:
    volts = own.torque_constant * motor.velocity + _WINDING_OHM * motor.torque / own.torque_constant
    return clamp(volts / max(motor.bus_voltage, 1.0), -1.0, 1.0)


def _counts(bit: int, motor: Struct, own: Struct, state: Struct) -> float:
    """A field of GET_VALUES in the wire's units. Those that are not modelled read 0."""
    current_a, turns, counts = motor.torque / own.torque_constant, motor.position * own.pole_pairs / math.tau, 0.0
    if bit == Value.FET_TEMPERATURE:
        counts = 10.0 * own.fet_temperature
    elif bit == Value.MOTOR_TEMPERATURE:
        counts = 10.0 * motor.temperature
    elif bit == Value.MOTOR_CURRENT:
        counts = 100.0 * (-current_a if _duty(motor, own) < 0.0 else current_a)
    elif bit == Value.INPUT_CURRENT:
        counts = 100.0 * current_a * _duty(motor, own)
    elif bit == Value.IQ:
        counts = 100.0 * (state.current_sum / state.current_samples if state.current_samples else current_a)
        state.current_sum = state.current_samples = 0.0
    elif bit == Value.DUTY:
        counts = 1000.0 * _duty(motor, own)
    elif bit == Value.ERPM:
        counts = state.tracked_rad_s * own.pole_pairs / RAD_S_PER_RPM
        counts += (uniform(0.0, 0, int(1e6 * state.tracked_s), 0) - 0.5) * (abs(counts) > 1.0)  # its estimate jitters
    elif bit == Value.INPUT_VOLTAGE:
        counts = 10.0 * motor.bus_voltage
    elif bit == Value.TACHOMETER:
        counts = (turns * TACHOMETER_STEPS + 2.0**31 + 0.5) // 1.0 % 2.0**32 - 2.0**31
    elif bit == Value.POSITION:
        counts = 360e6 * (turns % 1.0)
    elif bit == Value.FAULT:
        counts = state.fault
    elif bit == Value.CONTROLLER_ID:
        counts = max(own.node, 0.0)
    elif bit == Value.STATUS:
        counts = state.timed_out
    return counts


def _write_values(reply: Struct, offset: int, mask: int, motor: Struct, own: Struct, state: Struct) -> int:
    for bit in range(len(VALUE_BYTES)):
        if mask >> bit & 1:
            size, counts = VALUE_BYTES[bit], _counts(bit, motor, own, state)
            if size == 1:  # these alone are unsigned
                reply.data[offset] = int(counts)
            else:
                put_scaled(reply, offset, size, counts)
            offset += size
    return offset


def _write_version(reply: Struct, own: Struct) -> int:
    reply.data[1], reply.data[2] = int(own.major), int(own.minor)
    for index in range(len(_BOARD)):
        reply.data[3 + index] = _BOARD[index]
    uuid = 3 + len(_BOARD) + 1
    reply.data[uuid - 1] = 0
    put_big(reply, uuid, 6, int(own.uuid_high))
    put_big(reply, uuid + 6, 6, int(own.uuid_low))
    for index in range(_VERSION_TAIL_BYTES):
        reply.data[uuid + 12 + index] = 0
    return uuid + 12 + _VERSION_TAIL_BYTES


def write_answer(
    query: Struct, reply: Struct, motor: Struct, own: Struct, state: Struct, clock: Clock, settings: Struct
) -> None:
    """Both frames hold a bare payload. The reply is left empty if there is none."""
    command, length = get_big(query, 0, 1), 0
    mask = get_big(query, 1, 4) if query.length >= 5 else 0
    put_big(reply, 0, 5, command << 32 | mask)
    if command == Command.FW_VERSION:
        length = _write_version(reply, own)
    elif command == Command.GET_VALUES or command == Command.GET_VALUES_SELECTIVE:
        is_whole = command == Command.GET_VALUES
        length = _write_values(reply, 1 if is_whole else 5, -1 if is_whole else mask, motor, own, state)
    elif command == Command.GET_VALUES_SETUP_SELECTIVE and mask == UPTIME_MASK:
        put_big(reply, 5, 4, int(1000.0 * (clock.now_s - state.booted_s)))
        length = 9
    elif command == Command.GET_MCCONF_TEMP:
        for index in range(SETTING_COUNT):
            put_big_float(reply, 1 + 4 * index, values_of(settings)[index])
        length = 1 + 4 * SETTING_COUNT + 9
        reply.data[length - 9] = int(2.0 * own.pole_pairs) & 0xFF
        put_big_float(reply, length - 8, 1.0)  # the gear ratio and the wheel's diameter, for a vehicle's display
        put_big_float(reply, length - 4, 0.1)
    elif command == Command.SET_MCCONF_TEMP and query.length > 3 and query.data[3]:
        length = 1
    reply.length = length


def _copy(target: Struct, offset: int, source: Struct, start: int, count: int) -> None:
    for index in range(count):
        target.data[offset + index] = source.data[start + index]


def send_answer(reply: Struct, host: float, own: Struct, clock: Clock, replies: Struct) -> None:
    length = int(reply.length)
    if own.node < 0:
        frame = push_packet(replies, clock, own, get_big(reply, 0, 1), length, FrameClass.FEEDBACK)
        _copy(frame, PAYLOAD, reply, 0, length)
        seal(frame)
        return
    if length <= SHORT_BUFFER_BYTES:
        frame = push_can(replies, clock, own, Packet.PROCESS_SHORT_BUFFER, host, PAYLOAD + length, FrameClass.FEEDBACK)
        _copy(frame, PAYLOAD, reply, 0, length)
        frame.data[0], frame.data[1] = int(own.node), Tunnel.REPLY
    else:
        _send_pieces(reply.data, length, host, own, clock, replies)


def _send_pieces(payload: Any, length: int, host: float, own: Struct, clock: Clock, replies: Struct) -> None:
    start = 0
    while start < length:
        packet, size = (Packet.FILL_RX_BUFFER, 1) if start <= 0xFF else (Packet.FILL_RX_BUFFER_LONG, 2)
        count = min(8 - size, length - start)
        frame = push_can(replies, clock, own, packet, host, size + count, FrameClass.FEEDBACK)
        put_big(frame, 0, size, start)
        for index in range(count):
            frame.data[size + index] = int(payload[start + index])
        start += count
    frame = push_can(replies, clock, own, Packet.PROCESS_RX_BUFFER, host, 6, FrameClass.FEEDBACK)
    frame.data[0], frame.data[1] = int(own.node), Tunnel.REPLY
    put_big(frame, 2, 4, length << 16 | crc_of(payload, 0, length))


def _put_current(stored: Any, offset: int, current_a: float) -> None:
    for index in range(4):
        stored[offset + index] = float32_to_bits(current_a) >> 8 * (3 - index) & 0xFF


def _send_long_packet(payload: Any, length: int, own: Struct, clock: Clock, replies: Struct) -> None:
    wrapping = (LONG_START, length >> 8, length & 0xFF)
    crc = crc_of(payload, 0, length)
    trailer = (crc >> 8, crc & 0xFF, END)
    frame = push_frame(replies, clock.now_ns, LONG_PIECE + int(payload[0]), 0, FrameClass.FEEDBACK, own.axis)
    for index in range(-3, length + 3):
        if frame.length == MAX_FRAME_BYTES:
            frame = push_frame(replies, clock.now_ns, LONG_PIECE + int(payload[0]), 0, FrameClass.FEEDBACK, own.axis)
        append_byte(
            frame,
            wrapping[index + 3] if index < 0 else int(payload[index]) if index < length else trailer[index - length],
        )


def send_configuration(
    command: int, host: float, own: Struct, state: Struct, clock: Clock, replies: Struct, stored: Struct
) -> None:
    """`stored` has the lengths of the motor's and the application's configuration, and then their bytes."""
    lengths, is_motor = values_of(stored), command == Command.GET_MCCONF
    length = int(lengths[0 if is_motor else 1])
    payload = floats_at(address_of(stored) + VALUES_BYTES + 8 * (2 + (0 if is_motor else int(lengths[0]))))
    if is_motor:
        _put_current(payload, 1 + CURRENT_LIMITS_OFFSET, state.max_current_a)
        _put_current(payload, 5 + CURRENT_LIMITS_OFFSET, -state.brake_current_a)
    if own.node < 0:
        _send_long_packet(payload, length, own, clock, replies)
    else:
        _send_pieces(payload, length, host, own, clock, replies)


def send_status(motor: Struct, own: Struct, state: Struct, clock: Clock, replies: Struct) -> None:
    """What a drive on CAN says unasked."""
    if not state.has_run:
        frame = push_can(replies, clock, own, Packet.NOTIFY_BOOT, own.node, 8, FrameClass.FEEDBACK)
        for index in range(8):
            frame.data[index] = _BOARD[index]
    if own.status_rate and clock.now_s >= state.status_s - 1e-9:
        state.status_s = max(state.status_s + 1.0 / own.status_rate, clock.now_s)
        frame = push_can(replies, clock, own, Packet.STATUS, own.node, 8, FrameClass.FEEDBACK)
        put_scaled(frame, 0, 4, _counts(Value.ERPM, motor, own, state))
        put_scaled(frame, 4, 2, _counts(Value.MOTOR_CURRENT, motor, own, state) / 10.0)
        put_scaled(frame, 6, 2, _counts(Value.DUTY, motor, own, state))
        frame = push_can(replies, clock, own, Packet.STATUS_5, own.node, 8, FrameClass.FEEDBACK)
        put_scaled(frame, 0, 4, _counts(Value.TACHOMETER, motor, own, state))
        put_scaled(frame, 4, 2, _counts(Value.INPUT_VOLTAGE, motor, own, state))
    if own.status_rate and clock.now_s >= state.slow_status_s:
        state.slow_status_s = clock.now_s + _SLOW_STATUS_PERIOD_S
        frame = push_can(replies, clock, own, Packet.STATUS_4, own.node, 8, FrameClass.FEEDBACK)
        put_scaled(frame, 0, 2, _counts(Value.FET_TEMPERATURE, motor, own, state))
        put_scaled(frame, 2, 2, _counts(Value.MOTOR_TEMPERATURE, motor, own, state))
        put_scaled(frame, 4, 2, _counts(Value.INPUT_CURRENT, motor, own, state) / 10.0)
        put_scaled(frame, 6, 2, _counts(Value.POSITION, motor, own, state) / 20000.0)
