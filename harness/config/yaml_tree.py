"""Between YAML and a tree of dictionaries, lists and text.

Refuses YAML that would be too large or too deep, before any of it is built or any alias is expanded.

A value of a YAML file that remembers which folder it was written in, in case it turns out to be a path.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from twinrig.config.messages import dotted
from twinrig.util.errors import FileError, KeyPath

MAX_NESTING = 32
MAX_VALUES = 200_000
MAX_EXPANDED_CHARACTERS = 20_000_000
# libyaml is many times quicker, but may be absent, and reads a few odd texts otherwise than the parser that builds.
_LOADERS = (getattr(yaml, "CBaseLoader", yaml.BaseLoader), yaml.BaseLoader)


_NULLS = ("", "~", "null", "Null", "NULL")


class Scalar(str):
    folder: Path = Path()
    # Set once it is used as a path: the part of the text that is the path, and the files that go with it.
    path_text: str | None = None
    files: tuple[Path, ...] = ()


def locate(given: str, path_text: str | None = None) -> Path:
    """The file that a value names, or that the part `path_text` of it does."""
    path_text = str(given) if path_text is None else path_text
    path = Path(getattr(given, "folder", "."), path_text).resolve()
    if isinstance(given, Scalar):
        given.path_text, given.files = str(path_text), (path,)
    return path


def add_companions(given: str, files: Iterable[Path]) -> None:
    """Note further files that go with the one that a value names, so that they are copied with it."""
    if isinstance(given, Scalar):
        given.files = tuple(dict.fromkeys([*given.files, *files]))


@dataclass
class _Size:
    values: int = 1
    characters: int = 0
    levels: int = 0  # below it


@dataclass
class _Collection:
    anchor: str | None
    has_keys: bool
    before: _Size  # the totals when it was opened
    members: int = 0
    levels: int = 0


def check_yaml_size(text: str, place: Callable[[Any], str]) -> None:
    """`place` words a mark. Bad syntax is left for the parser to word. Raises FileError."""
    for loader in _LOADERS:
        with contextlib.suppress(yaml.YAMLError, UnicodeError):
            return _measure(yaml.parse(text, loader), place)


def _measure(events: Iterable[Any], place: Callable[[Any], str]) -> None:
    total, anchors, opened = _Size(values=0), dict[str | None, _Size](), list[_Collection]()
    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            ended = opened.pop()
            values, characters = total.values - ended.before.values, total.characters - ended.before.characters
            anchors[ended.anchor] = size = _Size(values, characters, ended.levels)
        elif isinstance(event, yaml.NodeEvent):
            size = _Size()
            if isinstance(event, yaml.AliasEvent):
                if any(collection.anchor == event.anchor for collection in opened):
                    raise FileError(f"{place(event.start_mark)}: *{event.anchor} is inside its own anchor. Delete it.")
                size = anchors.get(event.anchor, size)
            elif isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = size = _Size(characters=len(event.value))
            before, is_key = total, bool(opened) and opened[-1].has_keys and opened[-1].members % 2 == 0
            values = 0 if is_key and size.values == 1 else size.values
            total = _Size(total.values + values, total.characters + size.characters)
            if excess := _excess(total, len(opened) + size.levels):
                raise FileError(f"{place(event.start_mark)}: {excess}. Simplify it.")
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append(_Collection(event.anchor, isinstance(event, yaml.MappingStartEvent), before))
                continue
        else:
            continue
        if opened:
            opened[-1].members += 1
            opened[-1].levels = max(opened[-1].levels, size.levels + 1)


def _excess(total: _Size, depth: int) -> str | None:
    if depth > MAX_NESTING:
        return f"nests over {MAX_NESTING} deep"
    if total.values > MAX_VALUES:
        return f"has over {MAX_VALUES} values once its aliases are expanded"
    if total.characters > MAX_EXPANDED_CHARACTERS:
        return f"has over {MAX_EXPANDED_CHARACTERS} characters once its aliases are expanded"
    return None


@dataclass
class TreeReader:
    folder: Path  # that paths are relative to
    name: str
    numbered: bool  # whether a place has a line after the name
    places: dict[KeyPath, str] = field(default_factory=dict)

    def read(self, text: str, root: KeyPath = ()) -> Any:
        """Raises FileError."""
        check_yaml_size(text, self._place)
        try:
            top = yaml.compose(text, Loader=yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            raise FileError(f"{self._place(error.problem_mark)}: {_word_syntax(error)}") from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise FileError(f"{self.name}:{line}: holds a control character. Delete it.") from None
        return None if top is None else self._convert(top, root)

    def _place(self, mark: Any) -> str:
        return f"{self.name}:{mark.line + 1}" if self.numbered and mark else self.name

    def _convert(self, node: Any, path: KeyPath) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return self._list(node, path)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        scalar = Scalar(node.value)
        scalar.folder = self.folder
        return None if not node.style and node.value in _NULLS else scalar

    def _list(self, node: Any, path: KeyPath) -> list[Any]:
        if node.flow_style and (halves := _split_by_decimal_comma(node.value)):
            raise FileError(
                f"{self._place(halves[0].start_mark)}: {dotted(path)} seems to have a decimal comma, in "
                f"{halves[0].value},{halves[1].value}. Use a point, or put a space after each comma."
            )
        for index, item in enumerate(node.value):
            self.places[(*path, index)] = self._place(item.start_mark)
        return [self._convert(item, (*path, index)) for index, item in enumerate(node.value)]

    def _mapping(self, node: Any, path: KeyPath) -> dict[str, Any]:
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
                    merged = self._mapping(source, path) | merged
                continue
            where = (*path, key.value)
            if key.value in own:
                raise FileError(f"{place}: {dotted(where)} is given twice (first at {self.places[where]}). Keep one.")
            if node.flow_style and key.value[:1].isdigit() and value.value == "":
                raise FileError(
                    f"{place}: {dotted((*path, *list(own)[-1:]))} seems to have a decimal comma. Use a point."
                )
            self.places[where] = place
            own[key.value] = self._convert(value, where)
        return merged | own


def _split_by_decimal_comma(items: list[Any]) -> tuple[Any, Any] | None:
    """[0,5, 0,7] has two kinds of comma, so one may be a decimal. [1,2,3] has one kind."""
    gaps = {
        (left, right): right.start_mark.column - left.end_mark.column
        for left, right in itertools.pairwise(items)
        if left.end_mark.line == right.start_mark.line
    }
    tight = [pair for pair, gap in gaps.items() if gap == 1]
    is_run = bool({left for left, _ in tight} & {right for _, right in tight})
    if is_run or max(gaps.values(), default=0) < 2:
        return None
    plain = (pair for pair in tight if all(isinstance(node, yaml.ScalarNode) and not node.style for node in pair))
    return next((pair for pair in plain if pair[0].value.lstrip("+-").isdigit() and pair[1].value[:1].isdigit()), None)


def _word_syntax(error: yaml.MarkedYAMLError) -> str:
    if "'\\t'" in str(error.problem):
        return "holds a tab, which YAML forbids here. Use spaces."
    if "single document" in str(error.context):
        return "starts a second document. Keep one in each file."
    opened = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"is not valid YAML: {error.problem}{opened}. Check indentation and brackets; quote text that holds , or :"


class _PlainDumper(yaml.SafeDumper):
    """Quotes only what must be quoted to be read back as the same text."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeDumper.yaml_implicit_resolvers.items()
    }

    def ignore_aliases(self, data: Any) -> bool:
        return True


def dump_tree(tree: Any) -> str:
    options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "default_flow_style": None, "width": 200}
    return str(yaml.dump(tree, Dumper=_PlainDumper, **options))
