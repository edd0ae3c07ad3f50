"""The open hypothesis: which of three quantities tells best whether a policy will break its constraint in reality.

Stand-in realities for the open hypothesis, each with a simulator that was calibrated from a few of its stops.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from twinrig.studies.envelope import Flags, Floats
from twinrig.studies.experiments.lab import Lab

PREDICTORS = ("overall likeness", "nominal trajectories", "posterior coverage")
_SITES, _POLICIES, _DRAWS = 600, 2, 64
_FAILS_ABOVE = 0.05  # the share of its stops that a policy may crash in
_NEAR_SIGMAS = 2.0
_RESAMPLES = 400
_LEAST_OF_EACH = 10  # failed pairs and sound ones, below which an interval means little
_NEAR, _AWAY = "near a change of mode", "away from one"


@dataclass(frozen=True)
class Floors:
    """A row for each site. Friction and latency are lognormal. Below a friction the wheels lock, and grip less."""

    friction: Floats
    friction_sigma: Floats
    latency_s: Floats
    latency_sigma: Floats
    locks_below: Floats
    locked_grip: Floats

    def frictions(self, deviates: Floats) -> Floats:
        return np.asarray(self.friction * np.exp(self.friction_sigma * deviates))

    def at(self, friction_deviates: Floats, latency_deviates: Floats) -> tuple[Floats, Floats]:
        """The friction that it brakes with, and its latency."""
        friction = self.frictions(friction_deviates)
        braking = np.where(friction < self.locks_below, self.locked_grip * friction, friction)
        return braking, self.latency_s * np.exp(self.latency_sigma * latency_deviates)


@dataclass(frozen=True)
class Sites:
    reality: Floors
    simulator: Floors
    stops: Floats  # how many were recorded

    @classmethod
    def draw(cls, rng: np.random.Generator, count: int) -> "Sites":
        """A simulator errs by chance, by its instruments' bias, and in its form: half know of no locking."""
        shape = (count, 1)
        ranges = ((0.32, 0.7), (0.06, 0.15), (0.05, 0.15), (0.1, 0.25), (0.25, 0.4), (0.6, 0.9))
        reality, stops = Floors(*(rng.uniform(*ends, shape) for ends in ranges)), rng.integers(6, 31, shape)

        def estimated(median: Floats, sigma: Floats, bias: float) -> tuple[Floats, Floats]:
            error = rng.normal(0, bias, shape) + rng.normal(0, sigma / np.sqrt(stops))
            return median * np.exp(error), sigma * np.sqrt(rng.chisquare(stops - 1) / (stops - 1))

        simulator = Floors(
            *estimated(reality.friction, reality.friction_sigma, 0.06),
            *estimated(reality.latency_s, reality.latency_sigma, 0.15),
            reality.locks_below * rng.lognormal(0, 0.08, shape) * (rng.random(shape) < 0.5),
            np.minimum(reality.locked_grip * rng.lognormal(0, 0.08, shape), 1.0),
        )
        return cls(reality, simulator, stops.astype(np.float64))

    def posterior(self, rng: np.random.Generator, draws: int) -> tuple[Floats, Floats]:
        """The predictive one, under Jeffreys's prior. It allows for the few stops, but not for bias or form."""
        deviates = rng.standard_t(self.stops - 1, (2, len(self.stops), draws)) * np.sqrt(1 + 1 / self.stops)
        return self.simulator.at(*np.clip(deviates, -6, 6))  # the tails of so few stops reach absurd floors


