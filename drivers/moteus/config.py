"""The rig file keys of a moteus and of its emulator."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from twinrig.drivers.moteus.protocol import BROADCAST_NODE, REGISTER_MAP_VERSION
from twinrig.sdk import Angle, ConfigError, Driver, EmulatorConfig, Integer, OutputUnit, Temperature, Unit

Node = Annotated[Integer, Field(ge=1, lt=BROADCAST_NODE)]
SERIAL_NUMBER = "[0-9A-Fa-f]{1,24}"


class MoteusEmulatorConfig(EmulatorConfig):
    node: Node | None = Field(default=None, description="The emulated drive's id; by default, the rig's.")
    serial_number: Annotated[str, Field(pattern=f"^{SERIAL_NUMBER}$")] | None = Field(
        default=None, description="The serial number that it reports, in hexadecimal; by default, the rig's."
    )
    version: Annotated[str, Field(pattern=r"^\d\d?\.\d\d?\.\d\d?$")] = Field(
        default="1.1.0", description="The firmware version that it reports."
    )
    register_map: Annotated[Integer, Field(ge=0, le=255)] = Field(
        default=REGISTER_MAP_VERSION, description="The version of the register map that it reports."
    )
    position_bounds: tuple[Angle, Angle] = Field(
        default=(-math.inf, math.inf),
        description="The stored `servopos` bounds at the drive's shaft, as `[LOW, HIGH]`.",
    )
    torque_constant: Annotated[float, Unit("N*m/A", above=0)] = Field(
        default=0.04, description="The emulated motor's torque per ampere."
    )
    board_temperature: Temperature = Field(default=24.0, description="The board temperature that it reports.")
    calibrated: bool = Field(
        default=True, description="Whether the motor is calibrated, without which the drive does not arm."
    )

    factory_settings = {"watchdog": "100 ms", "calibrated": "false", "position_bounds": ["-0.01 turn", "0.01 turn"]}
    has_own_loop = True


class MoteusConfig(Driver):
    node: Node = Field(default=1, description="The drive's `id.id`.")
    prefix: Annotated[Integer, Field(ge=0, lt=2**13)] = Field(default=0, description="The drive's `can.prefix`.")
    host_node: Annotated[Integer, Field(ge=0, lt=BROADCAST_NODE)] = Field(
        default=0, description="The source address of twinrig's frames."
    )
    bit_rate_switch: bool = Field(
        default=True, description="Whether frames switch to the data rate, or are sent whole at the arbitration rate."
    )
    kp: Annotated[float, OutputUnit("N*m/rad", above=0)] | None = Field(
        default=None,
        description="The drive's stiffness at the output shaft, set for the run; by default, its own is kept.",
    )
    kd: Annotated[float, OutputUnit("N*m*s/rad", above=0)] | None = Field(
        default=None, description="The drive's damping at the output shaft, which must be given together with `kp`."
    )
    on_timeout: Literal["coast", "damp"] = Field(
        default="coast",
        description="Whether the drive coasts when its watchdog trips, or brakes with `kd` up to the torque limit.",
    )

    emulator_config = MoteusEmulatorConfig

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if (self.kp is None) != (self.kd is None):
            raise ConfigError("is missing. Give both kp and kd, or neither.", "kp" if self.kp is None else "kd")
        for key, gain, limit in (("kp", self.kp, self.limits.kp), ("kd", self.kd, self.limits.kd)):
            if gain and limit and gain > limit:
                raise ConfigError(f"is {gain:g}, above its limit of {limit:g}. Lower it, or raise limits.{key}.", key)
        if self.host_node == self.node:
            raise ConfigError("is the same as the drive's `node`. Delete it to use the default, 0.", "host_node")
        return self
