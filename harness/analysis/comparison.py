"""Compares each measurement and margin between two sets of runs."""

import fnmatch
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from twinrig.analysis.run import Run, open_run
from twinrig.analysis.settings import changed_settings
from twinrig.analysis.summary import display_unit_of
from twinrig.config.document import suggest
from twinrig.config.units import DisplayUnit, Quantity, parse_quantity
from twinrig.record.analyses.comparison import ComparedFigure, Comparison
from twinrig.record.events import RunBlocked
from twinrig.record.reader import PLAN_FILE
from twinrig.record.verdict import Verdict
from twinrig.sdk.link import SOURCES
from twinrig.util.errors import ConfigError, FileError
from twinrig.util.reason_codes import ReasonCode

_FALSE_ALARM_PROBABILITY = 0.01  # the probability of any false alarm when nothing has changed
_SIGMAS = 3.0
_INCONCLUSIVE_SIGMAS = 10.0  # a change this large is never reported as none, even within Student's bound
# The resolution in real time, where a few runs can agree exactly by chance although the ticks have jitter.
_RESOLUTION_TICKS, _RESOLUTION_FRACTION = 2, 0.01


@dataclass(frozen=True)
class Tolerance:
    pattern: str
    amount: Quantity

    @classmethod
    def parse(cls, text: str) -> "Tolerance":
        pattern, _, given = text.rpartition("=")
        try:
            amount = parse_quantity(given)
            if amount.value < 0 or not (pattern or "%" in given):
                raise ConfigError("must be a percentage, or NAME=AMOUNT such as 'rise-time=5 ms', and not negative.")
        except ConfigError as error:
            raise FileError(f"--tolerance {text}: it {error}") from None
        return cls(pattern.strip() or "*", amount)

    def covers(self, name: str) -> bool:
        return name == self.pattern or fnmatch.fnmatchcase(name, self.pattern)

    def around(self, value: float, unit: str) -> float:
        try:
            return self.amount.value * abs(value) if "%" in self.amount.text else self.amount.to(unit)
        except ConfigError as error:
            raise FileError(f"--tolerance {self.pattern}: it {error}") from None


class _Figure(NamedTuple):
    test: str
    kind: Literal["measurement", "margin"]
    name: str
    unit: str


def runs_in(folder: Path) -> list[Run]:
    if not (found := sorted(plan.parent for plan in folder.rglob(PLAN_FILE))):
        raise FileError(f"{folder}: contains no run. Name a folder that `twinrig run --runs` wrote to.")
    return [open_run(path) for path in found]


def compare(before: Sequence[Run], after: Sequence[Run], tolerances: Sequence[Tolerance] = ()) -> Comparison:
    """Return the comparison document. If several tolerances match a figure, the last applies. Raises FileError."""
    if {run.path.resolve() for run in before} & {run.path.resolve() for run in after}:
        raise FileError("the two sets share runs, which would hide a change. Name two separate folders.")
    sides = [_by_test(runs) for runs in (before, after)]
    left_out = [
        f"{run.path.name} is {run.verdict}, so it is left out" for run in (*before, *after) if not _is_valid(run)
    ]
    gaps: list[str] = []
    pairs: dict[str, list[list[Run]]] = {}
    for test in dict.fromkeys([*sides[0], *sides[1]]):
        pair = [[run for run in side.get(test, ()) if _is_valid(run)] for side in sides]
        gaps += [f"{test} has no valid run in {name}" for name, runs in zip("AB", pair, strict=True) if not runs]
        pairs |= {test: pair} if all(pair) else {}
    values = {test: [_values_by_figure(runs) for runs in pair] for test, pair in pairs.items()}
    baseline = [figure for old, _ in values.values() for figure in old]
    names = {figure.name for figure in baseline}
    for pattern in (one.pattern for one in tolerances if names and not any(map(one.covers, names))):
        raise FileError(f"--tolerance {pattern}: no figure has that name. {suggest(pattern, names)}")
    compared: list[ComparedFigure] = []
    for test, (old, new) in values.items():
        gaps += [f"{test}: {one.name} is only in {'A' if one in old else 'B'}" for one in old.keys() ^ new.keys()]
        for figure in (figure for figure in old if figure in new):
            tolerance = next((one for one in reversed(tolerances) if one.covers(figure.name)), None)
            compared.append(_compare_figure(figure, old[figure], new[figure], pairs[test], tolerance, len(baseline)))
    gaps += [
        f"{one.test}: {one.name} differs, and too few runs show its spread. Repeat them, or give --tolerance"
        for one in compared
        if one.changed is None
    ]
    verdicts = list(_changed_verdicts(*sides))
    is_changed = bool(verdicts) or any(one.changed for one in compared)
    sources = [run.source for run in (*before, *after) if _is_valid(run)]
    return Comparison.create(
        verdict="changed" if is_changed else "incomplete" if gaps or not compared else "unchanged",
        source=min(sources, key=SOURCES.index, default="simulated"),
        runs=[len(before), len(after)],
        figures=compared,
        verdicts=verdicts,
        gaps=gaps or ([] if compared else ["the runs have no measurement or margin to compare"]),
        left_out=left_out,
        settings=changed_settings(pairs),
    )


