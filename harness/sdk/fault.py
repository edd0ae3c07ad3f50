"""The keys that every fault has, and what a kind of fault must supply. Provisional for third parties."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from twinrig.config.document import suggest
from twinrig.config.fields import Config, Duration, Integer, Label, Time
from twinrig.config.units import show
from twinrig.loop.block import Block
from twinrig.loop.io.frames import Disposition, Frame, FrameClass
from twinrig.loop.jit.structs import Record, names_of
from twinrig.sdk.restbus import PlacedRestBus
from twinrig.util.errors import ConfigError

if TYPE_CHECKING:
    from twinrig.schema.rig import Rig

Family = Literal["observation", "state", "dynamics", "actuation", "task"]


class Window(Record):
    """The input of every fault's block."""

    active: float  # 1 inside the fault's window


class Counters(Record):
    """The totals that every fault's block adds to."""

    eligible: float  # frames or ticks that it could have acted on
    applied: float  # those that it did act on
    dose: float  # the sum of the levels that it injected, in the fault's own unit
    bound_s: float  # for how long a limit that it set was binding


class FaultParameters(Record):
    """The parameters that the harness supplies to a fault's block."""

    stream: float  # for random draws
    fault: float  # the fault's number
    axis: float  # its axis's number, or -1 for all


class LinkParameters(FaultParameters):
    """A link fault also gets the ids that its `message` key lists, and -1 for the rest."""

    message_0: float
    message_1: float
    message_2: float
    message_3: float
    message_4: float
    message_5: float
    message_6: float
    message_7: float


FAULT_COUNTERS, SUPPLIED, LINK_PARAMETERS = names_of(Counters), names_of(FaultParameters), names_of(LinkParameters)
MESSAGES = LINK_PARAMETERS[len(SUPPLIED) :]
# The knobs of an emulated drive that a fault can hold: its error, and `reported_` before one of these.
ERROR_OVERRIDE = "injected_fault"
REPORTED = ("position", "velocity", "torque", "temperature", "bus_voltage")

# Each key that sets how hard a fault hits, with its SI value, the harmless value, and the unit.
Severities = Mapping[str, tuple[float, float, str]]


class InjectionPoint(Enum):
    """Where in the tick a fault's block runs, and what else it is given."""

    LINK = "link"  # the queue of this tick's frames, then its own queue if it asks for one, then its tables
    CLOCK = "clock"  # may write any of CLOCK_EFFECTS; runs once more for each missed tick
    ACTUATOR = "actuator"  # writes the fields of a command, in place; may read `readback_*`, `sent_*`, `commanding`
    SENSOR = "sensor"  # writes what the policy is shown, in place: each field by name, and `value` for its `signal`
    DRIVE = "drive"  # has no block: the harness holds a knob of an emulated drive, and keeps the totals
    RIG = "rig"  # adds 1 to `eligible` to have the fault's `action` carried out, which then adds 1 to `applied`


# What the policy's clock has gained, which also moves when it runs; an error in its reading alone; 1 to keep it from
# running; and 1 to restart it, with its first state and its clock at 0.
CLOCK_EFFECTS = ("offset_s", "misreading_s", "stalled", "restart")


@dataclass(frozen=True)
class Delivery:
    """What a fault was asked for and what it delivered, in one unit. A run is invalid if they are too far apart."""

    asked: float
    delivered: float
    unit: str
    tolerance: float


@dataclass(frozen=True)
class FaultContext:
    """What a fault finds in a run."""

    rig: "Rig"
    axes: Collection[str]  # those in use
    left: Collection[str]  # those that a controller outside commands
    buses: Sequence[PlacedRestBus]


def choose_bus_axis(rig: "Rig", given: str | None, used: Collection[str], *, alone: bool = False) -> str:
    """The axis that a key names, or one on the only link that it could mean. With `alone`, the only axis."""
    if given is not None and given not in used:
        raise ConfigError(f"is {given}, which the scenario does not use. {suggest(given, used)}", "axis")
    named = [given] if given else list(used)
    reached = [name for name in named if rig.axes[name].role != "observed"]
    if named and not reached:
        raise ConfigError("cannot act on a bus that is only observed. Delete it.")
    if len({name if alone else rig.axes[name].link for name in reached}) != 1:
        count = "several axes" if reached else "no axis"
        raise ConfigError(f"is missing, and the scenario uses {count}. {suggest('', reached)}", "axis")
    return reached[0]


def check_lasts_a_tick(time_s: float, period_s: float, key: str) -> None:
    if 0 < time_s < period_s / 2:
        raise ConfigError(f"rounds to no ticks of {show(period_s, 's')}. Raise it, or the scenario's rate.", key)


