"""Wires a scenario's faults into their stages of the tick."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from twinrig.config.document import suggest
from twinrig.config.expressions import Expression, parse_condition
from twinrig.graph.axis.gearing import READBACK
from twinrig.graph.axis.wiring import AxisWiring
from twinrig.graph.control import policy_clock
from twinrig.graph.faults import windows
from twinrig.graph.link.wiring import HostLink, link_name_of
from twinrig.loop.axis import SENT
from twinrig.loop.instance import Memory
from twinrig.loop.io import transport
from twinrig.loop.layout import Phase
from twinrig.loop.program import Program, prefixed
from twinrig.loop.random import stream_of
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario
from twinrig.sdk.fault import CLOCK_EFFECTS, FAULT_COUNTERS, AxisFault, Fault, FaultContext, InjectionPoint, LinkFault
from twinrig.util.errors import ConfigError

POLICY_CLOCK = "policy:clock."


def fault_row(fault: Fault, name: str) -> str:
    return f"fault.{fault.label}.{name}"


def choose_axis(given: str | None, candidates: Collection[str]) -> str:
    """The axis that a key names, or the only one that it could mean."""
    if given is None and len(candidates) == 1:
        return next(iter(candidates))
    if given is None:
        count = "several axes" if candidates else "no axis"
        raise ConfigError(f"is missing, and the scenario drives {count}. {suggest('', candidates)}", "axis")
    if given not in candidates:
        raise ConfigError(f"is {given}, which the scenario does not drive. {suggest(given, candidates)}", "axis")
    return given


@dataclass(frozen=True)
class PlacedFault:
    fault: Fault
    number: int
    axes: list[str]  # those that it acts on
    condition: Expression | None


def place_faults(
    scenario: Scenario, around: FaultContext, driven: Collection[str], signals: Mapping[str, str] | None
) -> list[PlacedFault]:
    """Conditions are left out until the signals are known."""
    placed, rig, used = [], around.rig, around.axes
    for number, listed in enumerate(scenario.faults):
        with scenario.document.locating("faults", number):
            fault, axes = listed.resolved(around), []
            if isinstance(fault, AxisFault):
                axes = [choose_axis(fault.axis, driven)]
            elif isinstance(fault, LinkFault):
                axes = [choose_axis(fault.axis, used)] if fault.axis else list(used)
            fault.check(rig, axes, scenario.period_ns / 1e9)
        with scenario.document.locating("faults", number, "when"):
            condition = (
                parse_condition(fault.when, {**signals, "time": "s"}) if fault.when is not None and signals else None
            )
            if condition and len(condition.signals) > windows.MAX_SIGNALS:
                raise ConfigError(f"names more than {windows.MAX_SIGNALS} signals. Simplify it.")
        placed.append(PlacedFault(fault, number, axes, condition))
    return placed


class FaultWiring:
    def __init__(self, program: Program, rig: Rig, placed: Sequence[PlacedFault], seed: int) -> None:
        self._program, self._rig, self._placed, self._seed = program, rig, placed, seed

    def windows(self, axes: Mapping[str, AxisWiring], recorded: Mapping[str, Sequence[float]]) -> None:
        """They come first in the tick, so a condition sees the signals of the tick before."""
        program = self._program
        if any(placed.condition for placed in self._placed):
            program.add("time", windows.tell_time, "", {"time": "time"}, phases=Phase.RUNNING)
        for placed in self._placed:
            fault, label = placed.fault, fault_row(placed.fault, "window")
            for total in FAULT_COUNTERS:
                program.set(fault_row(fault, total), 0.0)
            for signal in ("active", "applied"):
                program.signal(fault_row(fault, signal), "")
            own = fault_row(fault, "")
            if fault.label in recorded:
                edges = [program.values(recorded[fault.label])]
                program.add(label, windows.replay_window, "", own, memories=edges, phases=Phase.RUNNING)
            else:
                self._condition(placed)
                span = {"start": math.inf if fault.on_demand else fault.start, "is_triggered": fault.when is not None}
                span |= {"duration": fault.duration, "every": fault.every, "repeat": fault.repeat}
                program.add(label, windows.open_window, own, own, span, phases=Phase.RUNNING)
            for axis in placed.axes if isinstance(fault, LinkFault) and fault.direction == "command" else ():
                noted = {"time": axes[axis].row("command_fault_time")}
                program.add(f"{label}.{axis}", windows.note_command_fault, own, noted, phases=Phase.RUNNING)
            if fault.stage is InjectionPoint.RIG:
                self._add(placed, "rig", {}, {})

    def _condition(self, placed: PlacedFault) -> None:
        program, holds = self._program, self._program.set(fault_row(placed.fault, "holds"), 0.0)
        if placed.condition:
            reads = dict(itertools.zip_longest(windows.OPERANDS, placed.condition.signals, fillvalue="time"))
            code = [program.values(placed.condition.code)]
            label = fault_row(placed.fault, "when")
            program.add(label, windows.evaluate_condition, reads, {"holds": holds}, memories=code, phases=Phase.RUNNING)

    def on_link(self, link: HostLink, direction: str) -> list[tuple[PlacedFault, LinkFault]]:
        return [
            (placed, placed.fault)
            for placed in self._placed
            if isinstance(placed.fault, LinkFault)
            and placed.fault.direction == direction
            and any(link_name_of(self._rig, axis) == link.name for axis in placed.axes)
        ]

    def held_s(self, link: HostLink, direction: str) -> float:
        return sum(fault.holds_back_s() for _, fault in self.on_link(link, direction))

    def link(self, link: HostLink, direction: str, frames: Memory) -> None:
        program, faults = self._program, self.on_link(link, direction)
        if faults:
            program.add(
                f"{link.name}:number_{direction}", transport.number_frames, memories=[frames], phases=Phase.RUNNING
            )
        for placed, fault in faults:
            remembers_s = fault.remembers_s()
            own = [] if remembers_s is None else [program.queue(link.room_for(remembers_s))]
            self._add(placed, link.name, {}, {}, [frames, *own, *map(program.values, fault.tables())])

    def clock(self) -> None:
        for placed in self._placed:
            if placed.fault.stage is InjectionPoint.CLOCK:
                self._add(placed, "clock", {}, {}, catches_up=True)
                effects = {name: self._program.default(fault_row(placed.fault, name), 0.0) for name in CLOCK_EFFECTS}
                label = fault_row(placed.fault, "sum")
                self._program.add(label, policy_clock.add_effects, effects, POLICY_CLOCK, phases=Phase.RUNNING)

    def sensor(self, axis: str) -> None:
        for placed in self._placed:
            if placed.fault.stage is InjectionPoint.SENSOR and axis in placed.axes:
                seen = prefixed(f"{axis}.seen.", READBACK)
                self._add(placed, axis, {}, seen | {"value": seen[getattr(placed.fault, "signal", "velocity")]})

    def actuator(self, axis: AxisWiring) -> None:
        reads = {f"readback_{field}": f"{axis.name}.{field}" for field in READBACK}
        reads |= {f"sent_{field}": f"{axis.name}.sent.{field}" for field in SENT}
        for placed in self._placed:
            if placed.fault.stage is InjectionPoint.ACTUATOR and axis.name in placed.axes:
                self._add(placed, axis.name, reads | axis.asked, axis.asked)

    def _add(
        self,
        placed: PlacedFault,
        site: str,
        reads: Mapping[str, str],
        writes: Mapping[str, str],
        memories: Sequence[Memory] = (),
        catches_up: bool = False,
    ) -> None:
        fault = placed.fault
        named = getattr(fault, "axis", None)
        supplied = {"stream": stream_of(self._seed, fault.label), "fault": placed.number}
        supplied["axis"] = list(self._rig.axes).index(named) if named else -1
        self._program.add(
            fault_row(fault, site),
            fault.block,
            {**reads, "active": fault_row(fault, "active")},
            {**prefixed(fault_row(fault, ""), fault.block.writes), **writes},
            {**supplied, **fault.parameters()},
            memories,
            phases=Phase.RUNNING,
            catches_up=catches_up,
        )
