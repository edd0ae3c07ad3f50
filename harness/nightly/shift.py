"""What the lanes of one sitting share."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from twinrig.bench.options import BEGAN_VARIABLE
from twinrig.evidence.nights.night import LOGS_FOLDER, Night
from twinrig.nightly.archive import Archive
from twinrig.nightly.schedule import Job, Schedule


@dataclass
class Shift:
    schedule: Schedule
    night: Night
    archive: Archive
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
