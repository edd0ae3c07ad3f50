"""Rounding of the arrays in a stored analysis, to keep its file small."""

import numpy as np
from numpy.typing import NDArray


def round_significant(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Round to four significant digits."""
    return np.array([float(f"{value:.4g}") for value in values.flat]).reshape(values.shape)
