"""Wires a decoder on a real or emulated port, where several samples of one signal can arrive in one tick."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from twinrig.bench.assembly.links import HostLink
from twinrig.bench.blocks import samples
from twinrig.files.rig import Rig
from twinrig.loop.axis import TABLE_COUNT
from twinrig.loop.block import Block
from twinrig.loop.layout import Phase, Trip
from twinrig.loop.machine import Memory
from twinrig.loop.program import TRIP_WIRING, Program, Wiring


@dataclass(frozen=True)
class Route:
    """How one output of a decoder becomes a recorded signal."""

    output: str
    signal: str
    scale: float = 1.0
    has_origin: bool = False
    limited_axis: str | None = None  # the axis whose limit on this output applies


def _limit_of(rig: Rig, route: Route) -> tuple[float, float, Trip, int]:
    if not route.limited_axis or rig.axes[route.limited_axis].role == "observed":
        return -math.inf, math.inf, Trip.NONE, 0
    limits = rig.axes[route.limited_axis].limits
    torque = rig.axes[route.limited_axis].trip_torque
    low, high, trip = {
        "position": (*limits.position, Trip.POSITION),
        "velocity": (-limits.velocity, limits.velocity, Trip.VELOCITY),
        "torque": (-torque, torque, Trip.TORQUE),
        "temperature": (-math.inf, limits.temperature, Trip.TEMPERATURE),
        "bus_voltage": (*limits.bus_voltage, Trip.BUS_VOLTAGE),
    }.get(route.output, (-math.inf, math.inf, Trip.NONE))
    return low, high, trip, list(rig.axes).index(route.limited_axis)


def padded_tables(program: Program, tables: Sequence[Memory]) -> list[Memory]:
    """Return the tables, filled up to the number that a wrapped decoder takes."""
    return [*tables, *[program.values([])] * TABLE_COUNT][:TABLE_COUNT]


def wire_sampling_decoder(
    program: Program,
    rig: Rig,
    member: str,
    link: HostLink,
    decoder: Block,
    wiring: tuple[Wiring, Wiring, Mapping[str, float], Sequence[Memory]],
    routes: Sequence[Route],
    axis_rows: Mapping[str, str],
) -> None:
    """`wiring` is the decoder's reads, writes, parameters and tables. `axis_rows` names rows of the limited axis."""
    reads, writes, parameters, tables = wiring
    outputs = [decoder.writes.index(route.output) for route in routes]
    watched = tuple(dict.fromkeys(outputs))
    replaced = program.values([0.0] * (1 + samples.REPLACED_WIDTH * link.capacity * len(watched)), per_lane=True)
    memories = [link.arrived, replaced, *padded_tables(program, tables)]
    program.add(f"{member}:decode", samples.frame_by_frame(decoder, watched), reads, writes, parameters, memories)
    rows = [
        (output, number, route.scale, route.has_origin, *_limit_of(rig, route))
        for number, (output, route) in enumerate(zip(outputs, routes, strict=True), len(program.sampled_signals))
    ]
    program.sampled_signals += [route.signal for route in routes]
    program.add(
        f"{member}:replaced",
        samples.check_and_log_replaced,
        {field: axis_rows[field] for field in samples.check_and_log_replaced.reads},
        TRIP_WIRING | {"must_coast": axis_rows["must_coast"]},
        memories=[replaced, program.values(rows), program.sample_log],
        phases=Phase.SETUP | Phase.RUNNING,
    )
