"""File names and statistical rules that a map shares with the release gate, which recomputes the map's figures."""

import math

import numpy as np
from numpy.typing import NDArray

MAP_FILE, EPISODES_FILE = "map.json", "episodes.parquet"
CANDIDATE = "policy"  # the name that a map gives to the policy under study
BOUNDARY_FRACTION = 0.1  # a margin below this share of the typical margin counts as on the pass/fail boundary
_MIN_EFFECTIVE_FAILURES = 10


def has_enough_failures(terms: NDArray[np.float64]) -> bool:
    """Return whether an importance sample has enough effective failures to estimate its own variance.

    A term is an episode's weight if the episode violated, and otherwise 0.
    """
    return bool(terms.any() and terms.sum() ** 2 >= _MIN_EFFECTIVE_FAILURES * np.sum(terms**2))


def typical_margin(margins: NDArray[np.float64]) -> float | None:
    """Return the typical margin, which is the lower quartile of the positive ones, or None if there are none.

    The median would be too large: an episode that never meets a hazard has the largest margin possible.
    """
    safe = margins[np.isfinite(margins) & (margins > 0)]
    return float(np.quantile(safe, 0.25)) if len(safe) else None


def mean_difference(differences: NDArray[np.float64]) -> tuple[float, float]:
    """Return the mean of paired differences between two policies, and the half-width of its 95% interval."""
    finite = differences[np.isfinite(differences)]
    if len(finite) < 2:
        return 0.0, math.inf
    return float(finite.mean()), float(1.96 * finite.std(ddof=1) / math.sqrt(len(finite)))
