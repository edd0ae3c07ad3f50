"""The key `layout`: the observation and the action as a trainer recorded them, with the signals that feed them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from twinrig.config.document import suggest
from twinrig.config.fields import Config, ExistingFile
from twinrig.config.units import Quantity, parse_quantity
from twinrig.config.vectors import Vectors
from twinrig.models.onnx.layout import Layout
from twinrig.models.onnx.terms import Action, Quantities, Term, lay_out, size_of
from twinrig.util.errors import ConfigError, KeyPath

Range = tuple[float, float]
UNBOUNDED: Range = (-math.inf, math.inf)
GRAVITY = "projected_gravity"


@dataclass(frozen=True)
class _Supplied:
    """A well-known term whose three values only the user can name."""

    example: str
    unit: str = ""


_COMMAND = _Supplied("[inputs.forward, 0 m/s, 0 rad/s]")
_SUPPLIED = {
    "base_lin_vel": _Supplied("plant.seen.VELOCIMETER", "m/s"),
    "base_ang_vel": _Supplied("plant.seen.GYRO", "rad/s"),
    GRAVITY: _Supplied("plant.seen.QUATERNION"),
    "velocity_commands": _COMMAND,
}


@dataclass(frozen=True)
class TrainedTerm:
    """One term of the observation. Each list has one item for all its values, or one for each."""

    name: str
    source: Term | None  # None if the user must give it
    scale: Sequence[float] = (1.0,)
    clip: Range = UNBOUNDED
    history: int = 1
    scale_first: bool = False
    ranges: Sequence[Range] = (UNBOUNDED,)  # of the source, before any scale or clip

    def bounds(self) -> list[Range]:
        """Return the range of each value as the network gets it."""

        def result(value: float, scale: float) -> float:
            before, after = (scale, 1.0) if self.scale_first else (1.0, scale)
            return min(max(value * before, self.clip[0]), self.clip[1]) * after

        count, bounds = max(len(self.scale), len(self.ranges)), []
        for index in range(count):
            scale = self.scale[index % len(self.scale)] or 1.0  # infinity times 0 would be NaN
            low, high = sorted(result(end, scale) for end in self.ranges[index % len(self.ranges)])
            bounds.append((low, high) if self.scale[index % len(self.scale)] else UNBOUNDED)
        return bounds


@dataclass(frozen=True)
class Training:
    """What a trainer recorded. The lists of joints are in the network's order."""

    origin: str  # for messages
    terms: Sequence[TrainedTerm]
    axes: Sequence[str]
    offset: Sequence[float]
    scale: Sequence[float]
    kp: Sequence[float]
    kd: Sequence[float]
    clip: Sequence[Range] = ()  # of the command
    history: int = 1  # of the whole observation


def _read_terms(given: Any) -> Any:
    def read(name: str, term: Any) -> Any:
        if isinstance(term, list):
            return {"values": term}
        return {GRAVITY: term} if name == GRAVITY and isinstance(term, str) else term

    return {name: read(name, term) for name, term in given.items()} if isinstance(given, dict) else given


