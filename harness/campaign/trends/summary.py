"""Trends as text: the terminal output, and the phrases that the HTML report shares with it."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from twinrig.campaign.trends.change_detection import MIN_NIGHTS
from twinrig.campaign.trends.model import (
    DRIVE_PARAMETER,
    INCONCLUSIVE,
    MARGIN,
    TWIN_RESIDUAL,
    RigTrend,
    Series,
    TrendsDocument,
    VerdictCounts,
    VerdictTrend,
)
from twinrig.release.gate.answer import counted
from twinrig.util.tables import aligned
from twinrig.util.text import without_controls

_LABELS = {INCONCLUSIVE: "inconclusive", TWIN_RESIDUAL: "twin residual"}
_STALE_DAYS = 4  # longer than a weekend
_SPARKLINE_BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE_NIGHTS = 20
_MIN_SPARKLINE_RANGE = 0.1  # relative to the values, so that noise does not fill the whole height


def summarise_trends(document: TrendsDocument, all_metrics: bool = False) -> str:
    """Return the terminal output. By default a test shows its margins, and other metrics only if they change."""
    nights, flags = document.nights, document.flags
    span = " to ".join(dict.fromkeys([nights[0].name, nights[-1].name]))
    found = counted(len(flags), "flag") if flags else "Nothing is flagged"
    lines = [f"{found} in {counted(document.run_count, 'run')} of {counted(len(nights), 'night')}, {span}"]
    lines += [f"  {label(one.kind).upper():12} {one.test} on {one.rig} ({one.source}): {one.message}" for one in flags]
    lines += [f"  {caveat}" for caveat in caveats_of(document)]
    for rig in document.rigs:
        lines += ["", *_rig_lines(rig, all_metrics)]
    if document.omitted:
        lines += ["", *(f"Omitted: {reason}" for reason in document.omitted)]
    return "\n".join(without_controls(line).rstrip() for line in lines)


def caveats_of(document: TrendsDocument) -> Iterator[str]:
    """Yield the reasons why a problem may exist without being flagged."""
    age = datetime.fromisoformat(document.created) - datetime.fromisoformat(document.nights[-1].started)
    tests = [test for rig in document.rigs for test in rig.tests]
    active = [test for test in tests if not test.retired]
    margins = [series for test in active for series in test.series if series.kind == MARGIN]
    if age.days >= _STALE_DAYS:
        yield f"The last night was {age.days} days before this report."
    if count := sum(test.verdicts.state == INCONCLUSIVE for test in active):
        yield f"{counted(count, 'test')} had no conclusive run in the last night."
    if count := sum(0 < series.analysed_nights < MIN_NIGHTS for series in margins):
        yield f"Drift detection needs {MIN_NIGHTS} nights, so it was skipped for {counted(count, 'margin')}."
    if count := len(tests) - len(active):
        yield f"No longer run, and so not flagged: {counted(count, 'test')}."
    if document.omitted:
        yield "Some data is omitted, as listed below."


def label(stored_value: str) -> str:
    """Return the term that is shown for a stored state or kind."""
    return _LABELS.get(stored_value, stored_value)


def describe_counts(counts: VerdictCounts) -> str:
    named = {"passed": counts.passed, "failed": counts.failed, "inconclusive": counts.inconclusive}
    return ", ".join(f"{count} {name}" for name, count in named.items() if count)


def describe_recent_counts(verdicts: VerdictTrend) -> str:
    return f"{describe_counts(verdicts)} in the last {counted(verdicts.nights, 'night').removeprefix('1 ')}"


def describe_source(rig: RigTrend) -> str:
    """Return the rig's source, with its form unless the source implies it."""
    return rig.source if rig.form in ("bench", "sim", rig.source) else f"{rig.source}, as {rig.form}"


def describe_trend(series: Series) -> str:
    if series.drift:
        return "eroding" if series.drift.flagged else "rising" if series.drift.slope_per_night > 0 else "falling"
    if series.step:
        return "stepped"
    return "no trend" if series.analysed_nights >= MIN_NIGHTS else "too few nights"


def _rig_lines(rig: RigTrend, all_metrics: bool) -> Iterator[str]:
    yield f"{rig.rig} ({describe_source(rig)})"
    for one in rig.firmwares[-3:]:
        nights = f"{counted(one.nights, 'night')} from {one.first_night}"
        yield f"  firmware {one.firmware or 'unknown'}: {nights}; {describe_counts(one)}"
    for change in rig.parameter_changes[-3:]:
        yield f"  {change.name} changed from {change.before} to {change.after} in {change.night}"
    yield from _table([one for one in rig.series if all_metrics or one.kind != DRIVE_PARAMETER or _changes(one)], 2)
    for test in rig.tests:
        state = "no longer run" if test.retired else label(test.verdicts.state)
        yield f"  {test.test}: {state}; {describe_recent_counts(test.verdicts)}"
        shown = [one for one in test.series if all_metrics or one.kind == MARGIN or _changes(one)]
        yield from _table([one for one in shown if one.analysed_nights], 4)


def _changes(series: Series) -> bool:
    return bool(series.step or series.drift)


def _table(all_series: Sequence[Series], indent: int) -> list[str]:
    rows = [
        (
            label(series.kind),
            series.name,
            series.show(series.median[-1]),
            _sparkline(series.median),
            describe_trend(series),
        )
        for series in all_series
    ]
    return aligned(rows, indent)


def _sparkline(values: Sequence[float]) -> str:
    values = values[-_SPARKLINE_NIGHTS:]
    low, high = min(values), max(values)
    span = max(high - low, _MIN_SPARKLINE_RANGE * max(abs(low), abs(high))) or 1.0
    heights = (0.5 + (value - (low + high) / 2) / span for value in values)
    return "".join(_SPARKLINE_BARS[round(height * (len(_SPARKLINE_BARS) - 1))] for height in heights)
