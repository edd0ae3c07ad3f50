"""Collects the gate's inputs, its decision and the report into one signed archive."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from twinrig.ledger.append import ledger_of
from twinrig.ledger.audit import head_of
from twinrig.ledger.store import Ledger
from twinrig.record.discovery import LEDGER_FILE
from twinrig.release import GATE_FILE, REPORT_FILE
from twinrig.release.bundle.archive import BundleInfo, is_safe_name, pack
from twinrig.release.bundle.recompute import files_named_by
from twinrig.release.bundle.signing import contains_private_key
from twinrig.release.bundle.verify import Verification, verify_bundle
from twinrig.release.gate.decision import decide
from twinrig.release.page import write_release_report
from twinrig.util.atomic import replacing_output
from twinrig.util.errors import FileError

_EVIDENCE_FOLDER = "evidence"


def write_bundle(manifest: Path, runs: Path, key: Ed25519PrivateKey, out: Path) -> Verification:
    """Write a bundle and verify it. If it is not intact, raise FileError and leave `out` unchanged."""
    if out.suffix.lower() != ".zip":
        raise FileError(f"--out {out}: a bundle is a zip archive. End the name with .zip.")
    if not runs.is_dir():
        raise FileError(f"--runs {runs}: is not a folder. Give the one that holds the runs.")
    manifest, runs = (Path(os.path.abspath(path)) for path in (manifest, runs))
    try:
        with tempfile.TemporaryDirectory(prefix="twinrig-bundle-") as temporary:
            info = _collect(manifest, runs, Path(temporary))
            with replacing_output(out) as draft:
                pack(Path(temporary), info, key, draft)
                result = verify_bundle(draft, key.public_key())
                if not result.intact:
                    advice = "Wait for runs to end, and restore changed files"
                    heading = f"{out}: was not written, because `verify` would refuse it. {advice}:"
                    raise FileError("\n  ".join([heading, *result.problems]))
    except OSError as error:
        raise FileError(f"{out}: cannot be written: {error.filename or out}: {error.strerror}.") from error
    result.bundle = str(out)
    return result


def _collect(manifest: Path, runs: Path, folder: Path) -> BundleInfo:
    """Run the gate, and write its inputs, its decision and the report to `folder`."""
    gate = decide(manifest, runs)
    for key, given in files_named_by(manifest).items():
        if os.path.isabs(given):
            raise FileError(f"{manifest}: {key} is {given}, which a reviewer will not have. Give a relative path.")
    roots = {"manifest": manifest.parent, "runs": runs}
    inputs = {manifest, *(Path(os.path.abspath(roots[read.root] / read.path)) for read in gate.inputs)}
    # The files keep their relative positions, so the paths in the manifest stay valid.
    root = Path(os.path.commonpath([manifest.parent, runs, *inputs]))

    def name_of(path: Path) -> str:
        if not is_safe_name(name := (_EVIDENCE_FOLDER / path.relative_to(root)).as_posix()):
            raise FileError(f"{str(path)!r}: has a name that a bundle cannot hold. Rename it.")
        return name

    for path in sorted(set(_files_in(inputs))):
        _copy(path, folder / name_of(path))
    copied_manifest, copied_runs = folder / name_of(manifest), folder / name_of(runs)
    copied_runs.mkdir(parents=True, exist_ok=True)
    with Ledger(ledger_of(copied_runs)) as ledger:
        head = head_of(ledger.entries())
    gate.write(folder / GATE_FILE)
    write_release_report(gate, copied_manifest, copied_runs, folder / REPORT_FILE)
    return BundleInfo(
        twinrig_version=version("twinrig"), manifest=name_of(manifest), runs=name_of(runs), ledger_head=head
    )


def _files_in(inputs: Iterable[Path]) -> Iterator[Path]:
    for given in inputs:
        if given.is_file():
            yield given
        for path in given.rglob("*"):
            if path.is_symlink() or not (path.is_dir() or path.is_file()):
                raise FileError(f"{path}: is a link or a device, and a bundle holds only regular files. Move it away.")
            if path.is_file():
                yield path


def _copy(path: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    if path.name == LEDGER_FILE:
        with Ledger(path) as ledger:
            ledger.copy_to(copy)
    else:
        shutil.copyfile(path, copy)
    if contains_private_key(copy):
        raise FileError(f"{path}: holds a private key, which must not be in a bundle. Move it out of the evidence.")
