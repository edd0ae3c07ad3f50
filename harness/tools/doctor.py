"""`twinrig doctor`: looks a rig over with read-only queries. Nothing is enabled, and no setting is written.

What the doctor asks of one drive, or hears from it.

What the doctor finds out about this computer's timing.
"""

import math
import statistics
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np

from twinrig.graph.link.wiring import link_load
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
from twinrig.sdk.link import MAX_LOAD, OTHER_COMMANDER, Finding
from twinrig.util.errors import Blocked

_LISTEN_S = 0.6
_OBSERVE_S = 2.0
_PROBES = 20
_NOISE_S = 0.2

_JITTER_S = 1.0

DEFAULT_PERIOD_NS = 1_000_000


def observe_axis(inspection: ProbeSession, name: str, source: str, findings: list[Finding]) -> Procedure[None]:
    """It may well be running, and is asked nothing."""
    scheduler = inspection.scheduler
    yield Wait(_LISTEN_S)
    if not (yield Until(lambda: math.isfinite(scheduler[f"{name}.age"]), _OBSERVE_S)):
        findings.append(Finding("problem", "readback", "none is heard, and nothing was asked", NO_FEEDBACK_FIX))
        return
    state, velocity = State(int(scheduler[f"{name}.state"])).name.lower(), scheduler[f"{name}.velocity"]
    findings.append(Finding("ok", "readback", f"heard by listening: {state}, at {velocity:.3g} rad/s ({source})"))
    if scheduler[f"{name}.command.fed_time"] > 0:
        findings.append(Finding("ok", "controller", "its commands are heard"))
    else:
        findings.append(Finding("warning", "controller", "no command is heard", "Start it, or check the address."))


def examine_axis(
    inspection: ProbeSession, name: str, source: str, period_s: float, findings: list[Finding]
) -> Procedure[None]:
    axis, scheduler = inspection.parts.axes[name], inspection.scheduler
    surveyed = list(axis.scan_bus((yield Listen(_LISTEN_S))))
    if _has_problem(surveyed) and (yield from axis.wake()):
        surveyed = list(axis.scan_bus((yield Listen(_LISTEN_S))))
    findings += surveyed
    if _has_problem(surveyed):
        # So that a drive which answers, though it reports nothing unasked, needs only one round of changes.
        if all(finding.subject != OTHER_COMMANDER for finding in surveyed) and (yield from axis.probe()):
            findings += yield from axis.check_settings()
        return
    identity = yield from ArmingSequence(scheduler, name).identify()
    serial = f", serial number {identity.serial_number}" if identity.serial_number else ""
    source = "emulated" if identity.is_emulator else source
    findings.append(Finding("ok", "device", f"{identity.model}, firmware {identity.firmware}{serial} ({source})"))
    if axis.may_stream_feedback and not identity.streams_feedback:
        found = "it reports motion only when polled, so long command faults will be refused"
        findings.append(Finding("warning", "feedback", found, "Turn on its cyclic feedback, at 10 ms."))
    findings += yield from axis.check_settings()
    velocities, torques, until_s = [], [], scheduler.now_s + _NOISE_S
    while scheduler.now_s < until_s:
        yield Wait(inspection.instance.period_s)
        velocities.append(scheduler[f"{name}.velocity"])
        torques.append(scheduler[f"{name}.torque"])
    findings += _examine_readback(inspection, name, statistics.fmean(velocities))
    findings.append(_judge_noise(axis, velocities, torques))
    inspection.instance.request_value(f"{name}:requested_activity", Activity.SILENT)
    yield Wait(0.05)
    trips_s, grain_s = [], inspection.instance.period_s
    for _ in range(_PROBES):
        asked_s = scheduler.now_s
        if (yield from axis.probe()):
            trips_s.append(
                max(round((scheduler.now_s - asked_s) / grain_s) - 1, 1) * grain_s
            )  # it is sent in the next tick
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


