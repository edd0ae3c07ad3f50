"""Compares the policy file that is about to ship with the files that the evidence was made with. No code is run."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from twinrig.evidence.gate.answer import Answer, is_same, short
from twinrig.evidence.gate.case import Case
from twinrig.files.digests import file_digest
from twinrig.files.errors import FileError

_Files = Sequence[Mapping[str, str]]  # as in identities.json: the main file first, and paths from its folder


def check_policy_file(case: Case, answer: Answer, path: Path) -> dict[str, Any]:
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


def _tested_files(case: Case) -> list[_Files]:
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
