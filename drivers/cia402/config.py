"""A CiA 402 axis in a rig file, and what follows from its keys."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from twinrig.config.fields import ExistingFile, Integer, Speed, Time, Unit
from twinrig.drivers.cia402 import layout
from twinrig.drivers.cia402.description import Entry, parse_key, read_description
from twinrig.drivers.cia402.layout import ESSENTIAL, TARGETS, Pdo
from twinrig.drivers.cia402.messages import describe_object
from twinrig.drivers.cia402.objects import COMMANDS, MODE_CODE_SUM, READINGS, Obj
from twinrig.loop.axis import Mode
from twinrig.sdk.driver import NOT_CARRIED, Driver, EmulatorConfig, SetpointField
from twinrig.util.errors import ConfigError

Node = Annotated[Integer, Field(ge=1, le=127)]
ModeName = Literal["torque", "velocity", "position"]
PER_MILLE = 1000
SERIAL_NUMBER = "[0-9A-Fa-f]{1,8}"
NO_WATCHDOG_FIX = "That is its watchdog. To do without, delete `watchdog` and give a `watchdog_waiver`."
_NOISE_SHARE = 0.02  # of the rated torque
_WATCHDOG_RANGE_S = (0.001, 65.535)


def mode_bit(mode: Mode) -> int:
    """Its bit among a drive's supported modes."""
    return 1 << MODE_CODE_SUM - mode - 1


class Cia402EmulatorConfig(EmulatorConfig):
    node: Node | None = None
    serial_number: Annotated[str, Field(pattern=f"^{SERIAL_NUMBER}$")] | None = None
    heartbeat_period: Annotated[Time, Field(le=65.535)] = 0.1
    supported_modes: list[ModeName] = ["torque", "velocity", "position"]
    ignored_mode: ModeName | None = None  # it claims and accepts this one, but does not switch to it
    changes_mode_while_enabled: bool = True
    fixed_mapping: bool = False
    quick_stop_option: Annotated[Integer, Field(ge=0, le=8)] = 2
    old_target_velocity: Annotated[float, Unit("rad/s")] = 0.0  # left in it, with cyclic velocity as its mode
    hears_sync: bool = True
    loop_period: Time = 0.001  # it answers one SDO request in each, and drops any other
    has_error_behaviour: bool = True  # without 0x1029, a lost heartbeat puts it in the NMT state stopped
    sync_period: Time = 0.0  # stored in 0x1006; it faults when SYNC pauses for 1.5 times that
    watches_master: bool = False  # whether its second entry of 0x1016 names twinrig's node already
    max_torque: Annotated[Integer, Field(ge=0, le=65535)] = 3000  # in 0x6072 and 0x6073: thousandths of the rating

    factory_settings = {"heartbeat_period": "0 s"}


