"""The runs that `--rig`, `--test` and `--since` ask for."""

import fnmatch
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from twinrig.evidence.history import TEST, PastRun
from twinrig.evidence.trends.subjects import in_utc, name_of, nights_of
from twinrig.files.document import suggest
from twinrig.files.errors import FileError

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
