"""What is on record as having changed between two runs."""

from collections import defaultdict
from collections.abc import Iterable

from twinrig.evidence.history import PastRun

_FEW_VALUES = 3


def drive_parameters(past: PastRun) -> dict[str, str]:
    snapshots = past.result.get("parameters", {})
    return {f"{axis}.{name}": str(value) for axis, values in snapshots.items() for name, value in values.items()}


def readings_among(runs: Iterable[PastRun]) -> set[str]:
    """A snapshot may hold a voltage or a counter, which differs in most runs and is nobody's change."""
    seen = defaultdict(list)
    for past in runs:
        for name, value in drive_parameters(past).items():
            seen[name].append(value)
    return {name for name, values in seen.items() if len(set(values)) > max(_FEW_VALUES, len(values) / 2)}


def changes_between(before: PastRun, after: PastRun, readings: set[str]) -> list[str]:
    old, new = before.setup, after.setup
    found = [f"firmware {old.firmware or 'unknown'} to {new.firmware or 'unknown'}"] * (old.firmware != new.firmware)
    found += ["the scenario"] * (old.scenario != new.scenario)
    found += ["the code under test"] * (old.code != new.code) + ["the rig file"] * (old.rig != new.rig)
    was, now = drive_parameters(before), drive_parameters(after)
    differing = [name for name in now if name in was and was[name] != now[name] and name not in readings]
    return found + [f"{name} {was[name]} to {now[name]}" for name in differing]


def describe_changes(changes: list[str]) -> str:
    return f"changed then: {', '.join(changes)}" if changes else "nothing on record changed then"
