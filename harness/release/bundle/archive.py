"""Packs and unpacks a bundle's zip archive, which holds its files, a list of their hashes and that list's signature."""

import hashlib
import json
import stat
import struct
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated, BinaryIO

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import AfterValidator, ValidationError

from twinrig.release.bundle.signing import fingerprint
from twinrig.util.archives import MAX_MEMBERS, allowed_expansion_bytes
from twinrig.util.documents import FORMAT, sha256_of
from twinrig.util.stored import Stored, StoredDocument, stored_as

LIST_FILE, SIGNATURE_FILE = "hashes.json", "hashes.sig"
MAX_LIST_BYTES = 32 * 2**20
MAX_NAME_BYTES, MAX_NAME_LEVELS = 1024, 32
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra fields
_UNREADABLE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, RuntimeError, OverflowError, OSError)


class Refused(Exception):
    """A bundle failed verification. Each argument describes one problem."""


def is_safe_name(name: str) -> bool:
    """Whether a member's name is printable, and stays inside the folder into which it is unpacked."""
    parts = name.split("/")
    return (
        name.isprintable()
        and "\\" not in name
        and name[1:2] != ":"
        and len(name.encode()) <= MAX_NAME_BYTES
        and len(parts) <= MAX_NAME_LEVELS
        and not {"", ".", ".."} & set(parts)
    )


def _check_name(name: str) -> str:
    if not is_safe_name(name):
        raise ValueError(f"{name} is not a safe relative path")
    return name


_Name = Annotated[str, AfterValidator(_check_name)]


class Member(Stored):
    sha256: str
    size_bytes: int = stored_as("bytes")


class BundleInfo(Stored):
    """The version that made a bundle, and where the evidence is inside it."""

    twinrig_version: str = stored_as("twinrig")
    manifest: _Name
    runs: _Name
    ledger_head: str | None


class HashList(BundleInfo, StoredDocument):
    """The model of `hashes.json`, which is the file that is signed."""

    KIND = "bundle"

    signer: str  # the fingerprint of the key
    members: dict[_Name, Member]


def pack(folder: Path, info: BundleInfo, key: Ed25519PrivateKey, out: Path) -> None:
    """Write all the files in a folder to a signed archive."""
    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    members = {name: Member(sha256=sha256_of(path), size_bytes=path.stat().st_size) for name, path in files.items()}
    hashes = HashList.create(**info.to_json(), signer=fingerprint(key.public_key()), members=members)
    signed = (json.dumps(hashes.to_json(), indent=1) + "\n").encode()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        archive.writestr(LIST_FILE, signed)
        archive.writestr(SIGNATURE_FILE, key.sign(signed))
        for name, path in files.items():
            archive.write(path, name)


def unpack(file: BinaryIO, key: Ed25519PublicKey, folder: Path) -> HashList:
    """Extract the files in the signed list, and no others. Raises Refused unless the archive is as it was signed."""
    try:
        archive = zipfile.ZipFile(file)
    except _UNREADABLE as error:
        raise Refused(f"it is not a zip archive, or is cut off: {error}") from None
    with archive:
        _check_limits(archive, file.seek(0, 2))
        problems = [*_invalid_members(archive), *_hidden_bytes(archive, file)]
        try:
            hashes = _read_hash_list(archive, key)
        except Refused as refusal:
            raise Refused(*problems, *refusal.args) from None
        problems += _unpack_members(archive, hashes, folder)
    if problems:
        raise Refused(*problems)
    return hashes


def _check_limits(archive: zipfile.ZipFile, archive_bytes: int) -> None:
    members = archive.infolist()
    if len(members) > MAX_MEMBERS:
        raise Refused(f"it has {len(members)} members, but a bundle may have only {MAX_MEMBERS}")
    # zipfile never extracts more than a member's declared size.
    expanded = sum(member.file_size for member in members)
    allowed = allowed_expansion_bytes(archive_bytes)
    if expanded > allowed:
        largest = max(members, key=lambda member: member.file_size)
        raise Refused(
            f"it would expand to {expanded // 2**20} MB, and an archive of its size may hold {allowed // 2**20} MB; "
            f"its largest member is {largest.filename}"
        )


def _member_problem(member: zipfile.ZipInfo) -> str | None:
    if not is_safe_name(member.orig_filename.removesuffix("/")):
        return "has a name that is not allowed in a bundle"
    if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFDIR if member.is_dir() else stat.S_IFREG):
        return "is a link or a device, not a regular file"
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "is encrypted, or is compressed by a method other than deflate"
    return None


