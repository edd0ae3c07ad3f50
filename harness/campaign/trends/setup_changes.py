"""Lists the recorded changes between two runs: firmware, scenario, code, rig file and drive parameters."""

from collections import defaultdict
from collections.abc import Iterable

from twinrig.analysis.history import PastRun
from twinrig.campaign.trends.model import SCENARIO_CHANGE

_MAX_SETTING_VALUES = 3  # a parameter with no more values than this always counts as a setting


def drive_parameters(past: PastRun) -> dict[str, str]:
    snapshots = past.result.parameters
    return {f"{axis}.{name}": value for axis, values in snapshots.items() for name, value in values.items()}


def volatile_parameters(runs: Iterable[PastRun]) -> set[str]:
    """Return the parameters that differ in most runs, such as a voltage or a counter. They are not settings."""
    seen = defaultdict(list)
    for past in runs:
        for name, value in drive_parameters(past).items():
            seen[name].append(value)
    return {name for name, values in seen.items() if len(set(values)) > max(_MAX_SETTING_VALUES, len(values) / 2)}


def changes_between(before: PastRun, after: PastRun, volatile: set[str]) -> list[str]:
    old, new, changes = before.setup, after.setup, []
    if old.firmware != new.firmware:
        changes.append(describe_firmware_change(old.firmware, new.firmware))
    if old.scenario != new.scenario:
        changes.append(SCENARIO_CHANGE)
    if old.code != new.code:
        changes.append("the code under test")
    if old.rig != new.rig:
        changes.append("the rig file")
    old_values = drive_parameters(before)
    for name, value in drive_parameters(after).items():
        if old_values.get(name, value) != value and name not in volatile:
            changes.append(f"{name} {old_values[name]} to {value}")
    return changes


def describe_firmware_change(old: str, new: str) -> str:
    return f"firmware {old or 'unknown'} to {new or 'unknown'}"


def describe_changes(changes: list[str]) -> str:
    return f"changed at that time: {', '.join(changes)}" if changes else "no change was recorded at that time"
