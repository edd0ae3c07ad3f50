"""The structures that the tick shares with Python. All places are offsets from the machine's first byte,
because each process maps the memory at its own address."""

from enum import IntEnum

import numpy as np


class Phase(IntEnum):
    SETUP = 1
    RUNNING = 2
    STOPPING = 4
    STOPPED = 8  # links are still served, so that settings can be restored
    CLOSED = 16


EVERY_PHASE = Phase.SETUP | Phase.RUNNING | Phase.STOPPING | Phase.STOPPED


class Trip(IntEnum):
    """Why a run was cut short. Stored in runs as words, so the numbers are free to change."""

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
    DEAD_TRUTH = 22
    ASKED_VELOCITY = 23  # by a controller outside
    ASKED_TORQUE = 24
    ASKED_POSITION = 25
    ASKED_KP = 26
    ASKED_KD = 27


class Row(IntEnum):
    """The rows that every table starts with."""

    ACTIVE = 0  # 0 once a lane's episode has ended
    DONE = 1  # set by a world that has reached its end
    TRIP = 2
    TRIP_SOURCE = 3  # the axis, link or step, by its index
    TRIP_VALUE = 4
    EPISODE = 5
    UNSTOPPED = 6  # axes whose stop is still under way
    POLICY_TIME = 7
    POLICY_DT = 8
    POLICY_FIRST = 9  # 1 in its first step, and in the first after a restart


def _integers(names: str) -> list[tuple[str, str]]:
    return [(name, "i8") for name in names.split()]


HEADER = np.dtype(
    [
        # Robust mutexes, each held for as long as its owner lives. First, so that their addresses are plain.
        ("engine_mutex", "i8", 8),
        ("supervisor_mutex", "i8", 8),
        *_integers("lanes table steps step_count recorded recorded_count rows frames samples orders"),
        *_integers("period_ns spin_ns duration_ticks realtime batch"),
        *_integers("guarded hang_ticks patience_ticks"),
        # Written from outside the tick.
        *_integers("start_request stop_request close_request supervisor_beat conductor_beat"),
        # Written by the tick. `sequence` is odd while it works, and is also its heartbeat.
        *_integers("sequence phase tick now_ns origin_ns start_tick end_tick run_tick skipped current_step"),
        *_integers("supervisor_seen supervisor_silent_ticks conductor_seen conductor_silent_ticks supervisor_lost"),
        # An emulator's lateness, in periods of the run that it serves.
        *_integers("served_period_ns periods_lost longest_gap_ns"),
    ],
    align=True,
)
SUPERVISOR_MUTEX_OFFSET = 64

MAX_MEMORIES = 5
STEP = np.dtype(
    [*_integers("entry phases catches_up gate rows"), ("memory", "i8", MAX_MEMORIES), ("stride", "i8", MAX_MEMORIES)]
)

# One writer, one reader. The counts only grow; the items follow the header.
RING = np.dtype(_integers("written read capacity item_bytes lost"))

# A value that was decoded, and then replaced by a newer one in the same tick. Values of one frame share a `sample`
# number, and `signal` is an index into the program's `sampled_signals`.
SAMPLE_COLUMNS = {"time": "s", "sample": "", "signal": "", "value": ""}
SAMPLE = np.dtype([(name, "f8") for name in SAMPLE_COLUMNS])
# Numbers that do not change during a run, such as a profile's points. They follow the header.
VALUES = np.dtype(_integers("count"))

CLOCK = np.dtype(
    [
        ("time_s", "f8"),  # from the first running tick; a policy reads its own, perhaps skewed, clock
        ("dt_s", "f8"),
        ("true_time_s", "f8"),
        ("now_s", "f8"),  # from the opening of the ports
        *_integers("now_ns tick phase episode"),
        ("first", "?"),
    ],
    align=True,
)

TIMESPEC = np.dtype(_integers("seconds nanoseconds"))

# Every recorded row starts with these, and their units.
TIMING_COLUMNS = {
    "time": "s",
    "tick.rig_time": "s",
    "tick.phase": "",
    "tick.late": "s",
    "tick.work": "s",
    "tick.missed": "",
}
