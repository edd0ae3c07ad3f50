"""The order of the tick's steps, for a run and for a rig on its own."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from twinrig.graph.authority.conditions import Conditions
from twinrig.graph.authority.effects import EffectWiring
from twinrig.graph.authority.grant import ResolvedGrant
from twinrig.graph.authority.wiring import AuthorityWiring
from twinrig.graph.axis import sensors
from twinrig.graph.axis.rows import AxisRows
from twinrig.graph.axis.wiring import ISSUED_TIME, AxisWiring
from twinrig.graph.control import policy_clock, shadow
from twinrig.graph.control.components import BoundComponent
from twinrig.graph.emulation import twins
from twinrig.graph.emulation.wiring import wire_emulated_link, wire_simulated
from twinrig.graph.external.links import ExternalLink, ForwardedLink, GatewayLink, ObservedLink, ServedLink
from twinrig.graph.external.modes import OPEN, external_of
from twinrig.graph.faults.overrides import OverrideWiring
from twinrig.graph.faults.wiring import POLICY_CLOCK, FaultWiring, PlacedFault
from twinrig.graph.link.pipeline import LinkPipeline
from twinrig.graph.link.restbus import RestBusWiring
from twinrig.graph.link.wiring import HostLink, link_name_of, make_link
from twinrig.loop.axis import Activity, Mode
from twinrig.loop.instance import Memory
from twinrig.loop.layout import Phase, Row
from twinrig.loop.program import RUN_ROWS, Program, prefixed
from twinrig.schema.check import Expectation
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario
from twinrig.sdk.driver import Driver
from twinrig.sdk.fault import Fault, InjectionPoint
from twinrig.sdk.restbus import PlacedRestBus
from twinrig.sdk.sensor import Sensor

_DUE = f"{POLICY_CLOCK}due"


@dataclass(frozen=True)
class ScenarioBinding:
    """What a scenario adds to a rig."""

    modes: Mapping[str, Mode] = field(default_factory=dict)
    components: Sequence[BoundComponent] = ()
    faults: Sequence[PlacedFault] = ()
    expectations: Mapping[str, Sequence[Expectation]] = field(default_factory=dict)
    seed: int = 0
    recorded_windows: Mapping[str, Sequence[float]] = field(default_factory=dict)  # by fault, for a replay
    scenario: Scenario | None = None  # for its authority, effects and shadow
    buses: Sequence[PlacedRestBus] = ()


@dataclass(frozen=True)
class GraphIndex:
    """Where things are in a program. It can be pickled, for an engine that has to close a run by itself."""

    axis_names: list[str]  # all of the rig's, since frames and trips give an axis by its number
    axes: dict[str, Driver]  # those in use
    sensors: dict[str, Sensor]
    max_ages_s: dict[str, dict[str, float]]  # for each axis, by the signal that has the age
    modes: dict[str, Mode]
    links: dict[str, HostLink]
    emulator_ports: dict[str, Memory]  # of the links whose emulators are in this program
    faults: list[Fault]
    mailboxes: dict[str, Memory]
    grant: ResolvedGrant | None = None  # of a run under authority
    planned: dict[str, Any] = field(default_factory=dict)  # what the run folder is told of authority, effects, shadow
    external_axes: list[str] = field(default_factory=list)  # the axes that a controller outside commands
    relayed_errors: list[str] = field(default_factory=list)  # axes with a `drive_error` for another process's emulator

    @cached_property
    def rows(self) -> dict[str, AxisRows]:
        return {name: AxisRows(name) for name in self.axes}

    @property
    def powered(self) -> list[str]:
        """The axes that this run arms, and must stop."""
        return [name for name in self.modes if self.axes[name].is_controlled]

    @property
    def members(self) -> dict[str, Driver | Sensor]:
        return {**self.axes, **self.sensors}

    def link_of(self, member: str) -> HostLink:
        link = self.members[member].link
        return self.links.get(f"{link}:served") or self.links.get(link or "") or self.links[f"{member}:direct"]


def wire_tick(
    program: Program, rig: Rig, used: Sequence[str], test: ScenarioBinding, *, logs: bool = True
) -> GraphIndex:
    used = rig.with_companions(used)
    members: dict[str, list[str]] = {}
    for name in used:
        members.setdefault(link_name_of(rig, name), []).append(name)
    hosts = {name: make_link(program, rig, name, n, members[name]) for n, name in enumerate(members)}
    axes = {name: AxisWiring(program, rig, name) for name in used if name in rig.axes}
    axes_on = {link: [axes[name] for name in names if name in axes] for link, names in members.items()}
    faults = FaultWiring(program, rig, test.faults, test.seed)
    knobs, buses = OverrideWiring(program, rig, test.faults), RestBusWiring(program, rig, test.buses)
    outside = _outside_links(program, rig, test, hosts, axes_on)
    left = {axis.name for link in outside.values() for axis in link.axes}

    passages = {
        name: LinkPipeline(program, rig, link, axes_on[name], faults, buses, logs, outside.get(name))
        for name, link in hosts.items()
    }
    faults.windows(axes, test.recorded_windows)
    knobs.turn()
    for link in hosts.values():
        if link.name in outside:
            outside[link.name].play_drives()
        elif not link.port:
            member = members[link.name][0]
            wire_simulated(program, rig, member, test.modes.get(member, Mode.NONE), link.leaving, link.arrived)
        passages[link.name].feedback()
        for name in (name for name in members[link.name] if name in rig.sensors):
            sensors.wire_sensor(program, rig, name, link)
    knobs.tally()
    for name, axis in axes.items():
        if truth := rig.axes[name].truth:
            sensors.wire_truth(program, rig, name, truth, axis.max_age_s)
        faults.sensor(name)
        axis.watch(test.expectations.get(name, ()), OPEN if name in left else None)
        if name in test.modes and name in rig.twins and not rig.axes[name].shaft:
            coupled = rig.coupled_to(name)
            load_torque = f"{coupled}.torque" if coupled in axes else None
            twins.wire_predictions(program, rig, name, test.modes[name], load_torque)
    program.review()
    for foreign in outside.values():
        foreign.hear_commands()
    mailboxes, terms, planned = _wire_control(program, rig, test, axes, left, faults)
    program.review()
    for passage in passages.values():
        passage.commands(test.modes)
    in_lockstep = [] if rig.realtime else [name for name in hosts if name in rig.links]
    ports = {name: wire_emulated_link(program, rig, name, program.period_ns) for name in in_lockstep}

    for name in test.modes:
        if not rig.axes[name].needs_arming:
            for row, value in (("requested_activity", Activity.COMMAND), ("engaged", 1), ("watched", 1)):
                program.set(axes[name].row(row), value)
    return GraphIndex(
        list(rig.axes),
        {name: rig.axes[name] for name in axes},
        {name: rig.sensors[name] for name in used if name in rig.sensors},
        {name: axis.max_ages_s for name, axis in axes.items()},
        dict(test.modes),
        hosts | {link.facing.name: link.facing for link in outside.values() if isinstance(link, ForwardedLink)},
        ports,
        [placed.fault for placed in test.faults],
        mailboxes,
        terms,
        planned,
        [name for name in axes if name in left],
        knobs.relayed,
    )


def _outside_links(
    program: Program,
    rig: Rig,
    test: ScenarioBinding,
    hosts: Mapping[str, HostLink],
    axes_on: Mapping[str, list[AxisWiring]],
) -> dict[str, ExternalLink]:
    """A gateway's axis is twinrig's own, unless the scenario leaves it to the controller outside."""
    external, outside = external_of(test.scenario), dict[str, ExternalLink]()
    numbers = itertools.count(len(hosts))  # of the links that face a controller
    for name, axes in axes_on.items():
        role = rig.axes[axes[0].name].role if axes else "driven"
        if role == "observed":
            outside[name] = ObservedLink(program, rig, external, hosts[name], axes)
        elif role == "served":
            outside[name] = ServedLink(program, rig, external, hosts[name], axes, next(numbers))
        elif role == "gateway" and external and axes[0].name in test.modes:
            outside[name] = GatewayLink(program, rig, external, hosts[name], axes, next(numbers))
    return outside


def _wire_control(
    program: Program,
    rig: Rig,
    test: ScenarioBinding,
    axes: Mapping[str, AxisWiring],
    left: Collection[str],
    faults: FaultWiring,
) -> tuple[dict[str, Memory], ResolvedGrant | None, dict[str, Any]]:
    """From the world to the rig's limits. Returns the mailboxes of Python code, and `terms` and `planned`."""
    scenario, parts = test.scenario, test.components
    memories = {part.key: part.wire(program, test.seed, catches_up=True) for part in parts if part.key == "world"}
    kernel, effects, planned = None, None, dict[str, Any]()
    if scenario and (scenario.keys.authority or scenario.keys.effects):
        max_ages_s = {name: axis.max_ages_s for name, axis in axes.items()}
        formulas = Conditions(program, rig, max_ages_s, parts, scenario.components.get(("world",)))
        kernel = AuthorityWiring(program, rig, scenario, parts) if scenario.keys.authority else None
        effects = EffectWiring(program, rig, scenario, formulas)
        effects.read_back(test.modes, parts)
    memories |= _wire_policies(program, test, faults)
    if scenario and scenario.keys.shadow:
        planned["shadow"] = shadow.wire_estimate(program, rig, scenario, parts, test.modes, test.seed, _DUE)
    if kernel:
        kernel.wire(axes, formulas)
        planned["authority"] = kernel.planned
    for name, axis in axes.items():
        if name in test.modes and name not in left:
            axis.begin_command(test.modes[name])
            if effects:
                effects.retry(axis, test.modes[name])
            faults.actuator(axis)
        axis.limit(driven=name in test.modes and name not in left)
    if effects and effects.planned:
        effects.begin()
        planned["effects"] = effects.planned
    mailboxes = {part.key: memories[part.key][0] for part in parts if part.design.hosted}
    return mailboxes, kernel.terms if kernel else None, planned


