"""All that a run holds while it lasts: locks, ports, the machine and whatever ticks it."""

import math
import os
import pickle
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from twinrig.graph.axis.stop_sequence import StopOutcome
from twinrig.graph.build import RunGraph
from twinrig.graph.pipeline import GraphIndex
from twinrig.loop.instance import Instance
from twinrig.loop.io.frames import FRAME_BYTES
from twinrig.loop.layout import Phase, Sample, Trip
from twinrig.loop.natives import NativeError
from twinrig.loop.procedure import Procedure
from twinrig.loop.tick import FOREVER
from twinrig.record.writer import RunWriter
from twinrig.runner.actions.command import RunningAction
from twinrig.runner.actions.pre_arm import run_pre_arm_action
from twinrig.runner.executors import standby, supervisor
from twinrig.runner.executors.ports import Ports, examine_adapter, facing_links
from twinrig.runner.executors.standby import AxisStop, stops_of
from twinrig.runner.executors.virtual import LocalTick
from twinrig.runner.labgrid.lease import Lease, LeaseWatch
from twinrig.runner.options import Options
from twinrig.runner.probe_session import ProbeSession
from twinrig.runner.procedure_scheduler import ProcedureScheduler, Task
from twinrig.runner.rig_lock import RigLock, UnconfirmedStops
from twinrig.runner.shutdown import Closing
from twinrig.util.errors import Blocked
from twinrig.util.reason_codes import ReasonCode

VIRTUAL_STRIDE_TICKS = 2048  # short enough for Ctrl-C and pytest-timeout
_RING_S = 30.0  # how long a test may hold the GIL before rows are lost
_MAX_RING_BYTES = 2**27
_FLUSH_S = 0.05
_BUSY_POLL_S, _IDLE_POLL_S = 0.001, 0.005
_REOPEN_S, _REOPEN_RETRY_S = 3.0, 0.05


