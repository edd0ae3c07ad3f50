"""Unpacking a bundle reports every change since it was signed, and writes nothing outside its folder."""

import contextlib
import io
import itertools
import json
import shutil
import stat
import zipfile

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from support.bundles import members_of, write_archive
from twinrig.release.bundle import archive as archive_module
from twinrig.release.bundle.archive import LIST_FILE, SIGNATURE_FILE, BundleInfo, Refused, pack, unpack

KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
INFO = BundleInfo(twinrig_version="0", manifest="release.json", runs="runs", ledger_head=None)
FILES = {"release.json": b"{}", "runs/a/\N{GREEK SMALL LETTER MU} 1.txt": b"one", "runs/empty": b""}


@pytest.fixture
def path(tmp_path):
    for name, content in FILES.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(content)
    pack(tmp_path / "in", INFO, KEY, tmp_path / "bundle.zip")
    return tmp_path / "bundle.zip"


def problems(path, key=KEY):
    shutil.rmtree(path.parent / "out", ignore_errors=True)
    try:
        with path.open("rb") as file:
            unpack(file, key.public_key(), path.parent / "out" / "private")
    except Refused as refusal:
        return list(refusal.args)
    return []


def unpacked(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def signed_again(path, **changes):
    members = members_of(path)
    listing = json.dumps(json.loads(members[LIST_FILE]) | changes).encode()
    return members | {LIST_FILE: listing, SIGNATURE_FILE: KEY.sign(listing)}


def test_an_archive_that_another_tool_zipped_again_is_intact(path):
    assert problems(write_archive(path, members_of(path), ("runs/", b""), method=zipfile.ZIP_STORED)) == []
    assert unpacked(path.parent / "out" / "private") == FILES


def test_all_faults_are_named_at_once(path):
    members = members_of(path) | {"release.json": b"[]", "extra.py": b"", "other/": b""}
    del members["runs/empty"]
    assert problems(write_archive(path, members, ("release.json", b"[]"))) == [
        "release.json is duplicated",
        "extra.py was added",
        "other/ was added",
        "release.json was changed: its hash is not the signed one",
        "runs/empty was dropped",
    ]


def test_another_signer_is_distinguished_from_a_changed_list(path):
    assert "is not by the key given" in problems(path, Ed25519PrivateKey.generate())[0]
    members = members_of(path)
    members[LIST_FILE] += b" "
    assert "hashes.json or hashes.sig was changed" in problems(write_archive(path, members))[0]
    assert not (path.parent / "out").exists()


@pytest.mark.parametrize(
    "name", ["../up", "a/../../up", "a\\b", "C:up", "a//b", "./a", "a\nb", "a\u202eb", "a/" * 40 + "a"]
)
def test_an_unsafe_name_is_refused_even_if_it_is_signed(path, name):
    members = signed_again(path, members={name: {"sha256": "", "bytes": 1}})
    assert (
        problems(write_archive(path, members, (name, b"x")))[0] == f"{name} has a name that is not allowed in a bundle"
    )
    assert not (path.parent / "out").exists()


def test_an_absolute_name_is_refused_even_if_it_is_signed(path):
    name = str(path.parent / "absolute")
    assert problems(write_archive(path, signed_again(path, members={name: {"sha256": "", "bytes": 1}}), (name, b"x")))
    assert not (path.parent / "absolute").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"runs": "../runs"}, "not a safe relative path"),
        ({"format": 2}, "Upgrade"),
        ({"kind": "map"}, "not a bundle's hash list"),
    ],
)
def test_a_signed_list_that_is_not_ours_is_refused(path, changes, cause):
    assert cause in problems(write_archive(path, signed_again(path, **changes)))[0]


def test_a_link_is_refused_though_its_content_is_the_signed_one(path):
    members, link = members_of(path), zipfile.ZipInfo("release.json")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    content = members.pop("release.json")
    assert problems(write_archive(path, members, (link, content))) == [
        "release.json is a link or a device, not a regular file"
    ]


def test_names_that_differ_only_in_case_are_duplicates(path):
    assert "Release.json is duplicated" in problems(write_archive(path, members_of(path), ("Release.json", b"")))


def test_a_member_that_the_directory_leaves_out_is_found(path):
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("hidden", b"x")
        archive.filelist.pop()
    assert problems(path) == ["the archive has 37 bytes after runs/empty that belong to no member"]


def test_expansion_is_refused_before_anything_is_written(path):
    (found,) = problems(write_archive(path, members_of(path), ("zeros", bytes(40 * 2**20))))
    assert "would expand to 40 MB" in found and "zeros" in found and not (path.parent / "out").exists()


def test_our_own_archive_of_zeros_is_within_the_limit(path):
    (path.parent / "in" / "zeros").write_bytes(bytes(40 * 2**20))
    pack(path.parent / "in", INFO, KEY, path)
    assert problems(path) == []


def test_a_member_gives_no_more_than_the_size_that_it_declares(path):
    members = members_of(path)
    del members["release.json"]
    with zipfile.ZipFile(write_archive(path, members), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("release.json", bytes(2**20))
        archive.getinfo("release.json").file_size = 2
    assert problems(path)[0].startswith("release.json was changed")
    assert (path.parent / "out" / "private" / "release.json").stat().st_size <= 2


def test_too_many_members_are_refused(path, monkeypatch):
    monkeypatch.setattr(archive_module, "MAX_MEMBERS", 4)
    assert problems(path) == ["it has 5 members, but a bundle may have only 4"]


@pytest.mark.slow
def test_no_flipped_or_cut_byte_crashes_or_gives_other_content(path):
    whole, folder, refused = path.read_bytes(), path.parent / "out", 0
    flipped = (whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :] for at in range(len(whole)) for bit in (1, 128))
    for content in itertools.chain(flipped, (whole[:at] for at in range(len(whole)))):
        shutil.rmtree(folder, ignore_errors=True)
        refused += 1
        with contextlib.suppress(Refused):
            unpack(io.BytesIO(content), KEY.public_key(), folder)
            refused -= 1
            assert unpacked(folder) == FILES  # the byte was a date, or the like
    assert refused > 2 * len(whole)
