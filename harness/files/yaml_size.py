"""Refuses YAML that would be too large or too deep, before any of it is built or any alias is expanded."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import yaml

from twinrig.files.errors import FileError

MAX_NESTING = 32
MAX_VALUES = 200_000
MAX_EXPANDED_CHARACTERS = 20_000_000
# libyaml is many times quicker, but may be absent, and reads a few odd texts otherwise than the parser that builds.
_LOADERS = (getattr(yaml, "CBaseLoader", yaml.BaseLoader), yaml.BaseLoader)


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
