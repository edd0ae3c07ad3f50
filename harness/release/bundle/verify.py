"""Checks a bundle offline. It is data: none of its code is run, and it is unpacked only in a private folder."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from twinrig.ledger.summary import in_words, printable
from twinrig.release import GATE_FILE, REPORT_FILE
from twinrig.release.bundle.archive import Listing, Refused, unpack
from twinrig.release.bundle.signing import fingerprint
from twinrig.release.gate.answer import counted
from twinrig.util.errors import FileError

_SUBJECT = ("policy_version", "build", "asset_id")


def verify_bundle(path: Path, key: Ed25519PublicKey) -> dict[str, Any]:
    """A bundle that is not intact has `problems`, and no decision. Raises FileError if there is no such file."""
    if not path.is_file():
        raise FileError(f"{path}: is not a file. Give the bundle's zip archive.")
    found: dict[str, Any] = {"bundle": str(path), "key": fingerprint(key), "intact": False}
    found |= {
        "decision": None,
        "source": None,
        "current_decision": None,
        "problems": [],
        "notes": [],
        "rule_changes": [],
    }
    with tempfile.TemporaryDirectory(prefix="twinrig-verify-") as temporary:
        folder = Path(temporary).resolve()
        try:
            with path.open("rb") as file:
                listing = unpack(file, key, folder)
            found |= _recompute(folder, listing)
        except Refused as refusal:
            found["problems"] = refusal.args
        except OSError as error:
            raise FileError(f"{path}: cannot be read: {error.strerror}.") from error
    texts = ("problems", "notes", "rule_changes")
    return found | {key: [printable(text.replace(f"{folder}/", "")) for text in found[key]] for key in texts}


def _recompute(folder: Path, listing: Listing) -> dict[str, Any]:
    # These take a second to import, which an archive that is refused need not wait for.
    from twinrig.release.bundle import recompute as again

    due = (listing.manifest, GATE_FILE, REPORT_FILE)
    if problems := [f"{name} is missing, and every bundle has it" for name in due if name not in listing.members]:
        raise Refused(*problems)
    notes: list[str] = []
    makers: dict[Path, str | None] = {}
    comparisons, runs = {}, _check_ledgers(folder / listing.runs, listing.ledger_head, problems, notes)
    for run in runs:
        with _checking(run, problems):
            comparisons[run / "run.json"], makers[run / "run.json"] = again.check_run(run), again.release_of(run)
    with _checking(folder / GATE_FILE, problems):
        gate, current, comparisons[folder / GATE_FILE] = again.check_gate(
            folder, folder / listing.manifest, folder / listing.runs
        )
    for path, (found, _) in comparisons.items():
        maker = makers.get(path) or listing.twinrig
        is_refused = maker == version("twinrig") or any(difference.is_decisive for difference in found)
        (problems if is_refused else notes).extend(again.in_brief(path, found, maker))
    if problems:
        raise Refused(*problems)
    with _checking(folder / REPORT_FILE, notes):
        if gate is current:
            notes += again.check_report(folder, gate, folder / listing.manifest, folder / listing.runs)
        else:
            notes.append(f"other rules made {GATE_FILE} and {REPORT_FILE}, which are signed but cannot be recomputed")
    told = {key: gate[key] for key in ("decision", "source", "decided_at", "expires", "profile", "subject", "narrower")}
    told |= {"caveats": gate.get("caveats") or [], "current_decision": current["decision"]}
    told["rule_changes"] = [change for _, change in reversed(comparisons.values()) if change]
    counts = {"members": len(listing.members), "runs": len(runs)}
    return {"intact": True, **told, **counts, "ledger_head": listing.ledger_head, "notes": notes}


def _check_ledgers(runs: Path, signed_head: str | None, problems: list[str], notes: list[str]) -> list[Path]:
    """Gives all the run folders."""
    from twinrig.ledger.append import ledger_of
    from twinrig.ledger.audit import audit
    from twinrig.record.discovery import LEDGER_FILE, run_folders

    homes = sorted({runs, *(path.parent for path in runs.rglob(LEDGER_FILE))})
    for home in homes:
        with _checking(ledger_of(home), problems):
            ledger = audit(home, signed_head if home == runs else None)
            problems += [f"{ledger_of(home)}: {text}" for text in ledger.damage]
            notes += [*ledger.gaps(), *ledger.doubts]
            if home == runs and ledger.head != signed_head and not ledger.damage:
                problems.append(f"{ledger_of(runs)}: it ends at {ledger.head}, and {signed_head} was signed")
    return [run for home in homes for run in run_folders(home)]


@contextlib.contextmanager
def _checking(path: Path, problems: list[str]) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        problems.append(str(error))
    except Exception as error:  # a signed record can still hold anything, and then the bundle is not intact
        problems.append(f"{path}: cannot be recomputed: {type(error).__name__}: {error}")


def describe_verification(found: Mapping[str, Any]) -> str:
    if not found["intact"]:
        lines = [f"NOT INTACT {found['bundle']}: trust nothing in it", *found["problems"]]
        return "\n  ".join(lines)
    meaning = {
        "release": "RELEASE",
        "narrower": "NARROWER release than the one asked for",
        "rehearsal": "REHEARSAL. Evidence from hardware is lacking, so it releases nothing",
        "refusal": "REFUSAL. It releases nothing",
    }[found["decision"]]
    now = found["current_decision"]
    verdicts = counted(found["runs"], "verdict")
    rows = {
        "decision": meaning,
        "source": found["source"],
        "of": in_words({key: found["subject"][key] for key in _SUBJECT if found["subject"].get(key)}),
        "decided": found["decided_at"] + (f"; it lapses at {found['expires']}" if found["expires"] else ""),
        "signed by": f"the key {found['key']}",
        "checked": f"{found['members']} hashes; {verdicts} and the gate's answer, from the raw records",
        "ledger": f"whole up to {found['ledger_head']}" if found["ledger_head"] else "none",
    }
    remarks = [(label, text) for label in ("caveat", "note") for text in found[f"{label}s"]]
    remarks += [("new rules", text) for text in found["rule_changes"]]
    lines = [f"{label:10} {printable(text)}" for label, text in (*rows.items(), *remarks)]
    title = f"INTACT {found['bundle']}: {found['decision']} ({found['source']})"
    return "\n  ".join([title + (f" as signed; {now} by today's rules" if now != found["decision"] else ""), *lines])
