"""What a test's verdicts have done lately: flaky, regressed, not delivered, or none of these.

Tests that a campaign has lately scheduled, and that were red with no run. Only the nights' accounts tell.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from twinrig.analysis.history import PastRun
from twinrig.campaign.results.journal import NIGHTS_FOLDER, NOT_RUN, nights_in
from twinrig.campaign.results.publish import ACCOUNT_FILE
from twinrig.campaign.trends.grouping import (
    Night,
    Point,
    Subject,
    changes_between,
    describe_changes,
    is_delivered,
    readings_among,
)
from twinrig.record.verdict import Verdict
from twinrig.util.documents import read_stored
from twinrig.util.errors import FileError

_RECENT_NIGHTS = 30
_LASTING_NIGHTS = 3  # a failure that lasts so long is no flake, even if it is then repaired
_UNDELIVERED_NIGHTS = 2

Dated = tuple[Night, PastRun]


@dataclass
class Absence:
    test: str
    rig: str
    reason: str  # of the last night
    nights: list[str] = field(default_factory=list)  # newest first
    last_runs: set[str] = field(default_factory=set)  # of the night before those

    @property
    def words(self) -> str:
        return f"has had no run since the night {self.nights[-1]}: {self.reason}"


def read_absences(runs: Path) -> tuple[list[Absence], list[str]]:
    """And what could not be read."""
    unread: list[str] = []
    campaigns = sorted((runs / NIGHTS_FOLDER).glob("*"))
    return [absence for folder in campaigns for absence in _absences(_accounts(folder, unread))], unread


Account = dict[tuple[str, str], list[dict[str, Any]]]  # the seeds of each test and rig


def _absences(accounts: Iterator[tuple[str, Account]]) -> list[Absence]:
    night, newest = next(accounts, ("", Account()))
    found = [
        Absence(*key, "; ".join(seeds[0]["reasons"]), [night]) for key, seeds in newest.items() if _is_absent(seeds)
    ]
    unsettled = list(found)
    while unsettled and (earlier := next(accounts, None)):
        night, account = earlier
        for absence in list(unsettled):
            if _is_absent(seeds := account.get((absence.test, absence.rig), [])):
                absence.nights.append(night)
            else:
                absence.last_runs = {name for seed in seeds for name in seed["runs"]}
                unsettled.remove(absence)
    return found


def _is_absent(seeds: list[dict[str, Any]]) -> bool:
    """A pytest test can also fail, or die, before it begins a run."""
    return bool(seeds) and all(
        seed["outcome"] == NOT_RUN or (seed["outcome"] != Verdict.PASS and not seed["runs"]) for seed in seeds
    )


def _accounts(campaign_folder: Path, unread: list[str]) -> Iterator[tuple[str, Account]]:
    """Newest first."""
    for folder in reversed(nights_in(campaign_folder)):
        account: Account = defaultdict(list)
        try:
            for test in read_stored(folder / ACCOUNT_FILE, "night")["tests"]:
                account[test["test"], test["rig"]].append({key: test[key] for key in ("outcome", "reasons", "runs")})
        except FileError as error:
            unread.append(str(error))
        except (KeyError, TypeError):
            unread.append(f"{folder / ACCOUNT_FILE}: has been edited or damaged.")
        else:
            yield folder.name, account


def judge_verdicts(subject: Subject, absence: Absence | None = None) -> dict[str, Any]:
    points = [point for point in subject.points if point.scenario == subject.scenario]
    recent = sorted({point.night for point in points})[-_RECENT_NIGHTS:]
    runs = [(point.night, past) for point in points if point.night >= recent[0] for past in point.runs]
    delivered = [(night, past) for night, past in runs if is_delivered(past)]
    readings = readings_among(past for _, past in delivered)
    lapses = [lapse for alike in _unchanged(delivered, readings) for lapse in _lapses(alike)]
    flakes = lapses if len(lapses) > 1 else [lapse for lapse in lapses if len(set(lapse)) < _LASTING_NIGHTS]
    counts = count_verdicts([past for _, past in runs])
    state, words, is_flagged = _state(points, flakes, readings, counts)
    if state == "failing" and len(points) < len(subject.points):
        words += " with its scenario as it is now"
    if absence and not is_flagged:
        nights_missed = len(absence.nights) + (state == "undelivered")
        state, words, is_flagged = "undelivered", absence.words, nights_missed >= _UNDELIVERED_NIGHTS
    return {
        "state": state,
        "flagged": is_flagged,
        "words": words,
        "nights": len(recent),
        "flakes": len(flakes),
        **counts,
    }


def count_verdicts(runs: Sequence[PastRun]) -> dict[str, int]:
    delivered, failed = sum(map(is_delivered, runs)), sum(map(_has_failed, runs))
    return {"passed": delivered - failed, "failed": failed, "undelivered": len(runs) - delivered}


def _has_failed(past: PastRun) -> bool:
    return bool(past.result["verdict"] == Verdict.FAIL)


def _unchanged(runs: Sequence[Dated], readings: set[str]) -> Iterator[list[Dated]]:
    """Stretches of one seed's runs in which nothing on record changed."""
    by_seed: dict[int, list[list[Dated]]] = defaultdict(list)
    for night, past in runs:
        stretches = by_seed[past.result["seed"]]
        if not stretches or changes_between(stretches[-1][-1][1], past, readings):
            stretches.append([])
        stretches[-1].append((night, past))
    return itertools.chain.from_iterable(by_seed.values())


