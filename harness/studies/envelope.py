"""The envelope: the joint distribution of a study's variables.

A sample has one value for each variable. It is a function of independent standard normal variables, called deviates,
so that importance sampling can work in standard normal space whatever the distributions are.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri
from scipy.stats import qmc

from twinrig.config.expressions import Expression
from twinrig.loop.evaluator import evaluate_table
from twinrig.schema.distribution import Distribution, choose

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Condition = tuple[Expression, list[int]]  # with the columns of the variables that it reads
_MAX_SIGMAS = 8.0  # deviates are clipped here; a probability of 6e-16 lies beyond
_REFERENCE_SAMPLES = 2**15


@dataclass(frozen=True)
class Variable:
    """One uncertain key of the scenario or the rig."""

    key: str  # as `--set` takes it
    unit: str
    distributions: tuple[Distribution, ...]  # one for each mode; empty if the posterior provides the values
    limits: tuple[float, float] = (-np.inf, np.inf)
    out_of_range: str = "violation"
    source: str | None = None
    uncertainty: str | None = None
    family: str | None = None
    observed: str | None = None  # an ISO date

    @property
    def is_discrete(self) -> bool:
        return bool(self.distributions) and all(one.kind in ("discrete", "fixed") for one in self.distributions)

    def is_outside(self, values: Floats) -> Flags:
        return (values < self.limits[0]) | (values > self.limits[1])


@dataclass(frozen=True)
class PosteriorSamples:
    """Joint samples of a posterior, sorted along its first principal axis so that close deviates give similar rows."""

    keys: tuple[str, ...]
    rows: Floats
    sha256: str
    stored_count: int  # the samples in the posterior's file, before smoothing
    axis: str | None = None  # whose twin it sets, unless its keys were assigned one by one


@dataclass(frozen=True)
class ParameterSamples:
    """Samples of an envelope, with the result of its range rules and exclusions."""

    values: Floats  # a row for each sample, and a column for each variable
    is_allowed: Flags  # not excluded
    is_out_of_range: Flags  # under a rule that makes this a violation
    is_clipped: Flags

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: NDArray[np.generic] | slice) -> "ParameterSamples":
        return ParameterSamples(*(column[rows] for column in vars(self).values()))

    @property
    def is_usable(self) -> Flags:
        """Whether each sample is neither excluded nor out of range."""
        return self.is_allowed & ~self.is_out_of_range

    @property
    def scales(self) -> Floats:
        """Each variable's standard deviation, for normalising. It is infinite for a constant variable."""
        deviations = self.values.std(axis=0)
        return np.where(deviations > 0, deviations, np.inf)

    @classmethod
    def of(cls, values: Floats) -> "ParameterSamples":
        """Wrap values without applying any range rule or exclusion."""
        return cls(values, np.ones(len(values), bool), np.zeros(len(values), bool), np.zeros(len(values), bool))


