"""The report for a release review. It is the same wherever manifest and runs are moved."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import UndefinedError
from markupsafe import Markup

from twinrig.evidence import summary
from twinrig.evidence.gate.attempts import DAMAGE
from twinrig.evidence.gate.summary import describe_narrower, describe_subject
from twinrig.evidence.pages.grants import grant_facts
from twinrig.evidence.pages.plots import Plots
from twinrig.evidence.pages.release_evidence import Evidence
from twinrig.evidence.pages.rendering import render, write_html
from twinrig.evidence.run import open_run
from twinrig.files.manifest import load_manifest
from twinrig.files.stored import read_stored, sha256_of

_PLOTTED_POINTS = 100_000
_MEANINGS = {
    "release": "The evidence supports the release that was asked for.",
    "narrower": "The evidence supports less than was asked for.",
    "rehearsal": "This is not a release, since evidence from hardware is lacking.",
    "refusal": "The evidence does not support a release.",
}


def write_release_report(gate: Mapping[str, Any], manifest_path: Path, runs_dir: Path, out_path: Path) -> Path:
    """`gate` is what `decide` gave for this manifest and these runs. Raises FileError."""
    manifest, evidence = load_manifest(manifest_path), Evidence(gate, runs_dir)
    name = describe_subject(gate["subject"]) or manifest_path.name
    body = render(
        "release.html",
        gate=gate,
        name=name,
        meaning=_MEANINGS[gate["decision"]],
        narrower=gate["narrower"] and describe_narrower(gate["narrower"]),
        keys=manifest.keys,
        grant=list(
            grant_facts({"withdraw_on": manifest.keys.withdraw_on, **(manifest.document.tree.get("authority") or {})})
        ),
        evidence=evidence,
        summary=summary,
        closest=_closest_call(evidence, runs_dir),
        analyses=_analyses(gate, runs_dir),
    )
    return write_html(out_path, f"{gate['decision'].upper()} ({gate['source']})  {name}", body)


def _closest_call(evidence: Evidence, runs_dir: Path) -> dict[str, Any] | None:
    if not (found := evidence.closest_call()):
        return None
    attempt, check = found
    run = open_run(runs_dir / str(attempt.path))
    run.result = attempt.result
    return {"attempt": attempt, "check": check, "plots": Plots(run, _PLOTTED_POINTS)}


def _analyses(gate: Mapping[str, Any], runs_dir: Path) -> dict[str, list[Markup]]:
    """By kind, oldest first. A refusal over a damaged document must still get its report."""
    parts: dict[str, list[Markup]] = {}
    for analysis in gate["analyses"]:
        path, kind = runs_dir / analysis["path"], analysis["kind"]
        try:
            document = read_stored(path, kind) if sha256_of(path) == analysis["sha256"] else None
            part = render("release_analysis.html", analysis=analysis, document=document)
        except (*DAMAGE, UndefinedError):
            part = render("release_analysis.html", analysis=analysis, document=None)
        parts.setdefault(kind, []).append(part)
    return parts
