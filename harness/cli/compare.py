"""The `compare` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from twinrig.cli.output import Json, present
from twinrig.config.units import show
from twinrig.util.tables import aligned

if TYPE_CHECKING:
    from twinrig.record.analyses.comparison import Comparison

_OUTCOMES = {"unchanged": ("PASS", 0), "changed": ("FAIL", 1), "incomplete": ("INVALID", 3)}


def compare(
    before: Annotated[Path, typer.Argument(help="The baseline: a folder of runs, or one run.", metavar="A")],
    after: Annotated[Path, typer.Argument(help="The runs to compare, as from a new firmware.", metavar="B")],
    tolerance: Annotated[
        list[str] | None,
        typer.Option(
            help="The change to allow: 5% for all, or 'rise*=2 ms' by name. May be repeated.",
            metavar="[NAME=]AMOUNT",
        ),
    ] = None,
    as_json: Json = False,
) -> int:
    """Compare the measurements and margins of two sets of runs. Exits with 1 for a change, or 3 if inconclusive."""
    from twinrig.analysis import comparison

    tolerances = [comparison.Tolerance.parse(text) for text in tolerance or ()]
    document = comparison.compare(comparison.runs_in(before), comparison.runs_in(after), tolerances)
    present(as_json, document.to_json(), "\n".join(_lines(document)))
    return _OUTCOMES[document.verdict][1]


def _lines(document: "Comparison") -> Iterator[str]:
    changed = sum(bool(figure.changed) for figure in document.figures)
    word, counts = _OUTCOMES[document.verdict][0], "{} runs against {}".format(*document.runs)
    yield f"{word} {changed} of {len(document.figures)} results changed ({document.source}, {counts})"
    yield from (f"  verdict   {text}" for text in document.verdicts)
    yield from (f"  unknown   {text}" for text in document.gaps)
    rows = [["test", "result", "A", "B", "allowed", ""]]
    for figure in sorted(document.figures, key=lambda figure: not figure.changed):
        unit = figure.display_unit or figure.unit
        before, after, allowed = (show(value, unit) for value in (figure.before, figure.after, figure.allowed))
        name = figure.name + (" (margin)" if figure.kind == "margin" else "")
        tolerance = "too few runs" if figure.changed is None else f"±{allowed}"
        rows.append([figure.test, name, before, after, tolerance, "CHANGED" if figure.changed else ""])
    yield from ["", *aligned(rows), ""] if document.figures else []
    yield from (f"  setting   {one.key}: {one.before} -> {one.after}" for one in document.settings)
    yield from (f"  note      {text}" for text in document.left_out)
