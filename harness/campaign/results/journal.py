"""The append-only journal of a campaign run. All its reports can be rebuilt from the journal."""

import itertools
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from twinrig.campaign.results.model import (
    AttemptEnded,
    AttemptStarted,
    ExecutionEnded,
    ExecutionStarted,
    JobsDropped,
    JournalEntry,
    RigQuarantined,
    RunScheduled,
)
from twinrig.util.documents import file_stem
from twinrig.util.errors import FileError
from twinrig.util.journal import append_entry, read_entries

NIGHTS_FOLDER, JOURNAL_FILE, LOGS_FOLDER, LATEST_LINK = "nights", "journal.jsonl", "logs", "latest"
_ENTRY_MODELS: dict[str, type[JournalEntry]] = {
    model.EVENT: model
    for model in (
        RunScheduled,
        ExecutionStarted,
        AttemptStarted,
        AttemptEnded,
        JobsDropped,
        RigQuarantined,
        ExecutionEnded,
    )
}
_Entry = TypeVar("_Entry", bound=JournalEntry)


def campaign_folder_of(runs: Path, campaign: str) -> Path:
    return runs.absolute() / NIGHTS_FOLDER / file_stem(campaign)


def campaign_run_folders(campaign_folder: Path) -> list[Path]:
    """Return the folders of a campaign's runs, oldest first."""
    journals = campaign_folder.glob(f"*/{JOURNAL_FILE}")
    return sorted(path.parent for path in journals if path.parent.name != LATEST_LINK)


class CampaignRun:
    """A campaign run's folder and journal. It is thread-safe."""

    def __init__(self, folder: Path) -> None:
        """Read the journal, and skip events that this release does not know. Raises FileError."""
        self.folder, self.name, self.runs = folder, folder.name, folder.parents[2]
        self._path = folder / JOURNAL_FILE
        self._entries = [
            model.parse(content, self._path)
            for content in read_entries(self._path)
            if (model := _ENTRY_MODELS.get(str(content.get("event"))))
        ]
        self._lock = threading.Lock()

    @classmethod
    def create(cls, campaign_folder: Path, schedule: RunScheduled) -> "CampaignRun":
        """Create a folder that is named after the time, and record the schedule in it. Raises FileError."""
        timestamp = f"{datetime.now(UTC):%Y%m%dT%H%M%S}"
        names = itertools.chain([timestamp], (f"{timestamp}-{number}" for number in itertools.count(2)))
        folder = next(campaign_folder / name for name in names if not (campaign_folder / name).exists())
        try:
            (folder / LOGS_FOLDER).mkdir(parents=True)
        except OSError as error:
            raise FileError(f"{folder}: cannot be created: {error.strerror}. Free space, or give --runs.") from error
        campaign_run = cls(folder)
        campaign_run.record(schedule)
        return campaign_run

    def record(self, entry: JournalEntry) -> None:
        """Append an entry, and flush it to the disk. Raises FileError."""
        with self._lock:
            written = append_entry(self._path, "journal", {"event": entry.EVENT, **entry.to_json()})
            self._entries.append(entry.model_copy(update={"created": written["created"]}))

    def entries_of(self, model: type[_Entry], *, last_execution: bool = False) -> list[_Entry]:
        entries = list(self._entries)
        if last_execution:
            starts = (index for index, entry in enumerate(entries) if isinstance(entry, ExecutionStarted))
            entries = entries[max(starts, default=0) :]
        return [entry for entry in entries if isinstance(entry, model)]

    @property
    def entry_count(self) -> int:
        return len(self._entries)

    @property
    def has_schedule(self) -> bool:
        """False if the campaign was killed before it wrote its first entry."""
        return bool(self.entries_of(RunScheduled))

    @property
    def schedule(self) -> RunScheduled:
        return self.entries_of(RunScheduled)[0]

    @property
    def ending(self) -> ExecutionEnded | None:
        """The end of the last execution, or None if that is still running or was killed."""
        return next(iter(self.entries_of(ExecutionEnded, last_execution=True)), None)

    @property
    def is_finished(self) -> bool:
        return bool(self.ending and not self.ending.interruption)

    def attempts(self) -> dict[int, list[AttemptEnded]]:
        """Return, by job number, the attempts that ended with an outcome."""
        attempts: dict[int, list[AttemptEnded]] = {}
        for attempt in self.entries_of(AttemptEnded):
            if attempt.outcome is not None:
                attempts.setdefault(attempt.job, []).append(attempt)
        return attempts

    def open_attempts(self) -> list[AttemptStarted]:
        ended = {attempt.attempt_id for attempt in self.entries_of(AttemptEnded)}
        return [attempt for attempt in self.entries_of(AttemptStarted) if attempt.attempt_id not in ended]

    def completed_jobs(self) -> set[int]:
        """Return the jobs that will not run again. Only an interrupted job is retried, and only once."""
        return {job for job, own in self.attempts().items() if len(own) > 1 or not own[0].was_interrupted}
