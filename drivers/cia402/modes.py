"""The modes of operation of CiA 402: what each one controls and needs, and which one twinrig prefers."""

from collections.abc import Iterable, Mapping
from enum import IntEnum

from twinrig.drivers.cia402.description import Entry
from twinrig.drivers.cia402.objects import Obj
from twinrig.sdk import Mode


class OperationMode(IntEnum):
    """Values of 0x6060, best first. The lower-case names are also values in rig files."""

    CYCLIC_TORQUE = 10
    CYCLIC_VELOCITY = 9
    CYCLIC_POSITION = 8
    INTERPOLATED_POSITION = 7
    PROFILE_TORQUE = 4
    PROFILE_VELOCITY = 3
    VL_VELOCITY = 2
    PROFILE_POSITION = 1


CYCLIC = (OperationMode.CYCLIC_TORQUE, OperationMode.CYCLIC_VELOCITY, OperationMode.CYCLIC_POSITION)
RAMPED = (OperationMode.PROFILE_VELOCITY, OperationMode.VL_VELOCITY, OperationMode.PROFILE_POSITION)
# The objects that RPDOs must carry in each mode.
REQUIRED_IN_RPDOS = {
    OperationMode.CYCLIC_TORQUE: (Obj.TARGET_TORQUE,),
    OperationMode.CYCLIC_VELOCITY: (Obj.TARGET_VELOCITY,),
    OperationMode.CYCLIC_POSITION: (Obj.TARGET_POSITION,),
    OperationMode.INTERPOLATED_POSITION: (Obj.INTERPOLATION_DATA, Obj.CONTROLWORD),
    OperationMode.PROFILE_TORQUE: (Obj.TARGET_TORQUE,),
    OperationMode.PROFILE_VELOCITY: (Obj.TARGET_VELOCITY,),
    OperationMode.VL_VELOCITY: (Obj.VL_TARGET_VELOCITY, Obj.CONTROLWORD),
    OperationMode.PROFILE_POSITION: (Obj.TARGET_POSITION, Obj.CONTROLWORD),
}
# The feed-forward objects, which the profile defines for the cyclic modes only.
OFFSETS = {
    OperationMode.CYCLIC_VELOCITY: (Obj.TORQUE_OFFSET,),
    OperationMode.CYCLIC_POSITION: (Obj.TORQUE_OFFSET, Obj.VELOCITY_OFFSET),
}

# Bits of the controlword, whose meaning depends on the mode.
NEW_SETPOINT, CHANGE_IMMEDIATELY, RELATIVE = 0x10, 0x20, 0x40  # profile position
ENABLE_INTERPOLATION = 0x10
ENABLE_RAMP, UNLOCK_RAMP, USE_REFERENCE = 0x10, 0x20, 0x40  # vl velocity
HALT = 0x100
# Bits of the statusword. Bit 12 acknowledges a set-point, or shows that the drive interpolates or follows its target.
TARGET_REACHED, ACKNOWLEDGE = 0x400, 0x1000


def mode_of(code: float) -> int:
    """Return the `Mode` that a value of 0x6060 controls, or NONE for homing and vendors' modes."""
    if code == OperationMode.CYCLIC_TORQUE or code == OperationMode.PROFILE_TORQUE:
        return Mode.TORQUE
    if code == OperationMode.CYCLIC_VELOCITY or OperationMode.VL_VELOCITY <= code <= OperationMode.PROFILE_VELOCITY:
        return Mode.VELOCITY
    is_streamed = code == OperationMode.CYCLIC_POSITION or code == OperationMode.INTERPOLATED_POSITION
    return Mode.POSITION if is_streamed or code == OperationMode.PROFILE_POSITION else Mode.NONE


def is_relative_move(code: float, controlword: int) -> bool:
    """Whether the controlword makes the target position a distance."""
    return code == OperationMode.PROFILE_POSITION and controlword & RELATIVE != 0


def named_mode(name: str) -> OperationMode:
    """Return the mode of operation of that name. A plain `torque`, `velocity` or `position` is the cyclic one."""
    return OperationMode[name.upper() if "_" in name else f"CYCLIC_{name.upper()}"]


def mode_bits(operations: Iterable[OperationMode]) -> int:
    """Return the value of the supported drive modes object (0x6502) that lists these modes."""
    return sum(1 << operation - 1 for operation in set(operations))


def listed_modes(bits: int) -> list[OperationMode]:
    """Return the modes in a value of 0x6502, best first."""
    return [operation for operation in OperationMode if bits & mode_bits([operation])]


def described_modes(entries: Mapping[int, Entry] | None) -> list[OperationMode]:
    """Return the modes that a device file lists, best first. Without a list, the cyclic modes are assumed."""
    if not (entries and Obj.SUPPORTED_MODES in entries and (bits := entries[Obj.SUPPORTED_MODES].value)):
        return list(CYCLIC)
    # The vendor defines what a data record of several values means, so a position alone may not be enough.
    has_vendor_record = Obj.INTERPOLATION_DATA + 1 in entries
    return sorted(
        listed_modes(bits), key=lambda mode: has_vendor_record and mode == OperationMode.INTERPOLATED_POSITION
    )


def best_modes(operations: Iterable[OperationMode]) -> dict[Mode, OperationMode]:
    """Return the first mode of operation for each `Mode`."""
    best: dict[Mode, OperationMode] = {}
    for operation in operations:
        best.setdefault(Mode(mode_of(operation)), operation)
    return dict(sorted(best.items()))
