"""A finished run, as tests and scripts see it."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.frequency import FrequencyResponse
from twinrig.analysis.judge.measurements import first_response
from twinrig.analysis.judge.passes import passes_of
from twinrig.analysis.judge.verdict import judge
from twinrig.analysis.supplied import Limit, supplied_event
from twinrig.config.document import suggest
from twinrig.record import streams
from twinrig.record.events import Event, RunAborted
from twinrig.record.reader import PLAN_FILE, RESULT_FILE, RunFolder, Signals, read_result
from twinrig.record.result import RunResult
from twinrig.record.selection import known_names, members_of, scalar_of
from twinrig.record.verdict import Verdict
from twinrig.util.errors import ConfigError, FileError, NotMeasurable
from twinrig.util.reason_codes import ReasonCode


def _do_nothing() -> None:
    pass


class Run:
    """A finished run. `run["wheel.velocity"]` is that signal in each running tick."""

    def __init__(self, record: RunFolder, evaluation: RunResult) -> None:
        self.record = record
        self.evaluation = evaluation  # `result`, with types
        self.path: Path = record.path
        self.source: str = evaluation.source
        self.on_verdict_read: Callable[[], object] = _do_nothing  # lets pytest see that a test has looked
        self.amender: Callable[[Run, Event], None] | None = None  # only the process that made the run has one

    def amend(self, event: Event) -> None:
        """Add an event to the run's folder, and judge the run again."""
        if not self.amender:
            raise RuntimeError("only the test that made a run can add a measurement to it")
        self.amender(self, event)

    def measure(self, name: str, value: str | float, *, min: Limit = None, max: Limit = None) -> None:
        """Store a figure that the test has computed as a measurement, and judge the run again.

        Each number is a quantity such as "3 ms", or is in SI and takes the dimension of the others.
        """
        if any(one.name == name for one in self.evaluation.measurements):
            raise ValueError(f"the run already has a measurement called {name}")
        self.amend(supplied_event(name, value, min, max))

    def frequency_response(self, output: str, input: str, *, during: str | None = None) -> FrequencyResponse:
        """Return one expression's response to another, in the whole run or in the first pass through a step."""
        self.record.require_every_tick("a frequency response")
        procedure = self.record.plan.procedure
        if during and not (procedure and during in procedure.spans and passes_of(self.record, during)):
            raise ValueError(f"the run has no pass through a step called {during}")
        try:
            return first_response(self.record, output, input, during)
        except (ConfigError, NotMeasurable) as error:
            raise ValueError(f"the response of {output} to {input} cannot be measured: {error}") from None

    @cached_property
    def result(self) -> dict[str, Any]:
        """The content of `run.json`."""
        return self.evaluation.to_json()

    @property
    def verdict(self) -> Verdict:
        self.on_verdict_read()
        return self.evaluation.verdict

    @property
    def reasons(self) -> list[str]:
        self.on_verdict_read()
        return self.evaluation.reasons

    @property
    def reason_codes(self) -> list[str]:
        """One code for each reason. A result that was stored before there were codes has none."""
        self.on_verdict_read()
        return self.evaluation.reason_codes

    @property
    def coded_reasons(self) -> list[tuple[str, str]]:
        """Each reason's code and message. The code is empty in a result that was stored without codes."""
        return list(zip_longest(self.reason_codes, self.reasons, fillvalue=""))

    @property
    def signals(self) -> Signals:
        return self.record.running

    @cached_property
    def full_rate(self) -> Signals:
        """Every signal in each tick that is kept, with those of the stop. With `record`, that is around each event."""
        return Signals(self.record.full_rate_stream)

    @property
    def cycles(self) -> Signals:
        """With `record`: one row for each cycle, with `NAME.min`, `.max`, `.mean` and `.rms` of each kept signal."""
        return self.record.cycles

    def __getitem__(self, signal: str) -> NDArray[np.float64]:
        """Return a signal in each tick. A group's signal or a vector has a column for each member."""
        signals, groups = self.signals, self.record.plan.groups
        if (scalar := signal if signal in signals else scalar_of(signal, signals, groups)) in signals:
            return signals[scalar]
        if members := members_of(signal, signals, groups):
            return np.column_stack([signals[member] for member in members])
        raise KeyError(f"{signal} is not a signal. {suggest(signal, known_names(signals, groups))}")

    def signal_pieces(self) -> Iterator[streams.Table]:
        """Yield the running ticks in several Arrow tables, for going through a long run in little memory."""
        return self.record.signal_stream.pieces(rows=self.signals.rows)

    @cached_property
    def frames(self) -> streams.Table:
        """Every frame, as an Arrow table. `time` is the signals' time: negative during set-up."""
        return self._with_time(self.record.frame_table)

    def frame_pieces(self) -> Iterator[streams.Table]:
        """Yield the rows of `frames` in several tables."""
        return map(self._with_time, self.record.frame_stream.pieces())

    def _with_time(self, frames: streams.Table) -> streams.Table:
        times_s = np.round(streams.column_values(frames, "rig_time") - self.record.started_s, 9)
        return streams.with_floats(frames, "time", times_s)

    def __repr__(self) -> str:
        result = self.evaluation
        return f"<Run {result.scenario} on {result.rig}: {result.verdict} ({result.source})>"


def open_run(path: str | os.PathLike[str]) -> Run:
    """Open a run folder, or its `run.json`. A folder that is cut off opens as far as it goes, as `aborted`."""
    folder = Path(path).absolute()
    folder = folder.parent if folder.name == RESULT_FILE else folder
    if not (folder / RESULT_FILE).exists() and not (folder / PLAN_FILE).exists():
        inside = sorted(folder.glob(f"*/{RESULT_FILE}")) if folder.is_dir() else []
        hint = f" The newest run in it is {inside[-1].parent}." if inside else ""
        raise FileError(f"{path}: is not a run folder, since it has no {RESULT_FILE}.{hint}")
    record, result = RunFolder.read(folder), read_result(folder)
    if result is None:
        _mark_damaged(record, f"the run folder is cut off: {RESULT_FILE} cannot be read")
    elif not record.is_complete:
        result = None
    elif len(record.events) != result.event_count:  # its last events are gone, or came after the verdict
        _mark_damaged(record, "the run ended before its verdict was written, or is cut off")
        result = None
    result = result or judge(record)
    result.path = str(folder)
    return Run(record, result)


def _mark_damaged(record: RunFolder, reason: str) -> None:
    record.events.append(RunAborted(code=ReasonCode.RECORD_DAMAGED, reason=reason))
