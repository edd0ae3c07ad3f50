"""Imports a user's Python file."""

import ast
import contextlib
import hashlib
import linecache
import sys
import traceback
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType

from twinrig.files.errors import Problem
from twinrig.files.text import decode_saved, read_bytes

MAX_SOURCE_BYTES = 64 * 2**20
NEIGHBOURS = "__twinrig_neighbours__"  # of an imported file: the files beside it that it imported


def parse_source(path: Path) -> ast.Module:
    """As Python reads it, or else as an editor may have saved it. Raises SyntaxError and FileError."""
    raw, name = read_bytes(path, MAX_SOURCE_BYTES), str(path)
    linecache.cache.pop(name, None)
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse(decode_source(raw), name)
    text = decode_saved(raw)
    # `inspect` could not read such a file either. An entry without a date is never checked against the disk.
    linecache.cache[name] = (len(text), None, [f"{line}\n" for line in text.split("\n")], name)
    return ast.parse(text, name)


def import_file(path: Path) -> ModuleType:
    """Run a user's file afresh, with its neighbours importable. They are forgotten afterwards, so that two folders
    may each have a `helpers.py`, and an edited one is read again."""
    module = ModuleType("twinrig_user_" + hashlib.sha256(bytes(path)).hexdigest()[:12])
    module.__file__ = str(path)
    neighbours: list[Path] = vars(module).setdefault(NEIGHBOURS, [])
    sys.modules[module.__name__] = module
    before, wrote_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(path.parent))
    sys.dont_write_bytecode = True  # a cached file's date is too coarse to notice a quick edit
    try:
        exec(compile(parse_source(path), str(path), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}:{frames[-1].lineno}: " if frames else ""
        raise Problem(f"cannot be imported: {place}{type(error).__name__}: {error}", "kind") from error
    finally:
        sys.path.remove(str(path.parent))
        sys.dont_write_bytecode = wrote_bytecode
        for name in set(sys.modules) - before:
            stem = path.parent / name.partition(".")[0]
            origin = Path(getattr(sys.modules[name], "__file__", None) or "/")
            if origin == stem.with_suffix(".py") or (stem in origin.parents and not name.startswith("twinrig")):
                del sys.modules[name]
                neighbours.append(origin)
    return module
