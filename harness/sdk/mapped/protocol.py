"""Builds the pages and tables of a mapped drive, and refuses a mapping with which it could not run safely."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping

from twinrig.loop.axis import Mode
from twinrig.sdk.driver import Driver
from twinrig.sdk.mapped import decoders, requests
from twinrig.sdk.mapped.keys import DriveMapping
from twinrig.sdk.mapped.mapping import assign_modes, map_command, map_feedback
from twinrig.sdk.mapped.ranges import check_ranges
from twinrig.sdk.mapped.sequences import Sequences, longest_s_of
from twinrig.sdk.mapped.slots import FIRST_OWN_SLOT, MOTION_SLOTS, SETPOINTS, STATUS_SLOTS, Slot
from twinrig.sdk.messages.catalogue import Catalogue
from twinrig.sdk.messages.packing import FieldKind, Purpose
from twinrig.sdk.messages.pages import DEFAULT_PERIOD_S, MuxedMessage, PageBuilder
from twinrig.sdk.registers import Register
from twinrig.util.errors import ConfigError, ErrorCollector

_RESERVED_NAMES = ("age", "torque_age", "status_age", "clamped", "command", "sent", "seen", "twin", "ahead", "events")


def _fixed_values(page: MuxedMessage) -> dict[tuple[float, ...], float]:
    return {(row["lsb"], row["bits"], row["step"]): row["raw"] for row in page.fields if row["kind"] == FieldKind.MATCH}


class MappedProtocol:
    """Raises ConfigError with all the errors that do not depend on each other."""

    def __init__(self, axis: Driver, catalogue: Catalogue, mapping: DriveMapping) -> None:
        self.catalogue, self.mapping, self.extra_units = catalogue, mapping, dict[str, str]()
        builder, errors = PageBuilder(catalogue), ErrorCollector()
        map_command(builder, mapping.command, mapping.torque_constant, errors)
        self.error_names = map_feedback(builder, mapping.feedback, errors)
        self._map_extras(builder, errors)
        self.sequences = Sequences(builder, mapping, errors)
        requests.add_requests(builder, mapping, errors)
        self._check_keys(axis, errors)
        with errors:
            apart = requests.parameter_messages(mapping)
            builder.fix(
                {name: text for name, text in mapping.fixed.items() if name.partition(".")[0] not in apart}, "fixed"
            )
        errors.raise_all()

        # Send setpoints first, so that a drive never starts or changes mode with stale ones.
        self.pages = sorted(builder.pages(), key=lambda page: not page.slots & SETPOINTS)
        self._mark_event_pages(errors)
        self.registers: Mapping[str, Register] = {}
        with errors:
            requests.link_requests(self.pages, mapping)
            self.modes = assign_modes(self.pages, mapping.command)
            self._check_modes(axis, errors)
            self._check_periods(axis, errors)
        check_ranges(axis, mapping, self.pages, errors)
        with errors:
            self.steps = self.sequences.table(self.pages)
        with errors:
            self.parameter_pages = requests.parameter_pages(catalogue, mapping, self.pages)
            self.registers = requests.registers_of(catalogue, mapping)
            self._check_ids(errors)
        errors.raise_all()

    def _map_extras(self, builder: PageBuilder, errors: ErrorCollector) -> None:
        for slot, (name, keys) in enumerate(self.mapping.extra.items(), FIRST_OWN_SLOT):
            with errors:
                if name in (*decoders.decode_feedback.writes, *_RESERVED_NAMES):
                    raise ConfigError("is the name of a signal that every axis has. Rename it.", "extra", name)
                found = self.catalogue.find(keys.signal, "extra", name)
                scale = found.measure(keys, None)
                builder.add(found, False, found.number(FieldKind.READ_ONLY, slot, scale.value, keys.wraps))
                self.extra_units[name] = str(scale.dimension)

    def _mark_event_pages(self, errors: ErrorCollector) -> None:
        clear, sent = self.mapping.command.clear, self.sequences.sent_messages
        for page in (page for page in self.pages if page.name in sent or (clear and page.name == clear.signal)):
            page.row["purpose"] = Purpose.ON_EVENT
            if page.name in sent and any(slot < Slot.CONTROL for slot in page.slots):
                errors.add(
                    f"uses {page.name}, which is sent only by a sequence. Delete it from that `send`.", "command"
                )

    def _check_keys(self, axis: Driver, errors: ErrorCollector) -> None:
        """Refuse a mapping with which the drive could not be stopped, or its limits could not be monitored."""
        mapping, command, feedback = self.mapping, self.mapping.command, self.mapping.feedback
        currents = (command.current, command.current_limit, command.negative_current_limit)
        if not mapping.torque_constant and (any(currents) or (feedback.current and not feedback.torque)):
            errors.add("is missing, and a mapped current needs it. Give it, as in 0.04 N*m/A.", "torque_constant")
        if (command.negative_torque_limit or command.negative_current_limit) and not (
            command.torque_limit or command.current_limit
        ):
            errors.add("is missing, so only negative torque would be limited. Map it.", "command", "torque_limit")
        if feedback.state and not mapping.has_switch:
            fix = "Map `command.enable`, or move this signal to `extra`."
            errors.add(f"is mapped, but no command could make the drive idle. {fix}", "feedback", "state")
        if not feedback.state and not axis.watchdog_waiver:
            fix = "Map it, or give the reason for skipping the test as `watchdog_waiver`."
            errors.add(f"is missing, so the watchdog cannot be tested. {fix}", "feedback", "state")
        for key in ("temperature", "bus_voltage"):
            if key in axis.limits.model_fields_set and not getattr(feedback, key):
                errors.add(f"is missing, but `limits.{key}` needs it. Map it, or delete the limit.", "feedback", key)
        disabling_s = sum(longest_s_of(step, "disable_sequence") for step in mapping.disable_sequence[:-1])
        if disabling_s >= axis.stop.idle_within:
            errors.add(
                f"may take {disabling_s:g} s to reach its last step. Shorten it, or raise `stop.idle_within`.",
                "disable_sequence",
            )

    def _check_modes(self, axis: Driver, errors: ErrorCollector) -> None:
        command = self.mapping.command
        if not self.mapping.feedback.position and (max(self.modes) >= Mode.POSITION or not axis.zeroes_position):
            fix = "Position setpoints, position limits and `origin: drive` need it. Map it, or delete those."
            errors.add(f"is missing. {fix}", "feedback", "position")
        can_zero_torque = self.modes & {Mode.TORQUE, Mode.IMPEDANCE} or command.torque_limit or command.current_limit
        if not self.mapping.has_switch and not can_zero_torque:
            fix = "Map it, or `mode.off`, or a torque setpoint or limit."
            errors.add(f"is missing, so the torque could never be removed. {fix}", "command", "enable")

    def _check_ids(self, errors: ErrorCollector) -> None:
        """Refuse two messages of one direction that a receiver could not tell apart."""
        by_id = defaultdict(list)
        for page in (*self.pages, *self.parameter_pages):
            by_id[page.ids, page.blank.flags, page.row["to_drive"]].append(page)
        for first, other in (pair for pages in by_id.values() for pair in itertools.combinations(pages, 2)):
            own, others = _fixed_values(first), _fixed_values(other)
            if first.name != other.name and all(own[place] == others[place] for place in own.keys() & others.keys()):
                errors.add(
                    f"has {first.name} and {other.name}, which have the same id, {first.blank.id:#x}. Give each its "
                    "own, or different values under `fixed`.",
                    "command" if first.row["to_drive"] else "feedback",
                )

    def _check_periods(self, axis: Driver, errors: ErrorCollector) -> None:
        """Refuse time-outs that are too short for the messages' periods."""
        for page in (page for page in self.pages if math.isfinite(page.row["period_s"])):
            period_s = page.row["period_s"]
            too_short = f"is too short: {page.name} has a cycle time of {1000 * period_s:g} ms. Write"
            if page.slots & MOTION_SLOTS and period_s > max(axis.limits.readback_age / 2, DEFAULT_PERIOD_S):
                errors.add(f"{too_short} {3000 * period_s:g} ms.", "limits", "readback_age")
            if page.slots & STATUS_SLOTS and period_s > max(self.mapping.status_period, DEFAULT_PERIOD_S):
                errors.add(f"{too_short} {1000 * period_s:g} ms.", "status_period")
