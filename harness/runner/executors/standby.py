"""A machine that does nothing but stop axes: for the guard, for a port that has come back, and for `twinrig stop`."""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from twinrig.graph.axis.stop_sequence import Abandoned, StopOutcome
from twinrig.graph.link.wiring import link_load
from twinrig.graph.pipeline import GraphIndex, ScenarioBinding, wire_tick
from twinrig.loop.axis import Activity
from twinrig.loop.layout import Phase
from twinrig.loop.machine import Instance
from twinrig.loop.program import Program
from twinrig.runner.actions.command import RunningAction
from twinrig.runner.executors.ports import attach
from twinrig.schema.action import Action
from twinrig.schema.rig import Rig
from twinrig.sdk.link import MAX_LOAD, OpenPort

_FRAMES_KEPT = 2**17
_STOP_ROWS = ("took_s", "dropped", "faulted", "fault_code", "peak_voltage_v", "abandoned", "sank")
_PERIODS_NS = (2_000_000, 5_000_000, 10_000_000, 20_000_000, 50_000_000)


@dataclass(frozen=True)
class AxisStop:
    outcome: StopOutcome
    took_s: float
    dropped: bool  # its power went while its load was neither parked nor braked
    faulted: bool  # the drive was healthy when the stop began, and reported a fault during it
    fault_code: int
    peak_voltage_v: float  # on the bus, if the drive was healthy when the stop began
    abandoned: Abandoned
    sank_rad: float  # the furthest that its load moved while the drive held it

    @property
    def is_safe(self) -> bool:
        return self.outcome in (StopOutcome.CONFIRMED, StopOutcome.NOT_NEEDED)


def stops_of(instance: Instance, axes: Iterable[str]) -> dict[str, AxisStop]:
    stops = {}
    for name in axes:
        outcome = StopOutcome(int(instance[f"{name}:outcome"]))
        is_open = instance[f"{name}:stop:brake_within"] and not instance[f"{name}:brake_engaged"]
        outcome = StopOutcome.NOT_HELD if is_open and outcome == StopOutcome.CONFIRMED else outcome
        took_s, dropped, faulted, code, peak_v, abandoned, sank = (instance[f"{name}:{row}"] for row in _STOP_ROWS)
        stops[name] = AxisStop(
            outcome, took_s, bool(dropped), bool(faulted), int(code), peak_v, Abandoned(int(abandoned)), sank
        )
    return stops


def engage_when_held(instance: Instance, axis: str, action: Action, folder: Path) -> tuple[bool, str]:
    """Where there is no conductor to do it, while another thread ticks the stop."""
    deadline = time.monotonic() + instance[f"{axis}:stop:rest_within"]
    while not instance[f"{axis}:wants_brake"] and instance.phase < Phase.STOPPED and time.monotonic() < deadline:
        time.sleep(instance.period_s)
    worked, output = RunningAction(action, folder).wait()
    instance[f"{axis}:brake_engaged"] = worked
    return worked, output


def gentle_period_ns(rig: Rig, axes: list[str]) -> int:
    """The shortest that leaves every link half empty."""
    for period_ns in _PERIODS_NS:
        if all(link_load(rig, link, axes, period_ns / 1e9) <= MAX_LOAD / 2 for link in rig.links_of(axes)):
            break
    return period_ns


def wire_rig(rig: Rig, axes: Iterable[str], *, logs: bool = True) -> tuple[Program, GraphIndex]:
    """Those of the axes that have a link, with no scenario."""
    linked = [name for name in axes if rig.members[name].link in rig.links_of([name])]
    program = Program(gentle_period_ns(rig, linked))
    return program, wire_tick(program, rig, linked, ScenarioBinding(), logs=logs)


def wire_stop(rig: Rig, axes: Iterable[str], *, logs: bool = True) -> tuple[Program, GraphIndex]:
    """No more than a stop needs."""
    program, parts = wire_rig(rig, axes, logs=logs)
    program.keep_phases(Phase.STOPPING | Phase.STOPPED)
    return program, parts


def build_standby(
    rig: Rig, axes: Collection[str], ports: dict[str, OpenPort], *, logs: bool = True, interpreted: bool = False
) -> tuple[Instance, GraphIndex]:
    program, parts = wire_stop(rig, axes, logs=logs)
    for name in parts.axes.keys() & set(axes):
        program.set(f"{name}:engaged", 1)
        program.set(f"{name}:requested_activity", Activity.COMMAND)
    instance = program.build(
        ring_frames=_FRAMES_KEPT, interpreted=interpreted, realtime=1, phase=Phase.STOPPING, close_request=1
    )
    attach(instance, parts, ports)
    instance.link_here()
    return instance, parts
