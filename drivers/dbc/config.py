"""Rig keys that refer to a DBC file, shared by the driver, the sensor, the rest bus and the faults."""

from functools import lru_cache
from typing import TYPE_CHECKING

from pydantic import Field

from twinrig.drivers.dbc.j1939 import J1939Catalogue, J1939Config
from twinrig.sdk import Coding, ExistingFile, Integer, MessageLayout, Signal, read_dbc
from twinrig.sdk.messages.catalogue import Catalogue
from twinrig.sdk.messages.keys import FixedConfig, ProtectionConfig

if TYPE_CHECKING:
    from cantools import database


def _signal_from(signal: "database.Signal") -> Signal:
    is_big_endian = signal.byte_order == "big_endian"
    return Signal(
        start=signal.start ^ 7
        if is_big_endian
        else signal.start,  # a DBC numbers the bits of each byte from the lowest
        length=signal.length,
        unit=(signal.unit or "").strip(),
        coding=Coding.FLOAT if signal.is_float else Coding.SIGNED if signal.is_signed else Coding.UNSIGNED,
        is_big_endian=is_big_endian,
        scale=signal.scale,
        offset=signal.offset,
        minimum=signal.minimum,
        maximum=signal.maximum,
        names={int(raw): str(name) for raw, name in (signal.choices or {}).items()},
        initial=signal.raw_initial,
        is_multiplexer=signal.is_multiplexer,
        multiplexer=signal.multiplexer_signal if signal.multiplexer_ids else None,
        multiplexer_values=signal.multiplexer_ids or (),
    )


@lru_cache(maxsize=8)
def _messages_of(file: "database.Database", id_offset: int) -> list[MessageLayout]:
    return [
        MessageLayout(
            message.name,
            message.frame_id + id_offset,
            message.length,
            {signal.name: _signal_from(signal) for signal in message.signals},
            is_extended=message.is_extended_frame,
            is_fd=message.is_fd or message.length > 8,
            period_s=message.cycle_time / 1000 if message.cycle_time else None,
            senders=message.senders,
            receivers=sorted(message.receivers),
        )
        for message in file.messages
    ]


class DbcFileConfig(ProtectionConfig):
    """A DBC file, with the id offset, rolling counters and checksums that the format cannot express."""

    file: ExistingFile = Field(description="The DBC file.")
    id_offset: Integer = Field(
        default=0, description="A number that is added to every CAN id, for a file that was written for another node."
    )

    def read_catalogue(self) -> Catalogue:
        return Catalogue(self.file.name, _messages_of(read_dbc(self.file), self.id_offset), self)


class DbcDeviceConfig(DbcFileConfig, FixedConfig):
    j1939: J1939Config | None = Field(
        default=None, description="The addresses of a J1939 device, whose messages are then matched by their PGN."
    )

    def read_catalogue(self) -> Catalogue:
        plain = super().read_catalogue()
        return J1939Catalogue(plain, self.j1939) if self.j1939 else plain
