"""The commands `ledger`, `explain` and `authority`."""

import re
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from twinrig.cli.output import Json, present
from twinrig.util.errors import FileError

if TYPE_CHECKING:
    from twinrig.ledger.store import Entry, Ledger

RunsOption = Annotated[Path, typer.Option(help="The folder of runs, which contains ledger.sqlite.", metavar="DIR")]


class Task(StrEnum):
    INIT = "init"
    ADD = "add"
    RISK = "risk"
    CHECK = "check"
    SHOW = "show"


_OPTIONS = {Task.RISK: {"--by", "--close"}, Task.CHECK: {"--head"}, Task.SHOW: {"--kind"}}


def ledger(
    task: Annotated[Task, typer.Argument(help="What to do.", metavar="TASK")],
    words: Annotated[
        list[str] | None,
        typer.Argument(
            help="add: run folders and analyses. risk: a description; omit it to list risks. show: text to search for.",
            metavar="WORD",
        ),
    ] = None,
    runs: RunsOption = Path("runs"),
    by: Annotated[str | None, typer.Option(help="risk: the author.", metavar="NAME")] = None,
    close: Annotated[
        int | None, typer.Option(help="risk: the risk to close, for the given reason.", metavar="N")
    ] = None,
    head: Annotated[str | None, typer.Option(help="check: the head from an earlier check.", metavar="N:HASH")] = None,
    kind: Annotated[str | None, typer.Option("--kind", help="show: only entries of this kind.", metavar="KIND")] = None,
    as_json: Json = False,
) -> int:
    """Keep the append-only record of runs, actions, posteriors and open risks."""
    from twinrig.ledger.append import ledger_of
    from twinrig.ledger.store import Ledger
    from twinrig.ledger.summary import describe_entry

    options = {"--by": by, "--close": close, "--head": head, "--kind": kind}
    unused = [name for name, value in options.items() if value is not None and name not in _OPTIONS.get(task, ())]
    if unused := unused + (words or [] if task in (Task.INIT, Task.CHECK) else []):
        raise FileError(f"`ledger {task}` does not take {unused[0]}. See `twinrig ledger --help`.")
    if task is Task.CHECK:
        return _check(runs, head, as_json)
    text = " ".join(words or ()).strip()
    with Ledger(ledger_of(runs) if task is Task.INIT else _require_ledger(runs)) as opened:
        if task is Task.INIT:
            entries, empty_message = _init(opened, runs), f"{opened.path} is ready, and will record every run in {runs}"
        elif task is Task.ADD:
            entries, empty_message = (
                _add(opened, [Path(word) for word in words or ()]),
                "these are all in the ledger already",
            )
        elif task is Task.RISK:
            entries, empty_message = _risk(opened, text, by, close), "no risk is open"
        else:
            entries, empty_message = (
                [entry for entry in opened.entries(kind) if text in entry.subject],
                "no entry matches",
            )
    present(as_json, [entry._asdict() for entry in entries], "\n".join(map(describe_entry, entries)) or empty_message)
    return 0


def explain(
    action: Annotated[
        str | None,
        typer.Argument(help="RUN/ID, or the end of it. Omit it to list the actions.", metavar="ACTION"),
    ] = None,
    runs: RunsOption = Path("runs"),
    as_json: Json = False,
) -> int:
    """Show why an action was allowed and what its outcome was, from the ledger alone."""
    from twinrig.evidence.ledger.explaining import describe_explanation, explain_action
    from twinrig.ledger.store import Ledger
    from twinrig.ledger.summary import describe_entry

    with Ledger(_require_ledger(runs)) as opened:
        if action is None:
            entries = opened.entries("action")
            listing = "\n".join(map(describe_entry, entries)) or "the ledger has no actions"
            present(as_json, [entry._asdict() for entry in entries], listing)
            return 0
        explanation, damage = explain_action(opened, action), opened.damage()
    present(as_json, {**explanation, "damage": damage}, describe_explanation(explanation, damage))
    return 1 if damage or explanation["missing"] else 0


def _require_ledger(runs: Path) -> Path:
    from twinrig.ledger.append import ledger_of

    if not ledger_of(runs).is_file():
        raise FileError(f"{runs}: has no ledger. Give another --runs, or start one with `twinrig ledger init`.")
    return ledger_of(runs)


