"""`twinrig doctor`: check a rig's links and drives, and this computer's timing.

Only read-only queries are sent. No drive is enabled, and no setting is written.
"""

import dataclasses
import math
import statistics
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np

from twinrig.graph.link.wiring import link_load, max_link_load
from twinrig.loop.axis import Activity, ErrorKind, State
from twinrig.loop.io.stream import Port
from twinrig.loop.layout import TIMING_COLUMNS, Phase, Trip
from twinrig.loop.procedure import Listen, Procedure, Until, Wait
from twinrig.loop.program import Program
from twinrig.runner.arming import ArmingSequence, await_sensor
from twinrig.runner.executors import scheduling
from twinrig.runner.executors.ports import Ports, examine_adapter, refuse_if_shared
from twinrig.runner.labgrid.lease import refuse_if_place_lost, use_place
from twinrig.runner.messages import NO_FEEDBACK_FIX, describe_violation
from twinrig.runner.probe_session import ProbeSession
from twinrig.runner.rig_lock import RigLock, UnconfirmedStops
from twinrig.schema.rig import Rig
from twinrig.sdk.driver import Driver
from twinrig.sdk.link import OTHER_COMMANDER, Finding
from twinrig.tools.instruments import examine_instruments
from twinrig.util.errors import Blocked

DEFAULT_PERIOD_NS = 1_000_000
_LISTEN_S = 0.6
_OBSERVE_TIMEOUT_S = 2.0
_ROUND_TRIPS = 20
_NOISE_WINDOW_S = 0.2
_JITTER_WINDOW_S = 1.0
_PURPOSE = "twinrig doctor"


def examine(rig: Rig, periods_ns: Sequence[int] = ()) -> Iterator[Finding]:
    """Yield every finding for a rig. `periods_ns` are the tick periods of the scenarios that it is meant for."""
    period_ns = min(periods_ns, default=DEFAULT_PERIOD_NS)
    with ExitStack() as cleanup:
        try:
            if place := use_place(rig, _PURPOSE, 0.0, cleanup):
                how = "is already held by" if place.acquired_by != "run" else "was acquired as"
                yield Finding("ok", "labgrid", f"the place {place.name} at {place.coordinator} {how} {place.user}")
            for finding in cleanup.enter_context(
                closing(_examine_all_links(rig, period_ns, is_scenario_rate=bool(periods_ns)))
            ):
                yield finding
                if place:
                    place.refuse_if_lost()
        except Blocked as error:
            yield _finding_of_error("labgrid", str(error))
            yield Finding("warning", "links", "no further device is queried without the labgrid place")
    if rig.realtime:
        with ThreadPoolExecutor(1) as thread:  # so that the main thread does not keep real-time priority
            yield from thread.submit(lambda: list(_examine_host(rig, period_ns))).result()
    else:
        yield Finding("ok", "clock", "virtual time needs no privileges")


def _examine_all_links(rig: Rig, period_ns: int, is_scenario_rate: bool) -> Generator[Finding, None, None]:
    for name, link in rig.links_of(rig.members).items():
        if all(
            axis.role == "driven" for axis in rig.axes_on(name).values()
        ):  # an external controller's load is not known
            yield _examine_load(rig, name, period_ns, is_scenario_rate)
        yield from link.diagnose()
        with ExitStack() as cleanup:
            try:
                yield from examine_link(rig, name, period_ns, cleanup)
            except Blocked as error:
                yield _finding_of_error(name, str(error))
    for name in rig.controller_links:
        yield from rig.links[name].diagnose()
        try:
            yield _examine_controller_link(rig, name)
        except Blocked as error:
            yield _finding_of_error(name, str(error))
    yield from examine_instruments(rig)


