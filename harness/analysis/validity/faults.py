"""Validity of the faults: each was injected at its level, and its effect shows where it should act."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from twinrig.analysis.judge.temporal import EPSILON_S, Values, greatest_before, window_means
from twinrig.analysis.judge.values import decided_at_s, is_vacuous, readings_of
from twinrig.config.units import show
from twinrig.loop.axis import State
from twinrig.record.reader import RunFolder

Result = Mapping[str, Any]
Fault = Mapping[str, Any]
# A fault's `effect` in `run.json`. Only the first is evidence for that fault.
OBSERVED, BASELINE, NO_EFFECT = "observed", "baseline", "none"

_SETTLING_S = 0.05  # for a new limit to reach the drive and act, and the least time that torque is averaged over
_LEAST_SAMPLES = _TICKS_TO_SHOW = 3
_EXCESS_SHARE, _STANDARD_ERRORS = 0.1, 5.0
_FINEST_RESOLUTION_SHARE, _COARSEST_RESOLUTION_SHARE = 0.001, 0.01  # of the rig's torque limit


def _active_rows(record: RunFolder, fault: Fault) -> Any:
    return np.flatnonzero(record.running[f"fault.{fault['name']}.active"])


def effect_of(record: RunFolder, fault: Fault, events: list[dict[str, Any]]) -> str:
    if fault.get("is_baseline"):
        return BASELINE
    has_acted = fault["applied"] and not _why_no_effect(record, fault, events) and not _excess_torque(record, fault)
    return OBSERVED if has_acted else NO_EFFECT


def _last_judged_s(record: RunFolder, fault: Fault) -> float:
    """Return the end of the last window that is judged. Anything but a check or a measurement may judge any time."""
    plan = record.plan
    has_frame_checks = any(check["kind"] == "frames" for check in plan["checks"])
    if plan["expect"] or plan.get("effects") or "authority" in plan or has_frame_checks or record.has_python_test:
        return math.inf
    # A check on the tick, or on another axis that nothing moves, cannot see the fault.
    others = {name: axis for name, axis in plan["axes"].items() if name not in fault.get("axes", ())}
    idle = [name for name, axis in others.items() if not axis["mode"] and "role" not in axis]
    blind = ("tick.", *(f"{name}." for name in idle if plan["load"] != "dynamometer"))
    judged = (
        reading
        for reading in readings_of(record)
        if reading.is_judged
        and not is_vacuous(record, reading)
        and not all(s.startswith(blind) for s in reading.signals)
    )
    return max((decided_at_s(record, reading) for reading in judged), default=math.inf)


def _is_too_late(record: RunFolder, fault: Fault, began_s: float) -> bool:
    """A fault takes a tick to reach the drive, another to act, and a third to show in readback."""
    judged_until_s = min(_last_judged_s(record, fault), record.running.last()["time"])
    return bool(began_s + _TICKS_TO_SHOW * record.plan["period_s"] > judged_until_s + EPSILON_S)


def _is_outside_its_checks(record: RunFolder, fault: Fault, rows: Any) -> bool:
    """Whether only checks read what it changes, and none of them while it acts."""
    if not (fault.get("read_by_checks_alone") and fault["read_through"]) or record.has_python_test:
        return False
    times_s = record.running["time"][rows]
    return not any(
        ((reading.from_s - EPSILON_S <= times_s) & (times_s <= reading.until_s + EPSILON_S)).any()
        for reading in readings_of(record)
        if set(reading.signals) & set(fault["read_through"])
    )


def _lacks_commands(record: RunFolder, fault: Fault, events: list[dict[str, Any]]) -> bool:
    """Whether it acts on the commands of axes that get none, and so took only polls."""
    axes = [record.plan["axes"].get(name, {}) for name in fault.get("axes", ())]
    is_uncommanded = bool(axes) and all(axis and not axis["mode"] and "role" not in axis for axis in axes)
    return (
        bool(fault.get("acts_on_commands"))
        and is_uncommanded
        and all(one["axis"] not in fault["axes"] for one in events)
    )


def _are_drives_off(record: RunFolder, fault: Fault, rows: Any) -> bool:
    """Whether twinrig commands the fault's axes, and had stopped each of them before those rows."""
    axes = {name: record.plan["axes"][name] for name in fault.get("axes", ()) if name in record.plan["axes"]}
    driven = [name for name, axis in axes.items() if axis["mode"] and "role" not in axis]
    is_off = (not (record.running[f"{name}.state"][rows] == State.ENABLED).any() for name in driven)
    return bool(driven) and len(driven) == len(axes) and all(is_off)


