"""Extracts from a run's result the metrics that trends are computed for."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from twinrig.analysis.history import PastRun
from twinrig.campaign.trends.grouping import has_started, is_conclusive
from twinrig.campaign.trends.model import DRIVE_PARAMETER, MARGIN, TWIN_RESIDUAL
from twinrig.campaign.trends.setup_changes import drive_parameters
from twinrig.config.units import DisplayUnit
from twinrig.record.result import CheckResult, MeasurementResult

_MEASUREMENT = "measurement"


class Metric(NamedTuple):
    kind: str
    name: str
    unit: str


Samples = Iterator[tuple[Metric, float]]


def margins(past: PastRun) -> Samples:
    """Yield the margins of a conclusive run's checks, and of its measurements that have limits."""
    for item in _checks_and_measurements(past) if is_conclusive(past) else ():
        if item.margin is not None and not item.vacuous:
            yield Metric(MARGIN, item.name, item.unit), item.margin


def all_metrics(past: PastRun) -> Samples:
    yield from margins(past)
    if is_conclusive(past):
        for measurement in past.result.measurements:
            if measurement.value is not None:
                yield Metric(_MEASUREMENT, measurement.name, measurement.unit), measurement.value
        for signal, residual in past.result.residuals.items():
            is_simulated = past.result.sources.get(signal.partition(".")[0]) == "simulated"
            # `ahead_rmse`, because a free-running twin drifts in torque mode.
            if residual.ahead_rmse is not None and not is_simulated:
                yield Metric(TWIN_RESIDUAL, signal, residual.unit), residual.ahead_rmse
    yield from _timing(past)


def numeric_parameters(past: PastRun) -> Samples:
    """Yield the drive parameters that are numbers. They have no unit, since a drive does not report one."""
    for name, text in drive_parameters(past).items():
        with contextlib.suppress(ValueError):
            if math.isfinite(value := float(text)):
                yield Metric(DRIVE_PARAMETER, name, ""), value


def written_unit_of(metric: Metric, past: PastRun) -> DisplayUnit | None:
    """Return the unit that the run's scenario uses for a metric, unless that is the SI unit."""
    if metric.kind == TWIN_RESIDUAL:
        unit = past.result.display_unit(metric.unit)
        return None if unit.name == metric.unit else unit
    items = _checks_and_measurements(past) if metric.kind in (MARGIN, _MEASUREMENT) else ()
    return next((item.display_units.get(metric.unit) for item in items if item.name == metric.name), None)


def _checks_and_measurements(past: PastRun) -> list[CheckResult | MeasurementResult]:
    return [*past.result.checks, *past.result.measurements]


def _timing(past: PastRun) -> Samples:
    """Yield a real-time run's timing. Inconclusive runs are included, since poor timing makes a run invalid."""
    timing = past.result.timing
    if has_started(past) and timing.clock == "realtime":
        yield Metric("timing", "missed ticks", "%"), 100 * (timing.missed + timing.emulator_missed) / timing.ticks
        yield Metric("timing", "lateness p99", "s"), 1e-6 * timing.late_p99_us
        yield Metric("timing", "work p50", "s"), 1e-6 * timing.work_p50_us
        yield Metric("timing", "longest gap", "s"), timing.longest_gap_s
