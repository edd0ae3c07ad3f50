"""Waveforms in scenario files: points, a step, a ramp, a sine, a chirp, a PRBS, or a CSV file."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from twinrig.config.fields import AnyQuantity, Config, Duration, ExistingFile, Time, Unit
from twinrig.config.units import Quantity
from twinrig.formats.series import read_series
from twinrig.loop.block import values_of
from twinrig.loop.jit.structs import Record, names_of
from twinrig.loop.layout import Values
from twinrig.sdk.component import Component
from twinrig.util.errors import ConfigError

Frequency = Annotated[float, Unit("Hz", at_least=0)]
_STEP_MARGIN_S = 1e-6
_PRBS_BITS = 10  # x^10 + x^7 + 1, which repeats after 1023 bits


class Oscillation(Record):
    """A sine or chirp that is added to a waveform's points, and the repetition of those points."""

    amplitude: float
    start: float
    frequency: float
    sweep_rate: float  # in Hz/s
    length: float  # the duration of the sine
    repeat: float  # the period with which the points repeat


def interpolate(points: Values, time_s: float) -> float:
    """Interpolate linearly between (time, value) pairs. The value is constant before the first and after the last."""
    pairs = values_of(points)
    low, high = 0, points.count // 2
    while high - low > 1:
        middle = (low + high) // 2
        if pairs[2 * middle] <= time_s:
            low = middle
        else:
            high = middle
    value = pairs[2 * low + 1]
    if high < points.count // 2 and time_s > pairs[2 * low]:
        value += (pairs[2 * high + 1] - value) * (time_s - pairs[2 * low]) / (pairs[2 * high] - pairs[2 * low])
    return value


def sample(points: Values, wave: Oscillation, time_s: float) -> float:
    """Return a waveform's value at a time."""
    since_s = time_s - wave.start
    if since_s > wave.repeat:
        time_s = wave.start + since_s % wave.repeat
    value = interpolate(points, time_s)
    if wave.amplitude and 0.0 <= since_s <= wave.length:
        value += wave.amplitude * math.sin(math.tau * (wave.frequency + 0.5 * wave.sweep_rate * since_s) * since_s)
    return value


class Ramp(Config):
    """A linear change from one value to another."""

    to: AnyQuantity = Field(description="The final value.")
    begin: AnyQuantity | None = Field(
        default=None, alias="from", description="The initial value, which is 0 by default."
    )
    start: Time = Field(default=0.0, description="The time at which the ramp begins.")
    duration: Duration = Field(description="The length of the ramp.")


class Step(Config):
    """An instant change from one value to another."""

    to: AnyQuantity = Field(description="The value after the step.")
    begin: AnyQuantity | None = Field(
        default=None, alias="from", description="The value before the step, which is 0 by default."
    )
    at: Time = Field(default=0.0, description="The time of the step.")


class Periodic(Config):
    """The keys common to waveforms that oscillate about an offset."""

    amplitude: AnyQuantity = Field(description="The peak deviation from `offset`.")
    offset: AnyQuantity | None = Field(default=None, description="The centre value, which is 0 by default.")
    start: Time = Field(default=0.0, description="The time at which the oscillation begins.")


class Sine(Periodic):
    """A sine wave that lasts until the run ends."""

    frequency: Frequency = Field(description="The frequency of the sine wave.")


class Chirp(Periodic):
    """A sine wave whose frequency is swept linearly."""

    begin: Frequency = Field(alias="from", description="The initial frequency.")
    to: Frequency = Field(description="The final frequency.")
    duration: Duration = Field(description="The length of the sweep.")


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
    """A waveform in SI, in the form that `sample` reads."""

    points: list[tuple[float, float]]
    oscillation: dict[str, float] = field(default_factory=dict)

    @property
    def parameters(self) -> dict[str, float]:
        return dict.fromkeys(names_of(Oscillation), 0.0) | {"length": math.inf, "repeat": math.inf} | self.oscillation


def _check_peaks(points: NDArray[np.float64], rate_hz: float) -> None:
    """Refuse a pulse that begins and ends between two ticks, and so would never be commanded."""
    times_s, values = points.T
    ticks_s = (np.floor(times_s * rate_hz + 1e-6) + np.array([[-1.0], [0.0], [1.0]])) / rate_hz
    sampled = np.interp(ticks_s, times_s, values)
    is_missed = np.maximum(values - sampled.max(axis=0), sampled.min(axis=0) - values) > 0.5 * np.ptp(values)
    for time_s in times_s[is_missed & (times_s > 0)][:1]:
        raise ConfigError(f"has a pulse at {time_s:g} s that falls between two ticks. Lengthen it, or increase `rate`.")