class TrainedLayout(Config):
    """The layout that the trainer recorded, in mjlab's ONNX metadata or in Unitree's deploy.yaml."""

    file: ExistingFile | None = Field(
        default=None, description="Unitree's `deploy.yaml`. Without it, the model's own metadata is read."
    )
    group: str | None = Field(
        default=None,
        description="The joints, in the order of the SDK's motors for `file`, and else in the metadata's order.",
    )
    terms: Annotated[
        dict[str, Term], BeforeValidator(_read_terms, json_schema_input_type=dict[str, Term | str | list[str | float]])
    ] = Field(default={}, description="What feeds each term, by the trainer's name: a signal, a list or a term.")
    kp: Quantities | None = Field(default=None, description="Replaces the stiffness: one value, or a list.")
    kd: Quantities | None = Field(default=None, description="Replaces the damping in the same way.")

    def members(self, vectors: Vectors) -> Sequence[str]:
        """Return the axes of `group`. Raises ConfigError."""
        if not self.group or self.group not in vectors.groups:
            fix = suggest(str(self.group), vectors.groups) if vectors.groups else "Add it to the rig's `groups`."
            raise ConfigError(f"is {self.group}, which is not a group of the rig. {fix}", "layout", "group")
        return vectors.groups[self.group]

    def lay_out(self, training: Training, vectors: Vectors) -> tuple[Layout, dict[str, int]]:
        """Return the layout, and the number of values in each term. Raises ConfigError."""
        names = [term.name for term in training.terms]
        for name in (name for name in self.terms if name not in names):
            raise ConfigError(f"is not a term of {training.origin}. {suggest(name, names)}", "layout", "terms", name)
        if missing := [term.name for term in training.terms if not (term.source or term.name in self.terms)]:
            raise ConfigError(_describe_missing(missing, training.origin), "layout", "terms")
        units = [vectors.command_unit(axis, "position") for axis in training.axes]
        action = Action.model_construct(
            signal=[f"{axis}.command.position" for axis in training.axes],
            offset=quantities(training.offset),
            scale=quantities(training.scale),
            clip=list(map(_range, training.clip, units)) or None,
            kp=self.kp or quantities(training.kp),
            kd=self.kd or quantities(training.kd),
        )
        keyed: dict[KeyPath, TrainedTerm] = {("layout", "terms", term.name): term for term in training.terms}
        terms = {key: self._term(term, key, training, vectors) for key, term in keyed.items()}
        layout, sizes = lay_out(terms, action, vectors, ("layout",))
        return layout, dict(zip(names, sizes, strict=True))

    def _term(self, trained: TrainedTerm, key: KeyPath, training: Training, vectors: Vectors) -> Term:
        term, usual = self.terms.get(trained.name, trained.source), _SUPPLIED.get(trained.name)
        assert term
        for name in (name for name in ("scale", "clip", "history") if name in term.model_fields_set):
            raise ConfigError(f"comes from {training.origin}. Delete it.", *key, name)
        size, bounds = size_of(term, len(training.axes), vectors, key), trained.bounds()
        if size != (expected := len(bounds) if len(bounds) > 1 else 3 if usual else size):
            found = f"has {size} values, but in {training.origin} it has {expected}."
            raise ConfigError(f"{found} Name other signals.", *key)
        # An offset of zero with a unit has the signal's unit checked, which tells a gyro from a velocimeter.
        offset = term.offset or ([parse_quantity(f"0 {usual.unit}")] if usual and usual.unit else None)
        changes = {"scale": quantities(trained.scale), "clip": list(map(_range, bounds)), "history": trained.history}
        return term.model_copy(update={"offset": offset, **changes})


def _describe_missing(names: Sequence[str], origin: str) -> str:
    examples: Mapping[str, _Supplied] = {**_SUPPLIED, "command": _COMMAND}
    lines = ", ".join(f"`{name}: {examples[name].example if name in examples else 'SIGNAL'}`" for name in names)
    unknown = [name for name in names if name not in examples]
    hint = f" twinrig does not know {', '.join(unknown)}: give a signal, a list, or a term as in `observation`."
    return f"lacks {', '.join(names)}, which {origin} lists. Add {lines}.{hint if unknown else ''}"


def quantities(numbers: Sequence[float], unit: str = "") -> list[Quantity]:
    """Return numbers in SI as quantities. They may be infinite."""
    one = parse_quantity(f"1 {unit}".strip())
    return [replace(one, value=number, text=f"{number:g} {unit}".strip()) for number in numbers]


def _range(bounds: Range, unit: str = "") -> tuple[Quantity, ...]:
    return tuple(quantities(bounds, unit))


def joint_term(axes: Sequence[str], field: str, offset: Sequence[float] = ()) -> Term:
    """Return the term that reads the position or the velocity of each axis."""
    return Term.model_construct(values=[f"{axis}.seen.{field}" for axis in axes], offset=quantities(offset) or None)
