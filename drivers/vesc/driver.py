"""A VESC: its keys in a rig file, and how it is identified and limited."""

import math
import re
import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from twinrig.drivers.identifying import other_commander
from twinrig.drivers.vesc import codec, emulator, feedback, protocol
from twinrig.drivers.vesc.dialogue import Dialogue
from twinrig.drivers.vesc.framing import ENDS
from twinrig.drivers.vesc.protocol import BROADCAST_NODE, SETTINGS, Command, Packet, Tunnel
from twinrig.files.document import suggest
from twinrig.files.driver import NOT_CARRIED, Driver, DriverBlocks, Firmware, Identity, SetpointField, Traffic
from twinrig.files.errors import Problem
from twinrig.files.keys import Integer, Temperature, Unit
from twinrig.files.link import Ends, Finding, Link
from twinrig.loop.axis import Mode
from twinrig.loop.frames import MAX_FRAME_BYTES, Flag, Message
from twinrig.loop.procedure import Listen, Procedure, Refusal, Send

Node = Annotated[Integer, Field(ge=0, lt=BROADCAST_NODE)]
Current = Annotated[float, Unit("A", above=0)]
_UUID = "[0-9A-Fa-f]{1,24}"
_EMULATOR_UUID = "E00000000000000000000001"
_USUAL_MOTOR_CURRENT_A = 60.0
_USUAL_STATUS_HZ = 50.0
_SLOWEST_FEEDBACK_HZ = 10.0  # a fault clears itself after 500 ms
_LISTEN_S = 0.25
_SCALES = SETTINGS[:2]
_SETPOINTS = (0, Packet.SET_CURRENT, Packet.SET_CURRENT_BRAKE, Packet.SET_RPM, 4, 10, 12)  # with those that we lack
_LARGEST_SETTING = 1e9


class VescFirmware(Firmware):
    node: Node | None = None
    serial_number: Annotated[str, Field(pattern=f"^{_UUID}$")] | None = None
    version: Annotated[str, Field(pattern=r"^\d{1,2}\.\d\d$")] = "6.06"
    motor_current: Current | None = None
    status_rate: Annotated[float, Unit("Hz", at_least=0)] | None = None  # 0 Hz is how a new drive comes
    fet_temperature: Temperature = 24.0
    s_pid_min_erpm: Annotated[float, Unit("", at_least=0)] = 0.0  # a new drive has 900
    s_pid_ramp_erpms_s: Annotated[float, Unit("", at_least=0)] = 0.0  # no ramp; a new drive has 25000


