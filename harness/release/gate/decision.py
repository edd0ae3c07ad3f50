"""The decision. It runs no code that a file names, writes nothing, and holds no absolute path.

What changed since the last release, from that release's own answer.

The files that hold a decision, in a folder and in a bundle alike.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from twinrig.ledger.summary import describe_risk
from twinrig.record.verdict import RULES_VERSION
from twinrig.release.gate import commands, traceability
from twinrig.release.gate.answer import HARDWARE, SOURCES, CriterionResult, Gap, short, strength
from twinrig.release.gate.criteria.authority import asked_limits, expiry, reached, sound_pilots
from twinrig.release.gate.definitions import examine_runs
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.integrity import check_policy_file
from twinrig.release.gate.inventory import search
from twinrig.release.gate.narrowing import narrow
from twinrig.release.gate.profiles import answer_build, answer_transfer
from twinrig.release.gate.run_evidence import DAMAGE
from twinrig.release.gate.waivers import describe_waivers, excuse_runs, waived
from twinrig.release.requirements import read_requirements
from twinrig.schema.manifest import Manifest, load_manifest
from twinrig.util.documents import FORMAT, plain, read_stored
from twinrig.util.errors import FileError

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


def decide(
    manifest_path: str | os.PathLike[str],
    runs_dir: str | os.PathLike[str],
    now: datetime | str | None = None,
    progress: Callable[[str], None] = lambda _: None,
    policy: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Given an answer's `decided_at` as `now`, it gives that answer again. Raises FileError for a bad manifest."""
    manifest, root = load_manifest(manifest_path), Path(runs_dir).absolute()
    if root.exists() and not root.is_dir():
        raise FileError(f"{runs_dir}: is a file. Give the folder that holds the runs.")
    keys, listed_in, last = manifest.keys, _beside(manifest, "requirements"), _beside(manifest, "previous")
    listed, previous = read_requirements(listed_in) if listed_in else [], read_stored(last, "gate") if last else None
    case = EvidenceSet.gather(keys, search(root, progress), _moment(now))
    examine_runs(case)
    excuse_runs(case)
    answers, general = (answer_transfer if keys.profile == "transfer" else answer_build)(case, listed)
    policy_file = {"policy_file": check_policy_file(case, general, Path(policy))} if policy else {}
    for answer in answers:
        answer.waived = answer.number in waived(case, "question")
    rows = traceability.matrix(case, listed, waived(case, "requirement"))
    outcome = _conclude(case, [*answers, general])
    document = {
        "format": FORMAT,
        "kind": "gate",
        "rules_version": RULES_VERSION,
        "created": case.now.isoformat(),
        **outcome,
        "decided_at": case.now.isoformat(),
        "profile": keys.profile,
        "subject": _subject(case, manifest) | policy_file,
        "answers": [answer.stored() for answer in answers],
        "requirements": rows,
        "repeats": traceability.repeats(case.driven),
        "runs": [attempt.stored() for attempt in case.attempts],
        "analyses": [analysis.stored() for analysis in case.analyses if not analysis.content.get("is_gone")],
        "set_aside": case.set_aside,
        "waivers": describe_waivers(case, answers, rows),
        "known_issues": [issue.model_dump() for issue in keys.known_issues],
        "risks": [{"entry": risk.number, "text": describe_risk(risk)} for risk in case.inventory.risks],
        "changes": None,
        "inputs": [
            *({"root": "manifest", "path": name} for name in (keys.requirements, keys.previous) if name),
            *({"root": "runs", "path": name} for name in sorted(set(case.inventory.inputs))),
        ],
    }
    try:
        document["changes"] = changes_since(previous, document) if previous else None
    except DAMAGE:
        raise FileError(f"{last}: is not a whole answer of the gate. Give the last release's gate.json.") from None
    return dict(plain(document))


def _moment(now: datetime | str | None) -> datetime:
    moment = datetime.fromisoformat(now) if isinstance(now, str) else now or datetime.now(UTC)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).astimezone(UTC).replace(microsecond=0)


def _beside(manifest: Manifest, key: str) -> Path | None:
    if not (given := getattr(manifest.keys, key)):
        return None
    if not (path := manifest.document.path.parent / str(given)).is_file():
        raise manifest.document.error(
            (key,), f"is {given}, but there is no file {path}. It is relative to the manifest."
        )
    return path


def _conclude(case: EvidenceSet, answers: Sequence[CriterionResult]) -> dict[str, Any]:
    obstacles = [(answer, gap) for answer in answers for gap in answer.obstacles]
    unproved = [(answer, gap) for answer in answers for gap in answer.needs_hardware]
    source = min((source for answer in answers for source in answer.sources), key=strength, default=SOURCES[0])
    if not unproved and source != HARDWARE:  # every requirement is waived, say
        unproved.append((answers[-1], Gap("a run that passed on hardware", commands.run(case.keys))))
    reaching = {run.source for run in sound_pilots(case) if reached(case, run) == asked_limits(case)}
    if reaching and HARDWARE not in reaching and not unproved:
        what = "only pilots that were not on hardware reached the speed and payload that are asked for"
        obstacles.append((answers[-1], Gap(what, commands.run(case.keys, "PILOT_SCENARIO"), narrowable=True)))
    narrower = None
    if obstacles and all(gap.narrowable for _, gap in obstacles):
        try:
            narrower = narrow(case, SOURCES[0] if unproved else HARDWARE)
        except DAMAGE:  # its map is damaged, and that was waived
            narrower = None
    if obstacles and not narrower:
        decision = "refusal"
        if not any(answer.sources for answer in answers):  # nothing passed, so it rests on what was attempted
            source = min((attempt.source for attempt in case.attempts), key=strength, default=source)
    else:
        decision = "rehearsal" if unproved else "narrower" if narrower else "release"
    lapses = expiry(case) if decision in ("release", "narrower") else None
    return {
        "decision": decision,
        "source": source,
        "narrower": narrower,
        "expires": lapses.isoformat(timespec="seconds") if lapses else None,
        "missing": [{"question": answer.number or None, **gap.stored()} for answer, gap in obstacles],
        "caveats": [caveat for answer in answers for caveat in answer.caveats] or None,
        "needs_hardware": [{"question": answer.number or None, **gap.stored()} for answer, gap in unproved],
    }


def _subject(case: EvidenceSet, manifest: Manifest) -> dict[str, Any]:
    keys, identities = case.keys, [attempt.identities for attempt in case.attempts]
    posteriors = case.posteriors if keys.profile == "transfer" else {}
    devices = [device for found in identities for device in (found.get("devices") or {}).values()]
    return {
        **{key: getattr(keys, key) for key in ("policy_version", "policy_fingerprint", "build", "asset_id")},
        "posterior_sha256": posteriors if len(posteriors) > 1 else next(iter(posteriors.values()), None),
        "manifest_sha256": manifest.sha256,
        "window_from": case.window_from.isoformat() if case.window_from else None,
        "commits": sorted({found["git"]["commit"] for found in identities if found.get("git")}),
        "firmware": sorted({str(device["firmware"]) for device in devices if device.get("firmware")}),
    }
