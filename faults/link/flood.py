"""The `flood` fault: extra traffic on a CAN bus, sent ahead of the commands."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field

from twinrig.faults.link.queues import make_room_ahead
from twinrig.sdk import (
    MAX_LOAD,
    NO_INDEX,
    Clock,
    ConfigError,
    Counters,
    Disposition,
    Driver,
    FaultParameters,
    FrameClass,
    InjectedLevel,
    Integer,
    Level,
    Levels,
    LinkFault,
    Message,
    Queue,
    Record,
    Rig,
    Sensor,
    Unit,
    Window,
    block,
    can_bits,
    frame_at,
    push_frame,
    real_timing,
    wire_share,
)

_ID, _LENGTH = 0x7E0, 8  # few protocols use this id, and a diagnostic server ignores zeros on it
_MAX_BURST = 32  # an adapter's queue is short, and drops whatever does not fit, including commands
_SLOW_BUS_BITS_PER_S = 125_000


class FloodParameters(FaultParameters):
    rate: float
    burst: float


class FloodState(Record):
    backlog: float  # frames that are due but not yet sent, including a fraction of one


@block
def flood_bus(
    window: Window, counters: Counters, flood: FloodParameters, state: FloodState, clock: Clock, frames: Queue
) -> None:
    """Insert the frames that are due at the front of the queue, unless the queue contains a stop frame."""
    if not window.active:
        return
    for index in range(frames.count):
        if frame_at(frames, index).role == FrameClass.STOP:
            return
    counters.eligible += 1
    state.backlog += flood.rate * clock.dt_s
    due = int((state.backlog + 1e-9) / flood.burst) * int(flood.burst)
    state.backlog -= due
    count, existing = min(due, frames.capacity - frames.count), frames.count
    if count:
        make_room_ahead(frames, count)
        frames.count = 0
        for _ in range(count):
            frame = push_frame(frames, clock.now_ns, _ID, _LENGTH, FrameClass.OTHER, NO_INDEX)
            frame.disposition, frame.fault = Disposition.INJECTED, int(flood.fault)
        frames.count += existing
        counters.applied += 1
        counters.level += count


def _is_ignored_by(member: Driver | Sensor) -> bool:
    frame = Message(_ID, bytes(_LENGTH))
    if isinstance(member, Driver):
        return _ID in member.ignored_ids or not member.owns_frame(frame)
    claim = member.claimed_ids()
    return claim is not None and not claim.matches(frame)


def _max_rate_hz(rig: Rig, name: str, period_s: float) -> float:
    """Return the highest flood rate that fits beside the link's own traffic, on the bus and through its adapter."""
    link = rig.links[name]
    wire = real_timing(link)
    bus_load = adapter_load = 0.0
    for axis in rig.axes_on(name).values():
        for flow in axis.traffic(1 / period_s, min(1 / period_s, axis.feedback_rate)):
            bus_load += wire_share(wire, flow.message, flow.per_s)
            adapter_load += 0.0 if flow.from_drive else flow.per_s * link.bottleneck_s(flow.message)
    max_hz = (MAX_LOAD - bus_load) * wire.bits_per_s / can_bits(_LENGTH, 0, 1.0)
    if adapter_s := link.bottleneck_s(Message(_ID, bytes(_LENGTH))):
        max_hz = min(max_hz, (MAX_LOAD - adapter_load) / adapter_s)
    return max(min(max_hz, _MAX_BURST / period_s), 0.0)


class Flood(LinkFault):
    """Extra CAN traffic that the drives ignore: `rate` frames per second, in groups of `burst`."""

    direction: Literal["command"] = Field(
        default="command", description="Always `command`, since the extra frames are sent ahead of the commands."
    )
    rate: Annotated[float, Unit("Hz", at_least=0)] = Field(description="The number of extra frames per second.")
    burst: Integer = Field(
        default=1, ge=1, le=_MAX_BURST, description="The number of frames that are sent together, up to 32."
    )

    block = flood_bus

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        if self.message:
            raise ConfigError("cannot be used with a flood, which generates its own frames. Delete it.", "message")
        for axis in axes:
            link = rig.axes[axis].link
            if link not in rig.links or rig.links[link].carries != "can":
                raise ConfigError(f"needs a CAN bus, but {axis} is not on one. Use an emulated CAN rig, or use delay.")
            for member in rig.members_on(link):
                if not _is_ignored_by(rig.members[member]):
                    raise ConfigError(f"would send id {_ID:#x}, which {member} is not known to ignore. Use delay.")
            if self.rate > (max_hz := _max_rate_hz(rig, link, period_s)):
                raise ConfigError(
                    f"would leave no bandwidth for the stop on {link}. Make it at most {int(max_hz)} Hz.", "rate"
                )

    def longest_gap_s(self, period_s: float, window_s: float) -> float:
        burst_s = self.burst * can_bits(_LENGTH, 0, 1.0) / _SLOW_BUS_BITS_PER_S
        return min(self.burst / self.rate, burst_s) if self.rate else 0.0

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        open_s = counters["eligible"] * period_s
        return InjectedLevel(self.rate, counters["level"] / open_s, "Hz", 0.01 * self.rate + self.burst / open_s)

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {"rate": Level(self.rate, 0.0, "Hz")}
