"""The memory layout that the tick shares with Python.

Locations are offsets from the start of the instance's memory, because each process maps it at a different address.
"""

from enum import IntEnum
from typing import Annotated

from twinrig.loop.jit.structs import Array, Record, Struct, units_of


class Phase(IntEnum):
    """The phase of a run. The values are bits, so that a step can be given a set of phases."""

    SETUP = 1
    RUNNING = 2
    STOPPING = 4
    STOPPED = 8  # links are still served, so that settings can be restored
    CLOSED = 16


EVERY_PHASE = Phase.SETUP | Phase.RUNNING | Phase.STOPPING | Phase.STOPPED


class Trip(IntEnum):
    """The reason why a run was stopped early. Runs store it as text, so the numbers may change."""

    NONE = 0
    REQUESTED = 1
    SIGNAL = 2
    OPERATOR = 3
    SUPERVISOR_DIED = 4
    SUPERVISOR_HUNG = 5
    BLOCK_RAISED = 6
    LINK_LOST = 7
    BUS_OFF = 8
    VELOCITY = 9
    TORQUE = 10
    POSITION = 11
    TEMPERATURE = 12
    BUS_VOLTAGE = 13
    NAN_READBACK = 14
    NAN_COMMAND = 15
    COMMAND_AGE = 16
    SILENCE = 17
    WATCHDOG = 18
    DRIVE_FAULT = 19
    REBOOT = 20
    STALE_VALUE = 21
    REFERENCE_STALLED = 22  # the reference sensor reports almost no motion while the drive reports some
    SENSOR_LIMIT = 23  # this and the next: the source is an index into the run's limited signals
    SENSOR_STALE = 24
    PLANT_FAILED = 25  # the value is a PlantFailure
    COUPLING_SLIPPED = 26  # a real joint and its counterpart in the plant have moved apart
    ASKED_VELOCITY = 27  # this and the following: an external controller's command exceeded a limit
    ASKED_TORQUE = 28
    ASKED_POSITION = 29
    ASKED_KP = 30
    ASKED_KD = 31


class PlantFailure(IntEnum):
    """The reason why the simulation of a plant cannot go on."""

    NONE = 0
    NOT_FINITE = 1
    SINGULAR_INERTIA = 2
    OUT_OF_MEMORY = 3
    UNSTABLE = 4


class Row(IntEnum):
    """The rows that every table starts with."""

    ACTIVE = 0  # 0 once the episode has ended
    DONE = 1  # set by a world to end the episode
    TRIP = 2
    TRIP_SOURCE = 3  # the index of the axis, link or step
    TRIP_VALUE = 4
    EPISODE = 5
    UNSTOPPED = 6  # the number of axes that are still stopping
    POLICY_TIME = 7
    POLICY_DT = 8
    POLICY_FIRST = 9  # 1 in the policy's first step, and in the first after a restart
    FINISHED = 10  # set by a procedure to end the episode


class Header(Struct, align=True):
    """The start of an instance's memory."""

    # Robust mutexes, each locked for as long as its owner lives. They come first, so that their offsets are fixed.
    engine_mutex: Annotated[Array[int], "i8", 8]
    supervisor_mutex: Annotated[Array[int], "i8", 8]
    # Set when the program is built. Tables and rings are given by their offsets.
    lanes: int
    table: int
    steps: int
    step_count: int
    recorded: int
    recorded_count: int
    rows: int
    frames: int
    samples: int
    requests: int
    period_ns: int
    spin_ns: int
    duration_ticks: int
    realtime: int
    batch: int
    guarded: int
    hang_ticks: int
    sequencer_timeout_ticks: int
    # Written from outside the tick.
    start_request: int
    stop_request: int
    close_request: int
    supervisor_beat: int
    sequencer_beat: int
    # Written by the tick.
    sequence: int  # odd during a tick and even between ticks; also the engine's heartbeat
    phase: int
    tick: int
    now_ns: int
    origin_ns: int
    start_tick: int
    end_tick: int
    run_tick: int
    skipped: int
    current_step: int
    substeps: int  # the parts into which the period is divided for the current step, or 0
    supervisor_seen: int
    supervisor_silent_ticks: int
    sequencer_seen: int
    sequencer_silent_ticks: int
    supervisor_lost: int
    # For an emulator: how late its ticks were, in periods of the run that it serves.
    served_period_ns: int
    periods_lost: int
    longest_gap_ns: int


SUPERVISOR_MUTEX_OFFSET = 64
MAX_MEMORIES = 5


class Step(Struct):
    """One entry in the tick's list: a block, and the locations of its rows and memories."""

    entry: int
    phases: int
    catches_up: int
    span: int  # in the first step of a cycle, the number of its steps; otherwise 0
    substeps: int  # how often that cycle runs in one period
    gate: int
    rows: int
    memory: Annotated[Array[int], "i8", MAX_MEMORIES]
    stride: Annotated[Array[int], "i8", MAX_MEMORIES]


class RingHeader(Struct):
    """A ring buffer with one writer and one reader. The counts only increase. The items follow this header."""

    written: int
    read: int
    capacity: int
    item_bytes: int
    lost: int


class Sample(Record):
    """A value that was decoded, and then replaced by a newer one in the same tick."""

    time: Annotated[float, "s"]
    sample: float  # the same for all values of one frame
    signal: float  # an index into the program's `sampled_signals`
    value: float


SAMPLE_COLUMNS = units_of(Sample)


class Values(Struct):
    """A table of floats, such as a profile's points. They follow this header, and `values_of` returns them."""

    count: int


class Clock(Struct, align=True):
    """The clock argument of a block."""

    time_s: float  # since the first running tick; for a policy, its own clock, which faults can change
    dt_s: float
    true_time_s: float  # `time_s` without any clock fault
    now_s: float  # since the ports were opened
    now_ns: int
    tick: int
    phase: int
    episode: int
    first: bool


class Timespec(Struct):
    seconds: int
    nanoseconds: int


# The columns that every recorded row starts with, and their units.
TIMING_COLUMNS = {
    "time": "s",
    "tick.rig_time": "s",
    "tick.phase": "",
    "tick.late": "s",
    "tick.work": "s",
    "tick.missed": "",
}
