"""Questions to a VESC and changes to its settings, for set-up code, over either link."""

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from twinrig.drivers.vesc import configuration
from twinrig.drivers.vesc.protocol import SETTINGS, SETTINGS_OFFSET, Command, Tunnel, TunnelExit, UartExit, tunnel, wrap
from twinrig.loop.io.frames import Message
from twinrig.loop.procedure import DeviceError, Expect, Procedure, Send

_TRIES = 3
_ANSWER_S = 0.15
_FLOATS = struct.Struct(f">{len(SETTINGS)}f")


@dataclass(frozen=True)
class VescClient:
    node: int | None  # None on a UART
    host_id: int

    def messages(self, payload: bytes) -> list[Message]:
        return [wrap(payload)] if self.node is None else tunnel(payload, self.host_id, self.node, Tunnel.ASK)

    def tell(self, payload: bytes) -> Procedure[None]:
        for message in self.messages(payload):
            yield Send(message)

    def ask(self, question: bytes, least_bytes: int) -> Procedure[bytes | None]:
        """Replies have no sequence number, but each begins with its question."""
        answers: list[bytes] = []

        def is_answer(take: Callable[[Message], bytes | None], message: Message) -> bool:
            payload = take(message)
            if payload and payload.startswith(question) and len(payload) >= least_bytes:
                answers.append(payload)
            return bool(answers)

        for _ in range(_TRIES):
            pieces = UartExit() if self.node is None else TunnelExit(self.node, self.host_id)
            yield from self.tell(question)
            if (yield Expect(partial(is_answer, pieces.take), _ANSWER_S)):
                return answers[0]
        return None

    def read_configuration(self, command: Command) -> Procedure[dict[str, float] | None]:
        """None if it goes unanswered, and empty if its layout is not known."""
        answer = yield from self.ask(bytes([command]), 5)
        return None if answer is None else configuration.parse(answer)

    def read_settings(self) -> Procedure[dict[str, float]]:
        answer = yield from self.ask(bytes([Command.GET_MCCONF_TEMP]), 1 + _FLOATS.size)
        if answer is None:
            raise DeviceError("GET_MCCONF_TEMP goes unanswered, so its limits cannot be read. Check its wiring.")
        return dict(zip(SETTINGS, _FLOATS.unpack_from(answer, 1), strict=True))

    def change_settings(self, changes: Mapping[str, float]) -> Procedure[None]:
        """Until the drive reboots: the flag that stores them is never set."""
        before = yield from self.read_settings()
        header = bytes([Command.SET_MCCONF_TEMP]).ljust(SETTINGS_OFFSET, b"\0")
        for _ in range(_TRIES):
            yield from self.tell(header + _FLOATS.pack(*{**before, **changes}.values()))
            after = yield from self.read_settings()
            missed = [name for name, value in changes.items() if not math.isclose(after[name], value, rel_tol=1e-6)]
            if not missed:
                return
        name = missed[0]
        raise DeviceError(
            f"{name} was set to {changes[name]:g}, but reads {after[name]:g}. Check the board's own limits."
        )