def examine_link(rig: Rig, name: str, period_ns: int, cleanup: ExitStack) -> Iterator[Finding]:
    """Check one link and its devices. The caller must hold the rig's labgrid place, if any. Raises Blocked."""
    refuse_if_place_lost(rig)
    if rig.realtime:
        lock = RigLock(rig, rig.links_of(rig.members_on(name)))
        cleanup.callback(lock.release)
        lock.acquire(_PURPOSE, 0.0)
    if reason := UnconfirmedStops(rig, [name]).reason():
        fix = "Make sure that it is safe, then run `twinrig stop`."
        yield Finding("problem", name, f"the rig is locked out: {reason}", fix)
    yield from _prefixed(name, examine_adapter(rig, name, rig.axes))
    if (
        any(axis.role == "observed" for axis in rig.axes_on(name).values())
        and rig.links[name].channel
        and not rig.links[name].has_listen_only
    ):
        text = "its adapter may acknowledge frames, and with a wrong bit rate may disturb the bus"
        yield Finding("warning", name, text, "Use SocketCAN, and bring the interface up with `listen-only on`.")
    session = ProbeSession(rig, rig.members_on(name))
    ports = Ports(rig, session.parts, session.instance, cleanup)
    ports.start_emulators()
    yield Finding("ok", name, f"{rig.links[name].port_name or 'its emulated port'} opens")
    for axis in rig.axes_on(name):
        findings: list[Finding] = []
        source = ports.open_ports[name].source
        if rig.axes[axis].role == "observed":
            procedure = _observe_axis(session, axis, source, findings)
        else:
            procedure = _examine_axis(session, axis, source, period_ns / 1e9, findings)
        error = session.run_all({axis: procedure})[axis].error
        yield from _prefixed(axis, findings)
        if error:
            yield _finding_of_error(axis, error)
    for sensor in (member for member in rig.members_on(name) if member in rig.sensors):
        error = session.run_all({sensor: await_sensor(session.scheduler, sensor)})[sensor].error
        yield _finding_of_error(sensor, error) if error else Finding("ok", sensor, "its samples are received")
    memory = session.parts.links[name].port
    assert memory
    port = session.instance.view(memory, Port)
    # Opening a port can garble one line and cause one refusal, or three while listen-only mode is being set.
    max_refused = 3 if session.parts.links[name].is_observed else 1
    if port.garbled > 1 or port.error_frames or port.refused > max_refused:
        text = f"{port.garbled} garbled, {port.error_frames} error frames, {port.refused} refused by the adapter"
        yield Finding("warning", name, text, "Check that the port is the adapter, the bit rate, and the terminators.")


def _examine_load(rig: Rig, name: str, period_ns: int, is_scenario_rate: bool) -> Finding:
    load, max_load = link_load(rig, name, rig.axes, period_ns / 1e9), max_link_load(rig, name)
    text = f"the axes would use {load:.0%} of its bandwidth at {1e9 / period_ns:g} Hz"
    if load <= max_load:
        return Finding("ok", f"{name} load", text)
    fix = f"Stay below about {max_load / load * 1e9 / period_ns:.0f} Hz, lower feedback_rate, or raise the bit rate."
    return Finding("problem" if is_scenario_rate else "warning", f"{name} load", text, fix)


def _examine_controller_link(rig: Rig, name: str) -> Finding:
    """Check that the port to an external controller opens. Nothing is sent, since it would pass for feedback."""
    link = rig.links[name]
    if not link.channel:
        where = f", at {link.alias}" if link.alias else ""
        return Finding("ok", name, f"a run creates this port for the external controller{where}")
    with ExitStack() as cleanup:
        lock = RigLock(rig, [name])
        cleanup.callback(lock.release)
        lock.acquire(_PURPOSE, 0.0)
        refuse_if_shared(link)
        port = link.listening().open()
        port.close()
    return Finding("ok", name, f"{link.port_name} to the external controller opens ({port.source})")


