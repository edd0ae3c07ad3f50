"""A YAML file as a tree, with the file and line of each key for error messages.

Every scalar stays a string until a schema gives it a type, so the meaning of `1e-4`, `no`, `010` or `1:30` is never
guessed.
"""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from twinrig.config.messages import describe_validation_errors, dotted, suggest
from twinrig.config.yaml_tree import Scalar, TreeReader, dump_tree
from twinrig.util.errors import ConfigError, FileError, KeyPath
from twinrig.util.text import read_text

__all__ = ["MAX_FILE_BYTES", "Document", "dotted", "suggest"]
MAX_FILE_BYTES = 2**20  # the YAML parser takes seconds for each MB
MAX_COPIED_BYTES = 20 * 2**20  # larger files are referred to by their path, not copied into a run folder
_MAX_ERRORS_SHOWN = 50
Model = TypeVar("Model", bound=BaseModel)


@dataclass
class Document:
    """A parsed file. `places` has the location of each key, and `overrides` the `--set` options applied."""

    path: Path
    tree: Any = None
    places: dict[KeyPath, str] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)
    blanks: list[KeyPath] = field(default_factory=list)  # the keys that were written without a value

    @classmethod
    def read(cls, path: Path) -> "Document":
        """Read a YAML file whose top level is a mapping. Raises FileError."""
        document = cls.parse(path, read_text(path, MAX_FILE_BYTES))
        if not isinstance(document.tree, dict):
            raise FileError(f"{path}:1: has no keys. It should start with `version: 1`.")
        return document

    @classmethod
    def parse(cls, path: Path, text: str, is_json: bool = False) -> "Document":
        reader = TreeReader(path.parent.absolute(), str(path), numbered=True, is_json=is_json)
        return cls(path, reader.read(text), reader.places, blanks=reader.blanks)

    def copy(self) -> "Document":
        return Document(self.path, copy.deepcopy(self.tree), dict(self.places), list(self.overrides), list(self.blanks))

    def to_yaml(self, name_file: Callable[[Scalar], str] = lambda value: str(value.files[0])) -> str:
        """Return the tree as YAML. By default its paths are made absolute, so that it can be saved in any folder."""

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
        """Return the contents of `name.yaml` and of copies of the files that it names, by relative path."""
        contents: dict[str, bytes] = {}
        folders: dict[Path, str] = {}

        def copy(path: Path, root: Path) -> str:
            root = root if path.is_relative_to(root) else path.parent
            copied = f"{folders.setdefault(root, f'{name}-files/{len(folders)}')}/{path.relative_to(root)}"
            contents[copied] = path.read_bytes()
            return copied

        def name_copy(value: Scalar) -> str:
            main, small = value.files[0], [path for path in value.files if path.stat().st_size <= MAX_COPIED_BYTES]
            copies = [copy(path, value.root or main.parent) for path in small]
            return copies[0] if len(small) == len(value.files) else str(main)

        return {f"{name}.yaml": self.to_yaml(name_copy).encode(), **contents}

    def at(self, path: KeyPath) -> Any:
        """Return the value at a key path."""
        node = self.tree
        for part in path:
            node = node[part]
        return node

    def override(self, assignment: str, place: str | None = None) -> KeyPath:
        """Apply one `--set KEY=VALUE`. A list's item is named by its index or its name. A group sets all its axes."""
        key, equals, value = assignment.partition("=")
        place = place or f"--set {assignment}"
        if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+|\[[^\]]+\])*", key.strip()):
            raise FileError(f"{place}: write KEY=VALUE, such as world.friction=0.5 or 'faults[1].age=1 s'.")
        parts = [word or index for word, index in re.findall(r"([\w-]+)|\[([^\]]+)\]", key)]
        targets = [[parts[0], name, *parts[2:]] for name in self._group_in(parts)] or [parts]
        paths = [self._set(target, value, place) for target in targets]
        self.overrides.append(assignment)
        return paths[0]

    def _group_in(self, parts: list[str]) -> list[str]:
        """Return the members of the group that a key of a rig names in place of an axis, if it does."""
        groups, axes = self.tree.get("groups"), self.tree.get("axes")
        is_axis_key = parts[0] == "axes" and len(parts) > 2 and isinstance(groups, dict) and isinstance(axes, dict)
        members = groups.get(parts[1]) if is_axis_key and parts[1] not in axes else None
        return [name for name in members if isinstance(name, str) and name in axes] if isinstance(members, list) else []

    def _set(self, parts: list[str], value: str, place: str) -> KeyPath:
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
                self.blanks = [known for known in self.blanks if known[: len(path)] != path] + reader.blanks
            elif isinstance(node, dict) and node.get(step) is None:
                node[step], self.places[path] = {}, place
            node = node[step]
        self.places[path] = place
        return path

    def place_of(self, path: KeyPath) -> str:
        """Return the location of a key, or of its nearest parent if the key is not in the file."""
        nearest = next((path[:size] for size in range(len(path), 0, -1) if path[:size] in self.places), None)
        return self.places[nearest] if nearest else f"{self.path}:1"

    def error(self, path: KeyPath, message: str) -> FileError:
        """Return an error with the location and name of a key in front of the message."""
        place = self.place_of(path)
        return FileError(f"{place}: {dotted(path)} {message}" if path else f"{place}: {message}")

    @contextmanager
    def locating(self, *path: str | int) -> Iterator[None]:
        """Turn a ConfigError in the block into a FileError, located at or below the given key."""
        try:
            yield
        except ConfigError as error:
            raise self.error((*path, *error.where), str(error)) from error

    def refuse_blanks(self, path: KeyPath = ()) -> None:
        """Raise FileError for a blank value at or below a key. It would silently turn an optional limit off."""
        for blank in (blank for blank in self.blanks if blank[: len(path)] == path):
            with suppress(LookupError, TypeError):  # it deleted an inherited key, or its parent was replaced
                if self.at(blank) is None:
                    raise self.error(blank, "is empty. Give it a value, or delete the key.")

    def validate(self, model: type[Model], path: KeyPath = (), given: object = None) -> Model:
        """Validate the value at `path`, or `given` in its place. Raises FileError with a line for each error."""
        try:
            tree = self.at(path) if given is None else given
            validated = model.model_validate(tree)
        except ValidationError as failure:
            details = sorted(failure.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
            errors = [
                one for detail in details[:_MAX_ERRORS_SHOWN] for one in describe_validation_errors(model, detail)
            ]
            lines = [str(self.error((*path, *where), message)) for where, message in errors]
            if len(details) > _MAX_ERRORS_SHOWN:
                lines.append(f"{self.path}: has {len(details) - _MAX_ERRORS_SHOWN} more errors.")
            raise FileError("\n".join(dict.fromkeys(lines))) from None
        self.refuse_blanks(path)
        return validated


def _index_in(items: list[Any], part: str, place: str) -> int:
    """Return the index of the list item that `part` selects by its index, name or kind."""
    names = [item.get("name", item.get("kind")) if isinstance(item, dict) else None for item in items]
    if part.isdecimal() and int(part) < len(items):
        return int(part)
    if part in names:
        return names.index(part)
    raise FileError(f"{place} has {len(items)} items, counted from 0, and none is {part}.")
