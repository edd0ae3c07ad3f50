"""Compares a run with the map's candidate of the same name, since `--set` may have moved it off the boundary."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from twinrig.config.document import Document
from twinrig.config.units import parse_quantity
from twinrig.record.analyses.map import Candidate
from twinrig.record.reader import RunFolder
from twinrig.release.gate.inventory import Inventory
from twinrig.schema.rig import is_rig_override
from twinrig.util.errors import ConfigError, FileError

# The policy is compared by its fingerprint.
_COMPARED_KEYS = ("world", "inputs", "start", "faults", "seed", "rate", "duration", "checks")
_Tree = Mapping[str, object]


def differing_keys(inventory: Inventory, map_folder: Path, candidate: Candidate, record: RunFolder) -> list[str]:
    """Return the keys in which a run differs from the candidate's values, and from its file if that still exists."""
    values = {key: value for key, value in candidate.values.items() if not is_rig_override(f"{key}=")}
    try:
        actual = Document.read(record.path / "scenario.yaml").tree
        leaves = dict(_leaves(actual, with_names=True))
        keys = [key for key, value in values.items() if not _is_equal(value, leaves.get(key))]
        if name := _scenario_file(inventory, map_folder / candidate.file):
            inventory.inputs.append(name)
            keys += _differences(Document.read(inventory.root / name).tree, actual, record.path)
    except (FileError, OSError):
        return ["its scenario, which cannot be read"]
    keys += ["episode"] if record.plan.episode != candidate.episode else []
    return list(dict.fromkeys(keys))


def _scenario_file(inventory: Inventory, name: Path) -> str | None:
    """Return the name if the file exists inside the runs folder. A bundle must not make the gate read outside it."""
    is_inside = not name.is_absolute() and ".." not in name.parts
    return name.as_posix() if is_inside and (inventory.root / name).is_file() else None


def _differences(expected: _Tree, actual: _Tree, folder: Path) -> Iterator[str]:
    # A bench may add its own checks after the candidate's.
    actual = {**actual, "checks": _checks_of(actual)[: len(_checks_of(expected))]}
    wanted, found = (dict(_leaves({key: tree.get(key) for key in _COMPARED_KEYS})) for tree in (expected, actual))
    for key in wanted | found:
        is_copied_file = key in wanted and _names_file(found.get(key), folder)  # a run renames its copies
        if not is_copied_file and not _is_equal(wanted.get(key), found.get(key), exactly=True):
            yield key


def _checks_of(tree: _Tree) -> list[object]:
    return checks if isinstance(checks := tree.get("checks"), list) else []


def _names_file(value: object, folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return isinstance(value, str) and (folder / value.partition(":")[0]).is_file()
    return False


def _is_equal(expected: object, actual: object, exactly: bool = False) -> bool:
    first, second = number_of(expected), number_of(actual)
    if first is not None and second is not None:
        return math.isclose(first, second, rel_tol=1e-12 if exactly else 1e-3, abs_tol=1e-9)
    return str(expected).split() == str(actual).split()


def number_of(given: object) -> float | None:
    """Convert a value from a scenario or a map to SI. Return None if it is not a number."""
    if str(given).lower() in ("true", "false"):
        return float(str(given).lower() == "true")
    if isinstance(given, str):
        with contextlib.suppress(ConfigError):
            return parse_quantity(given).value
    return float(given) if isinstance(given, int | float) else None


def _leaves(node: object, key: str = "", with_names: bool = False) -> Iterator[tuple[str, object]]:
    """Yield each value under its `--set` path. A list's item is named by its index, and optionally by its name."""
    if isinstance(node, dict):
        for name, item in node.items():
            yield from _leaves(item, f"{key}.{name}".lstrip("."), with_names)
    elif isinstance(node, list):
        for index, item in enumerate(node):
            name = item.get("name", item.get("kind")) if isinstance(item, dict) else index
            for path in (f"[{index}]", f"[{name}]", f".{name}") if with_names else (f"[{index}]",):
                yield from _leaves(item, key + path, with_names)
    elif node is not None:
        yield key, node
