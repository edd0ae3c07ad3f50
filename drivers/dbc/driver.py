"""Any drive on CAN, from its DBC file and a mapping: its keys in a rig file, and how it is identified and armed."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Annotated, Self

from pydantic import PrivateAttr, model_validator

from twinrig.config.fields import Duration, Identifier, Unit
from twinrig.drivers.dbc import codec, emulator
from twinrig.drivers.dbc.codec import ERROR_BITS, Slot
from twinrig.drivers.dbc.config import Described, Number
from twinrig.drivers.dbc.diagnosis import MOTION, STATUS, survey
from twinrig.drivers.dbc.layout import USUAL_PERIOD_S, Layout
from twinrig.drivers.dbc.mapping import Command, Feedback, map_command, map_feedback
from twinrig.drivers.dbc.packing import Coding, Kind
from twinrig.drivers.dbc.schedule import SETPOINTS, neutral_mode, schedule
from twinrig.drivers.dbc.tables import MuxedMessage, as_tables, bit_mask, check_frames_fit
from twinrig.loop.axis import DRIVE_LIMITS, SETPOINT, Mode
from twinrig.loop.block import Block
from twinrig.loop.io.frames import Message
from twinrig.loop.procedure import Expect, Listen, Procedure, Send, Wait
from twinrig.sdk.driver import NOT_CARRIED, DeviceIdentity, Driver, DriverBlocks, EmulatorConfig, SetpointField, Traffic
from twinrig.sdk.link import Finding, Link, refuse_problems
from twinrig.util.errors import ConfigError

_LISTEN_S = 0.12
_AXIS_NAMES = ("age", "torque_age", "status_age", "clamped", "command", "sent", "seen", "twin", "ahead", "events")


@cache
def _decoder(extras: tuple[str, ...]) -> Block:
    slots = codec.SLOTS | {f"extra_{name}": math.nan for name in extras}
    writes = (*codec.decode_feedback.writes, *extras)
    return dataclasses.replace(codec.decode_feedback, writes=writes, state=slots | codec.FEEDBACK_STATE)


class DbcEmulatorConfig(EmulatorConfig):
    # The limit stored in the drive, at the output shaft. It applies where no signal carries one.
    torque_limit: Annotated[float, Unit("N*m", above=0)] = math.inf


class Dbc(Driver, Described):
    """Any drive on CAN that reports unasked, from its DBC file."""

    command: Command
    feedback: Feedback
    extra: dict[Identifier, Number] = {}
    torque_constant: Annotated[float, Unit("N*m/A", above=0)] | None = None
    status_period: Duration = 0.1
    watchdog_self_clears: bool = False

    emulator_config = DbcEmulatorConfig

    _pages: list[MuxedMessage] = PrivateAttr()
    _modes: frozenset[Mode] = PrivateAttr()
    _error_names: dict[int, str] = PrivateAttr()
    _extra_units: dict[str, str] = PrivateAttr()

    @model_validator(mode="after")
    def _lay_out(self) -> Self:
        layout, self._extra_units = Layout(self), {}
        map_command(layout, self.command, self.torque_constant)
        self._error_names = map_feedback(layout, self.feedback)
        for slot, (name, keys) in enumerate(self.extra.items(), len(Slot)):
            if name in (*codec.decode_feedback.writes, *_AXIS_NAMES):
                raise ConfigError("has a name that every axis already uses. Rename it.", "extra", name)
            found = layout.catalogue.find(keys.signal, "extra", name)
            measure = found.measure(keys, None)
            layout.add(found, False, found.number(Kind.READ_ONLY, slot, measure.value, keys.wraps))
            self._extra_units[name] = str(measure.dimension)
        # Setpoints go first, so that a drive never starts, or changes mode, on old ones.
        self._pages = sorted(layout.pages(), key=lambda page: not page.slots & SETPOINTS)
        self._modes = schedule(self._pages, self.command)
        self._check_safety()
        self._check_periods()
        return self

    def _check_safety(self) -> None:
        command, feedback = self.command, self.feedback
        if not self.torque_constant and (command.current or command.current_limit or self._torque_is_derived):
            raise ConfigError("is missing. A current is mapped, so give it, as in 0.04 N*m/A.", "torque_constant")
        if not feedback.position and (max(self._modes) >= Mode.POSITION or not self.zeroes_position):
            needs = "Position setpoints, position limits and `origin: drive` need it. Map it, or delete those."
            raise ConfigError(f"is missing. {needs}", "feedback", "position")
        can_slacken = self._modes & {Mode.TORQUE, Mode.IMPEDANCE} or command.torque_limit or command.current_limit
        if not command.has_switch and not can_slacken:
            fix = "Map it, or `mode.off`, or a torque setpoint or limit."
            raise ConfigError(f"is missing, so nothing could take the torque away. {fix}", "command", "enable")
        if feedback.state and not command.has_switch:
            fix = "Map `command.enable`, or move this signal to `extra`."
            raise ConfigError(f"is mapped, but no command could make the drive idle. {fix}", "feedback", "state")
        if not feedback.state and not self.watchdog_waiver:
            fix = "Map it, or give the reason for doing without as watchdog_waiver."
            raise ConfigError(f"is missing, so the watchdog cannot be proved. {fix}", "feedback", "state")
        for key in ("temperature", "bus_voltage"):
            if key in self.limits.model_fields_set and not getattr(feedback, key):
                raise ConfigError(
                    f"is missing, but `limits.{key}` needs it. Map it, or delete the limit.", "feedback", key
                )

    def _check_periods(self) -> None:
        for page in self._pages:
            period_ms = 1000 * page.row["period_s"]
            slow = f"is too short: the DBC gives {page.name} a cycle time of {period_ms:g} ms. Write"
            if page.slots & MOTION and page.row["period_s"] > max(self.limits.readback_age / 2, USUAL_PERIOD_S):
                raise ConfigError(f"{slow} {3 * period_ms:g} ms.", "limits", "readback_age")
            if page.slots & STATUS and page.row["period_s"] > max(self.status_period, USUAL_PERIOD_S):
                raise ConfigError(f"{slow} {period_ms:g} ms.", "status_period")

    @property
    def pages(self) -> list[MuxedMessage]:
        return self._pages

    @property
    def _torque_is_derived(self) -> bool:
        return bool(self.feedback.current and not self.feedback.torque)

    @property
    def status_period_s(self) -> float:  # type: ignore[override]
        return self.status_period

    @property
    def watchdog_latches(self) -> bool:  # type: ignore[override]
        return not self.watchdog_self_clears

    @property
    def modes(self) -> frozenset[Mode]:
        return self._modes

    @property
    def hold_mode(self) -> Mode:
        """Without a state signal it is never known to be enabled, and a command to hold could enable it."""
        holding = self._modes & {Mode.VELOCITY, Mode.POSITION} if self.feedback.state else ()
        return max(holding, default=Mode.NONE)

    @property
    def motion_rate_hz(self) -> float:
        return 1 / max(page.row["period_s"] for page in self._pages if page.slots & MOTION)

    @property
    def sent_limits(self) -> frozenset[str]:
        return frozenset(name for name in DRIVE_LIMITS if any(Slot[name.upper()] in page.slots for page in self._pages))

    def setpoint_fields(self, mode: Mode) -> Mapping[str, SetpointField]:
        fields = dict.fromkeys(SETPOINT, NOT_CARRIED)
        for row in (row for page in self._pages if page.is_sent_in(mode) for row in page.fields):
            if row["kind"] == Kind.NUMBER and row["slot"] in SETPOINTS:
                ends = sorted(row[side] * row["scale"] + row["offset"] for side in ("low", "high"))
                low, high = (-math.inf, math.inf) if row["wrap"] else ends
                step = 0.0 if row["coding"] == Coding.FLOAT else abs(row["scale"])
                fields[Slot(int(row["slot"])).name.lower()] = SetpointField(low, high, step)
        return fields

    @property
    def address(self) -> str:
        """Two axes cannot share a setpoint message: each would overwrite the other's signals."""
        return f"dbc {self._pages[0].blank.id:#x} {self._pages[0].selection}"

    @property
    def polls_feed_watchdog(self) -> bool:
        return False

    @property
    def may_stream_feedback(self) -> bool:
        return True

    def check_link(self, link: Link) -> None:
        super().check_link(link)
        check_frames_fit(self._pages, link)

    def blocks(self) -> DriverBlocks:
        return DriverBlocks(
            _decoder(tuple(self.extra)),
            codec.encode,
            codec.decode_commands,
            emulator.firmware,
            mark_hazards=codec.mark_hazards,
            tables=[*as_tables(self._pages), self._ids_to_drive() if self.role == "gateway" else []],
            extra_signals={"rejected_frames": "", **self._extra_units},
            unmodelled_signals=tuple(self._extra_units),
        )

    def _ids_to_drive(self) -> list[int]:
        """The mapped commands, and whatever else the DBC has the drive receive. If it names no nodes, that is all."""
        messages = Layout(self).catalogue.messages.values()
        mapped = {page.blank.id - self.id_offset: bool(page.row["to_drive"]) for page in self._pages}
        drives = {node for one in messages if mapped.get(one.frame_id) is False for node in one.senders}
        return [
            one.frame_id + self.id_offset
            for one in messages
            if mapped.get(one.frame_id, not drives or bool(drives & set(one.receivers)))
        ]

    def constants(self) -> Mapping[str, float]:
        command, feedback, neutral = self.command, self.feedback, neutral_mode(self._modes)
        names_watchdog = feedback.watchdog_flag or (feedback.error and feedback.error.watchdog)
        return {
            "mapped": bit_mask({slot for page in self._pages for slot in page.slots}),
            "has_switch": command.has_switch,
            "torque_constant": self.torque_constant or math.nan,
            **dict.fromkeys(DRIVE_LIMITS, math.inf),
            "neutral_mode": neutral,
            "off_mode": Mode.NONE if command.mode and command.mode.off else neutral,
            "brakes": Mode.VELOCITY in self._modes and feedback.state is not None,
            "infers_watchdog": bool(feedback.state and not names_watchdog),
            "status_period_s": self.status_period,
            "extra_count": len(self.extra),
        }

    def firmware_constants(self, firmware: DbcEmulatorConfig) -> Mapping[str, float]:
        stored = {"torque_limit": firmware.torque_limit / self.gear_ratio}
        return {**self.constants(), **stored, "self_clears": self.watchdog_self_clears}

    def traffic(self, rate_hz: float, poll_hz: float) -> list[Traffic]:
        def commands(mode: Mode) -> list[Traffic]:
            return [
                Traffic(page.blank, rate_hz if page.slots & SETPOINTS else min(rate_hz, 1 / codec.CONTROL_PERIOD_S))
                for page in self._pages
                if page.is_sent_in(mode)
            ]

        busiest = max(map(commands, (Mode.NONE, *self._modes)), key=lambda flows: sum(flow.per_s for flow in flows))
        reports = [page for page in self._pages if page.row["is_sent"] and not page.row["to_drive"]]
        return busiest + [Traffic(page.blank, 1 / page.row["period_s"], from_drive=True) for page in reports]

    def owns_frame(self, message: Message) -> bool:
        """Any in its file, since one that the rig does not map may still move it."""
        return message.id - self.id_offset in {known.frame_id for known in Layout(self).catalogue.messages.values()}

    def describe_error(self, code: int) -> str:
        """A code that the value table lacks is read as bits, if the table names each of those."""
        names, number = self._error_names, code % 2**ERROR_BITS
        bits = [1 << bit for bit in range(code.bit_length()) if code >> bit & 1]
        parts = [bit for bit in bits if bit < 2**ERROR_BITS]
        is_mask = all(raw & (raw - 1) == 0 for raw in names) and all(bit in names for bit in parts)
        words = [names[bit] for bit in parts] if is_mask else [names.get(number, "an error with no name")]
        described = [f"{', '.join(words) or 'an error with no name'} ({number:#x})"] if number or not code else []
        return ", ".join(described + [names[bit] for bit in bits if bit >= 2**ERROR_BITS])

    def identify(self) -> Procedure[DeviceIdentity]:
        """By listening: a DBC defines no question that is known to be harmless."""
        heard: list[Message] = yield Listen(_LISTEN_S)
        if any(finding.level == "problem" for finding in self.survey(heard)):
            heard += yield Listen(3 * max(self.status_period, self.limits.readback_age))
        refuse_problems(self.survey(heard))
        return DeviceIdentity(f"a device of {self.file.name}", "not reported", streams_feedback=True)

    def probe(self) -> Procedure[bool]:
        """There is no question to ask, so this times the wait for its next report."""
        ids = {page.blank.id for page in self._pages if page.slots & MOTION}
        return (yield Expect(lambda message: message.id in ids, self.status_period)) is not None

    def survey(self, heard: Sequence[Message]) -> Iterator[Finding]:
        return survey(self._pages, heard)

    def clear_errors(self) -> Procedure[None]:
        for page in [page for page in self._pages if Slot.CLEAR in page.slots][:1]:
            yield Send(dataclasses.replace(page.blank, data=b""))  # a request to `encode`
            yield Wait(2 * codec.CLEAR_S)

    def explain_refusal(self) -> Procedure[str]:
        yield from ()
        return "it is heard, but may not hear or accept the commands: check the mapping, `counter` and `checksum`"
