"""The emulator's modes, protections and trajectory. Like the drive, this counts in revolutions."""

import math
from typing import Any

from twinrig.drivers.moteus import emulated_console as setting
from twinrig.drivers.moteus.protocol import OLDEST_FIRMWARE, Code, DriveMode, Register, wrapped
from twinrig.loop.axis import Mode
from twinrig.loop.block import clamp
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock

SERVO_STATE = ("commanded_s", "started_s", "ticked_s", "target", "control_position", "control_velocity")
_START_UP_S = 0.01
_MIN_VOLTAGE_V = 4.0
_FADE_REV = 0.02  # past a bound, over which outward torque goes
_SHORTED_DAMPING_NM_S_PER_REV = 0.1
_ARRIVED_REV = 1e-6


def _number(command: Any, register: int) -> float:
    """One that is 0 if it is not a number."""
    value: float = command[register]
    return value if math.isfinite(value) else 0.0


def _limit(asked: float, configured: float) -> float:
    value = configured if math.isnan(asked) else asked
    return value if value >= 0.0 else math.inf


def _beyond_bounds(position: float, command: Any, settings: Any) -> float:
    """How far, with its sign."""
    if _number(command, Register.IGNORE_BOUNDS):
        return 0.0
    return position - clamp(position, settings[setting.POSITION_MIN], settings[setting.POSITION_MAX])


def _has_watchdog(mode: float) -> bool:
    return mode == DriveMode.POSITION or mode == DriveMode.STAY_WITHIN


def _enter(motor: Struct, drive: Struct, state: Struct, command: Any, settings: Any) -> None:
    mode = command[Register.MODE]
    if mode != drive.reported_mode:
        drive.reported_mode, state.control_position = mode, math.nan
        if _has_watchdog(mode) and _beyond_bounds(motor.position / math.tau, command, settings):
            drive.reported_mode, drive.reported_code = DriveMode.FAULT, Code.OUTSIDE_BOUNDS


def begin_command(motor: Struct, drive: Struct, state: Struct, now_s: float, command: Any, settings: Any) -> None:
    position = motor.position / math.tau
    state.commanded_s, state.target = now_s, position + wrapped(command[Register.SET_POSITION] - position)
    if command[Register.MODE] == DriveMode.STOPPED:
        drive.reported_mode, drive.reported_code = DriveMode.STOPPED, 0.0
    elif drive.reported_mode == DriveMode.STOPPED:
        drive.reported_mode, state.started_s = DriveMode.FIRST_STARTING, now_s
    elif drive.reported_mode > DriveMode.LAST_STARTING and drive.reported_mode != DriveMode.TIMEOUT:
        _enter(motor, drive, state, command, settings)


def _protect(motor: Struct, drive: Struct, own: Struct, settings: Any) -> None:
    code = 0
    if motor.injected_fault:
        code = Code.GATE_DRIVER
    elif motor.bus_voltage > settings[setting.MAX_VOLTAGE]:
        code = Code.OVERVOLTAGE
    elif motor.bus_voltage < _MIN_VOLTAGE_V:
        code = Code.UNDERVOLTAGE
    elif own.board_temperature > settings[setting.MAX_TEMPERATURE]:
        code = Code.OVERTEMPERATURE
    elif not own.calibrated:
        code = Code.NOT_CALIBRATED
    drive.reported_code = code
    if code:
        drive.reported_mode = DriveMode.FAULT


def _plan(state: Struct, velocity: float, top_speed: float, acceleration: float, dt_s: float) -> None:
    """Choose the control velocity for the coming step."""
    if math.isfinite(state.target):
        gap = state.target - state.control_position
        reach = 2.0 * acceleration * dt_s
        settled = abs(gap) <= reach * dt_s and abs(state.control_velocity - velocity) <= reach
        if abs(gap) < _ARRIVED_REV or (math.isinf(top_speed) if math.isinf(acceleration) else settled):
            state.control_position, state.target = state.target, math.nan
        elif math.isinf(acceleration) and abs(gap) <= top_speed * dt_s:
            # However short the step, it is covered at the whole speed limit, and kd acts on that.
            state.control_velocity, state.target = math.copysign(top_speed, gap), math.nan
            state.control_position += gap - state.control_velocity * dt_s
            return
        else:
            state.target += velocity * dt_s
            velocity += math.copysign(min(abs(gap) / dt_s, math.sqrt(2.0 * acceleration * abs(gap))), gap)
    velocity = clamp(velocity, -top_speed, top_speed)
    change = acceleration * dt_s
    state.control_velocity = clamp(velocity, state.control_velocity - change, state.control_velocity + change)


