"""The driver for a Damiao motor."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from twinrig.drivers.damiao import codec, emulator
from twinrig.drivers.damiao.discovery import DamiaoDiscovery
from twinrig.drivers.damiao.protocol import (
    ACCESS,
    COMMAND,
    EMULATOR_HARDWARE,
    MODELS,
    REGISTER_ID,
    REGISTERS,
    Address,
    DriveMode,
    Operation,
    Special,
    Status,
)
from twinrig.drivers.impedance.driver import ImpedanceDriver
from twinrig.drivers.impedance.emulator import ImpedanceEmulatorConfig
from twinrig.drivers.impedance.signals import Ranges, shared_table
from twinrig.sdk import (
    ALL_ID_BITS,
    MEASURED,
    Config,
    ConfigError,
    DeviceError,
    DeviceIdentity,
    DriverBlocks,
    Finding,
    IdClaim,
    IdFilter,
    Integer,
    Listen,
    Message,
    Procedure,
    Register,
    Send,
    Speed,
    Unit,
    ask,
    emulated_serial_number,
    other_commander,
    refuse_problems,
)

_MAX_NODE = 15  # feedback has four bits for it, and a higher one corrupts the status
_USUAL_REPLY_OFFSET = 0x10
_SERIAL_NUMBER = "[0-9A-Fa-f]{1,8}"
_LISTEN_S = 0.05
Model = Literal["3507", "4310", "4340", "6006", "8006", "8009", "10010", "6248P", "H3510"]
_RANGE_NAMES = ("position", "velocity", "torque")


class DamiaoRanges(Config):
    """The ranges of a motor's frames, at its own shaft."""

    position: Annotated[float, Unit("rad", above=0)] = Field(description="The motor's PMAX.")
    velocity: Speed = Field(description="The motor's VMAX.")
    torque: Annotated[float, Unit("N*m", above=0)] = Field(description="The motor's TMAX.")


class DamiaoEmulatorConfig(ImpedanceEmulatorConfig):
    model: Model | None = Field(
        default=None,
        description="The motor whose ranges it has; by default the rig's `ranges`, or a motor that suits its limits.",
    )
    mode: Annotated[Integer, Field(ge=1, le=4)] = Field(default=1, description="The control mode after a power-up.")
    reply_id: Annotated[Integer, Field(ge=0, lt=REGISTER_ID)] | None = Field(
        default=None, description="The id on which it answers; by default, the rig's."
    )
    serial_number: Annotated[str, Field(pattern=f"^{_SERIAL_NUMBER}$")] | None = Field(
        default=None, description="The serial number that it reports, in hexadecimal; by default, the rig's."
    )


