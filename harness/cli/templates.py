"""Files that run a project's campaign every night: for systemd, GitHub Actions or GitLab CI."""

import getpass
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from twinrig.files.errors import FileError

STARTER = Path(__file__).with_name("starter")
GITLAB_JOB = "ci/twinrig-nightly.gitlab-ci.yml"
_FOLDER_VARIABLES = ("TWINRIG_STATE", "TWINRIG_CACHE")
_OTHER_VARIABLES = ("PATH", "TWINRIG_LABGRID_CLIENT", "LG_COORDINATOR", "LG_PROXY", "LG_USERNAME", "LG_HOSTNAME")
_BARE_WORD = re.compile(r"[\w./=-]+", re.ASCII)
# Line ends, other controls, bytes that are not UTF-8, and what GitHub fills in before the shell sees any quotes.
_UNQUOTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]|\$\{\{")


@dataclass(frozen=True)
class Template:
    files: dict[str, str]  # where each goes, and what it is made from
    next_steps: str


TEMPLATES = {
    "systemd": Template(
        {"ci/twinrig-nightly.service": "systemd.service", "ci/twinrig-nightly.timer": "systemd.timer"},
        "Read them, and then, in the project's folder:\n"
        "  sudo cp ci/twinrig-nightly.service ci/twinrig-nightly.timer /etc/systemd/system/\n"
        "  sudo systemctl enable --now twinrig-nightly.timer",
    ),
    "github": Template(
        {".github/workflows/twinrig-nightly.yml": "github.yml"},
        "Read it, and commit it at the repository's root. Give the bench's runner the label twinrig-bench.",
    ),
    "gitlab": Template(
        {GITLAB_JOB: "gitlab.yml"},
        f"Read it, and see that .gitlab-ci.yml has `include: {GITLAB_JOB}`.\n"
        "Give the bench's runner the tag twinrig-bench, and add a pipeline schedule.",
    ),
}


def fill_template(name: str, folder: Path, campaign: str) -> dict[str, str]:
    """The text of each file. `campaign` is a path from the folder. Raises FileError."""
    import jinja2

    environment = jinja2.Environment(
        *("<%", "%>", "<<", ">>"),  # GitHub has a use for braces
        loader=jinja2.FileSystemLoader(STARTER),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"shell_word": _shell_word, "unit_word": _unit_word, "unit_quoted": _unit_quoted}
    environment.filters |= {"unit_path": _unit_path, "unit_command": _unit_command}
    script = Path(sys.executable).with_name("twinrig")
    facts = {
        "folder": str(folder.resolve()),
        "campaign": _not_an_option(campaign),
        "twinrig": [str(script)] if script.is_file() else [sys.executable, "-m", "twinrig"],
        "user": _user(),
        "variables": _variables(),
    }
    sources = TEMPLATES[name].files
    return {target: environment.get_template(f"{source}.template").render(facts) for target, source in sources.items()}


def _variables() -> dict[str, str]:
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
        raise FileError(f"{text!a}: has {found[0]!a} in it, which cannot be quoted in such a file. Rename it.")
    return text


def _shell_word(text: str) -> str:
    return shlex.quote(_quotable(text))


def _unit_quoted(text: str) -> str:
    """systemd expands % even between quotes."""
    if _BARE_WORD.fullmatch(text):
        return text
    return '"' + _quotable(text).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _unit_word(text: str) -> str:
    """In a command's arguments it expands $ too."""
    return _unit_quoted(text.replace("$", "$$"))


def _unit_command(words: Sequence[str]) -> str:
    """It refuses a program with quotes or a backslash in its path, but takes that as an argument."""
    through = ["/usr/bin/env"] if re.search(r"""["'\\$]""", words[0]) else []
    return " ".join(map(_unit_word, [*through, *words]))


def _unit_path(path: str) -> str:
    """Quotes would be taken as part of it. A space at its end would be dropped, and a backslash join the next line."""
    return _quotable(path).replace("%", "%%") + "/" * path.endswith((" ", "\\"))
