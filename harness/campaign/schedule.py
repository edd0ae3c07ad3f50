"""What a night is to do: every test on every rig with every seed. All files are checked and compiled first.

Asks pytest which tests some files, folders and node ids stand for.
"""

import dataclasses
import fnmatch
import glob
import hashlib
import json
import math
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from twinrig.campaign.child.launcher import ChildLauncher, ChildRequest
from twinrig.campaign.results.summary import some_of
from twinrig.campaign.rigs import RigSlot, load_stations
from twinrig.campaign.schema import MAX_TESTS, Campaign, TestEntry
from twinrig.config.messages import suggest
from twinrig.config.registry import shipped
from twinrig.loop.jit.cache import Progress
from twinrig.record.discovery import walk_project
from twinrig.record.reader import EVENTS_FILE, PLAN_FILE
from twinrig.runner.compilation import compile_rig, compile_run
from twinrig.runner.options import Options, prepare_cases
from twinrig.runner.plan import git_state, identities_of
from twinrig.util.documents import sha256_of
from twinrig.util.errors import FileError, KeyPath

_TIMEOUT_S = 600.0

_SCENARIO_SUFFIXES = (".yaml", ".yml")
_USED_BY_TESTS = (".py", ".scenario.yaml", ".scenario.yml")
_SPARE_S = 600.0  # beyond twice a scenario's duration, before it is taken to hang
_PYTEST_TIMEOUT_S = 1800.0


def collect_nodes(targets: Sequence[str], options: Options, folder: Path) -> tuple[list[str], list[str]]:
    """Those selected, and those deselected. In a process of its own, since it runs their code. Raises FileError."""
    with tempfile.TemporaryDirectory(prefix="twinrig-") as scratch:
        request = ChildRequest("collect", options, list(dict.fromkeys(targets)), Path(scratch, "answer"))
        ended = ChildLauncher(folder, threading.Event()).send(request, Path(scratch, "output"), _TIMEOUT_S)
        if ended.answer is None or not ended.answer["is_whole"]:
            raise FileError(f"pytest could not collect this campaign's tests:\n{ended.output}")
    return list(ended.answer["nodes"]), list(ended.answer["deselected"])


@dataclass(frozen=True)
class Job:
    test: str  # as it is shown
    rig: str
    target: str  # a scenario's path, or a pytest node id with an absolute path
    case: str | None  # the title of a scenario's case; None for pytest
    changes: tuple[str, ...]
    least_s: float  # what it is sure to take
    timeout_s: float
    seed: int | None = None
    number: int = 0

    def stored(self) -> dict[str, Any]:
        return {"job": self.number, "test": self.test, "rig": self.rig, "seed": self.seed}


@dataclass
class Schedule:
    campaign: Campaign
    options: Options
    stations: list[RigSlot]
    jobs: list[Job] = field(default_factory=list)
    digest: str = ""  # of all that the night is made of
    tests_digest: str = ""  # of the tests alone, which mending a rig leaves as they are
    remarks: list[str] = field(default_factory=list)


