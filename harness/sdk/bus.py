"""The base class of a driver that owns its link, so that one frame can serve several axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from numpy.typing import ArrayLike

from twinrig.loop.block import Block
from twinrig.sdk.driver import Driver
from twinrig.sdk.link import Link


@dataclass(frozen=True)
class BusSetup:
    """The result of `BusDriver.setup`."""

    constants: Mapping[str, float] = field(default_factory=dict)  # the parameters of the link's blocks
    tables: Sequence[ArrayLike] = ()


class BusDriver(Driver):
    """A driver with blocks that run once for the link, besides those of each axis.

    Each axis still encodes and decodes its own frames, so faults and the frame log work for each axis. The first memory
    of a link's block is a queue of frames. Any further ones are given by their type: a `Port` is the link's port, a
    `Queue` is a spare queue, and `Values` are the next of the setup's tables. `read` and `write` share all of these.
    """

    def setup(self, link: Link, axes: Mapping[int, Self]) -> BusSetup:
        """Check the link's axes together, and return what its blocks need. They are given by their numbers.

        It is called on the first of them, before any port opens. If they cannot share the link, raise ConfigError with
        the number of an axis and then its key.
        """
        return BusSetup()

    def combine(self) -> Block | None:
        """Return the block that merges the axes' commands or adds to them, before any fault acts on them."""
        return None

    def write(self) -> Block | None:
        """Return the block that runs last before transmission. It may hold frames back."""
        return None

    def read(self) -> Block | None:
        """Return the block that sees the received frames before any axis decodes them."""
        return None

    def combine_replies(self) -> Block | None:
        """Return the block that merges or orders the replies of the link's emulated drives."""
        return None

    @property
    def shares_watchdog(self) -> bool:
        """Whether one axis's frames may feed another's watchdog, so that all must be silent together to test it."""
        return False