class Vesc(Driver):
    """A VESC with a FOC motor, on a UART or, given a `node`, on CAN."""

    pole_pairs: Annotated[Integer, Field(ge=1, le=127)]
    torque_constant: Annotated[float, Unit("N*m/A", above=0)]
    motor_current: Current | None = None  # on a UART: the drive's Motor Current Max
    node: Node | None = None
    host_id: Node | None = None  # on CAN: where tunnelled replies are sent
    status_rate: Annotated[float, Unit("Hz", at_least=_SLOWEST_FEEDBACK_HZ)] | None = None  # on CAN: as in the drive

    announces_reboot = True
    firmware_keys = VescFirmware
    status_period_s = 2 * codec.SLOW_POLL_S
    watchdog_latches = False

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.feedback_rate < _SLOWEST_FEEDBACK_HZ:
            raise Problem("must be at least 10 Hz, since a VESC forgets a fault after 500 ms.", "feedback_rate")
        if self.node is not None and self.host_id == self.node:
            raise Problem("is the drive's own `node`. Choose an id that nothing on the bus has.", "host_id")
        if self.motor_current and self._limit_a > self.motor_current * (1 + 1e-9):
            needed = f"takes {self._limit_a:.4g} A, more than the drive's motor_current of {self.motor_current:g} A"
            raise Problem(f"{needed}. Lower it.", "limits", "torque")
        return self

    @property
    def modes(self) -> frozenset[Mode]:
        """Its position command is an angle within one turn, reached the shorter way round, so it is not offered."""
        return frozenset({Mode.TORQUE, Mode.VELOCITY})

    @property
    def motion_rate_hz(self) -> float:
        return self.status_rate or self.feedback_rate

    def setpoint_fields(self, mode: Mode) -> Mapping[str, SetpointField]:
        """A speed is sent in whole electrical rpm, with no feed-forward torque."""
        if mode == Mode.VELOCITY:
            return {"velocity": SetpointField(step=math.tau / 60 / self.pole_pairs), "torque": NOT_CARRIED}
        return {"torque": SetpointField(step=0.001 * self.torque_constant)}

    @property
    def address(self) -> str:
        return "" if self.node is None else f"vesc {self.node}"

    @property
    def polls_feed_watchdog(self) -> bool:
        return False

    @property
    def may_stream_feedback(self) -> bool:
        return self.node is not None

    @property
    def dialogue(self) -> Dialogue:
        """Pieces of a reply do not name their sender, so each drive answers to a host id of its own."""
        usual = ((self.node or 0) + 128) % BROADCAST_NODE
        return Dialogue(self.node, usual if self.host_id is None else self.host_id)

    @property
    def _limit_a(self) -> float:
        return self.limits.torque / self.gear_ratio / self.torque_constant

    @property
    def _status_hz(self) -> float:
        return self.status_rate or _USUAL_STATUS_HZ

    def check_link(self, link: Link) -> None:
        is_can = link.carries == "can"
        if is_can and self.node is None:
            raise Problem("is missing. On CAN, give the drive's VESC ID.", "node")
        for key in ("motor_current",) if is_can else ("node", "host_id", "status_rate"):
            if getattr(self, key) is not None:
                raise Problem(f"has no use on a {link.interface} link. Delete it.", key)
        if not is_can and self.motor_current is None:
            raise Problem(
                "is missing. Over a UART the torque limit is set as a share of the drive's Motor Current Max, "
                "so give that here, such as 60 A.",
                "motor_current",
            )

    def framing(self) -> Ends | None:
        return ENDS if self.node is None else None

    def blocks(self) -> DriverBlocks:
        decode = feedback.decode_uart if self.node is None else feedback.decode_can
        settings, pieces = [math.nan] * len(SETTINGS), [0.0] * MAX_FRAME_BYTES
        return DriverBlocks(decode, codec.encode, codec.decode_commands, emulator.firmware, tables=(settings, pieces))

    def constants(self) -> Mapping[str, float]:
        return {
            "node": -1 if self.node is None else self.node,
            "host_id": self.dialogue.host_id,
            "pole_pairs": self.pole_pairs,
            "torque_constant": self.torque_constant,
            "motor_current": self.motor_current or _USUAL_MOTOR_CURRENT_A,
            "velocity_limit": self.limits.velocity * self.gear_ratio,
            "max_steps_age_s": max(self.limits.readback_age, 3 / self._status_hz),
            # Only a timeout that has been proved can be left to stop the motor.
            "give_up_s": self.watchdog if self.watchdog and not self.watchdog_waiver else math.inf,
        }

    def firmware_constants(self, firmware: VescFirmware) -> Mapping[str, float]:
        declared = self.serial_number if re.fullmatch(_UUID, self.serial_number or "") else None
        uuid = int(firmware.serial_number or declared or _EMULATOR_UUID, 16)
        major, minor = map(int, firmware.version.split("."))
        constants = {**self.constants(), "major": major, "minor": minor, "status_rate": self._status_hz}
        constants |= {"uuid_high": uuid >> 48, "uuid_low": uuid % 2**48}
        own = {"motor_current", "status_rate", "fet_temperature", "s_pid_min_erpm", "s_pid_ramp_erpms_s"}
        own |= set() if self.node is None else {"node"}
        return constants | {name: getattr(firmware, name) for name in own if getattr(firmware, name) is not None}

    def traffic(self, rate_hz: float, poll_hz: float) -> list[Traffic]:
        if self.node is None:
            slow_hz = min(1 / codec.SLOW_POLL_S, poll_hz)
            values = sum(size for bit, size in enumerate(protocol.VALUE_BYTES) if protocol.READBACK_MASK >> bit & 1)
            return [
                Traffic(protocol.wrap(bytes(5)), rate_hz + poll_hz + slow_hz),
                Traffic(protocol.wrap(bytes(5 + values)), poll_hz, from_drive=True),
                Traffic(protocol.wrap(bytes(9)), slow_hz, from_drive=True),
            ]
        slow_hz = min(1 / codec.SLOW_POLL_S, rate_hz)
        return [
            Traffic(Message(0, bytes(4), Flag.EXTENDED), rate_hz),
            Traffic(Message(0, bytes(7), Flag.EXTENDED), slow_hz),
            *(Traffic(piece, slow_hz, from_drive=True) for piece in protocol.tunnel(bytes(7), 0, 0, Tunnel.REPLY)),
            Traffic(Message(0, bytes(8), Flag.EXTENDED), 2 * self._status_hz + _USUAL_STATUS_HZ, from_drive=True),
        ]

    def may_heed(self, message: Message) -> bool:
        return bool(message.flags & Flag.EXTENDED) and message.id & 0xFF in (self.node, BROADCAST_NODE)

    def describe_error(self, code: int) -> str:
        return protocol.describe_error(code)

    def identify(self) -> Procedure[Identity]:
        if self.node is not None:
            for finding in self.survey((yield Listen(_LISTEN_S))):
                if finding.level == "problem":
                    raise Refusal(f"{finding.found}. {finding.fix}")
        version = yield from self.dialogue.ask(bytes([Command.FW_VERSION]), 3)
        if version is None:
            raise Refusal(
                "it does not answer FW_VERSION. Check its power, that TX and RX are crossed, that its UART app is on, "
                "and that `baudrate` is the drive's."
                if self.node is None
                else "it is heard, but does not respond: FW_VERSION goes unanswered. Check that the adapter is not in "
                "listen-only mode, and its transmit wiring."
            )
        major, minor, board, uuid = protocol.parse_version(version)
        if major < 6:
            raise Refusal(
                f"it runs firmware {major}.{minor:02}, which may hide a timeout or a reboot. Install 6.00 or later."
            )
        uptime = protocol.select(Command.GET_VALUES_SETUP_SELECTIVE, protocol.UPTIME_MASK)
        if self.node is None and (yield from self.dialogue.ask(uptime, len(uptime) + 4)) is None:
            raise Refusal("it does not tell its uptime, so a reboot would go unnoticed. Install standard firmware.")
        is_emulator = board == protocol.EMULATOR_BOARD
        return Identity(
            "emulated VESC" if is_emulator else f"VESC {board.decode('ascii', 'replace')}",
            f"{major}.{minor:02}",
            uuid.hex().upper() or None,
            is_emulator=is_emulator,
            streams_feedback=self.node is not None,
        )

    def probe(self) -> Procedure[bool]:
        question = protocol.select(Command.GET_VALUES_SELECTIVE, 1 << protocol.Value.CONTROLLER_ID)
        return (yield from self.dialogue.ask(question, len(question) + 1)) is not None

    def survey(self, heard: Sequence[Message]) -> Iterator[Finding]:
        if self.node is None:
            return
        counts = Counter(divmod(message.id, 256) for message in heard if message.flags & Flag.EXTENDED)
        nodes = sorted(node for packet, node in counts if packet == Packet.STATUS)
        statuses = "In VESC Tool, turn on CAN status messages 1 and 5 at the rig's status_rate"
        if not nodes:
            fix = f"{statuses}. Check its power, the wiring and terminators, and that `bitrate` is the drive's."
            yield Finding("problem", "status", f"no status frame is heard from node {self.node}", fix)
        elif self.node not in nodes:
            found = f"node {self.node} is not heard, but node {', '.join(map(str, nodes))} is"
            yield Finding("problem", "node id", found, "Correct `node`, or the drive's VESC ID.")
        elif 2 * counts[Packet.STATUS_5, self.node] < counts[Packet.STATUS, self.node]:
            yield Finding("problem", "status", "status 5, with its position, is missing or slow", f"{statuses}.")
        else:
            yield Finding("ok", "status", f"VESC nodes heard: {', '.join(map(str, nodes))}")
        if self.dialogue.host_id in nodes:
            found = f"replies would go to id {self.dialogue.host_id}, which is a drive's"
            yield Finding("problem", "host id", found, "Set `host_id` to an id that nothing on the bus has.")
        if any(counts[packet, node] for packet in _SETPOINTS for node in (self.node, BROADCAST_NODE)):
            yield other_commander(f"something else on the bus is commanding node {self.node}")

    def check_parameter(self, name: str, value: str | None) -> None:
        if name not in SETTINGS:
            raise Problem(f"is not among the settings that a VESC can change unsaved. {suggest(name, SETTINGS)}")
        if value is None:
            return
        if name in _SCALES:
            raise Problem("is how the torque limit is kept. Set limits.torque instead.")
        try:
            is_number = abs(float(value)) <= _LARGEST_SETTING
        except ValueError:
            is_number = False
        if not is_number:
            raise Problem(f"is {value}; it must be a bare number within +-1e9, in the unit that VESC Tool stores.")

    def read_parameter(self, name: str) -> Procedure[str]:
        return f"{(yield from self.dialogue.read_settings())[name]:.9g}"

    def write_parameter(self, name: str, value: str) -> Procedure[None]:
        yield from self.dialogue.change_settings({name: float(value)})

    def prepare(self) -> Procedure[Procedure[None] | None]:
        if self.node is not None:  # this limit cannot be read, so it stays until the drive reboots
            milliamps = min(round(1000 * self._limit_a), 2**31 - 1)
            limits = struct.pack(">ii", -milliamps, milliamps)
            yield Send(protocol.can_message(Packet.CONF_CURRENT_LIMITS, self.node, limits))
            return None
        assert self.motor_current
        before = yield from self.dialogue.change_settings(dict.fromkeys(_SCALES, self._limit_a / self.motor_current))
        return self._restore(before)

    def _restore(self, settings: Mapping[str, float]) -> Procedure[None]:
        yield from self.dialogue.change_settings(settings)
