"""The `pid` policy."""

import math
import re
from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from twinrig.config.fields import AnyQuantity, Time
from twinrig.config.motion import unit_name
from twinrig.config.units import dimension_of, parse_quantity
from twinrig.loop.block import block, clamp
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.models.policies.one_axis import AxisPolicy
from twinrig.sdk.component import BlockSpec
from twinrig.util.errors import ConfigError


class PidInputs(Record):
    measured: float
    wanted: float  # the setpoint, if it is a signal


class PidOutputs(Record):
    command: float
    error: float


class PidParameters(Record):
    kp: float
    ki: float
    kd: float
    limit: float
    derivative_filter: float
    setpoint: float
    is_constant: float  # 1 to use `setpoint` instead of the input


class PidState(Record):
    integral: float
    previous: float  # the last measurement
    rate: float  # its filtered derivative


@block(own_clock=True)
def regulate(inputs: PidInputs, outputs: PidOutputs, gains: PidParameters, state: PidState, clock: Clock) -> None:
    """Run one PID step. The derivative acts on the measurement, so a setpoint step causes no derivative kick."""
    outputs.error = (gains.setpoint if gains.is_constant else inputs.wanted) - inputs.measured
    if not clock.first and clock.dt_s > 0.0:
        change = inputs.measured - state.previous
        state.rate += (change - state.rate * clock.dt_s) / (clock.dt_s + gains.derivative_filter)
    state.previous = inputs.measured
    integral = state.integral + gains.ki * outputs.error * clock.dt_s
    unlimited = gains.kp * outputs.error + integral - gains.kd * state.rate
    outputs.command = clamp(unlimited, -gains.limit, gains.limit)
    if outputs.command == unlimited or outputs.error * unlimited < 0.0:  # anti-windup
        state.integral = integral


class Pid(AxisPolicy):
    """A PID controller for an axis's velocity or position. The setpoint is a quantity or a signal."""

    axis: str = Field(description="The axis to control.")
    controls: Literal["velocity", "position"] = Field(description="The quantity to control.")
    command: Literal["torque", "velocity"] = Field(
        default="torque", description="The quantity that the controller's output commands."
    )
    setpoint: str = Field(description="A constant quantity, or a signal such as `inputs.target`.")
    kp: AnyQuantity = Field(description="The proportional gain.")
    ki: AnyQuantity | None = Field(default=None, description="The integral gain, which is 0 by default.")
    kd: AnyQuantity | None = Field(
        default=None, description="The derivative gain, which acts on the measurement and is 0 by default."
    )
    limit: AnyQuantity | None = Field(
        default=None, description="The output limit in both directions, at which the integrator stops."
    )
    derivative_filter: Time = Field(
        default=0.0, description="The time constant of the low-pass filter on the derivative."
    )

    def spec_in(self, units: Mapping[str, str]) -> BlockSpec:
        measured, commanded = units[self.controls], units[self.command]
        gain, second = dimension_of(commanded) * dimension_of(measured) ** -1, dimension_of("s")
        numbers = {"derivative_filter": self.derivative_filter, "limit": math.inf, "ki": 0.0, "kd": 0.0}
        required = {"kp": gain, "ki": gain * second**-1, "kd": gain * second, "limit": dimension_of(commanded)}
        numbers |= {
            key: getattr(self, key).to(unit_name(unit), key) for key, unit in required.items() if getattr(self, key)
        }
        if numbers["limit"] <= 0:
            raise ConfigError("must be more than 0. It applies in both directions.", "limit")
        seen = f"{self.axis}.seen.{self.controls}"
        is_constant = not re.match(r"[A-Za-z_]", self.setpoint)
        try:
            numbers["setpoint"] = parse_quantity(self.setpoint).to(measured) if is_constant else 0.0
        except ConfigError as error:
            raise ConfigError(str(error), "setpoint") from error
        wiring = {"measured": seen, "wanted": seen if is_constant else self.setpoint}
        wiring["command"] = f"{self.axis}.command.{self.command}"
        reads, writes = {"measured": measured, "wanted": measured}, {"command": commanded, "error": measured}
        return BlockSpec(regulate, numbers | {"is_constant": is_constant}, reads, writes, wiring | self.connect)
