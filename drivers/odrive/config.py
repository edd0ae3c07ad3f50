"""An ODrive's keys in a rig file."""

import math
from typing import Annotated, Self

from pydantic import Field, model_validator

from twinrig.config.fields import ExistingFile, Integer, Speed, Time, Unit
from twinrig.drivers.odrive import parameters
from twinrig.drivers.odrive.dialects import Family
from twinrig.drivers.odrive.endpoints import Endpoints, read_endpoints
from twinrig.drivers.odrive.protocol import BROADCAST_NODE
from twinrig.drivers.setup import emulated_serial_number
from twinrig.sdk.driver import EmulatorConfig
from twinrig.util.errors import ConfigError

USUAL_FEEDBACK_PERIOD_S = 0.01
_SERIAL_NUMBER, _EMULATOR_SERIAL_NUMBER = "[0-9A-Fa-f]{1,12}", 0xE00000000001
Node = Annotated[Integer, Field(ge=0, le=BROADCAST_NODE)]
SerialNumber = Annotated[str, Field(pattern=f"^{_SERIAL_NUMBER}$")]


class StoredSettings(EmulatorConfig):
    """What an emulated ODrive has saved. Unless they are given, its limits are twice the rig's."""

    serial_number: SerialNumber | None = None
    calibrated: bool = True
    motor_direction: parameters.MotorDirection | None = None
    velocity_limit: Speed | None = None
    current_limit: Annotated[float, Unit("A", above=0)] | None = None
    brake_resistor: bool = True
    regeneration_limit: Annotated[float, Unit("A", at_least=0)] = 0.01  # into the supply, if it has no resistor

    factory_settings = {
        **EmulatorConfig.factory_settings,
        **{"calibrated": "false", "velocity_limit": "2 turn/s", "current_limit": "10 A", "brake_resistor": "false"},
    }

    def constants(self, axis: parameters.MotorConfig) -> dict[str, float]:
        return {
            "serial_number": emulated_serial_number(
                self.serial_number, axis.serial_number, _SERIAL_NUMBER, _EMULATOR_SERIAL_NUMBER
            ),
            "motor_direction": self.motor_direction or axis.motor_direction,
            "saved_velocity_limit": self.velocity_limit or 2 * axis.limits.velocity * axis.gear_ratio,
            "saved_current_limit": self.current_limit
            or 2 * axis.limits.torque / axis.gear_ratio / axis.torque_constant,
            **{name: getattr(self, name) for name in ("calibrated", "brake_resistor", "regeneration_limit")},
        }


class ODriveEmulatorConfig(StoredSettings):
    firmware: Family | None = None
    node: Node | None = None
    version: Annotated[str, Field(pattern=r"^\d{1,2}\.\d{1,2}\.\d{1,2}$")] | None = None  # what Get_Version says
    heartbeat_period: Time = 0.1  # 0 s turns a cyclic message off
    feedback_period: Time = USUAL_FEEDBACK_PERIOD_S
    polls_feed_watchdog: bool = True
    autobaud: bool = False  # 0.6: it is silent until it has seen some frames
    remote_frames_only: bool = False  # as before 0.5.5, when an empty data frame was no poll
    position_before_arming: bool | None = None  # if not, as in 0.5.6, estimates read 0 until the first arming

    factory_settings = {**StoredSettings.factory_settings, "autobaud": "true"}


class ODriveConfig(parameters.MotorConfig):
    firmware: Family
    node: Node
    endpoints: ExistingFile | None = None  # 0.6: the vendor's flat_endpoints.json
    encoder_cpr: Annotated[Integer, Field(gt=0)] = 8192  # 0.5: counts in a turn

    emulator_config = ODriveEmulatorConfig

    @model_validator(mode="after")
    def _check_against_firmware(self) -> Self:
        if self.firmware == "0.5":
            if self.serial_number:
                raise ConfigError("cannot be checked: firmware 0.5 tells none over CAN. Delete it.", "serial_number")
            if math.isfinite(self.limits.temperature):
                raise ConfigError(
                    "cannot be watched: firmware 0.5 tells none over CAN. Delete it.", "limits", "temperature"
                )
            if self.endpoints:
                raise ConfigError(
                    "is for firmware 0.6; 0.5 has no access to parameters over CAN. Delete it.", "endpoints"
                )
        elif self.node == BROADCAST_NODE:
            raise ConfigError("is 63, which in firmware 0.6 is the broadcast id. Give the drive one below 63.", "node")
        if (table := self.endpoint_table) and not table.firmware.startswith(f"{self.firmware}."):
            raise ConfigError(
                f"is for firmware {table.firmware}, but the rig says {self.firmware}. Correct one.", "endpoints"
            )
        return self

    @property
    def endpoint_table(self) -> Endpoints | None:
        return read_endpoints(self.endpoints) if self.endpoints else None
