"""How commands talk: results on stdout, all else on stderr, and one JSON document where that is asked for.

Changes the environment for the length of a command's step.
"""

import contextlib
import functools
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from twinrig.cli.terminal import can_redraw, fitted, is_held
from twinrig.record.verdict import USAGE_EXIT_CODE, Verdict
from twinrig.util.errors import Blocked, FileError
from twinrig.util.signals import describe_interruption, ending_on_signals

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout, and all else on stderr.")]
_COLOURS = {"PASS": "green", "FAIL": "red", "INVALID": "yellow", "BLOCKED": "yellow", "ABORTED": "red"}
_stdout = sys.stdout  # the real one, while a command's is redirected


def say(text: str) -> None:
    """A closed terminal must not change an exit code."""
    with contextlib.suppress(OSError):
        typer.echo(text, err=True)


def show_text(text: str) -> None:
    """On stdout, or on stderr under --json. A verdict that starts it is coloured."""
    word, space, rest = text.partition(" ")
    with contextlib.suppress(OSError):
        typer.echo((typer.style(word, fg=_COLOURS[word], bold=True) if word in _COLOURS else word) + space + rest)


def show_json(document: Any) -> None:
    with contextlib.suppress(OSError):
        print(json.dumps(document, indent=1, allow_nan=False), file=_stdout, flush=True)


def present(as_json: bool, document: Any, text: str) -> None:
    show_json(document) if as_json else show_text(text)


def guarded(command: Callable[..., int | None]) -> Callable[..., None]:
    """Gives every command the same exit codes, and keeps a user's own prints out of its JSON."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        global _stdout
        _stdout, as_json = sys.stdout, arguments.get("as_json", False)
        try:
            with ending_on_signals(), contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
                code = command(**arguments) or 0
        except (Exception, KeyboardInterrupt) as error:
            code, words = _explain(error)
            say(words)
            if as_json:
                show_json({"error": words})
        raise typer.Exit(code)

    return wrapper


def _explain(error: BaseException) -> tuple[int, str]:
    if isinstance(error, FileError):
        return USAGE_EXIT_CODE, str(error)
    if isinstance(error, Blocked):
        return Verdict.BLOCKED.exit_code, f"blocked: {error}"
    if isinstance(error, KeyboardInterrupt):
        return Verdict.ABORTED.exit_code, describe_interruption(error)
    return Verdict.ABORTED.exit_code, "".join(traceback.format_exception(error))  # a crash is not a failed check


@contextlib.contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """One line on a terminal that is rewritten as work goes on. Elsewhere it shows nothing."""

    def update(text: str) -> None:
        if can_redraw():
            with contextlib.suppress(OSError):
                print(f"\r\x1b[K{fitted([text])[0]}", end="", file=sys.stderr, flush=True)

    try:
        yield update
    finally:
        update("")


@contextlib.contextmanager
def compile_progress() -> Iterator[Callable[[str, int, int], None]]:
    with status_line() as update:
        announced = False

        def progress(name: str, done: int, total: int) -> None:
            nonlocal announced
            if is_held():  # a stop may be waiting for this
                return
            if not announced:
                say("Compiling. This is done once, and takes up to a minute.")
                announced = True
            update(f"compiling {done + 1}/{total}  {name}" if name else "")

        yield progress


@contextmanager
def environment_variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})
