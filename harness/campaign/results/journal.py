"""One night of a campaign, as its journal tells it. Every page of the night can be made again from that."""

import itertools
import threading
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from twinrig.util.documents import file_stem
from twinrig.util.errors import FileError
from twinrig.util.journal import append_entry, read_entries

NIGHTS_FOLDER, JOURNAL_FILE, LOGS_FOLDER, LATEST = "nights", "journal.jsonl", "logs", "latest"
NOT_RUN = "not run"
Entry = dict[str, Any]


def folder_of_campaign(runs: Path, campaign: str) -> Path:
    return runs.absolute() / NIGHTS_FOLDER / file_stem(campaign)


def nights_in(campaign_folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path.parent for path in campaign_folder.glob(f"*/{JOURNAL_FILE}") if path.parent.name != LATEST)


class CampaignRun:
    """Any thread may record in it."""

    def __init__(self, folder: Path) -> None:
        """Raises FileError."""
        self.folder, self.name, self.runs = folder, folder.name, folder.parents[2]
        self._entries = read_entries(folder / JOURNAL_FILE)
        self._lock = threading.Lock()

    @classmethod
    def begin(cls, campaign_folder: Path, schedule: Mapping[str, Any]) -> "CampaignRun":
        stamp = f"{datetime.now(UTC):%Y%m%dT%H%M%S}"
        names = (stamp + f"-{number}" * (number > 1) for number in itertools.count(1))
        folder = next(campaign_folder / name for name in names if not (campaign_folder / name).exists())
        try:
            (folder / LOGS_FOLDER).mkdir(parents=True)
        except OSError as error:
            raise FileError(f"{folder}: cannot be made: {error.strerror}. Free space, or give --runs.") from error
        night = cls(folder)
        night.record("scheduled", **schedule)
        return night

    def record(self, event: str, **fields: Any) -> Entry:
        with self._lock:
            self._entries.append(append_entry(self.folder / JOURNAL_FILE, "journal", {"event": event, **fields}))
            return self._entries[-1]

    def events(self, event: str, *, of_last_sitting: bool = False) -> list[Entry]:
        """A night that is resumed has a further sitting."""
        entries = list(self._entries)
        if of_last_sitting:
            entries = entries[max((n for n, entry in enumerate(entries) if entry["event"] == "sitting"), default=0) :]
        return [entry for entry in entries if entry["event"] == event]

    @property
    def length(self) -> int:
        return len(self._entries)

    @property
    def schedule(self) -> Entry:
        """Empty if the campaign died before writing it."""
        return next(iter(self.events("scheduled")), {})

    @property
    def ending(self) -> Entry | None:
        """None while it goes on, and after a death."""
        return next(iter(self.events("closed", of_last_sitting=True)), None)

    @property
    def is_finished(self) -> bool:
        return bool(self.ending and not self.ending["interruption"])

    def tries(self) -> dict[int, list[Entry]]:
        """By job, those that have ended and were more than a start-up."""
        found: dict[int, list[Entry]] = {}
        for entry in self.events("ended"):
            if entry["outcome"]:
                found.setdefault(entry["job"], []).append(entry)
        return found

    def open_tries(self) -> list[Entry]:
        ended = {entry["mark"] for entry in self.events("ended")}
        return [entry for entry in self.events("began") if entry["mark"] not in ended]

    def settled_jobs(self) -> set[int]:
        """A test that was cut short from outside gets one more try. No other is ever run again."""
        return {job for job, tries in self.tries().items() if len(tries) > 1 or not tries[0]["was_cut"]}
