"""What a test may do to a run that is under way."""

import math
from collections.abc import Callable

import numpy as np

from twinrig.bench.assembly.faults import choose_axis, fault_row
from twinrig.bench.assembly.refusals import check_action
from twinrig.bench.assembly.run import Assembly
from twinrig.bench.conductor import Conductor
from twinrig.bench.performer import ENDED
from twinrig.bench.pump import Task
from twinrig.bench.session import Session
from twinrig.evidence.freshness import is_stale
from twinrig.files.document import suggest
from twinrig.files.errors import Problem
from twinrig.files.expressions import parse_condition
from twinrig.files.scenario import REARM
from twinrig.files.units import parse_quantity
from twinrig.loop.evaluator import evaluate_table
from twinrig.loop.layout import Phase, Row
from twinrig.loop.procedure import Procedure, Until
from twinrig.loop.program import RUN_ROWS
from twinrig.models.manual import Manual


class Controls:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._assembly: Assembly = session.assembly
        self._latest: dict[str, tuple[float, float]] = {}  # by row: the value last ordered, and when that took effect

    def read(self, signal: str) -> float:
        signals, machine = self._assembly.program.signals, self._session.machine
        if signal not in signals:
            raise KeyError(f"{signal} is not a signal. {suggest(signal, signals)}")
        return math.nan if is_stale(self._session.plan, signal, machine.__getitem__) else machine[signal]

    def act(self, name: str, axis: str | None = None) -> str:
        """Carry out one of the rig's actions, or `rearm`, and return what it printed."""

        def begin(conductor: Conductor) -> Task:
            if name != REARM:
                check_action(self._assembly.rig, name)
            return conductor.act(name, axis)

        return self._carry_out("the action", name, begin)

    def access_parameter(self, name: str, value: str | None, axis: str | None) -> str:
        """Read a drive's parameter, or with a `value` write it."""
        axes = self._assembly.parts.modes
        return self._carry_out("the parameter", name, lambda c: c.with_parameters(choose_axis(axis, axes), name, value))

    def command(self, value: str | float) -> None:
        policy = self._assembly.scenario.components["policy",]
        if not isinstance(policy, Manual):
            raise ValueError("a test can command only under `policy: {kind: manual, axis: ..., command: ...}`")
        try:
            number = parse_quantity(value).to(policy.design().writes["command"]) if isinstance(value, str) else value
        except Problem as problem:
            raise ValueError(f"the command {problem}") from None
        if self._replaces_at_once("policy:value", number):
            self._note_undelivered(f"the command {value} replaced the one before it at once. Wait between two commands")
        self._order("the command", str(value), {"policy:value": float(number), "policy:is_set": 1.0})

    def inject(self, name: str, duration_s: float | None) -> None:
        """Open a fault's window for that long: by default for its own duration, and if it is negative no more."""
        faults = {fault.label: fault for fault in self._assembly.scenario.faults if fault.on_demand}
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
            self._session.machine.header["duration_ticks"] = 0

    def wait_for(self, text: str, timeout_s: float) -> float | None:
        """The time of the first tick from now on in which the condition holds. Every tick is looked at."""
        machine, session = self._session.machine, self._session
        try:
            condition = parse_condition(text, machine.blueprint.columns)
        except Problem as problem:
            raise ValueError(f"{text!r} {problem}") from None
        cursor, deadline_s, found = machine.rows.written, (session.time_s or 0.0) + timeout_s, list[float]()

        def look() -> bool:
            nonlocal cursor
            columns = dict(zip(machine.blueprint.columns, machine.rows.since(cursor).T, strict=True))
            cursor += len(columns["time"])
            known = [
                np.where(is_stale(session.plan, s, columns.__getitem__), np.nan, columns[s]) for s in condition.signals
            ]
            in_time = (columns["tick.phase"] == Phase.RUNNING) & (columns["time"] <= deadline_s + 1e-9)
            found.extend(columns["time"][evaluate_table(condition.code, np.stack(known))[1] & in_time][:1])
            return bool(found)

        session.advance(look, deadline_s)
        if look() or session.is_running or not session.machine[RUN_ROWS[Row.TRIP]]:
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
        machine = self._session.machine

        def order() -> Procedure[None]:
            for row, value in rows.items():
                machine.order_value(row, value)
            self._session.writer.event("ordered", what=f"{what} {name}", time_s=self._session.time_s)
            yield Until(lambda: not machine.has_orders_waiting, math.inf)

        self._carry_out(what, name, lambda conductor: conductor.begin(order()))
        self._latest |= {row: (value, self._session.time_s or 0.0) for row, value in rows.items()}

    def _carry_out(self, what: str, name: str, begin: Callable[[Conductor], Task]) -> str:
        if not self._session.is_running:
            raise RuntimeError(f"{what} {name} cannot be used: the run is not running")
        try:
            task = begin(self._session.conductor)
        except Problem as problem:
            raise ValueError(f"{'the axis' if problem.where == ('axis',) else what} {problem}") from None
        self._session.advance(lambda: task.done)
        if task.refusal or not task.done:
            raise RuntimeError(f"{what} {name} failed: {task.refusal or ENDED}")
        return str(task.result)
