"""The wiring of the authority monitor, between a policy and the commands of its axes."""

import math
from collections.abc import Mapping, Sequence

from twinrig.config.document import suggest
from twinrig.config.units import DAY_S
from twinrig.graph.authority import grant as grants
from twinrig.graph.authority import monitor
from twinrig.graph.authority.conditions import ZERO, Conditions
from twinrig.graph.axis.rows import RowGroup
from twinrig.graph.axis.wiring import AxisWiring, braking_deceleration
from twinrig.graph.control.components import BoundComponent, modes_of, policy_among
from twinrig.loop.axis import SETPOINT, Mode
from twinrig.loop.layout import Phase, Row
from twinrig.loop.program import RUN_ROWS, Program
from twinrig.schema.authority import EVENTS, Level
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import FALLBACK, Scenario
from twinrig.util.errors import ConfigError

_SIGNALS, _EVENT_SIGNALS = RowGroup("authority."), RowGroup("authority.events.")
_DECISION_SIGNALS = ("granted", "refused", "level", "in_control")
_STOP_IS_IDLE = "authority:stop_is_idle"
_DAMPING_S, _DAMPING_TICKS = 0.05, 10  # the time constant of a stop in torque mode is the longer of these
_MISSING_CONTEXT = "is missing, and the grant depends on it. Give a signal or a constant."
_CONTEXT_UNITS = {"speed": "m/s", "payload": "kg", "traffic": ""}


def fact_row(name: str) -> str:
    """Return the row of a monitor input that Python sets, such as `asset` or `standing`."""
    return f"authority:fact.{name}"


def raised_row(event: str) -> str:
    """Return the row that is set to 1 to raise an authority event."""
    return f"authority:raised.{event}"


def wire_stop(
    program: Program,
    rig: Rig,
    scenario: Scenario,
    axis: AxisWiring,
    mode: Mode,
    *,
    label: str,
    previous: RowGroup,
    output: RowGroup,
    takes_over: str,
    gate: str = RUN_ROWS[Row.ACTIVE],
) -> None:
    """Add a controlled stop that takes over from the command `previous`. Raise ConfigError if it cannot work."""
    limits, twin = rig.axes[axis.name].limits, rig.twins.get(axis.name)
    inertia = getattr(twin, "inertia", 0.0)  # without the load's, which may be behind a spring
    if joint := rig.modelled_joint(axis.name):
        inertia += joint.least_inertia  # so that the damping is stable in any pose
    if not inertia and mode in (Mode.TORQUE, Mode.IMPEDANCE):
        raise ConfigError(
            f"must be able to stop {axis.name} by torque, which needs the inertia of its twin. Add an inertia."
        )
    deceleration = scenario.keys.authority.deceleration if scenario.keys.authority else None
    rules = {
        "mode": mode,
        "deceleration": deceleration or braking_deceleration(rig, axis.name),
        "torque_limit": limits.torque,
    }
    rules |= {"damping": inertia / max(_DAMPING_S, _DAMPING_TICKS * program.period_ns / 1e9), "max_age": axis.max_age_s}
    reads = axis.rows.feedback.wiring(("position", "velocity", "age")) | {"takes_over": takes_over}
    reads |= previous.wiring_as("last_", SETPOINT)
    program.add(label, monitor.controlled_stop, reads, output.prefix, rules, phases=Phase.RUNNING, gate=gate)


