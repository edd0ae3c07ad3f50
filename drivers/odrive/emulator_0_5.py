"""One axis of an ODrive with firmware 0.5.6, at the level of CAN frames."""

import math

from twinrig.drivers.odrive import emulator
from twinrig.drivers.odrive.codec import command_of, obey_setting, push, push_floats, push_integers
from twinrig.drivers.odrive.emulator import (
    BUS_VOLTAGE_RANGE_V,
    MAX_MOTOR_TEMPERATURE_DEGC,
    OVERSPEED_FACTOR,
    is_feedback_due,
    is_heartbeat_due,
    is_poll,
    returns_too_much,
)
from twinrig.drivers.odrive.protocol import CURRENT_MARGIN_A, AxisState, Command
from twinrig.drivers.odrive.protocol_0_5 import EMULATOR_MARK, AxisError, ControllerError, MotorError, OldCommand
from twinrig.loop.axis import FIRMWARE_INPUTS, FIRMWARE_OUTPUTS, Mode
from twinrig.loop.block import block
from twinrig.loop.io.frames import Frame, FrameClass, Queue, frame_at, get_signed, get_unsigned, put_integer
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock

STATE = (*emulator.STATE, "motor_error", "controller_error", "current", "electrical_w", "mechanical_w")
_SPINOUT_W, _POWER_FILTER_RAD_S = 10.0, 20.0
_TRAJECTORY_DONE = 0x80


@block(
    reads=FIRMWARE_INPUTS,
    writes=FIRMWARE_OUTPUTS,
    parameters=[*emulator.PARAMETERS, "encoder_cpr"],
    state=[*STATE, "mailbox_low", "mailbox_high"],
    memories=[Queue, Queue],
)
def firmware(
    motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, commands: Struct, replies: Struct
) -> None:
    if motor.booting:
        restart(motor, drive, own, state, clock)
        return
    state.has_run = 1.0
    for index in range(commands.count):
        frame = frame_at(commands, index)
        command = command_of(frame, own.node)
        if command < 0:
            continue
        if is_poll(frame, own) and _answer(command, motor, drive, own, state, clock, replies):
            state.fed_s = clock.now_s if own.polls_feed_watchdog else state.fed_s
        else:
            state.fed_s = clock.now_s
            _fill_from_mailbox(frame, state)
            _obey(frame, command, motor, drive, own, state)
    protect(motor, drive, own, state, clock, own.watchdog_s)
    if is_heartbeat_due(own, state, clock):
        heartbeat = push(replies, clock, own, Command.HEARTBEAT, 8, FrameClass.FEEDBACK)
        put_integer(heartbeat, 0, 4, int(state.error))
        heartbeat.data[4] = AxisState.CLOSED_LOOP if drive.enabled else AxisState.IDLE
        heartbeat.data[5] = state.motor_error != 0.0
        heartbeat.data[7] = _TRAJECTORY_DONE + (state.controller_error != 0.0)
    if is_feedback_due(own, state, clock):
        _answer(Command.GET_ENCODER_ESTIMATES, motor, drive, own, state, clock, replies)


def _fill_from_mailbox(frame: Frame, state: Struct) -> None:
    """0.5 never checks a command's length. What it then reads is not known; this takes the last frame's bytes."""
    mailbox = int(state.mailbox_low) | int(state.mailbox_high) << 32
    for index in range(frame.length, 8):
        put_integer(frame, index, 1, mailbox >> (8 * index))
    frame.length = 8
    state.mailbox_low, state.mailbox_high = get_unsigned(frame, 0, 4), get_unsigned(frame, 4, 4)


def _obey(frame: Frame, command: int, motor: Struct, drive: Struct, own: Struct, state: Struct) -> None:
    obey_setting(frame, command, own.torque_constant, drive)
    if command == Command.SET_AXIS_STATE:
        change_state(get_unsigned(frame, 0, 4), motor, drive, own, state)
    elif command == Command.SET_CONTROLLER_MODE and drive.mode == Mode.POSITION:
        drive.position = motor.position
    elif command == Command.CLEAR_ERRORS:
        clear_errors(state)
    elif command == Command.SET_POSITION:
        drive.origin += motor.position - get_signed(frame, 0, 4) * math.tau / own.encoder_cpr
    elif command == Command.ESTOP:
        state.error = int(state.error) | AxisError.ESTOP
    elif command == Command.REBOOT:
        drive.restart = 1.0
    elif command == OldCommand.SET_NODE_ID:
        drive.forbidden_frames += 1


def restart(motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock) -> None:
    emulator.power_on(motor, drive, own, state, clock)
    clear_errors(state)
    state.current = state.electrical_w = state.mechanical_w = 0.0