def _wire_policies(program: Program, test: ScenarioBinding, faults: FaultWiring) -> dict[str, list[Memory]]:
    """The inputs, a shadow and the policy on the policy's clock, and then the fallback on the true one."""
    on_own_clock = [part for part in test.components if part.key not in ("world", "fallback")]
    on_own_clock.sort(key=lambda part: part.key == "policy")  # last, so that a shadow sees just what it sees
    if not on_own_clock:
        return {}
    faults.clock()
    clock = prefixed(POLICY_CLOCK, policy_clock.pace_policy.writes)
    clock |= {"time": program.signal(RUN_ROWS[Row.POLICY_TIME], "s"), "dt": RUN_ROWS[Row.POLICY_DT]}
    clock |= {"first": RUN_ROWS[Row.POLICY_FIRST]}
    if not on_own_clock[-1].design.hosted:  # whose commands are as old as the inputs that they answer
        clock["issued_time"] = ISSUED_TIME
    is_true = program.lanes > 1 and not any(placed.fault.stage is InjectionPoint.CLOCK for placed in test.faults)
    program.add(
        "policy:pace", policy_clock.pace_truly if is_true else policy_clock.pace_policy, "", clock, phases=Phase.RUNNING
    )
    memories = {part.key: part.wire(program, test.seed, gate=_DUE) for part in on_own_clock}
    fallbacks = [part for part in test.components if part.key == "fallback"]
    return memories | {part.key: part.wire(program, test.seed, catches_up=True) for part in fallbacks}
