"""Builds an envelope from a study's keys.

A posterior as part of an envelope.
"""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from twinrig.config.document import Document, suggest
from twinrig.config.expressions import Expression, parse_condition
from twinrig.config.units import Quantity, dimension_of
from twinrig.schema.distribution import Distribution, DistributionConfig
from twinrig.schema.posterior import Posterior
from twinrig.sdk.component import units_of
from twinrig.studies.envelope import Envelope, Floats, Joint, Variable
from twinrig.studies.schema import EnvelopeConfig, VariableConfig
from twinrig.util.errors import ConfigError, KeyPath

_ROWS = 2**17


def joint_of(posterior: Posterior, targets: dict[str, str]) -> Joint:
    """`targets` has, for each of its parameters, the key that it goes to."""
    draws, priors = posterior.draws(list(targets)), posterior.content["model"]["priors"]
    rows = _smoothed(draws)
    for name, column, own in zip(targets, rows.T, draws.T, strict=True):
        low, high = _support(priors.get(name), own)
        column[:] = np.where(column < low, 2 * low - column, np.where(column > high, 2 * high - column, column))
        np.clip(column, low, high, out=column)
    standard = (rows - rows.mean(axis=0)) / (rows.std(axis=0) + 1e-300)
    longest = np.linalg.eigh(standard.T @ standard)[1][:, -1]
    order = np.argsort(standard @ longest * np.sign(longest[np.argmax(np.abs(longest))]), kind="stable")
    return Joint(tuple(targets.values()), rows[order], posterior.sha256, len(draws))


def _smoothed(draws: Floats) -> Floats:
    """A thousand draws end where a thousandth of the mass still lies, so each becomes a small bell (Scott's rule).

    The bells have the posterior's own correlations, and widen it by a few percent.
    """
    count, dimensions = draws.shape
    scales = draws.std(axis=0)
    standard = (draws - draws.mean(axis=0)) / (scales + 1e-300)
    variances, axes = np.linalg.eigh(standard.T @ standard / count)
    root = axes * np.sqrt(np.maximum(variances, 0)) @ axes.T
    noise = np.random.default_rng(0).standard_normal((max(_ROWS, count), dimensions)) @ root * scales
    return np.asarray(draws[np.arange(len(noise)) % count] + count ** (-1 / (dimensions + 4)) * noise)


def _support(prior: Mapping[str, Any] | None, draws: Floats) -> tuple[float, float]:
    """The prior's; or else a parameter that is never negative stays so."""
    if prior and prior["kind"] in ("uniform", "loguniform"):
        return min(prior["numbers"][0], draws.min()), max(prior["numbers"][1], draws.max())
    return 0.0 if draws.min() >= 0 else -np.inf, np.inf


def build_envelope(
    document: Document, keys: EnvelopeConfig, posterior: Posterior | None, targets: dict[str, str]
) -> Envelope:
    """`targets` has, for each of the posterior's parameters, the key that it goes to."""
    if keys.modes and not math.isclose(total := sum(mode.probability for mode in keys.modes), 1.0, abs_tol=1e-6):
        raise document.error(("envelope", "modes"), f"have probabilities that add up to {total:.4g}. Make that 1.")
    for index, mode in enumerate(keys.modes):
        for key in mode.variables.keys() - keys.variables.keys():
            place = ("envelope", "modes", index, "variables", key)
            raise document.error(place, f"is not one of the envelope's variables. {suggest(key, keys.variables)}")
    variables = [_variable(document, keys, key, given) for key, given in keys.variables.items()]
    mixing = _mixing(document, keys)
    joint = joint_of(posterior, targets) if posterior else None
    for name, key in targets.items() if posterior else ():
        assert posterior
        content = posterior.content
        unit = content["parameters"][name]["unit"] or getattr(units_of(type(posterior.twin())).get(name), "unit", "")
        about = {"source": f"posterior of {content['name']} ({content['source']})", "uncertainty": "the posterior's"}
        about["observed"] = max(data["date"] for data in content["data"])[:10]
        if key in keys.variables and keys.variables[key].example.dimension != dimension_of(unit):
            words = f"is in another unit than the posterior's {name}, which is in {unit or 'no unit'}."
            raise document.error(("envelope", "variables", key), f"{words} Send that to another key.")
        variables += [] if key in keys.variables else [Variable(key, unit, (), about=about)]
    if not variables:
        raise document.error(("envelope",), "has no variables, so there is nothing to map. Add some, or a `posterior`.")
    exclusions = []
    for index, text in enumerate(keys.exclusions):
        with document.locating("envelope", "exclusions", index):
            exclusions.append(_exclusion(text, variables))
    weights = tuple(mode.probability for mode in keys.modes) or (1.0,)
    envelope = Envelope(tuple(variables), mixing, weights, exclusions, joint)
    with document.locating("envelope"):
        check_usable(envelope)
    return envelope


