"""The keys of a measurement."""

from collections.abc import Mapping
from typing import Self

from pydantic import model_validator

from twinrig.config.expressions import parse_condition, parse_value, quantities_in
from twinrig.config.fields import AnyQuantity, Config, Fraction, Label, Time
from twinrig.config.units import NO_DIMENSION, Quantity, display_units_of
from twinrig.record.plan import PlannedMeasurement
from twinrig.schema.check import Kinds, Window, choose_kind, parse_key
from twinrig.util.errors import ConfigError

_SETTLING_BAND = 0.02  # of the step
_TARGET = {"target": "the value that the step goes to"}
_KINDS: Kinds = {
    "value": ({}, ("at", "when")),
    "time_from": ({"to": "the condition that stops the clock"}, ()),
    "rise_time": (_TARGET, ("initial",)),
    "settling_time": (_TARGET, ("initial", "band")),
    "overshoot": (_TARGET, ("initial",)),
    "rms": ({}, ()),
    "mean": ({}, ()),
    "lowest": ({}, ()),
    "highest": ({}, ()),
    "percentile": ({"rank": "which percentile it is, such as 99 %"}, ()),
}
_CONDITIONS = ("time_from", "to", "when")


def unit_of_result(kind: str, unit_of_expression: str) -> str:
    return {"time_from": "s", "rise_time": "s", "settling_time": "s", "overshoot": ""}.get(kind, unit_of_expression)


class Measurement(Config):
    name: Label
    value: str | None = None
    time_from: str | None = None
    rise_time: str | None = None
    settling_time: str | None = None
    overshoot: str | None = None
    rms: str | None = None
    mean: str | None = None
    lowest: str | None = None
    highest: str | None = None
    percentile: str | None = None
    at: Time | None = None
    when: str | None = None
    to: str | None = None
    target: AnyQuantity | None = None
    initial: AnyQuantity | None = None
    band: AnyQuantity | None = None
    rank: Fraction | None = None
    between: Window | None = None
    min: AnyQuantity | None = None
    max: AnyQuantity | None = None

    @property
    def kind(self) -> str:
        return choose_kind(dict(self), _KINDS)

    @property
    def has_limits(self) -> bool:
        """Which make it count as a check."""
        return self.min is not None or self.max is not None

    @property
    def expressions(self) -> list[str]:
        """All its text that names signals."""
        return list(self._texts().values())

    def check_signals(self, units: Mapping[str, str]) -> None:
        """Raises Problem unless its expressions parse with these signals, and its quantities suit their units."""
        parsed = {
            key: parse_key(parse_condition if key in _CONDITIONS else parse_value, text, units, key)
            for key, text in self._texts().items()
        }
        measured = parsed[self.kind]
        if not measured.signals:
            raise ConfigError(
                "names no signal, so there is nothing to measure. Name one, such as wheel.torque.", self.kind
            )
        wanted = dict.fromkeys(("target", "initial"), measured.unit)
        wanted |= dict.fromkeys(("min", "max"), unit_of_result(self.kind, measured.unit))
        wanted |= {"band": measured.unit} if self._band_of_step() is None else {}
        for key, unit in wanted.items():
            if (quantity := getattr(self, key)) is not None:
                quantity.to(unit, key)
        if self.min and self.max and self.min.value > self.max.value:
            raise ConfigError("is above `max`, so nothing could pass. Swap them.", "min")
        if self.initial and self.target and self.initial.value == self.target.value:
            raise ConfigError("equals `target`, so there is no step. Give the value before the step.", "initial")

    def planned(self) -> PlannedMeasurement:
        """Return the measurement as a run folder stores it."""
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
        if units := display_units_of([self.max, self.min, self.target, *constants]):
            planned.display_units = units
        return planned

    def _texts(self) -> dict[str, str]:
        return {key: text for key in (self.kind, "to", "when") if (text := getattr(self, key)) is not None}

    def _band_of_step(self) -> float | None:
        if self.band is None:
            return _SETTLING_BAND if self.kind == "settling_time" else None
        return self.band.value if "%" in self.band.text and self.band.dimension == NO_DIMENSION else None

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.kind == "value" and (self.at is None) == (self.when is None):
            raise ConfigError("needs exactly one of `at`, a time, and `when`, a condition.")
        if self.at is not None and self.between:
            raise ConfigError("does not go with `at`, which names one tick. Delete it.", "between")
        if self.band and self.band.value <= 0:
            raise ConfigError(f"is {self.band.text}; it must be more than 0.", "band")
        return self


def _in_si(quantity: Quantity | None) -> float | None:
    return None if quantity is None else quantity.value
