"""Finds the ticks in which a fault really changed something, which may come long after its window opened."""

import itertools

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.judge.temporal import EPSILON_S
from twinrig.loop.axis import SETPOINT, Mode, original_signal
from twinrig.record.plan import PlannedFault, RunPlan
from twinrig.record.reader import RunFolder, Signals

PAUSING_KINDS = ("policy_stall", "policy_rate")
GAINS = {"position": "kp", "velocity": "kd"}  # through which each setpoint acts in impedance mode
Flags = NDArray[np.bool_]


def unaltered_signal(plan: RunPlan, signals: Signals, seen: str) -> str:
    if supplier := plan.supplier_of(seen):  # the plant's true value differs by the wire's rounding alone
        return supplier
    drive = seen.replace(".seen.", ".drive.")  # an axis with a reference sensor keeps the drive's readback there
    return drive if drive in signals else original_signal(seen)


def acting_flags(record: RunFolder, fault: PlannedFault) -> Flags:
    """Flag the rows in which the fault changed a signal or a frame, or held a command at its limit."""
    signals = record.running
    is_active: Flags = signals[fault.active_signal] != 0
    counter = next((name for name in (fault.bound_signal, fault.applied_signal) if name in signals), None)
    if counter is None or fault.trips_drive or fault.stage in ("rig", "drive"):  # their counters lag their effect
        return is_active
    if fault.read_through:
        is_altered = [
            _differs(signals[seen], signals[unaltered_signal(record.plan, signals, seen)])
            for seen in fault.read_through
        ]
        return np.asarray(is_active & (signals[counter] > 0) & np.any(is_altered, axis=0))
    if repeats_own_commands(record, fault):
        trips = (name for name in signals if name.startswith(tuple(f"{axis}.events." for axis in fault.axes)))
        return is_active & (setpoint_changes(record, fault) | _changes(signals, list(trips)))
    is_counted = _changes(signals, [counter])
    is_counted[:1] = (signals["time"][:1] == 0) & (signals[counter][:1] > 0)
    if fault.kind in PAUSING_KINDS and record.plan.open_loop:
        return is_counted & _would_command_change(record)
    return is_counted & ~lacks_gain(record, fault)


def setpoint_changes(record: RunFolder, fault: PlannedFault) -> Flags:
    """Flag the rows in which the command of one of the fault's axes changes in a way that its drive follows."""
    flags = np.zeros(record.running.rows, bool)
    for axis, field in itertools.product(fault.axes, SETPOINT):
        has_changed = _changes(record.running, [f"{axis}.command.{field}", f"{axis}.sent.{field}"])
        flags |= has_changed & ~_is_gain_zero(record, axis, field)
    return flags


def impedance_setpoint(fault: PlannedFault) -> str:
    """Return the field of an impedance command that the fault changes, or "" if it is no fault on a setpoint."""
    return (fault.setpoint or "").replace("followed", "position")


def lacks_gain(record: RunFolder, fault: PlannedFault) -> Flags:
    """Flag the rows in which each of the fault's axes multiplies the setpoint that it changes by a gain of 0."""
    if (field := impedance_setpoint(fault)) not in GAINS:
        return np.zeros(record.running.rows, bool)
    return np.asarray(np.all([_is_gain_zero(record, axis, field) for axis in fault.axes], axis=0))


def _is_gain_zero(record: RunFolder, axis: str, field: str) -> Flags:
    signals, planned = record.running, record.plan.axes.get(axis)
    gain, mode = f"{axis}.command.{GAINS.get(field)}", f"{axis}.command.mode"
    if not planned or planned.mode != "impedance" or gain not in signals:
        return np.zeros(signals.rows, bool)
    return np.asarray((signals[gain] == 0) & (signals[mode] == Mode.IMPEDANCE if mode in signals else True))


def repeats_own_commands(record: RunFolder, fault: PlannedFault) -> bool:
    """Whether it replaces twinrig's command frames by older ones, and only their setpoints can show that."""
    axes = [record.plan.axes.get(name) for name in fault.axes]
    if not (fault.repeats_frames and fault.acts_on_commands and all(axis and axis.is_driven for axis in axes)):
        return False
    return not any(check.frames for check in record.plan.checks)  # which can see a repeated counter


def _differs(first: NDArray[np.float64], second: NDArray[np.float64]) -> Flags:
    return np.asarray((first != second) & ~(np.isnan(first) & np.isnan(second)))


def _changes(signals: Signals, names: list[str]) -> Flags:
    """Flag the rows in which one of the signals differs from the row before."""
    flags = np.zeros(signals.rows, bool)
    for values in (signals[name] for name in names if name in signals):
        flags[1:] |= _differs(values[1:], values[:-1])
    return flags


def _would_command_change(record: RunFolder) -> Flags:
    """Flag the rows in which a paused open-loop policy may have had a new command. The record cannot show that."""
    plan, times_s = record.plan, record.running["time"]
    has_own_time = any(one.stage == "clock" and one.kind not in PAUSING_KINDS for one in plan.faults)
    texts = [one.expression for one in plan.checks] + [one.trigger or "" for one in plan.checks]
    texts += [text or "" for one in plan.measurements for text in (one.expression, one.when, one.to)]
    is_policy_read = any(".command.age" in text or "policy.time" in text for text in texts)
    if has_own_time or is_policy_read or plan.command_varies_s is None:
        return np.ones(len(times_s), bool)
    flags: Flags = times_s == 0  # the first command
    for from_s, until_s in plan.command_varies_s:
        last_s = np.inf if until_s is None else until_s + plan.period_s
        flags[np.searchsorted(times_s, from_s - EPSILON_S) : np.searchsorted(times_s, last_s + EPSILON_S)] = True
    return flags
