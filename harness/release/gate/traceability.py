"""Builds the traceability matrix from requirements to runs, and checks that every test of a requirement passed."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from twinrig.analysis.history import EXPECTED
from twinrig.analysis.intervals import binomial_interval
from twinrig.release.gate import commands
from twinrig.release.gate.answer import HARDWARE, CriterionResult, Gap, counted, strength, strongest
from twinrig.release.gate.document import FailureRate, Repeats, RequirementRow, RequirementStatus
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.run_evidence import RunEvidence
from twinrig.release.gate.waivers import waived
from twinrig.release.requirements import Requirement

_MAX_LISTED_TESTS = 6


class _Test(NamedTuple):
    scenario: str
    values: tuple[str, ...] = ()  # from the matrix, and then from the test's code
    function: str = ""  # the pytest function that controlled the run, if any

    def __str__(self) -> str:
        values = f" [{', '.join(self.values)}]" if self.values else ""
        return self.scenario + values + (f" in {self.function}" if self.function else "")


def _matrix_case(scenario: str, values: Mapping[str, str]) -> _Test:
    return _Test(scenario, tuple(f"{key}={value}" for key, value in sorted(values.items())))


def _case_of(run: RunEvidence) -> _Test:
    return _matrix_case(run.scenario, run.summary.definition.case if run.summary.definition else {})


def _test_of(run: RunEvidence) -> _Test:
    if not (definition := run.summary.definition):
        return _Test(run.scenario)
    file, separator, function = (definition.test or "").partition(".py::")
    values = tuple(dict.fromkeys([*_case_of(run).values, *definition.test_values]))
    # The folder is left out, since it depends on where pytest was started.
    return _Test(run.scenario, values, f"{file.rpartition('/')[2]}{separator}{function}" if function else "")


def _all_matrix_cases(runs: Sequence[RunEvidence]) -> Iterator[_Test]:
    matrices = [(run.scenario, run.summary.definition.matrix) for run in runs if run.summary.definition]
    for scenario, matrix in {repr(pair): pair for pair in matrices}.values():
        for values in itertools.product(*matrix.values()) if matrix else ():
            yield _matrix_case(scenario, dict(zip(matrix, values, strict=True)))


def _tests_without_pass(runs: Sequence[RunEvidence], passes: Sequence[RunEvidence]) -> Iterator[str]:
    """Yield each test that `runs` show to exist, and that has no run among `passes`."""
    attempted = [run for run in runs if _needs_pass(run)]
    # A run that was overridden, or has no definition, shows only that its scenario exists.
    tests = [_test_of(run) for run in attempted if run.version]
    passed_tests, passed_cases = set(map(_test_of, passes)), set(map(_case_of, passes))
    missing = [test for test in tests if test not in passed_tests]
    missing += [case for case in _all_matrix_cases(attempted) if case not in passed_cases]
    named = {test.scenario for test in (*missing, *passed_tests)}
    missing += [_Test(run.scenario) for run in attempted if run.scenario not in named]
    yield from map(str, dict.fromkeys(missing))
    yield from _faults_without_effect(passes)


def _needs_pass(run: RunEvidence) -> bool:
    """Whether the run's test must have a pass. It must even if this run's failure is waived."""
    if EXPECTED in run.summary.labels or run.is_replaced:
        return False
    return run.passed or not (run.failed_as_predicted or (run.is_waived and run.deviations))


def _faults_without_effect(passes: Sequence[RunEvidence]) -> Iterator[str]:
    """Yield each swept fault that had no effect at any level that passed, and each kind that ran only at level 0."""
    faults = [(run.scenario, fault) for run in passes if run.result for fault in run.result.faults]
    observed = {(scenario, fault.name) for scenario, fault in faults if fault.effect == "observed"}
    swept = {(scenario, fault.name) for scenario, fault in faults if fault.is_swept}
    # A baseline may be a scenario of its own, beside one that injects the fault.
    observed_kinds = {fault.kind for _, fault in faults if fault.effect == "observed"}
    idle = {(scenario, one.name) for scenario, one in faults if one.is_baseline and one.kind not in observed_kinds}
    for scenario, name in sorted((swept - observed) | idle):
        yield f"{scenario} at a level where its fault {name} has an effect"


def count_repeats(runs: Sequence[RunEvidence]) -> list[Repeats]:
    """Count the outcomes of each scenario, separately for each source."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.scenario, run.source].append(run)
    return [_count_outcomes(scenario, source, group) for (scenario, source), group in sorted(groups.items())]


