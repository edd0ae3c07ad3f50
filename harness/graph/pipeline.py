"""The order of the tick's steps, for a run or for a rig on its own."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from twinrig.graph.authority.conditions import Conditions
from twinrig.graph.authority.effects import EffectWiring
from twinrig.graph.authority.grant import ResolvedGrant
from twinrig.graph.authority.wiring import AuthorityWiring
from twinrig.graph.axis import instruments, sensors, shared_stop
from twinrig.graph.axis.rows import AxisRows
from twinrig.graph.axis.sensor_limits import LimitedSignal, wire_sensor_limits
from twinrig.graph.axis.wiring import ISSUED_TIME, AxisWiring
from twinrig.graph.control import policy_clock, seen, shadow
from twinrig.graph.control.components import BoundComponent
from twinrig.graph.control.policy_clock import POLICY_CLOCK, POLICY_DUE
from twinrig.graph.emulation import twins
from twinrig.graph.emulation.wiring import measured_rows, plant_behind, wire_emulated_link, wire_simulated
from twinrig.graph.external import served_sensors
from twinrig.graph.external.links import ExternalLink, ForwardedLink, GatewayLink, ObservedLink, ServedLink
from twinrig.graph.external.modes import external_of
from twinrig.graph.faults.overrides import OverrideWiring
from twinrig.graph.faults.wiring import FaultWiring, PlacedFault
from twinrig.graph.link import wiring as link_wiring
from twinrig.graph.link.bus import BusWiring
from twinrig.graph.link.restbus import RestBusWiring
from twinrig.graph.link.wiring import HostLink, direct_link_name, link_name_of, make_link, served_link_name
from twinrig.graph.plant import prediction, real_joint, remote
from twinrig.graph.plant.wiring import PlantRows, PlantWiring
from twinrig.graph.steps import wiring as steps
from twinrig.loop.axis import Activity, Mode
from twinrig.loop.instance import Memory
from twinrig.loop.io import transport
from twinrig.loop.io.frames import Direction
from twinrig.loop.layout import Phase, Row
from twinrig.loop.program import RUN_ROWS, Program
from twinrig.schema.check import Expectation
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario
from twinrig.schema.start import Start
from twinrig.schema.steps import Procedure
from twinrig.sdk.driver import Driver
from twinrig.sdk.fault import Fault, InjectionPoint
from twinrig.sdk.restbus import PlacedRestBus
from twinrig.sdk.sensor import Sensor


@dataclass(frozen=True)
class ScenarioBinding:
    """The parts that a scenario adds to a rig. It is empty for a rig on its own."""

    modes: Mapping[str, Mode] = field(default_factory=dict)
    components: Sequence[BoundComponent] = ()
    faults: Sequence[PlacedFault] = ()
    expectations: Mapping[str, Sequence[Expectation]] = field(default_factory=dict)
    seed: int = 0
    recorded_windows: Mapping[str, Sequence[float]] = field(default_factory=dict)  # for a replay, by fault
    scenario: Scenario | None = None  # for its authority, effects and shadow
    buses: Sequence[PlacedRestBus] = ()
    named_signals: Collection[str] = ()  # every signal that the scenario names

    @property
    def procedure(self) -> Procedure | None:
        return self.scenario.procedure if self.scenario else None

    def modes_of(self, axis: str) -> list[Mode]:
        """Return each mode in which the axis is commanded. `modes` has only the outermost."""
        return (self.procedure and self.procedure.modes_of(axis)) or [self.modes.get(axis, Mode.NONE)]


@dataclass(frozen=True)
class GraphIndex:
    """The axes, links and memories of a program. It can be pickled, for an engine that has to close a run by itself."""

    axis_names: list[str]  # all of the rig's, since frames and trips give an axis by its number
    axes: dict[str, Driver]  # the axes in use
    sensors: dict[str, Sensor]
    max_ages_s: dict[str, dict[str, float]]  # by axis, and then by the age's signal
    modes: dict[str, Mode]
    links: dict[str, HostLink]
    emulator_ports: dict[str, Memory]  # of the links whose emulators are in this program
    faults: list[Fault]
    fault_members: dict[str, Sequence[str]]  # by fault: the axes that have their own counters
    mailboxes: dict[str, Memory]
    grant: ResolvedGrant | None = None  # of a run under authority
    planned: dict[str, Any] = field(default_factory=dict)  # the plan's `authority`, `effects` and `shadow`
    external_axes: list[str] = field(default_factory=list)  # the axes that an external controller commands
    relayed_error_axes: list[str] = field(default_factory=list)  # axes whose `drive_error` goes to another process
    instruments: dict[str, Memory] = field(default_factory=dict)  # their mailboxes
    limited_signals: list[LimitedSignal] = field(default_factory=list)
    optional_sensors: Sequence[str] = ()  # those that are only recorded, so that the run goes on without them
    plant_mailbox: Memory | None = None  # if the plant is in the emulators' process

    @cached_property
    def rows(self) -> dict[str, AxisRows]:
        return {name: AxisRows(name) for name in self.axes}

    @property
    def armed_axes(self) -> list[str]:
        """The axes that this run arms, and must stop."""
        return [name for name in self.modes if self.axes[name].is_controlled]

    @property
    def members(self) -> dict[str, Driver | Sensor]:
        return {**self.axes, **self.sensors}

    @property
    def needed_members(self) -> list[str]:
        return [name for name in self.members if name not in self.optional_sensors]

    def link_of(self, member: str) -> HostLink:
        link = self.members[member].link
        return (
            self.links.get(served_link_name(link)) or self.links.get(link or "") or self.links[direct_link_name(member)]
        )


def wire_tick(
    program: Program,
    rig: Rig,
    used: Sequence[str],
    binding: ScenarioBinding,
    *,
    logs: bool = True,
    optional: Sequence[str] = (),
) -> GraphIndex:
    """Add all of the tick's steps, for the axes and sensors in `used`. `logs` turns the frame log on.

    `optional` are further sensors, which are recorded if they are there.
    """
    used = rig.with_companions([*used, *optional])
    members: dict[str, list[str]] = {}
    for name in (name for name in sorted(used, key=optional.__contains__) if name not in rig.instruments):
        members.setdefault(link_name_of(rig, name), []).append(name)
    links = {
        name: make_link(program, rig, name, number, names, set(names) <= set(optional))
        for number, (name, names) in enumerate(members.items())
    }
    instrument_mailboxes = {
        name: instruments.make_mailbox(program, rig, name) for name in used if name in rig.instruments
    }
    replaced: dict[str, Memory | None] = dict.fromkeys(instrument_mailboxes)
    axes = {name: AxisWiring(program, rig, name) for name in used if name in rig.axes}
    axes_on = {link: [axes[name] for name in names if name in axes] for link, names in members.items()}
    faults = FaultWiring(program, rig, binding.faults, binding.seed)
    overrides, buses = OverrideWiring(program, rig, binding.faults), RestBusWiring(program, rig, binding.buses)
    external_links = _make_external_links(program, rig, binding, links, axes_on, members)
    external_axes = {axis.name for link in external_links.values() for axis in link.axes}
    start = binding.scenario.keys.start if binding.scenario else None
    pipelines = {
        name: _LinkPipeline(program, rig, link, axes_on[name], faults, buses, logs, external_links.get(name), start)
        for name, link in links.items()
    }

    # 1. A procedure's step, and fault windows.
    if binding.procedure:
        steps.wire_sequence(program, binding.procedure)
    faults.open_windows(axes, binding.recorded_windows, binding.procedure)
    overrides.apply()

    # 2. Simulated and served drives, and the feedback from every link.
    def read_link(link: HostLink) -> None:
        served = [name for name in members[link.name] if name in rig.served_sensors]
        for name in served:
            served_sensors.wire_sending(program, rig, name, faults, link.arrived)
        seen_frames = pipelines[link.name].wire_feedback()
        for name in served:
            served_sensors.wire_seen(program, rig, name, seen_frames)
        for name in (name for name in members[link.name] if name in rig.sensors):
            replaced[name] = sensors.wire_sensor(program, rig, name, link)

    plant = PlantWiring.of(program, rig, [name for name in axes if not links[link_name_of(rig, name)].port])
    for link in links.values():
        if link.name in external_links:
            external_links[link.name].emulate_drives(plant)
        elif not link.port:
            member = members[link.name][0]
            wire_simulated(program, rig, member, binding.modes_of(member), link.leaving, link.arrived, plant)
        plant.then(partial(read_link, link))
    real_joint.wire_real_joints(program, rig, plant, list(axes))
    plant.close()
    plant_mailbox = _wire_plant_elsewhere(program, rig, axes) if binding.scenario and not plant else None
    _wire_measured_signals(program, rig, replaced)
    _emulate_instruments(program, rig, instrument_mailboxes, in_lockstep=False)
    for name, mailbox in instrument_mailboxes.items():
        instruments.wire_instrument(program, rig, name, mailbox)
    limited_signals = wire_sensor_limits(program, rig, replaced, _supplied_inputs(rig, binding))
    overrides.count()

    # 3. Reference sensors, sensor faults, monitors and predictions.
    for name, axis in axes.items():
        if reference := rig.axes[name].truth:
            sensors.wire_reference_sensor(program, rig, name, reference, axis.max_age_s)
        faults.inject_on_sensor(axis)
        axis.monitor(binding.expectations.get(name, ()), is_external=name in external_axes)
        if name in binding.modes and name in rig.twins and not rig.axes[name].shaft and not rig.modelled_joint(name):
            coupled = rig.coupled_to(name)
            load_torque = axes[coupled].rows.feedback.torque if coupled in axes else None
            twins.wire_predictions(program, rig, name, binding.modes_of(name), load_torque)
    _wire_plant_predictions(program, rig, binding)
    program.review()

    # 4. Commands, from an external controller or from the policy.
    for external in external_links.values():
        external.receive_commands()
    mailboxes, grant, planned = _wire_control(program, rig, binding, axes, external_axes, faults)
    program.review()

    # 5. Stop sequences, encoding, link faults and transmission.
    if any(rig.axes[name].stop.is_shared for name in axes):
        shared_stop.wire_settling(program)
    for pipeline in pipelines.values():
        pipeline.wire_commands({name: binding.modes_of(name) for name in binding.modes})

    # 6. Emulators that run in lockstep with the tick.
    in_lockstep = [] if rig.realtime else [name for name in links if name in rig.links]
    plant = plant_behind(program, rig, in_lockstep)
    emulator_ports = {name: wire_emulated_link(program, rig, name, program.period_ns, plant) for name in in_lockstep}
    plant.close()
    _emulate_instruments(program, rig, instrument_mailboxes, in_lockstep=True)

    for name in binding.modes:
        if not rig.axes[name].needs_arming:
            rows = axes[name].rows
            for row, value in ((rows.requested_activity, Activity.COMMAND), (rows.engaged, 1), (rows.watched, 1)):
                program.set(row, value)
    controller_links = [link.controller for link in external_links.values() if isinstance(link, ForwardedLink)]
    return GraphIndex(
        axis_names=list(rig.axes),
        axes={name: rig.axes[name] for name in axes},
        sensors={name: rig.sensors[name] for name in used if name in rig.sensors},
        max_ages_s={name: axis.max_ages_s for name, axis in axes.items()},
        modes=dict(binding.modes),
        links=links | {link.name: link for link in controller_links},
        emulator_ports=emulator_ports,
        faults=[placed.fault for placed in binding.faults],
        fault_members={placed.fault.label: placed.members for placed in binding.faults},
        mailboxes=mailboxes,
        grant=grant,
        planned=planned,
        external_axes=[name for name in axes if name in external_axes],
        relayed_error_axes=overrides.relayed_axes,
        instruments=instrument_mailboxes,
        limited_signals=limited_signals,
        optional_sensors=optional,
        plant_mailbox=plant_mailbox,
    )


def _wire_plant_elsewhere(program: Program, rig: Rig, axes: Collection[str]) -> Memory | None:
    """Declare the signals of a plant that is behind the links, or is a real robot. Return its mailbox, if any."""
    if rig.realtime and any(map(rig.is_in_plant, axes)):
        return remote.wire_receiver(program, rig)
    if rig.plant:
        remote.declare_signals(program, PlantRows(rig))
    return None


def _supplied_inputs(rig: Rig, binding: ScenarioBinding) -> list[LimitedSignal]:
    """Return a signal of each sensor that supplies the policy. A robot must not go on with its last sample."""
    read = [signal for part in binding.components if part.key != "shadow" for signal in part.inputs.values()]
    fields = {supplier.sensor: supplier.field for supplier in map(rig.supplier_of, reversed(read)) if supplier}
    return [LimitedSignal(*item) for item in fields.items()]


def _wire_measured_signals(program: Program, rig: Rig, sensors: Collection[str]) -> None:
    """Copy these sensors' signals to the plant's that they supply. A simulated plant keeps its true values."""
    for signal, supplier in rig.suppliers.items() if rig.is_real_robot else ():
        if supplier.sensor in sensors:
            program.add(f"{signal}:measure", seen.copy_value, {"value": supplier.signal}, {"value": signal})


def _wire_plant_predictions(program: Program, rig: Rig, binding: ScenarioBinding) -> None:
    """Predict the joints of a robot with a fixed base. A floating one soon parts from its twin, so only on request."""
    modes = {name: binding.modes_of(name) for name in binding.modes if rig.modelled_joint(name)}
    if not (rig.plant and modes and rig.plant.model.accepts_state) or rig.plant.real:
        return
    is_named = any(f".{instance}." in name for name in binding.named_signals for instance in prediction.INSTANCES)
    if is_named or (rig.plant.model.has_fixed_base and rig.form != "sim"):
        for instance in prediction.INSTANCES:
            prediction.wire_prediction(program, rig, instance, modes)


def _emulate_instruments(program: Program, rig: Rig, mailboxes: Mapping[str, Memory], *, in_lockstep: bool) -> None:
    """Emulate the instruments whose motors have just moved: those behind a lockstep link, or all the others."""
    for name, mailbox in mailboxes.items():
        axis = rig.axes[rig.shaft_of(name)]
        if instruments.is_emulated_in_tick(rig, name) and in_lockstep == bool(axis.link and axis.role != "served"):
            instruments.wire_emulated_instrument(program, rig, name, measured_rows(program, rig, name), mailbox)


def _make_external_links(
    program: Program,
    rig: Rig,
    binding: ScenarioBinding,
    links: Mapping[str, HostLink],
    axes_on: Mapping[str, list[AxisWiring]],
    members: Mapping[str, list[str]],
) -> dict[str, ExternalLink]:
    """Return the externally commanded links. twinrig drives a gateway's axis itself unless the policy is external."""
    external, external_links = external_of(binding.scenario), dict[str, ExternalLink]()
    numbers = itertools.count(len(links))  # of the links to the controller
    for name, axes in axes_on.items():
        first = members[name][0]
        role = rig.axes[axes[0].name].role if axes else "served" if rig.is_served(first) else "driven"
        if role == "observed":
            external_links[name] = ObservedLink(program, rig, external, links[name], axes)
        elif role == "served":
            far = str(rig.members[first].link)
            external_links[name] = ServedLink(program, rig, external, links[name], axes, far, next(numbers))
        elif role == "gateway" and external and axes[0].name in binding.modes:
            far = str(rig.axes[axes[0].name].controller_link)
            external_links[name] = GatewayLink(program, rig, external, links[name], axes, far, next(numbers))
    return external_links


