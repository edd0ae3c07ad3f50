"""Writes the HTML report of a trends document."""

from pathlib import Path

from twinrig.campaign.trends import charts, summary
from twinrig.campaign.trends.model import TrendsDocument
from twinrig.release.gate.answer import counted
from twinrig.report.rendering import render, write_html


def write_trends(document: TrendsDocument, path: Path) -> Path:
    """Write the report, from the document alone. Raises FileError."""
    sections = {
        (rig.rig, rig.source, rig.form, test.test): (f"test-{rig_index}-{test_index}", test)
        for rig_index, rig in enumerate(document.rigs)
        for test_index, test in enumerate(rig.tests)
    }
    flagged = [(flag, *sections[flag.rig, flag.source, flag.form, flag.test]) for flag in document.flags]
    body = render("trends.html", document=document, flagged=flagged, charts=charts, summary=summary, counted=counted)
    return write_html(path, f"trends ({', '.join(sorted({rig.source for rig in document.rigs}))})", body)