def _hides(other: Fault, fault: Fault, is_later: bool) -> bool:
    """Whether `other` replaces all that `fault` changes, further along the way to the drive or to the policy."""
    if fault.get("stage") == "actuator":
        return bool(other.get("acts_on_commands")) and set(fault["axes"]) <= set(other["axes"])
    values = {signal for signal in fault.get("read_through") or () if not signal.endswith(".age")}
    is_downstream = other.get("stage", "sensor") == "sensor" and (is_later or fault.get("stage") == "link")
    return is_downstream and bool(values) and values <= set(other["read_through"] or ())


def _hidden_by(record: RunFolder, fault: Fault, rows: Any) -> str | None:
    """Return the name of a fault that hides this one in all of those rows."""
    planned = record.plan["faults"]
    place = [one["name"] for one in planned].index(fault["name"])
    for number, other in enumerate(planned):
        is_hiding = number != place and other.get("replaces_value") and _hides(other, fault, number > place)
        if is_hiding and record.running[f"fault.{other['name']}.active"][rows].all():
            return str(other["name"])
    return None


def _why_no_effect(record: RunFolder, fault: Fault, events: list[dict[str, Any]]) -> str | None:
    signals, rows = record.running, _active_rows(record, fault)
    if fault["name"] in record.plan.get("unheeded_faults", ()):
        return "it changes only feedback that nothing reads. Connect the policy to that `seen` signal"
    if len(rows) and _is_too_late(record, fault, signals.row(rows[0])["time"]):
        return "it began too late for any check to see it. Start it earlier, or add a check that covers it"
    if len(rows) and _is_outside_its_checks(record, fault, rows):
        return "no check read its signal while it acted. Widen that check's `between`"
    if _lacks_commands(record, fault, events):
        return f"nothing commands {', '.join(fault['axes'])}. Correct its `axis`"
    if len(rows) and not fault.get("trips_drive") and _are_drives_off(record, fault, rows):
        return "its drive was off throughout. Add a `rearm` action before it"
    if len(rows) and (hiding := _hidden_by(record, fault, rows)):
        return f"the fault {hiding} hid it throughout. Give them different windows"
    if fault.get("bound_s") == 0:
        return "its limit was never reached. Lower the limit, or ask more of the axis"
    if fault.get("trips_drive") and len(rows):
        began_s = signals.row(rows[0])["time"]
        if not any(event["axis"] in fault["axes"] and event["time_s"] >= began_s for event in events):
            return "the drive showed no fault, reboot or silence after it"
    for seen in fault.get("read_through") or ():
        own = seen.replace(".seen.", ".drive.")  # an axis with a reference sensor keeps the drive's readback there
        true = own if own in signals else seen.replace(".seen.", ".")
        if not np.array_equal(signals[seen][rows], signals[true][rows], equal_nan=True):
            return None
    return f"it never changed {', '.join(fault['read_through'])}" if fault.get("read_through") else None


def _faults_to_verify(record: RunFolder, result: Result) -> Iterator[Fault]:
    """Yield the faults that must show their effect. One that follows a drive's trip in a failed run cannot."""
    has_failed = (
        any(check["broken"] for check in result["checks"] + result["measurements"])
        or not all(expected["passed"] for expected in result["expect"])
        or not all(wait["held"] for wait in result["waits"])
    )
    excused_from_s = result["events"][0]["time_s"] if result["events"] and has_failed else math.inf
    for fault in result["faults"]:
        rows = _active_rows(record, fault)
        if not len(rows) or record.running.row(rows[-1])["time"] < excused_from_s:
            yield fault


def not_injected(record: RunFolder, result: Result) -> Iterator[str]:
    for fault in _faults_to_verify(record, result):
        if not len(_active_rows(record, fault)):
            yield f"the fault {fault['name']} never applied: its window never opened. Check its `start` or `when`"
        elif not fault["applied"] and not (fault["eligible"] and (fault.get("is_baseline") or fault.get("is_swept"))):
            eligible = f"{fault['eligible']} eligible frames or ticks"
            advice = "Raise its level" if fault["eligible"] else "Check its `axis` and `message`"
            yield f"the fault {fault['name']} never applied: it acted on none of {eligible}. {advice}"


