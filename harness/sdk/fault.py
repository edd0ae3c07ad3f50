"""Base classes and records for writing a fault.

A fault has two parts:

- A `Fault` subclass, whose fields are the keys of the fault's entry in a scenario file. It runs as plain Python, before
  and after the run.
- A block, which is compiled into the tick and injects the fault. The harness decides when the fault's window is open,
  and tells the block through `Window.active`.

To add a fault, start from `PacketLoss` in faults/link/loss.py:

1. Choose an `InjectionPoint`. It determines where in the tick the block runs, and what the block can read and write.
2. Write the block. Its inputs extend `Window` and its outputs extend `Counters`. Take random numbers from
   `twinrig.loop.random` with the `stream` parameter, so that seeded runs repeat and other faults cannot shift them.
3. Subclass `LinkFault`, `AxisFault` or `Fault`. Declare the keys, and set `block`. Unless the base class does so, also
   set `injection_point` and `family`.
4. Override `injected_level` to compute the injected level from the counters, and `levels` to name the keys that set it.
5. Register the class in the `twinrig.faults` entry-point group. The entry point's name is the `kind` in scenario files.

A run is invalid if a fault was never applied, or if its injected level is too far from the requested level.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from twinrig.config.document import suggest
from twinrig.config.fields import Config, Duration, Integer, Label, Time
from twinrig.config.units import show
from twinrig.loop.block import Block
from twinrig.loop.io.frames import Disposition, Frame, FrameClass
from twinrig.loop.jit.structs import Record, names_of
from twinrig.sdk.driver import Driver
from twinrig.sdk.restbus import PlacedRestBus
from twinrig.util.errors import ConfigError

if TYPE_CHECKING:
    from twinrig.schema.rig import Rig

Family = Literal["observation", "state", "dynamics", "actuation", "task"]  # the category under which reports list it


class InjectionPoint(Enum):
    """The place in the tick where a fault's block runs."""

    # On a link. The block's memories are this tick's frames, its own queue if `history_s` asks for one, and `tables`.
    LINK = "link"
    # On the policy's clock. The block may write any of CLOCK_EFFECTS, and runs once more for each missed tick.
    CLOCK = "clock"
    # Between the policy and the rig's limits. The block edits the fields of `Command` in place. It may read
    # `commanding`, `readback_<signal>` (measured feedback) and `sent_<field>` (the last command on the wire).
    ACTUATOR = "actuator"
    # Between the feedback and the policy. The block edits the policy's inputs in place: any signal by its name, and
    # the one that the fault's `signal` key selects as `value`.
    SENSOR = "sensor"
    # Inside an emulated drive. There is no block: the harness sets an override, and keeps the counters.
    DRIVE = "drive"
    # On the rig. The block adds 1 to `eligible` to request the fault's `action`. The harness adds 1 to `applied` once
    # the action has run.
    RIG = "rig"


CLOCK_EFFECTS = (
    "offset_s",  # time that the policy's clock has gained; this also changes when the policy runs
    "misreading_s",  # an error in the clock's reading only
    "stalled",  # 1 to keep the policy from running
    "restart",  # 1 to restart the policy, with its initial state and its clock at 0
)
# The overrides of an emulated drive: ERROR_OVERRIDE, and `reported_<signal>` for each signal in REPORTED.
ERROR_OVERRIDE = "injected_fault"
REPORTED = ("position", "velocity", "torque", "temperature", "bus_voltage")


class Window(Record):
    """The input of every fault's block."""

    active: float  # 1 while the fault's window is open


class Counters(Record):
    """The outputs of every fault's block. They accumulate over the run, and then go to `Fault.injected_level`."""

    eligible: float  # frames or ticks that the fault could have affected
    applied: float  # frames or ticks that it did affect
    level: float  # a running statistic of the injected level, usually its sum, in a unit of the fault's choice
    bound_s: float  # for a fault that imposes a limit, the time spent at that limit


class FaultParameters(Record):
    """Parameters that the harness supplies to any block that declares them."""

    stream: float  # the fault's own random stream
    fault: float  # the fault's index in the scenario
    axis: float  # the index of its axis, or -1 for all axes


class LinkParameters(FaultParameters):
    """Parameters supplied to a link fault's block: the frame ids in its `message` key, padded with -1."""

    message_0: float
    message_1: float
    message_2: float
    message_3: float
    message_4: float
    message_5: float
    message_6: float
    message_7: float


