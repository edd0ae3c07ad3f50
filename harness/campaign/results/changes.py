"""What differs between a red run and the last pass of the same test on the same rig."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from twinrig.analysis.history import CAMPAIGN, TEST, PastRun
from twinrig.analysis.run import open_run
from twinrig.config.units import show
from twinrig.record.reader import IDENTITIES_FILE, read_json
from twinrig.record.verdict import Verdict
from twinrig.util.errors import FileError

_TOPICS = {
    "device": "firmware",
    "label": "labels",
    "parameter": "parameters",
    "code": "code",
    "package": "code",
    "scenario": "scenario",
    "rig": "rig",
}
_NOTABLE_DEGC = 3.0
_MOST_CHANGES = 40


def identity_of(past: PastRun) -> tuple[str | None, ...]:
    """The same for all repeats of one test on one rig."""
    return past.result["rig"], past.result["form"], past.test, past.result["labels"].get(TEST)


def changes_since_last_pass(red: PastRun, history: Sequence[PastRun]) -> dict[str, Any] | None:
    """`history` is oldest first. None if the test has never passed there."""
    passes = [
        past
        for past in history
        if past.result["verdict"] == Verdict.PASS and _is_before(past, red) and identity_of(past) == identity_of(red)
    ]
    if not passes:
        return None
    # With its own seed if there is one, or a test that one seed always breaks would seem to have just turned red.
    last = next((past for past in reversed(passes) if past.result["seed"] == red.result["seed"]), passes[-1])
    changes = [*_changed_settings(last, red), *_changed_commit(last, red)]
    rows = [*changes[:_MOST_CHANGES], *_temperatures(last, red), _runs_before(last, red, history)]
    return {
        "run": last.name,
        "started": last.result["started"],
        "rows": rows,
        "left_out": len(changes[_MOST_CHANGES:]),
        "unchanged": [
            topic for topic in _topics_known(last, red) if topic not in {change["topic"] for change in changes}
        ],
    }


def _is_before(one: PastRun, other: PastRun) -> bool:
    return bool(one.result["started"] < other.result["started"])


def _row(topic: str, key: str, before: object, after: object, is_changed: bool = True) -> dict[str, Any]:
    return {"topic": topic, "key": key, "before": str(before), "after": str(after), "changed": is_changed}


def _topics_known(last: PastRun, red: PastRun) -> list[str]:
    """A run that never reached its drive cannot tell whether that has changed."""
    found = [{_TOPICS[key.partition(".")[0]] for key in past.settings} for past in (last, red)]
    return [topic for topic in dict.fromkeys(_TOPICS.values()) if topic in found[0] & found[1]]


def _changed_settings(last: PastRun, red: PastRun) -> Iterator[dict[str, Any]]:
    if last.result["seed"] != red.result["seed"]:
        yield _row("scenario", "seed", last.result["seed"], red.result["seed"])
    unheard = {"firmware", "parameters"} - set(_topics_known(red, red))
    for prefix, topic in _TOPICS.items():
        for key in sorted(key for key in last.settings | red.settings if key.partition(".")[0] == prefix):
            before, after = (past.settings.get(key, "not set") for past in (last, red))
            if before != after and topic not in unheard and key != f"label.{CAMPAIGN}":
                yield _row(topic, key.partition(".")[2], before, after)


def _changed_commit(last: PastRun, red: PastRun) -> Iterator[dict[str, Any]]:
    before, after = _commit_of(last), _commit_of(red)
    if before and after and before != after:
        yield _row("code", "git commit", before, after)


def _commit_of(past: PastRun) -> str | None:
    git = past.path and (read_json(past.path / IDENTITIES_FILE) or {}).get("git")
    return git["commit"][:12] + ", modified" * git["modified"] if git else None


def _temperatures(last: PastRun, red: PastRun) -> Iterator[dict[str, Any]]:
    before, after = _starting_temperatures_degc(last), _starting_temperatures_degc(red)
    for signal in (signal for signal in after if signal in before):
        shown = (show(round(side[signal], 1), "°C") for side in (before, after))
        is_notable = abs(after[signal] - before[signal]) >= _NOTABLE_DEGC
        yield _row("temperature", f"{signal} at the start", next(shown), next(shown), is_notable)


def _starting_temperatures_degc(past: PastRun) -> dict[str, float]:
    with contextlib.suppress(FileError):
        if past.path:
            signals = open_run(past.path).signals
            known = {name: signals[name] for name in signals if name.endswith(".temperature")}
            return {name: float(v[np.isfinite(v)][0]) for name, v in known.items() if np.isfinite(v).any()}
    return {}


def _runs_before(last: PastRun, red: PastRun, history: Sequence[PastRun]) -> dict[str, Any]:
    """What the rig had just been through."""
    on_rig = [past for past in history if identity_of(past)[:2] == identity_of(red)[:2]]
    names, words = [], []
    for run in (last, red):
        if before := next((past for past in reversed(on_rig) if _is_before(past, run)), None):
            gap = datetime.fromisoformat(run.result["started"]) - datetime.fromisoformat(before.result["started"])
            names.append(f"{before.test} ({before.result['verdict']})")
            words.append(f"{names[-1]}, begun {_describe_gap(gap.total_seconds())} earlier")
        else:
            names.append("none")
            words.append("none on record")
    return _row("the run before", "on this rig", words[0], words[1], names[0] != names[1])


def _describe_gap(gap_s: float) -> str:
    size_s, unit = next((s, u) for s, u in ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s")) if gap_s >= s or s == 1)
    return f"{gap_s / size_s:.3g} {unit}"
