"""Connects a scenario's policy and world to signals, and finds out from that which axes it drives."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from twinrig.config.document import suggest
from twinrig.config.units import dimension_of
from twinrig.graph.axis.wiring import ISSUED_TIME
from twinrig.loop.axis import SETPOINT, Mode
from twinrig.loop.block import Block
from twinrig.loop.instance import Memory
from twinrig.loop.layout import TIMING_COLUMNS, Phase, Row
from twinrig.loop.program import RUN_ROWS, Program
from twinrig.loop.random import stream_of
from twinrig.models.policies.external import External
from twinrig.models.policies.mailbox import ANSWERED_TIME, ANSWERS
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import FALLBACK, Scenario
from twinrig.sdk.component import BlockSpec
from twinrig.sdk.fingerprint import Fingerprint, identify
from twinrig.util.errors import ConfigError

_OWN_NAMESPACES = ("world", "policy", "inputs", "fault", "tick", "time", "authority", "effect")


@dataclass(frozen=True)
class BoundComponent:
    path: tuple[str, ...]  # in the scenario: `world`, `policy`, `shadow`, the fallback, or one of `inputs`
    design: BlockSpec
    identity: Fingerprint
    # Signals that stand in for those that it names. The design stays as it is, and so does its fingerprint.
    routes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    input_routes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    label_prefix: str = ""

    @property
    def key(self) -> str:
        return "fallback" if self.path == FALLBACK else ".".join(self.path)

    @property
    def inputs(self) -> dict[str, str]:
        named = {field: self.design.connect[field] for field in self.design.reads}
        return {field: self.input_routes.get(signal, signal) for field, signal in named.items()}

    @property
    def outputs(self) -> dict[str, str]:
        """An output that is not connected becomes a signal of its own."""
        if self.path[0] == "inputs":
            return dict.fromkeys(self.design.writes, self.key)
        named = {field: self.design.connect.get(field, f"{self.key}.{field}") for field in self.design.writes}
        return {field: self.routes.get(signal, signal) for field, signal in named.items()}

    def wire(
        self, program: Program, seed: int, *, gate: str = RUN_ROWS[Row.ACTIVE], catches_up: bool = False
    ) -> list[Memory]:
        design, outputs = self.design, self.outputs
        for field, unit in design.writes.items():
            if outputs[field] != design.connect.get(field):
                program.signal(outputs[field], unit)
        if design.hosted:
            answered = "shadow:answered_time" if self.key == "shadow" else ISSUED_TIME
            outputs |= {ANSWERED_TIME: answered, ANSWERS: program.signal(f"{self.key}.answers", "")}
        memories = design.memories(program)
        program.add(
            self.label_prefix + self.key,
            _on_true_clock(design.block) if self.path == FALLBACK else design.block,
            self.inputs,
            outputs,
            {**design.parameters, "stream": stream_of(seed, self.key)},
            memories,
            phases=Phase.RUNNING,
            gate=gate,
            catches_up=catches_up,
        )
        return memories

    def check_inputs(self, signals: dict[str, str]) -> None:
        for field, unit in self.design.reads.items():
            signal = self.inputs[field]
            if signal in TIMING_COLUMNS:
                raise ConfigError(
                    f"is {signal}, which cannot be connected. A block has clock.time_s.", "connect", field
                )
            if signal not in signals:
                raise ConfigError(f"is {signal}, which is not a signal. {suggest(signal, signals)}", "connect", field)
            _check_unit(field, unit, signal, signals[signal])


@cache
def _on_true_clock(block: Block) -> Block:
    """A fallback must not share the faults of the policy's clock."""
    return dataclasses.replace(block, own_clock=False)


def policy_among(parts: Iterable[BoundComponent]) -> BoundComponent:
    return next(part for part in parts if part.key == "policy")


def route(scenario: Scenario, part: BoundComponent) -> BoundComponent:
    """Turns commands away from their axes: a policy's to the kernel, and the others' to signals of their own."""
    commands = [signal for _, _, signal in _commands([part])]
    if part.key == "policy" and scenario.keys.authority:
        return dataclasses.replace(part, routes={name: name.replace(".command.", ".proposed.") for name in commands})
    if part.key not in ("fallback", "shadow"):
        return part
    routes = {name: f"{part.key}.{name}" for name in commands}
    own = {f"policy.{field}": f"{part.key}.{field}" for field in part.design.writes if field not in part.design.connect}
    return dataclasses.replace(part, routes=routes, input_routes=own | (routes if part.key == "shadow" else {}))


