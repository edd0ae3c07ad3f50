"""From a study to a tuned policy: a folder with `tuning.json`, and a scenario that has the policy.

A tuning, for a terminal.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from twinrig.analysis.intervals import counted_probability
from twinrig.config.units import show
from twinrig.studies.batch.episodes import BASELINE, play
from twinrig.studies.batch.job import SimulationJob
from twinrig.studies.envelope import Floats
from twinrig.studies.map.cells import family_of
from twinrig.studies.map.sampler import Sampler, surveying
from twinrig.studies.map.summary import of_speed, of_usefulness
from twinrig.studies.study import Study
from twinrig.studies.tuning.problem import WEIGHTS, TuningProblem, tuning_problem
from twinrig.studies.tuning.search import Draws, Fit, fit, scores
from twinrig.studies.workdir import claimed, write_scenario
from twinrig.util.documents import stamped, write_stored
from twinrig.util.tables import aligned

TUNING_FILE = "tuning.json"
EVERYTHING = "everything"


def tune_policy(
    study: Study,
    folder: Path,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """An earlier tuning in the folder stands until this one is whole. Raises FileError or Blocked."""
    problem = tuning_problem(study)
    with claimed(folder) as unfinished:
        with surveying(study, unfinished, workers, scheduler, progress) as survey:
            content = _Tuner(problem, survey).tune()
        (folder / TUNING_FILE).unlink(missing_ok=True)
        content |= _write_scenario(problem, [about["value"] for about in content["parameters"].values()], folder)
        document = stamped("tuning", content | {"rollouts": survey.runner.rollouts, "resumed": survey.runner.resumed})
        write_stored(folder / TUNING_FILE, document)
    return document


class _Tuner:
    def __init__(self, problem: TuningProblem, survey: Sampler) -> None:
        self.problem, self.survey, self.study, self.keys = problem, survey, problem.study, problem.keys
        self.fresh = self.draws("tuning evaluation", self.keys.evaluation)

    def draws(self, series: str, count: int) -> Draws:
        """Two series share no worlds and no episode numbers, with each other or with a map."""
        return Draws(self.study.envelope.draw(self.survey.rng(series), count)[1], self.survey.numbers(series, count))

    def fit(self, seed: int, frozen: str = "", columns: list[int] | None = None) -> Fit:
        self.survey.announce(f"with {frozen} frozen" if frozen else f"seed {seed + 1} of {self.keys.seeds}")
        draws, envelope = self.draws(f"tuning {seed}", self.keys.draws), self.study.envelope
        if columns:
            values = draws.worlds.values.copy()
            values[:, columns] = envelope.nominal[columns]
            draws = dataclasses.replace(draws, worlds=envelope.ruled(values))
        return fit(self.problem, self.survey.runner, draws, self.survey.rng(f"tuning search {seed}"))

    def tune(self) -> dict[str, Any]:
        problem, study, keys = self.problem, self.study, self.keys
        self.survey.runner.simulator(problem.subject)  # here, so that its errors do not pass through the optimiser
        fits = [self.fit(seed) for seed in range(keys.seeds)]
        points = np.array([one.point for one in fits])
        # The evaluation's draws take no part in the choice, or they would flatter the chosen one.
        self.survey.announce("choosing among the seeds")
        choosing = scores(problem, self.survey.runner, points, self.draws("tuning choice", keys.evaluation))
        chosen = int(np.argmin([problem.cost(score) for score in choosing]))
        seeds = [self.described(one) | {"chosen": n == chosen, "history": one.history} for n, one in enumerate(fits)]
        ablation = [
            {"frozen": name, "variables": [study.envelope.keys[column] for column in columns]}
            | self.described(self.fit(0, name, columns))
            for name, columns in self.ablations().items()
        ]
        evaluation = {"tuned": seeds[chosen]["evaluation"], "untuned": self.evaluated(problem.start)}
        evaluation |= {BASELINE: self.evaluated(study.policies[BASELINE])} if BASELINE in study.policies else {}
        reasons = list(self.objections(seeds[chosen]))
        return {
            **{"name": study.keys.name, "source": "simulated", "passed": not reasons, "reasons": reasons},
            **{"seed": study.keys.seed, "scenario": study.graph.scenario.name, "subject": problem.subject.identity},
            "settings": keys.model_dump(exclude={"parameters", "reserves"}),
            "objective": {"name": study.objective, **study.metrics[study.objective]},
            "checks": {
                name: {"unit": problem.units.get(name, ""), "reserve": problem.reserves.get(name, 0.0)}
                for name in choosing[0]["tail_margins"]
            },
            "useful_share": study.keys.accept.useful_share,
            "parameters": {
                knob.key: {"value": column[chosen], "unit": knob.unit, "low": knob.low, "high": knob.high}
                | {"least": column.min(), "greatest": column.max()}
                for knob, column in zip(problem.parameters, points.T, strict=True)
            },
            **{"evaluation": evaluation, "seeds": seeds, "ablation": ablation},
            "notes": list(self.notes(points[chosen])),
        }

    def ablations(self) -> dict[str, list[int]]:
        """The columns that each freezes."""
        groups: dict[str, list[int]] = {}
        for column, variable in enumerate(self.study.envelope.variables if self.keys.ablation != "none" else ()):
            name = family_of(self.study, variable) if self.keys.ablation == "families" else variable.key
            groups.setdefault(name, []).append(column)
        return groups | ({EVERYTHING: list(range(len(self.study.envelope.keys)))} if len(groups) > 1 else {})

    def described(self, found: Fit) -> dict[str, Any]:
        self.survey.announce("evaluating")
        [score] = scores(self.problem, self.survey.runner, found.point[None], self.fresh)
        values = {knob.key: value for knob, value in zip(self.problem.parameters, found.point, strict=True)}
        return {"values": values, "training": found.history[-1], "evaluation": _with_interval(score)}

    def evaluated(self, subject: SimulationJob) -> dict[str, Any]:
        episodes = play(self.survey.runner, subject, self.fresh.worlds, self.fresh.numbers)
        return _with_interval(self.problem.score(episodes))

    def objections(self, seed: dict[str, Any]) -> Iterator[str]:
        """A reserve is there to be drawn on by fresh worlds, so of those only a margin of 0 is asked."""
        score, wanted = seed["evaluation"], self.study.keys.accept.useful_share
        if not seed["training"]["feasible"]:
            yield "the search found no parameters that keep the reserves and are useful enough"
        for name in (name for name, margin in score["tail_margins"].items() if not margin >= 0):
            yield f"on fresh draws, the tail's mean margin of {name} is negative"
        if score["useful_share"] < wanted:
            yield f"it is useful in {score['useful_share']:.1%} of the fresh draws, and {wanted:.1%} is required"

    def notes(self, point: Floats) -> Iterator[str]:
        knobs = self.problem.parameters
        shares = [(value - knob.low) / (knob.high - knob.low) for knob, value in zip(knobs, point, strict=True)]
        if pressed := [knob.key for knob, share in zip(knobs, shares, strict=True) if not 0.01 < share < 0.99]:
            yield f"These end at a bound of their range: {', '.join(pressed)}."
        yield from of_usefulness(self.problem.subject)
        if any(key.partition(".")[0] == "policy" for key in self.study.keys.set):
            yield "The study's `set` changes the policy. Take that out before you map the tuned scenario."
        yield from of_speed(self.survey, self.problem.subject)


def _with_interval(score: dict[str, Any]) -> dict[str, Any]:
    return score | {"violation_probability": counted_probability(score["violations"], score["episodes"])}


def _write_scenario(problem: TuningProblem, point: list[float], folder: Path) -> dict[str, str]:
    """The study's scenario, with nothing changed but the policy and the name."""
    tuned = dataclasses.replace(problem.subject, knobs=problem.parameters)
    file = write_scenario(tuned.documents(point)[0], folder, name=f"{problem.study.keys.name}-tuned")
    return {"scenario_file": file, "policy_fingerprint": tuned.policy_fingerprint(point)}


