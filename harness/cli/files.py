"""The `list`, `lint` and `schema` commands."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, get_args

import typer

from twinrig.cli.output import Json, compile_progress, present, show_json
from twinrig.cli.run import FormOption, SetOption
from twinrig.record.verdict import USAGE_EXIT_CODE
from twinrig.util.errors import FileError

if TYPE_CHECKING:
    from twinrig.tools.lint import LintResult


def list_installed(as_json: Json = False) -> None:
    """List the shipped scenarios and rigs, and the installed drivers, links, faults and models."""
    from twinrig.config.document import Document
    from twinrig.config.registry import FileKind, Group, plugins, shipped
    from twinrig.sdk.component import keys_of

    descriptions = {
        f"{kind}s".replace("ys", "ies"): {
            name: Document.read(path).tree.get("description", "") for name, path in shipped(kind).items()
        }
        for kind in get_args(FileKind)
    }
    for group in get_args(Group):
        descriptions[group] = {
            name: (keys_of(point.load()).__doc__ or "").partition("\n")[0]
            for name, point in sorted(plugins(group).items())
        }
    width = max(len(name) for names in descriptions.values() for name in names)
    sections = [
        f"{group}\n" + "\n".join(f"  {name:{width}}  {text}" for name, text in names.items())
        for group, names in descriptions.items()
    ]
    present(as_json, descriptions, "\n".join(sections))


def lint(
    paths: Annotated[
        list[str],
        typer.Argument(help="Scenarios, rigs, campaigns, twin files, studies or manifests.", metavar="FILE..."),
    ],
    rig: Annotated[str | None, typer.Option("--rig", help="The rig to check scenarios against.", metavar="RIG")] = None,
    form: FormOption = None,
    changes: SetOption = None,
    as_json: Json = False,
) -> int:
    """Check files for errors, without opening a port. Exits with 2 if a file has an error."""
    from twinrig.runner.options import Options
    from twinrig.tools.lint import lint_file

    options = Options(rig, form, overrides=changes or [])
    with compile_progress() as progress:
        results = [
            _lint_other_file(Path(path), options.overrides) or lint_file(path, options, progress) for path in paths
        ]
    lines = [
        line
        for result in results
        for line in result.get("notes", [])
        + ([*result["errors"], *(f"warning: {text}" for text in result["warnings"])] or [f"{result['file']}: ok"])
    ]
    present(as_json, results, "\n".join(lines))
    return USAGE_EXIT_CODE if any(result["errors"] for result in results) else 0


def _lint_other_file(path: Path, changes: Sequence[str]) -> "LintResult | None":
    """Check a campaign, twin file, study or manifest, recognised by its suffix or keys. Return None for other files."""
    from twinrig.config.document import Document

    if not path.is_file() or path.name.endswith((".rig.yaml", ".scenario.yaml")):
        return None
    errors = []
    try:
        keys = Document.read(path).tree.keys()
        if path.name.endswith(".campaign.yaml") or keys >= {"rigs", "tests"}:
            from twinrig.campaign.schedule import make_schedule
            from twinrig.campaign.schema import load_campaign
            from twinrig.runner.options import Options

            make_schedule(load_campaign(path), Options(overrides=changes))
        elif path.name.endswith(".twin.yaml") or "priors" in keys:
            from twinrig.calibration.rollout import compile_model
            from twinrig.calibration.twin_file import load_twin_file

            _refuse_overrides(path, changes)
            config = load_twin_file(path)
            for model in (config.model, *config.alternatives):
                compile_model(model)
        elif path.name.endswith(".study.yaml") or "envelope" in keys:
            from twinrig.studies.study import load_study
            from twinrig.studies.tuning.problem import tuning_problem

            if (study := load_study(path, changes)).keys.tune:
                tuning_problem(study)
        elif keys & {"policy_version", "asset_id", "profile"}:
            from twinrig.schema.manifest import load_manifest

            _refuse_overrides(path, changes)
            load_manifest(path)
        else:
            return None
    except FileError as error:
        errors = str(error).splitlines()
    return {"file": str(path), "ok": not errors, "errors": errors, "warnings": []}


def _refuse_overrides(path: Path, changes: Sequence[str]) -> None:
    if changes:
        raise FileError(f"--set {changes[0]}: no command applies --set to {path}. Edit the file instead.")


def schema(
    kind: Annotated[Literal["scenario", "rig"], typer.Argument(help="The kind of file.")] = "scenario",
    as_json: Json = False,
) -> None:
    """Print the JSON Schema of a scenario or rig file, for completion and checking in an editor."""
    from twinrig.schema.json_schema import json_schema

    show_json(json_schema(kind))
