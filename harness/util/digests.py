"""Digests of a user's files. That of Python source ignores comments, layout and the version of Python."""

import ast
import contextlib
import hashlib
import linecache
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path

from twinrig.util.documents import sha256_of
from twinrig.util.text import decode_saved, read_bytes

MAX_SOURCE_BYTES = 64 * 2**20
_NOT_BEHAVIOUR = ("ctx", "kind", "type_comment", "type_ignores")  # fields of a syntax tree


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


def _has_no_effect(node: object, parent: ast.AST) -> bool:
    """Docstrings, and the empty pieces that some versions of Python put into an f-string."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
    return isinstance(parent, ast.JoinedStr) and isinstance(node, ast.Constant) and node.value == ""


def _tokens(tree: ast.AST) -> Iterator[str]:
    """Empty fields are left out, because each version of Python adds some."""
    for node in _walk(tree):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if isinstance(node, ast.Constant) and name == "value":
                yield ascii(value) if not isinstance(value, int) else hex(value) + type(value).__name__
            elif isinstance(value, list):
                kept = [item for item in value if not _has_no_effect(item, node)]
                if kept and name not in _NOT_BEHAVIOUR:
                    yield f"{name}={[isinstance(item, ast.AST) or item for item in kept]!a}"
            elif value is not None and name not in _NOT_BEHAVIOUR:
                yield f"{name}={isinstance(value, ast.AST) or value!a}"


def _walk(tree: ast.AST) -> Iterator[ast.AST]:
    nodes = [tree]
    for node in nodes:
        yield node
        children = ast.iter_child_nodes(node)
        nodes += (c for c in children if not (_has_no_effect(c, node) or isinstance(c, ast.expr_context)))


def source_digest(tree: ast.AST) -> str:
    return hashlib.sha256("\n".join(_tokens(tree)).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """Return the SHA-256 of the file: of its syntax tree if it is Python source, and otherwise of its bytes."""
    if path.suffix == ".py":
        with contextlib.suppress(SyntaxError):
            return source_digest(parse_source(path))
    return sha256_of(path)
