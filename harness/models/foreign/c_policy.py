"""A policy in a shared library, which is stepped inside the tick."""

from functools import cache

import numpy as np

from twinrig.config.fields import AnyQuantity, ExistingFile, Identifier
from twinrig.loop.block import Block, block, values_of
from twinrig.loop.jit.primitives import Struct, address_of, call_c, integers_at, stack_record
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Values
from twinrig.loop.natives import NativeError
from twinrig.models.foreign.c_native import CNative, Slot
from twinrig.sdk.component import BlockSpec, Foreign
from twinrig.util.errors import ConfigError

_C_CLOCK = np.dtype([("time_s", "f8"), ("dt_s", "f8")])  # twinrig_clock


@cache
def _c_block(reads: tuple[str, ...], writes: tuple[str, ...], parameters: tuple[str, ...]) -> Block:
    @block(reads=reads, writes=writes, parameters=parameters, memories=[Values], own_clock=True)
    def step_c(inputs: Struct, outputs: Struct, own: Struct, _s: Record, clock: Clock, memory: Struct) -> None:
        slots = values_of(memory)
        state = int(slots[Slot.STATE])
        if clock.first:
            for word in range(int(slots[Slot.STATE_WORDS])):
                integers_at(state)[word] = 0
            if call_c(int(slots[Slot.INIT]), state, address_of(own)):
                raise RuntimeError
        shown = stack_record(_C_CLOCK)
        shown.time_s, shown.dt_s = clock.time_s, clock.dt_s
        step = int(slots[Slot.STEP])
        if call_c(step, state, address_of(own), address_of(inputs), address_of(outputs), address_of(shown)):
            raise RuntimeError

    return step_c


class CPolicy(Foreign):
    """A shared library that was built against twinrig_policy.h, stepped inside the tick."""

    library: ExistingFile
    parameters: dict[Identifier, AnyQuantity] = {}

    def design(self) -> BlockSpec:
        try:
            self._native().load()  # and dropped: the process that runs the tick loads a copy of its own
        except (NativeError, OSError) as error:
            raise ConfigError(f"cannot be used: {error}.", "library") from error
        step = _c_block(tuple(self.reads), tuple(self.writes), tuple(self.parameters))
        numbers = {name: quantity.value for name, quantity in self.parameters.items()}
        return BlockSpec(
            step, numbers, self.reads, self.writes, self.connect, native=self._native(), files=[self.library]
        )

    def _native(self) -> CNative:
        return CNative(self.library, len(self.reads), len(self.writes), len(self.parameters))
