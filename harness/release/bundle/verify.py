"""Verifies a bundle offline. None of its code is run, and it is unpacked only into a private temporary folder."""

import contextlib
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from twinrig.ledger.summary import in_words, printable
from twinrig.release import GATE_FILE, REPORT_FILE
from twinrig.release.bundle.archive import HashList, Refused, unpack
from twinrig.release.bundle.signing import fingerprint
from twinrig.release.gate.answer import counted
from twinrig.release.gate.document import Decision, NarrowerLimits, Subject
from twinrig.util.errors import ConfigError, FileError
from twinrig.util.stored import Stored, stored_as

_MEANINGS = {
    "release": "RELEASE",
    "narrower": "NARROWER release than was requested",
    "rehearsal": "REHEARSAL. Hardware evidence is missing, so this is not a release",
    "refusal": "REFUSAL. This is not a release",
}


class Verification(Stored):
    """The result of `twinrig verify`. A bundle that is not intact has `problems`, and no decision."""

    bundle: str
    key: str  # the fingerprint of the public key
    intact: bool
    decision: Decision | None  # as it was signed
    source: str | None
    current_decision: Decision | None  # under the current rules
    problems: list[str]
    notes: list[str]
    rule_changes: list[str]


class IntactBundle(Verification):
    decision: Decision
    source: str
    decided_at: str
    expires: str | None
    profile: str
    subject: Subject
    narrower: NarrowerLimits | None
    caveats: list[str]
    member_count: int = stored_as("members")
    run_count: int = stored_as("runs")
    ledger_head: str | None


def verify_bundle(path: Path, key: Ed25519PublicKey) -> Verification:
    """Check a bundle's signature and hashes, and recompute its results. Raises FileError if it cannot be opened."""
    if not path.is_file():
        raise FileError(f"{path}: is not a file. Give the bundle's zip archive.")
    with tempfile.TemporaryDirectory(prefix="twinrig-verify-") as temporary:
        folder = Path(temporary).resolve()
        result: Verification
        try:
            with path.open("rb") as file:
                hashes = unpack(file, key, folder)
            result = _recompute(path, fingerprint(key), folder, hashes)
        except Refused as refusal:
            result = Verification(
                bundle=str(path),
                key=fingerprint(key),
                intact=False,
                decision=None,
                source=None,
                current_decision=None,
                problems=[printable(problem) for problem in refusal.args],
                notes=[],
                rule_changes=[],
            )
        except OSError as error:
            raise FileError(f"{path}: cannot be read: {error.strerror}.") from error
    for texts in (result.problems, result.notes, result.rule_changes):
        texts[:] = [printable(text.replace(f"{folder}/", "")) for text in texts]
    return result


def _recompute(bundle: Path, key_fingerprint: str, folder: Path, hashes: HashList) -> IntactBundle:
    """Recompute the results of an unpacked bundle. Raises Refused if they contradict the signed ones."""
    # This import takes a second, which is not needed to refuse a bad archive.
    from twinrig.release.bundle import recompute

    required = (hashes.manifest, GATE_FILE, REPORT_FILE)
    if problems := [f"{name} is missing from the bundle" for name in required if name not in hashes.members]:
        raise Refused(*problems)
    manifest, runs_dir = folder / hashes.manifest, folder / hashes.runs
    notes, comparisons, versions = list[str](), {}, {}
    runs = _check_ledgers(runs_dir, hashes.ledger_head, problems, notes)
    for run in runs:
        with _collecting_errors(run, problems):
            comparisons[run / "run.json"] = recompute.check_run(run)
            versions[run / "run.json"] = recompute.twinrig_version_of(run)
    with _collecting_errors(folder / GATE_FILE, problems):
        gate, current, comparisons[folder / GATE_FILE] = recompute.check_gate(folder, manifest, runs_dir)
    for path, (differences, _) in comparisons.items():
        made_by = versions.get(path) or hashes.twinrig_version
        is_refused = made_by == version("twinrig") or any(difference.is_decisive for difference in differences)
        (problems if is_refused else notes).extend(recompute.describe_differences(path, differences, made_by))
    if problems:
        raise Refused(*problems)
    with _collecting_errors(folder / REPORT_FILE, notes):
        if gate is current:
            notes += recompute.check_report(folder, gate, manifest, runs_dir)
        else:
            notes.append(f"{GATE_FILE} and {REPORT_FILE} are signed, but use other rules and cannot be recomputed")
    return IntactBundle(
        bundle=str(bundle),
        key=key_fingerprint,
        intact=True,
        decision=gate.decision,
        source=gate.source,
        current_decision=current.decision,
        problems=[],
        notes=notes,
        rule_changes=[change for _, change in reversed(comparisons.values()) if change],
        decided_at=gate.decided_at,
        expires=gate.expires,
        profile=gate.profile,
        subject=gate.subject,
        narrower=gate.narrower,
        caveats=gate.caveats or [],
        member_count=len(hashes.members),
        run_count=len(runs),
        ledger_head=hashes.ledger_head,
    )


def _check_ledgers(runs_dir: Path, signed_head: str | None, problems: list[str], notes: list[str]) -> list[Path]:
    """Audit each ledger in the bundle, and return all the run folders."""
    from twinrig.ledger.append import ledger_of
    from twinrig.ledger.audit import audit
    from twinrig.record.discovery import LEDGER_FILE, run_folders

    folders = sorted({runs_dir, *(path.parent for path in runs_dir.rglob(LEDGER_FILE))})
    for folder in folders:
        with _collecting_errors(ledger_of(folder), problems):
            ledger = audit(folder, signed_head if folder == runs_dir else None)
            problems += [f"{ledger_of(folder)}: {text}" for text in ledger.damage]
            notes += [*ledger.gaps(), *ledger.doubts]
            if folder == runs_dir and ledger.head != signed_head and not ledger.damage:
                problems.append(f"{ledger_of(folder)}: it ends at {ledger.head}, and {signed_head} was signed")
    return [run for folder in folders for run in run_folders(folder)]


@contextlib.contextmanager
def _collecting_errors(path: Path, messages: list[str]) -> Iterator[None]:
    """Turn an unreadable or invalid file into a message. Any other exception is a bug, and is not caught."""
    try:
        yield
    except FileError as error:
        messages.append(str(error))
    except ConfigError as error:
        messages.append(f"{path}: cannot be recomputed: an expression {error}")


def describe_verification(result: Verification) -> str:
    if not isinstance(result, IntactBundle):
        return "\n  ".join([f"NOT INTACT {result.bundle}: do not trust its contents", *result.problems])
    subject = result.subject.model_dump(include={"policy_version", "build", "asset_id"}, exclude_none=True)
    verdicts = counted(result.run_count, "verdict")
    rows = [
        ("decision", _MEANINGS[result.decision]),
        ("source", result.source),
        ("subject", in_words(subject)),
        ("decided", result.decided_at + (f"; it expires at {result.expires}" if result.expires else "")),
        ("signed by", f"the key {result.key}"),
        ("checked", f"{result.member_count} hashes; {verdicts} and the decision, from the raw records"),
        ("ledger", f"intact up to {result.ledger_head}" if result.ledger_head else "none"),
        *(("caveat", text) for text in result.caveats),
        *(("note", text) for text in result.notes),
        *(("new rules", text) for text in result.rule_changes),
    ]
    title = f"INTACT {result.bundle}: {result.decision} ({result.source})"
    if result.current_decision != result.decision:
        title += f" as signed; {result.current_decision} under the current rules"
    return "\n  ".join([title, *(f"{label:10} {printable(text)}" for label, text in rows)])