def connect(scenario: Scenario, rig: Rig) -> list[BoundComponent]:
    connected = []
    for path, component in scenario.components.items():
        with scenario.document.locating(*path):
            named = getattr(component, "axis", None)
            if isinstance(named, str) and named not in rig.axes:
                raise ConfigError(f"is {named}, which the rig {rig.name} lacks. {suggest(named, rig.axes)}", "axis")
            if isinstance(component, External):
                if path != ("policy",):
                    raise ConfigError("is external, which only the scenario's own policy can be.", "kind")
                continue
            component.check_timing(scenario.keys.rate, scenario.keys.duration)
            design = component.design()
            _check_connections(design, rig)
            connected.append(BoundComponent(path, design, identify(component, design)))
    return connected


def _check_connections(design: BlockSpec, rig: Rig) -> None:
    fields = {**design.reads, **design.writes}
    for field, signal in design.connect.items():
        if field not in fields:
            raise ConfigError(f"is not an input or output of the block. {suggest(field, fields)}", "connect", field)
        owner, _, rest = signal.partition(".")
        if owner not in rig.members and owner not in _OWN_NAMESPACES:
            lacking = f"is {signal}, but the rig {rig.name} has no axis {owner}."
            raise ConfigError(f"{lacking} {suggest(owner, rig.axes)}", "connect", field)
        if field in design.writes:
            if owner not in rig.axes or rest not in (f"command.{name}" for name in SETPOINT):
                raise ConfigError(
                    f"is {signal}, but an output can go only to a command, such as "
                    f"{next(iter(rig.axes))}.command.torque.",
                    "connect",
                    field,
                )
            _check_unit(field, design.writes[field], signal, SETPOINT[rest.removeprefix("command.")])
    for field in design.reads:
        if field not in design.connect:
            raise ConfigError(
                f"lacks the input {field}. Write, say, connect: {{{field}: wheel.seen.velocity}}.", "connect"
            )


def _check_unit(field: str, declared: str, signal: str, unit: str) -> None:
    if dimension_of(declared) != dimension_of(unit):
        found = f"is {signal}, in {unit or 'no unit'}, but the block declares {field} in {declared or 'no unit'}."
        raise ConfigError(f"{found} Connect another signal, or correct the block.", "connect", field)


def _commands(connected: list[BoundComponent]) -> Iterator[tuple[BoundComponent, str, str]]:
    for part in connected:
        for field in part.design.writes:
            if signal := part.design.connect.get(field):
                yield part, field, signal


def modes_of(scenario: Scenario, rig: Rig, connected: list[BoundComponent]) -> dict[str, Mode]:
    """The outermost field that is commanded sets an axis's mode; the others feed forward."""
    modes: dict[str, Mode] = {}
    taken: set[str] = set()
    for part, field, signal in _commands(connected):
        axis, _, name = signal.split(".")
        if signal in taken:
            raise scenario.document.error((*part.path, "connect", field), f"is {signal}, which is written twice.")
        taken.add(signal)
        modes[axis] = max(modes.get(axis, Mode.NONE), Mode.IMPEDANCE if name in ("kp", "kd") else Mode[name.upper()])
    for part, _, signal in _commands(connected):
        axis = signal.partition(".")[0]
        role = rig.axes[axis].role
        if role in ("served", "observed") or (
            role == "gateway" and isinstance(scenario.components["policy",], External)
        ):
            words = f"commands {axis}, whose role in the rig {rig.name} is {role}: a controller outside commands it."
            raise scenario.document.error(part.path, f"{words} Use `kind: external`, or change the role.")
        if modes[axis] not in rig.axes[axis].modes:
            offered = ", ".join(mode.name.lower() for mode in sorted(rig.axes[axis].modes))
            driver = rig.axes[axis].as_written.driver
            lacking = f"commands {axis} in {modes[axis].name.lower()} mode, which its {driver} lacks."
            raise scenario.document.error(part.path, f"{lacking} It has: {offered or 'none that twinrig can use'}.")
    return {axis: modes[axis] for axis in rig.axes if axis in modes}
