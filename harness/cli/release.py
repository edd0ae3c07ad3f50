"""The commands `gate`, `keygen`, `bundle` and `verify`."""

import contextlib
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from twinrig.cli.output import Json, environment_variable, present, print_message, status_line
from twinrig.release import GATE_FILE, REPORT_FILE
from twinrig.util.errors import FileError


def gate(
    manifest: Annotated[Path, typer.Argument(help="The release manifest.", metavar="MANIFEST")],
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
    """Decide on a release from the recorded evidence. Exits with 0 only if the requested release is approved."""
    from twinrig.release.gate.decision import decide
    from twinrig.release.gate.summary import summarise_gate

    try:
        with status_line() as update:
            result = decide(manifest, runs, progress=update, policy=policy)
    except BaseException:
        if out:
            _set_aside_decision(out, manifest)
        raise
    if not runs.exists():
        print_message(f"There is no folder {runs}, so there is no evidence. Give --runs.")
    text = summarise_gate(result, shlex.quote(str(runs)))
    if out:
        beside = [manifest.parent / given.path for given in result.inputs if given.root == "manifest"]
        if (out / GATE_FILE).resolve() in {path.resolve() for path in (manifest, *beside)}:
            raise FileError(f"--out {out}: its {GATE_FILE} is a file that this decision reads. Give another folder.")
        from twinrig.release.page import write_release_report

        result.write(out / GATE_FILE)
        text += f"\n\n{write_release_report(result, manifest, runs, out / REPORT_FILE)}"
    present(as_json, result.to_json(), text)
    return 0 if result.decision == "release" else 1


def _set_aside_decision(out: Path, manifest: Path) -> None:
    """Rename an earlier decision, which could be taken for this one. It is kept, as it may be the `previous` one."""
    for path in (out / GATE_FILE, out / REPORT_FILE):
        if path.is_file() and path.resolve() != manifest.resolve():
            renamed = path.replace(path.with_name(f"{path.name}.old"))
            print_message(f"{path} was from an earlier decision, and is now {renamed.name}.")


def keygen(
    private: Annotated[
        Path, typer.Argument(help="The private key to write. The public one ends in .pub.", metavar="FILE")
    ],
    as_json: Json = False,
) -> None:
    """Make an Ed25519 key pair for signing bundles. No file is overwritten."""
    from twinrig.release.bundle.signing import fingerprint, generate_keys

    if private.suffix == ".pub" or private.name in ("", ".."):
        raise FileError(f"{private}: cannot be the private key's name. Give one such as release.key.")
    public = private.with_suffix(".pub")
    key = fingerprint(generate_keys(private, public))
    text = f"wrote {private}, which must be kept secret\nwrote {public}, for reviewers: the key {key}"
    present(as_json, {"private": str(private), "public": str(public), "key": key}, text)


def bundle(
    manifest: Annotated[Path, typer.Argument(help="The release manifest.", metavar="MANIFEST")],
    key: Annotated[Path, typer.Option(help="The private key, from `twinrig keygen`.", metavar="FILE")],
    runs: Annotated[Path, typer.Option(help="The folder of runs and analyses.", metavar="DIR")] = Path("runs"),
    out: Annotated[Path, typer.Option(help="The archive to write.", metavar="FILE")] = Path("bundle.zip"),
    as_json: Json = False,
) -> None:
    """Write the gate's decision, its report and its evidence to a signed zip archive, whatever the decision is."""
    from twinrig.release.bundle.signing import read_private_key

    private_key = read_private_key(key)
    with status_line() as update:
        update("collecting, signing and verifying")
        from twinrig.release.bundle.create import write_bundle
        from twinrig.release.bundle.verify import describe_verification

        found = write_bundle(manifest, runs, private_key, out)
    present(as_json, found.to_json(), describe_verification(found))


def verify(
    archive: Annotated[Path, typer.Argument(help="The zip archive.", metavar="BUNDLE")],
    key: Annotated[Path, typer.Option(help="The signer's public key, from a source that you trust.", metavar="FILE")],
    as_json: Json = False,
) -> int:
    """Check a bundle's signature and hashes, and recompute its verdicts and its decision. Needs no network."""
    from twinrig.release.bundle.signing import read_public_key
    from twinrig.release.bundle.verify import describe_verification, verify_bundle

    with status_line() as update, _private_cache():
        update("verifying")
        found = verify_bundle(archive, read_public_key(key))
    present(as_json, found.to_json(), describe_verification(found))
    return 0 if found.intact else 1


@contextlib.contextmanager
def _private_cache() -> Iterator[None]:
    """Use a temporary cache for parsed units, so that `verify` leaves no files on a reviewer's computer."""
    with tempfile.TemporaryDirectory(prefix="twinrig-verify-") as folder, environment_variable("TWINRIG_CACHE", folder):
        yield
