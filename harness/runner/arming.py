"""What must be true of a drive before it may move, and how it gets there."""

import math
import statistics
from collections.abc import Callable

from twinrig.config.units import show
from twinrig.loop.axis import Activity, ErrorKind, Mode, State
from twinrig.loop.layout import Trip
from twinrig.loop.procedure import DeviceError, Procedure, Until, Wait
from twinrig.runner.messages import describe_violation
from twinrig.runner.parameters import Parameters, SettingsJournal
from twinrig.runner.procedure_scheduler import ProcedureScheduler
from twinrig.sdk.driver import WATCHDOG_TOLERANCE, DeviceIdentity
from twinrig.sdk.link import refuse_problems

_CLEAR_TRIES = 3
_ANSWER_S = 0.5  # beyond the drive's own status period
_POLL_ROUND_TICKS = 10  # a drive that answers one request in a tick needs several for a whole report
_REST_AVERAGE_S = 0.05  # one count of a coarse encoder makes a short peak of speed
_BOOT_S = 5.0
_SENSOR_START_S = 3.0  # a board may restart when its port is opened
_IN_FLIGHT_S = 0.005
_WATCHDOG_GRAIN_S = 0.012  # a drive may check its watchdog this seldom


def await_sensor(scheduler: ProcedureScheduler, name: str) -> Procedure[None]:
    sensor = scheduler.parts.sensors[name]
    if not (yield Until(lambda: math.isfinite(scheduler[f"{name}.age"]), _SENSOR_START_S + sensor.max_age)):
        raise DeviceError("no whole sample is heard from it. Check its power, its wiring, and its keys in the rig.")


