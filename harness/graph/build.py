"""The entry point that builds a scenario's graph on a rig. It opens no port and compiles nothing."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from twinrig.config.expressions import names_in
from twinrig.config.vectors import Vectors
from twinrig.graph.authority.conditions import without_shadow
from twinrig.graph.axis.rows import AxisRows
from twinrig.graph.axis.sensor_limits import limited_signals
from twinrig.graph.control import components
from twinrig.graph.external.modes import external_modes
from twinrig.graph.faults.wiring import PlacedFault, choose_axis, place_faults
from twinrig.graph.link.restbus import check_load, check_signal_sources, place_buses
from twinrig.graph.pipeline import GraphIndex, ScenarioBinding, wire_tick
from twinrig.graph.plant.real_joint import loading_axes
from twinrig.graph.plant.wiring import PlantRows
from twinrig.graph.steps.wiring import check_axes, clamp_warnings, gain_warnings
from twinrig.graph.validation import check_graph
from twinrig.graph.vectors import written_out
from twinrig.loop.axis import Mode, seen_signal
from twinrig.loop.instance import Instance
from twinrig.loop.layout import TIMING_COLUMNS, Phase, Row
from twinrig.loop.program import RUN_ROWS, Program
from twinrig.schema.check import Expectation
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario
from twinrig.sdk.fault import Fault, FaultContext, InjectionPoint, LinkFault
from twinrig.util.errors import FileError, KeyPath


@dataclass(frozen=True)
class RunGraph:
    """A scenario wired to a rig, ready to be compiled."""

    scenario: Scenario
    rig: Rig
    binding: ScenarioBinding
    program: Program
    parts: GraphIndex
    vectors: Vectors = field(default_factory=Vectors)

    @property
    def period_s(self) -> float:
        return self.scenario.period_ns / 1e9

    def poll_blocking_fault(self, axis: str) -> tuple[PlacedFault, float] | None:
        """Return a command fault that would block the axis's polls for too long, and for how long.

        Overlapping faults are added together.
        """
        end_s, silences = self.scenario.keys.duration, []
        for placed in self.binding.faults if self.rig.axes[axis].polls_feed_watchdog else ():
            fault = placed.fault
            if isinstance(fault, LinkFault) and fault.direction == "command" and axis in placed.axes:
                window_s = self._longest_window_s(fault)
                until_s = fault.start + window_s if fault.is_timed and fault.every >= end_s else end_s
                silences.append((placed, until_s, fault.longest_gap_s(self.period_s, window_s)))
        for placed, until_s, _ in silences:
            total_s = sum(s for other, end, s in silences if other.fault.start < until_s and placed.fault.start < end)
            if total_s >= self.parts.max_ages_s[axis]["age"] - self.period_s:
                return placed, total_s
        return None

    def _longest_window_s(self, fault: Fault) -> float:
        """Return the longest time for which a fault can stay active without a break."""
        end_s, procedure = self.scenario.keys.duration, self.scenario.procedure
        if procedure and fault.during:
            pass_s = procedure.spans[fault.during].longest_s
            may_fill_pass = not fault.start and (fault.duration >= pass_s or bool(procedure.conditions))
            if may_fill_pass and procedure.can_follow_itself(fault.during):
                return end_s
            end_s = pass_s
        return max(min(fault.duration, end_s - fault.start), 0.0)

    def signals_carrying(self, placed: PlacedFault) -> list[str] | None:
        """Return the `seen` signals through which a fault on feedback reaches something that reads them.

        Return None for any other fault, and where the reader is an external controller.
        """
        fault = placed.fault
        if fault.injection_point is InjectionPoint.SENSOR:
            altered = [AxisRows(axis).seen.row(getattr(fault, "signal", "velocity")) for axis in placed.axes]
            if placed.signals and self.rig.served_sensors:
                return None
            altered += map(seen_signal, placed.signals)
            altered += [seen_signal(name) for name, one in self.rig.suppliers.items() if one.signal in placed.signals]
            return [signal for signal in altered if signal in self._signals_read]
        if (
            not isinstance(fault, LinkFault)
            or fault.direction != "feedback"
            or set(placed.axes) & set(self.parts.external_axes)
        ):
            return None
        carrying = []
        for axis in placed.axes:
            seen = AxisRows(axis).seen
            read = [signal for signal in self._signals_read if signal.startswith(seen.prefix)]
            # A lost frame can leave a steady value as it was. The value's age then shows the loss.
            reads_motion = any(signal.endswith((".position", ".velocity")) for signal in read)
            carrying += [*read, *([seen.age] if reads_motion or (read and not fault.message) else [])]
        return sorted(set(carrying))

    def is_read_by_checks_alone(self, placed: PlacedFault) -> bool:
        """Whether a fault on feedback reaches checks or measurements, and nothing that could move the rig."""
        carrying = set(self.signals_carrying(placed) or ())
        return bool(carrying) and not carrying & self._signals_acted_on

    def is_read(self, signal: str) -> bool:
        """Whether a block, a condition, a rest-bus message, a check or a measurement reads the signal."""
        return signal in self._signals_read

    def unread_faults(self) -> list[str]:
        """Return the faults on feedback that nothing reads."""
        return [placed.fault.label for placed in self.binding.faults if self.signals_carrying(placed) == []]

    @property
    def is_open_loop(self) -> bool:
        """Whether the policy's commands depend only on the time and on waveforms."""
        if procedure := self.scenario.procedure:
            return not any(".seen." in text for text in procedure.conditions.values())
        policies = [component.spec for component in self.binding.components if component.key == "policy"]
        read = [spec.connect[name] for spec in policies for name in spec.reads if name not in spec.ignores]
        has_other_source = self.parts.external_axes or self.scenario.keys.authority
        return bool(policies) and not has_other_source and all(signal.startswith("inputs.") for signal in read)

    def unread_inputs(self) -> list[str]:
        """Return the waveforms under `inputs` that neither a block, nor a check, nor a rest-bus message reads."""
        read = self._signals_read | {
            signal for component in self.binding.components for signal in component.inputs.values()
        }
        names = [path[1] for path in self.scenario.components if path[0] == "inputs"]
        return [name for name in names if f"inputs.{name}" not in read]

    @cached_property
    def _signals_acted_on(self) -> set[str]:
        """The signals that a block, a condition or a rest-bus message reads. A shadow policy does not count."""
        parts = [part for part in self.binding.components if part.key != "shadow"]
        read = {signal for part in parts for name, signal in part.inputs.items() if name not in part.spec.ignores}
        sources = [
            source.signal for bus in self.scenario.buses for cyclic in bus.cyclic_messages for source in cyclic.sources
        ]
        return read | {name for text in self.scenario.formulas + sources for name in names_in(text)}

    @cached_property
    def _signals_read(self) -> set[str]:
        return self._signals_acted_on | {name for text in judged_expressions(self.scenario) for name in names_in(text)}

    def _scheduled(self) -> Iterator[tuple[KeyPath, float, float]]:
        """Yield the key, the start and the end of everything that the scenario schedules."""
        keys = self.scenario.keys
        yield from ((path, 0.0, component.schedule_ends_s) for path, component in self.scenario.components.items())
        for number, fault in enumerate(self.scenario.faults):
            key = "start" if fault.start >= keys.duration else "duration"
            yield ("faults", number, key), fault.start, fault.start + fault.duration if fault.is_timed else 0.0
        for key, items in keys.judged.items():
            yield from (((key, number, "between"), *item.between) for number, item in enumerate(items) if item.between)
        yield from ((("actions", number, "at"), action.at, action.at) for number, action in enumerate(keys.actions))

    def warnings(self) -> Iterator[str]:
        """Yield a message for everything that is well-formed but would make the run invalid."""
        keys, document = self.scenario.keys, self.scenario.document
        has_expectations = keys.expect or keys.effects or (keys.authority and keys.authority.expect)
        if not (keys.checks or has_expectations or any(measurement.has_limits for measurement in keys.measurements)):
            yield str(document.error((), "has no checks, so a run would be invalid. Add `checks:`."))
        yield from dict.fromkeys(clamp_warnings(self.scenario, self.rig))
        yield from dict.fromkeys(gain_warnings(self.scenario))
        for path, start_s, end_s in self._scheduled():
            if start_s >= keys.duration:
                yield str(document.error(path, "comes after the run's end, so a run would be invalid."))
            elif keys.duration + 1e-9 < end_s < math.inf:
                problem = (
                    f"lasts until {end_s:g} s, and the run ends at {keys.duration:g} s, so a run would be invalid."
                )
                yield str(document.error(path, f"{problem} Shorten it, or raise `duration`."))
        for placed in (placed for placed in self.binding.faults if self.signals_carrying(placed) == []):
            problem = "changes only feedback that nothing reads, so a run would be invalid."
            yield str(document.error(("faults", placed.number), f"{problem} Connect the policy to that `seen` signal."))


