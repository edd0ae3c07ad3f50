"""A twin as something to fit: its block, the numbers that are known, and priors for the rest."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.config.document import Document, suggest
from twinrig.config.fields import Unit
from twinrig.config.units import Quantity, dimension_of, parse_quantity
from twinrig.config.yaml_tree import Scalar
from twinrig.graph.emulation.twins import check_twin
from twinrig.schema.distribution import Distribution, DistributionConfig
from twinrig.sdk.component import BlockSpec, Component, component_keys, units_of
from twinrig.sdk.fingerprint import HASH_VERSION, identify_code
from twinrig.util.errors import ConfigError, KeyPath

Floats = NDArray[np.float64]
DELAY = "delay"
# A slide obeys the equations of a shaft. Only the units differ.
_LINEAR = {
    "rad": "m",
    "rad/s": "m/s",
    "N*m": "N",
    "kg*m^2": "kg",
    "N*m/rad": "N/m",
    "N*m*s/rad": "N*s/m",
}


def unit_for(motion: str, unit: str) -> str:
    if motion == "linear":
        return next(
            (linear for turning, linear in _LINEAR.items() if dimension_of(turning) == dimension_of(unit)), unit
        )
    return unit


@dataclass(frozen=True)
class Model:
    """Samplers and optimisers see the unit cube, whose coordinates are the priors' quantiles."""

    form: str
    kind: str
    motion: str
    design: BlockSpec
    keys: dict[str, Any]  # as a rig would give them, without those that are fitted
    numbers: dict[str, float]  # the block's parameters, and the delay
    priors: dict[str, Distribution]
    declared: dict[str, Unit]

    @property
    def names(self) -> list[str]:
        return list(self.priors)

    def unit(self, name: str) -> str:
        """Of a parameter or a signal, as the user sees it."""
        if name in self.declared:
            return unit_for(self.motion, self.declared[name].unit)
        return unit_for(self.motion, {**self.design.reads, **self.design.writes}.get(name, ""))

    def values(self, points: Floats) -> Floats:
        """The fitted parameters, in a row for each point of the cube."""
        return np.stack([prior.quantile(points[..., n]) for n, prior in enumerate(self.priors.values())], axis=-1)

    def parameters(self, values: Floats) -> Floats:
        """All of `numbers`, in a row for each row of fitted values."""
        rows = np.tile(list(self.numbers.values()), (len(values), 1))
        rows[:, [list(self.numbers).index(name) for name in self.priors]] = values
        return rows

    @property
    def guessed_gains(self) -> list[str]:
        """Those of the drive's own loop that the twin was neither given nor fitted for."""
        gains = ("velocity_gain", "velocity_integrator_gain") if self.kind == "rigid" else ()
        return [gain for gain in gains if self.leaves_open(gain)]

    def leaves_open(self, name: str) -> bool:
        return name in self.numbers and self.keys.get(name) is None and name not in self.priors

    def knowing(self, values: Mapping[str, float]) -> "Model":
        """With those of the values that it leaves open."""
        known = {name: float(value) for name, value in values.items() if self.leaves_open(name)}
        keys = self.keys | {name: _text(value, self.declared.get(name)) for name, value in known.items()}
        return dataclasses.replace(self, keys=keys, numbers=self.numbers | known)

    def with_priors(self, form: str, priors: Mapping[str, Distribution]) -> "Model":
        return dataclasses.replace(self, form=form, priors={**self.priors, **priors})

    def stored(self, best: Floats, folder: Path) -> dict[str, Any]:
        """For a posterior file in that folder."""
        kind, fitted = self.kind, dict(zip(self.names, map(float, best), strict=True))
        if isinstance(kind, Scalar) and kind.path_text:
            kind = kind.replace(kind.path_text, os.path.relpath(kind.files[0], folder.absolute()), 1)
        return {
            "kind": str(kind),
            "motion": self.motion,
            "code_hash": identify_code(self.kind, self.design).code_hash,
            "hash_version": HASH_VERSION,
            "keys": self.keys | {name: _text(value, self.declared.get(name)) for name, value in fitted.items()},
            "parameters": self.numbers | fitted,
            "priors": {name: dataclasses.asdict(prior) for name, prior in self.priors.items()},
        }


def _text(value: float, unit: Unit | None) -> str:
    return f"{value!r} {unit.unit if unit else ''}".rstrip()


def load_model(
    document: Document,
    form: str,
    given: Mapping[str, tuple[KeyPath, Any]],
    priors: Mapping[str, tuple[KeyPath, DistributionConfig]],
    place: KeyPath,
) -> Model:
    """Each key and prior comes with its place in the file; `place` is the model's own."""
    kind_place, kind = given.get("kind", (place, "rigid"))
    motion_place, motion = given.get("motion", (place, "rotary"))
    if motion not in ("rotary", "linear"):
        raise document.error(motion_place, f"is {motion}; it must be rotary or linear.")
    with document.locating(*kind_place[:-1]):
        keys_class = component_keys(kind, "twin")
    declared = units_of(keys_class)

    def to_si(name: str, quantity: Quantity) -> float:
        return quantity.to(unit_for(motion, declared[name].unit)) if name in declared else quantity.value

    keys, resolved, places = {}, {}, {}
    for name, (path, value) in given.items():
        if name not in ("kind", "motion", *priors):
            with document.locating(*path):
                is_number = name in declared and value is not None
                keys[name] = _text(to_si(name, parse_quantity(value)), declared[name]) if is_number else value
            places[name] = path
    for name, (path, prior) in priors.items():
        with document.locating(*path):
            fittable = [key for key in keys_class.model_fields if key not in (*Component.model_fields, "horizon")]
            if name not in fittable:
                raise ConfigError(f"is not a parameter of the model. {suggest(name, fittable)}")
            resolved[name] = prior.resolved(lambda quantity, name=name: to_si(name, quantity))  # type: ignore[misc]
            _check_prior(resolved[name], declared.get(name))
        places[name] = path
    middles = {name: _text(float(prior.quantile(0.5)), declared.get(name)) for name, prior in resolved.items()}
    draft = Document(document.path, {"model": keys | middles}, {("model",): document.place_of(place)})
    draft.places |= {("model", name): document.place_of(path) for name, path in places.items()}
    twin = draft.validate(keys_class, ("model",))
    with draft.locating("model"):
        model = model_of(form, kind, motion, twin, keys, resolved)
    for name in resolved.keys() - model.numbers.keys():
        raise document.error(places[name], "is not a single number, so it cannot be fitted. Give it under `model`.")
    return model


def model_of(
    form: str, kind: str, motion: str, twin: Component, keys: dict[str, Any], priors: dict[str, Distribution]
) -> Model:
    """Raises Problem."""
    design = twin.design()
    check_twin(design)
    if design.block.memories:
        raise ConfigError("has tables or foreign code, so it cannot be fitted. Write it with @twinrig.twin.", "kind")
    numbers = {name: design.parameters[name] for name in design.block.parameters} | {DELAY: getattr(twin, DELAY, 0.0)}
    return Model(form, kind, motion, design, keys, numbers, priors, units_of(type(twin)))


def _check_prior(prior: Distribution, unit: Unit | None) -> None:
    if prior.kind in ("discrete", "fixed"):
        raise ConfigError("must be a range. Give a known value under `model`, and other choices under `rivals`.")
    for value in prior.from_normal([-4.0, 4.0]) if unit else ():
        try:
            assert unit
            unit.read(_text(float(f"{value:.4g}"), unit))
        except ConfigError as problem:
            raise ConfigError(f"reaches a value that {problem} Narrow it, or use a lognormal.") from None