def _lapses(runs: Sequence[Dated]) -> Iterator[list[Night]]:
    """The nights of each failure that went away by itself. One with no pass before it may have been repaired."""
    streaks = [
        (failed, [n for n, _ in own]) for failed, own in itertools.groupby(runs, lambda run: _has_failed(run[1]))
    ]
    for number, (failed, nights) in enumerate(streaks[:-1]):
        if failed and (number or len(streaks) > 2 or nights[-1] == streaks[1][1][0]):
            yield nights


def _state(
    points: Sequence[Point], flakes: Sequence[list[Night]], readings: set[str], counts: dict[str, int]
) -> tuple[str, str, bool]:
    if unseen := list(itertools.takewhile(lambda point: not point.delivered, reversed(points))):
        last, nights = unseen[0].runs[-1].result, len({point.night for point in unseen})
        words = f"has not been delivered since the night {unseen[-1].night.name}; its last run is {last['verdict']}"
        words += "".join(f": {reason}" for reason in last["reasons"][:1])
        if nights >= _UNDELIVERED_NIGHTS or len(unseen) == len(points):
            return "undelivered", words, True
        earlier = _state(points[: -len(unseen)], flakes, readings, counts)
        return earlier if earlier[2] else ("undelivered", words, False)
    judged = [point for point in points if point.delivered]
    failing = list(itertools.takewhile(lambda point: any(map(_has_failed, point.delivered)), reversed(judged)))[::-1]
    if flakes and not _fails_for_good(judged, flakes):
        words = (
            f"is flaky: it failed and passed again with nothing changed, {_times(len(flakes))}, last in the night "
            f"{max(max(nights) for nights in flakes).name}; {counts['failed']} of its last "
            f"{counts['failed'] + counts['passed']} delivered runs failed"
        )
        return "flaky", words, True
    if not failing:
        return "passing", "passes", False
    seeds = sorted({past.result["seed"] for past in judged[-1].delivered if _has_failed(past)})
    is_by_seed = len(seeds) < len({past.result["seed"] for past in judged[-1].delivered})
    fails = f"fails with seed {', '.join(map(str, seeds))}" if is_by_seed else "fails"
    if len(failing) == len(judged):
        return "failing", f"{fails}, and has had no night without a failure", True
    first = next(filter(_has_failed, failing[0].delivered))
    passes = [past for point in judged[: -len(failing)] for past in point.delivered if not _has_failed(past)]
    changes = changes_between(passes[-1], first, readings)
    if not any(past.result["seed"] == first.result["seed"] for past in passes):
        changes.append("the seed")
    return "regressed", f"{fails} since the night {failing[0].night.name}; {describe_changes(changes)}", True


def _fails_for_good(points: Sequence[Point], flakes: Sequence[list[Night]]) -> bool:
    """Every run has failed, for longer than any flake did."""
    streak = itertools.takewhile(lambda point: all(map(_has_failed, point.delivered)), reversed(points))
    return len({point.night for point in streak}) >= max(_LASTING_NIGHTS, *(len(set(nights)) + 1 for nights in flakes))


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
