"""The rig file keys of a moteus and of its emulator."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from twinrig.config.fields import Angle, Integer, Temperature, Unit
from twinrig.drivers.moteus.protocol import BROADCAST_NODE, REGISTER_MAP_VERSION
from twinrig.sdk.driver import Driver, EmulatorConfig
from twinrig.util.errors import ConfigError

Node = Annotated[Integer, Field(ge=1, lt=BROADCAST_NODE)]
SERIAL_NUMBER = "[0-9A-Fa-f]{1,24}"


class MoteusEmulatorConfig(EmulatorConfig):
    node: Node | None = None
    serial_number: Annotated[str, Field(pattern=f"^{SERIAL_NUMBER}$")] | None = None
    version: Annotated[str, Field(pattern=r"^\d\d?\.\d\d?\.\d\d?$")] = "1.1.0"
    register_map: Annotated[Integer, Field(ge=0, le=255)] = REGISTER_MAP_VERSION
    position_bounds: tuple[Angle, Angle] = (-math.inf, math.inf)  # at the drive's shaft
    torque_constant: Annotated[float, Unit("N*m/A", above=0)] = 0.04
    board_temperature: Temperature = 24.0
    calibrated: bool = True

    factory_settings = {"watchdog": "100 ms", "calibrated": "false", "position_bounds": ["-0.01 turn", "0.01 turn"]}


class MoteusConfig(Driver):
    node: Node = 1
    prefix: Annotated[Integer, Field(ge=0, lt=2**13)] = 0
    host_node: Annotated[Integer, Field(ge=0, lt=BROADCAST_NODE)] = 0
    bit_rate_switch: bool = True
    kp: Annotated[float, Unit("N*m/rad", above=0)] | None = None  # at the output shaft; set for the run
    kd: Annotated[float, Unit("N*m*s/rad", above=0)] | None = None
    on_timeout: Literal["coast", "damp"] = "coast"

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
