"""`gate`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from twinrig.cli.output import Json, present, say, status_line
from twinrig.evidence.gate.outputs import GATE_FILE, REPORT_FILE
from twinrig.files.errors import FileError


def gate(
    manifest: Annotated[Path, typer.Argument(help="The release that is asked for.", metavar="MANIFEST")],
    runs: Annotated[
        Path, typer.Option(help="Searched at any depth for runs, analyses and the ledger.", metavar="DIR")
    ] = Path("runs"),
    out: Annotated[Path | None, typer.Option(help=f"Write {GATE_FILE} and {REPORT_FILE} here.", metavar="DIR")] = None,
    policy: Annotated[
        Path | None,
        typer.Option(help="The policy file that is about to ship. It must be the tested one.", metavar="FILE"),
    ] = None,
    as_json: Json = False,
) -> int:
    """Decide on a release from the records. Exits with 0 only for the release that was asked for."""
    from twinrig.evidence.gate.decision import decide
    from twinrig.evidence.gate.summary import summarise_gate
    from twinrig.files.stored import write_stored

    with status_line() as update:
        answer = decide(manifest, runs, progress=update, policy=policy)
    if not runs.exists():
        say(f"There is no folder {runs}, and so no evidence. Give --runs.")
    text = summarise_gate(answer, shlex.quote(str(runs)))
    if out:
        beside = [manifest.parent / given["path"] for given in answer["inputs"] if given["root"] == "manifest"]
        if (out / GATE_FILE).resolve() in {path.resolve() for path in (manifest, *beside)}:
            raise FileError(f"--out {out}: its {GATE_FILE} is a file that this decision reads. Give another folder.")
        from twinrig.evidence.pages.release import write_release_report

        write_stored(out / GATE_FILE, answer)
        text += f"\n\n{write_release_report(answer, manifest, runs, out / REPORT_FILE)}"
    present(as_json, answer, text)
    return 0 if answer["decision"] == "release" else 1
