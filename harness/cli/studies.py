"""`map`.

`tune`.

`transfer` and `experiment`.
"""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from twinrig.cli.output import Json, present, status_line
from twinrig.record.verdict import Verdict
from twinrig.util.errors import FileError

if TYPE_CHECKING:
    from twinrig.studies.study import Study

StudyArgument = Annotated[str, typer.Argument(help="A study file or a shipped name.", metavar="STUDY")]
StudySet = Annotated[
    list[str] | None,
    typer.Option(
        "--set", help="Change a key of the study or its scenario, such as effort.draws=1024.", metavar="KEY=VALUE"
    ),
]
Seed = Annotated[int | None, typer.Option(help="Replace the study's seed.", metavar="N", min=0)]
Workers = Annotated[int | None, typer.Option(help="How many cores to use. By default, all.", metavar="N", min=1)]
Scheduler = Annotated[str | None, typer.Option(help="Run on the Dask cluster at this address.", metavar="ADDRESS")]
MapFolder = Annotated[
    Path | None, typer.Option("--out", help="The map's folder. By default runs/NAME.map.", metavar="DIR")
]

TuningFolder = Annotated[
    Path | None, typer.Option("--out", help="The tuning's folder. By default runs/NAME.tuning.", metavar="DIR")
]


def open_study(given: str, changes: list[str] | None, seed: int | None = None) -> "Study":
    from twinrig.studies.study import load_study

    return load_study(given, [*(changes or []), *([] if seed is None else [f"seed={seed}"])])


def folder_for(study: "Study", out: Path | None, suffix: str = "map") -> Path:
    from twinrig.util.documents import file_stem

    return out or Path("runs") / f"{file_stem(study.keys.name)}.{suffix}"


def present_written(as_json: bool, found: dict[str, Any], text: str, path: Path, page: Path) -> None:
    """Without the grids of a plane, which only the file needs."""
    brief = {key: value for key, value in found.items() if key != "plane"} | {"path": str(path), "report": str(page)}
    present(as_json, brief, f"{text}\nWrote {path}\nReport: {page}")


def map_study(
    study: StudyArgument,
    out: MapFolder = None,
    seed: Seed = None,
    changes: StudySet = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    replay: Annotated[
        int | None, typer.Option(help="Run this episode of the map again, as a run.", metavar="ID")
    ] = None,
    manifest: Annotated[
        Path | None,
        typer.Option(help="Withdraw this manifest's authority if the posterior misses its thresholds.", metavar="FILE"),
    ] = None,
    runs: Annotated[Path, typer.Option(help="Holds the ledger, and a replayed episode.", metavar="DIR")] = Path("runs"),
    as_json: Json = False,
) -> int:
    """Map where a policy is safe and useful, in simulation. Exits with 1 if the study does not accept it."""
    from twinrig.report.rendering import write_page
    from twinrig.schema.manifest import load_manifest
    from twinrig.studies.map.build import check_applies, make_map, withdraw_if_outside
    from twinrig.studies.map.summary import describe_map

    loaded = open_study(study, changes, seed)
    folder = folder_for(loaded, out)
    if replay is not None:
        return _replay(loaded, folder, replay, runs, as_json)
    if released := manifest and load_manifest(manifest):
        check_applies(released, loaded, runs)
    with status_line() as update:
        found = make_map(loaded, folder, workers=workers, scheduler=scheduler, progress=update)
    withdrawal = released and withdraw_if_outside(released, found, runs)
    page, text = write_page(found, folder / "map.html"), describe_map(found)
    if withdrawal:
        text += "\nThe authority of {asset_id} is now {level}, for {event}: {reason}.".format(**withdrawal)
    elif released:
        text += f"\nThe map's estimates meet the thresholds of {manifest}, so no authority is withdrawn."
    present_written(as_json, found | ({"withdrawal": withdrawal} if released else {}), text, folder, page)
    return 0 if found["accepted"] and not withdrawal else 1


def _replay(study: "Study", folder: Path, number: int, runs: Path, as_json: bool) -> int:
    from twinrig.analysis.acceptance import MAP_FILE
    from twinrig.analysis.summary import summarise
    from twinrig.cli.run import run_one
    from twinrig.runner.compilation import compile_run
    from twinrig.runner.options import Options
    from twinrig.studies.batch.episodes import OWN_MODEL, read_episode
    from twinrig.util.documents import read_stored

    row = read_episode(folder, number)
    group, name = ("policies", row["policy"]) if row["model"] == OWN_MODEL else ("rivals", row["model"])
    subject, mapped = getattr(study, group).get(name), read_stored(folder / MAP_FILE, "map")
    if not subject or mapped.get("subjects", {}).get(group, {}).get(name) != subject.identity:
        raise FileError(study.mismatch_with(folder))
    graph = subject.assembled([row[key] for key in study.envelope.keys], row["episode"])
    compile_run(graph)
    run, _ = run_one(graph, Options(runs=runs, labels={"map": study.keys.name, "episode": str(number)}))
    present(
        as_json,
        run.result,
        f"{summarise(run.evaluation)}\nIn the map it was {row['outcome']}, with margin {row['margin']:.4g}.",
    )
    return run.verdict.exit_code


def tune(
    study: StudyArgument,
    out: TuningFolder = None,
    seed: Seed = None,
    changes: StudySet = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> int:
    """Fit a policy to the tails of a study's envelope, in simulation. Exits with 1 if the result falls short."""
    from twinrig.report.rendering import write_page
    from twinrig.studies.tuning.tune import describe_tuning, tune_policy

    loaded = open_study(study, changes, seed)
    folder = folder_for(loaded, out, "tuning")
    with status_line() as update:
        found = tune_policy(loaded, folder, workers=workers, scheduler=scheduler, progress=update)
    page, scenario = write_page(found, folder / "tuning.html"), folder / found["scenario_file"]
    kept = [change for change in changes or () if not change.startswith(("tune", "policy", "set.policy"))]
    options = [word for change in (*kept, f"scenario={scenario.absolute()}") for word in ("--set", change)]
    mapping = shlex.join(["twinrig", "map", study, *options])
    text = f"{describe_tuning(found)}\nWrote {scenario}\nReport: {page}\nOnly a map can accept it: {mapping}"
    present(as_json, found | {"path": str(folder), "report": str(page)}, text)
    return 0 if found["passed"] else 1


def transfer(
    study: StudyArgument,
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or folders that hold them.", metavar="RUNS...")],
    out: MapFolder = None,
    changes: StudySet = None,
    as_json: Json = False,
) -> int:
    """Learn from runs on a rig where a map can be believed. Exits with 1 if simulation missed a failure."""
    from twinrig.report.rendering import write_page
    from twinrig.studies.transfer.build import (
        TRANSFER_FILE,
        NothingLearnt,
        describe_set_aside,
        describe_transfer,
        make_transfer,
    )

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
    from twinrig.report.rendering import write_page
    from twinrig.studies.experiments.catalogue import describe_experiment, run_experiment
    from twinrig.util.documents import write_stored

    with status_line() as update:
        found = run_experiment(name, seed, workers, update)
    folder = out or Path("runs") / f"{name}.experiment"
    path, page = write_stored(folder / "experiment.json", found), write_page(found, folder / "experiment.html")
    present_written(as_json, found, describe_experiment(found), path, page)