class Cia402Config(Driver):
    node: Node
    master_node: Node | None = None
    eds: ExistingFile | None = None
    counts_per_turn: Annotated[float, Unit("", above=0)]
    velocity_unit: Speed | None = None  # one count a second, unless given
    rated_torque: Annotated[float, Unit("N*m", above=0)]
    rated_current: Annotated[float, Unit("A", above=0)] | None = None
    limit_by: Literal["max_torque", "max_current"] = "max_torque"
    use_modes: list[ModeName] | None = None
    mapping: Literal["set", "keep"] = "set"
    pdos: dict[str, list[str]] = {}
    temperature_object: str | None = None
    temperature_step: Annotated[float, Unit("", above=0)] = 1.0  # degrees Celsius for one count

    announces_reboot = True
    emulator_config = Cia402EmulatorConfig

    @model_validator(mode="after")
    def _check_canopen(self) -> Self:
        if self.heartbeat_node == self.node:
            raise ConfigError("would be the drive's own id. Give one that no device on the bus has.", "master_node")
        if self.watchdog and not _WATCHDOG_RANGE_S[0] <= self.watchdog <= _WATCHDOG_RANGE_S[1]:
            raise ConfigError("must be from 1 ms to 65.535 s, which is what object 0x1016 holds.", "watchdog")
        if self.temperature_object and not parse_key(self.temperature_object):
            raise ConfigError("must be an index and subindex, like 0x2000:1.", "temperature_object")
        if math.isfinite(self.limits.temperature) and not self.temperature_object:
            raise ConfigError(
                "is missing. A temperature limit needs it: CiA 402 has no such object.", "temperature_object"
            )
        if self.limits.torque / self.gear_ratio < self.rated_torque / PER_MILLE:
            raise ConfigError(
                "is over 1000 times the torque limit, which would round to 0. Check both.", "rated_torque"
            )
        if self.entries is not None and Obj.CONTROLWORD not in self.entries:
            raise ConfigError("has no controlword (0x6040), so it describes no CiA 402 drive. Use the drive's.", "eds")
        if self.mapping == "keep" and not (self.pdos or self.eds):
            raise ConfigError(
                "is keep, so the drive's map must be described. Give its DCF as `eds`, or `pdos`.", "mapping"
            )
        for key in ESSENTIAL:
            if not self.maps(key):
                fix = "Map it to a TPDO, or delete `pdos` and `mapping`."
                raise ConfigError(f"gives no {describe_object(key)}. {fix}", "pdos" if self.pdos else "eds")
        if self.entries is not None:
            self._check_description(self.entries)
        for name in self.use_modes or ():
            if Mode[name.upper()] not in self.modes:
                raise ConfigError(f"has {name}, which the `eds` or the PDO map lacks. Delete it.", "use_modes")
        return self

    def _check_description(self, entries: Mapping[int, Entry]) -> None:
        """Report all that the drive lacks at once."""
        sizes: dict[int, int] = {int(key): size for key, size in (COMMANDS | READINGS).items()}
        needed: dict[int, str] = dict.fromkeys(
            (*ESSENTIAL, Obj.CONTROLWORD, Obj.MODE, Obj.MODE_DISPLAY), "The driver cannot work without it."
        )
        needed |= dict.fromkeys(
            (key for pdo in self.layout for key in pdo.keys if key in sizes and key not in needed),
            "Take it out of the PDO map.",
        )
        if self.role != "observed":
            needed[self.limit_key] = "Check `limit_by`: the drive must hold the rig's torque limit."
        if self.watchdog and self.role != "observed":
            needed[Obj.WATCHED_HEARTBEAT], sizes[Obj.WATCHED_HEARTBEAT] = NO_WATCHDOG_FIX, 4
        mistakes = []
        for key, fix in needed.items():
            if key not in entries:
                mistakes.append(f"has no {describe_object(key)}. {fix}")
            elif entries[key].size != sizes[key]:
                mistakes.append(
                    f"gives {describe_object(key)} {8 * entries[key].size} bits, and not {8 * sizes[key]}. {fix}"
                )
        if mistakes:
            raise ConfigError(" It ".join(mistakes), "eds")

    @property
    def heartbeat_node(self) -> int:
        """Each drive watches a heartbeat of its own, so that one can be starved while the others are fed."""
        return self.master_node or 128 - self.node

    @property
    def entries(self) -> dict[int, Entry] | None:
        return read_description(self.eds, self.node) if self.eds else None

    @property
    def layout(self) -> list[Pdo]:
        entries = self.entries
        if self.pdos:
            return list(layout.listed_layout(self.node, self.pdos))
        if self.mapping == "keep":
            return list(layout.described_layout(self.node, entries or {}))

        def can_map(key: int) -> bool:
            if key == Obj.CURRENT_ACTUAL and not self.rated_current:
                return False
            return entries is None or (
                key in entries and entries[key].mappable and entries[key].size == (COMMANDS | READINGS)[Obj(key)]
            )

        return list(layout.own_layout(self.node, self._offered_modes(), can_map))

    @property
    def modes(self) -> frozenset[Mode]:
        return frozenset(mode for mode in self._offered_modes() if self.maps(TARGETS[mode]))

    @property
    def neutral_mode(self) -> Mode:
        """A drive with no torque mode waits at zero speed, or holds its position."""
        return min(self.modes, default=Mode.TORQUE)

    @property
    def hold_mode(self) -> Mode:
        return max(self.modes - {Mode.TORQUE}, default=Mode.NONE)

    @property
    def torque_noise(self) -> float:
        return _NOISE_SHARE * self.rated_torque

    @property
    def limit_key(self) -> Obj:
        return Obj[self.limit_by.upper()]

    @property
    def steps(self) -> dict[str, float]:
        return {
            "position_step_rad": math.tau / self.counts_per_turn,
            "velocity_step_rad_s": self.velocity_unit or math.tau / self.counts_per_turn,
            "torque_step_nm": self.rated_torque / PER_MILLE,
            "current_step_a": (self.rated_current or math.nan) / PER_MILLE,
        }

    def setpoint_fields(self, mode: Mode) -> Mapping[str, SetpointField]:
        """A feed-forward value is carried only if its offset object is in a PDO."""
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
        return any(key in pdo.keys for pdo in self.layout)

    def _offered_modes(self) -> frozenset[Mode]:
        modes = set(TARGETS) if self.use_modes is None else {Mode[name.upper()] for name in self.use_modes}
        if (entries := self.entries) is not None:
            supported = entries[Obj.SUPPORTED_MODES].value if Obj.SUPPORTED_MODES in entries else None
            modes = {
                mode for mode in modes if TARGETS[mode] in entries and (not supported or supported & mode_bit(mode))
            }
        return frozenset(modes)
