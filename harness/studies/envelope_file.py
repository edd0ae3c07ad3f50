"""Construction of an envelope from a study's `envelope:` and `posterior:` keys."""

import math
import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from twinrig.config.document import Document, suggest
from twinrig.config.expressions import parse_condition
from twinrig.config.units import Quantity, dimension_of
from twinrig.schema.distribution import Distribution, DistributionConfig
from twinrig.schema.posterior import Posterior
from twinrig.sdk.component import units_of
from twinrig.studies.envelope import Condition, Envelope, Floats, PosteriorSamples, Variable
from twinrig.studies.posteriors import AppliedPosterior
from twinrig.studies.schema import EnvelopeConfig, VariableConfig
from twinrig.util.errors import ConfigError, KeyPath

_SMOOTHED_ROWS = 2**17


def build_envelope(document: Document, config: EnvelopeConfig, posteriors: Sequence[AppliedPosterior]) -> Envelope:
    """Build and check the envelope. Raises FileError."""
    _check_modes(document, config)
    variables = [_build_variable(document, config, key, given) for key, given in config.variables.items()]
    cholesky = _factor_correlations(document, config)
    samples, smoothed = [], dict[tuple[str, ...], Floats]()
    for one in posteriors:
        posterior, names = one.posterior, list(one.targets)
        if (shared := (posterior.sha256, *names)) not in smoothed:  # the members of a group share the rows
            smoothed[shared] = _resample_posterior(posterior, names)
        keys, stored_count = tuple(one.targets.values()), len(posterior.draws(names))
        samples.append(PosteriorSamples(keys, smoothed[shared], posterior.sha256, stored_count, one.axis))
        variables += _posterior_variables(document, config, posterior, one.targets)
    if not variables:
        raise document.error(("envelope",), "has no variables, so there is nothing to map. Add some, or a `posterior`.")
    exclusions = []
    for index, text in enumerate(config.exclusions):
        with document.locating("envelope", "exclusions", index):
            exclusions.append(_parse_exclusion(text, variables))
    weights = tuple(mode.probability for mode in config.modes) or (1.0,)
    envelope = Envelope(tuple(variables), cholesky, weights, exclusions, tuple(samples))
    if (share := np.mean(envelope.reference.is_usable)) < 0.01:
        problem = f"has exclusions and ranges that leave {share:.2%} of its samples."
        raise document.error(("envelope",), f"{problem} Narrow its variables instead.")
    return envelope


def _check_modes(document: Document, config: EnvelopeConfig) -> None:
    total = sum(mode.probability for mode in config.modes)
    if config.modes and not math.isclose(total, 1.0, abs_tol=1e-6):
        problem = f"have probabilities that add up to {total:.4g}."
        raise document.error(("envelope", "modes"), f"{problem} They must add up to 1.")
    for index, mode in enumerate(config.modes):
        for key in mode.variables.keys() - config.variables.keys():
            path = ("envelope", "modes", index, "variables", key)
            raise document.error(path, f"is not one of the envelope's variables. {suggest(key, config.variables)}")


def _build_variable(document: Document, config: EnvelopeConfig, key: str, given: VariableConfig) -> Variable:
    path, unit = ("envelope", "variables", key), str(given.example.dimension)

    def resolve(distribution: DistributionConfig, at: KeyPath) -> Distribution:
        with document.locating(*at):
            return distribution.resolved(partial(Quantity.to, unit=unit))

    default = resolve(given, path)
    by_mode = [
        resolve(mode.variables[key], ("envelope", "modes", n, "variables", key)) if key in mode.variables else default
        for n, mode in enumerate(config.modes)
    ]
    with document.locating(*path, "range"):
        low, high = (end.to(unit) for end in given.range) if given.range else (-math.inf, math.inf)
        if low >= high:
            raise ConfigError("must be [LOW, HIGH], with LOW below HIGH.")
    return Variable(
        key,
        unit,
        tuple(by_mode or [default]),
        limits=(low, high),
        out_of_range=given.out_of_range or "violation",
        source=given.source,
        uncertainty=given.uncertainty,
        family=given.family,
        observed=given.observed.isoformat() if given.observed else None,
    )


