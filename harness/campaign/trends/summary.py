"""Trends as lines for a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from twinrig.campaign.trends.alerts import cautions_of
from twinrig.campaign.trends.grouping import MARGIN
from twinrig.campaign.trends.series import state_of
from twinrig.config.units import show
from twinrig.release.gate.answer import counted
from twinrig.util.tables import aligned
from twinrig.util.text import without_controls

_BARS = "▁▂▃▄▅▆▇█"
_SPARK_NIGHTS = 20
_SPARK_SHARE = 0.1  # of its size: the least range of a spark line, or noise would fill it


def summarise_trends(document: Mapping[str, Any], in_full: bool = False) -> str:
    """Unless `in_full`, a test shows its margins, and those other figures that move."""
    nights, flags = document["nights"], document["flags"]
    span = " to ".join(dict.fromkeys([nights[0]["name"], nights[-1]["name"]]))
    lines = [
        f"{counted(len(flags), 'flag') if flags else 'Nothing is flagged'} in {counted(document['runs'], 'run')} of "
        f"{counted(len(nights), 'night')}, {span}"
    ]
    lines += [f"  {f['kind'].upper():11} {f['test']} on {f['rig']} ({f['source']}): {f['words']}" for f in flags]
    lines += [f"  {caution}" for caution in cautions_of(document)]
    for rig in document["rigs"]:
        lines += ["", *_rig_lines(rig, in_full)]
    lines += ["", *(f"Left out: {reason}" for reason in document["left_out"])] if document["left_out"] else []
    return "\n".join(without_controls(line).rstrip() for line in lines)


def describe_counts(counts: Mapping[str, Any]) -> str:
    words = {"passed": "passed", "failed": "failed", "undelivered": "not delivered"}
    return ", ".join(f"{counts[key]} {word}" for key, word in words.items() if counts[key])


def describe_form(rig: Mapping[str, Any]) -> str:
    """The form is told only where the source does not tell it."""
    return str(rig["source"]) + f", as {rig['form']}" * (rig["form"] not in ("bench", "sim", rig["source"]))


def _rig_lines(rig: Mapping[str, Any], in_full: bool) -> Iterator[str]:
    yield f"{rig['rig']} ({describe_form(rig)})"
    for one in rig["firmwares"][-3:]:
        nights = f"{counted(one['nights'], 'night')} from {one['first_night']}"
        yield f"  firmware {one['firmware'] or 'unknown'}: {nights}; {describe_counts(one)}"
    for change in rig["parameter_changes"][-3:]:
        yield f"  {change['name']} went from {change['before']} to {change['after']} in the night {change['night']}"
    yield from _table([one for one in rig["series"] if in_full or one["kind"] != "drive parameter" or _moves(one)], 2)
    for test in rig["tests"]:
        verdicts = test["verdicts"]
        state = "no longer run" if test["retired"] else verdicts["state"]
        nights = counted(verdicts["nights"], "night").removeprefix("1 ")
        yield f"  {test['test']}: {state}; {describe_counts(verdicts)} in the last {nights}"
        shown = [one for one in test["series"] if in_full or one["kind"] == MARGIN or _moves(one)]
        yield from _table([one for one in shown if one["judged_nights"]], 4)


def _moves(series: Mapping[str, Any]) -> bool:
    return bool(series["step"] or series["drift"])


def _table(series: Sequence[Mapping[str, Any]], indent: int) -> list[str]:
    rows = [
        (one["kind"], one["name"], show(one["middle"][-1], one["unit"]), _spark(one["middle"]), state_of(one))
        for one in series
    ]
    return aligned(rows, indent)


def _spark(values: Sequence[float]) -> str:
    values = values[-_SPARK_NIGHTS:]
    low, high = min(values), max(values)
    span = max(high - low, _SPARK_SHARE * max(abs(low), abs(high))) or 1.0
    return "".join(_BARS[round((0.5 + (value - (low + high) / 2) / span) * (len(_BARS) - 1))] for value in values)
