"""The `dbc` driver: its rig keys and their validation, and diagnosis of a drive from its bus traffic."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Self

from pydantic import Field, PrivateAttr, model_validator

from twinrig.drivers.dbc import codec, emulator
from twinrig.drivers.dbc.codec import ERROR_BITS, Slot
from twinrig.drivers.dbc.config import DbcDeviceConfig, Number
from twinrig.drivers.dbc.layout import DEFAULT_PERIOD_S, Layout, MuxedMessage, as_tables, bit_mask, check_frames_fit
from twinrig.drivers.dbc.mapping import (
    SETPOINTS,
    CommandConfig,
    FeedbackConfig,
    assign_modes,
    map_command,
    map_feedback,
    neutral_mode,
)
from twinrig.drivers.dbc.packing import Coding, FieldKind, Page, get_counter, matches_id, passes_checksum
from twinrig.sdk import (
    DRIVE_LIMITS,
    NOT_CARRIED,
    SETPOINT,
    ConfigError,
    DeviceIdentity,
    Driver,
    DriverBlocks,
    Duration,
    EmulatorConfig,
    Expect,
    Finding,
    Frame,
    IdClaim,
    Identifier,
    IdFilter,
    Link,
    Listen,
    Message,
    Mode,
    Procedure,
    Send,
    SetpointField,
    Traffic,
    Unit,
    Wait,
    other_commander,
    refuse_problems,
    view,
)

_LISTEN_S = 0.12
_MOTION_SLOTS = {Slot.MEASURED_POSITION, Slot.MEASURED_VELOCITY}
_STATUS_SLOTS = {Slot.STATE, Slot.CAUSE, Slot.FLAGS}
_MAX_IDS_LISTED = 8
_RESERVED_NAMES = ("age", "torque_age", "status_age", "clamped", "command", "sent", "seen", "twin", "ahead", "events")


class DbcEmulatorConfig(EmulatorConfig):
    torque_limit: Annotated[float, Unit("N*m", above=0)] = Field(
        default=math.inf,
        description="The drive's stored torque limit at the output shaft, used if no signal carries one.",
    )


class Dbc(Driver, DbcDeviceConfig):
    """Any CAN drive that sends cyclic feedback, described by its DBC file."""

    command: CommandConfig = Field(description="The DBC signals that twinrig sends to the drive.")
    feedback: FeedbackConfig = Field(description="The DBC signals that the drive reports.")
    extra: dict[Identifier, Number] = Field(
        default={}, description="Further DBC signals to record and check, by the name that each gets under the axis."
    )
    torque_constant: Annotated[float, Unit("N*m/A", above=0)] | None = Field(
        default=None, description="The torque per ampere, which is needed if a current signal stands for a torque."
    )
    status_period: Duration = Field(
        default=0.1, description="The period at which the drive reports its state and its error."
    )
    watchdog_self_clears: bool = Field(
        default=False, description="Whether the next command restarts the drive after a watchdog time-out."
    )

    emulator_config = DbcEmulatorConfig

    _pages: list[MuxedMessage] = PrivateAttr()
    _modes: frozenset[Mode] = PrivateAttr()
    _error_names: dict[int, str] = PrivateAttr()
    _extra_units: dict[str, str] = PrivateAttr()

    @model_validator(mode="after")
    def _build_pages(self) -> Self:
        layout, self._extra_units = Layout(self), {}
        map_command(layout, self.command, self.torque_constant)
        self._error_names = map_feedback(layout, self.feedback)
        for slot, (name, keys) in enumerate(self.extra.items(), len(Slot)):
            if name in (*codec.decode_feedback.writes, *_RESERVED_NAMES):
                raise ConfigError("is the name of a signal that every axis has. Rename it.", "extra", name)
            found = layout.catalogue.find(keys.signal, "extra", name)
            scale = found.measure(keys, None)
            layout.add(found, False, found.number(FieldKind.READ_ONLY, slot, scale.value, keys.wraps))
            self._extra_units[name] = str(scale.dimension)
        # Send setpoints first, so that a drive never starts or changes mode with stale ones.
        self._pages = sorted(layout.pages(), key=lambda page: not page.slots & SETPOINTS)
        self._modes = assign_modes(self._pages, self.command)
        self._check_safety()
        self._check_periods()
        return self

    def _check_safety(self) -> None:
        """Reject a mapping with which the drive could not be stopped or its limits could not be monitored."""
        command, feedback = self.command, self.feedback
        if not self.torque_constant and (command.current or command.current_limit or self._torque_is_derived):
            raise ConfigError(
                "is missing, and a mapped current needs it. Give it, as in 0.04 N*m/A.", "torque_constant"
            )
        if not feedback.position and (max(self._modes) >= Mode.POSITION or not self.zeroes_position):
            fix = "Position setpoints, position limits and `origin: drive` need it. Map it, or delete those."
            raise ConfigError(f"is missing. {fix}", "feedback", "position")
        can_zero_torque = self._modes & {Mode.TORQUE, Mode.IMPEDANCE} or command.torque_limit or command.current_limit
        if not command.has_switch and not can_zero_torque:
            fix = "Map it, or `mode.off`, or a torque setpoint or limit."
            raise ConfigError(f"is missing, so the torque could never be removed. {fix}", "command", "enable")
        if feedback.state and not command.has_switch:
            fix = "Map `command.enable`, or move this signal to `extra`."
            raise ConfigError(f"is mapped, but no command could make the drive idle. {fix}", "feedback", "state")
        if not feedback.state and not self.watchdog_waiver:
            fix = "Map it, or give the reason for skipping the test as `watchdog_waiver`."
            raise ConfigError(f"is missing, so the watchdog cannot be tested. {fix}", "feedback", "state")
        for key in ("temperature", "bus_voltage"):
            if key in self.limits.model_fields_set and not getattr(feedback, key):
                raise ConfigError(
                    f"is missing, but `limits.{key}` needs it. Map it, or delete the limit.", "feedback", key
                )

    def _check_periods(self) -> None:
        """Reject timeouts that are too short for the cycle times in the DBC."""
        for page in self._pages:
            period_ms = 1000 * page.row["period_s"]
            too_short = f"is too short: the DBC gives {page.name} a cycle time of {period_ms:g} ms. Write"
            if page.slots & _MOTION_SLOTS and page.row["period_s"] > max(
                self.limits.readback_age / 2, DEFAULT_PERIOD_S
            ):
                raise ConfigError(f"{too_short} {3 * period_ms:g} ms.", "limits", "readback_age")
            if page.slots & _STATUS_SLOTS and page.row["period_s"] > max(self.status_period, DEFAULT_PERIOD_S):
                raise ConfigError(f"{too_short} {period_ms:g} ms.", "status_period")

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
        """The mode that holds a load. This needs a state signal, or a hold command could enable an idle drive."""
        holding = self._modes & {Mode.VELOCITY, Mode.POSITION} if self.feedback.state else ()
        return max(holding, default=Mode.NONE)

    @property
    def motion_rate_hz(self) -> float:
        return 1 / max(page.row["period_s"] for page in self._pages if page.slots & _MOTION_SLOTS)

    @property
    def sent_limits(self) -> frozenset[str]:
        return frozenset(name for name in DRIVE_LIMITS if any(Slot[name.upper()] in page.slots for page in self._pages))

    def setpoint_fields(self, mode: Mode) -> Mapping[str, SetpointField]:
        fields = dict.fromkeys(SETPOINT, NOT_CARRIED)
        for row in (row for page in self._pages if page.is_sent_in(mode) for row in page.fields):
            if row["kind"] == FieldKind.NUMBER and row["slot"] in SETPOINTS:
                ends = sorted(row[side] * row["scale"] + row["offset"] for side in ("low", "high"))
                low, high = (-math.inf, math.inf) if row["wrap"] else ends
                step = 0.0 if row["coding"] == Coding.FLOAT else abs(row["scale"])
                fields[Slot(int(row["slot"])).name.lower()] = SetpointField(low, high, step)
        return fields

    @property
    def address(self) -> str:
        """The setpoint message. Two axes cannot share one, since each would overwrite the other's signals."""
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
            codec.feedback_decoder(tuple(self.extra)),
            codec.encode,
            codec.decode_commands,
            emulator.firmware,
            mark_hazards=codec.mark_hazards,
            tables=[*as_tables(self._pages), self._ids_to_drive() if self.role == "gateway" else []],
            extra_signals={"rejected_frames": "", **self._extra_units},
            unmodelled_signals=tuple(self._extra_units),
        )

    def _ids_to_drive(self) -> list[int]:
        """Return the ids of the mapped commands, and of the other messages that the DBC says the drive receives.

        If the DBC names no node for the drive, every unmapped message is included.
        """
        messages = Layout(self).catalogue.messages.values()
        mapped = {page.blank.id - self.id_offset: bool(page.row["to_drive"]) for page in self._pages}
        drives = {node for message in messages if mapped.get(message.frame_id) is False for node in message.senders}
        return [
            message.frame_id + self.id_offset
            for message in messages
            if mapped.get(message.frame_id, not drives or bool(drives & set(message.receivers)))
        ]

    def constants(self) -> Mapping[str, float]:
        command, feedback, neutral = self.command, self.feedback, neutral_mode(self._modes)
        reports_watchdog = feedback.watchdog_flag or (feedback.error and feedback.error.watchdog)
        return {
            "mapped": bit_mask({slot for page in self._pages for slot in page.slots}),
            "has_switch": command.has_switch,
            "torque_constant": self.torque_constant or math.nan,
            **dict.fromkeys(DRIVE_LIMITS, math.inf),
            "neutral_mode": neutral,
            "off_mode": Mode.NONE if command.mode and command.mode.off else neutral,
            "brakes": Mode.VELOCITY in self._modes and feedback.state is not None,
            "infers_watchdog": bool(feedback.state and not reports_watchdog),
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

    def claimed_ids(self) -> IdClaim:
        return IdClaim([IdFilter.of(page.blank) for page in self._pages])

    def owns_frame(self, message: Message) -> bool:
        """Whether the DBC has the id. Even a message that the rig does not map may move the drive."""
        return message.id - self.id_offset in {known.frame_id for known in Layout(self).catalogue.messages.values()}

    def describe_error(self, code: int) -> str:
        """Name an error code. It is read as a bit mask if the value table names only single bits."""
        names, number = self._error_names, code % 2**ERROR_BITS
        bits = [1 << bit for bit in range(code.bit_length()) if code >> bit & 1]
        parts = [bit for bit in bits if bit < 2**ERROR_BITS]
        is_mask = all(raw & (raw - 1) == 0 for raw in names) and all(bit in names for bit in parts)
        texts = [names[bit] for bit in parts] if is_mask else [names.get(number, "unnamed error")]
        described = [f"{', '.join(texts) or 'unnamed error'} ({number:#x})"] if number or not code else []
        return ", ".join(described + [names[bit] for bit in bits if bit >= 2**ERROR_BITS])

    def identify(self) -> Procedure[DeviceIdentity]:
        """Identify the drive by listening, since a DBC defines no request that is known to be harmless."""
        received: list[Message] = yield Listen(_LISTEN_S)
        if any(finding.level == "problem" for finding in self.scan_bus(received)):
            received += yield Listen(3 * max(self.status_period, self.limits.readback_age))
        refuse_problems(self.scan_bus(received))
        return DeviceIdentity(f"a device of {self.file.name}", "not reported", streams_feedback=True)

    def probe(self) -> Procedure[bool]:
        """Wait for the next motion message, since there is no request to send."""
        ids = {page.blank.id for page in self._pages if page.slots & _MOTION_SLOTS}
        return (yield Expect(lambda message: message.id in ids, self.status_period)) is not None

    def scan_bus(self, received: Sequence[Message]) -> Iterator[Finding]:
        return _survey(self._pages, received)

    def clear_errors(self) -> Procedure[None]:
        for page in [page for page in self._pages if Slot.CLEAR in page.slots][:1]:
            yield Send(dataclasses.replace(page.blank, data=b""))  # a request to `encode`
            yield Wait(2 * codec.CLEAR_S)

    def explain_disabled(self) -> Procedure[str]:
        yield from ()
        return (
            "the drive sends feedback, but may not be accepting commands: check the mapping, `counter` and `checksum`"
        )


def _survey(pages: list[MuxedMessage], received: Sequence[Message]) -> Iterator[Finding]:
    """Check received frames against the mapping, and yield a finding for each message."""
    frames = [message.as_frame() for message in received]
    required = {page.name for page in pages if page.slots & (_MOTION_SLOTS | _STATUS_SLOTS)}
    for name, page in {page.name: page for page in pages}.items():
        row = view(Page, as_tables([page])[0].data)
        matching = [frame for frame in frames if matches_id(frame, row)]
        if row.to_drive and matching:
            found = f"something else on the bus is sending {name}"
            yield other_commander(found)
        elif matching:
            yield _check_frames(name, row, matching)
        elif not row.to_drive:
            yield _missing_message(name, page.blank.id, sorted({frame.id for frame in frames}), name in required)


def _missing_message(name: str, frame_id: int, ids: list[int], is_required: bool) -> Finding:
    found = f"{name} ({frame_id:#x}) was not received"
    fix = "Check the device's power, the wiring, the termination and `bitrate`."
    if ids:
        found += f", but these ids were: {', '.join(f'{other:#x}' for other in ids[:_MAX_IDS_LISTED])}"
        fix = "Check `file` and `id_offset`, and that the device sends the message cyclically."
    return Finding("problem" if is_required else "warning", name, found, fix)


def _check_frames(name: str, row: Page, frames: list[Frame]) -> Finding:
    """Check the length, checksum and rolling counter of one message's frames."""
    complete = [frame for frame in frames if frame.length >= row.length]
    intact = [frame for frame in complete if passes_checksum(frame, row)]
    if not complete:
        found = f"{name} has {frames[0].length} bytes, but {row.length:g} in the DBC"
        return Finding("problem", name, found, "Use the DBC file for the device's firmware.")
    if 2 * len(intact) < len(complete):
        found = f"{len(complete) - len(intact)} of {len(complete)} frames of {name} fail their checksum"
        return Finding("problem", name, found, "Correct `checksum`, from the device's manual.")
    if row.counter_bits and len(intact) > 2 and len({get_counter(frame, row) for frame in intact}) == 1:
        return Finding("problem", name, f"the counter of {name} is frozen", "Restart the device, or correct `counter`.")
    return Finding("ok", name, f"{len(intact)} of {len(frames)} received frames are valid")
