"""`keygen`, `bundle` and `verify`."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from twinrig.cli.environment import environment_variable
from twinrig.cli.output import Json, present, status_line
from twinrig.files.errors import FileError


def keygen(
    private: Annotated[
        Path, typer.Argument(help="The private key to write. The public one ends in .pub.", metavar="FILE")
    ],
    as_json: Json = False,
) -> None:
    """Make an Ed25519 key pair for signing bundles. No file is overwritten."""
    from twinrig.evidence.signing import fingerprint, generate_keys

    if private.suffix == ".pub" or private.name in ("", ".."):
        raise FileError(f"{private}: cannot be the private key's name. Give one such as release.key.")
    public = private.with_suffix(".pub")
    key = fingerprint(generate_keys(private, public))
    text = f"wrote {private}, to be kept secret\nwrote {public}, for reviewers: the key {key}"
    present(as_json, {"private": str(private), "public": str(public), "key": key}, text)


def bundle(
    manifest: Annotated[Path, typer.Argument(help="The release manifest.", metavar="MANIFEST")],
    key: Annotated[Path, typer.Option(help="The private key, from `twinrig keygen`.", metavar="FILE")],
    runs: Annotated[Path, typer.Option(help="The folder of runs and analyses.", metavar="DIR")] = Path("runs"),
    out: Annotated[Path, typer.Option(help="The archive to write.", metavar="FILE")] = Path("bundle.zip"),
    as_json: Json = False,
) -> None:
    """Sign the gate's answer, its report and all its evidence, as one zip archive, whatever the answer is."""
    from twinrig.evidence.signing import read_private_key

    private_key = read_private_key(key)
    with status_line() as update:
        update("gathering, signing and verifying")
        from twinrig.evidence.bundle import write_bundle
        from twinrig.evidence.bundle_verify import describe_verification

        found = write_bundle(manifest, runs, private_key, out)
    present(as_json, found, describe_verification(found))


def verify(
    archive: Annotated[Path, typer.Argument(help="The zip archive.", metavar="BUNDLE")],
    key: Annotated[Path, typer.Option(help="The signer's public key, from a source that you trust.", metavar="FILE")],
    as_json: Json = False,
) -> int:
    """Check a bundle's signature and hashes, and recompute its verdicts and its decision. Needs no network."""
    from twinrig.evidence.bundle_verify import describe_verification, verify_bundle
    from twinrig.evidence.signing import read_public_key

    with status_line() as update, _private_cache():
        update("verifying")
        found = verify_bundle(archive, read_public_key(key))
    present(as_json, found, describe_verification(found))
    return 0 if found["intact"] else 1


@contextlib.contextmanager
def _private_cache() -> Iterator[None]:
    """Reading units fills a cache, and `verify` leaves nothing on a reviewer's computer."""
    with tempfile.TemporaryDirectory(prefix="twinrig-verify-") as folder, environment_variable("TWINRIG_CACHE", folder):
        yield
