"""Facts about a recorded run on which analyses and the gate must agree."""

import hashlib
from pathlib import Path

from twinrig.record.events import RunAborted
from twinrig.record.reader import PLAN_FILE, RunFolder
from twinrig.record.streams import SIGNALS_FILE
from twinrig.util.documents import sha256_of
from twinrig.util.reason_codes import ReasonCode


def recording_sha256(folder: Path) -> str | None:
    """Return the hash of a run's plan and signals, or None if either is missing."""
    files = [folder / name for name in (PLAN_FILE, SIGNALS_FILE)]
    if not all(path.is_file() for path in files):
        return None
    return hashlib.sha256("".join(map(sha256_of, files)).encode()).hexdigest()


def axis_trips(record: RunFolder) -> list[str]:
    """Return the aborts that the equipment caused: tripped limits and drive faults, but not a lost port."""
    return [event.reason for event in record.events_of(RunAborted) if event.code == ReasonCode.AXIS_TRIPPED]
