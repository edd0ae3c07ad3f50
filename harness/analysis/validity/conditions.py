"""The validity conditions. A run passes only when its own record shows that every one of them holds."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from twinrig.analysis.validity import commands, data, device, faults, scaling, stimulus
from twinrig.record.digest import Digest
from twinrig.record.reader import RunFolder
from twinrig.record.result import RunResult
from twinrig.util.reason_codes import ReasonCode as Code


@dataclass(frozen=True)
class Condition:
    code: Code
    subject: Literal["stimulus", "device", "command", "fault", "data", "test"]
    statement: str  # what the record must show
    find_gaps: Callable[[RunFolder, RunResult], Iterable[str]]  # yields a message for each way in which it does not
    # If such a condition is unmet, the harness may have caused a failed check, so the verdict is still `invalid`.
    hides_failure: bool = False
    # With `record`, such a condition is evaluated in each segment, and any other on the few rows of the `Digest`.
    needs_consecutive_rows: bool = False


# fmt: off
CONDITIONS = (
    Condition(Code.RUN_INCOMPLETE, "stimulus", "The record reaches the run's last tick",
              stimulus.run_cut_short, hides_failure=True),
    Condition(Code.NO_AUTHORITY, "stimulus", "A policy under authority was in control at some time",
              stimulus.authority_never_granted, hides_failure=True),
    Condition(Code.STIMULUS_INCOMPLETE, "stimulus",
              "Each waveform was read to its last point, and the drive was on for some of it",
              stimulus.waveforms_cut_short),
    Condition(Code.STEPS_INCOMPLETE, "stimulus", "A procedure carried out each of its steps",
              stimulus.steps_cut_short),
    Condition(Code.WINDOW_INCOMPLETE, "stimulus", "The run reached the end of each check's and each fault's window",
              stimulus.windows_cut_short),
    Condition(Code.WORLD_NOT_DONE, "stimulus", "A world that has a `done` output set it",
              stimulus.world_not_done),
    Condition(Code.ACTION_NOT_DONE, "stimulus", "Each scheduled action was carried out",
              stimulus.actions_not_done, hides_failure=True),
    Condition(Code.EFFECT_NOT_TESTED, "stimulus", "Each effect was commanded, and its outcome is known",
              stimulus.effects_not_tested, hides_failure=True),
    Condition(Code.POLICY_SILENT, "stimulus", "Each policy gave a command, and a test steered a manual one",
              stimulus.policies_silent, hides_failure=True),
    Condition(Code.DRIVE_NOT_ENABLED, "device",
              "Each commanded drive was enabled for at least half of each check's window",
              device.drives_not_enabled, needs_consecutive_rows=True),
    Condition(Code.DRIVE_DROPPED_OUT, "device", "No drive dropped out, unless the scenario expects or checks that",
              device.drives_dropped_out, needs_consecutive_rows=True),
    Condition(Code.COMMAND_NOT_FOLLOWED, "device", "Each enabled drive followed its command with motion or torque",
              device.commands_not_followed, needs_consecutive_rows=True),
    Condition(Code.CONTROLLER_SILENT, "command", "An external controller sent commands",
              commands.controllers_silent, hides_failure=True),
    Condition(Code.COMMAND_NOT_SENT, "command", "Clamping did not remove the whole command",
              commands.commands_clamped_away),
    Condition(Code.LOAD_NOT_APPLIED, "command", "The plant's load on a real joint stayed within the torque limit",
              commands.loads_not_applied, hides_failure=True, needs_consecutive_rows=True),
    Condition(Code.FRAMES_UNSENT, "command", "The transmit queue took the frames, within the rig's `max_missed`",
              commands.frames_unsent, hides_failure=True),
    Condition(Code.FRAMES_BLOCKED, "command", "A gateway blocked none of the controller's frames",
              commands.frames_blocked, hides_failure=True),
    Condition(Code.FAULT_NOT_INJECTED, "fault", "Each fault's window opened, it acted, and it reached its whole group",
              faults.not_injected, hides_failure=True),
    Condition(Code.FAULT_LEVEL_MISSED, "fault", "Each fault was injected at its requested level",
              faults.level_missed, hides_failure=True),
    Condition(Code.FAULT_NO_EFFECT, "fault",
              "Before the checks ended, each fault changed a read signal, reached its limit or tripped its drive",
              faults.without_effect),
    Condition(Code.FAULT_CONTRADICTED, "fault", "The drive's reported torque stayed within a fault's torque limit",
              faults.contradicted),
    Condition(Code.TIMING_BUDGET_EXCEEDED, "data", "Missed and late ticks stayed within the rig's `timing`",
              data.timing_budget_exceeded, hides_failure=True),
    Condition(Code.RECORD_LOST, "data", "Every row, frame and sample was written",
              data.record_lost, hides_failure=True),
    Condition(Code.RECEIVE_BACKLOG, "data", "No frame stayed in the receive queue for longer than the rig's `max_gap`",
              data.receive_backlog, hides_failure=True),
    Condition(Code.QUEUE_OVERFLOW, "data", "No frame was lost to a full queue",
              data.queue_overflow, hides_failure=True),
    Condition(Code.NO_READBACK, "data", "Feedback of each observed axis was received",
              data.observed_axes_silent, hides_failure=True),
    Condition(Code.READBACK_FROZEN, "data", "A drive that reports motion also reports a changing position",
              data.readback_frozen, hides_failure=True, needs_consecutive_rows=True),
    Condition(Code.VELOCITY_SCALE_WRONG, "data", "Each drive's velocity adds up to the change in its position",
              scaling.velocity_scale_wrong, hides_failure=True, needs_consecutive_rows=True),
    Condition(Code.DATA_MISSING, "data", "Each check and measurement had the data that decides it",
              data.data_missing, hides_failure=True),
    Condition(Code.NO_SAMPLE_IN_WINDOW, "data", "A sample of each signal arrived inside each window that reads it",
              data.windows_without_sample, needs_consecutive_rows=True),
    Condition(Code.NO_CHECKS, "test", "The scenario checks something other than the twin",
              data.nothing_checked, hides_failure=True),
    Condition(Code.TEST_INCOMPLETE, "test", "The Python test that made the run ran to its end",
              stimulus.test_incomplete, hides_failure=True),
    Condition(Code.UNLISTED_POLICY_FILE, "test", "Under authority, the policy read only files that its grant covers",
              stimulus.unlisted_policy_files),
)
# fmt: on


def unmet_conditions(record: RunFolder, result: RunResult) -> Iterator[tuple[Condition, str]]:
    """Yield each condition that the record does not show to hold, with a message that says why."""
    for condition in CONDITIONS:
        messages = list(record.gaps.get(condition.code, ())) if isinstance(record, Digest) else []
        if not (isinstance(record, Digest) and condition.needs_consecutive_rows):
            messages += condition.find_gaps(record, result)
        for message in dict.fromkeys(messages):  # once, however many passes have it
            yield condition, message
