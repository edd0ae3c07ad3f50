"""The names of an axis's rows in the signal table. Python and the wiring code reach the rows through these handles.

A name with a colon is private. One with only dots can be recorded as a signal.
"""

from collections.abc import Iterable

from twinrig.loop.axis import Mode
from twinrig.loop.io.frames import Hazard
from twinrig.loop.program import prefixed


class RowGroup:
    """Rows that share a prefix, usually one for each field of a record."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def row(self, field: str) -> str:
        return self.prefix + field

    def wiring(self, fields: Iterable[str]) -> dict[str, str]:
        """Map each field to its row."""
        return prefixed(self.prefix, fields)

    def wiring_as(self, field_prefix: str, fields: Iterable[str]) -> dict[str, str]:
        """Map each field to its row, for a block that puts `field_prefix` before the field's name."""
        return {field_prefix + field: self.row(field) for field in fields}

    def label(self, step: str) -> str:
        """Return the label of a step that belongs to this group."""
        return self.prefix + step


class AxisRows(RowGroup):
    """Handles of one axis's rows. They are valid in every instance that has the axis, such as the standby."""

    def __init__(self, axis: str) -> None:
        super().__init__(f"{axis}:")
        # Written by Python.
        self.requested_activity = self.row("requested_activity")  # an Activity
        self.engaged = self.row("engaged")  # 1 once the run must stop this axis
        self.watched = self.row("watched")  # 1 once a limit violation trips the run
        self.holding = self.row("holding")  # 1 while it must hold its load before the run starts
        self.approaching = self.row("approaching")  # 1 once it must move to the starting pose
        self.brake_engaged = self.row("brake_engaged")
        self.keeps_limits = self.row("keeps_limits")  # 1 while the drive's own limits must not be written
        self.origin = self.row("origin")
        self.reference_origin = self.row("truth_origin")
        self.silence_s = self.row("silence_s")  # send nothing for this long, to test the watchdog
        # Written by the tick.
        self.activity = self.row("activity")  # the Activity that the encoder is given
        self.silent_until_s = self.row("silent_until_s")
        self.must_coast = self.row("must_coast")
        self.violation = self.row("violation")  # a Trip
        self.violating_value = self.row("violating_value")
        self.command_fault_time = self.row("command_fault_time")  # when a fault on its command frames was last active
        self.addressed_time = self.row("addressed_time")  # when a frame was last forwarded to it on a serial line
        self.blocked = RowGroup(self.row("blocked."))  # a gateway's counters, one for each hazard
        self.blocked_frames = {hazard: self.blocked.row(hazard.name.lower()) for hazard in Hazard if hazard}
        self.stop = StopRows(self.prefix)
        self.emulator = EmulatorRows(axis)

        # Feedback at the drive's shaft, before and after the link faults.
        self.drive = DriveRows(self.row("drive."))
        self.seen_drive = DriveRows(self.row("seen_drive."))
        # Feedback at the output shaft.
        self.feedback = FeedbackRows(f"{axis}.")  # for limits and checks
        self.seen = FeedbackRows(f"{axis}.seen.")  # for the policy, after the faults
        self.drive_feedback = FeedbackRows(f"{axis}.drive.")  # the drive's values that a reference sensor replaces
        self.worst_velocity = f"{axis}.worst_velocity"  # the drive's or the reference sensor's, whichever is faster
        self.events = RowGroup(f"{axis}.events.")
        self.event_monitor = self.label("events")  # a step, whose parameters hold the expected events
        self.expected_drive_faults = RowGroup(f"{self.event_monitor}:drive_fault_")

        # The stages of a command, in order.
        self.proposed = RowGroup(f"{axis}.proposed.")  # the policy's output, in a run under authority
        self.command = CommandRows(f"{axis}.command.")
        self.requested = RowGroup(self.row("asked."))  # after the actuator faults
        self.limited = RowGroup(self.row("order."))  # after the rig's limits, at the drive's shaft
        self.encoded = RowGroup(self.row("encoded."))  # decoded again, before the link faults
        self.wire = WireRows(self.row("wire."))
        self.sent = RowGroup(f"{axis}.sent.")  # `wire` at the output shaft
        self.clamped = f"{axis}.clamped"
        self.external = RowGroup(self.row("heard."))  # an external controller's command, at the drive's shaft

    def in_mode(self, mode: Mode) -> str:
        """Return the row that is 1 while a procedure commands the axis in that mode."""
        return self.row(f"in_mode.{mode.name.lower()}")


