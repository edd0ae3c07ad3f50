"""A pool that distributes episodes over cores or a Dask cluster, and checkpoints them so that a study can resume.

An episode's result depends only on its values and its number, so it does not matter which worker runs it.
"""

import contextlib
import copy
import hashlib
import io
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from twinrig.loop.threads import core_count
from twinrig.studies.batch.job import SimulationJob
from twinrig.studies.batch.simulator import Simulator, run_on_worker
from twinrig.studies.batch.vectorised import LANES, Columns, concatenate, group_similar
from twinrig.studies.envelope import Floats
from twinrig.util.documents import write_file
from twinrig.util.errors import Blocked, FileError

if TYPE_CHECKING:
    from distributed import Client, Future

_CONNECT_TIMEOUT_S = 10


class WorkerPool:
    """Worker threads, or a Dask client if `scheduler` gives an address.

    Each finished task is saved in the folder `checkpoints`. `progress` is called with the number of episodes so far.
    """

    def __init__(
        self,
        checkpoints: Path | None = None,
        workers: int | None = None,
        scheduler: str | None = None,
        progress: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.episode_count = self.resumed_count = 0
        self.requested_count = 0  # the episodes so far, and those that are waiting
        self.busy_s = 0.0  # the time that the finished ones took, without compilation
        self._checkpoints, self._progress = checkpoints, progress
        self._simulators: dict[str, Simulator] = {}
        self._sent_jobs: dict[str, Future] = {}
        self._client = _connect(scheduler) if scheduler else None
        self._threads = ThreadPoolExecutor(workers or core_count(), "twinrig episodes")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        if self._client:
            self._client.close()

    def simulator(self, job: SimulationJob) -> Simulator:
        if job.identity not in self._simulators:
            self._simulators[job.identity] = Simulator(job)
        return self._simulators[job.identity]

    def run(self, job: SimulationJob, values: Floats, numbers: Floats) -> Columns:
        """Run one episode for each row of values, and return the results in the same order."""
        simulator = self.simulator(job)
        order = np.arange(len(values)) if simulator.sequential_reason else group_similar(values)
        columns = self._run_tasks(simulator, values[order], np.asarray(numbers, np.float64)[order])
        inverse = np.argsort(order)
        return {name: column[inverse] for name, column in columns.items()}

    def _run_tasks(self, simulator: Simulator, values: Floats, numbers: Floats) -> Columns:
        size = simulator.task_episodes * (2 if len(values) >= 32 * LANES and not simulator.sequential_reason else 1)
        tasks = [(values[n : n + size], numbers[n : n + size]) for n in range(0, len(values), size)]
        paths = [self._checkpoint_path(simulator.job, *task) for task in tasks]
        saved = list(map(_load_checkpoint, paths))
        self.requested_count, started_s = self.episode_count + len(values), time.monotonic() - self.busy_s
        pending = [None if old else self._submit(simulator, *task) for old, task in zip(saved, tasks, strict=True)]
        parts = []
        for path, old, wait, (task_values, _) in zip(paths, saved, pending, tasks, strict=True):
            parts.append(wait() if wait else old)
            if not wait:
                self.resumed_count += len(task_values)
            elif path:
                _save_checkpoint(path, parts[-1])
            self.episode_count += len(task_values)
            self.busy_s = time.monotonic() - started_s
            self._progress(self.episode_count)
        return concatenate(parts)

    def _submit(self, simulator: Simulator, values: Floats, numbers: Floats) -> Callable[[], Columns]:
        """Start a task, and return a function that waits for its result."""
        if self._client:
            job = simulator.job
            if job.identity not in self._sent_jobs:
                # A robot's files are too large to send with each task. As a task's result, they outlive a lost worker.
                self._sent_jobs[job.identity] = self._client.submit(copy.copy, job.pack(), pure=False)
            future = self._client.submit(run_on_worker, self._sent_jobs[job.identity], values, numbers, pure=False)
            return future.result  # type: ignore[no-any-return]
        if simulator.sequential_reason:  # such episodes hold the GIL, so threads would not be faster
            return lambda: simulator.run(values, numbers)
        return self._threads.submit(simulator.run, values, numbers).result

    def _checkpoint_path(self, job: SimulationJob, values: Floats, numbers: Floats) -> Path | None:
        if not self._checkpoints:
            return None
        digest = hashlib.sha256(job.identity.encode() + values.tobytes() + numbers.tobytes()).hexdigest()
        return self._checkpoints / f"{digest}.npz"


def _load_checkpoint(path: Path | None) -> Columns:
    """Return a task's saved results, or nothing if the file is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        if path:
            with np.load(path) as stored:
                return dict(zip(stored["names"].tolist(), stored["values"], strict=True))
    return {}


def _save_checkpoint(path: Path, columns: Columns) -> None:
    content = io.BytesIO()
    np.savez(content, names=list(columns), values=list(columns.values()))
    write_file(path, content.getvalue())


def _connect(address: str) -> "Client":
    try:
        from distributed import Client
    except ImportError:
        raise FileError("--scheduler needs Dask. Install twinrig with its extra: pip install '.[dask]'") from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except ValueError as error:
        raise FileError(f"--scheduler {address}: {error}. Give an address such as tcp://127.0.0.1:8786.") from error
    except OSError as error:
        raise Blocked(f"no Dask scheduler responds at {address}.") from error
    try:
        client.wait_for_workers(1, timeout=_CONNECT_TIMEOUT_S)
    except TimeoutError:
        client.close()
        raise Blocked(f"the Dask scheduler at {address} has no worker. Start one with: dask worker {address}") from None
    return client
