"""Expands a campaign into jobs: every test on every rig with every seed. All files are checked and compiled first."""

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

from twinrig.analysis.history import CAMPAIGN
from twinrig.campaign.child.launcher import ChildFiles, ChildLauncher, ChildRequest
from twinrig.campaign.results.model import ScheduledJob
from twinrig.campaign.results.summary import abbreviate
from twinrig.campaign.rigs import RigSlot, load_rig_slots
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
from twinrig.util.errors import FileError

_SCENARIO_SUFFIXES = (".yaml", ".yml")
_TEST_INPUT_SUFFIXES = (".py", ".scenario.yaml", ".scenario.yml")
_COLLECTION_TIMEOUT_S = 600.0
_SCENARIO_TIMEOUT_MARGIN_S = 600.0  # added to twice the scenario's duration
_PYTEST_TIMEOUT_S = 1800.0


@dataclass(frozen=True)
class Job:
    test: str  # the name in reports
    rig: str
    target: str  # a scenario's path, or a pytest node id with an absolute path
    case: str | None  # the title of a scenario's case; None for pytest
    overrides: tuple[str, ...]
    min_duration_s: float
    timeout_s: float
    seed: int | None = None
    number: int = 0

    def to_stored(self) -> ScheduledJob:
        return ScheduledJob(number=self.number, test=self.test, rig=self.rig, seed=self.seed)


@dataclass
class Schedule:
    campaign: Campaign
    options: Options
    slots: list[RigSlot]
    jobs: list[Job] = field(default_factory=list)
    inputs_hash: str = ""  # of the campaign file, the rigs, the tests and the software
    tests_hash: str = ""  # of the tests alone, so that `--resume` still works after a rig file is corrected
    remarks: list[str] = field(default_factory=list)


def make_schedule(campaign: Campaign, options: Options, progress: Progress | None = None) -> Schedule:
    """List the jobs in seed order, so that repeats are dropped before any test if time runs out. Raises FileError."""
    schedule = Schedule(campaign, options, load_rig_slots(campaign, options.form))
    planner = _Planner(schedule, progress)
    planned, count = [], 0
    for job, seeds in planner.plan():
        if (count := count + len(seeds)) > MAX_TESTS:
            message = f"come to more than the {MAX_TESTS} runs that a campaign may have. Split the campaign."
            raise campaign.document.error(("tests",), message)
        planned.append((job, seeds))
    repeats = range(max(len(seeds) for _, seeds in planned))
    ordered = [(job, seeds[repeat]) for repeat in repeats for job, seeds in planned if repeat < len(seeds)]
    schedule.jobs = [dataclasses.replace(job, seed=seed, number=n) for n, (job, seed) in enumerate(ordered, 1)]
    schedule.inputs_hash = _hash([planner.other_inputs, planner.test_inputs])
    schedule.tests_hash = _hash(planner.test_inputs)
    return schedule


def collect_node_ids(targets: Sequence[str], options: Options, folder: Path) -> tuple[list[str], list[str]]:
    """Return the selected and the deselected pytest tests. Raises FileError.

    Collection imports the project's code, so it runs in a child process.
    """
    with tempfile.TemporaryDirectory(prefix="twinrig-") as scratch:
        request = ChildRequest("collect", options, list(dict.fromkeys(targets)), ChildFiles(Path(scratch, "collect")))
        child = ChildLauncher(folder, threading.Event()).run(request, _COLLECTION_TIMEOUT_S)
    if child.reply is None or child.reply.node_ids is None:
        raise FileError(f"pytest could not collect this campaign's tests:\n{child.output}")
    return child.reply.node_ids, child.reply.deselected


