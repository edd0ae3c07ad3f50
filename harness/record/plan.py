"""The model of `plan.json`: all that is needed to judge a run from its folder alone.

A field with a default is either optional, or missing from folders that earlier releases wrote.
"""

from collections.abc import Iterable
from typing import Any, Literal

from twinrig.config.motion import unit_for
from twinrig.config.units import DisplayUnit, show
from twinrig.util.stored import Stored, stored_as

FORMAT = 1
REDUCED_FORMAT = 2  # of a run with `record`, which a reader of format 1 would take for one that has every tick
CYCLE_FIGURES = ("min", "max", "mean", "rms")
Window = tuple[float, float]


class WithDisplayUnits(Stored):
    display_units: dict[str, DisplayUnit] = {}  # by SI unit: the unit that the scenario used instead

    def display_unit(self, si_unit: str) -> DisplayUnit:
        return self.display_units.get(si_unit) or DisplayUnit(name=si_unit)

    def show(self, value: float, si_unit: str) -> str:
        """Format an SI value in the unit that the scenario used."""
        return show(value, self.display_unit(si_unit))


def display_unit_among(items: Iterable[WithDisplayUnits], si_unit: str) -> DisplayUnit:
    """Return the first unit that these checks and measurements use for that kind of quantity."""
    return next(filter(None, (item.display_units.get(si_unit) for item in items)), DisplayUnit(name=si_unit))


class PlannedMessage(Stored):
    id: int
    extended: bool | None
    label: str
    remote: bool


class PlannedChecksum(Stored):
    kind: Literal["crc8", "xor", "sum"]
    polynomial: int | None
    start: int
    final_xor: int
    reflected: bool
    order: Literal["forward", "backward"]
    prefix: list[int]
    with_id: bool


class PlannedFrameCheck(Stored):
    """A check on frames, resolved to ids and bits so that no DBC file is needed to judge it."""

    rule: str
    message: PlannedMessage
    axis: str | None
    side: str | None
    direction: str | None
    reply: PlannedMessage | None = None
    limits_s: Window | None = None  # of a period, a jitter or a latency
    bits: list[int] = []  # of a counter or a checksum, from the least significant up
    modulus: int = 0
    tolerate: int = 0
    checksum: PlannedChecksum | None = None


class WithExpressions(WithDisplayUnits):
    written: dict[str, str] = {}  # by field: an expression as the scenario has it, if it has vectors

    def shown(self, field: str = "expression") -> str:
        """Return the expression in that field, as it was written."""
        return self.written.get(field) or getattr(self, field) or ""


class PlannedCheck(WithExpressions):
    name: str
    kind: str
    expression: str  # the condition whose margin is the check's
    between_s: Window | None = None
    during: str | None = None  # a step, from whose start `between_s` then counts
    pass_of: str | None = None  # in place of `during`, once `between_s` is that of one pass
    trigger: str | None = None
    within_s: float = 0.0
    held_for_s: float = 0.0
    age: str | None = None  # the signal that is 0 in the ticks that count
    frames: PlannedFrameCheck | None = None

    @property
    def is_met_by_one_tick(self) -> bool:
        return self.kind == "eventually" and not self.held_for_s


class PlannedMeasurement(WithExpressions):
    name: str
    kind: str
    expression: str
    between_s: Window | None = None
    during: str | None = None  # a step, from whose start `between_s` and `at_s` then count
    at_s: float | None = None
    when: str | None = None
    to: str | None = None
    rank: float | None = None
    band: float | None = None
    band_of_step: float | None = None
    target: float | None = None
    initial: float | None = None
    input: str | None = None  # of a frequency response
    delay_s: float | None = None  # that is taken out of that response
    loop: str | None = None
    against: str | None = None
    per_turn: float | None = None
    min: float | None = None
    max: float | None = None

    @property
    def has_limits(self) -> bool:
        return self.min is not None or self.max is not None

    @property
    def spans_the_run(self) -> bool:
        return not (self.between_s or self.during) and self.at_s is None


class PlannedFault(WithDisplayUnits):
    name: str
    kind: str
    family: str = ""
    axes: list[str] = []
    window_s: tuple[float, float | None] | None = None  # an open end is None
    triggered_for_s: float | None = None
    takes_effect_after_s: float = 0.0
    is_baseline: bool = False  # its level is zero
    is_swept: bool = False  # a matrix varies its level
    is_duration_swept: bool = False  # and that level is its duration
    stage: str | None = None  # an InjectionPoint
    replaces_value: bool = False
    repeats_frames: bool = False  # it replaces frames by older ones
    limits_torque: bool = False
    trips_drive: bool = False
    read_through: list[str] | None = None  # the signals through which something reads what it changes
    read_by_checks_alone: bool = False
    acts_on_commands: bool = False
    read_by_policy_alone: bool = False  # apart from checks, so that it can act only through the commands
    setpoint: str | None = None  # the field of the command that it changes, or "followed" for that of the axis's mode
    counts_members: bool = False  # each of its axes has its own counters
    part_on: str | None = None  # set only while the judge looks at one of its axes alone

    @property
    def key(self) -> str:
        """The name under which findings about it, or about its part on one axis, are kept."""
        return f"{self.name}[{self.part_on}]" if self.part_on else self.name

    @property
    def _counters(self) -> str:
        return f"fault.{self.name}.{self.part_on}" if self.part_on and self.counts_members else f"fault.{self.name}"

    @property
    def active_signal(self) -> str:
        return f"fault.{self.name}.active"

    @property
    def applied_signal(self) -> str:
        return f"{self._counters}.applied"

    @property
    def bound_signal(self) -> str:
        """The time so far at its limit. Only a limit has it, and not in the folders of earlier releases."""
        return f"{self._counters}.bound_s"


