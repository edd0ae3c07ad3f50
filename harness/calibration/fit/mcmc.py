"""Ensemble MCMC sampling of the posterior, until it converges or reaches the maximum number of rounds."""

from collections.abc import Callable
from dataclasses import dataclass

import emcee
import numpy as np
from scipy.stats import multivariate_t

from twinrig.calibration.fit.likelihood import Likelihood
from twinrig.calibration.model import Floats

_MAX_RHAT, _MIN_EFFECTIVE_SIZE = 1.05, 400
_KEPT_DRAWS = 1000
_ROUND_STEPS, _MAX_ROUNDS = 40, 30


@dataclass(frozen=True)
class Sample:
    points: Floats
    rhat: Floats
    effective_size: Floats

    @property
    def has_converged(self) -> bool:
        return bool(self.rhat.max() <= _MAX_RHAT and self.effective_size.min() >= _MIN_EFFECTIVE_SIZE)


def sample_posterior(likelihood: Likelihood, rng: np.random.Generator, progress: Callable[[str], None]) -> Sample:
    """Sample with a mix of independence proposals and differential evolution.

    Independence proposals from a fitted Student-t mix quickly if the posterior is nearly Gaussian, and differential
    evolution follows its ridges if it is not. The proposal distribution is refitted after each round, and the first
    third of the chain is discarded as burn-in.
    """
    centre, covariance = likelihood.fit.point, likelihood.covariance
    dimensions, walkers = len(centre), max(4 * len(centre), 24)
    state = emcee.State(_start_points(centre, covariance, walkers, rng))
    state.random_state = np.random.RandomState(rng.integers(2**32)).get_state()
    chain = np.empty((0, walkers, dimensions))
    for round_index in range(_MAX_ROUNDS):
        moves = [(_independence_move(centre, covariance), 0.6), (emcee.moves.DEMove(sigma=0.3), 0.4)]
        sampler = emcee.EnsembleSampler(walkers, dimensions, likelihood, moves=moves, vectorize=True)
        with np.errstate(invalid="ignore"):
            state = sampler.run_mcmc(state, _ROUND_STEPS, skip_initial_state_check=True)
        chain = np.concatenate([chain, sampler.get_chain()])
        kept = chain[len(chain) // 3 :]
        points = kept.reshape(-1, dimensions)
        sample = Sample(points[rng.permutation(len(points))[:_KEPT_DRAWS]], _rhat(kept), _effective_size(kept))
        progress(f"sampling: effective sample size {sample.effective_size.min():.0f} of {_MIN_EFFECTIVE_SIZE}")
        if sample.has_converged and round_index >= 2:
            break
        centre, covariance = points.mean(axis=0), np.atleast_2d(np.cov(points.T)) + 1e-9 * covariance
    return sample


def _start_points(centre: Floats, covariance: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Draw the walkers' start points. One outside the cube is moved toward the centre, which keeps it on a ridge."""
    offsets = rng.multivariate_normal(
        np.zeros(len(centre)), covariance, 50 * count, method="eigh", check_valid="ignore"
    )
    centre = np.clip(centre, 1e-12, 1 - 1e-12)
    room = np.min(np.where(offsets > 0, 1 - centre, centre) / np.maximum(np.abs(offsets), 1e-300), axis=1)
    best = np.argsort(-np.minimum(room, 1.0), kind="stable")[:count]
    return np.asarray(centre + offsets[best] * np.where(room[best] > 1, 1.0, 0.9 * room[best])[:, None])


def _independence_move(centre: Floats, covariance: Floats) -> emcee.moves.MHMove:
    """Build a Metropolis-Hastings move that proposes from a Student-t distribution."""
    variances, directions = np.linalg.eigh(covariance)
    scale = directions * np.sqrt(np.maximum(variances, 1e-16 * variances.max()))
    proposal, inverse_scale = multivariate_t(np.zeros(len(centre)), df=8), np.linalg.inv(scale)

    def propose(points: Floats, random: np.random.RandomState) -> tuple[Floats, Floats]:
        deviates = np.reshape(proposal.rvs(len(points), random_state=random), points.shape)
        log_ratios = proposal.logpdf((points - centre) @ inverse_scale.T) - proposal.logpdf(deviates)
        return centre + deviates @ scale.T, log_ratios

    return emcee.moves.MHMove(propose)


def _rhat(chain: Floats) -> Floats:
    """Return the split R-hat (Gelman and Rubin, 1992), with each half of each walker as one chain."""
    half = len(chain) // 2
    parts = np.concatenate([chain[:half], chain[half : 2 * half]], axis=1)
    within = parts.var(axis=0, ddof=1).mean(axis=0) + 1e-300
    return np.asarray(np.sqrt((half - 1) / half + parts.mean(axis=0).var(axis=0, ddof=1) / within))


def _effective_size(chain: Floats) -> Floats:
    """Estimate the effective sample size from the variance between the walkers' means, as in batch means.

    `emcee.autocorr` does not suit. It subtracts each walker's own mean, so it misses a stuck walker, and it
    overestimates the sample size of chains as short as these.
    """
    count = chain.shape[0] * chain.shape[1]
    between = chain.mean(axis=0).var(axis=0, ddof=1) / chain.shape[1] + 1e-300
    return np.asarray(np.minimum(chain.var(axis=(0, 1)) / between, count))
