"""Compares the policy file that is about to ship with the files that were tested. No code is run."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from twinrig.record.identities import FileHash
from twinrig.release.gate.answer import CriterionResult, short_hash
from twinrig.release.gate.document import PolicyFile
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.util.digests import file_digest
from twinrig.util.errors import FileError


def check_policy_file(evidence: EvidenceSet, criterion: CriterionResult, path: Path) -> PolicyFile:
    """Add a gap unless the file, and each file that it uses, is as it was tested. Raises FileError."""
    if not path.is_file():
        raise FileError(f"--policy {path}: is not a file. Give the policy's Python, ONNX or library file.")
    try:
        digest = file_digest(path)
        tested = _tested_files(evidence)
        own = [files for files in tested if _entry_for(files, path.name, digest)] or tested
        changes = list(dict.fromkeys(change for files in own for change in _changes(files, path, digest)))
    except OSError as error:
        raise FileError(f"--policy {path}: cannot be read: {error.strerror}.") from error
    if not tested:
        changes = ["no valid run used a policy from a user's file"]
    for change in changes:
        criterion.add_gap(f"{path.name} is not the policy that was tested: {change}", waivable=False)
    return PolicyFile(name=path.name, sha256=digest, matches=not changes)


def _tested_files(evidence: EvidenceSet) -> list[list[FileHash]]:
    """Return the files of each distinct policy that a valid run tested."""
    identities = [run.identities for run in evidence.driven if run.is_valid]
    if evidence.config.policy_fingerprint:
        identities = [one for one in identities if evidence.is_released_policy(one.policy_fingerprint)]
    return list({repr(one.policy_files): one.policy_files for one in identities if one.policy_files}.values())


def _entry_for(files: Sequence[FileHash], name: str, digest: str) -> FileHash | None:
    by_name = (entry for entry in files if PurePosixPath(entry.path).name == name)
    return next(by_name, None) or next((entry for entry in files if entry.sha256 == digest), None)


def _changes(files: Sequence[FileHash], path: Path, digest: str) -> Iterator[str]:
    entry = _entry_for(files, path.name, digest) or files[0]
    if entry.sha256 != digest:
        yield f"its hash is {short_hash(digest)}, and that of the tested {entry.path} was {short_hash(entry.sha256)}"
        return
    folder = path.parent.joinpath(*[".."] * (len(PurePosixPath(entry.path).parts) - 1))
    for other in (other for other in files if other is not entry):
        if not (beside := folder / other.path).is_file():
            yield f"it was tested with {other.path}, which is not beside it"
        elif file_digest(beside) != other.sha256:
            yield f"{other.path}, which it uses, has changed"
