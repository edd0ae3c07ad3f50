"""Runs one rig's jobs in order, with a cool-down and a health check before each."""

import dataclasses
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from threading import Event
from typing import Literal

from twinrig.analysis.run import Run
from twinrig.campaign.attempt import may_have_left_motor_running, run_attempt
from twinrig.campaign.child.launcher import ChildLauncher, ChildReply, ChildRequest
from twinrig.campaign.health import HEALTHY, Health, lockout_reason
from twinrig.campaign.results.model import AttemptStarted, JobsDropped, RigQuarantined
from twinrig.campaign.rigs import RigSlot
from twinrig.campaign.schedule import Job
from twinrig.campaign.state import CampaignState
from twinrig.config.units import show
from twinrig.record.events import EngineLaunched
from twinrig.runner.actions.pre_arm import DONE_VARIABLE
from twinrig.runner.labgrid.lease import holding_place, place_environment, refuse_if_place_lost
from twinrig.runner.options import BEGAN_VARIABLE
from twinrig.util.errors import Blocked
from twinrig.util.reason_codes import ReasonCode

_REQUEST_TIMEOUT_S = 180.0  # of a health check or a stop
_RECHECK_S = 2.0
_MAX_FAILED_CHECKS = 3  # so that one lost reply does not quarantine a rig
_PLACE_WAIT_S = 5.0  # between two checks for an interruption
_BUDGET_OVERRUN_S = 60.0  # how long a running test may continue after the budget has run out
# Every further run on the rig would end in the same way.
_PERSISTENT_REASONS = (ReasonCode.NOT_ARMED, ReasonCode.PRE_ARM_ACTION_FAILED, ReasonCode.RIG_LOCKED_OUT)


class _Quarantine(Exception):
    """The rig cannot be used for the rest of this execution. The message says why."""


class _CampaignEnded(Exception):
    """The budget has run out, or the campaign was interrupted."""


