"""A twin as a model to fit: its block, the known parameter values, and priors for the others."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.config.document import Document, suggest
from twinrig.config.fields import Unit
from twinrig.config.motion import unit_for
from twinrig.config.units import Quantity, parse_quantity
from twinrig.config.yaml_tree import Scalar
from twinrig.graph.emulation.twins import check_twin
from twinrig.record.analyses.posterior import FittedModel
from twinrig.schema.distribution import Distribution, DistributionConfig
from twinrig.sdk.component import BlockSpec, Component, component_keys, units_of
from twinrig.sdk.fingerprint import HASH_VERSION, identify_code
from twinrig.util.errors import ConfigError, KeyPath

Floats = NDArray[np.float64]
DELAY = "delay"


@dataclass(frozen=True)
class Model:
    """One model form.

    Optimisers and samplers work on points in the unit cube, whose coordinates are the quantiles of the priors.
    """

    form: str
    kind: str
    motion: str
    spec: BlockSpec
    keys: dict[str, Any]  # as a rig file would give them, without the fitted parameters
    numbers: dict[str, float]  # every parameter of the block in SI, and lastly the delay
    priors: dict[str, Distribution]
    units: dict[str, Unit]

    @property
    def names(self) -> list[str]:
        """The names of the fitted parameters."""
        return list(self.priors)

    def unit(self, name: str) -> str:
        """Return the SI unit of a parameter or signal, for this model's type of motion."""
        if name in self.units:
            return unit_for(self.units[name].unit, self.motion == "linear")
        return unit_for({**self.spec.reads, **self.spec.writes}.get(name, ""), self.motion == "linear")

    def values(self, points: Floats) -> Floats:
        """Map each point of the unit cube to the values of the fitted parameters."""
        return np.stack([prior.quantile(points[..., n]) for n, prior in enumerate(self.priors.values())], axis=-1)

    def parameters(self, values: Floats) -> Floats:
        """Expand each row of fitted values to all parameters, in the order of `numbers`."""
        rows = np.tile(list(self.numbers.values()), (len(values), 1))
        rows[:, [list(self.numbers).index(name) for name in self.priors]] = values
        return rows

    @property
    def missing_gains(self) -> list[str]:
        """The gains of the drive's own loop that have neither a value nor a prior."""
        gains = ("velocity_gain", "velocity_integrator_gain") if self.kind == "rigid" else ()
        return [gain for gain in gains if self.is_unspecified(gain)]

    def is_unspecified(self, name: str) -> bool:
        return name in self.numbers and self.keys.get(name) is None and name not in self.priors

    def with_known(self, values: Mapping[str, float]) -> "Model":
        """Return a copy in which the unspecified parameters take these values."""
        known = {name: float(value) for name, value in values.items() if self.is_unspecified(name)}
        keys = self.keys | {name: _as_key_text(value, self.units.get(name)) for name, value in known.items()}
        return dataclasses.replace(self, keys=keys, numbers=self.numbers | known)

    def with_priors(self, form: str, priors: Mapping[str, Distribution]) -> "Model":
        return dataclasses.replace(self, form=form, priors={**self.priors, **priors})

    def to_stored(self, best: Floats, folder: Path) -> FittedModel:
        """Describe the model at its best fit, for a posterior file in `folder`."""
        kind, fitted = self.kind, dict(zip(self.names, map(float, best), strict=True))
        if isinstance(kind, Scalar) and kind.path_text:
            kind = kind.replace(kind.path_text, os.path.relpath(kind.files[0], folder.absolute()), 1)
        return FittedModel.of(
            kind=str(kind),
            motion=self.motion,
            code_hash=identify_code(self.kind, self.spec).code_hash,
            hash_version=HASH_VERSION,
            keys=self.keys | {name: _as_key_text(value, self.units.get(name)) for name, value in fitted.items()},
            parameters=self.numbers | fitted,
            priors={name: dataclasses.asdict(prior) for name, prior in self.priors.items()},
        )


def _as_key_text(value: float, unit: Unit | None) -> str:
    return f"{value!r} {unit.unit if unit else ''}".rstrip()


def load_model(
    document: Document,
    form: str,
    given: Mapping[str, tuple[KeyPath, Any]],
    priors: Mapping[str, tuple[KeyPath, DistributionConfig]],
    model_path: KeyPath,
) -> Model:
    """Build one model form of a twin file.

    Each value and prior comes with its key path, for error messages. `model_path` is that of the model itself.
    """
    kind_path, kind = given.get("kind", (model_path, "rigid"))
    motion_path, motion = given.get("motion", (model_path, "rotary"))
    if motion not in ("rotary", "linear"):
        raise document.error(motion_path, f"is {motion}; it must be rotary or linear.")
    with document.locating(*kind_path[:-1]):
        keys_class = component_keys(kind, "twin")
    units = units_of(keys_class)

    def to_si(name: str, quantity: Quantity) -> float:
        return quantity.to(unit_for(units[name].unit, motion == "linear")) if name in units else quantity.value

    keys, resolved, paths = {}, {}, {}
    for name, (path, value) in given.items():
        if name not in ("kind", "motion", *priors):
            with document.locating(*path):
                is_number = name in units and value is not None
                keys[name] = _as_key_text(to_si(name, parse_quantity(value)), units[name]) if is_number else value
            paths[name] = path
    for name, (path, prior) in priors.items():
        with document.locating(*path):
            fittable = [key for key in keys_class.model_fields if key not in (*Component.model_fields, "horizon")]
            if name not in fittable:
                raise ConfigError(f"is not a parameter of the model. {suggest(name, fittable)}")
            resolved[name] = prior.resolved(partial(to_si, name))
            _check_prior(resolved[name], units.get(name))
        paths[name] = path
    medians = {name: _as_key_text(float(prior.quantile(0.5)), units.get(name)) for name, prior in resolved.items()}
    draft = Document(document.path, {"model": keys | medians}, {("model",): document.place_of(model_path)})
    draft.places |= {("model", name): document.place_of(path) for name, path in paths.items()}
    twin = draft.validate(keys_class, ("model",))
    with draft.locating("model"):
        model = build_model(form, kind, motion, twin, keys, resolved)
    for name in resolved.keys() - model.numbers.keys():
        raise document.error(paths[name], "is not a single number, so it cannot be fitted. Give it under `model`.")
    return model


def build_model(
    form: str, kind: str, motion: str, twin: Component, keys: dict[str, Any], priors: dict[str, Distribution]
) -> Model:
    """Build a model from a validated twin. Raises ConfigError if the twin cannot be fitted."""
    spec = twin.block_spec()
    check_twin(spec)
    if spec.block.memories:
        raise ConfigError(
            "uses lookup tables or foreign code, so it cannot be fitted. Write it with @twinrig.twin.", "kind"
        )
    numbers = {name: spec.parameters[name] for name in spec.block.parameters} | {DELAY: getattr(twin, DELAY, 0.0)}
    return Model(form, kind, motion, spec, keys, numbers, priors, units_of(type(twin)))


def _check_prior(prior: Distribution, unit: Unit | None) -> None:
    """Raise ConfigError unless the prior is continuous, and valid out to four standard deviations."""
    if prior.kind in ("discrete", "fixed"):
        raise ConfigError("must be a range. Give a known value under `model`, and alternative models under `rivals`.")
    if unit is None:
        return
    for value in prior.from_normal([-4.0, 4.0]):
        try:
            unit.read(_as_key_text(float(f"{value:.4g}"), unit))
        except ConfigError as problem:
            raise ConfigError(f"reaches a value that {problem} Narrow it, or use a lognormal.") from None