class EdgeState(Record):
    """The state of a block that acts once each time its window opens. See `has_opened`."""

    was_active: float


FAULT_COUNTERS, LINK_PARAMETERS = names_of(Counters), names_of(LinkParameters)
_MESSAGE_PARAMETERS = LINK_PARAMETERS[len(names_of(FaultParameters)) :]


class Level(NamedTuple):
    """The SI value of a key that sets a fault's strength."""

    value: float
    baseline: float  # the value at which the fault has no effect
    unit: str


Levels = Mapping[str, Level]  # by key


@dataclass(frozen=True)
class InjectedLevel:
    """A fault's requested and injected levels. The run is invalid if they differ by more than the tolerance."""

    requested: float
    injected: float
    unit: str
    tolerance: float


@dataclass(frozen=True)
class FaultContext:
    """The parts of a run that `Fault.resolved` can look up."""

    rig: "Rig"
    axes: Collection[str]  # the axes that the scenario uses
    external_axes: Collection[str]  # the axes that an external controller commands
    buses: Sequence[PlacedRestBus]


class Fault(Config):
    """The base class of all faults. Its keys give the fault a name and a time window."""

    kind: str = Field(description="The type of fault, as `twinrig list` names it.")
    name: Label | None = Field(
        default=None, description="The fault's name in signals and reports, which is its `kind` by default."
    )
    start: Time = Field(default=0.0, description="The time at which the fault's window opens.")
    duration: Duration = Field(
        default=math.inf, description="How long the window stays open, which by default is until the run ends."
    )
    every: Duration = Field(
        default=math.inf, description="The period with which the window opens again, which must exceed `duration`."
    )
    when: str | None = Field(default=None, description="A condition that opens the window, evaluated from `start` on.")
    repeat: bool = Field(
        default=False,
        description="With `when` and `duration`: whether the window opens each time the condition becomes true.",
    )
    during: str | None = Field(
        default=None,
        description="The step or group in each pass of which the window opens. `start` then counts from that pass.",
    )
    on_demand: bool = Field(
        default=False, description="Whether the window opens only when a Python test calls `live.inject`."
    )

    injection_point: ClassVar[InjectionPoint]
    block: ClassVar[Block]
    # The judge uses these to check that the fault had an effect.
    is_limit: ClassVar[bool] = False  # the block reports `bound_s`
    limits_torque: ClassVar[bool] = False  # the drive's reported torque must stay within the limit that was sent
    repeats_frames: ClassVar[bool] = False  # whether it replaces frames by older ones
    trips_drive: ClassVar[bool] = False  # the drive must report an error or a reboot
    changes_values: ClassVar[bool] = True  # the fault changes the values or the age of the feedback that it acts on

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if sum([math.isfinite(self.every), self.when is not None, self.during is not None, self.on_demand]) > 1:
            raise ConfigError("has more than one of every, when, during and on_demand. Keep one.")
        if math.isfinite(self.every) and self.duration >= self.every:
            raise ConfigError("needs a `duration` that is shorter than this period.", "every")
        if self.repeat and not (self.when and math.isfinite(self.duration)):
            raise ConfigError("can be used only with `when` and a `duration`. Add those, or delete it.", "repeat")
        return self

    @property
    def label(self) -> str:
        """The fault's name in signals and reports. It also seeds the fault's random stream."""
        return self.name or self.kind

    @property
    def is_timed(self) -> bool:
        """Whether the run's time alone opens its window."""
        return not (self.when or self.during or self.on_demand)

    @property
    def latest_time(self) -> tuple[float, str]:
        """The latest time that its keys give, and the key that gives it."""
        return (
            (self.start + self.duration, "duration") if math.isfinite(self.duration) else (self.start + 1e-6, "start")
        )

    @property
    def family(self) -> Family:
        raise NotImplementedError

    def parameters(self) -> Mapping[str, float]:
        """Return the block's parameters, apart from those that the harness supplies.

        By default, each parameter takes the value of the key with the same name.
        """
        return {name: getattr(self, name) for name in self.block.parameters if name not in LINK_PARAMETERS}

    def check(self, rig: "Rig", axes: Sequence[str], period_s: float) -> None:
        """Raise ConfigError if the fault cannot be injected safely on these axes, with this tick period."""

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel | None:
        """Return the requested and injected levels, or None if the level cannot be measured.

        `counters` has the final values of `Counters`. This is called only if `eligible` is above 0.
        """
        return None

    def levels(self, rig: "Rig", axes: Sequence[str]) -> Levels:
        """Return the keys that set the fault's level. By default that is its duration.

        A fault with a level at its baseline is not required to have an effect.
        """
        return {"duration": Level(self.duration, 0.0, "s")} if math.isfinite(self.duration) else {}

    @property
    def takes_effect_after_s(self) -> float:
        """The time for which the run must continue after the window opens, for the fault to have its full effect."""
        return 0.0

    @property
    def replaces_value(self) -> bool:
        """Whether the fault overwrites everything that earlier faults did to the same signal or frames."""
        return False

    @property
    def changed_setpoint(self) -> str | None:
        """The field of the command that the fault changes, or "followed" for that of the axis's control mode."""
        return None

    def resolved(self, context: FaultContext) -> "Fault":
        """Return the fault to wire into the tick. Override this if the block depends on the rig.

        An override usually returns `as_kind(...)`, and may raise ConfigError.
        """
        return self

    def on_signal(self, unit: str) -> "Fault":
        """Return the sensor fault whose `signal` is a full name, given that signal's unit. May raise ConfigError."""
        return self

    def as_kind(self, kind: type["Fault"], **keys: Any) -> "Fault":
        """Return a fault of another class, with this fault's name and window. `keys` are not validated."""
        return kind.model_construct(**{key: getattr(self, key) for key in Fault.model_fields}, **keys)


