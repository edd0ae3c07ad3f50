"""`compare`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from twinrig.cli.output import Json, present
from twinrig.config.units import show
from twinrig.util.tables import aligned

_OUTCOMES = {"unchanged": ("PASS", 0), "changed": ("FAIL", 1), "incomplete": ("INVALID", 3)}


def compare(
    before: Annotated[Path, typer.Argument(help="A folder of runs, or one run.", metavar="A")],
    after: Annotated[Path, typer.Argument(help="Another, such as those of a new firmware.", metavar="B")],
    tolerance: Annotated[
        list[str] | None,
        typer.Option(help="Such as 5% for all, or 'rise*=2 ms'. May be repeated.", metavar="[NAME=]AMOUNT"),
    ] = None,
    as_json: Json = False,
) -> int:
    """Compare two sets of runs by each measurement and margin. Exits with 1 for a change, and 3 if it cannot tell."""
    from twinrig.analysis import comparison

    tolerances = [comparison.Tolerance.parse(text) for text in tolerance or ()]
    found = comparison.compare(comparison.runs_in(before), comparison.runs_in(after), tolerances)
    present(as_json, found, "\n".join(_lines(found)))
    return _OUTCOMES[found["verdict"]][1]


def _lines(found: Mapping[str, Any]) -> Iterator[str]:
    changed = sum(bool(figure["changed"]) for figure in found["figures"])
    word, counts = _OUTCOMES[found["verdict"]][0], "{} runs against {}".format(*found["runs"])
    yield f"{word} {changed} of {len(found['figures'])} figures changed ({found['source']}, {counts})"
    yield from (f"  verdict   {text}" for text in found["verdicts"])
    yield from (f"  gap       {text}" for text in found["gaps"])
    rows = [["test", "figure", "A", "B", "allowed", ""]]
    for figure in sorted(found["figures"], key=lambda figure: not figure["changed"]):
        before, after, allowed = (show(figure[key], figure["unit"]) for key in ("before", "after", "allowed"))
        name = figure["name"] + (" (margin)" if figure["kind"] == "margin" else "")
        rows.append([figure["test"], name, before, after, f"±{allowed}", "CHANGED" if figure["changed"] else ""])
    yield from ["", *aligned(rows), ""] if found["figures"] else []
    yield from (f"  setting   {one['key']}: {one['before']} -> {one['after']}" for one in found["settings"])
    yield from (f"  note      {text}" for text in found["left_out"])