class Damiao(ImpedanceDriver):
    """A Damiao DM-J or DM-H motor, over CAN."""

    node: Annotated[Integer, Field(ge=1, le=_MAX_NODE)] = Field(default=1, description="The motor's CAN id (ESC_ID).")
    reply_id: Annotated[Integer, Field(ge=0, lt=REGISTER_ID)] | None = Field(
        default=None, description="The id on which the motor answers (MST_ID); by default, `node` plus 0x10."
    )
    model: Model | None = Field(
        default=None, description="The motor's model, whose factory ranges are the default of `ranges`."
    )
    ranges: DamiaoRanges | None = Field(
        default=None, description="The motor's ranges, for an observed axis or a log; a motor with others is refused."
    )

    discovery = DamiaoDiscovery
    emulator_config = DamiaoEmulatorConfig
    command_layout = COMMAND
    impedance_mode = DriveMode.IMPEDANCE.value
    slow_reads = 1

    @model_validator(mode="before")
    @classmethod
    def _take_ranges_of_model(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "ranges" in given or str(given.get("model")) not in MODELS:
            return given
        values = zip(_RANGE_NAMES, MODELS[given["model"]], strict=False)
        return {**given, "ranges": {name: f"{value} {MEASURED[name]}" for name, value in values}}

    @model_validator(mode="after")
    def _check_reply_id(self) -> Self:
        if 1 <= (node := self._reply_id & 0xFF) <= _MAX_NODE:
            fix = f"Set the motor's MST_ID to {self.node + _USUAL_REPLY_OFFSET:#x}, and delete this key."
            raise ConfigError(f"is {self._reply_id:#x}, which node {node} would take for a command. {fix}", "reply_id")
        return self

    @property
    def _reply_id(self) -> int:
        return self.node + _USUAL_REPLY_OFFSET if self.reply_id is None else self.reply_id

    @property
    def known_ranges(self) -> Ranges:
        return Ranges(*(getattr(self.ranges, name, math.nan) for name in _RANGE_NAMES))

    @property
    def widest_ranges(self) -> Ranges:
        return self.known_ranges if self.ranges else Ranges(*map(max, zip(*MODELS.values(), strict=True)))

    @property
    def registers(self) -> Mapping[str, Register]:
        return REGISTERS

    @property
    def needs_idle_keep_alive(self) -> bool:
        return False

    @property
    def polls_feed_watchdog(self) -> bool:
        """This is unverified, but no stop relies on it: if polls do feed it, a test of lost commands fails."""
        return False

    @property
    def largest_burst(self) -> int:
        return 7  # a stop of two frames, a poll, and reads of the ranges and the position

    def blocks(self) -> DriverBlocks:
        return DriverBlocks(
            codec.decode_feedback,
            codec.encode,
            codec.decode_commands,
            emulator.firmware,
            mark_hazards=codec.mark_hazards,
            tables=[shared_table(self.known_ranges)],
        )

    def constants(self) -> Mapping[str, float]:
        return {**super().constants(), "reply_id": self._reply_id, "has_ranges": self.ranges is not None}

    def firmware_tables(self, firmware: DamiaoEmulatorConfig) -> Sequence[Any]:
        usual = MODELS["4310"]
        suitable = (ranges for ranges in (usual, *MODELS.values()) if not any(self.examine_limits(ranges)))
        ranges = (
            MODELS[firmware.model] if firmware.model else self.known_ranges if self.ranges else next(suitable, usual)
        )
        serial = emulated_serial_number(firmware.serial_number, self.serial_number, _SERIAL_NUMBER, 0xE0000001)
        stored: dict[int, float] = {
            Address.REPLY_ID: self._reply_id if firmware.reply_id is None else firmware.reply_id,
            Address.NODE: self.node,
            Address.TIMEOUT: self.stored_timeout(firmware),
            Address.MODE: firmware.mode,
            Address.HARDWARE: EMULATOR_HARDWARE,
            Address.FIRMWARE: int.from_bytes(b"5017", "little"),
            Address.SERIAL_NUMBER: serial,
            Address.CURRENT_BANDWIDTH: 1000.0,
            Address.BIT_RATE: 4,
            **{Address.POSITION_RANGE + index: ranges[index] for index in range(3)},
        }
        return [[stored.get(address, 0.0) for address in range(max(Address) + 1)]] * 2

    def claimed_ids(self) -> IdClaim:
        commands, replies = IdFilter(0xFF, self.node, 0), IdFilter(ALL_ID_BITS, self._reply_id, 0)
        return IdClaim([commands], [replies, IdFilter(ALL_ID_BITS, REGISTER_ID, 0)])  # motors may share a reply id

    def describe_error(self, code: int) -> str:
        names = {status.value: status.name.lower().replace("_", " ") for status in Status}
        return f"{names.get(code, 'unknown fault')} (status {code})"

    def _request(self, operation: Operation, address: int, data: bytes = bytes(4)) -> Message:
        head = ACCESS.encode(node=self.node, operation=operation, register=address).data[:4]
        return Message(REGISTER_ID, head + data)

    def _ask(self, request: Message, *, on_any_id: bool = False) -> Procedure[Message | None]:
        def is_answer(reply: Message) -> bool:
            has_id = reply.id != REGISTER_ID if on_any_id else reply.id == self._reply_id
            return has_id and len(reply.data) == ACCESS.length and reply.data[:4] == request.data[:4]

        return ask(request, is_answer)

    def read_register(self, register: Register) -> Procedure[bytes | None]:
        answer = yield from self._ask(self._request(Operation.READ, register.address))
        return answer.data[4:] if answer else None

    def write_register(self, register: Register, data: bytes) -> Procedure[None]:
        yield from self._ask(self._request(Operation.WRITE, register.address, data))

    def scan_bus(self, received: Sequence[Message]) -> Iterator[Finding]:
        """Look for another host. The motor sends nothing unasked."""
        commands, node = self.claimed_ids().own[0], self.node.to_bytes(2, "little")
        if any(commands.matches(one) or (one.id == REGISTER_ID and one.data[:2] == node) for one in received):
            yield other_commander(f"something else on the bus is talking to node {self.node}")

    def probe(self) -> Procedure[bool]:
        return (yield from self.read_register(REGISTERS["node"])) is not None

    def identify(self) -> Procedure[DeviceIdentity]:
        refuse_problems(self.scan_bus((yield Listen(_LISTEN_S))))
        answer = yield from self._ask(self._request(Operation.READ, Address.NODE), on_any_id=True)
        if not answer:
            fix = "Check its power, the wiring and terminators, `node` and the bit rate, and that it is not in CAN FD."
            raise DeviceError(f"node {self.node} does not answer. {fix}")
        if answer.id != self._reply_id:
            raise DeviceError(f"it answers on id {answer.id:#x}, not {self._reply_id:#x}. Set `reply_id` to that.")
        ranges = yield from self._read_ranges()
        is_emulator = (yield from self.read_number("hardware")) == EMULATOR_HARDWARE
        version = int((yield from self.read_number("firmware"))).to_bytes(4, "little")
        serial = int((yield from self.read_number("serial_number")))
        model = f"{'emulated ' * is_emulator}Damiao ({_describe(ranges)})"
        firmware = version.decode() if version.isdigit() else f"0x{version[::-1].hex()}"
        return DeviceIdentity(model, firmware, f"{serial:08X}", is_emulator)

    def _read_ranges(self) -> Procedure[Ranges]:
        values = []
        for name in _RANGE_NAMES:
            values.append((yield from self.read_number(f"{name}_range")))
        ranges = Ranges(*values)
        if not all(codec.MIN_RANGE < value < codec.MAX_RANGE for value in values):
            raise DeviceError(f"its ranges are {_describe(ranges)}. Set PMAX, VMAX and TMAX with the vendor's tool.")
        pairs = zip(ranges, self.known_ranges, strict=True)
        if any(abs(found - given) > codec.RANGE_TOLERANCE * found for found, given in pairs):
            given = _describe(self.known_ranges)
            raise DeviceError(f"its ranges are {_describe(ranges)}, but the rig gives {given}. Correct `ranges`.")
        return ranges

    def check_settings(self) -> Procedure[list[Finding]]:
        findings = [*self.examine_limits((yield from self._read_ranges())), *(yield from self.examine_registers())]
        return findings or [Finding("ok", "settings", "the limits are within its ranges, and its watchdog can be set")]

    def _send_special(self, special: Special) -> Procedure[None]:
        yield Send(Message(self.node, b"\xff" * 7 + bytes([special])))

    def clear_errors(self) -> Procedure[None]:
        return self._send_special(Special.CLEAR)

    def enable(self) -> Procedure[None]:
        """A command of zero follows at once, in case the motor has kept an old one."""
        yield from self._send_special(Special.ENABLE)
        yield Send(Message(self.node, COMMAND.encode().data))


def _describe(ranges: Ranges) -> str:
    return f"{ranges.position:.5g} rad, {ranges.velocity:.5g} rad/s, {ranges.torque:.5g} N*m"
