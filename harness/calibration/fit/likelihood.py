"""The likelihood of a point in the prior's unit cube, and which parameters it leaves unidentifiable."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from twinrig.calibration.fit.covariance import estimate_run_to_run_sd, project_residuals
from twinrig.calibration.fit.least_squares import PRIOR_PRECISION, Fit
from twinrig.calibration.model import Floats

_IMPRECISE_FRACTION = 0.2  # a standard deviation above this fraction of the value, or of the prior's, is imprecise
_UNINFORMED_FRACTION = 0.7  # of the prior's standard deviation
_INFLATION = 5.0  # the ratio of marginal to conditional standard deviation that indicates confounding


class Likelihood:
    """A likelihood that is Gaussian in the residuals of full simulations, so that it follows curved ridges.

    In the few directions in which the parameters change the residuals, it uses their estimated covariance. In all
    other directions it uses the largest of those variances.
    """

    def __init__(self, fit: Fit, min_run_to_run: float = 0.0, *, correlated: bool = True) -> None:
        self.fit, point = fit, fit.point
        edges = np.cumsum([len(residuals.samples) for residuals in fit.residuals])[:-1]
        at_best_fit = np.split(fit.evaluate(point[None])[0], edges)
        jacobians = np.split(fit.jacobian(point, central=True), edges)
        parts = zip(fit.residuals, at_best_fit, jacobians, strict=True)
        self._projections = [project_residuals(*part, correlated=correlated) for part in parts]
        above, below = np.clip(point + 1e-6, 0, 1), np.clip(point - 1e-6, 0, 1)
        self.value_per_coordinate = (fit.model.values(above) - fit.model.values(below)) / (above - below)
        self.magnitudes = np.abs(fit.values) / self.value_per_coordinate  # each value in cube coordinates
        self.run_to_run_sd = min_run_to_run * self.magnitudes
        if len(self._projections) > 1:
            estimated = estimate_run_to_run_sd(self._projections, np.clip(self.magnitudes, 0.02, 1))
            self.run_to_run_sd = np.maximum(self.run_to_run_sd, estimated)
        covariances = [projection.total_covariance(self.run_to_run_sd) for projection in self._projections]
        self._precisions = [np.linalg.inv(covariance) for covariance in covariances]
        self._max_variances = [np.linalg.eigvalsh(covariance).max(initial=1.0) for covariance in covariances]
        self.evaluations = 0

    @property
    def information(self) -> Floats:
        """The Fisher information at the best fit."""
        pairs = zip(self._projections, self._precisions, strict=True)
        return np.asarray(
            sum(projection.jacobian.T @ precision @ projection.jacobian for projection, precision in pairs)
        )

    @property
    def covariance(self) -> Floats:
        """The posterior covariance under the Laplace approximation."""
        return np.asarray(np.linalg.inv(self.information + PRIOR_PRECISION * np.eye(len(self.fit.point))), np.float64)

    def __call__(self, points: Floats) -> Floats:
        """Return the log likelihood of each point. The prior is flat in the cube, so it is also the log posterior."""
        inside = np.all((points > 0) & (points < 1), axis=1)
        log_likelihoods = np.where(inside, 0.0, -np.inf)
        self.evaluations += int(inside.sum())
        parts = zip(self.fit.residuals, self._projections, self._precisions, self._max_variances, strict=True)
        for residuals, projection, precision, max_variance in parts if inside.any() else ():
            change = residuals.evaluate(points[inside])
            change -= projection.residuals
            along = change @ projection.basis
            across = np.einsum("ij,ij->i", change, change) - np.sum(along**2, axis=1)
            along += projection.residuals @ projection.basis
            log_likelihoods[inside] -= 0.5 * (np.sum(along @ precision * along, axis=1) + across / max_variance)
        return log_likelihoods


def find_unidentifiable(likelihood: Likelihood, points: Floats | None = None) -> tuple[list[list[str]], list[str]]:
    """Return the groups of parameters that the data cannot separate, and the parameters that it does not inform.

    The test uses the Fisher information, so it also finds a ridge that the prior's bounds cut short. Posterior
    `points` reveal parameters for which the Jacobian at the best fit overstates the information.
    """
    names, prior_sd = np.array(likelihood.fit.model.names), PRIOR_PRECISION**-0.5
    precision = likelihood.information + PRIOR_PRECISION * np.eye(len(names))
    covariance = likelihood.covariance
    marginal_sd, conditional_sd = np.sqrt(np.diag(covariance)), np.diag(precision) ** -0.5
    is_uninformed = conditional_sd > 0.5 * prior_sd
    is_imprecise = marginal_sd > _IMPRECISE_FRACTION * np.clip(likelihood.magnitudes, 0.05 * prior_sd, prior_sd)
    is_confounded = is_imprecise & (marginal_sd > _INFLATION * conditional_sd) & ~is_uninformed
    linked = (np.abs(covariance / np.outer(marginal_sd, marginal_sd)) > 0.3) & np.outer(is_confounded, is_confounded)
    count, group_of = connected_components(linked)
    if points is not None:
        is_uninformed |= (points.std(axis=0) > _UNINFORMED_FRACTION * prior_sd) & (np.bincount(group_of)[group_of] == 1)
    groups = [names[group_of == group].tolist() for group in range(count)]
    return [group for group in groups if len(group) > 1], names[is_uninformed].tolist()
