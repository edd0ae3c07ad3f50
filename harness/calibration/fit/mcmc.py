"""Draws from the posterior, until they can be trusted or the budget is spent."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import emcee
import numpy as np
from scipy.stats import multivariate_t

from twinrig.calibration.fit.likelihood import Likelihood
from twinrig.calibration.model import Floats

MAX_RHAT, LEAST_EFFECTIVE_DRAWS = 1.05, 400
KEPT_DRAWS = 1000
_ROUND_STEPS, _MAX_ROUNDS = 40, 30


@dataclass(frozen=True)
class Sample:
    points: Floats
    rhat: Floats
    effective_draws: Floats

    @property
    def has_converged(self) -> bool:
        return bool(self.rhat.max() <= MAX_RHAT and self.effective_draws.min() >= LEAST_EFFECTIVE_DRAWS)


def sample(likelihood: Likelihood, rng: np.random.Generator, progress: Callable[[str], None]) -> Sample:
    """Fresh points from a fitted bell mix quickly where the posterior is one; differences between walkers follow its
    ridges where it is not. The bell is refitted between rounds, and the first third of the chain is dropped."""
    centre, covariance = likelihood.fit.point, likelihood.covariance
    dimensions, walkers = len(centre), max(4 * len(centre), 24)
    state: Any = emcee.State(_first_points(centre, covariance, walkers, rng))
    state.random_state = np.random.RandomState(rng.integers(2**32)).get_state()
    chain = np.empty((0, walkers, dimensions))
    for done in range(_MAX_ROUNDS):
        moves = [(_jump_within(centre, covariance), 0.6), (emcee.moves.DEMove(sigma=0.3), 0.4)]
        sampler = emcee.EnsembleSampler(walkers, dimensions, likelihood, moves=moves, vectorize=True)
        with np.errstate(invalid="ignore"):
            state = sampler.run_mcmc(state, _ROUND_STEPS, skip_initial_state_check=True)
        chain = np.concatenate([chain, sampler.get_chain()])
        kept = chain[len(chain) // 3 :]
        points = kept.reshape(-1, dimensions)
        found = Sample(points[rng.permutation(len(points))[:KEPT_DRAWS]], _rhat(kept), _effective_draws(kept))
        progress(f"sampling: {found.effective_draws.min():.0f} of {LEAST_EFFECTIVE_DRAWS} effective draws")
        if found.has_converged and done >= 2:
            break
        centre, covariance = points.mean(axis=0), np.atleast_2d(np.cov(points.T)) + 1e-9 * covariance
    return found


def _first_points(centre: Floats, covariance: Floats, count: int, rng: np.random.Generator) -> Floats:
    """A point beyond a wall is drawn back toward the centre, which keeps it on a ridge."""
    offsets = rng.multivariate_normal(
        np.zeros(len(centre)), covariance, 50 * count, method="eigh", check_valid="ignore"
    )
    centre = np.clip(centre, 1e-12, 1 - 1e-12)
    room = np.min(np.where(offsets > 0, 1 - centre, centre) / np.maximum(np.abs(offsets), 1e-300), axis=1)
    best = np.argsort(-np.minimum(room, 1.0), kind="stable")[:count]
    return np.asarray(centre + offsets[best] * np.where(room[best] > 1, 1.0, 0.9 * room[best])[:, None])


def _jump_within(centre: Floats, covariance: Floats) -> Any:
    sizes, directions = np.linalg.eigh(covariance)
    stretch = directions * np.sqrt(np.maximum(sizes, 1e-16 * sizes.max()))
    bell, shrink = multivariate_t(np.zeros(len(centre)), df=8), np.linalg.inv(stretch)

    def propose(points: Floats, random: Any) -> tuple[Floats, Floats]:
        fresh = np.reshape(bell.rvs(len(points), random_state=random), points.shape)
        return centre + fresh @ stretch.T, bell.logpdf((points - centre) @ shrink.T) - bell.logpdf(fresh)

    return emcee.moves.MHMove(propose)


def _rhat(chain: Floats) -> Floats:
    """Split R-hat (Gelman and Rubin, 1992), over each half of each walker."""
    half = len(chain) // 2
    parts = np.concatenate([chain[:half], chain[half : 2 * half]], axis=1)
    within = parts.var(axis=0, ddof=1).mean(axis=0) + 1e-300
    return np.asarray(np.sqrt((half - 1) / half + parts.mean(axis=0).var(axis=0, ddof=1) / within))


def _effective_draws(chain: Floats) -> Floats:
    """From how much the walkers' means differ, which a walker that is stuck shows up in."""
    count = chain.shape[0] * chain.shape[1]
    between = chain.mean(axis=0).var(axis=0, ddof=1) / chain.shape[1] + 1e-300
    return np.asarray(np.minimum(chain.var(axis=(0, 1)) / between, count))
