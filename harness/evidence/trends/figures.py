"""The numbers of a run that are followed over nights."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from twinrig.evidence.history import PastRun
from twinrig.evidence.trends.changes import drive_parameters
from twinrig.evidence.trends.subjects import has_ticked, is_delivered

MARGIN = "margin"


class Figure(NamedTuple):
    kind: str
    name: str
    unit: str


Readings = Iterator[tuple[Figure, float]]


def margins(past: PastRun) -> Readings:
    """Of checks, and of measurements that have limits."""
    for judged in (*past.result.get("checks", ()), *past.result.get("measurements", ())) if is_delivered(past) else ():
        if judged["margin"] is not None and not judged.get("vacuous"):
            yield Figure(MARGIN, judged["name"], judged.get("unit", "")), judged["margin"]


def every_figure(past: PastRun) -> Readings:
    yield from margins(past)
    if is_delivered(past):
        for taken in past.result.get("measurements", ()):
            if taken["value"] is not None:
                yield Figure("measurement", taken["name"], taken["unit"]), taken["value"]
        for signal, gap in past.result.get("residuals", {}).items():
            is_own_twin = past.result["sources"].get(signal.partition(".")[0]) == "simulated"
            if gap["ahead_rmse"] is not None and not is_own_twin:  # a twin that runs free drifts in torque mode
                yield Figure("twin gap", signal, gap["unit"]), gap["ahead_rmse"]
    yield from _timing(past)


def _timing(past: PastRun) -> Readings:
    """Also of runs that were not delivered, since bad timing is why many are not."""
    if has_ticked(past) and (timing := past.result["timing"])["clock"] == "realtime":
        yield (
            Figure("timing", "missed ticks", "%"),
            100 * (timing["missed"] + timing["emulator_missed"]) / timing["ticks"],
        )
        yield Figure("timing", "lateness p99", "s"), 1e-6 * timing["late_p99_us"]
        yield Figure("timing", "work p50", "s"), 1e-6 * timing["work_p50_us"]
        yield Figure("timing", "longest gap", "s"), timing["longest_gap_s"]


def numeric_parameters(past: PastRun) -> Readings:
    """In the drive's own units, which it does not tell."""
    for name, text in drive_parameters(past).items():
        with contextlib.suppress(ValueError):
            if math.isfinite(value := float(text)):
                yield Figure("drive parameter", name, ""), value
