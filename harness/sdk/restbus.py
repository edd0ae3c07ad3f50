"""The base class of rest-bus simulations, the entries of a scenario's `bus:`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike
from pydantic import Field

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
    unit: str  # the SI unit of the dimension that the signal must have
    initial: float | None  # the value to send until the run has given the signal one
    where: KeyPath


@dataclass(frozen=True)
class CyclicMessage:
    """A message that is sent periodically.

    `block` appends it to a queue, with the parameter `role`. The block's inputs are the `sources` in order, and any
    further inputs are unused. Its other memories are the `tables`.
    """

    name: str
    blank: Message
    period_s: float
    sources: Sequence[SignalSource]
    block: Block
    tables: Sequence[ArrayLike]
    parameters: Mapping[str, float]
    where: KeyPath


class RestBus(Config):
    """An entry of a scenario's `bus:`."""

    kind: str = Field(default="dbc", description="The kind of rest-bus simulation.")
    axis: str | None = Field(
        default=None,
        description="The axis whose bus is used, which is needed if the scenario's axes are on several links.",
    )

    @property
    def cyclic_messages(self) -> Sequence[CyclicMessage]:
        raise NotImplementedError

    def check(self, rig: "Rig", axis: str, to_controller: bool) -> None:
        """Raise ConfigError unless the messages can be sent safely on that axis's bus."""


@dataclass(frozen=True)
class PlacedRestBus:
    """A rest bus with its index in the scenario and the axis whose bus it uses."""

    bus: RestBus
    number: int
    axis: str
    to_controller: bool  # if not, it goes on the drive's own link
