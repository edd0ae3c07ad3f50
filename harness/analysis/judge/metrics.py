"""Figures of a run that are not verdicts: its timing, the twin's residuals, clamping, and its last values."""

import numpy as np

from twinrig.record.events import EmulatorTiming, EngineLaunched
from twinrig.record.reader import RunFolder
from twinrig.record.result import Clamping, PolicyTiming, Residual, Timing
from twinrig.schema.check import FRESHNESS


def timing(record: RunFolder) -> Timing:
    signals = record.running
    launched = next(iter(record.events_of(EngineLaunched)), None)
    emulator = record.closing.emulator_timing or EmulatorTiming()
    late_s, work_s = (signals[name] if signals.rows else np.zeros(1) for name in ("tick.late", "tick.work"))
    return Timing(
        clock="realtime" if record.plan.realtime else "virtual",
        ticks=round(signals.last()["time"] / record.plan.period_s) + 1 if signals.rows else 0,
        missed=int(signals["tick.missed"].sum()),
        emulator_missed=emulator.missed,
        longest_gap_s=max(float((late_s + work_s).max()), emulator.gap_s),
        late_p99_us=1e6 * float(np.percentile(late_s, 99)),
        work_p50_us=1e6 * float(np.median(work_s)),
        realtime_priority=bool(launched and launched.realtime_priority),
        locked_memory=bool(launched and launched.locked_memory),
    )


def residuals(record: RunFolder) -> dict[str, Residual]:
    """Return the residual of each predicted signal, over the ticks that brought a new sample."""
    signals, found = record.running, {}
    for axis in record.plan.axes:
        for field, age in FRESHNESS.items():
            if f"{axis}.twin.{field}" in signals and (is_new := signals[f"{axis}.{age}"] == 0).any():
                readback = signals[f"{axis}.{field}"][is_new]
                free, ahead = (readback - signals[f"{axis}.{twin}.{field}"][is_new] for twin in ("twin", "ahead"))
                found[f"{axis}.{field}"] = Residual(
                    rmse=float(np.sqrt(np.mean(free**2))),
                    max=float(np.abs(free).max()),
                    ahead_rmse=float(np.sqrt(np.mean(ahead**2))),
                    samples=len(free),
                    unit=signals.units[f"{axis}.{field}"],
                )
    return found


def policy_timing(record: RunFolder) -> PolicyTiming | None:
    """Return the timing of a policy that has its own rate, or None for any other."""
    signals = record.running
    if "policy.answers" not in signals or signals.rows < 2:
        return None
    answers, times = signals["policy.answers"], signals["time"]
    ages = [signals[name] for axis in record.plan.axes if (name := f"{axis}.command.age") in signals]
    oldest_s = [float(age[np.isfinite(age)].max()) for age in ages if np.isfinite(age).any()]
    rate_hz = float(answers[-1] / (times[-1] + record.plan.period_s * bool(answers[0])))
    runtime = {"runtime": record.plan.policy_runtime} if record.plan.policy_runtime else {}
    return PolicyTiming(rate_hz=rate_hz, max_age_s=max(oldest_s, default=None), **runtime)


def final_values(record: RunFolder) -> dict[str, float | None]:
    """Return the last values of the axes, sensors, plant and world, before the final stop."""
    owners = {*record.plan.axes, *record.plan.sensors, "world", "plant"}
    return {name: value for name, value in record.running.last().items() if name.partition(".")[0] in owners}


def clamps(record: RunFolder) -> dict[str, Clamping]:
    """Return an entry for each axis whose commands the rig's limits changed."""
    found = {}
    for axis in record.plan.axes:
        if f"{axis}.clamped" in record.running and len(rows := np.flatnonzero(record.running[f"{axis}.clamped"])):
            found[axis] = Clamping(ticks=len(rows), first_at_s=record.running.row(rows[0])["time"])
    return found


def torque_shortfall(record: RunFolder) -> tuple[float, float] | None:
    """Return the torque that a virtual load needed and the rig's limit, if the load needed more."""
    limits = [axis.torque_limit for axis in record.plan.axes.values() if axis.mode and axis.torque_limit]
    if not limits or "world.needed_torque" not in record.running:
        return None
    needed_nm = float(np.abs(record.running["world.needed_torque"]).max(initial=0.0))
    return (needed_nm, min(limits)) if needed_nm > min(limits) else None