def _init(opened: "Ledger", runs: Path) -> list["Entry"]:
    from twinrig.record.discovery import run_folders

    opened.create()
    return _add(opened, folders) if (folders := run_folders(runs)) else []


def _add(opened: "Ledger", paths: list[Path]) -> list["Entry"]:
    from twinrig.ledger.append import enter_paths

    if not paths:
        raise FileError("`ledger add` needs at least one path: a run folder, or an analysis such as a posterior.")
    return enter_paths(opened, paths)


def _risk(opened: "Ledger", text: str, author: str | None, close: int | None) -> list["Entry"]:
    from twinrig.ledger.audit import close_risk, open_risks, raise_risk

    if not text and author is None and close is None:
        return open_risks(opened)
    if not text or not author or not author.strip():
        raise FileError(
            '`ledger risk` needs a description and an author, as in: "wet floor not tested" --by "test lead".'
        )
    return [raise_risk(opened, text, author) if close is None else close_risk(opened, close, text, author)]


def _check(runs: Path, head: str | None, as_json: bool) -> int:
    from twinrig.ledger.append import ledger_of
    from twinrig.ledger.audit import audit, describe_audit

    if head is not None and not re.fullmatch(r"[0-9]{1,18}:[0-9a-f]{64}", head := head.strip().lower()):
        raise FileError(f"--head {head}: must be the complete NUMBER:HASH, as `ledger check` and `verify` print it.")
    result = audit(runs, head)
    if not result.damage:  # a missing ledger is a usage error, unless run folders show that there was one
        _require_ledger(runs)
    present(as_json, {"intact": result.is_intact, **asdict(result)}, describe_audit(result, ledger_of(runs)))
    return 0 if result.is_intact else 1


class Verb(StrEnum):
    STATUS = "status"
    WITHDRAW = "withdraw"
    RESTORE = "restore"


def authority(
    verb: Annotated[Verb, typer.Argument(help="What to do.", metavar="VERB")] = Verb.STATUS,
    asset: Annotated[
        str | None, typer.Argument(help="A manifest's asset_id. Needed if the ledger has several.", metavar="ASSET")
    ] = None,
    by: Annotated[str, typer.Option(help="The person who makes the decision.", metavar="WHO")] = "",
    reason: Annotated[str, typer.Option(help="The reason for the decision.", metavar="WHY")] = "",
    runs: RunsOption = Path("runs"),
    as_json: Json = False,
) -> int:
    """Show an asset's authority, withdraw it, or restore it. `status` exits with 1 unless it is full."""
    from twinrig.config.document import suggest
    from twinrig.ledger.append import ledger_of
    from twinrig.ledger.authority_level import authority_status_of, describe_status, known_assets, restore, withdraw
    from twinrig.ledger.store import Ledger

    for flag, text in (("--by", by), ("--reason", reason)):
        if verb == Verb.STATUS and text:
            raise FileError(f"{flag}: applies only to withdraw and restore.")
        if verb != Verb.STATUS and not (text.strip() and text.isprintable()):
            raise FileError(f"{flag}: is needed, as one line of text. The ledger records who decided, and why.")
    with Ledger(ledger_of(runs)) as ledger:
        if not (known := known_assets(ledger)):
            raise FileError(f"{ledger.path}: has no runs under authority. Give --runs the folder that has them.")
        if asset is not None and asset not in known:
            raise FileError(f"{ledger.path}: has no asset {asset}. {suggest(asset, known)}")
        assets = known if asset is None else [asset]
        if verb != Verb.STATUS and len(assets) > 1:
            raise FileError(f"{ledger.path}: has several assets. Name one: {', '.join(known)}.")
        if verb != Verb.WITHDRAW and (damage := ledger.damage()):
            raise FileError(f"{ledger.path}: is damaged, so a withdrawal may be missing: {damage[0]}")
        if verb == Verb.WITHDRAW:
            withdraw(ledger, assets[0], {"event": "person", "level": "withdrawn", "by": by, "reason": reason})
        elif verb == Verb.RESTORE:
            restore(ledger, assets[0], by, reason)
        statuses = [authority_status_of(ledger, name) for name in assets]
    present(as_json, {"assets": statuses}, "\n".join(map(describe_status, statuses)))
    return int(verb == Verb.STATUS and any(status["level"] != "full" for status in statuses))
