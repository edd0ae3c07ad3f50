"""Reading and writing of stored JSON documents. Each document states its kind and its format version."""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from twinrig.util.atomic import replacing, writing
from twinrig.util.errors import FileError
from twinrig.util.text import read_text

FORMAT = 1
MAX_BYTES = 64 * 2**20  # a document may come in a bundle, and parsed JSON takes many times its size in memory


def plain(value: Any) -> Any:
    """Convert a value to data that strict JSON can hold. NaN and infinity become None."""
    if hasattr(value, "tolist"):  # numpy is not imported here, so that `twinrig --help` starts quickly
        value = value.tolist()
    if hasattr(value, "to_json"):
        return value.to_json()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def stamped(kind: str, content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content as a document, with its format version, kind and creation time."""
    header = {"format": FORMAT, "kind": kind, "created": datetime.now(UTC).isoformat(timespec="seconds")}
    return dict(plain({**header, **content}))


def file_stem(name: str) -> str:
    """Turn a name that a user chose into a safe file name."""
    return re.sub(r"[^\w.-]+", "-", name).strip("-.")


def write_file(path: Path, content: str | bytes) -> Path:
    """Write a file atomically, and return its path. Raises FileError."""
    raw = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    with writing(path):
        if path.exists() and not path.is_file():  # such as /dev/null, which must not be replaced
            path.write_bytes(raw)
            return path
        with replacing(Path(os.path.realpath(path))) as draft:  # a symbolic link is followed, not replaced
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(raw)
    return path


def write_stored(path: Path, document: Mapping[str, Any]) -> Path:
    """Write a document with one line for each top-level key, since some keys hold thousands of numbers."""
    lines = [f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in document.items()]
    return write_file(path, "{\n" + ",\n".join(lines) + "\n}\n")


def read_stored(path: Path, kind: str) -> dict[str, Any]:
    """Read a document. Raises FileError unless it is of the given kind, in a format that this release reads."""
    try:
        content = json.loads(read_text(path, MAX_BYTES))
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", 1)
        raise FileError(f"{path}:{line}: is not a {kind} that twinrig wrote, or is cut off. Make it again.") from None
    found = content.get("kind") if isinstance(content, dict) else None
    if found != kind or "format" not in content:
        raise FileError(f"{path}: is {f'a {found}' if found else 'some other JSON'}, and a {kind} is needed here.")
    if content["format"] != FORMAT:
        raise FileError(
            f"{path}: is in format {content['format']!r}, and this twinrig reads {FORMAT}. Upgrade twinrig."
        )
    return dict(content)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
