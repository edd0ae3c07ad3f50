"""Holds a command of the manual against what the programs really take, and picks those that can be run."""

import re
from functools import cache

import typer

from docs import manual
from support.lab import ROOT
from twinrig.cli import app
from twinrig.runner.options import HELP

SUBCOMMANDS = typer.main.get_command(app).commands
_MAKE_TARGETS = re.search(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
_PYTEST_FLAGS = {f"--{prefix}{name}" for name in HELP for prefix in ("", "twinrig-")} | {"--junitxml"}


def unknown_words(command):
    """Subcommands, targets and flags that do not exist."""
    program, *words = command.text.split()
    flags = re.findall(r"(?<![\w-])--[a-z][\w-]*", command.text)
    if program == "make":
        return [word for word in words if word not in _MAKE_TARGETS and "=" not in word][:1]
    if program == "pytest":
        return [flag for flag in flags if flag not in _PYTEST_FLAGS]
    if not words or words[0] in ("--help", "--version"):
        return []
    if words[0] not in SUBCOMMANDS:
        return words[:1]
    known = {"--help", *(flag for p in SUBCOMMANDS[words[0]].params for flag in (*p.opts, *p.secondary_opts))}
    return [flag for flag in flags if flag not in known]


def is_whole(command):
    """Not a synopsis, nor just the name of a command that needs arguments."""
    program, *words = command.text.split()
    if program not in manual.PROGRAMS or command.is_synopsis or (not words and program != "pytest"):
        return False
    if program == "twinrig" and words[0] in SUBCOMMANDS and (len(words) == 1 or words[1].startswith("-")):
        return not any(parameter.required for parameter in SUBCOMMANDS[words[0]].params)
    return True


@cache
def steps_by_page():
    """A page's blocks, and then each whole inline command that no block and no earlier page has."""
    seen = {command.text for page in manual.PAGES for command in manual.block_commands(page)}
    found = {}
    for page in manual.PAGES:
        steps = [step for block in manual.blocks(page) for step in block if not getattr(step, "is_synopsis", False)]
        for command in filter(is_whole, manual.inline_code(page)):
            if command.text not in seen:
                seen.add(command.text)
                steps.append(command)
        found[page] = steps
    return found


def commands_of(page):
    return [step for step in steps_by_page()[page] if isinstance(step, manual.Command)]
