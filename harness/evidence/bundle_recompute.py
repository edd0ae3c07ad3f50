"""Works out again, from an unpacked bundle's raw records, all that the bundle claims."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from twinrig.evidence.gate.decision import decide
from twinrig.evidence.gate.outputs import GATE_FILE, REPORT_FILE
from twinrig.evidence.judge import judge
from twinrig.evidence.pages.release import write_release_report
from twinrig.evidence.record import IDENTITIES_FILE, RESULT_FILE, Record, read_json
from twinrig.evidence.run import open_run
from twinrig.files.errors import FileError
from twinrig.files.manifest import load_manifest
from twinrig.files.stored import read_stored, sha256_of

_MOST_NAMED = 5  # of one file's differences
_DECISIVE = re.compile(
    r"verdict|decision|source|expires|narrower\b.*|(checks|effects|answers|requirements)"
    r"(\[\d+\]\.(passed|broken|margin|outcome|answered|waived|status))?"
)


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


def check_run(folder: Path) -> list[Difference]:
    stored, run = read_json(folder / RESULT_FILE), open_run(folder)
    if stored is None:  # it claims nothing, and counts as aborted
        return []
    if run.record.closing and stored.get("event_count") == len(run.record.events):
        # A run from an earlier release lacks the newer keys, which is no contradiction where they find nothing.
        recomputed = {key: value for key, value in judge(Record.read(folder)).items() if value or key in stored}
        return _differences(stored | {"path": None}, recomputed | {"path": None})
    # It was written before the run ended, and only its verdict stands.
    return _differences({"verdict": stored.get("verdict")}, {"verdict": run.verdict.value})


def release_of(run: Path) -> str | None:
    maker = (read_json(run / IDENTITIES_FILE) or {}).get("packages", {}).get("twinrig")
    return str(maker) if maker else None


def check_gate(folder: Path, manifest: Path, runs: Path) -> tuple[dict[str, Any], list[Difference]]:
    """The answer at the time that the bundle's own was given, and where the two differ."""
    for key, given in files_named_by(manifest).items():
        if os.path.isabs(given) or not Path(os.path.abspath(manifest.parent / given)).is_relative_to(folder):
            raise FileError(f"{manifest}: {key} is {given}, which is outside the bundle")
    stored = read_stored(folder / GATE_FILE, "gate")
    recomputed = decide(manifest, runs, str(stored["decided_at"]))
    return recomputed, _differences(stored, recomputed)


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
