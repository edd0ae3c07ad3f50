"""An ODrive's firmware 0.6, at the level of CAN frames.

Where 0.6's behaviour is not documented this does what 0.5.6's source does, which is the harder case for a host: old
setpoints survive, polls feed the watchdog, and the watchdog runs out in idle too.
"""

import math

from twinrig.drivers.odrive.codec import command_of, obey_setting, push, push_floats
from twinrig.drivers.odrive.protocol import (
    BROADCAST_NODE,
    EMULATOR_PRODUCT_LINE,
    AxisState,
    Command,
    Error,
    ProcedureResult,
)
from twinrig.loop.axis import FIRMWARE_INPUTS, FIRMWARE_OUTPUTS, Mode
from twinrig.loop.block import block
from twinrig.loop.io.frames import Flag, Frame, FrameClass, Queue, frame_at, get_float32, get_unsigned, put_integer
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock

_AUTOBAUD_FRAMES = 10
OVERSPEED_FACTOR = 1.2
BUS_VOLTAGE_RANGE_V = (10.5, 58.0)
MAX_MOTOR_TEMPERATURE_DEGC = 130.0
INVERTER_TEMPERATURE_DEGC = 24.0
VERSION = (2, EMULATOR_PRODUCT_LINE, 0, 0, 0, 6, 11, 0)
SETTINGS = ("heartbeat_period", "feedback_period", "polls_feed_watchdog", "remote_frames_only", "autobaud")
SAVED = ("calibrated", "saved_velocity_limit", "saved_current_limit", "brake_resistor", "regeneration_limit")
PARAMETERS = (
    "axis",
    "node",
    "torque_constant",
    "motor_direction",
    "watchdog_s",
    "position_before_arming",
    *SETTINGS,
    *SAVED,
)
PARAMETERS_0_6 = (*PARAMETERS, "serial_number", "version_low", "version_high")
STATE = (
    "error",
    "result",
    "fed_s",
    "heartbeat_s",
    "feedback_s",
    "has_armed",
    "has_run",
    "frames_seen",
    "brake_resistor",
    "regeneration_limit",
)


@block(reads=FIRMWARE_INPUTS, writes=FIRMWARE_OUTPUTS, parameters=PARAMETERS_0_6, state=STATE, memories=[Queue, Queue])
def firmware(
    motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, commands: Struct, replies: Struct
) -> None:
    if motor.booting:
        power_on(motor, drive, own, state, clock)
    else:
        serve(motor, drive, own, state, clock, commands, replies, own.watchdog_s)


def serve(
    motor: Struct,
    drive: Struct,
    own: Struct,
    state: Struct,
    clock: Clock,
    commands: Struct,
    replies: Struct,
    watchdog_s: float,
) -> None:
    state.has_run, state.frames_seen = 1.0, state.frames_seen + commands.count
    if own.autobaud and state.frames_seen <= _AUTOBAUD_FRAMES:
        return
    for index in range(commands.count):
        frame = frame_at(commands, index)
        command = max(command_of(frame, own.node), command_of(frame, BROADCAST_NODE))
        if command < 0:
            continue
        if is_poll(frame, own) and _answer(command, motor, drive, own, state, clock, replies):
            state.fed_s = clock.now_s if own.polls_feed_watchdog else state.fed_s
        elif not frame.flags & Flag.REMOTE:
            state.fed_s = clock.now_s
            _obey(frame, command, motor, drive, own, state)
    protect(motor, drive, state, clock, watchdog_s)
    if is_heartbeat_due(own, state, clock):
        _answer(Command.HEARTBEAT, motor, drive, own, state, clock, replies)
    if is_feedback_due(own, state, clock):
        _answer(Command.GET_ENCODER_ESTIMATES, motor, drive, own, state, clock, replies)


def is_poll(frame: Frame, own: Struct) -> bool:
    return bool(frame.flags & Flag.REMOTE or (frame.length == 0 and not own.remote_frames_only))


def is_heartbeat_due(own: Struct, state: Struct, clock: Clock) -> bool:
    if not own.heartbeat_period or clock.now_s < state.heartbeat_s:
        return False
    state.heartbeat_s = max(state.heartbeat_s + own.heartbeat_period, clock.now_s)
    return True


def is_feedback_due(own: Struct, state: Struct, clock: Clock) -> bool:
    if not own.feedback_period or clock.now_s < state.feedback_s:
        return False
    state.feedback_s = max(state.feedback_s + own.feedback_period, clock.now_s)
    return True


def power_on(motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock) -> None:
    drive.enabled, drive.mode = 0.0, Mode.POSITION
    drive.position = drive.velocity = drive.torque = 0.0
    drive.velocity_limit, drive.torque_limit = own.saved_velocity_limit, own.saved_current_limit * own.torque_constant
    state.brake_resistor, state.regeneration_limit = own.brake_resistor, own.regeneration_limit
    drive.origin += motor.position if state.has_run else 0.0  # an incremental encoder counts from 0 again
    state.error = state.result = state.has_armed = state.frames_seen = 0.0
    state.fed_s = state.heartbeat_s = state.feedback_s = clock.now_s