def _factor_correlations(document: Document, config: EnvelopeConfig) -> Floats:
    """Return the Cholesky factor of the correlation matrix."""
    names, matrix, seen = list(config.variables), np.eye(len(config.variables)), set()
    for index, (*pair, correlation) in enumerate(config.correlations):
        with document.locating("envelope", "correlations", index):
            for name in set(pair) - set(names):
                raise ConfigError(f"names {name}, which is not one of the envelope's variables. {suggest(name, names)}")
            if len(set(pair)) < 2 or frozenset(pair) in seen:
                raise ConfigError("must name two different variables, and each pair may be listed only once.")
        seen.add(frozenset(pair))
        first, second = (names.index(str(name)) for name in pair)
        matrix[first, second] = matrix[second, first] = correlation
    try:
        return np.linalg.cholesky(matrix).astype(np.float64)
    except np.linalg.LinAlgError:
        problem = "do not form a positive definite matrix. Reduce the strongest correlation."
        raise document.error(("envelope", "correlations"), problem) from None


def _parse_exclusion(text: str, variables: list[Variable]) -> Condition:
    def without_brackets(source: str) -> str:
        """Rewrite a key such as `faults[0].delay`, which is not a valid name in an expression."""
        return re.sub(r"\[([^\]]+)\]", lambda match: "." + re.sub(r"\W", "_", match[1]), source)

    names = [without_brackets(variable.key) for variable in variables]
    units = {name: variable.unit for name, variable in zip(names, variables, strict=True)}
    expression = parse_condition(without_brackets(text), units)
    return expression, [names.index(name) for name in expression.signals]


def _posterior_variables(
    document: Document, config: EnvelopeConfig, posterior: Posterior, targets: dict[str, str]
) -> list[Variable]:
    """Return the variables that only the posterior provides, and check the units of those that both have."""
    stored, variables = posterior.document, []
    source = f"posterior of {stored.name} ({stored.source})"
    observed = max(recording.date for recording in stored.recordings)[:10]
    for name, key in targets.items():
        unit = stored.parameters[name].unit or getattr(units_of(type(posterior.twin())).get(name), "unit", "")
        if key not in config.variables:
            variables.append(Variable(key, unit, (), source=source, uncertainty="the posterior's", observed=observed))
        elif config.variables[key].example.dimension != dimension_of(unit):
            problem = f"has a different unit from the posterior's {name}, which has {unit or 'no unit'}."
            raise document.error(("envelope", "variables", key), f"{problem} Assign {name} to another key.")
    return variables


def _resample_posterior(posterior: Posterior, names: list[str]) -> Floats:
    """Smooth the posterior's samples, reflect them into the priors' support, and sort them."""
    stored, priors = posterior.draws(names), posterior.document.model.priors
    rows = _smooth(stored)
    for name, column, original in zip(names, rows.T, stored.T, strict=True):
        if (prior := priors.get(name)) and prior.kind in ("uniform", "loguniform"):
            low, high = min(prior.numbers[0], original.min()), max(prior.numbers[1], original.max())
        else:  # a parameter that was never negative stays non-negative
            low, high = 0.0 if original.min() >= 0 else -np.inf, np.inf
        column[:] = np.where(column < low, 2 * low - column, np.where(column > high, 2 * high - column, column))
        np.clip(column, low, high, out=column)
    standard = (rows - rows.mean(axis=0)) / (rows.std(axis=0) + 1e-300)
    principal = np.linalg.eigh(standard.T @ standard)[1][:, -1]
    order = np.argsort(standard @ principal * np.sign(principal[np.argmax(np.abs(principal))]), kind="stable")
    return rows[order]


def _smooth(samples: Floats) -> Floats:
    """Sample from a Gaussian kernel density estimate, with the bandwidth of Scott's rule.

    Without this, 1,000 samples would cut the tail off where a probability of 1/1,000 remains. The kernels have the
    posterior's correlations, and widen it by a few percent.
    """
    count, dimensions = samples.shape
    scales = samples.std(axis=0)
    standard = (samples - samples.mean(axis=0)) / (scales + 1e-300)
    variances, axes = np.linalg.eigh(standard.T @ standard / count)
    root = axes * np.sqrt(np.maximum(variances, 0)) @ axes.T
    noise = np.random.default_rng(0).standard_normal((max(_SMOOTHED_ROWS, count), dimensions)) @ root * scales
    return np.asarray(samples[np.arange(len(noise)) % count] + count ** (-1 / (dimensions + 4)) * noise)
