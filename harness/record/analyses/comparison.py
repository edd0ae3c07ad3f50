"""The stored result of `twinrig compare`."""

from typing import Literal

from twinrig.config.units import DisplayUnit
from twinrig.util.stored import Stored, StoredDocument


class ComparedFigure(Stored):
    """The means of one measurement or margin in the two sets of runs, in SI."""

    test: str
    kind: Literal["measurement", "margin"]
    name: str
    unit: str
    display_unit: DisplayUnit | None = None  # the unit that the scenario used
    before: float
    after: float
    change: float
    spread: float | None  # the pooled standard deviation; None with one run in each set
    counts: tuple[int, int]
    allowed: float
    by: Literal["tolerance", "spread"]
    changed: bool | None  # None if there are too few runs to decide


class ChangedSetting(Stored):
    key: str
    before: str
    after: str
    tests: list[str]


class Comparison(StoredDocument):
    KIND = "comparison"

    verdict: Literal["unchanged", "changed", "incomplete"]
    source: str
    runs: tuple[int, int]
    figures: list[ComparedFigure]
    verdicts: list[str]  # the tests whose verdict changed
    gaps: list[str]
    left_out: list[str]
    settings: list[ChangedSetting]
