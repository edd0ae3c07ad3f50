"""The keys `observation` and `action` of an ONNX policy, and the layout that they describe."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema, model_validator

from twinrig.config.document import suggest
from twinrig.config.fields import Config, Integer, Unit
from twinrig.config.units import NO_DIMENSION, Quantity, parse_quantity
from twinrig.config.vectors import Vectors
from twinrig.loop.axis import SETPOINT
from twinrig.models.onnx.layout import Commanded, Layout, Observed, Port, Source
from twinrig.sdk.component import ANY_UNIT
from twinrig.util.errors import ConfigError, KeyPath

LAST_ACTION = "last_action"
MAX_OBSERVATION = 100_000
TOO_LARGE = f"gives an observation of over {MAX_OBSERVATION} values. Shorten its `history`."
_SOURCES = ("signal", "projected_gravity", "values", "phase")


def _is_name(given: object) -> bool:
    return isinstance(given, str) and (given[:1].isalpha() or given[:1] == "_")


def _as_list(given: object) -> object:
    return given if isinstance(given, list) else [given]


def _read_quantities(given: object) -> list[Quantity]:
    return list(map(parse_quantity, given if isinstance(given, list) else [given]))


def _read_range(given: object) -> tuple[Quantity, Quantity]:
    *lows, high = _read_quantities(given or None)
    low = lows[0] if lows else replace(high, value=-high.value)
    if len(lows) > 1 or low.dimension != high.dimension or low.value >= high.value:
        raise ConfigError("must be [LOW, HIGH] in the same kind of unit, or one positive value for both signs.")
    return low, high


def _read_ranges(given: object) -> list[tuple[Quantity, Quantity]]:
    is_list_of_ranges = isinstance(given, list) and given and all(isinstance(one, list) for one in given)
    return list(map(_read_range, given if is_list_of_ranges and isinstance(given, list) else [given]))


_SCHEMA = WithJsonSchema({"type": ["number", "string", "array"]})
Quantities = Annotated[list[Quantity], PlainValidator(_read_quantities), _SCHEMA]
Offset = Annotated[str | list[Quantity], PlainValidator(lambda x: x if _is_name(x) else _read_quantities(x)), _SCHEMA]
Ranges = Annotated[list[tuple[Quantity, Quantity]], PlainValidator(_read_ranges), _SCHEMA]
Value = Annotated[str | Quantity, PlainValidator(lambda x: x if _is_name(x) else parse_quantity(x)), _SCHEMA]


class Term(Config):
    """One term of an observation. It gives (signal - offset) * scale."""

    signal: str | None = Field(default=None, description="A signal or a vector, or `last_action`.")
    projected_gravity: str | None = Field(
        default=None, description="A body's orientation as w, x, y, z. It gives the unit down vector in that body."
    )
    values: Annotated[list[Value], Field(min_length=1)] | None = Field(
        default=None, description="Constants and signals."
    )
    phase: Annotated[float, Unit("Hz", above=0)] | None = Field(
        default=None, description="A gait's frequency. It gives the cosines of its phases, and then the sines."
    )
    offsets: list[Annotated[float, Unit("rad")]] = Field(
        default=[0.0], min_length=1, description="With `phase`: the angle of each phase at the start."
    )
    sine_first: bool = Field(default=False, description="With `phase`: the sines come before the cosines.")
    offset: Offset | None = Field(default=None, description="One value, a list, or the name of a plant's keyframe.")
    scale: Quantities | None = Field(default=None, description="The factor on the SI value: one, or a list.")
    clip: Ranges | None = Field(
        default=None, description="A range, which with a unit applies before `scale`, and without one after it."
    )
    history: Integer = Field(default=1, ge=1, le=10_000, description="How many steps of it are stacked, oldest first.")

    @model_validator(mode="before")
    @classmethod
    def _read_short_form(cls, given: Any) -> Any:
        return {"signal": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if sum(getattr(self, key) is not None for key in _SOURCES) != 1:
            raise ConfigError(f"needs exactly one of {', '.join(_SOURCES)}.")
        if "offsets" in self.model_fields_set and not self.phase:
            raise ConfigError("can be used only with `phase`. Did you mean offset?", "offsets")
        if self.sine_first and not self.phase:
            raise ConfigError("can be used only with `phase`. Delete it.", "sine_first")
        if self.offset is not None and self.phase:
            raise ConfigError("cannot be used with `phase`. Did you mean offsets?", "offset")
        return self


class Action(Config):
    """What the network's output commands: offset + scale * output. Each key is one value or a list."""

    signal: Annotated[list[str], BeforeValidator(_as_list, json_schema_input_type=str | list[str])] = Field(
        min_length=1, description="The commands in the network's order, such as `legs.command.position`."
    )
    offset: Offset | None = Field(default=None, description="The command at an output of 0, or a keyframe's name.")
    scale: Quantities | None = Field(default=None, description="The change in the command for an output of 1.")
    clip: Ranges | None = Field(
        default=None, description="A range, which with a unit applies to the command, and without one to the output."
    )
    kp: Quantities | None = Field(default=None, description="The stiffness that is sent with each command.")
    kd: Quantities | None = Field(default=None, description="The damping that is sent with each command.")


