"""Wires a decoder on a real or emulated port, where several samples of one signal can arrive in one tick.

Keeps the samples that a newer one replaces within a tick, so that limits and checks see every sample.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from twinrig.graph.axis.monitor import TRIP, raise_axis_trip
from twinrig.graph.link.wiring import HostLink
from twinrig.loop.axis import TABLE_COUNT
from twinrig.loop.block import VALUES_BYTES, Block, block, values_of
from twinrig.loop.instance import Memory
from twinrig.loop.io.frames import Frame, Queue, copy_frame, frame_at, whole_periods_waited_ns
from twinrig.loop.jit.primitives import Struct, address_of, floats_at, integers_at, record_at, stack_record
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase, RingHeader, Sample, Trip, Values
from twinrig.loop.program import TRIP_WIRING, Program, Wiring
from twinrig.loop.rings import claim, publish
from twinrig.schema.rig import Rig

# One row for each signal that a decoder's output becomes. `trip` is what leaving `low` to `high` raises, if anything.
ROUTE = np.dtype([(name, "f8") for name in ("output", "signal", "scale", "has_origin", "low", "high", "trip", "axis")])
# The list of replaced values starts with their count. Each then has its frame's index, its output's index and itself.
REPLACED_WIDTH = 3
_ROUTE_BYTES, _ROUTE_WIDTH = ROUTE.itemsize, ROUTE.itemsize // 8
_QUEUE_OF_ONE = np.dtype([("header", Queue), ("frames", Frame, 2)])


@cache
def frame_by_frame(decoder: Block, outputs_watched: tuple[int, ...]) -> Block:
    """Wrap a decoder so that it gets one frame at a time, at its time of arrival, and list the values it replaces."""
    decode, table_count = decoder.function, len(decoder.memories) - 1
    copies = np.dtype([("before", "i8", len(decoder.writes)), ("is_new", "i8", len(decoder.writes))])

    @block(
        reads=decoder.reads,
        writes=decoder.writes,
        parameters=decoder.parameters,
        state=decoder.state,
        memories=[Queue, Values, *[Values] * TABLE_COUNT],
    )
    def decode_each(
        inputs: Struct,
        outputs: Struct,
        own: Struct,
        state: Struct,
        clock: Clock,
        frames: Queue,
        replaced: Struct,
        first: Struct,
        second: Struct,
        third: Struct,
    ) -> None:
        single, kept = record_at(address_of(stack_record(_QUEUE_OF_ONE)), Queue), stack_record(copies)
        bits, listed, count = integers_at(address_of(outputs)), values_of(replaced), 0
        single.capacity, single.count = 1, min(frames.count, 1)
        for output in outputs_watched:
            kept.before[output] = bits[output]
        for index in range(max(frames.count, 1)):  # a tick without frames still advances the decoder's time-outs
            frame, shown = frame_at(frames, index), frame_at(single, 0)
            copy_frame(shown, frame)
            waited_ns = whole_periods_waited_ns(frame, clock) if frames.count and frame.waited_us else 0
            clock.now_s = (clock.now_ns - waited_ns) / 1e9
            decode(inputs, outputs, own, state, clock, single, *(first, second, third)[:table_count])
            frame.axis, frame.role = shown.axis, shown.role
            replaces = False
            for output in outputs_watched:
                replaces |= kept.is_new[output] != 0 and bits[output] != kept.before[output]
            for output in outputs_watched:
                if replaces and kept.is_new[output]:
                    at, count = 1 + REPLACED_WIDTH * count, count + 1
                    listed[at], listed[at + 1], listed[at + 2] = index, output, floats_at(address_of(kept))[output]
                    kept.is_new[output] = 0
                kept.is_new[output] |= bits[output] != kept.before[output]
                kept.before[output] = bits[output]
        listed[0] = count

    return decode_each


@block(reads=["origin", "watched"], writes=[*TRIP, "must_coast"], memories=[Values, Values, RingHeader])
def check_and_log_replaced(
    axis: Struct, run: Struct, _p: Record, _s: Record, clock: Clock, replaced: Struct, routes: Struct, log: RingHeader
) -> None:
    """Compare each replaced value with the rig's limits, and log it for the checks."""
    listed, frame_index, sample = values_of(replaced), -1.0, 0
    for at in range(1, 1 + REPLACED_WIDTH * int(listed[0]), REPLACED_WIDTH):
        if listed[at] != frame_index:
            frame_index, sample = listed[at], log.written
        for number in range(routes.count // _ROUTE_WIDTH):
            route = record_at(address_of(routes) + VALUES_BYTES + number * _ROUTE_BYTES, ROUTE)
            if route.output != listed[at + 1]:
                continue
            value = listed[at + 2] * route.scale - route.has_origin * axis.origin
            if route.trip and axis.watched and not route.low <= value <= route.high:
                raise_axis_trip(run, Trip.NAN_READBACK if math.isnan(value) else int(route.trip), route.axis, value)
            address = claim(log) if clock.phase == Phase.RUNNING else 0
            if address:
                entry = record_at(address, Sample)
                entry.time, entry.sample, entry.signal, entry.value = clock.time_s, sample, route.signal, value
                publish(log)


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
    replaced = program.values([0.0] * (1 + REPLACED_WIDTH * link.capacity * len(watched)), per_lane=True)
    memories = [link.arrived, replaced, *padded_tables(program, tables)]
    program.add(f"{member}:decode", frame_by_frame(decoder, watched), reads, writes, parameters, memories)
    rows = [
        (output, number, route.scale, route.has_origin, *_limit_of(rig, route))
        for number, (output, route) in enumerate(zip(outputs, routes, strict=True), len(program.sampled_signals))
    ]
    program.sampled_signals += [route.signal for route in routes]
    program.add(
        f"{member}:replaced",
        check_and_log_replaced,
        {field: axis_rows[field] for field in check_and_log_replaced.reads},
        TRIP_WIRING | {"must_coast": axis_rows["must_coast"]},
        memories=[replaced, program.values(rows), program.sample_log],
        phases=Phase.SETUP | Phase.RUNNING,
    )
