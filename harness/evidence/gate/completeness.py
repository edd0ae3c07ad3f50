"""Which of a requirement's tests have no pass: its scenarios, their matrix cases, and their faults."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from twinrig.evidence.gate.attempts import Attempt
from twinrig.evidence.history import EXPECTED


class _Test(NamedTuple):
    scenario: str
    values: tuple[str, ...]  # from the matrix, and then from the test's code
    function: str  # the pytest function that steered the run, if one did

    def __str__(self) -> str:
        values = f" [{', '.join(self.values)}]" if self.values else ""
        return self.scenario + values + (f" in {self.function}" if self.function else "")


def _named(case: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(f"{key}={value}" for key, value in sorted(case.items()))


def _case_of(run: Attempt) -> _Test:
    return _Test(run.result["scenario"], _named(run.definition.get("case", {})), "")


def _test_of(run: Attempt) -> _Test:
    file, separator, function = str(run.definition.get("test")).partition(".py::")
    values = tuple(dict.fromkeys([*_case_of(run).values, *run.definition.get("test_values", ())]))
    # The folder is left out, since it depends on where pytest was started.
    return _Test(run.result["scenario"], values, f"{file.rpartition('/')[2]}{separator}{function}" if function else "")


def _matrix_cases(run: Attempt) -> Iterator[_Test]:
    matrix = run.definition["matrix"]
    for values in itertools.product(*matrix.values()):
        yield _Test(run.result["scenario"], _named(dict(zip(matrix, values, strict=True))), "")


def tests_without_pass(runs: Sequence[Attempt], passes: Sequence[Attempt]) -> Iterator[str]:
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


def _faults_without_effect(passes: Sequence[Attempt]) -> Iterator[str]:
    """A matrix may hold levels at which a fault does nothing, but not only such levels."""
    faults = [(run.result["scenario"], fault) for run in passes for fault in run.result["faults"]]
    observed = {(scenario, fault["name"]) for scenario, fault in faults if fault["effect"] == "observed"}
    swept = {(scenario, fault["name"]) for scenario, fault in faults if fault.get("is_swept")}
    yield from (
        f"{scenario} at a level at which its fault {name} has an effect" for scenario, name in sorted(swept - observed)
    )
