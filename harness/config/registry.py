"""Look-up of installed plug-ins by entry point, and of the files that ship with twinrig by name."""

import os
from functools import cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from twinrig.config.messages import suggest
from twinrig.util.errors import ConfigError, FileError

Group = Literal["drivers", "sensors", "links", "faults", "buses", "policies", "worlds", "twins", "plants"]
FileKind = Literal["scenario", "rig", "study"]


@cache
def _entry_points(group: Group) -> EntryPoints:
    return entry_points(group=f"twinrig.{group}")


def plugins(group: Group) -> dict[str, EntryPoint]:
    """Return the installed plug-ins of a group, by name."""
    return {point.name: point for point in _entry_points(group)}


def load_plugin(group: Group, name: object, key: str) -> Any:
    """Import a plug-in. Raises ConfigError, located at `key`, if the name is missing or unknown."""
    if not isinstance(name, str):
        raise ConfigError(f"is missing. Add it. {suggest('', plugins(group))}", key)
    if name not in plugins(group):
        raise ConfigError(f"is {name}, which is not among the installed {group}. {suggest(name, plugins(group))}", key)
    return plugins(group)[name].load()


def shipped(kind: FileKind) -> dict[str, Path]:
    """Return the files of one kind that ship with twinrig, by name."""
    suffix = f".{kind}.yaml"
    folder = Path(str(files("twinrig.rigs" if kind == "rig" else "twinrig.scenarios")))
    return {path.name.removesuffix(suffix): path for path in sorted(folder.glob(f"*{suffix}"))}


def find_file(kind: FileKind, given: str | os.PathLike[str]) -> Path:
    """Return the file at the given path, or else the shipped file of that name. Raises FileError."""
    path, names = Path(given), shipped(kind)
    if path.is_file():
        return path
    if str(given) in names:
        return names[str(given)]
    if path.is_dir():
        raise FileError(f"{given}: is a folder. Name a {kind} file in it.")
    known = [*names, *map(str, path.parent.glob(f"*.{kind}.yaml"))]
    raise FileError(f"{given}: there is no such file, nor a shipped {kind} of that name. {suggest(str(given), known)}")
