"""Steps from the mild end until the verdict changes, and then bisects that step."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum, auto

from twinrig.analysis.levels import CONCLUSIVE, SWEEP, clamped_axes, combined_verdict, faults_without_effect, was_late
from twinrig.analysis.run import Run
from twinrig.graph.build import RunGraph
from twinrig.record.result import RunResult
from twinrig.record.verdict import USAGE_EXIT_CODE, Verdict
from twinrig.tools.sweep.clamping import axes_without_level
from twinrig.tools.sweep.setup import Sweep
from twinrig.util.errors import Blocked, FileError
from twinrig.util.reason_codes import ReasonCode
from twinrig.util.signals import describe_interruption

# The only reasons for which a sweep without hardware goes on after an aborted run. The level may have caused them.
_CAUSED_BY_LEVEL = {
    ReasonCode.AXIS_TRIPPED,
    ReasonCode.CHECK_FAILED,
    ReasonCode.MEASUREMENT_FAILED,
    ReasonCode.EFFECT_NOT_CONFIRMED,
}


class Outcome(StrEnum):
    BOUNDARY = auto()
    PASSES = auto()
    FAILS = auto()
    INCONCLUSIVE = auto()
    STOPPED = auto()


class _Stop(Exception):
    def __init__(self, reason: str, exit_code: int) -> None:
        self.reason, self.exit_code = reason, exit_code


class _OutOfRuns(Exception):
    pass


def _measured(result: RunResult) -> dict[str, float | None]:
    """Return the last signals, without the twin's predictions."""
    return {name: value for name, value in result.final.items() if ".twin." not in name and ".ahead." not in name}


