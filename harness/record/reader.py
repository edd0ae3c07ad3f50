"""The raw contents of a run folder: what was planned, what happened, and what was recorded."""

import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.config.document import suggest
from twinrig.loop.layout import TIMING_COLUMNS, Phase
from twinrig.record import streams
from twinrig.record.streams import Stream
from twinrig.util.errors import FileError
from twinrig.util.reason_codes import ReasonCode

FORMAT = 1
RESULT_FILE, PLAN_FILE, EVENTS_FILE, IDENTITIES_FILE = "run.json", "plan.json", "events.jsonl", "identities.json"
# What is assumed of a folder whose plan is cut off.
_NO_PLAN = {
    "scenario": "unknown",
    "rig": "unknown",
    "form": "unknown",
    "realtime": False,
    "seed": 0,
    "labels": {},
    "requirements": [],
    "started": "",
    "period_s": 1.0,
    "duration_s": 0.0,
    "signals": TIMING_COLUMNS,
    "axes": {},
    "sensors": {},
    "faults": [],
    "actions": [],
    "expect": [],
    "checks": [],
    "is_missing": True,
    "timing": {"max_missed": 0.0, "max_gap": 0.0},
}


def read_json(path: Path) -> dict[str, Any] | None:
    """None if it is missing or cut off."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(content, dict) or "format" not in content:
        return None
    if content["format"] != FORMAT:
        raise FileError(f"{path}: is in format {content['format']}, and this twinrig reads {FORMAT}. Upgrade twinrig.")
    return content


def read_events(folder: Path) -> list[dict[str, Any]]:
    events = []
    try:
        for line in (folder / EVENTS_FILE).read_bytes().split(b"\n")[:-1]:
            events.append(json.loads(line))
    except (OSError, ValueError):
        pass
    return events


def _with_code(event: dict[str, Any], plan: Mapping[str, Any]) -> dict[str, Any]:
    """Add a reason code to an event that was stored before there were codes. Its stored text is all that it has."""
    if event.get("kind") not in ("aborted", "blocked") or "code" in event:
        return event
    subject = event["reason"].partition(": ")[0]
    if event.get("first") and subject in plan["axes"]:
        return event | {"code": ReasonCode.AXIS_TRIPPED}
    return event | {"code": ReasonCode.NOT_ARMED if subject == "not armed" else ReasonCode(event["kind"])}


class Signals(Mapping[str, NDArray[np.float64]]):
    """Recorded signals by name, one value for each tick that ran. Each is read from the file when asked for."""

    def __init__(self, source: Any) -> None:
        """Of a Stream, or an Arrow table."""
        stream = source if isinstance(source, Stream) else Stream.of(source)
        self.units: dict[str, str] = {field.name: field.metadata[b"unit"].decode() for field in stream.schema}
        self._places = {name: place for place, name in enumerate(self.units)}
        self._columns = stream.float_columns()
        self.rows: int = self._columns.rows

    def __getitem__(self, name: str) -> NDArray[np.float64]:
        if name not in self.units:
            raise KeyError(f"{name} is not a signal. {suggest(name, self.units)}")
        return self._columns.column(self._places[name])[: self.rows]

    def head(self, rows: int) -> "Signals":
        head = copy.copy(self)
        head.rows = min(rows, self.rows)
        return head

    def row(self, number: int) -> dict[str, float]:
        """Every signal in one tick, at a cost that does not grow with the run."""
        if not 0 <= number < self.rows:
            raise IndexError(f"there is no row {number} among {self.rows}")
        return dict(zip(self.units, self._columns.row(number), strict=True))

    def last(self) -> dict[str, float]:
        return self.row(self.rows - 1) if self.rows else {}

    def __contains__(self, name: object) -> bool:
        return name in self.units

    def __iter__(self) -> Iterator[str]:
        return iter(self.units)

    def __len__(self) -> int:
        return len(self.units)


@dataclass
class RunFolder:
    path: Path
    plan: dict[str, Any]
    events: list[dict[str, Any]]

    @classmethod
    def read(cls, path: Path) -> "RunFolder":
        plan = read_json(path / PLAN_FILE) or _NO_PLAN
        return cls(path, plan, [_with_code(event, plan) for event in read_events(path)])

    def events_of(self, kind: str) -> list[dict[str, Any]]:
        return [event for event in self.events if event["kind"] == kind]

    @property
    def closing(self) -> dict[str, Any]:
        """The facts from the end of the run; empty if it was never closed."""
        return next(iter(self.events_of("closed")), {})

    @property
    def has_python_test(self) -> bool:
        """Whether a pytest function made the run, and so may have steered it and asserted on it."""
        return ".py::" in str((self.plan.get("definition") or {}).get("test"))

    @cached_property
    def signal_stream(self) -> Stream:
        return Stream.open(self.path / streams.SIGNALS_FILE, streams.signal_schema(self.plan["signals"]))

    @cached_property
    def frame_stream(self) -> Stream:
        return Stream.open(self.path / streams.FRAMES_FILE, streams.FRAME_SCHEMA)

    @property
    def signal_table(self) -> Any:
        """Another table may be put in its place, before anything is judged."""
        return self.signal_stream.table

    @signal_table.setter
    def signal_table(self, table: Any) -> None:
        self.signal_stream = Stream.of(table)
        vars(self).pop("recorded", None)

    @property
    def frame_table(self) -> Any:
        return self.frame_stream.table

    @frame_table.setter
    def frame_table(self, table: Any) -> None:
        self.frame_stream = Stream.of(table)

    @cached_property
    def recorded(self) -> Signals:
        """With the harness's own stop."""
        return Signals(self.signal_stream)

    @cached_property
    def running(self) -> Signals:
        """Without the harness's own stop."""
        return self.recorded.head(int(np.count_nonzero(self.recorded["tick.phase"] == Phase.RUNNING)))

    @cached_property
    def replaced_samples(self) -> Signals:
        """The values that a newer sample replaced within their tick. `plan["sampled_signals"]` names their signals."""
        return Signals(Stream.open(self.path / streams.SAMPLES_FILE, streams.SAMPLE_SCHEMA))

    @cached_property
    def started_s(self) -> float:
        """The rig's time at which the signals' time is 0."""
        first = self.recorded.head(1).last()
        return first["tick.rig_time"] - first["time"] if first else 0.0

    @cached_property
    def ran_to_its_end(self) -> bool:
        """The last running tick is on record: the time was up, the world was done, or the test finished it."""
        last = self.running.last()
        if any(last and last["time"] >= event["time_s"] - 1e-9 for event in self.events_of("finished")):
            return True
        return bool(last) and bool(
            last.get("world.done") or last["time"] > self.plan["duration_s"] - 1.6 * self.plan["period_s"]
        )

    @property
    def is_whole(self) -> bool:
        written = {"samples": 0, **self.closing.get("written", {})}
        found = {"rows": self.recorded.rows, "frames": self.frame_stream.rows, "samples": self.replaced_samples.rows}
        return written == found and not self.plan.get("is_missing")
