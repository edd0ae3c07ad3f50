"""The driver of an ODrive on CAN."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence

from twinrig.drivers.odrive import codec, emulator, emulator_sdo, hazards, parameters, settings
from twinrig.drivers.odrive.config import USUAL_FEEDBACK_PERIOD_S, ODriveConfig, ODriveEmulatorConfig
from twinrig.drivers.odrive.dialects import DIALECTS, Dialect
from twinrig.drivers.odrive.endpoints import Endpoint
from twinrig.drivers.odrive.protocol import (
    BROADCAST_NODE,
    COMMANDS_PER_NODE,
    EMULATOR_PRODUCT_LINE,
    EXACT_POSITION_RAD,
    FEED_FORWARD_STEP,
    PASSTHROUGH,
    SDO_READ,
    SDO_WRITE,
    AxisState,
    Command,
    ProcedureResult,
)
from twinrig.drivers.odrive.protocol_0_5 import EMULATOR_MARK, AxisError, OldCommand
from twinrig.drivers.setup import other_commander
from twinrig.loop.axis import Mode
from twinrig.loop.io.frames import Flag, Message
from twinrig.loop.procedure import DeviceError, Expect, Listen, Procedure, Send, Wait, ask
from twinrig.sdk.driver import DeviceIdentity, DriverBlocks, SetpointField, Traffic
from twinrig.sdk.link import Finding, refuse_problems
from twinrig.util.errors import ConfigError

_CONFIRMATION_S = 0.01
_LISTEN_S = 0.12
_BEACON_PERIOD_S, _BEACONS = 0.05, 60
_HOST_ONLY = (Command.SET_AXIS_STATE, Command.SET_INPUT_POS, Command.SET_INPUT_VEL, Command.SET_INPUT_TORQUE)


class ODrive(ODriveConfig):
    """An ODrive by CANSimple: 3.x with firmware 0.5, or Pro, S1 or Micro with 0.6."""

    status_period_s = 0.25
    exact_position_rad = EXACT_POSITION_RAD

    @property
    def _dialect(self) -> Dialect:
        return DIALECTS[self.firmware]

    @property
    def _emulated_dialect(self) -> Dialect:
        return DIALECTS.get(str(self.emulator.get("firmware")), self._dialect)

    @property
    def address(self) -> str:
        return f"odrive {self.node}"

    @property
    def tapers_torque(self) -> bool:
        return True

    @property
    def hold_mode(self) -> Mode:
        return Mode.POSITION

    @property
    def largest_burst(self) -> int:
        return 8

    @property
    def may_stream_feedback(self) -> bool:
        return True

    def setpoint_fields(self, mode: Mode) -> Mapping[str, SetpointField]:
        """A position setpoint carries its feed-forward values as 16-bit integers."""
        steps = {"velocity": math.tau * FEED_FORWARD_STEP, "torque": FEED_FORWARD_STEP} if mode == Mode.POSITION else {}
        return {name: SetpointField(-32768 * step, 32767 * step, step) for name, step in steps.items()}

    def loop_gains(self, mode: Mode) -> Mapping[str, float]:
        return parameters.configured_gains(self.configure, self.gear_ratio)

    def blocks(self) -> DriverBlocks:
        dialect, firmware, tables = self._dialect, self._emulated_dialect.firmware, []
        if (table := self.endpoint_table) and self._emulated_dialect is dialect:
            firmware, tables = emulator_sdo.firmware, [emulator_sdo.table_of(table)]
        return DriverBlocks(
            dialect.decode_feedback,
            dialect.encode,
            codec.decode_commands,
            firmware,
            mark_hazards=hazards.mark_hazards,
            tables=tables,
            extra_signals=dialect.extra_signals,
        )

    def constants(self) -> Mapping[str, float]:
        keys = {name: getattr(self, name) for name in ("node", "torque_constant", "motor_direction", "encoder_cpr")}
        return keys | {"has_broadcast": self.firmware != "0.5"}

    def firmware_constants(self, firmware: ODriveEmulatorConfig) -> Mapping[str, float]:
        version = list(emulator.VERSION)
        if table := self.endpoint_table:  # so that a bench's own rig file can be emulated
            version[2:7] = map(int, [*table.hardware.split(".")[1:], *table.firmware.split(".")])
        if firmware.version:
            version[4:7] = map(int, firmware.version.split("."))
        sees_position = firmware.position_before_arming
        return {
            **self.constants(),
            "node": self.node if firmware.node is None else firmware.node,
            **firmware.constants(self),
            "position_before_arming": self._emulated_dialect.position_before_arming
            if sees_position is None
            else sees_position,
            **dict(zip(("version_low", "version_high"), struct.unpack("<II", bytes(version)), strict=True)),
            **{name: getattr(firmware, name) for name in emulator.SETTINGS},
        }

    def traffic(self, rate_hz: float, poll_hz: float) -> list[Traffic]:
        polls_hz = 2 * poll_hz + self._dialect.slow_polls_at_once * min(1 / codec.SLOW_POLL_S, rate_hz)
        unasked_hz = 1 / USUAL_FEEDBACK_PERIOD_S + 10
        return [
            Traffic(Message(0, bytes(8)), rate_hz),
            Traffic(Message(0, flags=Flag.REMOTE), polls_hz),
            Traffic(Message(0, bytes(8)), polls_hz + unasked_hz, from_drive=True),
        ]

    def owns_frame(self, message: Message) -> bool:
        return message.id >> 5 in (self.node, BROADCAST_NODE)

    def describe_error(self, code: int) -> str:
        return self._dialect.describe_error(code)

    def identify(self) -> Procedure[DeviceIdentity]:
        heard: list[Message] = yield Listen(_LISTEN_S)
        if not any(self._is(Command.HEARTBEAT, message) for message in heard):
            heard += yield Listen(2 * self.status_period_s)
        if not any(self._is(Command.HEARTBEAT, message) for message in heard) and (yield from self.wake()):
            heard += yield Listen(2 * self.status_period_s)
        refuse_problems(self.survey(heard))
        version = yield from self._query(Command.GET_VERSION)
        streams = sum(self._is(Command.GET_ENCODER_ESTIMATES, message) for message in heard) >= 3
        if version is None and (yield from self.probe()):
            if self.firmware != "0.5":
                raise DeviceError(
                    "it does not answer Get_Version, so its firmware is 0.5, not 0.6. Correct `firmware`."
                )
            padded = yield from self._query(OldCommand.GET_SENSORLESS_ERROR)
            is_emulator = padded is not None and int.from_bytes(padded[4:], "little") == EMULATOR_MARK
            return DeviceIdentity("emulated ODrive" if is_emulator else "ODrive 3.x", "0.5", None, is_emulator, streams)
        if version is None:
            raise DeviceError(
                "it is heard, but does not respond: Get_Version and Get_Bus_Voltage_Current go unanswered. "
                "Check that the adapter is not in listen-only mode, and its transmit wiring."
            )
        _, line, board, variant, major, minor, revision, _ = version
        if f"{major}.{minor}" != self.firmware:
            raise DeviceError(
                f"it runs firmware {major}.{minor}.{revision}, but the rig says {self.firmware}. Correct one."
            )
        if self.firmware == "0.5":
            raise DeviceError("it answers Get_Version, which firmware 0.5 does not. Correct `firmware`.")
        if table := self.endpoint_table:
            table.check_device(f"{major}.{minor}.{revision}", (line, board, variant))
        # Asked only now: the same frame would give a 0.5 axis a new node id.
        address = yield from self._query(Command.ADDRESS, least_bytes=7)
        return DeviceIdentity(
            "emulated ODrive" if line == EMULATOR_PRODUCT_LINE else f"ODrive {line}.{board}.{variant}",
            f"{major}.{minor}.{revision}",
            f"{int.from_bytes(address[1:7], 'little'):012X}" if address else None,
            is_emulator=line == EMULATOR_PRODUCT_LINE,
            streams_feedback=streams,
        )

    def wake(self) -> Procedure[bool]:
        """Firmware 0.6 on autobaud says nothing until it has measured the bit rate of a host's frames."""
        for _ in range(_BEACONS if self.firmware != "0.5" else 0):
            yield Send(self._message(Command.GET_VERSION, flags=Flag.REMOTE))
            if (yield Expect(lambda message: message.id // COMMANDS_PER_NODE == self.node, _BEACON_PERIOD_S)):
                return True
        return False

    def check_settings(self) -> Procedure[list[Finding]]:
        if not (table := self.endpoint_table):
            return [settings.UNREADABLE]
        return (yield from settings.check_settings(self, parameters.paths_of(self.firmware, 0), table.by_name))

    def probe(self) -> Procedure[bool]:
        return (yield from self._query(Command.GET_BUS_VOLTAGE_CURRENT)) is not None

    def survey(self, heard: Sequence[Message]) -> Iterator[Finding]:
        standard = [message for message in heard if not message.flags & Flag.EXTENDED]
        nodes = sorted({m.id // COMMANDS_PER_NODE for m in standard if m.id % COMMANDS_PER_NODE == Command.HEARTBEAT})
        if self.node in nodes:
            yield Finding("ok", "heartbeat", f"ODrive nodes heard: {', '.join(map(str, nodes))}")
        elif nodes:
            found = f"node {self.node} is not heard, but node {', '.join(map(str, nodes))} is"
            yield Finding("problem", "node id", found, "Correct `node`, or the drive's node_id.")
        else:
            fix = "Check its power, the wiring and terminators, that `bitrate` is the drive's, "
            fix += "and that its heartbeat is on."
            yield Finding("problem", "heartbeat", f"no heartbeat is heard from node {self.node}", fix)
        if any(self._is(command, message, 4) for command in _HOST_ONLY for message in heard):
            found = f"something else on the bus is commanding node {self.node}"
            yield other_commander(found)

    def check_parameter(self, name: str, value: str | None) -> None:
        endpoint = self._endpoint(name)
        if value is not None:
            parameters.check_writable(name)
            held = endpoint.unpack(endpoint.pack(value))
            paths = parameters.paths_of(self.firmware, 0)
            parameters.check_against_rig(name, held, paths, self.watchdog, self.torque_constant, self.motor_direction)

    def read_parameter(self, name: str) -> Procedure[str]:
        endpoint = self._endpoint(name)
        request = struct.pack("<BHB", SDO_READ, endpoint.id, 0)
        answer = yield from ask(
            self._message(Command.RX_SDO, request),
            lambda message: self._is(Command.TX_SDO, message, 4 + endpoint.size) and message.data[1:3] == request[1:3],
        )
        if answer is None:
            raise DeviceError(f"a request to read {name} goes unanswered. Check the bus, and `endpoints`.")
        return endpoint.unpack(answer.data[4:])

    def write_parameter(self, name: str, value: str) -> Procedure[None]:
        parameters.check_writable(name)
        yield from self.restore_setting(name, value)

    def restore_setting(self, name: str, value: str) -> Procedure[None]:
        endpoint = self._endpoint(name)
        packed = endpoint.pack(value)
        for _ in range(parameters.WRITE_TRIES):
            yield Send(self._message(Command.RX_SDO, struct.pack("<BHB", SDO_WRITE, endpoint.id, 0) + packed))
            yield Wait(_CONFIRMATION_S)  # from 0.6.11 a write is confirmed, by a frame that looks like a reading
            if (found := (yield from self.read_parameter(name))) == endpoint.unpack(packed):
                return
        raise parameters.not_written(name, value, found)

    def _endpoint(self, name: str) -> Endpoint:
        if self.firmware == "0.5":
            raise ConfigError("cannot be used: firmware 0.5 has no access to parameters over CAN. Use odrive_ascii.")
        if not (table := self.endpoint_table):
            raise ConfigError(
                "needs the flat_endpoints.json of the drive's firmware and board. Name it as `endpoints`."
            )
        return table.find(name)

    def prepare(self) -> Procedure[None]:
        # The drive's own settings cannot be read without the endpoint table of its exact firmware.
        paths, known = parameters.paths_of(self.firmware, 0), table.by_name if (table := self.endpoint_table) else {}
        yield from parameters.remember_settings(self, paths, known)
        yield Send(self._message(Command.SET_CONTROLLER_MODE, struct.pack("<II", Mode.TORQUE, PASSTHROUGH)))
        yield Send(self._message(Command.SET_INPUT_VEL, struct.pack("<ff", 0, 0)))
        turns_per_s, current_a = parameters.limits_of(self, paths).values()
        yield Send(self._message(Command.SET_LIMITS, struct.pack("<ff", turns_per_s, current_a)))

    def zero_position(self) -> Procedure[bool]:
        yield Send(self._message(Command.SET_POSITION, bytes(8)))
        return True

    def clear_errors(self) -> Procedure[None]:
        yield Send(self._message(Command.CLEAR_ERRORS, self._dialect.clear_errors_data))

    def enable(self) -> Procedure[None]:
        yield Send(self._message(Command.SET_AXIS_STATE, struct.pack("<II", AxisState.CLOSED_LOOP, 0)))

    def explain_refusal(self) -> Procedure[str]:
        heartbeat = yield Expect(lambda message: self._is(Command.HEARTBEAT, message, 7), self.status_period_s)
        if self.firmware == "0.5":
            return parameters.UNCALIBRATED_0_5 if heartbeat and heartbeat.data[0] & AxisError.INVALID_STATE else ""
        result = heartbeat.data[5] if heartbeat else ProcedureResult.SUCCESS
        if result == ProcedureResult.NOT_CALIBRATED:
            return "procedure result 14: it is not calibrated"
        return f"procedure result {result}" if result else ""

    def _message(self, command: int, data: bytes = b"", flags: int = 0) -> Message:
        return Message(self.node * COMMANDS_PER_NODE + command, data, flags)

    def _is(self, command: int, message: Message, least_bytes: int = 7) -> bool:
        wanted = message.id == self._message(command).id and not message.flags & Flag.EXTENDED
        return wanted and len(message.data) >= least_bytes

    def _query(self, command: int, least_bytes: int = 8) -> Procedure[bytes | None]:
        question = self._message(command, flags=Flag.REMOTE)
        answer = yield from ask(question, lambda message: self._is(command, message, least_bytes))
        return answer.data[:8] if answer else None
