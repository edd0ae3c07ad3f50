"""`transfer` and `experiment`."""

from pathlib import Path
from typing import Annotated

import typer

from twinrig.cli.mapping import MapFolder, StudyArgument, StudySet, Workers, folder_for, open_study, present_written
from twinrig.cli.output import Json, present, status_line
from twinrig.evidence.verdict import Verdict


def transfer(
    study: StudyArgument,
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or folders that hold them.", metavar="RUNS...")],
    out: MapFolder = None,
    changes: StudySet = None,
    as_json: Json = False,
) -> int:
    """Learn from runs on a rig where a map can be believed. Exits with 1 if simulation missed a failure."""
    from twinrig.evidence.pages.documents import write_page
    from twinrig.region.transfer import TRANSFER_FILE, NothingLearnt, make_transfer
    from twinrig.region.transfer_wording import describe_set_aside, describe_transfer

    loaded = open_study(study, changes)
    folder = folder_for(loaded, out)
    try:
        with status_line() as update:
            found = make_transfer(loaded, folder, runs, update)
    except NothingLearnt as error:
        words = f"INVALID {loaded.keys.name}: {error}, so nothing was written"
        lines = [words, *describe_set_aside(error.set_aside)]
        present(as_json, {"error": words, "set_aside": error.set_aside}, "\n".join(lines))
        return Verdict.INVALID.exit_code
    path, page = folder / TRANSFER_FILE, write_page(found, folder / "transfer.html")
    present_written(as_json, found, describe_transfer(found), path, page)
    return 1 if found["missed"] else 0


def experiment(
    name: Annotated[str, typer.Argument(help="equal-error or open-hypothesis.", metavar="NAME")],
    out: Annotated[Path | None, typer.Option(help="By default runs/NAME.experiment.", metavar="DIR")] = None,
    seed: Annotated[int, typer.Option(help="Of all its random draws.", metavar="N", min=0)] = 1,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Run a shipped study of the method itself, in simulation only."""
    from twinrig.evidence.pages.documents import write_page
    from twinrig.files.stored import write_stored
    from twinrig.region.experiments.catalogue import run_experiment
    from twinrig.region.experiments.wording import describe_experiment

    with status_line() as update:
        found = run_experiment(name, seed, workers, update)
    folder = out or Path("runs") / f"{name}.experiment"
    path, page = write_stored(folder / "experiment.json", found), write_page(found, folder / "experiment.html")
    present_written(as_json, found, describe_experiment(found), path, page)
