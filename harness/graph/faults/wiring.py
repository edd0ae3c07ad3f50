"""The wiring of a scenario's faults, each at its injection point in the tick."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from twinrig.config.document import suggest
from twinrig.config.expressions import Expression, parse_condition
from twinrig.config.vectors import Vectors
from twinrig.graph.axis.gearing import FEEDBACK_UNITS
from twinrig.graph.axis.rows import RowGroup
from twinrig.graph.axis.wiring import AxisWiring
from twinrig.graph.control import policy_clock
from twinrig.graph.control.policy_clock import POLICY_CLOCK
from twinrig.graph.faults import members, windows
from twinrig.graph.link.wiring import HostLink, link_name_of
from twinrig.graph.steps.wiring import wire_fault_window
from twinrig.loop.arrays import port_of
from twinrig.loop.axis import SENSED, SENT, original_signal
from twinrig.loop.block import Block
from twinrig.loop.instance import Memory
from twinrig.loop.io import transport
from twinrig.loop.layout import Phase
from twinrig.loop.program import Program
from twinrig.loop.random import stream_of
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario
from twinrig.schema.steps import Procedure
from twinrig.sdk.bus import BusDriver
from twinrig.sdk.fault import (
    CLOCK_EFFECTS,
    FAULT_COUNTERS,
    AxisFault,
    Fault,
    FaultContext,
    InjectionPoint,
    LinkFault,
    RoundsToZero,
)
from twinrig.util.errors import ConfigError


class FaultRows(RowGroup):
    """Handles of one fault's rows: its window, its counters and its block's other outputs."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(f"fault.{fault.label}.")
        self.active = self.row("active")
        self.applied = self.row("applied")
        self.condition = self.row("holds")

    def member(self, axis: str) -> RowGroup:
        """Return the counters of one member of the fault's group."""
        return RowGroup(self.row(f"{axis}."))


def fault_row(fault: Fault, name: str) -> str:
    return FaultRows(fault).row(name)


def choose_axis(given: str | None, candidates: Collection[str]) -> str:
    """Return the axis that an `axis` key names, or the only candidate if the key is left out."""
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
    """A fault with its index in the scenario, its axes and its parsed `when`."""

    fault: Fault
    number: int
    axes: list[str]  # the axes that it acts on
    condition: Expression | None
    signals: Sequence[str] = ()  # of a sensor fault that acts on the signals of a plant, a world or a sensor
    members: Sequence[str] = ()  # those of its group, if each has its own counters


def _counted_members(fault: Fault, axes: list[str], rig: Rig) -> list[str]:
    """A rig's action runs once for a whole group, and a frame that carries several axes counts for only one of them."""
    buses = [driver for axis in axes if isinstance(driver := rig.axes[axis], BusDriver)]
    is_shared = isinstance(fault, LinkFault) and any(bus.combine() and bus.shares_watchdog for bus in buses)
    is_group = getattr(fault, "axis", None) and len(axes) > 1
    return axes if is_group and not is_shared and fault.injection_point is not InjectionPoint.RIG else []


def count_for_member(program: Program, fault: Fault, axis: str) -> None:
    """Add the step that must follow each one that counts for a member of a group."""
    rows = FaultRows(fault)
    own = rows.member(axis)
    program.signal(own.row("applied"), "")
    if fault.is_limit:
        program.signal(own.row("bound_s"), "s")
    writes = own.wiring(("eligible", "applied", "bound_s")) | rows.wiring(("credited_eligible", "credited_applied"))
    writes["group_bound_s"] = rows.row("bound_s")
    program.add(own.label("credit"), members.credit_member, rows.prefix, writes, phases=Phase.RUNNING)


def _choose_axes(given: str | None, candidates: Collection[str], vectors: Vectors) -> list[str]:
    """Return the axis or the group's members that an `axis` key names."""
    if given and given in vectors.groups:
        return [choose_axis(axis, candidates) for axis in vectors.groups[given]]
    if given is None and len(candidates) > 1 and vectors.groups:
        raise ConfigError(f"is missing. Name an axis, or a group such as {next(iter(vectors.groups))}.", "axis")
    return [choose_axis(given, candidates)]


