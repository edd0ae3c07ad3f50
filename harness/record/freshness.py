"""Readback that is too old does not count: a silent drive is not a drive standing still."""

from collections.abc import Callable, Mapping
from typing import Any

_AGES = {
    "position": ("age",),
    "velocity": ("age",),
    "torque": ("age", "torque_age"),
    "current": ("age", "torque_age"),
    "temperature": ("age", "temperature_age"),
    "bus_voltage": ("age", "bus_voltage_age"),
    "state": ("age", "status_age"),
    "error": ("age", "status_age"),
}


def age_signal_of(plan: Mapping[str, Any], signal: str) -> str | None:
    """Return the signal that holds the age of that readback, or None if it is not readback."""
    owner, _, field = signal.partition(".")
    if owner in plan["sensors"] and field != "age":
        return f"{owner}.age"
    ages = _ages_of(plan, owner, field) if owner in plan["axes"] else ()
    return f"{owner}.{ages[-1]}" if ages else None


def _ages_of(plan: Mapping[str, Any], axis: str, field: str) -> tuple[str, ...]:
    return _AGES.get(field.removeprefix("drive."), ("age",) if field in plan["axes"][axis]["extras"] else ())


def is_stale(plan: Mapping[str, Any], signal: str, values_of: Callable[[str], Any]) -> Any:
    """`values_of` gives a signal as one number or as an array, and the answer is the same."""
    owner, _, field = signal.partition(".")
    stale = False
    if owner in plan["axes"]:
        limits_s = plan["axes"][owner]["max_ages_s"]
        for age in _ages_of(plan, owner, field):
            stale = stale | (values_of(f"{owner}.{age}") > limits_s[age])
    elif owner in plan["sensors"] and field != "age":
        stale = values_of(f"{owner}.age") > plan["sensors"][owner]["max_age_s"]
    return stale
