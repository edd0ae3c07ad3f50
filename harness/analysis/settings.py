"""Reads the settings of runs from their folders, and finds those that differ between two sets."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from twinrig.analysis.run import Run
from twinrig.config.document import Document
from twinrig.record.analyses.comparison import ChangedSetting
from twinrig.record.events import DeviceIdentified
from twinrig.record.reader import IDENTITIES_FILE, read_json
from twinrig.util.errors import FileError

_IGNORED = ("scenario.seed", "scenario.description", "rig.description", "label.nightly.night", "label.nightly.job")


def _leaves(prefix: str, node: Any) -> Iterator[tuple[str, str]]:
    if isinstance(node, Mapping):
        for key, value in node.items():
            yield from _leaves(f"{prefix}.{key}", value)
    elif isinstance(node, list):
        for index, value in enumerate(node):
            yield from _leaves(f"{prefix}[{index}]", value)
    elif node is not None:
        yield prefix, str(node)


def settings_of(run: Run) -> dict[str, str]:
    """Return a run's settings by dotted key. Its files are read as text, so none of their code is run."""
    identities = read_json(run.path / IDENTITIES_FILE) or {}
    known = ("model", "firmware", "serial_number", "source")
    parts: dict[str, Any] = {
        "label": run.evaluation.labels,
        "device": {
            one.axis: {key: getattr(one, key) for key in known} for one in run.record.events_of(DeviceIdentified)
        },
        "parameter": run.evaluation.parameters,
        "code": {key.removesuffix("_hash"): value[:12] for key, value in identities.items() if key.endswith("_hash")},
        "package": identities.get("packages"),
    }
    for name in ("rig", "scenario"):
        with contextlib.suppress(FileError):
            parts[name] = Document.read(run.path / f"{name}.yaml").tree
    found = {key: value for name, part in parts.items() for key, value in _leaves(name, part)}
    return {key: value for key, value in found.items() if key not in _IGNORED}


def changed_settings(pairs: Mapping[str, Sequence[Sequence[Run]]]) -> list[ChangedSetting]:
    """Return the settings that differ. `pairs` has, for each test, its runs before and its runs after."""
    changes: dict[tuple[str, str, str], list[str]] = {}
    for test, pair in pairs.items():
        sides = [[settings_of(run) for run in runs] for runs in pair]
        for key in sorted({key for side in sides for settings in side for key in settings}):
            before, after = (" or ".join(sorted({one.get(key, "not set") for one in side})) for side in sides)
            if before != after:
                changes.setdefault((key, before, after), []).append(test)
    return [ChangedSetting(key=key, before=old, after=new, tests=tests) for (key, old, new), tests in changes.items()]
