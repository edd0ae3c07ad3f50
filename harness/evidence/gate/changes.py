"""What changed since the last release, from that release's own answer."""

from collections.abc import Iterator, Mapping
from typing import Any

from twinrig.evidence.gate.answer import short

_IDENTITIES = ("build", "policy_version", "policy_fingerprint", "posterior_sha256", "asset_id", "commits", "firmware")


def changes_since(previous: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **{key: previous[key] for key in ("decided_at", "decision", "source")},
        "build": previous["subject"].get("build"),
        "differences": list(_differences(previous, current)),
    }


def _differences(previous: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    for key in _IDENTITIES:
        if (before := previous["subject"].get(key)) != (after := current["subject"][key]):
            yield f"{key}: {_shown(key, before)} became {_shown(key, after)}"
    for noun, key in (("requirement", "requirements"), ("known issue", "known_issues")):
        old, new = ({row["id"]: row for row in answer[key]} for answer in (previous, current))
        yield from (f"the {noun} {name} is new" for name in new if name not in old)
        yield from (f"the {noun} {name} was dropped" for name in old if name not in new)
        for name in (name for name in new if name in old):
            for field in ("status", "listed", "text", "hardware_runs_needed", "summary", "blocking"):
                if old[name].get(field) != new[name].get(field):
                    yield f"the {noun} {name}: {field} was {old[name].get(field)!r}, and is {new[name].get(field)!r}"
    ran, runs = ({test["scenario"] for test in answer["repeats"]} for answer in (previous, current))
    yield from (f"the scenario {name} is no longer run" for name in sorted(ran - runs))
    yield from (f"the scenario {name} is new" for name in sorted(runs - ran))


def _shown(key: str, value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{axis} {short(sha256)}" for axis, sha256 in value.items())
    if isinstance(value, list):
        return ", ".join(_shown(key, item) for item in value) or "none"
    return (
        "none" if value is None else short(value) if key.endswith(("fingerprint", "sha256", "commits")) else str(value)
    )