def _obey(frame: Frame, command: int, motor: Struct, drive: Struct, own: Struct, state: Struct) -> None:
    obey_setting(frame, command, own.torque_constant, drive)
    if command == Command.SET_AXIS_STATE and frame.length >= 4:
        change_state(get_unsigned(frame, 0, 4), drive, own, state)
    elif command == Command.CLEAR_ERRORS:
        state.error = state.result = 0.0
    elif command == Command.SET_POSITION and frame.length >= 4:
        drive.origin += motor.position - get_float32(frame, 0) * math.tau
    elif command == Command.ESTOP:
        state.error = int(state.error) | Error.ESTOP
    elif command == Command.REBOOT and (frame.length == 0 or frame.data[0] == 0):
        drive.restart = 1.0
    elif command in (Command.REBOOT, Command.ADDRESS, Command.ENTER_BOOTLOADER):
        drive.forbidden_frames += 1


def change_state(wanted: int, drive: Struct, own: Struct, state: Struct) -> None:
    if wanted == AxisState.IDLE:
        drive.enabled = 0.0
    elif wanted != AxisState.CLOSED_LOOP:
        drive.enabled, state.result = 0.0, ProcedureResult.INVALID_STATE
    elif not own.calibrated:
        state.result = ProcedureResult.NOT_CALIBRATED
    elif not state.error:
        drive.enabled, state.has_armed, state.result = 1.0, 1.0, ProcedureResult.SUCCESS


def returns_too_much(motor: Struct, drive: Struct, state: Struct) -> bool:
    returned_a = -motor.torque * motor.velocity / motor.bus_voltage
    return bool(drive.enabled and not state.brake_resistor and returned_a > state.regeneration_limit)


def protect(motor: Struct, drive: Struct, state: Struct, clock: Clock, watchdog_s: float) -> None:
    error = int(state.error)
    if clock.now_s - state.fed_s > watchdog_s:
        drive.watchdog_trips += drive.enabled
        error |= Error.WATCHDOG
    error |= Error.GATE_DRIVER * (motor.injected_fault != 0.0)
    error |= Error.BUS_UNDERVOLTAGE * (motor.bus_voltage < BUS_VOLTAGE_RANGE_V[0])
    error |= Error.BUS_OVERVOLTAGE * (motor.bus_voltage > BUS_VOLTAGE_RANGE_V[1])
    error |= Error.REGENERATION_OVERCURRENT * returns_too_much(motor, drive, state)
    error |= Error.MOTOR_TOO_HOT * (motor.temperature > MAX_MOTOR_TEMPERATURE_DEGC)
    if drive.enabled and abs(motor.velocity) > OVERSPEED_FACTOR * drive.velocity_limit:
        error |= Error.VELOCITY_LIMIT
    state.error = error
    if error and drive.enabled:
        drive.enabled, state.result = 0.0, ProcedureResult.DISARMED


def _answer(
    command: int, motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, replies: Struct
) -> bool:
    """False if the command is not one that can be polled."""
    first, second = 0.0, 0.0
    if command in (Command.GET_VERSION, Command.HEARTBEAT, Command.GET_ERROR, Command.ADDRESS):
        frame = push(replies, clock, own, command, 8, FrameClass.FEEDBACK)
        if command == Command.GET_VERSION:
            put_integer(frame, 0, 8, int(own.version_low) | int(own.version_high) << 32)
        elif command == Command.ADDRESS:
            put_integer(frame, 0, 7, int(own.node) | int(own.serial_number) << 8)
        elif command == Command.GET_ERROR:
            put_integer(frame, 0, 8, int(state.error) | int(state.error) << 32)
        else:
            put_integer(frame, 0, 4, int(state.error))
            frame.data[4] = AxisState.CLOSED_LOOP if drive.enabled else AxisState.IDLE
            frame.data[5], frame.data[6] = int(state.result), 1
        return True
    if command == Command.GET_ENCODER_ESTIMATES:
        if state.has_armed or own.position_before_arming:
            first, second = motor.position / math.tau, motor.velocity / math.tau
    elif command == Command.GET_IQ:
        first = second = own.motor_direction * motor.torque / own.torque_constant
    elif command == Command.GET_TEMPERATURE:
        first, second = INVERTER_TEMPERATURE_DEGC, motor.temperature
    elif command == Command.GET_BUS_VOLTAGE_CURRENT:
        first, second = motor.bus_voltage, motor.torque * motor.velocity / motor.bus_voltage
    elif command == Command.GET_TORQUES:
        first = second = motor.torque
    else:
        return False
    push_floats(replies, clock, own, command, FrameClass.FEEDBACK, first, second)
    return True
