"""The rig's limits on sensor signals. Each is compared with every sample, and stops the rig."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from twinrig.graph.axis.monitor import RunTrip, raise_trip
from twinrig.graph.axis.rows import SensorRows
from twinrig.graph.axis.samples import REPLACED_WIDTH
from twinrig.graph.axis.sensors import modelled_signals
from twinrig.loop.block import block, values_of
from twinrig.loop.instance import Memory
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase, Trip, Values
from twinrig.loop.program import TRIP_WIRING, Program
from twinrig.schema.rig import Rig


class LimitedSignal(NamedTuple):
    sensor: str
    field: str

    @property
    def violation(self) -> str:
        """The row that holds a Trip while the limit is violated."""
        return SensorRows(self.sensor).row(f"violation.{self.field}")

    @property
    def violating_value(self) -> str:
        return SensorRows(self.sensor).row(f"violating_value.{self.field}")


class LimitedValue(Record):
    value: float
    age: float
    watched: float


class LimitOutputs(RunTrip):
    violation: float
    violating_value: float


class Range(Record):
    number: float  # among the run's limited signals
    output: float  # among the outputs of the sensor's decoder
    low: float
    high: float
    max_age: float


@block
def monitor_signal(
    signal: LimitedValue, outputs: LimitOutputs, limit: Range, _s: Record, clock: Clock, replaced: Values
) -> None:
    """Compare a signal with its limit, and also each value that a newer one replaced in this tick.

    Until the sensor is `watched`, a violation is only reported, so that arming can be refused instead.
    """
    value, entries = signal.value, values_of(replaced)
    for at in range(1, 1 + REPLACED_WIDTH * int(entries[0]), REPLACED_WIDTH):
        if entries[at + 1] == limit.output and not limit.low <= entries[at + 2] <= limit.high:
            value = entries[at + 2]
    has_sample = math.isfinite(signal.age)  # a batch starts before its first sample
    age_s = signal.age if has_sample else clock.now_s
    cause = Trip.NONE
    if age_s > limit.max_age:
        cause, value = Trip.SENSOR_STALE, age_s
    elif has_sample and not (limit.low <= value <= limit.high and math.isfinite(value)):
        cause = Trip.SENSOR_LIMIT
    outputs.violation, outputs.violating_value = cause, value
    if cause != Trip.NONE and (signal.watched or clock.phase == Phase.RUNNING):
        raise_trip(outputs, cause, limit.number, value)


def limited_signals(rig: Rig, sensors: Iterable[str]) -> list[LimitedSignal]:
    """Return the signals whose limits apply. An emulated sensor has no value for a signal that nothing models."""
    return [
        LimitedSignal(name, field)
        for name in sensors
        for field in rig.sensors[name].limits
        if not rig.emulates(name) or field in modelled_signals(rig, name)
    ]


def wire_sensor_limits(
    program: Program, rig: Rig, replaced: Mapping[str, Memory | None], inputs: Iterable[LimitedSignal]
) -> list[LimitedSignal]:
    """Add a monitor for each limit of the sensors in `replaced`, which has each one's list of replaced values.

    The policy's `inputs` must be fresh numbers even if they have no limit.
    """
    signals = list(dict.fromkeys([*limited_signals(rig, replaced), *inputs]))
    for number, signal in enumerate(signals):
        sensor, rows, values = rig.sensors[signal.sensor], SensorRows(signal.sensor), replaced[signal.sensor]
        low, high = sensor.limits[signal.field].bounds if signal.field in sensor.limits else (-math.inf, math.inf)
        output = sensor.blocks().decode.writes.index(signal.field) if values else -1
        program.add(
            rows.label(f"limit.{signal.field}"),
            monitor_signal,
            {"value": rows.signals.row(signal.field), "age": rows.age, "watched": program.set(rows.watched, 0.0)},
            TRIP_WIRING | {"violation": signal.violation, "violating_value": signal.violating_value},
            {"number": number, "output": output, "low": low, "high": high, "max_age": sensor.max_age},
            [values or program.values([0.0])],
            phases=Phase.SETUP | Phase.RUNNING,
        )
    return signals
