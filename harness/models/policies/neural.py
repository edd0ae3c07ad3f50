"""The `neural` policy: one hidden layer, whose weights are ordinary parameters, so that each lane can have its own."""

import math
from functools import cache
from typing import Annotated, Self

from pydantic import Field, model_validator

from twinrig.config.fields import AnyQuantity, Identifier, Integer, Number
from twinrig.loop.block import Block, block, clamp
from twinrig.loop.jit.primitives import Struct, address_of, floats_at
from twinrig.loop.layout import Clock
from twinrig.sdk.component import BlockSpec, Component
from twinrig.util.errors import ConfigError

_SIZES = ("inputs", "hidden", "outputs")
_SCALES_AT = len(_SIZES)
Ranges = dict[Identifier, tuple[AnyQuantity, AnyQuantity]]


def infer(inputs: Struct, outputs: Struct, network: Struct, state: Struct, clock: Clock) -> None:
    """After the sizes come a middle and a half-width for each read and write, and then the weights."""
    seen, result = floats_at(address_of(inputs)), floats_at(address_of(outputs))
    numbers, reads, writes = floats_at(address_of(network)), int(network.inputs), int(network.outputs)
    at = _SCALES_AT + 2 * (reads + writes)
    for write in range(writes):
        result[write] = numbers[at + write]
    at += writes
    for _ in range(int(network.hidden)):
        total = numbers[at]
        for read in range(reads):
            scale = _SCALES_AT + 2 * read
            total += numbers[at + 1 + read] * clamp((seen[read] - numbers[scale]) / numbers[scale + 1], -1.0, 1.0)
        activation = math.tanh(total)
        for write in range(writes):
            result[write] += numbers[at + 1 + reads + write] * activation
        at += 1 + reads + writes
    for write in range(writes):
        scale = _SCALES_AT + 2 * (reads + write)
        result[write] = numbers[scale] + numbers[scale + 1] * clamp(result[write], -1.0, 1.0)


@cache
def _block(reads: tuple[str, ...], writes: tuple[str, ...], parameters: tuple[str, ...]) -> Block:
    return block(reads=reads, writes=writes, parameters=parameters, own_clock=True)(infer)


class Neural(Component):
    """A small network with no memory. Each read and write has a range, which the network sees as -1 to 1."""

    reads: Annotated[Ranges, Field(min_length=1, max_length=8)]
    writes: Annotated[Ranges, Field(min_length=1, max_length=4)]
    hidden: Annotated[Integer, Field(ge=1, le=16)] = 4
    weights: list[Number] | None = None  # all 0 unless given

    @property
    def weight_count(self) -> int:
        return len(self.writes) + self.hidden * (1 + len(self.reads) + len(self.writes))

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        for name in self.reads.keys() & self.writes.keys():
            raise ConfigError("is the name of a read too. Rename one.", "writes", name)
        for side in ("reads", "writes"):
            for name, (low, high) in getattr(self, side).items():
                if low.dimension != high.dimension or low.value >= high.value:
                    raise ConfigError("must be [LOW, HIGH] in like units, with LOW below HIGH.", side, name)
        if self.weights is not None and len(self.weights) != self.weight_count:
            wanted = f"a network of this shape has {self.weight_count}"
            raise ConfigError(f"has {len(self.weights)} numbers, and {wanted}. Delete the key, and tune it.", "weights")
        return self

    def design(self) -> BlockSpec:
        numbers: dict[str, float] = dict(zip(_SIZES, (len(self.reads), self.hidden, len(self.writes)), strict=True))
        for name, (low, high) in (self.reads | self.writes).items():
            numbers[f"{name}_middle"] = (high.value + low.value) / 2
            numbers[f"{name}_half_width"] = (high.value - low.value) / 2
        numbers |= {f"weight_{n}": weight for n, weight in enumerate(self.weights or [0.0] * self.weight_count)}
        reads, writes = (
            {name: str(low.dimension) for name, (low, _) in side.items()} for side in (self.reads, self.writes)
        )
        return BlockSpec(_block(tuple(reads), tuple(writes), tuple(numbers)), numbers, reads, writes, self.connect)
