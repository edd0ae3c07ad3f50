"""`calibrate` and `validate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from twinrig.cli.output import Json, present, status_line
from twinrig.files.errors import FileError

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
    from twinrig.belief import calibration
    from twinrig.belief.sources import read_recordings
    from twinrig.belief.specification import load_specification
    from twinrig.belief.wording import describe_posterior

    check_destination(out, "posterior")
    specification = load_specification(twin)
    recordings = read_recordings(data, specification.reading, specification.model)
    with status_line() as update:
        posterior = calibration.calibrate(specification, recordings, out.parent, form=form, seed=seed, progress=update)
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
    from twinrig.belief import validation
    from twinrig.belief.belief import load_belief
    from twinrig.belief.sources import read_recordings
    from twinrig.belief.specification import load_specification
    from twinrig.belief.validation_wording import describe_validation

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
    from twinrig.files.stored import read_stored

    if out and (out.is_dir() or out.suffix == ".html"):
        raise FileError(f"--out {out}: name a file such as {kind}.json. The report goes beside it.")
    if out and out.is_file() and out.stat().st_size:
        try:
            read_stored(out, kind)
        except FileError:
            raise FileError(f"--out {out}: is there already, and is no {kind}. Give another name.") from None


def deliver(document: dict[str, Any], out: Path | None, text: str, as_json: bool) -> None:
    from twinrig.evidence.pages.documents import write_page
    from twinrig.files.stored import write_stored

    brief = {key: value for key, value in document.items() if key not in _BULKY}
    brief["data"] = [{key: value for key, value in data.items() if key != "marks"} for data in document["data"]]
    if out:
        brief["path"] = str(write_stored(out, document))
        brief["report"] = str(write_page(document, out.with_suffix(".html")))
        text += f"\nWrote {out} and {brief['report']}"
    present(as_json, brief, text)
