"""Wires the rest of the bus: the messages of a scenario's `bus:`.

When a message of the rest of the bus is due, and what its signals hold.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from twinrig.config.document import suggest
from twinrig.config.units import dimension_of, show
from twinrig.graph.axis.wiring import BEFORE_STOP
from twinrig.graph.link.wiring import HostLink, link_load, link_name_of
from twinrig.loop.block import block
from twinrig.loop.instance import Memory
from twinrig.loop.io.frames import Flag, FrameClass, Message
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase
from twinrig.loop.program import Program
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario
from twinrig.sdk.fault import choose_bus_axis
from twinrig.sdk.link import MAX_LOAD, timed_wire, wire_share
from twinrig.sdk.restbus import MAX_MESSAGES, CyclicMessage, PlacedRestBus
from twinrig.util.errors import ConfigError


@block(reads=["open"], writes=["due"], parameters=["period_ns", "offset_ns", "first_tick"], state={"cycle": math.nan})
def pace_message(way: Struct, message: Struct, own: Struct, state: Struct, clock: Clock) -> None:
    """On a grid of the rig's time, so that the mean period is exact, and missed ticks bring no burst."""
    cycle = math.floor((clock.now_ns - own.offset_ns) / own.period_ns)
    is_running = clock.phase == Phase.RUNNING
    has_values = own.first_tick < 0 or (is_running and clock.tick >= own.first_tick)
    message.due = cycle > state.cycle and has_values and (way.open != 0.0 or is_running)
    state.cycle = cycle


@block(reads=["value"], writes=["value"], parameters=["initial", "first_tick"])
def begin_with(signal: Struct, tap: Struct, own: Struct, _s: Record, clock: Clock) -> None:
    tap.value = signal.value if clock.phase == Phase.RUNNING and clock.tick >= own.first_tick else own.initial


def place_buses(scenario: Scenario, rig: Rig, commanded: Collection[str], left: Collection[str]) -> list[PlacedRestBus]:
    """`left` are the axes of a controller outside. Raises FileError."""
    placed: list[PlacedRestBus] = []
    period_s, names = scenario.period_ns / 1e9, dict[tuple[str | None, int, int], str]()
    for number, bus in enumerate(scenario.buses):
        with scenario.document.locating("bus", number):
            axis = choose_bus_axis(rig, bus.axis, commanded)
            link = rig.axes[axis].link
            if link and rig.links[link].carries != "can":
                raise ConfigError(f"needs a CAN bus, and {axis} is on a serial line. Delete it, or use another rig.")
            for cyclic in bus.cyclics:
                if cyclic.period_s < period_s * (1 - 1e-6):
                    fix = f"Raise the rate to {show(1 / cyclic.period_s, 'Hz')}, or give it a longer `period`."
                    raise ConfigError(f"would send {cyclic.name} more often than once a tick. {fix}", *cyclic.where)
                if (key := (link or axis, cyclic.blank.id, cyclic.blank.flags & Flag.EXTENDED)) in names:
                    raise ConfigError(f"gives {cyclic.name} the id of {names[key]}. Keep one.", *cyclic.where)
                names[key] = cyclic.name
            if len(names) > MAX_MESSAGES:
                raise ConfigError(f"makes {len(names)} messages, and at most {MAX_MESSAGES} can be sent. Name fewer.")
            if link:
                bus.check(rig, axis, axis in left)
        placed.append(PlacedRestBus(bus, number, axis, axis in left))
    return placed


def check_taps(scenario: Scenario, signals: Mapping[str, str]) -> None:
    for number, bus in enumerate(scenario.buses):
        with scenario.document.locating("bus", number):
            for tap in (tap for cyclic in bus.cyclics for tap in cyclic.taps):
                if tap.signal not in signals:
                    raise ConfigError(
                        f"is {tap.signal}, which is not a signal. {suggest(tap.signal, signals)}", *tap.where
                    )
                if dimension_of(signals[tap.signal]) != dimension_of(tap.unit):
                    found = f"is {tap.signal}, in {signals[tap.signal] or 'no unit'}"
                    fix = f"Name another, or say what 1 is worth, as in {{value: {tap.signal}, unit: 0.1 "
                    fix += f"{signals[tap.signal]}".rstrip() + "}."
                    raise ConfigError(f"{found}, but the message has {tap.unit or 'no unit'} there. {fix}", *tap.where)