class PlannedAxis(Stored):
    driver: str
    mode: str | None  # None if the run does not command it, and the outermost if it changes
    is_twin: bool
    role: str | None = None  # only for an axis of an external controller
    link: str | None = None
    listen_only: bool = False
    max_ages_s: dict[str, float]  # by the name of the age's signal
    torque_limit: float | None = None
    rest_velocity: float = 0.5
    travel_m_per_rad: float | None = None  # only for a linear axis
    min_measured_speed: float = 0.0
    extras: list[str] = []
    unreported: list[str] = []  # signals that have a value, although the drive does not report them
    announces_reboot: bool = False
    watchdog_waiver: str | None = None

    @property
    def radian(self) -> float:
        """One radian of the output shaft, in the unit of the axis's position."""
        return self.travel_m_per_rad or 1.0

    def unit(self, rotary_unit: str) -> str:
        return unit_for(rotary_unit, self.travel_m_per_rad is not None)

    @property
    def is_driven(self) -> bool:
        """Whether twinrig's own policy commands it."""
        return bool(self.mode) and self.role is None

    @property
    def is_uncommanded(self) -> bool:
        return not self.mode and self.role is None

    @property
    def setpoint_field(self) -> str:
        """The field of a command that its mode follows."""
        return str(self.mode).replace("impedance", "position")


class PlannedPolicy(Stored):
    is_connected: bool  # some output is a command, or is read
    skippable_commands: list[str]  # of each axis for which its code may leave every output unassigned
    reads_time: bool


class PlannedPlant(Stored):
    kind: str
    joints: dict[str, str]  # by axis
    is_simulated: bool  # false if every joint is real, so that the model only predicts
    real_joints: dict[str, str] = {}  # for each joint on a bench: its load motor, or "virtual"
    policy_reads: list[str] = []  # those of the plant's signals and vectors that are the policy's inputs


class PlannedSensor(Stored):
    max_age_s: float
    supplies: dict[str, str] = {}  # its signal behind each of the plant's that comes from it
    is_served: bool = False


class PlannedBus(Stored):
    axes: list[str]
    side: str  # whether twinrig's peer on it is the "controller" or the "drive"
    received_directions: list[str] = stored_as("heard")
    may_stamp: bool = False  # whether the kernel may have time-stamped its frames


class PlannedStimulus(Stored):
    name: str
    ends_s: float


class PlannedStep(Stored):
    """A step of a procedure. The signal `step.number` is its index among them."""

    name: str
    until: str | None
    length_s: float  # its `duration`, or its `within`
    is_repeated: bool
    variables: dict[str, float]


class StepSpans(Stored):
    """The steps that a name refers to. One pass goes through one span."""

    numbers: list[tuple[int, int]]  # each span's first and last step
    depth: int  # a `repeat` that is nested deeper than this goes back without beginning a new pass
    longest_s: float  # of one pass


class PlannedProcedure(WithDisplayUnits):
    steps: list[PlannedStep]
    spans: dict[str, StepSpans]
    units: dict[str, str]  # of the variables


class PlannedAction(Stored):
    at_s: float
    do: str


class ExpectedEvent(Stored):
    axis: str
    event: str
    after_s: float
    by_s: float | None


class TimingBudget(Stored):
    max_missed: float  # a share of the ticks
    max_gap_s: float = stored_as("max_gap")


class TestDefinition(Stored):
    """The test as it was written, and what was changed from outside."""

    __test__ = False  # for pytest

    sha256: str
    matrix: dict[str, list[str]]
    case: dict[str, str]
    test_values: list[str] = []
    overrides: list[str] = []
    files_sha256: str | None = None
    test: str | None = None  # the pytest test that made the run
    test_sha256: str | None = None  # of that test's code

    @property
    def test_function(self) -> str | None:
        """The pytest function as `FILE::NAME`, without its parameters."""
        return self.test.partition("[")[0] if self.test else None


class ContextSource(Stored):
    """Where the authority monitor got one fact about its surroundings, such as the payload."""

    measured: bool
    names: list[str] = []  # only for the zone: the granted zones that the run may have been in


class AuthorityIdentity(Stored):
    manifest_sha256: str
    asset_id: str
    policy_version: str
    policy_fingerprint: str
    stage: str
    grant: dict[str, Any]  # the manifest's `authority` keys, in SI
    context: dict[str, ContextSource]


