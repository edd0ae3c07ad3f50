"""Faults that modify or drop DBC messages, or override a value that a served drive reports."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, model_validator

from twinrig.drivers.dbc.config import DbcFileConfig
from twinrig.drivers.dbc.fault_targets import BusDescription, BusMessage, ids_of_axis
from twinrig.sdk import (
    MAX_MESSAGES,
    MEASURED,
    REPORTED,
    Clock,
    ConfigError,
    Counters,
    Disposition,
    ExistingFile,
    Family,
    Fault,
    FaultContext,
    Flag,
    Frame,
    FrameClass,
    InjectedLevel,
    InjectionPoint,
    Integer,
    LinkFault,
    OverrideFault,
    Queue,
    Record,
    Scale,
    Values,
    Window,
    address_of,
    block,
    choose_bus_axis,
    floats_at,
    frame_at,
    is_lost,
    parse_quantity,
    values_of,
)
from twinrig.sdk.messages.bits import get_bits, put_bits
from twinrig.sdk.messages.catalogue import hint, parse_raw_constant
from twinrig.sdk.messages.keys import Checksums, Names
from twinrig.sdk.messages.packing import (
    NO_PAGE,
    FieldKind,
    Page,
    force_choices,
    get_counter,
    matches_id,
    matches_page,
    page_at,
    page_count,
    passes_checksum,
    write_checksum,
)
from twinrig.sdk.messages.pages import MuxedMessage, PageBuilder, as_tables

_COUNTS = {f"count_{index}": -1.0 for index in range(MAX_MESSAGES)}  # the counter value to freeze, for each page


class _Parameters(Record):
    fault: float  # the fault's number


class _DropParameters(_Parameters):
    silent_axis: float  # the axis's number, or -1 for a DBC node


def _is_faultable(frame: Frame) -> bool:
    return bool(frame.role == FrameClass.SETPOINT or frame.role == FrameClass.POLL or frame.role == FrameClass.FEEDBACK)


def _page_of(frame: Frame, pages: Values) -> int:
    for index in range(page_count(pages) if _is_faultable(frame) and not is_lost(frame) else 0):
        if matches_id(frame, page_at(pages, index)):
            return index
    return NO_PAGE


def _is_valid(frame: Frame, page: Page) -> bool:
    """Whether the frame has the described length and checksum.

    Faults leave any other frame alone: if the description is wrong, its checksum bits could be a setpoint.
    """
    return bool(frame.length >= page.length and passes_checksum(frame, page))


def _mark_applied(frame: Frame, disposition: int, fault: _Parameters, counters: Counters) -> None:
    frame.disposition, frame.fault = disposition, int(fault.fault)
    counters.applied += 1


@block(state=_COUNTS)
def freeze_counters(
    window: Window, counters: Counters, fault: _Parameters, state: Record, _c: Clock, frames: Queue, pages: Values
) -> None:
    """Hold each message's rolling counter at its last value before the fault, and recompute the checksum."""
    counts = floats_at(address_of(state))
    for index in range(frames.count):
        frame = frame_at(frames, index)
        number = _page_of(frame, pages)
        if number < 0:
            continue
        page = page_at(pages, number)
        if not _is_valid(frame, page):
            counters.eligible += window.active
        elif not window.active or counts[number] < 0:
            counts[number] = get_counter(frame, page)
        else:
            counters.eligible += 1
            put_bits(frame, page.counter_lsb, page.counter_bits, page.counter_step, int(counts[number]))
            write_checksum(frame, page)
            _mark_applied(frame, Disposition.STALE, fault, counters)


