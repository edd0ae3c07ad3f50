"""Compares a VESC's own settings with what the rig says and needs."""

import math
from collections.abc import Iterator, Mapping

from twinrig.drivers.vesc import configuration
from twinrig.drivers.vesc.config import VescConfig
from twinrig.drivers.vesc.protocol import RAD_S_PER_RPM, SCALES, Command
from twinrig.loop.axis import LIMIT_ROUNDING
from twinrig.loop.procedure import Procedure
from twinrig.sdk.link import Finding

_SAME_CURRENT, _SAME_LAG = 0.01, 0.1


def check_settings(axis: VescConfig) -> Procedure[list[Finding]]:
    motor = yield from axis.dialogue.read_configuration(Command.GET_MCCONF)
    application = yield from axis.dialogue.read_configuration(Command.GET_APPCONF)
    scales = yield from axis.dialogue.read_settings()
    findings = list(_of_scales(axis, scales))
    if not motor:
        found = "its current limits cannot be read with GET_MCCONF, so a run could raise them"
        return [
            *findings,
            Finding("problem", "current limit", found, "Check the link, and that its firmware is VESC's."),
        ]
    findings += _of_currents(axis, motor)
    if is_known := "foc_sensor_mode" in motor:
        findings += _of_estimator(axis, motor)
    elif "sensorless_below" not in axis.model_fields_set and not axis.truth:
        found = "its firmware stores its settings in an order that twinrig does not know, so it may be sensorless"
        fix = "Write its open-loop speed as `sensorless_below`, or `0 rad/s` if it has a sensor."
        findings.append(Finding("problem", "sensor", found, fix))
    findings += _of_application(axis, application) if application else ()
    if not (is_known and application):
        fix = "Go through the first-run checklist of the VESC's page in VESC Tool."
        findings.append(Finding("warning", "settings", "only its current limits can be read", fix))
    return findings or [Finding("ok", "settings", "its timeout, current limits and sensor suit the rig")]


def _of_scales(axis: VescConfig, settings: Mapping[str, float]) -> Iterator[Finding]:
    """On a UART a run replaces the scales. On CAN they stay, and would cut the limit that it writes in amperes."""
    assert axis.motor_current
    needed = axis.limit_a / axis.motor_current if axis.node is None else 1.0
    if (scale := min(settings[name] for name in SCALES)) * LIMIT_ROUNDING < needed:
        found = f"its current is scaled to {scale:.0%}, and the rig's torque limit needs {needed:.0%}"
        yield Finding("problem", "current limit", found, "Raise its current scales in VESC Tool, or restart it.")


def _of_currents(axis: VescConfig, motor: Mapping[str, float]) -> Iterator[Finding]:
    assert axis.motor_current
    for label, own_a in (
        ("Motor Current Max", motor["l_current_max"]),
        ("Motor Current Max Brake", -motor["l_current_min"]),
    ):
        if axis.node is None and not math.isclose(own_a, axis.motor_current, rel_tol=_SAME_CURRENT):
            found = f"its {label} is {own_a:g} A in size, but the rig's `motor_current` is {axis.motor_current:g} A"
            yield Finding("problem", "current limit", found, "Correct one, since the torque limit is a share of it.")
        elif own_a * LIMIT_ROUNDING < axis.limit_a:
            found = f"its {label} is {own_a:g} A in size, and the rig's torque limit needs {axis.limit_a:.4g} A"
            yield Finding("problem", "current limit", found, "Lower the rig's, or raise it in VESC Tool.")


def _of_estimator(axis: VescConfig, motor: Mapping[str, float]) -> Iterator[Finding]:
    lag_s = motor["foc_pll_kp"] / max(motor["foc_pll_ki"], 1.0)
    if not math.isclose(lag_s, axis.speed_lag, rel_tol=_SAME_LAG, abs_tol=0.001):
        found = f"its speed tracker lags by {1e3 * lag_s:.3g} ms, but the rig says {1e3 * axis.speed_lag:.3g} ms"
        yield Finding("problem", "speed lag", found, f"Write `speed_lag: {1e3 * lag_s:.3g} ms` in the rig.")
    per_erpm = RAD_S_PER_RPM / axis.pole_pairs / axis.gear_ratio
    open_loop = motor["foc_openloop_rpm"] * per_erpm
    is_sensorless = motor["foc_sensor_mode"] in configuration.SENSORLESS_MODES
    if is_sensorless and not axis.truth and axis.sensorless_below * (1 + _SAME_CURRENT) < open_loop:
        found = f"it is sensorless, so it does not measure its shaft below {open_loop:.3g} rad/s"
        fix = f"Write `sensorless_below: {open_loop:.3g} rad/s` in the rig, or give the axis a `truth` sensor."
        yield Finding("problem", "sensor", found, fix)
    if least_erpm := motor["s_pid_min_erpm"]:
        found = f"it brakes hard at any speed setpoint below {least_erpm * per_erpm:.3g} rad/s"
        yield Finding("warning", "minimum speed", found, "With a sensor, set the speed loop's Minimum ERPM to 0.")


def _of_application(axis: VescConfig, application: Mapping[str, float]) -> Iterator[Finding]:
    fix = f"Set its Timeout to {1e3 * (axis.watchdog or 0):g} ms in VESC Tool."
    yield from axis.examine_watchdog(application["timeout_msec"] / 1000, fix)
    if application["app_to_use"] in configuration.APPS_WITH_AN_INPUT:
        found = "its app takes setpoints from an input of its own, and feeds the same timeout"
        yield Finding("problem", "app", found, "Set App to Use to UART, or to No App.")
    if application["shutdown_mode"] >= configuration.FIRST_TIMED_SHUTDOWN:
        found = "a board with a power switch turns itself off when it has been idle, as before a nightly run"
        yield Finding("warning", "shutdown", found, "Set Shutdown Mode to Always On.")
