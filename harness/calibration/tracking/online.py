"""Tracking of a run while it is being recorded. Only the run folder is read, so the tick has no extra work."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from twinrig.analysis.run import Run
from twinrig.calibration.dataset import Recording
from twinrig.calibration.loaders import columns_of_run, read_recordings, resample
from twinrig.calibration.rollout import compile_model
from twinrig.calibration.tracking.tracker import Tracker
from twinrig.config.document import suggest
from twinrig.graph.build import RunGraph
from twinrig.loop.axis import Mode
from twinrig.loop.layout import Phase
from twinrig.record import streams
from twinrig.record.analyses.posterior import ReadOptions
from twinrig.record.analyses.track import Alarm, TrackDocument
from twinrig.record.reader import PLAN_FILE, RunFolder, Signals
from twinrig.runner.session import Session
from twinrig.schema.rig import load_stored_rig
from twinrig.util.errors import FileError
from twinrig.util.reason_codes import ReasonCode
from twinrig.util.signals import describe_interruption

OnAlarm = Callable[[Alarm], object]
Progress = Callable[[str], None]
_STALL_TIMEOUT_S = 60.0  # a run that writes nothing for this long is taken to have crashed
_POLL_S = 0.1
_LEAD_ROWS = 32  # kept from before a window, in addition to the longest delay


def _tracked_axis(tracker: Tracker, reading: ReadOptions, name: str, modes: Mapping[str, Mode]) -> str:
    """Choose the axis to track. Raises FileError if the posterior does not apply to such a run."""
    if tracker.twin.model.motion != "rotary":
        raise FileError(f"{name}: has rotary axes, but the posterior's model is linear. Track a log instead.")
    axis = reading.axis or (next(iter(modes)) if len(modes) == 1 else "")
    if axis not in modes:
        problem = f"drives no axis {axis}" if axis else f"drives {len(modes) or 'no'} axes"
        raise FileError(f"{name}: {problem}. Give --axis. {suggest(axis, modes)}")
    tracker.twin.check_modes(name, [modes[axis]])
    return axis


def prepare_for(tracker: Tracker, reading: ReadOptions, graph: RunGraph) -> None:
    """Check that the run can be tracked, and compile the twin, before anything moves. Raises FileError."""
    axis = _tracked_axis(tracker, reading, graph.scenario.name, graph.parts.modes)
    with graph.rig.document.locating():
        graph.rig.check_stands_alone(axis)
    if graph.scenario.keys.record:
        raise graph.scenario.document.error(("record",), "keeps only some ticks, and tracking needs all. Delete it.")
    if graph.scenario.keys.duration <= tracker.span_s + 2 * graph.period_s:
        raise tracker.too_short_error(graph.scenario.name)
    compile_model(tracker.twin.model)


class OnlineTracker:
    """A reader that feeds a `Tracker` from a growing run folder."""

    def __init__(self, tracker: Tracker, reading: ReadOptions, folder: Path, on_alarm: OnAlarm) -> None:
        self._tracker, self._reading, self._folder, self._on_alarm = tracker, reading, folder, on_alarm
        record = RunFolder.read(folder)
        record.require_every_tick("tracking a twin")
        plan, model = record.plan, tracker.twin.model
        modes = {name: Mode[about.mode.upper()] for name, about in plan.axes.items() if about.mode}
        self._axis = axis = _tracked_axis(tracker, reading, folder.name, modes)
        if plan.axes[axis].travel_m_per_rad:
            raise FileError(f"{folder}: {axis} is linear, and `track` follows only rotary axes while they run.")
        self._rig, self._mode, self._period_s = load_stored_rig(folder / "rig.yaml"), modes[axis], plan.period_s
        with self._rig.document.locating():
            self._rig.check_stands_alone(axis)
        longest_delay_s = model.parameters(model.values(np.full((1, len(model.names)), 1 - 1e-6)))[0, -1]
        self._lead_s = longest_delay_s + _LEAD_ROWS * self._period_s
        self._schema, self._read_bytes = streams.signal_schema(plan.signals), 0
        self._buffer = self._schema.empty_table()
        self._alarms_reported = len(tracker.alarms)
        tracker.begin(folder.name, plan.duration_s)

    def _new_batches(self) -> Iterator[pa.RecordBatch]:
        """Read the new record batches. A partly written one is left for the next call."""
        path = self._folder / streams.SIGNALS_FILE
        with contextlib.suppress(OSError, EOFError, pa.ArrowException), pa.OSFile(str(path)) as file:
            file.seek(self._read_bytes)
            while True:
                message = pa.ipc.read_message(file)
                batch = None if message.type == "schema" else pa.ipc.read_record_batch(message, self._schema)
                self._read_bytes = file.tell()
                yield from [batch] if batch else []

    def poll(self, progress: Progress = lambda _: None) -> bool:
        """Track the rows written since the last call, and return whether the file has grown."""
        read_bytes = self._read_bytes
        for batch in self._new_batches():
            table = pa.Table.from_batches([batch])
            running = int(np.count_nonzero(streams.column_values(table, "tick.phase") == Phase.RUNNING))
            self._buffer = pa.concat_tables([self._buffer, table.slice(0, running)])
            time_s = streams.column_values(self._buffer, "time")
            if running and time_s[-1] >= max(self._tracker.processed_until_s, time_s[0]) + 0.9 * self._tracker.window_s:
                self._tracker.process(self._on_grid(Signals(self._buffer)), progress)
                keep_from_s = self._tracker.processed_until_s - self._lead_s
                self._buffer = self._buffer.slice(int(np.searchsorted(time_s, keep_from_s)))
                for alarm in self._tracker.alarms[self._alarms_reported :]:
                    self._alarms_reported += 1
                    self._on_alarm(alarm)
        return self._read_bytes > read_bytes

    def _on_grid(self, signals: Signals) -> Recording:
        """Resample to the tick grid. A missed tick holds its inputs, and has no measurement."""
        first, last = np.rint(signals["time"][[0, -1]] / self._period_s)
        grid_s = np.arange(first, last + 1) * self._period_s
        columns = columns_of_run(signals, self._rig, self._axis, self._mode)
        inputs, measured = resample(grid_s, self._period_s, signals["time"], *columns)
        return Recording.of_arrays(self._folder.name, self._period_s, grid_s, inputs, measured)

    def document(self) -> TrackDocument:
        """Build the result once the run has ended. Raises FileError."""
        self._tracker.end()
        return self._tracker.document(read_recordings([self._folder], self._reading, self._tracker.twin.model))


def _is_in_progress(folder: Path) -> bool:
    return (
        not RunFolder.read(folder).is_closed
        and time.time() - (folder / streams.SIGNALS_FILE).stat().st_mtime < _STALL_TIMEOUT_S
    )


def await_run(path: Path, on_waiting: Callable[[], None]) -> Path:
    """Return `path` if it is a run. For a folder of runs, return the one in progress, or wait for the next."""
    if (path / PLAN_FILE).is_file():
        return path
    if not path.is_dir():
        raise FileError(f"--follow {path}: is not a folder. Give a run folder, or the run's --runs folder.")

    def started_runs() -> set[Path]:
        return {file.parent for file in path.glob(f"*/{streams.FRAMES_FILE}")}  # a new run creates this file last

    finished = {folder for folder in started_runs() if not _is_in_progress(folder)}
    if not started_runs() - finished:
        on_waiting()
    while not (new := started_runs() - finished):
        time.sleep(_POLL_S)
    return max(new)


def follow_folder(tracker: OnlineTracker, folder: Path, progress: Progress) -> None:
    """Track a run of another process until it ends or stalls."""
    while _is_in_progress(folder):
        if not tracker.poll(progress):
            time.sleep(_POLL_S)
    tracker.poll(progress)


def follow_session(tracker: OnlineTracker, session: Session, stride_s: float, progress: Progress) -> Run:
    """Track a run of this process until it ends. If the tracker fails, the run is stopped."""
    try:
        while session.is_running:
            session.advance(until_s=(session.time_s or 0.0) + stride_s)
            tracker.poll(progress)
    except KeyboardInterrupt as interruption:
        session.abort(describe_interruption(interruption), ReasonCode.INTERRUPTED)
        raise
    except Exception as error:
        session.abort(f"the tracker failed: {error}", ReasonCode.HARNESS_FAILED)
        raise
    run = session.wait()
    tracker.poll(progress)
    return run