def _count_outcomes(scenario: str, source: str, runs: Sequence[RunEvidence]) -> Repeats:
    passed, failed = sum(run.passed for run in runs), sum(bool(run.failures) for run in runs)
    low, high = binomial_interval(failed, passed + failed)
    return Repeats(
        scenario=scenario,
        source=source,
        attempts=len(runs),
        passed=passed,
        failed=failed,
        inconclusive=len(runs) - passed - failed,
        failure_rate=FailureRate(low=low, high=high),
        seeds=len({run.summary.seed for run in runs}),
    )


def traceability_matrix(evidence: EvidenceSet, requirements: Sequence[Requirement]) -> list[RequirementRow]:
    """Return a row for each listed requirement, and then for each one that only runs name."""
    named = {name for run in evidence.driven for name in run.summary.requirements}
    unlisted = sorted(named - {requirement.id for requirement in requirements})
    return [
        *(_row(evidence, requirement, is_listed=True) for requirement in requirements),
        *(_row(evidence, Requirement(name, "", None), is_listed=False) for name in unlisted),
    ]


def _runs_of(evidence: EvidenceSet, requirement_id: str) -> list[RunEvidence]:
    return [run for run in evidence.driven if requirement_id in run.summary.requirements]


def _row(evidence: EvidenceSet, requirement: Requirement, is_listed: bool) -> RequirementRow:
    runs, needed = _runs_of(evidence, requirement.id), requirement.hardware_runs or evidence.config.hardware_runs
    passes = [run for run in runs if run.passed]
    hardware_passes = [run for run in passes if run.source == HARDWARE]
    without_pass = list(_tests_without_pass(runs, passes))
    without_hardware_pass = list(_tests_without_pass(runs, hardware_passes))
    statuses: dict[RequirementStatus, bool] = {  # the first that applies
        "failed": any(run.failures and not run.excuse for run in runs),
        "incomplete": bool(passes and without_pass),
        "passed": len(hardware_passes) >= needed and not without_hardware_pass,
        "rehearsed": len(passes) >= needed,
        "too few runs": bool(passes),
        "untested": True,
    }
    status = next(status for status, applies in statuses.items() if applies)
    sources = sorted((run.source for run in passes), key=strength, reverse=True)[:needed]
    if status == "rehearsed":  # the row shows the source of the weakest evidence that it needs
        sources += [strongest(run.source for run in passes if run.source != HARDWARE) or HARDWARE]
    return RequirementRow(
        id=requirement.id,
        text=requirement.text,
        listed=is_listed,
        status=status,
        waived=requirement.id in waived(evidence, "requirement") and status != "passed",
        source=min(sources, key=strength) if sources else strongest(run.source for run in runs),
        hardware_runs_needed=needed,
        hardware_runs_passed=len(hardware_passes),
        without_pass=without_pass,
        without_hardware_pass=without_hardware_pass,
        tests=count_repeats(runs),
        runs=[run.name for run in runs],
        known_issues=[issue.id for issue in evidence.config.known_issues if requirement.id in issue.requirements],
    )


