"""What a run is doing now, as lines of text. It reads the rows that the tick records anyway, and writes nothing."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from twinrig.record.plan import PlannedAxis
    from twinrig.runner.session import Session

_BAR_CELLS = 20
_LOOK_BACK_S = 2.0  # after the terminal was held up, older rows may have been written over
_AXIS_HEADS = ("axis", "state", "command", "readback", "twin", "")


class LiveView:
    def __init__(self, session: "Session", may_wait: bool = False) -> None:
        self._session, self._plan, self._may_wait = session, session.plan, may_wait
        self._rows_seen = self._missed = 0
        self._has_seen_all = True
        self._now: dict[str, float] = {}

    def lines(self) -> list[str]:
        plan, time_s = self._plan, self._session.time_s
        title = f"{plan.scenario} on {plan.rig}" + f" as {plan.form}" * (plan.form != "bench")
        if time_s is None:
            return [f"{'waiting for the rig, then arming' if self._may_wait else 'arming'}: {title}"]
        self._catch_up()
        filled = round(_BAR_CELLS * min(time_s / plan.duration_s, 1.0))
        phase = "running" if self._session.is_running else "stopping"
        progress = f"{time_s:.1f} of {plan.duration_s:g} s [{'#' * filled:.<{_BAR_CELLS}}]"
        active = [fault.name for fault in plan.faults if self._now.get(fault.active_signal)]
        missed = f"missed ticks: {self._missed}{'' if self._has_seen_all else ' or more'}"
        timing = missed if plan.realtime else "virtual time"
        faults = ", ".join(active) if active and phase == "running" else "none"
        return [f"{phase} {progress} {title}", *self._axis_table(), f"{timing}   active faults: {faults}"]

    def _catch_up(self) -> None:
        from twinrig.loop.layout import Phase

        instance = self._session.instance
        most_rows = math.ceil(_LOOK_BACK_S / self._plan.period_s) if self._plan.realtime else 1
        first = max(self._rows_seen, instance.rows.written - most_rows)
        self._has_seen_all &= first == self._rows_seen
        if len(rows := instance.rows.since(first)):
            columns = dict(zip(instance.compiled.columns, rows.T, strict=True))
            self._rows_seen = first + len(rows)
            self._missed += int(columns["tick.missed"][columns["tick.phase"] == Phase.RUNNING].sum())
            self._now = {name: float(column[-1]) for name, column in columns.items()}

    def _axis_table(self) -> Iterator[str]:
        rows = [self._axis_row(name, axis) for name, axis in self._plan.axes.items()]
        width = max(map(len, [_AXIS_HEADS[0], *self._plan.axes]))
        for name, state, command, readback, twin, signal in [_AXIS_HEADS, *rows] if rows else []:
            yield f"{name:{width}}  {state:7} {command:>9} {readback:>9} {twin:>9}  {signal}"

    def _axis_row(self, name: str, axis: "PlannedAxis") -> tuple[str, ...]:
        """The signal that the axis is commanded in."""
        from twinrig.loop.axis import State

        field = axis.setpoint_field if axis.mode else "velocity"
        state = next((one for one in State if one == self._now.get(f"{name}.state")), State.UNKNOWN).name.lower()
        values = (self._now.get(f"{name}.{part}{field}", math.nan) for part in ("command.", "", "twin."))
        signal = f"{field}, {self._plan.signals.get(f'{name}.{field}', '')}"
        state = "error" if self._now.get(f"{name}.error", 0.0) > 0 else state
        return name, state, *map(_number, values), signal


def _number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}" if abs(value) < 1e4 else f"{value:.3g}"
