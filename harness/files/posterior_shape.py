"""The parts of a posterior file that predictions rest on. The tick reads its grids with no bounds checks."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from twinrig.files.document import dotted

_Signal = Literal["position", "velocity", "torque"]
_Pair = Annotated[list[float], Field(min_length=2, max_length=2)]
_Positive = Annotated[float, Field(gt=0)]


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
