"""The wiring of the blocks that a `BusDriver` runs once for its link."""

from collections.abc import Callable, Sequence

from twinrig.loop.block import Block
from twinrig.loop.instance import Memory
from twinrig.loop.io.frames import Queue
from twinrig.loop.io.stream import Port
from twinrig.loop.program import Program
from twinrig.schema.rig import Rig
from twinrig.schema.rig_validation import set_up_bus
from twinrig.sdk.bus import BusDriver


class _Owner:
    """One driver's share of a link, with the memories that its blocks have in common."""

    def __init__(self, program: Program, rig: Rig, driver: BusDriver, port: Memory | None, capacity: int) -> None:
        self._program, self.driver, self._port, self._capacity = program, driver, port, capacity
        self._setup = set_up_bus(rig.links, rig.axes, driver)
        self._tables = [program.values(table) for table in self._setup.tables]
        self._queues: list[Memory] = []

    def add(self, label: str, block: Block, frames: Memory) -> None:
        kinds = block.memories[1:]
        if Port in kinds and not self._port:  # a served drive is not on a wire
            return
        self._queues += [self._program.queue(self._capacity) for _ in range(len(self._queues), kinds.count(Queue))]
        queues, tables = iter(self._queues), iter(self._tables)
        further = [self._port if kind is Port else next(queues if kind is Queue else tables) for kind in kinds]
        self._program.add(label, block, "", f"{label}.", self._setup.constants, [frames, *filter(None, further)])


class BusWiring:
    """A builder of the steps of every `BusDriver` among the given axes, which share one end of one link."""

    def __init__(
        self, program: Program, rig: Rig, axes: Sequence[str], label: str, port: Memory | None, capacity: int
    ) -> None:
        drivers = {axis.driver: axis for name in axes if isinstance(axis := rig.axes[name], BusDriver)}
        self._label, self._owners = label, [_Owner(program, rig, one, port, capacity) for one in drivers.values()]

    def combine(self, frames: Memory) -> None:
        self._add("combine", lambda driver: driver.combine(), frames)

    def write(self, frames: Memory) -> None:
        self._add("write", lambda driver: driver.write(), frames)

    def read(self, frames: Memory) -> None:
        self._add("read", lambda driver: driver.read(), frames)

    def combine_replies(self, frames: Memory) -> None:
        self._add("combine_replies", lambda driver: driver.combine_replies(), frames)

    def _add(self, step: str, block_of: Callable[[BusDriver], Block | None], frames: Memory) -> None:
        for owner in self._owners:
            if block := block_of(owner.driver):
                owner.add(f"{self._label}:{owner.driver.driver}.{step}", block, frames)
