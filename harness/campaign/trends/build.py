"""The trends of a folder of runs, as one stored document.

The runs that `--rig`, `--test` and `--since` ask for.
"""

import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from twinrig.analysis.history import TEST, PastRun, read_history
from twinrig.campaign.trends.alerts import by_urgency, current, flags_among
from twinrig.campaign.trends.calibrations import Calibration, calibrated_series, read_calibrations
from twinrig.campaign.trends.flakiness import Absence, count_verdicts, judge_verdicts, read_absences
from twinrig.campaign.trends.grouping import (
    Night,
    Point,
    Subject,
    changes_between,
    drive_parameters,
    every_figure,
    followed,
    has_ticked,
    in_utc,
    name_of,
    nights_of,
    numeric_parameters,
    points_of,
    readings_among,
    subjects_of,
)
from twinrig.campaign.trends.series import series_of
from twinrig.config.document import suggest
from twinrig.sdk.link import SOURCES
from twinrig.util.documents import stamped
from twinrig.util.errors import FileError

_AGO = re.compile(r"(\d{1,4})\s*(d|days?|w|weeks?)")


def parse_since(text: str) -> datetime:
    """Raises FileError."""
    if ago := _AGO.fullmatch(text.strip()):
        return datetime.now(UTC) - timedelta(days=int(ago[1]) * (7 if ago[2].startswith("w") else 1))
    try:
        return in_utc(text.strip())
    except (ValueError, OverflowError):
        raise FileError(f"--since {text}: is not a date, a night or an age. Write 2026-03-01, 30d or 8w.") from None


def select(history: Sequence[PastRun], rig: str | None, test: str | None, since: datetime | None) -> list[PastRun]:
    """Raises FileError if that leaves none."""
    nights = nights_of(history)
    chosen = [past for past in history if rig in (None, past.result["rig"])]
    if not chosen:
        known = {past.result["rig"] for past in history}
        raise FileError(f"--rig {rig}: no run is on a rig of that name. {suggest(rig or '', known)}")
    if test is not None:
        known = set(map(name_of, chosen))
        if not (chosen := [past for past in chosen if _is_named(past, test)]):
            raise FileError(f"--test {test}: no test has such a name. {suggest(test, known)}")
    chosen = [past for past in chosen if past.name in nights]
    if since and not (chosen := [past for past in chosen if nights[past.name].began >= since]):
        raise FileError(f"--since: no night is as late as {since:%Y-%m-%d %H:%M} UTC. Give an earlier date.")
    return chosen


def _is_named(past: PastRun, pattern: str) -> bool:
    """The names of a matrix's cases have brackets, so a name also stands for itself."""
    names = (name_of(past), past.test, past.result["scenario"], past.result["labels"].get(TEST, past.test))
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)


def trends_of(
    runs: Path, rig: str | None = None, test: str | None = None, since: datetime | None = None
) -> dict[str, Any]:
    """Raises FileError if there is no such run."""
    history, unread = read_history(runs)
    followed_runs = followed(history)
    if not (dated := nights_of(followed_runs)):
        raise FileError(
            "\n".join([*unread, f"{runs}: holds no run to follow. Give --runs the folder that runs were written to."])
        )
    calibrations, left_out = read_calibrations(runs, history)
    absences, unread_nights = read_absences(runs)
    absent = {name: absence for absence in absences for name in absence.last_runs}
    left_out += unread_nights
    left_out += [f"{one.test} on {one.rig} {one.words}" for one in absences if one.last_runs.isdisjoint(dated)]
    subjects = subjects_of(select(followed_runs, rig, test, since))
    nights = {past.name: point.night for one in subjects for point in one.points for past in point.runs}
    numbers = {night: number for number, night in enumerate(sorted(set(nights.values())))}
    live = {id(subject) for subject in current(subjects)}
    tests = defaultdict(list)
    flags: list[dict[str, Any]] = []
    for subject in subjects:
        names = (past.name for point in subject.points for past in point.runs)
        absence = next((absent[name] for name in names if name in absent), None)
        described = _describe_test(subject, numbers, absence)
        described["retired"] = id(subject) not in live and not absence
        tests[subject.bench].append(described)
        flags += [] if described["retired"] else flags_among(subject, described["verdicts"], described["series"])
    rigs = []
    for bench, described_tests in tests.items():
        own = [past for one in subjects if one.bench == bench for point in one.points for past in point.runs]
        points = points_of(sorted(own, key=lambda past: past.result["started"]), nights)
        rigs.append({**bench._asdict(), **_describe_rig(points, numbers, calibrations), "tests": described_tests})
    content = {
        "source": min((one["source"] for one in rigs), key=SOURCES.index),
        "runs": len(nights),
        "nights": [{"name": night.name, "began": night.began.isoformat(timespec="seconds")} for night in numbers],
        "flags": by_urgency(flags),
        "rigs": rigs,
        "left_out": unread + left_out,
    }
    return stamped("trends", content)


