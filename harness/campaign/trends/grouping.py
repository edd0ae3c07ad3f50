"""Sorts runs into what may be compared: one test on one rig, in one form and from one source, night by night.

The numbers of a run that are followed over nights.

What is on record as having changed between two runs.
"""

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from twinrig.analysis.history import EXPECTED, NIGHT, TEST, PastRun
from twinrig.record.verdict import Verdict

_CAMPAIGN_LEADS_NIGHTS = 3

_FEW_VALUES = 3


MARGIN = "margin"


class Night(NamedTuple):
    began: datetime
    name: str


class Bench(NamedTuple):
    rig: str
    source: str
    form: str


@dataclass
class Point:
    """The runs of one night that share a scenario and a firmware. Its seeds are repeats, and count once."""

    night: Night
    runs: list[PastRun]

    @cached_property
    def delivered(self) -> list[PastRun]:
        return [past for past in self.runs if is_delivered(past)]

    @property
    def firmware(self) -> str:
        return self.runs[-1].setup.firmware

    @property
    def scenario(self) -> str:
        return self.runs[-1].setup.scenario


@dataclass
class Subject:
    bench: Bench
    test: str
    points: list[Point]

    @cached_property
    def scenario(self) -> str:
        """As it is now. A run by hand with `--set` does not displace a campaign's."""
        recent = [point for point in self.points[-_CAMPAIGN_LEADS_NIGHTS:] if NIGHT in point.runs[0].result["labels"]]
        return (recent or self.points)[-1].scenario


def followed(history: Iterable[PastRun]) -> list[PastRun]:
    """A run that is meant to be red would be flagged every morning."""
    return [past for past in history if EXPECTED not in past.result["labels"]]


def is_delivered(past: PastRun) -> bool:
    return past.result["verdict"] in (Verdict.PASS, Verdict.FAIL)


def has_ticked(past: PastRun) -> bool:
    return bool(past.result.get("timing", {}).get("ticks"))


def nights_of(history: Iterable[PastRun]) -> dict[str, Night]:
    """By the name of each run."""
    known: dict[str, Night] = {}
    found = {}
    for past in history:
        with contextlib.suppress(ValueError):  # a folder whose plan was cut off has no date
            started = in_utc(past.result["started"])
            name = str(past.result["labels"].get(NIGHT) or started.date())
            if name not in known:
                known[name] = Night(_named_moment(name, started), name)
            found[past.name] = known[name]
    return found


