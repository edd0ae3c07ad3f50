"""Conversion between YAML text and a tree of dictionaries, lists and strings."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from twinrig.config.messages import dotted
from twinrig.util.errors import FileError, KeyPath

# With aliases, a file of a few lines can expand without end.
MAX_NESTING = 32
MAX_VALUES = 200_000
MAX_EXPANDED_CHARACTERS = 20_000_000

_NULLS = ("", "~", "null", "Null", "NULL")
# The schema gives each value its type, so these tags change nothing.
_HARMLESS_TAGS = {("!!", name) for name in ("str", "int", "float", "bool", "seq", "map")}


class Scalar(str):
    """A YAML value with the folder of the file that it was written in, to which a path in it is relative."""

    folder: Path = Path()
    # Set once the value is used as a path: the part of the text that is the path, and the files that it refers to.
    path_text: str | None = None
    files: tuple[Path, ...] = ()
    root: Path | None = None  # the folder whose layout a copy of the files keeps, if not the first file's own


def locate(given: str, path_text: str | None = None) -> Path:
    """Return the file that a value names. `path_text` is the part of the value that is the path, if not all of it."""
    path_text = str(given) if path_text is None else path_text
    path = Path(getattr(given, "folder", "."), path_text).resolve()
    if isinstance(given, Scalar):
        given.path_text, given.files = str(path_text), (path,)
    return path


def add_companions(given: str, files: Iterable[Path], root: Path | None = None) -> None:
    """Record further files that belong to the file that a value names, so that they are copied with it."""
    if isinstance(given, Scalar):
        given.files, given.root = tuple(dict.fromkeys([*given.files, *files])), root


class _TagError(yaml.MarkedYAMLError):
    """A value has a tag that would be dropped."""


class _Loader(yaml.BaseLoader):
    """A loader that refuses tags. They are caught as they are scanned, because a bare `!` leaves no trace in a node."""

    def scan_tag(self) -> Any:
        token: Any = super().scan_tag()
        if token.value not in _HARMLESS_TAGS:
            raise _TagError(problem_mark=token.start_mark)
        return token


@dataclass
class TreeReader:
    """A parser of one YAML text, which records the location of every key in `places`."""

    folder: Path  # that paths are relative to
    name: str
    numbered: bool  # whether locations have a line number after the name
    is_json: bool = False
    places: dict[KeyPath, str] = field(default_factory=dict)
    blanks: list[KeyPath] = field(default_factory=list)  # the keys with nothing after them, not even `null`
    _values: int = 0
    _characters: int = 0

    def read(self, text: str, root: KeyPath = ()) -> Any:
        """Return the tree of a text whose own key path is `root`. Raises FileError."""
        try:
            top = yaml.compose(text, Loader=_Loader)
        except yaml.MarkedYAMLError as error:
            problem = _describe_syntax_error(error, self.is_json)
            raise FileError(f"{self._place(error.problem_mark)}: {problem}") from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise FileError(f"{self.name}:{line}: contains a control character. Delete it.") from None
        except RecursionError:
            raise FileError(f"{self.name}: nests over {MAX_NESTING} levels deep. Simplify it.") from None
        return None if top is None else self._convert(top, root, len(root))

    def _place(self, mark: yaml.Mark | None) -> str:
        return f"{self.name}:{mark.line + 1}" if self.numbered and mark else self.name

    def _convert(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self._count(node, path, depth)
        if isinstance(node, yaml.SequenceNode):
            return self._list(node, path, depth)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth)
        if _is_unquoted(node) and not node.value:
            self.blanks.append(path)
        scalar = Scalar(node.value)
        scalar.folder = self.folder
        return None if _is_unquoted(node) and node.value in _NULLS else scalar

    def _count(self, node: yaml.Node, path: KeyPath, depth: int) -> None:
        """Add a node to the size of the expanded tree. Raises FileError at a limit."""
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > MAX_NESTING:
            excess = f"nests over {MAX_NESTING} levels deep, or has an alias inside its own anchor"
        elif self._values > MAX_VALUES:
            excess = f"has over {MAX_VALUES} values once its aliases are expanded"
        elif self._characters > MAX_EXPANDED_CHARACTERS:
            excess = f"has over {MAX_EXPANDED_CHARACTERS} characters once its aliases are expanded"
        else:
            return
        raise FileError(f"{self.places.get(path[:1], self.name)}: {excess}. Simplify it.")

    def _list(self, node: yaml.SequenceNode, path: KeyPath, depth: int) -> list[Any]:
        if node.flow_style and (halves := _split_by_decimal_comma(node.value)):
            raise FileError(
                f"{self._place(halves[0].start_mark)}: {dotted(path)} seems to have a decimal comma, in "
                f"{halves[0].value},{halves[1].value}. Use a point, or put a space after each comma."
            )
        for index, item in enumerate(node.value):
            self.places[(*path, index)] = self._place(item.start_mark)
        return [self._convert(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            place = self._place(key.start_mark)
            if not isinstance(key, yaml.ScalarNode):
                raise FileError(f"{place}: a key must be a plain word.")
            if key.value == "<<":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise FileError(f"{place}: << takes an alias of keys and values.")
                    merged = self._convert(source, path, depth + 1) | merged
                continue
            where = (*path, key.value)
            if key.value in own:
                raise FileError(f"{place}: {dotted(where)} is given twice (first at {self.places[where]}). Keep one.")
            if node.flow_style and key.value[:1].isdigit() and value.value == "":
                raise FileError(
                    f"{place}: {dotted((*path, *list(own)[-1:]))} seems to have a decimal comma. Use a point."
                )
            self.places[where] = place
            self._characters += len(key.value)
            own[key.value] = self._convert(value, where, depth + 1)
        return merged | own


def _is_unquoted(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style


def _split_by_decimal_comma(items: list[yaml.Node]) -> tuple[yaml.Node, yaml.Node] | None:
    """Return two neighbouring items that may be one number with a decimal comma, if there are any.

    [0,5, 0,7] has commas with and without a space, so some may be decimal commas. [1,2,3] has only one kind.
    """
    gaps = {
        (left, right): right.start_mark.column - left.end_mark.column
        for left, right in itertools.pairwise(items)
        if left.end_mark.line == right.start_mark.line
    }
    tight = [pair for pair, gap in gaps.items() if gap == 1]
    is_run = bool({left for left, _ in tight} & {right for _, right in tight})
    if is_run or max(gaps.values(), default=0) < 2:
        return None
    plain = (pair for pair in tight if all(map(_is_unquoted, pair)))
    return next((pair for pair in plain if pair[0].value.lstrip("+-").isdigit() and pair[1].value[:1].isdigit()), None)


def _describe_syntax_error(error: yaml.MarkedYAMLError, is_json: bool) -> str:
    if is_json:
        return f"is not valid JSON: {error.problem or 'found a stray !'}. Check its commas, quotes and brackets."
    if isinstance(error, _TagError) or "a tag" in str(error.context):
        return "has a value that starts with !, which YAML reads as a tag. Write `not` to negate, or quote text."
    if "'\\t'" in str(error.problem):
        return "contains a tab, which YAML forbids here. Use spaces."
    if "single document" in str(error.context):
        return "starts a second document. Keep one in each file."
    opened = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    return (
        f"is not valid YAML: {error.problem}{opened}. Check indentation and brackets; quote text that contains , or :"
    )


class _PlainDumper(yaml.SafeDumper):
    """A dumper that quotes a string only if `TreeReader` would otherwise read it back differently."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeDumper.yaml_implicit_resolvers.items()
    }

    def ignore_aliases(self, data: object) -> bool:
        return True


def dump_tree(tree: object) -> str:
    """Return a tree as YAML text."""
    return yaml.dump(tree, Dumper=_PlainDumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=200)
