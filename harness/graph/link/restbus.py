"""The rest-bus simulation: the cyclic messages of a scenario's `bus:`."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from twinrig.config.document import suggest
from twinrig.config.units import dimension_of, show
from twinrig.graph.axis.rows import AxisRows, RowGroup
from twinrig.graph.axis.wiring import BEFORE_STOP
from twinrig.graph.link.wiring import HostLink, link_load, link_name_of
from twinrig.loop.block import block
from twinrig.loop.instance import Memory
from twinrig.loop.io.frames import Flag, FrameClass, Message
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase
from twinrig.loop.program import Program
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario
from twinrig.sdk.fault import choose_bus_axis
from twinrig.sdk.link import MAX_LOAD, real_timing, wire_share
from twinrig.sdk.restbus import MAX_MESSAGES, CyclicMessage, PlacedRestBus
from twinrig.util.errors import ConfigError


class BusGate(Record):
    open: float  # 1 once messages may be sent before the run starts


class MessageDue(Record):
    due: float


class MessageSchedule(Record):
    period_ns: float
    offset_ns: float
    first_tick: float  # the first tick in which its signals have values, or -1 if they always do


class MessageCycle(Record):
    cycle: float = math.nan


@block
def schedule_message(
    gate: BusGate, message: MessageDue, schedule: MessageSchedule, state: MessageCycle, clock: Clock
) -> None:
    """Mark a message as due on a fixed time grid, so that its mean period is exact and missed ticks cause no burst."""
    cycle = math.floor((clock.now_ns - schedule.offset_ns) / schedule.period_ns)
    is_running = clock.phase == Phase.RUNNING
    has_values = schedule.first_tick < 0 or (is_running and clock.tick >= schedule.first_tick)
    message.due = cycle > state.cycle and has_values and (gate.open != 0.0 or is_running)
    state.cycle = cycle


class SignalValue(Record):
    value: float


class InitialValue(Record):
    initial: float
    first_tick: float


@block
def apply_initial_value(
    signal: SignalValue, source: SignalValue, start: InitialValue, _s: Record, clock: Clock
) -> None:
    """Pass a signal on, or its initial value until the run has given it one."""
    source.value = signal.value if clock.phase == Phase.RUNNING and clock.tick >= start.first_tick else start.initial


def place_buses(
    scenario: Scenario, rig: Rig, commanded: Collection[str], external_axes: Collection[str]
) -> list[PlacedRestBus]:
    """Check each `bus:` entry and assign it to an axis's link. Raise FileError if one cannot be sent."""
    placed: list[PlacedRestBus] = []
    period_s, names = scenario.period_ns / 1e9, dict[tuple[str | None, int, int], str]()
    for number, bus in enumerate(scenario.buses):
        with scenario.document.locating("bus", number):
            axis = choose_bus_axis(rig, bus.axis, commanded)
            link = rig.axes[axis].link
            if link and rig.links[link].carries != "can":
                raise ConfigError(f"needs a CAN bus, and {axis} is on a serial line. Delete it, or use another rig.")
            for cyclic in bus.cyclic_messages:
                if cyclic.period_s < period_s * (1 - 1e-6):
                    fix = f"Raise the rate to {show(1 / cyclic.period_s, 'Hz')}, or give it a longer `period`."
                    raise ConfigError(f"would send {cyclic.name} more often than once a tick. {fix}", *cyclic.where)
                if (key := (link or axis, cyclic.blank.id, cyclic.blank.flags & Flag.EXTENDED)) in names:
                    raise ConfigError(f"gives {cyclic.name} the id of {names[key]}. Remove one.", *cyclic.where)
                names[key] = cyclic.name
            if len(names) > MAX_MESSAGES:
                raise ConfigError(f"makes {len(names)} messages, and at most {MAX_MESSAGES} can be sent. List fewer.")
            if link:
                bus.check(rig, axis, axis in external_axes)
        placed.append(PlacedRestBus(bus, number, axis, axis in external_axes))
    return placed


def check_signal_sources(scenario: Scenario, signals: Mapping[str, str]) -> None:
    """Raise FileError unless each signal that a message carries exists and has the right dimension."""
    for number, bus in enumerate(scenario.buses):
        with scenario.document.locating("bus", number):
            for source in (source for cyclic in bus.cyclic_messages for source in cyclic.sources):
                if source.signal not in signals:
                    raise ConfigError(
                        f"is {source.signal}, which is not a signal. {suggest(source.signal, signals)}", *source.where
                    )
                if dimension_of(signals[source.signal]) != dimension_of(source.unit):
                    problem = f"is {source.signal}, in {signals[source.signal] or 'no unit'}"
                    fix = f"Use another signal, or give the scale, as in {{value: {source.signal}, unit: 0.1 "
                    fix += f"{signals[source.signal]}".rstrip() + "}."
                    raise ConfigError(
                        f"{problem}, but the message has {source.unit or 'no unit'} there. {fix}", *source.where
                    )


