"""Holding brakes. The tick holds the load still and asks for the brake; an action engages it, and the tick is told."""

import math
from collections.abc import Callable, Mapping

from twinrig.loop.axis import Activity
from twinrig.loop.procedure import DeviceError, Procedure, Until, Wait
from twinrig.runner.resources import Stage
from twinrig.sdk.limits import Brake

_TAKE_UP_S = 0.1  # for the drive's loop to be holding before the brake opens


class Brakes:
    """Those of a run. `act` carries out one of the rig's actions, and raises Refusal if that fails."""

    def __init__(self, stage: Stage, brakes: Mapping[str, Brake], act: Callable[[str], Procedure[str]]) -> None:
        self._stage, self._act, self.axes = stage, act, dict(brakes)
        self._asked_for: set[str] = set()

    def engage(self, axis: str) -> Procedure[None]:
        self._asked_for.add(axis)
        yield from self._act(self.axes[axis].engage)
        self._stage.set_stop_row(f"{axis}:brake_engaged", 1.0)

    def engage_before_arming(self, axis: str) -> Procedure[None]:
        """Raises Refusal if it takes longer than a stop would hold the load."""
        began_s = self._stage.scheduler.now_s
        yield from self.engage(axis)
        if (took_s := self._stage.scheduler.now_s - began_s) > self.axes[axis].within:
            raise DeviceError(
                f"its brake took {took_s:.2g} s to engage, and a stop would let go sooner. Raise stop.brake.within."
            )

    def release(self, axis: str) -> Procedure[None]:
        self._stage.instance.request_value(f"{axis}:holding", 1)
        yield Wait(_TAKE_UP_S)
        self._stage.set_stop_row(f"{axis}:brake_engaged", 0.0)
        self._asked_for.discard(axis)
        yield from self._act(self.axes[axis].release)

    def catch_falling_loads(self) -> None:
        """After an event that lets the run go on without its drive."""
        for axis in self.axes.keys() - self._asked_for:
            if self._stage.scheduler[f"{axis}:requested_activity"] == Activity.DISABLE:
                self._asked_for.add(axis)
                self._stage.scheduler.add(self.engage(axis))

    def engage_for_the_stop(self) -> None:
        stage = self._stage
        open_axes = [
            a for a in self.axes if stage.instance[f"{a}:engaged"] and not stage.stop_row(f"{a}:brake_engaged")
        ]
        for action in stage.running_actions if open_axes else ():  # a release that is under way must not come after
            action.cancel()
            action.wait()

        def engage_when_held(axis: str) -> Procedure[None]:
            yield Until(lambda: stage.has_ended or stage.stop_row(f"{axis}:wants_brake") != 0, math.inf)
            yield from self.engage(axis)

        for axis in open_axes:
            stage.scheduler.add(engage_when_held(axis))
        while stage.scheduler.is_busy:
            stage.step()
