"""Recomputes the verdicts, the decision and the report of an unpacked bundle from its raw records."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from twinrig.analysis.judge.verdict import judge
from twinrig.analysis.run import open_run
from twinrig.record.discovery import run_folders
from twinrig.record.identities import read_identities
from twinrig.record.reader import RESULT_FILE, read_json, read_plan
from twinrig.record.verdict import RULES_VERSION, RULES_WITH_DEFINITIONS, Verdict
from twinrig.release import GATE_FILE, REPORT_FILE
from twinrig.release.gate.answer import HARDWARE
from twinrig.release.gate.decision import decide
from twinrig.release.gate.document import GateDocument
from twinrig.release.gate.run_evidence import RunSummary, read_record
from twinrig.release.page import write_release_report
from twinrig.schema.manifest import load_manifest
from twinrig.util.documents import read_stored, sha256_of
from twinrig.util.errors import FileError

_SUBJECT_KEYS = {"policy_version", "build", "asset_id"}
_MAX_LISTED_DIFFERENCES = 5  # for each file
_DECISIVE_KEYS = re.compile(
    r"verdict|decision|source|expires|narrower\b.*|subject\.(policy_version|build|asset_id)"
    r"|(checks|measurements|effects|answers|requirements)"
    r"(\[\d+\]\.(passed|broken|margin|value|outcome|answered|waived|status))?"
)
# The keys of `run.json` that follow from the raw record under any version of the rules.
_MEASURED_KEYS = re.compile(r"source|(checks|measurements)(\[\d+\]\.(broken|margin|value))?|effects(\[\d+\]\.outcome)?")


class Difference(NamedTuple):
    key: str
    stored: object
    recomputed: object

    @property
    def is_decisive(self) -> bool:
        """Whether every version of twinrig must agree on this key. The wording of findings may change."""
        return bool(_DECISIVE_KEYS.fullmatch(self.key))


class Comparison(NamedTuple):
    differences: list[Difference]
    rule_change: str | None = None  # the current outcome, if earlier rules gave another


def files_named_by(manifest: Path) -> dict[str, str]:
    """Return the paths of the files that the gate opens, by their keys in the manifest."""
    config = load_manifest(manifest).keys
    return {key: given for key in ("requirements", "previous") if (given := getattr(config, key))}


def check_run(folder: Path) -> Comparison:
    """Compare a run's `run.json` with the result that its raw record gives. Raises FileError."""
    content, record = read_json(folder / RESULT_FILE), read_record(folder)
    if content is None:  # it claims nothing, and the run counts as aborted
        return Comparison([])
    stored, run = RunSummary.parse(content, folder / RESULT_FILE), open_run(folder)
    if not run.record.is_closed or stored.event_count != len(run.record.events):
        # The file was written before the run ended, so only its verdict can be compared.
        return Comparison(_differences({"verdict": stored.verdict.value}, {"verdict": run.verdict.value}))
    result = judge(record)
    # A run from an earlier release lacks the newer keys, which is no contradiction if they are empty.
    recomputed = {key: value for key, value in result.to_json().items() if value or key in content}
    differences = _differences(content | {"path": None}, recomputed | {"path": None})
    if _has_current_rules(stored.rules_version, [folder]):
        return Comparison(differences)
    was, now = stored.verdict, result.verdict
    # Versions of the rules differ in what makes a test valid, but none lets a failed or an aborted run pass.
    is_explained = was == now or Verdict.INVALID in (was, now)
    kept = [
        one for one in differences if _MEASURED_KEYS.fullmatch(one.key) or (one.key == "verdict" and not is_explained)
    ]
    reason = f": {result.reasons[0]}" if result.reasons else ""
    return Comparison(kept, f"{folder.name} was judged {was}, and is now {now}{reason}" if was != now else None)


def _has_current_rules(stated_version: int, runs: Sequence[Path]) -> bool:
    """Whether the current rules made a result. Its rules cannot be older than the runs that it is about."""
    has_definitions = any("definition" in read_plan(run).model_fields_set for run in runs)
    return max(stated_version, RULES_WITH_DEFINITIONS if has_definitions else 1) == RULES_VERSION


