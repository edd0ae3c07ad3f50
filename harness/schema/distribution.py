"""The probability distribution of one quantity, as a prior or as a variable of an envelope."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, model_validator

from twinrig.config.fields import AnyQuantity, Config, Unit
from twinrig.config.units import Quantity
from twinrig.util.errors import ConfigError

_REQUIRED_KEYS = {
    "uniform": ("low", "high"),
    "loguniform": ("low", "high"),
    "normal": ("mean", "sd"),
    "lognormal": ("median", "sigma"),
    "discrete": ("values",),
    "fixed": ("value",),
}
_MIN_PROBABILITY = 1e-16


@dataclass(frozen=True)
class Distribution:
    kind: str
    numbers: tuple[float, ...]  # its parameters in SI, in the order of _REQUIRED_KEYS
    weights: tuple[float, ...] = ()

    def from_normal(self, deviates: ArrayLike) -> NDArray[np.float64]:
        """Map standard normal deviates to the values at the same quantiles."""
        from scipy.special import ndtr

        deviates = np.asarray(deviates, np.float64)
        if self.kind == "normal":
            return np.asarray(self.numbers[0] + self.numbers[1] * deviates)
        if self.kind == "lognormal":
            return np.asarray(self.numbers[0] * np.exp(self.numbers[1] * deviates))
        return self.quantile(ndtr(deviates))

    def quantile(self, probabilities: ArrayLike) -> NDArray[np.float64]:
        """Evaluate the inverse of the cumulative distribution function."""
        from scipy.special import ndtri

        probabilities, (first, *_, last) = np.asarray(probabilities, np.float64), (*self.numbers, self.numbers[-1])
        if self.kind == "uniform":
            return np.asarray(first + (last - first) * probabilities)
        if self.kind == "loguniform":
            return np.asarray(first * np.exp(math.log(last / first) * probabilities))
        if self.kind in ("normal", "lognormal"):
            return self.from_normal(ndtri(np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)))
        return np.array(self.numbers)[choose(self.weights, probabilities)]


def choose(weights: ArrayLike, probabilities: ArrayLike) -> NDArray[np.intp]:
    """Map each cumulative probability to the index of a weighted choice."""
    edges = np.cumsum(weights, dtype=np.float64)
    return np.asarray(np.searchsorted(edges[:-1] / edges[-1], probabilities, "right"))


class DistributionConfig(Config):
    """A probability distribution. [LOW, HIGH] is short for a uniform one."""

    distribution: Literal["uniform", "loguniform", "normal", "lognormal", "discrete", "fixed"] = Field(
        description="The type of distribution, which decides the other keys that it needs."
    )
    low: AnyQuantity | None = Field(default=None, description="With `uniform` or `loguniform`: the lower bound.")
    high: AnyQuantity | None = Field(default=None, description="With `uniform` or `loguniform`: the upper bound.")
    mean: AnyQuantity | None = Field(default=None, description="With `normal`: the mean.")
    sd: AnyQuantity | None = Field(default=None, description="With `normal`: the standard deviation.")
    median: AnyQuantity | None = Field(default=None, description="With `lognormal`: the median.")
    sigma: Annotated[float, Unit("", above=0, at_most=10)] | None = Field(
        default=None, description="With `lognormal`: the standard deviation of the natural logarithm."
    )
    values: list[AnyQuantity] | None = Field(default=None, description="With `discrete`: the possible values.")
    weights: list[Annotated[float, Unit("", above=0)]] | None = Field(
        default=None, description="With `discrete`: the relative probability of each value; by default, all are equal."
    )
    value: AnyQuantity | None = Field(default=None, description="With `fixed`: the value.")

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, given: Any) -> Any:
        if isinstance(given, list) and len(given) == 2:
            return {"distribution": "uniform", "low": given[0], "high": given[1]}
        if not isinstance(given, dict):
            raise ConfigError("must be [LOW, HIGH], or keys such as {distribution: normal, mean: ..., sd: ...}.")
        return given

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        required = _REQUIRED_KEYS[self.distribution]
        allowed = (*required, "distribution", *(["weights"] if self.distribution == "discrete" else []))
        for key in DistributionConfig.model_fields:
            if key not in allowed and getattr(self, key) is not None:
                raise ConfigError(
                    f"cannot be used with {self.distribution}, which takes {' and '.join(required)}.", key
                )
        for key in required:
            if getattr(self, key) in (None, []):
                raise ConfigError(f"is missing, and {self.distribution} needs it. Add it.", key)
        if self.low and self.high and self.low.dimension == self.high.dimension and self.low.value >= self.high.value:
            raise ConfigError(f"runs from {self.low.text} to {self.high.text}. The first must be the lower.")
        for key in ("sd", "median", *(["low"] if self.distribution == "loguniform" else [])):
            if (quantity := getattr(self, key)) and quantity.value <= 0:
                raise ConfigError(f"is {quantity.text}; it must be more than 0.", key)
        if self.weights and len(self.weights) != len(self.values or ()):
            raise ConfigError("must have one number for each of `values`.", "weights")
        return self

    @property
    def example(self) -> Quantity:
        """One of the given quantities, from which to take the dimension."""
        return next(q for q in (self.low, self.mean, self.median, self.value, *(self.values or ())) if q)

    def resolved(self, to_si: Callable[[Quantity], float]) -> Distribution:
        """Convert to a `Distribution` in SI."""
        if self.distribution in ("discrete", "fixed"):
            values = self.values or [self.example]
            return Distribution(
                self.distribution, tuple(map(to_si, values)), tuple(self.weights or [1.0] * len(values))
            )
        given = (getattr(self, key) for key in _REQUIRED_KEYS[self.distribution])
        return Distribution(self.distribution, tuple(to_si(q) if isinstance(q, Quantity) else q for q in given))
