"""The base class of drivers, with the keys that every axis has."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

from numpy.typing import ArrayLike
from pydantic import Field, model_validator

from twinrig.config.fields import Config, Duration, Label, Lead, Time, Unit, read_lead
from twinrig.config.motion import reading_axis, travel_being_read, unit_for
from twinrig.loop.axis import DRIVE_LIMITS, Mode
from twinrig.loop.block import Block
from twinrig.loop.io.frames import Frame, Message
from twinrig.loop.procedure import DeviceError, Procedure
from twinrig.sdk.can_ids import IdClaim
from twinrig.sdk.discovery import Discovery
from twinrig.sdk.limits import Limits, Stop
from twinrig.sdk.link import MAX_LOAD, Finding, FramingPair, Link
from twinrig.util.errors import ConfigError

HazardName = Literal["broadcast", "raised_limit", "save", "reboot", "readdress", "configure", "unknown"]
WATCHDOG_TOLERANCE = 1.2  # a drive's watchdog may be this many times as slow as the rig says
_LOOP_GAIN = re.compile(r"(gain|[._ ]k[pid])$", re.IGNORECASE)
# (frame, draw from 0 to 1) damages a frame so that its receiver must reject it. It returns False if it cannot.
Corrupter = Callable[[Frame, float], bool]
CURRENT_NOISE_A = 0.5  # the peaks of an unfiltered current measurement


class EmulatorConfig(Config):
    """An emulated drive's own settings, under an axis's `emulator:`. Those left out match the rig's."""

    watchdog: Time | None = Field(
        default=None,
        description="The emulated drive's watchdog time-out, which `0 s` turns off; by default, the rig's.",
    )
    serial_number: str | None = Field(
        default=None, description="The serial number that it reports; by default, the rig's."
    )
    boot_time: Time = Field(default=0.3, description="The time that the drive takes to restart after a power cycle.")
    settings: Literal["commissioned", "factory"] = Field(
        default="commissioned", description="Whether the drive starts set up for the rig, or with its factory settings."
    )

    factory_settings: ClassVar[Mapping[str, Any]] = {"watchdog": "0 s"}  # the keys that differ on a new drive
    has_own_loop: ClassVar[bool] = False  # whether its firmware closes the loops, and ignores the motor's loop gains


@dataclass(frozen=True)
class DeviceIdentity:
    """The result of `Driver.identify`."""

    model: str
    firmware: str
    serial_number: str | None = None
    is_emulator: bool = False
    streams_feedback: bool = False  # whether it reports its motion without being polled


@dataclass(frozen=True)
class DriverBlocks:
    """A driver's blocks. `twinrig.loop.axis` lists the fields that they may read and write.

    The first memory of each is a queue of frames, and `firmware` has two: incoming and outgoing. Any further memories
    are the `tables`.
    """

    decode_feedback: Block
    encode: Block
    decode_commands: Block
    firmware: Block
    report: Block | None = None  # for a firmware that replies after its motor has moved, not before
    mark_hazards: Block | None = None  # for a gateway: sets `hazards` in each of the controller's frames
    tables: Sequence[ArrayLike] = ()
    extra_signals: Mapping[str, str] = field(default_factory=dict)  # further outputs of `decode_feedback`
    unmodelled_signals: Collection[str] = ()  # extra signals for which `firmware` sends only filler


@dataclass(frozen=True)
class SetpointField:
    """The range and resolution that a protocol has for one setpoint, in SI at the drive's shaft."""

    low: float = -math.inf
    high: float = math.inf
    step: float = 0.0


NOT_CARRIED = SetpointField(0.0, 0.0)


@dataclass(frozen=True)
class Traffic:
    """A message that is on the link during a run, and its rate."""

    message: Message
    per_s: float
    from_drive: bool = False
    is_shared: bool = False  # whether the link carries it only once, however many axes list it