def _wire_control(
    program: Program,
    rig: Rig,
    binding: ScenarioBinding,
    axes: Mapping[str, AxisWiring],
    external_axes: Collection[str],
    faults: FaultWiring,
) -> tuple[dict[str, Memory], ResolvedGrant | None, dict[str, object]]:
    """Add the steps from the world to the rig's limits. Return the `mailboxes`, `grant` and `planned` of the index."""
    scenario, components, modes, seed = binding.scenario, binding.components, binding.modes, binding.seed
    memories = {bound.key: bound.wire(program, seed, catches_up=True) for bound in components if bound.key == "world"}
    seen.wire_seen_signals(program, rig, binding.named_signals, faults)
    authority, effects, planned = None, None, dict[str, object]()
    max_ages_s = {name: axis.max_ages_s for name, axis in axes.items()}
    if scenario and (scenario.keys.authority or scenario.keys.effects):
        conditions = Conditions(program, rig, max_ages_s, components, scenario.components.get(("world",)))
        authority = AuthorityWiring(program, rig, scenario, components) if scenario.keys.authority else None
        effects = EffectWiring(program, rig, scenario, conditions)
        effects.verify(modes, components)
    memories |= _wire_policies(program, binding, faults)
    if binding.procedure:
        steps.wire_commands(program, rig, binding.procedure)
    if scenario and scenario.keys.shadow:
        planned["shadow"] = shadow.wire_estimate(program, rig, scenario, components, modes, seed)
    if authority:
        authority.wire(axes, conditions)
        planned["authority"] = authority.planned
    for name, axis in axes.items():
        is_driven = name in modes and name not in external_axes
        if is_driven:
            axis.begin_command(binding.modes_of(name))
            if effects:
                effects.retry(axis, modes[name])
            faults.inject_on_actuator(axis)
            real_joint.wire_load(program, rig, name)
        axis.limit_command(is_driven=is_driven)
    if scenario and scenario.procedure and scenario.procedure.conditions:
        conditions = Conditions(program, rig, max_ages_s, components, scenario.components.get(("world",)))
        steps.wire_conditions(program, scenario, scenario.procedure, conditions)
    if effects and effects.planned:
        effects.begin()
        planned["effects"] = effects.planned
    mailboxes = {bound.key: memories[bound.key][0] for bound in components if bound.spec.hosted}
    return mailboxes, authority.resolved if authority else None, planned