class _Planner:
    """Turns each entry of `tests` into jobs, and gathers the inputs of the schedule's hashes."""

    def __init__(self, schedule: Schedule, progress: Progress | None) -> None:
        self._schedule, self._campaign, self._progress = schedule, schedule.campaign, progress
        self._document, self._entries = schedule.campaign.document, schedule.campaign.keys.tests
        self._targets = [self._targets_of(index, entry) for index, entry in enumerate(self._entries)]
        self._node_ids: dict[tuple[str, tuple[str, ...]], list[str]] = {}  # by rig and overrides
        self._test_files: set[Path] = set()
        self.test_inputs: list[object] = []
        self.other_inputs: list[object] = [self._document.to_yaml(), git_state(self._campaign.folder.resolve())]
        self.other_inputs += [slot.rig.document.to_yaml() for slot in schedule.slots]

    def plan(self) -> Iterator[tuple[Job, Sequence[int | None]]]:
        """Yield each test on each of its rigs, with its seeds. Raises FileError."""
        entry_indices: dict[tuple[str, str], int] = {}  # by test and rig
        for index, entry in enumerate(self._entries):
            for job in (job for slot in self._slots_of(index, entry) for job in self._jobs_of(index, slot)):
                if (first := entry_indices.get((job.test, job.rig))) is not None:
                    message = f"gives {job.test} on {job.rig}, as tests[{first}] does. Keep one, or rename a scenario."
                    raise self._document.error(("tests", index), message)
                entry_indices[job.test, job.rig] = index
                yield job, self._seeds_of(entry)
        for index, slot in enumerate(self._schedule.slots):
            if not any(rig == slot.name for _, rig in entry_indices):
                raise self._document.error(("rigs", index), "has no test. Delete it, or add it to a test's `rigs`.")
            compile_rig(slot.rig, self._progress)
        if self._test_files:
            self.test_inputs += map(sha256_of, _files_used_by(self._test_files, self._campaign.folder.resolve()))

    def _seeds_of(self, entry: TestEntry) -> Sequence[int | None]:
        return entry.seeds or self._campaign.keys.seeds or (None,)

    def _slots_of(self, index: int, entry: TestEntry) -> list[RigSlot]:
        slots = self._schedule.slots
        known = {name for slot in slots for name in slot.names}
        for position, name in enumerate(entry.rigs or ()):
            if name not in known:
                message = f"is {name}, which is not a rig of this campaign. {suggest(name, known)}"
                raise self._document.error(("tests", index, "rigs", position), message)
        return [slot for slot in slots if not entry.rigs or slot.names & set(entry.rigs)]

    def _targets_of(self, index: int, entry: TestEntry) -> list[str]:
        """Resolve a path, a glob pattern or a shipped name. A node id keeps its part after the `::`."""
        given, separator, node = entry.test.partition("::")
        folder, names = self._campaign.folder, shipped("scenario")
        paths = [folder / given] if (folder / given).exists() else []
        paths = paths or [folder / found for found in sorted(glob.glob(given, root_dir=folder, recursive=True))]
        paths = paths or [names[name] for name in fnmatch.filter(names, given)]
        if not paths:
            known = [*names, *(path.name for path in folder.iterdir() if path.suffix in (".py", *_SCENARIO_SUFFIXES))]
            message = f"is {given}, which is neither a file nor a shipped scenario. {suggest(given, known)}"
            raise self._document.error(("tests", index), message)
        return [f"{path.resolve()}{separator}{node}" for path in paths]

    def _jobs_of(self, index: int, slot: RigSlot) -> Iterator[Job]:
        entry = self._entries[index]
        for target in self._targets[index]:
            expand = self._scenario_jobs if _is_scenario(target) else self._pytest_jobs
            try:
                # The health check and a retried stop would address the wrong bench.
                if slot.has_other_resources_with(entry.overrides):
                    raise FileError("Its `set` changes a port or a place. Give that bench its own rig file.")
                yield from expand(entry, target, slot)
            except FileError as error:
                hint = " If it is for other rigs only, give it `rigs`." if len(self._schedule.slots) > 1 else ""
                message = f"({entry.test}) cannot run on {slot.name}.{hint}\n{error}"
                raise self._document.error(("tests", index), message) from error

    def _scenario_jobs(self, entry: TestEntry, target: str, slot: RigSlot) -> Iterator[Job]:
        overrides = entry.overrides
        graphs = prepare_cases(target, slot.options(self._labelled_options, overrides, self._seeds_of(entry)[0]))
        identities = identities_of(graphs[0])
        code_hashes = [value for key, value in identities.items() if key.endswith("_hash")]
        self.test_inputs += [graphs[0].scenario.document.to_yaml(), code_hashes]
        self.other_inputs.append(identities)
        for graph in graphs:
            title, duration_s = graph.scenario.title, graph.scenario.keys.duration
            timeout_s = entry.timeout or self._campaign.keys.timeout or 2 * duration_s + _SCENARIO_TIMEOUT_MARGIN_S
            # A world may end the run early.
            is_fixed = slot.rig.realtime and math.isfinite(duration_s) and not graph.scenario.keys.world
            min_duration_s = duration_s if is_fixed else 0.0
            yield Job(_test_name(title, overrides), slot.name, target, title, overrides, min_duration_s, timeout_s)
            compile_run(graph, self._progress)  # after the job is counted, so that too many jobs are refused quickly

    def _pytest_jobs(self, entry: TestEntry, target: str, slot: RigSlot) -> Iterator[Job]:
        overrides = entry.overrides
        prefixes = tuple(target + separator for separator in ("::", "[", "/"))
        if not (node_ids := [one for one in self._collect(slot, overrides) if f"{one}::".startswith(prefixes)]):
            raise FileError("pytest finds no test in it, or the project's own options deselect them all.")
        self._test_files |= {Path(node_id.partition("::")[0]) for node_id in node_ids}
        timeout_s = entry.timeout or self._campaign.keys.timeout or _PYTEST_TIMEOUT_S
        for node_id in node_ids:
            yield Job(
                _test_name(self._relative(node_id), overrides), slot.name, node_id, None, overrides, 0.0, timeout_s
            )

    @property
    def _labelled_options(self) -> Options:
        """Files are checked under the campaign's label, as its runs are."""
        options = self._schedule.options
        return dataclasses.replace(options, labels={**options.labels, CAMPAIGN: self._campaign.keys.name})

    def _collect(self, slot: RigSlot, overrides: tuple[str, ...]) -> list[str]:
        """Collect all pytest entries with this rig and these overrides at once, since pytest is slow to start."""
        if (slot.name, overrides) not in self._node_ids:
            targets = [
                target
                for index, entry in enumerate(self._entries)
                if entry.overrides == overrides and slot in self._slots_of(index, entry)
                for target in self._targets[index]
                if not _is_scenario(target)
            ]
            options = slot.options(self._labelled_options, overrides)
            self._node_ids[slot.name, overrides], deselected = collect_node_ids(targets, options, self._campaign.folder)
            if deselected:
                names = ", ".join(abbreviate([self._relative(node_id) for node_id in deselected]))
                self._schedule.remarks.append(f"Deselected on {slot.name} by the project's pytest options: {names}.")
        return self._node_ids[slot.name, overrides]

    def _relative(self, node_id: str) -> str:
        return node_id.removeprefix(f"{self._campaign.folder.resolve()}/")


def _files_used_by(tests: set[Path], campaign_folder: Path) -> list[Path]:
    """Return the test files, and the fixtures, policies and scenarios that they may use. Run folders are skipped."""
    found = set(tests)
    for parent, folders, files in walk_project(campaign_folder, *sorted({test.parent for test in tests})):
        if PLAN_FILE in files and EVENTS_FILE in files:  # `is_run_folder` would skip a user's folder with a run.json
            folders.clear()
        else:
            found |= {parent / name for name in files if name.lower().endswith(_TEST_INPUT_SUFFIXES)}
    return sorted(path for path in found if os.access(path, os.R_OK) and path.is_file())


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _is_scenario(target: str) -> bool:
    return "::" not in target and target.lower().endswith(_SCENARIO_SUFFIXES)


def _test_name(title: str, overrides: Sequence[str]) -> str:
    return f"{title} with {', '.join(overrides)}" if overrides else title
