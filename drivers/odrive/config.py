"""The rig file keys of an ODrive and of its emulator."""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from twinrig.config.fields import ExistingFile, Integer, Speed, Time, Unit
from twinrig.drivers.odrive import parameters
from twinrig.drivers.odrive.endpoints import Endpoints, read_endpoints
from twinrig.drivers.odrive.protocol import BROADCAST_NODE
from twinrig.drivers.setup import emulated_serial_number
from twinrig.sdk.driver import EmulatorConfig
from twinrig.util.errors import ConfigError

DEFAULT_FEEDBACK_PERIOD_S = 0.01
_SERIAL_NUMBER, _EMULATOR_SERIAL_NUMBER = "[0-9A-Fa-f]{1,12}", 0xE00000000001
Node = Annotated[Integer, Field(ge=0, le=BROADCAST_NODE)]
SerialNumber = Annotated[str, Field(pattern=f"^{_SERIAL_NUMBER}$")]


def _as_text(value: object) -> object:
    return str(value) if isinstance(value, float) else value  # YAML reads an unquoted 0.5 as a number


FirmwareFamily = Annotated[Literal["0.5", "0.6"], BeforeValidator(_as_text)]


class StoredSettings(EmulatorConfig):
    """The saved configuration of an emulated ODrive. Its limits default to twice the rig's."""

    serial_number: SerialNumber | None = None
    calibrated: bool = True
    motor_direction: parameters.MotorDirection | None = None
    velocity_limit: Speed | None = None
    current_limit: Annotated[float, Unit("A", above=0)] | None = None
    brake_resistor: bool = True
    regeneration_limit: Annotated[float, Unit("A", at_least=0)] = 0.01  # into the supply, with no brake resistor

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
    firmware: FirmwareFamily | None = None
    node: Node | None = None
    version: Annotated[str, Field(pattern=r"^\d{1,2}\.\d{1,2}\.\d{1,2}$")] | None = None  # as reported by Get_Version
    heartbeat_period: Time = 0.1  # 0 s turns a cyclic message off
    feedback_period: Time = DEFAULT_FEEDBACK_PERIOD_S
    polls_feed_watchdog: bool = True
    autobaud: bool = False  # 0.6: sends nothing until it has received some frames
    remote_frames_only: bool = False  # as before 0.5.5, which did not accept an empty data frame as a poll
    position_before_arming: bool | None = None  # if false, estimates read 0 until the first arming, as in 0.5.6

    factory_settings = {**StoredSettings.factory_settings, "autobaud": "true"}


class ODriveConfig(parameters.MotorConfig):
    firmware: FirmwareFamily
    node: Node
    endpoints: ExistingFile | None = None  # 0.6: the vendor's flat_endpoints.json
    encoder_cpr: Annotated[Integer, Field(gt=0)] = 8192  # 0.5: encoder counts per turn

    emulator_config = ODriveEmulatorConfig

    @model_validator(mode="after")
    def _check_against_firmware(self) -> Self:
        if self.firmware == "0.5":
            if self.serial_number:
                raise ConfigError(
                    "cannot be checked: firmware 0.5 does not report it over CAN. Delete it.", "serial_number"
                )
            if math.isfinite(self.limits.temperature):
                raise ConfigError(
                    "cannot be monitored: firmware 0.5 does not report it over CAN. Delete it.", "limits", "temperature"
                )
            if self.endpoints:
                raise ConfigError(
                    "is for firmware 0.6; 0.5 has no access to parameters over CAN. Delete it.", "endpoints"
                )
        elif self.node == BROADCAST_NODE:
            raise ConfigError("is 63, the broadcast id in firmware 0.6. Give the drive a node id below 63.", "node")
        if (table := self.endpoint_table) and not table.firmware.startswith(f"{self.firmware}."):
            raise ConfigError(
                f"is for firmware {table.firmware}, but the rig says {self.firmware}. Correct one of them.", "endpoints"
            )
        return self

    @property
    def endpoint_table(self) -> Endpoints | None:
        return read_endpoints(self.endpoints) if self.endpoints else None