class RigWorker:
    def __init__(self, state: CampaignState, slot: RigSlot, cores: Sequence[int]) -> None:
        self._state, self._slot, self._rig = state, slot, slot.rig
        schedule, completed = state.schedule, state.campaign_run.completed_jobs()
        self._max_wait_s = schedule.campaign.keys.patience
        self._pending = deque(job for job in schedule.jobs if job.rig == slot.name and job.number not in completed)
        # With the campaign's start time, a `twinrig stop` between two tests also applies to the second.
        environment = {BEGAN_VARIABLE: str(schedule.options.began_ns)}
        self._launcher = ChildLauncher(
            schedule.campaign.folder, state.interrupted, slot.grace_s, environment, [state.lock_descriptor], cores
        )
        may_be_warm = bool(state.campaign_run.entries_of(AttemptStarted))
        self._cooled_at_s = time.monotonic() + (slot.cool_down_s if may_be_warm else 0.0)
        self._is_pre_arm_action_pending = bool(self._rig.keys.before_arming)

    def run(self) -> None:
        """Run the rig's jobs. Unless it is interrupted, the journal then has each of them as ended or dropped."""
        unconfirmed = self._state.unconfirmed_stops.get(self._slot.name)
        if not (self._pending or unconfirmed):
            return
        try:
            with ExitStack() as cleanup:
                self._acquire_place(cleanup)
                if unconfirmed and lockout_reason(self._rig):  # no lockout means that it has been stopped since
                    raise _Quarantine(self._retry_stop(unconfirmed))
                while self._pending:
                    self._run_next_job()
        except _Quarantine as reason:
            self._state.campaign_run.record(RigQuarantined(rig=self._slot.name, reason=str(reason)))
            self._state.log(f"{self._slot.name} is QUARANTINED: {reason}")
            self._drop_jobs(len(self._pending), f"{self._slot.name} was quarantined")
        except _CampaignEnded:
            if not self._state.interrupted.is_set():
                self._drop_jobs(len(self._pending), self._out_of_time_reason)
        finally:
            self._state.activities.pop(self._slot.name, None)

    @property
    def _out_of_time_reason(self) -> str:
        budget_s = self._state.schedule.campaign.keys.budget or 0
        return f"the campaign's time budget of {show(budget_s, 's')} left no time for it"

    def _run_next_job(self) -> None:
        job, state = self._pending[0], self._state
        if job.min_duration_s + max(self._cooled_at_s - time.monotonic(), 0.0) < state.remaining_s:
            self._set_activity("cooling down", wait_s=self._cooled_at_s - time.monotonic())
            self._wait_until_healthy()
        if job.min_duration_s >= state.remaining_s:  # a shorter job may still fit
            self._drop_jobs(1, self._out_of_time_reason)
            return
        self._set_activity(job.test)
        self._pending.popleft()
        try:
            runs = run_attempt(state, self._slot, job, self._launcher, state.remaining_s + _BUDGET_OVERRUN_S)
        except Exception:  # an error such as a full disk must not leave a motor running
            if lockout_reason(self._rig, self._slot.grace_s):
                state.log(f"{self._slot.name}: {self._retry_stop(job)}")
            raise
        self._cooled_at_s = time.monotonic() + self._slot.cool_down_s
        self._note_pre_arm_action(runs)
        self._quarantine_if_unusable(job, runs)

    def _drop_jobs(self, count: int, reason: str) -> None:
        if jobs := [self._pending.popleft().number for _ in range(count)]:
            self._state.campaign_run.record(JobsDropped(jobs=jobs, reason=reason))

    def _set_activity(self, activity: str, wait_s: float = 0.0) -> None:
        """Show the activity in the progress line, and wait. Raises _CampaignEnded."""
        state = self._state
        state.activities[self._slot.name] = activity
        if state.interrupted.wait(max(min(wait_s, state.remaining_s), 0.0)) or state.remaining_s <= 0:
            raise _CampaignEnded

    def _acquire_place(self, cleanup: ExitStack) -> None:
        deadline_s = time.monotonic() + self._max_wait_s
        while True:
            self._set_activity("waiting for its labgrid place")
            requested_s = time.monotonic()
            try:
                cleanup.enter_context(holding_place(self._rig, min(_PLACE_WAIT_S, self._max_wait_s)))
                break
            except Blocked as refusal:
                # An immediate refusal means a configuration error or an unreachable coordinator, not a queue.
                if time.monotonic() >= deadline_s or time.monotonic() - requested_s < _PLACE_WAIT_S:
                    raise _Quarantine(str(refusal)) from refusal
        self._add_child_environment(place_environment(self._rig))

    def _add_child_environment(self, variables: dict[str, str]) -> None:
        self._launcher.environment = {**self._launcher.environment, **variables}

    def _wait_until_healthy(self) -> None:
        deadline_s, failed_checks = time.monotonic() + self._max_wait_s, 0
        while (health := self._check_health()).state != "healthy":
            if health.state == "unhealthy":
                failed_checks += 1
            if health.state == "unusable" or failed_checks >= _MAX_FAILED_CHECKS:
                raise _Quarantine(health.reason)
            if health.state in ("busy", "hot") and time.monotonic() >= deadline_s:
                raise _Quarantine(f"{health.reason} (waited {show(self._max_wait_s, 's')})")
            self._set_activity(health.reason, wait_s=_RECHECK_S)

    def _check_health(self) -> Health:
        self._set_activity("health check")
        try:
            refuse_if_place_lost(self._rig)
        except Blocked as loss:
            return Health("unusable", str(loss))
        if not self._slot.ports or self._is_pre_arm_action_pending:  # a drive may have no firmware until it is flashed
            return Health.locked_out(reason) if (reason := lockout_reason(self._rig)) else HEALTHY
        reply = self._request("check", self._launcher)
        self._set_activity("health check")  # raises if the check was interrupted, which is not the rig's fault
        if reply.health is None:
            return Health("unhealthy", f"its health check could not run: {reply.refusal}")
        return Health(reply.health, reply.reason)

    def _request(
        self, kind: Literal["check", "stop"], launcher: ChildLauncher, overrides: Sequence[str] = ()
    ) -> ChildReply:
        files = self._state.child_files(f"{kind}-{self._state.schedule.slots.index(self._slot) + 1}")
        with suppress(OSError):
            files.reply.unlink()
        options = self._slot.options(self._state.schedule.options, overrides)
        request = ChildRequest(kind, options, [], files, cool_below_degc=self._slot.cool_below_degc)
        child = launcher.run(request, _REQUEST_TIMEOUT_S)
        with suppress(OSError):
            files.reply.unlink()
        last_line = child.output.rpartition("\n")[2] or "its process ended unexpectedly"
        return child.reply or ChildReply(refusal="it timed out" if child.terminated_by else last_line)

    def _note_pre_arm_action(self, runs: Sequence[Run]) -> None:
        """Have later jobs skip the rig's `before_arming` action, such as a flash, once it has succeeded."""
        if not self._is_pre_arm_action_pending:
            return
        for run in runs:
            if any(one.name == self._rig.keys.before_arming and one.succeeded for one in run.evaluation.actions):
                self._add_child_environment({DONE_VARIABLE: run.path.name})
        self._is_pre_arm_action_pending = not any(run.record.events_of(EngineLaunched) for run in runs)

    def _quarantine_if_unusable(self, job: Job, runs: Sequence[Run]) -> None:
        if any(map(may_have_left_motor_running, runs)) or lockout_reason(self._rig):
            raise _Quarantine(self._retry_stop(job))
        for code, reason in (pair for run in runs for pair in run.coded_reasons):
            if code == ReasonCode.OPERATOR_STOP:
                raise _Quarantine(f"it was {reason}")
            if code in _PERSISTENT_REASONS:
                raise _Quarantine(reason)

    def _retry_stop(self, job: Job) -> str:
        """Stop the rig again, even after an interruption or the loss of its place, and describe the result."""
        if not self._slot.ports:
            return "the stop of a run was not confirmed"
        self._state.activities[self._slot.name] = "retrying the stop"
        reply = self._request("stop", dataclasses.replace(self._launcher, interrupted=Event()), job.overrides)
        if reply.stop_confirmed and not lockout_reason(self._rig):
            return (
                "the stop of a run was not confirmed. A second stop was confirmed; find the cause before the next run"
            )
        return "STOP NOT CONFIRMED, and a motor may be running. Make sure that it is safe, then run `twinrig stop`"
