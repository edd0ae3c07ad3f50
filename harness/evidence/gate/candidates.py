"""Whether a run that has a candidate's name is that candidate. `--set` may have moved it somewhere comfortable."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from twinrig.evidence.gate.attempts import DAMAGE
from twinrig.evidence.gate.holdings import Analysis, Holdings
from twinrig.evidence.record import Record
from twinrig.files.document import Document
from twinrig.files.errors import Problem
from twinrig.files.rig import is_rig_override
from twinrig.files.units import parse_quantity

_SHAPING = ("world", "faults", "seed", "rate", "duration")  # the policy is held by its fingerprint


def departures(holdings: Holdings, mapped: Analysis, candidate: Mapping[str, Any], record: Record) -> list[str]:
    """The keys in which it differs. The map's own values count even if the candidate's file was edited or is gone."""
    values = {key: value for key, value in candidate["values"].items() if not is_rig_override(f"{key}=")}
    try:
        ran = Document.read(record.path / "scenario.yaml").tree
        written = dict(_leaves(ran, with_names=True))
        moved = [key for key, value in values.items() if not _is_alike(value, written.get(key))]
        if name := _file_of(holdings, mapped, candidate):
            holdings.inputs.append(name)
            moved += _differences(Document.read(holdings.root / name).tree, ran, record.path)
    except DAMAGE:
        return ["its scenario, which cannot be read"]
    moved += ["episode"] if record.plan.get("episode", 0) != candidate.get("episode", 0) else []
    return list(dict.fromkeys(moved))


def _file_of(holdings: Holdings, mapped: Analysis, candidate: Mapping[str, Any]) -> str | None:
    """Only one inside the folder of runs, since a bundle is data."""
    name = Path(mapped.path).parent / candidate["file"]
    is_inside = not name.is_absolute() and ".." not in name.parts
    return name.as_posix() if is_inside and (holdings.root / name).is_file() else None


def _differences(meant: Mapping[str, Any], ran: Mapping[str, Any], folder: Path) -> Iterator[str]:
    """A bench may add checks of its own, after the candidate's."""
    ran = {**ran, "checks": (ran.get("checks") or [])[: len(meant.get("checks") or [])]}
    theirs, ours = (dict(_leaves({key: tree.get(key) for key in (*_SHAPING, "checks")})) for tree in (meant, ran))
    for key in theirs | ours:
        is_copy = key in theirs and _names_file(ours.get(key), folder)  # which the run keeps under another name
        if not is_copy and not _is_alike(theirs.get(key), ours.get(key), exactly=True):
            yield key


def _names_file(value: Any, folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return isinstance(value, str) and (folder / value.partition(":")[0]).is_file()
    return False


def _is_alike(meant: Any, found: Any, exactly: bool = False) -> bool:
    first, second = number_of(meant), number_of(found)
    if first is not None and second is not None:
        return math.isclose(first, second, rel_tol=1e-12 if exactly else 1e-3, abs_tol=1e-9)
    return str(meant).split() == str(found).split()


def number_of(given: Any) -> float | None:
    """In SI, of a value as a file or a map has it. None if it is no number."""
    if str(given).lower() in ("true", "false"):
        return float(str(given).lower() == "true")
    with contextlib.suppress(Problem, TypeError, ValueError):
        return parse_quantity(given).value if isinstance(given, str) else float(given)
    return None


def _leaves(node: Any, key: str = "", with_names: bool = False) -> Iterator[tuple[str, Any]]:
    """Under the paths that `--set` would take. An item of a list has its index, and may have its name too."""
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
