"""What every policy, world and twin is to the harness: keys that give a block with its numbers and wiring."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from numpy.typing import ArrayLike
from pydantic import Field

from twinrig.files.keys import Identifier, Keys, SiUnit
from twinrig.files.user_code import UserCode
from twinrig.loop.block import Block
from twinrig.loop.machine import Memory
from twinrig.loop.natives import Native
from twinrig.loop.program import Program

HostedFunction = Callable[[Sequence[float], float], Sequence[float]]


class HostedPolicy(NamedTuple):
    step: HostedFunction  # from inputs and time to outputs
    code: UserCode | None = None  # the copy of the user's file that `step` runs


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
    hosted: Callable[[], HostedPolicy] | None = None  # starts code in plain Python, afresh for each run
    files: Sequence[Path] = ()  # foreign code and its data, for the fingerprint. The main file comes first
    code: UserCode | None = None  # the user's Python file that defines it
    ignores: Sequence[str] = ()  # inputs that have no effect with these parameters

    def memories(self, program: Program) -> list[Memory]:
        return [*map(program.values, self.tables), *([program.native(self.native)] if self.native else [])]


class Component(Keys):
    kind: str = ""
    connect: dict[str, str] = {}

    def settings(self) -> Mapping[str, Any]:
        """Return the keys that set its behaviour, for its fingerprint. Those at their defaults are left out."""
        fields = type(self).model_fields
        keys = sorted(fields.keys() - {"kind", "connect"})
        return {key: getattr(self, key) for key in keys if getattr(self, key) != fields[key].default}

    @property
    def schedule_ends_s(self) -> float:
        """The time until which a run must last for all of its stimulus to be sent."""
        return 0.0

    def check_timing(self, rate_hz: float, duration_s: float) -> None:
        """Raises Problem if it could not act in such a run."""

    def design(self) -> Design:
        """May raise Problem."""
        raise NotImplementedError


class Foreign(Component):
    """Code that cannot declare its own signals, so the file does: names and SI units, in the code's own order."""

    reads: dict[Identifier, SiUnit] = {}
    writes: Annotated[dict[Identifier, SiUnit], Field(min_length=1)]
