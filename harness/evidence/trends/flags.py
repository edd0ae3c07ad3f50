"""What the nights so far ask someone to look at."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

from twinrig.evidence.history import PastRun
from twinrig.evidence.trends.figures import margins
from twinrig.evidence.trends.series import series_of
from twinrig.evidence.trends.subjects import Subject, followed, subjects_of
from twinrig.evidence.trends.verdicts import judge_verdicts

RETIRED_AFTER = timedelta(days=14)  # before the newest run
_URGENCY = ("eroding", "regressed", "stepped", "flaky", "failing", "undelivered")


def flags_of(history: Sequence[PastRun]) -> list[dict[str, Any]]:
    """The most urgent first. Each has `kind`, `rig`, `source`, `form`, `test`, `margin`, `nights_left` and `words`."""
    return by_urgency(
        flag
        for subject in current(subjects_of(followed(history)))
        for flag in flags_among(subject, judge_verdicts(subject), series_of(subject.points, margins, subject.scenario))
    )


def current(subjects: Sequence[Subject]) -> list[Subject]:
    """A test that is no longer run would stay flagged for ever."""
    lasts = [subject.points[-1].night.began for subject in subjects]
    newest = max(lasts, default=None)
    return [one for one, last in zip(subjects, lasts, strict=True) if newest and newest - last <= RETIRED_AFTER]


def flags_among(
    subject: Subject, verdicts: Mapping[str, Any], series: Sequence[Mapping[str, Any]]
) -> Iterator[dict[str, Any]]:
    def flag(kind: str, words: str, margin: str | None = None, left: Any = None) -> dict[str, Any]:
        where = {**subject.bench._asdict(), "test": subject.test, "margin": margin}
        return {"kind": kind, **where, "nights_left": left, "words": " ".join(words.split())}

    if verdicts["flagged"]:
        yield flag(verdicts["state"], f"the test {verdicts['words']}")
    for one in series:
        for kind, found in (("eroding", one["drift"]), ("stepped", one["step"])):
            if found and found["flagged"]:
                yield flag(kind, f"the margin of {one['name']} {found['words']}", one["name"], found.get("nights_left"))


def by_urgency(flags: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(
        flags, key=lambda flag: (_URGENCY.index(flag["kind"]), (flag["nights_left"] or {}).get("estimate", 0))
    )
