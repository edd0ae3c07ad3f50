"""Two-sided confidence intervals for the chance of an event."""

import math

import numpy as np
from numpy.typing import ArrayLike


def binomial_interval(count: int, total: int, confidence: float = 0.95) -> tuple[float, float]:
    """Clopper and Pearson's, which never covers less than it says. No trials give (0, 1)."""
    from scipy.special import betaincinv

    if not 0 <= count <= total:
        raise ValueError(f"{count} of {total} is not a proportion")
    tail = (1 - confidence) / 2
    low = betaincinv(count, total - count + 1, tail) if count else 0.0
    high = betaincinv(count + 1, total - count, 1 - tail) if count < total else 1.0
    return float(low), float(high)


def counted_probability(count: int, total: int) -> dict[str, float | None]:
    """As documents store it. An event that was never seen has a bound, and no estimate."""
    low, high = binomial_interval(count, total)
    return {"estimate": count / total or None, "low": low, "high": high}


def refutes(count: int, total: int, bound: float) -> bool:
    """Whether plain trials show that a bound is too low, beyond what luck would do once in 100,000 times."""
    return binomial_interval(count, total, 1 - 2e-5)[0] > bound


def weighted_interval(terms: ArrayLike, confidence: float = 0.95) -> tuple[float, float, float]:
    """Estimate, low and high of the mean of importance-sampled terms: each episode's weight if it violated, else 0.

    The interval is normal on the log scale. Terms that are all 0 or 1 are plain trials, and get the exact interval. If
    no episode violated, the weights are not known here, so that bound holds only for draws from the target itself, or
    from a proposal under which a violation is at least as likely.
    """
    from scipy.special import ndtri

    values = np.asarray(terms, dtype=np.float64).ravel()
    if not np.all(np.isfinite(values) & (values >= 0)):
        raise ValueError("weights must be finite, and not negative")
    total, count = len(values), int(np.count_nonzero(values))
    if np.all(values[values > 0] == 1):
        return (count / max(total, 1), *binomial_interval(count, total, confidence))
    largest = float(values.max())
    shares = values / largest  # the squares of very small weights would underflow
    # Equal terms show no spread, which is luck and not certainty: allow for one term more or less.
    relative_error = max(float(shares.std() / shares.mean()) / math.sqrt(max(total - 1, 1)), 1 / total)
    estimate, factor = float(shares.mean()) * largest, math.exp(ndtri((1 + confidence) / 2) * relative_error)
    return min(estimate, 1.0), min(estimate, 1.0) / factor, min(estimate * factor, 1.0)