class AxisFault(Fault):
    """A fault that acts on one driven axis. On a group, its block runs for each member, with shared counts."""

    axis: str | None = Field(
        default=None, description="The axis or group to act on, which is needed if the scenario drives several axes."
    )


class RigFault(AxisFault):
    """A fault that runs one of the rig's actions, such as a power cycle."""

    action: str = Field(description="The rig action to run.")

    injection_point = InjectionPoint.RIG


class OverrideFault(AxisFault):
    """A fault that overrides a value inside an emulated drive while its window is open."""

    injection_point = InjectionPoint.DRIVE

    @property
    def override(self) -> str:
        """The name of the override."""
        raise NotImplementedError

    @property
    def setting(self) -> float:
        """The value of the override, in SI at the output shaft."""
        raise NotImplementedError


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


FrameId = Annotated[Integer, Field(ge=0, lt=2**29)]
FrameIds = Annotated[
    list[FrameId],
    Field(min_length=1, max_length=len(_MESSAGE_PARAMETERS)),
    BeforeValidator(_as_list, json_schema_input_type=int | str | list[int | str]),
]


class LinkFault(Fault):
    """A fault that acts on the frames of a link, in one direction. Its block selects them with `is_targeted`."""

    direction: Literal["command", "feedback"] = Field(
        description="Whether the fault acts on commands to the drive or on feedback from it."
    )
    axis: str | None = Field(
        default=None, description="The axis or group whose frames are affected, instead of those of all axes."
    )
    message: FrameIds | None = Field(
        default=None, description="A frame id, or a list of up to eight, to act on instead of all frames."
    )

    injection_point = InjectionPoint.LINK

    @property
    def family(self) -> Family:
        return "actuation" if self.direction == "command" else "observation"

    def parameters(self) -> Mapping[str, float]:
        listed_ids = dict(zip(_MESSAGE_PARAMETERS, self.message or (), strict=False))
        return {**super().parameters(), **dict.fromkeys(_MESSAGE_PARAMETERS, -1), **listed_ids}

    def block_on(self, driver: Driver) -> Block:
        """Return the block for a link with this driver. It must have the same fields as `block`."""
        return self.block

    def history_s(self) -> float | None:
        """Return how many seconds of traffic the block's own queue must hold, or None if it needs no queue."""
        return None

    def tables(self) -> Sequence[Sequence[float]]:
        """Return lookup tables for the block, which receives each as a `Values` memory."""
        return ()

    def max_delay_s(self) -> float:
        """Return the longest delay that the fault can add to a frame. The link's queues are sized from it."""
        return 0.0

    def longest_gap_s(self, period_s: float, window_s: float) -> float:
        """Return the longest gap in traffic that the fault is likely to cause, in a window of `window_s`.

        A run is blocked if that gap in the polls would leave the harness without feedback for too long.
        """
        return 0.0


