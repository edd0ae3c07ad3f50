"""A twin file, loaded: its model forms, and how to read recordings for them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinrig.calibration.loaders import Reading, reading_from
from twinrig.calibration.model import Model, load_model
from twinrig.calibration.schema import TwinConfig
from twinrig.config.document import Document
from twinrig.models.servo import MOTION
from twinrig.util.errors import ConfigError, KeyPath

OWN_FORM = "given"


@dataclass(frozen=True)
class CalibrationConfig:
    document: Document
    keys: TwinConfig
    model: Model
    rivals: list[Model]
    reading: Reading
    limits: dict[str, dict[str, float]]  # on each signal's error


def load_specification(path: str | os.PathLike[str]) -> CalibrationConfig:
    document = Document.read(Path(path))
    if document.tree.get("kind") == "posterior":
        raise document.error((), "is a posterior, and a twin file is needed here.")
    keys = document.validate(TwinConfig)
    given, priors = _placed(keys.model, "model"), _placed(keys.priors, "priors")
    for name in given.keys() & priors.keys():
        raise document.error(("priors", name), "also has a value under `model`. Keep one.")
    model = load_model(document, OWN_FORM, given, priors, ("model",))
    rivals = []
    for name, rival in (keys.rivals or {}).items():
        if name in (OWN_FORM, "best"):
            raise document.error(("rivals", name), "has a name that --form already uses. Rename it.")
        inherits = rival.model.get("kind", model.kind) == model.kind
        own_keys, own_priors = (
            _placed(rival.model, "rivals", name, "model"),
            _placed(rival.priors, "rivals", name, "priors"),
        )
        kept_keys = {key: value for key, value in given.items() if inherits or key == "motion"}
        kept_priors = {key: value for key, value in priors.items() if inherits and key not in rival.model}
        if not kept_priors | own_priors:
            raise document.error(("rivals", name), "has nothing to fit. Give it `priors`.")
        rivals.append(load_model(document, name, kept_keys | own_keys, kept_priors | own_priors, ("rivals", name)))
    limits: dict[str, dict[str, float]] = {}
    for signal in MOTION:
        for statistic, limit in getattr(keys.tolerances, signal) or ():
            with document.locating("tolerances", signal, statistic):
                if limit:
                    if limit.value <= 0:
                        raise ConfigError(f"is {limit.text}; it must be more than 0.")
                    limits.setdefault(signal, {})[statistic] = limit.to(model.unit(signal))
    return CalibrationConfig(document, keys, model, rivals, reading_from(document, keys, model), limits)


def _placed(items: dict[str, Any], *path: str) -> dict[str, tuple[KeyPath, Any]]:
    return {name: ((*path, name), value) for name, value in items.items()}