def build_graph(
    scenario: Scenario,
    rig: Rig,
    seed: int | None = None,
    *,
    lanes: int = 1,
    logs: bool = True,
    recorded_windows: Mapping[str, Sequence[float]] | None = None,
) -> RunGraph:
    """Wire the scenario to the rig. Raise FileError if they do not fit together.

    `recorded_windows` replays faults: for each, it alternates between the times at which it opened and closed.
    """
    document = scenario.document
    if scenario.keys.start:
        with document.locating("start"):
            rig = scenario.keys.start.applied_to(rig)
    bound = [components.reroute(scenario, component) for component in components.connect(scenario, rig)]
    own_signals = {signal: part.spec.writes[name] for part in bound for name, signal in part.outputs.items()}
    vectors = rig.vectors.with_signals(own_signals)
    scenario = written_out(scenario, vectors)
    keys = scenario.keys
    modes = components.modes_of(
        scenario, rig, [component for component in bound if component.key not in ("fallback", "shadow")]
    )
    check_axes(scenario, rig, modes)
    if procedure := scenario.procedure:
        modes |= {axis: max(procedure.modes_of(axis)) for axis in rig.axes if axis in procedure.axes}
    external = external_modes(scenario, rig)
    modes |= external
    load_motors = [axis for axis, joint in loading_axes(rig).items() if axis != joint]
    for motor in load_motors if modes.keys() & set(rig.joints) else ():
        with rig.document.locating("axes", motor):
            components.check_mode(rig, motor, modes.setdefault(motor, Mode.TORQUE))
    named = _signals_named(scenario, bound)
    used = _members_used(scenario, rig, named, modes)
    optional = _sensors_only_recorded(rig, used) if logs else []  # a batch records nothing
    expectations: dict[str, list[Expectation]] = {axis: [] for axis in modes}
    for number, expected in enumerate(keys.expect):
        with document.locating("expect", number):
            expectations[choose_axis(expected.axis, modes)].append(expected)
    buses = place_buses(scenario, rig, modes, external)
    context, signals = FaultContext(rig, [axis for axis in used if axis in rig.axes], external, buses), None
    # A fault's condition can be parsed only once the signals are known, so such a scenario is wired twice.
    for _ in range(2 if any(fault.when is not None for fault in scenario.faults) else 1):
        faults = place_faults(scenario, context, modes, signals, vectors, _alterable_signals(rig, own_signals))
        bound = [components.reading_seen(part, [name for one in faults for name in one.signals]) for part in bound]
        chosen_seed = keys.seed if seed is None else seed
        binding = ScenarioBinding(
            modes, bound, faults, expectations, chosen_seed, recorded_windows or {}, scenario, buses, named
        )
        program = Program(scenario.period_ns, lanes)
        program.set(RUN_ROWS[Row.EPISODE], keys.episode + np.arange(lanes))
        index = wire_tick(program, rig, used, binding, logs=logs, optional=optional)
        signals = without_shadow(program.signals)
    for component in bound:
        with document.locating(*component.path):
            component.check_inputs(program.signals)
    for key, items in keys.judged.items():
        for number, item in enumerate(items):
            with document.locating(key, number):
                item.check_signals(TIMING_COLUMNS | program.signals)
    check_signal_sources(scenario, signals or {})
    graph = RunGraph(scenario, rig, binding, program, index, vectors)
    check_graph(graph)
    check_load(scenario, rig, buses, used)
    return graph