def lay_out(
    terms: Mapping[KeyPath, Term], action: Action, vectors: Vectors, action_key: KeyPath
) -> tuple[Layout, list[int]]:
    """Return the layout, and the number of values in each term. Raises ConfigError."""
    layout, sizes = Layout(starts_at_once=True), []
    _add_action(layout, action, vectors, action_key)
    for key, term in terms.items():
        values = _scaled(layout, term, _sources(layout, term, vectors, key), vectors, key)
        sizes.append(len(values) * term.history)
        if sum(sizes) > MAX_OBSERVATION:
            raise ConfigError(TOO_LARGE, *key[:-1])
        layout.observe(values, term.history)
    return layout, sizes


def size_of(term: Term, action_count: int, vectors: Vectors, key: KeyPath) -> int:
    """Return the number of values in one step of a term. Raises ConfigError."""
    return len(_sources(Layout(actions=[Commanded()] * action_count), term, vectors, key))


def _scalars(name: str, vectors: Vectors, key: KeyPath) -> list[str]:
    try:
        vectors.check_plant_signal(name)
        return vectors.scalars(name)
    except ConfigError as error:
        raise ConfigError(str(error), *key) from error


def _read(layout: Layout, signal: str, key: KeyPath) -> Observed:
    index = len(layout.reads)
    layout.reads[f"observed[{index}]"] = Port(ANY_UNIT, signal, key)
    return Observed(signal, Source.SIGNAL, index)


def _sources(layout: Layout, term: Term, vectors: Vectors, key: KeyPath) -> list[Observed]:
    if term.signal == LAST_ACTION:
        return [Observed(f"last_action[{n}]", Source.LAST_ACTION, n) for n in range(len(layout.actions))]
    if term.phase:
        shifts = [("cosine", 0.0), ("sine", -math.pi / 2)]
        return [
            Observed(f"{name} of the phase {number}, at {term.phase:g} Hz", Source.PHASE, 0, term.phase, angle + shift)
            for name, shift in (reversed(shifts) if term.sine_first else shifts)
            for number, angle in enumerate(term.offsets)
        ]
    if quaternion := term.projected_gravity:
        key = (*key, "projected_gravity")
        if len(signals := _scalars(quaternion, vectors, key)) != 4:
            raise ConfigError(f"is {quaternion}, but it must be a quaternion: a vector of w, x, y and z.", *key)
        first, *_ = [_read(layout, signal, key).index for signal in signals]
        return [
            Observed(f"projected gravity {axis} of {quaternion}", Source.GRAVITY, first, n)
            for n, axis in enumerate("xyz")
        ]
    values = []
    for value in term.values or [str(term.signal)]:
        if isinstance(value, Quantity):
            values.append(Observed(value.text, Source.CONSTANT, len(layout.constants)))
            layout.constants.append(value.value)
        else:
            values += [_read(layout, signal, key) for signal in _scalars(value, vectors, key)]
    return values


