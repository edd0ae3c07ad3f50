"""One figure over nights, with what it has done lately."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from twinrig.analysis.history import PastRun
from twinrig.campaign.trends.change_detection import LEAST_NIGHTS, Drift, Step, movement_of
from twinrig.campaign.trends.grouping import (
    MARGIN,
    Figure,
    Point,
    Readings,
    changes_between,
    describe_changes,
    readings_among,
)
from twinrig.config.units import show

HORIZON_NIGHTS = 60  # a margin that lasts longer is listed, and not flagged
_STEP_IS_NEWS_NIGHTS = 14
_FLAGGED_LOSS = 0.2  # of a margin, in one step
_NOTABLE_SHARE = 0.02


class Value(NamedTuple):
    middle: float
    low: float
    high: float


def series_of(
    points: Sequence[Point], read: Callable[[PastRun], Readings], scenario: str | None = None
) -> list[dict[str, Any]]:
    found: dict[Figure, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for place, point in enumerate(points):
        for past in point.runs:
            for figure, value in read(past):
                found[figure][place].append(value)
    return [
        describe_series(figure, points, {at: Value(median(v), min(v), max(v)) for at, v in values.items()}, scenario)
        for figure, values in found.items()
    ]


def describe_series(
    figure: Figure, points: Sequence[Point], values: Mapping[int, Value], scenario: str | None = None
) -> dict[str, Any]:
    """`values` are by place among the points. Only those of that scenario are judged, and one of each night."""
    judged = list({points[at].night: at for at in values if scenario in (None, points[at].scenario)}.values())
    by_firmware = defaultdict(list)
    for at in judged:
        by_firmware[points[at].firmware].append(values[at].middle)
    described: dict[str, Any] = {
        **figure._asdict(),
        "points": list(values),
        **{key: [float(f"{value[n]:.7g}") for value in values.values()] for n, key in enumerate(Value._fields)},
        "judged_nights": len(judged),
        "by_firmware": [
            {"firmware": firmware, "nights": len(own), "median": median(own)} for firmware, own in by_firmware.items()
        ],
        "step": None,
        "drift": None,
    }
    if judged:
        own, nightly = [points[at] for at in judged], [values[at] for at in judged]
        described |= _movement(figure, judged, own, nightly)
        is_flagged = any(described[kind] and described[kind]["flagged"] for kind in ("step", "drift"))
        if figure.kind == MARGIN and not is_flagged and any(value.low < value.middle for value in nightly):
            worst = _movement(figure, judged, own, [Value(value.low, value.low, value.low) for value in nightly])
            for kind, found in worst.items():  # the median does not move for one seed, and one seed fails the test
                if found and found["flagged"]:
                    described[kind] = found | {"words": f"{found['words']}, with its worst seed"}
    return described


def _movement(
    figure: Figure, places: Sequence[int], points: Sequence[Point], values: Sequence[Value]
) -> dict[str, dict[str, Any] | None]:
    changes = [n for n, (old, new) in enumerate(itertools.pairwise(points), 1) if old.firmware != new.firmware]
    step, drift = movement_of([value.middle for value in values], changes)
    found: dict[str, dict[str, Any] | None] = {}
    if step and abs(step.after - step.before) > _NOTABLE_SHARE * abs(step.before):
        found["step"] = _describe_step(figure, step, points, values) | {"point": places[step.at]}
    if drift:
        span = {"points": [places[-drift.nights], places[-1]]}
        found["drift"] = (about := _describe_drift(figure, drift, points, values)) and about | span
    return found


def _describe_step(figure: Figure, step: Step, points: Sequence[Point], values: Sequence[Value]) -> dict[str, Any]:
    old, new = points[step.at - 1], points[step.at]
    readings = readings_among(past for point in points for past in point.runs)
    changes = changes_between(old.runs[-1], new.runs[-1], readings)
    is_loss = step.before > 0 and max(step.after, values[-1].middle) < (1 - _FLAGGED_LOSS) * step.before
    is_news = len(points) - step.at <= _STEP_IS_NEWS_NIGHTS
    return {
        "night": new.night.name,
        "before": step.before,
        "after": step.after,
        "changes": changes,
        "at_firmware_change": old.firmware != new.firmware,
        "flagged": figure.kind == MARGIN and is_loss and is_news and values[-1].low >= 0,
        "words": f"stepped from {show(step.before, figure.unit)} to {show(step.after, figure.unit)} "
        f"in the night {new.night.name}; {describe_changes(changes)}",
    }


def _describe_drift(
    figure: Figure, drift: Drift, points: Sequence[Point], values: Sequence[Value]
) -> dict[str, Any] | None:
    """The worst seed fails first, so it is that one's margin which runs out."""
    left = None
    if figure.kind == MARGIN and drift.slope < 0 and values[-1].low >= 0:
        room = max(drift.level - median(value.middle - value.low for value in values[-drift.nights :]), 0.0)
        left = [room / -slope if slope < 0 else None for slope in (drift.slope, *drift.slopes)]
    is_flagged = bool(left and left[0] is not None and left[0] <= HORIZON_NIGHTS)
    if not is_flagged and abs(drift.slope) * drift.nights <= _NOTABLE_SHARE * abs(drift.level):
        return None
    words = (
        f"is {show(values[-1].middle, figure.unit)}, and has {'risen' if drift.slope > 0 else 'fallen'} by "
        f"{abs(drift.slope):.2g} {figure.unit}".rstrip()
        + f" a night for {drift.nights} nights"
    )
    if (firmwares := len({point.firmware for point in points[-drift.nights :]})) > 1:
        words += f", over {firmwares} firmwares"
    return {
        "nights": drift.nights,
        "level": drift.level,
        "slope_per_night": drift.slope,
        "nights_left": left and dict(zip(("estimate", "low", "high"), left, strict=True)),
        "flagged": is_flagged,
        "words": words + (f"; it reaches zero in about {_describe_nights(*left)}" if left else ""),
    }


def _describe_nights(estimate: float | None, low: float | None, high: float | None) -> str:
    first, soonest, latest = (max(round(nights or 0), 1) for nights in (estimate, low, high))
    spread = f" ({soonest} to {latest})" if high is not None and soonest != latest else ""
    return f"{first} night{'s' * (first != 1)}{spread}"


def state_of(series: Mapping[str, Any]) -> str:
    """In a word."""
    if series["drift"]:
        rises = series["drift"]["slope_per_night"] > 0
        return "eroding" if series["drift"]["flagged"] else "rising" if rises else "falling"
    if series["step"]:
        return "stepped"
    return "no trend" if series["judged_nights"] >= LEAST_NIGHTS else "too few nights"
