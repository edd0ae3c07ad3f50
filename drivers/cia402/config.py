"""Rig keys of a CiA 402 axis, with the PDO map, modes and scale factors derived from them."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from twinrig.drivers.cia402.description import Entry, parse_key, read_description
from twinrig.drivers.cia402.objects import COMMANDS, MODE_CODE_SUM, READINGS, Obj, describe_object
from twinrig.drivers.cia402.pdo import ESSENTIAL, TARGETS, Pdo, default_layout, described_layout, listed_layout
from twinrig.sdk import (
    NOT_CARRIED,
    BusDriver,
    ConfigError,
    EmulatorConfig,
    ExistingFile,
    Integer,
    Mode,
    SetpointField,
    Speed,
    Time,
    Unit,
)

Node = Annotated[Integer, Field(ge=1, le=127)]
ModeName = Literal["torque", "velocity", "position"]
PER_MILLE = 1000
SERIAL_NUMBER = "[0-9A-Fa-f]{1,8}"
NO_WATCHDOG_FIX = "That object is the watchdog. To run without one, delete `watchdog` and give a `watchdog_waiver`."
_NOISE_FRACTION = 0.02  # of the rated torque
_WATCHDOG_RANGE_S = (0.001, 65.535)


def mode_bit(mode: Mode) -> int:
    """Return a mode's bit in the supported drive modes object (0x6502)."""
    return 1 << MODE_CODE_SUM - mode - 1


class Cia402EmulatorConfig(EmulatorConfig):
    node: Node | None = Field(default=None, description="The emulated drive's node id; by default, the rig's.")
    serial_number: Annotated[str, Field(pattern=f"^{SERIAL_NUMBER}$")] | None = Field(
        default=None, description="The serial number in 0x1018:4, in hexadecimal; by default, the rig's."
    )
    heartbeat_period: Annotated[Time, Field(le=65.535)] = Field(
        default=0.1, description="The period of the drive's own heartbeat (0x1017), which `0 s` turns off."
    )
    supported_modes: list[ModeName] = Field(
        default=["torque", "velocity", "position"],
        description="The cyclic modes that the drive lists in 0x6502 and accepts.",
    )
    ignored_mode: ModeName | None = Field(
        default=None, description="A mode that the drive lists and accepts, but never enters."
    )
    changes_mode_while_enabled: bool = Field(
        default=True, description="Whether the drive accepts a change of mode while it is enabled."
    )
    fixed_mapping: bool = Field(default=False, description="Whether the drive refuses changes to its PDO map.")
    quick_stop_option: Annotated[Integer, Field(ge=0, le=8)] = Field(
        default=2, description="The stored quick stop option code (0x605A)."
    )
    old_target_velocity: Annotated[float, Unit("rad/s")] = Field(
        default=0.0, description="A leftover target velocity, with which the drive boots in cyclic velocity mode."
    )
    hears_sync: bool = Field(default=True, description="Whether the drive responds to SYNC.")
    loop_period: Time = Field(
        default=0.001, description="The drive's loop period, in which it serves one SDO request and drops any other."
    )
    has_error_behaviour: bool = Field(
        default=True, description="Whether the drive has 0x1029, without which a lost heartbeat puts it in NMT Stopped."
    )
    sync_period: Time = Field(
        default=0.0, description="The stored SYNC period (0x1006); unless it is `0 s`, a gap of 1.5 periods is a fault."
    )
    watches_master: bool = Field(
        default=False, description="Whether the stored entry 0x1016:2 already monitors twinrig's heartbeat."
    )
    max_torque: Annotated[Integer, Field(ge=0, le=65535)] = Field(
        default=3000, description="The stored limit in 0x6072 and 0x6073, in thousandths of the rating."
    )

    factory_settings = {"heartbeat_period": "0 s"}


