"""What a run with a controller outside twinrig shows, and what it does not."""

from collections.abc import Iterator, Mapping
from typing import Any

from twinrig.record.reader import RunFolder


def axes_with_role(record: RunFolder, *roles: str) -> list[str]:
    return [name for name, axis in record.plan["axes"].items() if axis.get("role") in roles]


def served_axes(record: RunFolder) -> list[str]:
    """They are the bench, and not what is under test."""
    return axes_with_role(record, "served")


def notes(record: RunFolder, result: Mapping[str, Any]) -> Iterator[str]:
    for name in served_axes(record):
        yield f"the drive {name} was emulated, so this run is evidence about its controller alone"
    observed = {name: record.plan["axes"][name] for name in axes_with_role(record, "observed")}
    for link, axis in {axis["link"]: axis for axis in observed.values() if axis["link"] in result["links"]}.items():
        counted = result["links"][link]
        words = f"twinrig only listened on {link}: it heard {counted['received']} frames, and sent {counted['sent']}"
        yield words if axis.get("listen_only") else f"{words}; its adapter may have acknowledged them"
    for name in observed:
        yield f"twinrig neither limited nor stopped {name}, which may still be running"
