"""The models of the lines of `events.jsonl`: what happened around the tick, in order."""

from collections.abc import Mapping
from typing import Any, ClassVar

from twinrig.config.units import DisplayUnit
from twinrig.util.reason_codes import ReasonCode
from twinrig.util.stored import Number, Stored, stored_as

_CLASSES: dict[str, type["Event"]] = {}


class Event(Stored):
    """An event. One of a kind that this release does not know is read as this class, with all its fields."""

    KIND: ClassVar[str] = ""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _CLASSES[cls.KIND] = cls

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.KIND, **super().to_json()}


class RunBlocked(Event):
    KIND = "blocked"
    code: str
    reason: str


class RunAborted(Event):
    KIND = "aborted"
    code: str
    reason: str
    is_first_cause: bool = stored_as("first", False)  # it is the tick's own trip, so it heads the reasons
    unless_explained: bool = False  # it is reported only if there is no other


class Note(Event):
    KIND = "note"
    text: str
    by_test: bool = False  # it records something that the Python test did


class Measured(Event):
    """A figure that the Python test computed, in SI."""

    KIND = "measured"
    name: str
    value: float | None
    unit: str
    min: float | None = None
    max: float | None = None
    display_units: dict[str, DisplayUnit] = {}


class PlaceAcquired(Event):
    KIND = "place"
    name: str
    coordinator: str
    user: str
    acquired_by: str


class EngineLaunched(Event):
    KIND = "launched"
    realtime_priority: bool
    core: int | None = None
    locked_memory: bool = False
    processes: dict[str, int] = {}


class DeviceIdentified(Event):
    KIND = "identified"
    axis: str  # or a sensor, or "policy" for an external controller
    source: str
    model: str | None = None
    firmware: str | None = None
    serial_number: str | None = None
    is_emulator: bool = False
    streams_feedback: bool = False


class AxisArmed(Event):
    KIND = "armed"
    axis: str
    watchdog_verified: bool = stored_as("watchdog_proved")


class ParametersRead(Event):
    KIND = "parameters"
    axis: str
    values: dict[str, str]


class PortsOffered(Event):
    """The external controller may connect from now on."""

    KIND = "opened"
    ports: dict[str, str]


class FilesOpened(Event):
    """A Python policy read these files only after it had been started."""

    KIND = "opened_files"
    component: str
    files: list[str]


class ActionDone(Event):
    KIND = "action"
    name: str
    axis: str | None = None
    number: int | None = None  # its place among the scenario's actions
    time_s: float | None
    ended_s: float | None = None
    succeeded: bool = stored_as("worked")
    output: str


class AuthorityChecked(Event):
    KIND = "authorised"
    date: str
    is_scenario_date: bool = stored_as("pretended")
    runs_real_actions: bool = stored_as("acts_for_real", False)


class EarlierWithdrawal(Stored):
    """A withdrawal from the ledger, made either by a person or for an event."""

    level: str | None = None
    time: str
    event: str | None = None
    by: str | None = None
    reason: str | None = None


class AuthorityLevelRead(Event):
    KIND = "standing"
    level: str
    withdrawals: list[EarlierWithdrawal]


class AuthorityWithdrawn(Event):
    KIND = "withdrawal"
    event: str
    time_s: float | None
    alerted: bool


class TestRequest(Event):
    """A Python test set a command, opened a fault's window or sent a frame."""

    __test__ = False  # for pytest
    KIND = "ordered"
    what: str
    time_s: float | None
    is_command: bool = False


class FaultInjected(Event):
    KIND = "injected"
    fault: str
    time_s: float
    duration_s: float | None  # negative for a withdrawal


class FinishedEarly(Event):
    KIND = "finished"
    time_s: float


class StoppedOnFailure(Event):
    """`stop_on_fail` ended the run."""

    KIND = "stopped_on_failure"
    time_s: float
    failed: list[str]  # such as "the check speed"


