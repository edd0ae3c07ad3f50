"""A run that a Python test controls while it is running."""

import math
from collections.abc import Callable

import numpy as np

from twinrig.analysis.judge.values import known_values
from twinrig.analysis.run import Run
from twinrig.analysis.validity.readings import TICKS_TO_SHOW
from twinrig.config.document import suggest
from twinrig.config.expressions import parse_condition
from twinrig.config.units import parse_quantity
from twinrig.graph.faults.wiring import choose_axis, fault_row
from twinrig.graph.validation import check_action
from twinrig.loop.evaluator import evaluate_table
from twinrig.loop.layout import Phase, Row
from twinrig.loop.procedure import Procedure, Result, Until
from twinrig.loop.program import RUN_ROWS
from twinrig.models.policies.profile import Manual
from twinrig.record.events import FaultInjected, FinishedEarly, Note, TestIncomplete, TestRequest, Waited
from twinrig.record.freshness import is_stale
from twinrig.runner.live.expected_verdict import ExpectedVerdict, RunNotPassed
from twinrig.runner.live.raw_frames import Frame, RawBus, check_data, check_id, make_message
from twinrig.runner.messages import RUN_ENDED_FIRST
from twinrig.runner.procedure_scheduler import Task
from twinrig.runner.session import Session
from twinrig.schema.scenario import REARM
from twinrig.util.errors import ConfigError

_COMMAND_ROW, _COMMAND_IS_SET_ROW = "policy:value", "policy:is_set"  # of a `manual` policy


