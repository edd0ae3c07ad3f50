"""An entry of a scenario's `bus:`, and what a kind of them must supply. Provisional for third parties."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from twinrig.config.fields import Config
from twinrig.loop.block import Block
from twinrig.loop.io.frames import Message
from twinrig.util.errors import KeyPath

if TYPE_CHECKING:
    from twinrig.schema.rig import Rig

MAX_MESSAGES = 64


@dataclass(frozen=True)
class SignalSource:
    """A signal of the run that a message carries."""

    signal: str
    unit: str  # SI, of the dimension that it must have
    initial: float | None  # what is sent until the run has given it a value
    where: KeyPath


@dataclass(frozen=True)
class CyclicMessage:
    """`block` appends the message to a queue, with the parameter `role`. It reads the taps in their order, and any
    further inputs are spare. Its other memories are the tables."""

    name: str
    blank: Message
    period_s: float
    taps: Sequence[SignalSource]
    block: Block
    tables: Sequence[ArrayLike]
    parameters: Mapping[str, float]
    where: KeyPath


class RestBus(Config):
    kind: str = "dbc"
    axis: str | None = None  # whose bus it is; may be left out where the scenario's axes share one

    @property
    def cyclics(self) -> Sequence[CyclicMessage]:
        raise NotImplementedError

    def check(self, rig: "Rig", axis: str, to_controller: bool) -> None:
        """Raises Problem if it cannot go on that axis's bus, or not safely."""


@dataclass(frozen=True)
class PlacedRestBus:
    bus: RestBus
    number: int
    axis: str
    to_controller: bool  # if not, it goes on the drive's own link
