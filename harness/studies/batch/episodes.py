"""What became of episodes, and the file that keeps every one."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import parquet

from twinrig.analysis.acceptance import EPISODES_FILE
from twinrig.loop.evaluator import HAIR
from twinrig.loop.random import stream_of
from twinrig.studies.batch.job import SimulationJob
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.batch.vectorised import Columns
from twinrig.studies.envelope import Flags, Floats, ParameterSamples
from twinrig.util.documents import FORMAT
from twinrig.util.errors import FileError

OUTCOMES = ("done_well", "done_wastefully", "partly_done", "recovered", "failed")
BASELINE, OWN_MODEL = "baseline", "given"
_NUMBERS_IN_A_SERIES = 2**30


def episode_numbers(seed: int, series: str, count: int, first: int = 0) -> Floats:
    """Episodes of two series share no random draws. Those of one series are the same for every policy."""
    start = (int(stream_of(seed, series)) >> 24) % 2**19
    return start * _NUMBERS_IN_A_SERIES + first + np.arange(count, dtype=np.float64)


@dataclass(frozen=True)
class Episodes:
    worlds: ParameterSamples
    numbers: Floats
    columns: Columns

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: NDArray[Any] | slice) -> "Episodes":
        return Episodes(self.worlds[rows], self.numbers[rows], {name: own[rows] for name, own in self.columns.items()})

    def named(self, prefix: str) -> Columns:
        return {name.removeprefix(prefix): own for name, own in self.columns.items() if name.startswith(prefix)}

    @property
    def is_spoilt(self) -> Flags:
        """A violation, whatever its checks say."""
        return np.asarray((self.columns["tripped"] != 0) | self._holds("unsound", False) | self.worlds.is_beyond)

    @cached_property
    def margin(self) -> Floats:
        """The checks' least. It is negative if the episode is spoilt, or a check was not judged."""
        margins = np.array([*self.named("check.").values(), np.full(len(self), np.inf)])
        least: Floats = np.nanmin(margins, axis=0)
        return np.where(np.isnan(margins).any(axis=0) | self.is_spoilt, np.minimum(least, -HAIR), least)

    @property
    def violated(self) -> Flags:
        return self.margin < 0

    def _holds(self, column: str, otherwise: bool) -> Flags:
        return self.columns[column] > 0 if column in self.columns else np.full(len(self), otherwise)

    @property
    def is_done(self) -> Flags:
        return self._holds("done", True)

    @property
    def useful(self) -> Flags:
        return self.is_done & self._holds("well", True) & ~self.violated

    @property
    def outcomes(self) -> NDArray[np.intp]:
        """Each one's place in OUTCOMES."""
        cases = [
            self.violated,
            ~self.is_done,
            self._holds("off_course", False),
            ~self._holds("well", True),
        ]
        return np.select(cases, [4, 2, 3, 1], 0)


def play(runner: WorkerPool, subject: SimulationJob, worlds: ParameterSamples, numbers: Floats) -> Episodes:
    """A world that is out of range is not run, since its values may mean nothing."""
    inside = ~worlds.is_beyond
    values = worlds.values[inside] if inside.any() else np.array([subject.nominal])
    found, columns = runner.run(subject, values, numbers[inside] if inside.any() else np.zeros(1)), {}
    for name in sorted(found):
        columns[name] = np.full(len(worlds), 0.0 if name == "tripped" else np.nan)
        columns[name][inside] = found[name][: inside.sum()]
    return Episodes(worlds, numbers, columns)


class EpisodeFile:
    """Written as the study goes, so that memory does not grow with it."""

    def __init__(self, path: Path, keys: list[str]) -> None:
        self.path, self.rows, self._keys = path, 0, keys
        self._writer: Any = None

    def append(self, episodes: Episodes, stage: str, policy: str, model: str, weights: Floats | None = None) -> None:
        count = len(episodes)
        table = {
            "id": self.rows + np.arange(count),
            **{name: pa.repeat(word, count) for name, word in (("stage", stage), ("policy", policy), ("model", model))},
            "episode": episodes.numbers.astype(np.int64),
            "weight": np.ones(count) if weights is None else weights,
            **dict(zip(self._keys, np.ascontiguousarray(episodes.worlds.values.T), strict=True)),
            "margin": episodes.margin,
            "violated": episodes.violated,
            "useful": episodes.useful,
            "outcome": pa.array(OUTCOMES).take(episodes.outcomes),
            "tripped": episodes.columns["tripped"] != 0,
            "out_of_range": episodes.worlds.is_beyond,
            "clipped": episodes.worlds.is_clipped,
            **{name: own for name, own in episodes.columns.items() if name.startswith(("check.", "metric."))},
        }
        batch = pa.table(table, metadata={"format": str(FORMAT), "source": "simulated"})
        try:
            self._writer = self._writer or parquet.ParquetWriter(self.path, batch.schema, write_statistics=False)
            self._writer.write_table(batch)
        except OSError as error:
            raise FileError(f"{self.path}: cannot be written: {error}. Give --out another place.") from error
        self.rows += count

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def read_episode(folder: Path, number: int) -> dict[str, Any]:
    """The row with that `id`. Raises FileError."""
    try:
        with parquet.ParquetFile(folder / EPISODES_FILE) as file:
            for batch in file.iter_batches():
                if 0 <= (row := number - batch["id"][0].as_py()) < len(batch):
                    return dict(batch.slice(row, 1).to_pylist()[0])
            count = file.metadata.num_rows
    except (OSError, pa.ArrowException) as error:
        raise FileError(f"{folder / EPISODES_FILE}: cannot be read. Make the map first, or give its --out.") from error
    raise FileError(f"{folder / EPISODES_FILE}: has the episodes 0 to {count - 1}, and not {number}.")
