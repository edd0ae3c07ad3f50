"""Checks of a VESC's own settings against the rig."""

import math
from collections.abc import Iterator, Mapping

from twinrig.drivers.vesc import stored_config
from twinrig.drivers.vesc.config import VescConfig
from twinrig.drivers.vesc.protocol import RAD_S_PER_RPM, SCALES, Command
from twinrig.sdk import LIMIT_ROUNDING, Finding, Procedure

_RELATIVE_TOLERANCE, _LAG_TOLERANCE = 0.01, 0.1


def check_settings(axis: VescConfig) -> Procedure[list[Finding]]:
    motor = yield from axis.client.read_configuration(Command.GET_MCCONF)
    application = yield from axis.client.read_configuration(Command.GET_APPCONF)
    scales = yield from axis.client.read_settings()
    findings = list(_check_scales(axis, scales))
    if not motor:
        found = "the drive's current limits cannot be read with GET_MCCONF, so a run could raise them"
        fix = "Check the link, and that the drive has standard VESC firmware."
        return [*findings, Finding("problem", "current limit", found, fix)]
    findings += _check_currents(axis, motor)
    if is_known := "foc_sensor_mode" in motor:
        findings += _check_estimator(axis, motor)
    elif "sensorless_below" not in axis.model_fields_set and not axis.truth:
        found = "twinrig does not know this firmware's configuration layout, so the drive may be sensorless"
        fix = f"Write the open-loop speed as `sensorless_below`, or `0 {axis.unit('rad/s')}` if the motor has a sensor."
        findings.append(Finding("problem", "sensor", found, fix))
    findings += _check_application(axis, application) if application else ()
    if not (is_known and application):
        fix = "Use VESC Tool to go through the first-run checklist on the manual's VESC page."
        findings.append(Finding("warning", "settings", "only the current limits can be read", fix))
    return findings or [Finding("ok", "settings", "the timeout, current limits and sensor mode match the rig")]


def _check_scales(axis: VescConfig, settings: Mapping[str, float]) -> Iterator[Finding]:
    """Check the current scales. A UART run replaces them. On CAN they remain, and would reduce the run's limit."""
    assert axis.motor_current
    needed = axis.limit_a / axis.motor_current if axis.node is None else 1.0
    if (scale := min(settings[name] for name in SCALES)) * LIMIT_ROUNDING < needed:
        found = f"the drive's current is scaled to {scale:.0%}, and the rig's torque limit needs {needed:.0%}"
        yield Finding("problem", "current limit", found, "Raise the current scales in VESC Tool, or restart the drive.")


def _check_currents(axis: VescConfig, motor: Mapping[str, float]) -> Iterator[Finding]:
    assert axis.motor_current
    for label, drive_a in (
        ("Motor Current Max", motor["l_current_max"]),
        ("Motor Current Max Brake", -motor["l_current_min"]),
    ):
        if axis.node is None and not math.isclose(drive_a, axis.motor_current, rel_tol=_RELATIVE_TOLERANCE):
            found = f"the drive's {label} is {drive_a:g} A, but the rig's `motor_current` is {axis.motor_current:g} A"
            fix = "Correct one of them, since the torque limit is sent as a fraction of this current."
            yield Finding("problem", "current limit", found, fix)
        elif drive_a * LIMIT_ROUNDING < axis.limit_a:
            found = f"the drive's {label} is {drive_a:g} A, and the rig's torque limit needs {axis.limit_a:.4g} A"
            yield Finding(
                "problem", "current limit", found, "Lower the rig's limit, or raise the drive's in VESC Tool."
            )


def _check_estimator(axis: VescConfig, motor: Mapping[str, float]) -> Iterator[Finding]:
    lag_s = motor["foc_pll_kp"] / max(motor["foc_pll_ki"], 1.0)
    if not math.isclose(lag_s, axis.speed_lag, rel_tol=_LAG_TOLERANCE, abs_tol=0.001):
        found = f"the speed tracker lags by {1e3 * lag_s:.3g} ms, but the rig says {1e3 * axis.speed_lag:.3g} ms"
        yield Finding("problem", "speed lag", found, f"Write `speed_lag: {1e3 * lag_s:.3g} ms` in the rig.")
    per_erpm = RAD_S_PER_RPM / axis.pole_pairs / axis.gear_ratio
    open_loop = motor["foc_openloop_rpm"] * per_erpm
    is_sensorless = motor["foc_sensor_mode"] in stored_config.SENSORLESS_MODES
    if is_sensorless and not axis.truth and axis.sensorless_below * (1 + _RELATIVE_TOLERANCE) < open_loop:
        found = f"the drive is sensorless, so it cannot measure shaft motion below {open_loop:.3g} {axis.unit('rad/s')}"
        speed = f"{open_loop:.3g} {axis.unit('rad/s')}"
        fix = f"Write `sensorless_below: {speed}` in the rig, or add a reference sensor (`truth`)."
        yield Finding("problem", "sensor", found, fix)
    if min_erpm := motor["s_pid_min_erpm"]:
        found = f"the drive brakes hard at any speed setpoint below {min_erpm * per_erpm:.3g} rad/s"
        yield Finding("warning", "minimum speed", found, "With a sensor, set the speed loop's Minimum ERPM to 0.")


def _check_application(axis: VescConfig, application: Mapping[str, float]) -> Iterator[Finding]:
    fix = f"Set Timeout to {1e3 * (axis.watchdog or 0):g} ms in VESC Tool."
    yield from axis.examine_watchdog(application["timeout_msec"] / 1000, fix)
    if application["app_to_use"] in stored_config.APPS_WITH_AN_INPUT:
        found = "the drive's app takes setpoints from its own input, which also resets the timeout"
        yield Finding("problem", "app", found, "Set App to Use to UART, or to No App.")
    if application["shutdown_mode"] >= stored_config.FIRST_TIMED_SHUTDOWN:
        found = "a board with a power switch turns itself off when idle, for example before a nightly run"
        yield Finding("warning", "shutdown", found, "Set Shutdown Mode to Always On.")
