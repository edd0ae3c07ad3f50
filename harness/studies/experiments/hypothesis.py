"""The open-hypothesis experiment: which of three quantities best predicts that a policy will fail on site.

Each site has a reference model, which represents reality, and a simulator calibrated from a few of its stops.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from twinrig.record.analyses.experiment import (
    BootstrapInterval,
    Conclusion,
    GroupResult,
    HypothesisDocument,
    HypothesisSetting,
    LeadDifference,
    Pairs,
    label_of,
)
from twinrig.studies.envelope import Flags, Floats
from twinrig.studies.experiments.braking_lab import BrakingLab

_PREDICTORS = ("overall likeness", "nominal trajectories", "posterior coverage")  # stored names
_NEAR, _FAR = "near a change of mode", "away from one"  # stored names
_SITES, _POLICIES, _STOPS = 600, 2, 64
_MAX_CRASH_FRACTION = 0.05  # a (site, policy) pair fails above this
_NEAR_SIGMAS = 2.0
_RESAMPLES = 400
_MIN_PER_CLASS = 10  # with fewer failed or fewer passed pairs, an interval means little
_NOTES = (
    "Only posterior coverage takes the policy into account, which favours it.",
    "The accepted pairs are selected by coverage, which penalises it there: they show what coverage does not capture.",
    "Only the two error measures use the reference model, which favours them.",
    "All pairs are from one braking task, with model errors of chosen sizes. Other tasks may differ.",
)


@dataclass(frozen=True)
class Floors:
    """A floor model for each site. Friction and latency are lognormal. Below some friction the wheels lock."""

    friction: Floats
    friction_sigma: Floats
    latency_s: Floats
    latency_sigma: Floats
    locks_below: Floats
    locked_grip: Floats  # the factor on the friction when the wheels are locked

    def at(self, friction_deviates: Floats, latency_deviates: Floats) -> tuple[Floats, Floats]:
        """Return the effective friction and the latency for standard normal deviates."""
        friction = self.friction * np.exp(self.friction_sigma * friction_deviates)
        effective = np.where(friction < self.locks_below, self.locked_grip * friction, friction)
        return effective, self.latency_s * np.exp(self.latency_sigma * latency_deviates)


@dataclass(frozen=True)
class Sites:
    reference: Floors
    simulator: Floors
    calibration_stops: Floats

    @classmethod
    def draw(cls, rng: np.random.Generator, count: int) -> "Sites":
        """Draw sites. Each simulator has sampling error and sensor bias, and half of them do not model wheel lock."""
        shape = (count, 1)
        ranges = ((0.32, 0.7), (0.06, 0.15), (0.05, 0.15), (0.1, 0.25), (0.25, 0.4), (0.6, 0.9))
        reference, stops = Floors(*(rng.uniform(*ends, shape) for ends in ranges)), rng.integers(6, 31, shape)

        def estimate(median: Floats, sigma: Floats, bias: float) -> tuple[Floats, Floats]:
            error = rng.normal(0, bias, shape) + rng.normal(0, sigma / np.sqrt(stops))
            return median * np.exp(error), sigma * np.sqrt(rng.chisquare(stops - 1) / (stops - 1))

        simulator = Floors(
            *estimate(reference.friction, reference.friction_sigma, 0.06),
            *estimate(reference.latency_s, reference.latency_sigma, 0.15),
            reference.locks_below * rng.lognormal(0, 0.08, shape) * (rng.random(shape) < 0.5),
            np.minimum(reference.locked_grip * rng.lognormal(0, 0.08, shape), 1.0),
        )
        return cls(reference, simulator, stops.astype(np.float64))

    def sample_posterior(self, rng: np.random.Generator, count: int) -> tuple[Floats, Floats]:
        """Sample the posterior predictive under the Jeffreys prior. It covers sampling error, but not bias or lock."""
        stops = self.calibration_stops
        deviates = rng.standard_t(stops - 1, (2, len(stops), count)) * np.sqrt(1 + 1 / stops)
        return self.simulator.at(*np.clip(deviates, -6, 6))  # with so few stops, the tails would be unphysical


def run_open_hypothesis(lab: BrakingLab, seed: int) -> HypothesisDocument:
    rng = np.random.default_rng(seed)
    sites = Sites.draw(rng, _SITES)
    scores, crash_shares = _simulate_pairs(lab, sites, rng)
    failed, reference = crash_shares > _MAX_CRASH_FRACTION, sites.reference
    is_near = np.abs(np.log(reference.friction / reference.locks_below)) < _NEAR_SIGMAS * reference.friction_sigma
    is_near, is_accepted = np.broadcast_to(is_near, failed.shape), scores[-1] <= _MAX_CRASH_FRACTION
    members = {
        "all pairs": np.ones_like(failed),
        _NEAR: is_near,
        _FAR: ~is_near,
        "accepted in simulation": is_accepted,
        "accepted, and near a change": is_accepted & is_near,
    }
    # The bootstrap resamples whole sites, because a site's policies share its simulator. Row 0 is the original data.
    resamples = np.vstack([np.arange(_SITES), rng.integers(_SITES, size=(_RESAMPLES, _SITES))])
    areas = {name: _bootstrap_areas(scores, failed, flags, resamples) for name, flags in members.items()}
    groups = {name: _summarise_group(areas[name], failed[flags]) for name, flags in members.items()}
    lead_near, lead_far = (areas[name][:, -1] - areas[name][:, :-1].max(axis=1) for name in (_NEAR, _FAR))
    extra_lead = _interval(lead_near - lead_far)
    conclusion = conclude([extra_lead])
    findings = [f"Posterior coverage predicts best ({label_of(name)}): {one.verdict}." for name, one in groups.items()]
    return HypothesisDocument.create(
        **lab.common_fields(seed),
        experiment="open-hypothesis",
        name="the open hypothesis",
        notes=_NOTES,
        setting=HypothesisSetting(
            sites=_SITES,
            policies=_POLICIES,
            draws=_STOPS,
            fails_above=_MAX_CRASH_FRACTION,
            near_sigmas=_NEAR_SIGMAS,
            resamples=_RESAMPLES,
        ),
        groups=groups,
        extra_lead_near_lock=LeadDifference(**dict(extra_lead), verdict=conclusion),
        pairs=Pairs.of(
            crash_share=crash_shares.ravel(),
            is_near=is_near.ravel(),
            scores={name: values.ravel().round(5) for name, values in zip(_PREDICTORS, scores, strict=True)},
        ),
        findings=[*findings, f"Its lead is larger near wheel lock than far from it: {conclusion}."],
    )


def _simulate_pairs(lab: BrakingLab, sites: Sites, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return each pair's three predictor scores, which grow with the risk, and its crash share in the reference."""
    models, shape = (sites.simulator, sites.reference), (_SITES, _POLICIES, 1)
    grid = [line.ravel() for line in np.meshgrid(np.linspace(-3, 3, 7), (-2.0, 0.0, 2.0))]
    distance_error = np.abs(np.subtract(*(lab.stopping_distances_m(*floors.at(*grid)) for floors in models))).mean(
        axis=1
    )
    residuals = np.subtract(*(lab.trajectories_m(*floors.at(np.zeros(1), np.zeros(1))) for floors in models))
    trajectory_error = np.sqrt(np.mean(residuals**2, axis=(1, 2)))
    policy = (  # as a designer who has only the simulator might choose it
        sites.simulator.friction[:, None] * rng.uniform(0.65, 1.0, shape),
        sites.simulator.latency_s[:, None] * rng.uniform(1.0, 1.5, shape),
        rng.uniform(0.0, 0.5, shape),
    )
    predicted, actual = (
        np.mean(lab.clearances_m(friction[:, None], latency_s[:, None], *policy) < 0, axis=2)
        for friction, latency_s in (
            sites.sample_posterior(rng, _STOPS),
            sites.reference.at(*rng.normal(size=(2, _SITES, _STOPS))),
        )
    )
    return np.stack(np.broadcast_arrays(distance_error[:, None], trajectory_error[:, None], predicted)), actual


