"""Compares an ODrive's own settings with what the rig needs, whichever protocol reads them."""

import math
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress

from twinrig.drivers.odrive.parameters import TORQUE_CONSTANT_TOLERANCE, MotorConfig, Paths, limits_of
from twinrig.loop.axis import LIMIT_ROUNDING
from twinrig.loop.procedure import DeviceError, Procedure
from twinrig.sdk.link import Finding

UNREADABLE = Finding(
    "warning",
    "settings",
    "they cannot be read over CAN without firmware 0.6 and `endpoints`, so the rig's limits will replace its own",
    "Go through the first-run checklist of the ODrive's page with odrivetool.",
)
_CHECKED = (
    *("torque_constant", "motor_direction", "enable_watchdog", "watchdog_timeout", "velocity_limit", "current_limit"),
    *("brake_resistor", "regeneration_limit", "bus_voltage", "motor_calibrated", "encoder_ready"),
)
_TRUTHS = {"true": 1.0, "false": 0.0}


def check_settings(axis: MotorConfig, paths: Paths, known: Container[str]) -> Procedure[list[Finding]]:
    """A setting that is not `known`, or that the drive will not tell, is named."""
    values, unread = {}, []
    for field, name in ((field, getattr(paths, field)) for field in _CHECKED if getattr(paths, field)):
        text = axis.configure.get(name)
        with suppress(DeviceError):
            if text is None and name in known:
                text = yield from axis.read_parameter(name)
        if text is None:
            unread.append(name)
        else:
            values[field] = _TRUTHS[text.lower()] if text.lower() in _TRUTHS else float(text)
    findings = [Finding("problem", *problem) for problem in _problems(axis, paths, values)]
    fix = f"Set {paths.enable_watchdog} to true, and {paths.watchdog_timeout} to {axis.watchdog or 0:g}."
    findings += axis.examine_watchdog(values.get("watchdog_timeout") if values.get("enable_watchdog", 1) else 0.0, fix)
    if unread:
        findings.append(Finding("warning", "settings", f"{', '.join(unread)} cannot be read", "Check with odrivetool."))
    return findings or [Finding("ok", "settings", "its watchdog, limits and regeneration suit the rig")]


def _problems(axis: MotorConfig, paths: Paths, values: Mapping[str, float]) -> Iterator[tuple[str, str, str]]:
    if not (values.get("motor_calibrated", 1) and values.get("encoder_ready", 1)):
        yield "calibration", "it is not calibrated", "Calibrate its motor and encoder with odrivetool."
    # Torque goes to the drive in N*m but comes back in A, and its limit is in A too.
    constant = values.get("torque_constant", axis.torque_constant)
    if not math.isclose(constant, axis.torque_constant, rel_tol=TORQUE_CONSTANT_TOLERANCE):
        found = f"its torque constant is {constant:g} N*m/A, but the rig says {axis.torque_constant:g}"
        yield "torque constant", found, "Correct one."
    if (direction := values.get("motor_direction", 0)) * axis.motor_direction < 0:  # it is 0 until it is calibrated
        found = f"its motor direction is {direction:g}, so its torque would be read with the wrong sign"
        yield "motor direction", found, f"Write `motor_direction: {-axis.motor_direction}` in the rig."
    for field, unit in (("velocity_limit", "turn/s"), ("current_limit", "A")):
        needed = limits_of(axis, paths)[getattr(paths, field)]
        if (own := values.get(field, math.inf)) * LIMIT_ROUNDING < needed:
            found = f"its own {field.replace('_', ' ')} is {own:g} {unit}, and the rig's limits need {needed:.4g}"
            fix = f"Lower the rig's, or raise {getattr(paths, field)} in the drive or under `configure:`."
            yield field.replace("_", " "), found, fix
    returned_a = axis.limits.torque * axis.limits.velocity / max(values.get("bus_voltage", math.inf), 1.0)
    allowed_a = -values.get("regeneration_limit", -math.inf)
    if axis.stop.method == "brake" and not values.get("brake_resistor", 0) and allowed_a < returned_a:
        found = f"it has no brake resistor, and faults at {allowed_a:g} A into its supply, "
        found += f"but a stop returns up to {returned_a:.2g} A"
        fix = (
            f"Fit and enable a resistor, or write `stop.method: coast`. With a battery, set {paths.regeneration_limit}."
        )
        yield "regeneration", found, fix
