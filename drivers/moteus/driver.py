"""The driver for a moteus."""

import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from twinrig.drivers.moteus import codec, emulator, hazards, protocol
from twinrig.drivers.moteus.config import SERIAL_NUMBER, MoteusConfig, MoteusEmulatorConfig
from twinrig.drivers.moteus.console import NUMBER, Console
from twinrig.drivers.moteus.discovery import MoteusDiscovery
from twinrig.drivers.moteus.protocol import (
    BROADCAST_NODE,
    CODE_NAMES,
    EMULATOR_MODEL,
    EXACT_POSITION_REV,
    OLDEST_FIRMWARE,
    REGISTER_MAP_VERSION,
    REPLY_REQUESTED,
    Code,
    DriveMode,
    Register,
)
from twinrig.sdk import (
    ALL_ID_BITS,
    ConfigError,
    DeviceError,
    DeviceIdentity,
    DriverBlocks,
    Finding,
    IdClaim,
    IdFilter,
    Link,
    Listen,
    Message,
    Mode,
    Procedure,
    Send,
    Traffic,
    as_device_error,
    ask,
    emulated_serial_number,
    get_unsigned,
    other_commander,
    refuse_problems,
)

STOP = bytes.fromhex("010000")
IDENTITY_QUERY = bytes.fromhex("1b8002 1ba002")  # three int32 from MODEL, and three from SERIAL_LOW
_UPTIME_QUERY = bytes.fromhex("1970")
_MODE_QUERY = bytes.fromhex("1100")
_SET_POSITION = bytes.fromhex("0db102")  # one float to REDEFINE_POSITION
_LISTEN_S = 0.05
_FACTORY_TRAVEL_REV = 0.02
_EMULATOR_SERIAL = 0xE00000000000000000000001
_PARAMETER_NAME = re.compile(r"[A-Za-z]\w*(\.\w+)+", re.ASCII)
_ADDRESSING = re.compile(r"(id|can|uuid|aux\d\.uart)\.")
_WATCHDOG = "servo.default_timeout_s"
_CHECKED = (_WATCHDOG, "servopos.position_min", "servopos.position_max", "motor.poles")
_MAX_NAME_LENGTH, _MAX_VALUE_LENGTH = 64, 24


def read_words(payload: bytes) -> dict[int, int]:
    """Return the int32 registers of a reply, or none if it is malformed."""
    frame, offset = Message(0, payload).as_frame(), 0
    words: dict[int, int] = {}
    while offset < len(payload):
        operation, kind, count, first, start, offset = protocol.read_subframe(frame, offset)
        if operation == protocol.MALFORMED:
            return {}
        if operation == protocol.REPLY and kind == protocol.INT32:
            words |= {first + index: get_unsigned(frame, start + 4 * index, 4) for index in range(count)}
    return words


