"""From templates to one HTML file that needs no network. Whatever a template prints is escaped.

The page of a stored analysis, made from that document alone.
"""

import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from twinrig.config.units import DisplayUnit, show
from twinrig.report import calibration_charts, map_charts, study_charts, transfer_charts
from twinrig.report.charts import SERIES_COLOURS
from twinrig.schema.posterior import posterior_notes
from twinrig.util.documents import write_file

_SOURCE_MEANINGS = {
    "hardware": "This rests on measurements of real hardware.",
    "imported": "This rests on a log made elsewhere. twinrig did not see what it was measured on.",
    "emulated": "This rests on an emulated controller and motor, so it is no evidence about hardware.",
    "simulated": "This rests on models, so it is no evidence about hardware.",
}
_MOST_ROWS = 40  # in a table that a long record could fill
_PLOT = '<div class="plot '

_KINDS = ("posterior", "validation", "track", "map", "transfer", "tuning", "experiment")


def render(template: str, **context: Any) -> Markup:
    return Markup(_environment().get_template(template).render(context))


def write_html(path: Path, title: str, body: Markup) -> Path:
    """Raises FileError."""
    plotly_js = get_plotlyjs() if _PLOT in body else ""
    return write_file(path, str(render("base.html", title=title, body=body, plotly_js=plotly_js)))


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
    environment.filters |= {"whole": _whole, "moment": _moment, "tone": _tone}
    environment.globals |= {
        "fault_colours": SERIES_COLOURS,
        "source_meanings": _SOURCE_MEANINGS,
        "most_rows": _MOST_ROWS,
    }
    for module in (calibration_charts, map_charts, study_charts, transfer_charts):
        environment.globals[module.__name__.rpartition(".")[2]] = module
    environment.globals["ui"] = environment.get_template("parts.html").module
    return environment


def quantity(value: float | None, unit: str | DisplayUnit = "") -> str:
    return "unknown" if value is None or value != value else show(value, unit)


def share(value: float | None) -> str:
    """Near 100 %, with two digits of what is lacking."""
    if value is None:
        return "unknown"
    digits = 1 - math.floor(math.log10(1 - value)) if 0.99 < value < 1 else 3
    return f"{100 * value:.{digits}g} %"


def chance(value: float | None) -> str:
    if value is None:
        return "unknown"
    return f"{value:.3g}" if value >= 0.01 or not value else f"{value:.1e}".replace("e-0", "e-")


def _whole(value: float | None) -> str:
    return "unknown" if value is None else f"{value:,.0f}"


def _moment(text: str | None) -> str:
    return f"{text[:16].replace('T', ' ')} UTC" if text else ""


def _tone(word: str) -> str:
    """The class that colours a word."""
    return word.lower().replace(" ", "-")


def write_page(document: Mapping[str, Any], path: Path) -> Path:
    """Raises FileError if the page cannot be written."""
    if (kind := document["kind"]) not in _KINDS:
        raise ValueError(f"a {kind} has no page")
    body = render(f"{kind}.html", document=document, posterior_notes=posterior_notes)
    return write_html(path, f"{document['name']}: {kind} ({document['source']})", body)
