"""How much of a link a run would take."""

from collections.abc import Collection

from twinrig.bench.assembly.links import traffic_of
from twinrig.files.occupancy import timed_wire, wire_share
from twinrig.files.rig import Rig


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