def make_schedule(campaign: Campaign, options: Options, progress: Progress | None = None) -> Schedule:
    """Every test has its first seed before any has its second, so a short night loses repeats. Raises FileError."""
    schedule = Schedule(campaign, options, load_stations(campaign, options.form))
    planner = _Planner(schedule, progress)
    seeded, count = [], 0
    for job, seeds in planner.plan():
        if (count := count + len(seeds)) > MAX_TESTS:
            raise campaign.document.error(("tests",), f"come to more than the {MAX_TESTS} runs of a night. Split it.")
        seeded.append((job, seeds))
    rounds = range(max(len(seeds) for _, seeds in seeded))
    ordered = [(job, seeds[turn]) for turn in rounds for job, seeds in seeded if turn < len(seeds)]
    schedule.jobs = [dataclasses.replace(job, seed=seed, number=n) for n, (job, seed) in enumerate(ordered, 1)]
    schedule.digest = _digest([planner.surroundings, planner.ingredients])
    schedule.tests_digest = _digest(planner.ingredients)
    return schedule


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class _Planner:
    def __init__(self, schedule: Schedule, progress: Progress | None) -> None:
        self._schedule, self._campaign, self._progress = schedule, schedule.campaign, progress
        self._document, self._entries = schedule.campaign.document, schedule.campaign.keys.tests
        self._nodes: dict[tuple[str, tuple[str, ...]], list[str]] = {}
        self._test_files: set[Path] = set()
        self.ingredients: list[Any] = []
        self.surroundings: list[Any] = [self._document.to_yaml(), git_state(self._campaign.folder.resolve())]
        self.surroundings += [station.rig.document.to_yaml() for station in schedule.stations]

    def plan(self) -> Iterator[tuple[Job, Sequence[int | None]]]:
        self._targets = [self._targets_of(index, entry) for index, entry in enumerate(self._entries)]
        places: dict[tuple[str, str], tuple[int, Job]] = {}
        for index, entry in enumerate(self._entries):
            seeds = self._seeds_of(entry)
            for job in (job for station in self._stations_of(index, entry) for job in self._jobs_of(index, station)):
                first, other = places.setdefault((job.test, job.rig), (index, job))
                if other is not job:
                    words = f"gives {job.test} on {job.rig}, as tests[{first}] does. Keep one, or rename a scenario."
                    raise self._document.error(("tests", index), words)
                yield job, seeds
        for index, station in enumerate(self._schedule.stations):
            if not any(rig == station.name for _, rig in places):
                raise self._document.error(("rigs", index), "has no test. Delete it, or add it to a test's `rigs`.")
            compile_rig(station.rig, self._progress)
        if self._test_files:
            self.ingredients += map(sha256_of, _files_used_by(self._test_files, self._campaign.folder.resolve()))

    def _seeds_of(self, entry: TestEntry) -> Sequence[int | None]:
        return entry.seeds or self._campaign.keys.seeds or (None,)

    def _stations_of(self, index: int, entry: TestEntry) -> list[RigSlot]:
        stations = self._schedule.stations
        known = {name for station in stations for name in station.names}
        for place, name in enumerate(entry.rigs or ()):
            if name not in known:
                words = f"is {name}, which is no rig of this campaign. {suggest(name, known)}"
                raise self._document.error(("tests", index, "rigs", place), words)
        return [station for station in stations if not entry.rigs or station.names & set(entry.rigs)]

    def _targets_of(self, index: int, entry: TestEntry) -> list[str]:
        """Paths, patterns of them, and shipped names. A node id keeps its part after the `::`."""
        given, colons, node = entry.test.partition("::")
        folder, names = self._campaign.folder, shipped("scenario")
        paths = [folder / given] if (folder / given).exists() else []
        paths = paths or [folder / found for found in sorted(glob.glob(given, root_dir=folder, recursive=True))]
        paths = paths or [names[name] for name in fnmatch.filter(names, given)]
        if not paths:
            near = [*names, *(path.name for path in folder.iterdir() if path.suffix in (".py", *_SCENARIO_SUFFIXES))]
            words = f"is {given}, which is no file here and no shipped scenario. {suggest(given, near)}"
            raise self._document.error(("tests", index), words)
        return [f"{path.resolve()}{colons}{node}" for path in paths]

    def _jobs_of(self, index: int, station: RigSlot) -> Iterator[Job]:
        entry = self._entries[index]
        for target in self._targets[index]:
            jobs = self._cases(entry, target, station) if _is_scenario(target) else self._tests(entry, target, station)
            try:
                if station.is_moved_by(_changes_of(entry)):  # the health check and a second stop would miss it
                    raise FileError("Its `set` changes a port or a place. Give that bench a rig file of its own.")
                yield from jobs
            except FileError as error:
                raise self._unfit(("tests", index), entry, station, error) from error

    def _unfit(self, place: KeyPath, entry: TestEntry, station: RigSlot, error: FileError) -> FileError:
        hint = " If it is for other rigs only, give it `rigs`." * (len(self._schedule.stations) > 1)
        return self._document.error(place, f"({entry.test}) cannot run on {station.name}.{hint}\n{error}")

    def _cases(self, entry: TestEntry, target: str, station: RigSlot) -> Iterator[Job]:
        seed, changes = self._seeds_of(entry)[0], _changes_of(entry)
        graphs = prepare_cases(target, station.options(self._schedule.options, changes, seed))
        identities = identities_of(graphs[0])
        code = [value for key, value in identities.items() if key.endswith("_hash")]
        self.ingredients += [graphs[0].scenario.document.to_yaml(), code]
        self.surroundings.append(identities)
        for graph in graphs:
            title, duration_s = graph.scenario.title, graph.scenario.keys.duration
            timeout_s = entry.timeout or self._campaign.keys.timeout or 2 * duration_s + _SPARE_S
            is_timed = station.rig.realtime and math.isfinite(duration_s) and not graph.scenario.keys.world
            yield Job(_shown(title, changes), station.name, target, title, changes, duration_s * is_timed, timeout_s)
            compile_run(graph, self._progress)  # once it has been counted, so that too many are refused quickly

    def _tests(self, entry: TestEntry, target: str, station: RigSlot) -> Iterator[Job]:
        changes = _changes_of(entry)
        if (station.name, changes) not in self._nodes:  # all at once, since pytest is slow to start
            alike = [
                target
                for index, other in enumerate(self._entries)
                if _changes_of(other) == changes and station in self._stations_of(index, other)
                for target in self._targets[index]
                if not _is_scenario(target)
            ]
            options = station.options(self._schedule.options, changes, None)
            self._nodes[station.name, changes], deselected = collect_nodes(alike, options, self._campaign.folder)
            self._remark_on(deselected, station)
        starts = tuple(target + joint for joint in ("::", "[", "/"))
        if not (nodes := [node for node in self._nodes[station.name, changes] if f"{node}::".startswith(starts)]):
            raise FileError("pytest finds no test in it, or the project's own options deselect them all.")
        self._test_files |= {Path(node.partition("::")[0]) for node in nodes}
        timeout_s = entry.timeout or self._campaign.keys.timeout or _PYTEST_TIMEOUT_S
        for node in nodes:
            yield Job(_shown(self._title_of(node), changes), station.name, node, None, changes, 0.0, timeout_s)

    def _title_of(self, node: str) -> str:
        return node.removeprefix(f"{self._campaign.folder.resolve()}/")

    def _remark_on(self, deselected: Sequence[str], station: RigSlot) -> None:
        if deselected:
            names = ", ".join(some_of([self._title_of(node) for node in deselected]))
            self._schedule.remarks.append(f"Left out on {station.name}, by the project's pytest options: {names}.")


def _files_used_by(tests: set[Path], campaign_folder: Path) -> list[Path]:
    """With the fixtures, policies and scenarios, which pytest does not name. A run's copies of them do not count."""
    found = set(tests)
    for top, inner, files in walk_project(campaign_folder, *sorted({test.parent for test in tests})):
        if PLAN_FILE in files and EVENTS_FILE in files:  # `is_run_folder` would skip a user's folder with a run.json
            inner.clear()
        else:
            found |= {top / name for name in files if name.lower().endswith(_USED_BY_TESTS)}
    return sorted(path for path in found if os.access(path, os.R_OK) and path.is_file())


def _is_scenario(target: str) -> bool:
    return "::" not in target and target.lower().endswith(_SCENARIO_SUFFIXES)


def _changes_of(entry: TestEntry) -> tuple[str, ...]:
    return tuple(f"{key}={value}" for key, value in entry.changes.items())


def _shown(title: str, changes: Sequence[str]) -> str:
    return f"{title} with {', '.join(changes)}" if changes else title
