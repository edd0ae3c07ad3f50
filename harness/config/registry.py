"""Finds what is installed: plug-ins by entry point, and shipped files by name."""

import os
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from twinrig.config.document import suggest
from twinrig.util.errors import ConfigError, FileError

Group = Literal["drivers", "sensors", "links", "faults", "buses", "policies", "worlds", "twins"]
FileKind = Literal["scenario", "rig", "study"]


@cache
def _all_entry_points() -> Any:
    return entry_points()


def plugins(group: Group) -> dict[str, EntryPoint]:
    return {point.name: point for point in _all_entry_points().select(group=f"twinrig.{group}")}


def load_plugin(group: Group, name: Any, key: str) -> Any:
    """`key` is where the file gave the name."""
    if not isinstance(name, str):
        raise ConfigError(f"is missing. Add it. {suggest('', plugins(group))}", key)
    if name not in plugins(group):
        raise ConfigError(f"is {name}, which is not among the installed {group}. {suggest(name, plugins(group))}", key)
    return plugins(group)[name].load()


def shipped(kind: FileKind) -> dict[str, Path]:
    suffix = f".{kind}.yaml"
    folder = Path(str(files("twinrig.rigs" if kind == "rig" else "twinrig.scenarios")))
    return {path.name.removesuffix(suffix): path for path in sorted(folder.glob(f"*{suffix}"))}


def find_file(kind: FileKind, given: str | os.PathLike[str]) -> Path:
    """A path, or else a shipped name."""
    path, names = Path(given), shipped(kind)
    if path.is_file():
        return path
    if str(given) in names:
        return names[str(given)]
    if path.is_dir():
        raise FileError(f"{given}: is a folder. Name a {kind} file in it.")
    raise FileError(f"{given}: there is no such file, nor a shipped {kind} of that name. {suggest(str(given), names)}")
