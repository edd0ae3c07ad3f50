"""The base class of independent sensors, with the keys that they all have. Provisional for third parties."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from numpy.typing import ArrayLike
from pydantic import Field

from twinrig.config.fields import Config, Duration
from twinrig.loop.block import Block
from twinrig.sdk.driver import Traffic
from twinrig.sdk.link import FramingPair, Link
from twinrig.util.errors import ConfigError


@dataclass(frozen=True)
class SensorBlocks:
    """A sensor's blocks. The first memory of each is a queue of frames, and any further ones are the `tables`.

    `decode` writes each of `signals` in SI, and sets `sample_time` to `clock.now_s` when it has a complete sample. It
    leaves the frames' axis and role unchanged, so no fault acts on them.

    `emulate` may read the actual `position`, `velocity` and `torque` of a shaft. Each call pushes the frames of one
    sample. The harness records any other signal of an emulated sensor as missing.
    """

    decode: Block
    emulate: Block
    signals: Mapping[str, str]  # with their units
    tables: Sequence[ArrayLike] = ()


class Sensor(Config):
    """An entry under a rig's `sensors:`. Nothing is ever sent to one. Kinds register under `twinrig.sensors`."""

    kind: str = Field(description="The kind of sensor, such as `dbc` or `lines`.")
    link: str = Field(description="The link that the sensor is on.")
    axis: str | None = Field(
        default=None,
        description="The axis that an emulated sensor measures; by default, the one whose `truth` it is, or the first.",
    )
    period: Duration = Field(default=0.01, description="The time between the sensor's samples.")
    max_age: Duration = Field(default=0.1, description="The greatest age at which a sample still counts.")

    def check_link(self, link: Link) -> None:
        """Raise ConfigError if the sensor cannot be read over the link."""
        if link.carries != "can":
            raise ConfigError(f"is a {link.interface} link, but a {self.kind} sensor needs CAN.", "link")

    def framing(self) -> FramingPair | None:
        """Return the sensor's own framing, for a link that carries plain bytes."""
        return None

    def blocks(self) -> SensorBlocks:
        raise NotImplementedError

    def constants(self) -> Mapping[str, float]:
        """Return the parameters of the blocks."""
        return {}

    def traffic(self) -> list[Traffic]:
        """Return the messages that the sensor puts on the link."""
        raise NotImplementedError
