"""Faults for a controller on the bus: in the messages of a DBC file, and in what a served drive reports."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import model_validator

from twinrig.config.fields import ExistingFile, Integer
from twinrig.config.units import parse_quantity
from twinrig.drivers.dbc import fault_blocks
from twinrig.drivers.dbc.addresses import Ids
from twinrig.drivers.dbc.catalogue import hint, raw_constant
from twinrig.drivers.dbc.config import Checksums, Guarded, Names
from twinrig.drivers.dbc.fault_targets import Passing, Traffic, ids_of_axis
from twinrig.drivers.dbc.layout import Layout
from twinrig.drivers.dbc.packing import Kind
from twinrig.drivers.dbc.tables import MuxedMessage, as_tables
from twinrig.drivers.setup import Measure
from twinrig.loop.axis import MEASURED
from twinrig.sdk.fault import (
    REPORTED,
    Delivery,
    Family,
    Fault,
    FaultContext,
    InjectionPoint,
    LinkFault,
    OverrideFault,
    choose_bus_axis,
)
from twinrig.sdk.restbus import MAX_MESSAGES
from twinrig.util.errors import ConfigError


class _Tampering(LinkFault):
    """One of the kinds below, with its messages looked up."""

    rows: list[list[float]]
    silent_axis: int = -1

    def tables(self) -> Sequence[Sequence[float]]:
        return self.rows[: len(self.block.memories) - 1]

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        """It falls short by the frames that were not as the DBC and `checksum` describe them."""
        return Delivery(1.0, tally["applied"] / tally["eligible"], "", 0.0)


class _Freezing(_Tampering):
    block = fault_blocks.freeze_counters


class _Spoiling(_Tampering):
    block = fault_blocks.spoil_checksums


class _Overriding(_Tampering):
    block = fault_blocks.override_signal


class _Dropping(_Tampering):
    block = fault_blocks.drop_node


class _Misreporting(OverrideFault):
    signal: str
    value: float

    @property
    def family(self) -> Family:
        return "observation"

    @property
    def knob(self) -> str:
        return f"reported_{self.signal}"

    @property
    def setting(self) -> float:
        return self.value


class MessageFault(Fault):
    direction: Literal["command", "feedback"] = "feedback"
    axis: str | None = None
    # For messages that neither the rig nor `bus:` describes.
    file: ExistingFile | None = None
    id_offset: Integer = 0
    counter: Names = []
    checksum: Checksums = []

    stage = InjectionPoint.LINK

    @model_validator(mode="after")
    def _check_description(self) -> Self:
        for key in () if self.file else self.model_fields_set & Guarded.model_fields.keys() - {"file"}:
            raise ConfigError(
                "goes only with `file`. Give that too, or delete this to use the rig's or the bus's.", key
            )
        return self

    @property
    def family(self) -> Family:
        return "actuation" if self.direction == "command" else "observation"

    def _traffic(self, around: FaultContext) -> tuple[Traffic, str]:
        axis = choose_bus_axis(around.rig, self.axis, around.axes)
        own = (
            Guarded.model_construct(**{key: getattr(self, key) for key in Guarded.model_fields}) if self.file else None
        )
        return Traffic(around, axis, own), axis

    def _narrowed(self, found: list[Passing]) -> list[Passing]:
        """Two drives of one make have the same names for their messages."""
        return [one for one in found if one.owner in (None, self.axis) or not self.axis]

    def _on_link(self, kind: type[_Tampering], axis: str, *tables: object, silent_axis: int = -1) -> Fault:
        rows = [np.ravel(np.asarray(table)).tolist() for table in tables]
        return self.as_kind(kind, direction=self.direction, axis=axis, rows=rows, silent_axis=silent_axis)


class GuardFault(MessageFault):
    message: Names = []  # by default, all that have such a guard

    guard: ClassVar[str]
    does: ClassVar[type[_Tampering]]

    def resolved(self, around: FaultContext) -> Fault:
        traffic, axis = self._traffic(around)
        found = [one for name in self.message for one in traffic.named(name, self.direction, "message")]
        if not self.message and self.file:
            raise ConfigError("is missing. With `file`, name the messages.", "message")
        if not self.message:
            found = [one for one in traffic.known if one.direction == self.direction]
            found = [one for one in found if not self.axis or one.owner == self.axis]
        headers = [one.header() for one in self._narrowed(found)]
        guarded = {(page.blank.id, page.blank.flags): page for page in headers if page.row.get(f"{self.guard}_bits")}
        fix = f"Name it with `{self.guard}`, beside the `file` that has the message."
        for name in (name for name in self.message if name not in {page.name for page in guarded.values()}):
            raise ConfigError(f"names {name}, for which no {self.guard} is known. {fix}", "message")
        if not guarded:
            raise ConfigError(f"finds no {self.direction} message with a {self.guard} on the bus of {axis}. {fix}")
        if len(guarded) > MAX_MESSAGES:
            raise ConfigError(f"would act on over {MAX_MESSAGES} messages. Name fewer.", "message")
        for page in guarded.values():
            traffic.check_reach(page, self.direction)
        return self._on_link(self.does, axis, *as_tables(list(guarded.values())))


class FrozenCounter(GuardFault):
    """A message's rolling counter stands still, under a checksum that is right."""

    guard, does = "counter", _Freezing


