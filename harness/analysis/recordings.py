"""A run as data about a machine, which an analysis and the gate must read alike."""

import hashlib
from pathlib import Path

from twinrig.record.reader import PLAN_FILE, RunFolder
from twinrig.record.streams import SIGNALS_FILE
from twinrig.util.documents import sha256_of
from twinrig.util.reason_codes import ReasonCode


def recording_sha256(folder: Path) -> str | None:
    """None if the run lacks its plan or its signals."""
    files = [folder / name for name in (PLAN_FILE, SIGNALS_FILE)]
    if not all(path.is_file() for path in files):
        return None
    return hashlib.sha256("".join(map(sha256_of, files)).encode()).hexdigest()


def machine_trips(record: RunFolder) -> list[str]:
    """A tripped limit or a drive's fault is the machine's doing, as a signal or a lost port is not."""
    return [event["reason"] for event in record.events_of("aborted") if event["code"] == ReasonCode.AXIS_TRIPPED]
