"""Wires one axis: its driver, and the harness's blocks around it.

Wires an axis's decoders alone, to read frames that were recorded.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from twinrig.graph.axis import command, gearing, monitor, stop_sequence
from twinrig.graph.axis.reference_sensor import TRUE_FIELDS
from twinrig.graph.axis.samples import Route, padded_tables, wire_sampling_decoder
from twinrig.graph.emulation.wiring import emulator_row
from twinrig.graph.external import blocks, command_decoder
from twinrig.graph.link.wiring import HostLink, poll_every
from twinrig.loop.axis import COMMAND, DRIVE_LIMITS, FEEDBACK, MEASURED, NEVER, SENT, SETPOINT, STAMPS, Activity, Mode
from twinrig.loop.block import Block
from twinrig.loop.instance import Memory
from twinrig.loop.io.frames import Hazard
from twinrig.loop.layout import Phase, Row
from twinrig.loop.program import RUN_ROWS, TRIP_WIRING, Program, Wiring, prefixed
from twinrig.schema.check import Expectation
from twinrig.schema.rig import Rig
from twinrig.sdk.driver import SetpointField

BEFORE_STOP = Phase.SETUP | Phase.RUNNING
ISSUED_TIME = "policy:issued_time"
SEEN = ("position", "velocity", "torque", "current", "state", "error", "age")
_SLOW_VALUE_AGE_S = 1.0
_ROUNDING = 1e-3  # of a limit, or of a radian: a smaller difference on the wire is no clamp
_BRAKING_SHARE = 0.5  # of what the torque limit would give the twin's inertia


def braking_deceleration(rig: Rig, axis: str) -> float:
    """Return what a stop can count on, in rad/s^2. On a bench, no change to the twin can raise it."""
    limits, twins = rig.axes[axis].limits, (rig.twins.get(axis), rig.written_twins.get(axis))
    inertia = max(getattr(twin, "inertia", 0.0) + getattr(twin, "load_inertia", 0.0) for twin in twins)
    return limits.deceleration or (_BRAKING_SHARE * limits.torque / inertia if inertia else math.inf)


class AxisWiring:
    def __init__(self, program: Program, rig: Rig, name: str) -> None:
        self._program, self._rig, self.name = program, rig, name
        self._axis = axis = rig.axes[name]
        self._blocks = axis.blocks()
        self._tables = [program.values(table) for table in self._blocks.tables]
        self.number = list(rig.axes).index(name)
        period_s = program.period_ns / 1e9
        every = poll_every(axis, period_s)
        # However slow the loop, an answer needs a poll and the tick after it.
        self.max_age_s = max(axis.limits.readback_age, 3 * every * period_s)
        self._max_status_age_s = max(self.max_age_s, 3 * axis.status_period_s)
        self.max_ages_s = dict.fromkeys(gearing.AGES, max(self._max_status_age_s, _SLOW_VALUE_AGE_S))
        self.max_ages_s |= {"age": self.max_age_s, "torque_age": self.max_age_s, "status_age": self._max_status_age_s}
        self._constants = {"axis": self.number, "ratio": axis.ratio, "poll_every": every}
        self._constants |= {"watchdog_s": axis.watchdog or math.inf, **axis.constants()}
        for row in ("origin", "engaged", "watched", "brake_engaged", "holding", "must_coast"):
            program.set(self.row(row), 0.0)
        program.set(self.row("requested_activity"), Activity.SILENT)
        program.set(self.row("keeps_limits"), axis.needs_arming)
        program.set(self.row("command_fault_time"), NEVER)

    def row(self, name: str) -> str:
        return f"{self.name}:{name}"

    @property
    def _sent(self) -> dict[str, str]:
        return {f"sent_{field}": self.row(f"wire.{field}") for field in SENT}

    def _add(self, label: str, block: Block, reads: Wiring, writes: Wiring, frames: Memory) -> None:
        """One of the driver's own blocks."""
        memories = [frames, *self._tables][: len(block.memories)]
        self._program.add(self.row(label), block, reads, writes, self._constants, memories)

    def decode(
        self,
        frames: Memory,
        seen: bool = False,
        overrule: Callable[["AxisWiring"], None] | None = None,
        link: HostLink | None = None,
    ) -> None:
        """Decode the true readback, or with `seen` what the policy is shown. Give `link` if `frames` came from it."""
        program, raw = self._program, self.row("seen_drive." if seen else "drive.")
        for field in FEEDBACK:
            program.set(raw + field, math.nan if field in MEASURED else NEVER if field in STAMPS else 0.0)
        for field in (
            ("position", "velocity", "torque", "current", *STAMPS) if seen and not self._axis.needs_arming else ()
        ):
            program.set(raw + field, 0.0)  # there is no arming to show it at rest, before a fault holds readback back
        writes = prefixed(raw, self._blocks.decode_feedback.writes)
        writes |= {field: program.set(f"{raw}new_{field}", math.nan) for field in gearing.SLOW}
        for field in gearing.SLOW_STAMPS:
            program.set(raw + field, NEVER)
        for field, unit in self._blocks.extra_signals.items():
            writes[field] = program.signal(f"{self.name}{'.seen' if seen else ''}.{field}", unit, math.nan)
            if field in self._blocks.unmodelled_signals and self._rig.emulates(self.name):
                writes[field] = raw + field  # the signal stays NaN, whatever filler the emulator sends
        decoder = self._blocks.decode_feedback
        if link and link.port and self._axis.role != "served":  # whose true state is read from its model
            wiring = (self._sent, writes, self._constants, self._tables)
            rows = prefixed(self.row(""), ("origin", "watched", "must_coast"))
            wire_sampling_decoder(program, self._rig, self.name, link, decoder, wiring, self._routes(), rows)
        else:
            self._add("decode_seen" if seen else "decode", decoder, self._sent, writes, frames)
        if overrule:
            overrule(self)
        program.add(f"{raw}stamp", gearing.stamp_slow_values, "", raw)
        self.convert(raw, seen)

    def _routes(self) -> list[Route]:
        """Map the decoder's outputs to signals, as `convert_feedback` does for the newest sample."""
        name, ratio, reference = self.name, self._axis.ratio, self._axis.truth
        measured = self._rig.sensors[reference].blocks().signals if reference else {}
        scales = {"position": 1 / ratio, "velocity": 1 / ratio, "torque": ratio, "current": math.copysign(1, ratio)}
        routes = []
        for field in (*MEASURED, "state", "error", *self._blocks.extra_signals):
            route = Route(field, f"{name}.{field}", scales.get(field, 1.0), field == "position", name)
            if reference and field in TRUE_FIELDS:
                routes.append(
                    replace(route, signal=f"{name}.drive.{field}", limited_axis=None if route.has_origin else name)
                )
            is_replaced = field in TRUE_FIELDS and (
                field in measured or (field == "velocity" and "position" in measured)
            )
            routes += [] if is_replaced else [route]
        return routes

    def convert(self, raw: str, seen: bool) -> None:
        public = f"{self.name}.seen." if seen else f"{self.name}."
        for field, unit in gearing.READBACK.items():
            if field in SEEN or not seen:
                self._program.signal(public + field, unit)
        reads = prefixed(raw, (*FEEDBACK, *gearing.SLOW_STAMPS)) | {"origin": self.row("origin")}
        writes = prefixed(public, gearing.READBACK)
        for field in (*TRUE_FIELDS, "age") if self._axis.truth and not seen else ():
            writes[field] = self._program.signal(f"{self.name}.drive.{field}", gearing.READBACK[field])
        self._program.add(f"{public}:convert", gearing.convert_feedback, reads, writes, self._constants)

    def watch(self, expectations: Sequence[Expectation], left_open: str | None = None) -> None:
        """`left_open` is the row that is 1 once a controller outside has the drive."""
        if self._axis.role != "observed":
            self._watch_limits(polls=not left_open)
        self._watch_events(expectations, left_open)

    def _watch_limits(self, *, polls: bool) -> None:
        program, limits = self._program, self._axis.limits
        public = prefixed(f"{self.name}.", gearing.READBACK)
        bounds = {
            "axis": self.number,
            "velocity": limits.velocity,
            "torque": self._axis.trip_torque,
            "deceleration": braking_deceleration(self._rig, self.name),
            "temperature": limits.temperature,
            "max_slow_age": self.max_ages_s["temperature_age"],
            **dict(zip(("position_low", "position_high"), limits.position, strict=True)),
            **dict(zip(("voltage_low", "voltage_high"), limits.bus_voltage, strict=True)),
        }
        writes = TRIP_WIRING | prefixed(self.row(""), ("must_coast", "violation", "violating_value"))
        reads = public | prefixed(self.row(""), ("watched", "requested_activity", "command_fault_time"))
        if not polls:  # another need not ask for the torque, which the drive's own limit then has to hold
            reads["torque_age"] = program.set(self.row("unpolled"), math.inf)
        program.add(self.row("limits"), monitor.watch_limits, reads, writes, bounds, phases=BEFORE_STOP)
        if self._axis.truth:  # the drive's own word must keep to the limits too
            reads |= prefixed(f"{self.name}.drive.", ("velocity", "torque"))
            writes |= prefixed(self.row("drive."), ("violation", "violating_value"))
            program.add(self.row("drive_limits"), monitor.watch_limits, reads, writes, bounds, phases=BEFORE_STOP)

    def _watch_events(self, expectations: Sequence[Expectation], left_open: str | None) -> None:
        program, public = self._program, prefixed(f"{self.name}.", gearing.READBACK)
        rules = {"axis": self.number, "max_age": self.max_age_s, "max_status_age": self._max_status_age_s}
        rules["excuse_s"] = self._axis.status_period_s + self.max_age_s  # until its report of a trip must have come
        rules["announces_reboot"] = self._axis.announces_reboot
        for event in monitor.EVENTS:
            starts = [expected.after for expected in expectations if expected.event == event]
            rules |= {f"{event}_count": len(starts), f"{event}_after": min(starts, default=0.0)}
        reads = (
            public | prefixed(self.row("drive."), ("cause", "reboots")) | prefixed(self.row(""), ["command_fault_time"])
        )
        writes = TRIP_WIRING | {"requested_activity": self.row("requested_activity")}
        writes |= {event: program.signal(f"{self.name}.events.{event}", "") for event in monitor.EVENTS}
        if left_open:
            reads |= {"open": left_open, "command_age": f"{self.name}.command.age"}
            reads["command_enabled"] = f"{self.name}.command.enabled"
            reads["addressed_time"] = program.default(self.row("addressed_time"), NEVER)
            reads["injected_fault"] = program.default(emulator_row(self.name, "injected_fault"), 0.0)
            writes["must_coast"] = self.row("must_coast")
            rules["ends_run"] = self._axis.role != "observed"
        watching = blocks.watch_left_drive if left_open else monitor.watch_drive
        program.add(self.row("events"), watching, reads, writes, rules, phases=BEFORE_STOP)

    def begin_command(self, mode: Mode) -> None:
        program, limits = self._program, self._axis.limits
        reads = {field: f"{self.name}.command.{field}" for field in SETPOINT}
        for field, row in reads.items():
            (program.signal(row, SETPOINT[field]) if _is_part_of(mode, field) else program.set(row, 0.0))
        reads |= {"issued_time": ISSUED_TIME, "requested_activity": self.row("requested_activity")}
        writes = self.asked | {"age": program.signal(f"{self.name}.command.age", "s")}
        fixed = {"mode": mode, "torque_limit": limits.torque, "velocity_limit": limits.velocity}
        program.add(self.row("begin"), command.begin_command, reads, writes, fixed, phases=Phase.RUNNING)

    @property
    def asked(self) -> dict[str, str]:
        """The rows of the command that the actuator faults work on."""
        return prefixed(self.row("asked."), (*COMMAND, "commanding"))

    def limit(self, driven: bool) -> None:
        program, limits = self._program, self._axis.limits
        reads = self.asked | {"age": f"{self.name}.command.age", "origin": self.row("origin")}
        for row in reads.values():
            program.default(row, 0.0)
        clamped = program.signal(f"{self.name}.clamped", "") if driven else self.row("clamped")
        writes = prefixed(self.row("order."), COMMAND) | TRIP_WIRING | {"clamped": clamped}
        bounds = {**self._constants, "torque": limits.torque, "velocity": limits.velocity}
        bounds |= {"position_low": limits.position[0], "position_high": limits.position[1]}
        bounds |= self._axis.gain_limits
        bounds["max_age"] = max(limits.command_age, 3 * program.period_ns / 1e9)
        program.add(self.row("limit"), command.limit_command, reads, writes, bounds)

    def encode(self, link_name: str, frames: Memory, overrule: Callable[["AxisWiring"], None] | None = None) -> None:
        stop = self._axis.stop
        reads = prefixed(f"{self.name}.", gearing.READBACK) | prefixed(
            self.row(""), ("requested_activity", "engaged", "brake_engaged", "holding", "must_coast", "keeps_limits")
        )
        reads |= {"cause": self.row("drive.cause"), "port_lost": f"{link_name}:lost"}
        reads["drive_position"] = self.row("drive.position")
        reads |= {"velocity": f"{self.name}.worst_velocity"} if self._axis.truth else {}
        writes = prefixed(self.row(""), stop_sequence.choose_activity.writes) | {"unstopped": RUN_ROWS[Row.UNSTOPPED]}
        writes |= prefixed(self.row("order."), ("mode", "position", "velocity", "torque", "torque_limit"))
        park = stop.park.model_dump() if stop.park else dict.fromkeys(("position", "velocity", "tolerance"), 0.0)
        rules = {f"park_{key}": value for key, value in park.items()} | {"ratio": self._axis.ratio}
        rules["brake_within"] = stop.brake.within if stop.brake else 0.0
        rules |= stop.model_dump() | {"axis": self.number, "brakes": stop.method == "brake"}
        rules |= {"velocity_limit": self._axis.limits.velocity, "max_age": self.max_age_s}
        rules |= {"hold_mode": self._axis.hold_mode, "feedback_lag_s": self._axis.feedback_lag_s}
        rules |= {"backs_off": self._axis.needs_arming, "deceleration": braking_deceleration(self._rig, self.name)}
        rules["position_low"], rules["position_high"] = self._axis.limits.position
        rules |= {"max_voltage": self._axis.limits.bus_voltage[1], "trip_torque": self._axis.trip_torque}
        rules["max_status_age"] = self._max_status_age_s
        rules["idle_within"] = max(stop.idle_within, self._max_status_age_s)
        self._program.add(self.row("stop"), stop_sequence.choose_activity, reads, writes, rules)
        if overrule:
            overrule(self)
        reads = prefixed(self.row("order."), COMMAND) | prefixed(self.row(""), ("activity", "keeps_limits"))
        reads |= self._sent | {f"drive_{field}": self.row(f"drive.{field}") for field in FEEDBACK}
        self._add("encode", self._blocks.encode, reads, self.row("encoder."), frames)

    def compare_encoded(self, frames: Memory, mode: Mode) -> None:
        """Decode this tick's commands before any link fault, and record a clamp where they differ from the order."""
        self._add("decode_encoded", self._blocks.decode_commands, "", self.row("encoded."), frames)
        fields, limits = self._axis.setpoint_fields(mode), self._axis.limits
        gear = self._axis.gear_ratio
        spans = {"position": 1.0, "velocity": limits.velocity * gear, "torque": limits.torque / gear}
        tolerances = {f"{name}_step": fields.get(name, SetpointField()).step for name in SETPOINT}
        tolerances |= {f"{name}_step": tolerances[f"{name}_step"] + _ROUNDING * span for name, span in spans.items()}
        reads = {f"{kind}_{name}": self.row(f"{kind}.{name}") for kind in ("order", "encoded") for name in SETPOINT}
        self._program.add(
            self.row("compare"),
            command.compare_encoded,
            reads | {"mode": self.row("order.mode")},
            {"clamped": f"{self.name}.clamped"},
            tolerances | {"axis": self.number},
            [frames],
            phases=Phase.RUNNING,
        )

    def clamp_to_protocol(self, mode: Mode) -> None:
        """Give a simulated axis the ranges of the protocol that it stands in for."""
        fields = {name: self._axis.setpoint_fields(mode).get(name, SetpointField()) for name in SETPOINT}
        bounds = {f"{name}_{side}": getattr(field, side) for name, field in fields.items() for side in ("low", "high")}
        if any(map(math.isfinite, bounds.values())):
            writes = prefixed(self.row("order."), SETPOINT) | {"clamped": f"{self.name}.clamped"}
            self._program.add(self.row("ranges"), command.clamp_to_ranges, "", writes, bounds, phases=Phase.RUNNING)

    def after_all(self, frames: Memory) -> None:
        if self._blocks.after_all:
            self._add("after_all", self._blocks.after_all, "", self.row("after_all."), frames)

    def screen(self, frames: Memory, open_row: str) -> None:
        """Mark the controller's frames that the rig does not allow through a gateway as blocked."""
        axis, marker = self._axis, self._blocks.mark_hazards
        assert marker
        limits = {
            "most_torque": axis.limits.torque / axis.gear_ratio,
            "most_velocity": axis.limits.velocity * axis.gear_ratio,
        }
        memories = [frames, *self._tables][: len(marker.memories)]
        self._program.add(self.row("mark"), marker, "", "", self._constants | limits, memories)
        rules = {"axis": self.number, "allowed": sum(Hazard[name.upper()] for name in set(axis.gateway_allows))}
        self._program.add(
            self.row("screen"), blocks.block_hazards, {"open": open_row}, self.row("blocked."), rules, [frames]
        )

    def hear(self, frames: Memory, prefix: str) -> None:
        """The commands of a controller outside."""
        tables = padded_tables(self._program, self._tables)
        block = command_decoder.frame_by_frame(self._blocks.decode_commands)
        self._program.add(self.row("decode_heard"), block, "", prefix, self._constants, [frames, *tables])

    def note_sent(self, frames: Memory, mode: Mode) -> None:
        self._add("decode_sent", self._blocks.decode_commands, "", self.row("wire."), frames)
        for field, unit in {**SETPOINT, "torque_limit": DRIVE_LIMITS["torque_limit"], "enabled": ""}.items():
            if mode and (field not in SETPOINT or _is_part_of(mode, field)):
                self._program.signal(f"{self.name}.sent.{field}", unit)
        reads = prefixed(self.row("wire."), SENT) | {"origin": self.row("origin")}
        self._program.add(self.row("sent"), gearing.convert_sent, reads, f"{self.name}.sent.", self._constants)


def _is_part_of(mode: Mode, field: str) -> bool:
    return mode == Mode.IMPEDANCE or field not in ("kp", "kd")


def wire_decoders(program: Program, rig: Rig, name: str, commands: Memory, feedback: Memory) -> AxisWiring:
    """The signals are the drive's own word, with every field of a command, since no sensor is in the frames."""
    own_word = rig.axes[name].model_copy(update={"truth": None})
    wiring = AxisWiring(program, dataclasses.replace(rig, axes={**rig.axes, name: own_word}), name)
    wiring.note_sent(commands, Mode.IMPEDANCE)
    wiring.decode(feedback)
    return wiring