@dataclass(frozen=True)
class Envelope:
    variables: tuple[Variable, ...]
    cholesky: Floats  # the Cholesky factor of the correlation matrix
    mode_weights: tuple[float, ...] = (1.0,)
    exclusions: Sequence[Condition] = ()
    posteriors: tuple[PosteriorSamples, ...] = ()  # independent of each other
    out_of_range_conditions: Sequence[Condition] = ()

    @property
    def keys(self) -> list[str]:
        return [variable.key for variable in self.variables]

    @cached_property
    def _drawn_posteriors(self) -> list[PosteriorSamples]:
        """The posteriors that provide the values of some variable."""
        undistributed = {variable.key for variable in self.variables if not variable.distributions}
        return [posterior for posterior in self.posteriors if undistributed.intersection(posterior.keys)]

    @property
    def dimensions(self) -> int:
        """The number of deviates: one for each variable with a distribution, the mode, and each posterior's row."""
        return len(self.cholesky) + (len(self.mode_weights) > 1) + len(self._drawn_posteriors)

    def with_posterior(self) -> "Envelope":
        """Return the envelope in which the posteriors replace the distribution of every variable that they have."""
        calibrated = {key for posterior in self.posteriors for key in posterior.keys}
        distributed = [variable for variable in self.variables if variable.distributions]
        kept = [n for n, variable in enumerate(distributed) if variable.key not in calibrated]
        cholesky = np.linalg.cholesky((self.cholesky @ self.cholesky.T)[np.ix_(kept, kept)]).astype(np.float64)
        # Equipment outside the envelope's range is not covered, whatever the rule for ordinary samples is.
        variables = tuple(
            dataclasses.replace(v, distributions=(), out_of_range="violation") if v.key in calibrated else v
            for v in self.variables
        )
        # Nor is equipment that the envelope excludes: an exclusion can only rule out a way of using it.
        outside = [rule for rule in self.exclusions if all(self.keys[column] in calibrated for column in rule[1])]
        exclusions = [rule for rule in self.exclusions if rule not in outside]
        return dataclasses.replace(
            self, variables=variables, cholesky=cholesky, exclusions=exclusions, out_of_range_conditions=outside
        )

    def without_ranges(self) -> "Envelope":
        variables = tuple(dataclasses.replace(variable, limits=(-np.inf, np.inf)) for variable in self.variables)
        return dataclasses.replace(self, variables=variables)

    def transform(self, deviates: Floats) -> ParameterSamples:
        """Map each row of standard normal deviates to a sample."""
        distributed = len(self.cholesky)
        correlated = iter(np.clip(deviates[:, :distributed] @ self.cholesky.T, -_MAX_SIGMAS, _MAX_SIGMAS).T)
        modes = choose(self.mode_weights, ndtr(deviates[:, min(distributed, self.dimensions - 1)]))
        columns, calibrated = [], dict[str, Floats]()
        for place, posterior in enumerate(self._drawn_posteriors, -len(self._drawn_posteriors)):
            rows = posterior.rows[choose(np.ones(len(posterior.rows)), ndtr(deviates[:, place]))]
            calibrated |= zip(posterior.keys, rows.T, strict=True)
        for variable in self.variables:
            if variable.distributions:
                column = next(correlated)
                columns.append(np.choose(modes, [one.from_normal(column) for one in variable.distributions]))
            else:
                columns.append(calibrated[variable.key])
        return self.apply_rules(np.stack(columns, axis=1))

    def apply_rules(self, values: Floats) -> ParameterSamples:
        """Apply each variable's out-of-range rule, and then the exclusions."""
        samples = ParameterSamples.of(values.copy())
        for variable, column in zip(self.variables, samples.values.T, strict=True):
            is_outside = variable.is_outside(column)
            if variable.out_of_range == "clip":
                samples.is_clipped[is_outside] = True
                np.clip(column, *variable.limits, out=column)
            elif variable.out_of_range == "exclude":
                samples.is_allowed[is_outside] = False
            else:
                samples.is_out_of_range[is_outside] = True
        for expression, columns in self.exclusions:
            samples.is_allowed[evaluate_table(expression.code, samples.values[:, columns].T)[1]] = False
        for expression, columns in self.out_of_range_conditions:
            samples.is_out_of_range[evaluate_table(expression.code, samples.values[:, columns].T)[1]] = True
        return samples

    def draw(self, rng: np.random.Generator, count: int) -> tuple[Floats, ParameterSamples]:
        """Draw `count` samples that are not excluded. Return their deviates and the samples."""
        kept = np.empty((0, self.dimensions))
        while len(kept) < count:
            deviates = rng.standard_normal((round((count - len(kept)) / self.allowed_share) + 8, self.dimensions))
            kept = np.concatenate([kept, deviates[self.transform(deviates).is_allowed]])
        return kept[:count], self.transform(kept[:count])

    @cached_property
    def reference(self) -> ParameterSamples:
        """A fixed Sobol sample, from which shares and quantiles are computed."""
        return self.transform(ndtri(qmc.Sobol(self.dimensions, seed=0).random(_REFERENCE_SAMPLES) + 1e-12))

    @cached_property
    def allowed_share(self) -> float:
        return float(self.reference.is_allowed.mean())

    def quantiles(self, levels: Sequence[float]) -> Floats:
        """Return a row of quantiles for each level, over the samples that can be simulated."""
        usable = self.reference.values[self.reference.is_usable]
        return np.asarray(np.quantile(usable, levels, axis=0, method="nearest"))

    @cached_property
    def nominal(self) -> Floats:
        """Each variable's median."""
        return np.asarray(self.quantiles([0.5])[0])

    def bounds(self, variable: Variable, sigmas: float = _MAX_SIGMAS) -> tuple[float, float]:
        """Return the lowest and the highest value that is simulated for deviates of up to `sigmas`."""
        ends = [value for one in variable.distributions for value in one.from_normal([-sigmas, sigmas])]
        ends += [value for one in variable.distributions if one.weights for value in one.numbers]
        for posterior in (one for one in self.posteriors if variable.key in one.keys):
            column = posterior.rows[:, posterior.keys.index(variable.key)]
            ends += [column.min(), column.max()]
        return float(max(min(ends), variable.limits[0])), float(min(max(ends), variable.limits[1]))
