"""`init`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import typer

from twinrig.cli.output import Json, present
from twinrig.cli.templates import GITLAB_JOB, STARTER, TEMPLATES, fill_template
from twinrig.files.errors import FileError

_CAMPAIGN = "nightly.campaign.yaml"
_NEXT_STEPS = """Try:
  pytest                                    # against the simulated axis
  pytest --rig bench.rig.yaml --as emulated # against an emulated ODrive, in real time
  twinrig doctor bench.rig.yaml             # once the file describes your bench
  twinrig nightly nightly.campaign.yaml     # every test with every seed, and a summary
  twinrig init --template systemd           # or github, or gitlab: to run that every night"""


def init(
    folder: Annotated[Path, typer.Argument(help="Where the project goes.")] = Path(),
    template: Annotated[
        Literal["systemd", "github", "gitlab"] | None,
        typer.Option(help="Add files that run the campaign every night, to a new project or to one that is there."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Start a project: a scenario with a policy of its own, a rig, a test and a campaign. No file is overwritten."""
    needed = {path.name.removesuffix(".txt"): path.read_text(encoding="utf-8") for path in STARTER.glob("*.txt")}
    optional, advice, instead = {_CAMPAIGN: needed.pop(_CAMPAIGN)}, _NEXT_STEPS, "Give another folder."
    if template:
        campaign, advice = _campaign_in(folder)
        if os.path.isdir(folder) and any(not path.name.startswith(".") for path in folder.glob("*")):
            needed = {}
        needed |= fill_template(template, folder, campaign)
        optional = {} if (folder / campaign).exists() else optional
        optional |= {".gitlab-ci.yml": f"include: {GITLAB_JOB}\n"} if template == "gitlab" else {}
        advice, instead = f"{TEMPLATES[template].next_steps}{advice}", "To have it anew, move it away."
    if existing := sorted(str(folder / name) for name in needed if os.path.lexists(folder / name)):
        raise FileError(f"{', '.join(existing)}: already there, so nothing was written. {instead}")
    missing = {name: text for name, text in optional.items() if not os.path.lexists(folder / name)}
    written, kept = _write(folder, needed | missing), [str(folder / name) for name in optional if name not in missing]
    lines = [
        *(f"wrote {name}" for name in written),
        *(f"kept {name}, which was already there" for name in kept),
        advice,
    ]
    present(as_json, {"written": written, "kept": kept}, "\n".join(lines))


def _campaign_in(folder: Path) -> tuple[str, str]:
    """The name of the project's campaign, or else of the starter's; and a warning if its rigs stand in."""
    from twinrig.files.campaign import load_campaign

    found = sorted(folder.glob("*.campaign.yaml"), key=lambda path: (path.name != _CAMPAIGN, path.name))
    name = found[0].name if found else _CAMPAIGN
    entries = load_campaign(found[0] if found else STARTER / f"{_CAMPAIGN}.txt").keys.rigs
    warning = f"\nIt requires hardware, so delete `as` from the rigs of {name} once they describe your bench."
    return name, warning * any(one.form for one in entries)


def _write(folder: Path, texts: Mapping[str, str]) -> list[str]:
    try:
        for name in texts:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise FileError(f"{error.filename or folder}: cannot be written: {error.strerror}.") from error
    return sorted(str(folder / name) for name in texts)