# Helpers for blocks. They are compiled into the tick.


def is_targeted(frame: Frame, fault: LinkParameters) -> bool:
    """Whether the frame matches the fault's `axis` and `message` keys. Set-up and stop frames never match."""
    role = frame.role
    is_faultable = role == FrameClass.SETPOINT or role == FrameClass.POLL or role == FrameClass.FEEDBACK
    is_listed = fault.message_0 < 0
    for frame_id in (fault.message_0, fault.message_1, fault.message_2, fault.message_3):
        is_listed = is_listed or frame.id == frame_id
    for frame_id in (fault.message_4, fault.message_5, fault.message_6, fault.message_7):
        is_listed = is_listed or frame.id == frame_id
    return is_faultable and is_listed and (fault.axis < 0 or frame.axis == fault.axis)


def drop(frame: Frame, fault: LinkParameters, counters: Counters) -> None:
    """Mark a frame as dropped. If two faults drop the same frame, both count it, and the frame log names the first."""
    if frame.disposition != Disposition.DROPPED:
        frame.disposition, frame.fault = Disposition.DROPPED, int(fault.fault)
    counters.applied += 1


def is_lost(frame: Frame) -> bool:
    """Whether an earlier fault has dropped or corrupted the frame. A later fault must not undo that."""
    return frame.disposition == Disposition.DROPPED or frame.disposition == Disposition.CORRUPTED


def has_opened(window: Window, state: EdgeState) -> bool:
    """Whether the window opened in this tick. Call this exactly once in every tick."""
    opened = window.active != 0.0 and state.was_active == 0.0
    state.was_active = window.active
    return opened


# Helpers for `Fault` subclasses.

SIGMAS = 5.0  # the tolerance on a random fault's level, in standard deviations


def injected_fraction(probability: float, counters: Mapping[str, float]) -> InjectedLevel:
    """Compare the fraction of eligible frames or ticks that a fault affected with its probability."""
    deviation = math.sqrt(probability * (1 - probability) / counters["eligible"])
    tolerance = SIGMAS * deviation + (2 / counters["eligible"] if deviation else 0)
    return InjectedLevel(probability, counters["applied"] / counters["eligible"], "", tolerance)


def injected_mean(
    requested: float, unit: str, counters: Mapping[str, float], tolerance: float | None = None
) -> InjectedLevel | None:
    """Compare the mean of the counters, `level / applied`, with the requested level. The default tolerance is 1 %."""
    if not counters["applied"]:
        return None
    tolerance = 0.01 * abs(requested) if tolerance is None else tolerance
    return InjectedLevel(requested, counters["level"] / counters["applied"], unit, tolerance)


class RoundsToZero(ConfigError):
    """A fault's time is too short for the tick. A study may draw such a level, which then has no effect."""


def check_lasts_a_tick(time_s: float, period_s: float, key: str) -> None:
    """Raise ConfigError if a time above zero would be rounded to zero ticks."""
    if 0 < time_s < period_s / 2:
        raise RoundsToZero(
            f"rounds to zero ticks, since a tick lasts {show(period_s, 's')}. Increase it, or the scenario's `rate`.",
            key,
        )


def choose_bus_axis(rig: "Rig", given: str | None, used: Collection[str], *, alone: bool = False) -> str:
    """Return the axis whose bus a fault acts on. `given` is the value of the fault's `axis` key.

    If the key is missing, the candidate axes must all be on one link. With `alone`, there must be only one.
    """
    if given is not None and given not in used:
        raise ConfigError(f"is {given}, which the scenario does not use. {suggest(given, used)}", "axis")
    candidates = [given] if given else list(used)
    writable = [name for name in candidates if rig.axes[name].role != "observed"]
    if candidates and not writable:
        raise ConfigError("cannot act on a bus that is only observed. Delete it.")
    if len({name if alone else rig.axes[name].link for name in writable}) != 1:
        count = "several axes" if writable else "no axis"
        raise ConfigError(f"is missing, and the scenario uses {count}. {suggest('', writable)}", "axis")
    return writable[0]
