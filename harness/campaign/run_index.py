"""A cache of the results in a folder of runs, which reads only those that are new or have changed."""

import contextlib
import os
import threading
from pathlib import Path

from twinrig.analysis.history import CAMPAIGN, JOB, NIGHT, PastRun, read_history
from twinrig.record.reader import RESULT_FILE, read_result
from twinrig.util.errors import FileError


class RunIndex:
    """The results of all runs in a folder. It is thread-safe."""

    def __init__(self, runs: Path) -> None:
        self._runs, self._lock = runs, threading.Lock()
        self._versions = self._result_versions()
        self._known = {past.name: past for past in read_history(runs)[0]}

    def history(self) -> list[PastRun]:
        """Return the runs, oldest first."""
        with self._lock:
            versions = self._result_versions()
            for name in (name for name in versions if versions[name] != self._versions.get(name)):
                with contextlib.suppress(FileError):  # a later release wrote it
                    if result := read_result(self._runs / name):
                        self._known[name] = PastRun(name, result, self._runs / name)
            self._versions = versions
            return sorted(self._known.values(), key=lambda past: (past.result.started, past.name))

    def folders_of(self, campaign: str, campaign_run: str, attempt_id: str) -> list[Path]:
        """Return an attempt's run folders. Campaigns that start in the same second have runs of the same name."""
        labels = {CAMPAIGN: campaign, NIGHT: campaign_run, JOB: attempt_id}.items()
        return [past.path for past in self.history() if past.path and labels <= past.result.labels.items()]

    def _result_versions(self) -> dict[str, tuple[int, int]]:
        """Return the modification time and size of each run's result file."""
        versions = {}
        for name in os.listdir(self._runs) if self._runs.is_dir() else ():
            with contextlib.suppress(OSError):
                status = os.stat(os.path.join(self._runs, name, RESULT_FILE))
                versions[name] = (status.st_mtime_ns, status.st_size)
        return versions
