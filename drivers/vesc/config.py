"""The rig file keys of a VESC and of its emulator."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from twinrig.config.fields import Integer, Temperature, Time, Unit
from twinrig.config.units import parse_quantity
from twinrig.drivers.vesc import codec
from twinrig.drivers.vesc.client import VescClient
from twinrig.drivers.vesc.protocol import BROADCAST_NODE
from twinrig.loop.axis import LIMIT_ROUNDING
from twinrig.sdk.driver import Driver, EmulatorConfig
from twinrig.sdk.link import Link
from twinrig.util.errors import ConfigError

Node = Annotated[Integer, Field(ge=0, lt=BROADCAST_NODE)]
Current = Annotated[float, Unit("A", above=0)]
UUID = "[0-9A-Fa-f]{1,24}"
DEFAULT_STATUS_HZ = 50.0
FACTORY_SPEED_LAG_S = 2000 / 30000  # kp / ki of the speed tracker (PLL)
_SLOWEST_FEEDBACK_HZ = 10.0  # a fault clears itself after 500 ms


class VescEmulatorConfig(EmulatorConfig):
    node: Node | None = None
    serial_number: Annotated[str, Field(pattern=f"^{UUID}$")] | None = None
    version: Annotated[str, Field(pattern=r"^\d{1,2}\.\d\d$")] = "6.06"
    motor_current: Current | None = None
    status_rate: Annotated[float, Unit("Hz", at_least=0)] | None = None  # the factory default is 0 Hz
    fet_temperature: Temperature = 24.0
    s_pid_min_erpm: Annotated[float, Unit("", at_least=0)] = 0.0  # the factory default is 900
    s_pid_ramp_erpms_s: Annotated[float, Unit("", at_least=0)] = 0.0  # 0 is no ramp; the factory default is 25000
    speed_lag: Time | None = None
    speed_loop_lags: bool = False  # whether the speed loop uses the PLL (factory default) or the fast estimate
    sensor: Literal["encoder", "sensorless"] = "encoder"
    shuts_down: bool = False  # whether it is set to turn off when idle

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
    pole_pairs: Annotated[Integer, Field(ge=1, le=127)]
    torque_constant: Annotated[float, Unit("N*m/A", above=0)]
    motor_current: Current | None = None  # the drive's Motor Current Max
    speed_lag: Time = FACTORY_SPEED_LAG_S
    sensorless_below: Annotated[float, Unit("rad/s", at_least=0)] = 0.0  # the open-loop speed, at the output shaft
    node: Node | None = None
    host_id: Node | None = None  # CAN only: the id that tunnelled replies are sent to
    status_rate: Annotated[float, Unit("Hz", at_least=_SLOWEST_FEEDBACK_HZ)] | None = (
        None  # CAN only: as set in the drive
    )

    announces_reboot = True
    emulator_config = VescEmulatorConfig
    status_period_s = 2 * codec.SLOW_POLL_S
    watchdog_latches = False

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
            torque_nm = parse_quantity(keys["limits"]["torque"]).to("N*m") / float(keys.get("gear_ratio", 1))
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