def clear_errors(state: Struct) -> None:
    state.error = state.motor_error = state.controller_error = 0.0


def change_state(wanted: int, motor: Struct, drive: Struct, own: Struct, state: Struct) -> None:
    state.error = int(state.error) - (int(state.error) & AxisError.INVALID_STATE)
    drive.enabled = 0.0
    if wanted == AxisState.IDLE:
        return
    if wanted != AxisState.CLOSED_LOOP or not own.calibrated:
        state.error = int(state.error) | AxisError.INVALID_STATE
    elif not state.error:
        drive.enabled = state.has_armed = 1.0
        drive.position = motor.position if drive.mode == Mode.POSITION else drive.position


def _spins_out(motor: Struct, drive: Struct, state: Struct, clock: Clock) -> bool:
    """The speed loop runs in idle too, where the electrical power stays as it last was."""
    power_w = motor.torque * motor.velocity
    if drive.enabled:
        state.electrical_w += (power_w - state.electrical_w) * min(_POWER_FILTER_RAD_S * clock.dt_s, 1.0)
    elif drive.mode == Mode.VELOCITY:
        power_w = math.copysign(drive.torque_limit, drive.velocity - motor.velocity) * motor.velocity
    state.mechanical_w += (power_w - state.mechanical_w) * min(_POWER_FILTER_RAD_S * clock.dt_s, 1.0)
    return bool(state.mechanical_w < -_SPINOUT_W and state.electrical_w > _SPINOUT_W)


def protect(motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, watchdog_s: float) -> None:
    if drive.enabled:  # only the running current loop measures it
        state.current = motor.torque / own.torque_constant
    error, motor_error = int(state.error), int(state.motor_error)
    if clock.now_s - state.fed_s > watchdog_s:
        drive.watchdog_trips += drive.enabled
        error |= AxisError.WATCHDOG
    motor_error |= MotorError.GATE_DRIVER * (motor.injected_fault != 0.0)
    motor_error |= MotorError.MOTOR_TOO_HOT * (motor.temperature > MAX_MOTOR_TEMPERATURE_DEGC)
    if drive.enabled and abs(state.current) > drive.torque_limit / own.torque_constant + CURRENT_MARGIN_A:
        motor_error |= MotorError.CURRENT_LIMIT
    if not BUS_VOLTAGE_RANGE_V[0] <= motor.bus_voltage <= BUS_VOLTAGE_RANGE_V[1] or returns_too_much(
        motor, drive, state
    ):
        motor_error |= MotorError.BUS_VOLTAGE_OR_OTHER_SYSTEM_FAULT
    if state.has_armed and abs(motor.velocity) > OVERSPEED_FACTOR * drive.velocity_limit:
        state.controller_error = int(state.controller_error) | ControllerError.OVERSPEED
    if state.has_armed and _spins_out(motor, drive, state, clock):
        state.controller_error = int(state.controller_error) | ControllerError.SPINOUT
    error |= AxisError.MOTOR_FAILED * (motor_error != 0)
    error |= AxisError.CONTROLLER_FAILED * (state.controller_error != 0.0)
    state.error, state.motor_error = error, motor_error
    if error:
        drive.enabled = 0.0


def _answer(
    command: int, motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, replies: Struct
) -> bool:
    """False if the command is not one that can be polled."""
    first, second, low, high = 0.0, 0.0, 0, 0
    if command == Command.GET_ENCODER_ESTIMATES:
        if state.has_armed or own.position_before_arming:
            first, second = motor.position / math.tau, motor.velocity / math.tau
    elif command == Command.GET_IQ:
        first = second = own.motor_direction * state.current
    elif command == Command.GET_BUS_VOLTAGE_CURRENT:
        first, second = motor.bus_voltage, motor.torque * motor.velocity / motor.bus_voltage
    elif command != OldCommand.GET_SENSORLESS_ESTIMATES:
        if command == OldCommand.GET_MOTOR_ERROR:
            low, high = int(state.motor_error), int(state.motor_error) >> 32
        elif command == OldCommand.GET_CONTROLLER_ERROR:
            low = int(state.controller_error)
        elif command == OldCommand.GET_SENSORLESS_ERROR:
            high = EMULATOR_MARK
        elif command == OldCommand.GET_ENCODER_COUNT:
            low = round(motor.position / math.tau * own.encoder_cpr)
            high = low % int(own.encoder_cpr)
        elif command != OldCommand.GET_ENCODER_ERROR:
            return False
        push_integers(replies, clock, own, command, FrameClass.FEEDBACK, low, high)
        return True
    push_floats(replies, clock, own, command, FrameClass.FEEDBACK, first, second)
    return True
