"""The standby: an instance that only stops axes. It runs if the engine dies or a port returns, and in `stop`."""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from twinrig.graph.axis.rows import AxisRows
from twinrig.graph.axis.stop_sequence import BrakingAbort, StopOutcome
from twinrig.graph.link.wiring import link_load
from twinrig.graph.pipeline import GraphIndex, ScenarioBinding, wire_tick
from twinrig.loop.axis import Activity
from twinrig.loop.instance import Instance
from twinrig.loop.layout import Phase
from twinrig.loop.program import Program
from twinrig.runner.actions.command import ActionOutcome, RunningAction
from twinrig.runner.executors.ports import attach
from twinrig.schema.action import Action
from twinrig.schema.rig import Rig
from twinrig.sdk.link import MAX_LOAD, OpenPort

_FRAMES_KEPT = 2**17
_PERIODS_NS = (2_000_000, 5_000_000, 10_000_000, 20_000_000, 50_000_000)


@dataclass(frozen=True)
class AxisStop:
    """The result of stopping one axis."""

    outcome: StopOutcome
    took_s: float
    dropped: bool  # it lost power while its load was neither parked nor braked
    faulted: bool  # the drive was healthy when the stop began, and reported a fault during it
    fault_code: int
    peak_voltage_v: float  # on the bus, if the drive was healthy when the stop began
    abandoned: BrakingAbort
    sank_rad: float  # the furthest that its load moved while the drive held it

    @property
    def is_safe(self) -> bool:
        return self.outcome in (StopOutcome.CONFIRMED, StopOutcome.NOT_NEEDED)


def stops_of(instance: Instance, axes: Iterable[str]) -> dict[str, AxisStop]:
    return {name: _stop_of(instance, AxisRows(name)) for name in axes}


def _stop_of(instance: Instance, rows: AxisRows) -> AxisStop:
    stop = rows.stop
    outcome = StopOutcome(int(instance[stop.outcome]))
    is_brake_open = instance[stop.brake_within_s] and not instance[rows.brake_engaged]
    return AxisStop(
        outcome=StopOutcome.NOT_HELD if is_brake_open and outcome == StopOutcome.CONFIRMED else outcome,
        took_s=instance[stop.took_s],
        dropped=bool(instance[stop.dropped]),
        faulted=bool(instance[stop.faulted]),
        fault_code=int(instance[stop.fault_code]),
        peak_voltage_v=instance[stop.peak_voltage_v],
        abandoned=BrakingAbort(int(instance[stop.abandoned])),
        sank_rad=instance[stop.sank_rad],
    )


def engage_when_held(instance: Instance, axis: str, action: Action, folder: Path) -> ActionOutcome:
    """Engage a brake without a sequencer, while another thread runs the stop."""
    rows = AxisRows(axis)
    deadline_s = time.monotonic() + instance[rows.stop.rest_within_s]
    while not instance[rows.stop.wants_brake] and instance.phase < Phase.STOPPED and time.monotonic() < deadline_s:
        time.sleep(instance.period_s)
    outcome = RunningAction(action, folder).wait()
    instance[rows.brake_engaged] = outcome.succeeded
    return outcome


def _low_load_period_ns(rig: Rig, axes: list[str]) -> int:
    """Return the shortest period that uses at most half of each link's allowed load."""
    for period_ns in _PERIODS_NS:
        if all(link_load(rig, link, axes, period_ns / 1e9) <= MAX_LOAD / 2 for link in rig.links_of(axes)):
            break
    return period_ns


def wire_rig(rig: Rig, axes: Iterable[str], *, logs: bool = True) -> tuple[Program, GraphIndex]:
    """Wire those of the axes that have a link, without a scenario."""
    linked = [name for name in axes if rig.members[name].link in rig.links_of([name])]
    program = Program(_low_load_period_ns(rig, linked))
    return program, wire_tick(program, rig, linked, ScenarioBinding(), logs=logs)


def wire_stop(rig: Rig, axes: Iterable[str], *, logs: bool = True) -> tuple[Program, GraphIndex]:
    """Wire only the steps that a stop needs."""
    program, parts = wire_rig(rig, axes, logs=logs)
    program.keep_phases(Phase.STOPPING | Phase.STOPPED)
    return program, parts


def build_standby(
    rig: Rig, axes: Collection[str], ports: dict[str, OpenPort], *, logs: bool = True, interpreted: bool = False
) -> tuple[Instance, GraphIndex]:
    program, parts = wire_stop(rig, axes, logs=logs)
    for name in parts.axes.keys() & set(axes):
        program.set(parts.rows[name].engaged, 1)
        program.set(parts.rows[name].requested_activity, Activity.COMMAND)
    instance = program.build(
        ring_frames=_FRAMES_KEPT, interpreted=interpreted, realtime=1, phase=Phase.STOPPING, close_request=1
    )
    attach(instance, parts, ports)
    instance.link_here()
    return instance, parts