def check_load(scenario: Scenario, rig: Rig, placed: Sequence[PlacedRestBus], used: Collection[str]) -> None:
    """Raise FileError if the messages overload a link.

    An external controller's own traffic is unknown, so on its link only these messages are counted.
    """
    loads: dict[str, tuple[float, float]] = {}  # of the bus, and of the connection to its adapter
    for entry in (entry for entry in placed if rig.axes[entry.axis].link):
        name = str(rig.axes[entry.axis].controller_link if entry.to_controller else rig.axes[entry.axis].link)
        link = rig.links[name]
        wire = real_timing(link)
        base_load = 0.0 if entry.to_controller else link_load(rig, name, used, scenario.period_ns / 1e9)
        on_bus, to_adapter = loads.get(name, (base_load, base_load))
        flows = [(cyclic.blank, 1 / cyclic.period_s) for cyclic in entry.bus.cyclic_messages]
        if name not in loads and not entry.to_controller:  # a flood's own check allows only for the drives
            flows += [(Message(0, bytes(8)), vars(fault)["rate"]) for fault in scenario.faults if fault.kind == "flood"]
        for message, per_s in flows:
            on_bus += wire_share(wire, message, per_s)
            to_adapter += per_s * link.bottleneck_s(message)
        loads[name] = on_bus, to_adapter
        if (load := max(loads[name])) > MAX_LOAD:
            problem = f"would bring the load of the link {name} to {load:.0%}, and the limit is {MAX_LOAD:.0%}"
            raise scenario.document.error(
                ("bus", entry.number), f"{problem}. Lengthen some periods, or raise its bit rate."
            )


class RestBusWiring:
    """A builder of the steps that send cyclic messages. Those of a simulated axis are left out, since it has no bus."""

    def __init__(self, program: Program, rig: Rig, placed: Sequence[PlacedRestBus]) -> None:
        self._program, self._rig = program, rig
        self._placed = [entry for entry in placed if rig.axes[entry.axis].link]

    def send(self, link: HostLink, frames: Memory, *, to_controller: bool) -> None:
        """Append the link's due messages to `frames`."""
        program = self._program
        first_tick = int(to_controller)  # feedback leaves before the tick's world and inputs have run
        for position, (placed, cyclic) in enumerate(self._messages_on(link, to_controller)):
            label = f"bus:{placed.number}.{cyclic.name}"
            rows, sources = RowGroup(f"{label}."), [source.signal for source in cyclic.sources]
            for index, source in enumerate(cyclic.sources):
                if source.initial is not None:
                    sources[index] = row = rows.row(f"tap_{index}")
                    start = {"initial": source.initial, "first_tick": first_tick}
                    program.add(row, apply_initial_value, {"value": source.signal}, {"value": row}, start)
            # A message waits for a signal that has no value yet, rather than send a made-up zero.
            waits = any(source.initial is None for source in cyclic.sources)
            schedule = {"period_ns": round(cyclic.period_s * 1e9), "first_tick": first_tick if waits else -1}
            schedule["offset_ns"] = position * program.period_ns  # spreads the messages over several ticks
            # Nothing is sent toward a drive until it has been identified.
            is_open = program.set("bus:open", 1.0) if to_controller else AxisRows(placed.axis).engaged
            program.add(
                rows.label("pace"), schedule_message, {"open": is_open}, rows.prefix, schedule, phases=BEFORE_STOP
            )
            program.add(
                label,
                cyclic.block,
                dict(itertools.zip_longest(cyclic.block.reads, sources, fillvalue=is_open)),
                "",
                {**cyclic.parameters, "role": FrameClass.FEEDBACK if to_controller else FrameClass.SETPOINT},
                [frames, *(program.values(table) for table in cyclic.tables)],
                phases=BEFORE_STOP,
                gate=rows.row("due"),
            )

    def _messages_on(self, link: HostLink, to_controller: bool) -> Iterator[tuple[PlacedRestBus, CyclicMessage]]:
        for placed in self._placed:
            if link_name_of(self._rig, placed.axis) == link.name and placed.to_controller == to_controller:
                yield from ((placed, cyclic) for cyclic in placed.bus.cyclic_messages)
