"""Wires the authority kernel between a policy and the commands of its axes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from twinrig.config.document import suggest
from twinrig.config.units import DAY_S
from twinrig.graph.authority import grant as grants
from twinrig.graph.authority import monitor
from twinrig.graph.authority.conditions import ZERO, Conditions
from twinrig.graph.axis.wiring import AxisWiring, braking_deceleration
from twinrig.graph.control.components import BoundComponent, modes_of, policy_among
from twinrig.loop.axis import SETPOINT, Mode
from twinrig.loop.layout import Phase, Row
from twinrig.loop.program import RUN_ROWS, Program, prefixed
from twinrig.schema.authority import EVENTS, Level
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import FALLBACK, Scenario
from twinrig.util.errors import ConfigError

_STOP_IS_IDLE = "authority:stop_is_idle"
_DAMPING_S, _DAMPING_TICKS = 0.05, 10  # the time constant of a stop in torque mode is the longer of these
_LACKS_CONTEXT = "is missing, and the grant depends on it. Give a signal or a constant."
_CONTEXT_UNITS = {"speed": "m/s", "payload": "kg", "traffic": ""}


def fact_row(name: str) -> str:
    return f"authority:fact.{name}"


def raised_row(event: str) -> str:
    return f"authority:raised.{event}"


def wire_stop(
    program: Program,
    rig: Rig,
    scenario: Scenario,
    axis: AxisWiring,
    mode: Mode,
    *,
    label: str,
    last: str,
    writes: str,
    takes_over: str,
    gate: str = RUN_ROWS[Row.ACTIVE],
) -> None:
    """Raises Problem. `last` and `writes` are prefixes: of the command that it takes over from, and of its own."""
    limits, twin = rig.axes[axis.name].limits, rig.twins.get(axis.name)
    inertia = getattr(twin, "inertia", 0.0)  # without the load's, which may be behind a spring
    if not inertia and mode in (Mode.TORQUE, Mode.IMPEDANCE):
        raise ConfigError(
            f"must be able to stop {axis.name} by torque, which needs the inertia of its twin. Give it one."
        )
    asked = scenario.keys.authority.deceleration if scenario.keys.authority else None
    rules = {"mode": mode, "deceleration": asked or braking_deceleration(rig, axis.name), "torque_limit": limits.torque}
    rules |= {"damping": inertia / max(_DAMPING_S, _DAMPING_TICKS * program.period_ns / 1e9), "max_age": axis.max_age_s}
    reads = prefixed(f"{axis.name}.", ("position", "velocity", "age")) | {"takes_over": takes_over}
    reads |= {f"last_{field}": last + field for field in SETPOINT}
    program.add(label, monitor.controlled_stop, reads, writes, rules, phases=Phase.RUNNING, gate=gate)


class AuthorityWiring:
    def __init__(self, program: Program, rig: Rig, scenario: Scenario, parts: Sequence[BoundComponent]) -> None:
        """Raises FileError."""
        self._program, self._rig, self._scenario = program, rig, scenario
        self._keys, self._manifest, self._grant = grants.checked_grant(scenario)
        self.terms = grants.terms_of(scenario, rig)
        self._policy = policy_among(parts)
        self._modes = modes_of(scenario, rig, [self._policy])
        self._check_parts(parts)
        self._bound = grants.bound_fingerprint(self._manifest, rig, self._policy.identity.fingerprint)
        self._fallback = next((part for part in parts if part.path == FALLBACK), None)
        self._context: dict[str, dict[str, Any]] = {}
        for name in ("granted", "refused", "level", "in_control", *(f"events.{event}" for event in self.terms.levels)):
            program.signal(f"authority.{name}", "", Level.FULL if name == "level" else 0.0)
        program.signal("authority.speed", "m/s")

    @property
    def planned(self) -> dict[str, Any]:
        return {
            "manifest_sha256": self._manifest.sha256,
            "asset_id": self.terms.asset_id,
            "policy_version": self._manifest.keys.policy_version,
            "policy_fingerprint": self._bound,
            "stage": "shadow" if self._scenario.keys.shadow else "pilot",
            "grant": grants.describe_grant(self._manifest, self._grant),
            "context": self._context,
            "axes": list(self._modes),
            "levels": {event: level.name.lower() for event, level in self.terms.levels.items()},
            "expect": self._keys.expect,
        }

    def wire(self, axes: Mapping[str, AxisWiring], formulas: Conditions) -> None:
        program, grant = self._program, self._grant
        facts = self.terms.calendar(self.terms.now()) | {"standing": Level.FULL, "asset": self.terms.is_the_asset({})}
        facts["policy_version"] = self._policy.identity.fingerprint.startswith(self._bound)
        facts["modes"] = grants.grants_modes(grant, self._modes)
        reads = {name: program.set(fact_row(name), value) for name, value in facts.items()}
        reads |= {f"raised_{event}": program.default(raised_row(event), 0.0) for event in EVENTS}
        with self._scenario.document.locating("authority", "context"):
            numbers = self._numbers()
            reads |= self._wire_context(formulas)
        writes = prefixed("authority.", monitor.FINDINGS) | prefixed("authority.events.", EVENTS)
        writes["stop_is_idle"] = program.set(_STOP_IS_IDLE, 1.0)
        bounds = grants.command_bounds(self._manifest, self._rig, self._modes)
        for number, (name, mode) in enumerate(self._modes.items()):
            command, stop = f"{name}.command.", f"authority:stop.{name}."
            with self._scenario.document.locating("authority"):
                places = {"label": f"{stop}step", "last": command, "writes": stop, "takes_over": _STOP_IS_IDLE}
                wire_stop(program, self._rig, self._scenario, axes[name], mode, **places)
            reads |= {f"{field}_{number}": f"{name}.{field}" for field in ("position", "velocity", "age")}
            numbers |= {f"mode_{number}": mode, f"max_age_{number}": axes[name].max_age_s}
            for field in SETPOINT:
                for source, prefix in (("policy", f"{name}.proposed."), ("fallback", f"fallback.{command}")):
                    reads[f"{source}_{field}_{number}"] = program.default(prefix + field, 0.0)
                reads[f"stop_{field}_{number}"], writes[f"{field}_{number}"] = stop + field, command + field
                numbers[f"low_{field}_{number}"], numbers[f"high_{field}_{number}"] = bounds[name][field]
        kernel = monitor.kernel(len(self._modes), len(grant.envelope))
        program.add("authority", kernel, reads, writes, numbers, phases=Phase.RUNNING)

    def _numbers(self) -> dict[str, float]:
        grant, travel = self._grant, self._keys.context.travel
        if travel is None:
            raise ConfigError(
                "is missing, and the speed ceiling needs it. Add the wheel's, such as 0.1 m/rad.", "travel"
            )
        assert grant.maximum_speed_mps
        numbers = {"travel": travel, "resume_after": self._keys.resume_after, "has_fallback": bool(self._fallback)}
        # A reduction that the ledger holds from another manifest has no ceiling here, so it allows no motion.
        numbers |= {"ceiling": grant.maximum_speed_mps, "reduced_ceiling": grant.reduced_speed_mps or 0.0}
        numbers["least_payload"], numbers["most_payload"] = grant.permitted_payload_kg or (-math.inf, math.inf)
        numbers["most_traffic"] = math.inf if grant.maximum_traffic is None else grant.maximum_traffic
        numbers["opens_s"], numbers["closes_s"] = grant.hours or (0, DAY_S)
        for number, (least, most) in enumerate(grant.envelope.values()):
            numbers |= {f"least_{number}": least.value, f"most_{number}": most.value}
        return numbers | {f"after_{event}": self.terms.levels.get(event, Level.FULL) for event in EVENTS}

    def _wire_context(self, formulas: Conditions) -> dict[str, str]:
        context, grant, document = self._keys.context, self._grant, self._scenario.document
        needed = {"payload": grant.permitted_payload_kg is not None, "traffic": grant.maximum_traffic is not None}
        for key, is_needed in (needed | {"zone": bool(grant.zones), "emergency_stop": True}).items():
            if is_needed and getattr(context, key) is None:
                raise ConfigError(_LACKS_CONTEXT, key)
        rows = dict.fromkeys(_CONTEXT_UNITS, ZERO)
        for key, unit in _CONTEXT_UNITS.items():
            if text := getattr(context, key):
                with document.locating("authority", "context", key):
                    rows[key] = self._formula(formulas, key, text, unit)
        for key, text in (("zone", self._zone_condition()), ("emergency_stop", str(context.emergency_stop))):
            with document.locating("authority", "context", key):
                rows[key] = self._formula(formulas, key, text, None)
        if isinstance(context.zone, str):
            self._context["zone"]["formula"] = context.zone
        named = [context.zone] if isinstance(context.zone, str) else context.zone or ()
        self._context["zone"]["names"] = [name for name in named if name in grant.zones]
        for name in (name for name in context.envelope if name not in grant.envelope):
            raise ConfigError(f"is not in the manifest's envelope. {suggest(name, grant.envelope)}", "envelope", name)
        for number, (name, (least, _)) in enumerate(grant.envelope.items()):
            with document.locating("authority", "context", "envelope", name):
                if name not in context.envelope and name not in formulas.units:
                    raise ConfigError(_LACKS_CONTEXT)
                text, unit = context.envelope.get(name, name), str(least.dimension)
                rows[f"variable_{number}"] = self._formula(formulas, f"envelope.{name}", text, unit)
        return rows

    def _zone_condition(self) -> str:
        """In a zone of the grant, and in no other."""
        zone, granted = self._keys.context.zone, self._grant.zones
        if not granted or not isinstance(zone, dict):
            return str(not granted or zone in granted)
        inside = " or ".join(f"({text})" for name, text in zone.items() if name in granted)
        outside = "".join(f" and not ({text})" for name, text in zone.items() if name not in granted)
        return f"({inside}){outside}" if inside else "false"

    def _formula(self, formulas: Conditions, key: str, text: str, unit: str | None) -> str:
        """With no unit it is a condition."""
        row, is_measured = self._program.signal(f"authority.context.{key}", unit or ""), False
        if unit is None and text.lower() in ("true", "false"):
            self._program.set(row, text.lower() == "true")
        else:
            wired = formulas.condition(text, row) if unit is None else formulas.value(text, unit, row)
            is_measured = formulas.is_measured(wired)
        self._context[key] = {"formula": text, "measured": is_measured}
        return row

    def _check_parts(self, parts: Sequence[BoundComponent]) -> None:
        document = self._scenario.document
        if not self._modes:
            raise document.error(("authority",), "guards the commands of axes, and the policy gives none. Delete it.")
        for part in parts:
            for field, signal in part.inputs.items() if part.key == "world" else ():
                if signal in self._policy.outputs.values():
                    around = f"is {signal}, by which the policy would act around the kernel. Connect readback."
                    raise document.error(("world", "connect", field), around)
            if part.key == "world" and (shared := modes_of(self._scenario, self._rig, [part]).keys() & self._modes):
                raise document.error(("world",), f"commands {min(shared)}, which only the kernel may. Disconnect it.")
            if part.path == FALLBACK and part.design.hosted:
                raise document.error(FALLBACK, "is plain Python, which cannot answer in the same tick. Compile it.")
            if part.path == FALLBACK and modes_of(self._scenario, self._rig, [part]) != self._modes:
                wanted = ", ".join(f"{axis} in {mode.name.lower()} mode" for axis, mode in self._modes.items())
                raise document.error(FALLBACK, f"must command what the policy does: {wanted}.")
