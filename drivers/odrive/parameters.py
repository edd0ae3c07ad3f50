"""An ODrive's parameters by name, whichever protocol carries them: those that twinrig uses, and those it guards."""

import math
import re
from collections.abc import Container, Mapping
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from twinrig.config.fields import Integer, Unit
from twinrig.loop.procedure import DeviceError, Procedure, Remember
from twinrig.sdk.driver import Driver
from twinrig.util.errors import ConfigError

UNCALIBRATED_0_5 = "firmware 0.5 says that when it is not calibrated"
WRITE_TRIES = 3
TORQUE_CONSTANT_TOLERANCE = 0.02


def _check_sign(sign: int) -> int:
    if abs(sign) != 1:
        raise ConfigError(f"is {sign}. Give 1 or -1, as calibration left it in the drive.")
    return sign


# Which way the phases turn against the encoder. Iq is reported the phases' way, and all else the encoder's.
MotorDirection = Annotated[Integer, AfterValidator(_check_sign)]


class MotorConfig(Driver):
    """The keys that an ODrive has over CAN and over ASCII."""

    torque_constant: Annotated[float, Unit("N*m/A", above=0)]
    motor_direction: MotorDirection = 1


class Paths(NamedTuple):
    """With `{}` for the axis's number. The defaults are the same in 0.5 and 0.6."""

    error: str
    error_detail: str
    current: str
    current_limit: str
    torque_constant: str
    motor_direction: str
    brake_resistor: str
    motor_calibrated: str = ""
    encoder_ready: str = ""
    regeneration_limit: str = "config.dc_max_negative_current"
    state: str = "axis{}.current_state"
    requested_state: str = "axis{}.requested_state"
    temperature: str = "axis{}.motor.fet_thermistor.temperature"
    bus_voltage: str = "vbus_voltage"
    velocity_limit: str = "axis{}.controller.config.vel_limit"
    control_mode: str = "axis{}.controller.config.control_mode"
    input_mode: str = "axis{}.controller.config.input_mode"
    watchdog_timeout: str = "axis{}.config.watchdog_timeout"
    enable_watchdog: str = "axis{}.config.enable_watchdog"

    @property
    def changed_by_a_run(self) -> tuple[str, ...]:
        return self.velocity_limit, self.current_limit, self.control_mode, self.input_mode


_PATHS = {
    "0.5": Paths(
        error="axis{}.error",
        error_detail="axis{}.motor.error",
        current="axis{}.motor.current_control.Iq_measured",
        current_limit="axis{}.motor.config.current_lim",
        torque_constant="axis{}.motor.config.torque_constant",
        motor_direction="axis{}.encoder.config.direction",
        brake_resistor="config.enable_brake_resistor",
        motor_calibrated="axis{}.motor.is_calibrated",
        encoder_ready="axis{}.encoder.is_ready",
    ),
    "0.6": Paths(
        error="axis{}.active_errors",
        error_detail="axis{}.disarm_reason",
        current="axis{}.motor.foc.Iq_measured",
        current_limit="axis{}.config.motor.current_soft_max",
        torque_constant="axis{}.config.motor.torque_constant",
        motor_direction="axis{}.config.motor.direction",
        brake_resistor="config.brake_resistor0.enable",
    ),
}
_GUARDED = {
    r"(^|\.)(save|erase)_configuration$|^reboot$|^enter_dfu": "would save, erase or restart. Use odrivetool",
    r"node_id|is_extended|baud_?rate$|protocol$|^config\.enable_(uart|can)": "would re-address it. Use odrivetool",
    r"\.requested_state$|\.controller\.input_|\.config\.startup_": "would move the motor. Command it from a policy",
    r"\.(control|input)_mode$|\.input_(vel|torque)_scale$": "decides what twinrig's setpoints mean. Delete it",
    r"(^|\.)(error|disarm_reason|pos_estimate)$": "is readback, which limits and checks rely on. Delete it",
}


def paths_of(firmware: str, motor: int) -> Paths:
    return Paths(*(path.format(motor) for path in _PATHS[firmware]))


def check_writable(name: str) -> None:
    for pattern, reason in _GUARDED.items():
        if re.search(pattern, name):
            raise ConfigError(f"cannot be written: {name} {reason}.")


def check_against_rig(
    name: str, value: str, paths: Paths, watchdog_s: float | None, torque_constant: float, motor_direction: int
) -> None:
    """These are proved or compared only before arming, so no write may part them from the rig. Restoring may."""
    if name == paths.enable_watchdog and watchdog_s and value.lower() not in ("true", "1"):
        raise ConfigError(f"cannot be {value}: without {name}, a dead host leaves the motor running.")
    if name == paths.watchdog_timeout and watchdog_s and not 0 < float(value) <= watchdog_s * (1 + 1e-6):
        raise ConfigError(
            f"cannot be {value}: {name} must be above 0, and at most the rig's `watchdog`, {watchdog_s:g}."
        )
    for path, declared, key in (
        (paths.torque_constant, torque_constant, "torque_constant"),
        (paths.motor_direction, motor_direction, "motor_direction"),
    ):
        if name == path and not math.isclose(float(value), declared, rel_tol=TORQUE_CONSTANT_TOLERANCE):
            raise ConfigError(f"cannot be {value}: {name} must be the rig's `{key}`, {declared:g}.")


def remember_settings(axis: MotorConfig, paths: Paths, known: Container[str]) -> Procedure[None]:
    """Those of the `known` that a run changes."""
    written = {path: (repr(value),) for path, value in limits_of(axis, paths).items()}
    for name in (name for name in paths.changed_by_a_run if name in known):
        yield Remember(name, (yield from axis.read_parameter(name)), written.get(name, ()))


def limits_of(axis: MotorConfig, paths: Paths) -> dict[str, float]:
    """The rig's speed and torque limits, in turn/s and A at the drive's shaft."""
    return {
        paths.velocity_limit: axis.limits.velocity * axis.gear_ratio / math.tau,
        paths.current_limit: axis.limits.torque / axis.gear_ratio / axis.torque_constant,
    }


def not_written(name: str, value: str, found: str) -> DeviceError:
    return DeviceError(f"{name} reads {found} after {value} was written. It is read-only, or that is out of range.")


def configured_gains(configure: Mapping[str, str], gear_ratio: float) -> dict[str, float]:
    """Return the loop gains among a rig's `configure:` values, in SI at the output shaft. An ODrive counts in turns."""
    per_turn = gear_ratio**2 / math.tau
    known = {
        "controller.config.vel_gain": ("velocity_gain", per_turn),
        "controller.config.vel_integrator_gain": ("velocity_integrator_gain", per_turn),
        "controller.config.pos_gain": ("position_gain", 1.0),
    }
    return {
        gain: float(value) * scale
        for name, value in configure.items()
        for ending, (gain, scale) in known.items()
        if name.endswith(ending)
    }
