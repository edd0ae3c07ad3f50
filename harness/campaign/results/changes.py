"""Compares a run that did not pass with the last pass of the same test on the same rig."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import datetime

import numpy as np

from twinrig.analysis.history import CAMPAIGN, PastRun
from twinrig.analysis.run import open_run
from twinrig.campaign.results.model import Difference, LastPass
from twinrig.config.units import show
from twinrig.record.reader import IDENTITIES_FILE, read_json
from twinrig.record.verdict import Verdict
from twinrig.util.errors import FileError

_TOPIC_BY_PREFIX = {
    "device": "firmware",
    "label": "labels",
    "parameter": "parameters",
    "code": "code",
    "package": "code",
    "scenario": "scenario",
    "rig": "rig",
}
_NOTABLE_CHANGE_DEGC = 3.0
_MAX_CHANGES = 40


def compare_with_last_pass(run: PastRun, history: Sequence[PastRun]) -> LastPass | None:
    """Return the differences, or None if the test has never passed on that rig. `history` is oldest first."""
    passes = [
        past
        for past in history
        if past.result.verdict == Verdict.PASS
        and past.result.started < run.result.started
        and past.test_key == run.test_key
    ]
    if not passes:
        return None
    # Prefer the same seed. Otherwise a test that always fails with one seed would look like a new regression.
    passed = next((past for past in reversed(passes) if past.result.seed == run.result.seed), passes[-1])
    changes = [*_changed_settings(passed, run), *_changed_commit(passed, run)]
    unchanged = (_recorded_topics(passed) & _recorded_topics(run)) - {change.topic for change in changes}
    return LastPass(
        run=passed.name,
        started=passed.result.started,
        differences=[*changes[:_MAX_CHANGES], *_temperatures(passed, run), _previous_runs(passed, run, history)],
        omitted_count=len(changes[_MAX_CHANGES:]),
        unchanged_topics=[topic for topic in dict.fromkeys(_TOPIC_BY_PREFIX.values()) if topic in unchanged],
    )


def _difference(topic: str, key: str, before: object, after: object, changed: bool = True) -> Difference:
    return Difference(topic=topic, key=key, before=str(before), after=str(after), changed=changed)


def _recorded_topics(run: PastRun) -> set[str]:
    return {_TOPIC_BY_PREFIX[key.partition(".")[0]] for key in run.settings}


def _changed_settings(passed: PastRun, run: PastRun) -> Iterator[Difference]:
    if passed.result.seed != run.result.seed:
        yield _difference("scenario", "seed", passed.result.seed, run.result.seed)
    unknown_topics = {"firmware", "parameters"} - _recorded_topics(run)  # the run never reached its drive
    for prefix, topic in _TOPIC_BY_PREFIX.items():
        for key in sorted(key for key in passed.settings | run.settings if key.partition(".")[0] == prefix):
            before, after = (past.settings.get(key, "not set") for past in (passed, run))
            if before != after and topic not in unknown_topics and key != f"label.{CAMPAIGN}":
                yield _difference(topic, key.partition(".")[2], before, after)


def _changed_commit(passed: PastRun, run: PastRun) -> Iterator[Difference]:
    before, after = _commit_of(passed), _commit_of(run)
    if before and after and before != after:
        yield _difference("code", "git commit", before, after)


def _commit_of(run: PastRun) -> str | None:
    git = run.path and (read_json(run.path / IDENTITIES_FILE) or {}).get("git")
    return f"{git['commit'][:12]}{', modified' if git['modified'] else ''}" if git else None


def _temperatures(passed: PastRun, run: PastRun) -> Iterator[Difference]:
    before_degc, after_degc = _starting_temperatures_degc(passed), _starting_temperatures_degc(run)
    for signal in (signal for signal in after_degc if signal in before_degc):
        before, after = (show(round(side[signal], 1), "°C") for side in (before_degc, after_degc))
        is_notable = abs(after_degc[signal] - before_degc[signal]) >= _NOTABLE_CHANGE_DEGC
        yield _difference("temperature", f"{signal} at the start", before, after, is_notable)


def _starting_temperatures_degc(run: PastRun) -> dict[str, float]:
    with contextlib.suppress(FileError):
        if run.path:
            signals = open_run(run.path).signals
            recorded = {name: signals[name] for name in signals if name.endswith(".temperature")}
            finite = {name: values[np.isfinite(values)] for name, values in recorded.items()}
            return {name: float(values[0]) for name, values in finite.items() if len(values)}
    return {}


def _previous_runs(passed: PastRun, run: PastRun, history: Sequence[PastRun]) -> Difference:
    """Compare what ran on the rig just before each of the two runs."""
    on_rig = [past for past in history if (past.result.rig, past.result.form) == (run.result.rig, run.result.form)]
    names, descriptions = [], []
    for started in (passed.result.started, run.result.started):
        if previous := next((past.result for past in reversed(on_rig) if past.result.started < started), None):
            gap = datetime.fromisoformat(started) - datetime.fromisoformat(previous.started)
            names.append(f"{previous.title} ({previous.verdict})")
            descriptions.append(f"{names[-1]}, started {_describe_gap(gap.total_seconds())} earlier")
        else:
            names.append("none")
            descriptions.append("none recorded")
    return _difference("previous run", "on this rig", descriptions[0], descriptions[1], names[0] != names[1])


def _describe_gap(gap_s: float) -> str:
    for unit_s, unit in ((86_400, "d"), (3600, "h"), (60, "min")):
        if gap_s >= unit_s:
            return f"{gap_s / unit_s:.3g} {unit}"
    return f"{gap_s:.3g} s"
