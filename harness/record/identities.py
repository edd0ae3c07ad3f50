"""The model of `identities.json`: the code and the equipment that made a run.

Every field has a default, because a run may have no policy or world, and earlier releases stored fewer fields.
"""

from pathlib import Path

from pydantic import JsonValue

from twinrig.record.analyses.map import WorldSettings
from twinrig.record.reader import IDENTITIES_FILE, read_json
from twinrig.util.stored import Stored


class GitState(Stored):
    commit: str
    modified: bool


class FileHash(Stored):
    path: str  # relative to the folder of the component's main file
    sha256: str


class TwinIdentity(Stored):
    fingerprint: str
    posterior: str | None  # the hash of its posterior file


class DeviceIdentity(Stored):
    model: str | None = None
    firmware: str | None = None
    serial_number: str | None = None


class RunIdentities(Stored):
    packages: dict[str, str] = {}  # their versions
    git: GitState | None = None
    policy_fingerprint: str | None = None
    policy_files: list[FileHash] = []  # the main file first
    policy_axes: list[str] = []  # those that the policy commands
    plant_fingerprint: str | None = None
    world_hash: str | None = None
    world_fingerprint: str | None = None
    world_settings: WorldSettings | None = None
    twins: dict[str, TwinIdentity] = {}
    axes: dict[str, dict[str, JsonValue]] = {}  # each axis's keys, which depend on its driver
    devices: dict[str, DeviceIdentity] = {}


def read_identities(folder: Path) -> RunIdentities | None:
    """Read a run's identities, or return None if the file is missing or cut off. Raises FileError if it is invalid."""
    content = read_json(path := folder / IDENTITIES_FILE)
    return RunIdentities.parse(content, path) if content else None
