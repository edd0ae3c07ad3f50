"""Whether the runs of a map's candidates tell its rival models apart."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from twinrig.evidence.gate import commands
from twinrig.evidence.gate.answer import Answer
from twinrig.evidence.gate.attempts import Attempt

_LEAST_DIFFERENCE = 0.01  # of the usual margin; closer predictions count as the same


@dataclass(frozen=True)
class Trial:
    """A run of one candidate, beside the margin that each model predicted for it."""

    candidate: str
    run: Attempt
    predicted: Mapping[str, float]  # the map's own model comes first
    measured: float | None

    def __str__(self) -> str:
        title = f"{self.candidate} ({self.run.source})"
        if self.measured is None or not self.predicted:
            return f"{title}: {self.run.verdict}"
        models = ", ".join(f"{model} {margin:.3g}" for model, margin in self.predicted.items())
        nearest = min(self.predicted, key=self.error_of)
        return f"{title}: margin {self.measured:.3g}, nearest to the model {nearest} (predicted: {models})"

    def error_of(self, model: str) -> float:
        assert self.measured is not None
        return abs(self.predicted[model] - self.measured)

    def separates(self, first: str, second: str, least: float) -> bool:
        has_both = first in self.predicted and second in self.predicted
        return has_both and abs(self.predicted[first] - self.predicted[second]) > least

    def favours(self, first: str, second: str, least: float) -> bool:
        """Whether the run's margin is at least twice as far from the second model's prediction as from the first's."""
        is_measured = self.measured is not None and self.separates(first, second, least)
        return is_measured and 2 * self.error_of(first) <= self.error_of(second)


def answer_rivals(answer: Answer, trials: Sequence[Trial], usual_margin: float) -> None:
    least = _LEAST_DIFFERENCE * usual_margin
    models = list(dict.fromkeys(model for trial in trials for model in trial.predicted))
    if not any(
        min(trial.predicted.values(), default=0) < 0 <= max(trial.predicted.values(), default=0) for trial in trials
    ):
        answer.lack("no candidate tells rival models apart; give the study rivals that disagree", commands.MAP)
        return
    for first, second in itertools.combinations(models, 2):
        if not any(trial.separates(first, second, least) for trial in trials):
            what = f"the models {first} and {second} predict the same margins, so no run can tell them apart"
            answer.lack(f"{what}; change or remove {second} in the study", commands.MAP)
        elif first != models[0]:
            continue
        elif against := [trial.candidate for trial in trials if trial.favours(second, first, least)]:
            answer.warn(
                f"On {', '.join(against)}, the rival {second} predicted the run better than the map's own model"
            )
        elif not any(trial.favours(first, second, least) for trial in trials):
            what = f"no run lies clearly nearer to the model {first} than to {second}, or the other way round"
            answer.lack(f"{what}; improve the model, or map more candidates", commands.MAP)
