"""Running a tuning, and writing its folder: `tuning.json`, and a scenario with the tuned policy.

Each search is a differential evolution in which all trials share their samples and random numbers. A second set of
samples selects the best of the searches, and a third, held-out set evaluates the result.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import differential_evolution
from scipy.stats import qmc

from twinrig.analysis.intervals import binomial_probability
from twinrig.record.analyses.tuning import (
    AblationResult,
    EvaluationScore,
    Objective,
    SearchResult,
    SeedResult,
    TrainingScore,
    TunedCheck,
    TunedParameter,
    TuningDocument,
)
from twinrig.studies.batch.episodes import simulate
from twinrig.studies.batch.job import SimulationJob
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.envelope import Floats, ParameterSamples
from twinrig.studies.map.sensitivity import family_of
from twinrig.studies.sampler import Progress, Sampler, open_sampler
from twinrig.studies.study import BASELINE, Study
from twinrig.studies.tuning.problem import Performance, TuningProblem, tuning_problem
from twinrig.studies.workdir import lock_folder, write_scenario

TUNING_FILE = "tuning.json"
_ALL_VARIABLES = "everything"  # the stored name of the ablation that fixes all of them
_CHUNK_EPISODES = 2**16


@dataclass(frozen=True)
class SampleSet:
    samples: ParameterSamples
    numbers: Floats


@dataclass(frozen=True)
class Optimum:
    point: Floats
    history: list[TrainingScore]  # the best score so far, after each generation


def tune_policy(
    study: Study,
    folder: Path,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = lambda _: None,
) -> TuningDocument:
    """Tune a policy into `folder`. An earlier tuning is replaced only at the end. Raises FileError or Blocked."""
    problem = tuning_problem(study)
    with lock_folder(folder) as checkpoints:
        with open_sampler(study, checkpoints, workers, scheduler, progress) as sampler:
            document = _Tuner(problem, sampler).tune()
        (folder / TUNING_FILE).unlink(missing_ok=True)
        point = [parameter.value for parameter in document.parameters.values()]
        # Without the envelope's variables, the scenario differs from the study's only in its policy and its name.
        tuned = dataclasses.replace(problem.job, parameters=problem.parameters)
        document.scenario_file = write_scenario(tuned.documents(point)[0], folder, name=f"{study.keys.name}-tuned")
        document.policy_fingerprint = tuned.policy_fingerprint(point)
        document.write(folder / TUNING_FILE)
    return document


def measure_points(problem: TuningProblem, pool: WorkerPool, points: Floats, data: SampleSet) -> list[Performance]:
    """Run each row of parameters on all the samples."""
    count, results = len(data.samples), []
    size = max(_CHUNK_EPISODES // count, 1)
    for group in np.split(points, range(size, len(points), size)):
        rows = np.tile(np.arange(count), len(group))
        samples = data.samples[rows]
        samples = dataclasses.replace(samples, values=np.hstack([samples.values, np.repeat(group, count, axis=0)]))
        episodes = simulate(pool, problem.job, samples, data.numbers[rows])
        results += [problem.measure(episodes[first : first + count]) for first in range(0, len(rows), count)]
    return results


def optimise(problem: TuningProblem, pool: WorkerPool, data: SampleSet, rng: np.random.Generator) -> Optimum:
    bounds = np.array([[parameter.low, parameter.high] for parameter in problem.parameters])
    best: list[tuple[float, Floats, Performance]] = []  # after each generation

    def generation_costs(columns: Floats) -> Floats:
        points = problem.rounded(columns.T)
        results = measure_points(problem, pool, points, data)
        costs = [problem.cost(result) for result in results]
        best.append(min([*best[-1:], *zip(costs, points, results, strict=True)], key=lambda trial: trial[0]))
        return np.array(costs)

    initial = qmc.scale(qmc.LatinHypercube(len(bounds), seed=rng).random(problem.config.population), *bounds.T)
    options = {"tol": 0, "polish": False, "updating": "deferred", "vectorized": True}
    differential_evolution(
        generation_costs, bounds, maxiter=problem.config.generations, init=initial, seed=rng, **options
    )
    return Optimum(best[-1][1], [TrainingScore(**vars(result), feasible=cost < 1) for cost, _, result in best])


class _Tuner:
    def __init__(self, problem: TuningProblem, sampler: Sampler) -> None:
        self.problem, self.sampler, self.study, self.config = problem, sampler, problem.study, problem.config
        self.held_out = self._draw("tuning evaluation", self.config.evaluation)

    def tune(self) -> TuningDocument:
        """Run all searches. The scenario file and its fingerprint are filled in when that file is written."""
        problem, study, config, pool = self.problem, self.study, self.config, self.sampler.pool
        pool.simulator(problem.job)  # compile now, so that an error is not wrapped by the optimiser
        searches = config.seeds + len(self._ablation_groups())
        evaluations = searches + config.seeds + 1 + (BASELINE in study.policies)
        trials = searches * config.population * (config.generations + 1)
        self.sampler.expected_count = trials * config.draws + evaluations * config.evaluation
        optima = [self._search(seed, f"seed {seed + 1} of {config.seeds}") for seed in range(config.seeds)]
        points = np.array([optimum.point for optimum in optima])
        # Selecting on the held-out samples would bias the evaluation of the selected search.
        self.sampler.status = "selecting the best seed"
        selection = measure_points(problem, pool, points, self._draw("tuning choice", config.evaluation))
        chosen = int(np.argmin([problem.cost(result) for result in selection]))
        seeds = [
            SeedResult(**dict(self._evaluate(optimum)), chosen=n == chosen, history=optimum.history)
            for n, optimum in enumerate(optima)
        ]
        ablation = [self._ablate(name, columns) for name, columns in self._ablation_groups().items()]
        evaluation = {"tuned": seeds[chosen].evaluation, "untuned": self._evaluate_job(problem.untuned)}
        if BASELINE in study.policies:
            evaluation[BASELINE] = self._evaluate_job(study.policies[BASELINE])
        reasons, objective = list(self._failure_reasons(seeds[chosen])), study.metrics[study.objective]
        return TuningDocument.create(
            name=study.keys.name,
            source="simulated",
            passed=not reasons,
            reasons=reasons,
            seed=study.keys.seed,
            scenario=study.graph.scenario.name,
            job_hash=problem.job.identity,
            settings=config.model_dump(exclude={"parameters", "reserves"}),
            objective=Objective(name=study.objective, unit=objective.unit, better=objective.better),
            checks={
                name: TunedCheck(unit=problem.margin_units.get(name, ""), reserve=problem.reserves.get(name, 0.0))
                for name in selection[0].tail_margins
            },
            useful_share=study.keys.accept.useful_share,
            parameters={
                parameter.key: TunedParameter(
                    value=column[chosen],
                    unit=parameter.unit,
                    low=parameter.low,
                    high=parameter.high,
                    min_found=column.min(),
                    max_found=column.max(),
                )
                for parameter, column in zip(problem.parameters, points.T, strict=True)
            },
            evaluation=evaluation,
            seeds=seeds,
            ablation=ablation,
            notes=list(self._notes(points[chosen])),
            scenario_file="",
            policy_fingerprint="",
            episode_count=pool.episode_count,
            resumed=pool.resumed_count,
            display_units=problem.display_units,
        )

    def _draw(self, series: str, count: int) -> SampleSet:
        """Draw a named series, which is independent of every other series and of a map's."""
        _, samples = self.study.envelope.draw(self.sampler.rng(series), count)
        return SampleSet(samples, self.sampler.numbers(series, count))

    def _search(self, seed: int, status: str, fixed_columns: list[int] | None = None) -> Optimum:
        self.sampler.status = status
        data, envelope = self._draw(f"tuning {seed}", self.config.draws), self.study.envelope
        if fixed_columns:
            values = data.samples.values.copy()
            values[:, fixed_columns] = envelope.nominal[fixed_columns]
            data = SampleSet(envelope.apply_rules(values), data.numbers)
        return optimise(self.problem, self.sampler.pool, data, self.sampler.rng(f"tuning search {seed}"))

    def _ablation_groups(self) -> dict[str, list[int]]:
        """Return the columns of the variables that each ablation fixes at their medians."""
        if self.config.ablation == "none":
            return {}
        groups: dict[str, list[int]] = {}
        for column, variable in enumerate(self.study.envelope.variables):
            name = family_of(self.study, variable) if self.config.ablation == "families" else variable.key
            groups.setdefault(name, []).append(column)
        return groups | ({_ALL_VARIABLES: list(range(len(self.study.envelope.keys)))} if len(groups) > 1 else {})

    def _ablate(self, name: str, columns: list[int]) -> AblationResult:
        result = self._evaluate(self._search(0, f"with {name} fixed", columns))
        return AblationResult(**dict(result), frozen=name, variables=[self.study.envelope.keys[n] for n in columns])

    def _evaluate(self, optimum: Optimum) -> SearchResult:
        self.sampler.status = "evaluating"
        [result] = measure_points(self.problem, self.sampler.pool, optimum.point[None], self.held_out)
        values = {parameter.key: value for parameter, value in zip(self.problem.parameters, optimum.point, strict=True)}
        return SearchResult(values=values, training=optimum.history[-1], evaluation=_with_interval(result))

    def _evaluate_job(self, job: SimulationJob) -> EvaluationScore:
        episodes = simulate(self.sampler.pool, job, self.held_out.samples, self.held_out.numbers)
        return _with_interval(self.problem.measure(episodes))

    def _failure_reasons(self, seed: SeedResult) -> Iterator[str]:
        """Judge the chosen search. A reserve allows for unseen samples, so those only need a margin of zero."""
        score, required = seed.evaluation, self.study.keys.accept.useful_share
        if not seed.training.feasible:
            yield "the search found no parameters that meet the reserves and are useful often enough"
        for name, margin in score.tail_margins.items():
            if margin is None or not margin >= 0:
                yield f"on held-out samples, the tail margin of check {name} is negative"
        if score.useful_share < required:
            yield f"it is useful in {score.useful_share:.1%} of the held-out samples; {required:.1%} is required"

    def _notes(self, point: Floats) -> Iterator[str]:
        at_bounds = [
            parameter.key
            for parameter, value in zip(self.problem.parameters, point, strict=True)
            if not 0.01 < (value - parameter.low) / (parameter.high - parameter.low) < 0.99
        ]
        if at_bounds:
            yield f"These parameters ended at a bound of their range: {', '.join(at_bounds)}."
        if any(key.partition(".")[0] == "policy" for key in self.study.keys.set):
            yield "The study's `set` changes the policy. Remove that change before you map the tuned scenario."
        yield from self.sampler.notes_on(self.problem.job)


def _with_interval(result: Performance) -> EvaluationScore:
    probability = binomial_probability(result.violations, result.episodes)
    return EvaluationScore(**vars(result), violation_probability=probability)
