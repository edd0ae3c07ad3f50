"""Turns the trends that need attention into flags, ordered by urgency."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta

from twinrig.analysis.history import PastRun
from twinrig.campaign.trends.flakiness import classify_verdicts
from twinrig.campaign.trends.grouping import TestHistory, expected_to_pass, group_by_test
from twinrig.campaign.trends.metrics import margins
from twinrig.campaign.trends.model import INCONCLUSIVE, Flag, NightsLeft, Series, VerdictTrend
from twinrig.campaign.trends.series import series_of

_RETIRED_AFTER = timedelta(days=14)  # from a test's last night to the newest night of any test
_URGENCY = ("eroding", "regressed", "stepped", "flaky", "failing", INCONCLUSIVE)


def flags_of(history: Sequence[PastRun]) -> list[Flag]:
    """Return the flags on verdicts and margins, the most urgent first."""
    return by_urgency(
        flag
        for test in active_tests(group_by_test(expected_to_pass(history)))
        for flag in flags_of_test(test, classify_verdicts(test), series_of(test.points, margins, test.scenario_hash))
    )


def active_tests(tests: Sequence[TestHistory]) -> list[TestHistory]:
    """Drop the tests that are no longer run, which would otherwise stay flagged for ever."""
    newest = max((test.points[-1].night.started for test in tests), default=None)
    return [test for test in tests if newest and newest - test.points[-1].night.started <= _RETIRED_AFTER]


def flags_of_test(test: TestHistory, verdicts: VerdictTrend, all_series: Sequence[Series]) -> Iterator[Flag]:
    def flag(kind: str, message: str, margin: str | None = None, left: NightsLeft | None = None) -> Flag:
        one_line = " ".join(message.split())
        return Flag(kind=kind, **test.rig._asdict(), test=test.test, margin=margin, nights_left=left, message=one_line)

    if verdicts.flagged:
        yield flag(verdicts.state, f"the test {verdicts.message}")
    for series in all_series:
        if (drift := series.drift) and drift.flagged:
            yield flag("eroding", f"the margin of {series.name} {drift.message}", series.name, drift.nights_left)
        if (step := series.step) and step.flagged:
            yield flag("stepped", f"the margin of {series.name} {step.message}", series.name)


def by_urgency(flags: Iterable[Flag]) -> list[Flag]:
    return sorted(
        flags, key=lambda flag: (_URGENCY.index(flag.kind), flag.nights_left.estimate if flag.nights_left else 0)
    )
