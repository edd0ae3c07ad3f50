"""One run, from its folder being made to its verdict.

In real time a thread of the supervisor conducts it, where no signal or failing test can interrupt it. In virtual time
it advances only while the caller waits for it.
"""

import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from twinrig.analysis.run import Run
from twinrig.config.document import suggest
from twinrig.graph.build import RunGraph
from twinrig.graph.external.modes import external_of
from twinrig.loop.instance import Instance
from twinrig.loop.layout import Phase
from twinrig.record.writer import RunWriter
from twinrig.runner.authority_service import AuthorityService
from twinrig.runner.executors.ports import facing_links
from twinrig.runner.labgrid.lease import Lease, use_place
from twinrig.runner.ledger_entries import enter_beginning, enter_end
from twinrig.runner.messages import HARNESS_FAILED, NOT_AS_REQUIRED
from twinrig.runner.options import Options
from twinrig.runner.plan import identities_of, plan_of
from twinrig.runner.resources import Stage
from twinrig.runner.sequencer import Conductor
from twinrig.schema.action import WHY_WITHHELD
from twinrig.schema.authority import EVENTS
from twinrig.schema.scenario import REARM
from twinrig.sdk.fault import RigFault
from twinrig.util.errors import Blocked
from twinrig.util.reason_codes import ReasonCode
from twinrig.util.signals import deferring_signals, describe_interruption

_WAIT_POLL_S = 0.002


