"""Lists the changes since the previous release, from the two decisions."""

from collections.abc import Iterator, Mapping, Sequence

from twinrig.release.gate.answer import short_hash
from twinrig.release.gate.document import Changes, GateDocument, KnownIssueRow, RequirementRow

_SUBJECT_KEYS = ("build", "policy_version", "policy_fingerprint", "posterior_sha256", "asset_id", "commits", "firmware")
_REQUIREMENT_KEYS = ("status", "listed", "text", "hardware_runs_needed")
_ISSUE_KEYS = ("summary", "blocking")
_Rows = Sequence[RequirementRow | KnownIssueRow]


def changes_since(previous: GateDocument, current: GateDocument) -> Changes:
    return Changes(
        decided_at=previous.decided_at,
        decision=previous.decision,
        source=previous.source,
        build=previous.subject.build,
        differences=list(_differences(previous, current)),
    )


def _differences(previous: GateDocument, current: GateDocument) -> Iterator[str]:
    for key in _SUBJECT_KEYS:
        if (before := getattr(previous.subject, key)) != (after := getattr(current.subject, key)):
            yield f"{key}: {_show_value(key, before)} became {_show_value(key, after)}"
    yield from _row_differences("requirement", previous.requirements, current.requirements, _REQUIREMENT_KEYS)
    yield from _row_differences("known issue", previous.known_issues, current.known_issues, _ISSUE_KEYS)
    old, new = ({test.scenario for test in gate.repeats} for gate in (previous, current))
    yield from (f"the scenario {name} is no longer run" for name in sorted(old - new))
    yield from (f"the scenario {name} is new" for name in sorted(new - old))


def _row_differences(noun: str, previous: _Rows, current: _Rows, keys: Sequence[str]) -> Iterator[str]:
    old, new = ({row.id: row for row in rows} for rows in (previous, current))
    yield from (f"the {noun} {name} is new" for name in new if name not in old)
    yield from (f"the {noun} {name} was dropped" for name in old if name not in new)
    for name in (name for name in new if name in old):
        for key in keys:
            if (before := getattr(old[name], key)) != (after := getattr(new[name], key)):
                yield f"the {noun} {name}: {key} was {before!r}, and is {after!r}"


def _show_value(key: str, value: str | list[str] | Mapping[str, str | None] | None) -> str:
    if value is None:
        return "none"
    if isinstance(value, str):
        return short_hash(value) if key.endswith(("fingerprint", "sha256", "commits")) else value
    if isinstance(value, list):
        return ", ".join(_show_value(key, item) for item in value) or "none"
    return ", ".join(f"{axis} {short_hash(sha256)}" for axis, sha256 in value.items())
