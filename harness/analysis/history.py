"""Reads the result of every run in a folder of runs, including pruned ones, without opening their signals."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from twinrig.analysis.run import open_run
from twinrig.analysis.settings import settings_of
from twinrig.record.discovery import run_folders
from twinrig.record.reader import IDENTITIES_FILE, RESULT_FILE, read_json, read_result
from twinrig.record.result import RunResult
from twinrig.util.errors import FileError
from twinrig.util.journal import append_entry, read_entries
from twinrig.util.stored import Stored

PRUNED_FILE = "pruned.jsonl"
# The labels that a campaign gives its runs: its name, the campaign run, the attempt's id, and the test.
CAMPAIGN, NIGHT, JOB, TEST = (f"nightly.{word}" for word in ("campaign", "night", "job", "test"))
EXPECTED = "pytest.expects"  # the label of a run for which its test expects a verdict other than `pass`
_SEED_LINE = re.compile(rb"^seed: .*\n", re.MULTILINE)
_HASH_CACHE: dict[tuple[str, bytes], str] = {}  # by a file's content, which thousands of runs share


class PrunedRun(Stored):
    """An entry of `pruned.jsonl`: what is kept of a run whose folder was deleted."""

    name: str
    result: RunResult
    settings: dict[str, str]


@dataclass(frozen=True)
class Setup:
    """Enough of a run's settings to tell which part of them changed. All but the firmware are hashes."""

    firmware: str
    scenario: str
    rig: str
    code: str


@dataclass
class PastRun:
    name: str
    result: RunResult
    path: Path | None  # None if it was pruned
    pruned_settings: dict[str, str] = field(default_factory=dict)

    @property
    def test_key(self) -> tuple[str | None, ...]:
        """A key that is the same for all repeats of one test on one rig."""
        return self.result.rig, self.result.form, self.result.title, self.result.labels.get(TEST)

    @cached_property
    def settings(self) -> dict[str, str]:
        """The result of `settings_of`, which takes some milliseconds."""
        return settings_of(open_run(self.path)) if self.path else self.pruned_settings

    @cached_property
    def setup(self) -> Setup:
        """The hashes of its settings, which are quick to get and do not change when it is pruned."""
        if self.path:
            identities = read_json(self.path / IDENTITIES_FILE) or {}
            devices = identities.get("devices", {})
            known = {f"device.{axis}.firmware": device.get("firmware") for axis, device in devices.items()}
            known |= {f"code.{key[:-5]}": value[:12] for key, value in identities.items() if key.endswith("_hash")}
        else:
            known = self.pruned_settings
        firmware = _firmware_of(known, self.result.labels.get("firmware"))
        return Setup(firmware, self._file_hash("scenario"), self._file_hash("rig"), _hash_settings(known, "code"))

    def _file_hash(self, part: str) -> str:
        if self.path:
            with contextlib.suppress(OSError):
                content = _SEED_LINE.sub(b"", (self.path / f"{part}.yaml").read_bytes())
                if (key := (part, hashlib.sha256(content).digest())) not in _HASH_CACHE:
                    _HASH_CACHE[key] = _hash_settings(self.settings, part)
                return _HASH_CACHE[key]
        return _hash_settings(self.pruned_settings, part)


def _hash_settings(settings: Mapping[str, str | None], part: str) -> str:
    own = sorted(item for item in settings.items() if item[0].startswith(f"{part}."))
    return hashlib.sha256(json.dumps(own).encode()).hexdigest()[:12]


def _firmware_of(settings: Mapping[str, str | None], label: str | None) -> str:
    """Describe the firmware. Different builds often report one version, so the `firmware` label is added."""
    versions = {
        key.removeprefix("device.").removesuffix(".firmware"): str(value)
        for key, value in sorted(settings.items())
        if value and key.startswith("device.") and key.endswith(".firmware")
    }
    is_uniform = len(set(versions.values())) == 1
    reported = min(versions.values()) if is_uniform else ", ".join(f"{axis} {one}" for axis, one in versions.items())
    return f"{reported} ({label})" if reported and label and label != reported else reported or label or ""


def read_history(runs: Path) -> tuple[list[PastRun], list[str]]:
    """Return the runs, oldest first, and a message for each that could not be read."""
    errors: list[str] = []
    found = {past.name: past for past in (*_read_pruned(runs, errors), *_read_folders(runs, errors))}
    return sorted(found.values(), key=lambda past: (past.result.started, past.name)), errors


def record_pruned(runs: Path, past: PastRun) -> None:
    """Keep a run's result and settings, so that its folder can be deleted. Raises FileError."""
    entry = PrunedRun(name=past.name, result=past.result, settings=past.settings)
    append_entry(runs / PRUNED_FILE, "pruned", entry.to_json())


def _read_pruned(runs: Path, errors: list[str]) -> Iterator[PastRun]:
    try:
        entries = read_entries(runs / PRUNED_FILE)
    except FileError as error:
        errors.append(str(error))
        return
    for content in entries:
        try:
            entry = PrunedRun.parse(content, runs / PRUNED_FILE)
        except FileError as error:
            errors.append(str(error))
        else:
            yield PastRun(entry.name, entry.result, None, entry.settings)


def _read_folders(runs: Path, errors: list[str]) -> Iterator[PastRun]:
    for folder in run_folders(runs):
        try:
            result = read_result(folder)
        except FileError as error:
            errors.append(str(error))
            continue
        if result:
            yield PastRun(folder.name, result, folder)
        else:
            errors.append(f"{folder}: its {RESULT_FILE} is missing, cut off or damaged.")