def level_missed(record: RunFolder, result: Result) -> Iterator[str]:
    for fault in (fault for fault in _faults_to_verify(record, result) if not fault.get("is_baseline")):
        level = fault.get("dose") if fault["applied"] or fault.get("is_swept") else None
        if level and abs(level["delivered"] - level["asked"]) > level["tolerance"] + 1e-9:
            scale, unit = (1, level["unit"]) if level["unit"] else (100, "%")
            injected, requested = (show(scale * level[key], unit) for key in ("delivered", "asked"))
            yield f"the fault {fault['name']} was injected at {injected}; {requested} was requested"


def without_effect(record: RunFolder, result: Result) -> Iterator[str]:
    for fault in (
        fault for fault in _faults_to_verify(record, result) if fault["effect"] == NO_EFFECT and fault["applied"]
    ):
        # In a sweep, a mild level may do nothing. A fault that nothing reads does nothing at any level.
        is_excused = fault.get("is_swept") and fault["name"] not in record.plan.get("unheeded_faults", ())
        if not is_excused and (why := _why_no_effect(record, fault, result["events"])):
            yield f"the fault {fault['name']} had no effect: {why}"


def contradicted(record: RunFolder, result: Result) -> Iterator[str]:
    for fault in (fault for fault in result["faults"] if fault["effect"] == NO_EFFECT):
        if excess := _excess_torque(record, fault):
            time_s, torque_nm, limit_nm = excess
            yield (
                f"the drive ignored the fault {fault['name']}: at {show(time_s, 's')} it reported "
                f"{show(torque_nm, 'N*m')}, under a limit of {show(limit_nm, 'N*m')}"
            )


def _excess_torque(record: RunFolder, fault: Fault) -> tuple[float, float, float] | None:
    """Return the time, mean torque and limit of the first stretch in which the drive exceeded the limit it was sent."""
    if not fault.get("limits_torque") or not fault["applied"]:
        return None
    (name,), signals = fault["axes"], record.running
    axis, fresh = record.plan["axes"][name], np.flatnonzero(signals[f"{name}.torque_age"] == 0)
    if len(fresh) < 2 * _LEAST_SAMPLES:
        return None
    times, torque = signals["time"][fresh], signals[f"{name}.torque"][fresh]
    interval_s = float(np.median(np.diff(times)))
    size = min(max(math.ceil(_SETTLING_S / interval_s), _LEAST_SAMPLES), len(fresh))
    sent = np.abs(signals[f"{name}.sent.torque"]) if axis["mode"] == "torque" else signals[f"{name}.sent.torque_limit"]
    in_force = np.where(signals[f"fault.{fault['name']}.active"] != 0, sent, math.inf)
    # Each mean is compared with the loosest limit from a settling time before it began, until it ended.
    reach_s = max(_SETTLING_S, 2 * interval_s) + size * interval_s
    limits = greatest_before(in_force, math.ceil(reach_s / record.plan["period_s"]))[fresh][size - 1 :]
    means = window_means(torque, size)
    allowed = (1 + _EXCESS_SHARE) * limits + _uncertainty_nm(torque, size, axis["torque_limit"])
    for first in np.flatnonzero(np.abs(means) > allowed)[:1]:
        return float(times[first + size - 1]), float(means[first]), float(limits[first])
    return None


def _uncertainty_nm(torque: Values, size: int, rig_limit_nm: float) -> float:
    """Return how far a mean of `size` samples may be off, from the noise and the resolution of the readback."""
    steps = np.abs(np.diff(torque))
    noise_nm = float(np.median(steps)) / 0.954  # the median of |a - b| for two unit normal draws
    resolution_nm = float(steps[steps > 0].min(initial=math.inf)) / 2
    bounded_nm = np.clip(
        resolution_nm, _FINEST_RESOLUTION_SHARE * rig_limit_nm, _COARSEST_RESOLUTION_SHARE * rig_limit_nm
    )
    return float(bounded_nm) + _STANDARD_ERRORS * noise_nm / math.sqrt(size)
