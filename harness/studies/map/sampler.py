"""What every part of a map shares: it plays a study's episodes, and keeps each of them."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from twinrig.analysis.acceptance import CANDIDATE
from twinrig.loop.random import stream_of
from twinrig.studies.batch.episodes import OWN_MODEL, EpisodeFile, Episodes, episode_numbers, play
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.envelope import Floats, ParameterSamples
from twinrig.studies.study import Study

_RANDOM_REPEATS = 4


class Sampler:
    def __init__(
        self,
        study: Study,
        runner: WorkerPool,
        file: EpisodeFile | None = None,
        announce: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.study, self.envelope, self.runner, self.announce = study, study.envelope, runner, announce
        self._file = file

    def rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(int(stream_of(self.study.keys.seed, purpose)))

    def numbers(self, series: str, count: int, first: int = 0) -> Floats:
        return episode_numbers(self.study.keys.seed, series, count, first)

    def play(
        self,
        worlds: ParameterSamples,
        numbers: Floats,
        stage: str,
        policy: str = CANDIDATE,
        model: str = OWN_MODEL,
        weights: Floats | None = None,
    ) -> Episodes:
        subject = self.study.policies[policy] if model == OWN_MODEL else self.study.rivals[model]
        self.announce(f"{policy}, {stage}" + (", one by one" if self.runner.simulator(subject).why_slow else ""))
        episodes = play(self.runner, subject, worlds, numbers)
        if self._file:
            self._file.append(episodes, stage, policy, model, weights)
        return episodes

    def play_repeated(self, worlds: ParameterSamples, stage: str, *, same_draws: bool = True) -> Episodes:
        """Each world `repeats` times in a row."""
        count = len(worlds) * self.repeats
        numbers = np.resize(self.numbers(stage, self.repeats if same_draws else count), count)
        return self.play(worlds[np.repeat(np.arange(len(worlds)), self.repeats)], numbers, stage)

    @cached_property
    def is_random(self) -> bool:
        """Whether two episodes of one world can differ."""
        _, worlds = self.envelope.draw(self.rng("repeat"), 16)
        first, second = (
            self.play(worlds, self.numbers(f"repeat {n}", len(worlds)), "repeat").columns for n in range(2)
        )
        results = (name for name in first if not name.startswith("fault."))
        return not all(np.array_equal(first[name], second[name], equal_nan=True) for name in results)

    @property
    def repeats(self) -> int:
        return self.study.keys.effort.repeats or (_RANDOM_REPEATS if self.is_random else 1)


@contextlib.contextmanager
def surveying(
    study: Study,
    unfinished: Path,
    workers: int | None,
    scheduler: str | None,
    progress: Callable[[str], None],
    file: EpisodeFile | None = None,
) -> Iterator[Sampler]:
    """With a runner of its own. `progress` is told the count of episodes, and the stage that was last announced."""
    stage = "starting"

    def announce(name: str) -> None:
        nonlocal stage
        stage = name

    with WorkerPool(unfinished, workers, scheduler, lambda count: progress(f"{count} episodes: {stage}")) as runner:
        yield Sampler(study, runner, file, announce)