class ArmingSequence:
    """The procedures of one axis."""

    def __init__(self, scheduler: ProcedureScheduler, name: str, journal: SettingsJournal | None = None) -> None:
        self._scheduler, self._name, self._axis = scheduler, name, scheduler.parts.axes[name]
        self._patience_s = _ANSWER_S + 2 * self._axis.status_period_s + _POLL_ROUND_TICKS * scheduler.instance.period_s
        self._journal = journal or SettingsJournal()
        self.parameters = Parameters(self._axis, self._journal)
        self.restored_left_over: list[str] = []

    def identify(self) -> Procedure[DeviceIdentity]:
        """Sends read-only queries, and nothing else."""
        identity = yield from self._axis.identify()
        wanted, found = self._axis.serial_number, identity.serial_number
        if wanted and (found or "").upper().lstrip("0") != wanted.upper().lstrip("0"):
            actual = f"its serial number is {found}" if found else "it tells no serial number"
            raise DeviceError(f"{actual}, but the rig names {wanted}. Connect that device, or correct `serial_number`.")
        self._journal.serial_number = found
        if self._axis.needs_arming:
            self._order("requested_activity", Activity.POLL)
        if not (yield Until(lambda: not self._unreported(), self._patience_s)):
            raise DeviceError(
                f"polls for its {' and '.join(self._unreported())} go unanswered. Check its firmware and settings."
            )
        return identity

    def check_errors(self) -> Procedure[None]:
        """Before anything is engaged. A drive that is found running must be engaged all the same, to be stopped."""
        yield from ()
        if self._value("drive.cause") == ErrorKind.FAULT and self._state == State.IDLE:
            raise DeviceError(
                f"it has an active error: {self._error}. Remove the cause, then run `twinrig stop RIG --clear-errors`."
            )

    def arm(self) -> Procedure[bool]:
        """Returns whether its watchdog was proved."""
        self._order("engaged", 1)
        yield from self._check_at_rest()
        if self._state != State.IDLE:
            self._order("requested_activity", Activity.DISABLE)
            if not (yield from self._await_status(lambda: self._state == State.IDLE)):
                raise DeviceError("it was found powered, and does not go idle. Remove its power.")
        self._order("requested_activity", Activity.KEEPALIVE)
        if self._journal.is_left_over:
            self.restored_left_over = yield from self.parameters.restore_left_over()
        refuse_problems((yield from self._axis.check_settings()))
        yield from self._prepare()
        yield from self._await_status(lambda: True)  # its watchdog may have run out since it last reported
        yield from self.check_errors()
        yield from self.clear_errors()
        yield from self._keep_position_exact()
        yield from self._take_origin()
        if violation := int(self._value("violation")):
            words = describe_violation(self._axis, Trip(violation), self._value("violating_value"))
            raise DeviceError(f"before any motion, its {words}. Put that right, or correct the rig's limits.")
        self._order("watched", 1)
        yield from self._enable()
        park, position = self._axis.stop.park, self._scheduler[f"{self._name}.position"]
        if park and abs(position - park.position) > park.tolerance:
            raise DeviceError(
                f"it is at {show(position, 'rad')}, and may lose power only at its park pose, "
                f"{show(park.position, 'rad')}. Move it there by hand."
            )
        if not self._axis.watchdog_waiver:
            yield from self._prove_watchdog()
            yield from self._reset()
            yield from self._enable()
        yield from self._check_at_rest()
        yield from self._take_origin()  # again, since some drives read 0 until they are first armed
        if self._name not in self._scheduler.parts.external_axes:
            yield from self._hand_over()
        return not self._axis.watchdog_waiver

    def configure_emulated(self) -> Procedure[None]:
        """A served drive gets the rig's settings and limits, as a real one would have had beforehand."""
        yield from self.identify()
        self._order("requested_activity", Activity.KEEPALIVE)
        yield from self._prepare()
        yield from self._axis.clear_errors()  # its watchdog may have run out meanwhile, and not yet been reported
        yield from self._await_status(lambda: True)
        yield from self.clear_errors()

    def release_to_external(self) -> Procedure[None]:
        """Idle and with no error, as its controller would find it after a power-up. The rig's limits stay set."""
        yield from self._reset()
        if not (yield from self._await_status(lambda: self._state == State.IDLE)):
            raise DeviceError("it does not go idle again after its watchdog was proved. Remove its power.")

    def rearm(self) -> Procedure[bool]:
        """After an event that the test expected. Returns False if the axis was still armed."""
        if self._value("requested_activity") == Activity.COMMAND:
            return False
        since_s = self._scheduler.now_s
        if not (yield Until(lambda: self._has_reported_since(since_s), _BOOT_S)):
            raise DeviceError(f"it cannot be re-armed: it is still silent after {_BOOT_S:g} s.")
        if self._commands_or_limits_position and self._scheduler[f"{self._name}.events.reboot"]:
            raise DeviceError("it cannot be re-armed: it rebooted, so its positions may count from elsewhere now.")
        yield from self._reset()
        yield from self._enable()
        yield from self._hand_over()
        return True

    def clear_errors(self) -> Procedure[None]:
        for _ in range(_CLEAR_TRIES):
            if self._value("drive.cause") == ErrorKind.NONE:
                return
            yield from self._axis.clear_errors()
            yield from self._await_status(lambda: self._value("drive.cause") == ErrorKind.NONE)
        if self._value("drive.cause") != ErrorKind.NONE:
            raise DeviceError(f"its error returns each time it is cleared: {self._error}. Remove the cause.")

    @property
    def has_changed_settings(self) -> bool:
        return self._axis.is_controlled and bool(self._journal.originals)

    def _prepare(self) -> Procedure[None]:
        """The rig's limits are written last, so that no `configure:` can raise them."""
        yield from self.parameters.configure()
        yield from self._journal.recording(self._axis.prepare())

    @property
    def _commands_or_limits_position(self) -> bool:
        is_commanded = self._scheduler.parts.modes[self._name] >= Mode.POSITION
        return is_commanded or math.isfinite(self._axis.limits.position[0])

    def _keep_position_exact(self) -> Procedure[None]:
        """A count that grew through earlier runs must not coarsen this run's positions."""
        position, exact_rad = self._value("drive.position"), self._axis.exact_position_rad
        if abs(position) > exact_rad / 2 and self._axis.zeroes_position and (yield from self._axis.zero_position()):
            yield from self._await_status(lambda: abs(self._value("drive.position")) < exact_rad / 2)
        if abs(self._value("drive.position")) > exact_rad:
            raise DeviceError(
                f"it has counted {position / math.tau:.0f} turns, and its positions are coarse beyond "
                f"{exact_rad / math.tau:.0f}. Restart the drive."
            )

    def _reset(self) -> Procedure[None]:
        """From a tripped state to idle, with no error and neutral setpoints."""
        self._order("requested_activity", Activity.DISABLE)
        yield Wait(_IN_FLIGHT_S + 2 * self._scheduler.instance.period_s)
        self._order("requested_activity", Activity.KEEPALIVE)
        yield from self._prepare()
        if self._value("drive.cause") == ErrorKind.NONE:
            yield from self._await_status(lambda: True)
        yield from self.clear_errors()

    def _enable(self) -> Procedure[None]:
        self._order("requested_activity", Activity.ZERO_TORQUE)
        yield from self._axis.enable()
        if not (yield from self._await_status(lambda: self._state == State.ENABLED and not self._value("drive.cause"))):
            explained = yield from self._axis.explain_refusal()
            reasons = "; ".join(filter(None, [self._error if self._value("drive.error") else "", explained]))
            raise DeviceError(
                f"it does not enable ({reasons or 'and gives no reason'}). Check its calibration and settings."
            )

    def _prove_watchdog(self) -> Procedure[None]:
        """With the drive enabled at zero torque, since not all firmware times out when idle."""
        assert self._axis.watchdog
        silence_s = WATCHDOG_TOLERANCE * self._axis.watchdog + _WATCHDOG_GRAIN_S
        began_s = self._scheduler.now_s
        self._order("silence_s", silence_s)
        self._order("requested_activity", Activity.ZERO_TORQUE if self._axis.watchdog_latches else Activity.POLL)
        yield Until(lambda: began_s < self._value("silent_until_s") <= self._scheduler.now_s, math.inf)
        # Where nothing may feed it meanwhile, a long wait would let a slow watchdog pass.
        patience_s = self._patience_s if self._axis.watchdog_latches else 2 * self._axis.status_period_s + _IN_FLIGHT_S
        if not (yield from self._await_status(self._has_tripped, patience_s, with_motion=False)):
            raise DeviceError(
                f"its watchdog did not trip in {show(1000 * silence_s, 'ms')} of silence, so a dead host would leave "
                f"the motor running. Turn it on in the drive, at the rig's {show(1000 * self._axis.watchdog, 'ms')}."
            )
        if self._value("drive.cause") != ErrorKind.WATCHDOG:
            raise DeviceError(f"it faulted while its watchdog was being proved: {self._error}. Remove the cause.")

    def _hand_over(self) -> Procedure[None]:
        self._order("requested_activity", Activity.COMMAND)
        yield Wait(2 * self._scheduler.instance.period_s)
        # A polled torque gives way to the requests of arming, and must be fresh again when the checks begin.
        torque_age, max_age_s = f"{self._name}.torque_age", self._axis.limits.readback_age
        yield Until(lambda: not max_age_s / 2 < self._scheduler[torque_age] < math.inf, self._patience_s)

    def _take_origin(self) -> Procedure[None]:
        """The drive's positions are shifted to agree with its truth, and both to start at 0 if the rig wants that."""
        position = self._scheduler[f"{self._name}.position"]
        start = position if self._axis.zeroes_position else 0.0
        shifts = {"origin": start}
        if self._axis.truth:
            shifts = {
                "truth_origin": start,
                "origin": start + self._scheduler[f"{self._name}.drive.position"] - position,
            }
        origins = {row: self._value(row) + shift for row, shift in shifts.items() if math.isfinite(shift)}
        for row, origin in origins.items():
            self._order(row, origin)
        yield Until(lambda: all(self._value(row) == origin for row, origin in origins.items()), math.inf)

    def _check_at_rest(self) -> Procedure[None]:
        velocities, until_s = [self._scheduler[f"{self._name}.velocity"]], self._scheduler.now_s + _REST_AVERAGE_S
        while abs(velocities[0]) > self._axis.stop.rest_velocity and self._scheduler.now_s < until_s:
            yield Wait(self._scheduler.instance.period_s)
            velocities.append(self._scheduler[f"{self._name}.velocity"])
        if abs(velocity := statistics.fmean(velocities)) > self._axis.stop.rest_velocity:
            raise DeviceError(
                f"it is turning at {show(velocity, 'rad/s')}. Let it come to rest, or raise stop.rest_velocity."
            )

    def _await_status(
        self, holds: Callable[[], bool], patience_s: float | None = None, *, with_motion: bool = True
    ) -> Procedure[bool]:
        """Only a report that left the drive after the last request counts."""
        since_s = self._scheduler.now_s + _IN_FLIGHT_S + self._scheduler.instance.period_s

        def is_reported() -> bool:
            is_new = self._has_reported_since(since_s) if with_motion else self._value("drive.status_time") > since_s
            return is_new and holds()

        return bool((yield Until(is_reported, patience_s or self._patience_s)))

    def _has_tripped(self) -> bool:
        return self._state != State.ENABLED and self._value("drive.cause") != ErrorKind.NONE

    def _has_reported_since(self, time_s: float) -> bool:
        return min(self._value("drive.status_time"), self._value("drive.motion_time")) > time_s

    def _unreported(self) -> list[str]:
        limits = self._axis.limits
        missing = {
            "state": self._state == State.UNKNOWN,
            "motion": math.isinf(self._value("drive.motion_time")),
            "temperature": math.isfinite(limits.temperature) and math.isnan(self._value("drive.temperature")),
            "bus voltage": math.isfinite(limits.bus_voltage[0]) and math.isnan(self._value("drive.bus_voltage")),
        }
        return [name for name, is_missing in missing.items() if is_missing]

    @property
    def _state(self) -> float:
        return self._value("drive.state")

    @property
    def _error(self) -> str:
        return self._axis.describe_error(int(self._value("drive.error")))

    def _value(self, row: str) -> float:
        return self._scheduler[f"{self._name}:{row}"]

    def _order(self, row: str, value: float) -> None:
        self._scheduler.instance.request_value(f"{self._name}:{row}", value)
