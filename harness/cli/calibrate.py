"""`calibrate` and `validate`.

`import`.
"""

from pathlib import Path
from typing import Annotated, Any

import typer

from twinrig.cli.output import Json, present, status_line
from twinrig.util.errors import ConfigError, FileError

Data = Annotated[list[Path], typer.Argument(help="Run folders, CSV files or CAN logs.", metavar="DATA...")]
PosteriorFile = Annotated[Path, typer.Argument(help="A file that `calibrate` wrote.", metavar="POSTERIOR")]
TwinOption = Annotated[
    Path | None, typer.Option("--twin", help="A twin file whose `columns` say how to read this data.", metavar="FILE")
]
KeepOption = Annotated[Path | None, typer.Option(help="Keep the result, with its report.", metavar="FILE")]
_BULKY = ("draws", "traces", "discrepancy", "reading")


def calibrate(
    twin: Annotated[Path, typer.Argument(help="The twin file: a model and its priors.", metavar="TWIN")],
    data: Data,
    out: Annotated[Path, typer.Option(help="The posterior file to write. Its report goes beside it.", metavar="FILE")],
    form: Annotated[str, typer.Option(help="A rival model form, or `best`.", metavar="NAME")] = "given",
    seed: Annotated[int, typer.Option(help="Of the sampler.", metavar="N", min=0)] = 0,
    as_json: Json = False,
) -> int:
    """Fit a twin to recordings, as a posterior. Exits with 3 if the sampler did not converge."""
    from twinrig.calibration import estimate
    from twinrig.calibration.loaders import read_recordings
    from twinrig.calibration.summary import describe_posterior
    from twinrig.calibration.twin_file import load_specification

    check_destination(out, "posterior")
    specification = load_specification(twin)
    recordings = read_recordings(data, specification.reading, specification.model)
    with status_line() as update:
        posterior = estimate.calibrate(specification, recordings, out.parent, form=form, seed=seed, progress=update)
    deliver(posterior, out, describe_posterior(posterior), as_json)
    return 0 if posterior["diagnostics"]["converged"] else 3


def validate(
    posterior: PosteriorFile,
    data: Data,
    out: KeepOption = None,
    twin: TwinOption = None,
    as_json: Json = False,
) -> int:
    """Hold a posterior against data that it was not fitted to. Exits with 1 if it misses its tolerances."""
    from twinrig.calibration import validation
    from twinrig.calibration.loaders import read_recordings
    from twinrig.calibration.predictor import load_belief
    from twinrig.calibration.summary import describe_validation
    from twinrig.calibration.twin_file import load_specification

    check_destination(out, "validation")
    stored = load_belief(posterior)
    other = load_specification(twin) if twin else None
    reading = other.reading if other else stored.reading
    result = validation.validate(stored, read_recordings(data, reading, stored.belief.model))
    if other and any(limits != result["tolerances"]["signals"].get(s) for s, limits in other.limits.items()):
        result["warnings"].append(f"The tolerances of {twin} are not used. Those in the posterior were set beforehand.")
    deliver(result, out, describe_validation(result), as_json)
    return 0 if result["passed"] else 1


def check_destination(out: Path | None, kind: str) -> None:
    """Before the work, and so that a slip of the hand replaces no data."""
    from twinrig.util.documents import read_stored

    if out and (out.is_dir() or out.suffix == ".html"):
        raise FileError(f"--out {out}: name a file such as {kind}.json. The report goes beside it.")
    if out and out.is_file() and out.stat().st_size:
        try:
            read_stored(out, kind)
        except FileError:
            raise FileError(f"--out {out}: is there already, and is no {kind}. Give another name.") from None


