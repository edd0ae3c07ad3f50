"""Which runs test which requirement, and how often each test was repeated."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from twinrig.evidence.gate import commands
from twinrig.evidence.gate.answer import HARDWARE, Answer, Gap, counted, strength, strongest
from twinrig.evidence.gate.attempts import Attempt
from twinrig.evidence.gate.case import Case
from twinrig.evidence.gate.completeness import tests_without_pass
from twinrig.evidence.proportions import binomial_interval
from twinrig.files.requirements import Requirement

_MOST_LISTED = 6


def tally(attempts: Sequence[Attempt]) -> dict[str, Any]:
    """Count passes and failures. An invalid attempt that broke nothing is neither."""
    passed, failed = sum(run.passed for run in attempts), sum(bool(run.failures) for run in attempts)
    low, high = binomial_interval(failed, passed + failed)
    counts = {"attempts": len(attempts), "passed": passed, "failed": failed}
    return counts | {"undelivered": len(attempts) - passed - failed, "failure_rate": {"low": low, "high": high}}


def repeats(attempts: Sequence[Attempt]) -> list[dict[str, Any]]:
    """For each scenario and source. Sources are never pooled."""
    groups = defaultdict(list)
    for attempt in attempts:
        groups[attempt.result["scenario"], attempt.source].append(attempt)
    return [
        {"scenario": scenario, "source": source, **tally(runs), "seeds": len({run.result["seed"] for run in runs})}
        for (scenario, source), runs in sorted(groups.items())
    ]


def matrix(case: Case, listed: Sequence[Requirement], waived: set[str]) -> list[dict[str, Any]]:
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


def answer_requirements(case: Case, answer: Answer, rows: Sequence[dict[str, Any]]) -> None:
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


def _answer_unlisted(answer: Answer, rows: Sequence[dict[str, Any]]) -> None:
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


def _retirement(case: Case, row: dict[str, Any]) -> str:
    runs = [run for run in case.driven if run.name in row["runs"] and run.version and not run.is_replaced]
    unpassed = sorted({str(run.version) for run in runs} - {run.version for run in runs if run.passed})
    return f". If it no longer tests that, waive the `scenario` {unpassed[0]}" if unpassed else ""


def _objection(case: Case, row: dict[str, Any]) -> str:
    runs = [run for run in case.driven if run.name in row["runs"] and run.objections and not run.is_waived]
    return f". {runs[-1].name} does not count, since {runs[-1].objections[0]}" if runs else ""


def answer_known_issues(case: Case, answer: Answer) -> None:
    for issue in case.keys.known_issues:
        if issue.blocking:
            answer.lack(f"the known issue {issue.id} is blocking: {issue.summary}")
        else:
            answer.find(f"Known issue {issue.id}: {issue.summary}")
    if not case.keys.known_issues:
        answer.find("The manifest lists no known issue")
