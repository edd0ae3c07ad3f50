"""The procedures that take one drive from its first query to accepting commands, with every check on the way."""

import math
import statistics
from collections.abc import Callable

from twinrig.config.units import show
from twinrig.graph.axis.start_pose import PEAK_SPEED_RATIO
from twinrig.loop.axis import Activity, ErrorKind, Mode, State
from twinrig.loop.layout import Trip
from twinrig.loop.procedure import DeviceError, Procedure, Until, Wait
from twinrig.runner.messages import describe_violation
from twinrig.runner.parameters import Parameters, SettingsJournal
from twinrig.runner.procedure_scheduler import ProcedureScheduler
from twinrig.schema.start import START_TOLERANCE_RAD
from twinrig.sdk.driver import WATCHDOG_TOLERANCE, DeviceIdentity
from twinrig.sdk.link import refuse_problems
from twinrig.util.errors import Blocked

_CLEAR_ATTEMPTS = 3
_REPLY_TIMEOUT_S = 0.5  # in addition to the drive's own status period
_POLL_CYCLE_TICKS = 10  # a drive that answers one request in a tick needs several ticks for a whole report
_REST_AVERAGE_S = 0.05  # one count of a coarse encoder makes a short peak of speed
_BOOT_TIMEOUT_S = 5.0
_SENSOR_START_S = 3.0  # a board may restart when its port is opened
_APPROACH_SPEED_FRACTION = 0.25  # of the speed limit
_ARRIVAL_S = 1.0
_TRANSIT_S = 0.005
_WATCHDOG_RESOLUTION_S = 0.012  # a drive may check its watchdog only this often


def await_sensor(scheduler: ProcedureScheduler, name: str) -> Procedure[None]:
    sensor = scheduler.parts.sensors[name]
    if not (yield Until(lambda: math.isfinite(scheduler[f"{name}.age"]), _SENSOR_START_S + sensor.max_age)):
        raise DeviceError("no complete sample was received. Check its power, its wiring, and its keys in the rig.")


class Barrier:
    """A point at which a number of procedures wait for each other."""

    def __init__(self, scheduler: ProcedureScheduler, count: int) -> None:
        self._scheduler, self._missing, self._complete_at_s = scheduler, count, math.inf

    def wait(self) -> Procedure[None]:
        self._missing -= 1
        if not self._missing:
            self._complete_at_s = self._scheduler.now_s
        yield Until(lambda: self._scheduler.now_s > self._complete_at_s, math.inf)


