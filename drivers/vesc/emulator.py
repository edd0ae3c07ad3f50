"""A VESC's firmware 6 with a FOC motor, at the level of packets. It obeys current, brake and speed setpoints."""

import math

from twinrig.drivers.vesc.emulator_replies import send_answer, send_configuration, send_status, write_answer
from twinrig.drivers.vesc.packets import (
    PAYLOAD,
    crc_of,
    get_big,
    get_big_float,
    get_big_signed,
    payload_length,
    push_can,
)
from twinrig.drivers.vesc.protocol import (
    BROADCAST_NODE,
    COMMAND_OVER_PACKET,
    MIN_CURRENT_A,
    RAD_S_PER_RPM,
    SETTING_COUNT,
    SETTINGS_OFFSET,
    Command,
    Packet,
    Tunnel,
)
from twinrig.loop.axis import FIRMWARE_INPUTS, FIRMWARE_OUTPUTS, Mode
from twinrig.loop.block import block, clamp, values_of
from twinrig.loop.io.frames import Flag, Frame, FrameClass, Queue, frame_at
from twinrig.loop.jit.primitives import Struct, stack_record
from twinrig.loop.layout import Clock, Values

_POWER_ON_SETTINGS = (1.0, 1.0, -100000.0, 100000.0, 0.005, 0.95, -1500000.0, 1500000.0, -60.0, 99.0)
_BRAKE_SCALE, _MAX_SCALE, _MIN_ERPM, _MAX_ERPM = range(4)  # places among the settings
_RELEASED = -1
_TIMEOUT_CHECK_S = 0.01
_FAULT_HOLD_S = 0.5
_BUS_VOLTAGE_RANGE_V = (8.0, 57.0)
_MAX_MOTOR_TEMPERATURE_DEGC = 100.0
_OVERVOLTAGE, _UNDERVOLTAGE, _MOTOR_TOO_HOT, _ENCODER = 1, 2, 6, 28
_FULL_BRAKE_RAD_S = 5.0  # a brake only resists motion, so it fades toward rest
_FORBIDDEN_COMMANDS = (1, 2, 3, 13, 16)  # the bootloader, new firmware, and saved configurations
_FORBIDDEN_PACKETS = (22, 24, 26, 30, 31)
_SAVE_BIT_RATE = 63  # obeyed whatever node it names


def _power_on(motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, settings: Struct) -> None:
    for index in range(SETTING_COUNT):
        values_of(settings)[index] = _POWER_ON_SETTINGS[index]
    drive.enabled = 0.0
    drive.origin += motor.position  # the tachometer counts from 0
    state.control, state.max_current_a, state.brake_current_a = _RELEASED, own.motor_current, own.motor_current
    state.tracked_rad_s, state.tracked_s = motor.velocity, clock.now_s
    state.booted_s = state.fed_s = state.status_s = clock.now_s
    state.fault = state.timed_out = state.is_commanded = state.has_run = state.filled = 0.0
    state.current_sum = state.current_samples = 0.0


def _take_setpoint(command: int, counts: int, motor: Struct, own: Struct, state: Struct, clock: Clock) -> None:
    state.fed_s, state.is_commanded = clock.now_s, 1.0
    if state.fault:
        return
    if command == Command.SET_RPM and state.control != Command.SET_RPM:
        state.ramped_erpm = motor.velocity * own.pole_pairs / RAD_S_PER_RPM
    is_release = command != Command.SET_RPM and abs(counts) < 1000.0 * MIN_CURRENT_A
    is_release |= command == Command.SET_RPM and state.control == _RELEASED and abs(counts) < own.s_pid_min_erpm
    state.control, state.target = _RELEASED if is_release else command, counts