def area_under_curve(scores: Floats, failed: Flags) -> Floats:
    """Return each row's area under the ROC curve: the probability that a failed pair outscores a passed one.

    A tie counts as half.
    """
    failures, passes = int(failed.sum()), int((~failed).sum())
    if not failures or not passes:
        return np.full(len(scores), np.nan)
    rank_sums = rankdata(scores, axis=1)[:, failed].sum(axis=1)
    return np.asarray((rank_sums - failures * (failures + 1) / 2) / (failures * passes))


def _bootstrap_areas(scores: Floats, failed: Flags, members: Flags, resamples: NDArray[np.int64]) -> Floats:
    return np.array([area_under_curve(scores[:, n][:, members[n]], failed[n][members[n]]) for n in resamples])


def _interval(values: Floats) -> BootstrapInterval:
    """Return the percentile interval. The first value is the estimate, and the others are from resamples."""
    resampled = values[1:][np.isfinite(values[1:])]
    low, high = np.quantile(resampled, [0.025, 0.975]) if len(resampled) else (np.nan, np.nan)
    return BootstrapInterval(estimate=values[0], low=low, high=high)


def conclude(leads: list[BootstrapInterval]) -> Conclusion:
    """Decide whether all the leads are positive."""
    if any(lead.high < 0 for lead in leads):
        return "refuted"
    return "supported" if all(lead.low > 0 for lead in leads) else "undecided"


def _summarise_group(areas: Floats, failed: Flags) -> GroupResult:
    leads = {name: _interval(areas[:, -1] - areas[:, n]) for n, name in enumerate(_PREDICTORS[:-1])}
    has_enough = min(failed.sum(), (~failed).sum()) >= _MIN_PER_CLASS
    return GroupResult(
        pairs=len(failed),
        failed=int(failed.sum()),
        areas={name: _interval(values) for name, values in zip(_PREDICTORS, areas.T, strict=True)},
        leads=leads,
        verdict=conclude(list(leads.values())) if has_enough else "undecided",
    )
