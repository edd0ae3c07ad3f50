"""The commands `map`, `tune`, `transfer` and `experiment`."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from twinrig.cli.output import Json, present
from twinrig.cli.progress import progress_line
from twinrig.record.verdict import Verdict
from twinrig.util.errors import FileError

if TYPE_CHECKING:
    from twinrig.studies.study import Study

StudyArgument = Annotated[str, typer.Argument(help="A study file, or the name of a shipped study.", metavar="STUDY")]
StudySet = Annotated[
    list[str] | None,
    typer.Option(
        "--set", help="Change a key of the study or its scenario, such as effort.draws=1024.", metavar="KEY=VALUE"
    ),
]
Seed = Annotated[int | None, typer.Option(help="Override the study's seed.", metavar="N", min=0)]
Workers = Annotated[int | None, typer.Option(help="The number of cores to use. By default, all.", metavar="N", min=1)]
Scheduler = Annotated[str | None, typer.Option(help="Run on the Dask cluster at this address.", metavar="ADDRESS")]
MapFolder = Annotated[
    Path | None, typer.Option("--out", help="The map's folder. By default runs/NAME.map.", metavar="DIR")
]

TuningFolder = Annotated[
    Path | None, typer.Option("--out", help="The tuning's folder. By default runs/NAME.tuning.", metavar="DIR")
]


def _load_study(given: str, changes: list[str] | None, seed: int | None = None) -> "Study":
    from twinrig.studies.study import load_study

    return load_study(given, [*(changes or []), *([] if seed is None else [f"seed={seed}"])])


def _output_folder(study: "Study", out: Path | None, suffix: str = "map") -> Path:
    from twinrig.util.documents import file_stem

    return out or Path("runs") / f"{file_stem(study.keys.name)}.{suffix}"


def _present(as_json: bool, content: Mapping[str, object], text: str, path: Path, page: Path) -> None:
    """Print a result and where it was written. The JSON omits the large grids of a plane."""
    brief = {key: value for key, value in content.items() if key != "plane"} | {"path": str(path), "report": str(page)}
    present(as_json, brief, f"{text}\nWrote {path}\nReport: {page}")


def map_study(
    study: StudyArgument,
    out: MapFolder = None,
    seed: Seed = None,
    changes: StudySet = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    replay: Annotated[
        int | None, typer.Option(help="Rerun this episode of the map as a recorded run.", metavar="ID")
    ] = None,
    manifest: Annotated[
        Path | None,
        typer.Option(help="Withdraw this manifest's authority if the posterior misses its thresholds.", metavar="FILE"),
    ] = None,
    runs: Annotated[Path, typer.Option(help="The folder of the ledger and of replayed runs.", metavar="DIR")] = Path(
        "runs"
    ),
    as_json: Json = False,
) -> int:
    """Map where a policy is safe and useful, in simulation. Exits with 1 if the policy is not accepted."""
    from twinrig.report.rendering import write_page
    from twinrig.schema.manifest import load_manifest
    from twinrig.studies.map.build import make_map
    from twinrig.studies.map.withdrawal import check_manifest_applies, withdraw_if_outside
    from twinrig.studies.summary import describe_map

    loaded = _load_study(study, changes, seed)
    folder = _output_folder(loaded, out)
    if replay is not None:
        return _replay(loaded, folder, replay, runs, as_json)
    if release := manifest and load_manifest(manifest):
        check_manifest_applies(release, loaded, runs)
    with progress_line() as update:
        mapped = make_map(loaded, folder, workers=workers, scheduler=scheduler, progress=update)
    withdrawal = release and withdraw_if_outside(release, mapped, runs)
    page, text = write_page(mapped, folder / "map.html"), describe_map(mapped)
    if withdrawal:
        text += "\nThe authority of {asset_id} is now {level} ({event}): {reason}.".format(**withdrawal)
    elif release:
        text += f"\nThe map's estimates meet the thresholds of {manifest}, so no authority is withdrawn."
    _present(as_json, mapped.to_json() | ({"withdrawal": withdrawal} if release else {}), text, folder, page)
    return 0 if mapped.accepted and not withdrawal else 1


def _replay(study: "Study", folder: Path, number: int, runs: Path, as_json: bool) -> int:
    from twinrig.analysis.acceptance import MAP_FILE
    from twinrig.analysis.summary import summarise
    from twinrig.cli.run import run_one
    from twinrig.record.analyses.map import STUDY_MODEL, MapDocument
    from twinrig.runner.compilation import compile_run
    from twinrig.runner.options import Options
    from twinrig.studies.batch.episodes import read_episode

    row, hashes = read_episode(folder, number), MapDocument.read(folder / MAP_FILE).job_hashes
    if row["model"] == STUDY_MODEL:
        job, mapped_hash = study.policies.get(row["policy"]), hashes.policies.get(row["policy"])
    else:
        job, mapped_hash = study.alternatives.get(row["model"]), hashes.alternative_models.get(row["model"])
    if not job or job.identity != mapped_hash:
        raise FileError(study.describe_mismatch(folder))
    graph = job.to_graph([row[key] for key in study.envelope.keys], row["episode"])
    compile_run(graph)
    run, _ = run_one(graph, Options(runs=runs, labels={"map": study.keys.name, "episode": str(number)}))
    present(
        as_json,
        run.result,
        f"{summarise(run.evaluation)}\nIn the map its outcome was {row['outcome']}, with margin {row['margin']:.4g}.",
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
    """Tune a policy for the worst cases of a study, in simulation. Exits with 1 if it misses the requirements."""
    from twinrig.report.rendering import write_page
    from twinrig.studies.summary import describe_tuning
    from twinrig.studies.tuning.tune import tune_policy

    loaded = _load_study(study, changes, seed)
    folder = _output_folder(loaded, out, "tuning")
    with progress_line() as update:
        tuning = tune_policy(loaded, folder, workers=workers, scheduler=scheduler, progress=update)
    page, scenario = write_page(tuning, folder / "tuning.html"), folder / tuning.scenario_file
    kept = [change for change in changes or () if not change.startswith(("tune", "policy", "set.policy"))]
    options = [word for change in (*kept, f"scenario={scenario.absolute()}") for word in ("--set", change)]
    command = shlex.join(["twinrig", "map", study, *options])
    text = f"{describe_tuning(tuning)}\nWrote {scenario}\nReport: {page}\nTo have it accepted, map it: {command}"
    present(as_json, tuning.to_json() | {"path": str(folder), "report": str(page)}, text)
    return 0 if tuning.passed else 1


def transfer(
    study: StudyArgument,
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or folders that contain them.", metavar="RUNS...")],
    out: MapFolder = None,
    changes: StudySet = None,
    as_json: Json = False,
) -> int:
    """Compare a map with runs on a rig. Exits with 1 if simulation missed a failure."""
    from twinrig.report.rendering import write_page
    from twinrig.studies.summary import describe_excluded, describe_transfer
    from twinrig.studies.transfer.build import TRANSFER_FILE, NoComparableRuns, make_transfer

    loaded = _load_study(study, changes)
    folder = _output_folder(loaded, out)
    try:
        with progress_line() as update:
            result = make_transfer(loaded, folder, runs, update)
    except NoComparableRuns as error:
        message = f"INVALID {loaded.keys.name}: {error}, so nothing was written"
        content = {"error": message, "set_aside": [run.to_json() for run in error.excluded]}
        present(as_json, content, "\n".join([message, *describe_excluded(error.excluded)]))
        return Verdict.INVALID.exit_code
    page = write_page(result, folder / "transfer.html")
    _present(as_json, result.to_json(), describe_transfer(result), folder / TRANSFER_FILE, page)
    return 1 if result.missed else 0


def experiment(
    name: Annotated[str, typer.Argument(help="equal-error or open-hypothesis.", metavar="NAME")],
    out: Annotated[
        Path | None, typer.Option(help="The output folder. By default runs/NAME.experiment.", metavar="DIR")
    ] = None,
    seed: Annotated[int, typer.Option(help="The random seed.", metavar="N", min=0)] = 1,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Run a shipped experiment on the method itself, in simulation only."""
    from twinrig.report.rendering import write_page
    from twinrig.studies.experiments.catalogue import describe_experiment, run_experiment

    with progress_line() as update:
        result = run_experiment(name, seed, workers, update)
    folder = out or Path("runs") / f"{name}.experiment"
    path, page = result.write(folder / "experiment.json"), write_page(result, folder / "experiment.html")
    _present(as_json, result.to_json(), describe_experiment(result), path, page)