def _aim_at_signal(fault: Fault, rig: Rig, vectors: Vectors, units: Mapping[str, str]) -> tuple[Fault, list[str]]:
    """Resolve a sensor fault whose `signal` is a full name. Return it, and its signals unless they are an axis's."""
    name = original_signal(str(getattr(fault, "signal", "")))
    owner, dot, field = name.partition(".")
    if fault.injection_point is not InjectionPoint.SENSOR or not dot:
        return fault, []
    if getattr(fault, "axis", None):
        raise ConfigError("is given, but `signal` is a full name. Delete it.", "axis")
    try:
        signals = vectors.scalars(name)
    except ConfigError as error:
        raise ConfigError(str(error), "signal") from error
    if (owner in rig.axes or owner in vectors.groups) and field in SENSED:
        return fault.model_copy(update={"axis": owner, "signal": field}), []
    if signals[0] not in units:
        fix = suggest(name, dict.fromkeys(map(port_of, units)))
        raise ConfigError(
            f"is {name}, which is no signal of an axis, a sensor, the plant or the world. {fix}", "signal"
        )
    return fault.on_signal(units[signals[0]]), signals


def place_faults(
    scenario: Scenario,
    context: FaultContext,
    driven: Collection[str],
    signals: Mapping[str, str] | None,
    vectors: Vectors,
    alterable: Mapping[str, str],
) -> list[PlacedFault]:
    """Resolve and check each fault. Conditions are left out while `signals` is None."""
    placed, rig, used = [], context.rig, context.axes
    for number, written in enumerate(scenario.faults):
        with scenario.document.locating("faults", number):
            (fault, altered), axes = _aim_at_signal(written.resolved(context), rig, vectors, alterable), []
            if isinstance(fault, AxisFault) and not altered:
                axes = _choose_axes(fault.axis, driven, vectors)
            elif isinstance(fault, LinkFault):
                axes = _choose_axes(fault.axis, used, vectors) if fault.axis else list(used)
            with suppress(RoundsToZero) if scenario.has_drawn_faults else nullcontext():
                fault.check(rig, axes, scenario.period_ns / 1e9)
        with scenario.document.locating("faults", number, "when"):
            condition = (
                parse_condition(fault.when, {**signals, "time": "s"}) if fault.when is not None and signals else None
            )
            if condition and len(condition.signals) > windows.MAX_SIGNALS:
                raise ConfigError(f"names more than {windows.MAX_SIGNALS} signals. Simplify it.")
        placed.append(PlacedFault(fault, number, axes, condition, altered, _counted_members(fault, axes, rig)))
    return placed


