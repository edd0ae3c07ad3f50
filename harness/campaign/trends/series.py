"""Builds the series of a metric over nights, and describes and flags its last step and its drift."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from twinrig.analysis.history import PastRun
from twinrig.campaign.trends.change_detection import Drift, Step, detect_changes
from twinrig.campaign.trends.grouping import Point
from twinrig.campaign.trends.metrics import Metric, Samples, written_unit_of
from twinrig.campaign.trends.model import MARGIN, DriftChange, FirmwareMedian, NightsLeft, Series, StepChange
from twinrig.campaign.trends.setup_changes import changes_between, describe_changes, volatile_parameters
from twinrig.config.units import show
from twinrig.release.gate.answer import counted

_HORIZON_NIGHTS = 60  # a falling margin that will last longer is listed, but not flagged
_MAX_STEP_AGE_NIGHTS = 14
_FLAGGED_LOSS_FRACTION = 0.2  # of a margin, in one step
_MIN_REPORTED_FRACTION = 0.02


class Value(NamedTuple):
    """A metric at one point: the median and the range over its seeds, or a credible interval."""

    median: float
    low: float
    high: float


class _Sample(NamedTuple):
    point_index: int
    point: Point
    value: Value


def series_of(
    points: Sequence[Point], read: Callable[[PastRun], Samples], scenario_hash: str | None = None
) -> list[Series]:
    """Return a series for each metric that `read` yields."""
    samples: dict[Metric, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for index, point in enumerate(points):
        for past in point.runs:
            for metric, value in read(past):
                samples[metric][index].append(value)
    series = []
    for metric, by_point in samples.items():
        values = {index: Value(median(seeds), min(seeds), max(seeds)) for index, seeds in by_point.items()}
        series.append(build_series(metric, points, values, scenario_hash))
    return series


def build_series(
    metric: Metric, points: Sequence[Point], values: Mapping[int, Value], scenario_hash: str | None = None
) -> Series:
    """Build a series from values by point index. Only the last value of each night with that scenario is analysed."""
    by_night = {
        points[index].night: _Sample(index, points[index], value)
        for index, value in values.items()
        if scenario_hash in (None, points[index].scenario_hash)
    }
    samples = list(by_night.values())
    by_firmware = defaultdict(list)
    for sample in samples:
        by_firmware[sample.point.firmware].append(sample.value.median)
    series = Series(
        kind=metric.kind,
        name=metric.name,
        unit=metric.unit,
        points=list(values),
        median=[_rounded(value.median) for value in values.values()],
        low=[_rounded(value.low) for value in values.values()],
        high=[_rounded(value.high) for value in values.values()],
        analysed_nights=len(samples),
        by_firmware=[
            FirmwareMedian(firmware=name, nights=len(own), median=median(own)) for name, own in by_firmware.items()
        ],
        step=None,
        drift=None,
    )
    if samples:
        if written_unit := written_unit_of(metric, samples[-1].point.runs[-1]):
            series.written_unit = written_unit
        series.step, series.drift = _analyse(series, samples)
        if metric.kind == MARGIN and not any(change and change.flagged for change in (series.step, series.drift)):
            _flag_worst_seed(series, samples)
    return series


def _rounded(value: float) -> float:
    return float(f"{value:.7g}")


def _flag_worst_seed(series: Series, samples: Sequence[_Sample]) -> None:
    """Analyse each night's lowest margin too. One seed can fail the test without moving the median."""
    if not any(sample.value.low < sample.value.median for sample in samples):
        return
    step, drift = _analyse(series, [one._replace(value=Value(*[one.value.low] * 3)) for one in samples])
    if step and step.flagged:
        step.message += ", with its worst seed"
        series.step = step
    if drift and drift.flagged:
        drift.message += ", with its worst seed"
        series.drift = drift


def _analyse(series: Series, samples: Sequence[_Sample]) -> tuple[StepChange | None, DriftChange | None]:
    firmwares = [sample.point.firmware for sample in samples]
    firmware_changes = [index for index, (old, new) in enumerate(itertools.pairwise(firmwares), 1) if old != new]
    step, drift = detect_changes([sample.value.median for sample in samples], firmware_changes)
    return (
        _describe_step(series, step, samples) if step else None,
        _describe_drift(series, drift, samples[-drift.nights :]) if drift else None,
    )


def _describe_step(series: Series, step: Step, samples: Sequence[_Sample]) -> StepChange | None:
    """Describe a step, or return None if it is too small to report."""
    if abs(step.after - step.before) <= _MIN_REPORTED_FRACTION * abs(step.before):
        return None
    old, new, last = samples[step.at - 1].point, samples[step.at].point, samples[-1].value
    volatile = volatile_parameters(past for sample in samples for past in sample.point.runs)
    changes = changes_between(old.runs[-1], new.runs[-1], volatile)
    is_loss = step.before > 0 and max(step.after, last.median) < (1 - _FLAGGED_LOSS_FRACTION) * step.before
    is_recent = len(samples) - step.at <= _MAX_STEP_AGE_NIGHTS
    return StepChange(
        night=new.night.name,
        before=step.before,
        after=step.after,
        changes=changes,
        at_firmware_change=old.firmware != new.firmware,
        flagged=series.kind == MARGIN and is_loss and is_recent and last.low >= 0,
        message=f"stepped from {series.show(step.before)} to {series.show(step.after)} in {new.night.name}; "
        f"{describe_changes(changes)}",
        point=samples[step.at].point_index,
    )


def _describe_drift(series: Series, drift: Drift, samples: Sequence[_Sample]) -> DriftChange | None:
    """Describe the drift over these samples, or return None if it is too small to report."""
    last = samples[-1].value
    left = _nights_left(drift, samples) if series.kind == MARGIN and drift.slope < 0 and last.low >= 0 else None
    is_flagged = left is not None and left.estimate <= _HORIZON_NIGHTS
    if not is_flagged and abs(drift.slope) * drift.nights <= _MIN_REPORTED_FRACTION * abs(drift.level):
        return None
    unit = series.display_unit
    rate = show(float(f"{abs(drift.slope) / unit.scale:.2g}"), unit.name)  # to two significant digits
    direction = "risen" if drift.slope > 0 else "fallen"
    message = f"is {series.show(last.median)}, and has {direction} by {rate} per night for {drift.nights} nights"
    if (firmware_count := len({sample.point.firmware for sample in samples})) > 1:
        message += f", across {firmware_count} firmware versions"
    if left:
        message += f"; it reaches zero in about {_describe_nights_left(left)}"
    return DriftChange(
        nights=drift.nights,
        level=drift.level,
        slope_per_night=drift.slope,
        nights_left=left,
        flagged=is_flagged,
        message=message,
        points=(samples[0].point_index, samples[-1].point_index),
    )


def _nights_left(drift: Drift, samples: Sequence[_Sample]) -> NightsLeft:
    """Extrapolate a falling margin to zero, for the worst seed, since that one fails first."""
    worst_margin = max(drift.level - median(sample.value.median - sample.value.low for sample in samples), 0.0)
    low, high = (worst_margin / -slope if slope < 0 else None for slope in drift.slope_interval)
    return NightsLeft(estimate=worst_margin / -drift.slope, low=low, high=high)


def _describe_nights_left(left: NightsLeft) -> str:
    estimate, earliest, latest = (max(round(nights or 0), 1) for nights in (left.estimate, left.low, left.high))
    interval = f" ({earliest} to {latest})" if left.high is not None and earliest != latest else ""
    return counted(estimate, "night") + interval
