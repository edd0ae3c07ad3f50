"""The keys that keep a rig safe: the limits of axes and of sensor signals, and an axis's stop."""

import math
from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from twinrig.config.fields import AnyQuantity, Config, Duration, Fraction, Temperature, Voltage
from twinrig.config.motion import OutputSpeed, OutputUnit, Position, scale_defaults, travel_being_read, unit_for
from twinrig.config.units import DisplayUnit, display_units_in, show
from twinrig.util.errors import ConfigError

# By default, kp and kd are limited to the gains that give the full torque limit at these errors.
_FULL_TORQUE_AT_RAD, _FULL_TORQUE_AT_RAD_S = 0.01, 1.0


class Limits(Config):
    """An axis's limits, at the output shaft. No scenario can raise them."""

    velocity: OutputSpeed = Field(description="The highest speed that may be commanded or reached.")
    torque: Annotated[float, OutputUnit("N*m", above=0)] = Field(
        description="The highest torque that may be commanded."
    )
    torque_tolerance: Fraction = Field(
        default=0.1, description="The fraction by which reported torque may ripple above the limit."
    )
    kp: Annotated[float, OutputUnit("N*m/rad", above=0)] | None = Field(
        default=None,
        description="The highest stiffness that a command may request; by default, `torque` over 0.01 rad.",
    )
    kd: Annotated[float, OutputUnit("N*m*s/rad", above=0)] | None = Field(
        default=None, description="The highest damping that a command may request; by default, `torque` over 1 rad/s."
    )
    position: tuple[Position, Position] = Field(
        default=(-math.inf, math.inf),
        description="The `[LOW, HIGH]` angles; the run aborts when the axis could no longer brake inside them.",
    )
    deceleration: Annotated[float, OutputUnit("rad/s^2", above=0)] | None = Field(
        default=None,
        description="The deceleration that braking can rely on; by default, half of `torque` over the inertia.",
    )
    temperature: Temperature = Field(default=math.inf, description="The highest temperature that the drive may report.")
    bus_voltage: tuple[Voltage, Voltage] = Field(
        default=(-math.inf, math.inf), description="The `[LOW, HIGH]` range of the DC bus voltage."
    )
    readback_age: Duration = Field(
        default=0.1, description="The longest time without feedback, which must cover at least three polls."
    )
    command_age: Duration = Field(default=0.5, description="The longest time without a new command from the policy.")
    _display_units: dict[str, DisplayUnit] = {}
    _travel_m_per_rad: float | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _keep_display_units(cls, given: object, validate: Callable[[object], Self]) -> Self:
        limits = validate(given)
        if isinstance(given, dict):
            limits._display_units = display_units_in(given.values())
            limits._travel_m_per_rad = travel_being_read()
        return limits

    @property
    def travel_m_per_rad(self) -> float | None:
        """The travel that stands for a radian in defaults, if these are the limits of a linear axis."""
        return self._travel_m_per_rad

    def display_unit(self, si_unit: str) -> DisplayUnit:
        """Return the unit in which to show a value. On a linear axis, a rotary unit stands for its counterpart."""
        si_unit = unit_for(si_unit, self.travel_m_per_rad is not None)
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
        return self.kp or self.torque / (_FULL_TORQUE_AT_RAD * (self.travel_m_per_rad or 1.0))

    @property
    def max_kd(self) -> float:
        return self.kd or self.torque / (_FULL_TORQUE_AT_RAD_S * (self.travel_m_per_rad or 1.0))


class SignalLimit(Config):
    """The range that a sensor's signal must stay in."""

    min: AnyQuantity | None = Field(default=None, description="The lowest value that the signal may have.")
    max: AnyQuantity | None = Field(default=None, description="The highest value that the signal may have.")

    @model_validator(mode="before")
    @classmethod
    def _check_form(cls, given: object) -> object:
        if not isinstance(given, SignalLimit) and not (
            isinstance(given, dict) and any(one is not None for one in given.values())
        ):
            raise ConfigError("needs `min`, `max` or both. Write, for example, {max: 80 degC}.")
        return given

    @property
    def bounds(self) -> tuple[float, float]:
        return self.min.value if self.min else -math.inf, self.max.value if self.max else math.inf

    def check_unit(self, unit: str, *where: str) -> None:
        """Raise ConfigError unless this is a range of values in that unit."""
        for key, bound in (("min", self.min), ("max", self.max)):
            if bound:
                bound.to(unit, *where, key)
        if self.bounds[0] >= self.bounds[1]:
            raise ConfigError("must be below `max`. Swap them.", *where, "min")


class Park(Config):
    """The position that a load is moved to before the drive is disabled."""

    position: Position = Field(description="The angle at which the load can rest without torque.")
    velocity: OutputSpeed = Field(description="The speed of the move to that angle.")
    tolerance: Annotated[float, OutputUnit("rad", above=0)] = Field(
        default=0.05, description="How far from `position` the axis may be, and still count as parked."
    )

    @model_validator(mode="after")
    def _scale_defaults(self) -> Self:
        scale_defaults(self, "tolerance")
        return self


class Brake(Config):
    """A holding brake. `engage` and `release` name actions of the rig."""

    engage: str = Field(description="The rig's action that engages the brake.")
    release: str = Field(description="The rig's action that releases the brake.")
    within: Duration = Field(
        default=2.0, description="The longest time that the drive holds the load while the brake engages."
    )
    tolerance: Annotated[float, OutputUnit("rad", above=0)] = Field(
        default=0.5, description="The angle by which the load may sink while the drive holds it."
    )

    @model_validator(mode="after")
    def _scale_defaults(self) -> Self:
        scale_defaults(self, "tolerance")
        return self


class Stop(Config):
    """The way that an axis is stopped."""

    park: Park | None = Field(default=None, description="A position to move to before the drive is disabled.")
    brake: Brake | None = Field(default=None, description="A holding brake to engage before the drive is disabled.")
    method: Literal["brake", "coast", "damp", "hold"] = Field(
        default="brake",
        description="What the axis does before it is disabled. All those that `damp` or `hold` are disabled together.",
    )
    kd: Annotated[float, OutputUnit("N*m*s/rad", above=0)] | None = Field(
        default=None, description="With `method: damp`: the damping under which the robot sinks to rest."
    )
    rest_velocity: OutputSpeed = Field(default=0.5, description="The speed below which the axis counts as at rest.")
    idle_within: Duration = Field(default=1.0, description="The time allowed for the drive to report that it is idle.")
    rest_within: Duration = Field(
        default=10.0, description="The time allowed for braking and parking, and again for coasting."
    )

    @model_validator(mode="after")
    def _scale_defaults(self) -> Self:
        scale_defaults(self, "rest_velocity")
        return self

    @model_validator(mode="after")
    def _check_damping(self) -> Self:
        if self.method == "damp" and not self.kd:
            example = "200 N*s/m" if travel_being_read() else "2 N*m*s/rad"
            raise ConfigError(f"is missing, and `method: damp` needs it. Add one, such as {example}.", "kd")
        if self.kd and self.method != "damp":
            raise ConfigError("can be used only with `method: damp`. Delete it.", "kd")
        return self

    @property
    def is_shared(self) -> bool:
        """Whether the axis stays powered until all such axes are at rest."""
        return self.method in ("damp", "hold")

    @property
    def has_load(self) -> bool:
        """Whether the axis carries a load that would fall."""
        return bool(self.park or self.brake)