class DriveRows(RowGroup):
    """The drive's latest `Feedback`, at its own shaft."""

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        self.position = self.row("position")
        self.temperature = self.row("temperature")
        self.bus_voltage = self.row("bus_voltage")
        self.state = self.row("state")
        self.error = self.row("error")
        self.cause = self.row("cause")
        self.reboots = self.row("reboots")
        self.motion_time = self.row("motion_time")
        self.torque_time = self.row("torque_time")
        self.status_time = self.row("status_time")


class FeedbackRows(RowGroup):
    """An `AxisFeedback`, at the output shaft."""

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        self.torque = self.row("torque")
        self.state = self.row("state")
        self.age = self.row("age")


class CommandRows(RowGroup):
    """The command of a policy or an external controller, at the output shaft."""

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        self.age = self.row("age")
        self.mode = self.row("mode")
        # Only for an external controller.
        self.enabled = self.row("enabled")
        self.count = self.row("count")


class WireRows(RowGroup):
    """The `Sent` command, decoded from the frames that reached the wire."""

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        self.mode = self.row("mode")
        self.enabled = self.row("enabled")
        self.fed_time = self.row("fed_time")


class StopRows(RowGroup):
    """The progress and the result of the stop sequence."""

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        self.outcome = self.row("outcome")  # a StopOutcome
        self.wants_brake = self.row("wants_brake")  # 1 once the load is still, so that the brake can engage
        self.took_s = self.row("took_s")
        self.dropped = self.row("dropped")
        self.faulted = self.row("faulted")
        self.fault_code = self.row("fault_code")
        self.peak_voltage_v = self.row("peak_voltage_v")
        self.abandoned = self.row("abandoned")
        self.sank_rad = self.row("sank")
        # The stop's step, and two of its parameters.
        self.step = self.label("stop")
        self.brake_within_s = f"{self.step}:brake_within"
        self.rest_within_s = f"{self.step}:rest_within"


class EmulatorRows(RowGroup):
    """The rows of an emulated drive or sensor. The overrides that a test or a fault sets are directly in this group."""

    def __init__(self, device: str) -> None:
        super().__init__(f"{device}:emulator.")
        self.injected_fault = self.row("injected_fault")
        self.error_age = self.row("error_age")  # infinite until an injected fault has reached the emulator's process
        self.source_voltage = self.row("bus_voltage")
        self.braked = self.row("braked")
        self.is_held = self.row("is_held")  # 1 while the holding brake is closed
        self.reported = RowGroup(self.row("reported_"))  # sensor values that a fault forces, or NaN
        self.sensed = RowGroup(self.row("sensed."))  # the firmware's inputs
        self.firmware = RowGroup(self.row("firmware."))  # its outputs
        self.motor_command = RowGroup(self.row("asked."))  # those outputs at the output shaft
        self.motor = RowGroup(self.row("motor."))  # as the encoder measures it
        self.shaft = RowGroup(self.motor.row("true_"))  # without the encoder's errors
        self.supply = RowGroup(self.row("supply."))
        self.bus_voltage = self.supply.row("voltage")


class SensorRows(RowGroup):
    """Handles of an independent sensor's rows."""

    def __init__(self, sensor: str) -> None:
        super().__init__(f"{sensor}:")
        self.sample_time = self.row("sample_time")
        self.watched = self.row("watched")  # 1 once a limit violation trips the run
        self.signals = RowGroup(f"{sensor}.")
        self.age = self.signals.row("age")
