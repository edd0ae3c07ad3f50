"""Tracks a run while it is being recorded. It reads only the run's folder, so the tick does no work for it."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from twinrig.analysis.run import Run
from twinrig.calibration.dataset import Recording
from twinrig.calibration.loaders import Reading, columns_of_run, read_recordings, resampled
from twinrig.calibration.rollout import Rollouts
from twinrig.calibration.tracking.tracker import Tracker
from twinrig.config.document import suggest
from twinrig.graph.build import RunGraph
from twinrig.loop.axis import Mode
from twinrig.loop.layout import Phase
from twinrig.models.servo import DRIVE_INPUTS
from twinrig.record import streams
from twinrig.record.reader import PLAN_FILE, RunFolder, Signals
from twinrig.runner.session import Session
from twinrig.schema.rig import load_stored_rig
from twinrig.util.errors import FileError
from twinrig.util.reason_codes import ReasonCode
from twinrig.util.signals import describe_interruption

OnAlarm = Callable[[Mapping[str, Any]], object]
Progress = Callable[[str], None]
STALLED_S = 60.0  # a run that writes nothing for so long has died
_POLL_S = 0.1
_LEAD_ROWS = 32  # kept from before a window, beyond the longest delay


def _tracked_axis(tracker: Tracker, reading: Reading, name: str, modes: Mapping[str, Mode]) -> str:
    """Raises FileError if the posterior cannot follow such a run."""
    if tracker.stored.belief.model.motion != "rotary":
        raise FileError(f"{name}: turns its axes, and the posterior is of a linear machine. Track a log of it instead.")
    axis = reading.axis or (next(iter(modes)) if len(modes) == 1 else "")
    if axis not in modes:
        lacking = f"drives no axis {axis}" if axis else f"drives {len(modes) or 'no'} axes"
        raise FileError(f"{name}: {lacking}. Give --axis. {suggest(axis, modes)}")
    tracker.stored.check_modes(name, [modes[axis]])
    return axis


def prepare_for(tracker: Tracker, reading: Reading, graph: RunGraph) -> None:
    """Refuses what cannot be tracked, and compiles the twin, before anything moves."""
    _tracked_axis(tracker, reading, graph.scenario.name, graph.parts.modes)
    if graph.scenario.keys.duration <= tracker.span_s + 2 * graph.period_s:
        raise tracker.too_short(graph.scenario.name)
    still = dict.fromkeys(DRIVE_INPUTS, np.zeros(1))
    Rollouts(tracker.stored.belief.model, Recording.of_arrays("", 1.0, np.zeros(1), still, {}))


class OnlineTracker:
    def __init__(self, tracker: Tracker, reading: Reading, folder: Path, on_alarm: OnAlarm) -> None:
        self._tracker, self._reading, self._folder, self._on_alarm = tracker, reading, folder, on_alarm
        plan, model = RunFolder.read(folder).plan, tracker.stored.belief.model
        modes = {name: Mode[about.mode.upper()] for name, about in plan.axes.items() if about.mode}
        self._axis = axis = _tracked_axis(tracker, reading, folder.name, modes)
        self._rig, self._mode, self._period_s = load_stored_rig(folder / "rig.yaml"), modes[axis], plan.period_s
        longest_delay_s = model.parameters(model.values(np.full((1, len(model.names)), 1 - 1e-6)))[0, -1]
        self._lead_s = longest_delay_s + _LEAD_ROWS * self._period_s
        self._schema, self._read_bytes = streams.signal_schema(plan.signals), 0
        self._kept = self._schema.empty_table()
        self._alarms_told = len(tracker.alarms)
        tracker.begin(folder.name, plan.duration_s)

    def _new_batches(self) -> Iterator[Any]:
        """The last may be half written, and is then read the next time."""
        path = self._folder / streams.SIGNALS_FILE
        with contextlib.suppress(OSError, EOFError, pa.ArrowException), pa.OSFile(str(path)) as file:
            file.seek(self._read_bytes)
            while True:
                message = pa.ipc.read_message(file)
                batch = None if message.type == "schema" else pa.ipc.read_record_batch(message, self._schema)
                self._read_bytes = file.tell()
                yield from [batch] if batch else []

    def poll(self, progress: Progress = lambda _: None) -> bool:
        """Tracks what has been written since. Returns whether there was any."""
        read_bytes = self._read_bytes
        for batch in self._new_batches():
            table = pa.Table.from_batches([batch])
            running = int(np.count_nonzero(streams.column_values(table, "tick.phase") == Phase.RUNNING))
            self._kept = pa.concat_tables([self._kept, table.slice(0, running)])
            time_s = streams.column_values(self._kept, "time")
            if running and time_s[-1] >= max(self._tracker.done_s, time_s[0]) + 0.9 * self._tracker.window_s:
                self._tracker.take(self._on_grid(Signals(self._kept)), progress)
                self._kept = self._kept.slice(int(np.searchsorted(time_s, self._tracker.done_s - self._lead_s)))
                for alarm in self._tracker.alarms[self._alarms_told :]:
                    self._alarms_told += 1
                    self._on_alarm(alarm)
        return self._read_bytes > read_bytes

    def _on_grid(self, signals: Signals) -> Recording:
        """Through a missed tick the inputs are held, and there is no sample."""
        first, last = np.rint(signals["time"][[0, -1]] / self._period_s)
        grid_s, columns = (
            np.arange(first, last + 1) * self._period_s,
            columns_of_run(signals, self._rig, self._axis, self._mode),
        )
        inputs, measured = resampled(grid_s, self._period_s, signals["time"], *columns)
        return Recording.of_arrays(self._folder.name, self._period_s, grid_s, inputs, measured)

    def document(self) -> dict[str, Any]:
        """Once the run is over. Raises FileError."""
        self._tracker.end()
        return self._tracker.document(read_recordings([self._folder], self._reading, self._tracker.stored.belief.model))


def _is_alive(folder: Path) -> bool:
    return (
        not RunFolder.read(folder).is_closed
        and time.time() - (folder / streams.SIGNALS_FILE).stat().st_mtime < STALLED_S
    )


def await_run(path: Path, on_waiting: Callable[[], None]) -> Path:
    """That run; or, of a folder of runs, the one that is going on or else the next to begin."""
    if (path / PLAN_FILE).is_file():
        return path
    if not path.is_dir():
        raise FileError(f"--follow {path}: is no folder. Name a run, or the folder that its --runs will name.")

    def begun() -> set[Path]:
        return {file.parent for file in path.glob(f"*/{streams.FRAMES_FILE}")}  # the last of a new run's files

    over = {folder for folder in begun() if not _is_alive(folder)}
    if not begun() - over:
        on_waiting()
    while not (new := begun() - over):
        time.sleep(_POLL_S)
    return max(new)


def follow_folder(follower: OnlineTracker, folder: Path, progress: Progress) -> None:
    """Until its run is over, or has died."""
    while _is_alive(folder):
        if not follower.poll(progress):
            time.sleep(_POLL_S)
    follower.poll(progress)


def follow_session(follower: OnlineTracker, session: Session, stride_s: float, progress: Progress) -> Run:
    """Runs it. If the tracker fails, the run is stopped."""
    try:
        while session.is_running:
            session.advance(until_s=(session.time_s or 0.0) + stride_s)
            follower.poll(progress)
    except KeyboardInterrupt as interruption:
        session.abort(describe_interruption(interruption), ReasonCode.INTERRUPTED)
        raise
    except Exception as error:
        session.abort(f"the tracker failed: {error}", ReasonCode.HARNESS_FAILED)
        raise
    run = session.wait()
    follower.poll(progress)
    return run
