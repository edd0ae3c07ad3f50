"""Which runs test which requirement, and how often each test was repeated.

Which of a requirement's tests have no pass: its scenarios, their matrix cases, and their faults.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from twinrig.analysis.history import EXPECTED
from twinrig.analysis.intervals import binomial_interval
from twinrig.release.gate import commands
from twinrig.release.gate.answer import HARDWARE, CriterionResult, Gap, counted, strength, strongest
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.run_evidence import RunEvidence
from twinrig.release.requirements import Requirement

_MOST_LISTED = 6


class _Test(NamedTuple):
    scenario: str
    values: tuple[str, ...]  # from the matrix, and then from the test's code
    function: str  # the pytest function that steered the run, if one did

    def __str__(self) -> str:
        values = f" [{', '.join(self.values)}]" if self.values else ""
        return self.scenario + values + (f" in {self.function}" if self.function else "")


def _named(case: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(f"{key}={value}" for key, value in sorted(case.items()))


def _case_of(run: RunEvidence) -> _Test:
    return _Test(run.result["scenario"], _named(run.definition.get("case", {})), "")


def _test_of(run: RunEvidence) -> _Test:
    file, separator, function = str(run.definition.get("test")).partition(".py::")
    values = tuple(dict.fromkeys([*_case_of(run).values, *run.definition.get("test_values", ())]))
    # The folder is left out, since it depends on where pytest was started.
    return _Test(run.result["scenario"], values, f"{file.rpartition('/')[2]}{separator}{function}" if function else "")


def _matrix_cases(run: RunEvidence) -> Iterator[_Test]:
    matrix = run.definition["matrix"]
    for values in itertools.product(*matrix.values()):
        yield _Test(run.result["scenario"], _named(dict(zip(matrix, values, strict=True))), "")


def tests_without_pass(runs: Sequence[RunEvidence], passes: Sequence[RunEvidence]) -> Iterator[str]:
    """Yield each test that `runs` show the requirement to have, and that none of `passes` is a run of."""
    attempted = [run for run in runs if EXPECTED not in run.result["labels"] and not run.is_replaced]
    # A waiver excuses a failure, and the test still needs its pass. A map's candidate may fail as the map foresaw.
    attempted = [run for run in attempted if run.passed or not (run.was_foreseen or (run.is_waived and run.objections))]
    # A run that was overridden, or has no definition, shows only that its scenario exists.
    tests = [_test_of(run) for run in attempted if run.definition and not run.definition["overrides"]]
    matrices = {
        repr((run.result["scenario"], run.definition["matrix"])): run
        for run in attempted
        if run.definition.get("matrix")
    }
    cases = [case for run in matrices.values() for case in _matrix_cases(run)]
    passed_tests, passed_cases = set(map(_test_of, passes)), set(map(_case_of, passes))
    missing = [
        *(test for test in tests if test not in passed_tests),
        *(one for one in cases if one not in passed_cases),
    ]
    named = {test.scenario for test in (*missing, *passed_tests)}
    missing += [_Test(run.result["scenario"], (), "") for run in attempted if run.result["scenario"] not in named]
    yield from map(str, dict.fromkeys(missing))
    yield from _faults_without_effect(passes)


def _faults_without_effect(passes: Sequence[RunEvidence]) -> Iterator[str]:
    """A matrix may hold levels at which a fault does nothing, but not only such levels."""
    faults = [(run.result["scenario"], fault) for run in passes for fault in run.result["faults"]]
    observed = {(scenario, fault["name"]) for scenario, fault in faults if fault["effect"] == "observed"}
    swept = {(scenario, fault["name"]) for scenario, fault in faults if fault.get("is_swept")}
    yield from (
        f"{scenario} at a level at which its fault {name} has an effect" for scenario, name in sorted(swept - observed)
    )


def tally(attempts: Sequence[RunEvidence]) -> dict[str, Any]:
    """Count passes and failures. An invalid attempt that broke nothing is neither."""
    passed, failed = sum(run.passed for run in attempts), sum(bool(run.failures) for run in attempts)
    low, high = binomial_interval(failed, passed + failed)
    counts = {"attempts": len(attempts), "passed": passed, "failed": failed}
    return counts | {"undelivered": len(attempts) - passed - failed, "failure_rate": {"low": low, "high": high}}


def repeats(attempts: Sequence[RunEvidence]) -> list[dict[str, Any]]:
    """For each scenario and source. Sources are never pooled."""
    groups = defaultdict(list)
    for attempt in attempts:
        groups[attempt.result["scenario"], attempt.source].append(attempt)
    return [
        {"scenario": scenario, "source": source, **tally(runs), "seeds": len({run.result["seed"] for run in runs})}
        for (scenario, source), runs in sorted(groups.items())
    ]


def matrix(case: EvidenceSet, listed: Sequence[Requirement], waived: set[str]) -> list[dict[str, Any]]:
    """Those that are listed, and then those that only runs name."""
    known = {requirement.id for requirement in listed}
    others = sorted({name for attempt in case.driven for name in attempt.result["requirements"]} - known)
    rows = []
    for requirement in (*listed, *(Requirement(name, "", None) for name in others)):
        runs = [attempt for attempt in case.driven if requirement.id in attempt.result["requirements"]]
        needed, passes = requirement.hardware_runs or case.keys.hardware_runs, [run for run in runs if run.passed]
        on_hardware = [run for run in passes if run.source == HARDWARE]
        unpassed, not_on_hardware = list(tests_without_pass(runs, passes)), list(tests_without_pass(runs, on_hardware))
        statuses = {
            "failed": any(run.failures and not run.excuse for run in runs),
            "incomplete": bool(passes and unpassed),
            "passed": len(on_hardware) >= needed and not not_on_hardware,
            "rehearsed": len(passes) >= needed,
            "too few runs": bool(passes),
            "untested": True,
        }
        status = next(status for status, holds in statuses.items() if holds)
        best = sorted((run.source for run in passes), key=strength, reverse=True)[:needed]
        if status == "rehearsed":  # then its source is that of the weakest evidence that it needs
            best += [strongest(run.source for run in passes if run.source != HARDWARE) or HARDWARE]
        rows.append(
            {
                "id": requirement.id,
                "text": requirement.text,
                "listed": requirement.id in known,
                "status": status,
                "waived": requirement.id in waived and status != "passed",
                "source": min(best, key=strength) if best else strongest(run.source for run in runs),
                "hardware_runs_needed": needed,
                "hardware_runs_passed": len(on_hardware),
                "without_pass": unpassed,
                "without_hardware_pass": not_on_hardware,
                "tests": repeats(runs),
                "runs": [run.name for run in runs],
                "known_issues": [issue.id for issue in case.keys.known_issues if requirement.id in issue.requirements],
            }
        )
    return rows


def answer_requirements(case: EvidenceSet, answer: CriterionResult, rows: Sequence[dict[str, Any]]) -> None:
    _answer_unlisted(answer, rows)
    rows = [row for row in rows if row["listed"]]
    if rows:
        passed = sum(row["status"] == "passed" for row in rows)
        answer.find(f"{passed} of {counted(len(rows), 'requirement')} passed on hardware as often as they need")
    for row in rows:
        name, needed = row["id"], row["hardware_runs_needed"]
        command = commands.run(case.keys, "SCENARIO")
        if row["waived"]:
            answer.find(f"{name} is waived, and is {row['status']}")
        elif row["status"] == "untested":
            why = (
                f"of its {counted(len(row['runs']), 'run')}, none is a pass that counts"
                if row["runs"]
                else "no run names it"
            )
            if not row["runs"] and any(name in run.result["requirements"] for run in case.shadows):
                why = "only a shadow run names it, and there another policy drove"
            answer.lack(f"the requirement {name} is untested: {why}{_objection(case, row)}", command, waivable=False)
        elif row["status"] == "incomplete":
            what = f"the requirement {name} has no run that passed of: {_listed(row['without_pass'])}"
            answer.lack(what + (_objection(case, row) or _retirement(case, row)), command, waivable=False)
        elif row["status"] == "too few runs":
            passes = sum(test["passed"] for test in row["tests"])
            what = f"the requirement {name} needs {counted(needed, 'hardware run')}, and {passes} of any source passed"
            answer.lack(what, command, waivable=False)
        elif row["status"] == "failed":
            failed = next(run for run in case.driven if run.name in row["runs"] and run.failures and not run.excuse)
            answer.lack(f"the requirement {name} failed in {failed.title}", commands.show(failed.path), waivable=False)
        else:
            answer.sources.append(row["source"])
            if row["status"] == "rehearsed":
                what = f"{counted(needed, 'run')} of {name} on hardware; {row['hardware_runs_passed']} so far"
                if row["hardware_runs_passed"] >= needed:
                    what = f"for {name}, a run on hardware of: {_listed(row['without_hardware_pass'])}"
                answer.needs_hardware.append(Gap(what, command))


def _answer_unlisted(answer: CriterionResult, rows: Sequence[dict[str, Any]]) -> None:
    """A mistyped id would hide a test from its requirement."""

    def letters(name: str) -> str:
        return re.sub(r"[\W_]|(?<!\d)0+(?=\d)", "", name.lower())

    listed = {letters(row["id"]): row["id"] for row in rows if row["listed"]}
    for row in (row for row in rows if listed and not row["listed"] and not row["waived"]):
        if meant := listed.get(letters(row["id"])):
            what = f"{row['runs'][-1]} names the requirement {row['id']}, and the list has {meant}"
            answer.lack(f"{what}. Correct the scenario and run it again, then waive {row['id']}", waivable=False)
        elif row["status"] not in ("passed", "rehearsed"):
            answer.warn(f"Runs name the requirement {row['id']}, which is not in the list, and is {row['status']}")


def _listed(tests: Sequence[str]) -> str:
    more = len(tests) - _MOST_LISTED
    return "; ".join(tests[:_MOST_LISTED]) + (f"; and {more} more" if more > 0 else "")


def _retirement(case: EvidenceSet, row: dict[str, Any]) -> str:
    runs = [run for run in case.driven if run.name in row["runs"] and run.version and not run.is_replaced]
    unpassed = sorted({str(run.version) for run in runs} - {run.version for run in runs if run.passed})
    return f". If it no longer tests that, waive the `scenario` {unpassed[0]}" if unpassed else ""


def _objection(case: EvidenceSet, row: dict[str, Any]) -> str:
    runs = [run for run in case.driven if run.name in row["runs"] and run.objections and not run.is_waived]
    return f". {runs[-1].name} does not count, since {runs[-1].objections[0]}" if runs else ""


def answer_known_issues(case: EvidenceSet, answer: CriterionResult) -> None:
    for issue in case.keys.known_issues:
        if issue.blocking:
            answer.lack(f"the known issue {issue.id} is blocking: {issue.summary}")
        else:
            answer.find(f"Known issue {issue.id}: {issue.summary}")
    if not case.keys.known_issues:
        answer.find("The manifest lists no known issue")
