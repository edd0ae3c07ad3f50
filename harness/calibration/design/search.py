"""The search for the excitation with the largest expected information gain that stays within a rig's limits."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinrig.calibration.dataset import Recording
from twinrig.calibration.design.excitation import Excitation, candidate_excitations
from twinrig.calibration.loaders import informative_signals
from twinrig.calibration.model import Floats
from twinrig.calibration.predictor import CalibratedTwin, Predictor
from twinrig.calibration.rollout import Rollouts
from twinrig.config.units import show
from twinrig.graph.axis.wiring import braking_deceleration
from twinrig.loop.axis import Mode
from twinrig.models.servo import DRIVE_INPUTS
from twinrig.record.analyses.suggestion import (
    ExpectedPrecision,
    RankedExcitation,
    RejectedExcitation,
    SuggestionDocument,
)
from twinrig.schema.rig import Rig
from twinrig.sdk.driver import Driver
from twinrig.util.errors import FileError

_USABLE_FRACTION = 0.8  # of each limit
_CONFIDENCE = 0.99  # the share of draws that must stay within the usable range
_MOVING_FRACTION = 0.01  # of the speed limit

_MODES = (Mode.TORQUE, Mode.VELOCITY, Mode.POSITION)
_SCREENING_DRAWS, _RANKING_DRAWS = 8, 64  # the best candidate is then checked on all draws
_SHRINK, _MAX_ATTEMPTS = 0.85, 40
_MAX_BINS = 400  # time bins per signal
_MAX_VALUES = 10**7  # simulated values per signal, over all draws


@dataclass(frozen=True)
class Response:
    """The simulated response of posterior draws to one excitation."""

    motion: dict[str, Floats]  # one row per draw
    shares: dict[str, float]  # the share of each limit that nearly all draws stay within
    min_peak_speed: float  # that nearly all draws reach
    moves: bool

    @property
    def exceeded_limit(self) -> str | None:
        """The name of the limit that is exceeded the most, if any is."""
        limit = max(self.shares, key=lambda name: self.shares[name])
        return limit if self.shares[limit] > _USABLE_FRACTION else None


class LimitCheck:
    """Simulation of commands on posterior draws, to compare the motion with the limits of an axis."""

    def __init__(self, predictor: Predictor, rig: Rig, axis: str, time_s: Floats, start: float) -> None:
        """Set up for an axis that is at rest at the position `start`."""
        self._model, self._time_s, self._start = predictor.model, time_s, start
        self.axis: Driver = rig.axes[axis]
        limits = self.axis.limits
        self._clearance = (start - limits.position[0], limits.position[1] - start)
        self._deceleration = braking_deceleration(rig, axis)

    def rejection_reason(self, mode: Mode) -> str | None:
        """Return the reason why this mode cannot be used, if there is one."""
        if mode not in self.axis.modes:
            return "since the drive has no such mode"
        if mode == Mode.TORQUE and (self.axis.stop.park or self.axis.stop.brake):
            return "since a load that needs a brake or a park pose could fall"
        if mode != Mode.TORQUE and (gains := self._model.missing_gains):
            return f"since the posterior has no {' or '.join(gains)}"
        if mode == Mode.POSITION and not self.axis.zeroes_position:
            return "since the axis keeps the drive's origin, and would jump to the first command"
        return None

    def largest_amplitude(self, mode: Mode) -> float:
        limits = self.axis.limits
        travel = min(*self._clearance, limits.velocity * self._time_s[-1] / 4)
        return (
            _USABLE_FRACTION * {Mode.TORQUE: limits.torque, Mode.VELOCITY: limits.velocity, Mode.POSITION: travel}[mode]
        )

    def run(self, mode: Mode, commands: Floats, draws: Floats) -> Response:
        limits, rows = self.axis.limits, len(self._time_s)
        constants = dict.fromkeys(DRIVE_INPUTS, 0.0) | {"enabled": 1.0, "mode": mode, "tapers": self.axis.tapers_torque}
        constants |= {"torque_limit": limits.torque, "velocity_limit": limits.velocity}
        inputs = {name: np.full(rows, float(value)) for name, value in constants.items()}
        inputs[mode.name.lower()] = commands
        at_rest = {"position": np.full(rows, self._start)}
        period_s = float(self._time_s[1])
        recording = Recording.of_arrays("the excitation", period_s, self._time_s, inputs, at_rest)
        motion = Rollouts(self._model, recording).predict(draws)
        speeds = np.abs(motion["velocity"])
        peaks = {"velocity": speeds.max(axis=1) / limits.velocity}
        peaks["torque"] = np.abs(motion["torque"]).max(axis=1) / limits.torque
        if math.isfinite(min(self._clearance)):
            braking_distances = motion["velocity"] * (period_s + speeds / self._deceleration / 2)
            stops = motion["position"] - self._start + braking_distances
            below, above = self._clearance
            peaks["position"] = np.maximum(-stops.min(axis=1) / below, stops.max(axis=1) / above)
        # A simulation that has diverged exceeds every limit.
        shares = {
            n: float(np.quantile(np.nan_to_num(p, nan=1e9), _CONFIDENCE, method="higher")) for n, p in peaks.items()
        }
        min_peak_share = float(np.quantile(np.nan_to_num(peaks["velocity"]), 1 - _CONFIDENCE, method="lower"))
        return Response(motion, shares, min_peak_share * limits.velocity, min_peak_share >= _MOVING_FRACTION)


@dataclass(frozen=True)
class Candidate:
    excitation: Excitation
    amplitude: float
    shares: Mapping[str, float]
    min_peak_speed: float
    gain_bits: float
    expected_sds: Floats


def expected_information(draws: Floats, predictions: Floats) -> tuple[float, Floats]:
    """Return the expected information gain in bits, and each parameter's standard deviation afterwards.

    `predictions` has one row per draw, in units of the residual's standard deviation. The gain is that of a Gaussian
    with their covariance, so draws along a ridge that predict alike add nothing, even if the ridge is curved. The
    standard deviations are those of the best linear estimate.
    """
    count, size = draws.shape
    deviations = (predictions - predictions.mean(axis=0)) / math.sqrt(count - 1)
    variances, directions = np.linalg.eigh(deviations @ deviations.T)
    variances, directions = np.maximum(variances[::-1][: 2 * size], 0.0), directions[:, ::-1][:, : 2 * size]
    explained = ((draws - draws.mean(axis=0)).T @ directions) ** 2 @ (variances / (1 + variances)) / (count - 1)
    remaining = np.maximum(draws.var(axis=0, ddof=1) - explained, 0.0)
    return float(np.sum(np.log2(1 + variances[:size])) / 2), np.sqrt(remaining)


class Search:
    def __init__(
        self, twin: CalibratedTwin, rig: Rig, axis: str, duration_s: float, rate_hz: float, start: float
    ) -> None:
        self._twin, self._rig, self._axis, self._duration_s = twin, rig, axis, duration_s
        self._time_s = np.arange(round(duration_s * rate_hz)) / rate_hz
        self._limit_check = LimitCheck(twin.predictor, rig, axis, self._time_s, start)
        self._baselines = twin.residual_thresholds()
        self._sample_s = 1 / min(rate_hz, rig.axes[axis].feedback_rate)
        self._start = start
        self.ruled_out: list[RejectedExcitation] = []

    def ranking(self, progress: Callable[[str], None]) -> list[Candidate]:
        """Rank the excitations, best first. Raises FileError if none fits the limits."""
        mode_reasons = {mode: self._limit_check.rejection_reason(mode) for mode in _MODES}
        self.ruled_out = [
            RejectedExcitation.of(title=f"{mode.name.lower()} mode", reason=reason)
            for mode, reason in mode_reasons.items()
            if reason
        ]
        modes = [mode for mode, reason in mode_reasons.items() if not reason]
        excitations = list(candidate_excitations(modes, self._duration_s, self._time_s[1]))
        draws, ranking = self._twin.predictor.draws[: _MAX_VALUES // len(self._time_s)], list[Candidate]()
        for number, excitation in enumerate(excitations, 1):
            progress(f"excitation {number} of {len(excitations)}")
            largest = self._limit_check.largest_amplitude(excitation.mode)
            ranking += self._fit_to_limits(excitation, largest, draws[:_SCREENING_DRAWS], draws[:_RANKING_DRAWS])
        confirmed: list[Candidate] = []
        while ranking := sorted(ranking, key=lambda candidate: -candidate.gain_bits):
            if any(ranking[0] is candidate for candidate in confirmed):
                return ranking
            progress("checking the best on every draw")
            checked = list(self._fit_to_limits(ranking[0].excitation, ranking[0].amplitude, draws))
            confirmed, ranking = confirmed + checked, ranking[1:] + checked
        reasons = "; ".join(dict.fromkeys(row.reason for row in self.ruled_out))
        raise FileError(
            f"{self._rig.name}: no excitation of {self._axis} is feasible for nearly all posterior draws. "
            f"They are ruled out {reasons or 'as too fast for the tick rate'}. Narrow the priors, or change --duration."
        )

    def _fit_to_limits(self, excitation: Excitation, amplitude: float, *draw_sets: Floats) -> Iterator[Candidate]:
        """Yield the excitation at the largest amplitude that fits the limits, if there is one.

        A small set of draws finds the amplitude cheaply, and each larger set must then confirm it.
        """
        commands, rejection, remaining = excitation.unit_commands(self._time_s), None, list(draw_sets)
        for _ in range(_MAX_ATTEMPTS):
            amplitude = float(f"{amplitude:.3g}")
            response = self._limit_check.run(excitation.mode, amplitude * commands, remaining[0])
            if response.exceeded_limit:
                rejection = RejectedExcitation.of(
                    title=excitation.title(amplitude), reason=f"by the {response.exceeded_limit} limit"
                )
                # With friction the motion falls faster than the amplitude, so a full correction would overshoot.
                amplitude *= np.clip((_USABLE_FRACTION / response.shares[response.exceeded_limit]) ** 0.5, 0.3, _SHRINK)
            elif len(remaining) > 1:
                remaining.pop(0)
            else:
                break
        self.ruled_out += [rejection] if rejection else []
        if not response.exceeded_limit and not response.moves:
            self.ruled_out.append(
                RejectedExcitation.of(title=excitation.title(amplitude), reason="since the axis may hardly move")
            )
        elif not response.exceeded_limit:
            draws, normalised = remaining[0], self._normalise(excitation.mode, response)
            # Every candidate is ranked on the same draws.
            gain_bits, _ = expected_information(draws[:_RANKING_DRAWS], normalised[:_RANKING_DRAWS])
            _, expected_sds = expected_information(draws, normalised)
            yield Candidate(excitation, amplitude, response.shares, response.min_peak_speed, gain_bits, expected_sds)

    def _normalise(self, mode: Mode, response: Response) -> Floats:
        """Average the signals that a calibration would fit over short bins, and divide by each bin's standard error."""
        informative = informative_signals(list(self._baselines), mode)
        rows, parts = math.ceil(len(self._time_s) / _MAX_BINS), []
        for signal, baseline in self._baselines.items():
            trimmed = response.motion[signal][:, : len(self._time_s) // rows * rows]
            spacing_s = max(baseline.correlation_time_s, self._sample_s)
            independent_samples = (signal in informative) * rows * self._time_s[1] / spacing_s
            bin_means = trimmed.reshape(len(trimmed), -1, rows).mean(axis=2)
            parts.append(bin_means * math.sqrt(independent_samples / baseline.variance))
        return np.asarray(np.nan_to_num(np.concatenate(parts, axis=1)))

    def document(self, ranking: list[Candidate], scenario_path: Path) -> SuggestionDocument:
        posterior, model, parameters = self._twin.document, self._twin.model, {}
        sds = self._twin.predictor.draws.std(axis=0)
        for name, sd, after in zip(model.names, sds, ranking[0].expected_sds, strict=True):
            # One more run cannot reduce the run-to-run variation.
            expected_sd = min(math.hypot(after, posterior.run_to_run.sd[name]), sd)
            parameters[name] = ExpectedPrecision.of(
                unit=model.unit(name),
                sd=sd,
                expected_sd=expected_sd,
                narrowing=sd / expected_sd if expected_sd else 1.0,
            )
        return SuggestionDocument.create(
            name=posterior.name,
            source="simulated",
            posterior_sha256=self._twin.posterior.sha256,
            rig=self._rig.name,
            axis=self._axis,
            duration_s=self._duration_s,
            ranking=[
                RankedExcitation.of(
                    title=candidate.excitation.title(candidate.amplitude),
                    gain_bits=candidate.gain_bits,
                    **{f"{limit}_share": share for limit, share in candidate.shares.items()},
                )
                for candidate in ranking
            ],
            ruled_out=self.ruled_out,
            parameters=parameters,
            notes=list(self._notes()),
            path=str(scenario_path),
        )

    def _notes(self) -> Iterator[str]:
        limits = self._limit_check.axis.limits
        yield "The gains assume residuals like the calibration's. A stronger excitation often has larger ones."
        if math.isfinite(limits.position[0]):
            yield f"Position limits were checked from {show(self._start, 'rad')}. Start there, or give --start."
        if math.isfinite(limits.temperature) or math.isfinite(limits.bus_voltage[0]):
            yield "The twin predicts neither temperature nor bus voltage, so only the run checks those limits."
