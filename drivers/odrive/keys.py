"""An ODrive's keys in a rig file."""

import math
from typing import Annotated, Self

from pydantic import Field, model_validator

from twinrig.drivers.identifying import emulated_serial_number
from twinrig.drivers.odrive import parameters
from twinrig.drivers.odrive.cansimple import (
    BROADCAST_NODE,
)
from twinrig.drivers.odrive.dialects import Family
from twinrig.drivers.odrive.endpoints import Endpoints, read_endpoints
from twinrig.files.driver import Driver, Firmware
from twinrig.files.errors import Problem
from twinrig.files.keys import ExistingFile, Integer, Time, Unit

USUAL_FEEDBACK_PERIOD_S = 0.01
_SERIAL_NUMBER, _EMULATOR_SERIAL_NUMBER = "[0-9A-Fa-f]{1,12}", 0xE00000000001
Node = Annotated[Integer, Field(ge=0, le=BROADCAST_NODE)]
SerialNumber = Annotated[str, Field(pattern=f"^{_SERIAL_NUMBER}$")]


def serial_number_of(of_emulator: str | None, of_rig: str | None) -> int:
    return emulated_serial_number(of_emulator, of_rig, _SERIAL_NUMBER, _EMULATOR_SERIAL_NUMBER)


class ODriveFirmware(Firmware):
    firmware: Family | None = None
    node: Node | None = None
    serial_number: SerialNumber | None = None
    version: Annotated[str, Field(pattern=r"^\d{1,2}\.\d{1,2}\.\d{1,2}$")] | None = None  # what Get_Version says
    heartbeat_period: Time = 0.1  # 0 s turns a cyclic message off
    feedback_period: Time = USUAL_FEEDBACK_PERIOD_S
    polls_feed_watchdog: bool = True
    calibrated: bool = True
    motor_direction: parameters.MotorDirection | None = None
    remote_frames_only: bool = False  # as before 0.5.5, when an empty data frame was no poll
    position_before_arming: bool | None = None  # if not, as in 0.5.6, estimates read 0 until the first arming


class ODriveKeys(Driver):
    firmware: Family
    node: Node
    torque_constant: Annotated[float, Unit("N*m/A", above=0)]
    motor_direction: parameters.MotorDirection = 1
    endpoints: ExistingFile | None = None  # 0.6: the vendor's flat_endpoints.json
    encoder_cpr: Annotated[Integer, Field(gt=0)] = 8192  # 0.5: counts in a turn

    firmware_keys = ODriveFirmware

    @model_validator(mode="after")
    def _check_against_firmware(self) -> Self:
        if self.firmware == "0.5":
            if self.serial_number:
                raise Problem("cannot be checked: firmware 0.5 tells none over CAN. Delete it.", "serial_number")
            if math.isfinite(self.limits.temperature):
                raise Problem(
                    "cannot be watched: firmware 0.5 tells none over CAN. Delete it.", "limits", "temperature"
                )
            if self.endpoints:
                raise Problem("is for firmware 0.6; 0.5 has no access to parameters over CAN. Delete it.", "endpoints")
        elif self.node == BROADCAST_NODE:
            raise Problem("is 63, which in firmware 0.6 is the broadcast id. Give the drive one below 63.", "node")
        if (table := self.endpoint_table) and not table.firmware.startswith(f"{self.firmware}."):
            raise Problem(
                f"is for firmware {table.firmware}, but the rig says {self.firmware}. Correct one.", "endpoints"
            )
        return self

    @property
    def endpoint_table(self) -> Endpoints | None:
        return read_endpoints(self.endpoints) if self.endpoints else None
