"""Tabulates the runs of a matrix or a sweep by level, and finds the levels between which the verdict changes."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from twinrig.analysis import summary
from twinrig.config.units import Quantity, parse_quantity
from twinrig.record.result import CheckResult, MeasurementResult, RunResult
from twinrig.record.verdict import Verdict
from twinrig.util.errors import ConfigError
from twinrig.util.reason_codes import ReasonCode
from twinrig.util.tables import aligned

Judged = CheckResult | MeasurementResult
SWEEP = "sweep.id"  # the label of a sweep's runs
REPEAT_KEYS = ("seed", "episode")  # they only select random draws
CONCLUSIVE = (Verdict.PASS, Verdict.FAIL)
_IDENTITY_LABELS = ("build", "firmware", "asset", SWEEP)  # runs that differ in these are not repeats of each other
_LATENESS = {ReasonCode.TIMING_BUDGET_EXCEEDED, ReasonCode.RECEIVE_BACKLOG}
_MAX_COLUMNS = 6  # of margins
_MAX_BOUNDARY_LINES = 12  # for each key


def was_late(result: RunResult) -> bool:
    """Whether a run is invalid because the computer did not keep real time, which says nothing about its level."""
    return result.verdict == Verdict.INVALID and not _LATENESS.isdisjoint(result.reason_codes)


def combined_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    """One valid failure shows that a level fails. It passes only if every run did."""
    found = set(verdicts)
    return Verdict.FAIL if Verdict.FAIL in found else max(found, key=lambda verdict: verdict.exit_code)


def faults_without_effect(results: Sequence[RunResult]) -> list[str]:
    """Return the faults whose level is varied, and that had an effect in none of these runs."""
    faults = [fault for result in results if result.verdict in CONCLUSIVE for fault in result.faults if fault.is_swept]
    observed = {fault.name for fault in faults if fault.effect == "observed"}
    return list(dict.fromkeys(fault.name for fault in faults if fault.name not in observed))


def clamped_axes(results: Sequence[RunResult]) -> list[str]:
    """Return the axes whose command was clamped in any of the runs that have a result."""
    return list(dict.fromkeys(axis for result in results if result.verdict in CONCLUSIVE for axis in result.clamps))


@dataclass
class Row:
    """One value of each varied key, and the runs that were made with those values."""

    values: dict[str, str]
    results: list[RunResult]  # oldest first

    @cached_property
    def counted(self) -> list[RunResult]:
        """Its runs, except late ones that were made again."""
        return [
            result
            for number, result in enumerate(self.results, 1)
            if not (was_late(result) and any(later.case == result.case for later in self.results[number:]))
        ]

    @property
    def missing_repeats(self) -> int:
        """The number of the matrix's seeds that have no run here."""
        first = self.results[0]
        matrix = first.definition.matrix if first.definition else {}
        listed = math.prod(len(set(matrix[key])) for key in REPEAT_KEYS if key in matrix and key in first.case)
        return max(listed - len({tuple(result.case.items()) for result in self.results}), 0)

    @property
    def verdict(self) -> Verdict:
        verdict = combined_verdict(result.verdict for result in self.counted)
        return Verdict.INVALID if verdict == Verdict.PASS and self.missing_repeats else verdict

    @property
    def tally(self) -> str:
        counts = Counter(result.verdict for result in self.results)
        return ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])

    @property
    def idle_faults(self) -> list[str]:
        return faults_without_effect(self.results)

    @property
    def remarks(self) -> str:
        """Say what failed, why a run has no result, what was clamped, and for which faults it is no evidence."""
        failed = [result for result in self.counted if result.verdict == Verdict.FAIL]
        names = [item.name for result in failed for item in result.judged if item.failed]
        others = [
            result for result in self.counted if result.verdict != Verdict.PASS and not (names and result in failed)
        ]
        parts = [f"failed: {', '.join(dict.fromkeys(names))}"] if names else []
        parts += dict.fromkeys(code for result in others for code in result.reason_codes[:1])
        parts += [f"{self.missing_repeats} of its seeds not run"] if self.missing_repeats else []
        parts += [f"the command of {axis} was clamped" for axis in clamped_axes(self.results)]
        return "; ".join([*parts, *(f"{name} had no effect" for name in self.idle_faults)])

    def worst(self, name: str) -> Judged | None:
        """Return a check or measurement from the valid run in which its margin was smallest."""
        valid = (result for result in self.results if result.verdict in CONCLUSIVE)
        items = [item for result in valid for item in result.judged if item.name == name]
        return min(
            items, key=lambda one: (not one.failed, math.inf if one.margin is None else one.margin), default=None
        )

    def describe_margin(self, name: str) -> str:
        if (item := self.worst(name)) is None:
            return ""
        margin = margin_of(item)
        return summary.check_outcome(item) if margin is None else summary.signed(item, margin)


def margin_of(item: Judged | None) -> float | None:
    """Return a margin whose size means something. That of a test for equality does not."""
    return None if item is None or (isinstance(item, CheckResult) and item.is_logical) else item.margin


