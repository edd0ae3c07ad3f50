"""`suggest`."""

import math
import shlex
from pathlib import Path
from typing import Annotated

import typer

from twinrig.cli.believing import PosteriorFile
from twinrig.cli.output import Json, present, status_line
from twinrig.cli.tracking import AxisOption
from twinrig.files.errors import FileError, Problem

_MAX_TICKS = 30_000  # of which every draw's motion is held at once


def suggest(
    posterior: PosteriorFile,
    rig: Annotated[str, typer.Option("--rig", help="The rig whose limits it must fit.", metavar="RIG")],
    out: Annotated[Path, typer.Option(help="The scenario file to write.", metavar="FILE")],
    axis: AxisOption = None,
    duration: Annotated[str, typer.Option(help="Of the manoeuvre.", metavar="TIME")] = "5 s",
    rate: Annotated[
        str | None, typer.Option(help="Of the scenario. Without it, 500 Hz if the rig can.", metavar="HZ")
    ] = None,
    start: Annotated[str, typer.Option(help="Where an axis with position limits will be.", metavar="ANGLE")] = "0 rad",
    as_json: Json = False,
) -> None:
    """Write the scenario that is expected to tell the most about a posterior, within a rig's limits."""
    from twinrig.belief import suggested_scenario
    from twinrig.belief.belief import load_belief
    from twinrig.belief.suggestion import Search
    from twinrig.belief.suggestion_wording import describe_suggestion
    from twinrig.files import document
    from twinrig.files.rig import load_rig
    from twinrig.files.stored import write_file

    duration_s, start_rad = _read("--duration", duration, "s", 1, 60), _read("--start", start, "rad")
    if out.is_dir() or (out.is_file() and not _is_replaceable(out, suggested_scenario.HEADING)):
        raise FileError(f"--out {out}: is there already, and is not what `suggest` wrote. Give another name.")
    stored, loaded = load_belief(posterior), load_rig(rig)
    if stored.belief.model.motion != "rotary":
        raise FileError(
            f"{posterior}: is of a linear machine, and a rig's axes turn. Calibrate it at the motor's shaft."
        )
    axis = axis or (next(iter(loaded.axes)) if len(loaded.axes) == 1 else stored.reading.axis) or ""
    if axis not in loaded.axes:
        lacking = f"has no axis {axis}" if axis else "has several axes"
        raise FileError(f"{rig}: {lacking}. Give --axis. {document.suggest(axis, loaded.axes)}")
    low, high = loaded.axes[axis].limits.position
    if not low < start_rad < high:
        raise FileError(f"--start {start}: is not within the position limits of {axis}. Give where it will be.")
    if start_rad and loaded.axes[axis].zeroes_position:
        raise FileError(f"--start {start}: {axis} counts its position from where it starts. Leave it out.")
    rate_hz = suggested_scenario.fastest_rate_hz(
        loaded, axis, _read("--rate", rate, "Hz", 50, 10_000) if rate else None
    )
    if duration_s * rate_hz > _MAX_TICKS:
        raise FileError(f"--duration {duration}: is over {_MAX_TICKS} ticks at {rate_hz:g} Hz. Shorten it.")
    search = Search(stored, loaded, axis, duration_s, rate_hz, start_rad)
    with status_line() as update:
        ranking = search.ranking(update)
    write_file(
        out, suggested_scenario.scenario_text(ranking[0], stored.content["name"], loaded, axis, rate_hz, start_rad)
    )
    result = search.document(ranking) | {"path": str(out)}
    command = shlex.join(["twinrig", "run", str(out), "--rig", rig])
    present(as_json, result, f"{describe_suggestion(result)}\nWrote the first to {out}. Next: {command}")


def _is_replaceable(path: Path, heading: str) -> bool:
    with path.open("rb") as file:
        return file.read(len(heading)) in (b"", heading.encode())


def _read(flag: str, text: str, unit: str, low: float = -math.inf, high: float = math.inf) -> float:
    from twinrig.files.units import parse_quantity

    try:
        value = parse_quantity(text).to(unit)
    except Problem as problem:
        raise FileError(f"{flag} {problem}") from None
    if not low <= value <= high:
        raise FileError(f"{flag} {text}: it must be from {low:g} {unit} to {high:g} {unit}.")
    return value
