"""A policy's violation probability, usefulness and coverage over the envelope, and its comparison with a baseline."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from twinrig.analysis.acceptance import CANDIDATE, has_enough_failures, mean_difference
from twinrig.analysis.intervals import binomial_interval, binomial_probability, refutes
from twinrig.record.analyses.map import (
    IMPORTANCE_SAMPLING,
    MONTE_CARLO,
    BaselineComparison,
    Coverage,
    MetricDifference,
    MetricSummary,
    PolicyResult,
    ViolationProbability,
)
from twinrig.studies.batch.episodes import OUTCOMES, Episodes
from twinrig.studies.envelope import Floats, ParameterSamples
from twinrig.studies.map.effort import StageSizes
from twinrig.studies.map.importance_sampling import ImportanceSampler, WeightedSample
from twinrig.studies.sampler import Sampler
from twinrig.studies.study import BASELINE, Study

_CHUNK_EPISODES = 16_384
_ENOUGH_FAILURES = 100  # gives an interval within a fifth of the estimate, without importance sampling
_ZERO_FAILURE_FACTOR = -math.log(0.025)  # after n samples without a failure, the upper bound is this over n


@dataclass
class Assessment:
    """One policy's Monte Carlo results, and its importance sample if it needed one."""

    deviates: Floats  # of `episodes`
    episodes: Episodes  # the first chunk only, for percentiles and cells
    importance_sample: WeightedSample | None = None
    episode_count: int = 0  # in all chunks
    counts: Counter[str] = field(default_factory=Counter)  # in all chunks

    def add(self, episodes: Episodes) -> None:
        flags = {
            "useful": episodes.useful,
            "tripped": episodes.tripped,
            "other_failure": episodes.columns["other_failure"] > 0,
            "clipped": episodes.samples.is_clipped,
            "out_of_range": episodes.samples.is_out_of_range,
            **{outcome: episodes.outcomes == n for n, outcome in enumerate(OUTCOMES)},
            **{f"check.{name}": ~(margins > 0) for name, margins in episodes.group("check.").items()},
            **{f"fault.{name}": injected > 0 for name, injected in episodes.group("fault.").items()},
        }
        self.counts.update({name: int(np.count_nonzero(column)) for name, column in flags.items()})
        self.episode_count += len(episodes)

    @property
    def useful_share(self) -> float:
        return self.counts["useful"] / self.episode_count

    @property
    def fault_shares(self) -> dict[str, float]:
        """The share of the Monte Carlo episodes in which each fault was injected."""
        return {name: self.counts[f"fault.{name}"] / self.episode_count for name in self.episodes.group("fault.")}

    @property
    def faults_never_injected(self) -> list[str]:
        return [name for name, share in self.fault_shares.items() if not share]

    @property
    def monte_carlo_interval(self) -> tuple[float, float]:
        """The 95% interval of the violation probability, from the Monte Carlo episodes alone."""
        return binomial_interval(self.counts["failed"], self.episode_count)

    @property
    def uses_importance_sample(self) -> bool:
        return self.probability.method == IMPORTANCE_SAMPLING

    @property
    def estimators_disagree(self) -> bool:
        """Whether the Monte Carlo interval lies above the importance sample's, though not far enough to reject it."""
        return self.uses_importance_sample and self.monte_carlo_interval[0] > self.probability.high

    @property
    def probability(self) -> ViolationProbability:
        """The violation probability, from the importance sample if that is reliable, and else from Monte Carlo."""
        failures, sample = self.counts["failed"], self.importance_sample
        direct = ViolationProbability(**dict(binomial_probability(failures, self.episode_count)), method=MONTE_CARLO)
        if not sample or not sample.episodes.violated.any():
            return direct
        estimate, low, high = sample.interval
        if not has_enough_failures(sample.terms):
            return direct.model_copy(update={"rough_estimate": min(estimate, direct.high)})
        if refutes(failures, self.episode_count, high):  # the proposal missed a region that Monte Carlo found
            return direct
        return ViolationProbability(
            estimate=estimate,
            low=low,
            high=high,
            method=IMPORTANCE_SAMPLING,
            effective_failures=sample.effective_failures,
        )


def assess(sampler: Sampler, policy: str) -> Assessment:
    """Estimate a policy's violation probability and usefulness. Every policy gets the same Monte Carlo samples."""
    accept, effort = sampler.study.keys.accept, sampler.study.keys.effort
    rng, weighted_count = sampler.rng("plain"), 0

    def run_chunk(count: int, first: int) -> tuple[Floats, Episodes]:
        deviates, samples = sampler.envelope.draw(rng, min(count, _CHUNK_EPISODES))
        return deviates, sampler.simulate(samples, sampler.numbers("plain", len(samples), first), "plain", policy)

    def extend_to(total: int) -> None:
        while result.episode_count < total:
            result.add(run_chunk(total - result.episode_count, result.episode_count)[1])

    def run_weighted(samples: ParameterSamples, stage: str, weights: Floats) -> Episodes:
        nonlocal weighted_count
        numbers = sampler.numbers("rare", len(samples), weighted_count)
        weighted_count += len(samples)
        return sampler.simulate(samples, numbers, stage, policy, weights=weights)

    result = Assessment(*run_chunk(effort.draws, 0))
    result.add(result.episodes)
    extend_to(effort.draws)
    if result.counts["failed"] < _ENOUGH_FAILURES and effort.rare:
        importance = ImportanceSampler(sampler.envelope, run_weighted, sampler.rng("rare"), effort.rare)
        result.importance_sample = importance.estimate(result.deviates, result.episodes)
    limit = accept.violation_probability
    is_useful = result.useful_share >= accept.useful_share  # otherwise it is rejected, whatever the bound is
    has_no_estimate = not result.counts["failed"] and not result.uses_importance_sample
    if is_useful and (has_no_estimate or result.estimators_disagree):
        extend_to(min(math.ceil(_ZERO_FAILURE_FACTOR / limit), effort.most))
    # Importance sampling cannot bias the random numbers inside an episode, so the gate uses the Monte Carlo bound.
    if policy == CANDIDATE and sampler.is_random and is_useful:
        while (
            result.uses_importance_sample
            and result.probability.high <= limit < (bound := result.monte_carlo_interval[1])
            and result.episode_count < effort.most
        ):
            extend_to(min(math.ceil(1.01 * result.episode_count * bound / limit), effort.most))
    return result


