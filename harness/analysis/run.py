"""A finished run, as tests and scripts see it."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.judge.verdict import judge
from twinrig.record import streams
from twinrig.record.reader import PLAN_FILE, RESULT_FILE, RunFolder, Signals, read_json
from twinrig.record.verdict import Verdict
from twinrig.util.errors import FileError
from twinrig.util.reason_codes import ReasonCode


def _do_nothing() -> None:
    pass


class Run:
    """`run["wheel.velocity"]` is that signal in each running tick."""

    def __init__(self, record: RunFolder, result: dict[str, Any]) -> None:
        self.record = record
        self.result = result  # the content of `run.json`
        self.path: Path = record.path
        self.source: str = result["source"]
        self._verdict = Verdict(result["verdict"])
        self.on_verdict_read: Callable[[], object] = _do_nothing  # lets pytest see that a test has looked

    @property
    def verdict(self) -> Verdict:
        self.on_verdict_read()
        return self._verdict

    @property
    def reasons(self) -> list[str]:
        self.on_verdict_read()
        reasons: list[str] = self.result["reasons"]
        return reasons

    @property
    def reason_codes(self) -> list[str]:
        """One for each reason. A result that was stored before there were codes has none."""
        self.on_verdict_read()
        codes: list[str] = self.result.get("reason_codes", [])
        return codes

    @property
    def coded_reasons(self) -> list[tuple[str, str]]:
        """Each reason's code and message. The code is empty in a result that was stored without codes."""
        return list(zip_longest(self.reason_codes, self.reasons, fillvalue=""))

    @property
    def signals(self) -> Signals:
        return self.record.running

    def __getitem__(self, signal: str) -> NDArray[np.float64]:
        return self.signals[signal]

    def signal_pieces(self) -> Iterator[Any]:
        """The running ticks in several Arrow tables, for going through a long run in little memory."""
        return self.record.signal_stream.pieces(rows=self.signals.rows)

    @cached_property
    def frames(self) -> Any:
        """Every frame, as an Arrow table. `time` is the signals' time: negative during set-up."""
        return self._with_time(self.record.frame_table)

    def frame_pieces(self) -> Iterator[Any]:
        """The same rows, in several tables."""
        return map(self._with_time, self.record.frame_stream.pieces())

    def _with_time(self, frames: Any) -> Any:
        times_s = np.round(streams.column_values(frames, "rig_time") - self.record.started_s, 9)
        return streams.with_floats(frames, "time", times_s)

    def __repr__(self) -> str:
        return f"<Run {self.result['scenario']} on {self.result['rig']}: {self._verdict} ({self.source})>"


def open_run(path: str | os.PathLike[str]) -> Run:
    """A run folder, or its `run.json`. One that is cut off opens as far as it goes, as `aborted`."""
    folder = Path(path).absolute()
    folder = folder.parent if folder.name == RESULT_FILE else folder
    if not (folder / RESULT_FILE).exists() and not (folder / PLAN_FILE).exists():
        inside = sorted(folder.glob(f"*/{RESULT_FILE}")) if folder.is_dir() else []
        hint = f" The newest run in it is {inside[-1].parent}." if inside else ""
        raise FileError(f"{path}: is not a run folder, since it has no {RESULT_FILE}.{hint}")
    record, result = RunFolder.read(folder), read_json(folder / RESULT_FILE)
    if result is None:
        _mark_damaged(record, f"the run folder is cut off: {RESULT_FILE} cannot be read")
    elif not record.is_whole:
        result = None
    elif len(record.events) != result.get("event_count"):  # its last lines are gone, or came after the verdict
        _mark_damaged(record, "the run ended before its verdict was written, or is cut off")
        result = None
    return Run(record, {**(result or judge(record)), "path": str(folder)})


def _mark_damaged(record: RunFolder, reason: str) -> None:
    record.events.append({"kind": "aborted", "code": ReasonCode.RECORD_DAMAGED, "reason": reason})
