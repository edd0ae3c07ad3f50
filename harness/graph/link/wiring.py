"""Wires the host's end of a link. A simulated axis has one too, with queues but no port.

Frames that a test sends by hand.

How much of a link a run would take.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from twinrig.graph.axis.monitor import watch_port
from twinrig.loop.block import block
from twinrig.loop.instance import Memory
from twinrig.loop.io import transport
from twinrig.loop.io.frames import Direction, FrameClass, Queue, frame_at, push_copy
from twinrig.loop.io.stream import Framing, Port
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase
from twinrig.loop.program import TRIP_WIRING, Program
from twinrig.schema.rig import Rig
from twinrig.sdk.driver import Driver, Traffic
from twinrig.sdk.link import timed_wire, wire_share
from twinrig.sdk.sensor import Sensor

_PORT_FRAMES_PER_TICK, _BY_HAND = 256, 4
_FASTEST_BITS_PER_S, _BITS_PER_FRAME = 1e6, 100
_POLICY_TIME = {"policy_time": "policy.time"}


@block(memories=[Queue, Queue])
def post_frames(_i: Record, _o: Record, _p: Record, _s: Record, clock: Clock, outbox: Struct, target: Struct) -> None:
    """One that was on its way when the stop began is thrown away."""
    for index in range(outbox.count if clock.phase == Phase.RUNNING else 0):
        push_copy(target, frame_at(outbox, index)).role = FrameClass.OTHER
    outbox.count = 0


def poll_every(axis: Driver, period_s: float) -> int:
    return max(1, round(1 / (axis.feedback_rate * period_s)))


def traffic_of(member: Driver | Sensor, period_s: float) -> list[Traffic]:
    if isinstance(member, Sensor):
        return member.traffic()
    return member.traffic(1 / period_s, 1 / (period_s * poll_every(member, period_s)))


def link_name_of(rig: Rig, member: str) -> str:
    link = rig.members[member].link
    if getattr(rig.members[member], "role", None) == "served":
        return f"{link}:served"
    return link if link and link in rig.links else f"{member}:direct"


@dataclass(frozen=True)
class HostLink:
    name: str
    number: int
    port: Memory | None
    capacity: int
    frames_per_s: float
    arrived: Memory  # this tick's feedback, as it was on the wire
    fresh: Memory  # this tick's commands, before the faults
    leaving: Memory  # the commands that are due
    outbox: Memory  # what a test sends by hand
    is_only_heard: bool = False  # then `arrived` has the commands too

    def room_for(self, duration_s: float) -> int:
        return math.ceil(2 * self.frames_per_s * duration_s) + self.capacity

    def port_and(self, frames: Memory) -> list[Memory]:
        assert self.port
        return [self.port, frames]

    def place(self, direction: Direction, logs: bool = True) -> dict[str, float]:
        return {"link": self.number, "direction": direction, "logs": logs}


def make_link(program: Program, rig: Rig, name: str, number: int, members: list[str]) -> HostLink:
    period_s = program.period_ns / 1e9
    frames_per_s = sum(flow.per_s for member in members for flow in traffic_of(rig.members[member], period_s))
    port, capacity = None, 16
    if name in rig.links:
        state = rig.ends_of(name).host_state
        port, capacity = (
            _make_port(program, rig, state, rig.links[name].emulated_queue_length),
            _capacity_of(program, rig, name),
        )
    if foreign := [rig.axes[member] for member in members if member in rig.axes and rig.axes[member].role != "driven"]:
        link = str(foreign[0].link)
        frames_per_s, capacity = _busiest_frames_per_s(rig, link), _capacity_of(program, rig, link)
    program.set(f"{name}:lost", 0.0)
    arrived, fresh, leaving = (program.queue(capacity) for _ in range(3))
    is_only_heard = any(axis.role == "observed" for axis in foreign)
    return HostLink(
        name, number, port, capacity, frames_per_s, arrived, fresh, leaving, program.queue(_BY_HAND), is_only_heard
    )


def _busiest_frames_per_s(rig: Rig, name: str) -> float:
    """Others decide what is on such a link, so there must be room for all that it can carry."""
    return min(rig.links[name].wire().bits_per_s, _FASTEST_BITS_PER_S) / _BITS_PER_FRAME


def _capacity_of(program: Program, rig: Rig, name: str) -> int:
    """Return a queue length that holds two ticks of a full link, so that each tick can read its port until empty."""
    return max(_PORT_FRAMES_PER_TICK, math.ceil(2 * _busiest_frames_per_s(rig, name) * program.period_ns / 1e9))


def _make_port(program: Program, rig: Rig, framing_state: Sequence[int], queue_length: int = 0) -> Memory:
    return program.memory(
        Port, descriptor=-1, framing=framing_state, is_realtime=rig.realtime, queue_length=queue_length
    )


def make_facing_link(program: Program, rig: Rig, name: str, number: int) -> HostLink:
    ends = rig.ends_of(name)
    state = ends.host_state if _is_behind_adapter(rig, name) else ends.device_state
    port, capacity = _make_port(program, rig, state), _capacity_of(program, rig, name)
    arrived, fresh, leaving = (program.queue(capacity) for _ in range(3))
    queues = (arrived, fresh, leaving, program.queue(_BY_HAND))
    return HostLink(name, number, port, capacity, _busiest_frames_per_s(rig, name), *queues)


def _is_behind_adapter(rig: Rig, name: str) -> bool:
    """On a real bus twinrig uses an adapter like any node. On a port of its own making it plays the adapter too."""
    return bool(rig.links[name].channel) and rig.links[name].carries == "can"


def facing_end(rig: Rig, link: HostLink) -> Framing:
    ends = rig.ends_of(link.name)
    return ends.host if _is_behind_adapter(rig, link.name) else ends.device


def wire_watch(program: Program, link: HostLink) -> None:
    assert link.port
    writes = TRIP_WIRING | {"lost": f"{link.name}:lost"}
    program.add(f"{link.name}:watch", watch_port, "", writes, {"link": link.number}, [link.port])


def wire_log(program: Program, link: HostLink, frames: Memory, direction: Direction) -> None:
    label = f"{link.name}:log_{direction.name.lower()}"
    program.add(
        label, transport.log_frames, _POLICY_TIME, "", link.place(direction), [frames, frames, program.frame_log]
    )


def wire_reading(program: Program, rig: Rig, link: HostLink) -> None:
    if link.port:
        program.add(f"{link.name}:receive", rig.ends_of(link.name).host.receive, memories=[link.port, link.arrived])
        wire_watch(program, link)


def wire_feedback_log(program: Program, link: HostLink, fates: Memory) -> None:
    if link.is_only_heard:  # it is logged once its commands are told from its feedback
        return
    memories = [link.arrived, fates, program.frame_log]
    program.add(f"{link.name}:log_in", transport.log_frames, _POLICY_TIME, "", link.place(Direction.FEEDBACK), memories)


def wire_release(
    program: Program, link: HostLink, direction: Direction, fresh: Memory, due: Memory, held_s: float, logs: bool
) -> None:
    memories = [fresh, program.queue(link.room_for(held_s)), due, program.frame_log]
    label = f"{link.name}:release_{direction.name.lower()}"
    program.add(label, transport.release_frames, _POLICY_TIME, "", link.place(direction, logs), memories)


def wire_outbox(program: Program, link: HostLink, target: Memory) -> None:
    program.add(f"{link.name}:post", post_frames, memories=[link.outbox, target])


def wire_writing(program: Program, rig: Rig, link: HostLink, held_s: float, logs: bool) -> None:
    if link.port and logs:
        wire_outbox(program, link, link.fresh)
    if link.port and len(rig.axes_on(link.name)) > 1:
        queues = [link.fresh, program.queue(link.capacity)]
        program.add(f"{link.name}:sort", transport.put_stop_frames_first, memories=queues, phases=Phase.STOPPING)
    wire_release(program, link, Direction.COMMAND, link.fresh, link.leaving, held_s, logs)
    if link.port:
        program.add(f"{link.name}:transmit", rig.ends_of(link.name).host.transmit, memories=[link.port, link.leaving])
    if logs:
        wire_log(program, link, link.leaving, Direction.COMMAND)


def link_load(rig: Rig, name: str, used: Collection[str], period_s: float) -> float:
    """The share of the time for which its busiest stretch is in use."""
    link = rig.links[name]
    wire = timed_wire(link) if link.channel else link.wire()
    talking = [member for member in rig.members_on(name) if member in used or member in rig.sensors]
    flows = [flow for member in talking for flow in traffic_of(rig.members[member], period_s)]
    busy = [0.0, 0.0]  # toward the drive, and from it
    adapter = [0.0, 0.0]
    for flow in flows:
        busy[flow.from_drive] += wire_share(wire, flow.message, flow.per_s)
        adapter[flow.from_drive] += flow.per_s * link.bottleneck_s(flow.message)
    # CAN is one wire for both directions; a serial line has one for each.
    return max(max(busy) if wire.bits_per_byte else sum(busy), *adapter)
