"""The search for a policy's parameters: differential evolution, with every trial on the same worlds and draws."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import differential_evolution
from scipy.stats import qmc

from twinrig.studies.batch.episodes import play
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.envelope import Floats, ParameterSamples
from twinrig.studies.tuning.problem import TuningProblem

_EPISODES_AT_ONCE = 2**16


@dataclass(frozen=True)
class Draws:
    worlds: ParameterSamples
    numbers: Floats


@dataclass(frozen=True)
class Fit:
    point: Floats
    history: list[dict[str, Any]]  # the best score after each generation


def scores(problem: TuningProblem, runner: WorkerPool, points: Floats, draws: Draws) -> list[dict[str, Any]]:
    """One for each row of parameters."""
    count, found = len(draws.worlds), []
    size = max(_EPISODES_AT_ONCE // count, 1)
    for group in np.split(points, range(size, len(points), size)):
        rows = np.tile(np.arange(count), len(group))
        worlds = draws.worlds[rows]
        values = np.hstack([worlds.values, np.repeat(group, count, axis=0)])
        worlds = ParameterSamples(values, worlds.is_allowed, worlds.is_beyond, worlds.is_clipped)
        episodes = play(runner, problem.subject, worlds, draws.numbers[rows])
        found += [problem.score(episodes[first : first + count]) for first in range(0, len(rows), count)]
    return found


def fit(problem: TuningProblem, runner: WorkerPool, draws: Draws, rng: np.random.Generator) -> Fit:
    bounds = np.array([[knob.low, knob.high] for knob in problem.parameters])
    bests: list[tuple[float, Floats, dict[str, Any]]] = []

    def costs(columns: Floats) -> Floats:
        points = problem.rounded(columns.T)
        tried = scores(problem, runner, points, draws)
        own = [problem.cost(score) for score in tried]
        bests.append(min([*bests[-1:], *zip(own, points, tried, strict=True)], key=lambda trial: trial[0]))
        return np.array(own)

    first = qmc.scale(qmc.LatinHypercube(len(bounds), seed=rng).random(problem.keys.population), *bounds.T)
    options = {"tol": 0, "polish": False, "updating": "deferred", "vectorized": True}
    differential_evolution(costs, bounds, maxiter=problem.keys.generations, init=first, seed=rng, **options)
    return Fit(bests[-1][1], [score | {"feasible": cost < 1} for cost, _, score in bests])
