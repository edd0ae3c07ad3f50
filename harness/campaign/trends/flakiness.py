"""Classifies a test's recent verdicts as passing, failing, regressed, flaky or inconclusive."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from twinrig.analysis.history import PastRun
from twinrig.campaign.trends.absences import Absence
from twinrig.campaign.trends.grouping import Night, Point, TestHistory, is_conclusive
from twinrig.campaign.trends.model import INCONCLUSIVE, VerdictCounts, VerdictTrend
from twinrig.campaign.trends.setup_changes import changes_between, describe_changes, volatile_parameters
from twinrig.record.verdict import Verdict

_RECENT_NIGHTS = 30
_PERSISTENT_NIGHTS = 3  # a single failure that lasts this long counts as a defect that was fixed, not as a flake
_FLAGGED_INCONCLUSIVE_NIGHTS = 2

_DatedRun = tuple[Night, PastRun]
_Failure = list[Night]  # the night of each run in a series of consecutive failures


class _State(NamedTuple):
    name: str
    message: str
    is_flagged: bool


def classify_verdicts(test: TestHistory, absence: Absence | None = None) -> VerdictTrend:
    points = [point for point in test.points if point.scenario_hash == test.scenario_hash]
    recent = sorted({point.night for point in points})[-_RECENT_NIGHTS:]
    runs = [(point.night, past) for point in points if point.night >= recent[0] for past in point.runs]
    conclusive = [(night, past) for night, past in runs if is_conclusive(past)]
    volatile = volatile_parameters(past for _, past in conclusive)
    flakes = [failure for span in _unchanged_spans(conclusive, volatile) for failure in _transient_failures(span)]
    if len(flakes) == 1 and len(set(flakes[0])) >= _PERSISTENT_NIGHTS:
        flakes = []
    counts = count_verdicts([past for _, past in runs])
    state, message, is_flagged = _state_of(points, flakes, volatile, counts)
    if state == "failing" and len(points) < len(test.points):
        message += " since its scenario was edited"
    if absence and not is_flagged:
        missed_nights = len(absence.nights) + (state == INCONCLUSIVE)
        state, message, is_flagged = INCONCLUSIVE, absence.message, missed_nights >= _FLAGGED_INCONCLUSIVE_NIGHTS
    return VerdictTrend(
        **dict(counts), state=state, flagged=is_flagged, message=message, nights=len(recent), flakes=len(flakes)
    )


def count_verdicts(runs: Sequence[PastRun]) -> VerdictCounts:
    conclusive, failed = sum(map(is_conclusive, runs)), sum(map(_has_failed, runs))
    return VerdictCounts(passed=conclusive - failed, failed=failed, inconclusive=len(runs) - conclusive)


def _has_failed(past: PastRun) -> bool:
    return past.result.verdict == Verdict.FAIL


def _unchanged_spans(runs: Sequence[_DatedRun], volatile: set[str]) -> Iterator[list[_DatedRun]]:
    """Split each seed's runs at every recorded change."""
    by_seed: dict[int, list[list[_DatedRun]]] = defaultdict(list)
    for night, past in runs:
        spans = by_seed[past.result.seed]
        if not spans or changes_between(spans[-1][-1][1], past, volatile):
            spans.append([])
        spans[-1].append((night, past))
    return itertools.chain.from_iterable(by_seed.values())


def _transient_failures(runs: Sequence[_DatedRun]) -> Iterator[_Failure]:
    """Yield each failure that was followed by a pass.

    A failure at the very start may have been fixed. It counts only if it recurs, or passes within the same night.
    """
    groups = itertools.groupby(runs, lambda run: _has_failed(run[1]))
    streaks = [(has_failed, [night for night, _ in group]) for has_failed, group in groups]
    for index, (has_failed, nights) in enumerate(streaks[:-1]):
        if has_failed and (index or len(streaks) > 2 or nights[-1] == streaks[1][1][0]):
            yield nights


def _state_of(points: Sequence[Point], flakes: Sequence[_Failure], volatile: set[str], counts: VerdictCounts) -> _State:
    if inconclusive := list(itertools.takewhile(lambda point: not point.conclusive_runs, reversed(points))):
        last = inconclusive[0].runs[-1].result
        message = f"has had no conclusive run since {inconclusive[-1].night.name}; its last run is {last.verdict}"
        message += f": {last.reasons[0]}" if last.reasons else ""
        night_count = len({point.night for point in inconclusive})
        if night_count >= _FLAGGED_INCONCLUSIVE_NIGHTS or len(inconclusive) == len(points):
            return _State(INCONCLUSIVE, message, True)
        earlier = _state_of(points[: -len(inconclusive)], flakes, volatile, counts)
        return earlier if earlier.is_flagged else _State(INCONCLUSIVE, message, False)
    conclusive = [point for point in points if point.conclusive_runs]
    if flakes and not _fails_persistently(conclusive, flakes):
        times = {1: "once", 2: "twice"}.get(len(flakes), f"{len(flakes)} times")
        message = (
            f"is flaky: {times}, it failed and then passed with nothing changed, most recently in "
            f"{max(map(max, flakes)).name}; {counts.failed} of its last {counts.failed + counts.passed} "
            "conclusive runs failed"
        )
        return _State("flaky", message, True)
    return _state_without_flakes(conclusive, volatile)


def _state_without_flakes(points: Sequence[Point], volatile: set[str]) -> _State:
    failing = list(itertools.takewhile(lambda point: any(map(_has_failed, point.runs)), reversed(points)))[::-1]
    if not failing:
        return _State("passing", "passes", False)
    seeds = sorted({past.result.seed for past in points[-1].runs if _has_failed(past)})
    has_passing_seed = len(seeds) < len({past.result.seed for past in points[-1].conclusive_runs})
    with_seeds = f" with seed {', '.join(map(str, seeds))}" if has_passing_seed else ""
    if len(failing) == len(points):
        nights = len({point.night for point in points})
        when = "the only night" if nights == 1 else f"each of the {nights} nights"
        return _State("failing", f"failed{with_seeds} in {when} in which it had a result", True)
    first_failure = next(filter(_has_failed, failing[0].runs))
    passes = [past for point in points[: -len(failing)] for past in point.conclusive_runs if not _has_failed(past)]
    changes = changes_between(passes[-1], first_failure, volatile)
    if not any(past.result.seed == first_failure.result.seed for past in passes):
        changes.append("the seed")
    return _State(
        "regressed", f"has failed{with_seeds} since {failing[0].night.name}; {describe_changes(changes)}", True
    )


def _fails_persistently(points: Sequence[Point], flakes: Sequence[_Failure]) -> bool:
    """Whether every recent run has failed, for longer than any flake lasted."""
    streak = itertools.takewhile(lambda point: all(map(_has_failed, point.conclusive_runs)), reversed(points))
    longest_flake = max(len(set(nights)) for nights in flakes)
    return len({point.night for point in streak}) >= max(_PERSISTENT_NIGHTS, longest_flake + 1)
