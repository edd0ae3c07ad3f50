"""Other traffic on a CAN bus, sent ahead of the commands."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field

from twinrig.config.fields import Integer, Unit
from twinrig.faults.link.queues import make_room_ahead
from twinrig.loop.block import block
from twinrig.loop.io.frames import NOBODY, Disposition, FrameClass, Message, Queue, can_bits, frame_at, push_frame
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock
from twinrig.schema.rig import Rig
from twinrig.sdk.fault import FAULT_COUNTERS, SUPPLIED, Delivery, LinkFault, Severities
from twinrig.sdk.link import MAX_LOAD, timed_wire, wire_share
from twinrig.util.errors import ConfigError

# To an ODrive it is command 0, which does nothing when it has data; to a moteus it is for node 224, which cannot exist;
# CANopen reserves it; and a VESC's commands all have 29 bits.
_ID, _LENGTH = 0x7E0, 8
_IGNORING_DRIVERS = ("odrive", "moteus", "cia402", "vesc")
_MOST_AT_ONCE = 32  # an adapter's queue is short, and what does not fit is lost, commands included
_SLOW_BUS_BITS_PER_S = 125_000


@block(
    reads=["active"], writes=FAULT_COUNTERS, parameters=[*SUPPLIED, "rate", "burst"], state=["owed"], memories=[Queue]
)
def flood_bus(window: Struct, tally: Struct, flood: Struct, state: Struct, clock: Clock, frames: Queue) -> None:
    if not window.active:
        return
    for index in range(frames.count):
        if frame_at(frames, index).role == FrameClass.STOP:
            return
    tally.eligible += 1
    state.owed += flood.rate * clock.dt_s
    due = int((state.owed + 1e-9) / flood.burst) * int(flood.burst)
    state.owed -= due
    count, others = min(due, frames.capacity - frames.count), frames.count
    if count:
        make_room_ahead(frames, count)
        frames.count = 0
        for _ in range(count):
            frame = push_frame(frames, clock.now_ns, _ID, _LENGTH, FrameClass.OTHER, NOBODY)
            frame.disposition, frame.fault = Disposition.INJECTED, int(flood.fault)
        frames.count += others
        tally.applied += 1
        tally.dose += count


def _room_per_s(rig: Rig, name: str, period_s: float) -> float:
    """How many of the flood's frames fit beside the link's own, on the bus and on the way to its adapter."""
    link = rig.links[name]
    wire = timed_wire(link)
    bus_load = adapter_load = 0.0
    for axis in rig.axes_on(name).values():
        for flow in axis.traffic(1 / period_s, min(1 / period_s, axis.feedback_rate)):
            bus_load += wire_share(wire, flow.message, flow.per_s)
            adapter_load += 0.0 if flow.from_drive else flow.per_s * link.bottleneck_s(flow.message)
    room = (MAX_LOAD - bus_load) * wire.bits_per_s / can_bits(_LENGTH, 0, 1.0)
    if adapter_s := link.bottleneck_s(Message(_ID, bytes(_LENGTH))):
        room = min(room, (MAX_LOAD - adapter_load) / adapter_s)
    return max(min(room, _MOST_AT_ONCE / period_s), 0.0)


class Flood(LinkFault):
    """Fills a CAN bus with `rate` frames a second that the drives ignore, `burst` of them at a time."""

    direction: Literal["command"] = "command"
    rate: Annotated[float, Unit("Hz", at_least=0)]
    burst: Annotated[Integer, Field(ge=1, le=_MOST_AT_ONCE)] = 1

    block = flood_bus

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        if self.message:
            raise ConfigError("does not go with a flood, which makes its own frames. Delete it.", "message")
        for axis in axes:
            link = rig.axes[axis].link
            if link not in rig.links or rig.links[link].carries != "can":
                raise ConfigError(f"needs a CAN bus, and {axis} has none here. Use an emulated CAN rig, or use delay.")
            for member in rig.members_on(link):
                if member not in rig.axes or rig.axes[member].driver not in _IGNORING_DRIVERS:
                    raise ConfigError(f"would send the id {_ID:#x}, and {member} is not known to ignore it. Use delay.")
            if self.rate > (room := _room_per_s(rig, link, period_s)):
                raise ConfigError(
                    f"would leave no room for the stop on {link}. Make it at most {int(room)} Hz.", "rate"
                )

    def silences_s(self, period_s: float, window_s: float) -> float:
        burst_s = self.burst * can_bits(_LENGTH, 0, 1.0) / _SLOW_BUS_BITS_PER_S
        return min(self.burst / self.rate, burst_s) if self.rate else 0.0

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        open_s = tally["eligible"] * period_s
        return Delivery(self.rate, tally["dose"] / open_s, "Hz", 0.01 * self.rate + self.burst / open_s)

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {"rate": (self.rate, 0.0, "Hz")}