class Driver(Config):
    """An axis in a rig file. A driver subclasses this, adds its own keys, and registers under `twinrig.drivers`."""

    driver: str = Field(description="The name of the driver, or `direct` for a simulated axis.")
    link: str | None = Field(
        default=None, description="The link that the drive is on, which every driver but `direct` needs."
    )
    role: Literal["driven", "served", "gateway", "observed"] = Field(
        default="driven",
        description="Whether twinrig drives the axis, or emulates, relays or observes it for an external controller.",
    )
    ecu_link: str | None = Field(default=None, description="A gateway's link to the external controller.")
    gateway_allows: list[HazardName] = Field(
        default=[], description="The kinds of frame that a gateway forwards although it would normally block them."
    )
    serial_number: str | None = Field(
        default=None, description="The drive's serial number; if it is given, any other device is refused."
    )
    watchdog: Duration | None = Field(
        default=None, description="The watchdog time-out that is set in the drive, which is tested before any motion."
    )
    watchdog_waiver: Label | None = Field(
        default=None, description="The reason for skipping the watchdog test, which every run records."
    )
    gear_ratio: Annotated[float, Unit("", above=0)] = Field(
        default=1.0, description="The turns of the drive's shaft for one turn of the output shaft."
    )
    lead: Lead | None = Field(
        default=None,
        description="The travel for one turn of the output shaft, such as `10 mm`, which makes the axis linear.",
    )
    direction: Literal["forward", "reverse"] = Field(
        default="forward", description="Whether the output shaft counts in the drive's direction, or in reverse."
    )
    origin: Literal["start", "drive"] | None = Field(
        default=None,
        description="Where position 0 is; by default the drive's zero if there are position limits, else the start.",
    )
    feedback_rate: Annotated[float, Unit("Hz", above=0)] = Field(
        default=math.inf,
        description="The rate at which the drive is polled; by default, and at most, the scenario's rate.",
    )
    limits: Limits = Field(description="The limits at the output shaft, which no scenario or fault can raise.")
    stop: Stop = Field(default=Stop(), description="How the axis is stopped at the end of a run.")
    truth: str | None = Field(
        default=None,
        description="The reference sensor that limits, checks and the stop use in place of the drive's feedback.",
    )
    shaft: str | None = Field(default=None, description="The axis whose shaft this motor shares, as in a dynamometer.")
    joint: str | None = Field(
        default=None, description="The joint of the rig's plant that the axis drives; by default, that of its own name."
    )
    configure: dict[str, str] = Field(
        default={},
        description="Drive parameters to set for the run and restore afterwards, in the drive's names and units.",
    )
    snapshot: list[str] = Field(default=[], description="Further drive parameters to record with the run.")
    adjustable: list[str] = Field(
        default=[], description="Drive parameters that a test may change, besides the loop gains."
    )
    twin: dict[str, Any] | None = Field(
        default=None, description="The model of the axis, without which it has no prediction and cannot be simulated."
    )
    emulator: dict[str, Any] = Field(
        default={},
        description="The emulated drive's settings and motor, which default to those of the rig and the twin.",
    )

    emulator_config: ClassVar[type[EmulatorConfig]] = EmulatorConfig
    needs_link: ClassVar[Literal["can", "bytes"]] = "can"  # what its link must carry
    status_period_s: ClassVar[float] = 0.0  # the longest that a healthy drive takes to report its state
    watchdog_latches: ClassVar[bool] = True  # if not, the next setpoint clears a trip
    announces_reboot: ClassVar[bool] = False  # by counting `reboots`; if not, one is inferred from a silence
    has_setpoint_in_id: ClassVar[bool] = False  # if so, a fault cannot replace a command's content
    needs_arming: ClassVar[bool] = True
    driven_only_reason: ClassVar[str] = ""  # why no external controller can command it, if that is so
    discovery: ClassVar[type[Discovery] | None] = None  # how `twinrig scan` finds its devices
    ignored_ids: ClassVar[Collection[int]] = ()  # 11-bit ids among `claimed_ids` that are known to have no effect
    fd_timing: ClassVar[str] = ""  # the `ip link` arguments for the drive's CAN FD bit timing on SocketCAN
    exact_position_rad: ClassVar[float] = math.inf  # at the drive's shaft; beyond it, positions lose resolution

    @model_validator(mode="wrap")
    @classmethod
    def _read_motion(cls, given: object, validate: Callable[[object], Self]) -> Self:
        """Read a linear axis's keys in linear units, and make its `gear_ratio` the drive's radians for one metre.

        A driver therefore converts between the drive and the output in the same way on any axis.
        """
        if not isinstance(given, dict):
            return validate(given)
        try:
            travel = travel_being_read() if given.get("lead") is None else read_lead(given["lead"]) / math.tau
        except ConfigError as error:
            raise ConfigError(str(error), "lead") from None
        with reading_axis(travel):
            axis = validate({"stop": {}, **given} if travel else given)
        if axis.lead:
            vars(axis)["gear_ratio"] *= math.tau / axis.lead
        return axis

    @property
    def travel_m_per_rad(self) -> float | None:
        """The travel for one radian of the output shaft, or None on a rotary axis."""
        return self.limits.travel_m_per_rad

    @property
    def is_linear(self) -> bool:
        return self.travel_m_per_rad is not None

    def unit(self, rotary_unit: str) -> str:
        """Return the unit that a quantity at the output has on this axis, such as N for N*m on a linear one."""
        return unit_for(rotary_unit, self.is_linear)

    @property
    def as_written(self) -> "Driver":
        """The axis as the rig file gives it. That differs only for a simulated axis that replaces it."""
        return self

    @property
    def is_controlled(self) -> bool:
        """Whether twinrig arms this axis, and so must stop it."""
        return self.role in ("driven", "gateway")

    @property
    def controller_link(self) -> str | None:
        """The link to the external controller, on which twinrig acts as the drive."""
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
        """The mode in which `encode` holds a load still, or NONE if the drive cannot do that."""
        return Mode.NONE

    @property
    def feedback_lag_s(self) -> float:
        """The lag of the drive's velocity estimate behind the shaft."""
        return 0.0

    @property
    def velocity_delay_s(self) -> float:
        """The remaining delay of the decoded velocity behind the decoded torque, after that lag is corrected."""
        return 0.0

    @classmethod
    def upgrade_stored(cls, keys: dict[str, Any]) -> None:
        """Update, in place, an axis that an earlier release stored.

        Such a rig is only analysed or run in virtual time.
        """

    @property
    def min_measured_speed(self) -> float:
        """The output speed in rad/s below which the drive's reported speed and position are unreliable."""
        return 0.0

    @property
    def torque_per_ampere(self) -> float | None:
        """The torque constant that the rig gives, at the drive's shaft."""
        return getattr(self, "torque_constant", None)

    @property
    def unreported_signals(self) -> Sequence[str]:
        """The signals, such as `error`, that get a value although the drive does not report them."""
        return ()

    @property
    def torque_noise(self) -> float:
        """The peak noise of the reported torque, in N*m at the drive's shaft."""
        return CURRENT_NOISE_A * (getattr(self, "torque_constant", None) or 0.0)

    @property
    def trip_torque(self) -> float:
        """The reported torque that trips the run. It allows for noise, unless the rig gives a tolerance."""
        tolerance, is_given = self.limits.torque_tolerance, "torque_tolerance" in self.limits.model_fields_set
        noise = 0.0 if is_given else self.torque_noise * self.gear_ratio
        return self.limits.torque + max(tolerance * self.limits.torque, noise)

    @property
    def gain_limits(self) -> dict[str, float]:
        """The largest `kp` and `kd` that a command may have, at the output shaft."""
        return {"kp": self.limits.max_kp, "kd": self.limits.max_kd}

    def greatest_gain(self, name: str) -> float:
        """Return the largest `kp` or `kd` that both the rig's limits and the protocol allow, at the output shaft."""
        carried = self.setpoint_fields(Mode.IMPEDANCE).get(name, SetpointField())
        return min(self.gain_limits[name], carried.high * self.gear_ratio**2)

    @property
    def largest_burst(self) -> int:
        """The most frames that the driver sends in one tick."""
        return sum(not flow.from_drive for flow in self.traffic(1.0, 1.0))

    @property
    def max_load(self) -> float:
        """The share of the link that `traffic` may take. The rest is for the stop, and for ticks above the mean."""
        return MAX_LOAD

    @property
    def motion_rate_hz(self) -> float:
        """The rate at which position and velocity are reported, if the scenario's rate allows it."""
        return self.feedback_rate

    @property
    def sent_limits(self) -> frozenset[str]:
        """The rig's limits that are sent to the drive, which then applies them in its own control loops."""
        return frozenset(DRIVE_LIMITS)

    def setpoint_fields(self, mode: Mode) -> Mapping[str, SetpointField]:
        """Return the setpoints that the protocol bounds, rounds or lacks in that mode."""
        return {}

    def loop_gains(self, mode: Mode) -> Mapping[str, float]:
        """Return the gains that the rig sets in the drive, under a twin's names and at the output shaft."""
        return {}

    def keeps_integral(self, before: Mode, after: Mode) -> bool:
        """Whether the drive's integrator keeps its torque in that change of mode. If not, it is fed forward."""
        return {before, after} == {Mode.VELOCITY, Mode.POSITION}

    @property
    def ratio(self) -> float:
        """The drive's motion divided by the output's. It is negative for a reversed axis."""
        return self.gear_ratio if self.direction == "forward" else -self.gear_ratio

    @property
    def zeroes_position(self) -> bool:
        """Whether positions count from the start of the run.

        Position limits and a park position refer to the equipment, so with them the drive's own origin is the default.
        """
        return self.origin == "start" if self.origin else math.isinf(self.limits.position[0]) and not self.stop.park

    @property
    def address(self) -> str:
        """The address that distinguishes this axis from the others on its link."""
        return ""

    @property
    def polls_feed_watchdog(self) -> bool:
        """Whether polls feed the drive's watchdog. True unless they are known not to."""
        return True

    @property
    def may_stream_feedback(self) -> bool:
        """Whether the drive can be set up to send feedback without being polled."""
        return False

    @property
    def needs_idle_keep_alive(self) -> bool:
        """Whether a disabled drive may time out, or lose its feedback, unless it gets keep-alives."""
        return True

    @property
    def needs_last_resort(self) -> bool:
        """Whether the motor would turn for ever if the host died, so that the rig must be able to cut its power."""
        return False

    def known_problems(self) -> list[Finding]:
        """Return the rig's limits that this drive cannot reach. `sim` refuses them, or it would show a better drive."""
        return []

    def check_link(self, link: Link) -> None:
        """Raise ConfigError if the protocol cannot run over the link."""
        if link.carries != self.needs_link:
            needed = "CAN" if self.needs_link == "can" else "`interface: serial`"
            raise ConfigError(f"is a {link.interface} link, but {self.driver} needs {needed}.", "link")

    def framing(self) -> FramingPair | None:
        """Return the protocol's own framing, for a link that carries plain bytes."""
        return None

    def blocks(self) -> DriverBlocks:
        raise NotImplementedError

    def constants(self) -> Mapping[str, float]:
        """Return the parameters of the blocks.

        The harness adds `axis`, `watchdog_s`, `poll_every` (in ticks) and `own_frames_only`. That is 1 where
        `decode_commands` gets the frames of all axes before `BusDriver.combine` has merged them.
        """
        return {}

    def firmware_constants(self, firmware: Any) -> Mapping[str, float]:
        """Return the parameters of the firmware block. The harness adds `axis` and `watchdog_s`.

        `firmware` is an instance of this driver's `emulator_config`.
        """
        return self.constants()

    def firmware_keys(self, firmware: EmulatorConfig) -> dict[str, float]:
        """Return the numbers and flags among the keys of `emulator_config`. A key that is None is left out."""
        values = ((name, getattr(firmware, name)) for name in self.emulator_config.model_fields)
        return {name: value for name, value in values if isinstance(value, int | float)}

    def firmware_tables(self, firmware: Any) -> Sequence[ArrayLike]:
        """Return the memories of the firmware block that follow its two queues."""
        return self.blocks().tables

    def traffic(self, rate_hz: float, poll_hz: float) -> list[Traffic]:
        """Return the messages that a run puts on the link, in both directions."""
        return []

    def claimed_ids(self) -> IdClaim | None:
        """Return the CAN ids that the drive sends or responds to, or None if they are unknown."""
        return None

    def owns_frame(self, message: Message) -> bool:
        """Whether the id belongs to this axis's protocol, so that a test must not send it. True unless known not to."""
        claim = self.claimed_ids()
        return claim is None or claim.matches(message)

    def corrupter(self) -> Corrupter | None:
        """Return the compiled function with which `corruption` damages a frame on a serial link.

        Return None if the protocol has no checksum, since the drive could then accept a wrong value.
        """
        return None

    def describe_error(self, code: int) -> str:
        return f"{code:#x}"

    def identify(self) -> Procedure[DeviceIdentity]:
        """Identify the device with read-only queries.

        Raise DeviceError if it is absent, does not reply, or is of another family.
        """
        raise NotImplementedError

    def probe(self) -> Procedure[bool]:
        """Send one read-only query, and return whether it got a reply."""
        raise NotImplementedError

    def scan_bus(self, received: Sequence[Message]) -> Iterator[Finding]:
        """Yield findings for `twinrig doctor` from frames that were received without sending any."""
        yield from ()

    def wake(self) -> Procedure[bool]:
        """Send harmless queries to a drive that may stay silent until it gets some. Return whether it replied."""
        yield from ()
        return False

    def check_settings(self) -> Procedure[list[Finding]]:
        """Read the drive's settings, and list those that would prevent a run. `configure:` counts as applied."""
        yield from ()
        return []

    def examine_watchdog(self, timeout_s: float | None, fix: str) -> Iterator[Finding]:
        """Compare the drive's watchdog with the rig's. `timeout_s` is 0 if it is off, and None if it is unreadable."""
        if timeout_s is None or not self.watchdog or self.watchdog_waiver:
            return
        if not 0 < timeout_s <= WATCHDOG_TOLERANCE * self.watchdog:
            found = "its watchdog is off or too slow, so a host failure would leave the motor running"
            yield Finding("problem", "watchdog", found, fix)

    def check_watchdog_setting(self, name: str, value: str) -> None:
        """Refuse a time-out, in seconds, that would weaken the watchdog. That is tested only before arming."""
        if self.watchdog and not 0 < float(value) <= self.watchdog * (1 + 1e-6):
            allowed = f"above 0, and at most the rig's `watchdog`, {self.watchdog:g} s"
            raise ConfigError(f"cannot be {value}: {name} must be {allowed}.")

    def values_in_run(self, names: Iterable[str]) -> Procedure[dict[str, str]]:
        """Return each parameter's value from `configure:`, or else from the drive. Unreadable ones are left out."""
        values = {}
        for name in names:
            with suppress(DeviceError):
                values[name] = self.configure.get(name) or (yield from self.read_parameter(name))
        return values

    def is_loop_gain(self, parameter: str) -> bool:
        return bool(_LOOP_GAIN.search(parameter))

    def check_test_may_set(self, parameter: str) -> None:
        """Raise ConfigError unless the parameter is a loop gain or is `adjustable`. Any other may be a safeguard."""
        if not (self.is_loop_gain(parameter) or parameter in self.adjustable):
            fix = "Set it under the rig's `configure:`, or list it under the axis's `adjustable`."
            raise ConfigError(f"may be a safeguard, so a test cannot change it. {fix}")

    def check_parameter(self, name: str, value: str | None) -> None:
        """Raise ConfigError unless the parameter can be read, and `value` written if given. No port is open yet."""
        raise ConfigError(f"cannot be used: the {self.driver} driver has no access to parameters here.")

    def read_parameter(self, name: str) -> Procedure[str]:
        """Return a parameter's value as text that `write_parameter` accepts. Raise DeviceError on failure."""
        raise NotImplementedError

    def write_parameter(self, name: str, value: str) -> Procedure[None]:
        """Write a parameter, never to the device's flash. Raise DeviceError on failure."""
        raise NotImplementedError

    def prepare(self) -> Procedure[None]:
        """Zero every setpoint and write the rig's limits. Yield `Remember` before changing any setting."""
        yield from ()

    def read_setting(self, name: str) -> Procedure[str]:
        """Read a parameter, or a setting that `prepare` remembered with its new values.

        Raise DeviceError on failure.
        """
        return self.read_parameter(name)

    def restore_setting(self, name: str, value: str) -> Procedure[None]:
        """Write back and verify a parameter, or a setting that `prepare` remembered. Raise DeviceError on failure."""
        yield from self.write_parameter(name, value)

    def zero_position(self) -> Procedure[bool]:
        """Make the idle drive count from 0 at its present position. Return False if it cannot."""
        yield from ()
        return False

    def clear_errors(self) -> Procedure[None]:
        """Clear the drive's errors. This must never enable the drive."""
        yield from ()

    def enable(self) -> Procedure[None]:
        """Request that the drive enables, while the tick sends zero torque. Feedback must then confirm it."""
        yield from ()

    def explain_disabled(self) -> Procedure[str]:
        """Return the reason that the drive stays disabled, if it reports one besides its error code."""
        yield from ()
        return ""