def check_load(scenario: Scenario, rig: Rig, placed: Sequence[PlacedRestBus], used: Collection[str]) -> None:
    """What a controller outside sends is not known, so toward one only the messages themselves are counted."""
    loads: dict[str, tuple[float, float]] = {}  # of the bus, and of the way to its adapter
    for one in (one for one in placed if rig.axes[one.axis].link):
        name = str(rig.axes[one.axis].controller_link if one.to_controller else rig.axes[one.axis].link)
        link = rig.links[name]
        wire = timed_wire(link)
        before = 0.0 if one.to_controller else link_load(rig, name, used, scenario.period_ns / 1e9)
        on_bus, to_adapter = loads.get(name, (before, before))
        flows = [(cyclic.blank, 1 / cyclic.period_s) for cyclic in one.bus.cyclics]
        if name not in loads and not one.to_controller:  # a flood leaves room only for the drives' own frames
            flows += [(Message(0, bytes(8)), vars(fault)["rate"]) for fault in scenario.faults if fault.kind == "flood"]
        for message, per_s in flows:
            on_bus += wire_share(wire, message, per_s)
            to_adapter += per_s * link.bottleneck_s(message)
        loads[name] = on_bus, to_adapter
        if (load := max(loads[name])) > MAX_LOAD:
            found = f"would bring the load of the link {name} to {load:.0%}, and at most {MAX_LOAD:.0%} fits"
            raise scenario.document.error(
                ("bus", one.number), f"{found}. Lengthen some periods, or raise its bit rate."
            )


class RestBusWiring:
    """A simulated axis has no bus, and nobody who could hear them, so there they are left out."""

    def __init__(self, program: Program, rig: Rig, placed: Sequence[PlacedRestBus]) -> None:
        self._program, self._rig = program, rig
        self._placed = [one for one in placed if rig.axes[one.axis].link]

    def send(self, link: HostLink, frames: Memory, *, to_controller: bool) -> None:
        program = self._program
        first_tick = int(to_controller)  # feedback leaves before the tick's world and inputs have run
        for order, (placed, cyclic) in enumerate(self._on(link, to_controller)):
            label, taps = f"bus:{placed.number}.{cyclic.name}", [tap.signal for tap in cyclic.taps]
            for index, tap in enumerate(cyclic.taps):
                if tap.initial is not None:
                    taps[index], start = f"{label}.tap_{index}", {"initial": tap.initial, "first_tick": first_tick}
                    program.add(taps[index], begin_with, {"value": tap.signal}, {"value": taps[index]}, start)
            # No zero is made up for a signal that has no value yet.
            waits = any(tap.initial is None for tap in cyclic.taps)
            pace = {"period_ns": round(cyclic.period_s * 1e9), "first_tick": first_tick if waits else -1}
            pace["offset_ns"] = order * program.period_ns  # or all would crowd into one tick
            # A drive hears nothing until it has been identified.
            is_open = program.set("bus:open", 1.0) if to_controller else f"{placed.axis}:engaged"
            program.add(f"{label}.pace", pace_message, {"open": is_open}, f"{label}.", pace, phases=BEFORE_STOP)
            program.add(
                label,
                cyclic.block,
                dict(itertools.zip_longest(cyclic.block.reads, taps, fillvalue=is_open)),
                "",
                {**cyclic.parameters, "role": FrameClass.FEEDBACK if to_controller else FrameClass.SETPOINT},
                [frames, *(program.values(table) for table in cyclic.tables)],
                phases=BEFORE_STOP,
                gate=f"{label}.due",
            )

    def _on(self, link: HostLink, to_controller: bool) -> Iterator[tuple[PlacedRestBus, CyclicMessage]]:
        for placed in self._placed:
            if link_name_of(self._rig, placed.axis) == link.name and placed.to_controller == to_controller:
                yield from ((placed, cyclic) for cyclic in placed.bus.cyclics)
