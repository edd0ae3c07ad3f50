"""Independent sensors: their decoding, their emulation, and their use as an axis's reference sensor."""

import math
from collections.abc import Mapping

from twinrig.config.units import dimension_of
from twinrig.graph.axis.monitor import AxisTrip, raise_axis_trip
from twinrig.graph.axis.rows import AxisRows, EmulatorRows, SensorRows
from twinrig.graph.axis.samples import Route, wire_sampling_decoder
from twinrig.graph.link.wiring import HostLink
from twinrig.loop.axis import NEVER
from twinrig.loop.block import block
from twinrig.loop.instance import Memory
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase, Trip
from twinrig.loop.program import TRIP_WIRING, Program
from twinrig.schema.rig import Rig
from twinrig.sdk.sensor import MEASURANDS, signal_inputs

SHAFT_FIELDS = ("position", "velocity", "torque")  # those that a reference sensor can measure
_SMOOTHING_S = 0.01
# A reference sensor has failed if it reports less than this share of the drive's speed for this long.
_MIN_SPEED_FRACTION, _DISAGREEMENT_S = 0.1, 0.5


class SampleTime(Record):
    sample_time: float


class SampleAge(Record):
    age: float


@block
def update_age(sensor: SampleTime, outputs: SampleAge, _p: Record, _s: Record, clock: Clock) -> None:
    outputs.age = clock.now_s - sensor.sample_time


class Due(Record):
    due: float


class SamplePeriod(Record):
    period: float


class NextSample(Record):
    next_s: float


@block
def schedule_sample(_i: Record, outputs: Due, sensor: SamplePeriod, state: NextSample, clock: Clock) -> None:
    outputs.due = clock.now_s >= state.next_s - 1e-9
    if outputs.due:
        state.next_s = max(state.next_s + sensor.period, clock.now_s)


class ReferenceInputs(Record):
    drive_position: float
    drive_velocity: float
    drive_torque: float
    drive_age: float
    sensor_position: float
    sensor_velocity: float
    sensor_torque: float
    sensor_age: float
    origin: float
    watched: float


class ReferenceOutputs(AxisTrip):
    position: float
    velocity: float
    torque: float
    age: float
    worst_velocity: float


class ReferenceParameters(Record):
    has_position: float
    has_velocity: float
    has_torque: float
    max_age: float
    axis: float
    rest_velocity: float


class ReferenceState(Record):
    position: float = math.nan
    time_s: float = math.nan
    velocity: float  # differentiated from the position
    agreed_s: float  # when the sensor and the drive last agreed


@block
def apply_reference_sensor(
    inputs: ReferenceInputs, axis: ReferenceOutputs, sensor: ReferenceParameters, state: ReferenceState, clock: Clock
) -> None:
    """Replace the drive's feedback with whatever the sensor measures. A position sensor also gives the velocity."""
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
    # The axis counts as silent if either the drive or the sensor is.
    axis.age = inputs.drive_age if inputs.drive_age > sensor.max_age else inputs.sensor_age
    # The sensor can fail too, as when its coupling breaks. That must not hide motion that the drive reports.
    axis.worst_velocity = inputs.drive_velocity if abs(inputs.drive_velocity) > abs(axis.velocity) else axis.velocity
    min_plausible_speed = _MIN_SPEED_FRACTION * abs(inputs.drive_velocity)
    if not inputs.watched or min_plausible_speed <= max(abs(axis.velocity), sensor.rest_velocity):
        state.agreed_s = clock.now_s
    elif clock.now_s - state.agreed_s > _DISAGREEMENT_S and clock.phase <= Phase.RUNNING:
        raise_axis_trip(axis, Trip.REFERENCE_STALLED, sensor.axis, inputs.drive_velocity)


def modelled_signals(rig: Rig, name: str) -> list[str]:
    """Return the signals that a sensor measures when it is emulated. A twin has no supply and no temperature."""
    sensor, supplied = rig.sensors[name], _supplied_signals(rig, name)
    units, reads = sensor.signal_units, tuple(MEASURANDS) if name in rig.instruments else sensor.blocks().emulate.reads
    axis = rig.axes[rig.shaft_of(name)]
    available = MEASURANDS if axis.link else SHAFT_FIELDS

    def is_modelled(field: str, own_input: str) -> bool:
        if field in supplied:
            return own_input in reads
        is_measured = field in available and (own_input in reads or field in reads)
        return is_measured and dimension_of(units[field]) == dimension_of(axis.unit(MEASURANDS[field]))

    return [field for field, own in zip(units, signal_inputs(len(units)), strict=True) if is_modelled(field, own)]


def _supplied_signals(rig: Rig, name: str) -> dict[str, str]:
    """Return the plant's signal that each of the sensor's stands for."""
    return {supplier.field: signal for signal, supplier in rig.suppliers.items() if supplier.sensor == name}


