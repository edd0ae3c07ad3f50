"""Works out again, from an unpacked bundle's raw records, all that the bundle claims."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from twinrig.analysis.judge.verdict import judge
from twinrig.analysis.run import open_run
from twinrig.record.discovery import run_folders
from twinrig.record.reader import IDENTITIES_FILE, PLAN_FILE, RESULT_FILE, RunFolder, read_json
from twinrig.record.verdict import RULES_VERSION, RULES_WITH_DEFINITIONS, Verdict
from twinrig.release import GATE_FILE, REPORT_FILE
from twinrig.release.gate.answer import HARDWARE
from twinrig.release.gate.decision import decide
from twinrig.release.page import write_release_report
from twinrig.schema.manifest import load_manifest
from twinrig.util.documents import read_stored, sha256_of
from twinrig.util.errors import FileError

_SUBJECT = ("policy_version", "build", "asset_id")
_MOST_NAMED = 5  # of one file's differences
_DECISIVE = re.compile(
    r"verdict|decision|source|expires|narrower\b.*|subject\.(policy_version|build|asset_id)"
    r"|(checks|measurements|effects|answers|requirements)"
    r"(\[\d+\]\.(passed|broken|margin|value|outcome|answered|waived|status))?"
)

# What a run's raw record shows, whichever rules then turn it into a verdict.
_MEASURED = re.compile(r"source|(checks|measurements)(\[\d+\]\.(broken|margin|value))?|effects(\[\d+\]\.outcome)?")


class Comparison(NamedTuple):
    differences: list["Difference"]
    change_of_rules: str | None = None  # how today's rules judge it, if other rules made it and they disagree


class Difference(NamedTuple):
    key: str
    stored: Any
    recomputed: Any

    @property
    def is_decisive(self) -> bool:
        """Another release may word its findings otherwise, but must agree on these."""
        return bool(_DECISIVE.fullmatch(self.key))


def files_named_by(manifest: Path) -> dict[str, str]:
    """Those that the gate opens, by key."""
    keys = load_manifest(manifest).keys
    return {key: given for key in ("requirements", "previous") if (given := getattr(keys, key))}


def check_run(folder: Path) -> Comparison:
    stored, run = read_json(folder / RESULT_FILE), open_run(folder)
    if stored is None:  # it claims nothing, and counts as aborted
        return Comparison([])
    if not run.record.is_closed or stored.get("event_count") != len(run.record.events):
        # It was written before the run ended, and only its verdict stands.
        return Comparison(_differences({"verdict": stored.get("verdict")}, {"verdict": run.verdict.value}))
    recomputed = judge(RunFolder.read(folder)).to_json()
    # A run from an earlier release lacks the newer keys, which is no contradiction where they find nothing.
    found = {key: value for key, value in recomputed.items() if value or key in stored}
    differences = _differences(stored | {"path": None}, found | {"path": None})
    if _rules_of(stored, "definition" in run.record.plan.model_fields_set) == RULES_VERSION:
        return Comparison(differences)
    was, now = stored.get("verdict"), recomputed["verdict"]
    # Rules differ in what makes a test valid. No rules let a failed or an aborted run pass.
    is_rule_change = was == now or Verdict.INVALID in (was, now)
    kept = [one for one in differences if _MEASURED.fullmatch(one.key) or (one.key == "verdict" and not is_rule_change)]
    reasons = "".join(f": {reason}" for reason in recomputed["reasons"][:1])
    return Comparison(kept, f"{folder.name} was judged {was}, and is now {now}{reasons}" if was != now else None)


def _rules_of(stored: Mapping[str, Any], has_definitions: bool) -> int:
    """Return the version of the rules that made a result. It cannot be older than the runs that it is about."""
    return max(int(stored.get("rules_version", 1)), RULES_WITH_DEFINITIONS if has_definitions else 1)


def release_of(run: Path) -> str | None:
    maker = (read_json(run / IDENTITIES_FILE) or {}).get("packages", {}).get("twinrig")
    return str(maker) if maker else None


def check_gate(folder: Path, manifest: Path, runs: Path) -> tuple[dict[str, Any], dict[str, Any], Comparison]:
    """Return the signed answer, the one that today's rules give for the same moment, and how the two differ."""
    for key, given in files_named_by(manifest).items():
        if os.path.isabs(given) or not Path(os.path.abspath(manifest.parent / given)).is_relative_to(folder):
            raise FileError(f"{manifest}: {key} is {given}, which is outside the bundle")
    stored = read_stored(folder / GATE_FILE, "gate")
    recomputed = decide(manifest, runs, str(stored["decided_at"]))
    plans = (read_json(run / PLAN_FILE) or {} for run in run_folders(runs))
    if _rules_of(stored, any("definition" in plan for plan in plans)) == RULES_VERSION:
        return recomputed, recomputed, Comparison(_differences(stored, recomputed))
    # The subject and the sources of the runs do not depend on the rules.
    sources = {run["source"] for run in (*recomputed["runs"], *recomputed["set_aside"])}
    claims_hardware = stored["source"] == HARDWARE or stored["decision"] in ("release", "narrower")
    differences = [Difference("source", HARDWARE, "no such run")] if claims_hardware and HARDWARE not in sources else []
    differences += _differences(
        *({"subject": {k: one["subject"].get(k) for k in _SUBJECT}} for one in (stored, recomputed))
    )
    change = None
    if stored["decision"] != recomputed["decision"]:
        reasons = "".join(f": {gap['what']}" for gap in recomputed["missing"][:1])
        change = f"the decision was {stored['decision']}, and is now {recomputed['decision']}{reasons}"
    return stored, recomputed, Comparison(differences, change)