def in_utc(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _named_moment(name: str, started: datetime) -> datetime:
    with contextlib.suppress(ValueError):
        return started if name == str(started.date()) else in_utc(name)
    return started


def benches_of(history: Sequence[PastRun]) -> dict[str, Bench]:
    """By the name of each run. One that never began could not find out its source, and goes with its neighbours."""
    sources = {(p.result["rig"], p.result["form"]): p.result["source"] for p in reversed(history) if has_ticked(p)}
    found = {}
    for past in history:
        rig, form = past.result["rig"], past.result["form"]
        if has_ticked(past):
            sources[rig, form] = past.result["source"]
        found[past.name] = Bench(rig, sources.get((rig, form), past.result["source"]), form)
    return found


def name_of(past: PastRun) -> str:
    node = past.result["labels"].get(TEST)
    return f"{node} ({past.test})" if node else past.test


def subjects_of(history: Sequence[PastRun]) -> list[Subject]:
    nights, benches = nights_of(history), benches_of(history)
    tests: dict[tuple[Bench, str], list[PastRun]] = defaultdict(list)
    for past in (past for past in history if past.name in nights):
        tests[benches[past.name], name_of(past)].append(past)
    subjects = []
    for (bench, test), runs in sorted(tests.items()):
        variants = [
            variant
            for alike in _side_by_side(runs, nights, lambda past: past.setup.scenario)
            for variant in _side_by_side(alike, nights, lambda past: past.setup.firmware if has_ticked(past) else None)
        ]
        for number, variant in enumerate(variants, 1):
            name = test if number == 1 else f"{test}, variant {number}"
            subjects.append(Subject(bench, name, points_of(variant, nights, lambda past: past.setup.scenario)))
    return subjects


def _side_by_side(
    runs: Sequence[PastRun], nights: Mapping[str, Night], key_of: Callable[[PastRun], str | None]
) -> list[list[PastRun]]:
    """Keys that follow one another stay together. Those that share several nights are variants, and are parted."""
    keys_by_night: dict[Night, set[str]] = defaultdict(set)
    for past in runs:
        if (key := key_of(past)) is not None:
            keys_by_night[nights[past.name]].add(key)
    shared = Counter(pair for keys in keys_by_night.values() for pair in itertools.permutations(keys, 2))
    rivals: dict[str, list[str]] = defaultdict(list)
    for (one, other), count in shared.items():
        rivals[one] += [other] * (count > 1)
    places: dict[str | None, int] = {None: 0}
    variants: dict[int, list[PastRun]] = defaultdict(list)
    for past in runs:
        if (key := key_of(past)) is not None and key not in places:
            taken = {places.get(rival) for rival in rivals[key]}
            places[key] = next(place for place in itertools.count() if place not in taken)
        variants[places[key]].append(past)
    return list(variants.values())


def points_of(
    runs: Iterable[PastRun], nights: Mapping[str, Night], key_of: Callable[[PastRun], str] = lambda _: ""
) -> list[Point]:
    """A run that never began knows no firmware, and joins the others of its night."""
    points: dict[tuple[Night, str, str], Point] = {}
    latest: dict[tuple[Night, str], Point] = {}
    for past in sorted(runs, key=lambda past: (nights[past.name], not has_ticked(past))):
        night, key = nights[past.name], key_of(past)
        if not has_ticked(past) and (night, key) in latest:
            latest[night, key].runs.insert(0, past)
        else:
            latest[night, key] = points.setdefault((night, key, past.setup.firmware), Point(night, []))
            latest[night, key].runs.append(past)
    return list(points.values())


def drive_parameters(past: PastRun) -> dict[str, str]:
    snapshots = past.result.get("parameters", {})
    return {f"{axis}.{name}": str(value) for axis, values in snapshots.items() for name, value in values.items()}


def readings_among(runs: Iterable[PastRun]) -> set[str]:
    """A snapshot may hold a voltage or a counter, which differs in most runs and is nobody's change."""
    seen = defaultdict(list)
    for past in runs:
        for name, value in drive_parameters(past).items():
            seen[name].append(value)
    return {name for name, values in seen.items() if len(set(values)) > max(_FEW_VALUES, len(values) / 2)}


def changes_between(before: PastRun, after: PastRun, readings: set[str]) -> list[str]:
    old, new = before.setup, after.setup
    found = [f"firmware {old.firmware or 'unknown'} to {new.firmware or 'unknown'}"] * (old.firmware != new.firmware)
    found += ["the scenario"] * (old.scenario != new.scenario)
    found += ["the code under test"] * (old.code != new.code) + ["the rig file"] * (old.rig != new.rig)
    was, now = drive_parameters(before), drive_parameters(after)
    differing = [name for name in now if name in was and was[name] != now[name] and name not in readings]
    return found + [f"{name} {was[name]} to {now[name]}" for name in differing]


def describe_changes(changes: list[str]) -> str:
    return f"changed then: {', '.join(changes)}" if changes else "nothing on record changed then"


class Figure(NamedTuple):
    kind: str
    name: str
    unit: str


Readings = Iterator[tuple[Figure, float]]


def margins(past: PastRun) -> Readings:
    """Of checks, and of measurements that have limits."""
    for judged in (*past.result.get("checks", ()), *past.result.get("measurements", ())) if is_delivered(past) else ():
        if judged["margin"] is not None and not judged.get("vacuous"):
            yield Figure(MARGIN, judged["name"], judged.get("unit", "")), judged["margin"]


def every_figure(past: PastRun) -> Readings:
    yield from margins(past)
    if is_delivered(past):
        for taken in past.result.get("measurements", ()):
            if taken["value"] is not None:
                yield Figure("measurement", taken["name"], taken["unit"]), taken["value"]
        for signal, gap in past.result.get("residuals", {}).items():
            is_own_twin = past.result["sources"].get(signal.partition(".")[0]) == "simulated"
            if gap["ahead_rmse"] is not None and not is_own_twin:  # a twin that runs free drifts in torque mode
                yield Figure("twin gap", signal, gap["unit"]), gap["ahead_rmse"]
    yield from _timing(past)


def _timing(past: PastRun) -> Readings:
    """Also of runs that were not delivered, since bad timing is why many are not."""
    if has_ticked(past) and (timing := past.result["timing"])["clock"] == "realtime":
        yield (
            Figure("timing", "missed ticks", "%"),
            100 * (timing["missed"] + timing["emulator_missed"]) / timing["ticks"],
        )
        yield Figure("timing", "lateness p99", "s"), 1e-6 * timing["late_p99_us"]
        yield Figure("timing", "work p50", "s"), 1e-6 * timing["work_p50_us"]
        yield Figure("timing", "longest gap", "s"), timing["longest_gap_s"]


def numeric_parameters(past: PastRun) -> Readings:
    """In the drive's own units, which it does not tell."""
    for name, text in drive_parameters(past).items():
        with contextlib.suppress(ValueError):
            if math.isfinite(value := float(text)):
                yield Figure("drive parameter", name, ""), value
