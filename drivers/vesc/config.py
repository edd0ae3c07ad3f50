"""The rig file keys of a VESC and of its emulator."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from twinrig.drivers.vesc import codec
from twinrig.drivers.vesc.client import VescClient
from twinrig.drivers.vesc.protocol import BROADCAST_NODE
from twinrig.sdk import (
    LIMIT_ROUNDING,
    ConfigError,
    Driver,
    EmulatorConfig,
    Integer,
    Link,
    OutputUnit,
    Temperature,
    Time,
    Unit,
    parse_quantity,
    read_lead,
)

Node = Annotated[Integer, Field(ge=0, lt=BROADCAST_NODE)]
Current = Annotated[float, Unit("A", above=0)]
UUID = "[0-9A-Fa-f]{1,24}"
DEFAULT_STATUS_HZ = 50.0
FACTORY_SPEED_LAG_S = 2000 / 30000  # kp / ki of the speed tracker (PLL)
_SLOWEST_FEEDBACK_HZ = 10.0  # a fault clears itself after 500 ms


class VescEmulatorConfig(EmulatorConfig):
    node: Node | None = Field(default=None, description="The emulated drive's VESC ID; by default, the rig's.")
    serial_number: Annotated[str, Field(pattern=f"^{UUID}$")] | None = Field(
        default=None, description="The UUID that it reports, in hexadecimal; by default, the rig's."
    )
    version: Annotated[str, Field(pattern=r"^\d{1,2}\.\d\d$")] = Field(
        default="6.06", description="The firmware version that it reports."
    )
    motor_current: Current | None = Field(
        default=None, description="The stored Motor Current Max; by default, the rig's."
    )
    status_rate: Annotated[float, Unit("Hz", at_least=0)] | None = Field(
        default=None, description="The rate of its CAN status messages; by default the rig's, and 0 Hz on a new drive."
    )
    fet_temperature: Temperature = Field(default=24.0, description="The MOSFET temperature that it reports.")
    s_pid_min_erpm: Annotated[float, Unit("", at_least=0)] = Field(
        default=0.0, description="The speed loop's Minimum ERPM, which is 900 on a new drive."
    )
    s_pid_ramp_erpms_s: Annotated[float, Unit("", at_least=0)] = Field(
        default=0.0, description="The speed loop's ramp in ERPM/s, or 0 for none; it is 25000 on a new drive."
    )
    speed_lag: Time | None = Field(default=None, description="The lag of its speed estimate; by default, the rig's.")
    speed_loop_lags: bool = Field(
        default=False,
        description="Whether the speed loop uses the lagging PLL estimate, as on a new drive, or the fast one.",
    )
    sensor: Literal["encoder", "sensorless"] = Field(
        default="encoder", description="Whether the motor has an encoder or runs sensorless."
    )
    shuts_down: bool = Field(default=False, description="Whether the drive is set to turn off when idle.")

    factory_settings = {
        **{"watchdog": "1 s", "status_rate": "0 Hz", "s_pid_min_erpm": "900", "s_pid_ramp_erpms_s": "25000"},
        **{
            "speed_lag": f"{FACTORY_SPEED_LAG_S} s",
            "speed_loop_lags": "true",
            "sensor": "sensorless",
            "shuts_down": "true",
        },
    }


class VescConfig(Driver):
    pole_pairs: Annotated[Integer, Field(ge=1, le=127)] = Field(
        description="The motor's pole pairs, which convert the drive's electrical turns to shaft turns."
    )
    torque_constant: Annotated[float, Unit("N*m/A", above=0)] = Field(description="The torque for one ampere of Iq.")
    motor_current: Current | None = Field(
        default=None, description="The drive's Motor Current Max, which is required unless the axis is only observed."
    )
    speed_lag: Time = Field(
        default=FACTORY_SPEED_LAG_S,
        description="The lag of the drive's speed estimate, which is its Speed Tracker Kp divided by Ki.",
    )
    sensorless_below: Annotated[float, OutputUnit("rad/s", at_least=0)] = Field(
        default=0.0,
        description="A sensorless motor's open-loop speed at the output shaft, below which motion is unknown.",
    )
    node: Node | None = Field(default=None, description="On CAN, the drive's VESC ID, from 0 to 254.")
    host_id: Node | None = Field(
        default=None,
        description="On CAN, the unused id that the drive's replies go to; by default, (`node` + 128) mod 255.",
    )
    status_rate: Annotated[float, Unit("Hz", at_least=_SLOWEST_FEEDBACK_HZ)] | None = Field(
        default=None, description="On CAN, the rate of status messages 1 and 5, as set in the drive; by default, 50 Hz."
    )

    announces_reboot = True
    emulator_config = VescEmulatorConfig
    status_period_s = 2 * codec.SLOW_POLL_S
    watchdog_latches = False
    polls_feed_watchdog: ClassVar[bool] = False

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.feedback_rate < _SLOWEST_FEEDBACK_HZ:
            raise ConfigError("must be at least 10 Hz, since a VESC clears a fault after 500 ms.", "feedback_rate")
        if self.node is not None and self.host_id == self.node:
            raise ConfigError("is the drive's own `node`. Choose an id that nothing on the bus has.", "host_id")
        if self.motor_current and self.limit_a > self.motor_current * (1 + 1e-9):
            needed = f"needs {self.limit_a:.4g} A, more than the drive's motor_current of {self.motor_current:g} A"
            raise ConfigError(f"{needed}. Lower it.", "limits", "torque")
        if self.sensorless_below and not self.truth and math.isfinite(self.limits.position[0]):
            fix = "Give the axis a reference sensor (`truth`), or delete this limit."
            raise ConfigError(
                f"cannot be enforced, since a sensorless drive loses count at low speed. {fix}", "limits", "position"
            )
        return self

    @classmethod
    def upgrade_stored(cls, keys: dict[str, Any]) -> None:
        """Adapt the keys of a run stored by release 0.1.

        That release needed no `motor_current` on CAN, accepted any value with an external controller, and allowed
        `stop.brake` and `stop.park`.
        """
        for key in ("brake", "park"):
            (keys.get("stop") or {}).pop(key, None)
        if "motor_current" not in keys or (keys.get("node") is None and keys.get("role", "driven") != "driven"):
            torque_nm = parse_quantity(keys["limits"]["torque"]).value / float(keys.get("gear_ratio", 1))
            torque_nm *= read_lead(keys["lead"]) / math.tau if keys.get("lead") else 1.0
            keys["motor_current"] = f"{torque_nm / parse_quantity(keys['torque_constant']).to('N*m/A')!r} A"

    @property
    def client(self) -> VescClient:
        """The client for set-up. Reply fragments do not identify their sender, so each drive has its own host id."""
        default_id = ((self.node or 0) + 128) % BROADCAST_NODE
        return VescClient(self.node, default_id if self.host_id is None else self.host_id)

    @property
    def limit_a(self) -> float:
        return self.limits.torque / self.gear_ratio / self.torque_constant

    @property
    def status_hz(self) -> float:
        return self.status_rate or DEFAULT_STATUS_HZ

    def check_link(self, link: Link) -> None:
        is_can = link.carries == "can"
        if is_can and self.node is None:
            raise ConfigError("is missing. On CAN, give the drive's VESC ID.", "node")
        for key in () if is_can else ("node", "host_id", "status_rate"):
            if getattr(self, key) is not None:
                raise ConfigError(f"has no use on a {link.interface} link. Delete it.", key)
        if self.motor_current is None and self.role != "observed":
            raise ConfigError(
                "is missing. Give the drive's Motor Current Max, such as 60 A, so that no run can raise it.",
                "motor_current",
            )
        if not is_can and self.role != "driven" and self.limit_a * LIMIT_ROUNDING < (self.motor_current or 0):
            cause = (
                "must equal the current at the torque limit, or an external controller's speed commands over UART "
                "would get less torque"
            )
            fix = f"Write {self.limit_a:.4g} A, and set a real drive's Motor Current Max to the same."
            raise ConfigError(f"{cause}. {fix}", "motor_current")
