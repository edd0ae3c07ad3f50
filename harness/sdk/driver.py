"""The keys that every axis has, and what a driver must supply. Provisional for third parties."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from numpy.typing import ArrayLike

from twinrig.config.fields import Config, Duration, Label, Time, Unit
from twinrig.loop.axis import DRIVE_LIMITS, Mode
from twinrig.loop.block import Block
from twinrig.loop.io.frames import Message
from twinrig.loop.procedure import Procedure
from twinrig.sdk.limits import Limits, Stop
from twinrig.sdk.link import Finding, FramingPair, Link
from twinrig.util.errors import ConfigError

HazardName = Literal["broadcast", "raised_limit", "save", "reboot", "readdress", "configure", "unknown"]
WATCHDOG_TOLERANCE = 1.2  # a drive's watchdog may be this many times as slow as the rig says
_LOOP_GAIN = re.compile(r"(gain|[._ ]k[pid])$", re.IGNORECASE)
CURRENT_NOISE_A = 0.5  # the peaks of an unfiltered current measurement


class EmulatorConfig(Config):
    """An emulated controller's own settings, under an axis's `emulator:`. Unset ones are as the rig declares them."""

    watchdog: Time | None = None  # 0 s turns it off
    serial_number: str | None = None
    boot_time: Time = 0.3
    settings: Literal["commissioned", "factory"] = "commissioned"

    factory_settings: ClassVar[Mapping[str, Any]] = {"watchdog": "0 s"}  # the keys that differ on a new drive


@dataclass(frozen=True)
class DeviceIdentity:
    model: str
    firmware: str
    serial_number: str | None = None
    is_emulator: bool = False
    streams_feedback: bool = False  # whether it reports its motion without being asked


@dataclass(frozen=True)
class DriverBlocks:
    """The first memory of each is a queue of frames; `firmware` has two, incoming and outgoing. Any further memories
    are the driver's `tables`. The fields that they may read and write are listed in `twinrig.loop.axis`."""

    decode_feedback: Block
    encode: Block
    decode_commands: Block
    firmware: Block
    report: Block | None = None  # for a firmware that answers after its motor has moved, not before
    after_all: Block | None = None  # runs once for each link, after the `encode` of all its axes: for SYNC, say
    mark_hazards: Block | None = None  # for a gateway: sets `hazards` in each frame of the controller's
    tables: Sequence[ArrayLike] = ()
    extra_signals: Mapping[str, str] = field(default_factory=dict)  # further outputs of `decode_feedback`
    unmodelled_signals: Collection[str] = ()  # those of them that `firmware` only fills in


@dataclass(frozen=True)
class SetpointField:
    """What a protocol can carry of one setpoint, in SI at the drive's shaft."""

    low: float = -math.inf
    high: float = math.inf
    step: float = 0.0


NOT_CARRIED = SetpointField(0.0, 0.0)


@dataclass(frozen=True)
class Traffic:
    message: Message
    per_s: float
    from_drive: bool = False


