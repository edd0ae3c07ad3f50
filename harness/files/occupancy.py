"""How much of a wire's time frames take."""

from twinrig.files.link import Link, Wire
from twinrig.loop.frames import Message, can_bits

MAX_LOAD = 0.9  # the rest is for the stop, and for stuff bits beyond the average


def timed_wire(link: Link) -> Wire:
    """As a real one would be, even if its emulator lets frames take no time."""
    return link.model_copy(update={"transfer_time": True}).wire()


def wire_share(wire: Wire, message: Message, per_s: float) -> float:
    length = len(message.data)
    bits = wire.bits_per_byte * length or can_bits(length, message.flags, wire.data_speedup)
    return per_s * bits / wire.bits_per_s