def deliver(document: dict[str, Any], out: Path | None, text: str, as_json: bool) -> None:
    from twinrig.report.rendering import write_page
    from twinrig.util.documents import write_stored

    brief = {key: value for key, value in document.items() if key not in _BULKY}
    brief["data"] = [{key: value for key, value in data.items() if key != "marks"} for data in document["data"]]
    if out:
        brief["path"] = str(write_stored(out, document))
        brief["report"] = str(write_page(document, out.with_suffix(".html")))
        text += f"\nWrote {out} and {brief['report']}"
    present(as_json, brief, text)


def import_log(
    file: Annotated[Path, typer.Argument(help="CSV, or a CAN log: candump, ASC, BLF or TRC.", metavar="LOG")],
    dbc: Annotated[Path | None, typer.Option(help="Decode a CAN log by this DBC file.", metavar="FILE")] = None,
    rig: Annotated[str | None, typer.Option("--rig", help="Decode it by this rig's drivers.", metavar="RIG")] = None,
    axis: Annotated[str | None, typer.Option(help="Only this axis of the rig.", metavar="NAME")] = None,
    time_column: Annotated[str | None, typer.Option(help="Where the header leaves it open.", metavar="NAME")] = None,
    time_unit: Annotated[
        str | None, typer.Option(help="Where the header gives none: s, ms, us.", metavar="UNIT")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The CSV file to write. By default, NAME.clean.csv here.", metavar="FILE")
    ] = None,
    as_json: Json = False,
) -> None:
    """Read a log that was made elsewhere, say what is in it, and write it as clean CSV."""
    import numpy as np

    from twinrig.logs.log import write_clean
    from twinrig.logs.reading import Decoding, read_log
    from twinrig.util.documents import plain

    out = out or Path(f"{file.stem}.clean.csv")
    if out.suffix.lower() != ".csv":
        raise FileError(f"--out {out}: a clean log is CSV. End the name with .csv.")
    if out.exists() and file.exists() and out.samefile(file):
        raise FileError(f"--out {out}: is the log itself, which is never overwritten. Give another name.")
    log = read_log(file, time_column=time_column, time_unit=time_unit, decoding=Decoding(dbc, rig, axis))
    columns, found, notes = [], [], list(log.notes)
    for index, heading in enumerate(log.headings):
        if index == log.time_column:
            continue
        try:
            values = log.read(index)
        except ConfigError as problem:
            notes.append(f"{heading.name} is left out, since the log {problem}")
            continue
        samples = values[~np.isnan(values)]
        low, high = (samples.min(), samples.max()) if len(samples) else (np.nan, np.nan)
        columns.append((heading.name, values, heading.unit))
        found.append({"name": heading.name, "unit": heading.unit, "samples": len(samples), "min": low, "max": high})
    if not any(column["samples"] for column in found):
        raise FileError("\n".join([f"{file}: has no column of numbers beside the time.", *notes]))
    write_clean(log, columns, out)
    summary = {
        "log": str(file),
        "path": str(out),
        "source": log.source,
        "started": log.started,
        "rows": len(log.time_s),
        "duration_s": log.time_s[-1] - log.time_s[0],
        "median_step_s": np.median(np.diff(log.time_s)),
        "columns": found,
        "notes": notes,
    }
    present(as_json, plain(summary), _describe(summary))


def _describe(summary: dict[str, Any]) -> str:
    started = f", from {summary['started']}" if summary["started"] else ""
    lines = [
        f"{summary['log']}: {summary['rows']} rows over {summary['duration_s']:.6g} s{started} ({summary['source']})"
    ]
    width = max(len(column["name"]) for column in summary["columns"])
    for column in summary["columns"]:
        unit = "(no unit given)" if column["unit"] is None else column["unit"]
        span = f"  {column['min']:.5g} to {column['max']:.5g} {unit}" if column["samples"] else ""
        lines.append(
            f"  {column['name']:{width}}  {column['samples']:>{len(str(summary['rows']))}} samples{span}".rstrip()
        )
    return "\n".join([*lines, *(f"note: {note}" for note in summary["notes"]), f"Wrote {summary['path']}"])