def twinrig_version_of(run: Path) -> str | None:
    """Return the version of twinrig that recorded a run. Raises FileError."""
    return identities.packages.get("twinrig") if (identities := read_identities(run)) else None


def check_gate(folder: Path, manifest: Path, runs: Path) -> tuple[GateDocument, GateDocument, Comparison]:
    """Return the signed decision, the one that the current rules give for the same time, and their differences.

    If the current rules made the signed decision, the recomputed one is returned for both. Raises FileError.
    """
    for key, given in files_named_by(manifest).items():
        if os.path.isabs(given) or not Path(os.path.abspath(manifest.parent / given)).is_relative_to(folder):
            raise FileError(f"{manifest}: {key} is {given}, which is outside the bundle")
    content = read_stored(folder / GATE_FILE, GateDocument.KIND)
    stored = GateDocument.parse(content, folder / GATE_FILE)
    current = decide(manifest, runs, stored.decided_at)
    if _has_current_rules(stored.rules_version, run_folders(runs)):
        return current, current, Comparison(_differences(content, current.to_json()))
    # The subject and the sources of the runs do not depend on the rules.
    sources = {run.source for run in current.runs} | {one.source for one in current.excluded}
    claims_hardware = stored.source == HARDWARE or stored.decision in ("release", "narrower")
    differences = [Difference("source", HARDWARE, "no such run")] if claims_hardware and HARDWARE not in sources else []
    subjects = ({"subject": gate.subject.model_dump(include=_SUBJECT_KEYS)} for gate in (stored, current))
    differences += _differences(*subjects)
    change = None
    if stored.decision != current.decision:
        reason = f": {current.missing[0].what}" if current.missing else ""
        change = f"the decision was {stored.decision}, and is now {current.decision}{reason}"
    return stored, current, Comparison(differences, change)


def check_report(folder: Path, gate: GateDocument, manifest: Path, runs: Path) -> Iterator[str]:
    """Yield a note if the report differs. That does not prove an edit, since the page embeds the plotting library."""
    signed = sha256_of(folder / REPORT_FILE)
    if sha256_of(write_release_report(gate, manifest, runs, folder / REPORT_FILE)) != signed:
        yield (
            f"{REPORT_FILE} is signed, but is NOT the page that the records produce here: it was edited, "
            "or made with other versions of twinrig or its libraries"
        )


def describe_differences(path: Path, differences: Sequence[Difference], made_by: str) -> Iterator[str]:
    """Describe a file's first few differences. `made_by` is the version of twinrig that wrote it."""
    for key, stored, recomputed in differences[:_MAX_LISTED_DIFFERENCES]:
        yield f"{path}: {key} is {stored!s:.100}, and the records give {recomputed!s:.100}"
    if (more := len(differences) - _MAX_LISTED_DIFFERENCES) > 0:
        yield f"{path}: {more} more values differ from what the records give"
    if differences and made_by != version("twinrig"):
        yield f"{path}: twinrig {made_by} made it, and this is {version('twinrig')}"


def _differences(stored: Mapping[str, object], recomputed: Mapping[str, object]) -> list[Difference]:
    """Compare two JSON documents, and return the decisive differences first."""
    found = [difference._replace(key=difference.key[1:]) for difference in _compare(stored, recomputed, "")]
    return sorted(found, key=lambda difference: not difference.is_decisive)


def _compare(stored: object, recomputed: object, key: str) -> Iterator[Difference]:
    if isinstance(stored, dict) and isinstance(recomputed, dict):
        for name in {**recomputed, **stored}:
            yield from _compare(stored.get(name), recomputed.get(name), f"{key}.{name}")
    elif isinstance(stored, list) and isinstance(recomputed, list) and len(stored) == len(recomputed):
        for index, pair in enumerate(zip(stored, recomputed, strict=True)):
            yield from _compare(pair[0], pair[1], f"{key}[{index}]")
    elif stored != recomputed and not _is_rounding(stored, recomputed):
        yield Difference(key, stored, recomputed)


def _is_rounding(stored: object, recomputed: object) -> bool:
    """Whether two floats differ only in their last bits, as sums do from one processor to another."""
    if not (isinstance(stored, float) and isinstance(recomputed, float)):
        return False
    return math.isclose(stored, recomputed, rel_tol=1e-9, abs_tol=1e-15)