class Stage:
    def __init__(
        self, graph: RunGraph, options: Options, writer: RunWriter, cleanup: ExitStack, place: Lease | None
    ) -> None:
        """Raises Blocked. Whatever was opened is in `cleanup`."""
        self._graph, self._writer, self._place = graph, writer, place
        rig, parts = graph.rig, graph.parts
        links = rig.links_of(parts.members)
        self._claim = RigLock(rig, links | facing_links(rig, parts)) if rig.realtime else None
        if self._claim:
            cleanup.callback(self._claim.release)
            self._claim.acquire(graph.scenario.name, options.wait_s)
        self.marks = UnconfirmedStops(rig, links)
        if reason := self.marks.reason():
            raise Blocked(
                f"the rig is dirty: {reason}. Make sure that it is safe, then run `twinrig stop {rig.document.path}`.",
                ReasonCode.RIG_LOCKED_OUT,
            )
        self._refuse_if_place_lost()
        run_pre_arm_action(rig, options, writer)
        self._refuse_if_place_lost()  # a flash is not cut short for it
        for name in links:
            for finding in (one for one in examine_adapter(rig, name, parts.axes) if one.level == "problem"):
                raise Blocked(f"{name}: {finding.found}. {finding.fix}")
        self.instance = _build(graph)
        self.scheduler = ProcedureScheduler(self.instance, parts)
        self.connections = Ports(rig, parts, self.instance, cleanup)
        self.runs_real_actions = options.arm and not rig.is_substituted
        self.running_actions: list[RunningAction] = []
        self._began_ns = options.began_ns
        self._local = LocalTick(self.instance, may_hang=graph.program.has_outside_code)
        resort = rig.keys.last_resort if self.runs_real_actions else None
        last_resort = (resort, rig.keys.actions[resort]) if resort else None
        folder = rig.document.path.resolve().parent
        brakes = {
            name: brake for name in parts.powered if self.runs_real_actions and (brake := parts.axes[name].stop.brake)
        }
        engaging = {name: (brake.engage, rig.keys.actions[brake.engage]) for name, brake in brakes.items()}
        self._closing = Closing(self.instance.compiled, parts, writer.path, self.marks, last_resort, engaging, folder)
        self._supervision: supervisor.Supervisor | None = None
        self._place_watch: LeaseWatch | None = None
        self._cleanup = cleanup
        self._flushed_s = 0.0
        self._emulator_timing: dict[str, float] = {}

    def launch(self) -> None:
        if not self._claim:
            try:
                self.instance.link_here()
            except NativeError as error:
                raise Blocked(f"a model could not be loaded: {error}") from error
            return
        rig, ports, emulation = self._graph.rig, self.connections.ports, self.connections.emulation
        spare, self._spare_parts = standby.build_standby(rig, self._graph.parts.powered, ports)
        # The engine holds the locks too, so that the rig stays taken until both processes are gone.
        locks, stop_flags = self._claim.locks, self._claim.stop_flags
        if self._place:
            locks, stop_flags = [*locks, self._place.files.users], [*stop_flags, self._place.files.lost]
            self._place_watch = LeaseWatch(self._place, self.instance, self._writer)
            self._cleanup.callback(self._place_watch.end)
        inherited = [*(port.descriptor for port in ports.values()), *locks, *stop_flags]
        inherited += [emulation.worker.lifeline] if emulation else []
        self._supervision = supervisor.Supervisor(self.instance, spare, inherited, rig.keys.timing.max_gap)
        self._cleanup.callback(self._supervision.end)
        self.connections.start_emulators()
        granted = self._supervision.launch(stop_flags, pickle.dumps(self._closing))
        processes = {"supervisor": os.getpid(), "engine": self._supervision.engine.pid}
        self._writer.event(
            "launched", **granted, processes=processes | ({"emulator": emulation.worker.pid} if emulation else {})
        )

    @property
    def has_ended(self) -> bool:
        if self._supervision:
            return self._supervision.has_ended
        return self.instance.phase == Phase.CLOSED or bool(self._local.hung_in)

    def stop_row(self, row: str) -> float:
        """Of whichever machine is carrying out the stop."""
        return max(instance[row] for instance in self._stopping_machines if row in instance.compiled.rows)

    def set_stop_row(self, row: str, value: float) -> None:
        for instance in (instance for instance in self._stopping_machines if row in instance.compiled.rows):
            instance[row] = value

    @property
    def _stopping_machines(self) -> list[Instance]:
        return [self.instance, *([self._supervision.standby] if self._supervision else [])]

    def heed_earlier_stop(self) -> None:
        if self._claim and self._claim.was_stopped_since(self._began_ns):
            self.instance.request_stop(Trip.OPERATOR)
            while not self.has_reached(Phase.STOPPING):
                self.step()

    def has_reached(self, phase: Phase) -> bool:
        return self.instance.phase >= phase or self.has_ended or bool(self._supervision and self._supervision.took_over)

    def step(self, most_ticks: int = 1) -> None:
        """Let some time pass, serve the procedures, and write down what has been recorded."""
        if self._supervision:
            self.instance.header.sequencer_beat += 1
            time.sleep(_BUSY_POLL_S if self.scheduler.is_busy else _IDLE_POLL_S)
            self._note_emulator_timing()
        else:
            self._local.run(1 if self.scheduler.is_busy else max(1, min(most_ticks, VIRTUAL_STRIDE_TICKS)))
        self.scheduler.poll()
        if self._supervision:
            is_due = time.monotonic() - self._flushed_s >= _FLUSH_S
        else:
            is_due = self.instance.now_s - self._flushed_s >= VIRTUAL_STRIDE_TICKS * self.instance.period_s
        if is_due:
            self._flush()

    def carry_out_after_stop(self, procedures: Mapping[str, Procedure[Any]]) -> dict[str, Task]:
        """In the tick, or in this thread if the tick has gone."""
        if procedures and self._supervision and self.has_reached(Phase.CLOSED):
            inspection = ProbeSession(self._graph.rig, procedures)
            inspection.attach(self.connections.ports)
            return inspection.carry_out(procedures)
        tasks = {axis: self.scheduler.add(procedure, axis) for axis, procedure in procedures.items()}
        while self.scheduler.is_busy and not self.has_reached(Phase.CLOSED):
            self.step()
        self.scheduler.cancel_all("the tick ended first")
        return tasks

    def close(self) -> None:
        """Once the tick has ended: see to a stop that it could not confirm, and close the record."""
        self.scheduler.poll()
        self._flush()
        stops = stops_of(self.instance, self._graph.parts.powered)
        if self._supervision and self._supervision.took_over:
            self._writer.event("aborted", code=ReasonCode.PROCESS_LOST, reason=self._supervision.describe_takeover())
            stops = self._adopt(self._supervision.standby, self._spare_parts)
        if self._supervision and (
            lost := [name for name, stop in stops.items() if stop.outcome == StopOutcome.PORT_LOST]
        ):
            stops |= self._stop_when_back(lost)
        if self._local.hung_in:
            self._writer.event(
                "aborted", code=ReasonCode.POLICY_RAISED, reason=f"the block `{self._local.hung_in}` never returned"
            )
            stops = {}  # in virtual time no motor outlasts the tick
        # No action may outlive the lock, and none may undo the last resort.
        for action in self.running_actions:
            if not all(stop.is_safe for stop in stops.values()):
                action.cancel()
            action.wait()
        lost_place = bool(self._place_watch and self._place_watch.end())
        self._closing.close(self.instance, self._writer, stops, lost_place, emulator_timing=self._emulator_timing)

    def _refuse_if_place_lost(self) -> None:
        if self._place:
            self._place.refuse_if_lost()

    def _flush(self) -> None:
        # Released only once written, so that the engine can write the rest if this process dies.
        instance = self.instance
        rows = instance.rows.unread()
        frames = instance.frames.unread()[: self.scheduler.frames_seen - instance.frames.header.read]
        samples = instance.samples.unread()
        self._writer.append(rows, frames)
        self._writer.append_samples(samples)
        instance.samples.release(len(samples))
        instance.rows.release(len(rows))
        instance.frames.release(len(frames))
        self._flushed_s = time.monotonic() if self._supervision else instance.now_s
        if self._writer.failure:
            instance.request_stop()

    def _note_emulator_timing(self) -> None:
        """Only its lateness during the run counts."""
        if self.connections.emulation and self.instance.phase <= Phase.RUNNING:
            header = self.connections.emulation.instance.header
            if self.instance.phase == Phase.SETUP:
                header.periods_lost = header.longest_gap_ns = 0
            self._emulator_timing = {
                "missed": header.periods_lost,
                "gap_s": header.longest_gap_ns / 1e9,
            }

    def _adopt(self, spare: Instance, spare_parts: GraphIndex) -> dict[str, AxisStop]:
        """Add a standby machine's frames to the record, on this run's clock."""
        frames = spare.frames.take()
        for name in ("time_ns", "due_ns"):
            frames[name] += int(spare.header.origin_ns - self.instance.header.origin_ns)
        numbers = [self._graph.parts.links[name].number for name in spare_parts.links]
        frames["link"] = [numbers[link] for link in frames["link"]]
        self._writer.append(spare.rows.take()[:0], frames)
        return stops_of(spare, spare_parts.axes)

    def _stop_when_back(self, axes: list[str]) -> dict[str, AxisStop]:
        rig, deadline = self._graph.rig, time.monotonic() + _REOPEN_S
        missing = set(rig.links_of(axes))
        while missing and time.monotonic() < deadline:
            time.sleep(_REOPEN_RETRY_S)
            for name in list(missing):
                try:
                    self.connections.open(name)
                    missing.remove(name)
                except Blocked:
                    continue
        spare, spare_parts = standby.build_standby(rig, axes, self.connections.ports)
        for row in (f"{axis}:{field}" for axis in axes for field in ("brake_engaged", "keeps_limits")):
            spare[row] = self.stop_row(row)
        spare.run(FOREVER)
        return self._adopt(spare, spare_parts)


