"""The `neural` policy: one hidden layer. Its weights are block parameters, so each episode can have its own."""

import math
from functools import cache
from typing import Self

from pydantic import Field, model_validator

from twinrig.config.fields import AnyQuantity, Identifier, Integer, Number
from twinrig.loop.block import Block, block, clamp
from twinrig.loop.jit.primitives import address_of, floats_at
from twinrig.loop.jit.structs import Record, names_of
from twinrig.loop.layout import Clock
from twinrig.sdk.component import BlockSpec, Component
from twinrig.util.errors import ConfigError


class LayerSizes(Record):
    """The first parameters. They are followed by a midpoint and a half-width for each signal, and then the weights."""

    inputs: float
    hidden: float
    outputs: float


_SIZES = names_of(LayerSizes)
_SCALES_OFFSET = len(_SIZES)
Ranges = dict[Identifier, tuple[AnyQuantity, AnyQuantity]]


def infer(inputs: Record, outputs: Record, network: LayerSizes, state: Record, clock: Clock) -> None:
    """Evaluate the network, with tanh activations and with inputs and outputs scaled to [-1, 1]."""
    values, result = floats_at(address_of(inputs)), floats_at(address_of(outputs))
    numbers, reads, writes = floats_at(address_of(network)), int(network.inputs), int(network.outputs)
    offset = _SCALES_OFFSET + 2 * (reads + writes)
    for write in range(writes):
        result[write] = numbers[offset + write]
    offset += writes
    for _ in range(int(network.hidden)):
        total = numbers[offset]
        for read in range(reads):
            scale = _SCALES_OFFSET + 2 * read
            total += numbers[offset + 1 + read] * clamp((values[read] - numbers[scale]) / numbers[scale + 1], -1.0, 1.0)
        activation = math.tanh(total)
        for write in range(writes):
            result[write] += numbers[offset + 1 + reads + write] * activation
        offset += 1 + reads + writes
    for write in range(writes):
        scale = _SCALES_OFFSET + 2 * (reads + write)
        result[write] = numbers[scale] + numbers[scale + 1] * clamp(result[write], -1.0, 1.0)


@cache
def _block(reads: tuple[str, ...], writes: tuple[str, ...], parameters: tuple[str, ...]) -> Block:
    return block(reads=reads, writes=writes, parameters=parameters, own_clock=True)(infer)


class Neural(Component):
    """A small feed-forward network. Each signal has a range, which is scaled to [-1, 1]."""

    reads: Ranges = Field(
        min_length=1, max_length=8, description="Up to eight inputs, each with its range as `[LOW, HIGH]`."
    )
    writes: Ranges = Field(
        min_length=1, max_length=4, description="Up to four outputs, each with its range as `[LOW, HIGH]`."
    )
    hidden: Integer = Field(default=4, ge=1, le=16, description="The number of hidden units, up to 16.")
    weights: list[Number] | None = Field(
        default=None, description="The weights that `twinrig tune` writes, which are all 0 by default."
    )

    @property
    def weight_count(self) -> int:
        return len(self.writes) + self.hidden * (1 + len(self.reads) + len(self.writes))

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        for name in self.reads.keys() & self.writes.keys():
            raise ConfigError("is also listed in `reads`. Rename one of them.", "writes", name)
        for side in ("reads", "writes"):
            for name, (low, high) in getattr(self, side).items():
                if low.dimension != high.dimension or low.value >= high.value:
                    raise ConfigError(
                        "must be [LOW, HIGH] in units of the same dimension, with LOW below HIGH.", side, name
                    )
        if self.weights is not None and len(self.weights) != self.weight_count:
            raise ConfigError(
                f"has {len(self.weights)} numbers, but a network of this shape has {self.weight_count}. "
                "Delete the key, and tune the policy again.",
                "weights",
            )
        return self

    def block_spec(self) -> BlockSpec:
        numbers: dict[str, float] = dict(zip(_SIZES, (len(self.reads), self.hidden, len(self.writes)), strict=True))
        for name, (low, high) in (self.reads | self.writes).items():
            numbers[f"{name}_middle"] = (high.value + low.value) / 2
            numbers[f"{name}_half_width"] = (high.value - low.value) / 2
        numbers |= {f"weight_{n}": weight for n, weight in enumerate(self.weights or [0.0] * self.weight_count)}
        reads, writes = (
            {name: str(low.dimension) for name, (low, _) in side.items()} for side in (self.reads, self.writes)
        )
        return BlockSpec(_block(tuple(reads), tuple(writes), tuple(numbers)), numbers, reads, writes, self.connect)
