"""What is tuned and what counts as better: a study's `tune:` keys, checked against its scenario."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinrig.analysis.acceptance import CANDIDATE
from twinrig.config.document import suggest
from twinrig.config.expressions import parse_condition
from twinrig.loop.evaluator import HAIR
from twinrig.models.policies.neural import Neural
from twinrig.sdk.component import load_component
from twinrig.studies.batch.episodes import Episodes
from twinrig.studies.batch.job import SimulationJob, SweptParameter
from twinrig.studies.envelope import Floats
from twinrig.studies.schema import TuneConfig
from twinrig.studies.study import Study
from twinrig.util.errors import ConfigError

WEIGHTS = "policy.weights"
_DIGITS = 4  # of a parameter's span


def tail_mean(values: Floats, share: float) -> float:
    """The mean of the lowest `share` of the values: their CVaR. The last one counts in part."""
    counted = np.clip(share * len(values) - np.arange(len(values)), 0.0, 1.0)
    return float(np.average(np.sort(values)[counted > 0], weights=counted[counted > 0]))


@dataclass(frozen=True)
class TuningProblem:
    study: Study
    keys: TuneConfig
    start: SimulationJob  # the policy as it is given
    subject: SimulationJob  # with the parameters as further knobs
    reserves: dict[str, float]
    units: dict[str, str]  # of the checks' margins

    @property
    def parameters(self) -> tuple[SweptParameter, ...]:
        return self.subject.knobs[len(self.start.knobs) :]

    def rounded(self, points: Floats) -> Floats:
        """To what a file will hold, so that the policy that is written is the one that was tried."""
        columns = [
            np.clip(np.round(column, _DIGITS - 1 - math.floor(math.log10(knob.high - knob.low))), knob.low, knob.high)
            for knob, column in zip(self.parameters, points.T, strict=True)
        ]
        return np.stack(columns, axis=1)

    def score(self, episodes: Episodes) -> dict[str, Any]:
        """An episode that tripped a limit, or could not be judged, has no margin to spare in any check."""
        tail, margins = self.keys.tail, {}
        for name, own in episodes.named("check.").items():
            is_spoilt = np.isnan(own) | episodes.is_spoilt
            margins[name] = tail_mean(np.where(is_spoilt, np.fmin(own, -HAIR), own), tail)
        objective = episodes.named("metric.")[self.study.objective]
        objective, sign = objective[np.isfinite(objective)], self._sign
        return {
            "tail_margins": margins,
            "useful_share": float(episodes.useful.mean()),
            "tail_objective": -sign * tail_mean(-sign * objective, tail) if len(objective) else sign * math.inf,
            "violations": int(episodes.violated.sum()),
            "episodes": len(episodes),
        }

    @property
    def _sign(self) -> float:
        return 1.0 if self.study.metrics[self.study.objective]["better"] == "lower" else -1.0

    def cost(self, score: dict[str, Any]) -> float:
        """Below 1 for a policy that keeps its reserves and is useful enough; those are ranked by the objective."""
        unsafe = sum(max(self.reserves.get(name, 0.0) - own, 0.0) for name, own in score["tail_margins"].items())
        useless = max(self.study.keys.accept.useful_share - score["useful_share"], 0.0)
        objective = 0.5 + _squashed(self._sign * score["tail_objective"]) / 2
        if not unsafe and not useless:
            return objective
        # The objective still counts a little, or nothing would lead out of a region where no episode is useful.
        return 1.0 + useless + _squashed(unsafe) + 1e-3 * objective


def _squashed(value: float) -> float:
    """Into -1 to 1, in the same order, and whatever its size."""
    return math.atan(math.asinh(value)) * 2 / math.pi


def tuning_problem(study: Study) -> TuningProblem:
    """Raises FileError. Nothing is compiled."""
    document = study.document
    if not study.keys.tune:
        raise document.error((), "says nothing to tune. Add, say, tune: {parameters: {policy.margin: [0 m, 1 m]}}.")
    keys = document.validate(TuneConfig, ("tune",))
    if not (start := study.policies.get(keys.policy or CANDIDATE)):
        fix = suggest(str(keys.policy), study.policies)
        raise document.error(("tune", "policy"), f"is not one of the study's policies. {fix}")
    if keys.tail * keys.draws < 2:
        fix = f"Raise `draws` to {math.ceil(2 / keys.tail)} at least, or widen `tail`."
        raise document.error(("tune",), f"has a tail of fewer than 2 of its {keys.draws} draws. {fix}")
    base, knobs = start, list[SweptParameter]()
    for key, (low, high) in keys.parameters.items():
        path = ("tune", "parameters", key)
        with document.locating(*path):
            if not key.startswith("policy."):
                raise ConfigError("is no key of the policy. Those start with `policy.`, and only they can be tuned.")
            if key in study.envelope.keys:
                raise ConfigError("is a variable of the envelope too. Keep it in one place.")
            if high.to(unit := str(low.dimension)) <= low.value:
                raise ConfigError("must be [LOW, HIGH], with LOW below HIGH.")
        names = [key]
        if key == WEIGHTS and isinstance(network := load_component(start.scenario, ("policy",), "policy"), Neural):
            base = base.changed({key: ["0"] * network.weight_count}, document, path)
            names = [f"{key}[{n}]" for n in range(network.weight_count)]
        middle, place = (low.value + high.value) / 2, document.place_of(path)
        knobs += [SweptParameter(name, unit, low.value, middle, high.value, place) for name in names]
    subject = dataclasses.replace(base, knobs=(*base.knobs, *knobs))
    for ends in ([knob.low for knob in knobs], [knob.high for knob in knobs]):
        subject.assembled([*base.nominal, *ends])
    units = _margin_units(start)
    with document.locating("tune", "reserves"):
        for name in keys.reserves.keys() - units.keys():
            raise ConfigError(f"is not one of the scenario's checks. {suggest(name, units)}", name)
        reserves = {name: reserve.to(units[name], name) for name, reserve in keys.reserves.items()}
    return TuningProblem(study, keys, start, subject, reserves, units)


def _margin_units(subject: SimulationJob) -> dict[str, str]:
    graph = subject.assembled()
    signals = graph.program.signals | {"time": "s"}
    checks = [check for check in graph.scenario.keys.checks if check.kind not in ("follows_twin", "frames")]
    return {check.name: parse_condition(check.expressions[-1], signals).unit for check in checks}
