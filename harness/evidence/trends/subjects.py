"""Sorts runs into what may be compared: one test on one rig, in one form and from one source, night by night."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from twinrig.evidence.history import EXPECTED, NIGHT, TEST, PastRun
from twinrig.evidence.verdict import Verdict

_CAMPAIGN_LEADS_NIGHTS = 3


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
