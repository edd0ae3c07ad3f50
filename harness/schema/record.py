"""A scenario's `record`, and the limits of a scenario that is judged in segments while it runs."""

import math
from collections.abc import Collection, Sequence
from typing import Annotated

from pydantic import Field

from twinrig.config.document import suggest
from twinrig.config.fields import Config, Duration, Integer, Unit
from twinrig.record.plan import PlannedReduction, is_progress_signal
from twinrig.record.selection import Groups, known_names, matching
from twinrig.schema.check import Check
from twinrig.schema.measurement import Measurement
from twinrig.schema.steps import Procedure
from twinrig.util.errors import ConfigError

ACCUMULATED_KINDS = ("mean", "rms", "lowest", "highest")  # of measurement, whose windows need not be held in memory
MAX_HELD_TICKS = 300_000
_SEGMENT_S, _SEGMENT_TICKS, _SHORTEST_SEGMENT_S = 30.0, 30_000, 1.0
_MAX_AROUND_TICKS = 20_000
_CYCLE_S = 60.0  # of a scenario that repeats nothing


class RecordConfig(Config):
    """What a long run keeps. Its checks and measurements are still judged on every sample."""

    signals: list[str] | None = Field(
        default=None,
        min_length=1,
        description="The signals to keep throughout, in which `*` stands for any text. By default: each axis's "
        "setpoint, position, velocity, torque, current, temperature and bus voltage, the sensors, and what the checks "
        "and measurements read.",
    )
    rate: Annotated[float, Unit("Hz", above=0)] = Field(
        default=10.0,
        description="The rate at which they are kept, with the minimum and maximum of each interval. An interval is "
        "a whole number of ticks.",
    )
    around: Duration = Field(
        default=0.25, description="How long all signals and frames are kept at full rate before and after an event."
    )
    max_events: Integer = Field(
        default=20,
        ge=1,
        le=10_000,
        description="How many events of each cause are kept at full rate. The rest are counted.",
    )
    cycle: Duration | None = Field(
        default=None,
        description="The length of a cycle, for the statistics. By default a cycle is a pass of the outermost "
        "`repeat`, or 1 min in a scenario without one.",
    )
    segment: Annotated[float, Unit("s", at_least=_SHORTEST_SEGMENT_S)] | None = Field(
        default=None,
        description="How much of the run is judged and written at once. By default 30 s, and less above 1 kHz.",
    )

    def planned(self, signals: list[str], rate_hz: float, procedure: Procedure | None) -> PlannedReduction:
        """Raises ConfigError if it would hold too many rows in memory."""
        interval, around = max(round(rate_hz / self.rate), 1), math.ceil(self.around * rate_hz - 1e-6)
        segment_s = self.segment or max(min(_SEGMENT_S, _SEGMENT_TICKS / rate_hz), _SHORTEST_SEGMENT_S)
        if interval > MAX_HELD_TICKS:
            raise ConfigError(f"is too low. Raise it to {rate_hz / MAX_HELD_TICKS:.3g} Hz or more.", "rate")
        for key, ticks, most in (
            ("around", around, _MAX_AROUND_TICKS),
            ("segment", segment_s * rate_hz, MAX_HELD_TICKS),
        ):
            if ticks > most:
                raise ConfigError(f"is too long to hold in memory. Lower it to {most / rate_hz:g} s or less.", key)
        repeats = bool(procedure and any(step.is_repeated for step in procedure.planned().steps))
        return PlannedReduction(
            signals=signals,
            interval_ticks=interval,
            segment_ticks=math.ceil(segment_s * rate_hz / interval - 1e-6) * interval,
            around_ticks=max(around, 1),
            max_events=self.max_events,
            cycle_s=self.cycle or (None if repeats else _CYCLE_S),
        )

    def chosen_among(self, signals: Collection[str], by_default: Collection[str], groups: Groups) -> list[str]:
        """Return the signals to keep. Raises ConfigError for a name that matches none."""
        chosen = set() if self.signals else set(by_default)
        for index, pattern in enumerate(self.signals or ()):
            if not (matches := matching(pattern, signals, groups)):
                hint = suggest(pattern, known_names(signals, groups))
                raise ConfigError(f"is {pattern}, which is not a signal. {hint}", "signals", index)
            chosen.update(matches)
        return [name for name in signals if name in chosen and not is_progress_signal(name)]


def check_judged_in_segments(
    key: str,
    checks: Sequence[Check],
    measurements: Sequence[Measurement],
    procedure: Procedure | None,
    rate_hz: float,
    duration_s: float,
) -> None:
    """Raise ConfigError for what the scenario's `key` cannot judge while the run goes on, in bounded memory."""
    longest_s = MAX_HELD_TICKS / rate_hz
    holds = f"and `{key}` holds at most {longest_s:g} s of rows at this rate"
    for index, check in enumerate(checks):
        if check.frames:
            fix = f"Move it to a scenario without `{key}`."
            raise ConfigError(f"is judged on the whole frame log, after the run. {fix}", "checks", index, "frames")
        if (ahead_s := (check.within or 0.0) + (check.held_for or 0.0)) > longest_s:
            raise ConfigError(f"looks {ahead_s:g} s ahead, {holds}. Shorten `within` and `held_for`.", "checks", index)
    for index, measurement in enumerate(measurements):
        one = measurement.planned()
        is_left_to_the_end = key == "stop_on_fail" and (one.spans_the_run or not one.has_limits)
        if one.kind in ACCUMULATED_KINDS or one.at_s is not None or is_left_to_the_end:
            continue
        whole_s = procedure.spans[one.during].longest_s if procedure and one.during else duration_s
        from_s, until_s = one.between_s or (0.0, whole_s)
        if (length_s := min(until_s, duration_s) - from_s) > longest_s:
            raise ConfigError(
                f"needs all {length_s:g} s of its window at once, {holds}. Give it a shorter `between`, or `during` "
                f"a shorter step, or use one of {', '.join(ACCUMULATED_KINDS)}.",
                "measurements",
                index,
            )