class ArmingSequence:
    """The procedures of one axis. Each raises DeviceError if the drive is not fit to move."""

    def __init__(self, scheduler: ProcedureScheduler, name: str, journal: SettingsJournal | None = None) -> None:
        self._scheduler, self._name = scheduler, name
        self._axis, self._rows = scheduler.parts.axes[name], scheduler.parts.rows[name]
        self._period_s = scheduler.instance.period_s
        self._timeout_s = _REPLY_TIMEOUT_S + 2 * self._axis.status_period_s + _POLL_CYCLE_TICKS * self._period_s
        self._journal = journal or SettingsJournal()
        self.parameters = Parameters(self._axis, self._journal)
        self.restored_after_crash: list[str] = []

    def identify(self) -> Procedure[DeviceIdentity]:
        """Read the drive's identity and first feedback, with read-only queries."""
        identity = yield from self._axis.identify()
        expected, found = self._axis.serial_number, identity.serial_number
        if expected and (found or "").upper().lstrip("0") != expected.upper().lstrip("0"):
            actual = f"its serial number is {found}" if found else "it reports no serial number"
            fix = "Connect that device, or correct `serial_number`."
            raise DeviceError(f"{actual}, but the rig names {expected}. {fix}")
        self._journal.serial_number = found
        if self._axis.needs_arming:
            self._request(Activity.POLL)
        if not (yield Until(lambda: not self._missing_feedback(), self._timeout_s)):
            missing = " and ".join(self._missing_feedback())
            raise DeviceError(f"polls for its {missing} go unanswered. Check its firmware and settings.")
        return identity

    def check_errors(self) -> Procedure[None]:
        """Refuse an idle drive that has a fault. One that is running is let through, so that the run stops it."""
        yield from ()
        if self._error_kind == ErrorKind.FAULT and self._state == State.IDLE:
            fix = "Remove the cause, then run `twinrig stop RIG --clear-errors`."
            raise DeviceError(f"it has an active error: {self._error}. {fix}")

    def arm(self, together: "Barrier | None" = None) -> Procedure[bool]:
        """Configure and enable the drive, and return whether its watchdog was tested.

        With `together`, the test begins in the same tick for all the axes that wait there.
        """
        self._set(self._rows.engaged, 1)
        yield from self._check_at_rest()
        if self._state != State.IDLE:
            self._request(Activity.DISABLE)
            if not (yield from self._await_status(lambda: self._state == State.IDLE)):
                raise DeviceError("it was found enabled, and does not go idle. Remove its power.")
        self._request(Activity.KEEPALIVE)
        if self._journal.is_from_crash:
            self.restored_after_crash = yield from self.parameters.restore_after_crash()
        refuse_problems((yield from self._axis.check_settings()))
        yield from self._configure()
        yield from self._await_status()  # its watchdog may have expired since it last reported
        yield from self.check_errors()
        yield from self.clear_errors()
        yield from self._check_position_resolution()
        yield from self._set_origin()
        self._check_limits()
        self._set(self._rows.watched, 1)
        yield from self._enable()
        self._check_park_position()
        if together:
            yield from together.wait()
        if not self._axis.watchdog_waiver:
            yield from self._test_watchdog()
            yield from self._reset()
            yield from self._enable()
        yield from self._check_at_rest()
        yield from self._set_origin()  # again, since some drives report 0 until they are first enabled
        if self._name not in self._scheduler.parts.external_axes:
            yield from self._accept_commands()
        return not self._axis.watchdog_waiver

    def check_approach(self, position: float, within_s: float) -> Procedure[None]:
        """Refuse a move to the starting pose that would be fast."""
        yield from ()
        limits, travel = self._axis.limits, abs(position - self._signal("position"))
        if (least_s := PEAK_SPEED_RATIO * travel / (_APPROACH_SPEED_FRACTION * limits.velocity)) > within_s:
            raise DeviceError(
                f"it is {limits.show(travel, 'rad')} from its starting pose, which is too far for a gentle move in "
                f"{within_s:g} s. Check its zero, or raise start.within to {math.ceil(10 * least_s) / 10:g} s."
            )

    def check_position(self, position: float) -> None:
        """Refuse a real joint that is not where the plant begins, since the load would hit it at once."""
        if not abs(self._signal("position") - position) <= START_TOLERANCE_RAD * (self._axis.travel_m_per_rad or 1.0):
            found, wanted = (self._axis.limits.show(one, "rad") for one in (self._signal("position"), position))
            fix = "Add it to the scenario's `start`, which moves it there."
            raise Blocked(f"the real joint {self._name} is at {found}, but the plant begins with it at {wanted}. {fix}")

    def approach(self, position: float, within_s: float, tolerance: float) -> Procedure[None]:
        """Have the tick move the axis to its starting pose, and wait until it is there."""
        self._set(self._rows.approaching, 1)
        yield Wait(within_s)

        def has_arrived() -> bool:
            is_still = abs(self._signal("velocity")) <= self._axis.stop.rest_velocity
            return is_still and abs(self._signal("position") - position) <= tolerance

        if not (yield Until(has_arrived, _ARRIVAL_S)):
            reached, wanted = (self._axis.limits.show(one, "rad") for one in (self._signal("position"), position))
            fix = "Remove what is in its way, or raise start.kp or start.tolerance."
            raise DeviceError(f"it is at {reached}, and did not come to rest at its starting pose, {wanted}. {fix}")

    def configure_emulated(self) -> Procedure[None]:
        """Give a served drive the rig's settings and limits, as a real one would have had beforehand."""
        yield from self.identify()
        self._request(Activity.KEEPALIVE)
        yield from self._configure()
        yield from self._axis.clear_errors()  # its watchdog may have expired meanwhile, and not yet been reported
        yield from self._await_status()
        yield from self.clear_errors()

    def release_to_external(self) -> Procedure[None]:
        """Leave the drive idle and without errors, as after a power-up, but with the rig's limits set."""
        yield from self._reset()
        if not (yield from self._await_status(lambda: self._state == State.IDLE)):
            raise DeviceError("it does not go idle again after its watchdog test. Remove its power.")

    def rearm(self) -> Procedure[bool]:
        """Enable the drive again after an expected event. Returns False if it was still armed."""
        if self._scheduler[self._rows.requested_activity] == Activity.COMMAND:
            return False
        since_s = self._scheduler.now_s
        if not (yield Until(lambda: self._has_reported_since(since_s), _BOOT_TIMEOUT_S)):
            raise DeviceError(f"it cannot be re-armed: it is still silent after {_BOOT_TIMEOUT_S:g} s.")
        if self._uses_position and self._signal("events.reboot"):
            raise DeviceError("it cannot be re-armed: it rebooted, so its position origin may have changed.")
        yield from self._reset()
        yield from self._enable()
        yield from self._accept_commands()
        return True

    def clear_errors(self) -> Procedure[None]:
        for _ in range(_CLEAR_ATTEMPTS):
            if self._error_kind == ErrorKind.NONE:
                return
            yield from self._axis.clear_errors()
            yield from self._await_status(lambda: self._error_kind == ErrorKind.NONE)
        if self._error_kind != ErrorKind.NONE:
            raise DeviceError(f"its error returns each time it is cleared: {self._error}. Remove the cause.")

    @property
    def has_changed_settings(self) -> bool:
        return self._axis.is_controlled and bool(self._journal.originals)

    def _configure(self) -> Procedure[None]:
        """Write the rig's `configure:` values and then its limits, so that those values cannot raise a limit."""
        yield from self.parameters.configure()
        yield from self._journal.recording(self._axis.prepare())

    @property
    def _uses_position(self) -> bool:
        is_commanded = self._scheduler.parts.modes[self._name] >= Mode.POSITION
        return is_commanded or math.isfinite(self._axis.limits.position[0])

    def _check_limits(self) -> None:
        if trip := Trip(int(self._scheduler[self._rows.violation])):
            violation = describe_violation(self._axis, trip, self._scheduler[self._rows.violating_value])
            raise DeviceError(f"before any motion, its {violation}. Correct that, or the rig's limits.")

    def _check_park_position(self) -> None:
        park, position, show_value = self._axis.stop.park, self._signal("position"), self._axis.limits.show
        if park and abs(position - park.position) > park.tolerance:
            raise DeviceError(
                f"it is at {show_value(position, 'rad')}, and may lose power only at its park position, "
                f"{show_value(park.position, 'rad')}. Move it there by hand."
            )

    def _check_position_resolution(self) -> Procedure[None]:
        """A position count that has grown through earlier runs loses resolution, so it is zeroed or refused."""
        row, exact_rad = self._rows.drive.position, self._axis.exact_position_rad
        position = self._scheduler[row]
        if abs(position) > exact_rad / 2 and self._axis.zeroes_position and (yield from self._axis.zero_position()):
            yield from self._await_status(lambda: abs(self._scheduler[row]) < exact_rad / 2)
        if abs(self._scheduler[row]) > exact_rad:
            raise DeviceError(
                f"it has counted {position / math.tau:.0f} turns, and its position loses resolution beyond "
                f"{exact_rad / math.tau:.0f}. Restart the drive."
            )

    def _reset(self) -> Procedure[None]:
        """Take the drive from a tripped state to idle, with no error and zero setpoints."""
        self._request(Activity.DISABLE)
        yield Wait(_TRANSIT_S + 2 * self._period_s)
        self._request(Activity.KEEPALIVE)
        yield from self._configure()
        if self._error_kind == ErrorKind.NONE:
            yield from self._await_status()
        yield from self.clear_errors()

    def _enable(self) -> Procedure[None]:
        self._request(Activity.ZERO_TORQUE)
        yield from self._axis.enable()
        if not (yield from self._await_status(lambda: self._state == State.ENABLED and not self._error_kind)):
            explanation = yield from self._axis.explain_disabled()
            error = self._error if self._scheduler[self._rows.drive.error] else ""
            reasons = "; ".join(filter(None, [error, explanation])) or "and gives no reason"
            raise DeviceError(f"it does not enable ({reasons}). Check its calibration and settings.")

    def _test_watchdog(self) -> Procedure[None]:
        """Go silent and expect a trip. The drive is enabled at zero torque, since some time out only then."""
        axis, scheduler = self._axis, self._scheduler
        assert axis.watchdog
        silence_s, started_s = WATCHDOG_TOLERANCE * axis.watchdog + _WATCHDOG_RESOLUTION_S, scheduler.now_s
        self._set(self._rows.silence_s, silence_s)
        self._request(Activity.ZERO_TORQUE if axis.watchdog_latches else Activity.POLL)
        yield Until(lambda: started_s < scheduler[self._rows.silent_until_s] <= scheduler.now_s, math.inf)
        # A watchdog that does not latch is left unfed during this wait, so a long wait would let a slow one pass.
        timeout_s = self._timeout_s if axis.watchdog_latches else 2 * axis.status_period_s + _TRANSIT_S
        if not (yield from self._await_status(self._has_tripped, timeout_s, with_motion=False)):
            raise DeviceError(
                f"its watchdog did not trip in {show(1000 * silence_s, 'ms')} of silence, so a dead host would leave "
                f"the motor running. Turn it on in the drive, at the rig's {show(1000 * axis.watchdog, 'ms')}."
            )
        if self._error_kind != ErrorKind.WATCHDOG:
            raise DeviceError(f"it faulted during its watchdog test: {self._error}. Remove the cause.")

    def _accept_commands(self) -> Procedure[None]:
        self._request(Activity.COMMAND)
        yield Wait(2 * self._period_s)
        # Arming's requests displace the polls for torque, which must be fresh again when the checks begin.
        max_age_s = self._axis.limits.readback_age
        yield Until(lambda: not max_age_s / 2 < self._signal("torque_age") < math.inf, self._timeout_s)

    def _set_origin(self) -> Procedure[None]:
        """Align the drive's position with its reference sensor, and zero both if the rig asks for that."""
        position, rows = self._signal("position"), self._rows
        start = position if self._axis.zeroes_position else 0.0
        shifts = {rows.origin: start}
        if self._axis.truth:
            shifts = {rows.reference_origin: start, rows.origin: start + self._signal("drive.position") - position}
        origins = {row: self._scheduler[row] + shift for row, shift in shifts.items() if math.isfinite(shift)}
        for row, origin in origins.items():
            self._set(row, origin)
        yield Until(lambda: all(self._scheduler[row] == origin for row, origin in origins.items()), math.inf)

    def _check_at_rest(self) -> Procedure[None]:
        rest_rad_s, until_s = self._axis.stop.rest_velocity, self._scheduler.now_s + _REST_AVERAGE_S
        velocities = [self._signal("velocity")]
        while abs(velocities[0]) > rest_rad_s and self._scheduler.now_s < until_s:
            yield Wait(self._period_s)
            velocities.append(self._signal("velocity"))
        if abs(velocity := statistics.fmean(velocities)) > rest_rad_s:
            speed, verb = self._axis.limits.show(velocity, "rad/s"), "moving" if self._axis.is_linear else "turning"
            raise DeviceError(f"it is {verb} at {speed}. Let it come to rest, or raise stop.rest_velocity.")

    def _await_status(
        self, condition: Callable[[], bool] = lambda: True, timeout_s: float | None = None, *, with_motion: bool = True
    ) -> Procedure[bool]:
        """Wait for a report that meets the condition, and that left the drive after our last request reached it."""
        since_s = self._scheduler.now_s + _TRANSIT_S + self._period_s

        def is_reported() -> bool:
            if with_motion:
                return self._has_reported_since(since_s) and condition()
            return self._scheduler[self._rows.drive.status_time] > since_s and condition()

        return bool((yield Until(is_reported, timeout_s or self._timeout_s)))

    def _has_tripped(self) -> bool:
        return self._state != State.ENABLED and self._error_kind != ErrorKind.NONE

    def _has_reported_since(self, time_s: float) -> bool:
        drive = self._rows.drive
        return min(self._scheduler[drive.status_time], self._scheduler[drive.motion_time]) > time_s

    def _missing_feedback(self) -> list[str]:
        limits, drive, values = self._axis.limits, self._rows.drive, self._scheduler
        missing = {
            "state": self._state == State.UNKNOWN,
            "motion": math.isinf(values[drive.motion_time]),
            "temperature": math.isfinite(limits.temperature) and math.isnan(values[drive.temperature]),
            "bus voltage": math.isfinite(limits.bus_voltage[0]) and math.isnan(values[drive.bus_voltage]),
        }
        return [name for name, is_missing in missing.items() if is_missing]

    @property
    def _state(self) -> float:
        return self._scheduler[self._rows.drive.state]

    @property
    def _error_kind(self) -> float:
        return self._scheduler[self._rows.drive.cause]

    @property
    def _error(self) -> str:
        return self._axis.describe_error(int(self._scheduler[self._rows.drive.error]))

    def _signal(self, name: str) -> float:
        return self._scheduler[f"{self._name}.{name}"]

    def _set(self, row: str, value: float) -> None:
        self._scheduler.instance.request_value(row, value)

    def _request(self, activity: Activity) -> None:
        self._set(self._rows.requested_activity, activity)
