"""The worlds that a study is about, as a function of standard normal variables."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
FARTHEST = 8.0  # standard deviations; 6e-16 lies beyond
_REFERENCE_DRAWS = 2**15


@dataclass(frozen=True)
class Variable:
    key: str  # as `--set` takes it
    unit: str
    distributions: tuple[Distribution, ...]  # one for each mode; none if the posterior gives it
    limits: tuple[float, float] = (-np.inf, np.inf)
    out_of_range: str = "violation"
    about: Mapping[str, str | None] = field(default_factory=dict)

    @property
    def is_discrete(self) -> bool:
        return bool(self.distributions) and all(one.kind in ("discrete", "fixed") for one in self.distributions)

    def is_outside(self, values: Floats) -> Flags:
        return (values < self.limits[0]) | (values > self.limits[1])


@dataclass(frozen=True)
class Joint:
    """Many draws from a posterior, in order along their longest axis, so that near deviates give like rows."""

    keys: tuple[str, ...]
    rows: Floats
    sha256: str
    stored: int  # how many draws its file has


@dataclass(frozen=True)
class ParameterSamples:
    values: Floats  # a row for each world, and a column for each variable
    is_allowed: Flags  # not excluded
    is_beyond: Flags  # out of range, by a rule that makes that a violation
    is_clipped: Flags

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: NDArray[np.generic] | slice) -> "ParameterSamples":
        return ParameterSamples(*(column[rows] for column in vars(self).values()))

    @property
    def spreads(self) -> Floats:
        """Each variable's deviation, to divide by: endless for one that is fixed."""
        deviations = self.values.std(axis=0)
        return np.where(deviations > 0, deviations, np.inf)

    @classmethod
    def of(cls, values: Floats) -> "ParameterSamples":
        """Taken as they are, with no rule applied."""
        return cls(values, np.ones(len(values), bool), np.zeros(len(values), bool), np.zeros(len(values), bool))


@dataclass(frozen=True)
class Envelope:
    variables: tuple[Variable, ...]
    mixing: Floats  # the Cholesky factor of the correlations
    mode_weights: tuple[float, ...] = (1.0,)
    exclusions: Sequence[tuple[Expression, list[int]]] = ()  # each with its variables' columns
    joint: Joint | None = None
    outside: Sequence[tuple[Expression, list[int]]] = ()  # conditions that put a world out of range

    @property
    def keys(self) -> list[str]:
        return [variable.key for variable in self.variables]

    @property
    def dimensions(self) -> int:
        """One for each variable that has a distribution, then one for the mode and one for the posterior's row."""
        return len(self.mixing) + (len(self.mode_weights) > 1) + any(not v.distributions for v in self.variables)

    def believed(self) -> "Envelope":
        """With the posterior in place of every variable that it knows."""
        known, own = self.joint.keys if self.joint else (), [v for v in self.variables if v.distributions]
        kept = [n for n, variable in enumerate(own) if variable.key not in known]
        variables = tuple(dataclasses.replace(v, distributions=()) if v.key in known else v for v in self.variables)
        mixing = np.linalg.cholesky((self.mixing @ self.mixing.T)[np.ix_(kept, kept)]).astype(np.float64)
        # A machine that lies outside the envelope is not covered by it, whatever the rule for drawn worlds is.
        variables = tuple(dataclasses.replace(v, out_of_range="violation") if v.key in known else v for v in variables)
        # Nor is one that the envelope excludes: only how a machine is used can be ruled out.
        outside = [one for one in self.exclusions if all(self.keys[column] in known for column in one[1])]
        exclusions = [one for one in self.exclusions if one not in outside]
        return dataclasses.replace(self, variables=variables, mixing=mixing, exclusions=exclusions, outside=outside)

    def without_ranges(self) -> "Envelope":
        variables = tuple(dataclasses.replace(variable, limits=(-np.inf, np.inf)) for variable in self.variables)
        return dataclasses.replace(self, variables=variables)

    def at(self, deviates: Floats) -> ParameterSamples:
        own = len(self.mixing)
        correlated = iter(np.clip(deviates[:, :own] @ self.mixing.T, -FARTHEST, FARTHEST).T)
        modes = choose(self.mode_weights, ndtr(deviates[:, min(own, self.dimensions - 1)]))
        columns = []
        for variable in self.variables:
            if variable.distributions:
                column = next(correlated)
                columns.append(np.choose(modes, [one.from_normal(column) for one in variable.distributions]))
            else:
                assert self.joint
                rows = choose(np.ones(len(self.joint.rows)), ndtr(deviates[:, -1]))
                columns.append(self.joint.rows[rows, self.joint.keys.index(variable.key)])
        return self.ruled(np.stack(columns, axis=1))

    def ruled(self, values: Floats) -> ParameterSamples:
        """Applies each variable's rule for leaving its range, and then the exclusions."""
        worlds = ParameterSamples.of(values.copy())
        for variable, column in zip(self.variables, worlds.values.T, strict=True):
            is_outside = variable.is_outside(column)
            if variable.out_of_range == "clip":
                worlds.is_clipped[is_outside] = True
                np.clip(column, *variable.limits, out=column)
            elif variable.out_of_range == "exclude":
                worlds.is_allowed[is_outside] = False
            else:
                worlds.is_beyond[is_outside] = True
        for expression, columns in self.exclusions:
            worlds.is_allowed[evaluate_table(expression.code, worlds.values[:, columns].T)[1]] = False
        for expression, columns in self.outside:
            worlds.is_beyond[evaluate_table(expression.code, worlds.values[:, columns].T)[1]] = True
        return worlds

    def draw(self, rng: np.random.Generator, count: int) -> tuple[Floats, ParameterSamples]:
        """That many worlds that are not excluded, with their deviates."""
        kept = np.empty((0, self.dimensions))
        while len(kept) < count:
            deviates = rng.standard_normal((round((count - len(kept)) / self.allowed_share) + 8, self.dimensions))
            kept = np.concatenate([kept, deviates[self.at(deviates).is_allowed]])
        return kept[:count], self.at(kept[:count])

    @cached_property
    def reference(self) -> ParameterSamples:
        """Evenly spread, for shares and quantiles."""
        return self.at(ndtri(qmc.Sobol(self.dimensions, seed=0).random(_REFERENCE_DRAWS) + 1e-12))

    @cached_property
    def allowed_share(self) -> float:
        return float(self.reference.is_allowed.mean())

    def quantiles(self, shares: Sequence[float]) -> Floats:
        """A row for each share, of values that can be simulated."""
        usable = self.reference.values[self.reference.is_allowed & ~self.reference.is_beyond]
        return np.asarray(np.quantile(usable, shares, axis=0, method="nearest"))

    @cached_property
    def nominal(self) -> Floats:
        return np.asarray(self.quantiles([0.5])[0])

    def hull(self, variable: Variable, deviations: float = FARTHEST) -> tuple[float, float]:
        """The least and the greatest value that is ever simulated."""
        ends = [value for one in variable.distributions for value in one.from_normal([-deviations, deviations])]
        ends += [value for one in variable.distributions if one.weights for value in one.numbers]
        if self.joint and variable.key in self.joint.keys:
            column = self.joint.rows[:, self.joint.keys.index(variable.key)]
            ends += [column.min(), column.max()]
        return float(max(min(ends), variable.limits[0])), float(min(max(ends), variable.limits[1]))
