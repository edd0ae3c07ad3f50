"""The wiring of one axis: its driver's blocks, and the harness's blocks around them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from twinrig.graph.axis import command, gearing, monitor, shared_stop, start_pose, stop_sequence
from twinrig.graph.axis.gearing import FEEDBACK_UNITS
from twinrig.graph.axis.rows import AxisRows, DriveRows
from twinrig.graph.axis.samples import Route, padded_tables, wire_sampling_decoder
from twinrig.graph.axis.sensors import SHAFT_FIELDS
from twinrig.graph.external import blocks, command_decoder
from twinrig.graph.external.modes import OPEN
from twinrig.graph.link.wiring import HostLink, ticks_per_poll
from twinrig.graph.plant.wiring import start_position
from twinrig.loop.axis import COMMAND, DRIVE_LIMITS, FEEDBACK, MEASURED, NEVER, SENT, SETPOINT, STAMPS, Activity, Mode
from twinrig.loop.block import Block
from twinrig.loop.instance import Memory
from twinrig.loop.io.frames import Hazard
from twinrig.loop.layout import Phase, Row
from twinrig.loop.program import RUN_ROWS, TRIP_WIRING, Program, Wiring
from twinrig.schema.check import Expectation
from twinrig.schema.rig import Rig
from twinrig.schema.start import Start
from twinrig.sdk.driver import SetpointField

BEFORE_STOP = Phase.SETUP | Phase.RUNNING
ISSUED_TIME = "policy:issued_time"
_SEEN_SIGNALS = ("position", "velocity", "torque", "current", "state", "error", "age")
_SLOW_VALUE_AGE_S = 1.0
_ROUNDING = 1e-3  # of a limit, or of a radian: a smaller difference on the wire does not count as a clamp
_BRAKING_FRACTION = 0.5  # of the deceleration that the torque limit gives the twin's inertia

# Adds steps that overwrite what an axis's previous step wrote.
Override = Callable[["AxisWiring"], None]


def braking_deceleration(rig: Rig, axis: str) -> float:
    """Return the deceleration that a stop can rely on, in rad/s^2. On a bench, no change to the twin can raise it."""
    limits, twins = rig.axes[axis].limits, (rig.twins.get(axis), rig.written_twins.get(axis))
    inertia = max(getattr(twin, "inertia", 0.0) + getattr(twin, "load_inertia", 0.0) for twin in twins)
    if joint := rig.modelled_joint(axis):
        inertia += joint.greatest_inertia
    return limits.deceleration or (_BRAKING_FRACTION * limits.torque / inertia if inertia else math.inf)


class AxisWiring:
    """A builder of one axis's steps. `graph.pipeline` calls its methods in the order of the tick."""

    def __init__(self, program: Program, rig: Rig, name: str) -> None:
        self._program, self._rig, self.name = program, rig, name
        self.rows = rows = AxisRows(name)
        self._axis = axis = rig.axes[name]
        self._blocks = axis.blocks()
        self._tables = [program.values(table) for table in self._blocks.tables]
        self.number = list(rig.axes).index(name)
        period_s = program.period_ns / 1e9
        poll_ticks = ticks_per_poll(axis, period_s)
        # However slow the loop, a reply needs a poll and the tick after it.
        self.max_age_s = max(axis.limits.readback_age, 3 * poll_ticks * period_s)
        self._max_status_age_s = max(self.max_age_s, 3 * axis.status_period_s)
        self.max_ages_s = dict.fromkeys(gearing.AGES, max(self._max_status_age_s, _SLOW_VALUE_AGE_S))
        self.max_ages_s |= {"age": self.max_age_s, "torque_age": self.max_age_s, "status_age": self._max_status_age_s}
        self._constants = {"axis": self.number, "ratio": axis.ratio, "poll_every": poll_ticks, "own_frames_only": False}
        self._constants |= {"watchdog_s": axis.watchdog or math.inf, **axis.constants()}
        self._sent_inputs = rows.wire.wiring_as("sent_", SENT)
        for row in (rows.origin, rows.engaged, rows.watched, rows.brake_engaged, rows.holding, rows.must_coast):
            program.set(row, 0.0)
        program.set(rows.requested_activity, Activity.SILENT)
        program.set(rows.keeps_limits, axis.needs_arming)
        program.set(rows.command_fault_time, NEVER)

    def row(self, name: str) -> str:
        return self.rows.row(name)

    def _add_driver_step(
        self, step: str, block: Block, reads: Wiring, writes: Wiring, frames: Memory, **constants: float
    ) -> None:
        memories = [frames, *self._tables][: len(block.memories)]
        self._program.add(self.rows.label(step), block, reads, writes, self._constants | constants, memories)

    def decode_feedback(
        self, frames: Memory, *, seen: bool = False, override: Override | None = None, link: HostLink | None = None
    ) -> None:
        """Decode the feedback for limits and checks, or with `seen` the feedback that the policy gets.

        Give `link` if `frames` came straight from it.
        """
        program, rows, decoder = self._program, self.rows, self._blocks.decode_feedback
        drive, signals = (rows.seen_drive, rows.seen) if seen else (rows.drive, rows.feedback)
        for field in FEEDBACK:
            program.set(drive.row(field), math.nan if field in MEASURED else NEVER if field in STAMPS else 0.0)
        if seen and not self._axis.needs_arming:
            # Without arming, no feedback shows the axis at rest before a fault can hold that feedback back.
            for field in ("position", "velocity", "torque", "current", *STAMPS):
                program.set(drive.row(field), 0.0)
            program.set(drive.position, start_position(self._rig, self.name))
        writes = drive.wiring(decoder.writes)
        writes |= {field: program.set(drive.row(f"new_{field}"), math.nan) for field in gearing.SLOW}
        for field in gearing.SLOW_STAMPS:
            program.set(drive.row(field), NEVER)
        for field, unit in self._blocks.extra_signals.items():
            writes[field] = program.signal(signals.row(field), unit, math.nan)
            if field in self._blocks.unmodelled_signals and self._rig.emulates(self.name):
                writes[field] = drive.row(field)  # the signal stays NaN, whatever filler the emulator sends
        if link and link.port and self._axis.role != "served":  # a served axis's state is read from its model
            wire_sampling_decoder(
                program,
                self._rig,
                rows,
                link,
                decoder,
                reads=self._sent_inputs,
                writes=writes,
                parameters=self._constants,
                tables=self._tables,
                routes=self._routes(),
                axis_rows={"origin": rows.origin, "watched": rows.watched, "must_coast": rows.must_coast},
            )
        else:
            self._add_driver_step("decode_seen" if seen else "decode", decoder, self._sent_inputs, writes, frames)
        if override:
            override(self)
        program.add(drive.label("stamp"), gearing.stamp_slow_values, "", drive.prefix)
        self.convert_feedback(drive, seen=seen)

    def _routes(self) -> list[Route]:
        """Map the decoder's outputs to signals, as `gearing.convert_feedback` does for the newest sample."""
        name, ratio, reference = self.name, self._axis.ratio, self._axis.truth
        measured = self._rig.sensors[reference].blocks().signals if reference else {}
        scales = {"position": 1 / ratio, "velocity": 1 / ratio, "torque": ratio, "current": math.copysign(1, ratio)}
        routes = []
        for field in (*MEASURED, "state", "error", *self._blocks.extra_signals):
            route = Route(field, self.rows.feedback.row(field), scales.get(field, 1.0), field == "position", name)
            if reference and field in SHAFT_FIELDS:
                signal = self.rows.drive_feedback.row(field)
                routes.append(replace(route, signal=signal, limited_axis=None if route.has_origin else name))
                if field in measured or (field == "velocity" and "position" in measured):
                    continue
            routes.append(route)
        return routes

    def convert_feedback(self, drive: DriveRows, *, seen: bool) -> None:
        """Convert decoded feedback to the axis's signals, or with `seen` to its `seen` signals."""
        signals = self.rows.seen if seen else self.rows.feedback
        for field, unit in FEEDBACK_UNITS.items():
            if field in _SEEN_SIGNALS or not seen:
                self._program.signal(signals.row(field), self._axis.unit(unit))
        reads = drive.wiring((*FEEDBACK, *gearing.SLOW_STAMPS)) | {"origin": self.rows.origin}
        writes = signals.wiring(FEEDBACK_UNITS)
        if self._axis.truth and not seen:
            for field in (*SHAFT_FIELDS, "age"):
                writes[field] = self._program.signal(
                    self.rows.drive_feedback.row(field), self._axis.unit(FEEDBACK_UNITS[field])
                )
        self._program.add(signals.label(":convert"), gearing.convert_feedback, reads, writes, self._constants)

    def monitor(self, expectations: Sequence[Expectation], *, is_external: bool) -> None:
        """Monitor the limits and the drive's events. `is_external` means that an external controller commands it."""
        if self._axis.role != "observed":
            self._monitor_limits(is_external)
        self._monitor_events(expectations, is_external)

    def _monitor_limits(self, is_external: bool) -> None:
        program, rows, limits = self._program, self.rows, self._axis.limits
        bounds = {
            "axis": self.number,
            "velocity": limits.velocity,
            "torque": self._axis.trip_torque,
            "deceleration": braking_deceleration(self._rig, self.name),
            "temperature": limits.temperature,
            "max_slow_age": self.max_ages_s["temperature_age"],
        }
        bounds["position_low"], bounds["position_high"] = limits.position
        bounds["voltage_low"], bounds["voltage_high"] = limits.bus_voltage
        reads = rows.feedback.wiring(FEEDBACK_UNITS) | {"watched": rows.watched}
        reads |= {"requested_activity": rows.requested_activity, "command_fault_time": rows.command_fault_time}
        writes = TRIP_WIRING | {"must_coast": rows.must_coast}
        writes |= {"violation": rows.violation, "violating_value": rows.violating_value}
        if is_external:  # the controller need not poll the torque, and then only the drive's own limit applies
            reads["torque_age"] = program.set(rows.row("unpolled"), math.inf)
        program.add(rows.label("limits"), monitor.monitor_limits, reads, writes, bounds, phases=BEFORE_STOP)
        if self._axis.truth:  # the drive's own feedback must stay within the limits too
            reads |= rows.drive_feedback.wiring(("velocity", "torque"))
            writes |= rows.drive.wiring(("violation", "violating_value"))
            program.add(rows.label("drive_limits"), monitor.monitor_limits, reads, writes, bounds, phases=BEFORE_STOP)

    def _monitor_events(self, expectations: Sequence[Expectation], is_external: bool) -> None:
        program, rows = self._program, self.rows
        rules = {"axis": self.number, "max_age": self.max_age_s, "max_status_age": self._max_status_age_s}
        rules["grace_s"] = self._axis.status_period_s + self.max_age_s  # the longest that a trip takes to be reported
        rules["announces_reboot"] = self._axis.announces_reboot
        for event in monitor.EVENTS:
            starts = [expected.after for expected in expectations if expected.event == event]
            rules |= {f"{event}_count": len(starts), f"{event}_after": min(starts, default=0.0)}
        reads = rows.feedback.wiring(FEEDBACK_UNITS) | {"cause": rows.drive.cause, "reboots": rows.drive.reboots}
        reads["command_fault_time"] = rows.command_fault_time
        writes = TRIP_WIRING | {"requested_activity": rows.requested_activity}
        writes |= {event: program.signal(rows.events.row(event), "") for event in monitor.EVENTS}
        if is_external:
            reads |= {"open": OPEN, "command_age": rows.command.age, "command_enabled": rows.command.enabled}
            reads["addressed_time"] = program.default(rows.addressed_time, NEVER)
            reads["injected_fault"] = program.default(rows.emulator.injected_fault, 0.0)
            writes["must_coast"] = rows.must_coast
            rules["ends_run"] = self._axis.role != "observed"
        block = blocks.monitor_external_events if is_external else monitor.monitor_events
        program.add(rows.event_monitor, block, reads, writes, rules, phases=BEFORE_STOP)

    def begin_command(self, modes: Sequence[Mode]) -> None:
        """Copy the policy's command to the rows that the actuator faults change. A procedure may have several modes."""
        program, rows, limits, mode = self._program, self.rows, self._axis.limits, max(modes)
        reads = rows.command.wiring(SETPOINT)
        for field, row in reads.items():
            if _is_used_in(mode, field):
                program.signal(row, self._axis.unit(SETPOINT[field]))
            else:
                program.set(row, 0.0)
        reads |= {"issued_time": ISSUED_TIME, "requested_activity": rows.requested_activity}
        reads["mode"] = program.set(rows.command.mode, mode)
        for row in (rows.command.mode, rows.sent.row("mode")) if len(modes) > 1 else ():
            program.signal(row, "")
        writes = self.requested_command | {"age": program.signal(rows.command.age, "s")}
        defaults = {"torque_limit": limits.torque, "velocity_limit": limits.velocity}
        program.add(rows.label("begin"), command.begin_command, reads, writes, defaults, phases=Phase.RUNNING)

    @property
    def requested_command(self) -> dict[str, str]:
        """The rows of the command that the actuator faults change."""
        return self.rows.requested.wiring((*COMMAND, "commanding"))

    def limit_command(self, *, is_driven: bool) -> None:
        """Apply the rig's limits. Only an axis that the scenario drives records the signal `clamped`."""
        program, rows, limits = self._program, self.rows, self._axis.limits
        reads = self.requested_command | {"age": rows.command.age, "origin": rows.origin}
        for row in reads.values():
            program.default(row, 0.0)
        clamped = program.signal(rows.clamped, "") if is_driven else rows.row("clamped")
        writes = rows.limited.wiring(COMMAND) | TRIP_WIRING | {"clamped": clamped}
        bounds = {**self._constants, "torque": limits.torque, "velocity": limits.velocity, **self._axis.gain_limits}
        bounds["position_low"], bounds["position_high"] = limits.position
        bounds["max_age"] = max(limits.command_age, 3 * program.period_ns / 1e9)
        program.add(rows.label("limit"), command.limit_command, reads, writes, bounds)

    def encode(self, link: HostLink, override: Override | None = None, start: Start | None = None) -> None:
        """Choose the activity, which the stop sequence may do, and encode this tick's frames."""
        rows = self.rows
        self._choose_activity(link)
        if start and self._axis.needs_arming and self.name in self._rig.start_positions:
            self._approach_pose(start)
        if override:
            override(self)
        reads = rows.limited.wiring(COMMAND) | {"activity": rows.activity, "keeps_limits": rows.keeps_limits}
        reads |= self._sent_inputs | rows.drive.wiring_as("drive_", FEEDBACK)
        self._add_driver_step("encode", self._blocks.encode, reads, rows.row("encoder."), link.fresh)

    def _approach_pose(self, start: Start) -> None:
        rows, axis = self.rows, self._axis
        reads = {"approaching": self._program.set(rows.approaching, 0.0), "origin": rows.origin}
        reads |= {"requested_activity": rows.requested_activity, "drive_position": rows.drive.position}
        writes = rows.limited.wiring(("mode", *SETPOINT)) | {"activity": rows.activity}
        pose = {"position": self._rig.start_positions[self.name], "within_s": start.within, "ratio": axis.ratio}
        pose |= {"mode": Mode.IMPEDANCE if start.kp else axis.hold_mode, **start.gains_of(self._rig, self.name)}
        self._program.add(rows.label("approach"), start_pose.approach_pose, reads, writes, pose, phases=Phase.SETUP)

    def _choose_activity(self, link: HostLink) -> None:
        rows, axis, stop = self.rows, self._axis, self._axis.stop
        reads = rows.feedback.wiring(FEEDBACK_UNITS) | {
            "requested_activity": rows.requested_activity,
            "engaged": rows.engaged,
            "brake_engaged": rows.brake_engaged,
            "holding": rows.holding,
            "must_coast": rows.must_coast,
            "keeps_limits": rows.keeps_limits,
            "cause": rows.drive.cause,
            "drive_position": rows.drive.position,
            "port_lost": link.lost_row,
            "is_settled": self._program.default(shared_stop.WIRING["is_settled"], 0.0),
        }
        if axis.truth:
            reads["velocity"] = rows.worst_velocity
        writes = rows.stop.wiring(stop_sequence.choose_activity.writes) | {"unstopped": RUN_ROWS[Row.UNSTOPPED]}
        writes |= rows.limited.wiring(("mode", *SETPOINT, "torque_limit")) | shared_stop.WIRING
        parameters = {
            "axis": self.number,
            "brakes": stop.method != "coast",
            "holds": stop.method == "hold",
            "kd": (stop.kd or 0.0) / axis.gear_ratio**2,
            "rest_velocity": stop.rest_velocity,
            "velocity_limit": axis.limits.velocity,
            "ratio": axis.ratio,
            "park_position": stop.park.position if stop.park else 0.0,
            "park_velocity": stop.park.velocity if stop.park else 0.0,
            "park_tolerance": stop.park.tolerance if stop.park else 0.0,
            "brake_within": stop.brake.within if stop.brake else 0.0,
            "idle_within": max(stop.idle_within, self._max_status_age_s),
            "rest_within": stop.rest_within,
            "max_age": self.max_age_s,
            "max_status_age": self._max_status_age_s,
            "hold_mode": axis.hold_mode,
            "feedback_lag_s": axis.feedback_lag_s,
            "backs_off": axis.needs_arming,
            "max_voltage": axis.limits.bus_voltage[1],
            "trip_torque": axis.trip_torque,
            "position_low": axis.limits.position[0],
            "position_high": axis.limits.position[1],
            "deceleration": braking_deceleration(self._rig, self.name),
        }
        self._program.add(rows.stop.step, stop_sequence.choose_activity, reads, writes, parameters)

    def compare_encoded(self, frames: Memory, modes: Sequence[Mode]) -> None:
        """Decode this tick's frames before any link fault, and record a clamp if they differ from the command."""
        rows, limits, gear = self.rows, self._axis.limits, self._axis.gear_ratio
        self._add_driver_step(
            "decode_encoded", self._blocks.decode_commands, "", rows.encoded.prefix, frames, own_frames_only=True
        )
        fields = [self._axis.setpoint_fields(mode) for mode in modes]
        radian = gear * self._axis.travel_m_per_rad if self._axis.travel_m_per_rad else 1.0
        spans = {"position": radian, "velocity": limits.velocity * gear, "torque": limits.torque / gear}
        tolerances = {
            f"{name}_step": max(one.get(name, SetpointField()).step for one in fields)
            + _ROUNDING * spans.get(name, 0.0)
            for name in SETPOINT
        }
        reads = rows.limited.wiring_as("limited_", SETPOINT) | rows.encoded.wiring_as("encoded_", SETPOINT)
        self._program.add(
            rows.label("compare"),
            command.compare_encoded,
            reads | rows.limited.wiring(["mode"]),
            {"clamped": rows.clamped},
            tolerances | {"axis": self.number},
            [frames],
            phases=Phase.RUNNING,
        )

    def clamp_to_protocol(self, modes: Sequence[Mode]) -> None:
        """Give a simulated axis the setpoint ranges of the protocol that it replaces."""
        rows = self.rows
        for mode in modes:
            fields = {name: self._axis.setpoint_fields(mode).get(name, SetpointField()) for name in SETPOINT}
            bounds = {f"{name}_{side}": getattr(one, side) for name, one in fields.items() for side in ("low", "high")}
            if any(map(math.isfinite, bounds.values())):
                self._program.add(
                    rows.label(f"ranges.{mode.name.lower()}"),
                    command.clamp_to_ranges,
                    "",
                    rows.limited.wiring(SETPOINT) | {"clamped": rows.clamped},
                    bounds,
                    phases=Phase.RUNNING,
                    gate=rows.in_mode(mode) if len(modes) > 1 else RUN_ROWS[Row.ACTIVE],
                )

    def filter_hazards(self, frames: Memory) -> None:
        """Block the external controller's frames that the rig does not allow through a gateway."""
        program, rows, axis, marker = self._program, self.rows, self._axis, self._blocks.mark_hazards
        assert marker
        limits = {
            "max_torque_nm": axis.limits.torque / axis.gear_ratio,
            "max_velocity_rad_s": axis.limits.velocity * axis.gear_ratio,
        }
        memories = [frames, *self._tables][: len(marker.memories)]
        program.add(rows.label("mark"), marker, "", "", self._constants | limits, memories)
        rules = {"axis": self.number, "allowed": sum(Hazard[name.upper()] for name in set(axis.gateway_allows))}
        program.add(rows.label("screen"), blocks.block_hazards, {"open": OPEN}, rows.blocked.prefix, rules, [frames])

    def decode_external_commands(self, frames: Memory) -> None:
        rows, memories = self.rows, [frames, *padded_tables(self._program, self._tables)]
        block = command_decoder.frame_by_frame(self._blocks.decode_commands)
        self._program.add(rows.label("decode_heard"), block, "", rows.external.prefix, self._constants, memories)

    def decode_sent(self, frames: Memory, mode: Mode) -> None:
        """Decode the frames that reached the wire into the `sent` signals."""
        rows = self.rows
        self._add_driver_step("decode_sent", self._blocks.decode_commands, "", rows.wire.prefix, frames)
        for field, unit in {**SETPOINT, "torque_limit": DRIVE_LIMITS["torque_limit"], "enabled": ""}.items():
            if mode and _is_used_in(mode, field):
                self._program.signal(rows.sent.row(field), self._axis.unit(unit))
        reads = rows.wire.wiring(SENT) | {"origin": rows.origin}
        self._program.add(rows.label("sent"), gearing.convert_sent, reads, rows.sent.prefix, self._constants)


def _is_used_in(mode: Mode, field: str) -> bool:
    return mode == Mode.IMPEDANCE or field not in ("kp", "kd")


def wire_decoders(program: Program, rig: Rig, name: str, commands: Memory, feedback: Memory) -> AxisWiring:
    """Wire only an axis's decoders, to read recorded frames.

    The signals are the drive's own feedback, since the frames hold no reference sensor, and every field of a command.
    """
    without_sensor = rig.axes[name].model_copy(update={"truth": None})
    wiring = AxisWiring(program, replace(rig, axes={**rig.axes, name: without_sensor}), name)
    wiring.decode_sent(commands, Mode.IMPEDANCE)
    wiring.decode_feedback(feedback)
    return wiring
