"""The results of episodes, and the Parquet file in which a map keeps all of them.

An episode is one simulation of one sample. Its number selects its random streams.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import parquet

from twinrig.analysis.acceptance import EPISODES_FILE
from twinrig.loop.evaluator import TIE_MARGIN
from twinrig.loop.random import stream_of
from twinrig.studies.batch.job import SimulationJob
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.batch.vectorised import Columns
from twinrig.studies.envelope import Flags, Floats, ParameterSamples
from twinrig.util.documents import FORMAT
from twinrig.util.errors import FileError

OUTCOMES = ("done_well", "done_wastefully", "partly_done", "recovered", "failed")
_NUMBERS_PER_SERIES = 2**30


def episode_numbers(seed: int, series: str, count: int, first: int = 0) -> Floats:
    """Return consecutive episode numbers of a named series.

    Two series share no random numbers. Within a series, every policy gets the same ones (common random numbers).
    """
    start = (int(stream_of(seed, series)) >> 24) % 2**19
    return start * _NUMBERS_PER_SERIES + first + np.arange(count, dtype=np.float64)


@dataclass(frozen=True)
class Episodes:
    """A table of episodes. `Simulator.run` describes the columns."""

    samples: ParameterSamples
    numbers: Floats
    columns: Columns

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: NDArray[np.bool_] | NDArray[np.intp] | slice) -> "Episodes":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Episodes(self.samples[rows], self.numbers[rows], columns)

    def group(self, prefix: str) -> Columns:
        """Return the columns whose names start with `prefix`, named without it."""
        return {name.removeprefix(prefix): column for name, column in self.columns.items() if name.startswith(prefix)}

    @property
    def tripped(self) -> Flags:
        return np.asarray(self.columns["tripped"] != 0)

    @property
    def failed_outside_checks(self) -> Flags:
        """Whether each episode is a violation whatever its checks say."""
        return self.tripped | self._flag("other_failure", False) | self.samples.is_out_of_range

    @cached_property
    def margin(self) -> Floats:
        """The smallest margin of any check. It is negative if a check was not judged, or something else failed."""
        margins = np.array([*self.group("check.").values(), np.full(len(self), np.inf)])
        smallest: Floats = np.nanmin(margins, axis=0)
        must_fail = np.isnan(margins).any(axis=0) | self.failed_outside_checks
        return np.where(must_fail, np.minimum(smallest, -TIE_MARGIN), smallest)

    @property
    def violated(self) -> Flags:
        return self.margin < 0

    @property
    def is_done(self) -> Flags:
        return self._flag("done", True)

    @property
    def useful(self) -> Flags:
        return self.is_done & self._flag("well", True) & ~self.violated

    @property
    def outcomes(self) -> NDArray[np.intp]:
        """Each episode's index into OUTCOMES."""
        cases = [self.violated, ~self.is_done, self._flag("off_course", False), ~self._flag("well", True)]
        return np.select(cases, [4, 2, 3, 1], 0)

    def _flag(self, column: str, default: bool) -> Flags:
        return self.columns[column] > 0 if column in self.columns else np.full(len(self), default)


def simulate(pool: WorkerPool, job: SimulationJob, samples: ParameterSamples, numbers: Floats) -> Episodes:
    """Run one episode for each sample. A sample that is out of range may be meaningless, so it gets NaN results."""
    in_range = ~samples.is_out_of_range
    if in_range.any():
        results = pool.run(job, samples.values[in_range], numbers[in_range])
    else:  # one episode is still needed, to learn the names of the columns
        results = pool.run(job, np.array([job.nominal]), np.zeros(1))
    columns = {}
    for name in sorted(results):
        columns[name] = np.full(len(samples), 0.0 if name == "tripped" else np.nan)
        columns[name][in_range] = results[name][: in_range.sum()]
    return Episodes(samples, numbers, columns)


class EpisodeWriter:
    """The writer of a map's episodes. It writes each batch at once, so that memory does not grow with the study."""

    def __init__(self, path: Path, keys: list[str]) -> None:
        self.path, self._keys, self._rows = path, keys, 0
        self._writer: parquet.ParquetWriter | None = None

    def append(self, episodes: Episodes, stage: str, policy: str, model: str, weights: Floats | None = None) -> None:
        count = len(episodes)
        table = {
            "id": self._rows + np.arange(count),
            "stage": pa.repeat(stage, count),
            "policy": pa.repeat(policy, count),
            "model": pa.repeat(model, count),
            "episode": episodes.numbers.astype(np.int64),
            "weight": np.ones(count) if weights is None else weights,
            **dict(zip(self._keys, np.ascontiguousarray(episodes.samples.values.T), strict=True)),
            "margin": episodes.margin,
            "violated": episodes.violated,
            "useful": episodes.useful,
            "outcome": pa.array(OUTCOMES).take(episodes.outcomes),
            "tripped": episodes.tripped,
            "out_of_range": episodes.samples.is_out_of_range,
            "clipped": episodes.samples.is_clipped,
            **{name: column for name, column in episodes.columns.items() if name.startswith(("check.", "metric."))},
        }
        batch = pa.table(table, metadata={"format": str(FORMAT), "source": "simulated"})
        try:
            self._writer = self._writer or parquet.ParquetWriter(self.path, batch.schema, write_statistics=False)
            self._writer.write_table(batch)
        except OSError as error:
            raise FileError(f"{self.path}: cannot be written: {error}. Give --out another folder.") from error
        self._rows += count

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def read_episode(folder: Path, row_id: int) -> dict[str, Any]:
    """Read the row with this `id` from a map's episodes. Its columns depend on the study. Raises FileError."""
    path = folder / EPISODES_FILE
    try:
        with parquet.ParquetFile(path) as file:
            for batch in file.iter_batches():
                if 0 <= (row := row_id - batch["id"][0].as_py()) < len(batch):
                    return dict(batch.slice(row, 1).to_pylist()[0])
            count = file.metadata.num_rows
    except (OSError, pa.ArrowException) as error:
        raise FileError(f"{path}: cannot be read. Make the map first, or give its folder to --out.") from error
    raise FileError(f"{path}: has no episode {row_id}. Give an id from 0 to {count - 1}.")
