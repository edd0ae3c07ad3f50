"""The `calibrate`, `validate` and `import` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from twinrig.cli.output import Json, present, status_line
from twinrig.util.errors import ConfigError, FileError

if TYPE_CHECKING:
    from twinrig.report.rendering import Analysis
    from twinrig.util.stored import StoredDocument

Data = Annotated[list[Path], typer.Argument(help="Run folders, CSV files or CAN logs.", metavar="DATA...")]
PosteriorFile = Annotated[Path, typer.Argument(help="A posterior file from `calibrate`.", metavar="POSTERIOR")]
TwinOption = Annotated[
    Path | None,
    typer.Option("--twin", help="Take the column mapping and display units from this twin file.", metavar="FILE"),
]
OutOption = Annotated[
    Path | None, typer.Option(help="Write the result to this file, and its report next to it.", metavar="FILE")
]
_NOT_PRINTED = ("draws", "traces", "discrepancy", "reading")  # too bulky for --json


def calibrate(
    twin: Annotated[Path, typer.Argument(help="The twin file: a model and its priors.", metavar="TWIN")],
    data: Data,
    out: Annotated[Path, typer.Option(help="The posterior file. Its report is written next to it.", metavar="FILE")],
    form: Annotated[str, typer.Option(help="An alternative model to fit, or `best`.", metavar="NAME")] = "given",
    seed: Annotated[int, typer.Option(help="The sampler's random seed.", metavar="N", min=0)] = 0,
    as_json: Json = False,
) -> int:
    """Fit a twin to recordings and write its posterior. Exits with 3 if the sampler did not converge."""
    from twinrig.calibration import estimate
    from twinrig.calibration.display_units import posterior_in_units
    from twinrig.calibration.loaders import read_recordings
    from twinrig.calibration.summary import describe_posterior
    from twinrig.calibration.twin_file import load_twin_file

    check_destination(out, "posterior")
    config = load_twin_file(twin)
    recordings = read_recordings(data, config.reading, config.model)
    with status_line() as update:
        posterior = estimate.calibrate(config, recordings, out.parent, form=form, seed=seed, progress=update)
    shown = posterior_in_units(posterior)
    output_result(posterior, shown, describe_posterior(shown), out, as_json)
    return 0 if posterior.diagnostics.converged else 3


def validate(
    posterior: PosteriorFile,
    data: Data,
    out: OutOption = None,
    twin: TwinOption = None,
    as_json: Json = False,
) -> int:
    """Test a posterior on data that it was not fitted to. Exits with 1 if it exceeds its tolerances."""
    from twinrig.calibration import validation
    from twinrig.calibration.display_units import user_units, validation_in_units
    from twinrig.calibration.loaders import read_recordings
    from twinrig.calibration.predictor import load_calibrated_twin
    from twinrig.calibration.summary import describe_validation
    from twinrig.calibration.twin_file import load_twin_file

    check_destination(out, "validation")
    calibrated = load_calibrated_twin(posterior)
    config = load_twin_file(twin) if twin else None
    recordings = read_recordings(data, (config or calibrated).reading, calibrated.model)
    units = user_units(config, recordings, calibrated.document)
    result = validation.validate(calibrated, recordings, units)
    if config and any(limits != result.tolerances.signals.get(signal) for signal, limits in config.limits.items()):
        result.warnings.append(f"The tolerances in {twin} are ignored. Those fixed at calibration apply.")
    shown = validation_in_units(result, units)
    output_result(result, shown, describe_validation(shown), out, as_json)
    return 0 if result.passed else 1


def check_destination(out: Path | None, kind: str) -> None:
    """Check --out before the work starts, so that a typing mistake cannot overwrite data."""
    from twinrig.util.documents import read_stored

    if out and (out.is_dir() or out.suffix == ".html"):
        raise FileError(f"--out {out}: give a file name such as {kind}.json. The report is written next to it.")
    if out and out.is_file() and out.stat().st_size:
        try:
            read_stored(out, kind)
        except FileError:
            raise FileError(f"--out {out}: already exists, and is not a {kind} file. Give another name.") from None


def output_result(result: "StoredDocument", shown: "Analysis", text: str, out: Path | None, as_json: bool) -> None:
    """Print a result, and write it with its report if `out` is given. `shown` is its copy in the user's units."""
    from twinrig.report.rendering import write_page

    brief = {key: value for key, value in result.to_json().items() if key not in _NOT_PRINTED}
    for recording in brief["data"]:
        del recording["marks"]
    if out:
        brief["path"] = str(result.write(out))
        brief["report"] = str(write_page(shown, out.with_suffix(".html")))
        text += f"\nWrote {out} and {brief['report']}"
    present(as_json, brief, text)


def import_log(
    file: Annotated[Path, typer.Argument(help="CSV, or a CAN log: candump, ASC, BLF or TRC.", metavar="LOG")],
    dbc: Annotated[Path | None, typer.Option(help="Decode a CAN log with this DBC file.", metavar="FILE")] = None,
    rig: Annotated[
        str | None, typer.Option("--rig", help="Decode a CAN log with this rig's drivers.", metavar="RIG")
    ] = None,
    axis: Annotated[str | None, typer.Option(help="Decode only this axis of the rig.", metavar="NAME")] = None,
    time_column: Annotated[
        str | None, typer.Option(help="The time column, if it is ambiguous.", metavar="NAME")
    ] = None,
    time_unit: Annotated[
        str | None, typer.Option(help="The time unit, if the header gives none: s, ms, us.", metavar="UNIT")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The CSV file to write. Default: ./NAME.clean.csv.", metavar="FILE")
    ] = None,
    as_json: Json = False,
) -> None:
    """Read a log from another tool, list its columns, and write it as clean CSV."""
    import numpy as np

    from twinrig.logs.log import write_clean
    from twinrig.logs.reading import Decoding, read_log
    from twinrig.util.documents import plain

    out = out or Path(f"{file.stem}.clean.csv")
    if out.suffix.lower() != ".csv":
        raise FileError(f"--out {out}: the output is CSV. End the name with .csv.")
    if out.exists() and file.exists() and out.samefile(file):
        raise FileError(f"--out {out}: is the log itself, which is never overwritten. Give another name.")
    log = read_log(file, time_column=time_column, time_unit=time_unit, decoding=Decoding(dbc, rig, axis))
    columns, column_summaries, notes = [], [], list(log.notes)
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
        column_summaries.append(
            {"name": heading.name, "unit": heading.unit, "samples": len(samples), "min": low, "max": high}
        )
    if not any(column["samples"] for column in column_summaries):
        raise FileError("\n".join([f"{file}: has no column of numbers other than the time.", *notes]))
    write_clean(log, columns, out)
    summary = {
        "log": str(file),
        "path": str(out),
        "source": log.source,
        "started": log.started,
        "rows": len(log.time_s),
        "duration_s": log.time_s[-1] - log.time_s[0],
        "median_step_s": np.median(np.diff(log.time_s)),
        "columns": column_summaries,
        "notes": notes,
    }
    present(as_json, plain(summary), _describe_import(summary))


def _describe_import(summary: dict[str, Any]) -> str:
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