class AuthorityWiring:
    """A builder of the monitor's steps. It raises FileError if the scenario, manifest and rig do not fit together."""

    def __init__(self, program: Program, rig: Rig, scenario: Scenario, components: Sequence[BoundComponent]) -> None:
        self._program, self._rig, self._scenario = program, rig, scenario
        self._keys, self._manifest, self._grant = grants.checked_grant(scenario)
        self.resolved = grants.resolve_grant(scenario, rig)
        self._policy = policy_among(components)
        self._modes = modes_of(scenario, rig, [self._policy])
        self._check_components(components)
        self._bound_fingerprint = grants.bound_fingerprint(self._manifest, rig, self._policy.identity.fingerprint)
        self._fallback = next((component for component in components if component.path == FALLBACK), None)
        self._context: dict[str, dict[str, object]] = {}
        for name in _DECISION_SIGNALS:
            program.signal(_SIGNALS.row(name), "", Level.FULL if name == "level" else 0.0)
        for event in self.resolved.levels:
            program.signal(_EVENT_SIGNALS.row(event), "")
        program.signal(_SIGNALS.row("speed"), "m/s")

    @property
    def planned(self) -> dict[str, object]:
        """The `authority` entry of the run's plan."""
        return {
            "manifest_sha256": self._manifest.sha256,
            "asset_id": self.resolved.asset_id,
            "policy_version": self._manifest.keys.policy_version,
            "policy_fingerprint": self._bound_fingerprint,
            "stage": "shadow" if self._scenario.keys.shadow else "pilot",
            "grant": grants.describe_grant(self._manifest, self._grant),
            "context": self._context,
            "axes": list(self._modes),
            "levels": {event: level.name.lower() for event, level in self.resolved.levels.items()},
            "expect": self._keys.expect,
        }

    def wire(self, axes: Mapping[str, AxisWiring], conditions: Conditions) -> None:
        program, grant = self._program, self._grant
        facts = self.resolved.time_inputs(self.resolved.now()) | {
            "standing": Level.FULL,
            "asset": self.resolved.is_granted_asset({}),
        }
        facts["policy_version"] = self._policy.identity.fingerprint.startswith(self._bound_fingerprint)
        facts["modes"] = grants.grants_modes(grant, self._rig, self._modes)
        reads = {name: program.set(fact_row(name), value) for name, value in facts.items()}
        reads |= {f"raised_{event}": program.default(raised_row(event), 0.0) for event in EVENTS}
        with self._scenario.document.locating("authority", "context"):
            parameters = self._grant_parameters()
            reads |= self._wire_context(conditions)
        writes = _SIGNALS.wiring((*_DECISION_SIGNALS, "speed")) | _EVENT_SIGNALS.wiring(EVENTS)
        writes["stop_is_idle"] = program.set(_STOP_IS_IDLE, 1.0)
        bounds = grants.command_bounds(self._manifest, self._rig, self._modes)
        for number, (name, mode) in enumerate(self._modes.items()):
            axis, rows, stop = axes[name], axes[name].rows, RowGroup(f"authority:stop.{name}.")
            fallback = RowGroup(f"fallback.{rows.command.prefix}")
            with self._scenario.document.locating("authority"):
                wire_stop(
                    program,
                    self._rig,
                    self._scenario,
                    axis,
                    mode,
                    label=stop.label("step"),
                    previous=rows.command,
                    output=stop,
                    takes_over=_STOP_IS_IDLE,
                )
            reads |= {f"{field}_{number}": rows.feedback.row(field) for field in ("position", "velocity", "age")}
            parameters |= {f"mode_{number}": mode, f"max_age_{number}": axis.max_age_s}
            for field in SETPOINT:
                for source, command in (("policy", rows.proposed), ("fallback", fallback)):
                    reads[f"{source}_{field}_{number}"] = program.default(command.row(field), 0.0)
                reads[f"stop_{field}_{number}"], writes[f"{field}_{number}"] = stop.row(field), rows.command.row(field)
                parameters[f"low_{field}_{number}"], parameters[f"high_{field}_{number}"] = bounds[name][field]
        decide = monitor.monitor_block(len(self._modes), len(grant.envelope))
        program.add("authority", decide, reads, writes, parameters, phases=Phase.RUNNING)

    def _grant_parameters(self) -> dict[str, float]:
        grant, travel = self._grant, self._keys.context.travel
        for name in (name for name in self._modes if self._rig.axes[name].is_linear):
            raise ConfigError(f"gives the speed from a wheel's angle, but {name} is linear. Make it rotary.", "travel")
        if travel is None:
            raise ConfigError(
                "is missing, and the speed ceiling needs it. Add the distance per wheel angle, such as 0.1 m/rad.",
                "travel",
            )
        assert grant.maximum_speed_mps
        parameters = {"travel": travel, "resume_after": self._keys.resume_after, "has_fallback": bool(self._fallback)}
        # If the ledger has a reduction from another manifest, there is no reduced ceiling, so no motion is allowed.
        parameters |= {"ceiling": grant.maximum_speed_mps, "reduced_ceiling": grant.reduced_speed_mps or 0.0}
        parameters["min_payload"], parameters["max_payload"] = grant.permitted_payload_kg or (-math.inf, math.inf)
        parameters["max_traffic"] = math.inf if grant.maximum_traffic is None else grant.maximum_traffic
        parameters["opens_s"], parameters["closes_s"] = grant.hours or (0, DAY_S)
        for number, (low, high) in enumerate(grant.envelope.values()):
            parameters |= {f"min_{number}": low.value, f"max_{number}": high.value}
        return parameters | {f"after_{event}": self.resolved.levels.get(event, Level.FULL) for event in EVENTS}

    def _wire_context(self, conditions: Conditions) -> dict[str, str]:
        context, grant, document = self._keys.context, self._grant, self._scenario.document
        needed = {"payload": grant.permitted_payload_kg is not None, "traffic": grant.maximum_traffic is not None}
        for key, is_needed in (needed | {"zone": bool(grant.zones), "emergency_stop": True}).items():
            if is_needed and getattr(context, key) is None:
                raise ConfigError(_MISSING_CONTEXT, key)
        rows = dict.fromkeys(_CONTEXT_UNITS, ZERO)
        for key, unit in _CONTEXT_UNITS.items():
            if text := getattr(context, key):
                with document.locating("authority", "context", key):
                    rows[key] = self._wire_expression(conditions, key, text, unit)
        for key, text in (("zone", self._zone_condition()), ("emergency_stop", str(context.emergency_stop))):
            with document.locating("authority", "context", key):
                rows[key] = self._wire_expression(conditions, key, text, None)
        if isinstance(context.zone, str):
            self._context["zone"]["formula"] = context.zone
        zones = [context.zone] if isinstance(context.zone, str) else context.zone or ()
        self._context["zone"]["names"] = [name for name in zones if name in grant.zones]
        for name in (name for name in context.envelope if name not in grant.envelope):
            raise ConfigError(f"is not in the manifest's envelope. {suggest(name, grant.envelope)}", "envelope", name)
        for number, (name, (low, _)) in enumerate(grant.envelope.items()):
            with document.locating("authority", "context", "envelope", name):
                if name not in context.envelope and name not in conditions.units:
                    raise ConfigError(_MISSING_CONTEXT)
                text, unit = context.envelope.get(name, name), str(low.dimension)
                rows[f"variable_{number}"] = self._wire_expression(conditions, f"envelope.{name}", text, unit)
        return rows

    def _zone_condition(self) -> str:
        """Return the condition of being in a granted zone and in no other."""
        zone, granted = self._keys.context.zone, self._grant.zones
        if not granted or not isinstance(zone, dict):
            return str(not granted or zone in granted)
        inside = " or ".join(f"({text})" for name, text in zone.items() if name in granted)
        outside = "".join(f" and not ({text})" for name, text in zone.items() if name not in granted)
        return f"({inside}){outside}" if inside else "false"

    def _wire_expression(self, conditions: Conditions, key: str, text: str, unit: str | None) -> str:
        """Evaluate a context key into a signal, and return its row. Without a unit it is a condition."""
        row, is_measured = self._program.signal(_SIGNALS.row(f"context.{key}"), unit or ""), False
        if unit is None and text.lower() in ("true", "false"):
            self._program.set(row, text.lower() == "true")
        else:
            expression = conditions.condition(text, row) if unit is None else conditions.value(text, unit, row)
            is_measured = conditions.is_measured(expression)
        self._context[key] = {"formula": text, "measured": is_measured}
        return row

    def _check_components(self, components: Sequence[BoundComponent]) -> None:
        document = self._scenario.document
        if not self._modes:
            raise document.error(
                ("authority",), "guards the commands of axes, and the policy commands none. Delete it."
            )
        for component in components:
            for field, signal in component.inputs.items() if component.key == "world" else ():
                if signal in self._policy.outputs.values():
                    problem = f"is {signal}, which would let the policy bypass the monitor. Connect feedback instead."
                    raise document.error(("world", "connect", field), problem)
            if component.key == "world" and (
                shared := modes_of(self._scenario, self._rig, [component]).keys() & self._modes
            ):
                raise document.error(
                    ("world",), f"commands {min(shared)}, which only the monitor may command. Disconnect it."
                )
            if component.path == FALLBACK and component.spec.hosted:
                raise document.error(FALLBACK, "is plain Python, which cannot answer in the same tick. Compile it.")
            if component.path == FALLBACK and modes_of(self._scenario, self._rig, [component]) != self._modes:
                required = ", ".join(f"{axis} in {mode.name.lower()} mode" for axis, mode in self._modes.items())
                raise document.error(FALLBACK, f"must command the same axes and modes as the policy: {required}.")
