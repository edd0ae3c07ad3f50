"""The `c` policy: a shared library that is called inside the tick."""

from functools import cache

from pydantic import Field

from twinrig.config.fields import AnyQuantity, ExistingFile, Identifier
from twinrig.loop.block import Block, block, values_of
from twinrig.loop.jit.primitives import address_of, call_c, integers_at, stack_record
from twinrig.loop.jit.structs import Record, Struct
from twinrig.loop.layout import Clock, Values
from twinrig.loop.natives import NativeError
from twinrig.models.foreign.c_native import CNative, Slot
from twinrig.sdk.component import BlockSpec, Foreign
from twinrig.util.errors import ConfigError


class _CClock(Struct):
    """`twinrig_clock` in twinrig_policy.h."""

    time_s: float
    dt_s: float


@cache
def _c_block(reads: tuple[str, ...], writes: tuple[str, ...], parameters: tuple[str, ...]) -> Block:
    @block(reads=reads, writes=writes, parameters=parameters, own_clock=True)
    def step_c(inputs: Record, outputs: Record, values: Record, _s: Record, clock: Clock, memory: Values) -> None:
        slots = values_of(memory)
        state = int(slots[Slot.STATE])
        if clock.first:
            for word in range(int(slots[Slot.STATE_WORDS])):
                integers_at(state)[word] = 0
            if call_c(int(slots[Slot.INIT]), state, address_of(values)):
                raise RuntimeError
        c_clock = stack_record(_CClock)
        c_clock.time_s, c_clock.dt_s = clock.time_s, clock.dt_s
        step = int(slots[Slot.STEP])
        if call_c(step, state, address_of(values), address_of(inputs), address_of(outputs), address_of(c_clock)):
            raise RuntimeError

    return step_c


class CPolicy(Foreign):
    """A shared library that was built against twinrig_policy.h, stepped inside the tick."""

    library: ExistingFile = Field(description="The shared library's file.")
    parameters: dict[Identifier, AnyQuantity] = Field(
        default={}, description="Named quantities, which the library receives in SI and in this order."
    )

    def block_spec(self) -> BlockSpec:
        try:
            self._native().load()  # only as a check: the process that runs the tick loads its own copy
        except (NativeError, OSError) as error:
            raise ConfigError(f"cannot be used: {error}.", "library") from error
        step = _c_block(tuple(self.inputs), tuple(self.outputs), tuple(self.parameters))
        numbers = {name: quantity.value for name, quantity in self.parameters.items()}
        return BlockSpec(
            step, numbers, self.inputs, self.outputs, self.connect, native=self._native(), files=[self.library]
        )

    def _native(self) -> CNative:
        return CNative(self.library, len(self.inputs), len(self.outputs), len(self.parameters))
