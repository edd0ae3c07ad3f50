"""The schema of a scenario's `measurements`."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from twinrig.config.expressions import Expression, parse_condition, parse_value, quantities_in
from twinrig.config.fields import AnyQuantity, Config, Fraction, Label, Time, Unit
from twinrig.config.units import NO_DIMENSION, Quantity, dimension_of, display_units_of, parse_quantity
from twinrig.record.plan import PlannedMeasurement
from twinrig.schema.check import DURING, Kinds, Window, choose_kind, parse_key
from twinrig.util.errors import ConfigError

_DEFAULT_SETTLING_BAND = 0.02  # as a fraction of the step
_TARGET = {"target": "the final value of the step"}
_INPUT = {"input": "the signal that excites it, such as wheel.command.velocity"}
_KINDS: Kinds = {
    "value": ({}, ("at", "when")),
    "time_from": ({"to": "the condition that ends the interval"}, ()),
    "rise_time": (_TARGET, ("initial",)),
    "settling_time": (_TARGET, ("initial", "band")),
    "overshoot": (_TARGET, ("initial",)),
    "rms": ({}, ()),
    "mean": ({}, ()),
    "lowest": ({}, ()),
    "highest": ({}, ()),
    "percentile": ({"rank": "the percentile, such as 99 %"}, ()),
    "bandwidth": (_INPUT, ()),
    "resonance": (_INPUT, ()),
    "phase_margin": (_INPUT, ("loop", "delay")),
    "gain_margin": (_INPUT, ("loop", "delay")),
    "slope": ({}, ("against",)),
    "order": ({"against": "the shaft's angle, such as wheel.position"}, ("per_turn",)),
}
FREQUENCY_KINDS = ("bandwidth", "resonance", "phase_margin", "gain_margin")
_FIXED_UNITS = dict.fromkeys(("time_from", "rise_time", "settling_time"), "s")
_FIXED_UNITS |= {"overshoot": "", "bandwidth": "Hz", "resonance": "Hz", "phase_margin": "rad", "gain_margin": ""}
CONDITION_KEYS = ("time_from", "to", "when")


def unit_of_result(kind: str, unit_of_expression: str, unit_of_against: str = "s") -> str:
    if kind == "slope":
        return str(dimension_of(unit_of_expression) * dimension_of(unit_of_against) ** -1)
    return _FIXED_UNITS.get(kind, unit_of_expression)


def _read_limit(given: object) -> Quantity:
    """Read a quantity, or a gain in dB as its factor."""
    if not (isinstance(given, str) and given.endswith("dB")):
        return parse_quantity(given)
    return Quantity(10 ** min(parse_quantity(given[:-2]).to("") / 20, 300), NO_DIMENSION, given)


Limit = Annotated[Quantity, PlainValidator(_read_limit), WithJsonSchema({"type": ["number", "string"]})]


class Measurement(Config):
    """A figure computed from the recorded signals, with optional limits."""

    name: Label = Field(description="The measurement's name in results and reports.")
    value: str | None = Field(
        default=None, description="An expression to sample once, `at` a time or `when` a condition becomes true."
    )
    time_from: str | None = Field(
        default=None, description="A condition; the result is the time from when it becomes true until `to` does."
    )
    rise_time: str | None = Field(
        default=None, description="An expression whose time from 10 % to 90 % of a step is measured."
    )
    settling_time: str | None = Field(
        default=None,
        description="An expression whose time from the window's start until it stays in `band` is measured.",
    )
    overshoot: str | None = Field(
        default=None, description="An expression whose peak beyond `target` is measured, as a fraction of the step."
    )
    rms: str | None = Field(default=None, description="An expression whose time-weighted RMS is measured.")
    mean: str | None = Field(default=None, description="An expression whose time-weighted mean is measured.")
    lowest: str | None = Field(default=None, description="An expression whose minimum is measured.")
    highest: str | None = Field(default=None, description="An expression whose maximum is measured.")
    percentile: str | None = Field(
        default=None, description="An expression whose time-weighted percentile at `rank` is measured."
    )
    bandwidth: str | None = Field(
        default=None, description="An expression; the result is the frequency at which its response is 3 dB down."
    )
    resonance: str | None = Field(
        default=None, description="An expression; the result is the frequency of its response's most prominent peak."
    )
    phase_margin: str | None = Field(default=None, description="The output of a loop whose phase margin is measured.")
    gain_margin: str | None = Field(
        default=None, description="The output of a loop whose gain margin is measured. Limits are factors, or in dB."
    )
    slope: str | None = Field(default=None, description="An expression whose least-squares slope is measured.")
    order: str | None = Field(
        default=None, description="An expression; the result is the amplitude of a ripple that repeats with the angle."
    )
    input: str | None = Field(default=None, description="With a frequency response: the expression that excites it.")
    loop: Literal["closed", "open"] | None = Field(
        default=None,
        description="With a margin: `closed` (the default) if `input` is the setpoint, and `open` if it is the error.",
    )
    delay: Time | None = Field(
        default=None, description="With a margin: a delay outside the loop, such as the link's, to take out."
    )
    against: str | None = Field(
        default=None, description="With `slope`: the x axis, by default `time`. With `order`: the angle."
    )
    per_turn: Annotated[float, Unit("", above=0)] | None = Field(
        default=None, description="With `order`: the ripple's cycles in one turn; by default, those of the largest."
    )
    at: Time | None = Field(default=None, description="With `value`: the time of the sample.")
    when: str | None = Field(default=None, description="With `value`: the condition that triggers the sample.")
    to: str | None = Field(default=None, description="With `time_from`: the condition that ends the interval.")
    target: AnyQuantity | None = Field(
        default=None, description="With `rise_time`, `settling_time` or `overshoot`: the final value of the step."
    )
    initial: AnyQuantity | None = Field(
        default=None, description="The value before the step; by default, the value at the window's start."
    )
    band: AnyQuantity | None = Field(
        default=None, description="With `settling_time`: a quantity, or a percentage of the step; 2 % by default."
    )
    rank: Fraction | None = Field(default=None, description="With `percentile`: the percentile, such as `99 %`.")
    between: Window | None = Field(
        default=None, description="The time window `[FROM, TO]` that is measured; by default the whole run."
    )
    during: str | None = Field(default=None, description=DURING)
    min: Limit | None = Field(default=None, description="The lower limit of the result, below which the run fails.")
    max: Limit | None = Field(default=None, description="The upper limit of the result, above which the run fails.")

    @property
    def kind(self) -> str:
        return choose_kind(dict(self), _KINDS)

    @property
    def latest_time(self) -> tuple[float, str]:
        """The latest time that its keys give, and the key that gives it."""
        return (self.between[1], "between") if self.between else (self.at or 0.0, "at")

    @property
    def has_limits(self) -> bool:
        """Whether it has `min` or `max`, and so counts as a check."""
        return self.min is not None or self.max is not None

    @property
    def expressions(self) -> list[str]:
        """Every expression of the measurement."""
        return list(self._expressions_by_key().values())

    @property
    def value_keys(self) -> tuple[str, ...]:
        """Its keys whose expressions are numbers, and not conditions."""
        return tuple(key for key in self._expressions_by_key() if key not in CONDITION_KEYS)

    def check_signals(self, units: Mapping[str, str]) -> None:
        """Check the expressions and units against the run's signals, given as units by name. Raises ConfigError."""
        parsed = {
            key: parse_key(parse_condition if key in CONDITION_KEYS else parse_value, text, units, key)
            for key, text in self._expressions_by_key().items()
        }
        measured = parsed[self.kind]
        for key in (key for key, expression in parsed.items() if not expression.signals):
            raise ConfigError("names no signal, so there is nothing to measure. Name one, such as wheel.torque.", key)
        x_unit = self._check_second_signal(parsed)
        required_units = dict.fromkeys(("target", "initial"), measured.unit)
        required_units |= dict.fromkeys(("min", "max"), unit_of_result(self.kind, measured.unit, x_unit))
        required_units |= {"band": measured.unit} if self._band_of_step() is None else {}
        for key, unit in required_units.items():
            if (quantity := getattr(self, key)) is not None:
                quantity.to("deg" if self.phase_margin else unit, key)
                if quantity.text.endswith("dB") and self.kind != "gain_margin":
                    raise ConfigError("is in dB, which only `gain_margin` takes. Write it as a factor.", key)
        if self.min and self.max and self.min.value > self.max.value:
            raise ConfigError("is above `max`, so nothing could pass. Swap them.", "min")
        if self.initial and self.target and self.initial.value == self.target.value:
            raise ConfigError("equals `target`, so there is no step. Give the value before the step.", "initial")

    def _check_second_signal(self, parsed: Mapping[str, Expression]) -> str:
        """Check `input` or `against`, and return its unit."""
        key, measured = "input" if self.input else "against", parsed[self.kind]
        if key not in parsed:
            return "s"
        second = parsed[key]
        if set(second.signals) == set(measured.signals):
            raise ConfigError(f"has the same signals as `{self.kind}`, so the result says nothing. Change it.", key)
        if self.loop == "open" and self.input and re.fullmatch(r"\w+\.(command|sent)\.\w+", self.input.strip()):
            fix = f"Write {self.input} - {measured.text}, or delete `loop`."
            raise ConfigError(f"is a setpoint, but with `loop: open` it must be the loop's error. {fix}", key)
        if self.order and second.unit != "rad":
            raise ConfigError("must be an angle, such as wheel.position.", key)
        if (self.phase_margin or self.gain_margin) and second.unit != measured.unit:
            raise ConfigError(f"must be in {measured.unit}, like the loop's output. Give the loop's setpoint.", key)
        return second.unit

    def planned(self, other_quantities: Sequence[Quantity] = ()) -> PlannedMeasurement:
        """Return it as a run folder stores it. `other_quantities` give the units that it does not use itself."""
        band_of_step, expression = self._band_of_step(), getattr(self, self.kind)
        planned = PlannedMeasurement(
            name=self.name,
            kind=self.kind,
            expression=expression,
            between_s=self.between,
            at_s=self.at,
            when=self.when,
            to=self.to,
            rank=self.rank,
            band=_in_si(self.band) if band_of_step is None else None,
            band_of_step=band_of_step,
            target=_in_si(self.target),
            initial=_in_si(self.initial),
            min=_in_si(self.min),
            max=_in_si(self.max),
        )
        optional = {"during": self.during, "input": self.input, "delay_s": self.delay, "loop": self.loop}
        optional |= {"against": self.against, "per_turn": self.per_turn}
        planned = planned.model_copy(update={key: value for key, value in optional.items() if value is not None})
        limits = [] if self.gain_margin else [self.max, self.min]
        constants = [] if self.kind == "time_from" else quantities_in(expression)
        degrees = [parse_quantity("1 deg")] if self.phase_margin else []
        if units := display_units_of([*limits, *degrees, self.target, *constants, *other_quantities]):
            planned.display_units = units
        return planned

    def _expressions_by_key(self) -> dict[str, str]:
        return {
            key: text
            for key in (self.kind, "to", "when", "input", "against")
            if (text := getattr(self, key)) is not None
        }

    def _band_of_step(self) -> float | None:
        """Return the settling band as a fraction of the step, or None if it is an absolute quantity."""
        if self.band is None:
            return _DEFAULT_SETTLING_BAND if self.kind == "settling_time" else None
        return self.band.value if "%" in self.band.text and self.band.dimension == NO_DIMENSION else None

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.kind == "value" and (self.at is None) == (self.when is None):
            raise ConfigError("needs exactly one of `at`, a time, and `when`, a condition.")
        if self.at is not None and self.between:
            raise ConfigError("cannot be used with `at`, which names one tick. Delete it.", "between")
        for key, limit in (("min", self.min), ("max", self.max)) if self.overshoot else ():
            if limit and limit.value >= 1 and limit.dimension == NO_DIMENSION and "%" not in limit.text:
                raise ConfigError(f"is {limit.text}, which means {100 * limit.value:g} %. Write {limit.text} %.", key)
        if self.band and self.band.value <= 0:
            raise ConfigError(f"is {self.band.text}; it must be more than 0.", "band")
        return self


def _in_si(quantity: Quantity | None) -> float | None:
    return None if quantity is None else quantity.value
