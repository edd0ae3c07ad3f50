"""The sensors of a served robot, whose frames go to the external controller."""

import math

from twinrig.graph.axis.rows import EmulatorRows, SensorRows
from twinrig.graph.axis.sensors import measured_signals, modelled_signals, wire_emulated_sensor
from twinrig.graph.control.seen import copy_value
from twinrig.graph.emulation.wiring import measured_rows
from twinrig.graph.faults.wiring import FaultWiring
from twinrig.loop.axis import NEVER, seen_signal
from twinrig.loop.instance import Memory
from twinrig.loop.program import Program
from twinrig.schema.rig import Rig


def wire_sending(program: Program, rig: Rig, name: str, faults: FaultWiring, frames: Memory) -> None:
    """Add the steps that send the sensor's frames. Sensor faults alter its values before they are encoded."""
    measurands, rows = measured_rows(program, rig, name), EmulatorRows(name)
    stands_for = {supplier.signal: signal for signal, supplier in rig.suppliers.items()}
    altered = {}
    for field, actual in measured_signals(program, rig, name, measurands).items():
        signal = SensorRows(name).signals.row(field)
        if aliases := [one for one in (stands_for.get(signal), signal) if one in faults.altered_signals]:
            altered[field] = rows.row(f"altered.{field}")
            program.add(rows.label(f"copy.{field}"), copy_value, {"value": actual}, {"value": altered[field]})
            for alias in aliases:
                faults.inject_on_signal(alias, altered[field])
    wire_emulated_sensor(program, rig, name, measurands, frames, altered)


def wire_seen(program: Program, rig: Rig, name: str, frames: Memory) -> None:
    """Decode the frames that have passed the faults into `SENSOR.seen.*`, which is what the controller receives."""
    sensor, rows, modelled = rig.sensors[name], SensorRows(name), modelled_signals(rig, name)
    blocks, writes = sensor.blocks(), {"sample_time": program.set(rows.row("seen.sample_time"), NEVER)}
    for field, unit in blocks.signals.items():
        signal = program.signal(seen_signal(rows.signals.row(field)), unit, math.nan)
        writes[field] = signal if field in modelled else rows.row(f"seen.{field}")
    memories = [frames, *map(program.values, blocks.tables)][: len(blocks.decode.memories)]
    program.add(rows.label("decode_seen"), blocks.decode, "", writes, sensor.constants(), memories)