def _scaled(layout: Layout, term: Term, values: list[Observed], vectors: Vectors, key: KeyPath) -> list[Observed]:
    count = len(values)
    offsets = _offsets(term.offset, [value.label for value in values], vectors, (*key, "offset"))
    scales, clips = _each(term.scale, count, (*key, "scale")), _each(term.clip, count, (*key, "clip"))
    scaled = []
    for value, offset, scale, clip in zip(values, offsets, scales, clips, strict=True):
        factor, bounds = scale.value if scale else 1.0, [-math.inf, math.inf]
        if clip:
            has_unit = clip[0].dimension != NO_DIMENSION
            bounds = sorted(bound.value * (factor if has_unit else 1.0) for bound in clip)
        given = [one for one in (offset, clip and clip[0]) if one and one.dimension != NO_DIMENSION]
        if given and value.source == Source.SIGNAL:  # so that the signal is checked against the unit
            port = f"observed[{value.index}]"
            given[-1].to(unit := str(given[0].dimension), *key, "clip")
            layout.reads[port] = replace(layout.reads[port], unit=unit)
        shift = offset.value if offset else value.offset
        scaled.append(replace(value, offset=shift, scale=factor, low=bounds[0], high=bounds[1]))
    return scaled


def _add_action(layout: Layout, action: Action, vectors: Vectors, at: KeyPath) -> None:
    key = (*at, "signal") if at == ("action",) else at
    signals = [signal for name in action.signal for signal in _scalars(name, vectors, key)]
    for signal in (one for number, one in enumerate(signals) if one in signals[:number]):
        raise ConfigError(f"has {signal} twice. List each command once.", *key)
    offsets = _offsets(action.offset, signals, vectors, (*at, "offset"))
    scales, clips = (_each(getattr(action, name), len(signals), (*at, name)) for name in ("scale", "clip"))
    for number, (signal, offset, scale, clip) in enumerate(zip(signals, offsets, scales, clips, strict=True)):
        axis, _, field = signal.partition(".command.")
        if field not in SETPOINT:
            raise ConfigError(f"is {signal}, but it must be a command, such as legs.command.position.", *key)
        unit = vectors.command_unit(axis, field)
        shift, factor = _in_unit(offset, 0.0, unit, *at, "offset"), _in_unit(scale, 1.0, unit, *at, "scale")
        bounds = [_in_unit(bound, 0.0, unit, *at, "clip") for bound in clip] if clip else [-math.inf, math.inf]
        if clip and clip[0].dimension == NO_DIMENSION:
            bounds = sorted(shift + factor * bound for bound in bounds)
        layout.actions.append(Commanded(shift, factor, *bounds))
        layout.writes[f"action[{number}]"] = Port(unit, signal, key)
    axes = list(dict.fromkeys(signal.partition(".")[0] for signal in signals))
    for name in (name for name in ("kp", "kd") if getattr(action, name)):
        gains = _each(getattr(action, name), len(axes), (*at, name))
        for number, (axis, gain) in enumerate(zip(axes, gains, strict=True)):
            unit = vectors.command_unit(axis, name)
            layout.gains.append(_in_unit(gain, 0.0, unit, *at, name))
            layout.writes[f"{name}[{number}]"] = Port(unit, f"{axis}.command.{name}", (*at, name))


def _in_unit(quantity: Quantity | None, default: float, unit: str, *key: str | int) -> float:
    """Return a value of the action. A bare number is in SI, as a trainer's configuration has it."""
    if quantity is None:
        return default
    return quantity.value if quantity.dimension == NO_DIMENSION else quantity.to(unit, *key)


def _each(given: Sequence[Any] | None, count: int, key: KeyPath) -> list[Any]:
    """Return one item for each of `count` values."""
    if given is not None and len(given) not in (1, count):
        raise ConfigError(f"has {len(given)} values, but there are {count}. Give one for all, or one for each.", *key)
    return list(given or [None]) * (count // len(given or [None]))


def _offsets(given: str | list[Quantity] | None, signals: list[str], vectors: Vectors, key: KeyPath) -> list[Any]:
    if not isinstance(given, str):
        return _each(given, len(signals), key)
    if given not in vectors.keyframes:
        fix = suggest(given, vectors.keyframes) if vectors.keyframes else "Give a list, or a rig whose plant has it."
        raise ConfigError(f"is {given}, which is not a keyframe of the rig's plant. {fix}", *key)
    pose = vectors.keyframes[given]
    for signal in (one for one in signals if one.partition(".")[0] not in pose or not one.endswith(".position")):
        raise ConfigError(f"is a keyframe, but {signal} is not the position of a joint. Give a list.", *key)
    return [parse_quantity(pose[signal.partition(".")[0]]) for signal in signals]
