"""The `fmu` world: a co-simulation FMU that is stepped inside the tick.

FMI 3's functions take FMI 2's arguments followed by some more, which FMI 2's functions ignore. One block therefore
serves both versions.
"""

import math
from functools import cache

from pydantic import Field, field_validator

from twinrig.config.document import suggest
from twinrig.config.fields import AnyQuantity, ExistingFile, Identifier
from twinrig.loop.block import VALUES_BYTES, Block, block, values_of
from twinrig.loop.jit.primitives import (
    address_of,
    call_c,
    float32_from_bits,
    float32_to_bits,
    float64_from_bits,
    float64_to_bits,
    floats_at,
    integers_at,
    stack_record,
)
from twinrig.loop.jit.structs import Array, Record, Struct
from twinrig.loop.layout import Clock, Values
from twinrig.models.foreign.fmu_description import describe
from twinrig.models.foreign.fmu_native import WARNING, Column, Encoding, FmuNative, Slot
from twinrig.sdk.component import BlockSpec, Foreign
from twinrig.util.errors import ConfigError

_BOOLEANS = {"false": 0, "true": 1}
_COLUMNS = len(Column)


class _Access(Struct):
    """The arguments of a getter or setter. A narrower number occupies the low bytes of its word."""

    reference: int
    bits: int


class _StepResult(Struct):
    """The output arguments of fmi3DoStep."""

    event: int
    terminate: int
    early: int
    reached_s: float


def _columns(memory: Values, index: int) -> Array[float]:
    """Return the row of the variable table for one input or output. Index it with `Column`."""
    return floats_at(address_of(memory) + VALUES_BYTES + 8 * (Slot.VARIABLES + index * _COLUMNS))


def _require(memory: Values, succeeded: bool) -> None:
    """Mark the FMU as failed and abort the run, unless `succeeded`."""
    if not succeeded:
        integers_at(int(values_of(memory)[Slot.FAILED]))[0] = 1
        raise RuntimeError


def _access(memory: Values, variable: Array[float], bits: int) -> int:
    """Call the variable's getter or setter, and return the value's bits."""
    access, instance = stack_record(_Access), int(values_of(memory)[Slot.INSTANCE])
    access.reference, access.bits = int(variable[Column.REFERENCE]), bits
    status = call_c(int(variable[Column.FUNCTION]), instance, address_of(access), 1, address_of(access) + 8, 1)
    _require(memory, status <= WARNING)
    return int(access.bits)


def _set(memory: Values, index: int, signal: float) -> None:
    variable = _columns(memory, index)
    value = (signal - variable[Column.OFFSET]) / variable[Column.FACTOR]
    if variable[Column.ENCODING] == Encoding.FLOAT:
        bits = float64_to_bits(value) if variable[Column.BYTES] == 8 else float32_to_bits(value)
    else:
        _require(memory, math.isfinite(value))
        bits = int(value != 0) if variable[Column.ENCODING] == Encoding.BOOLEAN else round(value)
    _access(memory, variable, bits)


def _get(memory: Values, index: int) -> float:
    variable = _columns(memory, index)
    bits = _access(memory, variable, 0)
    if variable[Column.ENCODING] == Encoding.FLOAT:
        value = float64_from_bits(bits) if variable[Column.BYTES] == 8 else float32_from_bits(bits)
    elif variable[Column.ENCODING] == Encoding.SIGNED:
        unused = 64 - 8 * int(variable[Column.BYTES])
        value = float(bits << unused >> unused)
    else:
        value = float(bits)
    return float(value * variable[Column.FACTOR] + variable[Column.OFFSET])


def _advance(memory: Values, from_s: float, dt_s: float) -> None:
    slots, result = values_of(memory), stack_record(_StepResult)
    base = address_of(result)
    status = call_c(
        int(slots[Slot.DO_STEP]), int(slots[Slot.INSTANCE]), from_s, dt_s, 1, base, base + 8, base + 16, base + 24
    )
    _require(memory, status <= WARNING and not result.terminate)


@cache
def _fmu_block(reads: tuple[str, ...], writes: tuple[str, ...]) -> Block:
    input_count, output_count = len(reads), len(writes)

    @block(reads=reads, writes=writes)
    def step_fmu(inputs: Record, outputs: Record, _p: Record, _s: Record, clock: Clock, memory: Values) -> None:
        # Catching up on missed ticks would step it again after a failure, which FMI forbids.
        _require(memory, not integers_at(int(values_of(memory)[Slot.FAILED]))[0])
        if clock.tick > 0:
            for index in range(input_count):
                _set(memory, index, floats_at(address_of(inputs))[index])
            _advance(memory, (clock.tick - 1) * clock.dt_s, clock.dt_s)
        for index in range(output_count):
            floats_at(address_of(outputs))[index] = _get(memory, input_count + index)

    return step_fmu


class FmuWorld(Foreign):
    """An FMI 2 or FMI 3 co-simulation FMU, stepped inside the tick."""

    file: ExistingFile = Field(description="The FMU's file, which must have a Linux binary.")
    parameters: dict[str, AnyQuantity] = Field(default={}, description="Start values, by the FMU's variable names.")
    variables: dict[Identifier, str] = Field(
        default={}, description="The FMU's names for inputs and outputs, where they differ."
    )

    @field_validator("parameters", mode="before")
    @classmethod
    def _booleans_as_numbers(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {name: _BOOLEANS.get(str(value).lower(), value) for name, value in given.items()}

    def block_spec(self) -> BlockSpec:
        fields = {**self.reads, **self.writes}
        for field in self.variables:
            if field not in fields:
                raise ConfigError(f"is not among `reads` and `writes`. {suggest(field, fields)}", "variables", field)
        model, names = describe(self.file), {field: field for field in fields} | self.variables
        native = FmuNative(
            self.file,
            model.version,
            model.token,
            model.binary,
            [model.input(names[field], unit, "reads", field) for field, unit in self.reads.items()],
            [model.output(names[field], unit, "writes", field) for field, unit in self.writes.items()],
            [model.start(name, q.value, q.dimension, "parameters", name) for name, q in self.parameters.items()],
        )
        step = _fmu_block(tuple(self.reads), tuple(self.writes))
        return BlockSpec(step, {}, self.reads, self.writes, self.connect, native=native, files=[self.file])
