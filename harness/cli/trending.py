"""`trends`."""

from pathlib import Path
from typing import Annotated

import typer

from twinrig.cli.output import Json, present, status_line
from twinrig.files.errors import FileError


def trends(
    runs: Annotated[Path, typer.Option(help="The folder of runs.", metavar="DIR")] = Path("runs"),
    rig: Annotated[str | None, typer.Option(help="Only the rig of this name.", metavar="NAME")] = None,
    test: Annotated[
        str | None, typer.Option(help="Only these tests, with all their figures.", metavar="PATTERN")
    ] = None,
    since: Annotated[
        str | None, typer.Option(help="Only from this date or night on, or so long ago: 30d, 8w.", metavar="WHEN")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write a page with charts.", metavar="PAGE.html")] = None,
    as_json: Json = False,
) -> int:
    """Follow margins, measurements, timing and flakiness over nights. Exits with 1 if something is flagged."""
    from twinrig.evidence.trends.document import trends_of
    from twinrig.evidence.trends.selection import parse_since
    from twinrig.evidence.trends.summary import summarise_trends

    if out and out.suffix.lower() not in (".html", ".htm"):
        raise FileError(f"--out {out}: is for a page, so its name must end in .html. For data, give --json.")
    earliest = None if since is None else parse_since(since)
    with status_line() as update:
        update(f"reading {runs}")
        document = trends_of(runs, rig, test, earliest)
        text = summarise_trends(document, in_full=test is not None)
        if out:
            from twinrig.evidence.pages.trends import write_trends

            update(f"writing {out}")
            document["report"] = str(write_trends(document, out.absolute()))
            text += f"\n\nReport: {document['report']}"
    present(as_json, document, text)
    return int(bool(document["flags"]))