def describe_tuning(found: Mapping[str, Any]) -> str:
    verdict, how = ("PASS", "holds") if found["passed"] else ("FAIL", "falls short")
    lines = [f"{verdict} {found['name']}: the tuned policy {how} ({found['source']}, {found['rollouts']} episodes)"]
    lines += [f"  because  {reason}" for reason in found["reasons"]]
    named = {key: about for key, about in found["parameters"].items() if not key.startswith(f"{WEIGHTS}[")}
    rows = [
        [key, show(about["value"], about["unit"]), f"{about['least']:.4g} to {show(about['greatest'], about['unit'])}"]
        for key, about in named.items()
    ]
    if weights := len(found["parameters"]) - len(named):
        rows.append([WEIGHTS, f"{weights} numbers", ""])
    settings = found["settings"]
    lines += ["", *aligned([["", "tuned", f"over {settings['seeds']} seeds"], *rows]), ""]
    lines.append(
        f"  On {settings['evaluation']} fresh draws from the whole envelope. "
        f"A tail is the mean of the worst {100 * settings['tail']:g}%."
    )
    return "\n".join([*lines, *_table(found), *(f"  note  {note}" for note in found["notes"])])


def _table(found: Mapping[str, Any]) -> list[str]:
    scores = dict(found["evaluation"])
    scores |= {f"seed {n}": seed["evaluation"] for n, seed in enumerate(found["seeds"], 1)}
    scores |= {f"seed 1, {row['frozen']} frozen": row["evaluation"] for row in found["ablation"]}
    checks, objective = found["checks"], found["objective"]
    rows = [["", *(f"tail margin: {name}" for name in checks), f"tail {objective['name']}", "useful", "violations"]]
    for label, score in scores.items():
        tails = [(score["tail_margins"][name], about["unit"]) for name, about in checks.items()]
        tails.append((score["tail_objective"], objective["unit"]))
        shown = ["unknown" if value is None else show(round(value, 12), unit) for value, unit in tails]
        rows.append([label, *shown, f"{score['useful_share']:.1%}", str(score["violations"])])
    return aligned(rows)
