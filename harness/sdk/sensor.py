"""The base class of independent sensors, with the keys that they all have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from numpy.typing import ArrayLike
from pydantic import Field

from twinrig.config.document import suggest
from twinrig.config.fields import Config, Duration, Identifier
from twinrig.loop.arrays import elements
from twinrig.loop.block import Block
from twinrig.loop.jit.structs import Record, units_of
from twinrig.sdk.can_ids import IdClaim
from twinrig.sdk.driver import Traffic
from twinrig.sdk.limits import SignalLimit
from twinrig.sdk.link import FramingPair, Link
from twinrig.sdk.messages.keys import Names
from twinrig.util.errors import ConfigError


class Shaft(Record):
    """A shaft's actual motion and torque. A sensor's signal with one of these names must have that dimension."""

    position: Annotated[float, "rad"]
    velocity: Annotated[float, "rad/s"]
    torque: Annotated[float, "N*m"]


class Measurands(Shaft):
    """All that an emulated sensor can measure on its axis: the shaft, the DC supply and the motor's temperature."""

    voltage: Annotated[float, "V"]
    current: Annotated[float, "A"]
    temperature: Annotated[float, "degC"]


class SensorOutputs(Record):
    """The outputs of a sensor's decoder. The sensor inserts its signals before `sample_time`."""

    sample_time: float


SHAFT = units_of(Shaft)
MEASURANDS = units_of(Measurands)


def signal_inputs(count: int) -> tuple[str, ...]:
    """Return the inputs through which an emulated sensor gets the values of its signals, in their order."""
    return tuple(elements("signal", count))


@dataclass(frozen=True)
class SensorBlocks:
    """A sensor's blocks. The first memory of each is a queue of frames, and any further ones are the `tables`.

    `decode` writes each of `signals` in SI, and sets `sample_time` to `clock.now_s` when it has a complete sample. It
    leaves the frames' axis and role unchanged, so no fault acts on them.

    `emulate` reads the value of each of `signals` from an input that `signal_inputs` names. It may also read the fields
    of `Measurands`. Each call pushes the frames of one sample. A signal that nothing models has the input 0, and the
    harness records it as missing.
    """

    decode: Block
    emulate: Block
    signals: Mapping[str, str]  # with their units
    tables: Sequence[ArrayLike] = ()


class Sensor(Config):
    """An entry under a rig's `sensors:`. Kinds register under `twinrig.sensors`."""

    kind: str = Field(description="The kind of sensor, such as `dbc`, `lines` or `scpi`.")
    link: str | None = Field(default=None, description="The link that the sensor is on; an instrument has none.")
    axis: str | None = Field(
        default=None,
        description="The axis that an emulated sensor measures; by default, the one whose `truth` it is, or the first.",
    )
    period: Duration = Field(default=0.01, description="The time between the sensor's samples.")
    max_age: Duration = Field(default=0.1, description="The greatest age at which a sample still counts.")
    limits: dict[str, SignalLimit] = Field(
        default={}, description="Limits by signal. The rig stops if one is exceeded, or its signal is missing."
    )
    supplies: dict[Identifier, Names] = Field(
        default={}, description="The plant's signals that this sensor measures, as in `{gyro: [gx, gy, gz]}`."
    )

    @property
    def signal_units(self) -> Mapping[str, str]:
        """The sensor's signals in order, each with its SI unit."""
        return self.blocks().signals

    def check_limits(self) -> None:
        """Raise ConfigError unless each limit fits one of the signals."""
        for name, limit in self.limits.items():
            if name not in self.signal_units:
                raise ConfigError(f"is not a signal of this sensor. {suggest(name, self.signal_units)}", "limits", name)
            limit.check_unit(self.signal_units[name], "limits", name)
            self.check_max_age()

    def check_max_age(self) -> None:
        """Raise ConfigError if every sample would be too old before the next one came."""
        if self.max_age <= self.period:
            fix = f"Raise it, for example to {3 * self.period:g} s."
            raise ConfigError(
                f"is {self.max_age:g} s, and a sample comes only every {self.period:g} s. {fix}", "max_age"
            )

    def check_link(self, link: Link) -> None:
        """Raise ConfigError if the sensor cannot be read over the link."""
        if link.carries != "can":
            raise ConfigError(f"is a {link.interface} link, but a {self.kind} sensor needs CAN.", "link")

    def claimed_ids(self) -> IdClaim | None:
        """Return the CAN ids that the sensor uses, or None if they are unknown."""
        return None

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
