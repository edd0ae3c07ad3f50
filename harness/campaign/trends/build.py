"""Builds the trends document from a folder of runs."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path

from twinrig.analysis.history import PastRun, read_history
from twinrig.campaign.trends.absences import Absence, read_absences
from twinrig.campaign.trends.alerts import active_tests, by_urgency, flags_of_test
from twinrig.campaign.trends.calibrations import Calibration, calibration_series, read_calibrations
from twinrig.campaign.trends.flakiness import classify_verdicts, count_verdicts
from twinrig.campaign.trends.grouping import (
    Night,
    Point,
    RigKey,
    TestHistory,
    expected_to_pass,
    group_by_test,
    has_started,
    nights_of,
    points_of,
)
from twinrig.campaign.trends.metrics import all_metrics, numeric_parameters
from twinrig.campaign.trends.model import (
    FirmwareSummary,
    Flag,
    NightInfo,
    ParameterChange,
    PointColumns,
    RigTrend,
    SetupChange,
    TestTrend,
    TrendsDocument,
)
from twinrig.campaign.trends.selection import select_runs
from twinrig.campaign.trends.series import series_of
from twinrig.campaign.trends.setup_changes import (
    changes_between,
    describe_firmware_change,
    drive_parameters,
    volatile_parameters,
)
from twinrig.sdk.link import SOURCES
from twinrig.util.errors import FileError


def trends_of(
    runs: Path, rig: str | None = None, test: str | None = None, since: datetime | None = None
) -> TrendsDocument:
    """Compute the trends of the selected runs. Raises FileError if there are none."""
    history, omitted = read_history(runs)
    usable = expected_to_pass(history)
    if not (dated := nights_of(usable)):
        message = f"{runs}: has no runs. Give --runs the folder that runs were written to."
        raise FileError("\n".join([*omitted, message]))
    calibrations, calibration_errors = read_calibrations(runs, history)
    absences, absence_errors = read_absences(runs)
    omitted += calibration_errors + absence_errors
    omitted += [f"{one.test} on {one.rig} {one.message}" for one in absences if one.last_runs.isdisjoint(dated)]
    absence_by_run = {name: absence for absence in absences for name in absence.last_runs}

    tests = group_by_test(select_runs(usable, rig, test, since))
    nights = {past.name: point.night for one in tests for point in one.points for past in point.runs}
    night_indices = {night: index for index, night in enumerate(sorted(set(nights.values())))}
    active = {id(one) for one in active_tests(tests)}
    trends_by_rig: dict[RigKey, list[TestTrend]] = defaultdict(list)
    flags: list[Flag] = []
    for one in tests:
        absence = next((absence_by_run[past.name] for past in one.runs if past.name in absence_by_run), None)
        trend = _test_trend(one, night_indices, absence, is_retired=id(one) not in active and not absence)
        trends_by_rig[one.rig].append(trend)
        if not trend.retired:
            flags += flags_of_test(one, trend.verdicts, trend.series)
    rigs = []
    for key, test_trends in trends_by_rig.items():
        own = sorted(
            (past for one in tests if one.rig == key for past in one.runs), key=lambda past: past.result.started
        )
        rigs.append(_rig_trend(key, points_of(own, nights), night_indices, calibrations, test_trends))
    return TrendsDocument.create(
        source=min((one.source for one in rigs), key=SOURCES.index),
        run_count=len(nights),
        nights=[NightInfo(name=one.name, started=one.started.isoformat(timespec="seconds")) for one in night_indices],
        flags=by_urgency(flags),
        rigs=rigs,
        omitted=omitted,
    )


def _test_trend(
    test: TestHistory, night_indices: Mapping[Night, int], absence: Absence | None, is_retired: bool
) -> TestTrend:
    return TestTrend(
        test=test.test,
        verdicts=classify_verdicts(test, absence),
        points=_columns(test.points, night_indices),
        changes=list(_setup_changes(test.points)),
        series=series_of(test.points, all_metrics, test.scenario_hash),
        retired=is_retired,
    )


def _rig_trend(
    key: RigKey,
    points: Sequence[Point],
    night_indices: Mapping[Night, int],
    calibrations: Sequence[Calibration],
    tests: list[TestTrend],
) -> RigTrend:
    return RigTrend(
        **key._asdict(),
        points=_columns(points, night_indices),
        firmwares=list(_firmware_summaries(points)),
        changes=list(_firmware_changes(points)),
        parameter_changes=list(_parameter_changes(points)),
        series=calibration_series(points, calibrations) + series_of(points, numeric_parameters),
        tests=tests,
    )


def _columns(points: Sequence[Point], night_indices: Mapping[Night, int]) -> PointColumns:
    counts = [count_verdicts(point.runs) for point in points]
    return PointColumns(
        night=[night_indices[point.night] for point in points],
        firmware=[point.firmware for point in points],
        passed=[count.passed for count in counts],
        failed=[count.failed for count in counts],
        inconclusive=[count.inconclusive for count in counts],
    )


def _firmware_summaries(points: Sequence[Point]) -> Iterator[FirmwareSummary]:
    by_firmware = defaultdict(list)
    for point in points:
        by_firmware[point.firmware].append(point)
    for firmware, own in by_firmware.items():
        yield FirmwareSummary(
            **dict(count_verdicts([past for point in own for past in point.runs])),
            firmware=firmware,
            first_night=own[0].night.name,
            last_night=own[-1].night.name,
            nights=len(own),
        )


def _last_started_runs(points: Sequence[Point]) -> list[tuple[int, PastRun]]:
    """Return each point's index and last run, unless that did not start and so has no record of its drive."""
    return [(index, point.runs[-1]) for index, point in enumerate(points) if has_started(point.runs[-1])]


def _setup_changes(points: Sequence[Point]) -> Iterator[SetupChange]:
    runs = _last_started_runs(points)
    volatile = volatile_parameters(past for _, past in runs)
    for (_, old), (index, new) in itertools.pairwise(runs):
        if changes := changes_between(old, new, volatile):
            firmware = new.setup.firmware if old.setup.firmware != new.setup.firmware else None
            yield SetupChange(point=index, firmware=firmware, changes=changes)


def _firmware_changes(points: Sequence[Point]) -> Iterator[SetupChange]:
    firmwares = [(index, past.setup.firmware) for index, past in _last_started_runs(points)]
    for (_, old), (index, new) in itertools.pairwise(firmwares):
        if old != new:
            yield SetupChange(point=index, firmware=new, changes=[describe_firmware_change(old, new)])


def _parameter_changes(points: Sequence[Point]) -> Iterator[ParameterChange]:
    """Yield the changes of drive parameters, including those that are not numbers and so have no chart."""
    runs = _last_started_runs(points)
    volatile = volatile_parameters(past for _, past in runs)
    previous: dict[str, str] = {}
    for index, past in runs:
        for name, value in drive_parameters(past).items():
            if previous.get(name, value) != value and name not in volatile:
                yield ParameterChange(name=name, night=points[index].night.name, before=previous[name], after=value)
            previous[name] = value
