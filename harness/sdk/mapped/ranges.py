"""Refuses a mapping whose signals cannot hold the rig's limits, so that a limit would be changed or never trip."""

import math
from collections.abc import Iterable, Mapping, Sequence

from twinrig.config.units import show
from twinrig.sdk.driver import Driver
from twinrig.sdk.mapped.keys import DriveMapping
from twinrig.sdk.mapped.slots import Slot
from twinrig.sdk.messages.bits import Coding
from twinrig.sdk.messages.packing import FieldKind, Row
from twinrig.sdk.messages.pages import MuxedMessage
from twinrig.util.errors import ErrorCollector

_OVERSPEED = 1.02  # the velocity must be able to read this much more than its limit
_LARGEST_STEP = 0.25  # of the limit
_SIGNED_SETPOINTS = (Slot.POSITION, Slot.VELOCITY, Slot.TORQUE)


def range_of(row: Row) -> tuple[float, float]:
    """Return the lowest and highest value of a numeric field, in SI."""
    low, high = sorted(row[end] * row["scale"] + row["offset"] for end in ("low", "high"))
    return (-math.inf, math.inf) if row["wrap"] else (low, high)


def check_ranges(axis: Driver, mapping: DriveMapping, pages: Sequence[MuxedMessage], errors: ErrorCollector) -> None:
    rows = {int(row["slot"]): row for page in pages for row in page.fields if row["kind"] == FieldKind.NUMBER}
    limits, ratio, command = axis.limits, axis.gear_ratio, mapping.command
    speed, torque = limits.velocity * ratio, limits.torque / ratio

    def require(slot: Slot, values: Iterable[float], unit: str, effect: str, *where: str) -> None:
        if slot not in rows:
            return
        (low, high), step = range_of(rows[slot]), abs(rows[slot]["scale"]) * (where[0] == "command")
        if beyond := [value for value in values if math.isfinite(value) and not low - step <= value <= high + step]:
            found = (
                f"holds only {show(low, unit)} to {show(high, unit)}, and the rig's limit needs {show(beyond[0], unit)}"
            )
            errors.add(f"{found}, so {effect}. Correct the signal's type or unit, or lower the limit.", *where)

    reverses = any(range_of(rows[slot])[0] < 0 for slot in _SIGNED_SETPOINTS if slot in rows) or Slot.POSITION in rows
    monitored = {
        "velocity": ([_OVERSPEED * speed, -_OVERSPEED * speed * reverses], "rad/s"),
        "position": ([axis.ratio * end for end in limits.position], "rad"),
        "torque": ([torque, -torque * reverses], "N*m"),
        "current": ([torque / (mapping.torque_constant or math.nan)], "A"),
        "temperature": ([limits.temperature], "K"),
        "bus_voltage": (limits.bus_voltage[1:], "V"),
    }
    for name, (values, unit) in monitored.items():
        require(Slot[f"MEASURED_{name.upper()}"], values, unit, "exceeding it would go unnoticed", "feedback", name)
    lower = "the drive would get a lower one"
    require(Slot.VELOCITY_LIMIT, [speed], "rad/s", lower, "command", "velocity_limit")
    for slot, value, prefix in ((Slot.TORQUE_LIMIT, torque, ""), (Slot.NEGATIVE_TORQUE_LIMIT, -torque, "negative_")):
        key = f"{prefix}torque_limit" if getattr(command, f"{prefix}torque_limit") else f"{prefix}current_limit"
        require(slot, [value], "N*m", lower, "command", key)
    _check_resolutions(rows, speed, torque, errors)


def _check_resolutions(rows: Mapping[int, Row], speed: float, torque: float, errors: ErrorCollector) -> None:
    """Refuse a signal whose steps are so coarse that ordinary values would become zero."""
    speeds = dict.fromkeys((Slot.VELOCITY, Slot.VELOCITY_LIMIT, Slot.MEASURED_VELOCITY), (speed, "rad/s"))
    torques = (Slot.TORQUE, Slot.TORQUE_LIMIT, Slot.NEGATIVE_TORQUE_LIMIT, Slot.MEASURED_TORQUE)
    for slot, (limit, unit) in (speeds | dict.fromkeys(torques, (torque, "N*m"))).items():
        row, name = rows.get(slot), slot.name.lower().removeprefix("measured_")
        if row and row["coding"] != Coding.FLOAT and abs(row["scale"]) > _LARGEST_STEP * limit:
            errors.add(
                f"has its {name} in steps of {show(abs(row['scale']), unit)}, which is too coarse for the limit of "
                f"{show(limit, unit)}. Correct the signal's unit.",
                "feedback" if slot.name.startswith("MEASURED") else "command",
            )
