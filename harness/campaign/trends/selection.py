"""Selects the runs that `--rig`, `--test` and `--since` ask for."""

import fnmatch
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from twinrig.analysis.history import TEST, PastRun
from twinrig.campaign.trends.grouping import full_test_name, nights_of, parse_utc
from twinrig.config.document import suggest
from twinrig.util.errors import FileError

_AGE = re.compile(r"(\d{1,4})\s*(d|days?|w|weeks?)")


def parse_since(text: str) -> datetime:
    """Parse a date, the name of a campaign run, or an age. Raises FileError."""
    if age := _AGE.fullmatch(text.strip()):
        return datetime.now(UTC) - timedelta(days=int(age[1]) * (7 if age[2].startswith("w") else 1))
    try:
        return parse_utc(text.strip())
    except (ValueError, OverflowError):
        message = f"--since {text}: is not a date, a campaign run or an age. Write 2026-03-01, 30d or 8w."
        raise FileError(message) from None


def select_runs(history: Sequence[PastRun], rig: str | None, test: str | None, since: datetime | None) -> list[PastRun]:
    """Return the runs that match. Raises FileError if there are none."""
    nights = nights_of(history)
    selected = [past for past in history if rig in (None, past.result.rig)]
    if not selected:
        known = {past.result.rig for past in history}
        raise FileError(f"--rig {rig}: no run is on a rig of that name. {suggest(rig or '', known)}")
    if test is not None:
        known = set(map(full_test_name, selected))
        if not (selected := [past for past in selected if _matches(past, test)]):
            raise FileError(f"--test {test}: no test has that name. {suggest(test, known)}")
    selected = [past for past in selected if past.name in nights]
    if since and not (selected := [past for past in selected if nights[past.name].started >= since]):
        raise FileError(f"--since: there are no runs since {since:%Y-%m-%d %H:%M} UTC. Give an earlier date.")
    return selected


def _matches(past: PastRun, pattern: str) -> bool:
    """Match as a glob pattern, and also literally, since the name of a matrix's case has brackets."""
    result = past.result
    names = (full_test_name(past), result.title, result.scenario, result.labels.get(TEST, result.title))
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)
