"""The definition of a test: a digest of the scenario as written, and the overrides that a run applied to it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from twinrig.config.document import Document
from twinrig.config.yaml_tree import Scalar
from twinrig.sdk.fingerprint import digest_of
from twinrig.util.digests import file_digest
from twinrig.util.errors import KeyPath

_KEYS_NOT_IN_DIGEST = ("seed", "description")
# These overrides only select random draws, or the port of the same bench. They do not change what is tested.
_NEUTRAL_OVERRIDE = re.compile(r"\s*(seed|episode|description|links\.\w+\.(channel|alias)|labgrid(\.\w+)?)\s*=")


@dataclass(frozen=True)
class TestDefinition:
    """The record by which the release gate tells whether a run was of the test as it is defined."""

    sha256: str  # of the scenario with its bases and its matrix, before any value is set
    matrix: Mapping[str, Sequence[str]]  # the values that the test must be run with, by key
    case: Mapping[str, str]  # the matrix values of this run
    test_values: Sequence[str] = ()  # set by the test's own code, and so part of its definition
    overrides: Sequence[str] = ()  # the command-line assignments that change what is tested


def _normalised(node: object) -> object:
    if isinstance(node, dict):
        return {key: _normalised(node[key]) for key in sorted(node)}
    if isinstance(node, list):
        return [_normalised(item) for item in node]
    return node if node is None else " ".join(str(node).split())


def written_digest(document: Document) -> str:
    """Return a digest of the scenario's text that ignores comments, layout, key order, the seed and the description."""
    return digest_of(_normalised({key: node for key, node in document.tree.items() if key not in _KEYS_NOT_IN_DIGEST}))


def named_files_digest(document: Document) -> str:
    """Return a digest of the files that a loaded scenario names. The manifest is left out, since waivers change it."""

    def file_digests(node: object) -> Iterator[str]:
        if isinstance(node, Scalar):
            yield from map(file_digest, node.files)
        for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
            yield from file_digests(child) if key != "manifest" else ()

    return digest_of(sorted(file_digests(document.tree)))


def apply_overrides(document: Document, assignments: Sequence[str]) -> dict[str, KeyPath]:
    """Apply command-line assignments. Return those that change what is tested, and the key that each one sets."""
    changes = {}
    for assignment in assignments:
        before = _normalised(document.tree)
        path = document.override(assignment)
        if not _NEUTRAL_OVERRIDE.match(assignment) and _normalised(document.tree) != before:
            changes[assignment] = path
    return changes