@dataclass
class LevelTable:
    """The runs of one scenario on one rig, which differ only in the values of `keys` and in their seeds."""

    results: list[RunResult]

    @cached_property
    def keys(self) -> list[str]:
        return [key for key in self.results[0].case if key not in REPEAT_KEYS]

    @cached_property
    def quantities(self) -> dict[str, dict[str, Quantity]]:
        """For each key whose values are numbers of one dimension: those numbers, by their text."""
        found = {}
        for key in self.keys:
            try:
                parsed = {result.case[key]: parse_quantity(result.case[key]) for result in self.results}
            except ConfigError:
                continue
            if len({quantity.dimension for quantity in parsed.values()}) == 1:
                found[key] = parsed
        return found

    @cached_property
    def rows(self) -> list[Row]:
        """Numbers are in rising order, and other values in the order in which they were run."""
        groups: dict[tuple[str, ...], list[RunResult]] = defaultdict(list)
        for result in sorted(self.results, key=lambda result: result.started):
            groups[tuple(result.case[key] for key in self.keys)].append(result)
        rows = [Row(dict(zip(self.keys, values, strict=True)), results) for values, results in groups.items()]
        ranks: dict[str, dict[str, float]] = {}
        for key in self.keys:
            ranks[key] = {text: rank for rank, text in enumerate(dict.fromkeys(row.values[key] for row in rows))}
            ranks[key] |= {text: quantity.value for text, quantity in self.quantities.get(key, {}).items()}
        return sorted(rows, key=lambda row: [ranks[key][row.values[key]] for key in self.keys])

    @cached_property
    def judged(self) -> dict[str, Judged]:
        """The checks and limits by name: first those that failed somewhere, then those whose margin varies."""
        items: dict[str, list[Judged]] = defaultdict(list)
        for item in (item for result in self.results if result.verdict in CONCLUSIVE for item in result.judged):
            items[item.name].append(item)

        def rank(name: str) -> tuple[bool, bool]:
            return not any(item.failed for item in items[name]), len({item.margin for item in items[name]}) == 1

        return {name: min(items[name], key=lambda item: item.margin is None) for name in sorted(items, key=rank)}

    @property
    def columns(self) -> list[str]:
        return list(self.judged)[:_MAX_COLUMNS]

    @property
    def caption(self) -> str:
        hidden = len(self.judged) - len(self.columns)
        text = "Each margin is the smallest of its row's valid runs."
        return text + (f" {hidden} more are in the runs' own results." if hidden else "")

    def series(self, key: str) -> dict[str, list[Row]]:
        """Group the rows that differ only in `key`. Each group is named by the values of the other keys."""
        groups: dict[str, list[Row]] = defaultdict(list)
        for row in self.rows:
            groups[", ".join(f"{other}={value}" for other, value in row.values.items() if other != key)].append(row)
        return groups

    def boundaries(self) -> Iterator[str]:
        """Say, for each key and each value of the others, where the scenario starts to fail."""
        for key in self.keys:
            series = {name: rows for name, rows in self.series(key).items() if len(rows) > 1}
            for name, rows in itertools.islice(series.items(), _MAX_BOUNDARY_LINES):
                findings = "; ".join(_findings(key, rows, is_ordered=key in self.quantities))
                yield f"{key}{f' (with {name})' if name else ''}: {findings}"
            if len(series) > _MAX_BOUNDARY_LINES:
                yield f"{key}: the table has {len(series) - _MAX_BOUNDARY_LINES} more series"

    def lines(self) -> list[str]:
        """Return the table as text."""
        cells = [
            [*row.values.values(), row.verdict.upper(), row.tally, *map(row.describe_margin, self.columns), row.remarks]
            for row in self.rows
        ]
        return aligned([[*self.keys, "verdict", "runs", *self.columns, ""], *cells])


def _findings(key: str, rows: Sequence[Row], is_ordered: bool) -> Iterator[str]:
    def levels(*verdicts: Verdict) -> str:
        return ", ".join(row.values[key] for row in rows if row.verdict in verdicts)

    valid = [row for row in rows if row.verdict in CONCLUSIVE]
    changes = [pair for pair in itertools.pairwise(valid) if pair[0].verdict != pair[1].verdict]
    if is_ordered and changes:
        for lower, higher in changes:
            passing, failing = (lower, higher) if lower.verdict == Verdict.PASS else (higher, lower)
            yield f"starts to fail at {failing.values[key]}, and passes at {passing.values[key]}"
    else:
        for verb, verdict in (("fails", Verdict.FAIL), ("passes", Verdict.PASS)):
            if all(row.verdict == verdict for row in rows):
                yield f"{verb} at every level"
            elif levels(verdict):
                yield f"{verb} at {levels(verdict)}"
    if unknown := levels(Verdict.INVALID, Verdict.BLOCKED, Verdict.ABORTED):
        yield f"no result at {unknown}"
    if idle := [row.values[key] for row in valid if row.idle_faults]:
        yield f"no evidence for the fault at {', '.join(idle)}"
    if clamped := [row.values[key] for row in valid if clamped_axes(row.results)]:
        yield f"the command was clamped at {', '.join(clamped)}"


def level_tables(results: Iterable[RunResult]) -> list[LevelTable]:
    """Return a table for each matrix or sweep of which there are several runs."""
    groups: dict[Hashable, list[RunResult]] = defaultdict(list)
    for result in (result for result in results if result.case):
        definition = result.definition
        overrides = (
            [one for one in definition.overrides if one.partition("=")[0] not in result.case] if definition else []
        )
        test = definition and (definition.sha256, definition.files_sha256, *definition.test_values)
        labels = tuple(map(result.labels.get, _IDENTITY_LABELS))
        groups[result.scenario, result.rig, result.form, test, labels, tuple(result.case), *overrides].append(result)
    return [LevelTable(group) for group in groups.values() if len(group) > 1]


def summarise_matrix(table: LevelTable) -> str:
    first = table.results[0]
    title = f"{first.scenario} on {first.rig}: the smallest margins of {len(table.results)} runs"
    return "\n".join([title, *table.lines(), *(f"  {line}" for line in table.boundaries())])
