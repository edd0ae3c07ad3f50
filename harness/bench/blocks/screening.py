"""A gateway's filter: it blocks and counts the frames that the driver has marked, unless the rig allows their kind."""

from twinrig.loop.block import block
from twinrig.loop.frames import QUEUE, Fate, Hazard, frame_at
from twinrig.loop.layout import Phase
from twinrig.loop.primitives import Record, address_of, floats_at

HAZARDS = tuple(hazard.name.lower() for hazard in Hazard if hazard)  # in the order of their bits
_HAZARD_COUNT = len(HAZARDS)


@block(reads=["open"], writes=HAZARDS, parameters=["axis", "allowed"], memories=[QUEUE])
def block_hazards(way: Record, counts: Record, own: Record, _s: Record, clock: Record, frames: Record) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        denied, frame.hazards = int(frame.hazards) & ~int(own.allowed), 0
        if denied and way.open and clock.phase <= Phase.RUNNING:
            frame.fate, frame.axis = Fate.BLOCKED, int(own.axis)
            for bit in range(_HAZARD_COUNT):
                floats_at(address_of(counts))[bit] += denied >> bit & 1
