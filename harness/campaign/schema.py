"""A campaign file: which tests run on which rigs, with which seeds, and for how long."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from twinrig.config.document import Document
from twinrig.config.fields import Config, Duration, FileVersion, Integer, Label, Temperature, Time, Unit
from twinrig.config.units import DAY_S
from twinrig.util.documents import file_stem
from twinrig.util.errors import ConfigError, FileError

MAX_TESTS = 20_000  # in a night: tests, times rigs, times seeds


def _alone_as(key: str) -> BeforeValidator:
    return BeforeValidator(lambda given: {key: given} if isinstance(given, str) else given)


def _check_seeds(seeds: list[int]) -> list[int]:
    if len(set(seeds)) < len(seeds):
        raise ConfigError("has a seed twice. Keep one.")
    return seeds


def _check_name(name: str) -> str:
    if not 0 < len(file_stem(name).encode()) <= 100:
        raise ConfigError("names a folder, so it needs from 1 to 100 letters or digits.")
    return name


def _read_age(given: Any) -> Any:
    return None if given == "never" else given


Seeds = Annotated[list[Annotated[Integer, Field(ge=0)]], Field(min_length=1), AfterValidator(_check_seeds)]


class RigEntry(Config):
    rig: Label
    form: Literal["sim", "lockstep", "emulated"] | None = Field(None, alias="as")
    cool_down: Time | None = None
    cool_below: Temperature | None = None


class TestEntry(Config):
    test: Label
    rigs: Annotated[list[Label], Field(min_length=1)] | None = None  # by name; all, if left out
    seeds: Seeds | None = None
    changes: dict[Label, str] = Field({}, alias="set")
    timeout: Duration | None = None


class Pruning(Config):
    after: Annotated[Annotated[float, Unit("s", at_least=0)] | None, BeforeValidator(_read_age)] = 30.0 * DAY_S
    cited_in: list[Label] = []  # further folders, with releases that may cite runs


class CampaignConfig(Config):
    version: FileVersion
    name: Annotated[Label, AfterValidator(_check_name)]
    description: str = ""
    rigs: Annotated[list[Annotated[RigEntry, _alone_as("rig")]], Field(min_length=1)]
    tests: Annotated[list[Annotated[TestEntry, _alone_as("test")]], Field(min_length=1)]
    seeds: Seeds | None = None  # each scenario's own, if left out
    budget: Annotated[float, Unit("s", above=0, at_most=366 * DAY_S)] | None = None
    timeout: Duration | None = None
    cool_down: Time = 0.0
    cool_below: Temperature | None = None
    patience: Time = 600.0  # with a rig that is busy or hot
    prune: Pruning = Pruning()


@dataclass(frozen=True)
class Campaign:
    document: Document
    keys: CampaignConfig

    @property
    def folder(self) -> Path:
        return self.document.path.absolute().parent


def load_campaign(path: Path) -> Campaign:
    """Raises FileError."""
    if not path.is_file():
        raise FileError(f"{path}: there is no such file. `twinrig init` writes a campaign to start from.")
    document = Document.read(path)
    if document.tree.keys() & {"policy", "axes"}:
        raise document.error((), "is no campaign. Write one that names it under `tests` or `rigs`.")
    return Campaign(document, document.validate(CampaignConfig))


def rig_beside(folder: Path, given: str) -> Path | str:
    """The path of a campaign's rig, unless it is a shipped name."""
    return folder / given if (folder / given).exists() or given.endswith(("yaml", "yml")) else given


def rigs_named_in(path: Path) -> list[str]:
    """For a stop, which a mistake in any other key must not prevent. Raises FileError."""
    document = Document.read(path)
    entries = document.tree.get("rigs")
    names = [
        entry.get("rig") if isinstance(entry, dict) else entry
        for entry in (entries if isinstance(entries, list) else [entries])
    ]
    if not names or not all(isinstance(name, str) for name in names):
        raise document.error(("rigs",), "must list rigs, so nothing was stopped. Run `twinrig stop` on each rig file.")
    return list(dict.fromkeys(str(rig_beside(path.absolute().parent, str(name))) for name in names))