class Session:
    def __init__(self, graph: RunGraph, options: Options) -> None:
        """The assembly must have been compiled. Raises Blocked only if there is no room even for a run folder."""
        self.graph, self._options = graph, options
        self.plan = plan_of(graph, options)
        documents = graph.scenario.document.packed("scenario") | graph.rig.packed()
        self.writer = RunWriter.create(options.runs, self.plan, identities_of(graph), documents)
        self._cleanup = ExitStack()
        self._stage: Stage | None = None
        self._conductor: Conductor | None = None
        self._in_background = False
        self._crashes: list[Exception] = []
        self._armed, self._finished = threading.Event(), threading.Event()
        rig, terms = graph.rig, graph.parts.grant
        folder, runs_real_actions = rig.document.path.resolve().parent, options.arm and not rig.is_substituted
        self._authority_service = (
            AuthorityService(terms, self.writer, folder, runs_real_actions, rig.realtime, options.is_scratch)
            if terms
            else None
        )

    @property
    def time_s(self) -> float | None:
        """From the first running tick; None before it."""
        return self._stage.instance.time_s if self._stage else None

    @property
    def instance(self) -> Instance:
        assert self._stage, "the run has no machine"
        return self._stage.instance

    @property
    def conductor(self) -> Conductor:
        assert self._conductor, "the run was never launched"
        return self._conductor

    @property
    def period_s(self) -> float:
        return self.graph.period_s

    @property
    def is_finished(self) -> bool:
        return self._finished.is_set()

    @property
    def is_running(self) -> bool:
        return self.time_s is not None and not (
            self.is_finished or (self._stage and self._stage.has_reached(Phase.STOPPING))
        )

    def start(self) -> None:
        """Returns once the run is running, or has ended without running."""
        with self._ending_if_interrupted():
            try:
                self._open()
            except Blocked as refusal:
                self.writer.event("blocked", code=refusal.code, reason=str(refusal))
                self._finish()
                return
            if self.graph.rig.realtime:
                with deferring_signals():
                    threading.Thread(target=self._conduct, name="twinrig conductor").start()
                    self._in_background = True
                self._armed.wait()
            else:
                self._arm()

    def wait(self, on_progress: Callable[[], None] | None = None) -> Run:
        with self._ending_if_interrupted():
            if self._in_background:
                while not self._finished.wait(0.1):
                    if on_progress:
                        on_progress()
            elif not self.is_finished:
                while self.is_running:
                    self.advance(until_s=(self.time_s or 0.0) + 10.0)
                    if on_progress:
                        on_progress()
                self._finish()
        return self.writer.finished_run()

    def advance(self, holds: Callable[[], bool] | None = None, until_s: float = math.inf) -> None:
        """Let the run go on until a condition holds, a time is reached, or it ends."""
        with self._ending_if_interrupted():
            if self._in_background:
                while self.is_running and not (holds and holds()) and (self.time_s or 0.0) < until_s:
                    time.sleep(_WAIT_POLL_S)
            elif self._conductor and self.is_running:
                self._conductor.run_until(holds, until_s)

    def raise_event(self, name: str) -> bool:
        """Report an event from any thread. Returns whether the manifest takes authority away for it.

        After the run's end it still goes into the ledger, and raises FileError if it cannot.
        """
        if name not in EVENTS:
            raise ValueError(f"{name} is not an event that withdraws authority. {suggest(name, EVENTS)}")
        return bool(self._authority_service and self._authority_service.raise_event(name))

    def abort(self, reason: str, code: ReasonCode = ReasonCode.ABORTED) -> Run:
        """Stop now. No signal can cut this short."""
        with deferring_signals():
            if not self.is_finished:
                self.writer.event("aborted", code=code, reason=reason)
                if self._stage:
                    self._stage.instance.request_stop()
                if self._in_background:
                    self._finished.wait()
                else:
                    self._finish()
        return self.writer.finished_run()

    @contextmanager
    def _ending_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abort(describe_interruption(error), ReasonCode.INTERRUPTED)
            raise

    def _open(self) -> None:
        rig, options, terms = self.graph.rig, self._options, self.graph.parts.grant
        enter_beginning(self.writer, under_authority=bool(terms))
        for path in (path for part in self.graph.binding.components for path in part.identity.changed_files()):
            reason = f"{path} has changed since the scenario was loaded, so the record would not show what ran."
            raise Blocked(f"{reason} Start again.", ReasonCode.FILE_CHANGED)
        links = rig.links_of(self.graph.parts.members) | facing_links(rig, self.graph.parts)
        heard = {axis.link for axis in rig.axes.values() if axis.role == "observed"}
        named = [str(link.port_name) for name, link in links.items() if link.channel and name not in heard]
        if options.require and not (links and all(link.channel for link in links.values())):
            source = "emulated" if links else "simulated"
            raise Blocked(f"this run would be {source}, {NOT_AS_REQUIRED}", ReasonCode.HARDWARE_REQUIRED)
        if named and not options.arm:
            raise Blocked(
                f"not armed: this run would transmit on {', '.join(named)}, and a motor may move. Give --arm.",
                ReasonCode.NOT_ARMED,
            )
        actions = [rig.keys.actions[timed.do] for timed in self.graph.scenario.keys.actions if timed.do != REARM]
        actions += [rig.keys.actions[fault.action] for fault in self.graph.parts.faults if isinstance(fault, RigFault)]
        external = external_of(self.graph.scenario)
        actions += [rig.keys.actions[external.start]] if external and external.start else []
        actions += [terms.alert] if terms and terms.alert and not rig.is_substituted else []
        if not options.arm and not all(action.emulate for action in actions):
            raise Blocked(
                "not armed: this run would carry out a real action of the rig. Give --arm.", ReasonCode.ACTION_NOT_ARMED
            )
        for name, action in rig.keys.actions.items() if options.arm and not rig.is_substituted else ():
            is_needed = action in actions or name in rig.safety_actions
            if is_needed and action.is_withheld:
                raise Blocked(f"the action {name} cannot be run: {WHY_WITHHELD}")
            for variable in (variable for variable in action.variables if is_needed and variable not in os.environ):
                raise Blocked(f"the action {name} needs the environment variable {variable}. Set it.")
        self._stage = Stage(self.graph, options, self.writer, self._cleanup, self._take_place())
        with deferring_signals():
            self._stage.launch()
            self._conductor = Conductor(self.graph, options, self._stage, self.writer, self._authority_service)

    def _take_place(self) -> Lease | None:
        def note(text: str) -> None:
            self.writer.event("note", text=text)

        rig, purpose, options = self.graph.rig, self.graph.scenario.name, self._options
        place = use_place(rig, purpose, options.wait_s, self._cleanup, options.began_ns, note)
        if place:
            self.writer.event(
                "place", name=place.name, coordinator=place.coordinator, user=place.user, acquired_by=place.acquired_by
            )
            note(f"it had the labgrid place {place.name} at {place.coordinator}, as {place.user}")
        return place

    def _arm(self) -> None:
        assert self._conductor and self._stage
        try:
            self._conductor.arm()
        except Blocked as refusal:
            self.writer.event("blocked", code=refusal.code, reason=str(refusal))
            self._stage.instance.request_stop()

    def _conduct(self) -> None:
        assert self._conductor
        try:
            self._arm()
            if self.is_running:
                self._armed.set()
            self._conductor.run_until()
        except Exception as error:
            self._note_crash(error)
        finally:
            self._finish()

    def _note_crash(self, error: Exception) -> None:
        self._crashes.append(error)
        reason = f"{HARNESS_FAILED}: {type(error).__name__}: {error}"
        self.writer.event("aborted", code=ReasonCode.HARNESS_FAILED, reason=reason)

    def _finish(self) -> None:
        try:
            with deferring_signals():
                try:
                    with self._cleanup:
                        if self._authority_service:  # after the stop, and before the rig is let go
                            self._cleanup.callback(
                                self._authority_service.close, self._stage.instance if self._stage else None
                            )
                        if self._conductor and self._stage:
                            if not self._stage.has_reached(Phase.STOPPING):
                                self._stage.instance.request_stop()
                            self._conductor.finish()
                except Exception as error:
                    self._note_crash(error)
                for crash in self._crashes:  # only after the stop, since a print can block for ever
                    with suppress(OSError):
                        traceback.print_exception(crash)
                self.writer.close()
                enter_end(self.writer, under_authority=bool(self._authority_service))
                self._finished.set()
        finally:
            self._finished.set()
            self._armed.set()
