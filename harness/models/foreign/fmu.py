"""The `fmu` world: a co-simulation FMU that is stepped inside the tick.

FMI 3's functions take FMI 2's arguments followed by some more, which FMI 2's functions ignore. One block therefore
serves both versions.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field

from twinrig.config.document import suggest
from twinrig.config.fields import AnyQuantity, ExistingFile
from twinrig.config.units import Quantity
from twinrig.loop.arrays import port_of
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


class _Progress(Record):
    steps: float


@cache
def _fmu_block(reads: tuple[str, ...], writes: tuple[str, ...], steps_at_once: bool) -> Block:
    """A world first gives its initial outputs. A plant is called only when it is to move, so it `steps_at_once`."""
    input_count, output_count = len(reads), len(writes)

    @block(reads=reads, writes=writes)
    def step_fmu(inputs: Record, outputs: Record, _p: Record, state: _Progress, clock: Clock, memory: Values) -> None:
        # Catching up on missed ticks would step it again after a failure, which FMI forbids.
        _require(memory, not integers_at(int(values_of(memory)[Slot.FAILED]))[0])
        if steps_at_once or clock.tick > 0:
            for index in range(input_count):
                _set(memory, index, floats_at(address_of(inputs))[index])
            _advance(memory, state.steps * clock.dt_s, clock.dt_s)
            state.steps += 1
        for index in range(output_count):
            floats_at(address_of(outputs))[index] = _get(memory, input_count + index)

    return step_fmu


def _booleans_as_numbers(given: object) -> object:
    if not isinstance(given, dict):
        return given
    return {name: _BOOLEANS.get(str(value).lower(), value) for name, value in given.items()}


StartValues = Annotated[dict[str, AnyQuantity], BeforeValidator(_booleans_as_numbers)]


class Mapped(NamedTuple):
    """An input or an output, and the FMU's variable behind it."""

    variable: str
    unit: str
    key: tuple[str, ...]  # that an error names


def fmu_spec(
    file: Path,
    starts: Mapping[str, Quantity],
    reads: Mapping[str, Mapped],
    writes: Mapping[str, Mapped],
    is_plant: bool,
) -> BlockSpec:
    """Return the block that steps an FMU. Raises ConfigError."""
    model = describe(file)
    native = FmuNative(
        file,
        model.version,
        model.token,
        model.binary,
        [model.input(one.variable, one.unit, *one.key) for one in reads.values()],
        [model.output(one.variable, one.unit, *one.key) for one in writes.values()],
        [model.start(name, start.value, start.dimension, "parameters", name) for name, start in starts.items()],
    )
    inputs, outputs = ({field: one.unit for field, one in side.items()} for side in (reads, writes))
    step = _fmu_block(tuple(reads), tuple(writes), is_plant)
    return BlockSpec(step, {}, inputs, outputs, {}, native=native, files=[file])


class FmuWorld(Foreign):
    """An FMI 2 or FMI 3 co-simulation FMU, stepped inside the tick."""

    file: ExistingFile = Field(description="The FMU's file, which must have a Linux binary.")
    parameters: StartValues = Field(default={}, description="Start values, by the FMU's variable names.")
    variables: dict[str, str] = Field(
        default={}, description="The FMU's names for inputs and outputs, where they differ."
    )

    def block_spec(self) -> BlockSpec:
        fields = {**self.inputs, **self.outputs}
        for field in self.variables:
            if field not in fields:
                raise ConfigError(f"is not among `reads` and `writes`. {suggest(field, fields)}", "variables", field)
        reads, writes = (
            {
                field: Mapped(self.variables.get(field, field), unit, (key, port_of(field)))
                for field, unit in side.items()
            }
            for key, side in (("reads", self.inputs), ("writes", self.outputs))
        )
        return replace(fmu_spec(self.file, self.parameters, reads, writes, is_plant=False), connect=self.connect)
