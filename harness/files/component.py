"""Finds the policy, world or twin that a file's `kind` names."""

import dataclasses
import typing
from typing import Any

from pydantic import BaseModel

from twinrig.files.definition import Definition, Sort, policy, twin, world
from twinrig.files.design import Component, Design, Foreign, HostedPolicy
from twinrig.files.document import Document, suggest
from twinrig.files.errors import KeyPath, Problem
from twinrig.files.installed import Group, load_plugin
from twinrig.files.keys import Unit, check_si_unit
from twinrig.files.scalar import add_companions, locate
from twinrig.files.user_code import UserCode
from twinrig.loop.loader import CompileError

__all__ = [
    "Component", "Definition", "Design", "Foreign", "HostedPolicy", "component_keys", "keys_of", "load_component",
    "policy", "twin", "units_of", "world",
]  # fmt: skip
_GROUPS: dict[Sort, Group] = {"policy": "policies", "world": "worlds", "twin": "twins"}


def load_component(document: Document, path: KeyPath, sort: Sort, default_kind: str | None = None) -> Component:
    with document.locating(*path):
        keys = component_keys(document.at(path).get("kind", default_kind), sort)
    return document.validate(keys, path)


def component_keys(kind: Any, sort: Sort) -> type[Component]:
    """Raises Problem."""
    if isinstance(kind, str) and ".py" in kind:
        found = _from_file(kind)
        if not isinstance(found, Definition) or found.sort != sort:
            raise Problem(f"is {kind}, which is not decorated with @twinrig.{sort}(...).", "kind")
    else:
        found = load_plugin(_GROUPS[sort], kind, "kind")
    if isinstance(found, Definition):
        _check_definition(found)
    keys: type[Component] = keys_of(found)
    return keys


def units_of(keys: type[BaseModel]) -> dict[str, Unit]:
    """Of the keys that are one quantity each."""
    units = {}
    for name, about in keys.model_fields.items():
        options = typing.get_args(about.annotation) if typing.get_origin(about.annotation) is typing.Union else ()
        notes = [*about.metadata, *(note for option in options for note in getattr(option, "__metadata__", ()))]
        if unit := next((note for note in notes if isinstance(note, Unit)), None):
            units[name] = unit
    return units


def keys_of(plugin: Any) -> Any:
    return plugin.keys if isinstance(plugin, Definition) else plugin


def _check_definition(definition: Definition) -> None:
    try:
        definition.block.check_fields()
    except CompileError as error:
        raise Problem(f"has a mistake: {error}", "kind") from error
    for name, unit in {**definition.reads, **definition.writes}.items():
        try:
            check_si_unit(unit)
        except Problem as problem:
            raise Problem(f"declares {name}, which {problem}", "kind") from problem


def _from_file(kind: str) -> Any:
    file, colon, name = kind.rpartition(":")
    if not colon or not file.endswith(".py"):
        raise Problem(f"is {kind}. Write the file and the function, as in ./hold.py:hold.", "kind")
    path = locate(kind, file)
    if not path.is_file():
        raise Problem(f"names {file}, but there is no file {path}. Paths are relative to this file.", "kind")
    code = UserCode(path)
    members = vars(code.module)
    add_companions(kind, code.files())
    if name not in members:
        blocks = [key for key, value in members.items() if isinstance(value, Definition)]
        raise Problem(f"names {name}, which {file} does not define. {suggest(name, blocks)}", "kind")
    return dataclasses.replace(members[name], code=code) if isinstance(members[name], Definition) else members[name]
