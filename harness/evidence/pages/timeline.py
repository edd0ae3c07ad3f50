"""What lies behind every plot of a run: its faults' windows, and marks for what happened."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from twinrig.evidence.record import Record
from twinrig.evidence.run import Run

_RESOLUTION = 2000  # pauses and marks that are closer than this part of the run would not show apart
_POINTS_PER_WINDOW, _POINTS_PER_MARK = 2, 3  # how many of a line's points weigh as much
_COARSEST = 20


def fault_windows(record: Record, name: str, resolution: int = _RESOLUTION) -> dict[str, Any]:
    """How often it `opened`, and its `windows` as start and end times, with the pauses that would not show closed."""
    times, period_s = record.running["time"], record.plan["period_s"]
    edges = np.flatnonzero(np.diff(record.running[f"fault.{name}.active"] != 0, prepend=False, append=False))
    if not len(edges):
        return {"name": name, "opened": 0, "windows": []}
    starts_s, ends_s = times[edges[::2]], times[edges[1::2] - 1] + period_s
    apart = starts_s[1:] - ends_s[:-1] > times[-1] / resolution
    windows = np.column_stack([starts_s[np.r_[True, apart]], ends_s[np.r_[apart, True]]])
    return {"name": name, "opened": len(starts_s), "windows": windows.round(9).tolist()}


def _happenings(result: dict[str, Any]) -> Iterator[tuple[float | None, str]]:
    yield from ((event["time_s"], f"{event['event']} of {event['axis']}") for event in result["events"])
    yield from ((action["time_s"], action["name"]) for action in result["actions"])
    for taken in result.get("authority", {}).get("withdrawals", []):
        yield taken["time_s"], f"authority {taken['level']}"


def _marks(result: dict[str, Any], end_s: float, most: int) -> list[dict[str, Any]]:
    """If there are too many, the first in each short stretch stands for the others."""
    timed = sorted((at_s, name) for at_s, name in _happenings(result) if at_s is not None)
    stretches: dict[int, list[tuple[float, str]]] = {}
    for number, (at_s, name) in enumerate(timed):
        stretches.setdefault(number if len(timed) <= most else int(most * at_s / end_s), []).append((at_s, name))
    return [
        {"name": name + (f" and {len(others)} more" if others else ""), "at_s": at_s}
        for (at_s, name), *others in stretches.values()
    ]


def timeline_of(run: Run, points: int) -> dict[str, Any]:
    """As the page's script takes it. It weighs no more than that many points of a line."""
    record, faults = run.record, run.record.plan["faults"]
    end_s = record.running.last()["time"] + record.plan["period_s"]
    windows, marks = points // 2 // _POINTS_PER_WINDOW // max(len(faults), 1), points // 2 // _POINTS_PER_MARK
    windows, marks = (min(max(most, _COARSEST), _RESOLUTION) for most in (windows, marks))
    return {
        "end_s": end_s,
        "faults": [fault_windows(record, fault["name"], windows) for fault in faults],
        "marks": _marks(run.result, end_s, marks),
    }
