"""The `init` command: writes a starter project, files that run its campaign every night, or a driver's package."""

import getpass
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from twinrig.cli.output import Json, present
from twinrig.rigs import STARTER_RIGS
from twinrig.util.errors import FileError

STARTER = Path(__file__).with_name("starter")
GITLAB_JOB = "ci/twinrig-nightly.gitlab-ci.yml"
_FOLDER_VARIABLES = ("TWINRIG_STATE", "TWINRIG_CACHE")
_OTHER_VARIABLES = ("PATH", "TWINRIG_LABGRID_CLIENT", "LG_COORDINATOR", "LG_PROXY", "LG_USERNAME", "LG_HOSTNAME")
_BARE_WORD = re.compile(r"[\w./=-]+", re.ASCII)
# Line ends, control characters, bytes that are not UTF-8, and `${{`, which GitHub expands even inside quotes.
_UNQUOTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]|\$\{\{")

_CAMPAIGN = "nightly.campaign.yaml"
_NEXT_STEPS = """Try:
  pytest                                    # test on a simulated axis
  pytest --rig bench.rig.yaml --as emulated # test on an emulated drive, in real time
  twinrig doctor bench.rig.yaml             # check your bench, after editing this file to describe it
  twinrig nightly nightly.campaign.yaml     # run every test with every seed, and write a summary
  twinrig init --template systemd           # run the campaign every night (or: github, gitlab)"""
_DRIVER_STEPS = """In that folder, try:
  pip install --editable .                  # register the driver as my_drive
  pytest                                    # run the conformance suite against its emulator
  twinrig run lossy-link --rig my_drive.rig.yaml --as lockstep
Then describe your own drive in my_drive.py, and put bytes from its manual into test_my_drive.py."""


@dataclass(frozen=True)
class Template:
    """The files for one scheduler, and the instructions for installing them."""

    files: dict[str, str]  # the name of the template for each path that is written
    next_steps: str


TEMPLATES = {
    "systemd": Template(
        {"ci/twinrig-nightly.service": "systemd.service", "ci/twinrig-nightly.timer": "systemd.timer"},
        "Review the two units, then install them from the project's folder:\n"
        "  sudo cp ci/twinrig-nightly.service ci/twinrig-nightly.timer /etc/systemd/system/\n"
        "  sudo systemctl enable --now twinrig-nightly.timer",
    ),
    "github": Template(
        {".github/workflows/twinrig-nightly.yml": "github.yml"},
        "Review the workflow, and commit it at the repository's root. Give the bench's runner the label twinrig-bench.",
    ),
    "gitlab": Template(
        {GITLAB_JOB: "gitlab.yml"},
        f"Review the job, and check that .gitlab-ci.yml has `include: {GITLAB_JOB}`.\n"
        "Give the bench's runner the tag twinrig-bench, and add a pipeline schedule.",
    ),
}


def fill_template(name: str, folder: Path, campaign: str) -> dict[str, str]:
    """Return the text of each of a template's files, by path. `campaign` is relative to `folder`. Raises FileError."""
    import jinja2

    environment = jinja2.Environment(
        *("<%", "%>", "<<", ">>"),  # GitHub's own expressions use braces
        loader=jinja2.FileSystemLoader(STARTER),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"shell_word": _shell_word, "unit_word": _unit_word, "unit_quoted": _unit_quoted}
    environment.filters |= {"unit_path": _unit_path, "unit_command": _unit_command}
    script = Path(sys.executable).with_name("twinrig")
    context = {
        "folder": str(folder.resolve()),
        "campaign": _not_an_option(campaign),
        "twinrig": [str(script)] if script.is_file() else [sys.executable, "-m", "twinrig"],
        "user": _user(),
        "variables": _environment_variables(),
    }
    sources = TEMPLATES[name].files
    return {
        target: environment.get_template(f"{source}.template").render(context) for target, source in sources.items()
    }


def _environment_variables() -> dict[str, str]:
    found = {name: value for name in (*_FOLDER_VARIABLES, *_OTHER_VARIABLES) if (value := os.environ.get(name))}
    return found | {name: os.path.abspath(found[name]) for name in _FOLDER_VARIABLES if name in found}


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())


def _not_an_option(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _quotable(text: str) -> str:
    if found := _UNQUOTABLE.search(text):
        raise FileError(f"{text!a}: contains {found[0]!a}, which cannot be quoted in a unit or CI file. Rename it.")
    return text


def _shell_word(text: str) -> str:
    return shlex.quote(_quotable(text))


def _unit_quoted(text: str) -> str:
    """Quote a value for a systemd unit, where % is expanded even inside quotes."""
    if _BARE_WORD.fullmatch(text):
        return text
    return '"' + _quotable(text).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _unit_word(text: str) -> str:
    """Quote a command's argument for a systemd unit, where $ is expanded too."""
    return _unit_quoted(text.replace("$", "$$"))


def _unit_command(words: Sequence[str]) -> str:
    """Quote a command line for a systemd unit."""
    # systemd refuses these characters in a program's path, but accepts them in an argument of env.
    prefix = ["/usr/bin/env"] if re.search(r"""["'\\$]""", words[0]) else []
    return " ".join(map(_unit_word, [*prefix, *words]))


def _unit_path(path: str) -> str:
    """Escape a folder's path for a systemd unit, where it cannot be quoted."""
    # Without a final slash, a trailing space would be dropped, and a trailing backslash would join the next line.
    return _quotable(path).replace("%", "%%") + "/" * path.endswith((" ", "\\"))


def init(
    folder: Annotated[Path, typer.Argument(help="The project's folder.")] = Path(),
    template: Annotated[
        Literal["systemd", "github", "gitlab", "driver"] | None,
        typer.Option(help="Add files that run the campaign every night, or with `driver` start a driver's package."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Create a starter project: a scenario, a policy, a rig, a test and a campaign. No file is overwritten."""
    needed = _texts_in(STARTER_RIGS) | _texts_in(STARTER)
    optional, advice, fix = {_CAMPAIGN: needed.pop(_CAMPAIGN)}, _NEXT_STEPS, "Give another folder."
    if template == "driver":
        needed, optional, advice = _texts_in(STARTER / "driver"), {}, _DRIVER_STEPS
    elif template:
        campaign, advice = _campaign_in(folder)
        if os.path.isdir(folder) and any(not path.name.startswith(".") for path in folder.glob("*")):
            needed = {}
        needed |= fill_template(template, folder, campaign)
        optional = {} if (folder / campaign).exists() else optional
        optional |= {".gitlab-ci.yml": f"include: {GITLAB_JOB}\n"} if template == "gitlab" else {}
        advice, fix = f"{TEMPLATES[template].next_steps}{advice}", "To write a file again, move or delete it first."
    if existing := sorted(str(folder / name) for name in needed if os.path.lexists(folder / name)):
        raise FileError(f"{', '.join(existing)}: already exists, so nothing was written. {fix}")
    missing = {name: text for name, text in optional.items() if not os.path.lexists(folder / name)}
    written, kept = _write(folder, needed | missing), [str(folder / name) for name in optional if name not in missing]
    lines = [
        *(f"wrote {name}" for name in written),
        *(f"kept {name}, which already exists" for name in kept),
        advice,
    ]
    present(as_json, {"written": written, "kept": kept}, "\n".join(lines))


def _texts_in(folder: Path) -> dict[str, str]:
    return {path.name.removesuffix(".txt"): path.read_text(encoding="utf-8") for path in folder.glob("*.txt")}


def _campaign_in(folder: Path) -> tuple[str, str]:
    """Return the file name of the project's campaign, or the starter's, and a warning if a rig has an `as` key."""
    from twinrig.campaign.schema import load_campaign

    found = sorted(folder.glob("*.campaign.yaml"), key=lambda path: (path.name != _CAMPAIGN, path.name))
    name = found[0].name if found else _CAMPAIGN
    entries = load_campaign(found[0] if found else STARTER / f"{_CAMPAIGN}.txt").keys.rigs
    warning = f"\nThe job requires hardware, so delete `as` from the rigs in {name} once they describe your bench."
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