def _obey(
    query: Struct, motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, settings: Struct
) -> None:
    """`query` holds a bare payload. Like the firmware, this reads leftover bytes past the end of a short setpoint."""
    command = get_big(query, 0, 1)
    if Command.SET_CURRENT <= command <= Command.SET_RPM:
        _take_setpoint(command, get_big_signed(query, 1, 4), motor, own, state, clock)
    elif command == Command.ALIVE:
        state.fed_s = clock.now_s
    elif command == Command.REBOOT:
        drive.restart = 1.0
    elif command == Command.SET_MCCONF_TEMP and query.length >= SETTINGS_OFFSET:
        drive.forbidden_frames += query.data[1] != 0
        for index in range(min((query.length - SETTINGS_OFFSET) // 4, SETTING_COUNT)):
            value = get_big_float(query, SETTINGS_OFFSET + 4 * index)
            values_of(settings)[index] = clamp(value, 0.0, 1.0) if index <= _MAX_SCALE else value
    elif command in _FORBIDDEN_COMMANDS:
        drive.forbidden_frames += 1


def _lift(query: Struct, frame: Frame, length: int) -> None:
    query.length = length
    for index in range(length):
        query.data[index] = frame.data[PAYLOAD + index]


def _leave_tunnel(frame: Frame, packet: int, query: Struct, state: Struct, memory: Struct) -> None:
    """Fills `query` if the frame completes a payload."""
    pieces = values_of(memory)
    if packet == Packet.FILL_RX_BUFFER and frame.length > 1:
        offset, count = get_big(frame, 0, 1), frame.length - 1
        if (offset == 0 or offset == state.filled) and offset + count <= memory.count:
            for index in range(count):
                pieces[offset + index] = frame.data[1 + index]
            state.filled = offset + count
    elif packet == Packet.PROCESS_SHORT_BUFFER and frame.length > PAYLOAD:
        _lift(query, frame, frame.length - PAYLOAD)
    elif packet == Packet.PROCESS_RX_BUFFER and frame.length >= 6:
        length, state.filled = int(state.filled), 0.0
        for index in range(length):
            query.data[index] = int(pieces[index])
        query.length = length if get_big(frame, 2, 4) == length << 16 | crc_of(query.data, 0, length) else 0


def _obey_packet(
    frame: Frame, motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, replies: Struct
) -> None:
    packet = frame.id >> 8
    if Packet.SET_CURRENT <= packet <= Packet.SET_RPM:
        offset = 2 if packet == Packet.SET_CURRENT and frame.length >= 6 else 0  # after a delay for switching off
        _take_setpoint(packet + COMMAND_OVER_PACKET, get_big_signed(frame, offset, 4), motor, own, state, clock)
    elif packet == Packet.CONF_CURRENT_LIMITS and frame.length == 8:
        state.brake_current_a = abs(get_big_signed(frame, 0, 4)) / 1000.0  # as given, even beyond the board's limits
        state.max_current_a = abs(get_big_signed(frame, 4, 4)) / 1000.0
    elif packet == Packet.PING and frame.length:
        host = float(get_big(frame, 0, 1))
        push_can(replies, clock, own, Packet.PONG, host, 2, FrameClass.FEEDBACK).data[0] = int(own.node)
    elif packet in _FORBIDDEN_PACKETS:
        drive.forbidden_frames += 1


def _present_fault(motor: Struct) -> int:
    if motor.injected_fault:
        return int(motor.injected_fault) & 0xFF
    if math.isnan(motor.velocity):
        return _ENCODER
    if motor.bus_voltage < _BUS_VOLTAGE_RANGE_V[0]:
        return _UNDERVOLTAGE
    if motor.bus_voltage > _BUS_VOLTAGE_RANGE_V[1]:
        return _OVERVOLTAGE
    return _MOTOR_TOO_HOT if motor.temperature > _MAX_MOTOR_TEMPERATURE_DEGC else 0


def _protect(motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock) -> None:
    """Neither a fault nor the timeout is latched."""
    fault = _present_fault(motor)
    if fault:
        state.fault, state.fault_s, state.control = fault, clock.now_s, _RELEASED
    elif clock.now_s - state.fault_s >= _FAULT_HOLD_S:
        state.fault = 0.0
    if clock.now_s >= state.check_s - 1e-9:
        state.check_s = clock.now_s + _TIMEOUT_CHECK_S
        state.timed_out = clock.now_s - state.fed_s > own.watchdog_s
        if state.timed_out:
            drive.watchdog_trips += state.is_commanded
            state.control, state.is_commanded = _RELEASED, 0.0


def _track_speed(motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock) -> None:
    """Without a sensor, a slow motor is turned in open loop, and the forced speed is taken for the shaft's."""
    elapsed_s, state.tracked_s = clock.now_s - state.tracked_s, clock.now_s
    per_erpm, velocity = RAD_S_PER_RPM / own.pole_pairs, motor.velocity
    if state.control == Command.SET_RPM and abs(velocity) < own.open_loop_erpm * per_erpm:
        velocity = clamp(state.ramped_erpm, -own.open_loop_erpm, own.open_loop_erpm) * per_erpm
        drive.origin -= (velocity - motor.velocity) * elapsed_s
    kept = math.exp(-elapsed_s / own.speed_lag) if own.speed_lag else 0.0
    state.tracked_rad_s = (
        velocity + (state.tracked_rad_s - velocity) * kept if math.isfinite(state.tracked_rad_s) else velocity
    )


def _brake(drive: Struct, torque: float) -> None:
    drive.mode, drive.torque_limit, drive.kd = Mode.IMPEDANCE, torque, torque / _FULL_BRAKE_RAD_S


def _control(motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, settings: Struct) -> None:
    limits = values_of(settings)
    motoring = state.max_current_a * limits[_MAX_SCALE] * own.torque_constant
    braking = state.brake_current_a * limits[_BRAKE_SCALE] * own.torque_constant
    drive.enabled, drive.mode = state.control != _RELEASED, Mode.TORQUE
    drive.torque = drive.velocity = drive.kd = 0.0
    drive.torque_limit, drive.velocity_limit = motoring, math.inf
    torque = state.target / 1000.0 * own.torque_constant
    if state.control == Command.SET_CURRENT:
        drive.torque, drive.torque_limit = torque, braking if torque * motor.velocity < 0.0 else motoring
    elif state.control == Command.SET_CURRENT_BRAKE:
        _brake(drive, min(braking, abs(torque)))
    elif state.control == Command.SET_RPM:
        step = own.s_pid_ramp_erpms_s * clock.dt_s if own.s_pid_ramp_erpms_s else math.inf
        ramped = state.ramped_erpm + clamp(state.target - state.ramped_erpm, -step, step)
        state.ramped_erpm = clamp(ramped, limits[_MIN_ERPM], limits[_MAX_ERPM])
        if abs(state.ramped_erpm) < own.s_pid_min_erpm:  # zero duty, which shorts the phases
            _brake(drive, braking)
            return
        drive.mode, drive.torque_limit = Mode.VELOCITY, motoring * limits[_MAX_SCALE]  # the loop scales it again
        drive.velocity = state.ramped_erpm * RAD_S_PER_RPM / own.pole_pairs
        drive.velocity += motor.velocity - state.tracked_rad_s if own.speed_loop_lags else 0.0


@block(
    reads=FIRMWARE_INPUTS,
    writes=FIRMWARE_OUTPUTS,
    parameters=[
        *("axis", "node", "pole_pairs", "torque_constant", "motor_current", "watchdog_s", "status_rate"),
        *("major", "minor", "uuid_high", "uuid_low", "fet_temperature", "s_pid_min_erpm", "s_pid_ramp_erpms_s"),
        *("speed_lag", "speed_loop_lags", "open_loop_erpm"),
    ],
    state=[
        *("control", "target", "ramped_erpm", "max_current_a", "current_sum", "current_samples", "filled"),
        *("fault", "fault_s", "timed_out", "fed_s", "check_s", "is_commanded"),
        *("booted_s", "has_run", "status_s", "slow_status_s", "brake_current_a", "tracked_rad_s", "tracked_s"),
    ],
    memories=[Queue, Queue, Values, Values, Values],
)
def firmware(
    motor: Struct,
    drive: Struct,
    own: Struct,
    state: Struct,
    clock: Clock,
    commands: Struct,
    replies: Struct,
    settings: Struct,
    pieces: Struct,
    stored: Struct,
) -> None:
    if motor.booting:
        _power_on(motor, drive, own, state, clock, settings)
        return
    state.current_sum += motor.torque / own.torque_constant
    state.current_samples += 1
    _protect(motor, drive, own, state, clock)
    _track_speed(motor, drive, own, state, clock)
    query, reply = stack_record(Frame), stack_record(Frame)
    for index in range(commands.count):
        frame = frame_at(commands, index)
        query.length = 0
        if own.node < 0:
            _lift(query, frame, payload_length(frame))
        elif frame.flags & Flag.EXTENDED and frame.length <= 8:
            drive.forbidden_frames += frame.id >> 8 == _SAVE_BIT_RATE
            if frame.id & 0xFF == own.node or frame.id & 0xFF == BROADCAST_NODE:
                _obey_packet(frame, motor, drive, own, state, clock, replies)
                _leave_tunnel(frame, frame.id >> 8, query, state, pieces)
        if query.length and (own.node < 0 or frame.data[1] != Tunnel.REPLY):
            _obey(query, motor, drive, own, state, clock, settings)
            write_answer(query, reply, motor, own, state, clock, settings)
            command, host = get_big(query, 0, 1), float(get_big(frame, 0, 1))
            if own.node >= 0 and frame.data[1] != Tunnel.ASK:
                continue
            if command == Command.GET_MCCONF or command == Command.GET_APPCONF:
                send_configuration(command, host, own, state, clock, replies, stored)
            elif reply.length:
                send_answer(reply, host, own, clock, replies)
    _control(motor, drive, own, state, clock, settings)
    if own.node >= 0:
        send_status(motor, own, state, clock, replies)
    state.has_run = 1.0