def _is_valid(run: Run) -> bool:
    return run.verdict in (Verdict.PASS, Verdict.FAIL)


def _reached_the_drive(run: Run) -> bool:
    """Whether the verdict is about the drive. A failure to arm is, but a forgotten --arm is not."""
    refusals = {event.code for event in run.record.events_of(RunBlocked)}
    is_unarmed = run.verdict == Verdict.BLOCKED and bool(refusals & {ReasonCode.NOT_ARMED, ReasonCode.ACTION_NOT_ARMED})
    return run.verdict != Verdict.INVALID and not is_unarmed


def _by_test(runs: Sequence[Run]) -> dict[str, list[Run]]:
    grouped: dict[str, list[Run]] = {}
    for run in runs:
        grouped.setdefault(run.evaluation.title, []).append(run)
    return grouped


def _values_by_figure(runs: Sequence[Run]) -> dict[_Figure, list[float]]:
    values: dict[_Figure, list[float]] = {}
    for result in (run.evaluation for run in runs):
        taken = [(_Figure(result.title, "measurement", one.name, one.unit), one.value) for one in result.measurements]
        taken += [(_Figure(result.title, "margin", one.name, one.unit), one.margin) for one in result.checks]
        for figure, value in taken:
            if value is not None:
                values.setdefault(figure, []).append(value)
    return values


def _display_unit(figure: _Figure, run: Run) -> DisplayUnit | None:
    items = run.evaluation.checks if figure.kind == "margin" else run.evaluation.measurements
    return next((display_unit_of(one) for one in items if one.name == figure.name), None)


def _compare_figure(
    figure: _Figure, old: list[float], new: list[float], pair: list[list[Run]], tolerance: Tolerance | None, count: int
) -> ComparedFigure:
    """Without a tolerance, a change must exceed both three standard deviations and Student's bound on the means."""
    from scipy.special import stdtrit

    before, after, degrees_of_freedom = float(np.mean(old)), float(np.mean(new)), len(old) + len(new) - 2
    spread = (
        math.sqrt((len(old) * np.var(old) + len(new) * np.var(new)) / degrees_of_freedom)
        if degrees_of_freedom
        else None
    )
    plans = [run.record.plan for runs in pair for run in runs]
    is_realtime, size = any(plan.realtime for plan in plans), max(abs(before), abs(after))
    allowed = (
        max(_RESOLUTION_FRACTION * size, _RESOLUTION_TICKS * plans[0].period_s * (figure.unit == "s"))
        if is_realtime
        else 0.0
    )
    is_known = spread is not None or (not is_realtime and plans[0].seed == plans[1].seed)
    suspect = math.inf
    if tolerance:
        allowed, is_known = tolerance.around(before, figure.unit), True
    elif spread:
        bound = stdtrit(degrees_of_freedom, 1 - _FALSE_ALARM_PROBABILITY / 2 / count) * math.sqrt(
            1 / len(old) + 1 / len(new)
        )
        allowed, suspect = max(allowed, spread * max(_SIGMAS, bound)), max(allowed, spread * _INCONCLUSIVE_SIGMAS)
    is_beyond = abs(after - before) > allowed + 1e-9 * size
    is_undecided = not is_known if is_beyond else abs(after - before) > suspect + 1e-9 * size
    return ComparedFigure(
        **figure._asdict(),
        display_unit=_display_unit(figure, pair[0][0]),
        before=before,
        after=after,
        change=after - before,
        spread=spread,
        counts=(len(old), len(new)),
        allowed=allowed,
        by="tolerance" if tolerance else "spread",
        changed=None if is_undecided else bool(is_beyond),
    )


def _changed_verdicts(before: Mapping[str, list[Run]], after: Mapping[str, list[Run]]) -> Iterator[str]:
    """Yield the tests whose verdicts changed. A drive that now trips a limit gives no figures to compare."""
    for test in (test for test in before if test in after):
        old, new = ({run.verdict for run in side[test] if _reached_the_drive(run)} for side in (before, after))
        if old and new and (new - old or Verdict.FAIL in old - new):
            reason = next((f": {run.reasons[0]}" for run in after[test] if run.verdict not in old and run.reasons), "")
            yield f"{test} was {' or '.join(sorted(old))}, and is now {' or '.join(sorted(new))}{reason}"
