"""Of the manoeuvres that fit a rig's limits, the one that is expected to tell the most about a posterior.

Tries commands on a posterior's draws, and holds the motion against a rig's limits.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinrig.calibration.dataset import Recording
from twinrig.calibration.design.excitation import Excitation, manoeuvres
from twinrig.calibration.loaders import telling_signals
from twinrig.calibration.model import Floats
from twinrig.calibration.predictor import CalibratedTwin, Predictor
from twinrig.calibration.rollout import Rollouts
from twinrig.config.units import show
from twinrig.graph.axis.wiring import braking_deceleration
from twinrig.loop.axis import Mode
from twinrig.models.servo import DRIVE_INPUTS
from twinrig.schema.rig import Rig
from twinrig.sdk.driver import Driver
from twinrig.util.documents import stamped
from twinrig.util.errors import FileError

USABLE_SHARE = 0.8  # of each limit
HELD_DRAWS = 0.99  # the share of them that must keep within that
_MOVING_SHARE = 0.01  # of the speed limit

_MODES = (Mode.TORQUE, Mode.VELOCITY, Mode.POSITION)
_SCOUT_DRAWS, _RANKING_DRAWS = 8, 64  # the winner is then tried on all
_SHRINK, _MAX_RUNGS = 0.85, 40
_MAX_COLUMNS = 400  # of each signal
_MAX_VALUES = 10**7  # likewise, over all draws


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


class LimitCheck:
    def __init__(self, belief: Predictor, rig: Rig, axis: str, time_s: Floats, start: float) -> None:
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


@dataclass(frozen=True)
class Candidate:
    manoeuvre: Excitation
    amplitude: float
    shares: Mapping[str, float]
    least_speed: float
    gain_bits: float
    expected_sds: Floats


def expected_information(draws: Floats, predictions: Floats) -> tuple[float, Floats]:
    """The gain in bits and each parameter's deviation afterwards, from each draw's predictions in units of the error.

    The gain is that of a Gaussian with the predictions' covariance. Draws that lie along a ridge and predict alike add
    nothing to it, however the ridge bends. The deviations are those of the best linear estimate.
    """
    count, size = draws.shape
    spread = (predictions - predictions.mean(axis=0)) / math.sqrt(count - 1)
    variances, directions = np.linalg.eigh(spread @ spread.T)
    variances, directions = np.maximum(variances[::-1][: 2 * size], 0.0), directions[:, ::-1][:, : 2 * size]
    told = ((draws - draws.mean(axis=0)).T @ directions) ** 2 @ (variances / (1 + variances)) / (count - 1)
    left = np.maximum(draws.var(axis=0, ddof=1) - told, 0.0)
    return float(np.sum(np.log2(1 + variances[:size])) / 2), np.sqrt(left)


class Search:
    def __init__(
        self, stored: CalibratedTwin, rig: Rig, axis: str, duration_s: float, rate_hz: float, start: float
    ) -> None:
        self._stored, self._rig, self._axis, self._duration_s = stored, rig, axis, duration_s
        self._time_s = np.arange(round(duration_s * rate_hz)) / rate_hz
        self._rehearsal = LimitCheck(stored.belief, rig, axis, self._time_s, start)
        self._usual = stored.usual_errors()
        self._sample_s = 1 / min(rate_hz, rig.axes[axis].feedback_rate)
        self._start = start
        self.ruled_out: list[dict[str, str]] = []

    def ranking(self, progress: Callable[[str], None]) -> list[Candidate]:
        """The best first. Raises FileError if there is none."""
        objections = {mode: self._rehearsal.objection(mode) for mode in _MODES}
        self.ruled_out = [
            {"manoeuvre": f"{m.name.lower()} mode", "reason": why} for m, why in objections.items() if why
        ]
        tried = list(manoeuvres([m for m in _MODES if not objections[m]], self._duration_s, self._time_s[1]))
        draws, ranking = self._stored.belief.draws[: _MAX_VALUES // len(self._time_s)], list[Candidate]()
        for number, manoeuvre in enumerate(tried, 1):
            progress(f"manoeuvre {number} of {len(tried)}")
            largest = self._rehearsal.largest_amplitude(manoeuvre.mode)
            ranking += self._fitted(manoeuvre, largest, draws[:_SCOUT_DRAWS], draws[:_RANKING_DRAWS])
        proved: list[Candidate] = []
        while ranking := sorted(ranking, key=lambda candidate: -candidate.gain_bits):
            if any(ranking[0] is one for one in proved):
                return ranking
            progress("trying the best on every draw")
            found = list(self._fitted(ranking[0].manoeuvre, ranking[0].amplitude, draws))
            proved, ranking = proved + found, ranking[1:] + found
        reasons = "; ".join(dict.fromkeys(row["reason"] for row in self.ruled_out))
        raise FileError(
            f"{self._rig.name}: no manoeuvre suits {self._axis} for nearly all draws. They are ruled "
            f"out {reasons or 'as too fast for the rate'}. Narrow the priors, or change --duration."
        )

    def _fitted(self, manoeuvre: Excitation, amplitude: float, *samples: Floats) -> Iterator[Candidate]:
        """At its largest amplitude that fits, if any. A few draws find that cheaply, and more must then bear it out."""
        commands, breach, left = manoeuvre.unit_commands(self._time_s), None, list(samples)
        for _ in range(_MAX_RUNGS):
            amplitude = float(f"{amplitude:.3g}")
            outcome = self._rehearsal.run(manoeuvre.mode, amplitude * commands, left[0])
            if outcome.breach:
                breach = {"manoeuvre": manoeuvre.title(amplitude), "reason": f"by the {outcome.breach} limit"}
                # Friction makes the motion fall faster than the amplitude, so a whole correction would overshoot.
                amplitude *= np.clip((USABLE_SHARE / outcome.shares[outcome.breach]) ** 0.5, 0.3, _SHRINK)
            elif len(left) > 1:
                left.pop(0)
            else:
                break
        self.ruled_out += [breach] if breach else []
        if not outcome.breach and not outcome.moves:
            self.ruled_out.append({"manoeuvre": manoeuvre.title(amplitude), "reason": "since the axis may hardly move"})
        elif not outcome.breach:
            draws, weighted = left[0], self._weighted(manoeuvre.mode, outcome)
            gain_bits, _ = expected_information(draws[:_RANKING_DRAWS], weighted[:_RANKING_DRAWS])  # alike for all
            _, expected_sds = expected_information(draws, weighted)
            yield Candidate(manoeuvre, amplitude, outcome.shares, outcome.least_speed, gain_bits, expected_sds)

    def _weighted(self, mode: Mode, outcome: Outcome) -> Floats:
        """What a calibration would compare, averaged over short stretches, over the error of such an average."""
        telling = telling_signals(list(self._usual), mode)
        rows, parts = math.ceil(len(self._time_s) / _MAX_COLUMNS), []
        for signal, usual in self._usual.items():
            whole = outcome.motion[signal][:, : len(self._time_s) // rows * rows]
            worth = (signal in telling) * rows * self._time_s[1] / max(usual.memory_s, self._sample_s)
            parts.append(whole.reshape(len(whole), -1, rows).mean(axis=2) * math.sqrt(worth / usual.variance))
        return np.asarray(np.nan_to_num(np.concatenate(parts, axis=1)))

    def document(self, ranking: list[Candidate]) -> dict[str, Any]:
        content, belief, parameters = self._stored.content, self._stored.belief, {}
        for name, now, after in zip(belief.model.names, belief.draws.std(axis=0), ranking[0].expected_sds, strict=True):
            after = min(math.hypot(after, content["run_to_run"]["sd"][name]), now)  # which no one run can narrow
            parameters[name] = {"unit": belief.model.unit(name), "sd": now, "expected_sd": after}
            parameters[name]["narrowing"] = now / after if after else 1.0
        result = {
            "name": content["name"],
            "source": "simulated",
            "posterior_sha256": self._stored.posterior.sha256,
            "rig": self._rig.name,
            "axis": self._axis,
            "duration_s": self._duration_s,
            "ranking": [
                {"manoeuvre": one.manoeuvre.title(one.amplitude), "gain_bits": one.gain_bits}
                | {f"{limit}_share": share for limit, share in one.shares.items()}
                for one in ranking
            ],
            "ruled_out": self.ruled_out,
            "parameters": parameters,
            "notes": list(self._notes()),
        }
        return stamped("suggestion", result)

    def _notes(self) -> Iterator[str]:
        limits = self._rehearsal.axis.limits
        yield "The gains suppose errors like those of the calibration. A livelier manoeuvre often has larger ones."
        if math.isfinite(limits.position[0]):
            yield f"It fits the position limits from {show(self._start, 'rad')}. Begin there, or give --start."
        if math.isfinite(limits.temperature) or math.isfinite(limits.bus_voltage[0]):
            yield "A twin predicts neither temperature nor bus voltage, so only the run itself watches those limits."
