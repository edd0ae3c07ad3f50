"""The questions of each profile. Each also gives an answer numbered 0, for what belongs to no question."""

from collections.abc import Callable, Sequence

from twinrig.release.gate import commands
from twinrig.release.gate.answer import CriterionResult, counted
from twinrig.release.gate.criteria.acceptance import answer_baseline, answer_region
from twinrig.release.gate.criteria.authority import answer_authority, answer_effects
from twinrig.release.gate.criteria.boundary_tests import answer_cliff
from twinrig.release.gate.criteria.envelope import answer_envelope
from twinrig.release.gate.criteria.purpose import answer_purpose
from twinrig.release.gate.criteria.twin import answer_twin
from twinrig.release.gate.definitions import answer_definitions
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.integrity import (
    lack_for_damage,
    lack_for_failures,
    note_failures_set_aside,
    note_served_drives,
)
from twinrig.release.gate.run_evidence import DAMAGE
from twinrig.release.gate.traceability import answer_known_issues, answer_requirements, matrix
from twinrig.release.gate.waivers import waived
from twinrig.release.requirements import Requirement

_Asking = Callable[[EvidenceSet, CriterionResult], None]
_TRANSFER: dict[str, _Asking] = {
    "Are the physical decision, its constraints and the way its outcome is observed named?": answer_purpose,
    "Is the envelope a joint distribution, with its modes, timing and exclusions?": answer_envelope,
    "Are verification, calibration, validation and discrepancy each shown, separately?": answer_twin,
    "Is the acceptance region mapped, for safety and usefulness, with faults, uncertainty and repeated seeds?": (
        answer_region
    ),
    "Does the policy beat a serious baseline?": answer_baseline,
    "Do the real tests probe the cliff and tell rival models apart?": answer_cliff,
    "Is authority bound to named versions, assets, zones, speeds and an envelope, with expiry and fallback?": (
        answer_authority
    ),
    "Was every effect read back, and can a reviewer rebuild from the ledger why it was allowed?": answer_effects,
}


def answer_transfer(case: EvidenceSet, listed: Sequence[Requirement]) -> tuple[list[CriterionResult], CriterionResult]:
    answers, general = _ask(case, _TRANSFER), CriterionResult(0, "")
    if not case.keys.policy_fingerprint:
        found = [attempt for attempt in case.inventory.attempts if attempt.identities.get("policy_fingerprint")]
        newest = "".join(f" ({run.identities['policy_fingerprint']} in {run.name})" for run in found[-1:])
        general.lack(
            'the manifest does not say which policy is under release, so no run or map can count; add "policy_'
            f'fingerprint", from the identities.json of any run of the policy{newest}',
            commands.run(case.keys, hardware=False),
        )
    answer_requirements(case, general, matrix(case, listed, waived(case, "requirement")))
    answer_definitions(case, general)
    answer_known_issues(case, general)
    note_served_drives(case, general)
    return answers, general


def answer_build(case: EvidenceSet, listed: Sequence[Requirement]) -> tuple[list[CriterionResult], CriterionResult]:
    rows = matrix(case, listed, waived(case, "requirement"))
    questions: dict[str, _Asking] = {
        "Are the build and its requirements named?": _answer_named,
        "Did each requirement pass, as often as it needs?": (
            lambda case, answer: answer_requirements(case, answer, rows)
        ),
        "Is every failed attempt accounted for?": _answer_attempts,
        "Are the records whole?": _answer_whole,
        "Is the build free of blocking issues?": answer_known_issues,
    }
    return _ask(case, questions), CriterionResult(0, "")


def _ask(case: EvidenceSet, questions: dict[str, _Asking]) -> list[CriterionResult]:
    answers = [CriterionResult(number, question) for number, question in enumerate(questions, 1)]
    for answer, asking in zip(answers, questions.values(), strict=True):
        try:
            asking(case, answer)
        except DAMAGE as error:
            words = f"{type(error).__name__}: {error}".replace(str(case.inventory.root), "RUNS")
            answer.lack(
                f"a record that this rests on is not as twinrig writes it ({words}); make it again", waivable=False
            )
    return answers


def _answer_named(case: EvidenceSet, answer: CriterionResult) -> None:
    if not case.keys.build:
        builds = sorted({run.result["labels"].get("build") for run in case.inventory.attempts} - {None})
        what = f'the manifest names no build; add "build", as the runs are labelled ({", ".join(builds) or "none is"})'
        answer.lack(what, commands.run(case.keys, None, "--label", "build=NAME"), waivable=False)
    elif not case.attempts:
        answer.lack(f"no run counts for the build {case.keys.build}{case.hint('run')}", commands.run(case.keys))
    else:
        answer.find(f"{counted(len(case.attempts), 'run')} of the build {case.keys.build}")
    note_served_drives(case, answer)
    if not case.keys.requirements:
        what = 'the manifest lists no requirements; add "requirements", a CSV file with the columns id and text'
        answer.lack(what, waivable=False)


def _answer_attempts(case: EvidenceSet, answer: CriterionResult) -> None:
    excused = waived(case, "requirement")
    for attempt in case.attempts:
        if (names := attempt.result["requirements"]) and set(names) <= excused:
            attempt.excuse = attempt.excuse or f"{', '.join(names)} is waived"
    failed = sum(bool(attempt.failures) for attempt in case.attempts)
    undelivered = sum(not attempt.passed and not attempt.failures for attempt in case.attempts)
    answer.find(f"Of {counted(len(case.attempts), 'attempt')}, {failed} failed and {undelivered} proved nothing")
    lack_for_failures(answer, case.attempts)
    note_failures_set_aside(case, answer, "run")


def _answer_whole(case: EvidenceSet, answer: CriterionResult) -> None:
    answer.find("Each run was judged again from its raw record")
    if not case.inventory.ledgers:
        answer.find("There is no ledger, so a run whose folder was deleted would not be missed")
    answer_definitions(case, answer)
    lack_for_damage(case, answer)