def check_usable(envelope: Envelope) -> None:
    if (share := np.mean(envelope.reference.is_allowed & ~envelope.reference.is_beyond)) < 0.01:
        raise ConfigError(
            f"has exclusions and ranges that leave {share:.2%} of its worlds. Narrow its variables instead."
        )


def _variable(document: Document, keys: EnvelopeConfig, key: str, given: VariableConfig) -> Variable:
    place, unit = ("envelope", "variables", key), str(given.example.dimension)

    def resolved(distribution: DistributionConfig, path: KeyPath) -> Distribution:
        with document.locating(*path):
            return distribution.resolved(partial(Quantity.to, unit=unit))

    own = resolved(given, place)
    distributions = [
        resolved(mode.variables[key], ("envelope", "modes", n, "variables", key)) if key in mode.variables else own
        for n, mode in enumerate(keys.modes)
    ]
    with document.locating(*place, "range"):
        low, high = (end.to(unit) for end in given.range) if given.range else (-math.inf, math.inf)
        if low >= high:
            raise ConfigError("must be [LOW, HIGH], with LOW below HIGH.")
    about = {"source": given.source, "uncertainty": given.uncertainty, "family": given.family}
    about["observed"] = given.observed.isoformat() if given.observed else None
    return Variable(key, unit, tuple(distributions or [own]), (low, high), given.out_of_range or "violation", about)


def _mixing(document: Document, keys: EnvelopeConfig) -> Floats:
    names, matrix, seen = list(keys.variables), np.eye(len(keys.variables)), set()
    for index, (*pair, correlation) in enumerate(keys.correlations):
        with document.locating("envelope", "correlations", index):
            for name in set(pair) - set(names):
                raise ConfigError(f"names {name}, which is not one of the envelope's variables. {suggest(name, names)}")
            if len(set(pair)) < 2 or frozenset(pair) in seen:
                raise ConfigError("must name two variables that no other line names together.")
        seen.add(frozenset(pair))
        first, second = (names.index(str(name)) for name in pair)
        matrix[first, second] = matrix[second, first] = correlation
    try:
        return np.linalg.cholesky(matrix).astype(np.float64)
    except np.linalg.LinAlgError:
        raise document.error(("envelope", "correlations"), "cannot all hold at once. Weaken the strongest.") from None


def _exclusion(text: str, variables: list[Variable]) -> tuple[Expression, list[int]]:
    """A key such as faults[0].delay is no name in an expression, so its brackets are spelt otherwise."""

    def spelt(words: str) -> str:
        return re.sub(r"\[([^\]]+)\]", lambda found: "." + re.sub(r"\W", "_", found[1]), words)

    names = [spelt(variable.key) for variable in variables]
    expression = parse_condition(spelt(text), {name: v.unit for name, v in zip(names, variables, strict=True)})
    return expression, [names.index(name) for name in expression.signals]
