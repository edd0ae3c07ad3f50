"""Rig keys of a CiA 402 axis, with the PDO map, modes and scale factors derived from them."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from twinrig.drivers.cia402.codec import RAD_S_PER_RPM
from twinrig.drivers.cia402.description import Entry, parse_key, read_description
from twinrig.drivers.cia402.modes import (
    CYCLIC,
    OFFSETS,
    RAMPED,
    REQUIRED_IN_RPDOS,
    OperationMode,
    best_modes,
    described_modes,
    mode_of,
    named_mode,
)
from twinrig.drivers.cia402.objects import READINGS, SIZES, Obj, describe_object
from twinrig.drivers.cia402.parameters import Parameter
from twinrig.drivers.cia402.pdo import ESSENTIAL, Pdo, default_layout, described_layout, listed_layout
from twinrig.sdk import (
    NOT_CARRIED,
    BusDriver,
    ConfigError,
    EmulatorConfig,
    ExistingFile,
    Integer,
    Mode,
    OutputUnit,
    SetpointField,
    Speed,
    Time,
    Unit,
)

Node = Annotated[Integer, Field(ge=1, le=127)]
ModeName = Literal[
    "torque",
    "velocity",
    "position",
    "cyclic_torque",
    "cyclic_velocity",
    "cyclic_position",
    "profile_torque",
    "profile_velocity",
    "profile_position",
    "vl_velocity",
    "interpolated_position",
]
PER_MILLE = 1000
SERIAL_NUMBER = "[0-9A-Fa-f]{1,8}"
NO_WATCHDOG_FIX = "That object is the watchdog. Check `watchdog_by`, or delete `watchdog` and give a `watchdog_waiver`."
NO_LIMIT_FIX = "Set `limit_by` to the object that limits the drive's torque, or to `none` if it has neither."
_RAMP_TIME_S = 0.02  # from rest to the speed limit, so that the policy shapes the motion and the ramp does not
_NOISE_FRACTION = 0.02  # of the rated torque
_WATCHDOG_RANGE_S = (0.001, 65.535)


class Cia402EmulatorConfig(EmulatorConfig):
    node: Node | None = Field(default=None, description="The emulated drive's node id; by default, the rig's.")
    serial_number: Annotated[str, Field(pattern=f"^{SERIAL_NUMBER}$")] | None = Field(
        default=None, description="The serial number in 0x1018:4, in hexadecimal; by default, the rig's."
    )
    heartbeat_period: Annotated[Time, Field(le=65.535)] = Field(
        default=0.1, description="The period of the drive's own heartbeat (0x1017), which `0 s` turns off."
    )
    supported_modes: list[ModeName] | None = Field(
        default=None,
        description="The modes in its 0x6502; by default, the rig's and those of the `eds`, or else the cyclic ones.",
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
    acceleration_unit: Annotated[float, Unit("rad/s^2", above=0)] | None = Field(
        default=None,
        description="The acceleration of one count in 0x6083 and 0x6084; by default, one velocity count per second.",
    )
    profile_acceleration: Annotated[float, OutputUnit("rad/s^2", above=0)] | None = Field(
        default=None,
        description="The ramp of the profile and vl modes, at the output shaft; by default, the speed limit in 20 ms.",
    )
    rated_torque: Annotated[float, Unit("N*m", above=0)] = Field(
        description="The rated torque, which is checked against 0x6076 if the drive has that object."
    )
    rated_current: Annotated[float, Unit("A", above=0)] | None = Field(
        default=None, description="The rated current (0x6075), without which the axis has no `current` signal."
    )
    limit_by: Literal["max_torque", "max_current", "none"] = Field(
        default="max_torque",
        description="The object that holds the torque limit: `max_torque` (0x6072), `max_current` (0x6073) or `none`.",
    )
    watchdog_by: Literal["heartbeat", "node_guarding"] | None = Field(
        default=None,
        description="How the drive monitors twinrig; by default by heartbeat, unless the `eds` has only node guarding.",
    )
    use_modes: list[ModeName] | None = Field(
        default=None,
        description=(
            "The modes that a run may use; by default, all that the `eds` and the PDO map have. `torque`, `velocity` "
            "and `position` select the drive's best mode of operation for each."
        ),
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
    polls_feed_watchdog: ClassVar[bool] = False
    ignored_ids = (0x7E0,)  # reserved in CANopen
    emulator_config = Cia402EmulatorConfig

    @model_validator(mode="after")
    def _check_canopen(self) -> Self:
        if self.heartbeat_node == self.node:
            raise ConfigError("would be the drive's own id. Give one that no device on the bus has.", "master_node")
        if self.watchdog and not _WATCHDOG_RANGE_S[0] <= self.watchdog <= _WATCHDOG_RANGE_S[1]:
            raise ConfigError("must be from 1 ms to 65.535 s, which is the range of a drive's timer.", "watchdog")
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
        if min(self.vl_factor) < 0:
            raise ConfigError("has a negative factor in 0x604C. Give a positive one under `configure:`.", "eds")
        self._check_modes()
        return self

    def _check_modes(self) -> None:
        chosen = self.operation_modes
        for name in self.use_modes or ():
            operation = chosen.get(Mode(mode_of(named_mode(name))))
            if operation is None:
                raise ConfigError(f"has {name}, which the `eds` or the PDO map lacks. Delete it.", "use_modes")
            if "_" in name and operation != named_mode(name):
                raise ConfigError(f"has {name}, but {operation.name.lower()} is selected. Keep one.", "use_modes")
        if self.limit_by == "none" and self.role != "observed" and self.uses(*RAMPED) and not self.profile_acceleration:
            raise ConfigError(
                "is missing. With `limit_by: none`, only the drive's ramp bounds the torque of a step. "
                "Give at most the torque limit divided by the inertia.",
                "profile_acceleration",
            )

    def _check_description(self, entries: Mapping[int, Entry]) -> None:
        """Report, in one error, every required object that the EDS lacks or gives the wrong size."""
        sizes = SIZES | {Obj.CONSUMER_HEARTBEAT_TIME: 4, Obj.GUARD_TIME: 2, Obj.LIFE_TIME_FACTOR: 1}
        required: dict[int, str] = dict.fromkeys(
            (*ESSENTIAL, Obj.CONTROLWORD, Obj.MODE, Obj.MODE_DISPLAY), "The driver cannot work without it."
        )
        required |= dict.fromkeys(
            (key for pdo in self.layout for key in pdo.keys if key in sizes and key not in required),
            "Remove it from the PDO map.",
        )
        if self.role != "observed" and self.limit_key:
            required[self.limit_key] = NO_LIMIT_FIX
        elif self.role != "observed":
            required[Obj.TORQUE_ACTUAL] = "With `limit_by: none`, twinrig must be able to monitor the torque."
        if self.watchdog and self.role != "observed":
            required |= dict.fromkeys(self.watchdog_keys, NO_WATCHDOG_FIX)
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
    def uses_guarding(self) -> bool:
        """Whether the watchdog is life guarding, and not the heartbeat consumer."""
        if self.watchdog_by:
            return self.watchdog_by == "node_guarding"
        return bool(self.watchdog) and not self.has(Obj.CONSUMER_HEARTBEAT_TIME) and self.has(Obj.GUARD_TIME)

    @property
    def watchdog_keys(self) -> tuple[Obj, ...]:
        return (Obj.GUARD_TIME, Obj.LIFE_TIME_FACTOR) if self.uses_guarding else (Obj.CONSUMER_HEARTBEAT_TIME,)

    @property
    def layout(self) -> list[Pdo]:
        """The PDO map that a run uses."""
        if self.pdos:
            return list(listed_layout(self.node, self.pdos))
        if self.mapping == "keep":
            return list(described_layout(self.node, self.entries or {}))
        keys = {Obj.MODE, *READINGS} - (set() if self.rated_current else {Obj.CURRENT_ACTUAL})
        for operation in self.operation_modes.values():
            keys.update(REQUIRED_IN_RPDOS[operation], OFFSETS.get(operation, ()))
        return list(default_layout(self.node, [*ESSENTIAL, *filter(self._can_map, keys)]))

    @property
    def operation_modes(self) -> dict[Mode, OperationMode]:
        """The mode of operation that serves each `Mode`."""
        supported = described_modes(self.entries)
        if self.use_modes is not None:
            named = [named_mode(name) for name in self.use_modes if "_" in name]
            plain = [mode_of(named_mode(name)) for name in self.use_modes if "_" not in name]
            is_listed = bool(self.value_of(Obj.SUPPORTED_MODES))
            supported = [
                *(operation for operation in named if operation in supported or not is_listed),
                *(operation for operation in supported if mode_of(operation) in plain),
            ]
        can_send = self.maps if self.pdos or self.mapping == "keep" else self._can_map
        return best_modes(mode for mode in supported if all(map(can_send, REQUIRED_IN_RPDOS[mode])))

    @property
    def modes(self) -> frozenset[Mode]:
        return frozenset(self.operation_modes)

    @property
    def neutral_mode(self) -> Mode:
        """The mode used before the first command: zero torque if possible, else zero speed, else position hold."""
        return min(self._cyclic_modes or self.modes, default=Mode.TORQUE)

    @property
    def hold_mode(self) -> Mode:
        return max(self._cyclic_modes - {Mode.TORQUE} or self.modes - {Mode.TORQUE}, default=Mode.NONE)

    @property
    def torque_per_ampere(self) -> float | None:
        return self.rated_torque / self.rated_current if self.rated_current else None

    @property
    def torque_noise(self) -> float:
        return _NOISE_FRACTION * self.rated_torque

    @property
    def limit_key(self) -> int:
        """The object that holds the torque limit, or 0."""
        return 0 if self.limit_by == "none" else Obj[self.limit_by.upper()]

    @property
    def speed_limit_key(self) -> int:
        """The object that holds the speed limit, or 0."""
        if self.has(Obj.MAX_SPEED):
            return Obj.MAX_SPEED
        return Obj.PROFILE_VELOCITY if self.uses(OperationMode.PROFILE_POSITION) else 0

    @property
    def sent_limits(self) -> frozenset[str]:
        keys = {"torque_limit": self.limit_key, "velocity_limit": self.speed_limit_key}
        return frozenset(name for name, key in keys.items() if key)

    @property
    def ramp_rad_s2(self) -> float:
        """The acceleration of the modes that have a ramp, at the drive's shaft."""
        return self.gear_ratio * (self.profile_acceleration or self.limits.velocity / _RAMP_TIME_S)

    @property
    def vl_factor(self) -> tuple[int, int]:
        """The rpm in one count of the vl velocity mode (0x604C), as a numerator and a denominator."""
        return self.value_of(Obj.VL_NUMERATOR) or 1, self.value_of(Obj.VL_DENOMINATOR) or 1

    @property
    def steps(self) -> dict[str, float]:
        """The SI value of one count of each quantity."""
        velocity_rad_s = self.velocity_unit or math.tau / self.counts_per_turn
        return {
            "position_step_rad": math.tau / self.counts_per_turn,
            "velocity_step_rad_s": velocity_rad_s,
            "vl_step_rad_s": RAD_S_PER_RPM * self.vl_factor[0] / self.vl_factor[1],
            "speed_limit_step_rad_s": RAD_S_PER_RPM if self.has(Obj.MAX_SPEED) else velocity_rad_s,
            "acceleration_step_rad_s2": self.acceleration_unit or velocity_rad_s,
            "torque_step_nm": self.rated_torque / PER_MILLE,
            "current_step_a": (self.rated_current or math.nan) / PER_MILLE,
        }

    def setpoint_fields(self, mode: Mode) -> Mapping[str, SetpointField]:
        """Return each setpoint's range and step. Feed-forward is sent only if its offset object is mapped."""
        steps, operation = self.steps, self.operation_modes.get(mode, OperationMode.CYCLIC_TORQUE)
        offsets = list(filter(self.maps, OFFSETS.get(operation, ())))
        velocity = SetpointField(step=steps["velocity_step_rad_s"])
        if operation == OperationMode.VL_VELOCITY:
            velocity = _field_of_16_bits(steps["vl_step_rad_s"])
        has_torque = mode == Mode.TORQUE or Obj.TORQUE_OFFSET in offsets
        return {
            "position": SetpointField(step=steps["position_step_rad"]),
            "velocity": velocity if mode != Mode.POSITION or Obj.VELOCITY_OFFSET in offsets else NOT_CARRIED,
            "torque": _field_of_16_bits(steps["torque_step_nm"]) if has_torque else NOT_CARRIED,
        }

    def maps(self, key: int) -> bool:
        """Whether any PDO carries the object."""
        return any(key in pdo.keys for pdo in self.layout)

    def uses(self, *operations: OperationMode) -> bool:
        """Whether a run may select any of these modes of operation."""
        return not set(operations).isdisjoint(self.operation_modes.values())

    def has(self, key: int) -> bool:
        """Whether the `eds` lists the object. Without a file, every object is assumed to exist."""
        return (entries := self.entries) is None or key in entries

    def configured(self, key: int) -> int | None:
        """Return the whole number that `configure:` gives an object. Invalid keys are reported elsewhere."""
        for name, text in self.configure.items():
            with suppress(ConfigError, ValueError):
                if Parameter.named(name, self.entries).key == key:
                    return int(text, 0)
        return None

    def value_of(self, key: int) -> int | None:
        """Return an object's value during a run, from `configure:` or else from the `eds`."""
        entry, configured = (self.entries or {}).get(key), self.configured(key)
        return entry.value if entry and configured is None else configured

    @property
    def _cyclic_modes(self) -> frozenset[Mode]:
        return frozenset(mode for mode, operation in self.operation_modes.items() if operation in CYCLIC)

    def _can_map(self, key: int) -> bool:
        entries = self.entries
        return entries is None or (key in entries and entries[key].mappable and entries[key].size == SIZES[key])


def _field_of_16_bits(step: float) -> SetpointField:
    return SetpointField(-(2**15) * step, (2**15 - 1) * step, step)
