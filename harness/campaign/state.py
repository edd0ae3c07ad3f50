"""What the lanes of one sitting share.

The runs of a folder as a campaign knows them: read once, and then only as they appear or change.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from twinrig.analysis.history import CAMPAIGN, JOB, NIGHT, PastRun, read_history
from twinrig.campaign.results.journal import LOGS_FOLDER, CampaignRun
from twinrig.campaign.schedule import Job, Schedule
from twinrig.record.reader import RESULT_FILE, read_json
from twinrig.runner.options import BEGAN_VARIABLE
from twinrig.util.errors import FileError


class RunIndex:
    """Any thread may ask it."""

    def __init__(self, runs: Path) -> None:
        self._runs, self._lock = runs, threading.Lock()
        self._written_ns = self._times_written()
        self._known = {past.name: past for past in read_history(runs)[0]}

    def history(self) -> list[PastRun]:
        """Oldest first."""
        with self._lock:
            written_ns = self._times_written()
            for name in (name for name in written_ns if written_ns[name] != self._written_ns.get(name)):
                with contextlib.suppress(FileError):  # a later release wrote it
                    if result := read_json(self._runs / name / RESULT_FILE):
                        self._known[name] = PastRun(name, result, self._runs / name)
            self._written_ns = written_ns
            return sorted(self._known.values(), key=lambda past: (past.result["started"], past.name))

    def runs_of(self, campaign: str, night: str, mark: str) -> list[Path]:
        """Those that one try of a test began. Campaigns that one timer starts have nights of the same name."""
        own = {CAMPAIGN: campaign, NIGHT: night, JOB: mark}.items()
        return [past.path for past in self.history() if past.path and own <= past.result["labels"].items()]

    def _times_written(self) -> dict[str, tuple[int, int]]:
        found = {}
        for name in os.listdir(self._runs) if self._runs.is_dir() else ():
            with contextlib.suppress(OSError):
                status = os.stat(os.path.join(self._runs, name, RESULT_FILE))
                found[name] = (status.st_mtime_ns, status.st_size)
        return found


@dataclass
class CampaignState:
    schedule: Schedule
    night: CampaignRun
    archive: RunIndex
    lock: int  # the campaign's, which its children hold too
    deadline_s: float  # on the monotonic clock
    tell: Callable[[str], None]
    interrupted: threading.Event = field(default_factory=threading.Event)
    doing: dict[str, str] = field(default_factory=dict)  # by rig
    unstopped: dict[str, Job] = field(default_factory=dict)  # by rig: what a killed sitting may have left running

    @property
    def left_s(self) -> float:
        return self.deadline_s - time.monotonic()

    @property
    def environment(self) -> dict[str, str]:
        """So that a `twinrig stop` between two tests reaches the second."""
        return {BEGAN_VARIABLE: str(self.schedule.options.began_ns)}

    def stem_for(self, name: str) -> Path:
        return self.night.folder / LOGS_FOLDER / name
