"""Stable codes for the reasons of a verdict. Programs should test these codes, never the messages."""

from enum import StrEnum, auto


class ReasonCode(StrEnum):
    """A reason for a verdict. The values are stored in run folders, so none may be renamed or reused."""

    # The verdict `fail`.
    CHECK_FAILED = auto()
    MEASUREMENT_FAILED = auto()
    WAIT_TIMED_OUT = auto()
    STEP_TIMED_OUT = auto()
    EXPECTED_EVENT_MISSING = auto()
    EFFECT_NOT_CONFIRMED = auto()
    AUTHORITY_VIOLATED = auto()
    TEST_FAILED = auto()

    # The verdict `invalid`: one for each validity condition.
    RUN_INCOMPLETE = auto()
    STIMULUS_INCOMPLETE = auto()
    STEPS_INCOMPLETE = auto()
    WINDOW_INCOMPLETE = auto()
    WORLD_NOT_DONE = auto()
    ACTION_NOT_DONE = auto()
    EFFECT_NOT_TESTED = auto()
    POLICY_SILENT = auto()
    NO_AUTHORITY = auto()
    DRIVE_NOT_ENABLED = auto()
    DRIVE_DROPPED_OUT = auto()
    COMMAND_NOT_FOLLOWED = auto()
    CONTROLLER_SILENT = auto()
    COMMAND_NOT_SENT = auto()
    LOAD_NOT_APPLIED = auto()
    FRAMES_UNSENT = auto()
    FRAMES_BLOCKED = auto()
    FAULT_NOT_INJECTED = auto()
    FAULT_LEVEL_MISSED = auto()
    FAULT_NO_EFFECT = auto()
    FAULT_CONTRADICTED = auto()
    TIMING_BUDGET_EXCEEDED = auto()
    RECORD_LOST = auto()
    RECEIVE_BACKLOG = auto()
    QUEUE_OVERFLOW = auto()
    NO_READBACK = auto()
    READBACK_FROZEN = auto()
    VELOCITY_SCALE_WRONG = auto()
    DATA_MISSING = auto()
    NO_SAMPLE_IN_WINDOW = auto()
    NO_CHECKS = auto()
    TEST_INCOMPLETE = auto()
    UNLISTED_POLICY_FILE = auto()

    # The verdict `blocked`.
    BLOCKED = auto()  # for any cause that has no code of its own
    NOT_ARMED = auto()
    ACTION_NOT_ARMED = auto()
    HARDWARE_REQUIRED = auto()
    RIG_LOCKED_OUT = auto()
    PRE_ARM_ACTION_FAILED = auto()
    FILE_CHANGED = auto()

    # The verdict `aborted`.
    ABORTED = auto()  # for any cause that has no code of its own
    AXIS_TRIPPED = auto()
    LINK_FAILED = auto()
    POLICY_RAISED = auto()
    PLANT_FAILED = auto()
    ACTION_FAILED = auto()
    STOP_NOT_CONFIRMED = auto()
    FAULT_DURING_STOP = auto()
    LOAD_DROPPED = auto()
    SETTINGS_NOT_RESTORED = auto()
    OPERATOR_STOP = auto()
    INTERRUPTED = auto()
    RUN_ABANDONED = auto()
    TEST_FAILED_DURING_RUN = auto()
    PROCESS_LOST = auto()
    HARNESS_FAILED = auto()
    RECORD_DAMAGED = auto()
    LEDGER_FAILED = auto()
    PLACE_LOST = auto()  # also for `blocked`
