"""The host's end of a link, and the load on the link. A simulated axis has a link too, with queues but no port."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from twinrig.graph.axis.monitor import monitor_port
from twinrig.graph.link.bus import BusWiring
from twinrig.loop.block import block
from twinrig.loop.instance import Memory
from twinrig.loop.io import transport
from twinrig.loop.io.frames import Direction, FrameClass, Queue, frame_at, push_copy
from twinrig.loop.io.stream import Framing, Port
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase, Row
from twinrig.loop.program import RUN_ROWS, TRIP_WIRING, Program
from twinrig.schema.rig import Rig
from twinrig.sdk.driver import Driver, Traffic
from twinrig.sdk.link import MAX_LOAD, real_timing, wire_share
from twinrig.sdk.sensor import Sensor

_PORT_FRAMES_PER_TICK, _OUTBOX_FRAMES = 256, 4
_FASTEST_BITS_PER_S, _BITS_PER_FRAME = 1e6, 100
POLICY_TIME_WIRING = {"policy_time": RUN_ROWS[Row.POLICY_TIME]}


@block
def send_raw_frames(_i: Record, _o: Record, _p: Record, _s: Record, clock: Clock, outbox: Queue, target: Queue) -> None:
    """Pass on the raw frames that a test has queued. Any that are still queued when the stop begins are discarded."""
    for index in range(outbox.count if clock.phase == Phase.RUNNING else 0):
        push_copy(target, frame_at(outbox, index)).role = FrameClass.OTHER
    outbox.count = 0


def ticks_per_poll(axis: Driver, period_s: float) -> int:
    return max(1, round(1 / (axis.feedback_rate * period_s)))


def traffic_of(member: Driver | Sensor, period_s: float) -> list[Traffic]:
    """Return the frames that an axis or a sensor puts on its link."""
    if isinstance(member, Sensor):
        return member.traffic()
    return member.traffic(1 / period_s, 1 / (period_s * ticks_per_poll(member, period_s)))


def served_link_name(link: str | None) -> str:
    return f"{link}:served"


def direct_link_name(member: str) -> str:
    return f"{member}:direct"


def link_name_of(rig: Rig, member: str) -> str:
    """Return the name of a device's `HostLink`. Served and simulated devices have links without a port."""
    link = rig.members[member].link
    if rig.is_served(member):
        return served_link_name(link)
    return link if link and link in rig.links else direct_link_name(member)


@dataclass(frozen=True)
class HostLink:
    """The port and the frame queues of one link."""

    name: str
    number: int
    port: Memory | None
    capacity: int
    frames_per_s: float
    arrived: Memory  # this tick's feedback, as it was on the wire
    fresh: Memory  # this tick's commands, before the faults
    leaving: Memory  # the commands that are due
    outbox: Memory  # raw frames that a test sends
    is_observed: bool = False  # an observed link, on which `arrived` has the commands too
    is_optional: bool = False  # it has only sensors that the run records but does not need

    def capacity_for(self, duration_s: float) -> int:
        """Return a queue length that can hold the link's frames for that long."""
        return math.ceil(2 * self.frames_per_s * duration_s) + self.capacity

    @property
    def lost_row(self) -> str:
        """The row that is 1 once the port is lost."""
        return self.label("lost")

    def label(self, step: str) -> str:
        """Return the label of one of this link's steps."""
        return f"{self.name}:{step}"

    def log_parameters(self, direction: Direction, logs: bool = True) -> dict[str, float]:
        return {"link": self.number, "direction": direction, "logs": logs}


def make_link(
    program: Program, rig: Rig, name: str, number: int, members: list[str], is_optional: bool = False
) -> HostLink:
    """Reserve the port and the queues of a link to drives or sensors."""
    period_s = program.period_ns / 1e9
    frames_per_s = sum(flow.per_s for member in members for flow in traffic_of(rig.members[member], period_s))
    port, capacity = None, 16
    if name in rig.links:
        port = _make_port(program, rig, rig.ends_of(name).host_state, rig.links[name].emulated_queue_length)
        capacity = _capacity_of(program, rig, name)
    if external := [rig.axes[member] for member in members if member in rig.axes and rig.axes[member].role != "driven"]:
        shared = str(external[0].link)
        frames_per_s, capacity = _max_frames_per_s(rig, shared), _capacity_of(program, rig, shared)
    arrived, fresh, leaving = (program.queue(capacity) for _ in range(3))
    outbox, is_observed = program.queue(_OUTBOX_FRAMES), any(axis.role == "observed" for axis in external)
    link = HostLink(
        name, number, port, capacity, frames_per_s, arrived, fresh, leaving, outbox, is_observed, is_optional
    )
    program.set(link.lost_row, 0.0)
    return link


def _max_frames_per_s(rig: Rig, name: str) -> float:
    """Return the frame rate of a full link. Other nodes decide how much of it they use."""
    return min(rig.links[name].wire().bits_per_s, _FASTEST_BITS_PER_S) / _BITS_PER_FRAME


def _capacity_of(program: Program, rig: Rig, name: str) -> int:
    """Return a queue length that holds two ticks of a full link, so that each tick can read its port until empty."""
    return max(_PORT_FRAMES_PER_TICK, math.ceil(2 * _max_frames_per_s(rig, name) * program.period_ns / 1e9))