class Waveform(Component):
    """The keys of a waveform, of which exactly one must be given."""

    points: Annotated[list[tuple[Time, AnyQuantity]], Field(min_length=1)] | None = Field(
        default=None, description="`[TIME, VALUE]` pairs, which are joined by straight lines."
    )
    step: Step | None = Field(default=None, description="A step from one value to another.")
    ramp: Ramp | None = Field(default=None, description="A linear ramp from one value to another.")
    sine: Sine | None = Field(default=None, description="A sine wave.")
    chirp: Chirp | None = Field(default=None, description="A sine wave with a linear frequency sweep.")
    prbs: Prbs | None = Field(default=None, description="A pseudo-random binary sequence.")
    csv: Csv | None = Field(default=None, description="A time series from a CSV file.")

    @model_validator(mode="after")
    def _check_one_shape(self) -> Self:
        shapes = (self.points, self.step, self.ramp, self.sine, self.chirp, self.prbs, self.csv)
        if sum(shape is not None for shape in shapes) != 1:
            raise ConfigError("needs exactly one of points, step, ramp, sine, chirp, prbs and csv.")
        for index, (earlier, later) in enumerate(zip(self.points or [], (self.points or [])[1:], strict=False), 1):
            if later[0] < earlier[0]:
                raise ConfigError("is earlier than the point before it. Sort the points by time.", "points", index)
        return self

    def check_timing(self, rate_hz: float, duration_s: float) -> None:
        wave = self.wave(self.own_unit)
        begins_s = max(wave.points[0][0], wave.parameters["start"])
        if begins_s >= duration_s:
            raise ConfigError(f"begins at {begins_s:g} s, when the run is over. Times count from the start of the run.")
        fastest_hz = max(self.chirp.begin, self.chirp.to) if self.chirp else wave.parameters["frequency"]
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
        if periodic := self.sine or self.prbs:  # these repeat until the run ends
            return periodic.start
        *earlier, (last_s, last) = self.wave(self.own_unit).points
        # A ramp may end together with the run. A step needs one more tick, unless it goes to zero, as the stop does.
        return last_s + _STEP_MARGIN_S * any(time_s == last_s and value != last != 0 for time_s, value in earlier)

    @property
    def own_unit(self) -> str:
        """The SI unit of the waveform's first value."""
        if self.csv:
            return str(self._series()[1].dimension)
        change, periodic = self.step or self.ramp, self.sine or self.chirp or self.prbs
        return str((change.to if change else periodic.amplitude if periodic else (self.points or [])[0][1]).dimension)

    def wave(self, unit: str) -> Wave:
        def value(quantity: Quantity | None, *where: str | int) -> float:
            return quantity.to(unit, *where) if quantity else 0.0

        if self.points:
            return Wave([(at_s, value(level, "points", index, 1)) for index, (at_s, level) in enumerate(self.points)])
        if self.csv:
            pairs, unit_value = self._series()
            return Wave([(time_s, number * value(unit_value, "csv", "unit")) for time_s, number in pairs])
        if change := self.step or self.ramp:
            key = "step" if self.step else "ramp"
            span = (change.at,) * 2 if isinstance(change, Step) else (change.start, change.start + change.duration)
            return Wave([(span[0], value(change.begin, key, "from")), (span[1], value(change.to, key, "to"))])
        key = "sine" if self.sine else "chirp" if self.chirp else "prbs"
        periodic: Periodic = getattr(self, key)
        return _periodic_wave(
            periodic, value(periodic.amplitude, key, "amplitude"), value(periodic.offset, key, "offset")
        )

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
        sweep = {"frequency": periodic.begin, "sweep_rate": (periodic.to - periodic.begin) / periodic.duration}
        return Wave([(0.0, offset)], oscillation | sweep | {"length": periodic.duration})
    assert isinstance(periodic, Prbs)
    points, register, bits = [(periodic.start, offset)], 0x2A5, 2**_PRBS_BITS - 1
    for index in range(bits):
        level = offset + (amplitude if register & 1 else -amplitude)
        points += [
            (max(periodic.start + edge * periodic.bit - 1e-9, periodic.start), level) for edge in (index, index + 1)
        ]
        register = (register << 1 | ((register >> 9) ^ (register >> 6)) & 1) & bits
    return Wave(points, {"start": periodic.start, "repeat": bits * periodic.bit})
