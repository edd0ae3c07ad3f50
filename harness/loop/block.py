"""The block interface. A block is written for one episode, with names; its entry runs it over every lane."""

import ast
import difflib
import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from twinrig.loop import layout
from twinrig.loop.jit import cache_key, primitives
from twinrig.loop.jit.loader import CompileError
from twinrig.loop.jit.primitives import Struct, address_of, floats_at

VALUES_BYTES = layout.VALUES.itemsize

_ENTRY_SOURCE = """
def entry(base, step_address):
    header = record_at(base, HEADER)
    step = record_at(step_address, STEP)
    table = floats_at(base + header.table)
    # Kept where no store to the table can change them, or they would be read again for each lane.
    kept_rows, run_rows, run = stack_record(ROWS), stack_record(RUN_ROWS), stack_record(RUN)
    copy_bytes(address_of(kept_rows), base + step.rows, {row_bytes})
    rows = integers_at(address_of(kept_rows))
    inputs, outputs = stack_record(INPUTS), stack_record(OUTPUTS)
    parameters, state, clock = stack_record(PARAMETERS), stack_record(STATE), stack_record(CLOCK)
    lanes = header.lanes
    run_rows.gate, run_rows.episode = step.gate, Row.EPISODE * lanes
    run_rows.time_s, run_rows.dt_s = Row.POLICY_TIME * lanes, Row.POLICY_DT * lanes
    run_rows.first = Row.POLICY_FIRST * lanes
    clock.time_s = clock.true_time_s = header.run_tick * header.period_ns / 1e9
    clock.dt_s = header.period_ns / 1e9
    clock.now_s = header.now_ns / 1e9
    clock.now_ns = header.now_ns
    clock.tick = header.run_tick
    clock.phase = header.phase
    clock.first = header.run_tick == 0
    for lane in range(lanes):
        gather(run, table, integers_at(address_of(run_rows)), 0, lane)
        clock.episode = int(run.episode)
        gather(inputs, table, rows, 0, lane)
        gather(outputs, table, rows, {outputs}, lane)
        gather(parameters, table, rows, {parameters}, lane)
        gather(state, table, rows, {state}, lane)
        if run.gate != 0.0:
{own_clock}
            function(inputs, outputs, parameters, state, clock{memories})
        scatter(outputs, table, rows, {outputs}, lane)
        scatter(state, table, rows, {state}, lane)
        next_lane()
    return 0
"""
_RUN = ("gate", "episode", "time_s", "dt_s", "first")
_OWN_CLOCK = """
            clock.time_s, clock.dt_s, clock.first = run.time_s, run.dt_s, run.first != 0.0
            if clock.first and clock.tick > 0:
                {restart}
"""
_MEMORY = ", record_at(base + step.memory[{0}] + lane * step.stride[{0}], MEMORY_{0})"


@dataclass(frozen=True, eq=False)
class Block:
    """`function(inputs, outputs, parameters, state, clock, *memories)`.

    The first four are records of floats that live in the signal table. Outputs and state keep their values from
    tick to tick. Memories are records that live elsewhere, such as frame queues.
    """

    function: Callable[..., None]
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    state: Mapping[str, float] = field(default_factory=dict)
    memories: tuple[np.dtype[Any], ...] = ()
    own_clock: bool = False

    @property
    def name(self) -> str:
        return f"{self.function.__module__.removeprefix('twinrig.')}.{self.function.__name__}"

    @property
    def records(self) -> dict[str, np.dtype[Any]]:
        groups = {"INPUTS": self.reads, "OUTPUTS": self.writes, "PARAMETERS": self.parameters, "STATE": self.state}
        return {group: np.dtype([(name, "f8") for name in names]) for group, names in groups.items()}

    @cached_property
    def entry(self) -> Any:
        scope: dict[str, Any] = {**vars(primitives), **vars(layout), "__name__": __name__, "function": self.function}
        count = len(self.reads) + len(self.writes) + len(self.parameters) + len(self.state)
        scope |= self.records | {"ROWS": np.dtype([(f"row_{n}", "i8") for n in range(count)])}
        scope |= {
            name: np.dtype([(field, kind) for field in _RUN]) for name, kind in (("RUN", "f8"), ("RUN_ROWS", "i8"))
        }
        scope |= {f"MEMORY_{index}": dtype for index, dtype in enumerate(self.memories)}
        scope["FIRST_STATE"] = tuple(map(float, self.state.values()))
        restart = [f"floats_at(address_of(state))[{index}] = FIRST_STATE[{index}]" for index in range(len(self.state))]
        restart += [f"floats_at(address_of(outputs))[{index}] = 0.0" for index in range(len(self.writes))]
        source = _ENTRY_SOURCE.format(
            row_bytes=8 * count,
            own_clock=_OWN_CLOCK.format(restart="; ".join(restart) or "pass") if self.own_clock else "",
            outputs=len(self.reads),
            parameters=len(self.reads) + len(self.writes),
            state=len(self.reads) + len(self.writes) + len(self.parameters),
            memories="".join(_MEMORY.format(index) for index in range(len(self.memories))),
        )
        exec(compile(source, "<block entry>", "exec"), scope)
        return scope["entry"]

    def check_fields(self) -> None:
        """Name a misspelt field and its line, which numba reports as a bare KeyError."""
        code = self.function.__code__
        if code.co_argcount != 5 + len(self.memories):
            place = f"{code.co_filename}:{code.co_firstlineno}"
            raise CompileError(f"{place}: a block takes (inputs, outputs, parameters, state, clock)")
        groups = (self.reads, self.writes, self.parameters, tuple(self.state), layout.CLOCK.names or ())
        fields = dict(zip(code.co_varnames, groups, strict=False))
        read_only = (code.co_varnames[0], code.co_varnames[2], code.co_varnames[4])
        lines, first_line = inspect.getsourcelines(self.function)
        for node in ast.walk(ast.parse(textwrap.dedent("".join(lines)))):
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in fields:
                place = f"{code.co_filename}:{first_line + node.lineno - 1}: {node.value.id}.{node.attr}"
                known = fields[node.value.id]
                if node.attr not in known:
                    close = difflib.get_close_matches(node.attr, known, 1)
                    fix = f"Did you mean {close[0]}?" if close else f"Declared: {', '.join(known) or 'nothing'}."
                    raise CompileError(f"{place} is not declared. {fix}")
                if isinstance(node.ctx, ast.Store) and node.value.id in read_only:
                    raise CompileError(f"{place} cannot be assigned. Keep what changes in the state.")


def block(
    *,
    reads: Iterable[str] = (),
    writes: Iterable[str] = (),
    parameters: Iterable[str] = (),
    state: Iterable[str] | Mapping[str, float] = (),
    memories: Sequence[np.dtype[Any]] = (),
    own_clock: bool = False,
) -> Callable[[Callable[..., None]], Block]:
    """Declare a block. `state` lists names that start at 0, or maps names to their first values."""
    first_values = dict(state) if isinstance(state, Mapping) else dict.fromkeys(state, 0.0)

    def declare(function: Callable[..., None]) -> Block:
        plain = cache_key.helper_of(function) or function
        return Block(plain, tuple(reads), tuple(writes), tuple(parameters), first_values, tuple(memories), own_clock)

    return declare


def values_of(memory: Struct) -> Any:
    """The floats of a `VALUES` memory, of which there are `memory.count`."""
    return floats_at(address_of(memory) + VALUES_BYTES)


def clamp(value: float, low: float, high: float) -> float:
    """NaN stays NaN, so that it is noticed."""
    return low if value < low else high if value > high else value
