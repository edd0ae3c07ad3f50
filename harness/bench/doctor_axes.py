"""What the doctor asks of one drive, or hears from it."""

import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from twinrig.bench.arming import Arming
from twinrig.bench.handover import HOW_TO_BE_HEARD
from twinrig.bench.inspection import Inspection
from twinrig.bench.wording import describe_violation
from twinrig.files.driver import Driver
from twinrig.files.link import OTHER_COMMANDER, Finding
from twinrig.loop.axis import Activity, Cause, State
from twinrig.loop.layout import Trip
from twinrig.loop.procedure import Listen, Procedure, Until, Wait

_LISTEN_S = 0.6
_OBSERVE_S = 2.0
_PROBES = 20
_NOISE_S = 0.2


def observe_axis(inspection: Inspection, name: str, source: str, findings: list[Finding]) -> Procedure[None]:
    """It may well be running, and is asked nothing."""
    pump = inspection.pump
    yield Wait(_LISTEN_S)
    if not (yield Until(lambda: math.isfinite(pump[f"{name}.age"]), _OBSERVE_S)):
        findings.append(Finding("problem", "readback", "none is heard, and nothing was asked", HOW_TO_BE_HEARD))
        return
    state, velocity = State(int(pump[f"{name}.state"])).name.lower(), pump[f"{name}.velocity"]
    findings.append(Finding("ok", "readback", f"heard by listening: {state}, at {velocity:.3g} rad/s ({source})"))
    if pump[f"{name}.command.fed_time"] > 0:
        findings.append(Finding("ok", "controller", "its commands are heard"))
    else:
        findings.append(Finding("warning", "controller", "no command is heard", "Start it, or check the address."))


def examine_axis(
    inspection: Inspection, name: str, source: str, period_s: float, findings: list[Finding]
) -> Procedure[None]:
    axis, pump = inspection.parts.axes[name], inspection.pump
    surveyed = list(axis.survey((yield Listen(_LISTEN_S))))
    if _has_problem(surveyed) and (yield from axis.wake()):
        surveyed = list(axis.survey((yield Listen(_LISTEN_S))))
    findings += surveyed
    if _has_problem(surveyed):
        # So that a drive which answers, though it reports nothing unasked, needs only one round of changes.
        if all(finding.subject != OTHER_COMMANDER for finding in surveyed) and (yield from axis.probe()):
            findings += yield from axis.check_settings()
        return
    identity = yield from Arming(pump, name).identify()
    serial = f", serial number {identity.serial_number}" if identity.serial_number else ""
    source = "emulated" if identity.is_emulator else source
    findings.append(Finding("ok", "device", f"{identity.model}, firmware {identity.firmware}{serial} ({source})"))
    if axis.may_stream_feedback and not identity.streams_feedback:
        found = "it reports motion only when polled, so long command faults will be refused"
        findings.append(Finding("warning", "feedback", found, "Turn on its cyclic feedback, at 10 ms."))
    findings += yield from axis.check_settings()
    velocities, torques, until_s = [], [], pump.now_s + _NOISE_S
    while pump.now_s < until_s:
        yield Wait(inspection.machine.period_s)
        velocities.append(pump[f"{name}.velocity"])
        torques.append(pump[f"{name}.torque"])
    findings += _examine_readback(inspection, name, statistics.fmean(velocities))
    findings.append(_judge_noise(axis, velocities, torques))
    inspection.machine.order_value(f"{name}:wanted", Activity.SILENT)
    yield Wait(0.05)
    trips_s, grain_s = [], inspection.machine.period_s
    for _ in range(_PROBES):
        asked_s = pump.now_s
        if (yield from axis.probe()):
            trips_s.append(max(round((pump.now_s - asked_s) / grain_s) - 1, 1) * grain_s)  # it is sent in the next tick
    findings.append(_judge_round_trip(trips_s, grain_s, period_s))


def _has_problem(findings: Sequence[Finding]) -> bool:
    return any(finding.level == "problem" for finding in findings)


def _judge_noise(axis: Driver, velocities: Sequence[float], torques: Sequence[float]) -> Finding:
    speed, torque = (float(np.max(np.abs(np.subtract(one, np.mean(one))))) for one in (velocities, torques))
    found = f"peaks of {speed:.2g} rad/s" + (f" and {torque:.2g} N*m" if math.isfinite(torque) else "") + ", while idle"
    if speed > axis.stop.rest_velocity:
        return Finding("warning", "noise", found, "Raise stop.rest_velocity, or a stop may be slow to confirm.")
    if torque > axis.trip_torque - axis.limits.torque:
        return Finding("warning", "noise", found, "Raise limits.torque_tolerance, or a run at the limit may trip.")
    return Finding("ok", "noise", found)


def _examine_readback(inspection: Inspection, name: str, velocity: float) -> Iterator[Finding]:
    axis, pump = inspection.parts.axes[name], inspection.pump
    if pump[f"{name}:drive.cause"] == Cause.FAULT:
        error = axis.describe_error(int(pump[f"{name}.error"]))
        yield Finding("problem", "error", error, "Remove the cause, then run `twinrig stop RIG --clear-errors`.")
    if pump[f"{name}.state"] != State.IDLE or abs(velocity) > axis.stop.rest_velocity:
        yield Finding("problem", "state", "it is powered or turning", "Run `twinrig stop`.")
    trip = Trip(int(pump[f"{name}:violation"]))
    if trip and not (trip == Trip.POSITION and axis.zeroes_position):
        found = describe_violation(axis, trip, pump[f"{name}:violating_value"])
        yield Finding("problem", "limits", found, "Put that right, or correct the rig's limits.")
    if axis.watchdog_waiver:
        yield Finding(
            "warning", "watchdog", f"its proof is waived: {axis.watchdog_waiver}", "Turn it on; delete the waiver."
        )


def _judge_round_trip(trips_s: list[float], grain_s: float, period_s: float) -> Finding:
    if len(trips_s) < _PROBES:
        return Finding(
            "problem",
            "round trip",
            f"{_PROBES - len(trips_s)} of {_PROBES} queries went unanswered",
            "Check the wiring and the terminators.",
        )
    median_s = statistics.median(trips_s)
    found = f"within {1e3 * median_s:.3g} ms (median), {1e3 * max(trips_s):.3g} ms at worst"
    found += f", timed in ticks of {1e3 * grain_s:g} ms"
    if median_s <= 2 * max(period_s, grain_s) + 1e-9:
        return Finding("ok", "round trip", found)
    return Finding("warning", "round trip", found, "Readback will lag by several ticks. Put that in the twin's delay.")
