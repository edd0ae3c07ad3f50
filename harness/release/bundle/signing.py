"""Reads and writes Ed25519 key files, in OpenSSL's PEM format or (for reading) OpenSSH's format."""

import hashlib
import mmap
import os
import re
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from twinrig.util.atomic import writing
from twinrig.util.errors import FileError
from twinrig.util.text import read_text

_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----")
_ADVICE = "`twinrig keygen` makes a pair."


def generate_keys(private_path: Path, public_path: Path) -> Ed25519PublicKey:
    """Generate a key pair. Write both files or neither, and overwrite nothing. Raises FileError."""
    key = Ed25519PrivateKey.generate()
    _write_new(private_path, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), 0o600)
    try:
        _write_new(public_path, key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo), 0o644)
    except FileError:
        private_path.unlink()
        raise
    return key.public_key()


def read_private_key(path: Path) -> Ed25519PrivateKey:
    text = _key_text(path)
    if b"PUBLIC KEY" in text or text.startswith(b"ssh-"):
        raise FileError(f"{path}: is a public key, and signing needs the private one.")
    load = serialization.load_ssh_private_key if b"OPENSSH" in text else serialization.load_pem_private_key
    try:
        key = load(text, None)
    except TypeError:
        raise FileError(f"{path}: has a passphrase, which twinrig does not support. Give a key without one.") from None
    except (ValueError, UnsupportedAlgorithm):
        raise FileError(f"{path}: is not a private key in PEM, or is cut off. {_ADVICE}") from None
    if not isinstance(key, Ed25519PrivateKey):
        raise FileError(f"{path}: is not an Ed25519 key. {_ADVICE}")
    return key


def read_public_key(path: Path) -> Ed25519PublicKey:
    text = _key_text(path)
    if _PRIVATE_KEY.search(text):
        raise FileError(f"{path}: is a private key, which only the signer should have. Give the public one.")
    load = serialization.load_pem_public_key if b"-----BEGIN" in text else serialization.load_ssh_public_key
    try:
        key = load(text)
    except (ValueError, UnsupportedAlgorithm):
        raise FileError(f"{path}: is not a public key, or is cut off. Ask the signer for the .pub file.") from None
    if not isinstance(key, Ed25519PublicKey):
        raise FileError(f"{path}: is not an Ed25519 key. Ask the signer for the .pub file.")
    return key


def fingerprint(key: Ed25519PublicKey) -> str:
    """Return a hash of the key that is short enough for a person to compare."""
    return hashlib.sha256(key.public_bytes(Encoding.Raw, PublicFormat.Raw)).hexdigest()[:32]


def contains_private_key(path: Path) -> bool:
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return bool(_PRIVATE_KEY.search(content))


def _key_text(path: Path) -> bytes:
    """Read a key file without the indentation and empty lines that email often adds."""
    lines = (line.strip() for line in read_text(path).splitlines())
    return "".join(f"{line}\n" for line in lines if line).encode()


def _write_new(path: Path, content: bytes, mode: int) -> None:
    if os.path.lexists(path):
        raise FileError(f"{path}: already exists, and a key is never overwritten. Give another name.")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
