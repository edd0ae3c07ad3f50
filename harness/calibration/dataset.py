"""A recording: the inputs and measured outputs of one axis, on a uniform time grid."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.signal import savgol_filter

from twinrig.calibration.model import Floats
from twinrig.config.units import DisplayUnit
from twinrig.loop.axis import Mode
from twinrig.record.analyses.posterior import RecordingInfo
from twinrig.release.gate.answer import SOURCES

MIN_ROWS = 40
_SMOOTHING_ROWS = 9
_NOISE_BOUND = 7.0  # in noise increments: three standard deviations of noise with an autocorrelation of 0.9
_FINGERPRINT_ROWS, _STORED_FINGERPRINTS = 48, 200


@dataclass(frozen=True)
class Recording:
    """Inputs and measurements. Row k of `measured` is the response to the inputs up to row k - 1."""

    name: str
    sha256: str
    source: str
    date: str
    period_s: float
    time_s: Floats
    inputs: dict[str, Floats]  # one column for each of DRIVE_INPUTS
    measured: dict[str, Floats]  # NaN where there is no new sample
    segment_starts: NDArray[np.intp]  # the first row, and each row that follows a gap
    signals: tuple[str, ...]  # the measured signals that the twin is fitted to
    notes: tuple[str, ...] = ()
    rig_parameters: Mapping[str, float] = field(default_factory=dict)  # loop gains and delay, from a run's record
    axis: str | None = None  # a log may name none
    display_units: Mapping[str, DisplayUnit] = field(default_factory=dict)  # of the measured signals

    @classmethod
    def of_arrays(
        cls, name: str, period_s: float, time_s: Floats, inputs: dict[str, Floats], measured: dict[str, Floats]
    ) -> "Recording":
        """Build a recording of one segment. It has no file, so it must not be listed in a stored result."""
        return cls(name, "", "", "", period_s, time_s, inputs, measured, np.zeros(1, np.intp), tuple(measured))

    @property
    def rows(self) -> int:
        return len(self.time_s)

    @property
    def segments(self) -> list[slice]:
        """The row ranges between gaps."""
        return [slice(*ends) for ends in zip(self.segment_starts, [*self.segment_starts[1:], self.rows], strict=True)]

    @property
    def is_closed_loop(self) -> bool:
        """Whether the drive runs its own velocity or position loop at any time."""
        return bool(np.isin(self.inputs["mode"], (Mode.VELOCITY, Mode.POSITION)).any())

    def standstill_residuals(self, signal: str, horizon_s: float = math.inf) -> Floats:
        """Return the residuals of a model that predicts no motion, and resets its position every `horizon_s`."""
        sampled = np.isfinite(self.measured[signal])
        values, horizons = self.measured[signal][sampled], (self.time_s[sampled] - self.time_s[0]) // horizon_s
        if signal != "position":
            return values
        _, firsts, horizon_of = np.unique(horizons, return_index=True, return_inverse=True)
        return np.asarray(values - values[firsts][horizon_of])

    def initial_state_bounds(self, rows: slice) -> Floats:
        """Return the largest errors that noise could cause in the position and velocity at the start of `rows`."""
        position, velocity = (self._noise_increment(signal, rows) for signal in ("position", "velocity"))
        velocity = velocity if "velocity" in self.measured else position / self.period_s
        return np.array([_NOISE_BOUND * position, _NOISE_BOUND * velocity])

    def _samples(self, signal: str, rows: slice) -> Floats:
        return self.measured[signal][rows] if signal in self.measured else np.array([])

    def _noise_increment(self, signal: str, rows: slice) -> float:
        """Estimate the standard deviation of the noise increments. Third differences remove smooth motion."""
        values = self._samples(signal, rows)
        differences = np.diff(values[np.isfinite(values)][:MIN_ROWS], 3)
        return math.sqrt(np.mean(differences**2) / 6) if len(differences) else 0.0

    @cached_property
    def motion(self) -> Floats:
        """The smoothed position and velocity in each row, to initialise a twin from. NaN where unknown."""
        motion = np.full((self.rows, 2), np.nan)
        for rows in self.segments:
            position, velocity = (self._interpolate(signal, rows) for signal in ("position", "velocity"))
            if position is not None:
                motion[rows, 0] = _smooth(position, 0)
                motion[rows, 1] = _smooth(position, 1) / self.period_s
            if velocity is not None:
                motion[rows, 1] = _smooth(velocity, 0)
        motion[self.segment_starts] = np.nan_to_num(motion[self.segment_starts])
        return motion

    def _interpolate(self, signal: str, rows: slice) -> Floats | None:
        values = self._samples(signal, rows)
        sampled = np.flatnonzero(np.isfinite(values))
        return np.interp(np.arange(len(values)), sampled, values[sampled]) if len(sampled) else None

    def first(self, rows: int) -> "Recording":
        """Return a copy that ends after that many rows."""
        return dataclasses.replace(
            self,
            time_s=self.time_s[:rows],
            inputs={name: values[:rows] for name, values in self.inputs.items()},
            measured={name: values[:rows] for name, values in self.measured.items()},
            segment_starts=self.segment_starts[self.segment_starts < rows],
        )

    @cached_property
    def _fingerprints(self) -> NDArray[np.uint64]:
        """Hashes of the rise-and-fall pattern in each window. They survive cuts, unit changes and format changes."""
        hashes = [np.array([], np.uint64)]
        # A torque that only echoes its command is identical in every run of the same excitation.
        for values in (values for name, values in self.measured.items() if name != "torque" or name in self.signals):
            steps = np.diff(values[np.isfinite(values)])
            if len(steps) > _FINGERPRINT_ROWS:
                sizes = np.abs(steps)
                shape = (steps[1:] > 0) + 2 * (sizes[1:] > 1.001 * sizes[:-1]) + 4 * (sizes[1:] < 0.999 * sizes[:-1])
                # Smooth or periodic windows look the same in any recording, so only irregular ones are used.
                differs = [np.append(np.zeros(lag, bool), shape[lag:] != shape[:-lag]) for lag in range(1, 7)]
                changes = [sliding_window_view(lagged, _FINGERPRINT_ROWS).sum(axis=1) for lagged in differs]
                windows = sliding_window_view(shape.astype(np.uint64), _FINGERPRINT_ROWS)
                salts = np.frombuffer(hashlib.shake_128(b"marks").digest(8 * _FINGERPRINT_ROWS), np.uint64)
                hashes.append((windows @ salts)[np.min(changes, axis=0) >= _FINGERPRINT_ROWS // 3] >> np.uint64(12))
        return np.unique(np.concatenate(hashes))

    @cached_property
    def content_hash(self) -> str:
        digest = hashlib.sha256()
        for signal in self.signals:
            digest.update(np.nan_to_num(self.measured[signal]).astype(np.float32).tobytes())
        return digest.hexdigest()

    @property
    def info(self) -> RecordingInfo:
        return RecordingInfo.of(
            name=self.name,
            sha256=self.sha256,
            source=self.source,
            date=self.date,
            rows=self.rows,
            duration_s=self.rows * self.period_s,
            notes=self.notes,
            content_sha256=self.content_hash,
            axis=self.axis,
            fingerprints=self._fingerprints[:_STORED_FINGERPRINTS],
        )

    def shares_samples_with(self, other: RecordingInfo) -> bool:
        if self.sha256 == other.sha256 or self.content_hash == other.content_sha256:
            return True
        stored = np.array(other.fingerprints, np.uint64)
        comparable = self._fingerprints[self._fingerprints <= stored.max(initial=0)]  # only the smallest are stored
        shared = len(np.intersect1d(comparable, stored))
        return shared >= max(3, 0.2 * min(len(comparable), len(stored)))


def _smooth(values: Floats, derivative: int) -> Floats:
    if len(values) < _SMOOTHING_ROWS:
        return values if not derivative else np.gradient(values) if len(values) > 1 else 0 * values
    return np.asarray(savgol_filter(values, _SMOOTHING_ROWS, 2, derivative))


def weakest_source(recordings: Sequence[Recording]) -> str:
    return min((recording.source for recording in recordings), key=SOURCES.index)
