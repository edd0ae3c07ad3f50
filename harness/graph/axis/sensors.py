"""Wires independent sensors: their decoding, their emulation, and their standing in as an axis's truth."""

import math

from twinrig.graph.axis import reference_sensor
from twinrig.graph.axis.reference_sensor import TRUE_FIELDS
from twinrig.graph.axis.samples import Route, wire_sampling_decoder
from twinrig.graph.link.wiring import HostLink
from twinrig.loop.axis import NEVER
from twinrig.loop.instance import Memory
from twinrig.loop.program import TRIP_WIRING, Program, prefixed
from twinrig.schema.rig import Rig


def wire_sensor(program: Program, rig: Rig, name: str, link: HostLink) -> None:
    sensor = rig.sensors[name]
    blocks = sensor.blocks()
    writes = {field: program.signal(f"{name}.{field}", unit, math.nan) for field, unit in blocks.signals.items()}
    # An emulated sensor measures only its shaft. Its other signals stay NaN, whatever filler it sends.
    unmodelled = [field for field in blocks.signals if field not in TRUE_FIELDS and rig.emulates(name)]
    writes |= prefixed(f"{name}:", unmodelled) | {"sample_time": program.set(f"{name}:sample_time", NEVER)}
    tables = [program.values(table) for table in blocks.tables]
    if link.port:
        routes = [Route(field, f"{name}.{field}") for field in blocks.signals]
        rows = dict.fromkeys(("origin", "watched", "must_coast"), program.set(f"{name}:zero", 0.0))
        for axis in [axis for axis, keys in rig.axes.items() if keys.truth == name][:1]:
            fields = [field for field in TRUE_FIELDS if field in blocks.signals]
            routes += [Route(field, f"{axis}.{field}", 1.0, field == "position", axis) for field in fields]
            rows = {"origin": f"{axis}:truth_origin", "watched": f"{axis}:watched", "must_coast": f"{axis}:must_coast"}
        rows = {field: program.default(row, 0.0) for field, row in rows.items()}
        wiring = ("", writes, sensor.constants(), tables)
        wire_sampling_decoder(program, rig, name, link, blocks.decode, wiring, routes, rows)
    else:
        memories = [link.arrived, *tables][: len(blocks.decode.memories)]
        program.add(f"{name}:decode", blocks.decode, "", writes, sensor.constants(), memories)
    program.add(
        f"{name}:ageing", reference_sensor.age_sample, writes, {"age": program.signal(f"{name}.age", "s", math.inf)}
    )


def wire_emulated_sensor(program: Program, rig: Rig, name: str, shaft: dict[str, str], frames: Memory) -> None:
    """`shaft` has the rows of the true position, velocity and torque."""
    sensor, own = rig.sensors[name], f"{name}:emulator."
    blocks = sensor.blocks()
    program.add(f"{own}pace", reference_sensor.pace_sensor, "", own, {"period": sensor.period})
    memories = [frames, *map(program.values, blocks.tables)][: len(blocks.emulate.memories)]
    program.add(f"{own}send", blocks.emulate, shaft, own, sensor.constants(), memories, gate=f"{own}due")


def wire_truth(program: Program, rig: Rig, axis: str, sensor: str, max_age_s: float) -> None:
    measured = rig.sensors[sensor].blocks().signals
    reads = {f"drive_{field}": f"{axis}.drive.{field}" for field in (*TRUE_FIELDS, "age")}
    reads |= {f"sensor_{f}": f"{sensor}.{f}" if f in measured else reads[f"drive_{f}"] for f in TRUE_FIELDS}
    reads |= {"sensor_age": f"{sensor}.age", "origin": program.set(f"{axis}:truth_origin", 0.0)}
    has = {f"has_{field}": float(field in measured) for field in TRUE_FIELDS}
    writes = (
        prefixed(f"{axis}.", reference_sensor.adopt_truth.writes) | TRIP_WIRING | {"must_coast": f"{axis}:must_coast"}
    )
    reads["watched"] = f"{axis}:watched"
    has |= {"axis": list(rig.axes).index(axis), "rest_velocity": rig.axes[axis].stop.rest_velocity}
    program.add(f"{axis}:truth", reference_sensor.adopt_truth, reads, writes, has | {"max_age": max_age_s})
