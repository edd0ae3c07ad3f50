"""Runs a rig's first axis in lockstep against its emulator, with scenarios that are sized from the rig's limits."""

import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twinrig.analysis.run import Run
from twinrig.graph.emulation.wiring import emulator_row, emulator_settings
from twinrig.graph.link.wiring import link_load
from twinrig.loop.axis import SETPOINT, Mode
from twinrig.runner.live.live_run import LiveRun
from twinrig.runner.options import Options, prepare
from twinrig.runner.session import Session, execute
from twinrig.schema.rig import load_rig
from twinrig.sdk.link import MAX_LOAD

Keys = Mapping[str, Any]
_RAMP_S = 0.3
_MAX_TRAVEL_RAD, _TRAVEL_S = 2.4, 3.0  # of an axis that has only position mode, which may span a single turn
_SPEED_LOOP_RAD_S = 40.0  # of the policy for an axis that has only torque mode
_RATES_HZ = (500, 200, 100, 50)


class EmulatedRun(LiveRun):
    """A lockstep run that accepts any verdict, with access to the emulator behind its link."""

    def __init__(self, session: Session, axis: str = "wheel") -> None:
        super().__init__(session, expected=None)
        self._axis = axis

    def until(self, time_s: float) -> "EmulatedRun":
        """Advance to that time, at which the run must still be going."""
        self.session.advance(until_s=time_s)
        assert self.session.is_running, self.session.wait().reasons
        return self

    def override(self, name: str, value: float, axis: str | None = None) -> None:
        """Set `powered`, `injected_fault`, `muted`, `deaf`, `bus_voltage`, `nan_feedback` or `asked.load_torque`."""
        self.session.executor.ports.set_override(axis or self._axis, name, value)

    def emulator(self, row: str, axis: str | None = None) -> float:
        """Read the emulator's state, such as `motor.true_velocity` or `firmware.enabled`."""
        return self.session.instance[emulator_row(axis or self._axis, row)]

    @property
    def far_end(self) -> int:
        """The emulator's end of the link, as a descriptor."""
        return next(iter(self.session.executor.ports.emulator_ports.values())).descriptor


class EmulatorBench:
    """`changes` are keys of the axis, such as {"emulator.watchdog": "0 s"}. `overrides` apply from the start."""

    def __init__(self, rig: str | os.PathLike[str], folder: Path) -> None:
        self.rig, self._folder = rig, folder
        self._numbers, self._sessions = itertools.count(), list[Session]()
        loaded = load_rig(rig, "lockstep")
        self.name, self.axis = next(iter(loaded.axes.items()))
        motor = emulator_settings(loaded, self.name)
        self.inertia, self.friction_nm = float(motor.inertia), float(motor.coulomb_friction)
        fitting = (
            rate for rate in _RATES_HZ if link_load(loaded, str(self.axis.link), [self.name], 1 / rate) <= MAX_LOAD
        )
        self.rate_hz = next(fitting, _RATES_HZ[-1])

    @property
    def mode(self) -> Mode:
        """The mode in which `cruising` runs."""
        return next(mode for mode in (Mode.VELOCITY, Mode.TORQUE, Mode.POSITION) if mode in self.axis.modes)

    @property
    def speed(self) -> float:
        """The speed at which `cruising` runs, in rad/s."""
        third = self.axis.limits.velocity / 3
        return min(third, _MAX_TRAVEL_RAD / _TRAVEL_S) if self.mode == Mode.POSITION else third

    def profile(self, mode: Mode, *points: tuple[float, float]) -> Keys:
        """Return a policy that follows these times and SI values."""
        unit = SETPOINT[mode.name.lower()]
        listed = [[f"{time_s} s", f"{value} {unit}"] for time_s, value in points]
        return {"kind": "profile", "axis": self.name, "command": mode.name.lower(), "points": listed}

    def cruising(self, duration_s: float) -> Keys:
        """Return the keys of a scenario that turns the shaft at `speed`."""
        if self.mode == Mode.POSITION:
            end_s = min(duration_s - 0.1, _TRAVEL_S)
            return {"policy": self.profile(Mode.POSITION, (0, 0), (end_s, self.speed * end_s))}
        ramp = self.profile(Mode.VELOCITY, (0, 0), (_RAMP_S, self.speed))
        if self.mode == Mode.VELOCITY:
            return {"policy": ramp}
        gain = _SPEED_LOOP_RAD_S * self.inertia
        loop = {
            "kind": "pid",
            "axis": self.name,
            "controls": "velocity",
            "command": "torque",
            "setpoint": "inputs.speed",
        }
        loop |= {
            "kp": f"{gain} N*m*s/rad",
            "ki": f"{gain * _SPEED_LOOP_RAD_S / 4} N*m/rad",
            "limit": f"{self.axis.limits.torque / 2} N*m",
        }
        return {"inputs": {"speed": {"points": ramp["points"]}}, "policy": loop}

    def start(
        self,
        duration_s: float = 1.0,
        changes: Keys | None = None,
        overrides: Mapping[str, float] | None = None,
        **keys: Any,
    ) -> EmulatedRun:
        """Start a scenario with these keys, which by default cruises and passes."""
        usual = {"version": 1, "name": "conformance", "rate": f"{self.rate_hz} Hz", "duration": f"{duration_s} s"}
        checks = {"checks": [{"name": "reports", "always": f"{self.name}.age >= 0 s"}]}
        path = self._folder / f"{next(self._numbers)}.scenario.yaml"
        path.write_text(
            json.dumps({**usual, **checks, **({} if "policy" in keys else self.cruising(duration_s)), **keys})
        )
        assignments = [f"axes.{self.name}.{key}={value}" for key, value in (changes or {}).items()]
        options = Options(self.rig, "lockstep", overrides=assignments, runs=self._folder / "runs")

        def set_overrides(session: Session) -> None:
            for name, value in (overrides or {}).items():
                EmulatedRun(session, self.name).override(name, value)

        session = execute(prepare(path, options), options, on_created=self._sessions.append, on_launched=set_overrides)
        return EmulatedRun(session, self.name)

    def run(self, duration_s: float = 1.0, changes: Keys | None = None, **keys: Any) -> Run:
        return self.start(duration_s, changes, **keys).wait()

    def close(self) -> None:
        for session in self._sessions:
            session.abort("the test is over")
