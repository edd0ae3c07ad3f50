"""What a machine was told and what it did, on an even grid of time."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.signal import savgol_filter

from twinrig.calibration.model import Floats
from twinrig.loop.axis import Mode
from twinrig.release.gate.answer import SOURCES

MIN_ROWS = 40
_SMOOTHED_ROWS = 9
_DOUBT = 7.0  # steps of the noise: three of its deviations, if it is correlated by 0.9
_MARK_ROWS, _MARKS_KEPT = 48, 200


@dataclass(frozen=True)
class Recording:
    """Row k of `measured` follows from the inputs up to row k - 1."""

    name: str
    sha256: str
    source: str
    date: str
    period_s: float
    time_s: Floats
    inputs: dict[str, Floats]  # all that a drive gives a twin
    measured: dict[str, Floats]  # NaN where there is no fresh sample
    starts: NDArray[np.intp]  # the first row, and each that follows a gap
    signals: tuple[str, ...]  # those of `measured` that are compared with the twin
    notes: tuple[str, ...] = ()
    stated: Mapping[str, float] = field(default_factory=dict)  # the drive's loop gains and delay, by a run's own rig
    axis: str | None = None  # a log may name none

    @classmethod
    def of_arrays(
        cls, name: str, period_s: float, time_s: Floats, inputs: dict[str, Floats], measured: dict[str, Floats]
    ) -> "Recording":
        """One stretch that comes from no file, and so is never named among a document's data."""
        return cls(name, "", "", "", period_s, time_s, inputs, measured, np.zeros(1, np.intp), tuple(measured))

    @property
    def rows(self) -> int:
        return len(self.time_s)

    @property
    def stretches(self) -> list[slice]:
        return [slice(*ends) for ends in zip(self.starts, [*self.starts[1:], self.rows], strict=True)]

    @property
    def closes_loop(self) -> bool:
        return bool(np.isin(self.inputs["mode"], (Mode.VELOCITY, Mode.POSITION)).any())

    def still_errors(self, signal: str, horizon_s: float = math.inf) -> Floats:
        """Those of a twin that never moves, and takes up the position so often."""
        known = np.isfinite(self.measured[signal])
        values, spans = self.measured[signal][known], (self.time_s[known] - self.time_s[0]) // horizon_s
        if signal != "position":
            return values
        _, firsts, span_of = np.unique(spans, return_index=True, return_inverse=True)
        return np.asarray(values - values[firsts][span_of])

    def start_doubts(self, rows: slice) -> Floats:
        """How far the noise there may have put the position and velocity that begin a stretch."""
        position, velocity = (self._roughness(signal, rows) for signal in ("position", "velocity"))
        velocity = velocity if "velocity" in self.measured else position / self.period_s
        return np.array([_DOUBT * position, _DOUBT * velocity])

    def _samples(self, signal: str, rows: slice) -> Floats:
        return self.measured[signal][rows] if signal in self.measured else np.array([])

    def _roughness(self, signal: str, rows: slice) -> float:
        """The deviation of the noise's steps, from third differences, which smooth motion hardly adds to."""
        values = self._samples(signal, rows)
        jerks = np.diff(values[np.isfinite(values)][:MIN_ROWS], 3)
        return math.sqrt(np.mean(jerks**2) / 6) if len(jerks) else 0.0

    @cached_property
    def motion(self) -> Floats:
        """Position and velocity in each row, for a twin to start from. NaN if nothing measured tells of it."""
        motion = np.full((self.rows, 2), np.nan)
        for rows in self.stretches:
            position, velocity = (self._filled(signal, rows) for signal in ("position", "velocity"))
            if position is not None:
                motion[rows, 0] = _smoothed(position, 0)
                motion[rows, 1] = _smoothed(position, 1) / self.period_s
            if velocity is not None:
                motion[rows, 1] = _smoothed(velocity, 0)
        motion[self.starts] = np.nan_to_num(motion[self.starts])
        return motion

    def _filled(self, signal: str, rows: slice) -> Floats | None:
        values = self._samples(signal, rows)
        known = np.flatnonzero(np.isfinite(values))
        return np.interp(np.arange(len(values)), known, values[known]) if len(known) else None

    def scored_only(self, rows: slice) -> "Recording":
        """The same manoeuvre, with no samples outside those rows."""
        measured = {signal: np.full(self.rows, np.nan) for signal in self.measured}
        for signal, values in measured.items():
            values[rows] = self.measured[signal][rows]
        return dataclasses.replace(self, measured=measured)

    def first(self, rows: int) -> "Recording":
        inputs, measured = (
            {name: values[:rows] for name, values in part.items()} for part in (self.inputs, self.measured)
        )
        starts = self.starts[self.starts < rows]
        return dataclasses.replace(self, time_s=self.time_s[:rows], inputs=inputs, measured=measured, starts=starts)

    @cached_property
    def _marks(self) -> NDArray[np.uint64]:
        """Hashes of how the samples rise and fall, which survive a change of units, a cut or a new file format."""
        marks = [np.array([], np.uint64)]
        # A torque that only echoes its command is the same whenever the manoeuvre is.
        for values in (values for name, values in self.measured.items() if name != "torque" or name in self.signals):
            steps = np.diff(values[np.isfinite(values)])
            if len(steps) > _MARK_ROWS:
                sizes = np.abs(steps)
                shape = (steps[1:] > 0) + 2 * (sizes[1:] > 1.001 * sizes[:-1]) + 4 * (sizes[1:] < 0.999 * sizes[:-1])
                # A smooth or repeating stretch looks the same in any recording, so only an irregular one counts.
                unlike = [np.append(np.zeros(lag, bool), shape[lag:] != shape[:-lag]) for lag in range(1, 7)]
                changes = [sliding_window_view(lagged, _MARK_ROWS).sum(axis=1) for lagged in unlike]
                windows = sliding_window_view(shape.astype(np.uint64), _MARK_ROWS)
                salts = np.frombuffer(hashlib.shake_128(b"marks").digest(8 * _MARK_ROWS), np.uint64)
                marks.append((windows @ salts)[np.min(changes, axis=0) >= _MARK_ROWS // 3] >> np.uint64(12))
        return np.unique(np.concatenate(marks))

    @cached_property
    def content_hash(self) -> str:
        digest = hashlib.sha256()
        for signal in self.signals:
            digest.update(np.nan_to_num(self.measured[signal]).astype(np.float32).tobytes())
        return digest.hexdigest()

    def described(self) -> dict[str, Any]:
        facts = {"name": self.name, "sha256": self.sha256, "source": self.source, "date": self.date, "rows": self.rows}
        facts |= {"duration_s": self.rows * self.period_s, "notes": self.notes, "content_sha256": self.content_hash}
        return facts | {"axis": self.axis, "marks": self._marks[:_MARKS_KEPT].tolist()}

    def shares_samples_with(self, described: Mapping[str, Any]) -> bool:
        if self.sha256 == described["sha256"] or self.content_hash == described["content_sha256"]:
            return True
        theirs = np.array(described["marks"], np.uint64)
        comparable = self._marks[self._marks <= theirs.max(initial=0)]
        shared = len(np.intersect1d(comparable, theirs))
        return shared >= max(3, 0.2 * min(len(comparable), len(theirs)))


def _smoothed(values: Floats, derivative: int) -> Floats:
    if len(values) < _SMOOTHED_ROWS:
        return values if not derivative else np.gradient(values) if len(values) > 1 else 0 * values
    return np.asarray(savgol_filter(values, _SMOOTHED_ROWS, 2, derivative))


def weakest_source(recordings: list[Recording]) -> str:
    return min((recording.source for recording in recordings), key=SOURCES.index)
