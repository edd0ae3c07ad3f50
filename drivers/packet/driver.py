"""The `packet` driver: a mapped drive on a serial line, whose packets and messages are described in the rig."""

from collections.abc import Mapping
from typing import Self

from pydantic import Field

from twinrig.drivers.packet import framing as packets
from twinrig.drivers.packet.config import MessageConfig, PacketConfig
from twinrig.sdk import (
    Block,
    BusSetup,
    ConfigError,
    Corrupter,
    ErrorCollector,
    FramingPair,
    Identifier,
    Integer,
    Link,
    MappedDriver,
    MessageLayout,
    Transactions,
    half_duplex_setup,
)
from twinrig.sdk.mapped.keys import DriveMapping
from twinrig.sdk.messages.catalogue import Catalogue
from twinrig.sdk.messages.packing import Purpose
from twinrig.sdk.messages.pages import MuxedMessage

_TURNAROUND_S, _REPLY_TIMEOUT_S = 0.0002, 0.03


class Packet(MappedDriver, DriveMapping):
    """Any drive with a binary serial protocol that has sync bytes and a checksum."""

    packet: PacketConfig = Field(description="The bytes around each message.")
    messages: dict[Identifier, MessageConfig] = Field(min_length=1, max_length=256, description="The messages by name.")
    node: Integer | None = Field(default=None, ge=0, le=0xFF, description="The drive's address, if the header has one.")

    def describe(self) -> tuple[Catalogue, DriveMapping]:
        errors, sizes = ErrorCollector(), self.packet.sizes
        if ("address" in sizes) != (self.node is not None):
            errors.add("must be given if, and only if, `packet.header` has an address.", "node")
        layouts = []
        for name, keys in self.messages.items():
            if keys.id >> 8 * sizes.get("id", 0):
                errors.add(
                    f"is {keys.id:#x}, which does not fit the header. See `header` and `id_bytes`.",
                    "messages",
                    name,
                    "id",
                )
            frame_id, signals = (
                (self.node or 0) << packets.ADDRESS_SHIFT | keys.id,
                keys.signals(self.packet.byte_order == "big"),
            )
            layouts.append(MessageLayout(name, frame_id, keys.bits // 8, dict(signals), period_s=keys.period))
        errors.raise_all()
        catalogue = Catalogue("`messages`", layouts, self)
        catalogue.overhead_bytes = sum(sizes.values())
        return catalogue, self

    @property
    def device_model(self) -> str:
        return "a serial drive that the rig describes"

    def check_link(self, link: Link) -> None:
        if link.carries != "bytes":
            raise ConfigError(
                f"is a {link.interface} link, but packet needs `interface: serial`. For CAN, use dbc.", "link"
            )
        errors = ErrorCollector()
        for name in {
            page.name: None for page in self.pages if not page.row["to_drive"] and page.purpose == Purpose.CYCLIC
        }:
            if self.packet.half_duplex:
                errors.add(f"must ask for {name}, since a drive on a half-duplex line may only reply.", "polling")
            elif not self.messages[name].period:
                fix = "Give it if the drive sends this message by itself, or else list its request under `polling`."
                errors.add(f"is missing. {fix}", "messages", name, "period")
        errors.raise_all()

    def _lengths(self, to_drive: bool) -> tuple[tuple[int, int], ...]:
        """Return the id and data length of each message that goes that way, and then of those that are not used."""
        directions = {page.name: bool(page.row["to_drive"]) for page in self.all_pages}
        names = sorted(
            (name for name in self.messages if directions.get(name, to_drive) == to_drive),
            key=lambda name: name not in directions,
        )
        return (
            ()
            if "length" in self.packet.sizes
            else tuple((self.messages[name].id, self.messages[name].bits // 8) for name in names)
        )

    def framing(self) -> FramingPair:
        packet, checksum = self.packet, packets.checksum_of(self.packet.checksum)
        commands, replies = (
            packets.format_of(packet, sync) for sync in (packet.sync, packet.reply_sync or packet.sync)
        )
        host = packets.framing_of(commands, replies, checksum, self._lengths(False))
        device = packets.framing_of(replies, commands, checksum, self._lengths(True))
        return FramingPair(host, device, is_half_duplex=packet.half_duplex)

    def corrupter(self) -> Corrupter:
        return packets.corrupt

    def setup(self, link: Link, axes: Mapping[int, Self]) -> BusSetup:
        for number, axis in axes.items():
            if axis.framing() != self.framing() or axis._transactions != self._transactions:
                raise ConfigError(
                    "has other packets or polls than the first axis on its link. Make them equal.", number
                )
        shared = super().setup(link, axes)
        if not self.packet.half_duplex:
            return shared
        if shared.tables:
            raise ConfigError("shares a message with another axis, which needs a full-duplex line.", max(axes))
        overhead = self.catalogue.overhead_bytes
        return half_duplex_setup(
            link, axes, framing_bytes=overhead, turnaround_s=_TURNAROUND_S, reply_timeout_s=_REPLY_TIMEOUT_S
        )

    def _replies_to(self, request: MuxedMessage) -> list[MuxedMessage]:
        if request.purpose in (Purpose.READ_PARAMETER, Purpose.WRITE_PARAMETER):  # a drive may acknowledge a write
            return self.all_pages[-1:]
        return [page for index, page in enumerate(self.pages) if int(request.row.get("replies", 0)) >> index & 1]

    @property
    def _transactions(self) -> Transactions | None:
        overhead, messages = self.catalogue.overhead_bytes, self.messages
        polls = [
            (
                messages[page.name].id,
                messages[replies[-1].name].id,
                sum(len(one.blank.data) + overhead for one in replies),
            )
            for page in self.all_pages
            if (replies := self._replies_to(page))
        ]
        return packets.transactions_of(tuple(polls)) if self.packet.half_duplex else None

    def read(self) -> Block | None:
        return self._transactions.read if self._transactions else None

    def write(self) -> Block | None:
        return self._transactions.write if self._transactions else None