class Driver(Config):
    """An axis in a rig file. A driver subclasses this, adds its own keys, and registers under `twinrig.drivers`."""

    driver: str
    link: str | None = None
    role: Literal["driven", "served", "gateway", "observed"] = "driven"
    ecu_link: str | None = None  # a gateway's link to the controller outside
    gateway_allows: list[HazardName] = []  # kinds of frame that a gateway would otherwise block
    serial_number: str | None = None
    watchdog: Duration | None = None
    watchdog_waiver: Label | None = None
    gear_ratio: Annotated[float, Unit("", above=0)] = 1.0  # turns of the drive's shaft for one of the output
    direction: Literal["forward", "reverse"] = "forward"
    origin: Literal["start", "drive"] | None = None
    feedback_rate: Annotated[float, Unit("Hz", above=0)] = math.inf  # at most the scenario's rate
    limits: Limits
    stop: Stop = Stop()
    truth: str | None = None  # a sensor that takes the place of the drive's own readback
    shaft: str | None = None  # the axis whose shaft this motor is on too, as a dynamometer is
    configure: dict[str, str] = {}  # device parameters to set for the run, in the device's own units
    snapshot: list[str] = []  # further ones to keep a record of
    adjustable: list[str] = []  # those that a test may change, besides the loop gains
    twin: dict[str, Any] | None = None
    emulator: dict[str, Any] = {}

    emulator_config: ClassVar[type[EmulatorConfig]] = EmulatorConfig
    status_period_s: ClassVar[float] = 0.0  # the longest that a healthy drive takes to report its state
    watchdog_latches: ClassVar[bool] = True  # if not, the next setpoint clears a trip
    announces_reboot: ClassVar[bool] = False  # by counting `reboots`; if not, one is inferred from a silence
    needs_arming: ClassVar[bool] = True
    fd_timing: ClassVar[str] = ""  # the `ip link` arguments for the bit timing that it needs on SocketCAN
    exact_position_rad: ClassVar[float] = math.inf  # at the drive's shaft; beyond it, positions lose resolution

    @property
    def as_written(self) -> "Driver":
        """The axis as the rig file gives it, where a simulated one stands in for it."""
        return self

    @property
    def is_controlled(self) -> bool:
        return self.role in ("driven", "gateway")

    @property
    def controller_link(self) -> str | None:
        """The link on which twinrig is the drive."""
        return self.link if self.role == "served" else self.ecu_link

    @property
    def tapers_torque(self) -> bool:
        """Whether torque mode fades as the speed nears its limit."""
        return False

    @property
    def modes(self) -> frozenset[Mode]:
        return frozenset({Mode.TORQUE, Mode.VELOCITY, Mode.POSITION})

    @property
    def hold_mode(self) -> Mode:
        """The mode in which `encode` holds a load still. It is NONE if the drive cannot."""
        return Mode.NONE

    @property
    def feedback_lag_s(self) -> float:
        """By how much the drive's own estimate of its speed lags the shaft."""
        return 0.0

    @property
    def velocity_delay_s(self) -> float:
        """By how much the decoded velocity still lags the decoded torque, once that lag has been corrected."""
        return 0.0

    @classmethod
    def upgrade_stored(cls, keys: dict[str, Any]) -> None:
        """Make an axis that an earlier release stored acceptable. That rig is only analysed or run in virtual time."""

    @property
    def min_measured_speed(self) -> float:
        """Below this, in rad/s at the output, the drive's speed and position are not the shaft's."""
        return 0.0

    @property
    def torque_noise(self) -> float:
        """The peaks of the noise on its reported torque, in N*m at its own shaft."""
        return CURRENT_NOISE_A * (getattr(self, "torque_constant", None) or 0.0)

    @property
    def trip_torque(self) -> float:
        """The reported torque that ends a run. Unless the rig gives a tolerance, that allows for the noise."""
        tolerance, is_given = self.limits.torque_tolerance, "torque_tolerance" in self.limits.model_fields_set
        noise = 0.0 if is_given else self.torque_noise * self.gear_ratio
        return self.limits.torque + max(tolerance * self.limits.torque, noise)

    @property
    def gain_limits(self) -> dict[str, float]:
        """The most `kp` and `kd` that a command may ask for, at the output shaft."""
        return {"kp": self.limits.max_kp, "kd": self.limits.max_kd}

    @property
    def largest_burst(self) -> int:
        """The most frames that it writes in one tick."""
        return sum(not flow.from_drive for flow in self.traffic(1.0, 1.0))

    @property
    def motion_rate_hz(self) -> float:
        """How often position and velocity are reported, if the scenario's rate allows."""
        return self.feedback_rate

    @property
    def sent_limits(self) -> frozenset[str]:
        """The rig's limits that the drive is told, and so applies in its own control loops."""
        return frozenset(DRIVE_LIMITS)

    def setpoint_fields(self, mode: Mode) -> Mapping[str, SetpointField]:
        """Return the setpoints that the protocol bounds, rounds or lacks in that mode."""
        return {}

    def loop_gains(self, mode: Mode) -> Mapping[str, float]:
        """Return the gains that the rig sets in the drive, under a twin's names and at the output shaft."""
        return {}

    @property
    def ratio(self) -> float:
        """The drive's motion over the output's."""
        return self.gear_ratio if self.direction == "forward" else -self.gear_ratio

    @property
    def zeroes_position(self) -> bool:
        """Position limits and a park pose are about the machine, so with them the drive's own origin is kept."""
        return self.origin == "start" if self.origin else math.isinf(self.limits.position[0]) and not self.stop.park

    @property
    def address(self) -> str:
        """What tells it from other axes on its link."""
        return ""

    @property
    def polls_feed_watchdog(self) -> bool:
        """True unless it is known that they do not."""
        return True

    @property
    def may_stream_feedback(self) -> bool:
        return False

    def check_link(self, link: Link) -> None:
        """Raises Problem if the protocol cannot run over it."""
        if link.carries != "can":
            raise ConfigError(f"is a {link.interface} link, but {self.driver} needs CAN.", "link")

    def framing(self) -> FramingPair | None:
        """For a protocol of its own on a link that carries plain bytes."""
        return None

    def blocks(self) -> DriverBlocks:
        raise NotImplementedError

    def constants(self) -> Mapping[str, float]:
        """Parameters of the blocks. The harness adds `axis`, `watchdog_s` and `poll_every` (in ticks)."""
        return {}

    def firmware_constants(self, firmware: Any) -> Mapping[str, float]:
        """Parameters of the firmware block. The harness adds `axis` and `watchdog_s`."""
        return self.constants()

    def firmware_tables(self, firmware: Any) -> Sequence[ArrayLike]:
        """The memories of the firmware block, after its two queues."""
        return self.blocks().tables

    def traffic(self, rate_hz: float, poll_hz: float) -> list[Traffic]:
        """What a run puts on the link, in both directions."""
        return []

    def owns_frame(self, message: Message) -> bool:
        """Whether the id is one of this axis's protocol, and so not for a test to send. True unless known not to be."""
        return True

    def describe_error(self, code: int) -> str:
        return f"{code:#x}"

    def identify(self) -> Procedure[DeviceIdentity]:
        """With read-only queries. Raises Refusal if the device is absent, deaf, or not of this family."""
        raise NotImplementedError

    def probe(self) -> Procedure[bool]:
        """One read-only question, and whether it was answered."""
        raise NotImplementedError

    def survey(self, heard: Sequence[Message]) -> Iterator[Finding]:
        """What `doctor` can tell from listening."""
        yield from ()

    def wake(self) -> Procedure[bool]:
        """Send harmless queries to a drive that may be silent until it has seen some. Returns whether it spoke."""
        yield from ()
        return False

    def check_settings(self) -> Procedure[list[Finding]]:
        """Read the drive's settings, and list all that a run cannot work with. `configure:` counts as applied."""
        yield from ()
        return []

    def examine_watchdog(self, timeout_s: float | None, fix: str) -> Iterator[Finding]:
        """Compare the drive's own timeout with the rig's. It is 0 if it is off, and None if it cannot be read."""
        if timeout_s is None or not self.watchdog or self.watchdog_waiver:
            return
        if not 0 < timeout_s <= WATCHDOG_TOLERANCE * self.watchdog:
            found = "its watchdog is off or too slow, so a dead host would leave the motor running"
            yield Finding("problem", "watchdog", found, fix)

    def is_loop_gain(self, parameter: str) -> bool:
        return bool(_LOOP_GAIN.search(parameter))

    def check_test_may_set(self, parameter: str) -> None:
        """Raises Problem unless it is a loop gain or is listed, since any other setting may be a safeguard."""
        if not (self.is_loop_gain(parameter) or parameter in self.adjustable):
            fix = "Set it under the rig's `configure:`, or list it under the axis's `adjustable`."
            raise ConfigError(f"may be a safeguard, so a test cannot change it. {fix}")

    def check_parameter(self, name: str, value: str | None) -> None:
        """Raises Problem unless the parameter can be read, and with a `value` written. No port is open yet."""
        raise ConfigError(f"cannot be used: the {self.driver} driver has no access to parameters here.")

    def read_parameter(self, name: str) -> Procedure[str]:
        """As text that `write_parameter` would take. Raises Refusal."""
        raise NotImplementedError

    def write_parameter(self, name: str, value: str) -> Procedure[None]:
        """Never to the device's flash. Raises Refusal."""
        raise NotImplementedError

    def prepare(self) -> Procedure[None]:
        """Make every setpoint neutral, and write the rig's limits. Yields `Remember` before it changes a setting."""
        yield from ()

    def read_setting(self, name: str) -> Procedure[str]:
        """Read a parameter, or a setting that `prepare` had remembered with its new values. Raises Refusal."""
        return self.read_parameter(name)

    def restore_setting(self, name: str, value: str) -> Procedure[None]:
        """Write back and verify a parameter, or a setting that `prepare` had remembered. Raises Refusal."""
        yield from self.write_parameter(name, value)

    def zero_position(self) -> Procedure[bool]:
        """Make the idle drive count from 0 at its present position. Returns False if it cannot."""
        yield from ()
        return False

    def clear_errors(self) -> Procedure[None]:
        """Must never enable the drive."""
        yield from ()

    def enable(self) -> Procedure[None]:
        """Ask for power, while the tick sends zero torque. The harness waits for readback to confirm it."""
        yield from ()

    def explain_refusal(self) -> Procedure[str]:
        """Why it stays disabled, where the drive has a word for that beside its error code."""
        yield from ()
        return ""
