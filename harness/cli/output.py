"""Output and exit codes of commands: results go to stdout, and everything else to stderr."""

import contextlib
import functools
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Annotated

import typer

from twinrig.cli.terminal import can_redraw, fit_to_terminal, would_block
from twinrig.record.verdict import USAGE_EXIT_CODE, Verdict
from twinrig.util.errors import Blocked, FileError
from twinrig.util.signals import describe_interruption, terminate_on_signals
from twinrig.util.tables import progress_bar

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout, and everything else on stderr.")]
_COLOURS = {"PASS": "green", "FAIL": "red", "INVALID": "yellow", "BLOCKED": "yellow", "ABORTED": "red"}
_stdout = sys.stdout  # the real stdout, while --json redirects `sys.stdout` to stderr


def print_message(text: str) -> None:
    """Print a message on stderr. Write errors are ignored, so that a closed terminal cannot change the exit code."""
    with contextlib.suppress(OSError):
        typer.echo(text, err=True)


def show_text(text: str) -> None:
    """Print a result on stdout, or on stderr under --json. A verdict at its start is coloured."""
    word, space, rest = text.partition(" ")
    with contextlib.suppress(OSError):
        typer.echo((typer.style(word, fg=_COLOURS[word], bold=True) if word in _COLOURS else word) + space + rest)


def show_json(document: object) -> None:
    """Print a JSON document on the real stdout."""
    with contextlib.suppress(OSError):
        print(json.dumps(document, indent=1, allow_nan=False), file=_stdout, flush=True)


def present(as_json: bool, document: object, text: str) -> None:
    """Print a result as JSON or as text."""
    show_json(document) if as_json else show_text(text)


def with_exit_codes(command: Callable[..., int | None]) -> Callable[..., None]:
    """Wrap a command so that errors become messages and exit codes, and a user's prints stay out of its JSON."""

    @functools.wraps(command)
    def wrapper(**arguments: object) -> None:
        global _stdout
        _stdout, as_json = sys.stdout, arguments.get("as_json", False)
        try:
            with terminate_on_signals(), contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
                code = command(**arguments) or 0
        except (Exception, KeyboardInterrupt) as error:
            code, message = _exit_code_and_message(error)
            print_message(message)
            if as_json:
                show_json({"error": message})
        raise typer.Exit(code)

    return wrapper


def _exit_code_and_message(error: BaseException) -> tuple[int, str]:
    if isinstance(error, FileError):
        return USAGE_EXIT_CODE, str(error)
    if isinstance(error, Blocked):
        return Verdict.BLOCKED.exit_code, f"blocked: {error}"
    if isinstance(error, KeyboardInterrupt):
        return Verdict.ABORTED.exit_code, describe_interruption(error)
    return Verdict.ABORTED.exit_code, "".join(traceback.format_exception(error))  # a crash is not a failed check


@contextlib.contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Yield a function that rewrites one line of status. It shows nothing unless stderr is a terminal."""

    def update(text: str) -> None:
        if can_redraw():
            with contextlib.suppress(OSError):
                print(f"\r\x1b[K{fit_to_terminal([text])[0]}", end="", file=sys.stderr, flush=True)

    try:
        yield update
    finally:
        update("")


@contextlib.contextmanager
def compile_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a callback that shows which block is being compiled."""
    with status_line() as update:
        announced = False

        def progress(name: str, done: int, total: int) -> None:
            nonlocal announced
            if would_block():  # a stop may be waiting for the compilation
                return
            if not announced:
                print_message("Compiling. This is done once, and takes up to a minute.")
                announced = True
            update(f"compiling {progress_bar(done / total)} {done + 1}/{total}  {name}" if name else "")

        yield progress


@contextlib.contextmanager
def environment_variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for the duration of the block."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})
