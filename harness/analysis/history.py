"""Reads the result of every run in a folder of runs, including pruned ones, without opening their signals."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from twinrig.analysis.run import open_run
from twinrig.analysis.settings import settings_of
from twinrig.record.discovery import run_folders
from twinrig.record.reader import IDENTITIES_FILE, RESULT_FILE, read_json
from twinrig.util.errors import FileError
from twinrig.util.journal import append_entry, read_entries

PRUNED_FILE = "pruned.jsonl"
# The labels that a campaign gives its runs.
CAMPAIGN, NIGHT, JOB, TEST = (f"nightly.{word}" for word in ("campaign", "night", "job", "test"))
EXPECTED = "pytest.expects"  # the label of a run for which its test expects a verdict other than `pass`
_SEED_LINE = re.compile(rb"^seed: .*\n", re.MULTILINE)
_DIGESTS: dict[tuple[str, bytes], str] = {}  # by a file's content, which thousands of runs share


@dataclass(frozen=True)
class Setup:
    """Enough of a run's settings to tell which part of them changed. All but the firmware are digests."""

    firmware: str
    scenario: str
    rig: str
    code: str


@dataclass
class PastRun:
    name: str
    result: dict[str, Any]  # the content of `run.json`
    path: Path | None  # None once it is pruned
    kept_settings: dict[str, str] = field(default_factory=dict)

    @property
    def test(self) -> str:
        return title_of(self.result)

    @cached_property
    def settings(self) -> dict[str, str]:
        """The result of `settings_of`, which takes some milliseconds."""
        return settings_of(open_run(self.path)) if self.path else self.kept_settings

    @cached_property
    def setup(self) -> Setup:
        """The digests of its settings, which are quick to get and do not change when it is pruned."""
        if self.path:
            identities = read_json(self.path / IDENTITIES_FILE) or {}
            devices = identities.get("devices", {})
            known = {f"device.{axis}.firmware": device.get("firmware") for axis, device in devices.items()}
            known |= {f"code.{key[:-5]}": value[:12] for key, value in identities.items() if key.endswith("_hash")}
        else:
            known = self.kept_settings
        firmware = _firmware_of(known, self.result["labels"].get("firmware"))
        return Setup(firmware, self._file_digest("scenario"), self._file_digest("rig"), _digest(known, "code"))

    def _file_digest(self, part: str) -> str:
        if self.path:
            with contextlib.suppress(OSError):
                content = _SEED_LINE.sub(b"", (self.path / f"{part}.yaml").read_bytes())
                if (key := (part, hashlib.sha256(content).digest())) not in _DIGESTS:
                    _DIGESTS[key] = _digest(self.settings, part)
                return _DIGESTS[key]
        return _digest(self.kept_settings, part)


def _digest(settings: Mapping[str, Any], part: str) -> str:
    own = sorted(item for item in settings.items() if item[0].startswith(f"{part}."))
    return hashlib.sha256(json.dumps(own).encode()).hexdigest()[:12]


def _firmware_of(settings: Mapping[str, Any], label: str | None) -> str:
    """Describe the firmware. Different builds often report one version, so the `firmware` label is added."""
    versions = {
        key.removeprefix("device.").removesuffix(".firmware"): str(value)
        for key, value in sorted(settings.items())
        if value and key.startswith("device.") and key.endswith(".firmware")
    }
    is_one = len(set(versions.values())) == 1
    reported = min(versions.values()) if is_one else ", ".join(f"{axis} {one}" for axis, one in versions.items())
    return f"{reported} ({label})" if reported and label and label != reported else reported or label or ""


def title_of(result: Mapping[str, Any]) -> str:
    """Seeds are repeats of one test. The other cases of a matrix are tests of their own."""
    case = ", ".join(f"{key}={value}" for key, value in result.get("case", {}).items() if key != "seed")
    return str(result["scenario"]) + (f"[{case}]" if case else "")


def read_history(runs: Path) -> tuple[list[PastRun], list[str]]:
    """Return the runs, oldest first, and a message for each that could not be read."""
    unread: list[str] = []
    found = {past.name: past for past in (*_pruned(runs, unread), *_present(runs, unread))}
    return sorted(found.values(), key=lambda past: (past.result["started"], past.name)), unread


def remember_pruned(runs: Path, past: PastRun) -> None:
    append_entry(runs / PRUNED_FILE, "pruned", {"name": past.name, "result": past.result, "settings": past.settings})


def _pruned(runs: Path, unread: list[str]) -> list[PastRun]:
    try:
        entries = read_entries(runs / PRUNED_FILE)
    except FileError as error:
        unread.append(str(error))
        return []
    return [PastRun(entry["name"], entry["result"], None, entry["settings"]) for entry in entries]


def _present(runs: Path, unread: list[str]) -> Iterator[PastRun]:
    for folder in run_folders(runs):
        try:
            result = read_json(folder / RESULT_FILE)
        except FileError as error:
            unread.append(str(error))
            continue
        if result and result.keys() >= {"started", "scenario", "rig", "verdict", "labels"}:
            yield PastRun(folder.name, result, folder)
        else:
            unread.append(f"{folder}: its {RESULT_FILE} is missing or cut off.")
