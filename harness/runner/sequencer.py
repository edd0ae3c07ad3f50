"""The order of a run, from locking the rig to the verdict. `Sequencer.run` and `finish` show all of it."""

import math
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress

from twinrig.analysis.run import Run
from twinrig.graph.axis.stop_sequence import StopOutcome
from twinrig.graph.build import RunGraph
from twinrig.loop.layout import Phase
from twinrig.record.events import RunBlocked
from twinrig.record.writer import RunWriter
from twinrig.runner import results
from twinrig.runner.actions.pre_arm import run_pre_arm_action
from twinrig.runner.actions.scheduler import ActionScheduler
from twinrig.runner.arming import ArmingSequence
from twinrig.runner.authority_service import AuthorityService
from twinrig.runner.executors.base import Executor
from twinrig.runner.executors.policy_host import PolicyHosts
from twinrig.runner.executors.realtime import RealtimeExecutor
from twinrig.runner.executors.virtual import MAX_STEP_TICKS, VirtualExecutor
from twinrig.runner.messages import RUN_ENDED_FIRST
from twinrig.runner.options import Options
from twinrig.runner.parameters import SettingsJournal
from twinrig.runner.preconditions import check_preconditions
from twinrig.runner.resources import RunResources
from twinrig.runner.startup import Startup
from twinrig.util.errors import Blocked
from twinrig.util.reason_codes import ReasonCode
from twinrig.util.signals import deferring_signals, describe_interruption


