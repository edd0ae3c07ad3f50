"""Holding brakes. The tick holds the load still and requests the brake, and one of the rig's actions engages it."""

import math
from collections.abc import Callable

from twinrig.graph.pipeline import GraphIndex
from twinrig.loop.axis import Activity
from twinrig.loop.procedure import DeviceError, Procedure, Until, Wait
from twinrig.runner.executors.base import Executor

_TORQUE_BUILD_UP_S = 0.1  # for the drive to hold the load before the brake opens


class Brakes:
    def __init__(self, executor: Executor, parts: GraphIndex, run_action: Callable[[str], Procedure[str]]) -> None:
        """`run_action` raises DeviceError if the action fails."""
        self._executor, self._rows, self._run_action = executor, parts.rows, run_action
        self.axes = {name: brake for name in parts.armed_axes if (brake := parts.axes[name].stop.brake)}
        self._requested: set[str] = set()

    def engage(self, axis: str) -> Procedure[None]:
        self._requested.add(axis)
        yield from self._run_action(self.axes[axis].engage)
        self._executor.write_stop_row(self._rows[axis].brake_engaged, 1.0)

    def engage_before_arming(self, axis: str) -> Procedure[None]:
        """Engage the brake. Raises DeviceError if that takes longer than a stop would hold the load."""
        started_s = self._executor.procedures.now_s
        yield from self.engage(axis)
        if (took_s := self._executor.procedures.now_s - started_s) > self.axes[axis].within:
            problem = f"its brake took {took_s:.2g} s to engage, and a stop would disable the drive before that"
            raise DeviceError(f"{problem}. Raise stop.brake.within.")

    def release(self, axis: str) -> Procedure[None]:
        self._executor.instance.request_value(self._rows[axis].holding, 1)
        yield Wait(_TORQUE_BUILD_UP_S)
        self._executor.write_stop_row(self._rows[axis].brake_engaged, 0.0)
        self._requested.discard(axis)
        yield from self._run_action(self.axes[axis].release)

    def engage_where_disabled(self) -> None:
        """Engage the brake of each axis whose drive an expected event has disabled while the run continues."""
        for axis in self.axes.keys() - self._requested:
            if self._executor.procedures[self._rows[axis].requested_activity] == Activity.DISABLE:
                self._requested.add(axis)
                self._executor.procedures.add(self.engage(axis))

    def engage_for_stop(self) -> None:
        """Engage each open brake once the tick holds its load still."""
        executor, rows = self._executor, self._rows
        released = [
            axis
            for axis in self.axes
            if executor.instance[rows[axis].engaged] and not executor.read_stop_row(rows[axis].brake_engaged)
        ]
        for action in executor.running_actions if released else ():  # a pending release must not follow the engage
            action.cancel()
            action.wait()

        def engage_when_held(axis: str) -> Procedure[None]:
            yield Until(
                lambda: executor.has_ended or executor.read_stop_row(rows[axis].stop.wants_brake) != 0, math.inf
            )
            yield from self.engage(axis)

        for axis in released:
            executor.procedures.add(engage_when_held(axis))
        while executor.procedures.is_busy:
            executor.step()