class LiveRun:
    """A run in progress. In virtual time it advances only while the test waits for it."""

    def __init__(
        self, session: Session, expected: ExpectedVerdict | None, after_run: Callable[[Session], object] | None = None
    ) -> None:
        """With no `expected` verdict, `wait` accepts any. `after_run` is called once, before that is checked."""
        self.session, self._graph, self._expected, self._after_run = session, session.graph, expected, after_run
        self._last_written: dict[str, tuple[float, float]] = {}  # by row: the value, and when it took effect
        self._waited_until_s = 0.0  # unlike `time_s`, this does not depend on how late the test's thread is
        self._acted_at_s: float | None = 0.0  # the time of the last command or injection, until the test lets time pass

    @property
    def time_s(self) -> float:
        return self.session.time_s or 0.0

    def read(self, signal: str) -> float:
        """Return the latest value in SI, or NaN if it is stale. After the run, return the last before the stop."""
        signals, instance = self._graph.program.signals, self.session.instance
        if signal not in signals:
            raise KeyError(f"{signal} is not a signal. {suggest(signal, signals)}")
        value = math.nan if is_stale(self.session.plan, signal, instance.__getitem__) else instance[signal]
        return value if self.session.is_running else float(known_values(self.wait().record, signal)[-1])

    def wait_until(self, time_s: float) -> None:
        """Let the run reach that time, counted from its first tick."""
        if time_s < self._waited_until_s - 1.5 * self.session.period_s:
            raise ValueError(
                f"the test has already waited until {self._waited_until_s:g} s, so {time_s:g} s is in the past. "
                "Give the time since the start, not a duration."
            )
        self._waited_until_s, self._acted_at_s = time_s, None
        self.session.advance(until_s=time_s)
        if not self.session.is_running:
            self.wait()
            if self.time_s + 1.5 * self.session.period_s < time_s:
                raise AssertionError(f"the run ended at {self.time_s:g} s, before {time_s:g} s")

    def wait_for(self, condition: str, timeout_s: float = math.inf) -> float:
        """Let the run continue until the condition is true, and return that time. It counts as a check."""
        __tracebackhide__ = True
        true_at_s = self._first_true_s(condition, timeout_s)
        if true_at_s is None:
            self.finish()
            raise AssertionError(f"{condition} did not become true by {self.time_s:g} s")
        self._waited_until_s = true_at_s
        return true_at_s

    def send_frame(
        self,
        id: int,
        data: bytes | list[int] = b"",
        *,
        extended: bool | None = None,
        remote: bool = False,
        fd: bool = False,
        axis: str | None = None,
        side: str | None = None,
    ) -> Frame:
        """Send one CAN frame on an axis's bus, toward its external controller if it has one. Returns once sent."""
        return RawBus(self.session, axis, side).send(make_message(id, data, extended, remote, fd))

    def wait_for_frame(
        self,
        id: int,
        data: bytes | list[int] = b"",
        *,
        timeout_s: float = math.inf,
        where: Callable[[Frame], bool] | None = None,
        after: Frame | None = None,
        axis: str | None = None,
        side: str | None = None,
    ) -> Frame:
        """Return the next frame from another node that has that id and begins with `data`. It counts as a check.

        With `after`, return the first since that frame, so that a reply which has already arrived is not missed.
        """
        __tracebackhide__ = True
        check_id(id)
        prefix = check_data(data)
        described = f"a frame {id:#x}" + (f" that begins with {prefix.hex(' ')}" if prefix else "")
        found = RawBus(self.session, axis, side).wait_for(
            id, lambda frame: frame.data.startswith(prefix) and (not where or where(frame)), described, after, timeout_s
        )
        if found is None:
            self.finish()
            raise AssertionError(f"{described} did not arrive by {self.time_s:g} s")
        self._acted_at_s = None
        return found

    def command(self, value: str | float) -> None:
        """Set the command of a `manual` policy: a quantity such as "200 rpm", or a number in SI."""
        policy = self._graph.scenario.policy
        if not isinstance(policy, Manual):
            raise ValueError("a test can command only under `policy: {kind: manual, axis: ..., command: ...}`")
        try:
            number = (
                parse_quantity(value).to(self._graph.rig.vectors.command_unit(policy.axis, policy.command))
                if isinstance(value, str)
                else value
            )
        except ConfigError as error:
            raise ValueError(f"the command {error}") from None
        if self._overwrites_within_a_tick(_COMMAND_ROW, number):
            self._invalidate(
                f"the command {value} came less than a tick after the one before it took effect, at "
                f"{self._last_written[_COMMAND_ROW][1]:g} s. Wait longer between two commands"
            )
        self._write_rows(f"the command {value}", {_COMMAND_ROW: float(number), _COMMAND_IS_SET_ROW: 1.0})

    def inject(self, fault: str, duration_s: float | None = None) -> None:
        """Start one of the scenario's `on_demand` faults. It lasts that long, or else for its own `duration`."""
        faults = {one.label: one for one in self._graph.scenario.faults if one.on_demand}
        if fault not in faults:
            hint = suggest(fault, faults)
            raise ValueError(f"{fault} is not one of the scenario's faults with `on_demand: true`. {hint}")
        if not isinstance(duration_s, int | float | None):
            raise TypeError(f"duration_s is {duration_s!r}; it must be a number of seconds")
        window_s = faults[fault].duration if duration_s is None else duration_s
        started_s, row = self.time_s, fault_row(faults[fault], "demanded_s")
        if window_s < 0 and self._overwrites_within_a_tick(row, window_s):
            self._invalidate(f"the fault {fault} was withdrawn as soon as it was injected. Wait between the two")
        self._write_rows(f"the fault {fault}", {row: window_s})
        is_timed = (duration_s is not None or "duration" in faults[fault].model_fields_set) and math.isfinite(window_s)
        injected = FaultInjected(fault=fault, time_s=started_s, duration_s=window_s if is_timed else None)
        self.session.writer.add_event(injected)

    def withdraw(self, fault: str) -> None:
        """End a fault that `inject` started."""
        self.inject(fault, -1.0)

    def finish(self) -> Run:
        """End the run now, as if its time were up. Raises as `wait` does."""
        __tracebackhide__ = True
        if self.session.is_running:
            if self._overwrites_within_a_tick(_COMMAND_ROW, 0.0):  # the stop commands 0 anyway
                self._invalidate("the test finished the run as soon as it had given a command. Wait after it")
            self.session.writer.add_event(FinishedEarly(time_s=self.time_s))
            self.session.instance.header.duration_ticks = 0
        return self.wait()

    def action(self, name: str) -> str:
        """Run one of the rig's actions, and return what it printed."""

        def start() -> Task[str]:
            if name != REARM:
                check_action(self._graph.rig, name)
            return self.session.sequencer.actions.start(name)

        return self._complete("the action", name, start)

    def rearm(self, axis: str | None = None) -> None:
        """Clear and enable an axis again, after an event that the scenario expected."""
        self._complete("the action", REARM, lambda: self.session.sequencer.actions.start(REARM, axis))

    def read_parameter(self, name: str, axis: str | None = None) -> str:
        """Return one of the drive's own parameters, as text in the drive's own units."""

        def start() -> Task[str]:
            chosen = self._axis_for_parameter(name, None, axis)
            return self.session.executor.procedures.add(self._graph.parts.axes[chosen].read_parameter(name), chosen)

        return self._complete("the parameter", name, start)

    def write_parameter(self, name: str, value: object, axis: str | None = None) -> None:
        """Set one of the drive's own parameters. It is read back, and restored after the run."""

        def write(chosen: str) -> Procedure[None]:
            yield from self.session.sequencer.armings[chosen].parameters.write(name, str(value))
            text = f"the test set {name} of {chosen} to {value}, at {self.time_s:g} s"
            self.session.writer.add_event(Note(text=text, by_test=True))

        def start() -> Task[None]:
            chosen = self._axis_for_parameter(name, str(value), axis)
            self._graph.parts.axes[chosen].check_test_may_set(name)
            return self.session.executor.procedures.add(write(chosen), chosen)

        self._complete("the parameter", name, start)

    def wait(self) -> Run:
        """Let the run end. Raises RunNotPassed unless its verdict is the one expected."""
        __tracebackhide__ = True
        self.session.wait()
        after_run, self._after_run = self._after_run, None
        if after_run:
            after_run(self.session)
        run = self.session.wait()
        if self._expected and not self._expected.is_met_by(run):
            raise RunNotPassed(run, self._expected)
        return run

    def _axis_for_parameter(self, name: str, value: str | None, axis: str | None) -> str:
        parts = self._graph.parts
        chosen = choose_axis(axis, parts.modes)
        if chosen in parts.external_axes:
            raise ConfigError("cannot be used: an external controller has the drive, and would receive the reply.")
        parts.axes[chosen].check_parameter(name, value)
        return chosen

    def _first_true_s(self, text: str, timeout_s: float) -> float | None:
        """Evaluate the condition in every tick from now on, and record the wait."""
        instance, session = self.session.instance, self.session
        try:
            condition = parse_condition(session.graph.vectors.condition(text), instance.compiled.columns)
        except ConfigError as error:
            raise ValueError(f"{text!r} {error}") from None
        cursor, began_s, true_at_s = instance.rows.written, self.time_s, list[float]()
        deadline_s = began_s + timeout_s

        def scan_new_rows() -> bool:
            nonlocal cursor
            columns = dict(zip(instance.compiled.columns, instance.rows.since(cursor).T, strict=True))
            cursor += len(columns["time"])
            fresh = [
                np.where(is_stale(session.plan, s, columns.__getitem__), np.nan, columns[s]) for s in condition.signals
            ]
            in_time = (columns["tick.phase"] == Phase.RUNNING) & (columns["time"] <= deadline_s + 1e-9)
            true_at_s.extend(columns["time"][evaluate_table(condition.code, np.stack(fresh))[1] & in_time][:1])
            return bool(true_at_s)

        session.advance(scan_new_rows, deadline_s)
        # A wait that a trip cut short is no failure of the device; the trip is the run's reason.
        if scan_new_rows() or session.is_running or not instance[RUN_ROWS[Row.TRIP]]:
            time_s = true_at_s[0] if true_at_s else self.time_s
            waited = Waited(condition=text, time_s=time_s, met=bool(true_at_s), follows_s=self._acted_at_s)
            session.writer.add_event(waited)
        if true_at_s and true_at_s[0] > began_s + TICKS_TO_SHOW * session.period_s:
            self._acted_at_s = None
        return float(true_at_s[0]) if true_at_s else None

    def _overwrites_within_a_tick(self, row: str, value: float) -> bool:
        last, since_s = self._last_written.get(row, (value, 0.0))
        return last != value and self.time_s - since_s < 0.99 * self.session.period_s

    def _invalidate(self, reason: str) -> None:
        self.session.writer.add_event(TestIncomplete(reason=reason))

    def _write_rows(self, what: str, rows: dict[str, float]) -> None:
        """Write through the sequencer, the only thread that may post requests. Returns once the tick has them."""
        instance, self._acted_at_s = self.session.instance, self.time_s

        def write() -> Procedure[None]:
            for row, value in rows.items():
                instance.request_value(row, value)
            self.session.writer.add_event(TestRequest(what=what, time_s=self.time_s, is_command=_COMMAND_ROW in rows))
            yield Until(lambda: not instance.has_pending_requests, math.inf)

        self._complete(what, "", lambda: self.session.executor.procedures.add(write()))
        self._last_written |= {row: (value, self.time_s) for row, value in rows.items()}

    def _complete(self, kind: str, name: str, start: Callable[[], Task[Result]]) -> Result:
        """Start a task, let the run continue until it is done, and return its result."""
        subject = f"{kind} {name}".rstrip()
        if not self.session.is_running:
            raise RuntimeError(f"{subject} cannot be used: the run is not running")
        try:
            task = start()
        except ConfigError as error:
            raise ValueError(f"{'the axis' if error.where == ('axis',) else kind} {error}") from None
        self.session.advance(lambda: task.done)
        if task.error or not task.done:
            raise RuntimeError(f"{subject} failed: {task.error or RUN_ENDED_FIRST}")
        return task.result
