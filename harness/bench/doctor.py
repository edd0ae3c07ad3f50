"""`twinrig doctor`: looks a rig over with read-only queries. Nothing is enabled, and no setting is written."""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from twinrig.bench.arming import await_sensor
from twinrig.bench.claims import Claim, DirtyMarks
from twinrig.bench.connections import Connections, examine_adapter, refuse_if_shared
from twinrig.bench.doctor_axes import examine_axis, observe_axis
from twinrig.bench.doctor_host import examine_host
from twinrig.bench.inspection import Inspection
from twinrig.bench.load import link_load
from twinrig.bench.places import refuse_if_place_lost, use_place
from twinrig.files.errors import Blocked
from twinrig.files.link import Finding
from twinrig.files.occupancy import MAX_LOAD
from twinrig.files.rig import Rig
from twinrig.loop.ports import PORT

DEFAULT_PERIOD_NS = 1_000_000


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
    for name in dict.fromkeys(filter(None, (axis.faces for axis in rig.axes.values()))):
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
        claim = Claim(rig, [name])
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
        claim = Claim(rig, rig.links_of(rig.members_on(name)))
        cleanup.callback(claim.release)
        claim.acquire("twinrig doctor", 0.0)
    if reason := DirtyMarks(rig, [name]).reason():
        yield Finding(
            "problem", name, f"the rig is dirty: {reason}", "Make sure that it is safe, then run `twinrig stop`."
        )
    yield from (Finding(f.level, f"{name} {f.subject}", f.found, f.fix) for f in examine_adapter(rig, name, rig.axes))
    if (
        any(axis.role == "observed" for axis in rig.axes_on(name).values())
        and rig.links[name].channel
        and not rig.links[name].can_be_silent
    ):
        found = "its adapter may acknowledge frames, and with a wrong bit rate may disturb the bus"
        yield Finding("warning", name, found, "Use SocketCAN, and bring the interface up with `listen-only on`.")
    inspection = Inspection(rig, rig.members_on(name))
    connections = Connections(rig, inspection.parts, inspection.machine, cleanup)
    connections.start_emulators()
    yield Finding("ok", name, f"{rig.links[name].port_name or 'its emulated port'} opens")
    for axis in rig.axes_on(name):
        findings: list[Finding] = []
        source = connections.ports[name].source
        if rig.axes[axis].role == "observed":
            procedure = observe_axis(inspection, axis, source, findings)
        else:
            procedure = examine_axis(inspection, axis, source, period_ns / 1e9, findings)
        refusal = inspection.carry_out({axis: procedure})[axis].refusal
        yield from (Finding(f.level, f"{axis} {f.subject}", f.found, f.fix) for f in findings)
        if refusal:
            yield _problem(axis, refusal)
    for sensor in (member for member in rig.members_on(name) if member in rig.sensors):
        refusal = inspection.carry_out({sensor: await_sensor(inspection.pump, sensor)})[sensor].refusal
        yield _problem(sensor, refusal) if refusal else Finding("ok", sensor, "its samples are heard")
    memory = inspection.parts.links[name].port
    assert memory
    port = inspection.machine.view(memory, PORT)
    # Opening can cut one line, or draw one refusal; or three, to put any adapter in listen-only mode.
    most_refused = 3 if inspection.parts.links[name].is_only_heard else 1
    if port["garbled"] > 1 or port["error_frames"] or port["refused"] > most_refused:
        found = (
            f"{port['garbled']} garbled, {port['error_frames']} error frames, {port['refused']} refused by the adapter"
        )
        yield Finding("warning", name, found, "Check that the port is the adapter, the bit rate, and the terminators.")
