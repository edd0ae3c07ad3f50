"""Writes the HTML report for a release review. Its content does not depend on where the evidence is stored."""

from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup

from twinrig.analysis import summary
from twinrig.analysis.run import open_run
from twinrig.record.result import CheckResult
from twinrig.release.gate.analysis_evidence import MODELS
from twinrig.release.gate.document import GateDocument
from twinrig.release.gate.summary import describe_decision, describe_narrower, describe_subject
from twinrig.release.page_tables import ReportedRun, RunTables
from twinrig.report.plots import Plots
from twinrig.report.rendering import render, write_html
from twinrig.report.run_page import grant_facts
from twinrig.schema.manifest import load_manifest
from twinrig.util.documents import sha256_of
from twinrig.util.errors import FileError

_PLOTTED_POINTS = 100_000


class _PlottedCheck(NamedTuple):
    run: ReportedRun
    check: CheckResult
    plots: Plots


def write_release_report(gate: GateDocument, manifest_path: Path, runs_dir: Path, out_path: Path) -> Path:
    """Write the report of a decision on this manifest and these runs, and return its path. Raises FileError."""
    manifest, tables = load_manifest(manifest_path), RunTables(gate, runs_dir)
    name = describe_subject(gate.subject) or manifest_path.name
    meaning = ("this is " if gate.decision == "rehearsal" else "") + describe_decision(gate)
    grant = {"withdraw_on": manifest.keys.withdraw_on, **(manifest.document.tree.get("authority") or {})}
    body = render(
        "release.html",
        gate=gate,
        name=name,
        meaning=f"{meaning[0].upper()}{meaning[1:]}.",
        narrower=gate.narrower and describe_narrower(gate.narrower),
        config=manifest.keys,
        grant=list(grant_facts(grant)),
        tables=tables,
        summary=summary,
        smallest=_plot_smallest_margin(tables, runs_dir),
        analyses=_render_analyses(gate, runs_dir),
    )
    return write_html(out_path, f"{gate.decision.upper()} ({gate.source})  {name}", body)


def _plot_smallest_margin(tables: RunTables, runs_dir: Path) -> _PlottedCheck | None:
    if not (found := tables.smallest_margin()):
        return None
    reported, check = found
    run = open_run(runs_dir / reported.path)
    run.evaluation = reported.result  # the recomputed result, since `run.json` may have been edited
    return _PlottedCheck(reported, check, Plots(run, _PLOTTED_POINTS))


def _render_analyses(gate: GateDocument, runs_dir: Path) -> dict[str, list[Markup]]:
    """Render the analyses by kind, oldest first. One that has changed since the decision is replaced by a note."""
    parts: dict[str, list[Markup]] = {}
    for analysis in (analysis for analysis in gate.analyses if analysis.kind != "transfer"):
        path = runs_dir / analysis.path
        try:
            document = MODELS[analysis.kind].read(path) if sha256_of(path) == analysis.sha256 else None
        except (FileError, OSError):
            document = None
        part = render("release_analysis.html", analysis=analysis, document=document)
        parts.setdefault(analysis.kind, []).append(part)
    return parts
