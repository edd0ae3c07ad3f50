"""The model of the document that `twinrig trends --json` prints."""

from typing import Final

from twinrig.config.units import DisplayUnit, show
from twinrig.util.stored import Number, Stored, StoredDocument, stored_as

# Stored values that the code compares.
MARGIN: Final = "margin"
DRIVE_PARAMETER: Final = "drive parameter"
TWIN_RESIDUAL: Final = "twin gap"
INCONCLUSIVE: Final = "undelivered"
SCENARIO_CHANGE: Final = "the scenario"


class NightInfo(Stored):
    name: str
    started: str = stored_as("began")


class NightsLeft(Stored):
    """The nights until a margin reaches zero, with a 95% interval. A bound is None if it may never do so."""

    estimate: float
    low: float | None
    high: float | None


class Flag(Stored):
    kind: str
    rig: str
    source: str
    form: str
    test: str
    margin: str | None  # the name of the check or measurement; None for a flag on verdicts
    nights_left: NightsLeft | None
    message: str = stored_as("words")


class StepChange(Stored):
    night: str
    before: float
    after: float
    changes: list[str]
    at_firmware_change: bool
    flagged: bool
    message: str = stored_as("words")
    point: int  # the first at the new level


class DriftChange(Stored):
    nights: int
    level: float  # of the fitted line, in the last night
    slope_per_night: float
    nights_left: NightsLeft | None
    flagged: bool
    message: str = stored_as("words")
    points: tuple[int, int]  # the first and the last


class FirmwareMedian(Stored):
    firmware: str
    nights: int
    median: Number


class Series(Stored):
    """One metric over time, in SI. `points` are indices into the points of its test or rig."""

    kind: str
    name: str
    unit: str
    written_unit: DisplayUnit | None = None  # the scenario's, if that is not the SI unit
    points: list[int]
    median: list[Number] = stored_as("middle")
    low: list[Number]
    high: list[Number]
    analysed_nights: int = stored_as("judged_nights")
    by_firmware: list[FirmwareMedian]
    step: StepChange | None
    drift: DriftChange | None

    @property
    def display_unit(self) -> DisplayUnit:
        return self.written_unit or DisplayUnit(name=self.unit)

    def show(self, value: float) -> str:
        return show(value, self.display_unit)


class VerdictCounts(Stored):
    passed: int
    failed: int
    inconclusive: int = stored_as("undelivered")


class VerdictTrend(VerdictCounts):
    """The classification of a test's recent verdicts."""

    state: str
    flagged: bool
    message: str = stored_as("words")
    nights: int
    flakes: int


class PointColumns(Stored):
    """The night, firmware and verdict counts of each point."""

    night: list[int]  # indices into the document's `nights`
    firmware: list[str]
    passed: list[int]
    failed: list[int]
    inconclusive: list[int] = stored_as("undelivered")


class SetupChange(Stored):
    point: int
    firmware: str | None  # the new firmware, if it changed
    changes: list[str]


class ParameterChange(Stored):
    name: str
    night: str
    before: str
    after: str


class FirmwareSummary(VerdictCounts):
    firmware: str
    first_night: str
    last_night: str
    nights: int


class Timeline(Stored):
    """What a test and a rig both have, and what charts are drawn from."""

    points: PointColumns
    changes: list[SetupChange]
    series: list[Series]


class TestTrend(Timeline):
    __test__ = False  # for pytest

    test: str
    verdicts: VerdictTrend
    retired: bool  # it is no longer run, and so is not flagged


class RigTrend(Timeline):
    rig: str
    source: str
    form: str
    firmwares: list[FirmwareSummary]
    parameter_changes: list[ParameterChange]
    tests: list[TestTrend]


class TrendsDocument(StoredDocument):
    KIND = "trends"

    source: str
    run_count: int = stored_as("runs")
    nights: list[NightInfo]
    flags: list[Flag]
    rigs: list[RigTrend]
    omitted: list[str] = stored_as("left_out")  # a message for each file or test that could not be used
    report: str | None = None  # the path of the HTML report, with --out