def _examine_readback(inspection: ProbeSession, name: str, velocity: float) -> Iterator[Finding]:
    axis, scheduler = inspection.parts.axes[name], inspection.scheduler
    if scheduler[f"{name}:drive.cause"] == ErrorKind.FAULT:
        error = axis.describe_error(int(scheduler[f"{name}.error"]))
        yield Finding("problem", "error", error, "Remove the cause, then run `twinrig stop RIG --clear-errors`.")
    if scheduler[f"{name}.state"] != State.IDLE or abs(velocity) > axis.stop.rest_velocity:
        yield Finding("problem", "state", "it is powered or turning", "Run `twinrig stop`.")
    trip = Trip(int(scheduler[f"{name}:violation"]))
    if trip and not (trip == Trip.POSITION and axis.zeroes_position):
        found = describe_violation(axis, trip, scheduler[f"{name}:violating_value"])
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


def examine_host(rig: Rig, period_ns: int) -> Iterator[Finding]:
    if scheduling.take_priority(scheduling.ENGINE_PRIORITY):
        scheduling.pin(last_core=True)
        yield Finding("ok", "priority", "real-time priority is allowed")
    else:
        yield Finding("warning", "priority", "real-time priority is not allowed", scheduling.HOW_TO_GET_PRIORITY)
    if not scheduling.may_lock_memory():
        yield Finding("warning", "memory", "too little memory may be locked", scheduling.HOW_TO_GET_PRIORITY)
    ticks = max(round(_JITTER_S * 1e9 / period_ns), 10)
    program = Program(period_ns)
    program.signal("nothing", "")
    instance = program.build(
        ring_rows=ticks, realtime=1, spin_ns=scheduling.spin_ns(period_ns), phase=Phase.RUNNING, start_tick=0
    )
    instance.run(ticks)
    columns = dict(zip(TIMING_COLUMNS, instance.rows.take().T, strict=False))
    late_s, missed = columns["tick.late"], columns["tick.missed"].sum() / ticks
    found = (
        f"at {1e9 / period_ns:g} Hz ticks start {1e6 * np.percentile(late_s, 99):.3g} us late (p99), "
        f"{1e6 * late_s.max():.3g} us at worst; {missed:.1%} missed"
    )
    if missed <= rig.keys.timing.max_missed and late_s.max() <= rig.keys.timing.max_gap:
        yield Finding("ok", "jitter", found)
    else:
        yield Finding(
            "warning", "jitter", found, "That breaks the rig's timing budget. Get priority, or quieten the computer."
        )


def examine(rig: Rig, periods_ns: Sequence[int] = ()) -> Iterator[Finding]:
    """`periods_ns` are those of the scenarios that the rig is meant for."""
    period_ns = min(periods_ns, default=DEFAULT_PERIOD_NS)
    with ExitStack() as cleanup:
        try:
            if place := use_place(rig, "twinrig doctor", 0.0, cleanup):
                how = "is already held by" if place.acquired_by != "run" else "can be had, as"
                yield Finding("ok", "labgrid", f"the place {place.name} at {place.coordinator} {how} {place.user}")
            for finding in cleanup.enter_context(closing(_examine_links(rig, period_ns, is_asked=bool(periods_ns)))):
                yield finding
                if place:
                    place.refuse_if_lost()
        except Blocked as refusal:
            yield _problem("labgrid", str(refusal))
            yield Finding("warning", "links", "without the place, nothing more is asked of the rig's devices")
    if rig.realtime:
        with ThreadPoolExecutor(1) as thread:  # so that the priority goes with it
            yield from thread.submit(lambda: list(examine_host(rig, period_ns))).result()
    else:
        yield Finding("ok", "clock", "virtual time needs no privileges")


def _examine_links(rig: Rig, period_ns: int, is_asked: bool) -> Generator[Finding, None, None]:
    for name, link in rig.links_of(rig.members).items():
        if all(axis.role == "driven" for axis in rig.axes_on(name).values()):  # else others decide its load
            yield _load(rig, name, period_ns, is_asked)
        yield from link.diagnose()
        with ExitStack() as cleanup:
            try:
                yield from examine_link(rig, name, period_ns, cleanup)
            except Blocked as refusal:
                yield _problem(name, str(refusal))
    for name in dict.fromkeys(filter(None, (axis.controller_link for axis in rig.axes.values()))):
        yield from rig.links[name].diagnose()
        try:
            yield _examine_facing(rig, name)
        except Blocked as refusal:
            yield _problem(name, str(refusal))


