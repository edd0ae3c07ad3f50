"""The exchange with a plant that runs in the emulators' process: its signals one way, the run's start the other.

That process maps the engine's memory. It reads the phase there, and writes into a mailbox that starts with a sequence
number, which is odd during a write.
"""

from dataclasses import dataclass
from functools import cache

from twinrig.graph.plant import coupling
from twinrig.graph.plant.wiring import PlantRows, PlantWiring, monitor_plant
from twinrig.loop.arrays import elements
from twinrig.loop.block import VALUES_BYTES, Block, block, values_of
from twinrig.loop.instance import Memory
from twinrig.loop.jit.primitives import address_of, fence, floats_at, record_at
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Header, Values
from twinrig.loop.natives import SharedMemory
from twinrig.loop.program import Program
from twinrig.schema.rig import Rig


@dataclass(frozen=True)
class PlantMailbox:
    """Where the emulators' process finds the engine's mailbox."""

    memory: SharedMemory
    offset: int


class _Offset(Record):
    offset: float


@block
def release_with_engine(_i: Record, plant: coupling.Release, _p: Record, _s: Record, _c: Clock, engine: Values) -> None:
    plant.released = record_at(int(values_of(engine)[0]), Header).start_tick >= 0


class _Driven(Record):
    is_driven: float


@block
def release_when_driven(actuators: _Driven, plant: coupling.Release, _p: Record, _s: Record, _c: Clock) -> None:
    plant.released = actuators.is_driven


@cache
def _blocks(count: int) -> tuple[Block, Block]:
    @block(reads=elements("value", count))
    def send_plant(inputs: Record, _o: Record, mailbox: _Offset, _s: Record, _c: Clock, engine: Values) -> None:
        values = floats_at(int(values_of(engine)[0] + mailbox.offset) + VALUES_BYTES)
        values[0] += 1
        fence()
        for index in range(count):
            values[1 + index] = floats_at(address_of(inputs))[index]
        fence()
        values[0] += 1

    @block(writes=elements("value", count))
    def receive_plant(
        _i: Record, outputs: Record, _p: Record, _s: Record, _c: Clock, mailbox: Values, copy: Values
    ) -> None:
        """Take the latest values, unless they are being written. The tick never waits, so it then keeps the last."""
        values, sequence = values_of(mailbox), values_of(mailbox)[0]
        fence()
        for index in range(count):
            values_of(copy)[index] = values[1 + index]
        fence()
        for index in range(count if sequence > 0 and sequence % 2 == 0 and sequence == values[0] else 0):
            floats_at(address_of(outputs))[index] = values_of(copy)[index]

    return send_plant, receive_plant


def _exchanged(rows: PlantRows) -> dict[str, str]:
    names = [rows.failure, *rows.signals]
    return dict(zip(elements("value", len(names)), names, strict=True))


def declare_signals(program: Program, rows: PlantRows) -> None:
    """Declare the plant's signals as missing, until something writes them."""
    for name, unit in rows.signals.items():
        program.signal(name, unit, float("nan"))


def wire_receiver(program: Program, rig: Rig) -> Memory:
    """Add the engine's step, and return its mailbox."""
    rows = PlantRows(rig)
    declare_signals(program, rows)
    wiring = _exchanged(rows)
    memories = [program.values([0.0] * (1 + len(wiring)), per_lane=True) for _ in range(2)]
    program.add(rows.label("receive"), _blocks(len(wiring))[1], "", wiring, memories=memories)
    monitor_plant(program, rows)
    return memories[0]


def wire_sender(program: Program, plant: PlantWiring, mailbox: PlantMailbox | None, rows: PlantRows) -> None:
    """Add the emulators' steps around the plant's. With no engine, the plant is held until a drive makes torque."""
    if not mailbox:
        program.add(rows.label("release"), release_when_driven, rows.prefix, rows.prefix)
        return
    engine, wiring = [program.native(mailbox.memory)], _exchanged(rows)
    program.add(rows.label("release"), release_with_engine, "", rows.prefix, memories=engine)
    send, place = _blocks(len(wiring))[0], {"offset": mailbox.offset}
    plant.then(lambda: program.add(rows.label("send"), send, wiring, "", place, engine))
