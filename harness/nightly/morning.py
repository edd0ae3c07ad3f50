"""What is done once a night's tests are over: looking for trends, and pruning."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from twinrig.evidence.history import CAMPAIGN, PastRun
from twinrig.evidence.nights.pruning import prunable, prune
from twinrig.evidence.trends.flags import flags_of
from twinrig.files.errors import FileError
from twinrig.nightly.schedule import Schedule

_UNSEEN_IN_ONE_NIGHT = ("eroding", "stepped", "flaky")


def runs_to_prune(schedule: Schedule, history: Sequence[PastRun]) -> list[PastRun]:
    """Raises FileError."""
    campaign = schedule.campaign
    if (after_s := campaign.keys.prune.after) is None:
        return []
    folders = [campaign.folder, *(campaign.folder / name for name in campaign.keys.prune.cited_in)]
    return prunable(schedule.options.runs, history, campaign.keys.name, datetime.now(UTC), after_s, folders)


def tidy_up(schedule: Schedule, history: Sequence[PastRun]) -> dict[str, Any]:
    """Fields of the journal's last entry. Neither part can change a verdict."""
    found: dict[str, Any] = {"flags": [], "pruned": [], "remarks": []}
    try:
        own = [past for past in history if past.result["labels"].get(CAMPAIGN) == schedule.campaign.keys.name]
        flags = [flag for flag in flags_of(own) if flag["kind"] in _UNSEEN_IN_ONE_NIGHT]
        found["flags"] = [{key: flag[key] for key in ("kind", "rig", "test", "source", "words")} for flag in flags]
    except Exception as error:
        found["remarks"].append(f"No trends are shown: {type(error).__name__}: {error}")
    try:
        found["pruned"] = prune(schedule.options.runs, runs_to_prune(schedule, history))
    except FileError as error:
        found["remarks"].append(f"Pruning was given up: {error}")
    return found
