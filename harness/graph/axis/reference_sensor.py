"""Independent sensors, and how one takes the place of a drive's own readback."""

import math

from twinrig.graph.axis.monitor import TRIP, raise_axis_trip
from twinrig.loop.block import block
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase, Trip

TRUE_FIELDS = ("position", "velocity", "torque")
_SMOOTHING_S = 0.01
_LEAST_SHARE, _DISAGREEMENT_S = 0.1, 0.5


@block(reads=["sample_time"], writes=["age"])
def age_sample(sensor: Struct, outputs: Struct, _p: Record, _s: Record, clock: Clock) -> None:
    outputs.age = clock.now_s - sensor.sample_time


@block(writes=["due"], parameters=["period"], state=["next_s"])
def pace_sensor(_i: Record, outputs: Struct, sensor: Struct, state: Struct, clock: Clock) -> None:
    outputs.due = clock.now_s >= state.next_s - 1e-9
    if outputs.due:
        state.next_s = max(state.next_s + sensor.period, clock.now_s)


@block(
    reads=[f"{whose}_{field}" for whose in ("drive", "sensor") for field in (*TRUE_FIELDS, "age")]
    + ["origin", "watched"],
    writes=[*TRUE_FIELDS, "age", "worst_velocity", "must_coast", *TRIP],
    parameters=[*(f"has_{field}" for field in TRUE_FIELDS), "max_age", "axis", "rest_velocity"],
    state={"position": math.nan, "time_s": math.nan, "velocity": 0.0, "agreed_s": 0.0},
)
def adopt_truth(inputs: Struct, axis: Struct, sensor: Struct, state: Struct, clock: Clock) -> None:
    """What the sensor measures is taken from it. A sensor of position alone gives the velocity too."""
    if sensor.has_position and inputs.sensor_age == 0.0:
        if not math.isnan(state.position):
            interval_s = clock.now_s - state.time_s
            rate = (inputs.sensor_position - state.position) / interval_s
            state.velocity += (rate - state.velocity) * interval_s / (interval_s + _SMOOTHING_S)
        state.position, state.time_s = inputs.sensor_position, clock.now_s
    axis.position = inputs.sensor_position - inputs.origin if sensor.has_position else inputs.drive_position
    derived = state.velocity if sensor.has_position else inputs.drive_velocity
    axis.velocity = inputs.sensor_velocity if sensor.has_velocity else derived
    axis.torque = inputs.sensor_torque if sensor.has_torque else inputs.drive_torque
    # Silence of either is silence of the axis.
    axis.age = inputs.drive_age if inputs.drive_age > sensor.max_age else inputs.sensor_age
    # A truth can fail too, as when its coupling breaks. It must not hide a shaft that the drive sees turning.
    axis.worst_velocity = inputs.drive_velocity if abs(inputs.drive_velocity) > abs(axis.velocity) else axis.velocity
    least_believed = _LEAST_SHARE * abs(inputs.drive_velocity)
    if not inputs.watched or least_believed <= max(abs(axis.velocity), sensor.rest_velocity):
        state.agreed_s = clock.now_s
    elif clock.now_s - state.agreed_s > _DISAGREEMENT_S and clock.phase <= Phase.RUNNING:
        raise_axis_trip(axis, Trip.DEAD_TRUTH, sensor.axis, inputs.drive_velocity)