class PlannedAuthority(AuthorityIdentity):
    axes: list[str]
    levels: dict[str, str]  # by event: the level to which it lowers authority
    expect: list[str]


class PlannedEffect(WithExpressions):
    name: str
    postcondition: str
    signals: list[str]
    sensor: str
    deadline_s: float
    idempotent: bool
    optional: bool
    expect: str


ESTIMATED_PLANT_FAILURE = "plant_failure"  # in `estimated`: not 0 once the simulation of a shadow's plant has failed


class PlannedShadow(Stored):
    candidate_fingerprint: str
    incumbent_fingerprint: str
    compared: dict[str, str]  # from the incumbent's outputs to the candidate's
    estimated: dict[str, str]  # from live signals to the twin's estimates of them
    loop: str


class PlannedReduction(Stored):
    """The scenario's `record`."""

    signals: list[str]
    interval_ticks: int
    segment_ticks: int  # a whole number of intervals
    around_ticks: int
    max_events: int
    cycle_s: float | None  # None if a cycle is a pass of an outermost `repeat`


def is_progress_signal(name: str) -> bool:
    """Whether it tells how far a run is, so that a reduced record always has it."""
    is_window = name.startswith("fault.") and name.endswith(".active")
    return is_window or name in ("time", "tick.rig_time", "tick.phase", "world.done") or name.startswith("step.")


class RunPlan(Stored):
    format: int = FORMAT
    started: str = ""
    scenario: str
    rig: str
    form: str
    realtime: bool
    seed: int
    episode: int = 0
    case: dict[str, str] = {}
    load: str | None = None
    labels: dict[str, str] = {}
    requirements: list[str] = []
    definition: TestDefinition | None = None
    stimuli: list[PlannedStimulus] = []
    procedure: PlannedProcedure | None = None
    unread_inputs: list[str] = []
    unwritten_signals: list[str] = []  # fields of a command that nothing sets, and that therefore read 0
    world_reads_twin: bool = False
    policy_kind: str | None = None
    policy_use: PlannedPolicy | None = None
    policy_runtime: str | None = None  # of a network: "tick" or "onnxruntime"
    plant: PlannedPlant | None = None
    groups: dict[str, list[str]] = {}
    period_s: float
    duration_s: float
    signals: dict[str, str]  # with their units
    sampled_signals: list[str] = []
    axis_names: list[str] = []  # frames give an axis and a link by their places in these two lists
    link_names: list[str] = []
    buses: dict[str, PlannedBus] | None = None
    axes: dict[str, PlannedAxis] = {}
    external: bool = False
    sensors: dict[str, PlannedSensor] = {}
    timing: TimingBudget
    unread_faults: list[str] = stored_as("unheeded_faults", [])
    open_loop: bool = False  # whether the policy reads no feedback
    command_varies_s: list[tuple[float, float | None]] | None = None  # of a stalled `profile`; an open end is None
    rig_overrides: list[str] = []
    unused_overrides: dict[str, list[str]] = {}  # by assignment: the axes that lack the emulator whose key it sets
    faults: list[PlannedFault] = []
    actions: list[PlannedAction] = []
    expect: list[ExpectedEvent] = []
    checks: list[PlannedCheck] = []
    measurements: list[PlannedMeasurement] = []
    stop_on_fail: bool = False
    reduction: PlannedReduction | None = None
    shadow: PlannedShadow | None = None
    authority: PlannedAuthority | None = None
    effects: list[PlannedEffect] = []
    is_missing: bool = False  # true of the placeholder for a plan that could not be read

    def display_unit(self, si_unit: str) -> DisplayUnit:
        return display_unit_among([*self.checks, *self.measurements], si_unit)

    @property
    def progress_signals(self) -> dict[str, str]:
        return {name: unit for name, unit in self.signals.items() if is_progress_signal(name)}

    @property
    def stored_signals(self) -> dict[str, str]:
        """The columns of `signals.arrows`, with their units."""
        return self.progress_signals | self._kept_columns("", ".min", ".max") if self.reduction else self.signals

    @property
    def cycle_signals(self) -> dict[str, str]:
        """The columns of `cycles.arrows`, with their units."""
        figures = self._kept_columns(*(f".{figure}" for figure in CYCLE_FIGURES))
        return {"time": "s", "cycle": "", "duration": "s", **figures}

    def _kept_columns(self, *endings: str) -> dict[str, str]:
        names = self.reduction.signals if self.reduction else []
        return {name + ending: self.signals.get(name, "") for name in names for ending in endings}

    def supplier_of(self, signal: str) -> str | None:
        """Return the sensor's signal from which a signal of the plant comes, if it comes from one."""
        return next((sensor.supplies[signal] for sensor in self.sensors.values() if signal in sensor.supplies), None)

    def axes_with_role(self, *roles: str) -> list[str]:
        return [name for name, axis in self.axes.items() if axis.role in roles]
