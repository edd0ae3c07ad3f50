"""The schema and loader of a campaign file: which tests run on which rigs, with which seeds, and for how long."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from twinrig.config.document import Document
from twinrig.config.fields import Config, Duration, FileVersion, Integer, Label, Temperature, Time, Unit
from twinrig.config.units import DAY_S
from twinrig.util.documents import file_stem
from twinrig.util.errors import ConfigError, FileError

MAX_TESTS = 20_000  # jobs in a campaign: tests, times rigs, times seeds


def _shorthand_for(key: str) -> BeforeValidator:
    """Accept a bare string in place of a mapping with that one key."""
    return BeforeValidator(lambda given: {key: given} if isinstance(given, str) else given)


def _check_seeds(seeds: list[int]) -> list[int]:
    if len(set(seeds)) < len(seeds):
        raise ConfigError("has a seed twice. Keep one.")
    return seeds


def _check_name(name: str) -> str:
    if not 0 < len(file_stem(name).encode()) <= 100:
        raise ConfigError("names a folder, so it needs from 1 to 100 letters or digits.")
    return name


def _never_as_none(given: object) -> object:
    return None if given == "never" else given


Seeds = Annotated[list[Annotated[Integer, Field(ge=0)]], Field(min_length=1), AfterValidator(_check_seeds)]


class RigEntry(Config):
    rig: Label = Field(description="A rig file, relative to the campaign file, or a shipped name.")
    form: Literal["sim", "lockstep", "emulated"] | None = Field(
        default=None, alias="as", description="The form in which the rig runs; by default, as it is written."
    )
    cool_down: Time | None = Field(default=None, description="Replaces the campaign's `cool_down` for this rig.")
    cool_below: Temperature | None = Field(
        default=None, description="Replaces the campaign's `cool_below` for this rig."
    )


class TestEntry(Config):
    test: Label = Field(
        description="A scenario, a shipped name, or a pytest file, folder or node id; `*` is a wildcard."
    )
    rigs: Annotated[list[Label], Field(min_length=1)] | None = Field(
        default=None, description="The names of the rigs to run it on; by default, all of them."
    )
    seeds: Seeds | None = Field(default=None, description="Replaces the campaign's `seeds` for this test.")
    changes: dict[Label, str] = Field(default={}, alias="set", description="Keys to change, as with `--set`.")
    timeout: Duration | None = Field(default=None, description="Replaces the campaign's `timeout` for this test.")

    @property
    def overrides(self) -> tuple[str, ...]:
        return tuple(f"{key}={value}" for key, value in self.changes.items())


class Pruning(Config):
    after: Annotated[Annotated[float, Unit("s", at_least=0)] | None, BeforeValidator(_never_as_none)] = Field(
        default=30.0 * DAY_S, description="The age after which a passed run may be deleted, or `never`."
    )
    cited_in: list[Label] = Field(default=[], description="Further folders to search for files that cite a run.")


class CampaignConfig(Config):
    version: FileVersion
    name: Annotated[Label, AfterValidator(_check_name)] = Field(description="The name of its folder under `nights/`.")
    description: str = Field(default="", description="Free text.")
    rigs: Annotated[list[Annotated[RigEntry, _shorthand_for("rig")]], Field(min_length=1)] = Field(
        description="The rigs. They run in parallel unless they share a port or a place."
    )
    tests: Annotated[list[Annotated[TestEntry, _shorthand_for("test")]], Field(min_length=1)] = Field(
        description="The tests, in the order in which they run."
    )
    seeds: Seeds | None = Field(default=None, description="Each test runs once with each; by default, with its own.")
    budget: Annotated[float, Unit("s", above=0, at_most=366 * DAY_S)] | None = Field(
        default=None, description="The time for the whole campaign. Tests that do not fit are reported as not run."
    )
    timeout: Duration | None = Field(default=None, description="The time after which a test is stopped and aborted.")
    cool_down: Time = Field(default=0.0, description="The pause between two tests on a real-time rig.")
    cool_below: Temperature | None = Field(
        default=None, description="Before each test, wait until every drive reports a lower temperature."
    )
    patience: Time = Field(default=600.0, description="How long to wait for a rig that is busy or hot.")
    prune: Pruning = Field(default=Pruning(), description="When old passed runs are deleted.")


@dataclass(frozen=True)
class Campaign:
    document: Document
    keys: CampaignConfig

    @property
    def folder(self) -> Path:
        return self.document.path.absolute().parent


def load_campaign(path: Path) -> Campaign:
    """Read and validate a campaign file. Raises FileError."""
    if not path.is_file():
        raise FileError(f"{path}: there is no such file. `twinrig init` writes a campaign to start from.")
    document = Document.read(path)
    if document.tree.keys() & {"policy", "axes"}:
        raise document.error((), "is not a campaign. Write a campaign that lists this file under `tests` or `rigs`.")
    return Campaign(document, document.validate(CampaignConfig))


def resolve_rig(folder: Path, given: str) -> Path | str:
    """Return the path of a campaign's rig file, or a shipped name unchanged."""
    return folder / given if (folder / given).exists() or given.endswith(("yaml", "yml")) else given


def rigs_named_in(path: Path) -> list[str]:
    """Return a campaign's rigs for `twinrig stop`, which an error in any other key must not prevent.

    Raises FileError.
    """
    document = Document.read(path)
    entries = document.tree.get("rigs")
    names = [
        entry.get("rig") if isinstance(entry, dict) else entry
        for entry in (entries if isinstance(entries, list) else [entries])
    ]
    if not names or not all(isinstance(name, str) for name in names):
        raise document.error(("rigs",), "must list rigs, so nothing was stopped. Run `twinrig stop` on each rig file.")
    return list(dict.fromkeys(str(resolve_rig(path.absolute().parent, str(name))) for name in names))
