"""The optimisation problem that a study's `tune:` keys define: parameters, constraints and objective."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from twinrig.analysis.acceptance import CANDIDATE
from twinrig.config.document import suggest
from twinrig.config.expressions import parse_condition
from twinrig.config.units import DisplayUnit
from twinrig.loop.evaluator import TIE_MARGIN
from twinrig.models.policies.neural import Neural
from twinrig.sdk.component import load_component
from twinrig.studies.batch.episodes import Episodes
from twinrig.studies.batch.job import SimulationJob, SweptParameter
from twinrig.studies.envelope import Floats
from twinrig.studies.schema import TuneConfig
from twinrig.studies.study import Study
from twinrig.util.errors import ConfigError

WEIGHTS = "policy.weights"
_DIGITS = 4  # significant digits of a parameter's range


def tail_mean(values: Floats, share: float) -> float:
    """Return the mean of the lowest `share` of the values (CVaR). The value at the cut counts in part."""
    weights = np.clip(share * len(values) - np.arange(len(values)), 0.0, 1.0)
    return float(np.average(np.sort(values)[weights > 0], weights=weights[weights > 0]))


@dataclass(frozen=True)
class Performance:
    """The performance of one set of parameters. Unlike a stored score, it can hold infinite values."""

    tail_margins: dict[str, float]
    useful_share: float
    tail_objective: float
    violations: int
    episodes: int


@dataclass(frozen=True)
class TuningProblem:
    study: Study
    config: TuneConfig
    untuned: SimulationJob
    job: SimulationJob  # its parameters are the envelope's variables, followed by the tuned parameters
    reserves: dict[str, float]  # for each check, the minimum tail mean of its margin
    margin_units: dict[str, str]

    @property
    def parameters(self) -> tuple[SweptParameter, ...]:
        return self.job.parameters[len(self.untuned.parameters) :]

    @property
    def display_units(self) -> dict[str, DisplayUnit]:
        """The study's display units, with those of the parameters and the reserves."""
        of_parameters = {key: high.display_unit for key, (_, high) in self.config.parameters.items()}
        of_checks = {f"check.{name}": reserve.display_unit for name, reserve in self.config.reserves.items()}
        return self.study.display_units | of_parameters | of_checks

    def rounded(self, points: Floats) -> Floats:
        """Round parameters as the scenario file will hold them, so that the written policy is the evaluated one."""
        columns = []
        for parameter, column in zip(self.parameters, points.T, strict=True):
            decimals = _DIGITS - 1 - math.floor(math.log10(parameter.high - parameter.low))
            columns.append(np.clip(np.round(column, decimals), parameter.low, parameter.high))
        return np.stack(columns, axis=1)

    def measure(self, episodes: Episodes) -> Performance:
        """Summarise episodes. A check's margin counts as negative if it was not judged, or the episode tripped."""
        tail, sign, margins = self.config.tail, self._sign, {}
        for name, column in episodes.group("check.").items():
            must_fail = np.isnan(column) | episodes.failed_outside_checks
            margins[name] = tail_mean(np.where(must_fail, np.fmin(column, -TIE_MARGIN), column), tail)
        objective = episodes.columns[f"metric.{self.study.objective}"]
        objective = objective[np.isfinite(objective)]
        return Performance(
            tail_margins=margins,
            useful_share=float(episodes.useful.mean()),
            tail_objective=-sign * tail_mean(-sign * objective, tail) if len(objective) else sign * math.inf,
            violations=int(episodes.violated.sum()),
            episodes=len(episodes),
        )

    def cost(self, performance: Performance) -> float:
        """Return the cost to minimise. It is below 1 only for a feasible policy, and ranks those by the objective.

        A feasible policy meets every reserve, and is useful often enough.
        """
        margins = performance.tail_margins
        margin_deficit = sum(max(self.reserves.get(name, 0.0) - margin, 0.0) for name, margin in margins.items())
        useful_deficit = max(self.study.keys.accept.useful_share - performance.useful_share, 0.0)
        objective = 0.5 + _compress(self._sign * performance.tail_objective) / 2
        if not margin_deficit and not useful_deficit:
            return objective
        # The objective keeps a small weight. Otherwise the cost would be flat wherever no episode is useful.
        return 1.0 + useful_deficit + _compress(margin_deficit) + 1e-3 * objective

    @property
    def _sign(self) -> float:
        return 1.0 if self.study.metrics[self.study.objective].better == "lower" else -1.0


def _compress(value: float) -> float:
    """Map a value of any magnitude monotonically into -1 to 1."""
    return math.atan(math.asinh(value)) * 2 / math.pi


def tuning_problem(study: Study) -> TuningProblem:
    """Check the study's `tune:` keys against its scenario, without compiling anything. Raises FileError."""
    document = study.document
    if not study.keys.tune:
        example = "tune: {parameters: {policy.margin: [0 m, 1 m]}}"
        raise document.error((), f"has nothing to tune. Add, for example, {example}.")
    config = document.validate(TuneConfig, ("tune",))
    if not (untuned := study.policies.get(config.policy or CANDIDATE)):
        fix = suggest(str(config.policy), study.policies)
        raise document.error(("tune", "policy"), f"is not one of the study's policies. {fix}")
    if config.tail * config.draws < 2:
        fix = f"Raise `draws` to {math.ceil(2 / config.tail)} or more, or increase `tail`."
        raise document.error(("tune",), f"has fewer than 2 of its {config.draws} samples in the tail. {fix}")
    job, parameters = untuned, list[SweptParameter]()
    for key, (low, high) in config.parameters.items():
        path = ("tune", "parameters", key)
        with document.locating(*path):
            if not key.startswith("policy."):
                raise ConfigError("is not a policy key. Only keys that start with `policy.` can be tuned.")
            if key in study.envelope.keys:
                raise ConfigError("is also a variable of the envelope. Remove it from one of the two.")
            if high.to(unit := str(low.dimension)) <= low.value:
                raise ConfigError("must be [LOW, HIGH], with LOW below HIGH.")
        names = [key]
        if key == WEIGHTS and isinstance(network := load_component(untuned.scenario, ("policy",), "policy"), Neural):
            job = job.with_keys({key: ["0"] * network.weight_count}, document, path)
            names = [f"{key}[{n}]" for n in range(network.weight_count)]
        middle, place = (low.value + high.value) / 2, document.place_of(path)
        parameters += [SweptParameter(name, unit, low.value, middle, high.value, place) for name in names]
    job = dataclasses.replace(job, parameters=(*untuned.parameters, *parameters))
    for bounds in ([parameter.low for parameter in parameters], [parameter.high for parameter in parameters]):
        job.to_graph([*untuned.nominal, *bounds])  # raises if the policy refuses a bound
    units = _margin_units(untuned)
    with document.locating("tune", "reserves"):
        for name in config.reserves.keys() - units.keys():
            raise ConfigError(f"is not one of the scenario's checks. {suggest(name, units)}", name)
        reserves = {name: reserve.to(units[name], name) for name, reserve in config.reserves.items()}
    return TuningProblem(study, config, untuned, job, reserves, units)


def _margin_units(job: SimulationJob) -> dict[str, str]:
    graph = job.to_graph()
    signals = graph.program.signals | {"time": "s"}
    checks = [check for check in graph.scenario.keys.checks if check.kind not in ("follows_twin", "frames")]
    return {check.name: parse_condition(check.expressions[-1], signals).unit for check in checks}