class FaultWiring:
    """A builder of the steps of a scenario's faults, with one method for each injection point."""

    def __init__(self, program: Program, rig: Rig, placed: Sequence[PlacedFault], seed: int) -> None:
        self._program, self._rig, self._placed, self._seed = program, rig, placed, seed

    def open_windows(
        self, axes: Mapping[str, AxisWiring], recorded: Mapping[str, Sequence[float]], procedure: Procedure | None
    ) -> None:
        """Decide which faults are active. This comes first in the tick, so conditions see the previous tick."""
        program = self._program
        if any(placed.condition for placed in self._placed):
            program.add("time", windows.publish_time, "", {"time": windows.TIME}, phases=Phase.RUNNING)
        for placed in self._placed:
            fault, rows = placed.fault, FaultRows(placed.fault)
            label = rows.label("window")
            for counter in FAULT_COUNTERS:
                program.set(rows.row(counter), 0.0)
            for signal in (rows.active, rows.applied):
                program.signal(signal, "")
            if fault.is_limit:
                program.signal(rows.row("bound_s"), "s")
            if fault.label in recorded:
                edges = [program.values(recorded[fault.label])]
                program.add(label, windows.replay_window, "", rows.prefix, memories=edges, phases=Phase.RUNNING)
            elif procedure and fault.during:
                wire_fault_window(program, procedure, fault, label, rows.active)
            else:
                self._evaluate_condition(placed.condition, rows)
                schedule = {"start": math.inf if fault.on_demand else fault.start, "duration": fault.duration}
                schedule |= {"every": fault.every, "is_triggered": fault.when is not None, "repeat": fault.repeat}
                program.add(label, windows.open_window, rows.prefix, rows.prefix, schedule, phases=Phase.RUNNING)
            if isinstance(fault, LinkFault) and fault.direction == "command":
                for axis in placed.axes:
                    stamp = {"time": axes[axis].rows.command_fault_time}
                    program.add(
                        f"{label}.{axis}", windows.stamp_command_fault, rows.prefix, stamp, phases=Phase.RUNNING
                    )
            if fault.injection_point is InjectionPoint.RIG:
                self._add(placed, "rig", {}, {})

    def _evaluate_condition(self, condition: Expression | None, rows: FaultRows) -> None:
        program, writes = self._program, {"holds": self._program.set(rows.condition, 0.0)}
        if condition:
            evaluate = windows.condition_block(windows.room_for(len(condition.signals)))
            reads = dict(itertools.zip_longest(evaluate.reads, condition.signals, fillvalue=windows.TIME))
            label, code = rows.label("when"), [program.values(condition.code)]
            program.add(label, evaluate, reads, writes, memories=code, phases=Phase.RUNNING)

    def faults_on(self, link: HostLink, direction: str) -> list[tuple[PlacedFault, LinkFault]]:
        return [
            (placed, placed.fault)
            for placed in self._placed
            if isinstance(placed.fault, LinkFault)
            and placed.fault.direction == direction
            and any(link_name_of(self._rig, axis) == link.name for axis in placed.axes)
        ]

    def max_delay_s(self, link: HostLink, direction: str) -> float:
        return sum(fault.max_delay_s() for _, fault in self.faults_on(link, direction))

    def inject_on_link(self, link: HostLink, direction: str, frames: Memory) -> None:
        program, faults = self._program, self.faults_on(link, direction)
        if faults:
            label = link.label(f"number_{direction}")
            program.add(label, transport.number_frames, memories=[frames], phases=Phase.RUNNING)
        for placed, fault in faults:
            on_link = [name for name in placed.axes if link_name_of(self._rig, name) == link.name]
            for name in on_link if fault.axis else on_link[:1]:  # without `axis`, one step acts on all frames
                history_s, site = fault.history_s(), name if fault.axis else link.name
                history = [] if history_s is None else [program.queue(link.capacity_for(history_s))]
                memories = [frames, *history, *map(program.values, fault.tables())]
                self._add(placed, site, {}, {}, memories, block=fault.block_on(self._rig.axes[name]))

    def inject_on_clock(self) -> None:
        program = self._program
        for placed in self._placed:
            if placed.fault.injection_point is InjectionPoint.CLOCK:
                rows = FaultRows(placed.fault)
                self._add(placed, "clock", {}, {}, catches_up=True)
                effects = {name: program.default(rows.row(name), 0.0) for name in CLOCK_EFFECTS}
                program.add(
                    rows.label("sum"), policy_clock.add_effects, effects, POLICY_CLOCK.prefix, phases=Phase.RUNNING
                )

    def inject_on_sensor(self, axis: AxisWiring) -> None:
        seen = axis.rows.seen.wiring(FEEDBACK_UNITS)
        for placed in self._placed:
            if placed.fault.injection_point is InjectionPoint.SENSOR and axis.name in placed.axes:
                self._add(placed, axis.name, {}, seen | {"value": seen[getattr(placed.fault, "signal", "velocity")]})

    @property
    def altered_signals(self) -> list[str]:
        return [signal for placed in self._placed for signal in placed.signals]

    def inject_on_signal(self, signal: str, copy: str) -> None:
        """Add the faults on a signal, which alter the row that holds its copy."""
        for placed in (placed for placed in self._placed if signal in placed.signals):
            self._add(placed, signal, {}, {"value": copy})

    def inject_on_actuator(self, axis: AxisWiring) -> None:
        reads = axis.rows.feedback.wiring_as("readback_", FEEDBACK_UNITS) | axis.rows.sent.wiring_as("sent_", SENT)
        for placed in self._placed:
            if placed.fault.injection_point is InjectionPoint.ACTUATOR and axis.name in placed.axes:
                self._add(placed, axis.name, reads | axis.requested_command, axis.requested_command)

    def _add(
        self,
        placed: PlacedFault,
        site: str,
        reads: Mapping[str, str],
        writes: Mapping[str, str],
        memories: Sequence[Memory] = (),
        catches_up: bool = False,
        block: Block | None = None,
    ) -> None:
        fault, rows = placed.fault, FaultRows(placed.fault)
        axis = getattr(fault, "axis", None)
        is_one_of_many = len(placed.signals) > 1 or (axis and len(placed.axes) > 1)
        axis = site if axis and site in placed.axes else axis and placed.axes[0]
        stream = f"{fault.label} {site}" if is_one_of_many else fault.label  # each member has its own random numbers
        supplied = {"stream": stream_of(self._seed, stream), "fault": placed.number}
        supplied["axis"] = list(self._rig.axes).index(axis) if axis else -1
        if site in placed.members:
            writes = {**writes, **rows.member(site).wiring(["bound_s"])}
        self._program.add(
            rows.label(site),
            block or fault.block,
            {**reads, "active": rows.active},
            {**rows.wiring(fault.block.writes), **writes},
            {**supplied, **fault.parameters()},
            memories,
            phases=Phase.RUNNING,
            catches_up=catches_up,
        )
        if site in placed.members:
            count_for_member(self._program, fault, site)
