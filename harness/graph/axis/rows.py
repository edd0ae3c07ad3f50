"""The private rows through which Python and an axis's blocks talk to each other."""

from twinrig.loop.io.frames import Hazard


class AxisRows:
    """Handles of one axis's rows. They are valid in every instance that has the axis, such as the standby."""

    def __init__(self, axis: str) -> None:
        self.prefix = own = f"{axis}:"
        # Written by Python.
        self.requested_activity = f"{own}requested_activity"  # an Activity
        self.engaged = f"{own}engaged"  # 1 once the run must stop this axis
        self.watched = f"{own}watched"  # 1 once a limit violation trips the run
        self.holding = f"{own}holding"  # 1 while it must hold its load before the run starts
        self.brake_engaged = f"{own}brake_engaged"
        self.keeps_limits = f"{own}keeps_limits"  # 1 while the drive's own limits must not be written
        self.origin = f"{own}origin"
        self.reference_origin = f"{own}truth_origin"
        self.silence_s = f"{own}silence_s"  # send nothing for this long, to test the watchdog
        # Written by the tick.
        self.silent_until_s = f"{own}silent_until_s"
        self.must_coast = f"{own}must_coast"
        self.violation = f"{own}violation"  # a Trip
        self.violating_value = f"{own}violating_value"
        self.blocked_frames = {hazard: f"{own}blocked.{hazard.name.lower()}" for hazard in Hazard if hazard}
        self.drive = DriveRows(f"{own}drive.")
        self.wire = WireRows(f"{own}wire.")
        self.stop = StopRows(own)


class DriveRows:
    """The drive's latest `Feedback`, at its own shaft."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.position = f"{prefix}position"
        self.temperature = f"{prefix}temperature"
        self.bus_voltage = f"{prefix}bus_voltage"
        self.state = f"{prefix}state"
        self.error = f"{prefix}error"
        self.cause = f"{prefix}cause"
        self.motion_time = f"{prefix}motion_time"
        self.torque_time = f"{prefix}torque_time"
        self.status_time = f"{prefix}status_time"


class WireRows:
    """The `Sent` command, decoded from the frames that reached the wire."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.mode = f"{prefix}mode"
        self.enabled = f"{prefix}enabled"
        self.fed_time = f"{prefix}fed_time"


class StopRows:
    """The progress and the result of the stop sequence."""

    def __init__(self, prefix: str) -> None:
        self.outcome = f"{prefix}outcome"  # a StopOutcome
        self.wants_brake = f"{prefix}wants_brake"  # 1 once the load is still, so that the brake can engage
        self.took_s = f"{prefix}took_s"
        self.dropped = f"{prefix}dropped"
        self.faulted = f"{prefix}faulted"
        self.fault_code = f"{prefix}fault_code"
        self.peak_voltage_v = f"{prefix}peak_voltage_v"
        self.abandoned = f"{prefix}abandoned"
        self.sank_rad = f"{prefix}sank"
        # Parameters of the stop's block.
        self.brake_within_s = f"{prefix}stop:brake_within"
        self.rest_within_s = f"{prefix}stop:rest_within"
