"""The model of `segments.jsonl`: what each segment of a run with `record` showed, judged on every sample."""

import json
from collections.abc import Iterator
from pathlib import Path

from twinrig.record.plan import REDUCED_FORMAT, PlannedCheck, PlannedMeasurement
from twinrig.record.result import Clamping, DriveEvent, Excerpt, Residual, Timing
from twinrig.util.stored import Stored

SEGMENTS_FILE = "segments.jsonl"


class CheckFinding(Stored):
    has_rows: bool = False
    passes: int = 0  # the windows that ended
    missing: str | None = None
    margin: float | None = None
    worst_at_s: float | None = None
    values_at_worst: dict[str, float | None] = {}
    failed_at_s: float | None = None
    faults_at_failure: list[str] = []
    faults_at_worst: list[str] = []
    triggers: int | None = None
    worst_trigger_at_s: float | None = None
    is_guarded: bool = False  # its conditions on the scenario's own signals kept it from failing


class MeasurementFinding(Stored):
    """A measurement in each window that ended in the segment."""

    values: list[float | None]
    passes: list[tuple[float, float, bool, int, int]] = []  # the fields of each `Pass`
    missing: dict[int, str] = {}  # by index: why there is no value


class FaultFindings(Stored):
    """What only the rows around a fault's windows can show. Each is by the fault's `key`."""

    hidden: dict[str, str | None] = {}  # why it could not show while it acted, or None once it could
    excess_torque: dict[str, tuple[float, float, float]] = {}  # the first time, torque and limit
    effects_s: dict[str, tuple[float, float]] = {}  # its first effect, and the one that a check must outlast


class Conclusion(Stored):
    """What the last segment adds, for the conditions that concern the run as a whole."""

    rows: str  # those of `Digest`, as little-endian floats in base64
    checks: list[PlannedCheck]  # each in its last window
    measurements: list[PlannedMeasurement]
    decided_s: dict[str, float]  # by a reading's name: when its outcome could no longer change
    settled_early_s: dict[str, float | None]  # of a settling time: when it had settled, if before each of its windows
    faults: FaultFindings


class SegmentFindings(Stored):
    format: int
    first_tick: int
    end_tick: int  # the first of the next segment
    last_row: str  # in base64
    checks: dict[str, CheckFinding] = {}
    measurements: dict[str, MeasurementFinding] = {}
    gaps: dict[str, list[str]] = {}  # the messages of unmet validity conditions, by reason code
    events: list[DriveEvent] = []
    timing: Timing
    clamps: dict[str, Clamping] = {}
    residuals: dict[str, Residual] = {}
    excerpts: list[Excerpt] = []
    not_kept: dict[str, int] = {}  # by cause: the events beyond `max_events`
    conclusion: Conclusion | None = None


def read_segments(folder: Path) -> Iterator[SegmentFindings]:
    """Yield the segments up to the first that is cut off or damaged, or that does not follow the one before it."""
    next_tick = 0
    try:
        with (folder / SEGMENTS_FILE).open("rb") as file:
            for line in file:
                segment = SegmentFindings.model_validate(json.loads(line))
                if not line.endswith(b"\n") or (segment.format, segment.first_tick) != (REDUCED_FORMAT, next_tick):
                    return
                next_tick = segment.end_tick
                yield segment
    except (OSError, ValueError):
        return