class Cia402Config(BusDriver):
    node: Node = Field(description="The drive's node id, from 1 to 127.")
    master_node: Node | None = Field(
        default=None,
        description="The unused node id whose heartbeat this drive monitors; by default, 128 minus `node`.",
    )
    eds: ExistingFile | None = Field(
        default=None,
        description="The drive's EDS or DCF, which gives its modes, its optional objects and its parameters' names.",
    )
    counts_per_turn: Annotated[float, Unit("", above=0)] = Field(
        description="The position counts in one turn of the drive's shaft."
    )
    velocity_unit: Speed | None = Field(
        default=None,
        description="The speed of one velocity count, such as `0.1 rpm`; by default, one position count per second.",
    )
    rated_torque: Annotated[float, Unit("N*m", above=0)] = Field(
        description="The rated torque, which is checked against 0x6076 if the drive has that object."
    )
    rated_current: Annotated[float, Unit("A", above=0)] | None = Field(
        default=None, description="The rated current (0x6075), without which the axis has no `current` signal."
    )
    limit_by: Literal["max_torque", "max_current"] = Field(
        default="max_torque",
        description="The object that holds the torque limit: `max_torque` (0x6072) or `max_current` (0x6073).",
    )
    use_modes: list[ModeName] | None = Field(
        default=None, description="The modes that a run may use; by default, all that the `eds` and the PDO map have."
    )
    mapping: Literal["set", "keep"] = Field(
        default="set",
        description="Whether twinrig writes the PDO map (`set`), or only checks the drive's own (`keep`).",
    )
    pdos: dict[str, list[str]] = Field(
        default={},
        description=(
            "The objects of each PDO, such as `rpdo1: [controlword, target_velocity]`, in place of the default map."
        ),
    )
    temperature_object: str | None = Field(
        default=None, description="The index and subindex of the vendor's temperature object, such as `0x2000:1`."
    )
    temperature_step: Annotated[float, Unit("", above=0)] = Field(
        default=1.0, description="The degrees Celsius in one count of `temperature_object`."
    )

    announces_reboot = True
    ignored_ids = (0x7E0,)  # reserved in CANopen
    emulator_config = Cia402EmulatorConfig

    @model_validator(mode="after")
    def _check_canopen(self) -> Self:
        if self.heartbeat_node == self.node:
            raise ConfigError("would be the drive's own id. Give one that no device on the bus has.", "master_node")
        if self.watchdog and not _WATCHDOG_RANGE_S[0] <= self.watchdog <= _WATCHDOG_RANGE_S[1]:
            raise ConfigError("must be from 1 ms to 65.535 s, which is the range of object 0x1016.", "watchdog")
        if self.temperature_object and not parse_key(self.temperature_object):
            raise ConfigError("must be an index and subindex, like 0x2000:1.", "temperature_object")
        if math.isfinite(self.limits.temperature) and not self.temperature_object:
            raise ConfigError(
                "is missing. A temperature limit needs it: CiA 402 defines no temperature object.", "temperature_object"
            )
        if self.limits.torque / self.gear_ratio < self.rated_torque / PER_MILLE:
            raise ConfigError(
                "is over 1000 times the torque limit, so the limit would round to 0. Check both.", "rated_torque"
            )
        if self.entries is not None and Obj.CONTROLWORD not in self.entries:
            raise ConfigError(
                "has no controlword (0x6040), so it is not for a CiA 402 drive. Use the drive's file.", "eds"
            )
        if self.mapping == "keep" and not (self.pdos or self.eds):
            raise ConfigError(
                "is keep, so the drive's map must be described. Give its DCF as `eds`, or `pdos`.", "mapping"
            )
        for key in ESSENTIAL:
            if not self.maps(key):
                fix = "Map it to a TPDO, or delete `pdos` and `mapping`."
                raise ConfigError(f"maps no {describe_object(key)}. {fix}", "pdos" if self.pdos else "eds")
        if self.entries is not None:
            self._check_description(self.entries)
        for name in self.use_modes or ():
            if Mode[name.upper()] not in self.modes:
                raise ConfigError(f"has {name}, which the `eds` or the PDO map lacks. Delete it.", "use_modes")
        return self

    def _check_description(self, entries: Mapping[int, Entry]) -> None:
        """Report, in one error, every required object that the EDS lacks or gives the wrong size."""
        sizes: dict[int, int] = {int(key): size for key, size in (COMMANDS | READINGS).items()}
        required: dict[int, str] = dict.fromkeys(
            (*ESSENTIAL, Obj.CONTROLWORD, Obj.MODE, Obj.MODE_DISPLAY), "The driver cannot work without it."
        )
        required |= dict.fromkeys(
            (key for pdo in self.layout for key in pdo.keys if key in sizes and key not in required),
            "Remove it from the PDO map.",
        )
        if self.role != "observed":
            required[self.limit_key] = "Check `limit_by`: the drive must enforce the rig's torque limit."
        if self.watchdog and self.role != "observed":
            required[Obj.CONSUMER_HEARTBEAT_TIME], sizes[Obj.CONSUMER_HEARTBEAT_TIME] = NO_WATCHDOG_FIX, 4
        problems = []
        for key, fix in required.items():
            if key not in entries:
                problems.append(f"has no {describe_object(key)}. {fix}")
            elif entries[key].size != sizes[key]:
                problems.append(
                    f"gives {describe_object(key)} {8 * entries[key].size} bits instead of {8 * sizes[key]}. {fix}"
                )
        if problems:
            raise ConfigError(" It ".join(problems), "eds")

    @property
    def heartbeat_node(self) -> int:
        """The node id of the heartbeat that this drive monitors.

        Each drive has a separate one, so that one watchdog can time out while the others are kept alive.
        """
        return self.master_node or 128 - self.node

    @property
    def entries(self) -> dict[int, Entry] | None:
        """The objects of the EDS or DCF, or None if the rig names no file."""
        return read_description(self.eds, self.node) if self.eds else None

    @property
    def layout(self) -> list[Pdo]:
        """The PDO map that a run uses."""
        entries = self.entries
        if self.pdos:
            return list(listed_layout(self.node, self.pdos))
        if self.mapping == "keep":
            return list(described_layout(self.node, entries or {}))

        def can_map(key: int) -> bool:
            if key == Obj.CURRENT_ACTUAL and not self.rated_current:
                return False
            return entries is None or (
                key in entries and entries[key].mappable and entries[key].size == (COMMANDS | READINGS)[Obj(key)]
            )

        return list(default_layout(self.node, self._candidate_modes(), can_map))

    @property
    def modes(self) -> frozenset[Mode]:
        return frozenset(mode for mode in self._candidate_modes() if self.maps(TARGETS[mode]))

    @property
    def neutral_mode(self) -> Mode:
        """The mode used before the first command: zero torque if possible, else zero speed, else position hold."""
        return min(self.modes, default=Mode.TORQUE)

    @property
    def hold_mode(self) -> Mode:
        return max(self.modes - {Mode.TORQUE}, default=Mode.NONE)

    @property
    def torque_noise(self) -> float:
        return _NOISE_FRACTION * self.rated_torque

    @property
    def limit_key(self) -> Obj:
        """The object that holds the torque limit."""
        return Obj[self.limit_by.upper()]

    @property
    def steps(self) -> dict[str, float]:
        """The SI value of one count of position, velocity, torque and current."""
        return {
            "position_step_rad": math.tau / self.counts_per_turn,
            "velocity_step_rad_s": self.velocity_unit or math.tau / self.counts_per_turn,
            "torque_step_nm": self.rated_torque / PER_MILLE,
            "current_step_a": (self.rated_current or math.nan) / PER_MILLE,
        }

    def setpoint_fields(self, mode: Mode) -> Mapping[str, SetpointField]:
        """Return each setpoint's range and step. Feed-forward is sent only if its offset object is mapped."""
        position_rad, velocity_rad_s, torque_nm, _ = self.steps.values()
        has_velocity = mode != Mode.POSITION or self.maps(Obj.VELOCITY_OFFSET)
        has_torque = mode == Mode.TORQUE or self.maps(Obj.TORQUE_OFFSET)
        return {
            "position": SetpointField(step=position_rad),
            "velocity": SetpointField(step=velocity_rad_s) if has_velocity else NOT_CARRIED,
            "torque": SetpointField(-(2**15) * torque_nm, (2**15 - 1) * torque_nm, torque_nm)
            if has_torque
            else NOT_CARRIED,
        }

    def maps(self, key: int) -> bool:
        """Whether any PDO carries the object."""
        return any(key in pdo.keys for pdo in self.layout)

    def _candidate_modes(self) -> frozenset[Mode]:
        modes = set(TARGETS) if self.use_modes is None else {Mode[name.upper()] for name in self.use_modes}
        if (entries := self.entries) is not None:
            supported = entries[Obj.SUPPORTED_MODES].value if Obj.SUPPORTED_MODES in entries else None
            modes = {
                mode for mode in modes if TARGETS[mode] in entries and (not supported or supported & mode_bit(mode))
            }
        return frozenset(modes)
