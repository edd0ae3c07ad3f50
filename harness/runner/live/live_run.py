"""A run that a test steers while it goes.

What a test may do to a run that is under way.
"""

import math
from collections.abc import Callable

import numpy as np

from twinrig.analysis.judge.values import known_values
from twinrig.analysis.run import Run
from twinrig.config.document import suggest
from twinrig.config.expressions import parse_condition
from twinrig.config.units import parse_quantity
from twinrig.graph.build import RunGraph
from twinrig.graph.faults.wiring import choose_axis, fault_row
from twinrig.graph.validation import check_action
from twinrig.loop.evaluator import evaluate_table
from twinrig.loop.layout import Phase, Row
from twinrig.loop.procedure import Procedure, Until
from twinrig.loop.program import RUN_ROWS
from twinrig.models.policies.profile import Manual
from twinrig.record.freshness import is_stale
from twinrig.runner.actions.scheduler import ENDED
from twinrig.runner.live.expected_verdict import ExpectedVerdict, RunNotPassed
from twinrig.runner.live.raw_frames import Frame, RawBus, check_data, check_id, make_message
from twinrig.runner.procedure_scheduler import Task
from twinrig.runner.sequencer import Conductor
from twinrig.runner.session import Session
from twinrig.schema.scenario import REARM
from twinrig.tools.replay.ablation import negative_control
from twinrig.util.errors import ConfigError


class Controls:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._graph: RunGraph = session.graph
        self._latest: dict[str, tuple[float, float]] = {}  # by row: the value last ordered, and when that took effect

    def read(self, signal: str) -> float:
        signals, instance = self._graph.program.signals, self._session.instance
        if signal not in signals:
            raise KeyError(f"{signal} is not a signal. {suggest(signal, signals)}")
        return math.nan if is_stale(self._session.plan, signal, instance.__getitem__) else instance[signal]

    def act(self, name: str, axis: str | None = None) -> str:
        """Carry out one of the rig's actions, or `rearm`, and return what it printed."""

        def begin(conductor: Conductor) -> Task:
            if name != REARM:
                check_action(self._graph.rig, name)
            return conductor.act(name, axis)

        return self._carry_out("the action", name, begin)

    def access_parameter(self, name: str, value: str | None, axis: str | None) -> str:
        """Read a drive's parameter, or with a `value` write it."""
        axes = self._graph.parts.modes
        return self._carry_out("the parameter", name, lambda c: c.with_parameters(choose_axis(axis, axes), name, value))

    def command(self, value: str | float) -> None:
        policy = self._graph.scenario.components["policy",]
        if not isinstance(policy, Manual):
            raise ValueError("a test can command only under `policy: {kind: manual, axis: ..., command: ...}`")
        try:
            number = parse_quantity(value).to(policy.design().writes["command"]) if isinstance(value, str) else value
        except ConfigError as problem:
            raise ValueError(f"the command {problem}") from None
        if self._replaces_at_once("policy:value", number):
            self._note_undelivered(f"the command {value} replaced the one before it at once. Wait between two commands")
        self._order("the command", str(value), {"policy:value": float(number), "policy:is_set": 1.0})

    def inject(self, name: str, duration_s: float | None) -> None:
        """Open a fault's window for that long: by default for its own duration, and if it is negative no more."""
        faults = {fault.label: fault for fault in self._graph.scenario.faults if fault.on_demand}
        if name not in faults:
            raise ValueError(
                f"{name} is not one of the scenario's faults with `on_demand: true`. {suggest(name, faults)}"
            )
        if not isinstance(duration_s, int | float | None):
            raise TypeError(f"duration_s is {duration_s!r}; it must be a number of seconds")
        demanded_s = faults[name].duration if duration_s is None else duration_s
        began_s = self._session.time_s or 0.0
        row = fault_row(faults[name], "demanded_s")
        if demanded_s < 0 and self._replaces_at_once(row, demanded_s):
            self._note_undelivered(f"the fault {name} was withdrawn as soon as it was injected. Wait between the two")
        self._order("the fault", name, {row: demanded_s})
        is_timed = duration_s is not None or "duration" in faults[name].model_fields_set
        duration = demanded_s if is_timed and math.isfinite(demanded_s) else None
        self._session.writer.event("injected", fault=name, time_s=began_s, duration_s=duration)

    def finish(self) -> None:
        if self._session.is_running:
            if self._replaces_at_once("policy:value", 0.0):  # the stop asks for 0 anyway
                self._note_undelivered("the test finished the run as soon as it had given a command. Wait after it")
            self._session.writer.event("finished", time_s=self._session.time_s)
            self._session.instance.header.duration_ticks = 0

    def wait_for(self, text: str, timeout_s: float) -> float | None:
        """The time of the first tick from now on in which the condition holds. Every tick is looked at."""
        instance, session = self._session.instance, self._session
        try:
            condition = parse_condition(text, instance.compiled.columns)
        except ConfigError as problem:
            raise ValueError(f"{text!r} {problem}") from None
        cursor, deadline_s, found = instance.rows.written, (session.time_s or 0.0) + timeout_s, list[float]()

        def look() -> bool:
            nonlocal cursor
            columns = dict(zip(instance.compiled.columns, instance.rows.since(cursor).T, strict=True))
            cursor += len(columns["time"])
            known = [
                np.where(is_stale(session.plan, s, columns.__getitem__), np.nan, columns[s]) for s in condition.signals
            ]
            in_time = (columns["tick.phase"] == Phase.RUNNING) & (columns["time"] <= deadline_s + 1e-9)
            found.extend(columns["time"][evaluate_table(condition.code, np.stack(known))[1] & in_time][:1])
            return bool(found)

        session.advance(look, deadline_s)
        if look() or session.is_running or not session.instance[RUN_ROWS[Row.TRIP]]:
            session.writer.event(
                "waited", condition=text, time_s=found[0] if found else session.time_s, held=bool(found)
            )
        return float(found[0]) if found else None

    def _replaces_at_once(self, row: str, value: float) -> bool:
        last, since_s = self._latest.get(row, (value, 0.0))
        return last != value and (self._session.time_s or 0.0) - since_s < 0.99 * self._session.period_s

    def _note_undelivered(self, reason: str) -> None:
        self._session.writer.event("undelivered", reason=reason)

    def _order(self, what: str, name: str, rows: dict[str, float]) -> None:
        """Through the conductor, which alone may write to the ring of orders. It has taken effect on return."""
        instance = self._session.instance

        def order() -> Procedure[None]:
            for row, value in rows.items():
                instance.request_value(row, value)
            self._session.writer.event("ordered", what=f"{what} {name}", time_s=self._session.time_s)
            yield Until(lambda: not instance.has_pending_requests, math.inf)

        self._carry_out(what, name, lambda conductor: conductor.begin(order()))
        self._latest |= {row: (value, self._session.time_s or 0.0) for row, value in rows.items()}

    def _carry_out(self, what: str, name: str, begin: Callable[[Conductor], Task]) -> str:
        if not self._session.is_running:
            raise RuntimeError(f"{what} {name} cannot be used: the run is not running")
        try:
            task = begin(self._session.conductor)
        except ConfigError as problem:
            raise ValueError(f"{'the axis' if problem.where == ('axis',) else what} {problem}") from None
        self._session.advance(lambda: task.done)
        if task.refusal or not task.done:
            raise RuntimeError(f"{what} {name} failed: {task.refusal or ENDED}")
        return str(task.result)


