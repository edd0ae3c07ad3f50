"""One rig's night: its tests one after another, with a rest and a health check before each."""

import dataclasses
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from threading import Event
from typing import Any, Literal

from twinrig.analysis.run import Run
from twinrig.campaign.attempt import carry_out, may_be_running
from twinrig.campaign.child.launcher import ChildLauncher, ChildRequest
from twinrig.campaign.health import Health, dirt_on, health_of_dirty
from twinrig.campaign.rigs import RigSlot
from twinrig.campaign.schedule import Job
from twinrig.campaign.state import CampaignState
from twinrig.config.units import show
from twinrig.record.events import EngineLaunched
from twinrig.runner.actions.pre_arm import DONE_VARIABLE
from twinrig.runner.labgrid.lease import holding_place, place_environment, refuse_if_place_lost
from twinrig.util.errors import Blocked
from twinrig.util.reason_codes import ReasonCode

_ERRAND_TIMEOUT_S = 180.0
_RECHECK_S = 2.0
_UNWELL_CHECKS = 3  # one lost reply does not condemn a rig
_QUEUE_TURN_S = 5.0
_OVERRUN_S = 60.0  # that a test which is going gets beyond the budget
# After these, every further run on the rig would end alike.
_HOPELESS = (ReasonCode.NOT_ARMED, ReasonCode.PRE_ARM_ACTION_FAILED, ReasonCode.RIG_LOCKED_OUT)


class _Quarantine(Exception):
    """Why the rig can do no more tonight."""


class _NightOver(Exception):
    """The budget is spent, or the campaign was interrupted."""


