"""What every policy, world and twin is to the harness: keys that give a block with its numbers and wiring."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from twinrig.files.keys import Identifier, Keys, SiUnit
from twinrig.loop.block import Block
from twinrig.loop.machine import Memory
from twinrig.loop.natives import Native
from twinrig.loop.program import Program

HostedFunction = Callable[[Sequence[float], float], Sequence[float]]


@dataclass(frozen=True)
class Design:
    """A block with its numbers and its wiring. `reads` and `writes` map its fields to their units."""

    block: Block
    parameters: Mapping[str, float]
    reads: Mapping[str, str]
    writes: Mapping[str, str]
    connect: Mapping[str, str]
    tables: Sequence[ArrayLike] = ()  # its memories, which are `VALUES`
    native: Native | None = None  # one more memory, after those
    # For code in plain Python: makes, for each run, the function from inputs and time to outputs.
    hosted: Callable[[], HostedFunction] | None = None
    files: Sequence[Path] = ()  # code that is not in the block, for the hash

    @property
    def code_hash(self) -> str:
        digest = hashlib.sha256(self.block.code_hash.encode())
        for path in self.files:
            digest.update(hashlib.sha256(path.read_bytes()).digest())
        return digest.hexdigest()

    @property
    def fingerprint(self) -> str:
        """Of the code with its numbers and wiring: a retuned policy is another policy."""
        numbers = {name: float(value) for name, value in self.parameters.items()}
        tables = [np.asarray(table, np.float64).tolist() for table in self.tables]
        described = (self.code_hash, sorted(numbers.items()), tables, sorted(self.connect.items()))
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def memories(self, program: Program) -> list[Memory]:
        return [*map(program.values, self.tables), *([program.native(self.native)] if self.native else [])]


class Component(Keys):
    kind: str = ""
    connect: dict[str, str] = {}

    def check_timing(self, rate_hz: float, duration_s: float) -> None:
        """Raises Problem if it could not act in such a run."""

    def design(self) -> Design:
        """May raise Problem."""
        raise NotImplementedError


class Foreign(Component):
    """Code that cannot declare its own signals, so the file does: names and SI units, in the code's own order."""

    reads: dict[Identifier, SiUnit] = {}
    writes: Annotated[dict[Identifier, SiUnit], Field(min_length=1)]
