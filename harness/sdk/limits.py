"""The keys that keep an axis safe: its limits and its stop."""

import math
from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import model_validator

from twinrig.config.fields import Angle, Config, Duration, Fraction, Speed, Temperature, Unit, Voltage
from twinrig.config.units import DisplayUnit, display_units_in, show
from twinrig.util.errors import ConfigError

# By default, kp and kd are limited to the gains that give the full torque limit at these errors.
_FULL_TORQUE_AT_RAD, _FULL_TORQUE_AT_RAD_S = 0.01, 1.0


class Limits(Config):
    """An axis's limits, at the output shaft. No scenario can raise them."""

    velocity: Speed
    torque: Annotated[float, Unit("N*m", above=0)]
    torque_tolerance: Fraction = 0.1  # a drive held at its limit reports a torque that ripples about it
    kp: Annotated[float, Unit("N*m/rad", above=0)] | None = None
    kd: Annotated[float, Unit("N*m*s/rad", above=0)] | None = None
    position: tuple[Angle, Angle] = (-math.inf, math.inf)
    deceleration: Annotated[float, Unit("rad/s^2", above=0)] | None = None
    temperature: Temperature = math.inf
    bus_voltage: tuple[Voltage, Voltage] = (-math.inf, math.inf)
    readback_age: Duration = 0.1
    command_age: Duration = 0.5
    _display_units: dict[str, DisplayUnit] = {}

    @model_validator(mode="wrap")
    @classmethod
    def _keep_display_units(cls, given: object, validate: Callable[[object], Self]) -> Self:
        limits = validate(given)
        if isinstance(given, dict):
            limits._display_units = display_units_in(given.values())
        return limits

    def display_unit(self, si_unit: str) -> DisplayUnit:
        return self._display_units.get(si_unit) or DisplayUnit(name=si_unit)

    def show(self, value: float, si_unit: str) -> str:
        """Format an SI value in the unit in which the rig gives its limit."""
        return show(value, self.display_unit(si_unit))

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        for key, (low, high) in (("position", self.position), ("bus_voltage", self.bus_voltage)):
            if low >= high:
                raise ConfigError("must be [lowest, highest]. Swap them.", key)
        return self

    @property
    def max_kp(self) -> float:
        return self.kp or self.torque / _FULL_TORQUE_AT_RAD

    @property
    def max_kd(self) -> float:
        return self.kd or self.torque / _FULL_TORQUE_AT_RAD_S


class Park(Config):
    """The position that a load is moved to before the drive is disabled."""

    position: Angle
    velocity: Speed
    tolerance: Annotated[float, Unit("rad", above=0)] = 0.05


class Brake(Config):
    """A holding brake. `engage` and `release` name actions of the rig."""

    engage: str
    release: str
    within: Duration = 2.0  # for how long the drive holds the load while it waits for the brake
    tolerance: Annotated[float, Unit("rad", above=0)] = 0.5  # how far the load may sink while the drive holds it


class Stop(Config):
    """The way that an axis is stopped."""

    park: Park | None = None
    brake: Brake | None = None
    method: Literal["brake", "coast"] = "brake"
    rest_velocity: Speed = 0.5
    idle_within: Duration = 1.0
    rest_within: Duration = 10.0

    @property
    def has_load(self) -> bool:
        """Whether the axis carries a load that would fall."""
        return bool(self.park or self.brake)
