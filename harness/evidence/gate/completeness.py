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


def _test_of(run: Attempt, case: Mapping[str, str]) -> _Test:
    values = (*(f"{key}={value}" for key, value in sorted(case.items())), *run.definition.get("test_values", ()))
    file, separator, function = str(run.definition.get("test")).partition(".py::")
    # The folder is left out, since it depends on where pytest was started.
    return _Test(run.result["scenario"], values, f"{file.rpartition('/')[2]}{separator}{function}" if function else "")


def _tests_defined_by(run: Attempt) -> Iterator[_Test]:
    matrix = run.definition.get("matrix", {})
    yield from (_test_of(run, dict(zip(matrix, values, strict=True))) for values in itertools.product(*matrix.values()))


def tests_without_pass(runs: Sequence[Attempt], passes: Sequence[Attempt]) -> Iterator[str]:
    """Yield each test that `runs` show the requirement to have, and that none of `passes` is a run of."""
    attempted = [run for run in runs if EXPECTED not in run.result["labels"] and not run.is_replaced]
    # A waiver excuses a failure, and the test still needs its pass. A map's candidate may fail as the map foresaw.
    attempted = [run for run in attempted if run.passed or not (run.was_foreseen or (run.is_waived and run.objections))]
    # A run with no definition shows only that its scenario exists.
    defined = {repr((run.definition["matrix"], _test_of(run, {}))): run for run in attempted if run.definition}
    required = dict.fromkeys(test for run in defined.values() for test in _tests_defined_by(run))
    names = {test.scenario for test in required} | {run.result["scenario"] for run in passes}
    yield from dict.fromkeys(run.result["scenario"] for run in attempted if run.result["scenario"] not in names)
    passed = {_test_of(run, run.definition.get("case", {})) for run in passes}
    yield from (str(test) for test in required if test not in passed)
    yield from _faults_without_effect(passes)


def _faults_without_effect(passes: Sequence[Attempt]) -> Iterator[str]:
    """A matrix may hold levels at which a fault does nothing, but not only such levels."""
    faults = [(run.result["scenario"], fault) for run in passes for fault in run.result["faults"]]
    observed = {(scenario, fault["name"]) for scenario, fault in faults if fault["effect"] == "observed"}
    swept = {(scenario, fault["name"]) for scenario, fault in faults if fault.get("is_swept")}
    yield from (
        f"{scenario} at a level at which its fault {name} has an effect" for scenario, name in sorted(swept - observed)
    )
