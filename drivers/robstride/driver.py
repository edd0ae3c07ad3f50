"""The driver for a RobStride motor."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from twinrig.drivers.impedance.driver import ImpedanceDriver
from twinrig.drivers.impedance.emulator import ImpedanceEmulatorConfig
from twinrig.drivers.impedance.signals import Ranges, range_constants, shared_table
from twinrig.drivers.robstride import codec, emulator
from twinrig.drivers.robstride.discovery import RobStrideDiscovery
from twinrig.drivers.robstride.protocol import (
    ACCESS,
    COMMAND,
    EMULATOR_MARK,
    ERROR_NAMES,
    FEEDBACK,
    HEADER,
    HOST,
    MODELS,
    OLDEST_FIRMWARE,
    REGISTERS,
    VERSION_REQUEST,
    DriveMode,
    Index,
    Kind,
    RunState,
    is_version_answer,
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
    Integer,
    Link,
    Listen,
    Message,
    Procedure,
    Register,
    Send,
    ask,
    emulated_serial_number,
    other_commander,
    refuse_problems,
)

Model = Literal["RS00", "RS01", "RS02", "RS03", "RS04", "RS05", "RS06", "EL05", "CyberGear"]
_SERIAL_NUMBER = "[0-9A-Fa-f]{1,16}"
_LISTEN_S = 0.05
_MODEL_TOLERANCE = 1.1


class RobStrideEmulatorConfig(ImpedanceEmulatorConfig):
    model: Model | None = Field(default=None, description="The motor whose ranges it has; by default, the rig's.")
    version: Annotated[str, Field(pattern=r"^\d\d?(\.\d\d?){3}$")] = Field(
        default="0.5.0.9", description="The firmware version that it reports."
    )
    serial_number: Annotated[str, Field(pattern=f"^{_SERIAL_NUMBER}$")] | None = Field(
        default=None, description="The chip id that it reports, in hexadecimal; by default, the rig's serial number."
    )
    powers_up_around_zero: bool = Field(
        default=True, description="Whether its position after a power-up is from -pi to pi, or from 0 to 2 pi."
    )

    factory_settings = {"stored_watchdog": "0 s", "powers_up_around_zero": "false"}


class RobStride(ImpedanceDriver):
    """A RobStride motor or a Xiaomi CyberGear, over CAN."""

    model: Model = Field(description="The motor's model, which sets the scale of every value and cannot be read.")
    node: Annotated[Integer, Field(ge=1, le=0x7F)] = Field(default=0x7F, description="The motor's CAN id.")

    discovery = RobStrideDiscovery
    emulator_config = RobStrideEmulatorConfig
    command_layout = COMMAND
    impedance_mode = DriveMode.IMPEDANCE.value
    slow_reads = 2
    has_setpoint_in_id = True

    @property
    def needs_idle_keep_alive(self) -> bool:
        return False

    @property
    def known_ranges(self) -> Ranges:
        return MODELS[self.model]

    @property
    def registers(self) -> Mapping[str, Register]:
        return REGISTERS

    @property
    def largest_burst(self) -> int:
        return 5  # a stop of two frames, a poll and two reads

    def check_link(self, link: Link) -> None:
        super().check_link(link)
        if link.interface == "damiao_serial":
            raise ConfigError("carries only 11-bit ids, but robstride needs 29. Use another adapter.", "link")

    def blocks(self) -> DriverBlocks:
        return DriverBlocks(
            codec.decode_feedback,
            codec.encode,
            codec.decode_commands,
            emulator.firmware,
            mark_hazards=codec.mark_hazards,
            tables=[shared_table(self.known_ranges)],
        )

    def firmware_constants(self, firmware: Any) -> Mapping[str, float]:
        serial = emulated_serial_number(firmware.serial_number, self.serial_number, _SERIAL_NUMBER, 0xE0 << 56 | 1)
        return {
            **super().firmware_constants(firmware),
            **range_constants(MODELS[firmware.model or self.model]),
            "version": int.from_bytes(bytes(map(int, firmware.version.split("."))), "little"),
            "serial_high": serial >> 32,
            "serial_low": serial & 0xFFFFFFFF,
        }

    def firmware_tables(self, firmware: RobStrideEmulatorConfig) -> Sequence[Any]:
        ranges = MODELS[firmware.model or self.model]
        stored: dict[int, float] = {index.value: 0.0 for index in Index} | {
            Index.TORQUE_LIMIT: ranges.torque,
            Index.SPEED_LIMIT: ranges.velocity,
            Index.PROFILE_SPEED: 10.0,
            Index.REPORT_PERIOD: 1,
            Index.TIMEOUT: self.stored_timeout(firmware),
            Index.POWER_UP_RANGE: firmware.powers_up_around_zero,
        }
        return [[stored.get(emulator.FIRST_INDEX + row, math.nan) for row in range(emulator.INDEX_COUNT)]] * 2

    def claimed_ids(self) -> IdClaim:
        """The motor acts on every extended id that ends in its node. Its answers have the node in the next byte."""
        answers = (Kind.IDENTIFY, Kind.FEEDBACK, Kind.READ, Kind.FAULT_REPORT, Kind.REPORT)
        own = [IdFilter(0xFF, self.node, 1), *(IdFilter(0x1F00FF00, one << 24 | self.node << 8, 1) for one in answers)]
        return IdClaim(own, [IdFilter(ALL_ID_BITS, 0xFFF, 1)])

    def describe_error(self, code: int) -> str:
        names = dict.fromkeys(name for bit, name in ERROR_NAMES.items() if code >> bit & 1)
        return f"{', '.join(names) or 'unknown fault'} ({code:#x})"

    def _request(self, kind: Kind, data: bytes = b"") -> Message:
        return replace(HEADER.encode(kind=kind, source=HOST, destination=self.node), data=data.ljust(8, b"\0"))

    def _ask(self, request: Message, kind: Kind, fits: Callable[[Message], bool]) -> Procedure[Message | None]:
        def is_answer(reply: Message) -> bool:
            header = HEADER.decode(reply) if HEADER.matches(reply) else {}
            return (header.get("kind"), header.get("source")) == (kind, self.node) and fits(reply)

        return ask(request, is_answer)

    def _read(self, address: int) -> Procedure[Message | None]:
        request = self._request(Kind.READ, ACCESS.encode(address=address).data)
        answer = yield from self._ask(request, Kind.READ, lambda reply: reply.data[:2] == request.data[:2])
        return answer if answer and not ACCESS.decode(answer)["result"] else None

    def read_register(self, register: Register) -> Procedure[bytes | None]:
        answer = yield from self._read(register.address)
        return answer.data[4:] if answer else None

    def write_register(self, register: Register, data: bytes) -> Procedure[None]:
        yield Send(self._request(Kind.WRITE, ACCESS.encode(address=register.address).data[:4] + data))

    def scan_bus(self, received: Sequence[Message]) -> Iterator[Finding]:
        if any(map(self.claimed_ids().own[0].matches, received)):
            yield other_commander(f"something else on the bus is talking to node {self.node}")

    def probe(self) -> Procedure[bool]:
        return (yield from self._read(Index.MODE)) is not None

    def identify(self) -> Procedure[DeviceIdentity]:
        refuse_problems(self.scan_bus((yield Listen(_LISTEN_S))))
        chip = yield from self._ask(self._request(Kind.IDENTIFY), Kind.IDENTIFY, lambda _: True)
        if not chip:
            raise DeviceError(
                f"node {self.node} does not answer. Check its power, the wiring and terminators, `node` and the bit "
                "rate, and that it is set to the private protocol, not to MIT or CANopen."
            )
        voltage = yield from self._read(Index.BUS_VOLTAGE)
        is_emulator = voltage is not None and ACCESS.decode(voltage)["spare"] == EMULATOR_MARK
        version = (yield from self._read_version()) if (yield from self._is_idle()) else None
        model, serial = (
            f"{'emulated ' * is_emulator}{self.model} (as the rig says; it cannot be read)",
            chip.data[::-1].hex().upper(),
        )
        return DeviceIdentity(model, _dotted(version) if version else "unknown", serial, is_emulator)

    def _is_idle(self) -> Procedure[bool]:
        poll = self._request(Kind.WRITE, ACCESS.encode(address=Index.VELOCITY_TARGET).data)
        feedback = yield from self._ask(poll, Kind.FEEDBACK, lambda _: True)
        return feedback is not None and FEEDBACK.decode(feedback)["state"] == RunState.RESET

    def _read_version(self) -> Procedure[tuple[int, ...] | None]:
        """The request is a kind of disable, so it must be sent only to an idle motor."""
        request = self._request(Kind.DISABLE, VERSION_REQUEST.to_bytes(2, "little"))
        answer = yield from self._ask(request, Kind.FEEDBACK, lambda reply: is_version_answer(reply.as_frame()))
        return tuple(answer.data[3:7]) if answer else None

    def check_settings(self) -> Procedure[list[Finding]]:
        findings = [*self.examine_limits(self.known_ranges), *(yield from self.examine_registers())]
        if self.model in OLDEST_FIRMWARE and (yield from self._is_idle()):
            (oldest, flaw), version = OLDEST_FIRMWARE[self.model], (yield from self._read_version())
            if not version or version < oldest:
                found = f"its firmware is {_dotted(version) if version else 'too old to report its version'}"
                findings.append(Finding("problem", "firmware", f"{found}, which {flaw}", f"Flash {_dotted(oldest)}."))
        if (
            limit := (yield from self.read_optional("torque_limit")) or 0.0
        ) > _MODEL_TOLERANCE * self.known_ranges.torque:
            found = f"its own torque limit is {limit:g} N*m, more than the {self.model} can make"
            findings.append(Finding("warning", "model", found, "Check `model` against the motor's label."))
        if not self.zeroes_position and not (yield from self.read_optional("power_up_range")):
            found = "after a power-up its position is from 0 to 2 pi, so a joint just below 0 is a whole turn off"
            findings.append(Finding("warning", "zero", found, "Set zero_sta to 1 with the vendor's tool, and save."))
        return findings or [Finding("ok", "settings", "the limits are within its ranges, and its watchdog can be set")]

    def prepare(self) -> Procedure[None]:
        """Also lower the motor's own torque limit, although that is not known to act in impedance mode."""
        limit = self.limits.torque / self.gear_ratio
        if ((yield from self.read_optional("torque_limit")) or 0.0) > limit * (1 + 1e-6):
            yield from self.change_setting("torque_limit", limit)
        yield from super().prepare()

    def clear_errors(self) -> Procedure[None]:
        yield Send(self._request(Kind.DISABLE, b"\x01"))

    def enable(self) -> Procedure[None]:
        """A command of zero follows at once, in case the motor has kept an old one."""
        yield Send(self._request(Kind.ENABLE))
        yield Send(COMMAND.encode(destination=self.node))


def _dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))
