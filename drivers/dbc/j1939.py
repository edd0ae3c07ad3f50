"""SAE J1939's rules for a DBC file: a message is its PGN, whatever priority and addresses the file gives it."""

import dataclasses

from pydantic import Field

from twinrig.sdk import ALL_ID_BITS, Coding, Config, IdFilter, Integer, MessageLayout, Signal
from twinrig.sdk.messages.catalogue import Catalogue

_PRIORITY, _DESTINATION, _SOURCE = 0x1C000000, 0xFF00, 0xFF
_FIRST_BROADCAST_FORMAT = 240  # below it, a PGN's low byte is the destination address
_FIRST_RESERVED = 0xFB  # in the top byte of a number, this and above mean an error or "not available"


class J1939Config(Config):
    address: Integer = Field(ge=0, le=253, description="The device's source address.")
    host_address: Integer = Field(default=0xF9, ge=0, le=253, description="The source address of twinrig's messages.")


def _with_reserved_values(signal: Signal) -> Signal:
    """Send a signal that nothing sets as "not available", and read that value as missing."""
    if signal.coding != Coding.UNSIGNED:
        return signal
    invalid_from = _FIRST_RESERVED << signal.length - 8 if signal.length in (8, 16, 32) else 0
    return dataclasses.replace(signal, initial=signal.initial or 2**signal.length - 1, invalid_from=invalid_from)


class J1939Catalogue(Catalogue):
    fill = 0xFF

    def __init__(self, plain: Catalogue, addresses: J1939Config) -> None:
        messages = [
            dataclasses.replace(one, signals={name: _with_reserved_values(s) for name, s in one.signals.items()})
            for one in plain.messages.values()
        ]
        super().__init__(plain.name, messages, plain.protection)
        self._addresses = addresses

    def id_filter(self, message: MessageLayout, to_drive: bool) -> IdFilter:
        if not message.is_extended:
            return super().id_filter(message, to_drive)
        device, host = self._addresses.address, self._addresses.host_address
        source, destination = (host, device) if to_drive else (device, host)
        frame_id, mask = message.id & ~_SOURCE | source, ALL_ID_BITS & ~_PRIORITY
        if message.id >> 16 & 0xFF < _FIRST_BROADCAST_FORMAT:
            frame_id = frame_id & ~_DESTINATION | destination << 8
            # A device obeys any sender that addresses it, and may address its replies to everyone.
            mask &= ~(_SOURCE if to_drive else _DESTINATION)
        return IdFilter(mask, frame_id, 1)
