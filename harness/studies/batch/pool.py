"""Shares episodes among cores or a cluster, and keeps finished tasks, so that a study that is killed resumes.

An episode's result follows from its values and its number alone, so it does not matter who runs it.
"""

import contextlib
import hashlib
import io
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np

from twinrig.loop.threads import core_count
from twinrig.studies.batch.job import SimulationJob
from twinrig.studies.batch.simulator import Simulator, run_remotely, without_documents
from twinrig.studies.batch.vectorised import LANES, Columns, alike_together, joined
from twinrig.studies.envelope import Floats
from twinrig.util.documents import write_file
from twinrig.util.errors import Blocked, FileError

_SLOW_TASK_EPISODES = 8
_CONNECT_S = 10


class WorkerPool:
    def __init__(
        self,
        kept: Path | None = None,
        workers: int | None = None,
        scheduler: str | None = None,
        progress: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`kept` is the folder for finished tasks. `progress` is told the count of episodes so far."""
        self.rollouts = self.resumed = 0
        self._kept, self._progress = kept, progress
        self._simulators: dict[str, Simulator] = {}
        self._client = _connect(scheduler) if scheduler else None
        self._pool = ThreadPoolExecutor(workers or core_count(), "twinrig episodes")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._client:
            self._client.close()

    def simulator(self, subject: SimulationJob) -> Simulator:
        if subject.identity not in self._simulators:
            self._simulators[subject.identity] = Simulator(subject)
        return self._simulators[subject.identity]

    def run(self, subject: SimulationJob, values: Floats, episodes: Floats) -> Columns:
        """One episode for each row of values."""
        simulator = self.simulator(subject)
        order = np.arange(len(values)) if simulator.why_slow else alike_together(values)
        columns = self._run_tasks(simulator, values[order], np.asarray(episodes, np.float64)[order])
        places = np.argsort(order)
        return {name: column[places] for name, column in columns.items()}

    def _run_tasks(self, simulator: Simulator, values: Floats, episodes: Floats) -> Columns:
        size = _SLOW_TASK_EPISODES if simulator.why_slow else LANES * (2 if len(values) >= 32 * LANES else 1)
        tasks = [(values[n : n + size], episodes[n : n + size]) for n in range(0, len(values), size)]
        paths = [self._path(simulator.subject, *task) for task in tasks]
        recalled = list(map(_recall, paths))
        pending = [None if old else self._submit(simulator, *task) for old, task in zip(recalled, tasks, strict=True)]
        parts = []
        for path, old, result, (own, _) in zip(paths, recalled, pending, tasks, strict=True):
            parts.append(result() if result else old)
            if path and result:
                _remember(path, parts[-1])
            self.rollouts += len(own)
            self.resumed += len(own) * (not result)
            self._progress(self.rollouts)
        return joined(parts)

    def _submit(self, simulator: Simulator, values: Floats, episodes: Floats) -> Callable[[], Columns]:
        subject = simulator.subject
        if self._client:
            shipped = (subject.identity, without_documents(subject), subject.files)
            return self._client.submit(run_remotely, *shipped, values, episodes, pure=False).result  # type: ignore[no-any-return]
        if simulator.why_slow:  # Python's own work, which threads would not speed up
            return lambda: simulator.run(values, episodes)
        return self._pool.submit(simulator.run, values, episodes).result

    def _path(self, subject: SimulationJob, values: Floats, episodes: Floats) -> Path | None:
        if not self._kept:
            return None
        return (
            self._kept
            / f"{hashlib.sha256(subject.identity.encode() + values.tobytes() + episodes.tobytes()).hexdigest()}.npz"
        )


def _recall(path: Path | None) -> Columns:
    with contextlib.suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        if path:
            with np.load(path) as stored:
                return dict(zip(stored["names"].tolist(), stored["values"], strict=True))
    return {}


def _remember(path: Path, columns: Columns) -> None:
    content = io.BytesIO()
    np.savez(content, names=list(columns), values=list(columns.values()))
    write_file(path, content.getvalue())


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise FileError("--scheduler needs Dask. Install twinrig with its extra: pip install '.[dask]'") from None
    try:
        client = Client(address, timeout=_CONNECT_S, set_as_default=False)
    except ValueError as error:
        raise FileError(f"--scheduler {address}: {error}. Write, say, tcp://127.0.0.1:8786.") from error
    except OSError as error:
        raise Blocked(f"no Dask scheduler answers at {address}.") from error
    try:
        client.wait_for_workers(1, timeout=_CONNECT_S)
    except TimeoutError:
        client.close()
        raise Blocked(f"the Dask scheduler at {address} has no worker. Start one with: dask worker {address}") from None
    return client
