"""Waveforms in scenario files: points, a step, a ramp, a sine, a chirp, a multisine, a PRBS, or a CSV file."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from twinrig.config.fields import AnyQuantity, Config, Duration, ExistingFile, Time, Unit
from twinrig.config.units import Quantity
from twinrig.formats.series import read_series
from twinrig.util.errors import ConfigError

Frequency = Annotated[float, Unit("Hz", at_least=0)]
MAX_TONES = 4000
_STEP_MARGIN_S = 1e-6
_PRBS_BITS = 10  # x^10 + x^7 + 1, which repeats after 1023 bits
_POINTS_PER_CYCLE = 32  # of a multisine's highest tone
_SHAPES = ("points", "step", "ramp", "sine", "chirp", "multisine", "prbs", "csv")
_NO_OSCILLATION = dict.fromkeys(("amplitude", "start", "frequency", "sweep_rate", "growth_rate"), 0.0)


class Change(Config):
    """The keys common to a step and a ramp."""

    to: AnyQuantity | None = Field(default=None, description="The final value.")
    by: AnyQuantity | None = Field(default=None, description="In place of `to`: the change from the initial value.")
    begin: AnyQuantity | None = Field(
        default=None, alias="from", description="The initial value: by default 0, or under `steps` the present value."
    )

    @model_validator(mode="after")
    def _check_end(self) -> Self:
        if self.to and self.by:
            raise ConfigError("cannot be used with `to`. Delete one of the two.", "by")
        if not (self.to or self.by):
            raise ConfigError("is missing. Add it, or `by`.", "to")
        return self


class Ramp(Change):
    """A linear change from one value to another."""

    start: Time = Field(default=0.0, description="The time at which the ramp begins.")
    duration: Duration = Field(description="The length of the ramp.")


class Step(Change):
    """An instant change from one value to another."""

    at: Time = Field(default=0.0, description="The time of the step.")


class Periodic(Config):
    """The keys common to waveforms that oscillate about an offset."""

    amplitude: AnyQuantity = Field(description="The peak deviation from `offset`.")
    offset: AnyQuantity | None = Field(
        default=None, description="The centre value: by default 0, or under `steps` the present value."
    )
    start: Time = Field(default=0.0, description="The time at which the oscillation begins.")


class Sine(Periodic):
    """A sine wave that lasts until the run ends."""

    frequency: Frequency = Field(description="The frequency of the sine wave.")


class Chirp(Periodic):
    """A sine wave whose frequency is swept."""

    begin: Frequency = Field(alias="from", description="The initial frequency.")
    to: Frequency = Field(description="The final frequency.")
    duration: Duration = Field(description="The length of the sweep.")
    sweep: Literal["linear", "log"] = Field(
        default="linear", description="With `log`, each octave takes the same time."
    )

    @model_validator(mode="after")
    def _check_sweep(self) -> Self:
        if self.sweep == "log" and not (self.begin and self.to):
            raise ConfigError("must be more than 0 Hz with `sweep: log`.", "to" if self.begin else "from")
        return self


class Multisine(Periodic):
    """A sum of equal sine waves, at each multiple of 1 / `period` in a band. Its phases keep the peak low."""

    begin: Frequency = Field(alias="from", description="The lowest frequency.")
    to: Frequency = Field(description="The highest frequency.")
    period: Duration = Field(description="The time after which it repeats, which sets the spacing of the tones.")

    @property
    def harmonics(self) -> range:
        return range(max(math.ceil(self.begin * self.period - 1e-9), 1), math.floor(self.to * self.period + 1e-9) + 1)

    @model_validator(mode="after")
    def _check_tones(self) -> Self:
        if self.to * self.period > MAX_TONES:
            raise ConfigError(f"holds more than {MAX_TONES} cycles of the highest tone. Shorten it.", "period")
        if not self.harmonics:
            raise ConfigError("has no multiple of 1 / period between `from` and `to`. Lengthen `period`.")
        return self


class Prbs(Periodic):
    """A pseudo-random binary sequence, which repeats after 1,023 bits."""

    bit: Duration = Field(description="The duration of one bit.")


class Csv(Config):
    """A waveform read from two columns of a CSV file."""

    file: ExistingFile = Field(description="The CSV file.")
    time: str | None = Field(
        default=None, description="The name of the time column, which is needed if there are more than two columns."
    )
    value: str | None = Field(
        default=None, description="The name of the value column, which is needed if there are more than two columns."
    )
    time_unit: str | None = Field(
        default=None, description="The unit of the times, which is needed unless the header has it, as in `time [ms]`."
    )
    unit: str | None = Field(
        default=None,
        description="The unit of the values, which is needed unless the header has it, as in `speed [rpm]`.",
    )


@dataclass
class Wave:
    """A waveform in SI, in the form that the tick reads."""

    points: list[tuple[float, float]]
    oscillation: dict[str, float] = field(default_factory=dict)
    # Under `steps`: the multiples of the present value that are added to the first point and to the last.
    present_weights: tuple[float, float] = (0.0, 0.0)
    centre: float = math.nan  # of a waveform that oscillates

    @property
    def parameters(self) -> dict[str, float]:
        return _NO_OSCILLATION | {"length": math.inf, "repeat": math.inf} | self.oscillation

    @property
    def begins_s(self) -> float:
        return max(self.points[0][0], self.parameters["start"])


def _check_peaks(points: NDArray[np.float64], rate_hz: float) -> None:
    """Refuse a pulse that begins and ends between two ticks, and so would never be commanded."""
    times_s, values = points.T
    ticks_s = (np.floor(times_s * rate_hz + 1e-6) + np.array([[-1.0], [0.0], [1.0]])) / rate_hz
    sampled = np.interp(ticks_s, times_s, values)
    is_missed = np.maximum(values - sampled.max(axis=0), sampled.min(axis=0) - values) > 0.5 * np.ptp(values)
    for time_s in times_s[is_missed & (times_s > 0)][:1]:
        raise ConfigError(f"has a pulse at {time_s:g} s that falls between two ticks. Lengthen it, or increase `rate`.")


class Waveform(Config):
    """The keys of a waveform, of which exactly one must be given."""

    points: Annotated[list[tuple[Time, AnyQuantity]], Field(min_length=1)] | None = Field(
        default=None, description="`[TIME, VALUE]` pairs, which are joined by straight lines."
    )
    step: Step | None = Field(default=None, description="A step from one value to another.")
    ramp: Ramp | None = Field(default=None, description="A linear ramp from one value to another.")
    sine: Sine | None = Field(default=None, description="A sine wave.")
    chirp: Chirp | None = Field(default=None, description="A sine wave with a frequency sweep.")
    multisine: Multisine | None = Field(default=None, description="A sum of sine waves that fills a band.")
    prbs: Prbs | None = Field(default=None, description="A pseudo-random binary sequence.")
    csv: Csv | None = Field(default=None, description="A time series from a CSV file.")

    @model_validator(mode="after")
    def _check_one_shape(self) -> Self:
        if sum(getattr(self, shape) is not None for shape in _SHAPES) != 1:
            raise ConfigError(f"needs exactly one of {', '.join(_SHAPES[:-1])} and {_SHAPES[-1]}.")
        for index, (earlier, later) in enumerate(zip(self.points or [], (self.points or [])[1:], strict=False), 1):
            if later[0] < earlier[0]:
                raise ConfigError("is earlier than the point before it. Sort the points by time.", "points", index)
        return self

    @property
    def shape(self) -> str:
        return next(shape for shape in _SHAPES if getattr(self, shape) is not None)

    def check_timing(self, rate_hz: float, duration_s: float, span: str = "run") -> None:
        wave = self.wave(self.own_unit)
        if (begins_s := wave.begins_s) >= duration_s:
            raise ConfigError(
                f"begins at {begins_s:g} s, when the {span} is over. Times count from the start of the {span}."
            )
        band = self.chirp or self.multisine
        fastest_hz = max(band.begin, band.to) if band else wave.parameters["frequency"]
        if max(fastest_hz, 0.499 / self.prbs.bit if self.prbs else 0.0) >= rate_hz / 2:
            raise ConfigError(
                f"changes too fast to be sampled at {rate_hz:g} Hz. Lower its frequency, or increase `rate`."
            )
        if self.points:
            _check_peaks(np.array(wave.points, float), rate_hz)

    @property
    def schedule_ends_s(self) -> float:
        if self.chirp:
            return self.chirp.start + self.chirp.duration
        if self.multisine:
            return self.multisine.start + self.multisine.period
        if periodic := self.sine or self.prbs:  # these repeat until the run ends
            return periodic.start
        *earlier, (last_s, last) = self.wave(self.own_unit).points
        # A ramp may end together with the run. A step needs one more tick, unless it goes to zero, as the stop does.
        return last_s + _STEP_MARGIN_S * any(time_s == last_s and value != last != 0 for time_s, value in earlier)

    @property
    def varying_spans_s(self) -> list[tuple[float, float]]:
        """The spans of time outside which the value is constant."""
        wave = self.wave(self.own_unit)
        if wave.oscillation:
            return [(wave.parameters["start"], wave.parameters["start"] + wave.parameters["length"])]
        spans: list[tuple[float, float]] = []
        for (from_s, first), (until_s, last) in itertools.pairwise(wave.points):
            if first != last:
                spans.append((spans.pop()[0] if spans and spans[-1][1] == from_s else from_s, until_s))
        return spans

    @property
    def own_unit(self) -> str:
        """The SI unit of the waveform's first value."""
        if self.csv:
            return str(self._series()[1].dimension)
        keys = getattr(self, self.shape)
        if self.points:
            return str(self.points[0][1].dimension)
        return str((keys.amplitude if self.shape not in ("step", "ramp") else keys.to or keys.by).dimension)

    def wave(self, unit: str) -> Wave:
        def value(quantity: Quantity | None, *where: str | int) -> float:
            return quantity.to(unit, *where) if quantity else 0.0

        key = self.shape
        if self.points:
            return Wave([(at_s, value(level, "points", index, 1)) for index, (at_s, level) in enumerate(self.points)])
        if self.csv:
            pairs, unit_value = self._series()
            return Wave([(time_s, number * value(unit_value, "csv", "unit")) for time_s, number in pairs])
        if change := self.step or self.ramp:
            span = (change.at,) * 2 if isinstance(change, Step) else (change.start, change.start + change.duration)
            first, weight = value(change.begin, key, "from"), float(change.begin is None)
            last = first + value(change.by, key, "by") if change.by else value(change.to, key, "to")
            return Wave([(span[0], first), (span[1], last)], {}, (weight, weight if change.by else 0.0))
        periodic: Periodic = getattr(self, key)
        offset, weight = value(periodic.offset, key, "offset"), float(periodic.offset is None)
        wave = _periodic_wave(periodic, value(periodic.amplitude, key, "amplitude"), offset)
        return Wave(wave.points, wave.oscillation, (weight, weight), offset)

    def _series(self) -> tuple[list[tuple[float, float]], Quantity]:
        assert self.csv
        try:
            return read_series(self.csv.file, (self.csv.time, self.csv.value), (self.csv.time_unit, self.csv.unit))
        except ConfigError as error:
            raise ConfigError(str(error), "csv") from error