def check_report(folder: Path, gate: dict[str, Any], manifest: Path, runs: Path) -> Iterator[str]:
    """A difference is no proof of a change, since the page holds the plotting library of the day."""
    signed = sha256_of(folder / REPORT_FILE)
    if sha256_of(write_release_report(gate, manifest, runs, folder / REPORT_FILE)) != signed:
        yield (
            f"{REPORT_FILE} is signed, but is NOT the page that the records give here: it was edited, "
            "or made with other versions of twinrig or its libraries"
        )


def in_brief(path: Path, differences: Sequence[Difference], maker: str) -> Iterator[str]:
    for key, stored, recomputed in differences[:_MOST_NAMED]:
        yield f"{path}: {key} is {stored!s:.100}, and the records give {recomputed!s:.100}"
    if len(differences) > _MOST_NAMED:
        yield f"{path}: {len(differences) - _MOST_NAMED} more values differ from what the records give"
    if differences and maker != version("twinrig"):
        yield f"{path}: twinrig {maker} made it, and this is {version('twinrig')}"


def _differences(stored: dict[str, Any], recomputed: dict[str, Any]) -> list[Difference]:
    found = [difference._replace(key=difference.key[1:]) for difference in _compare(stored, recomputed, "")]
    return sorted(found, key=lambda difference: not difference.is_decisive)


def _compare(stored: Any, recomputed: Any, key: str) -> Iterator[Difference]:
    if isinstance(stored, dict) and isinstance(recomputed, dict):
        for name in {**recomputed, **stored}:
            yield from _compare(stored.get(name), recomputed.get(name), f"{key}.{name}")
    elif isinstance(stored, list) and isinstance(recomputed, list) and len(stored) == len(recomputed):
        for index, pair in enumerate(zip(stored, recomputed, strict=True)):
            yield from _compare(pair[0], pair[1], f"{key}[{index}]")
    elif stored != recomputed and not _is_rounding(stored, recomputed):
        yield Difference(key, stored, recomputed)


def _is_rounding(stored: Any, recomputed: Any) -> bool:
    """Sums differ in their last bits from one processor to another."""
    are_floats = isinstance(stored, float) and isinstance(recomputed, float)
    return are_floats and math.isclose(stored, recomputed, rel_tol=1e-9, abs_tol=1e-15)
