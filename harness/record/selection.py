"""Finds the recorded signals that a name or a pattern stands for. Either may name a group or a vector."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from twinrig.record.plan import CYCLE_FIGURES

Groups = Mapping[str, Sequence[str]]
_INDEX = re.compile(r"\[(\d+)\]")


def split_index(name: str) -> tuple[str, int | None]:
    """Return a name without its index, and that index: `plant.gyro[2].max` gives `plant.gyro.max` and 2."""
    found = None if name.startswith("fault.") else _INDEX.search(name)  # a fault's name is the user's own text
    return (name.replace(found[0], "", 1), int(found[1])) if found else (name, None)


def members_of(name: str, signals: Collection[str], groups: Groups) -> list[str]:
    """Return the members of a group's signal or of a vector, in order. Any other name has none."""
    owner, _, field = name.partition(".")
    if owner in groups and field:
        members = [f"{axis}.{field}" for axis in groups[owner]]
        return members if all(member in signals for member in members) else []
    stem, _, figure = name.rpartition(".")
    for before, after in [(name, ""), *[(stem, f".{figure}")] * (figure in CYCLE_FIGURES)]:
        candidates = (f"{before}[{index}]{after}" for index in itertools.count())
        if members := list(itertools.takewhile(signals.__contains__, candidates)):
            return members
    return []


def scalar_of(name: str, signals: Collection[str], groups: Groups) -> str:
    """Return the signal behind one member of a group, such as `legs.velocity[0]`. Any other name stands for itself."""
    vector, index = split_index(name)
    members = members_of(vector, signals, groups) if vector.partition(".")[0] in groups else []
    return members[index] if index is not None and index < len(members) else name


def matching(pattern: str, signals: Collection[str], groups: Groups) -> list[str]:
    """Return the signals that match a pattern with `*` and `?`. Those of a group are in the group's order."""
    owner, dot, field = scalar_of(pattern, signals, groups).partition(".")
    patterns = [f"{axis}{dot}{field}".replace("[", "[[]") for axis in groups.get(owner, [owner])]
    return [
        name for one in patterns for name in signals if fnmatchcase(name, one) or fnmatchcase(split_index(name)[0], one)
    ]


def known_names(signals: Collection[str], groups: Groups) -> list[str]:
    """Return the names of all signals, vectors and groups' signals, from which to suggest one."""
    names = [*signals, *(split_index(name)[0] for name in signals)]
    for group, (first, *_) in groups.items():
        names += [group + name.removeprefix(first) for name in signals if name.startswith(f"{first}.")]
    return list(dict.fromkeys(names))