def _follow(motor: Struct, drive: Struct, own: Struct, state: Struct, dt_s: float, command: Any, settings: Any) -> None:
    position = motor.position / math.tau
    if math.isnan(state.control_position):
        state.control_position = position
        state.control_velocity = motor.velocity / math.tau if math.isfinite(motor.velocity) else 0.0
    top_speed = _limit(command[Register.VELOCITY_LIMIT], settings[setting.VELOCITY_LIMIT])
    acceleration = _limit(command[Register.ACCELERATION_LIMIT], settings[setting.ACCELERATION_LIMIT])
    is_holding = drive.reported_mode == DriveMode.TIMEOUT
    state.target = math.nan if is_holding else state.target
    wanted = 0.0 if is_holding else _number(command, Register.SET_VELOCITY)
    if own.version < OLDEST_FIRMWARE and command[Register.ACCELERATION_LIMIT] < 0.0:
        # The negative limit is applied as it is, so the velocity moves away from its target.
        direction = 1.0 if wanted > state.control_velocity else -1.0
        state.control_velocity += direction * command[Register.ACCELERATION_LIMIT] * dt_s
    else:
        _plan(state, wanted, top_speed, acceleration, dt_s)
    slip = settings[setting.MAX_SLIP]
    state.control_position = clamp(state.control_position, position - slip, position + slip)
    beyond = _beyond_bounds(state.control_position, command, settings)
    state.control_position -= beyond
    velocity = 0.0 if beyond * state.control_velocity > 0.0 else state.control_velocity
    drive.kp = _number(command, Register.KP_SCALE) * settings[setting.KP] / math.tau
    drive.position, drive.velocity = state.control_position * math.tau, velocity * math.tau
    drive.torque = 0.0 if is_holding else _number(command, Register.FEED_FORWARD)
    if velocity:
        # The motor's model holds a position for a whole tick, which would make a moving one ripple. So the spring's
        # torque is given as it is now, and its mean change over the tick as damping.
        drive.torque += drive.kp * (drive.position - motor.position)
        drive.kp, drive.kd = 0.0, drive.kd + drive.kp * dt_s / 2.0
    state.control_position += state.control_velocity * dt_s


def _limit_torque(motor: Struct, drive: Struct, own: Struct, command: Any, settings: Any) -> None:
    if drive.enabled and abs(motor.torque) >= 0.99 * drive.torque_limit:
        drive.reported_code = Code.AT_TORQUE_LIMIT
    drive.torque_limit = min(drive.torque_limit, abs(settings[setting.MAX_CURRENT]) * own.torque_constant)
    beyond = _beyond_bounds(motor.position / math.tau, command, settings)
    demand = drive.torque + drive.kp * (drive.position - motor.position) + drive.kd * (drive.velocity - motor.velocity)
    if drive.enabled and beyond * demand > 0.0:
        drive.torque_limit = min(drive.torque_limit, abs(demand)) * max(1.0 - abs(beyond) / _FADE_REV, 0.0)
        drive.reported_code = Code.AT_BOUND


def _drive_motor(
    motor: Struct, drive: Struct, own: Struct, state: Struct, dt_s: float, command: Any, settings: Any
) -> None:
    timed_out = drive.reported_mode == DriveMode.TIMEOUT
    mode = settings[setting.TIMEOUT_MODE] if timed_out else drive.reported_mode
    drive.enabled, drive.mode = 1.0, Mode.IMPEDANCE
    drive.velocity = drive.torque = drive.kp = 0.0
    drive.kd = _number(command, Register.KD_SCALE) * settings[setting.KD] / math.tau
    drive.torque_limit = _limit(abs(command[Register.TORQUE_LIMIT]), math.inf)
    if timed_out or mode == DriveMode.ZERO_VELOCITY:
        drive.torque_limit = _limit(settings[setting.TIMEOUT_TORQUE], math.inf)
    if mode == DriveMode.POSITION:
        _follow(motor, drive, own, state, dt_s, command, settings)
    elif mode == DriveMode.CURRENT and not timed_out:
        drive.torque, drive.kd = _number(command, Register.SET_Q_CURRENT) * own.torque_constant, 0.0
    elif mode == DriveMode.BRAKE:
        drive.kd = _SHORTED_DAMPING_NM_S_PER_REV / math.tau
    elif mode != DriveMode.ZERO_VELOCITY:
        drive.enabled = 0.0
    _limit_torque(motor, drive, own, command, settings)


def run_servo(
    motor: Struct, drive: Struct, own: Struct, state: Struct, clock: Clock, command: Any, settings: Any
) -> None:
    if drive.reported_mode > DriveMode.FAULT:
        _protect(motor, drive, own, settings)
    if DriveMode.FAULT < drive.reported_mode <= DriveMode.LAST_STARTING:
        share = (clock.now_s - state.started_s) / _START_UP_S
        drive.reported_mode = DriveMode.FIRST_STARTING + min(int(3.0 * share), 2)
        if share >= 1.0 - 1e-6:
            _enter(motor, drive, state, command, settings)
    asked_s = command[Register.WATCHDOG]
    timeout_s = settings[setting.TIMEOUT_S] if asked_s == 0.0 else asked_s
    if _has_watchdog(drive.reported_mode) and clock.now_s - state.commanded_s > timeout_s:
        drive.reported_mode, state.control_position = DriveMode.TIMEOUT, math.nan
        drive.watchdog_trips += 1
    # After missed ticks the motor catches up next, so the trajectory goes as far.
    dt_s, state.ticked_s = max(clock.now_s - state.ticked_s, clock.dt_s), clock.now_s
    _drive_motor(motor, drive, own, state, dt_s, command, settings)
