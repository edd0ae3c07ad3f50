"""The runs of a folder as a campaign knows them: read once, and then only as they appear or change."""

import contextlib
import os
import threading
from pathlib import Path

from twinrig.evidence.history import CAMPAIGN, JOB, NIGHT, PastRun, read_history
from twinrig.evidence.record import RESULT_FILE, read_json
from twinrig.files.errors import FileError


class Archive:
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
