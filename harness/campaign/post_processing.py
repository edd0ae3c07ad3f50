"""Looks for trends and prunes old runs, after a campaign's last job. Neither step can change a verdict."""

from collections.abc import Sequence
from datetime import UTC, datetime

from twinrig.analysis.history import CAMPAIGN, PastRun
from twinrig.campaign.results.model import ExecutionEnded, TrendFlag
from twinrig.campaign.results.retention import prunable, prune
from twinrig.campaign.schedule import Schedule
from twinrig.campaign.trends.alerts import flags_of
from twinrig.util.errors import FileError

_REPORTED_FLAGS = ("eroding", "stepped", "flaky")  # the others are evident from a campaign run's own results


def runs_to_prune(schedule: Schedule, history: Sequence[PastRun]) -> list[PastRun]:
    """Return the runs that the campaign's `prune` keys allow to be deleted. Raises FileError."""
    campaign = schedule.campaign
    if (after_s := campaign.keys.prune.after) is None:
        return []
    folders = [campaign.folder, *(campaign.folder / name for name in campaign.keys.prune.cited_in)]
    return prunable(schedule.options.runs, history, campaign.keys.name, datetime.now(UTC), after_s, folders)


def post_process(schedule: Schedule, history: Sequence[PastRun]) -> ExecutionEnded:
    """Run both steps, and return the journal's last entry. An error in either step becomes a remark."""
    ending = ExecutionEnded(interruption=None, flags=[], pruned=[], remarks=[])
    try:
        own = [past for past in history if past.result.labels.get(CAMPAIGN) == schedule.campaign.keys.name]
        ending.flags = [
            TrendFlag(kind=flag.kind, rig=flag.rig, test=flag.test, source=flag.source, message=flag.message)
            for flag in flags_of(own)
            if flag.kind in _REPORTED_FLAGS
        ]
    except Exception as error:
        ending.remarks.append(f"No trends are shown: {type(error).__name__}: {error}")
    try:
        ending.pruned = prune(schedule.options.runs, runs_to_prune(schedule, history))
    except FileError as error:
        ending.remarks.append(f"Pruning failed: {error}")
    return ending