def _periodic_wave(periodic: Periodic, amplitude: float, offset: float) -> Wave:
    oscillation = {"amplitude": amplitude, "start": periodic.start}
    if isinstance(periodic, Sine):
        return Wave([(0.0, offset)], oscillation | {"frequency": periodic.frequency})
    if isinstance(periodic, Chirp):
        if periodic.sweep == "log":
            oscillation["growth_rate"] = math.log(periodic.to / periodic.begin) / periodic.duration
        else:
            oscillation["sweep_rate"] = (periodic.to - periodic.begin) / periodic.duration
        return Wave([(0.0, offset)], oscillation | {"frequency": periodic.begin, "length": periodic.duration})
    if isinstance(periodic, Multisine):
        values = offset + amplitude * _one_period(periodic.harmonics)
        times_s = periodic.start + np.linspace(0.0, periodic.period, len(values))
        pairs = [(periodic.start, offset), *zip(times_s.tolist(), values.tolist(), strict=True)]
        return Wave(pairs, {"start": periodic.start, "repeat": periodic.period})
    assert isinstance(periodic, Prbs)
    points, register, bits = [(periodic.start, offset)], 0x2A5, 2**_PRBS_BITS - 1
    for index in range(bits):
        level = offset + (amplitude if register & 1 else -amplitude)
        points += [
            (max(periodic.start + edge * periodic.bit - 1e-9, periodic.start), level) for edge in (index, index + 1)
        ]
        register = (register << 1 | ((register >> 9) ^ (register >> 6)) & 1) & bits
    return Wave(points, {"start": periodic.start, "repeat": bits * periodic.bit})


def _one_period(harmonics: range) -> NDArray[np.float64]:
    """Return a multisine with Schroeder's phases and a peak of 1. It starts and ends where it is nearest to 0."""
    spectrum, order = np.zeros(_POINTS_PER_CYCLE * harmonics[-1] // 2 + 1, complex), np.arange(len(harmonics))
    spectrum[harmonics.start : harmonics.stop] = np.exp(-1j * np.pi * order * (order + 1) / len(order))
    values = np.fft.irfft(spectrum)
    values = np.roll(values, -int(np.argmin(np.abs(values)))) / np.abs(values).max()
    return np.append(values, values[0])