def check_requirements(evidence: EvidenceSet, criterion: CriterionResult, requirements: Sequence[Requirement]) -> None:
    rows = traceability_matrix(evidence, requirements)
    _check_unlisted(criterion, rows)
    if listed := [row for row in rows if row.listed]:
        passed = f"{sum(row.status == 'passed' for row in listed)} of {counted(len(listed), 'requirement')}"
        criterion.add_finding(f"{passed} passed the required number of hardware runs")
    for row in listed:
        _check_requirement(evidence, criterion, row)


def _check_requirement(evidence: EvidenceSet, criterion: CriterionResult, row: RequirementRow) -> None:
    name, needed, runs = row.id, row.hardware_runs_needed, _runs_of(evidence, row.id)
    command = commands.run(evidence.config, "SCENARIO")
    if row.waived:
        criterion.add_finding(f"{name} is waived, and is {row.status}")
    elif row.status == "untested":
        cause = f"it has no valid pass in {counted(len(runs), 'run')}" if runs else "no run names it"
        if not runs and any(name in run.summary.requirements for run in evidence.shadows):
            cause = "only a shadow run names it, in which another policy was in control"
        what = f"the requirement {name} is untested: {cause}{_deviation_hint(runs)}"
        criterion.add_gap(what, command, waivable=False)
    elif row.status == "incomplete":
        what = f"the requirement {name} has no passed run of: {_list_tests(row.without_pass)}"
        criterion.add_gap(what + (_deviation_hint(runs) or _retirement_hint(runs)), command, waivable=False)
    elif row.status == "too few runs":
        passes = sum(test.passed for test in row.tests)
        what = (
            f"the requirement {name} needs {counted(needed, 'hardware run')}, but only {passes} passed, from any source"
        )
        criterion.add_gap(what, command, waivable=False)
    elif row.status == "failed":
        failed = next(run for run in runs if run.failures and not run.excuse)
        what = f"the requirement {name} failed in {failed.title}"
        criterion.add_gap(what, commands.show(failed.path), waivable=False)
    else:
        assert row.source  # it has a pass
        criterion.sources.append(row.source)
        if row.status == "rehearsed":
            what = f"{counted(needed, 'run')} of {name} on hardware; {row.hardware_runs_passed} so far"
            if row.hardware_runs_passed >= needed:
                what = f"for {name}, a hardware run of: {_list_tests(row.without_hardware_pass)}"
            criterion.needs_hardware.append(Gap(what, command))


def _check_unlisted(criterion: CriterionResult, rows: Sequence[RequirementRow]) -> None:
    """Report the ids that only runs name, since a mistyped id would hide a test from its requirement."""

    def normalise(name: str) -> str:
        return re.sub(r"[\W_]|(?<!\d)0+(?=\d)", "", name.lower())

    listed = {normalise(row.id): row.id for row in rows if row.listed}
    for row in (row for row in rows if listed and not row.listed and not row.waived):
        if meant := listed.get(normalise(row.id)):
            what = f"{row.runs[-1]} names the requirement {row.id}, but the list has {meant}"
            criterion.add_gap(f"{what}. Correct the scenario and run it again, then waive {row.id}", waivable=False)
        elif row.status not in ("passed", "rehearsed"):
            criterion.add_caveat(f"Runs name the requirement {row.id}, which is not in the list, and is {row.status}")


def _list_tests(tests: Sequence[str]) -> str:
    more = len(tests) - _MAX_LISTED_TESTS
    return "; ".join(tests[:_MAX_LISTED_TESTS]) + (f"; and {more} more" if more > 0 else "")


def _retirement_hint(runs: Sequence[RunEvidence]) -> str:
    current = {run.version for run in runs if run.version and not run.is_replaced}
    without_pass = sorted(current.difference(run.version for run in runs if run.passed))
    return f". If that test is retired, waive the `scenario` {without_pass[0]}" if without_pass else ""


def _deviation_hint(runs: Sequence[RunEvidence]) -> str:
    deviating = [run for run in runs if run.deviations and not run.is_waived]
    return f". {deviating[-1].name} does not count, because {deviating[-1].deviations[0]}" if deviating else ""