def _problem(subject: str, refusal: str) -> Finding:
    found, _, fix = refusal.removeprefix(f"{subject}: ").partition(". ")
    return Finding("problem", subject, found, fix)


def _load(rig: Rig, name: str, period_ns: int, is_asked: bool) -> Finding:
    load = link_load(rig, name, rig.axes, period_ns / 1e9)
    found = f"its axes would take {load:.0%} of it at {1e9 / period_ns:g} Hz"
    if load <= MAX_LOAD:
        return Finding("ok", f"{name} load", found)
    fix = f"Stay below about {MAX_LOAD / load * 1e9 / period_ns:.0f} Hz, lower feedback_rate, or raise the bit rate."
    return Finding("problem" if is_asked else "warning", f"{name} load", found, fix)


def _examine_facing(rig: Rig, name: str) -> Finding:
    """Nothing is sent: the controller would take it for its drive's."""
    link = rig.links[name]
    if not link.channel:
        return Finding("ok", name, f"a run makes its port for the controller{f', at {link.alias}' * bool(link.alias)}")
    with ExitStack() as cleanup:
        claim = RigLock(rig, [name])
        cleanup.callback(claim.release)
        claim.acquire("twinrig doctor", 0.0)
        refuse_if_shared(link)
        port = link.listening().open()
        port.close()
    return Finding("ok", name, f"{link.port_name} opens, and faces the controller ({port.source})")


def examine_link(rig: Rig, name: str, period_ns: int, cleanup: ExitStack) -> Iterator[Finding]:
    """The caller holds the rig's place, if it has one. Raises Blocked."""
    refuse_if_place_lost(rig)
    if rig.realtime:
        claim = RigLock(rig, rig.links_of(rig.members_on(name)))
        cleanup.callback(claim.release)
        claim.acquire("twinrig doctor", 0.0)
    if reason := UnconfirmedStops(rig, [name]).reason():
        yield Finding(
            "problem", name, f"the rig is dirty: {reason}", "Make sure that it is safe, then run `twinrig stop`."
        )
    yield from (Finding(f.level, f"{name} {f.subject}", f.found, f.fix) for f in examine_adapter(rig, name, rig.axes))
    if (
        any(axis.role == "observed" for axis in rig.axes_on(name).values())
        and rig.links[name].channel
        and not rig.links[name].has_listen_only
    ):
        found = "its adapter may acknowledge frames, and with a wrong bit rate may disturb the bus"
        yield Finding("warning", name, found, "Use SocketCAN, and bring the interface up with `listen-only on`.")
    inspection = ProbeSession(rig, rig.members_on(name))
    connections = Ports(rig, inspection.parts, inspection.instance, cleanup)
    connections.start_emulators()
    yield Finding("ok", name, f"{rig.links[name].port_name or 'its emulated port'} opens")
    for axis in rig.axes_on(name):
        findings: list[Finding] = []
        source = connections.open_ports[name].source
        if rig.axes[axis].role == "observed":
            procedure = observe_axis(inspection, axis, source, findings)
        else:
            procedure = examine_axis(inspection, axis, source, period_ns / 1e9, findings)
        refusal = inspection.run_all({axis: procedure})[axis].error
        yield from (Finding(f.level, f"{axis} {f.subject}", f.found, f.fix) for f in findings)
        if refusal:
            yield _problem(axis, refusal)
    for sensor in (member for member in rig.members_on(name) if member in rig.sensors):
        refusal = inspection.run_all({sensor: await_sensor(inspection.scheduler, sensor)})[sensor].error
        yield _problem(sensor, refusal) if refusal else Finding("ok", sensor, "its samples are heard")
    memory = inspection.parts.links[name].port
    assert memory
    port = inspection.instance.view(memory, Port)
    # Opening can cut one line, or draw one refusal; or three, to put any adapter in listen-only mode.
    most_refused = 3 if inspection.parts.links[name].is_observed else 1
    if port.garbled > 1 or port.error_frames or port.refused > most_refused:
        found = f"{port.garbled} garbled, {port.error_frames} error frames, {port.refused} refused by the adapter"
        yield Finding("warning", name, found, "Check that the port is the adapter, the bit rate, and the terminators.")
