"""A YAML file as a tree that remembers where each key was written.

Every scalar stays text until a schema says what it is. So `1e-4`, `no`, `010` and `1:30` are never guessed at.
"""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from twinrig.config.messages import dotted, suggest, word_mistake
from twinrig.config.yaml_tree import MAX_NESTING, Scalar, TreeReader, dump_tree
from twinrig.util.errors import ConfigError, FileError, KeyPath
from twinrig.util.text import read_text

__all__ = ["MAX_FILE_BYTES", "Document", "dotted", "suggest"]
MAX_FILE_BYTES = 2**20
MAX_COPIED_BYTES = 20 * 2**20
_MAX_MISTAKES_SHOWN = 50
Model = TypeVar("Model", bound=BaseModel)


@dataclass
class Document:
    path: Path
    tree: Any = None
    places: dict[KeyPath, str] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Document":
        document = cls.parse(path, read_text(path, MAX_FILE_BYTES))
        if not isinstance(document.tree, dict):
            raise FileError(f"{path}:1: holds no keys. It should start with `version: 1`.")
        return document

    @classmethod
    def parse(cls, path: Path, text: str) -> "Document":
        reader = TreeReader(path.parent.absolute(), str(path), numbered=True)
        return cls(path, reader.read(text), reader.places)

    def copy(self) -> "Document":
        return Document(self.path, copy.deepcopy(self.tree), dict(self.places), list(self.overrides))

    def to_yaml(self, name_file: Callable[[Scalar], str] = lambda value: str(value.files[0])) -> str:
        """With absolute paths by default, so that it can be put in any folder."""

        def plain(node: Any) -> Any:
            if isinstance(node, dict):
                return {str(key): plain(value) for key, value in node.items()}
            if isinstance(node, list):
                return [plain(item) for item in node]
            if isinstance(node, Scalar):
                return str(node).replace(node.path_text, name_file(node), 1) if node.path_text else str(node)
            return node

        return dump_tree(plain(self.tree))

    def packed(self, name: str) -> dict[str, bytes]:
        """As `name.yaml`, with copies of the files that it names. A file too large to copy is named by its path."""
        contents: dict[str, bytes] = {}
        folders: dict[Path, str] = {}

        def copy(path: Path, root: Path) -> str:
            root = root if path.is_relative_to(root) else path.parent
            copied = f"{folders.setdefault(root, f'{name}-files/{len(folders)}')}/{path.relative_to(root)}"
            contents[copied] = path.read_bytes()
            return copied

        def name_copy(value: Scalar) -> str:
            main, small = value.files[0], [path for path in value.files if path.stat().st_size <= MAX_COPIED_BYTES]
            copies = [copy(path, main.parent) for path in small]
            return copies[0] if len(small) == len(value.files) else str(main)

        return {f"{name}.yaml": self.to_yaml(name_copy).encode(), **contents}

    def at(self, path: KeyPath) -> Any:
        node = self.tree
        for part in path:
            node = node[part]
        return node

    def override(self, assignment: str, place: str | None = None) -> KeyPath:
        """Apply one `--set KEY=VALUE`. An item of a list is named by its index, or by its name."""
        key, equals, value = assignment.partition("=")
        place = place or f"--set {assignment}"
        if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+|\[[^\]]+\])*", key.strip()):
            raise FileError(f"{place}: write KEY=VALUE, such as world.friction=0.5 or 'faults[1].age=1 s'.")
        parts = [word or index for word, index in re.findall(r"([\w-]+)|\[([^\]]+)\]", key)]
        if len(parts) > MAX_NESTING:
            raise FileError(f"{place}: nests over {MAX_NESTING} deep. Simplify it.")
        node, path = self.tree, KeyPath()
        for depth, part in enumerate(parts):
            if not isinstance(node, dict | list):
                raise FileError(f"{place}: {dotted(path)} is a single value, and has no {part}.")
            step: Any = _index_in(node, part, f"{place}: {dotted(path)}") if isinstance(node, list) else part
            path = (*path, step)
            if depth == len(parts) - 1:
                reader = TreeReader(self.path.parent.absolute(), place, numbered=False)
                node[step] = reader.read(value.strip(), path)
                self.places = {known: line for known, line in self.places.items() if known[: len(path)] != path}
                self.places |= reader.places
            elif isinstance(node, dict) and node.get(step) is None:
                node[step], self.places[path] = {}, place
            node = node[step]
        self.places[path] = place
        self.overrides.append(assignment)
        return path

    def place_of(self, path: KeyPath) -> str:
        nearest = next((path[:size] for size in range(len(path), 0, -1) if path[:size] in self.places), None)
        return self.places[nearest] if nearest else f"{self.path}:1"

    def error(self, path: KeyPath, message: str) -> FileError:
        place = self.place_of(path)
        return FileError(f"{place}: {dotted(path)} {message}" if path else f"{place}: {message}")

    @contextmanager
    def locating(self, *path: str | int) -> Iterator[None]:
        """Gives a file and line to any problem raised within."""
        try:
            yield
        except ConfigError as problem:
            raise self.error((*path, *problem.where), str(problem)) from problem

    def validate(self, model: type[Model], path: KeyPath = (), given: Any = None) -> Model:
        try:
            tree = self.at(path) if given is None else given
            return model.model_validate(tree)
        except ValidationError as failure:
            details = sorted(failure.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
            mistakes = (word_mistake(model, detail) for detail in details[:_MAX_MISTAKES_SHOWN])
            lines = [str(self.error((*path, *where), words)) for where, words in mistakes]
            if len(details) > _MAX_MISTAKES_SHOWN:
                lines.append(f"{self.path}: has {len(details) - _MAX_MISTAKES_SHOWN} more mistakes.")
            raise FileError("\n".join(dict.fromkeys(lines))) from None


def _index_in(items: list[Any], part: str, place: str) -> int:
    names = [item.get("name", item.get("kind")) if isinstance(item, dict) else None for item in items]
    if part.isdecimal() and int(part) < len(items):
        return int(part)
    if part in names:
        return names.index(part)
    raise FileError(f"{place} has {len(items)} items, counted from 0, and none is {part}.")
