"""What the making of a map and the gate's judging of it must agree on."""

import math

import numpy as np
from numpy.typing import NDArray

MAP_FILE, EPISODES_FILE = "map.json", "episodes.parquet"
CANDIDATE = "policy"  # what a map calls the policy under study
CLIFF_SHARE = 0.1  # of the usual margin: a world with less than this stands on the cliff
_LEAST_EFFECTIVE_FAILURES = 10


def has_enough_failures(terms: NDArray[np.float64]) -> bool:
    """Whether weighted episodes can measure their own error. A term is an episode's weight if it violated, else 0."""
    return bool(terms.any() and terms.sum() ** 2 >= _LEAST_EFFECTIVE_FAILURES * np.sum(terms**2))


def usual_margin(margins: NDArray[np.float64]) -> float | None:
    """The lower quartile of the safe ones, since an episode that meets nothing has a margin as large as can be."""
    safe = margins[np.isfinite(margins) & (margins > 0)]
    return float(np.quantile(safe, 0.25)) if len(safe) else None


def mean_gain(gains: NDArray[np.float64]) -> tuple[float, float]:
    """Of one policy over another on the same draws, with the half-width of its 95% interval."""
    gains = gains[np.isfinite(gains)]
    if len(gains) < 2:
        return 0.0, math.inf
    return float(gains.mean()), float(1.96 * gains.std(ddof=1) / math.sqrt(len(gains)))