def _describe_test(subject: Subject, numbers: Mapping[Night, int], absence: Absence | None) -> dict[str, Any]:
    return {
        "test": subject.test,
        "verdicts": judge_verdicts(subject, absence),
        "points": _columns(subject.points, numbers),
        "changes": list(_changes(subject.points)),
        "series": series_of(subject.points, every_figure, subject.scenario),
    }


def _describe_rig(
    points: Sequence[Point], numbers: Mapping[Night, int], calibrations: Sequence[Calibration]
) -> dict[str, Any]:
    by_firmware = defaultdict(list)
    for point in points:
        by_firmware[point.firmware].append(point)
    return {
        "points": _columns(points, numbers),
        "firmwares": [
            {
                "firmware": firmware,
                "first_night": own[0].night.name,
                "last_night": own[-1].night.name,
                "nights": len(own),
                **count_verdicts([past for point in own for past in point.runs]),
            }
            for firmware, own in by_firmware.items()
        ],
        "changes": [
            {"point": place, "firmware": new, "changes": [f"firmware {old or 'unknown'} to {new or 'unknown'}"]}
            for place, old, new in _firmware_changes(points)
        ],
        "parameter_changes": list(_parameter_changes(points)),
        "series": calibrated_series(points, calibrations) + series_of(points, numeric_parameters),
    }


def _columns(points: Sequence[Point], numbers: Mapping[Night, int]) -> dict[str, list[Any]]:
    counts = [count_verdicts(point.runs) for point in points]
    return {
        "night": [numbers[point.night] for point in points],
        "firmware": [point.firmware for point in points],
        **{key: [count[key] for count in counts] for key in counts[0]},
    }


def _begun(points: Sequence[Point]) -> list[tuple[int, PastRun]]:
    """A run that never began knows nothing of its drive."""
    return [(place, point.runs[-1]) for place, point in enumerate(points) if has_ticked(point.runs[-1])]


def _changes(points: Sequence[Point]) -> Iterator[dict[str, Any]]:
    readings = readings_among(past for _, past in _begun(points))
    for (_, old), (place, new) in itertools.pairwise(_begun(points)):
        if changes := changes_between(old, new, readings):
            firmware = new.setup.firmware if old.setup.firmware != new.setup.firmware else None
            yield {"point": place, "firmware": firmware, "changes": changes}


def _firmware_changes(points: Sequence[Point]) -> Iterator[tuple[int, str, str]]:
    for (_, old), (place, new) in itertools.pairwise(_begun(points)):
        if old.setup.firmware != new.setup.firmware:
            yield place, old.setup.firmware, new.setup.firmware


def _parameter_changes(points: Sequence[Point]) -> Iterator[dict[str, Any]]:
    """Also of those that are not numbers, and so have no chart."""
    readings = readings_among(past for _, past in _begun(points))
    known: dict[str, str] = {}
    for place, past in _begun(points):
        for name, value in drive_parameters(past).items():
            if known.get(name, value) != value and name not in readings:
                yield {"name": name, "night": points[place].night.name, "before": known[name], "after": value}
            known[name] = value
