"""Rendering of Jinja templates into self-contained HTML files. All values are HTML-escaped."""

import math
import os
from functools import cache
from pathlib import Path
from typing import TypeAlias
from urllib.parse import quote

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from twinrig.config.units import DisplayUnit, show
from twinrig.loop.evaluator import TIE_MARGIN
from twinrig.record.analyses.datasheet import DatasheetDocument, LotDocument
from twinrig.record.analyses.experiment import ExperimentDocument
from twinrig.record.analyses.map import MapDocument
from twinrig.record.analyses.posterior import PosteriorDocument, describe_model
from twinrig.record.analyses.track import TrackDocument
from twinrig.record.analyses.transfer import TransferDocument
from twinrig.record.analyses.tuning import TuningDocument
from twinrig.record.analyses.validation import ValidationDocument
from twinrig.report import calibration_charts, datasheet_charts, map_charts, study_charts, transfer_charts
from twinrig.report.charts import SERIES_COLOURS
from twinrig.schema.posterior import posterior_notes
from twinrig.util.documents import write_file

# The documents that have a page. Its template is named after the document's kind.
Analysis: TypeAlias = (
    PosteriorDocument
    | ValidationDocument
    | TrackDocument
    | MapDocument
    | TransferDocument
    | TuningDocument
    | ExperimentDocument
    | DatasheetDocument
    | LotDocument
)

_SOURCE_MEANINGS = {
    "hardware": "This is based on measurements of real hardware.",
    "imported": "This is based on an imported log. twinrig cannot verify what equipment it came from.",
    "emulated": "This is based on an emulated drive and motor, so it is no evidence about hardware.",
    "simulated": "This is based on simulation, so it is no evidence about hardware.",
}
_MAX_TABLE_ROWS = 40
_PLOT_TAG, _ROBOT_TAG = '<div class="plot ', '<section class="robot"'


def render(template: str, **context: object) -> Markup:
    """Render one of the templates to HTML."""
    return Markup(_environment().get_template(template).render(context))


def write_html(path: Path, title: str, body: Markup) -> Path:
    """Write a complete page, with Plotly embedded if the body has plots. Raises FileError."""
    plotly_js = get_plotlyjs() if _PLOT_TAG in body else ""
    page = render("base.html", title=title, body=body, plotly_js=plotly_js, has_robot=_ROBOT_TAG in body)
    return write_file(path, str(page))


def write_page(document: Analysis, path: Path) -> Path:
    """Write the page of an analysis, from that document alone. Raises FileError."""
    body = render(
        f"{document.kind}.html",
        document=document,
        posterior_notes=posterior_notes,
        describe_model=describe_model,
        link_to=lambda target: quote(os.path.relpath(target, path.absolute().parent)),
    )
    return write_html(path, f"{document.name}: {document.kind} ({document.source})", body)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"quantity": quantity, "share": share, "chance": chance}
    environment.filters |= {"thousands": _format_count, "timestamp": _format_time, "status_class": _status_class}
    environment.globals |= {
        "tie_margin": TIE_MARGIN,
        "fault_colours": SERIES_COLOURS,
        "source_meanings": _SOURCE_MEANINGS,
        "max_rows": _MAX_TABLE_ROWS,
    }
    for module in (calibration_charts, datasheet_charts, map_charts, study_charts, transfer_charts):
        environment.globals[module.__name__.rpartition(".")[2]] = module
    environment.globals["ui"] = environment.get_template("parts.html").module
    return environment


def quantity(value: float | None, unit: str | DisplayUnit = "") -> str:
    """Format an SI value in a unit. None and NaN are shown as "unknown"."""
    return "unknown" if value is None or value != value else show(value, unit)


def share(value: float | None) -> str:
    """Format a ratio as a percentage. Near 100 %, the shortfall keeps two significant digits."""
    if value is None:
        return "unknown"
    digits = 1 - math.floor(math.log10(1 - value)) if 0.99 < value < 1 else 3
    return f"{100 * value:.{digits}g} %"


def chance(value: float | None) -> str:
    """Format a probability, with an exponent if it is below 0.01."""
    if value is None:
        return "unknown"
    return f"{value:.3g}" if value >= 0.01 or not value else f"{value:.1e}".replace("e-0", "e-")


def _format_count(value: float | None) -> str:
    return "unknown" if value is None else f"{value:,.0f}"


def _format_time(text: str | None) -> str:
    return f"{text[:16].replace('T', ' ')} UTC" if text else ""


def _status_class(word: str) -> str:
    """Return the CSS class that colours a status word."""
    return word.lower().replace(" ", "-")
