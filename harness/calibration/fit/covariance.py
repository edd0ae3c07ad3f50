"""How far a fit would move on other data: from errors that are correlated in time, and from run to run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft, linalg, optimize

from twinrig.calibration.fit.least_squares import PRIOR_PRECISION, Residuals, span_of
from twinrig.calibration.model import Floats

_MAX_ORDER = 30


@dataclass(frozen=True)
class Summary:
    """All that a recording's errors say of the parameters is in their few components along `basis`."""

    basis: Floats
    errors: Floats  # at the best fit
    slopes: Floats  # of the components, by each coordinate
    covariance: Floats  # of the components

    def widened(self, spreads: Floats) -> Floats:
        """The covariance, if this run's parameters are that far from the machine's usual ones."""
        return self.covariance + (self.slopes * spreads**2) @ self.slopes.T


def summarise(comparison: Residuals, errors: Floats, slopes: Floats, *, correlated: bool = True) -> Summary:
    """Two estimates are made, and the wider is taken in each direction. The first is steady, and holds for noise. The
    second also holds for errors that come with the motion, as those of a wrong model do."""
    sizes = np.linalg.norm(slopes, axis=0)
    basis = span_of(slopes[:, sizes > 0] / sizes[sizes > 0])
    covariance = np.eye(basis.shape[1])  # errors are weighted to a variance of 1
    if correlated and basis.size:
        places = [comparison.signal_of == signal for signal in comparison.rows]
        stationary = sum((_through_spectrum(basis[own], errors[own]) for own in places), 1e-3 * covariance)
        scores = np.zeros((comparison.recording.rows, basis.shape[1]))
        np.add.at(scores, comparison.row_of, basis * errors[:, None])
        memory = max(correlation_rows(errors[own]) * len(scores) / max(own.sum(), 1) for own in places)
        ratios, directions = linalg.eigh(_newey_west(scores, min(4 * memory, len(scores) / 8)), stationary)
        back = stationary @ directions
        covariance = (back * np.maximum(ratios, 1.0)) @ back.T
    return Summary(basis, errors, basis.T @ slopes, covariance)


def autocovariance(values: Floats) -> Floats:
    """About zero and not about the mean, since a steady error is the most correlated of all."""
    size = fft.next_fast_len(2 * len(values))
    return np.asarray(fft.irfft(np.abs(fft.rfft(values, size)) ** 2, size)[: len(values)] / len(values))


def correlation_rows(values: Floats) -> float:
    """How many samples are worth one independent one, summed until the correlation first vanishes."""
    lagged = autocovariance(values) if len(values) else np.zeros(1)
    if lagged[0] <= 0:
        return 1.0
    end = int(np.argmax(np.append(lagged, 0.0) <= 0.02 * lagged[0]))
    return float(2 * lagged[:end].sum() / lagged[0] - 1)


def _through_spectrum(basis: Floats, errors: Floats) -> Floats:
    """Under the autoregression that Schwarz's criterion chooses."""
    count, lagged = len(errors), autocovariance(errors) if len(errors) else np.zeros(1)
    if lagged[0] <= 0:
        return np.zeros((basis.shape[1],) * 2)
    best = (count * math.log(lagged[0]), np.zeros(0), lagged[0])
    for order in range(1, min(_MAX_ORDER, count // 20) + 1):
        coefficients = linalg.solve_toeplitz(lagged[:order], lagged[1 : order + 1])
        variance = max(lagged[0] - coefficients @ lagged[1 : order + 1], 1e-12 * lagged[0])
        if (criterion := count * math.log(variance) + order * math.log(count)) < best[0]:
            best = (criterion, coefficients, variance)
    size = fft.next_fast_len(2 * count)
    spectrum = best[2] / np.abs(fft.fft(np.append(1.0, -best[1]), size)) ** 2
    transformed = fft.fft(basis, size, axis=0)
    return np.asarray((transformed.conj().T * spectrum @ transformed).real / size)


def _newey_west(scores: Floats, width_rows: float) -> Floats:
    """Sums over a sliding window give Bartlett's weights (Newey and West, 1987)."""
    width = max(round(width_rows), 1)
    totals = np.cumsum(np.pad(scores, ((width, width - 1), (0, 0))), axis=0)
    sums = totals[width:] - totals[:-width]
    return np.asarray(sums.T @ sums / width)


def run_to_run_spreads(summaries: Sequence[Summary], scales: Floats) -> Floats:
    """For each coordinate, by restricted maximum likelihood. A spread far beyond its scale is thought unlikely."""

    def cost(logs: Floats) -> float:
        spreads = scales * np.exp(logs)
        precision, pull, total = PRIOR_PRECISION * np.eye(len(scales)), np.zeros(len(scales)), 0.0
        for summary in summaries:
            covariance, components = summary.widened(spreads), summary.basis.T @ summary.errors
            solved = np.linalg.solve(covariance, np.column_stack([summary.slopes, components]))
            precision += summary.slopes.T @ solved[:, :-1]
            pull += summary.slopes.T @ solved[:, -1]
            total += components @ solved[:, -1] + np.linalg.slogdet(covariance)[1]
        total += np.linalg.slogdet(precision)[1] - pull @ np.linalg.solve(precision, pull)
        return float(0.5 * total + 2.0 * np.exp(logs).sum())

    bounds = [(-14.0, 2.0)] * len(scales)
    tries = [optimize.minimize(cost, np.full(len(scales), start), bounds=bounds) for start in (-6.0, -2.0)]
    return np.asarray(scales * np.exp(min(tries, key=lambda found: found.fun).x))
