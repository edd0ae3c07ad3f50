"""Blocks: the functions that the tick runs. Each is written for one episode, and its entry loops over a batch."""

import ast
import difflib
import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any, overload

import numpy as np

from twinrig.loop import layout
from twinrig.loop.arrays import port_of, sizes_of
from twinrig.loop.jit import cache_key, primitives
from twinrig.loop.jit.loader import CompileError
from twinrig.loop.jit.primitives import address_of, floats_at
from twinrig.loop.jit.structs import Array, Struct, first_values_of, is_struct, names_of
from twinrig.loop.layout import Clock, Values

BlockFunction = Callable[..., None]
VALUES_BYTES = Values.dtype.itemsize
_GROUPS = ("reads", "writes", "parameters", "state")

_ENTRY_SOURCE = """
def entry(base, step_address):
    header = record_at(base, Header)
    step = record_at(step_address, Step)
    table = floats_at(base + header.table)
    # Copied to the stack, where no store to the table can alias them. Otherwise they are reloaded for each lane.
    kept_rows, run_rows, run = stack_record(ROWS), stack_record(RUN_ROWS), stack_record(RUN)
    copy_bytes(address_of(kept_rows), base + step.rows, {row_bytes})
    rows = integers_at(address_of(kept_rows))
    inputs, outputs = stack_record(INPUTS), stack_record(OUTPUTS)
    parameters, state, clock = stack_record(PARAMETERS), stack_record(STATE), stack_record(Clock)
    lanes = header.lanes
    run_rows.gate, run_rows.episode = step.gate, Row.EPISODE * lanes
    run_rows.time_s, run_rows.dt_s = Row.POLICY_TIME * lanes, Row.POLICY_DT * lanes
    run_rows.first = Row.POLICY_FIRST * lanes
    clock.time_s = clock.true_time_s = header.run_tick * header.period_ns / 1e9
    clock.dt_s = header.period_ns / (1e9 * max(header.substeps, 1))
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
    """A function `(inputs, outputs, parameters, state, clock, *memories)`, and the fields of its arguments.

    The first four arguments are records of floats that are stored in the signal table. Outputs and state keep their
    values from tick to tick. Memories are structs that are stored elsewhere, such as frame queues. A block with
    `own_clock` reads the policy's clock, which faults can change, and is reset when the policy restarts.
    """

    function: BlockFunction
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    state: Mapping[str, float] = field(default_factory=dict)
    memories: tuple[type[Struct], ...] = ()
    own_clock: bool = False

    @property
    def name(self) -> str:
        return f"{self.function.__module__.removeprefix('twinrig.')}.{self.function.__name__}"

    @property
    def records(self) -> dict[str, np.dtype[np.void]]:
        groups = {"INPUTS": self.reads, "OUTPUTS": self.writes, "PARAMETERS": self.parameters, "STATE": self.state}
        return {
            group: np.dtype([(port, "f8", (size,) if size else ()) for port, size in sizes_of(names).items()])
            for group, names in groups.items()
        }

    @cached_property
    def entry(self) -> Callable[[int, int], int]:
        """The generated function that the tick calls. It copies the records in, runs the block, and copies them out."""
        scope: dict[str, Any] = {**vars(primitives), **vars(layout), "__name__": __name__, "function": self.function}
        count = len(self.reads) + len(self.writes) + len(self.parameters) + len(self.state)
        scope |= self.records | {"ROWS": np.dtype([(f"row_{n}", "i8") for n in range(count)])}
        scope |= {
            name: np.dtype([(field, kind) for field in _RUN]) for name, kind in (("RUN", "f8"), ("RUN_ROWS", "i8"))
        }
        scope |= {f"MEMORY_{index}": memory for index, memory in enumerate(self.memories)}
        scope["INITIAL_STATE"] = tuple(map(float, self.state.values()))
        restart = [
            f"floats_at(address_of(state))[{index}] = INITIAL_STATE[{index}]" for index in range(len(self.state))
        ]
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
        entry: Callable[[int, int], int] = scope["entry"]
        return entry

    def _syntax_nodes(self) -> tuple[list[ast.AST], int]:
        lines, first_line = inspect.getsourcelines(self.function)
        return list(ast.walk(ast.parse(textwrap.dedent("".join(lines))))), first_line

    @cached_property
    def unused_reads(self) -> tuple[str, ...]:
        """The inputs that the function never names. There are none if it passes its whole record to a helper."""
        nodes, record = self._syntax_nodes()[0], self.function.__code__.co_varnames[:1]
        uses = {node for node in nodes if isinstance(node, ast.Name) and node.id in record}
        named = [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.value in uses]
        return tuple(name for name in self.reads if port_of(name) not in named) if len(named) == len(uses) else ()

    def check_fields(self) -> None:
        """Raise CompileError for a misspelt or read-only field, with its line. numba would raise a bare KeyError."""
        code = self.function.__code__
        if code.co_argcount != 5 + len(self.memories):
            place = f"{code.co_filename}:{code.co_firstlineno}"
            raise CompileError(f"{place}: a block takes (inputs, outputs, parameters, state, clock)")
        groups = (self.reads, self.writes, self.parameters, tuple(self.state), names_of(Clock))
        fields = dict(zip(code.co_varnames, map(sizes_of, groups), strict=False))
        read_only = (code.co_varnames[0], code.co_varnames[2], code.co_varnames[4])
        nodes, first_line = self._syntax_nodes()
        assigned = assigned_fields(nodes)
        for node in nodes:
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in fields:
                place = f"{code.co_filename}:{first_line + node.lineno - 1}: {node.value.id}.{node.attr}"
                known = fields[node.value.id]
                if node.attr not in known:
                    close = difflib.get_close_matches(node.attr, known, 1)
                    fix = f"Did you mean {close[0]}?" if close else f"Declared: {', '.join(known) or 'nothing'}."
                    raise CompileError(f"{place} is not declared. {fix}")
                if isinstance(node.ctx, ast.Store) and known[node.attr]:
                    raise CompileError(f"{place} is an array. Assign its elements, as in {node.attr}[0] = ...")
                if node in assigned and node.value.id in read_only:
                    raise CompileError(f"{place} cannot be assigned. Keep values that change in the state.")


def assigned_fields(nodes: Iterable[ast.AST]) -> list[ast.Attribute]:
    """Return the fields that these syntax nodes assign, either whole or by element."""
    stores = (node for node in nodes if isinstance(node, ast.Attribute | ast.Subscript) and type(node.ctx) is ast.Store)
    targets = (node.value if isinstance(node, ast.Subscript) else node for node in stores)
    return [target for target in targets if isinstance(target, ast.Attribute)]


@overload
def block(function: BlockFunction, /) -> Block: ...
@overload
def block(
    *,
    reads: Iterable[str] | None = None,
    writes: Iterable[str] | None = None,
    parameters: Iterable[str] | None = None,
    state: Iterable[str] | Mapping[str, float] | None = None,
    memories: Sequence[type[Struct]] | None = None,
    own_clock: bool = False,
) -> Callable[[BlockFunction], Block]: ...
def block(function: BlockFunction | None = None, /, **given: Any) -> Block | Callable[[BlockFunction], Block]:
    """Declare a block. Its fields are those of the `Record` classes that annotate the function's arguments.

    Use a keyword instead of a class where the fields are known only at run time. `state` then lists names that start
    at 0, or maps names to their initial values.
    """
    if function is None:
        return lambda function: _declare(function, **given)
    return _declare(function)


def _declare(
    function: BlockFunction,
    memories: Sequence[type[Struct]] | None = None,
    own_clock: bool = False,
    **groups: Iterable[str] | Mapping[str, float] | None,
) -> Block:
    plain = cache_key.helper_of(function) or function
    code = plain.__code__
    hints: list[Any] = [plain.__annotations__.get(name) for name in code.co_varnames[: code.co_argcount]]
    fields: dict[str, dict[str, float]] = {}
    for group, hint in zip_longest(_GROUPS, hints[: len(_GROUPS)]):
        annotated, given = first_values_of(hint) if is_struct(hint) else {}, groups.get(group)
        if given is None:
            fields[group] = annotated
        else:
            fields[group] = dict(given) if isinstance(given, Mapping) else dict.fromkeys(given, 0.0)
        if missing := annotated.keys() - fields[group].keys():
            raise TypeError(f"{plain.__name__}: `{group}` lacks {', '.join(sorted(missing))}, which its class has")
    memories = hints[len(_GROUPS) + 1 :] if memories is None else memories
    reads, writes, parameters = (tuple(fields[group]) for group in _GROUPS[:3])
    return Block(plain, reads, writes, parameters, fields["state"], tuple(memories), own_clock)


def values_of(table: Values) -> Array[float]:
    """Return the floats of a table, of which there are `table.count`."""
    return floats_at(address_of(table) + VALUES_BYTES)


def clamp(value: float, low: float, high: float) -> float:
    """Limit a value to a range. NaN stays NaN, so that the limit checks detect it."""
    return low if value < low else high if value > high else value