class LiveRun:
    """A run that is under way. In virtual time it advances only while the test waits for it."""

    def __init__(self, session: Session, wanted: ExpectedVerdict, control: bool = False) -> None:
        self._session, self._controls, self._wanted, self._control = session, Controls(session), wanted, control

    @property
    def time_s(self) -> float:
        return self._session.time_s or 0.0

    def read(self, signal: str) -> float:
        """Its latest value, in SI; NaN if that is too old. After the run's end, its last value before the stop."""
        value = self._controls.read(signal)
        return value if self._session.is_running else float(known_values(self.wait().record, signal)[-1])

    def wait_until(self, time_s: float) -> None:
        """Let the run reach that time, counted from its first tick."""
        self._session.advance(until_s=time_s)
        if not self._session.is_running:
            self.wait()
            if self.time_s + 1.5 * self._session.period_s < time_s:
                raise AssertionError(f"the run ended at {self.time_s:g} s, before {time_s:g} s")

    def wait_for(self, condition: str, timeout_s: float = math.inf) -> float:
        """Let the run go on until the condition holds, and return when it did. It counts as one of the run's checks."""
        __tracebackhide__ = True
        held_at_s = self._controls.wait_for(condition, timeout_s)
        if held_at_s is None:
            self.finish()
            raise AssertionError(f"{condition} did not come to hold by {self.time_s:g} s")
        return held_at_s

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
        """Send one CAN frame on an axis's bus: toward its controller, if that is outside. It has left on return."""
        return RawBus(self._session, axis, side).send(make_message(id, data, extended, remote, fd))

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
        """The next frame that another node sends with that id, and begins with `data`. It counts as a check.

        With `after`, the first since that frame, so that a reply which has come already is not missed.
        """
        __tracebackhide__ = True
        check_id(id)
        start = check_data(data)
        words = f"a frame {id:#x}" + (f" that begins with {start.hex(' ')}" if start else "")
        found = RawBus(self._session, axis, side).wait_for(
            id, lambda frame: frame.data.startswith(start) and (not where or where(frame)), words, after, timeout_s
        )
        if found is None:
            self.finish()
            raise AssertionError(f"{words} did not come by {self.time_s:g} s")
        return found

    def command(self, value: str | float) -> None:
        """Set the command of a `manual` policy: a quantity such as "200 rpm", or a number in SI."""
        self._controls.command(value)

    def inject(self, fault: str, duration_s: float | None = None) -> None:
        """Begin one of the scenario's `on_demand` faults. It lasts that long, or else for its own `duration`."""
        self._controls.inject(fault, duration_s)

    def withdraw(self, fault: str) -> None:
        self._controls.inject(fault, -1.0)

    def finish(self) -> Run:
        """End the run now, as if its time were up. Raises as `wait` does."""
        __tracebackhide__ = True
        self._controls.finish()
        return self.wait()

    def action(self, name: str) -> str:
        """Carry out one of the rig's actions, and return what it printed."""
        return self._controls.act(name)

    def rearm(self, axis: str | None = None) -> None:
        """Clear and enable an axis again, after an event that the scenario expected."""
        self._controls.act(REARM, axis)

    def read_parameter(self, name: str, axis: str | None = None) -> str:
        """One of the drive's own, as text in the drive's own units."""
        return self._controls.access_parameter(name, None, axis)

    def write_parameter(self, name: str, value: object, axis: str | None = None) -> None:
        """It is read back, and restored after the run."""
        self._controls.access_parameter(name, str(value), axis)

    def wait(self) -> Run:
        """Let the run end. Raises RunNotPassed unless its verdict is the one expected."""
        __tracebackhide__ = True
        finished = self._session.wait()
        if self._control and "control" not in finished.result:
            finished = self._session.writer.adopt(negative_control(self._session.graph, finished))
        if not self._wanted.is_met_by(finished):
            raise RunNotPassed(finished, self._wanted)
        return finished
