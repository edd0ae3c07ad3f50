"""A posterior file, as `twinrig calibrate` writes it.

The parts of a posterior file that predictions rest on. The tick reads its grids with no bounds checks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from twinrig.config.document import Document, dotted
from twinrig.config.yaml_tree import Scalar
from twinrig.sdk.component import Component, load_component
from twinrig.util.documents import read_stored, sha256_of
from twinrig.util.errors import FileError

_Signal = Literal["position", "velocity", "torque"]
_Pair = Annotated[list[float], Field(min_length=2, max_length=2)]
_Positive = Annotated[float, Field(gt=0)]

_EXCHANGE_ROUNDS = 3


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class _Prior(_Part):
    kind: Literal["uniform", "loguniform", "normal", "lognormal"]
    numbers: _Pair
    weights: list[float]


class _Model(_Part):
    kind: str
    motion: Literal["rotary", "linear"]
    code_hash: str
    hash_version: int = 1
    keys: dict[str, Any]
    parameters: dict[str, float | None]
    priors: Annotated[dict[str, _Prior], Field(min_length=1)]


class _Data(_Part):
    name: str
    sha256: str
    content_sha256: str
    marks: list[Annotated[int, Field(ge=0, lt=2**63)]]


class _Grid(_Part):
    low: _Pair
    high: _Pair
    mean: Annotated[list[list[float]], Field(min_length=2)]
    sd: list[list[float]]
    visited: list[list[int]]
    noise: float


class _Diagnostics(_Part):
    converged: bool


class _Tolerances(_Part):
    signals: dict[_Signal, Annotated[dict[Literal["rmse", "p99", "max"], float], Field(min_length=1)]]
    defaulted: list[_Signal]
    coverage: float
    autocorrelation: float
    extrapolation: float


class _Column(_Part):
    column: str
    unit: str | None
    scale: str | None


class _Reading(_Part):
    model_config = ConfigDict(extra="forbid")

    columns: dict[str, _Column]
    axis: str | None
    signals: list[_Signal] | None
    dbc: str | None
    rig: str | None


class _Shape(_Part):
    name: str
    source: Literal["simulated", "emulated", "imported", "hardware"]
    form: str
    model: _Model
    data: Annotated[list[_Data], Field(min_length=1)]
    draws: dict[str, Annotated[list[float], Field(min_length=2)]]
    diagnostics: _Diagnostics
    discrepancy: Annotated[dict[_Signal, _Grid], Field(min_length=1)]
    horizons_s: dict[_Signal, _Positive | None]
    reading: _Reading
    tolerances: _Tolerances


def find_damage(content: dict[str, Any]) -> str | None:
    try:
        shape = _Shape.model_validate(content)
    except ValidationError as failure:
        first = failure.errors()[0]
        return f"{'lacks' if first['type'] == 'missing' else 'has a wrong'} `{dotted(first['loc'])}`"
    model = shape.model
    for name in model.priors:
        if name not in shape.draws or name not in model.keys or model.parameters.get(name) is None:
            return f"lacks the draws or the best fit of {name}"
        if str(model.keys[name]).partition(" ")[0] != repr(model.parameters[name]):
            return f"has two different best fits of {name}"
    if len({len(draws) for draws in shape.draws.values()}) > 1:
        return "has more draws of one parameter than of another"
    if min(shape.draws.get("delay", [0.0])) < 0 or max(shape.draws.get("delay", [0.0])) > 10:
        return "has a wrong `draws.delay`"
    if not shape.discrepancy.keys() == shape.horizons_s.keys() == shape.tolerances.signals.keys():
        return "names different signals under `discrepancy`, `horizons_s` and `tolerances`"
    for signal, grid in shape.discrepancy.items():
        sides = {len(line) for table in (grid.mean, grid.sd, grid.visited) for line in (table, *table)}
        if len(sides) > 1 or any(low >= high for low, high in zip(grid.low, grid.high, strict=True)):
            return f"has a wrong `discrepancy.{signal}`"
    return None


@dataclass(frozen=True)
class Posterior:
    path: Path
    sha256: str
    content: dict[str, Any]

    @property
    def fitted(self) -> list[str]:
        return list(self.content["model"]["priors"])

    def draws(self, names: Sequence[str]) -> NDArray[np.float64]:
        """A row for each draw. Only whole rows keep what the data could not tell apart."""
        return np.array([self.content["draws"][name] for name in names], np.float64).T

    def representative(self, count: int) -> list[dict[str, float]]:
        """A few whole draws that scatter about the best fit as all of them do, in the narrow directions too."""
        draws, best = self.draws(self.fitted), [self.content["model"]["parameters"][name] for name in self.fitted]
        whitened = np.linalg.svd((draws - best) / (draws.std(axis=0) + 1e-300), full_matrices=False)[0]
        moments = len(draws) * np.einsum("ij,ik->ijk", whitened, whitened).reshape(len(draws), -1)
        wanted, chosen = count * moments.mean(axis=0), np.arange(count) % len(draws)
        for place in list(range(count)) * _EXCHANGE_ROUNDS:
            lacking = wanted - moments[np.delete(chosen, place)].sum(axis=0)
            chosen[place] = np.argmin(np.sum((moments - lacking) ** 2, axis=1))
        return [dict(zip(self.fitted, draw, strict=True)) for draw in draws[chosen].tolist()]

    def twin_keys(self) -> dict[str, Any]:
        """The best fit, as a rig file would give it."""
        kind = Scalar(self.content["model"]["kind"])
        kind.folder = self.path.absolute().parent
        return {"kind": kind, **self.content["model"]["keys"]}

    def twin(self, changes: Mapping[str, Any] | None = None) -> Component:
        return load_component(
            Document(self.path, {"model": self.twin_keys() | dict(changes or {})}), ("model",), "twin"
        )


def read_posterior(path: Path) -> Posterior:
    """Raises FileError."""
    content = read_stored(path, "posterior")
    if damage := find_damage(content):
        raise FileError(f"{path}: {damage}, so it has been edited or damaged. Make it again with twinrig calibrate.")
    return Posterior(path, sha256_of(path), content)


def posterior_notes(posterior: Mapping[str, Any]) -> list[str]:
    """What a reader must know before using its numbers."""
    notes = [
        f"Confounded: the data cannot tell {', '.join(group[:-1])} and {group[-1]} apart. The draws keep every mix "
        "that fits. `twinrig suggest` finds a manoeuvre that may."
        for group in posterior["confounded"]
    ]
    if posterior["uninformed"]:
        notes.append(f"The data says little of {', '.join(posterior['uninformed'])}, so that is mostly the prior.")
    if posterior["run_to_run"]["records"] == 1:
        notes.append(
            "One recording cannot show how the machine differs between runs; the intervals allow "
            f"{100 * posterior['run_to_run']['assumed_share']:g}% for it. Give more recordings, or set `run_to_run`."
        )
    for row in posterior["forms"]:
        if row["best"] and row["form"] != posterior["form"]:
            notes.append(f"The form {row['form']} predicts held-out data better. To use it, give --form {row['form']}.")
    return notes + list(posterior["warnings"])
