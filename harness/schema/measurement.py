"""The schema of a scenario's `measurements`."""

from collections.abc import Mapping, Sequence
from typing import Self

from pydantic import Field, model_validator

from twinrig.config.expressions import parse_condition, parse_value, quantities_in
from twinrig.config.fields import AnyQuantity, Config, Fraction, Label, Time
from twinrig.config.units import NO_DIMENSION, Quantity, display_units_of
from twinrig.record.plan import PlannedMeasurement
from twinrig.schema.check import Kinds, Window, choose_kind, parse_key
from twinrig.util.errors import ConfigError

_DEFAULT_SETTLING_BAND = 0.02  # as a fraction of the step
_TARGET = {"target": "the final value of the step"}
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
}
_CONDITION_KEYS = ("time_from", "to", "when")


def unit_of_result(kind: str, unit_of_expression: str) -> str:
    return {"time_from": "s", "rise_time": "s", "settling_time": "s", "overshoot": ""}.get(kind, unit_of_expression)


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
    min: AnyQuantity | None = Field(
        default=None, description="The lower limit of the result, below which the run fails."
    )
    max: AnyQuantity | None = Field(
        default=None, description="The upper limit of the result, above which the run fails."
    )

    @property
    def kind(self) -> str:
        return choose_kind(dict(self), _KINDS)

    @property
    def has_limits(self) -> bool:
        """Whether it has `min` or `max`, and so counts as a check."""
        return self.min is not None or self.max is not None

    @property
    def expressions(self) -> list[str]:
        """Every expression of the measurement."""
        return list(self._expressions_by_key().values())

    def check_signals(self, units: Mapping[str, str]) -> None:
        """Check the expressions and units against the run's signals, given as units by name. Raises ConfigError."""
        parsed = {
            key: parse_key(parse_condition if key in _CONDITION_KEYS else parse_value, text, units, key)
            for key, text in self._expressions_by_key().items()
        }
        measured = parsed[self.kind]
        if not measured.signals:
            raise ConfigError(
                "names no signal, so there is nothing to measure. Name one, such as wheel.torque.", self.kind
            )
        required_units = dict.fromkeys(("target", "initial"), measured.unit)
        required_units |= dict.fromkeys(("min", "max"), unit_of_result(self.kind, measured.unit))
        required_units |= {"band": measured.unit} if self._band_of_step() is None else {}
        for key, unit in required_units.items():
            if (quantity := getattr(self, key)) is not None:
                quantity.to(unit, key)
        if self.min and self.max and self.min.value > self.max.value:
            raise ConfigError("is above `max`, so nothing could pass. Swap them.", "min")
        if self.initial and self.target and self.initial.value == self.target.value:
            raise ConfigError("equals `target`, so there is no step. Give the value before the step.", "initial")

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
        constants = [] if self.kind == "time_from" else quantities_in(expression)
        if units := display_units_of([self.max, self.min, self.target, *constants, *other_quantities]):
            planned.display_units = units
        return planned

    def _expressions_by_key(self) -> dict[str, str]:
        return {key: text for key in (self.kind, "to", "when") if (text := getattr(self, key)) is not None}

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
        if self.band and self.band.value <= 0:
            raise ConfigError(f"is {self.band.text}; it must be more than 0.", "band")
        return self


def _in_si(quantity: Quantity | None) -> float | None:
    return None if quantity is None else quantity.value
