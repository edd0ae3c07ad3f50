"""Evaluates each attempt at an action whose effect is read back, and what that means for the verdict."""

from collections.abc import Iterator, Sequence

import numpy as np

from twinrig.analysis.judge.authority import decision_in
from twinrig.analysis.judge.values import margins_of
from twinrig.analysis.summary import describe_attempt
from twinrig.config.expressions import parse_condition
from twinrig.record.plan import PlannedEffect
from twinrig.record.reader import RunFolder
from twinrig.record.result import EffectAttempt
from twinrig.schema.authority import Outcome, effect_row


def judge_effects(record: RunFolder) -> list[EffectAttempt]:
    attempts = [attempt for planned in record.plan.effects for attempt in _attempts(record, planned)]
    return sorted(attempts, key=lambda attempt: attempt.time_s)


def _attempts(record: RunFolder, planned: PlannedEffect) -> Iterator[EffectAttempt]:
    signals, name, authority = record.running, planned.name, record.plan.authority
    numbers, attempts, outcomes = (signals[effect_row(name, key)] for key in ("number", "attempt", "outcome"))
    starts = np.flatnonzero((np.diff(numbers, prepend=0) != 0) | (np.diff(attempts, prepend=0) != 0))
    ends, times = np.flatnonzero(outcomes), signals["time"]
    is_unmet = margins_of(record, parse_condition(planned.postcondition, signals.units)) < 0
    for index, start in enumerate(starts):
        has_ended = index < len(ends)
        end = ends[index] if has_ended else signals.rows - 1
        at_end = signals.row(end)
        yield EffectAttempt(
            id=f"{name}-{numbers[start]:.0f}.{attempts[start]:.0f}",
            name=name,
            attempt=int(attempts[start]),
            time_s=float(times[start]),
            postcondition=planned.postcondition,
            **planned.model_dump(include={"written"}, exclude_unset=True),
            sensor=planned.sensor,
            deadline_s=planned.deadline_s,
            idempotent=planned.idempotent,
            outcome=(Outcome(int(outcomes[end])) if has_ended else Outcome.UNKNOWN).name.lower(),
            outcome_at_s=float(times[end]),
            cut_short=not has_ended,
            was_needed=bool(is_unmet[: end + 1].any()),
            readback={signal: at_end[signal] for signal in planned.signals if signal in signals},
            allowed=decision_in(record, authority, int(start)) if authority else None,
        )


def not_tested(record: RunFolder, all_attempts: Sequence[EffectAttempt]) -> Iterator[str]:
    for planned in record.plan.effects:
        attempts = [attempt for attempt in all_attempts if attempt.name == planned.name]
        if not attempts:
            if not planned.optional or planned.expect != "confirmed":
                yield f"the action {planned.name} was never commanded, so its effect was not read back"
            continue
        if not planned.optional and all(one.outcome == "confirmed" and not one.was_needed for one in attempts):
            yield (
                f"the postcondition of {planned.name} was true from the start, so the action showed nothing. "
                "Check its `when`"
            )
        if attempts[-1].cut_short:
            yield f"the run ended before the outcome of {attempts[-1].id} was known"


def failures(record: RunFolder, all_attempts: Sequence[EffectAttempt]) -> Iterator[str]:
    for planned in record.plan.effects:
        attempts = [attempt for attempt in all_attempts if attempt.name == planned.name and not attempt.cut_short]
        if wrong := [attempt for attempt in attempts if attempt.outcome not in ("confirmed", planned.expect)]:
            yield f"the action {describe_attempt(wrong[0])}: {wrong[0].shown('postcondition')} was not confirmed"
        if attempts and planned.expect != "confirmed" and all(one.outcome == "confirmed" for one in attempts):
            yield f"the action {planned.name} was expected to end as {planned.expect}, and never did"
