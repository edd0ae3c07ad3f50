"""Tries commands on a posterior's draws, and holds the motion against a rig's limits."""

import math
from dataclasses import dataclass

import numpy as np

from twinrig.belief.belief import Belief
from twinrig.belief.model import Floats
from twinrig.belief.recording import Recording
from twinrig.belief.rollout import Rollouts
from twinrig.bench.assembly.axes import braking_deceleration
from twinrig.files.driver import Driver
from twinrig.files.rig import Rig
from twinrig.loop.axis import Mode
from twinrig.models.servo import DRIVE_INPUTS

USABLE_SHARE = 0.8  # of each limit
HELD_DRAWS = 0.99  # the share of them that must keep within that
_MOVING_SHARE = 0.01  # of the speed limit


@dataclass(frozen=True)
class Outcome:
    motion: dict[str, Floats]  # a row for each draw
    shares: dict[str, float]  # of each limit, which nearly all draws keep within
    least_speed: float  # which nearly all draws reach
    moves: bool

    @property
    def breach(self) -> str | None:
        limit = max(self.shares, key=lambda name: self.shares[name])
        return limit if self.shares[limit] > USABLE_SHARE else None


class Rehearsal:
    def __init__(self, belief: Belief, rig: Rig, axis: str, time_s: Floats, start: float) -> None:
        """The axis is at rest at the position `start`."""
        self._model, self._time_s, self._start = belief.model, time_s, start
        self.axis: Driver = rig.axes[axis]
        limits = self.axis.limits
        self._room = (start - limits.position[0], limits.position[1] - start)
        self._deceleration = braking_deceleration(rig, axis)

    def objection(self, mode: Mode) -> str | None:
        """Why no manoeuvre in that mode will do."""
        if mode not in self.axis.modes:
            return "since the drive has no such mode"
        if mode == Mode.TORQUE and (self.axis.stop.park or self.axis.stop.brake):
            return "since a load that needs a brake or a park pose could fall"
        if mode != Mode.TORQUE and (gains := self._model.guessed_gains):
            return f"since the posterior has no {' or '.join(gains)}"
        if mode == Mode.POSITION and not self.axis.zeroes_position:
            return "since the axis keeps the drive's origin, and would jump to the first command"
        return None

    def largest_amplitude(self, mode: Mode) -> float:
        limits = self.axis.limits
        travel = min(*self._room, limits.velocity * self._time_s[-1] / 4)
        return USABLE_SHARE * {Mode.TORQUE: limits.torque, Mode.VELOCITY: limits.velocity, Mode.POSITION: travel}[mode]

    def run(self, mode: Mode, commands: Floats, draws: Floats) -> Outcome:
        limits, rows = self.axis.limits, len(self._time_s)
        given = dict.fromkeys(DRIVE_INPUTS, 0.0) | {"enabled": 1.0, "mode": mode, "tapers": self.axis.tapers_torque}
        given |= {"torque_limit": limits.torque, "velocity_limit": limits.velocity}
        inputs = {name: np.full(rows, float(value)) for name, value in given.items()} | {mode.name.lower(): commands}
        at_rest = {"position": np.full(rows, self._start)}
        period_s = float(self._time_s[1])
        recording = Recording.of_arrays("the manoeuvre", period_s, self._time_s, inputs, at_rest)
        motion = Rollouts(self._model, recording).predict(draws)
        speeds = np.abs(motion["velocity"])
        peaks = {"velocity": speeds.max(axis=1) / limits.velocity}
        peaks["torque"] = np.abs(motion["torque"]).max(axis=1) / limits.torque
        if math.isfinite(min(self._room)):
            stops = motion["position"] - self._start + motion["velocity"] * (period_s + speeds / self._deceleration / 2)
            peaks["position"] = np.maximum(-stops.min(axis=1) / self._room[0], stops.max(axis=1) / self._room[1])
        # A draw that has blown up breaks every limit.
        shares = {
            n: float(np.quantile(np.nan_to_num(p, nan=1e9), HELD_DRAWS, method="higher")) for n, p in peaks.items()
        }
        least = float(np.quantile(np.nan_to_num(peaks["velocity"]), 1 - HELD_DRAWS, method="lower"))
        return Outcome(motion, shares, least * limits.velocity, least >= _MOVING_SHARE)