class Moteus(MoteusConfig):
    """An mjbots moteus, over CAN FD."""

    discovery = MoteusDiscovery
    announces_reboot = True
    exact_position_rad = EXACT_POSITION_REV * math.tau
    fd_timing = "sjw 10 dsjw 5 sample-point 0.666 dsample-point 0.666"
    hold_mode: ClassVar[Mode] = Mode.POSITION
    torque_noise: ClassVar[float] = 0.02  # N*m
    largest_burst: ClassVar[int] = 5  # a command, its query, and a line of text with its poll
    polls_feed_watchdog: ClassVar[bool] = False

    @property
    def needs_idle_keep_alive(self) -> bool:
        return False

    @property
    def gain_limits(self) -> dict[str, float]:
        return {key: max(limit, getattr(self, key) or 0.0) for key, limit in super().gain_limits.items()}

    @property
    def modes(self) -> frozenset[Mode]:
        """Impedance mode needs `kp` and `kd` in the rig, because its gains are sent as scales of the drive's."""
        return super().modes | ({Mode.IMPEDANCE} if self.kp else set())

    def keeps_integral(self, before: Mode, after: Mode) -> bool:
        """In velocity mode the position error carries the load, and a new position setpoint replaces that error."""
        return (before, after) == (Mode.POSITION, Mode.VELOCITY)

    def loop_gains(self, mode: Mode) -> Mapping[str, float]:
        """A moteus has one PD loop. In velocity mode its position target integrates the speed, so kp acts as ki."""
        if self.kp is None or self.kd is None:
            return {}
        integrator_gain = self.kp if mode == Mode.VELOCITY else 0.0
        return {
            "velocity_gain": self.kd,
            "velocity_integrator_gain": integrator_gain,
            "position_gain": self.kp / self.kd,
        }

    @property
    def address(self) -> str:
        return f"moteus {self.node}" + (f" with prefix {self.prefix}" if self.prefix else "")

    def check_link(self, link: Link) -> None:
        super().check_link(link)
        if link.interface == "slcan" and link.channel and not link.emulated:
            fix = "Use an fdcanusb, or an adapter with a SocketCAN driver that is not derived from a CANable."
            raise ConfigError(f"is an slcan adapter, which cannot be set to the bit timing of a moteus. {fix}", "link")
        if not link.carries_fd:
            fix = "Give that link `fd: true` and `data_bitrate: 5000000`, or use an fdcanusb."
            raise ConfigError(f"carries classic CAN only, but a moteus needs CAN FD. {fix}", "link")

    def blocks(self) -> DriverBlocks:
        return DriverBlocks(
            codec.decode_feedback,
            codec.encode,
            codec.decode_commands,
            emulator.firmware,
            mark_hazards=hazards.mark_hazards,
            tables=emulator.TABLES,
            extra_signals=codec.EXTRA_SIGNALS,
        )

    def constants(self) -> Mapping[str, float]:
        gains = {"kp": (self.kp or 0.0) / self.gear_ratio**2, "kd": (self.kd or 0.0) / self.gear_ratio**2}
        return gains | {name: getattr(self, name) for name in ("node", "prefix", "host_node", "bit_rate_switch")}

    def firmware_constants(self, firmware: MoteusEmulatorConfig) -> Mapping[str, float]:
        serial = emulated_serial_number(firmware.serial_number, self.serial_number, SERIAL_NUMBER, _EMULATOR_SERIAL)
        low, high = (bound / math.tau if math.isfinite(bound) else math.nan for bound in firmware.position_bounds)
        return {
            **self.constants(),
            **self.firmware_keys(firmware),
            "model": EMULATOR_MODEL,
            "version": int.from_bytes(bytes(map(int, firmware.version.split("."))), "big"),
            "position_min": low,
            "position_max": high,
            **{name: serial >> (32 * index) & 0xFFFFFFFF for index, name in enumerate(emulator.SERIAL_WORDS)},
        }

    def traffic(self, rate_hz: float, poll_hz: float) -> list[Traffic]:
        return [
            Traffic(self.message(bytes(codec.COMMAND_BYTES), False), rate_hz),
            Traffic(self.message(bytes(codec.QUERY_BYTES), True), poll_hz),
            Traffic(self.message(bytes(codec.REPLY_BYTES), True), poll_hz, from_drive=True),
        ]

    def claimed_ids(self) -> IdClaim:
        prefix, to_node = self.prefix << 16, ALL_ID_BITS & ~0xFF80
        replies = IdFilter(ALL_ID_BITS & ~0x8000, prefix | self.node << 8 | self.host_node)
        return IdClaim([IdFilter(to_node, prefix | self.node), replies], [IdFilter(to_node, prefix | BROADCAST_NODE)])

    def describe_error(self, code: int) -> str:
        return f"{CODE_NAMES.get(code, 'unknown fault')} ({'mode' if code == Code.TIMEOUT else 'code'} {code})"

    def identify(self) -> Procedure[DeviceIdentity]:
        refuse_problems(self.scan_bus((yield Listen(_LISTEN_S))))
        words = yield from self._read(IDENTITY_QUERY, Register.SERIAL_HIGH)
        if not words or Register.MODEL not in words or Register.REGISTER_MAP not in words:
            raise DeviceError((yield from self._diagnose_no_reply()))
        version = ".".join(str(part) for part in words[Register.FIRMWARE].to_bytes(4, "big")[1:])
        if words[Register.REGISTER_MAP] != REGISTER_MAP_VERSION:
            raise DeviceError(
                f"the drive's firmware, {version}, has register map {words[Register.REGISTER_MAP]}, but this driver "
                f"supports only {REGISTER_MAP_VERSION}. Flash firmware with that register map."
            )
        if words[Register.FIRMWARE] < OLDEST_FIRMWARE:
            raise DeviceError(
                f"the drive's firmware, {version}, would run the wrong way and speed up when braked. "
                "Flash release 0.1-20250327 or later."
            )
        if not (yield from self._read(_UPTIME_QUERY, Register.MILLISECONDS)):
            raise DeviceError(
                "the drive does not report its millisecond counter, so a reboot would go unnoticed. "
                "Update the firmware."
            )
        is_emulator = words[Register.MODEL] == EMULATOR_MODEL
        serial = "".join(f"{words.get(Register.SERIAL_HIGH - index, 0):08X}" for index in range(3))
        return DeviceIdentity("emulated moteus" if is_emulator else "moteus", version, serial, is_emulator)

    def probe(self) -> Procedure[bool]:
        return (yield from self._read(IDENTITY_QUERY, Register.MODEL)) is not None

    def scan_bus(self, received: Sequence[Message]) -> Iterator[Finding]:
        """Look for another host. A moteus sends only replies, so listening reveals nothing else."""
        if any(message.id >> 16 == self.prefix and message.id & 0xFF == self.node for message in received):
            yield other_commander(f"something else on the bus is talking to node {self.node}")

    def check_parameter(self, name: str, value: str | None) -> None:
        """Refuse a write that would weaken the watchdog, which is tested only before arming. A restore is exempt."""
        self._check_syntax(name, value)
        if name == _WATCHDOG and value:
            self.check_watchdog_setting(name, value)

    def _check_syntax(self, name: str, value: str | None) -> None:
        if not _PARAMETER_NAME.fullmatch(name) or len(name) > _MAX_NAME_LENGTH:
            raise ConfigError("is not the name of a moteus setting. Write one such as servo.max_current_A.")
        if value is None:
            return
        if _ADDRESSING.match(name):
            raise ConfigError("would change the drive's address or communication settings. Set it with moteus_tool.")
        if name in self._settings():
            raise ConfigError("is set by the axis's keys kp, kd, on_timeout and limits.torque. Change those instead.")
        if not NUMBER.fullmatch(value) or len(value) > _MAX_VALUE_LENGTH:
            raise ConfigError(f"is {value!r}. Write a plain number in the drive's own units, or nan.")

    def read_parameter(self, name: str) -> Procedure[str]:
        with as_device_error(repr(name)):
            self._check_syntax(name, None)
        return (yield from self._console.get(name))

    def write_parameter(self, name: str, value: str) -> Procedure[None]:
        with as_device_error(repr(name)):
            self._check_syntax(name, value)
        yield from self._console.set(name, value)

    def read_setting(self, name: str) -> Procedure[str]:
        return self._console.get(name)

    def restore_setting(self, name: str, value: str) -> Procedure[None]:
        return self._console.set(name, value)

    def check_settings(self) -> Procedure[list[Finding]]:
        values = {name: float(text) for name, text in (yield from self.values_in_run(_CHECKED)).items()}
        findings = [Finding("problem", *problem) for problem in self._problems(values)]
        findings += self.examine_watchdog(values.get(_WATCHDOG), f"Set {_WATCHDOG} to {self.watchdog or 0:g}.")
        if unread := [name for name in _CHECKED if name not in values]:
            findings.append(Finding("warning", "settings", f"{', '.join(unread)} cannot be read", "Check with tview."))
        return findings or [Finding("ok", "settings", "the watchdog and position bounds match the rig")]

    def _problems(self, values: Mapping[str, float]) -> Iterator[tuple[str, str, str]]:
        if values.get("motor.poles") == 0:
            yield "calibration", "the motor is not calibrated", "Run `moteus_tool --calibrate`."
        low, high = (values.get(f"servopos.position_{end}", math.nan) for end in ("min", "max"))
        if high - low <= _FACTORY_TRAVEL_REV * 1.001:
            found = f"the position bounds are still {low:g} to {high:g} turns, so the motor could not move"
            yield "position bounds", found, "Set servopos.position_min and position_max to the travel, or to nan."

    def zero_position(self) -> Procedure[bool]:
        yield Send(self.message(_SET_POSITION + struct.pack("<f", 0.0), False))
        return True

    def prepare(self) -> Procedure[None]:
        """Set the timeout behaviour and the gains. Setpoints and limits are part of each command."""
        return self._console.change(self._settings())

    def clear_errors(self) -> Procedure[None]:
        yield Send(self.message(STOP, False))

    def message(self, payload: bytes, reply_requested: bool, node: int | None = None) -> Message:
        identifier = (
            protocol.frame_id(self.prefix, self.host_node, node or self.node) + REPLY_REQUESTED * reply_requested
        )
        padded = payload.ljust(protocol.padded_length(len(payload)), bytes([protocol.PADDING]))
        return Message(identifier, padded, protocol.id_flags(identifier, self.bit_rate_switch))

    def _settings(self) -> dict[str, str]:
        """Return the settings for a run. By default a timed-out drive damps with up to 5 N*m, ignoring any limit."""
        settings: dict[str, float] = {"servo.timeout_mode": DriveMode.STOPPED}
        if self.on_timeout == "damp":
            settings["servo.timeout_mode"] = DriveMode.ZERO_VELOCITY
            settings["servo.timeout_max_torque_Nm"] = self.limits.torque / self.gear_ratio
        if self.kp:
            settings |= {f"servo.pid_position.{gain}": self.constants()[gain] * math.tau for gain in ("kp", "kd")}
        return {name: f"{value:.7g}" for name, value in settings.items()}

    @property
    def _console(self) -> Console:
        return Console(self.message, self._is_reply)

    def _is_reply(self, message: Message) -> bool:
        return message.id == protocol.frame_id(self.prefix, self.node, self.host_node)

    def _read(self, query: bytes, needed: Register) -> Procedure[dict[int, int] | None]:
        query_frame = self.message(query, True)
        response = yield from ask(query_frame, lambda reply: self._is_reply(reply) and needed in read_words(reply.data))
        return read_words(response.data) if response else None

    def _diagnose_no_reply(self) -> Procedure[str]:
        yield Send(self.message(_MODE_QUERY, True, BROADCAST_NODE))
        received: list[Message] = yield Listen(2 * _LISTEN_S)
        to_host = protocol.frame_id(self.prefix, 0, self.host_node)
        nodes = sorted({m.id >> 8 & 0x7F for m in received if m.id & ~0x7F00 == to_host and m.data[:2] == b"\x21\x00"})
        if self.node in nodes:
            return "the drive replies, but does not report its model and serial number. Update the firmware."
        if nodes:
            return f"node {self.node} does not reply, but node {', '.join(map(str, nodes))} does. Correct `node`."
        return (
            f"node {self.node} does not reply, nor does any other. Check the power, wiring and terminators, "
            "`prefix`, and that the adapter is set for CAN FD at 1 and 5 Mbit/s."
        )
