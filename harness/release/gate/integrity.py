"""What stands against any release: failures, and records that are not whole.

Compares the policy file that is about to ship with the files that the evidence was made with. No code is run.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from twinrig.analysis.history import EXPECTED
from twinrig.release.gate import commands
from twinrig.release.gate.answer import CriterionResult, counted, is_same, short
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.run_evidence import RunEvidence, moment_of
from twinrig.release.gate.waivers import waived
from twinrig.util.digests import file_digest
from twinrig.util.errors import FileError

_Files = Sequence[Mapping[str, str]]  # as in identities.json: the main file first, and paths from its folder


def lack_for_failures(answer: CriterionResult, attempts: Iterable[RunEvidence]) -> None:
    """No later pass undoes a failure. Nor does a question's waiver, which may be older than it."""
    for attempt in (attempt for attempt in attempts if attempt.failures):
        words = f"{attempt.title} {'failed' if attempt.verdict == 'fail' else f'was {attempt.verdict}, but'}"
        words += f": {attempt.failures[0]}"
        words += " (its test expects that)" if attempt.result["labels"].get(EXPECTED) == attempt.verdict else ""
        if attempt.excuse:
            answer.find(f"{words}. It does not stand against the release, since {attempt.excuse}")
        else:
            answer.lack(f"{words}. Mend the cause, or waive this run", commands.show(attempt.path), waivable=False)


def note_failures_set_aside(case: EvidenceSet, answer: CriterionResult, *kinds: str) -> None:
    """Name the failures that are set aside only for their age or a label, since neither fixes their cause."""
    for aside in case.set_aside:
        if aside["kind"] in kinds and aside["failed"] and aside["expired"]:
            answer.warn(
                f"{aside['path']} ({aside['source']}) FAILED. It no longer stands against the release only because "
                "it is older than the evidence window"
            )
        elif aside["kind"] in kinds and aside["failed"] and aside["by_label"]:
            answer.warn(f"{aside['path']} ({aside['source']}) FAILED, and is set aside only because {aside['reason']}")


def note_served_drives(case: EvidenceSet, answer: CriterionResult) -> None:
    if served := [attempt for attempt in case.attempts if attempt.served_drives]:
        drives = ", ".join(sorted({name for attempt in served for name in attempt.served_drives}))
        words = f"In {counted(len(served), 'run')} the drive was emulated ({drives})"
        about = "the controller alone" if case.is_of_a_build_alone else "no real asset, and never counts as hardware"
        answer.warn(f"{words}. Such a run is evidence about {about}")


def lack_for_damage(case: EvidenceSet, answer: CriterionResult) -> None:
    """A waiver can excuse one named run, but not a whole question's worth of records that may hide anything."""
    for words in case.inventory.damage:
        answer.lack(words, waivable=False)
    for words in case.inventory.ledger_damage:
        answer.lack(words, commands.CHECK_LEDGER, waivable=False)
    _lack_for_gone_analyses(case, answer)
    for attempt in (attempt for attempt in case.attempts if attempt.doubts):
        words = f"the run {attempt.name} cannot be trusted: {'; '.join(attempt.doubts)}"
        if attempt.excuse:
            answer.find(f"{words[0].upper()}{words[1:]}. It does not stand against the release, since {attempt.excuse}")
        else:
            answer.lack(f"{words}; put back the original", commands.CHECK_LEDGER, waivable=False)


def _lack_for_gone_analyses(case: EvidenceSet, answer: CriterionResult) -> None:
    for entry in case.inventory.gone:
        policy, created = entry.body.get("policy_fingerprint"), moment_of(entry.body.get("created"))
        if policy and case.keys.policy_fingerprint and not is_same(case.keys.policy_fingerprint, policy):
            continue
        rejected = " that rejected the policy" if entry.body.get("accepted") is False else ""
        words = f"ledger entry {entry.number} is a {entry.kind}{rejected} ({entry.body.get('file')}), which is gone"
        if entry.number in waived(case, "entry"):
            answer.warn(f"The {words}. That is waived")
        elif created and case.window_from and created < case.window_from:
            answer.find(f"The {words}. It is older than the evidence window")
        else:
            advice = "Put it back in the folder of runs, or waive this `entry`"
            answer.lack(f"{words} or was overwritten. {advice}", commands.CHECK_LEDGER, waivable=False)


def check_policy_file(case: EvidenceSet, answer: CriterionResult, path: Path) -> dict[str, Any]:
    """Refuse the release unless the file, and each one that it uses, is as it was tested. Raises FileError."""
    if not path.is_file():
        raise FileError(f"--policy {path}: is not a file. Give the policy's Python, ONNX or library file.")
    try:
        digest = file_digest(path)
        tested = _tested_files(case)
        own = [files for files in tested if _entry_for(files, path.name, digest)] or tested
        changes = list(dict.fromkeys(change for files in own for change in _changes(files, path, digest)))
    except OSError as error:
        raise FileError(f"--policy {path}: cannot be read: {error.strerror}.") from error
    if not tested:
        changes = ["no run that counts has a policy with a file of its own"]
    for change in changes:
        answer.lack(f"{path.name} is not the policy that was tested: {change}", waivable=False)
    return {"name": path.name, "sha256": digest, "matches": not changes}


def _tested_files(case: EvidenceSet) -> list[_Files]:
    wanted = case.keys.policy_fingerprint
    identities = [run.identities for run in case.driven if run.is_valid]
    own = [found for found in identities if not wanted or is_same(wanted, found.get("policy_fingerprint"))]
    return list(
        {repr(found["policy_files"]): found["policy_files"] for found in own if found.get("policy_files")}.values()
    )


def _entry_for(files: _Files, name: str, digest: str) -> Mapping[str, str] | None:
    by_name = (entry for entry in files if PurePosixPath(entry["path"]).name == name)
    return next(by_name, None) or next((entry for entry in files if entry["sha256"] == digest), None)


def _changes(files: _Files, path: Path, digest: str) -> Iterator[str]:
    entry = _entry_for(files, path.name, digest) or files[0]
    if entry["sha256"] != digest:
        yield f"its hash is {short(digest)}, and that of the tested {entry['path']} was {short(entry['sha256'])}"
        return
    folder = path.parent.joinpath(*[".."] * (len(PurePosixPath(entry["path"]).parts) - 1))
    for other in (other for other in files if other is not entry):
        if not (beside := folder / other["path"]).is_file():
            yield f"it was tested with {other['path']}, which is not beside it"
        elif file_digest(beside) != other["sha256"]:
            yield f"{other['path']}, which it uses, has changed"