@block
def invert_checksums(
    window: Window, counters: Counters, fault: _Parameters, _s: Record, _c: Clock, frames: Queue, pages: Values
) -> None:
    """Invert each frame's checksum. The rest is unchanged, so a device that ignores it gets valid data."""
    for index in range(frames.count if window.active else 0):
        frame = frame_at(frames, index)
        number = _page_of(frame, pages)
        if number < 0:
            continue
        page = page_at(pages, number)
        counters.eligible += 1
        if _is_valid(frame, page):
            checksum = get_bits(frame, page.checksum_lsb, page.checksum_bits, page.checksum_step)
            put_bits(frame, page.checksum_lsb, page.checksum_bits, page.checksum_step, ~checksum)
            _mark_applied(frame, Disposition.CORRUPTED, fault, counters)


@block
def override_signal(
    window: Window,
    counters: Counters,
    fault: _Parameters,
    _s: Record,
    _c: Clock,
    frames: Queue,
    pages: Values,
    fields: Values,
) -> None:
    """Overwrite a signal in each matching frame, and recompute the checksum."""
    for index in range(frames.count if window.active else 0):
        frame = frame_at(frames, index)
        for number in range(page_count(pages) if _page_of(frame, pages) >= 0 else 0):
            page = page_at(pages, number)
            if matches_id(frame, page) and matches_page(frame, page, fields):
                counters.eligible += 1
                if _is_valid(frame, page):
                    force_choices(frame, page, fields)
                    write_checksum(frame, page)
                    _mark_applied(frame, Disposition.INJECTED, fault, counters)
                break


@block
def drop_node(
    window: Window, counters: Counters, fault: _DropParameters, _s: Record, _c: Clock, frames: Queue, ids: Values
) -> None:
    """Drop the frames of a DBC node, or all frames of an axis, including its replies during set-up.

    `ids` is a flat list of `IdFilter` values.
    """
    filters = values_of(ids)
    for index in range(frames.count if window.active else 0):
        frame = frame_at(frames, index)
        is_match = fault.silent_axis >= 0 and frame.axis == fault.silent_axis
        for row in range(0, ids.count if fault.silent_axis >= 0 or _is_faultable(frame) else 0, 3):
            has_format = filters[row + 2] < 0 or filters[row + 2] == frame.flags & Flag.EXTENDED
            is_match = is_match or (has_format and not (frame.id ^ int(filters[row + 1])) & int(filters[row]))
        if is_match:
            counters.eligible += 1
            counters.applied += 1
            if frame.disposition != Disposition.DROPPED:
                frame.disposition, frame.fault = Disposition.DROPPED, int(fault.fault)


class _ResolvedFault(LinkFault):
    """A message fault whose messages have been looked up and turned into tables."""

    rows: list[list[float]]
    silent_axis: int = -1

    def tables(self) -> Sequence[Sequence[float]]:
        return self.rows[: len(self.block.memories) - 1]

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        """Return the fraction of eligible frames that were modified. Frames that fail `_is_valid` lower it."""
        return InjectedLevel(1.0, counters["applied"] / counters["eligible"], "", 0.0)


class _ResolvedFrozenCounter(_ResolvedFault):
    block = freeze_counters


class _ResolvedWrongChecksum(_ResolvedFault):
    block = invert_checksums


class _ResolvedOverride(_ResolvedFault):
    block = override_signal


class _ResolvedMissingNode(_ResolvedFault):
    block = drop_node


class _ReportedValueOverride(OverrideFault):
    signal: str
    value: float

    @property
    def family(self) -> Family:
        return "observation"

    @property
    def override(self) -> str:
        return f"reported_{self.signal}"

    @property
    def setting(self) -> float:
        return self.value