class WrongChecksum(GuardFault):
    """A message's checksum is wrong, and nothing else is."""

    guard, does = "checksum", _Spoiling


class Override(MessageFault):
    """A signal of a DBC message, or a value that a served drive reports, is as given."""

    signal: str
    value: str
    unit: Measure | None = None  # what 1 of the DBC's scaled value is worth

    def resolved(self, around: FaultContext) -> Fault:
        if "." not in self.signal:
            return self._misreporting(around)
        traffic, axis = self._traffic(around)
        if traffic.is_real and self.direction == "command":
            found = f"is command, and a made-up value could take the real drive of {axis} beyond the rig's limits"
            raise ConfigError(f"{found}. Serve the axis, or use --as emulated.", "direction")
        found_in = self._narrowed(traffic.named(self.signal.partition(".")[0], self.direction, "signal"))
        pages = [page for one in found_in for page in self._pages(one)]
        if not pages:
            raise ConfigError(f"is {self.signal}, which belongs to another axis than {axis}. Correct one.", "signal")
        return self._on_link(_Overriding, axis, *as_tables(pages))

    def _pages(self, passing: Passing) -> list[MuxedMessage]:
        layout = Layout(passing.keys, whole=False)
        found = layout.catalogue.find(self.signal, "signal")
        layout.add(found, False, found.field(Kind.CHOICE, raw=raw_constant(found, self.value, self.unit, "value")))
        pages = [page for page in layout.pages() if any(row["kind"] == Kind.CHOICE for row in page.fields)]
        if all(pages[0].row.get(f"checksum_{key}") == value for key, value in found.place.items()):
            raise ConfigError(f"is {found}, the checksum, which is made right again. Use wrong_checksum.", "signal")
        return pages

    def _misreporting(self, around: FaultContext) -> Fault:
        if self.signal not in REPORTED:
            fix = f"Write Message.Signal, or what a drive reports. {hint(self.signal, REPORTED)}"
            raise ConfigError(f"is {self.signal}, which is not known. {fix}", "signal")
        for key in (key for key in ("file", "unit") if getattr(self, key)):
            raise ConfigError("goes only with a signal of a DBC file. Delete it.", key)
        if self.direction == "command":
            raise ConfigError(f"is command, but {self.signal} is what a drive reports. Delete it.", "direction")
        axis = choose_bus_axis(around.rig, self.axis, around.axes, alone=True)
        if around.rig.axes[axis].role != "served":
            fix = "Name a signal of a DBC message, or use `stuck` on a policy inside twinrig."
            raise ConfigError(f"is {self.signal}, which only a served drive can be made to misreport. {fix}", "signal")
        try:
            value = parse_quantity(self.value).to(MEASURED[self.signal])
        except ConfigError as problem:
            raise ConfigError(str(problem), "value") from None
        return self.as_kind(_Misreporting, axis=axis, signal=self.signal, value=value)


class MissingNode(MessageFault):
    """An axis, or a node of a DBC file, falls silent."""

    node: str | None = None  # the axis, if left out

    def resolved(self, around: FaultContext) -> Fault:
        if self.node:
            traffic, axis = self._traffic(around)
            found = self._narrowed(traffic.sent_by(self.node, self.direction))
            return self._on_link(_Dropping, axis, [Ids.of(one.header().blank) for one in found])
        if self.file or self.direction == "command":
            raise ConfigError(
                "is missing. Without it an axis falls silent, which takes no `file` or `direction`.", "node"
            )
        axis = choose_bus_axis(around.rig, self.axis, around.axes, alone=True)
        return self._on_link(_Dropping, axis, ids_of_axis(around, axis), silent_axis=list(around.rig.axes).index(axis))