def judged_expressions(scenario: Scenario) -> list[str]:
    """Return the text of every expression in the scenario's checks and measurements."""
    return [text for items in scenario.keys.judged.values() for item in items for text in item.expressions]


def _alterable_signals(rig: Rig, own_signals: Mapping[str, str]) -> dict[str, str]:
    """Return the signals, apart from an axis's, that a sensor fault can alter, with their units."""
    units = {name: unit for name, unit in own_signals.items() if name.startswith("world.")}
    units |= {f"{name}.{key}": unit for name, one in rig.sensors.items() for key, unit in one.signal_units.items()}
    return units | (PlantRows(rig).signals if rig.plant else {})


def _signals_named(scenario: Scenario, bound: list[components.BoundComponent]) -> set[str]:
    texts = [signal for component in bound for signal in component.spec.connect.values()]
    texts += judged_expressions(scenario)
    texts += [check.twin_signal(check.follows_twin) for check in scenario.keys.checks if check.follows_twin]
    texts += [fault.when for fault in scenario.faults if fault.when] + scenario.formulas
    texts += [source.signal for bus in scenario.buses for cyclic in bus.cyclic_messages for source in cyclic.sources]
    return {name for text in texts for name in names_in(text) if "." in name}


def _members_used(scenario: Scenario, rig: Rig, named: Iterable[str], commanded: Collection[str]) -> list[str]:
    """Return the axes and sensors that the scenario commands or reads, and the sensors that have a limit.

    A plant's joints move each other, so a scenario that uses the plant or one of them uses all.
    """
    owners = {name.partition(".")[0] for name in named}
    owners |= {supplier.sensor for supplier in map(rig.supplier_of, named) if supplier}
    if {*owners, *commanded} & {"plant", *rig.joints, *rig.served_sensors}:
        owners |= {*rig.joints, *rig.served_sensors}
    for name in owners & rig.axes.keys() - set(commanded):
        if rig.axes[name].role == "served":
            raise scenario.document.error(
                ("policy",), f"must be external, since the scenario uses the served axis {name}."
            )
    owners |= {signal.sensor for signal in limited_signals(rig, rig.sensors)}
    return [member for member in rig.members if member in owners or member in commanded]


def _sensors_only_recorded(rig: Rig, used: Collection[str]) -> list[str]:
    """Return the rig's other sensors, except emulated ones on an axis that is not in the run."""
    needed = set(rig.with_companions(used))
    return [name for name in rig.sensors if name not in needed and set(rig.with_companions([name])) <= {name, *needed}]


def build_batch(graph: RunGraph) -> Instance:
    """Build an instance for batch episodes. It starts in the running phase, and records nothing."""
    graph.program.signals.clear()
    return graph.program.build(batch=1, duration_ticks=graph.scenario.ticks, phase=Phase.RUNNING, start_tick=0)


def build_at_first_rate(rates_hz: Iterable[float], build: Callable[[float], RunGraph]) -> RunGraph:
    """Return the graph at the first rate that the rig accepts. If none fits, raise the first rate's FileError."""
    errors = []
    for rate_hz in rates_hz:
        try:
            return build(rate_hz)
        except FileError as error:
            errors.append(error)
    raise errors[0]
