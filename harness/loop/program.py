"""The builder that wires blocks to rows and memories, and lays them out as an `Instance`."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from twinrig.loop.block import Block
from twinrig.loop.instance import TICK, CompiledProgram, Instance, Memory
from twinrig.loop.io.frames import Frame, HostRequest, Queue
from twinrig.loop.jit import cache, interpreter
from twinrig.loop.jit.structs import Struct
from twinrig.loop.layout import (
    EVERY_PHASE,
    MAX_MEMORIES,
    TIMING_COLUMNS,
    Header,
    Phase,
    RingHeader,
    Row,
    Sample,
    Step,
    Values,
)
from twinrig.loop.natives import Native
from twinrig.loop.tick import FOREVER, run_ticks

# A map from a block's fields to rows, or a prefix that is put before each field's name.
Wiring = Mapping[str, str] | str

RUN_ROWS = {row: f"run:{row.name.lower()}" for row in Row} | {Row.POLICY_TIME: "policy.time", Row.DONE: "world.done"}
TRIP_WIRING = {row.name.lower(): RUN_ROWS[row] for row in (Row.TRIP, Row.TRIP_SOURCE, Row.TRIP_VALUE)}
_ALIGNMENT = 64


def prefixed(prefix: str, fields: Iterable[str]) -> dict[str, str]:
    return {field: prefix + field for field in fields}


@dataclass(frozen=True)
class ProgramStep:
    label: str
    block: Block | None
    rows: list[int]
    memories: Sequence[Memory]
    phases: int
    catches_up: bool = False
    gate: int = Row.ACTIVE
    cycle: str = ""  # the label of the first step of its cycle, if it is in one
    substeps: int = 1


class Program:
    """A list of steps under construction, with its signal table and memories.

    A row is created when it is first named. Public signals have dotted names, and a colon marks a private row.
    """

    def __init__(self, period_ns: int, lanes: int = 1) -> None:
        self.period_ns, self.lanes = period_ns, lanes
        self.signals: dict[str, str] = {}  # the recorded rows, and their units
        self._rows = {name: int(row) for row, name in RUN_ROWS.items()}
        self._initial_values: dict[str, ArrayLike] = dict.fromkeys(self._rows, 0.0)
        self._initial_values |= {RUN_ROWS[Row.ACTIVE]: 1.0, RUN_ROWS[Row.EPISODE]: np.arange(lanes)}
        self._steps: list[ProgramStep] = []
        self._labels = set[str]()
        self._contents: list[tuple[int, bytes]] = []
        self._natives: list[tuple[int, Native]] = []
        self._size = 0
        self._reserve(Header.dtype.itemsize)
        self._queues: list[Memory] = []
        self.sampled_signals: list[str] = []  # signals that can have several samples in one tick
        # Placeholders, which `build` replaces with the real ring buffers.
        self.frame_log, self.sample_log = (self.memory(RingHeader, per_lane=False) for _ in range(2))

    def row(self, name: str) -> int:
        return self._rows.setdefault(name, len(self._rows))

    def set(self, name: str, value: ArrayLike) -> str:
        """Set a row's initial value, either one for all lanes or one for each. Return the row's name."""
        self.row(name)
        self._initial_values[name] = value
        return name

    def default(self, name: str, value: float) -> str:
        """Set a row's initial value unless it has one. Use this for a row that another step may or may not write."""
        self.row(name)
        self._initial_values.setdefault(name, value)
        return name

    def signal(self, name: str, unit: str, value: float = 0.0) -> str:
        """Declare a row that is recorded in every tick."""
        self.signals[name] = unit
        return self.set(name, value)

    def memory(
        self, struct: type[Struct], extra_bytes: int = 0, *, per_lane: bool = True, **fields: ArrayLike
    ) -> Memory:
        """Allocate a struct, with `extra_bytes` after it. `fields` are its initial values."""
        stride = -(-(struct.dtype.itemsize + extra_bytes) // _ALIGNMENT) * _ALIGNMENT
        copies = self.lanes if per_lane else 1
        offset = self._reserve(stride * copies)
        header = np.zeros((), struct.dtype)
        for name, value in fields.items():
            header[name] = value
        self._contents += [(offset + lane * stride, header.tobytes()) for lane in range(copies)]
        return Memory(offset, stride if per_lane else 0)

    def queue(self, capacity: int) -> Memory:
        self._queues.append(self.memory(Queue, (capacity + 1) * Frame.dtype.itemsize, capacity=capacity))
        return self._queues[-1]

    def values(self, values: ArrayLike, *, per_lane: bool = False) -> Memory:
        floats = np.asarray(values, np.float64).ravel()
        memory = self.memory(Values, floats.nbytes, per_lane=per_lane, count=floats.size)
        for lane in range(self.lanes if per_lane else 1):
            self._contents.append((memory.offset + lane * memory.stride + Values.dtype.itemsize, floats.tobytes()))
        return memory

    def native(self, native: Native) -> Memory:
        """Allocate `Values` that the process that runs the tick fills in. It loads the native code for each lane."""
        memory = self.values([0.0] * native.count, per_lane=True)
        first = memory.offset + Values.dtype.itemsize
        self._natives += [(first + lane * memory.stride, native) for lane in range(self.lanes)]
        return memory

    @property
    def has_native_code(self) -> bool:
        return bool(self._natives)

    def add(
        self,
        label: str,
        block: Block,
        reads: Wiring = "",
        writes: Wiring = "",
        parameters: Mapping[str, float] | None = None,
        memories: Sequence[Memory] = (),
        *,
        phases: int = EVERY_PHASE,
        catches_up: bool = False,
        gate: str = RUN_ROWS[Row.ACTIVE],
        index: int | None = None,
    ) -> None:
        """Append a step, or insert it at `index`.

        Its parameters are the rows `label:name`, so any of them can be swept. The step runs in the given `phases`,
        where the row `gate` is not 0. With `catches_up`, it runs once more for each missed tick.
        """
        if len(memories) != len(block.memories) or label in self._labels:
            raise ValueError(f"step {label} is a duplicate, or has the wrong number of memories")
        if len(memories) > MAX_MEMORIES:
            raise ValueError(f"step {label} has more than {MAX_MEMORIES} memories")
        inputs, outputs = (
            [wiring + name if isinstance(wiring, str) else wiring[name] for name in names]
            for wiring, names in ((reads, block.reads), (writes, block.writes))
        )
        for name in outputs:
            self._initial_values.setdefault(name, 0.0)
        private_rows = [self.set(f"{label}:{name}", (parameters or {})[name]) for name in block.parameters]
        private_rows += [self.set(f"{label}:state.{name}", value) for name, value in block.state.items()]
        rows = [self.row(name) for name in (*inputs, *outputs, *private_rows)]
        step = ProgramStep(label, block, rows, memories, phases, catches_up, self.row(gate))
        self._labels.add(label)
        self._steps.insert(len(self._steps) if index is None else index, step)

    @contextmanager
    def cycle(self, substeps: int, phases: int = EVERY_PHASE) -> Iterator[None]:
        """Make the steps that are added meanwhile run in turn, `substeps` times for each tick, missed or not."""
        first = len(self._steps)
        yield
        shared = {"cycle": self._steps[first].label, "substeps": substeps, "phases": phases, "catches_up": True}
        self._steps[first:] = [replace(step, **shared) for step in self._steps[first:]]  # type: ignore[arg-type]

    def review(self) -> None:
        """Append a step that ends the running phase after a trip or a world's `done`, so that later steps see it."""
        if self.lanes > 1 and not self._steps:  # in a batch nothing happens between two ticks
            return
        self._steps.append(ProgramStep("review", None, [], (), Phase.SETUP | Phase.RUNNING))

    def drop_unread(self, prefix: str, required: Iterable[str]) -> None:
        """Remove the steps whose labels start with `prefix`, unless a row with that prefix is in use.

        A row is in use if another step is wired to it, or if it is listed in `required`.
        """
        others = [step for step in self._steps if not step.label.startswith(prefix)]
        used = {row for step in others for row in step.rows} | {self._rows.get(name) for name in required}
        if not any(row in used for name, row in self._rows.items() if name.startswith(prefix)):
            self._steps = others

    def keep_phases(self, phases: int) -> None:
        """Remove the steps that run in none of these phases, so that they need not be compiled."""
        self._steps = [step for step in self._steps if step.phases & phases]

    @property
    def steps(self) -> tuple[ProgramStep, ...]:
        """The steps so far, in the order in which they run."""
        return tuple(self._steps)

    @property
    def size(self) -> int:
        """The total size of the memories, in bytes."""
        return self._size

    def first_values(self) -> dict[str, float]:
        """Return each row's initial value in the first lane."""
        return {name: float(np.ravel(value)[0]) for name, value in self._initial_values.items()}

    def differs_from(self, other: "Program") -> bool:
        """Whether the initial contents of the two programs' memories differ."""
        return self._contents != other._contents

    @property
    def has_user_code(self) -> bool:
        """Whether the tick calls code from outside twinrig, which might never return."""
        modules = (step.block.function.__module__ for step in self._steps if step.block)
        return bool(self._natives) or any(not module.startswith("twinrig.") for module in modules)

    def entries(self) -> dict[str, Callable[[int, int], int]]:
        """Return the functions to compile, by name."""
        return {TICK: run_ticks, **{name: block.entry for block, name in self._entry_names().items()}}

    def build(
        self,
        *,
        ring_rows: int = 1,
        ring_frames: int = 1,
        ring_samples: int = 1,
        interpreted: bool = False,
        **settings: int,
    ) -> Instance:
        """Compile the program and lay it out in memory. `settings` are fields of `Header`.

        An `interpreted` instance needs no compiler, and runs only in this process.
        """
        if unwritten := set(self._rows) - set(self._initial_values):
            raise ValueError(f"nothing writes the rows {sorted(unwritten)}")
        code = {} if interpreted else cache.object_code(self.entries())
        row_bytes = 8 * (len(TIMING_COLUMNS) + len(self.signals))
        frames = self._ring(ring_frames, Frame.dtype.itemsize)
        samples = self._ring(ring_samples, Sample.dtype.itemsize)
        logs = {self.frame_log: frames, self.sample_log: samples}
        steps = np.zeros(len(self._steps), Step.dtype)
        for entry, step in zip(steps, self._steps, strict=True):
            entry["phases"], entry["catches_up"] = step.phases, step.catches_up
            entry["gate"], entry["rows"] = step.gate * self.lanes, self._store_rows(step.rows)
            if interpreted and step.block:
                entry["entry"] = interpreter.register(step.block.entry)
            for index, memory in enumerate(step.memories):
                entry["memory"][index] = logs.get(memory, memory.offset)
                entry["stride"][index] = memory.stride
        for cycle, members in itertools.groupby(range(len(steps)), lambda index: self._steps[index].cycle):
            if cycle:
                first, *others = members
                steps["span"][first], steps["substeps"][first] = 1 + len(others), self._steps[first].substeps
                steps["phases"][others] = 0
        table = np.empty((len(self._rows), self.lanes))
        for name, row in self._rows.items():
            table[row] = self._initial_values[name]
        header = np.zeros((), Header.dtype)
        fields = {
            "lanes": self.lanes,
            "period_ns": self.period_ns,
            "table": self._store(table.tobytes()),
            "steps": self._store(steps.tobytes()),
            "step_count": len(steps),
            "recorded": self._store_rows([self._rows[name] for name in self.signals]),
            "recorded_count": len(self.signals),
            "rows": self._ring(ring_rows, row_bytes),
            "frames": frames,
            "samples": samples,
            "requests": self._ring(256, HostRequest.dtype.itemsize),
            "phase": Phase.SETUP,
            "start_tick": -1,
            "current_step": -1,
            "duration_ticks": FOREVER,
            "sequencer_timeout_ticks": FOREVER,
        }
        for name, value in (fields | settings).items():
            header[name] = value
        names = self._entry_names()
        compiled = CompiledProgram(
            self._size,
            dict(self._rows),
            TIMING_COLUMNS | self.signals,
            [step.label for step in self._steps],
            [code.get(names[step.block]) if step.block else None for step in self._steps],
            code.get(TICK),
            copy.deepcopy(self._natives),
            list(self._queues),
        )
        return Instance.create(compiled, [(0, header.tobytes()), *self._contents])

    def _entry_names(self) -> dict[Block, str]:
        """Return a unique name for each block. If another block has its name, add the label of its first step."""
        names: dict[Block, str] = {}
        for step in self._steps:
            if step.block and step.block not in names:
                name = step.block.name
                names[step.block] = f"{name} ({step.label})" if name in names.values() else name
        return names

    def _ring(self, items: int, item_bytes: int) -> int:
        capacity = 1 << (items - 1).bit_length()
        return self.memory(
            RingHeader, capacity * item_bytes, per_lane=False, capacity=capacity, item_bytes=item_bytes
        ).offset

    def _store_rows(self, rows: list[int]) -> int:
        return self._store((np.array(rows, np.int64) * self.lanes).tobytes())

    def _store(self, content: bytes) -> int:
        offset = self._reserve(len(content))
        self._contents.append((offset, content))
        return offset

    def _reserve(self, size: int) -> int:
        offset = self._size
        self._size += -(-size // _ALIGNMENT) * _ALIGNMENT
        return offset
