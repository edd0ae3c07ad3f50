"""Enters a run in the ledger of its folder of runs, if there is one. A run under authority must have one."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from twinrig.analysis.run import Run
from twinrig.ledger.append import enter_run, enter_start, ledger_of
from twinrig.ledger.store import Ledger
from twinrig.record.writer import RunWriter, amend
from twinrig.util.errors import Blocked, FileError
from twinrig.util.reason_codes import ReasonCode


def _is_kept(folder: Path, under_authority: bool) -> bool:
    return under_authority or ledger_of(folder.parent).exists()


def enter_beginning(writer: RunWriter, under_authority: bool) -> None:
    """Raises Blocked. A damaged ledger may have lost a withdrawal."""
    if not _is_kept(writer.path, under_authority):
        return
    try:
        with Ledger(ledger_of(writer.path.parent)) as ledger:
            if under_authority and (damage := ledger.damage()):
                raise FileError(f"{ledger.path}: {damage[0]}")
            enter_start(ledger, writer.path)
    except FileError as error:
        if under_authority:
            raise Blocked(f"a run under authority needs a sound ledger that can be written: {error}") from error
        writer.event("note", text=f"the start of this run is NOT in the ledger: {error}")


def amend_run(run: Run, kind: str, **fields: Any) -> Run:
    """So that the ledger does not keep an earlier, better verdict."""
    amended = amend(run, kind, **fields)
    if _is_kept(run.path, under_authority=False):
        with contextlib.suppress(FileError):  # the gate judges the folder itself, and notices the difference
            enter_run(ledger_of(run.path.parent), amended)
    return amended


def enter_end(writer: RunWriter, under_authority: bool) -> None:
    run = writer.finished_run()
    if not _is_kept(writer.path, under_authority):
        return
    try:
        enter_run(ledger_of(writer.path.parent), run)
    except FileError as error:
        words = f"the end of this run is NOT in the ledger: {error}"
        if under_authority and run.signals.rows:
            writer.adopt(amend(run, "aborted", code=ReasonCode.LEDGER_FAILED, reason=words))
        else:
            with contextlib.suppress(OSError):
                print(f"twinrig: {words}", file=sys.stderr)
