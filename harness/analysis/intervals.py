"""Two-sided confidence intervals for the probability of an event."""

import math

import numpy as np
from numpy.typing import ArrayLike

from twinrig.record.analyses.map import Probability


def binomial_interval(count: int, total: int, confidence: float = 0.95) -> tuple[float, float]:
    """Return the Clopper-Pearson interval, whose coverage is at least `confidence`. No trials give (0, 1)."""
    # These beta quantiles are exact. `binomtest(...).proportion_ci` finds them as roots, with fewer digits near 0.
    from scipy.special import betaincinv

    if not 0 <= count <= total:
        raise ValueError(f"{count} of {total} is not a proportion")
    tail = (1 - confidence) / 2
    low = betaincinv(count, total - count + 1, tail) if count else 0.0
    high = betaincinv(count + 1, total - count, 1 - tail) if count < total else 1.0
    return float(low), float(high)


def binomial_probability(count: int, total: int) -> Probability:
    """Estimate a probability from independent trials. An event that was never seen gets a bound and no estimate."""
    low, high = binomial_interval(count, total)
    return Probability(estimate=count / total if count else None, low=low, high=high)


def refutes(count: int, total: int, bound: float) -> bool:
    """Return whether independent trials show a probability above `bound`, at a significance level of 1e-5."""
    return binomial_interval(count, total, 1 - 2e-5)[0] > bound


def weighted_interval(terms: ArrayLike, confidence: float = 0.95) -> tuple[float, float, float]:
    """Return an importance-sampling estimate of a probability, and its lower and upper confidence bounds.

    A term is an episode's weight if the episode violated, and otherwise 0. The interval is normal on the log scale.
    Terms that are all 0 or 1 are unweighted trials, and get the exact binomial interval. If no episode violated, the
    weights are not known here. The bound is then valid only for samples from the target distribution itself, or from
    a proposal under which a violation is at least as likely.
    """
    from scipy.special import ndtri

    values = np.asarray(terms, dtype=np.float64).ravel()
    if not np.all(np.isfinite(values) & (values >= 0)):
        raise ValueError("weights must be finite, and not negative")
    total, count = len(values), int(np.count_nonzero(values))
    if np.all(values[values > 0] == 1):
        return (count / max(total, 1), *binomial_interval(count, total, confidence))
    largest = float(values.max())
    scaled = values / largest  # the squares of very small weights would underflow
    # Equal terms have zero sample variance only by chance, so allow for one term more or fewer.
    relative_error = max(float(scaled.std() / scaled.mean()) / math.sqrt(max(total - 1, 1)), 1 / total)
    estimate = float(scaled.mean()) * largest
    factor = math.exp(ndtri((1 + confidence) / 2) * relative_error)
    return min(estimate, 1.0), min(estimate, 1.0) / factor, min(estimate * factor, 1.0)