class Sequencer:
    # These exist once the run is launched.
    executor: Executor
    armings: dict[str, ArmingSequence]
    actions: ActionScheduler

    def __init__(self, graph: RunGraph, options: Options, writer: RunWriter) -> None:
        self._graph, self._options, self._writer = graph, options, writer
        self._resources = RunResources(graph, options, writer)
        self._policies = PolicyHosts(graph, writer)
        self._crashes: list[Exception] = []
        self._caller = threading.current_thread()
        self.authority = AuthorityService.of(graph, options, writer)
        self.is_launched = False
        self.finished = threading.Event()
        self.result: Run | None = None

    def run(self) -> Generator[bool, None, None]:
        """Carry out the run, and hand control back to the session at each `yield`.

        Every run ends in `finish`, just below: after the scenario's end, a refusal, an exception or an abort.
        """
        graph, options, writer, resources = self._graph, self._options, self._writer, self._resources
        try:
            yield True  # the run has its folder
            results.enter_start(writer, under_authority=bool(self.authority))
            check_preconditions(graph, options)
            resources.lock()
            run_pre_arm_action(graph.rig, options, writer)
            self._launch()
            yield True  # the ports are open; in real time, a background thread continues from here
            self._policies.start(self.executor.instance)
            startup = Startup(graph, options, writer, self.executor, self.armings, self.actions)
            startup.identify_devices()
            startup.arm_axes()
            startup.move_to_start()
            startup.release_to_external_controller()
            startup.start_scenario(self.authority)
            yield True  # the scenario is running; in virtual time, the caller advances it
            self.run_scenario()
        except Blocked as refusal:
            writer.add_event(RunBlocked(code=refusal.code, reason=str(refusal)))
        except GeneratorExit:
            if not self.finished.is_set():
                writer.add_abort(ReasonCode.RUN_ABANDONED, "nothing waited for the run to end")
            raise
        except BaseException as error:
            self._record_error(error)
            raise
        finally:
            if not sys.is_finalizing():  # only a run in virtual time can be left then, and it could start no thread
                self.finish()

    def finish(self) -> None:
        """Stop the axes, close everything, and judge the run. A second call does nothing.

        The session also calls this, so a signal that arrives just before signals are deferred cannot skip it.
        """
        with deferring_signals(), self._finishing():
            if self.finished.is_set():
                return
            with self._recording_crash(), self._resources, self._closing_authority():
                if self.is_launched:
                    for step in (
                        self._stop_axes,
                        self._restore_settings,
                        self.executor.close_tick,
                        self._policies.record_files_opened,
                        lambda: self._resources.sensors.record_problems(self.executor.instance),
                        self.executor.confirm_stop_and_close_record,
                    ):
                        with self._recording_crash():  # the later steps include the last resort, so they must run
                            step()
            # The rig is unlocked now, so judging does not keep another run waiting.
            self._print_crashes()
            self._writer.close()
            self.result = results.finish_run(self._writer, under_authority=bool(self.authority))

    def run_scenario(self, condition: Callable[[], bool] | None = None, until_s: float = math.inf) -> None:
        """Serve the running scenario until the condition is true, the time is reached, or the stop begins."""
        executor, instance = self.executor, self.executor.instance
        needs_every_tick = condition or self._policies or self.actions.needs_every_tick or self.authority
        while not executor.has_reached(Phase.STOPPING) and not (condition and condition()):
            time_s = (instance.time_s or 0.0) + 1e-9
            self.actions.start_scheduled(time_s)
            self._serve_requests_from_tick()
            if time_s >= until_s:
                return
            free_ticks = min((min(until_s, self.actions.next_due_s) - time_s) / instance.period_s, MAX_STEP_TICKS)
            executor.step(1 if needs_every_tick else math.ceil(free_ticks))

    def abort(self, reason: str, code: ReasonCode) -> None:
        """Record the reason, and ask the tick to stop. Any thread may call this."""
        self._writer.add_abort(code, reason)
        if self.is_launched:
            self.executor.instance.request_stop()

    def judged_run(self) -> Run:
        """Return the finished run."""
        self.result = self.result or results.judge_and_store(self._writer)
        return self.result

    def _launch(self) -> None:
        """Open the ports and start the tick, with no axis engaged."""
        graph = self._graph
        executor_type = RealtimeExecutor if graph.rig.realtime else VirtualExecutor
        self.executor = executor = executor_type(graph, self._options, self._writer, self._resources)
        self._resources.open_ports(executor.instance)
        with deferring_signals():
            executor.start()
            self.armings = {
                name: ArmingSequence(executor.procedures, name, SettingsJournal.of(graph.rig, name))
                for name in graph.parts.axes
            }
            self.actions = ActionScheduler(graph, self._options, self._writer, executor, self.armings)
            self.is_launched = True

    def _serve_requests_from_tick(self) -> None:
        self.actions.brakes.engage_where_disabled()
        if self.authority:
            self.authority.serve(self.executor.instance)
        self._policies.serve()
        for axis in self._graph.parts.relayed_error_axes:
            self.executor.ports.relay_error(axis)
        self.actions.start_for_faults()

    def _stop_axes(self) -> None:
        """Wait while the tick brakes and disables each axis, and engage the holding brakes when it asks for them."""
        executor = self.executor
        if not executor.has_reached(Phase.STOPPING):
            executor.instance.request_stop()
        self._policies.end()
        executor.step_until(Phase.STOPPING)
        executor.procedures.cancel_all(RUN_ENDED_FIRST)
        self.actions.brakes.engage_for_stop()
        executor.step_until(Phase.STOPPED, MAX_STEP_TICKS)

    def _restore_settings(self) -> None:
        """Restore each drive that is known to be idle. Its old settings may have no watchdog, and wider limits."""
        executor, procedures = self.executor, {}
        while executor.has_reached(Phase.CLOSED) and not executor.has_ended:  # the standby is still stopping
            executor.step()
        for name, arming in self.armings.items():
            if not arming.has_changed_settings:
                continue
            outcome = executor.read_stop_row(self._graph.parts.rows[name].stop.outcome)
            if outcome in (StopOutcome.CONFIRMED, StopOutcome.NOT_AT_REST):
                procedures[name] = arming.parameters.restore()
            else:
                self._writer.add_note(f"the settings of {name} were NOT restored, because it may not be idle")
        for name, task in executor.run_after_stop(procedures).items():
            if task.error is not None:
                reason = f"the settings of {name} were NOT restored: {task.error}"
                self._writer.add_abort(ReasonCode.SETTINGS_NOT_RESTORED, reason)

    def _record_error(self, error: BaseException) -> None:
        """In the caller's thread the error goes on to the caller. In the background it is a crash."""
        if isinstance(error, Exception) and threading.current_thread() is not self._caller:
            self._record_crash(error)
        else:
            self._writer.add_abort(ReasonCode.INTERRUPTED, describe_interruption(error))

    def _record_crash(self, error: Exception) -> None:
        self._crashes.append(error)
        self._writer.add_abort(ReasonCode.HARNESS_FAILED, f"twinrig failed: {type(error).__name__}: {error}")

    def _print_crashes(self) -> None:
        """Printing can block for ever, so it comes after the stop."""
        for crash in self._crashes:
            with suppress(OSError):
                traceback.print_exception(crash)

    @contextmanager
    def _recording_crash(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._record_crash(error)

    @contextmanager
    def _closing_authority(self) -> Iterator[None]:
        """Put the withdrawals into the ledger before the rig is unlocked, so that the next run sees them."""
        try:
            yield
        finally:
            if self.authority:
                self.authority.close(self.executor.instance if self.is_launched else None)

    @contextmanager
    def _finishing(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.finished.set()
