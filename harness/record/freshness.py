"""Decides when feedback is too old to count, so that a silent drive is not mistaken for one at rest."""

from collections.abc import Callable, Collection
from typing import Any

from twinrig.record.plan import RunPlan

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


def ages_of(field: str, extras: Collection[str]) -> tuple[str, ...]:
    """Return the age signals of an axis that say whether this field of it is fresh. `extras` are its driver's own."""
    return _AGES.get(field.removeprefix("drive."), ("age",) if field in extras else ())


def age_limits_s(plan: RunPlan, signal: str) -> dict[str, float]:
    """Return the signals that hold a signal's age, with the limit of each. They are none unless it is feedback."""
    owner, _, field = (plan.supplier_of(signal) or signal).partition(".")
    if axis := plan.axes.get(owner):
        return {f"{owner}.{age}": axis.max_ages_s[age] for age in ages_of(field, axis.extras)}
    return {f"{owner}.age": plan.sensors[owner].max_age_s} if owner in plan.sensors and field != "age" else {}


def age_signal_of(plan: RunPlan, signal: str) -> str | None:
    """Return the signal that is 0 when a new sample of that signal arrives, or None if it is not feedback."""
    return next(reversed(age_limits_s(plan, signal)), None)


def is_stale(plan: RunPlan, signal: str, values_of: Callable[[str], Any]) -> Any:
    """Return whether a signal is too old: one bool if `values_of` gives numbers, and an array if it gives arrays."""
    stale = False
    for age, limit_s in age_limits_s(plan, signal).items():
        stale = stale | (values_of(age) > limit_s)
    return stale
