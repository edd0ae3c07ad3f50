"""The connection of a scenario's policy, world and inputs to signals, which decides the axes that it drives."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from twinrig.config.document import suggest
from twinrig.config.units import dimension_of
from twinrig.graph.axis.rows import AxisRows
from twinrig.graph.axis.wiring import ISSUED_TIME
from twinrig.loop.arrays import port_of
from twinrig.loop.axis import SETPOINT, Mode, seen_signal
from twinrig.loop.block import Block
from twinrig.loop.instance import Memory
from twinrig.loop.layout import TIMING_COLUMNS, Phase, Row
from twinrig.loop.program import RUN_ROWS, Program
from twinrig.loop.random import stream_of
from twinrig.models.policies.external import External
from twinrig.models.policies.mailbox import ANSWERED_TIME, ANSWERS
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import FALLBACK, Scenario
from twinrig.schema.steps import mode_of_field
from twinrig.sdk.component import ANY_UNIT, BlockSpec
from twinrig.sdk.fingerprint import Fingerprint, identify
from twinrig.util.errors import ConfigError

_RESERVED_NAMESPACES = ("world", "policy", "inputs", "fault", "tick", "time", "authority", "effect", "step", "plant")


@dataclass(frozen=True)
class BoundComponent:
    """A policy, world or input of a scenario, with the signals that it is connected to."""

    path: tuple[str, ...]  # in the scenario: `world`, `policy`, `shadow`, the fallback, or one of `inputs`
    spec: BlockSpec
    identity: Fingerprint
    # Replacements for the signals that it names. The spec stays as it is, and so does its fingerprint.
    routes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    input_routes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    label_prefix: str = ""

    @property
    def key(self) -> str:
        return "fallback" if self.path == FALLBACK else ".".join(self.path)

    @property
    def inputs(self) -> dict[str, str]:
        signals = {field: self.spec.connect[field] for field in self.spec.reads}
        return {field: self.input_routes.get(signal, signal) for field, signal in signals.items()}

    @property
    def outputs(self) -> dict[str, str]:
        """The signal of each output. An output that is not connected becomes a signal of its own."""
        if self.path[0] == "inputs":
            return dict.fromkeys(self.spec.writes, self.key)
        signals = {field: self.spec.connect.get(field, f"{self.key}.{field}") for field in self.spec.writes}
        return {field: self.routes.get(signal, signal) for field, signal in signals.items()}

    @property
    def has_own_rate(self) -> bool:
        """Whether it answers at its own rate, so that its block also gives the time and the count of its answers."""
        return ANSWERS in self.spec.block.writes

    def wire(
        self, program: Program, seed: int, *, gate: str = RUN_ROWS[Row.ACTIVE], catches_up: bool = False
    ) -> list[Memory]:
        """Add the component's step, and return its memories."""
        spec, outputs = self.spec, self.outputs
        for field, unit in spec.writes.items():
            if outputs[field] != spec.connect.get(field):
                program.signal(outputs[field], unit)
        if self.has_own_rate:
            label = self.label_prefix + self.key
            answered_time = ISSUED_TIME if label == "policy" else f"{label}:answered_time"
            outputs |= {ANSWERED_TIME: answered_time, ANSWERS: program.signal(f"{label}.answers", "")}
        memories = spec.memories(program)
        program.add(
            self.label_prefix + self.key,
            _on_run_clock(spec.block) if self.path == FALLBACK else spec.block,
            self.inputs,
            outputs,
            {**spec.parameters, "stream": stream_of(seed, self.key)},
            memories,
            phases=Phase.RUNNING,
            gate=gate,
            catches_up=catches_up,
        )
        return memories

    def check_inputs(self, signals: dict[str, str]) -> None:
        """Raise ConfigError unless each input is one of `signals`, with the right dimension."""
        inputs = self.inputs
        for field, unit in self.spec.reads.items():
            signal, key = inputs[field], self.spec.key_of(field)
            if signal in TIMING_COLUMNS:
                raise ConfigError(f"is {signal}, which cannot be connected. Use clock.time_s in the block.", *key)
            if signal not in signals:
                raise ConfigError(f"is {signal}, which is not a signal. {suggest(signal, signals)}", *key)
            _check_unit(self.spec, field, unit, signal, signals[signal])


@cache
def _on_run_clock(block: Block) -> Block:
    """Return the block on the run's clock. A fallback must not share the faults of the policy's clock."""
    return dataclasses.replace(block, own_clock=False)


def policy_among(components: Iterable[BoundComponent]) -> BoundComponent:
    return next(component for component in components if component.key == "policy")


def reroute(scenario: Scenario, component: BoundComponent) -> BoundComponent:
    """Divert commands: a policy's to the authority monitor, and a fallback's or shadow's to signals of their own."""
    commands = [signal for _, _, signal in _commands([component])]
    if component.key == "policy" and scenario.keys.authority:
        return dataclasses.replace(component, routes={name: _proposed_signal(name) for name in commands})
    if component.key not in ("fallback", "shadow"):
        return component
    routes = {name: f"{component.key}.{name}" for name in commands}
    own_outputs = {
        f"policy.{field}": f"{component.key}.{field}"
        for field in component.spec.writes
        if field not in component.spec.connect
    }
    return dataclasses.replace(
        component, routes=routes, input_routes=own_outputs | (routes if component.key == "shadow" else {})
    )


