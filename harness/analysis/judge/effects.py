"""Each attempt at each action, with its outcome, and what they mean for the verdict."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from twinrig.analysis.judge.authority import findings_in
from twinrig.analysis.judge.values import margins_of
from twinrig.config.expressions import parse_condition
from twinrig.config.units import show
from twinrig.record.reader import RunFolder
from twinrig.schema.authority import Outcome, effect_row

Attempts = Sequence[Mapping[str, Any]]


def judge_effects(record: RunFolder) -> list[dict[str, Any]]:
    attempts = [attempt for planned in record.plan["effects"] for attempt in _attempts(record, planned)]
    return sorted(attempts, key=lambda attempt: attempt["time_s"])


def _attempts(record: RunFolder, planned: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    signals, name = record.running, planned["name"]
    numbers, attempts, outcomes = (signals[effect_row(name, key)] for key in ("number", "attempt", "outcome"))
    starts = np.flatnonzero((np.diff(numbers, prepend=0) != 0) | (np.diff(attempts, prepend=0) != 0))
    ends, times = np.flatnonzero(outcomes), signals["time"]
    is_unmet = margins_of(record, parse_condition(planned["postcondition"], signals.units)) < 0
    for index, start in enumerate(starts):
        has_ended = index < len(ends)
        end = ends[index] if has_ended else signals.rows - 1
        at_end = signals.row(end)
        yield {
            "id": f"{name}-{numbers[start]:.0f}.{attempts[start]:.0f}",
            "name": name,
            "attempt": int(attempts[start]),
            "time_s": float(times[start]),
            **{key: planned[key] for key in ("postcondition", "sensor", "deadline_s", "idempotent")},
            "outcome": (Outcome(int(outcomes[end])) if has_ended else Outcome.UNKNOWN).name.lower(),
            "outcome_at_s": float(times[end]),
            "cut_short": not has_ended,
            "was_needed": bool(is_unmet[: end + 1].any()),
            "readback": {signal: at_end[signal] for signal in planned["signals"] if signal in signals},
            "allowed": findings_in(record, int(start)) if "authority" in record.plan else None,
        }


def undelivered(record: RunFolder, attempts: Attempts) -> Iterator[str]:
    for planned in record.plan["effects"]:
        own = [attempt for attempt in attempts if attempt["name"] == planned["name"]]
        if not own and (not planned["optional"] or planned["expect"] != "confirmed"):
            yield f"the action {planned['name']} was never commanded, so its effect was not read back"
        if (
            own
            and not planned["optional"]
            and all(one["outcome"] == "confirmed" and not one["was_needed"] for one in own)
        ):
            yield (
                f"the postcondition of {planned['name']} held from the start, so the action showed nothing. "
                "Check its `when`"
            )
        if own and own[-1]["cut_short"]:
            yield f"the run ended before the outcome of {own[-1]['id']} was known"


def broken(record: RunFolder, attempts: Attempts) -> Iterator[str]:
    for planned in record.plan["effects"]:
        own = [attempt for attempt in attempts if attempt["name"] == planned["name"] and not attempt["cut_short"]]
        for attempt in [attempt for attempt in own if attempt["outcome"] not in ("confirmed", planned["expect"])][:1]:
            yield f"the action {describe_attempt(attempt)}: {attempt['postcondition']} was not confirmed"
        if own and all(attempt["outcome"] == "confirmed" != planned["expect"] for attempt in own):
            yield f"the action {planned['name']} was expected to end as {planned['expect']}, and never did"


def describe_attempt(attempt: Mapping[str, Any]) -> str:
    began, ended = show(attempt["time_s"], "s"), show(attempt["outcome_at_s"], "s")
    return f"{attempt['id']}, {'retried' if attempt['attempt'] > 1 else 'commanded'} at {began}, " + (
        f"ended as {attempt['outcome']} at {ended}"
    )