class MessageFault(Fault):
    """The keys common to faults on DBC messages."""

    direction: Literal["command", "feedback"] = Field(
        default="feedback", description="Whether the fault acts on commands to the drive or on feedback from it."
    )
    axis: str | None = Field(default=None, description="The axis whose bus and messages are affected.")
    file: ExistingFile | None = Field(
        default=None, description="A DBC file, for messages that neither the rig nor `bus:` describes."
    )
    id_offset: Integer = Field(default=0, description="With `file`: a number that is added to each of its frame ids.")
    counter: Names = Field(default=[], description="With `file`: the signals that are rolling counters.")
    checksum: Checksums = Field(default=[], description="With `file`: the checksum signals and their algorithms.")

    injection_point = InjectionPoint.LINK

    @model_validator(mode="after")
    def _check_description(self) -> Self:
        for key in () if self.file else self.model_fields_set & DbcFileConfig.model_fields.keys() - {"file"}:
            raise ConfigError(
                "applies only with `file`. Add `file`, or delete this key to use the rig's or `bus:`'s setting.", key
            )
        return self

    @property
    def family(self) -> Family:
        return "actuation" if self.direction == "command" else "observation"

    def _bus(self, context: FaultContext) -> tuple[BusDescription, str]:
        axis = choose_bus_axis(context.rig, self.axis, context.axes)
        fault_keys = (
            DbcFileConfig.model_construct(**{key: getattr(self, key) for key in DbcFileConfig.model_fields})
            if self.file
            else None
        )
        return BusDescription(context, axis, fault_keys), axis

    def _of_own_axis(self, entries: list[BusMessage]) -> list[BusMessage]:
        """Exclude the messages of other axes. Two drives of the same make have the same message names."""
        return [entry for entry in entries if entry.owner in (None, self.axis) or not self.axis]

    def _resolve_as(self, kind: type[_ResolvedFault], axis: str, *tables: ArrayLike, silent_axis: int = -1) -> Fault:
        rows = [np.ravel(np.asarray(table)).tolist() for table in tables]
        return self.as_kind(kind, direction=self.direction, axis=axis, rows=rows, silent_axis=silent_axis)


class ProtectionFault(MessageFault):
    """A fault on a message's rolling counter or checksum."""

    message: Names = Field(
        default=[], description="The names of the messages to act on, by default all that have the counter or checksum."
    )

    protection: ClassVar[str]  # "counter" or "checksum"
    resolved_kind: ClassVar[type[_ResolvedFault]]

    def resolved(self, context: FaultContext) -> Fault:
        bus, axis = self._bus(context)
        entries = [entry for name in self.message for entry in bus.named(name, self.direction, "message")]
        if not self.message and self.file:
            raise ConfigError("is missing. With `file`, name the messages.", "message")
        if not self.message:
            entries = [entry for entry in bus.known if entry.direction == self.direction]
            entries = [entry for entry in entries if not self.axis or entry.owner == self.axis]
        headers = [entry.header() for entry in self._of_own_axis(entries)]
        protected = {
            (page.blank.id, page.blank.flags): page for page in headers if page.row.get(f"{self.protection}_bits")
        }
        fix = f"Name it with `{self.protection}`, next to the `file` that has the message."
        for name in (name for name in self.message if name not in {page.name for page in protected.values()}):
            raise ConfigError(f"names {name}, for which no {self.protection} is known. {fix}", "message")
        if not protected:
            raise ConfigError(f"finds no {self.direction} message with a {self.protection} on the bus of {axis}. {fix}")
        if len(protected) > MAX_MESSAGES:
            raise ConfigError(f"would act on over {MAX_MESSAGES} messages. Name fewer.", "message")
        for page in protected.values():
            bus.check_safe_to_modify(page, self.direction)
        return self._resolve_as(self.resolved_kind, axis, *as_tables(list(protected.values())))


class FrozenCounter(ProtectionFault):
    """Freeze a message's rolling counter, and keep its checksum valid."""

    protection, resolved_kind = "counter", _ResolvedFrozenCounter


class WrongChecksum(ProtectionFault):
    """Corrupt a message's checksum, and leave its data unchanged."""

    protection, resolved_kind = "checksum", _ResolvedWrongChecksum


