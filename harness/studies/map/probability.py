"""How often a policy violates, and how useful it is, over the envelope."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from twinrig.analysis.acceptance import CANDIDATE, has_enough_failures
from twinrig.analysis.intervals import binomial_interval, counted_probability, refutes
from twinrig.studies.batch.episodes import OUTCOMES, Episodes
from twinrig.studies.envelope import Floats, ParameterSamples
from twinrig.studies.map.importance_sampling import RareSearch, Sampled
from twinrig.studies.map.sampler import Sampler

CHUNK = 16_384  # of episodes at once. The first is kept, for percentiles and cells.
_PLAIN = "plain draws"
_ENOUGH_FAILURES = 100  # for an interval within a fifth of the estimate
_NONE_IN = -math.log(0.025)  # over n: the upper bound after n draws without a failure


@dataclass
class Assessment:
    points: Floats
    plain: Episodes
    rare: Sampled | None = None
    draws: int = 0
    counts: dict[str, int] = field(default_factory=dict)

    def add(self, episodes: Episodes) -> None:
        flags = {
            "useful": episodes.useful,
            "tripped": episodes.columns["tripped"],
            "unsound": episodes.columns["unsound"] > 0,
            "clipped": episodes.worlds.is_clipped,
        }
        flags |= {"out_of_range": episodes.worlds.is_beyond} | {
            o: episodes.outcomes == n for n, o in enumerate(OUTCOMES)
        }
        flags |= {f"check.{name}": ~(margins > 0) for name, margins in episodes.named("check.").items()}
        flags |= {f"fault.{name}": applied > 0 for name, applied in episodes.named("fault.").items()}
        self.counts = {name: self.counts.get(name, 0) + int(np.count_nonzero(own)) for name, own in flags.items()}
        self.draws += len(episodes)

    @property
    def useful_share(self) -> float:
        return self.counts["useful"] / self.draws

    @property
    def idle_faults(self) -> list[str]:
        """Those that applied in none of the plain draws."""
        return [name for name in self.plain.named("fault.") if not self.counts[f"fault.{name}"]]

    @property
    def is_in_doubt(self) -> bool:
        """Whether plain draws fail more often than the importance sample makes likely, short of refuting it."""
        return self.is_weighted and binomial_interval(self.counts["failed"], self.draws)[0] > self.probability["high"]

    @property
    def plain_bound(self) -> float:
        """The upper end of the 95% interval that the plain draws give by themselves."""
        return binomial_interval(self.counts["failed"], self.draws)[1]

    @property
    def is_weighted(self) -> bool:
        """Whether its probability rests on the importance sample."""
        return bool(self.probability["method"] != _PLAIN)

    @property
    def probability(self) -> dict[str, Any]:
        failures = self.counts["failed"]
        counted: dict[str, Any] = {**counted_probability(failures, self.draws), "method": _PLAIN}
        if not self.rare or not self.rare.episodes.violated.any():
            return counted
        weighted = dict(zip(("estimate", "low", "high"), self.rare.interval, strict=True))
        if not has_enough_failures(self.rare.terms):
            return counted | {"rough_estimate": min(weighted["estimate"], counted["high"])}
        if refutes(failures, self.draws, weighted["high"]):  # so the mixture has missed a region that plain draws found
            return counted
        return weighted | {"method": "importance sampling", "effective_failures": self.rare.effective_failures}


def assess(survey: Sampler, policy: str) -> Assessment:
    """Every policy meets the same plain draws."""
    keys, rng, tried = survey.study.keys, survey.rng("plain"), 0

    def draw(count: int, first: int) -> tuple[Floats, Episodes]:
        points, worlds = survey.envelope.draw(rng, min(count, CHUNK))
        return points, survey.play(worlds, survey.numbers("plain", len(worlds), first), "plain", policy)

    def extend(total: int) -> None:
        while found.draws < total:
            found.add(draw(total - found.draws, found.draws)[1])

    def trial(worlds: ParameterSamples, stage: str, weights: Floats) -> Episodes:
        nonlocal tried
        tried += len(worlds)
        return survey.play(
            worlds, survey.numbers("rare", len(worlds), tried - len(worlds)), stage, policy, weights=weights
        )

    found = Assessment(*draw(keys.effort.draws, 0))
    found.add(found.plain)
    extend(keys.effort.draws)
    if found.counts["failed"] < _ENOUGH_FAILURES and keys.effort.rare:
        search = RareSearch(survey.envelope, trial, survey.rng("rare"), keys.effort.rare)
        found.rare = search.estimate(found.points, found.plain)
    is_useful = found.useful_share >= keys.accept.useful_share  # or it is rejected whatever the bound
    is_unseen = not found.counts["failed"] and not found.is_weighted
    if is_useful and (is_unseen or found.is_in_doubt):
        extend(min(math.ceil(_NONE_IN / keys.accept.violation_probability), keys.effort.most))
    # Importance sampling cannot aim at an episode's own random draws, so the gate takes its bound from plain draws.
    limit = keys.accept.violation_probability
    if policy == CANDIDATE and survey.is_random and is_useful:
        while (
            found.is_weighted
            and found.probability["high"] <= limit < found.plain_bound
            and found.draws < keys.effort.most
        ):
            extend(min(math.ceil(1.01 * found.draws * found.plain_bound / limit), keys.effort.most))
    return found


def coverage(survey: Sampler) -> tuple[dict[str, Any], Episodes]:
    """The share of the posterior that lies in the region: worlds with no violation, and mostly useful episodes."""
    believed, count = survey.envelope.believed(), survey.study.keys.effort.coverage
    if believed.allowed_share < 0.01:
        raise survey.study.document.error(
            ("posterior",), "lies where the envelope's exclusions are. Widen the envelope."
        )
    _, worlds = believed.draw(survey.rng("coverage"), count)
    episodes = survey.play_repeated(worlds, "coverage", same_draws=False)
    violated, useful = (flags.reshape(count, -1) for flags in (episodes.violated, episodes.useful))
    is_outside = violated.any(axis=1) | (useful.mean(axis=1) < 0.5)
    # A posterior has only so many rows. Meeting one twice adds no confidence.
    place = np.unique(worlds.values, axis=0, return_inverse=True)[1].ravel() if believed.joint else np.arange(count)
    total = int(place.max()) + 1
    inside = total - len(np.unique(place[is_outside]))
    low, high = binomial_interval(inside, total)
    found = {"of": "posterior" if believed.joint else "envelope", "estimate": inside / total, "low": low, "high": high}
    found |= {
        "draws": total,
        "out_of_range_share": worlds.is_beyond.mean(),
        "excluded_share": 1 - believed.allowed_share,
    }
    return found, episodes[:: survey.repeats]
