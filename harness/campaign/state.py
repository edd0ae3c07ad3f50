"""The state that a campaign's rig workers share during one execution."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from twinrig.campaign.child.launcher import ChildFiles
from twinrig.campaign.results.journal import LOGS_FOLDER, CampaignRun
from twinrig.campaign.run_index import RunIndex
from twinrig.campaign.schedule import Job, Schedule


@dataclass
class CampaignState:
    schedule: Schedule
    campaign_run: CampaignRun
    run_index: RunIndex
    lock_descriptor: int  # of the campaign's lock, which child processes inherit
    deadline_s: float  # on the monotonic clock
    log: Callable[[str], None]
    interrupted: threading.Event = field(default_factory=threading.Event)
    activities: dict[str, str] = field(default_factory=dict)  # by rig, for the progress line
    # By rig: the job of a killed execution that may have left a motor running.
    unconfirmed_stops: dict[str, Job] = field(default_factory=dict)

    @property
    def remaining_s(self) -> float:
        return self.deadline_s - time.monotonic()

    def child_files(self, name: str) -> ChildFiles:
        return ChildFiles(self.campaign_run.folder / LOGS_FOLDER / name)