def _invalid_members(archive: zipfile.ZipFile) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for member in archive.infolist():
        if problem := _member_problem(member):
            yield f"{member.orig_filename} {problem}"
        # Some file systems would unpack these to one file.
        seen[folded := unicodedata.normalize("NFC", member.filename).casefold()] += 1
        if seen[folded] == 2:
            yield f"{member.filename} is duplicated"


def _hidden_bytes(archive: zipfile.ZipFile, file: BinaryIO) -> Iterator[str]:
    """Report bytes outside the listed members, where a tool that reads sequentially could find another member."""
    end, place = 0, "at its start"
    for member in [*sorted(archive.infolist(), key=lambda member: member.header_offset), None]:
        start = member.header_offset if member else archive.start_dir
        if start - end >= _LOCAL_HEADER.size:  # a smaller gap is a data descriptor
            yield f"the archive has {start - end} bytes {place} that belong to no member"
        if member:
            try:
                file.seek(start)
                lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            except _UNREADABLE:
                yield f"{member.filename} lies outside the archive"
                return
            end, place = start + _LOCAL_HEADER.size + sum(lengths) + member.compress_size, f"after {member.filename}"


def _read_small(archive: zipfile.ZipFile, name: str) -> bytes:
    if name not in archive.namelist():
        raise Refused(f"{name} was dropped, or this is not a bundle")
    member = archive.getinfo(name)
    if _member_problem(member) or member.file_size > MAX_LIST_BYTES:
        raise Refused(f"{name} was changed: it is too large, or is not a regular file")
    try:
        with archive.open(member) as source:
            return source.read(member.file_size + 1)
    except _UNREADABLE as error:
        raise Refused(f"{name} was changed: it cannot be read: {error}") from None


def _read_hash_list(archive: zipfile.ZipFile, key: Ed25519PublicKey) -> HashList:
    signed, signature = _read_small(archive, LIST_FILE), _read_small(archive, SIGNATURE_FILE)
    try:
        content = dict(json.loads(signed))
    except (ValueError, TypeError, RecursionError):
        content = {}
    try:
        key.verify(signature, signed)
    except InvalidSignature:
        if (signer := content.get("signer")) not in (None, fingerprint(key)):
            raise Refused(
                f"the signature is not by the key given, {fingerprint(key)}: {LIST_FILE} names the key {signer!s:.32}"
            ) from None
        raise Refused(f"the signature does not match: {LIST_FILE} or {SIGNATURE_FILE} was changed") from None
    if content.get("kind") != HashList.KIND:
        raise Refused(f"{LIST_FILE} is signed, but is not a bundle's hash list")
    if (found := content.get("format")) != FORMAT:
        raise Refused(f"{LIST_FILE} is in format {found}, and this twinrig reads {FORMAT}. Upgrade twinrig")
    try:
        return HashList.model_validate(content)
    except ValidationError as error:
        raise Refused(*(f"{LIST_FILE}: {e['loc'][0]}: {e['msg']}" for e in error.errors())) from None


def _unpack_members(archive: zipfile.ZipFile, hashes: HashList, folder: Path) -> Iterator[str]:
    found = {member.filename: member for member in archive.infolist()}
    # Zip tools add an empty entry for each folder.
    folders = {f"{parent}/" for name in hashes.members for parent in PurePosixPath(name).parents}
    for name in sorted(found.keys() - hashes.members.keys() - {LIST_FILE, SIGNATURE_FILE}):
        if name not in folders or found[name].file_size:
            yield f"{name} was added"
    for name, listed in hashes.members.items():
        if name not in found:
            yield f"{name} was dropped"
        elif found[name].file_size != listed.size_bytes:
            yield f"{name} was changed: it has {found[name].file_size} bytes, and {listed.size_bytes} were signed"
        elif not _member_problem(found[name]):
            try:
                if _extract(archive, found[name], folder / name) != listed.sha256:
                    yield f"{name} was changed: its hash is not the signed one"
            except OSError as error:
                yield f"{name} could not be unpacked in the temporary folder: {error.strerror}"
            except _UNREADABLE as error:
                yield f"{name} was changed: it cannot be read: {error}"


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> str:
    digest = hashlib.sha256()
    path.parent.mkdir(parents=True, exist_ok=True)
    with archive.open(member) as source, path.open("xb") as target:
        while chunk := source.read(2**20):
            digest.update(chunk)
            target.write(chunk)
    return digest.hexdigest()