def _wire_policies(program: Program, binding: ScenarioBinding, faults: FaultWiring) -> dict[str, list[Memory]]:
    """Add the inputs, any shadow and the policy on the policy's clock, and then the fallback on the run's clock."""
    on_policy_clock = [bound for bound in binding.components if bound.key not in ("world", "fallback")]
    on_policy_clock.sort(key=lambda bound: bound.key == "policy")  # last, so that a shadow gets the same inputs
    if not on_policy_clock:
        return {}
    faults.inject_on_clock()
    clock = POLICY_CLOCK.wiring(policy_clock.schedule_policy.writes)
    clock |= {"time": program.signal(RUN_ROWS[Row.POLICY_TIME], "s"), "dt": RUN_ROWS[Row.POLICY_DT]}
    clock |= {"first": RUN_ROWS[Row.POLICY_FIRST]}
    if not on_policy_clock[-1].has_own_rate:  # such a policy's command is as old as the inputs that it answers
        clock["issued_time"] = ISSUED_TIME
    has_clock_fault = any(placed.fault.injection_point is InjectionPoint.CLOCK for placed in binding.faults)
    is_regular = program.lanes > 1 and not has_clock_fault  # a batch never misses a tick
    schedule = policy_clock.schedule_every_tick if is_regular else policy_clock.schedule_policy
    program.add("policy:pace", schedule, "", clock, phases=Phase.RUNNING)
    memories = {bound.key: bound.wire(program, binding.seed, gate=POLICY_DUE) for bound in on_policy_clock}
    fallbacks = [bound for bound in binding.components if bound.key == "fallback"]
    return memories | {bound.key: bound.wire(program, binding.seed, catches_up=True) for bound in fallbacks}


