"""The entry to every run, and the handle through which the caller waits for it or aborts it.

In real time a background thread drives the sequencer, so that no signal or failing test can interrupt it. In virtual
time the run advances only while the caller waits for it.
"""

import inspect
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from twinrig.analysis.run import Run
from twinrig.config.document import suggest
from twinrig.graph.build import RunGraph
from twinrig.loop.instance import Instance
from twinrig.loop.jit.cache import Progress
from twinrig.loop.layout import Phase
from twinrig.record.events import Event
from twinrig.runner.compilation import compile_run
from twinrig.runner.executors.base import Executor
from twinrig.runner.options import Options
from twinrig.runner.results import amend_run, create_run_folder
from twinrig.runner.sequencer import Sequencer
from twinrig.schema.authority import EVENTS
from twinrig.util.reason_codes import ReasonCode
from twinrig.util.signals import deferring_signals, describe_interruption

_WAIT_POLL_S = 0.002
_REALTIME_PROGRESS_S, _VIRTUAL_PROGRESS_S = 0.1, 10.0


def execute(
    graph: RunGraph,
    options: Options,
    *,
    progress: Progress | None = None,
    on_created: Callable[["Session"], object] | None = None,
    on_launched: Callable[["Session"], object] | None = None,
) -> "Session":
    """Start a run, and return once its scenario is running or it has ended without running.

    `on_created` is called as soon as the run has a folder, so that a caller who is interrupted can still report it.
    `on_launched` is called once the ports are open, before any device is identified.

    Raises FileError if a block does not compile, and Blocked if the run folder cannot be written. Every other refusal
    is the run's verdict.
    """
    compile_run(graph, progress)
    session = Session(graph, options)
    session._start(on_created, on_launched)
    return session


class Session:
    """A run that `execute` has started."""

    def __init__(self, graph: RunGraph, options: Options) -> None:
        self.graph, self.options = graph, options
        self.writer = create_run_folder(graph, options)
        self.plan = self.writer.record().plan
        self.sequencer = Sequencer(graph, options, self.writer)
        self._steps = self.sequencer.run()
        self._thread: threading.Thread | None = None
        self._is_started = threading.Event()
        self._judging_error: Exception | None = None

    @property
    def executor(self) -> Executor:
        return self.sequencer.executor

    @property
    def instance(self) -> Instance:
        return self.executor.instance

    @property
    def period_s(self) -> float:
        return self.graph.period_s

    @property
    def time_s(self) -> float | None:
        """The time since the scenario's first tick, or None before it."""
        return self.instance.time_s if self.sequencer.is_launched else None

    @property
    def is_finished(self) -> bool:
        return self.sequencer.finished.is_set()

    @property
    def is_running(self) -> bool:
        return self.time_s is not None and not (self.is_finished or self.executor.has_reached(Phase.STOPPING))

    def wait(self, on_progress: Callable[[], object] = lambda: None) -> Run:
        """Let the run end, and return it with its verdict."""
        with self._aborting_on_error():
            if self._thread:
                while not self.sequencer.finished.wait(_REALTIME_PROGRESS_S):
                    on_progress()
                self._thread.join()
            else:
                while self.is_running:
                    self.advance(until_s=(self.time_s or 0.0) + _VIRTUAL_PROGRESS_S)
                    on_progress()
                self.sequencer.finish()
        if self._judging_error:
            raise self._judging_error
        return self.sequencer.judged_run()

    def advance(self, condition: Callable[[], bool] | None = None, until_s: float = math.inf) -> None:
        """Let the run continue until the condition is true, the time is reached, or the run ends."""
        with self._aborting_on_error():
            if self._thread:
                while self.is_running and not (condition and condition()) and (self.time_s or 0.0) < until_s:
                    time.sleep(_WAIT_POLL_S)
            elif self.is_running:
                self.sequencer.run_scenario(condition, until_s)

    def abort(self, reason: str, code: ReasonCode = ReasonCode.ABORTED) -> Run:
        """Stop the run now, unless it has finished, and return it. No signal can interrupt the stop."""
        with deferring_signals():
            if not self.is_finished:
                self.sequencer.abort(reason, code)
                if self._thread or inspect.getgeneratorstate(self._steps) == inspect.GEN_RUNNING:
                    self.sequencer.finished.wait()
                else:
                    self.sequencer.finish()
        return self.sequencer.judged_run()

    def amend(self, event: Event) -> Run:
        """Add an event to the finished run, and judge it again."""
        self.sequencer.result = amend_run(self.wait(), event)
        return self.sequencer.result

    def raise_event(self, name: str) -> bool:
        """Report an authority event from any thread, and return whether the manifest withdraws authority for it.

        After the run's end the withdrawal still goes into the ledger, and FileError is raised if it cannot.
        """
        if name not in EVENTS:
            raise ValueError(f"{name} is not an event that withdraws authority. {suggest(name, EVENTS)}")
        return bool(self.sequencer.authority and self.sequencer.authority.raise_event(name))

    def _start(self, *callbacks: Callable[["Session"], object] | None) -> None:
        with self._aborting_on_error():
            for callback in callbacks:
                if not next(self._steps, False):
                    return
                if callback:
                    callback(self)
            if self.graph.rig.realtime:
                with deferring_signals():
                    thread = threading.Thread(target=self._run_in_background, name="twinrig sequencer")
                    thread.start()
                    self._thread = thread
                self._is_started.wait()
            else:
                next(self._steps, False)

    def _run_in_background(self) -> None:
        try:
            next(self._steps, False)
            if self.is_running:
                self._is_started.set()
            next(self._steps, False)
        except Exception as error:
            if self.sequencer.result is None:  # any earlier error is in the run's verdict
                self._judging_error = error
        finally:
            self._is_started.set()

    @contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abort(describe_interruption(error), ReasonCode.INTERRUPTED)
            raise
