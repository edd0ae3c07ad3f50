"""Request and reply exchanges with a VESC during set-up, over UART or CAN."""

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from twinrig.drivers.vesc import stored_config
from twinrig.drivers.vesc.protocol import (
    SETTINGS,
    SETTINGS_OFFSET,
    CanReassembler,
    Command,
    Tunnel,
    UartReassembler,
    tunnel,
    wrap,
)
from twinrig.sdk import DeviceError, Expect, Message, Procedure, Send

_ATTEMPTS = 3
_REPLY_TIMEOUT_S = 0.15
_FLOATS = struct.Struct(f">{len(SETTINGS)}f")


@dataclass(frozen=True)
class VescClient:
    node: int | None  # None on a UART
    host_id: int

    def messages(self, payload: bytes) -> list[Message]:
        return [wrap(payload)] if self.node is None else tunnel(payload, self.host_id, self.node, Tunnel.REQUEST)

    def send(self, payload: bytes) -> Procedure[None]:
        for message in self.messages(payload):
            yield Send(message)

    def ask(self, query: bytes, min_bytes: int) -> Procedure[bytes | None]:
        """Send a request and return its reply, or None. A reply is recognised by its echo of the request."""
        replies: list[bytes] = []

        def is_reply(feed: Callable[[Message], bytes | None], message: Message) -> bool:
            payload = feed(message)
            if payload and payload.startswith(query) and len(payload) >= min_bytes:
                replies.append(payload)
            return bool(replies)

        for _ in range(_ATTEMPTS):
            assembler = UartReassembler() if self.node is None else CanReassembler(self.node, self.host_id)
            yield from self.send(query)
            if (yield Expect(partial(is_reply, assembler.feed), _REPLY_TIMEOUT_S)):
                return replies[0]
        return None

    def read_configuration(self, command: Command) -> Procedure[dict[str, float] | None]:
        """Return the fields of MCCONF or APPCONF: None if there is no reply, and empty for an unknown layout."""
        reply = yield from self.ask(bytes([command]), 5)
        return None if reply is None else stored_config.parse(reply)

    def read_settings(self) -> Procedure[dict[str, float]]:
        reply = yield from self.ask(bytes([Command.GET_MCCONF_TEMP]), 1 + _FLOATS.size)
        if reply is None:
            raise DeviceError(
                "the drive did not reply to GET_MCCONF_TEMP, so its limits cannot be read. Check the wiring."
            )
        return dict(zip(SETTINGS, _FLOATS.unpack_from(reply, 1), strict=True))

    def change_settings(self, changes: Mapping[str, float]) -> Procedure[None]:
        """Change settings until the drive reboots, and verify them. The store flag is never set."""
        before = yield from self.read_settings()
        header = bytes([Command.SET_MCCONF_TEMP]).ljust(SETTINGS_OFFSET, b"\0")
        for _ in range(_ATTEMPTS):
            yield from self.send(header + _FLOATS.pack(*{**before, **changes}.values()))
            after = yield from self.read_settings()
            mismatched = [name for name, value in changes.items() if not math.isclose(after[name], value, rel_tol=1e-6)]
            if not mismatched:
                return
        name = mismatched[0]
        raise DeviceError(
            f"{name} was set to {changes[name]:g}, but reads {after[name]:g}. Check the board's own limits."
        )
