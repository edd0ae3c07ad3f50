"""The keys that every independent sensor has, and what a kind of sensor must supply. Provisional for third parties."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from numpy.typing import ArrayLike

from twinrig.config.fields import Config, Duration
from twinrig.loop.block import Block
from twinrig.sdk.driver import Traffic
from twinrig.sdk.link import FramingPair, Link
from twinrig.util.errors import ConfigError


@dataclass(frozen=True)
class SensorBlocks:
    """The first memory of each block is a queue of frames, and any further ones are the `tables`.

    `decode` writes each of `signals` in SI, and `sample_time`, which is `clock.now_s` when it last had them all. It
    leaves the frames' axis and role alone, so no fault touches them.

    `emulate` may read the true `position`, `velocity` and `torque` of a shaft. Each time it is called it pushes the
    frames of one sample. The harness records any other signal of an emulated sensor as missing.
    """

    decode: Block
    emulate: Block
    signals: Mapping[str, str]  # with their units
    tables: Sequence[ArrayLike] = ()


class Sensor(Config):
    """An entry under a rig's `sensors:`. Nothing is ever sent to one. Kinds register under `twinrig.sensors`."""

    kind: str
    link: str
    axis: str | None = None  # the shaft that it is on, for its emulator
    period: Duration = 0.01  # how often it sends
    max_age: Duration = 0.1

    def check_link(self, link: Link) -> None:
        """Raises Problem if it cannot be read over that link."""
        if link.carries != "can":
            raise ConfigError(f"is a {link.interface} link, but a {self.kind} sensor needs CAN.", "link")

    def framing(self) -> FramingPair | None:
        """For a link that carries plain bytes."""
        return None

    def blocks(self) -> SensorBlocks:
        raise NotImplementedError

    def constants(self) -> Mapping[str, float]:
        """Parameters of the blocks."""
        return {}

    def traffic(self) -> list[Traffic]:
        raise NotImplementedError