class Fault(Config):
    kind: str
    name: Label | None = None
    start: Time = 0.0
    duration: Duration = math.inf
    every: Duration = math.inf
    when: str | None = None
    repeat: bool = False
    on_demand: bool = False

    stage: ClassVar[InjectionPoint]
    block: ClassVar[Block]
    is_limit: ClassVar[bool] = False  # whether it reports `bound_s`
    limits_torque: ClassVar[bool] = False  # whether the drive's reported torque must then stay within what was sent
    repeats_frames: ClassVar[bool] = False  # whether it replaces frames by older ones
    trips_drive: ClassVar[bool] = False  # whether the drive must then report a fault or a reboot
    changes_values: ClassVar[bool] = True  # whether a reader of feedback sees other values or ages because of it

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if sum([math.isfinite(self.every), self.when is not None, self.on_demand]) > 1:
            raise ConfigError("has more than one of every, when and on_demand. Keep one.")
        if math.isfinite(self.every) and self.duration >= self.every:
            raise ConfigError("needs a `duration` that is shorter than it.", "every")
        if self.repeat and not (self.when and math.isfinite(self.duration)):
            raise ConfigError("goes only with `when` and a `duration`. Delete it.", "repeat")
        return self

    def resolved(self, around: FaultContext) -> "Fault":
        """The fault to wire, for a kind that must first look something up. Raises Problem."""
        return self

    def as_kind(self, kind: type["Fault"], **keys: Any) -> "Fault":
        """With this one's name and window."""
        return kind.model_construct(**{key: getattr(self, key) for key in Fault.model_fields}, **keys)

    def check(self, rig: "Rig", axes: Sequence[str], period_s: float) -> None:
        """Raises Problem if it cannot be delivered to those axes, or not safely."""

    @property
    def replaces_value(self) -> bool:
        """Whether it hides all that earlier faults did to its signal, or to its frames."""
        return False

    def severities(self, rig: "Rig", axes: Sequence[str]) -> Severities:
        """Return its levels. One at its harmless value makes it a baseline. By default its level is its duration."""
        return {"duration": (self.duration, 0.0, "s")} if math.isfinite(self.duration) else {}

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def family(self) -> Family:
        raise NotImplementedError

    def parameters(self) -> Mapping[str, float]:
        """By default, each parameter of the block is the key of the same name."""
        return {name: getattr(self, name) for name in self.block.parameters if name not in LINK_PARAMETERS}

    @property
    def takes_effect_after_s(self) -> float:
        """How long after its window opens the run must go on, for the fault to have had its full effect."""
        return 0.0

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery | None:
        """From the totals, once `eligible` is more than 0."""
        return None


class AxisFault(Fault):
    axis: str | None = None  # may be left out where the scenario drives only one


class RigFault(AxisFault):
    action: str

    stage = InjectionPoint.RIG


class OverrideFault(AxisFault):
    stage = InjectionPoint.DRIVE

    @property
    def knob(self) -> str:
        raise NotImplementedError

    @property
    def setting(self) -> float:
        """In SI, at the output shaft."""
        raise NotImplementedError


def _listed(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


FrameId = Annotated[Integer, Field(ge=0, lt=2**29)]
FrameIds = Annotated[
    list[FrameId],
    Field(min_length=1, max_length=len(MESSAGES)),
    BeforeValidator(_listed, json_schema_input_type=int | str | list[int | str]),
]


class LinkFault(Fault):
    direction: Literal["command", "feedback"]
    axis: str | None = None  # every axis, if left out
    message: FrameIds | None = None  # every message, if left out

    stage = InjectionPoint.LINK

    @property
    def family(self) -> Family:
        return "actuation" if self.direction == "command" else "observation"

    def parameters(self) -> Mapping[str, float]:
        ids = dict.fromkeys(MESSAGES, -1) | dict(zip(MESSAGES, self.message or (), strict=False))
        return {**super().parameters(), **ids}

    def remembers_s(self) -> float | None:
        """For how long the block keeps frames in a queue of its own."""
        return None

    def tables(self) -> Sequence[Sequence[float]]:
        return ()

    def holds_back_s(self) -> float:
        """The most that it can add to a frame's due time."""
        return 0.0

    def silences_s(self, period_s: float, window_s: float) -> float:
        """The longest time for which it is likely to let no frame through."""
        return 0.0


def is_targeted(frame: Frame, fault: LinkParameters) -> bool:
    """Whether a link fault, whose parameters include LINK_PARAMETERS, may touch this frame."""
    is_open = frame.role == FrameClass.SETPOINT or frame.role == FrameClass.POLL or frame.role == FrameClass.FEEDBACK
    is_named = fault.message_0 < 0
    for named in (fault.message_0, fault.message_1, fault.message_2, fault.message_3):
        is_named = is_named or frame.id == named
    for named in (fault.message_4, fault.message_5, fault.message_6, fault.message_7):
        is_named = is_named or frame.id == named
    return bool(is_open and is_named and (fault.axis < 0 or frame.axis == fault.axis))


def is_lost(frame: Frame) -> bool:
    """Whether an earlier fault has seen to it that nobody takes this frame. Later ones must not revive it."""
    return bool(frame.disposition == Disposition.DROPPED or frame.disposition == Disposition.CORRUPTED)
