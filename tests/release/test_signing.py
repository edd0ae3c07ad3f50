"""Reading and writing of key files."""

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from support.bundles import twinrig
from twinrig.release.bundle.signing import fingerprint, read_private_key, read_public_key
from twinrig.util.errors import FileError

KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
OTHER_KIND = ec.derive_private_key(7, ec.SECP256R1())


def private(key=KEY, form=PrivateFormat.PKCS8, passphrase=None):
    return key.private_bytes(Encoding.PEM, form, BestAvailableEncryption(passphrase) if passphrase else NoEncryption())


def public(key=KEY):
    return key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def test_keygen_writes_a_pair_of_which_only_the_owner_reads_the_private_half(tmp_path):
    made = twinrig("keygen", tmp_path / "release.key")
    assert (tmp_path / "release.key").stat().st_mode & 0o777 == 0o600
    key = read_public_key(tmp_path / "release.pub")
    assert key == read_private_key(tmp_path / "release.key").public_key() and fingerprint(key) in made.stdout


@pytest.mark.parametrize("name", ["release.key", "release.pub"])
def test_keygen_overwrites_nothing_and_leaves_no_half(tmp_path, name):
    (tmp_path / name).write_text("mine")
    refused = twinrig("keygen", tmp_path / "release.key")
    assert refused.exit_code == 2 and "never overwritten" in refused.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_keys_of_openssh_are_read(tmp_path):
    (tmp_path / "id").write_bytes(private(form=PrivateFormat.OpenSSH))
    (tmp_path / "id.pub").write_bytes(KEY.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b" lab")
    assert read_private_key(tmp_path / "id").public_key() == read_public_key(tmp_path / "id.pub") == KEY.public_key()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_key_that_went_through_mail_is_read(tmp_path, encoding):
    (tmp_path / "key.pub").write_bytes(public().decode().replace("\n", " \r\n\r\n   ").encode(encoding))
    assert read_public_key(tmp_path / "key.pub") == KEY.public_key()


@pytest.mark.parametrize(
    ("read", "content", "cause"),
    [
        (read_public_key, private(), "is a private key"),
        (read_public_key, public()[:60], "cut off"),
        (read_public_key, b"", "not a public key"),
        (read_public_key, public(OTHER_KIND), "not an Ed25519 key"),
        (read_private_key, public(), "is a public key"),
        (read_private_key, private()[:60], "cut off"),
        (read_private_key, private(OTHER_KIND), "not an Ed25519 key"),
        (read_private_key, private(passphrase=b"words"), "passphrase"),
    ],
    ids=range(8),
)
def test_a_wrong_key_file_is_refused_with_the_cause(tmp_path, read, content, cause):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(FileError, match=cause):
        read(tmp_path / "key")