def open_hypothesis(lab: Lab, seed: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    sites = Sites.draw(rng, _SITES)
    warnings, crash_shares = _measure(lab, sites, rng)
    failed, reality = crash_shares > _FAILS_ABOVE, sites.reality
    is_near = np.abs(np.log(reality.friction / reality.locks_below)) < _NEAR_SIGMAS * reality.friction_sigma
    is_near, is_accepted = np.broadcast_to(is_near, failed.shape), warnings[-1] <= _FAILS_ABOVE
    members = {
        "all pairs": np.ones_like(failed),
        _NEAR: is_near,
        _AWAY: ~is_near,
        "accepted in simulation": is_accepted,
        "accepted, and near a change": is_accepted & is_near,
    }
    # Whole sites are resampled, since the policies of one share its simulator. The first row is the data as they are.
    resamples = np.vstack([np.arange(_SITES), rng.integers(_SITES, size=(_RESAMPLES, _SITES))])
    areas = {name: _areas(warnings, failed, flags, resamples) for name, flags in members.items()}
    groups = {name: _describe_group(areas[name], failed[flags]) for name, flags in members.items()}
    lead_near, lead_away = (areas[name][:, -1] - areas[name][:, :-1].max(axis=1) for name in (_NEAR, _AWAY))
    above_all = _interval(lead_near - lead_away)
    above_all["verdict"] = verdict_of([above_all])
    return {
        "name": "the open hypothesis",
        "setting": {"sites": _SITES, "policies": _POLICIES, "draws": _DRAWS, "fails_above": _FAILS_ABOVE}
        | {"near_sigmas": _NEAR_SIGMAS, "resamples": _RESAMPLES},
        "groups": groups,
        "above_all_near": above_all,
        "pairs": {"crash_share": crash_shares.ravel(), "is_near": is_near.ravel()}
        | {"warnings": {name: own.ravel().round(5) for name, own in zip(PREDICTORS, warnings, strict=True)}},
        "findings": [
            *(f"That coverage predicts best, {name}: {group['verdict']}." for name, group in groups.items()),
            f"That its lead is greater near a change of mode than away from one: {above_all['verdict']}.",
        ],
        "notes": [
            "Only coverage knows the policy, which favours it.",
            "The accepted pairs are chosen by coverage, which handicaps it there: they show what it leaves unsaid.",
            "Only the two likenesses are shown reality itself, which favours them.",
            "All pairs are of one braking task, with errors of the sizes chosen here. Other tasks may differ.",
        ],
    }


def _measure(lab: Lab, sites: Sites, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """For each site and policy: the three predictors, as warnings that grow with danger, and what then happens."""
    both, shape = (sites.simulator, sites.reality), (_SITES, _POLICIES, 1)
    grid = [line.ravel() for line in np.meshgrid(np.linspace(-3, 3, 7), (-2.0, 0.0, 2.0))]
    overall = np.abs(np.subtract(*(lab.stops_m(*floors.at(*grid)) for floors in both))).mean(axis=1)
    paths = np.subtract(*(lab.paths_m(*floors.at(np.zeros(1), np.zeros(1))) for floors in both))
    nominal = np.sqrt(np.mean(paths**2, axis=(1, 2)))
    policy = (  # as its designer might choose, who knows the simulator alone
        sites.simulator.friction[:, None] * rng.uniform(0.65, 1.0, shape),
        sites.simulator.latency_s[:, None] * rng.uniform(1.0, 1.5, shape),
        rng.uniform(0.0, 0.5, shape),
    )
    believed, real = (
        np.mean(lab.clearances_m(friction[:, None], latency_s[:, None], *policy) < 0, axis=2)
        for friction, latency_s in (
            sites.posterior(rng, _DRAWS),
            sites.reality.at(*rng.normal(size=(2, _SITES, _DRAWS))),
        )
    )
    return np.stack(np.broadcast_arrays(overall[:, None], nominal[:, None], believed)), real


def area_under_curve(warnings: Floats, failed: Flags) -> Floats:
    """For each row: the chance that a failed pair had more warning than a sound one. A tie counts half."""
    bad, good = int(failed.sum()), int((~failed).sum())
    if not bad or not good:
        return np.full(len(warnings), np.nan)
    return np.asarray((rankdata(warnings, axis=1)[:, failed].sum(axis=1) - bad * (bad + 1) / 2) / (bad * good))


def _areas(warnings: Floats, failed: Flags, members: Flags, resamples: NDArray[np.int64]) -> Floats:
    return np.array([area_under_curve(warnings[:, n][:, members[n]], failed[n][members[n]]) for n in resamples])


def _interval(values: Floats) -> dict[str, Any]:
    resampled = values[1:][np.isfinite(values[1:])]
    low, high = np.quantile(resampled, [0.025, 0.975]) if len(resampled) else (np.nan, np.nan)
    return {"estimate": values[0], "low": low, "high": high}


def verdict_of(leads: list[Mapping[str, float]]) -> str:
    if any(lead["high"] < 0 for lead in leads):
        return "refuted"
    return "supported" if all(lead["low"] > 0 for lead in leads) else "undecided"


def _describe_group(areas: Floats, failed: Flags) -> dict[str, Any]:
    leads = {name: _interval(areas[:, -1] - areas[:, n]) for n, name in enumerate(PREDICTORS[:-1])}
    is_enough = min(failed.sum(), (~failed).sum()) >= _LEAST_OF_EACH
    return {
        "pairs": len(failed),
        "failed": failed.sum(),
        "areas": {name: _interval(own) for name, own in zip(PREDICTORS, areas.T, strict=True)},
        "leads": leads,
        "verdict": verdict_of(list(leads.values())) if is_enough else "undecided",
    }
