"""The layout of a network's input and output, value by value, as the tick builds and applies them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum

from twinrig.util.errors import KeyPath


class Source(IntEnum):
    """Where one value of an observation comes from, and so what its `index` counts."""

    SIGNAL = 0  # the block's inputs
    CONSTANT = 1  # the layout's constants
    LAST_ACTION = 2  # the network's outputs
    GRAVITY = 3  # the block's inputs, to the first of a quaternion's four; `argument` is the axis
    PHASE = 4  # unused; it is the cosine at the frequency `argument`, and `offset` is added to its angle
    OLDER = 5  # the observation itself, to the value that this one repeats a step later


@dataclass(frozen=True)
class Observed:
    """One value of the observation: (source - offset) * scale, within `low` and `high`."""

    label: str
    source: Source
    index: int = 0
    argument: float = 0.0
    offset: float = 0.0
    scale: float = 1.0
    low: float = -math.inf
    high: float = math.inf

    @property
    def numbers(self) -> list[float]:
        return [self.source, self.index, self.argument, self.offset, self.scale, self.low, self.high]


OBSERVED_COLUMNS = 7


@dataclass(frozen=True)
class Port:
    """An input or an output of the block."""

    unit: str
    signal: str | None = None  # None if the scenario's `connect` gives it
    key: KeyPath = ()  # that names the signal


@dataclass(frozen=True)
class Commanded:
    """One output: offset + scale * the network's value, within `low` and `high`."""

    offset: float = 0.0
    scale: float = 1.0
    low: float = -math.inf
    high: float = math.inf


@dataclass
class Layout:
    """`writes` has the outputs of `actions` first, and then those of `gains`."""

    reads: dict[str, Port] = field(default_factory=dict)
    writes: dict[str, Port] = field(default_factory=dict)
    observation: list[Observed] = field(default_factory=list)
    constants: list[float] = field(default_factory=list)
    actions: list[Commanded] = field(default_factory=list)
    gains: list[float] = field(default_factory=list)
    starts_at_once: bool = False  # it commands its offsets until the first action, which `latency` does not delay

    def observe(self, values: list[Observed], history: int) -> None:
        """Append values to the observation, after their earlier ones, oldest first."""
        for age in range(history - 1, 0, -1):
            newer = len(self.observation) + len(values)
            steps = f"{age} step{'s' * (age > 1)} before"
            self.observation += [
                Observed(f"{one.label}, {steps}", Source.OLDER, newer + n) for n, one in enumerate(values)
            ]
        self.observation += values

    def stack(self, history: int) -> None:
        """Put the earlier ones of the whole observation before it."""
        shift = len(self.observation) * (history - 1)
        newest = [replace(one, index=one.index + shift * (one.source == Source.OLDER)) for one in self.observation]
        self.observation = []
        self.observe(newest, history)

    def describe(self) -> Iterator[str]:
        """Yield a line for each value of the observation and of the action."""
        for index, value in enumerate(self.observation):
            has_offset = value.offset and value.source != Source.PHASE
            text = (
                f"{value.label} {'+' if value.offset < 0 else '-'} {abs(value.offset):g}" if has_offset else value.label
            )
            if value.scale != 1:
                text = f"({text}) * {value.scale:g}" if has_offset else f"{text} * {value.scale:g}"
            yield f"observation[{index}] = {text}{_describe_range(value.low, value.high)}"
        gains = dict(
            zip((port.signal for port in list(self.writes.values())[len(self.actions) :]), self.gains, strict=True)
        )
        for index, (port, one) in enumerate(zip(self.writes.values(), self.actions, strict=False)):
            text = (
                f"{port.signal} = {one.offset:g} + {one.scale:g} * action[{index}]{_describe_range(one.low, one.high)}"
            )
            rows = {name: f"{str(port.signal).rpartition('.')[0]}.{name}" for name in ("kp", "kd")}
            yield text + "".join(f", {name} {gains[row]:g}" for name, row in rows.items() if row in gains)


def _describe_range(low: float, high: float) -> str:
    return f", within {low:g} and {high:g}" if math.isfinite(low) or math.isfinite(high) else ""
