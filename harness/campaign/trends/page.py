"""The page of trends, made from that document alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twinrig.campaign.trends import charts
from twinrig.campaign.trends.alerts import cautions_of
from twinrig.campaign.trends.series import state_of
from twinrig.campaign.trends.summary import describe_counts, describe_form
from twinrig.release.gate.answer import counted
from twinrig.report.rendering import render, write_html


def write_trends(document: Mapping[str, Any], path: Path) -> Path:
    """Raises FileError if the page cannot be written."""
    helpers = {"state_of": state_of, "counted": counted, "describe_counts": describe_counts, "charts": charts}
    helpers |= {"describe_form": describe_form}
    places = {
        (rig["rig"], rig["source"], rig["form"], test["test"]): (f"test-{rig_number}-{number}", rig, test)
        for rig_number, rig in enumerate(document["rigs"])
        for number, test in enumerate(rig["tests"])
    }
    flagged = [(flag, *places[flag["rig"], flag["source"], flag["form"], flag["test"]]) for flag in document["flags"]]
    body = render("trends.html", document=document, flagged=flagged, cautions=cautions_of(document), **helpers)
    return write_html(path, f"trends ({', '.join(sorted({rig['source'] for rig in document['rigs']}))})", body)