def _observe_axis(session: ProbeSession, name: str, source: str, findings: list[Finding]) -> Procedure[None]:
    """Check an observed axis by listening only, since an external controller may be running it."""
    scheduler = session.scheduler
    yield Wait(_LISTEN_S)
    if not (yield Until(lambda: math.isfinite(scheduler[f"{name}.age"]), _OBSERVE_TIMEOUT_S)):
        findings.append(Finding("problem", "readback", "no feedback was received in listen-only mode", NO_FEEDBACK_FIX))
        return
    state = State(int(scheduler[f"{name}.state"])).name.lower()
    speed = session.parts.axes[name].limits.show(scheduler[f"{name}.velocity"], "rad/s")
    findings.append(Finding("ok", "readback", f"received in listen-only mode: {state}, at {speed} ({source})"))
    if scheduler[f"{name}.command.fed_time"] > 0:
        findings.append(Finding("ok", "controller", "its commands are received"))
    else:
        fix = "Start the controller, or check the drive's address."
        findings.append(Finding("warning", "controller", "no command was received", fix))


def _examine_axis(
    session: ProbeSession, name: str, source: str, period_s: float, findings: list[Finding]
) -> Procedure[None]:
    """Check a drive's address, identity, settings, state, noise and round-trip time."""
    axis, scheduler = session.parts.axes[name], session.scheduler
    scan = list(axis.scan_bus((yield Listen(_LISTEN_S))))
    if _has_problem(scan) and (yield from axis.wake()):
        scan = list(axis.scan_bus((yield Listen(_LISTEN_S))))
    findings += scan
    if _has_problem(scan):
        # A drive may reply to queries though it sends no cyclic frames. Then all its settings are reported at once.
        if all(finding.subject != OTHER_COMMANDER for finding in scan) and (yield from axis.probe()):
            findings += yield from axis.check_settings()
        return
    identity = yield from ArmingSequence(scheduler, name).identify()
    serial = f", serial number {identity.serial_number}" if identity.serial_number else ""
    source = "emulated" if identity.is_emulator else source
    findings.append(Finding("ok", "device", f"{identity.model}, firmware {identity.firmware}{serial} ({source})"))
    if axis.may_stream_feedback and not identity.streams_feedback:
        text = "it reports motion only when polled, so long command faults will be refused"
        findings.append(Finding("warning", "feedback", text, "Turn on its cyclic feedback, at 10 ms."))
    findings += yield from axis.check_settings()
    velocities, torques, until_s = [], [], scheduler.now_s + _NOISE_WINDOW_S
    while scheduler.now_s < until_s:
        yield Wait(session.instance.period_s)
        velocities.append(scheduler[f"{name}.velocity"])
        torques.append(scheduler[f"{name}.torque"])
    findings += _examine_feedback(session, name, statistics.fmean(velocities))
    findings.append(_judge_noise(axis, velocities, torques))
    session.instance.request_value(session.parts.rows[name].requested_activity, Activity.SILENT)
    yield Wait(0.05)
    round_trips_s, resolution_s = [], session.instance.period_s
    for _ in range(_ROUND_TRIPS):
        sent_s = scheduler.now_s
        if (yield from axis.probe()):
            ticks = round((scheduler.now_s - sent_s) / resolution_s) - 1  # the query is sent in the next tick
            round_trips_s.append(max(ticks, 1) * resolution_s)
    findings.append(_judge_round_trip(round_trips_s, resolution_s, period_s))


def _examine_feedback(session: ProbeSession, name: str, velocity: float) -> Iterator[Finding]:
    axis, rows, scheduler = session.parts.axes[name], session.parts.rows[name], session.scheduler
    if scheduler[rows.drive.cause] == ErrorKind.FAULT:
        error = axis.describe_error(int(scheduler[f"{name}.error"]))
        yield Finding("problem", "error", error, "Remove the cause, then run `twinrig stop RIG --clear-errors`.")
    if scheduler[f"{name}.state"] != State.IDLE or abs(velocity) > axis.stop.rest_velocity:
        yield Finding("problem", "state", "the drive is enabled or turning", "Run `twinrig stop`.")
    trip = Trip(int(scheduler[rows.violation]))
    if trip and not (trip == Trip.POSITION and axis.zeroes_position):
        text = describe_violation(axis, trip, scheduler[rows.violating_value])
        yield Finding("problem", "limits", text, "Correct that, or the rig's limits.")
    if axis.watchdog_waiver:
        fix = "Enable the drive's watchdog, and delete watchdog_waiver."
        yield Finding("warning", "watchdog", f"the watchdog test is waived: {axis.watchdog_waiver}", fix)


