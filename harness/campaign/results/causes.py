"""Groups the jobs that did not pass by their first reason, ignoring numbers that vary from run to run."""

import hashlib
import re
from collections.abc import Mapping, Sequence

from twinrig.campaign.results.model import Cause, JobResult, Note

# Hexadecimal error codes and the digits in a name, such as can0 or bench-2, are kept: they tell causes apart.
_NUMBER = re.compile(r"(?<![\w.-])[-+]?(?!0x)\d+(\.\d+)?(e[-+]?\d+)?(?![\w-]|\.\d)|(?<=at )0x[0-9a-f]{8,}")
_RUN_NAME = re.compile(r"\S*\d{8}-\d{6}\.\d{3}-\S+")
_FAILED_CHECK = re.compile(r"(the check .*?) (?:failed|broke)(?= at )")  # earlier releases wrote "broke"
_MAX_MESSAGE_LENGTH = 200


def cause_id_of(outcome: str, reason: str) -> str:
    """Return a short id that is the same in every campaign run."""
    # Stored notes refer to these ids, so a failed check is hashed in the wording of earlier releases.
    check = _FAILED_CHECK.match(_first_line(reason))
    pattern = f"{check[1]} broke" if check else _without_numbers(reason)
    return hashlib.sha256(f"{outcome} {pattern}".encode(errors="replace")).hexdigest()[:7]


def group_by_cause(jobs: Sequence[JobResult], notes: Sequence[Note], known_since: Mapping[str, str]) -> list[Cause]:
    """Return the causes, in the order of their first jobs."""
    groups: dict[str, list[JobResult]] = {}
    for job in jobs:
        if job.cause:
            groups.setdefault(job.cause, []).append(job)
    causes = []
    for cause_id, members in groups.items():
        subjects = {cause_id, *(name for job in members for name in job.runs)}
        causes.append(
            Cause(
                id=cause_id,
                outcome=members[0].outcome,
                message=_common_message([job.reasons[0] for job in members]),
                jobs=[job.number for job in members],
                rigs=list(dict.fromkeys(job.rig for job in members)),
                notes=[note for note in notes if note.subject in subjects],
                since=known_since.get(cause_id),
            )
        )
    return causes


def _common_message(reasons: Sequence[str]) -> str:
    first, *others = dict.fromkeys(map(_first_line, reasons))
    if check := _FAILED_CHECK.match(first):
        return check[0]
    return _without_numbers(first) if others else first


def _without_numbers(reason: str) -> str:
    return _NUMBER.sub("…", _RUN_NAME.sub("…", _first_line(reason)))[:_MAX_MESSAGE_LENGTH]


def _first_line(reason: str) -> str:
    return reason.strip().partition("\n")[0]
