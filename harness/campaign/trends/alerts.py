"""What the nights so far ask someone to look at.

Why a document of trends without a flag may still be no comfort.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from twinrig.analysis.history import PastRun
from twinrig.campaign.trends.change_detection import LEAST_NIGHTS
from twinrig.campaign.trends.flakiness import judge_verdicts
from twinrig.campaign.trends.grouping import MARGIN, Subject, followed, margins, subjects_of
from twinrig.campaign.trends.series import series_of
from twinrig.release.gate.answer import counted

RETIRED_AFTER = timedelta(days=14)  # before the newest run
_URGENCY = ("eroding", "regressed", "stepped", "flaky", "failing", "undelivered")

_STALE_DAYS = 4  # more than a weekend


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


def cautions_of(document: Mapping[str, Any]) -> list[str]:
    age = datetime.fromisoformat(document["created"]) - datetime.fromisoformat(document["nights"][-1]["began"])
    tests = [test for rig in document["rigs"] for test in rig["tests"]]
    live = [test for test in tests if not test["retired"]]
    margins = [one["judged_nights"] for test in live for one in test["series"] if one["kind"] == MARGIN]
    young = sum(0 < nights < LEAST_NIGHTS for nights in margins)
    missed = sum(test["verdicts"]["state"] == "undelivered" for test in live)
    cautions = {
        f"The last night was {age.days} days before this was written.": age.days >= _STALE_DAYS,
        f"The last night did not deliver {counted(missed, 'test')}.": missed,
        f"A drift cannot show in fewer than {LEAST_NIGHTS} nights, so it is not looked for in "
        f"{counted(young, 'margin')}.": young,
        f"No longer run, and not judged: {counted(len(tests) - len(live), 'test')}.": len(live) < len(tests),
        "Some things are left out, as listed below.": document["left_out"],
    }
    return [words for words, applies in cautions.items() if applies]