def measured_signals(program: Program, rig: Rig, name: str, measurands: Mapping[str, str]) -> dict[str, str]:
    """Return the row that each modelled signal of an emulated sensor measures."""
    supplied = {field: program.default(row, math.nan) for field, row in _supplied_signals(rig, name).items()}
    return {field: supplied.get(field) or measurands[field] for field in modelled_signals(rig, name)}


def wire_sensor(program: Program, rig: Rig, name: str, link: HostLink) -> Memory | None:
    """Add the steps that decode a sensor's frames into its signals. Return its list of replaced values, if any."""
    sensor, rows = rig.sensors[name], SensorRows(name)
    blocks, constants = sensor.blocks(), sensor.constants()
    writes = {field: program.signal(rows.signals.row(field), unit, math.nan) for field, unit in blocks.signals.items()}
    # An emulated sensor sends filler for the signals that nothing models. They stay NaN.
    unmodelled = [field for field in blocks.signals if rig.emulates(name) and field not in modelled_signals(rig, name)]
    writes |= rows.wiring(unmodelled) | {"sample_time": program.set(rows.sample_time, NEVER)}
    tables = [program.values(table) for table in blocks.tables]
    replaced = None
    if link.port:
        routes = [Route(field, rows.signals.row(field)) for field in blocks.signals]
        if rig.is_real_robot:
            routes += [Route(field, signal) for field, signal in _supplied_signals(rig, name).items()]
        axis_rows = dict.fromkeys(("origin", "watched", "must_coast"), program.set(rows.row("zero"), 0.0))
        if axis_name := next((axis for axis, config in rig.axes.items() if config.truth == name), None):
            axis, fields = AxisRows(axis_name), [field for field in SHAFT_FIELDS if field in blocks.signals]
            routes += [Route(field, axis.feedback.row(field), 1.0, field == "position", axis_name) for field in fields]
            axis_rows = {"origin": axis.reference_origin, "watched": axis.watched, "must_coast": axis.must_coast}
        replaced = wire_sampling_decoder(
            program,
            rig,
            rows,
            link,
            blocks.decode,
            reads="",
            writes=writes,
            parameters=constants,
            tables=tables,
            routes=routes,
            axis_rows={field: program.default(row, 0.0) for field, row in axis_rows.items()},
        )
    else:
        memories = [link.arrived, *tables][: len(blocks.decode.memories)]
        program.add(rows.label("decode"), blocks.decode, "", writes, constants, memories)
    program.add(rows.label("ageing"), update_age, writes, {"age": program.signal(rows.age, "s", math.inf)})
    return replaced


def wire_emulated_sensor(
    program: Program,
    rig: Rig,
    name: str,
    measurands: Mapping[str, str],
    frames: Memory,
    altered: Mapping[str, str] | None = None,
) -> None:
    """Add the steps that send an emulated sensor's frames.

    `measurands` maps `MEASURANDS` to the rows that it measures. `altered` has other rows for some of its signals.
    """
    sensor, rows = rig.sensors[name], EmulatorRows(name)
    blocks, filler = sensor.blocks(), program.set(rows.row("filler"), 0.0)
    values = {**measured_signals(program, rig, name, measurands), **(altered or {})}
    inputs = zip(signal_inputs(len(blocks.signals)), blocks.signals, strict=True)
    actual = {**measurands, **{own: values.get(field, filler) for own, field in inputs}}
    program.add(rows.label("pace"), schedule_sample, "", rows.prefix, {"period": sensor.period})
    memories = [frames, *map(program.values, blocks.tables)][: len(blocks.emulate.memories)]
    program.add(
        rows.label("send"), blocks.emulate, actual, rows.prefix, sensor.constants(), memories, gate=rows.row("due")
    )


def wire_reference_sensor(program: Program, rig: Rig, name: str, sensor: str, max_age_s: float) -> None:
    """Add the step that replaces the feedback of the axis `name` with a sensor's measurements."""
    axis, sensor_rows, measured = AxisRows(name), SensorRows(sensor), rig.sensors[sensor].signal_units
    reads = axis.drive_feedback.wiring_as("drive_", (*SHAFT_FIELDS, "age"))
    for field in SHAFT_FIELDS:
        reads[f"sensor_{field}"] = (sensor_rows.signals if field in measured else axis.drive_feedback).row(field)
    reads |= {"sensor_age": sensor_rows.age, "origin": program.set(axis.reference_origin, 0.0), "watched": axis.watched}
    writes = axis.feedback.wiring((*SHAFT_FIELDS, "age")) | TRIP_WIRING
    writes |= {"worst_velocity": axis.worst_velocity, "must_coast": axis.must_coast}
    parameters = {f"has_{field}": float(field in measured) for field in SHAFT_FIELDS} | {"max_age": max_age_s}
    parameters |= {"axis": list(rig.axes).index(name), "rest_velocity": rig.axes[name].stop.rest_velocity}
    program.add(axis.label("truth"), apply_reference_sensor, reads, writes, parameters)