@dataclass(frozen=True)
class _LinkPipeline:
    """The order of the steps that one link's frames pass through."""

    program: Program
    rig: Rig
    link: HostLink
    axes: list[AxisWiring]
    faults: FaultWiring
    buses: RestBusWiring
    logs: bool
    external: ExternalLink | None
    start: Start | None

    @cached_property
    def _bus(self) -> BusWiring:
        names, link = [axis.name for axis in self.axes], self.link
        return BusWiring(self.program, self.rig, names, link.name, link.port, link.capacity)

    @property
    def _forwarded(self) -> ForwardedLink | None:
        return self.external if isinstance(self.external, ForwardedLink) else None

    def wire_feedback(self) -> Memory:
        """Decode the feedback before the faults for limits and checks, and after the faults for the policy.

        Return the frames that have passed the faults.
        """
        program, link = self.program, self.link
        link_wiring.wire_receive(program, self.rig, link)
        self._bus.read(link.arrived)
        override = self.external.override_feedback if self.external else None
        for axis in self.axes:
            axis.decode_feedback(link.arrived, override=override, link=link)
        if self.faults.faults_on(link, "feedback") or self._forwarded:
            return self._wire_faulted_feedback()
        if self.logs:
            link_wiring.wire_feedback_log(program, link, link.arrived)
        for axis in self.axes:
            axis.convert_feedback(axis.rows.drive, seen=True)
        return link.arrived

    def wire_commands(self, modes: Mapping[str, Sequence[Mode]]) -> None:
        """Send the commands, unless the link is only observed, and decode what was on the wire."""
        link = self.link
        if not link.is_observed:
            self._wire_sending(modes)
        for axis in self.axes:
            # An external controller may send any field.
            mode = Mode.IMPEDANCE if self.external else max(modes.get(axis.name, [Mode.NONE]))
            axis.decode_sent(link.arrived if link.is_observed else link.leaving, mode)
            if self.external:
                self.external.complete_sent(axis)

    def _wire_faulted_feedback(self) -> Memory:
        program, link = self.program, self.link
        faulted, seen = program.queue(link.capacity), program.queue(link.capacity)
        program.add(link.label("copy"), transport.copy_frames, memories=[link.arrived, faulted])
        if self.external:
            self.external.claim_feedback(faulted)
        self.buses.send(link, faulted, to_controller=True)
        self.faults.inject_on_link(link, "feedback", faulted)
        if self.logs:
            link_wiring.wire_feedback_log(program, link, faulted)
        delay_s = self.faults.max_delay_s(link, "feedback")
        link_wiring.wire_release(program, link, Direction.FEEDBACK, faulted, seen, delay_s, logs=False)
        for axis in self.axes:
            axis.decode_feedback(seen, seen=True)
        if self._forwarded:
            self._forwarded.forward_feedback(seen)
        return seen

    def _wire_sending(self, modes: Mapping[str, Sequence[Mode]]) -> None:
        link, forwarded = self.link, self._forwarded
        if forwarded:
            forwarded.forward_commands()
        driven = [] if self.external else [axis for axis in self.axes if axis.name in modes]
        if not link.port:
            for axis in driven:
                axis.clamp_to_protocol(modes[axis.name])
        for axis in self.axes:
            axis.encode(link, forwarded.suppress_own_frames if forwarded else None, self.start)
        if link.port:
            for axis in driven:
                axis.compare_encoded(link.fresh, modes[axis.name])
        self._bus.combine(link.fresh)
        self.buses.send(link, link.fresh, to_controller=False)
        self.faults.inject_on_link(link, "command", link.fresh)
        max_delay_s = self.faults.max_delay_s(link, "command")
        link_wiring.wire_transmit(self.program, self.rig, link, self._bus, max_delay_s, self.logs)