def _judge_noise(axis: Driver, velocities: Sequence[float], torques: Sequence[float]) -> Finding:
    speed, torque = (float(np.max(np.abs(np.subtract(one, np.mean(one))))) for one in (velocities, torques))
    torque_text = f" and {axis.limits.show(torque, 'N*m')}" if math.isfinite(torque) else ""
    text = f"peaks of {axis.limits.show(speed, 'rad/s')}{torque_text} while idle"
    if speed > axis.stop.rest_velocity:
        return Finding("warning", "noise", text, "Raise stop.rest_velocity, or a stop may be slow to confirm.")
    if torque > axis.trip_torque - axis.limits.torque:
        return Finding("warning", "noise", text, "Raise limits.torque_tolerance, or a run at the limit may trip.")
    return Finding("ok", "noise", text)


def _judge_round_trip(round_trips_s: list[float], resolution_s: float, period_s: float) -> Finding:
    if len(round_trips_s) < _ROUND_TRIPS:
        return Finding(
            "problem",
            "round trip",
            f"{_ROUND_TRIPS - len(round_trips_s)} of {_ROUND_TRIPS} queries got no reply",
            "Check the wiring and the terminators.",
        )
    median_s = statistics.median(round_trips_s)
    text = f"within {1e3 * median_s:.3g} ms (median), {1e3 * max(round_trips_s):.3g} ms at worst"
    text += f", at a resolution of {1e3 * resolution_s:g} ms"
    if median_s <= 2 * max(period_s, resolution_s) + 1e-9:
        return Finding("ok", "round trip", text)
    return Finding("warning", "round trip", text, "Feedback will lag by several ticks. Add that to the twin's delay.")


def _examine_host(rig: Rig, period_ns: int) -> Iterator[Finding]:
    """Check this computer's real-time priority, and measure the jitter of an empty tick."""
    if scheduling.take_priority(scheduling.ENGINE_PRIORITY):
        scheduling.pin(last_core=True)
        yield Finding("ok", "priority", "real-time priority is allowed")
    else:
        yield Finding("warning", "priority", "real-time priority is not allowed", scheduling.HOW_TO_GET_PRIORITY)
    if not scheduling.may_lock_memory():
        yield Finding("warning", "memory", "the limit on locked memory is too low", scheduling.HOW_TO_GET_PRIORITY)
    ticks = max(round(_JITTER_WINDOW_S * 1e9 / period_ns), 10)
    program = Program(period_ns)
    program.signal("nothing", "")
    instance = program.build(
        ring_rows=ticks, realtime=1, spin_ns=scheduling.spin_ns(period_ns), phase=Phase.RUNNING, start_tick=0
    )
    instance.run(ticks)
    columns = dict(zip(TIMING_COLUMNS, instance.rows.take().T, strict=False))
    late_s, missed = columns["tick.late"], columns["tick.missed"].sum() / ticks
    text = (
        f"at {1e9 / period_ns:g} Hz ticks start {1e6 * np.percentile(late_s, 99):.1f} us late (p99), "
        f"{1e6 * late_s.max():.0f} us at worst; {missed:.1%} missed"
    )
    if missed <= rig.keys.timing.max_missed and late_s.max() <= rig.keys.timing.max_gap:
        yield Finding("ok", "jitter", text)
    else:
        fix = "That exceeds the rig's `timing`. Allow real-time priority, or reduce the load on this computer."
        yield Finding("warning", "jitter", text, fix)


def _has_problem(findings: Sequence[Finding]) -> bool:
    return any(finding.level == "problem" for finding in findings)


def _finding_of_error(subject: str, error: str) -> Finding:
    """Split an error message into a problem and its fix."""
    text, _, fix = error.removeprefix(f"{subject}: ").partition(". ")
    return Finding("problem", subject, text, fix)


def _prefixed(name: str, findings: Iterable[Finding]) -> list[Finding]:
    return [dataclasses.replace(finding, subject=f"{name} {finding.subject}") for finding in findings]
