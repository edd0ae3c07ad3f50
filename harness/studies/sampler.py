"""A study's seeded random streams, and the simulation and recording of its episodes."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from twinrig.analysis.acceptance import CANDIDATE
from twinrig.loop.random import stream_of
from twinrig.record.analyses.map import STUDY_MODEL
from twinrig.studies.batch.episodes import Episodes, EpisodeWriter, episode_numbers, simulate
from twinrig.studies.batch.job import SimulationJob
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.envelope import Floats, ParameterSamples
from twinrig.studies.study import Study
from twinrig.util.time_left import describe_time_left

Progress = Callable[[str], None]
_DEFAULT_REPEATS = 4  # episodes for each sample, if the scenario is random
# The status line's text for the stage names that `episodes.parquet` stores.
_STAGE_LABELS = {
    "plain": "Monte Carlo sampling",
    "scout": "searching for failure regions",
    "rare": "importance sampling",
    "repeat": "testing for randomness",
    "extreme": "corner cases",
}


class Sampler:
    def __init__(self, study: Study, pool: WorkerPool, writer: EpisodeWriter | None = None) -> None:
        self.study, self.envelope, self.pool = study, study.envelope, pool
        self.status = "starting"  # for the status line
        self.expected_count = 0  # about how many episodes the whole study takes
        self._writer = writer

    def rng(self, stream: str) -> np.random.Generator:
        return np.random.default_rng(int(stream_of(self.study.keys.seed, stream)))

    def numbers(self, series: str, count: int, first: int = 0) -> Floats:
        return episode_numbers(self.study.keys.seed, series, count, first)

    def simulate(
        self,
        samples: ParameterSamples,
        numbers: Floats,
        stage: str,
        policy: str = CANDIDATE,
        model: str = STUDY_MODEL,
        weights: Floats | None = None,
    ) -> Episodes:
        """Run one episode for each sample, and record the episodes under the name `stage`."""
        job = self.study.policies[policy] if model == STUDY_MODEL else self.study.alternatives[model]
        self.status = f"{policy}, {_STAGE_LABELS.get(stage, stage)}"
        if self.pool.simulator(job).sequential_reason:
            self.status += ", one at a time"
        episodes = simulate(self.pool, job, samples, numbers)
        if self._writer:
            self._writer.append(episodes, stage, policy, model, weights)
        return episodes

    def simulate_repeats(self, samples: ParameterSamples, stage: str, *, common_numbers: bool = True) -> Episodes:
        """Run `repeats` consecutive episodes for each sample, by default with the same random numbers for all."""
        count = len(samples) * self.repeats
        numbers = np.resize(self.numbers(stage, self.repeats if common_numbers else count), count)
        return self.simulate(samples[np.repeat(np.arange(len(samples)), self.repeats)], numbers, stage)

    @cached_property
    def is_random(self) -> bool:
        """Whether two episodes of the same sample can differ."""
        _, samples = self.envelope.draw(self.rng("repeat"), 16)
        first, second = (
            self.simulate(samples, self.numbers(f"repeat {n}", len(samples)), "repeat").columns for n in range(2)
        )
        results = (name for name in first if not name.startswith("fault."))
        return not all(np.array_equal(first[name], second[name], equal_nan=True) for name in results)

    @property
    def repeats(self) -> int:
        return self.study.keys.effort.repeats or (_DEFAULT_REPEATS if self.is_random else 1)

    def describe_progress(self) -> str:
        pool = self.pool
        if not self.expected_count:
            return f"{pool.episode_count} episodes: {self.status}"
        total, simulated = max(self.expected_count, pool.requested_count), pool.episode_count - pool.resumed_count
        time_left = describe_time_left(pool.busy_s, simulated, total - pool.episode_count)
        return f"{pool.episode_count} of about {total} episodes, {time_left}: {self.status}"

    def notes_on(self, job: SimulationJob) -> Iterator[str]:
        """Yield the warnings about a job that both a map and a tuning report."""
        has_goal = any(check.kind in ("finally", "eventually") for check in self.study.graph.scenario.keys.checks)
        if not job.usefulness_conditions and has_goal and self.study.graph.rig.plant:
            yield (
                "The study does not define a useful episode, so a robot that misses its goal counts as a violation, "
                "as one that falls does. To tell them apart, move the goal from the checks to `usefulness.done`."
            )
        elif not job.usefulness_conditions:
            yield "The study does not define a useful episode, so a policy that does nothing passes. Add `usefulness`."
        if reason := self.pool.simulator(job).sequential_reason:
            yield f"Episodes ran one at a time, which is slow, because {reason}."


@contextlib.contextmanager
def open_sampler(
    study: Study,
    checkpoints: Path,
    workers: int | None,
    scheduler: str | None,
    progress: Progress,
    writer: EpisodeWriter | None = None,
) -> Iterator[Sampler]:
    """Yield a sampler with its own worker pool. `progress` is called with a status line after each task."""

    def report(_: int) -> None:
        progress(sampler.describe_progress())

    with WorkerPool(checkpoints, workers, scheduler, report) as pool:
        sampler = Sampler(study, pool, writer)
        yield sampler