def reading_seen(component: BoundComponent, altered: Iterable[str]) -> BoundComponent:
    """Make a policy read a world's or a sensor's signals after the faults that alter them."""
    routes = {name: seen_signal(name) for name in altered if not name.startswith("plant.")}
    if not routes or component.key == "world":
        return component
    return dataclasses.replace(component, input_routes={**component.input_routes, **routes})


def _proposed_signal(command_signal: str) -> str:
    axis, _, field = command_signal.split(".")
    return AxisRows(axis).proposed.row(field)


def connect(scenario: Scenario, rig: Rig) -> list[BoundComponent]:
    """Check and bind each of the scenario's components, except an external policy."""
    bound, vectors = [], rig.vectors
    for path, component in scenario.components.items():
        with scenario.document.locating(*path):
            axis = getattr(component, "axis", None)
            if isinstance(axis, str) and axis not in rig.axes:
                raise ConfigError(f"is {axis}, which the rig {rig.name} lacks. {suggest(axis, rig.axes)}", "axis")
            if isinstance(component, External):
                if path != ("policy",):
                    raise ConfigError("is external, which only the scenario's own policy can be.", "kind")
                continue
            component.check_timing(scenario.keys.rate, scenario.keys.duration)
            spec = component.block_spec_on(vectors)
            _check_connections(spec, rig)
            bound.append(BoundComponent(path, spec, identify(component, spec)))
            vectors = vectors.with_signals(bound[-1].outputs.values())
    return bound


def _check_connections(spec: BlockSpec, rig: Rig) -> None:
    fields = {**spec.reads, **spec.writes}
    for field, signal in spec.connect.items():
        if field not in fields:
            raise ConfigError(f"is not an input or output of the block. {suggest(field, fields)}", "connect", field)
        owner, _, name = signal.partition(".")
        if owner not in rig.members and owner not in _RESERVED_NAMESPACES:
            problem = f"is {signal}, but the rig {rig.name} has no axis {owner}."
            raise ConfigError(f"{problem} {suggest(owner, [*rig.axes, *rig.keys.groups])}", *spec.key_of(field))
        if field in spec.writes:
            if owner not in rig.axes or name not in (f"command.{setpoint}" for setpoint in SETPOINT):
                raise ConfigError(
                    f"is {signal}, but an output can be connected only to a command, such as "
                    f"{next(iter(rig.axes))}.command.torque.",
                    *spec.key_of(field),
                )
            _check_unit(
                spec, field, spec.writes[field], signal, rig.vectors.command_unit(owner, name.partition(".")[2])
            )
    for field in spec.reads:
        if field not in spec.connect:
            raise ConfigError(
                f"lacks the input {port_of(field)}. Add it, as in connect: {{{port_of(field)}: wheel.seen.velocity}}.",
                "connect",
            )


def _check_unit(spec: BlockSpec, field: str, declared: str, signal: str, unit: str) -> None:
    if declared != ANY_UNIT and dimension_of(declared) != dimension_of(unit):
        if field in spec.keys:
            raise ConfigError(f"has values in {declared}, but {signal} is in {unit or 'no unit'}.", *spec.keys[field])
        problem = f"is {signal}, in {unit or 'no unit'}, but the block declares {field} in {declared or 'no unit'}."
        raise ConfigError(f"{problem} Connect another signal, or correct the block.", *spec.key_of(field))


def _commands(components: list[BoundComponent]) -> Iterator[tuple[BoundComponent, str, str]]:
    """Yield the component, the field and the signal of each output that is connected to a command."""
    for component in components:
        for field in component.spec.writes:
            if signal := component.spec.connect.get(field):
                yield component, field, signal


def modes_of(scenario: Scenario, rig: Rig, components: list[BoundComponent]) -> dict[str, Mode]:
    """Return the mode of each commanded axis. The outermost commanded field sets it, and the others feed forward."""
    modes: dict[str, Mode] = {}
    written: set[str] = set()
    for component, field, signal in _commands(components):
        axis, _, name = signal.split(".")
        if signal in written:
            raise scenario.document.error(
                (*component.path, *component.spec.key_of(field)), f"is {signal}, which is written twice."
            )
        written.add(signal)
        modes[axis] = max(modes.get(axis, Mode.NONE), mode_of_field(name))
    for component, _, signal in _commands(components):
        axis = signal.partition(".")[0]
        with scenario.document.locating(*component.path):
            check_mode(rig, axis, modes[axis], has_external_policy=isinstance(scenario.policy, External))
    return {axis: modes[axis] for axis in rig.axes if axis in modes}


def check_mode(rig: Rig, name: str, mode: Mode, *, has_external_policy: bool = False) -> None:
    """Raise ConfigError unless twinrig can command the axis in that mode."""
    axis = rig.axes[name]
    if axis.role in ("served", "observed") or (axis.role == "gateway" and has_external_policy):
        problem = (
            f"commands {name}, whose role in the rig {rig.name} is {axis.role}: an external controller commands it."
        )
        raise ConfigError(f"{problem} Use `kind: external`, or change the role.")
    if mode not in axis.modes:
        available = ", ".join(one.name.lower() for one in sorted(axis.modes))
        problem = f"commands {name} in {mode.name.lower()} mode, which its {axis.as_written.driver} lacks."
        raise ConfigError(f"{problem} It supports: {available or 'none that twinrig can use'}.")