class Override(MessageFault):
    """Force a DBC signal, or a value that a served drive reports, to a constant."""

    signal: str = Field(
        description="`Message.Signal`, or a served drive's position, velocity, torque, temperature or bus_voltage."
    )
    value: str = Field(description="The constant that the signal is forced to.")
    unit: Scale | None = Field(default=None, description="The signal's unit, which replaces the one in the DBC file.")

    def resolved(self, context: FaultContext) -> Fault:
        if "." not in self.signal:
            return self._override_reported_value(context)
        bus, axis = self._bus(context)
        if bus.is_real and self.direction == "command":
            problem = f"is command, but an injected value could take the real drive of {axis} beyond the rig's limits"
            raise ConfigError(f"{problem}. Serve the axis, or use --as emulated.", "direction")
        entries = self._of_own_axis(bus.named(self.signal.partition(".")[0], self.direction, "signal"))
        pages = [page for entry in entries for page in self._pages(entry)]
        if not pages:
            raise ConfigError(f"is {self.signal}, which does not belong to {axis}. Correct one of them.", "signal")
        return self._resolve_as(_ResolvedOverride, axis, *as_tables(pages))

    def _pages(self, entry: BusMessage) -> list[MuxedMessage]:
        builder = PageBuilder(entry.catalogue, partial=True)
        found = builder.catalogue.find(self.signal, "signal")
        builder.add(
            found,
            entry.direction == "command",
            found.field(FieldKind.CHOICE, raw=parse_raw_constant(found, self.value, self.unit, "value")),
        )
        pages = [page for page in builder.pages() if any(row["kind"] == FieldKind.CHOICE for row in page.fields)]
        if all(pages[0].row.get(f"checksum_{key}") == value for key, value in found.place.items()):
            raise ConfigError(f"is {found}, the checksum, which is always recomputed. Use wrong_checksum.", "signal")
        return pages

    def _override_reported_value(self, context: FaultContext) -> Fault:
        if self.signal not in REPORTED:
            fix = f"Write Message.Signal, or a value that a drive reports. {hint(self.signal, REPORTED)}"
            raise ConfigError(f"is {self.signal}, which is unknown. {fix}", "signal")
        for key in (key for key in ("file", "unit") if getattr(self, key)):
            raise ConfigError("applies only to a signal of a DBC file. Delete it.", key)
        if self.direction == "command":
            raise ConfigError(f"is command, but {self.signal} is feedback. Delete it.", "direction")
        axis = choose_bus_axis(context.rig, self.axis, context.axes, alone=True)
        if context.rig.axes[axis].role != "served":
            fix = "Name a signal of a DBC message, or use `stuck` on a policy inside twinrig."
            raise ConfigError(f"is {self.signal}, but only a served drive allows that override. {fix}", "signal")
        try:
            value = parse_quantity(self.value).to(context.rig.axes[axis].unit(MEASURED[self.signal]))
        except ConfigError as problem:
            raise ConfigError(str(problem), "value") from None
        return self.as_kind(_ReportedValueOverride, axis=axis, signal=self.signal, value=value)


class MissingNode(MessageFault):
    """Drop all frames from an axis, or from a node of a DBC file."""

    node: str | None = Field(
        default=None, description="The DBC node whose messages are dropped, instead of those of the axis's drive."
    )

    def resolved(self, context: FaultContext) -> Fault:
        if self.node:
            bus, axis = self._bus(context)
            entries = self._of_own_axis(bus.sent_by(self.node, self.direction))
            return self._resolve_as(_ResolvedMissingNode, axis, [entry.header().ids for entry in entries])
        if self.file or self.direction == "command":
            raise ConfigError(
                "is missing. Without it the fault silences an axis, and takes no `file` or `direction`.", "node"
            )
        axis = choose_bus_axis(context.rig, self.axis, context.axes, alone=True)
        return self._resolve_as(
            _ResolvedMissingNode, axis, ids_of_axis(context, axis), silent_axis=list(context.rig.axes).index(axis)
        )
