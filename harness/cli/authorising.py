"""`authority`: see, withdraw and restore what an asset may do."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from twinrig.cli.output import Json, present
from twinrig.files.errors import FileError


class Verb(StrEnum):
    STATUS = "status"
    WITHDRAW = "withdraw"
    RESTORE = "restore"


def authority(
    verb: Annotated[Verb, typer.Argument(help="What to do.", metavar="VERB")] = Verb.STATUS,
    asset: Annotated[
        str | None, typer.Argument(help="A manifest's asset_id. Needed if the ledger has several.", metavar="ASSET")
    ] = None,
    by: Annotated[str, typer.Option(help="Who decides it.", metavar="WHO")] = "",
    reason: Annotated[str, typer.Option(help="Why.", metavar="WHY")] = "",
    runs: Annotated[Path, typer.Option(help="The folder of runs that holds the ledger.", metavar="DIR")] = Path("runs"),
    as_json: Json = False,
) -> int:
    """Show an asset's authority, withdraw it, or restore it. `status` exits with 1 unless it is full."""
    from twinrig.evidence.ledger.entering import ledger_of
    from twinrig.evidence.ledger.store import Ledger
    from twinrig.evidence.standing import known_assets, restore, standing_of, withdraw
    from twinrig.files.document import suggest

    for flag, text in (("--by", by), ("--reason", reason)):
        if verb == Verb.STATUS and text:
            raise FileError(f"{flag}: goes only with withdraw or restore.")
        if verb != Verb.STATUS and not (text.strip() and text.isprintable()):
            raise FileError(f"{flag}: is needed, as one line of text. The ledger keeps who decided, and why.")
    with Ledger(ledger_of(runs)) as ledger:
        if not (known := known_assets(ledger)):
            raise FileError(f"{ledger.path}: holds no run under authority. Give the folder of such runs to --runs.")
        if asset is not None and asset not in known:
            raise FileError(f"{ledger.path}: knows no asset {asset}. {suggest(asset, known)}")
        assets = known if asset is None else [asset]
        if verb != Verb.STATUS and len(assets) > 1:
            raise FileError(f"{ledger.path}: has several assets. Name one: {', '.join(known)}.")
        if verb != Verb.WITHDRAW and (damage := ledger.damage()):
            raise FileError(f"{ledger.path}: is damaged, so a withdrawal may be missing: {damage[0]}")
        if verb == Verb.WITHDRAW:
            withdraw(ledger, assets[0], {"event": "person", "level": "withdrawn", "by": by, "reason": reason})
        elif verb == Verb.RESTORE:
            restore(ledger, assets[0], by, reason)
        standings = [standing_of(ledger, name) for name in assets]
    present(as_json, {"assets": standings}, "\n".join(map(_describe, standings)))
    return int(verb == Verb.STATUS and any(standing["level"] != "full" for standing in standings))


def _describe(standing: dict[str, Any]) -> str:
    lines = [f"{standing['asset_id']}: authority is {standing['level']}"]
    for found in standing["withdrawals"]:
        if "by" in found:
            cause = f"by {found['by']}: {found.get('reason')}"
        else:
            cause = f"for {found.get('event')}, in the run {found.get('run')} ({found.get('source')})"
        lines.append(
            f"  {found['time']}  {found.get('level')} {cause}"
            + (f"; entered in {found['ledger']}" if "ledger" in found else "")
        )
    return "\n".join(lines)