def estimate_coverage(sampler: Sampler) -> tuple[Coverage, Episodes]:
    """Estimate the share of the posterior, or else of the envelope, that lies in the acceptance region.

    A sample is in the region if none of its episodes violates, and at least half of them are useful. The first
    episode of each sample is returned too.
    """
    envelope, count = sampler.envelope.with_posterior(), StageSizes(sampler).coverage_samples
    if envelope.allowed_share < 0.01:
        problem = "lies almost entirely within the envelope's exclusions. Widen the envelope."
        raise sampler.study.document.error(("posterior",), problem)
    _, samples = envelope.draw(sampler.rng("coverage"), count)
    episodes = sampler.simulate_repeats(samples, "coverage", common_numbers=False)
    violated, useful = (flags.reshape(count, -1) for flags in (episodes.violated, episodes.useful))
    is_outside = violated.any(axis=1) | (useful.mean(axis=1) < 0.5)
    # A posterior has a finite number of rows, and drawing one twice adds no confidence.
    ids = np.unique(samples.values, axis=0, return_inverse=True)[1].ravel() if envelope.posteriors else np.arange(count)
    total = int(ids.max()) + 1
    inside = total - len(np.unique(ids[is_outside]))
    low, high = binomial_interval(inside, total)
    coverage = Coverage(
        population="posterior" if envelope.posteriors else "envelope",
        estimate=inside / total,
        low=low,
        high=high,
        sample_count=total,
        out_of_range_share=samples.is_out_of_range.mean(),
        excluded_share=1 - envelope.allowed_share,
    )
    return coverage, episodes[:: sampler.repeats]


def _rejection_reasons(study: Study, assessment: Assessment) -> Iterator[str]:
    accept, probability = study.keys.accept, assessment.probability
    if probability.high > accept.violation_probability:
        relation = "is above" if probability.low > accept.violation_probability else "may be above"
        yield f"the violation probability {relation} the limit of {accept.violation_probability:g}"
    if assessment.useful_share < accept.useful_share:
        yield f"it is useful in {assessment.useful_share:.1%} of the episodes; {accept.useful_share:.1%} is required"


def summarise_policy(study: Study, name: str, assessment: Assessment) -> PolicyResult:
    metrics = {}
    for key, values in assessment.episodes.group("metric.").items():
        finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.array([np.nan])
        metric, (p05, p50, p95) = study.metrics[key], np.percentile(finite, [5, 50, 95])
        metrics[key] = MetricSummary(
            unit=metric.unit, better=metric.better, mean=finite.mean(), p05=p05, p50=p50, p95=p95
        )
    counts, reasons = assessment.counts, list(_rejection_reasons(study, assessment))
    return PolicyResult(
        role="candidate" if name == CANDIDATE else "baseline" if name == BASELINE else "other",
        fingerprint=study.policies[name].policy_fingerprint(),
        accepted=not reasons,
        reasons=reasons,
        violation_probability=assessment.probability,
        useful_share=assessment.useful_share,
        episode_count=assessment.episode_count,
        outcomes={outcome: counts[outcome] for outcome in OUTCOMES},
        check_failures={check: counts[f"check.{check}"] for check in assessment.episodes.group("check.")},
        tripped=counts["tripped"],
        clipped=counts["clipped"],
        out_of_range=counts["out_of_range"],
        metrics=metrics,
    )


def compare_with_baseline(study: Study, policy: Assessment, baseline: Assessment) -> BaselineComparison:
    """Compare paired episodes. An accepted policy wins if the baseline is rejected, or is worse on the objective."""
    metrics = {}
    for name, values in policy.episodes.group("metric.").items():
        mean, half_width = mean_difference(values - baseline.episodes.columns[f"metric.{name}"])
        metric = study.metrics[name]
        metrics[name] = MetricDifference(
            unit=metric.unit, better=metric.better, difference=mean, low=mean - half_width, high=mean + half_width
        )
    reasons = [f"it is not accepted: {reason}" for reason in _rejection_reasons(study, policy)]
    if not reasons and not metrics[study.objective].is_improvement and not any(_rejection_reasons(study, baseline)):
        reasons.append(f"the baseline is also accepted, and is not significantly worse on {study.objective}")
    return BaselineComparison(beats=not reasons, reasons=reasons, objective=study.objective, metrics=metrics)