def _make_port(program: Program, rig: Rig, framing_state: Sequence[int], queue_length: int = 0) -> Memory:
    return program.memory(
        Port, descriptor=-1, framing=framing_state, is_realtime=rig.realtime, queue_length=queue_length
    )


def make_controller_link(program: Program, rig: Rig, name: str, number: int) -> HostLink:
    """Reserve the port and the queues of a link to an external controller."""
    ends = rig.ends_of(name)
    state = ends.host_state if _is_behind_adapter(rig, name) else ends.device_state
    port, capacity = _make_port(program, rig, state), _capacity_of(program, rig, name)
    arrived, fresh, leaving = (program.queue(capacity) for _ in range(3))
    queues = (arrived, fresh, leaving, program.queue(_OUTBOX_FRAMES))
    return HostLink(name, number, port, capacity, _max_frames_per_s(rig, name), *queues)


def _is_behind_adapter(rig: Rig, name: str) -> bool:
    """Whether twinrig uses an adapter, as on a real bus. On a port that it creates, it emulates the adapter too."""
    return bool(rig.links[name].channel) and rig.links[name].carries == "can"


def controller_framing(rig: Rig, link: HostLink) -> Framing:
    """Return the framing that twinrig uses toward an external controller."""
    ends = rig.ends_of(link.name)
    return ends.host if _is_behind_adapter(rig, link.name) else ends.device


def wire_port_monitor(program: Program, link: HostLink) -> None:
    assert link.port
    trips = {field: link.label(field) for field in TRIP_WIRING} if link.is_optional else TRIP_WIRING
    writes = trips | {"lost": link.lost_row}
    program.add(link.label("watch"), monitor_port, "", writes, {"link": link.number}, [link.port])


def wire_log(program: Program, link: HostLink, frames: Memory, direction: Direction) -> None:
    label = link.label(f"log_{direction.name.lower()}")
    program.add(
        label,
        transport.log_frames,
        POLICY_TIME_WIRING,
        "",
        link.log_parameters(direction),
        [frames, frames, program.frame_log],
    )


def wire_receive(program: Program, rig: Rig, link: HostLink) -> None:
    if link.port:
        program.add(link.label("receive"), rig.ends_of(link.name).host.receive, memories=[link.port, link.arrived])
        wire_port_monitor(program, link)


def wire_feedback_log(program: Program, link: HostLink, dispositions: Memory) -> None:
    """Log the received frames, each with the disposition of its counterpart in `dispositions`."""
    if link.is_observed:  # logged later, once commands have been separated from feedback
        return
    memories = [link.arrived, dispositions, program.frame_log]
    program.add(
        link.label("log_in"),
        transport.log_frames,
        POLICY_TIME_WIRING,
        "",
        link.log_parameters(Direction.FEEDBACK),
        memories,
    )


def wire_release(
    program: Program, link: HostLink, direction: Direction, fresh: Memory, due: Memory, max_delay_s: float, logs: bool
) -> None:
    """Move the frames that are due from `fresh` to `due`. A fault may delay one by up to `max_delay_s`."""
    memories = [fresh, program.queue(link.capacity_for(max_delay_s)), due, program.frame_log]
    label = link.label(f"release_{direction.name.lower()}")
    program.add(label, transport.release_frames, POLICY_TIME_WIRING, "", link.log_parameters(direction, logs), memories)


def wire_outbox(program: Program, link: HostLink, target: Memory) -> None:
    program.add(link.label("post"), send_raw_frames, memories=[link.outbox, target])


def wire_transmit(program: Program, rig: Rig, link: HostLink, bus: BusWiring, max_delay_s: float, logs: bool) -> None:
    """Add the steps from the last link fault to the port and the frame log."""
    if link.port and logs:
        wire_outbox(program, link, link.fresh)
    if link.port and len(rig.axes_on(link.name)) > 1:
        queues = [link.fresh, program.queue(link.capacity)]
        program.add(link.label("sort"), transport.put_stop_frames_first, memories=queues, phases=Phase.STOPPING)
    wire_release(program, link, Direction.COMMAND, link.fresh, link.leaving, max_delay_s, logs)
    bus.write(link.leaving)
    if link.port:
        program.add(link.label("transmit"), rig.ends_of(link.name).host.transmit, memories=[link.port, link.leaving])
    if logs:
        wire_log(program, link, link.leaving, Direction.COMMAND)


def max_link_load(rig: Rig, name: str) -> float:
    """Return the highest `link_load` that the link's drivers allow."""
    return min((axis.max_load for axis in rig.axes_on(name).values()), default=MAX_LOAD)


def link_load(rig: Rig, name: str, used: Collection[str], period_s: float) -> float:
    """Return the utilisation, from 0 to 1, of the link's busiest section."""
    link = rig.links[name]
    wire = real_timing(link) if link.channel else link.wire()
    senders = [member for member in rig.members_on(name) if member in used or member in rig.sensors]
    flows = [flow for member in senders for flow in traffic_of(rig.members[member], period_s)]
    flows = [flow for flow in flows if not flow.is_shared] + list({flow for flow in flows if flow.is_shared})
    busy = [0.0, 0.0]  # toward the drive, and from it
    adapter = [0.0, 0.0]
    for flow in flows:
        busy[flow.from_drive] += wire_share(wire, flow.message, flow.per_s)
        adapter[flow.from_drive] += flow.per_s * link.bottleneck_s(flow.message)
    return max(max(busy) if rig.is_full_duplex(name) else sum(busy), *adapter)