@dataclass
class Search:
    """The progress of a sweep, and then its result. Levels are in the unit of its scale."""

    sweep: Sweep
    max_runs: int | None = None
    runs: list[Run] = field(default_factory=list)
    results: dict[float, list[RunResult]] = field(default_factory=dict)  # of each finished level, in the order tried
    is_out_of_runs: bool = False
    _unsent: dict[float, list[str]] = field(default_factory=dict)  # by level: the axes whose clamp kept it back
    _stop: _Stop | None = None
    _runs_before_level: int = 0

    def __post_init__(self) -> None:
        if self.max_runs is not None and self.max_runs < (least := 2 * len(self.sweep.first_cases)):
            raise FileError(f"--max-runs {self.max_runs}: two levels take {least} runs. Allow at least that many.")

    def carry_out(self, run: Callable[[RunGraph], Run]) -> None:
        """Make the runs. Whatever ends the sweep early, Ctrl-C included, becomes part of its result."""
        try:
            for level in self._levels():
                self._try(level, run)
        except _OutOfRuns:
            self.is_out_of_runs = True
        except _Stop as stop:
            self._stop = stop
        except KeyboardInterrupt as interruption:
            self._stop = _Stop(describe_interruption(interruption), Verdict.ABORTED.exit_code)
        except Blocked as error:
            self._stop = _Stop(f"blocked: {error}", Verdict.BLOCKED.exit_code)
        except FileError as error:
            self._stop = _Stop(str(error), USAGE_EXIT_CODE)

    @property
    def runs_left(self) -> int:
        """About how many runs remain. Until there is a boundary, it is expected in the last step."""
        sweep, bracket = self.sweep, self._bracket()
        levels = 0 if bracket else len(sweep.steps) - len(self.results)
        near, far = bracket or sweep.steps[-2:]
        while (middle := sweep.scale.between(near, far)) is not None:
            levels, far = levels + 1, middle
        begun = len(self.runs) - self._runs_before_level
        runs = max(levels * len(sweep.first_cases) - begun, 1)
        return runs if self.max_runs is None else min(runs, self.max_runs - len(self.runs))

    def _levels(self) -> Iterator[float]:
        sweep = self.sweep
        for level in sweep.steps:
            yield level
            if self._bracket():
                break
            # A stronger fault cannot help, and after an invalid run nothing is known about the next level.
            verdict = self.verdict_at(level)
            if sweep.is_on_bench and verdict != Verdict.PASS and (sweep.is_fault_level or verdict != Verdict.FAIL):
                return
        while (bracket := self._bracket()) and (middle := sweep.scale.between(*bracket)) is not None:
            yield middle

    def _try(self, level: float, run: Callable[[RunGraph], Run]) -> None:
        cases, results = self.sweep.cases_at(level), []
        self._runs_before_level = len(self.runs)
        for number, graph in enumerate(cases):
            for _ in range(2):  # a late run is made again, once
                if self.max_runs is not None and len(self.runs) + len(cases) - number > self.max_runs:
                    raise _OutOfRuns
                self.runs.append(run(graph))
                self._stop_if_needed(level, result := self.runs[-1].evaluation)
                if not was_late(result):
                    break
            results.append(result)
            if axes := axes_without_level(self.sweep, self.runs[-1]):
                self._unsent[level] = axes
        self.results[level] = results

    def _stop_if_needed(self, level: float, result: RunResult) -> None:
        if result.verdict not in (Verdict.BLOCKED, Verdict.ABORTED):
            return
        if self.sweep.is_on_bench or not result.stop.confirmed or not _CAUSED_BY_LEVEL.issuperset(result.reason_codes):
            reason = f"the run at {self.sweep.scale.text(level)} was {result.verdict}: {'; '.join(result.reasons)}"
            raise _Stop(reason, result.verdict.exit_code)

    def verdict_at(self, level: float) -> Verdict:
        """A level that was never sent has not passed, although its runs did."""
        verdict = combined_verdict(result.verdict for result in self.results[level])
        return Verdict.INVALID if verdict == Verdict.PASS and level in self._unsent else verdict

    def _from_mild_end(self) -> list[float]:
        return sorted(self.results, key=lambda level: abs(level - self.sweep.steps[0]))

    def _bracket(self) -> tuple[float, float] | None:
        """Return the first two neighbours of which only one passed: that one, and then the other."""
        # A mild end without a valid result, such as a gain of zero, must not hide the boundary farther on.
        levels = itertools.dropwhile(lambda level: self.verdict_at(level) not in CONCLUSIVE, self._from_mild_end())
        for one, other in itertools.pairwise(levels):
            if (has_passed := self.verdict_at(one) == Verdict.PASS) != (self.verdict_at(other) == Verdict.PASS):
                return (one, other) if has_passed else (other, one)
        return None

    @property
    def passes_at(self) -> float | None:
        """The level that passed nearest to the boundary. If all passed, the one farthest from the mild end."""
        if bracket := self._bracket():
            return bracket[0]
        return next((one for one in reversed(self._from_mild_end()) if self.verdict_at(one) == Verdict.PASS), None)

    @property
    def fails_at(self) -> float | None:
        """The level that failed nearest to `passes_at`. If none passed, the one nearest to the mild end."""
        origin = self.sweep.steps[0] if self.passes_at is None else self.passes_at
        failed = (level for level in self.results if self.verdict_at(level) == Verdict.FAIL)
        return min(failed, key=lambda level: abs(level - origin), default=None)

    @property
    def _unknown_at(self) -> float | None:
        """A level that has no valid result, and that the answer depends on."""
        levels = bracket[1:] if (bracket := self._bracket()) else self._from_mild_end()
        return next((level for level in levels if self.verdict_at(level) not in CONCLUSIVE), None)

    @property
    def _idle_faults(self) -> list[str]:
        return faults_without_effect([result for results in self.results.values() for result in results])

    @property
    def _is_key_without_effect(self) -> bool:
        """Whether each level gave exactly the same margins, values and last signals."""
        figures = {
            repr(
                [
                    ([one.margin for one in r.judged], [one.value for one in r.measurements], _measured(r))
                    for r in results
                ]
            )
            for results in self.results.values()
        }
        return len(self.results) > 1 and len(figures) == 1

    @property
    def outcome(self) -> Outcome:
        if self._stop:
            return Outcome.STOPPED
        if self._unknown_at is not None:
            return Outcome.INCONCLUSIVE
        if self._bracket():
            return Outcome.BOUNDARY
        if self.is_out_of_runs or (self.fails_at is None and (self._idle_faults or self._is_key_without_effect)):
            return Outcome.INCONCLUSIVE
        return Outcome.PASSES if self.fails_at is None else Outcome.FAILS

    @property
    def is_converged(self) -> bool:
        return self.outcome == Outcome.BOUNDARY and not self.is_out_of_runs

    @property
    def exit_code(self) -> int:
        """A sweep is meant to fail some runs, so a boundary is a success."""
        if self._stop:
            return self._stop.exit_code
        if (level := self._unknown_at) is not None:
            return self.verdict_at(level).exit_code
        return {Outcome.FAILS: Verdict.FAIL, Outcome.INCONCLUSIVE: Verdict.INVALID}.get(
            self.outcome, Verdict.PASS
        ).exit_code

    @property
    def finding(self) -> str:
        """The result in one sentence."""
        key, text, passes_at, fails_at = self.sweep.key, self.sweep.scale.text, self.passes_at, self.fails_at
        levels = self._from_mild_end()
        if len(levels) > 1 and self.outcome in (Outcome.PASSES, Outcome.FAILS):
            return f"{key} {self.outcome} at all {len(levels)} levels from {text(levels[0])} to {text(levels[-1])}."
        found = [f"{verb} at {text(at)}" for verb, at in (("passes", passes_at), ("fails", fails_at)) if at is not None]
        return f"{key} {', and '.join(found) or 'has no valid result'}."

    def notes(self) -> Iterator[str]:
        """Yield whatever limits the finding."""
        text = self.sweep.scale.text
        if self._stop:
            yield f"The sweep ended early: {self._stop.reason}"
        elif self.is_out_of_runs:
            goal = "the tolerance" if self._bracket() else text(self.sweep.steps[-1])
            yield f"--max-runs {self.max_runs} ended the sweep before it reached {goal}."
        elif not self._bracket() and len(self.results) < len(self.sweep.steps):
            yield "No further level was tried, because this is a real rig and the last one did not pass."
        unknown = [one for one in self._from_mild_end()[:1] if self.verdict_at(one) not in CONCLUSIVE]
        for level in unknown if self._unknown_at is None else [self._unknown_at]:
            yield self._describe_unknown(level)
        clamped = [one for one in self._from_mild_end() if self.verdict_at(one) in CONCLUSIVE]
        if clamped := [one for one in clamped if clamped_axes(self.results[one])]:
            axes = ", ".join(clamped_axes([result for one in clamped for result in self.results[one]]))
            yield f"The rig's limits or the protocol clamped the command of {axes} at {', '.join(map(text, clamped))}."
        if self._is_key_without_effect and not self._idle_faults:
            yield f"Every level gave exactly the same result, so {self.sweep.key} has no effect in this form."
        if self.passes_at is not None:
            for name in faults_without_effect(self.results[self.passes_at]):
                where = "any level" if name in self._idle_faults else text(self.passes_at)
                yield f"The fault {name} had no effect at {where}, so no pass there is evidence for it."

    def _describe_unknown(self, level: float) -> str:
        text, verdict = self.sweep.scale.text(level), self.verdict_at(level)
        if result := next((result for result in self.results[level] if result.verdict == verdict), None):
            return f"The run at {text} is {verdict}, so it neither passed nor failed: {result.reasons[0]}"
        return (
            f"{text} was never sent, so it neither passed nor failed: the rig's limits or the protocol clamped the "
            f"command of {', '.join(self._unsent[level])}. End the sweep below that, or check the axis's `clamped`."
        )

    def to_json(self) -> dict[str, object]:
        sweep, scale, first = self.sweep, self.sweep.scale, self.sweep.first_cases[0]
        return {
            "id": sweep.options.labels[SWEEP],
            "scenario": first.scenario.name,
            "rig": first.rig.name,
            "form": first.rig.form,
            "sources": sorted({run.source for run in self.runs}),
            "key": sweep.key,
            "unit": scale.si_unit,
            "low": scale.to_si(scale.low),
            "high": scale.to_si(scale.high),
            "tolerance": scale.tolerance * scale.unit.scale,
            "outcome": self.outcome.value,
            "passes_at": None if self.passes_at is None else scale.to_si(self.passes_at),
            "fails_at": None if self.fails_at is None else scale.to_si(self.fails_at),
            "converged": self.is_converged,
            "notes": list(self.notes()),
            "levels": [
                {
                    "level": scale.to_si(level),
                    "verdict": self.verdict_at(level).value,
                    "faults_without_effect": faults_without_effect(results),
                    "clamped": clamped_axes(results),
                    "runs": [result.path for result in results],
                }
                for level, results in self.results.items()
            ],
            "runs": [str(run.path) for run in self.runs],
        }
