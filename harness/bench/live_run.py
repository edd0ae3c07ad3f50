"""A run that a test steers while it goes."""

import math
from collections.abc import Callable

from twinrig.bench.live import Controls
from twinrig.bench.raw_frames import Frame, RawBus, check_data, check_id, make_message
from twinrig.bench.rerun.control import negative_control
from twinrig.bench.session import Session
from twinrig.bench.wanted import RunNotPassed, Wanted
from twinrig.evidence.run import Run
from twinrig.evidence.values import known_values
from twinrig.files.scenario import REARM


class LiveRun:
    """A run that is under way. In virtual time it advances only while the test waits for it."""

    def __init__(self, session: Session, wanted: Wanted, control: bool = False) -> None:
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
            finished = self._session.writer.adopt(negative_control(self._session.assembly, finished))
        if not self._wanted.is_met_by(finished):
            raise RunNotPassed(finished, self._wanted)
        return finished