class RigWorker:
    def __init__(self, shift: CampaignState, station: RigSlot, cores: Sequence[int]) -> None:
        self._shift, self._station, self._rig = shift, station, station.rig
        self._patience_s = shift.schedule.campaign.keys.patience
        settled = shift.night.settled_jobs()
        self._waiting = deque(j for j in shift.schedule.jobs if j.rig == station.name and j.number not in settled)
        folder, environment = shift.schedule.campaign.folder, shift.environment
        self._dispatch = ChildLauncher(folder, shift.interrupted, station.grace_s, environment, [shift.lock], cores)
        self._rested_s = time.monotonic() + station.cool_down_s * bool(shift.night.events("began"))
        self._awaits_flash = bool(self._rig.keys.before_arming)

    def work(self) -> None:
        """Every test of the rig is in the journal afterwards, as ended or as passed over, unless it is interrupted."""
        unstopped = self._shift.unstopped.get(self._station.name)
        if not (self._waiting or unstopped):
            return
        try:
            with ExitStack() as cleanup:
                self._take_place(cleanup)
                if unstopped and dirt_on(self._rig):  # or else somebody has stopped it since
                    raise _Quarantine(self._stop_again(unstopped))
                while self._waiting:
                    self._next()
        except _Quarantine as reason:
            self._shift.night.record("quarantined", rig=self._station.name, reason=str(reason))
            self._shift.tell(f"{self._station.name} is QUARANTINED: {reason}")
            self._pass_over(len(self._waiting), f"{self._station.name} was quarantined")
        except _NightOver:
            if not self._shift.interrupted.is_set():
                self._pass_over(len(self._waiting), self._out_of_time)
        finally:
            self._shift.doing.pop(self._station.name, None)

    @property
    def _out_of_time(self) -> str:
        return f"the night's budget of {show(self._shift.schedule.campaign.keys.budget or 0, 's')} left no time for it"

    def _next(self) -> None:
        job, shift = self._waiting[0], self._shift
        if job.least_s + max(self._rested_s - time.monotonic(), 0.0) < shift.left_s:
            self._rest(self._rested_s - time.monotonic(), "cooling down")
            self._await_health()
        if job.least_s >= shift.left_s:  # a shorter one may still fit
            self._pass_over(1, self._out_of_time)
            return
        self._rest(0.0, job.test)
        self._waiting.popleft()
        try:
            runs = carry_out(shift, self._station, job, self._dispatch, shift.left_s + _OVERRUN_S)
        except Exception:  # such as a full disk, which is no reason to leave a motor running
            if dirt_on(self._rig, self._station.grace_s):
                shift.tell(f"{self._station.name}: {self._stop_again(job)}")
            raise
        self._rested_s = time.monotonic() + self._station.cool_down_s
        self._heed(job, runs)

    def _pass_over(self, count: int, reason: str) -> None:
        if jobs := [self._waiting.popleft().number for _ in range(count)]:
            self._shift.night.record("passed_over", jobs=jobs, reason=reason)

    def _rest(self, duration_s: float, doing: str) -> None:
        self._shift.doing[self._station.name] = doing
        if self._shift.interrupted.wait(max(min(duration_s, self._shift.left_s), 0.0)) or self._shift.left_s <= 0:
            raise _NightOver

    def _take_place(self, cleanup: ExitStack) -> None:
        deadline = time.monotonic() + self._patience_s
        while True:
            self._rest(0.0, "waiting for its place")
            asked = time.monotonic()
            try:
                cleanup.enter_context(holding_place(self._rig, min(_QUEUE_TURN_S, self._patience_s)))
                break
            except Blocked as refusal:
                # A refusal that did not wait is no queue, but a mistake or a coordinator that is down.
                if time.monotonic() >= deadline or time.monotonic() - asked < _QUEUE_TURN_S:
                    raise _Quarantine(str(refusal)) from refusal
        self._tell_children(place_environment(self._rig))

    def _tell_children(self, variables: dict[str, str]) -> None:
        self._dispatch = dataclasses.replace(self._dispatch, environment={**self._dispatch.environment, **variables})

    def _await_health(self) -> None:
        deadline, unwell = time.monotonic() + self._patience_s, 0
        while (health := self._check()).state != "fit":
            unwell += health.state == "unwell"
            is_hopeless = unwell >= _UNWELL_CHECKS if health.state == "unwell" else time.monotonic() >= deadline
            if is_hopeless or health.state == "barred":
                waited = f", still after {show(self._patience_s, 's')}" * (health.state in ("busy", "hot"))
                raise _Quarantine(f"{health.reason}{waited}")
            self._rest(_RECHECK_S, health.reason)

    def _check(self) -> Health:
        self._rest(0.0, "checking its health")
        try:
            refuse_if_place_lost(self._rig)
        except Blocked as loss:
            return Health("barred", str(loss))
        if not self._station.ports or self._awaits_flash:  # a drive may have no firmware until then
            return health_of_dirty(dirt) if (dirt := dirt_on(self._rig)) else Health("fit")
        answer = self._ask("check", self._dispatch)
        self._rest(0.0, "checking its health")
        return (
            Health(**answer) if "state" in answer else Health("unwell", f"its health check broke: {answer['refusal']}")
        )

    def _ask(
        self, kind: Literal["check", "stop"], dispatch: ChildLauncher, changes: Sequence[str] = ()
    ) -> dict[str, Any]:
        stem = self._shift.stem_for(f"{kind}-{self._shift.schedule.stations.index(self._station) + 1}")
        with suppress(OSError):
            stem.with_suffix(".answer").unlink()
        options = self._station.options(self._shift.schedule.options, changes)
        request = ChildRequest(kind, options, [], stem.with_suffix(".answer"), None, self._station.cool_below_degc)
        ended = dispatch.send(request, stem.with_suffix(".log"), _ERRAND_TIMEOUT_S)
        with suppress(OSError):
            request.answer.unlink()
        last_line = ended.output.rpartition("\n")[2]
        return ended.answer or {"refusal": "it hung" if ended.cut_by else last_line or "its process died"}

    def _heed(self, job: Job, runs: Sequence[Run]) -> None:
        """What a test's runs mean for the tests after it."""
        flash = self._rig.keys.before_arming
        for run in runs if self._awaits_flash else ():
            if any(action["name"] == flash and action["worked"] for action in run.result["actions"]):
                self._tell_children({DONE_VARIABLE: run.path.name})
        self._awaits_flash &= not any(run.record.events_of(EngineLaunched) for run in runs)
        if any(may_be_running(run) for run in runs) or dirt_on(self._rig):
            raise _Quarantine(self._stop_again(job))
        for code, reason in (pair for run in runs for pair in run.coded_reasons):
            if code == ReasonCode.OPERATOR_STOP:
                raise _Quarantine(f"it was {reason}")
            if code in _HOPELESS:
                raise _Quarantine(reason)

    def _stop_again(self, job: Job) -> str:
        """Nobody is there to do it. Neither an interruption nor a lost place keeps it from being tried."""
        if not self._station.ports:
            return "the stop of a run was not confirmed"
        self._shift.doing[self._station.name] = "stopping it again"
        answer = self._ask("stop", dataclasses.replace(self._dispatch, interrupted=Event()), job.changes)
        if answer.get("confirmed") and not dirt_on(self._rig):
            return "the stop of a run was not confirmed. A second stop was, but find out why before it runs again"
        return "STOP NOT CONFIRMED, and a motor may be running. Make sure that it is safe, then run `twinrig stop`"