def _build(graph: RunGraph) -> Instance:
    rig, scenario, program = graph.rig, graph.scenario, graph.program
    ring_ticks = 2 * VIRTUAL_STRIDE_TICKS + 2
    settings: dict[str, Any] = {}
    if rig.realtime:
        stop_s = max((2 * axis.stop.rest_within for axis in graph.parts.axes.values()), default=1.0)
        ring_ticks = math.ceil(min(_RING_S, scenario.keys.duration + stop_s) / graph.period_s)
        settings = supervisor.engine_settings(rig.keys.timing.max_gap, scenario.period_ns)
    frames_per_tick = sum(link.frames_per_s for link in graph.parts.links.values()) * graph.period_s
    rows = min(ring_ticks, _MAX_RING_BYTES // (8 * len(program.signals) + 64))
    frames = min(
        math.ceil(ring_ticks * frames_per_tick * (1 if rig.realtime else 4)) + 4096, _MAX_RING_BYTES // FRAME_BYTES
    )
    # Each frame can replace a few of a drive's values, or all of a sensor's.
    values_per_frame = max([2, *(len(sensor.blocks().signals) for sensor in graph.parts.sensors.values())])
    samples = min(frames * values_per_frame, _MAX_RING_BYTES // Sample.dtype.itemsize) if program.sampled_signals else 1
    return program.build(
        ring_rows=rows, ring_frames=frames, ring_samples=samples, duration_ticks=scenario.ticks, **settings
    )