class Waited(Event):
    KIND = "waited"
    condition: str
    time_s: float
    met: bool = stored_as("held")
    frame: int | None = None  # the id, if it waited for a frame
    follows_s: float | None = None  # when the test last acted, or started the run, if it let no time pass after that


class TestIncomplete(Event):
    __test__ = False
    KIND = "undelivered"
    reason: str


class TestFailed(Event):
    __test__ = False
    KIND = "assertion"
    test: str
    message: str


class FaultInfluence(Stored):
    name: str
    changed: bool
    margins: dict[str, float | None]  # by check: its margin with the fault, minus its margin without


class NegativeControl(Stored):
    form: str
    faults: list[FaultInfluence]


class ControlSimulated(Event, NegativeControl):
    KIND = "control"


class StopResult(Stored):
    confirmed: bool
    found: str
    took_s: Number
    braking_abandoned: str | None = None


class FaultLevel(Stored):
    requested: Number = stored_as("asked")
    injected: Number = stored_as("delivered")
    unit: str
    tolerance: Number


class MemberCounts(Stored):
    eligible: int = 0  # frames or ticks that it could have acted on
    applied: int = 0
    bound_s: float | None = None  # for how long its limit was reached, if it is a limit


class FaultCounts(MemberCounts):
    """For a group, the counts are sums over its members, and `bound_s` is the longest of any member."""

    level: FaultLevel | None = stored_as("dose", None)
    members: dict[str, MemberCounts] = {}  # of a group


class LinkCounters(Stored):
    received: int = 0
    sent: int = 0
    garbled: int = 0
    unsent: int = 0
    refused: int = 0
    error_frames: int = 0
    bus_off: int = 0
    overflow: int = 0
    backlog_s: float = 0.0


class StreamCounts(Stored):
    rows: int = 0
    frames: int = 0
    samples: int = 0


class ReducedCounts(Stored):
    segments: int = 0
    intervals: int = 0
    cycles: int = 0


class EmulatorTiming(Stored):
    missed: int = 0
    gap_s: float = 0.0


class RunClosed(Event):
    """The facts from the end of the run. Only `written` is there if the tick never started."""

    KIND = "closed"
    written: StreamCounts | None = None
    reduced: ReducedCounts | None = None  # with `record`, where `written` counts only what is kept at full rate
    stops: dict[str, StopResult] | None = None
    faults: dict[str, FaultCounts] = {}
    links: dict[str, LinkCounters] = {}
    lost: StreamCounts | None = None
    emulator_timing: EmulatorTiming | None = None
    queue_overflow: int = 0
    blocked_frames: dict[str, dict[str, int]] = {}  # by axis and kind of hazard


def parse_event(content: Mapping[str, Any], axes: Mapping[str, object]) -> Event:
    """Validate one stored event. `axes` are the run's. Raises ValueError if it is damaged."""
    if not isinstance(content, dict) or (kind := content.get("kind")) not in _CLASSES:
        return Event.model_validate(content)
    fields = {key: value for key, value in content.items() if key != "kind"}
    return _CLASSES[kind].model_validate(_fields_from_text(kind, fields, axes) | fields)


def _fields_from_text(kind: str, fields: Mapping[str, Any], axes: Mapping[str, object]) -> dict[str, Any]:
    """Derive the fields that release 0.1 did not store from the fixed beginnings of its messages."""
    if kind in (RunAborted.KIND, RunBlocked.KIND):
        subject = str(fields.get("reason")).partition(": ")[0]
        if fields.get("first") and subject in axes:
            return {"code": ReasonCode.AXIS_TRIPPED}
        return {"code": ReasonCode.NOT_ARMED if subject == "not armed" else ReasonCode(kind)}
    if kind == TestRequest.KIND and str(fields.get("what")).startswith("the command"):
        return {"is_command": True}
    if kind == Note.KIND and str(fields.get("text")).startswith("the test set "):
        return {"by_test": True}
    return {}
