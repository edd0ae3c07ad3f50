"""Runs the tick against the clock in the engine process, with a standby in this process to stop the rig if it dies."""

import math
import os
import pickle
import time
from collections.abc import Mapping
from contextlib import suppress

from twinrig.graph.axis.stop_sequence import StopOutcome
from twinrig.graph.pipeline import GraphIndex
from twinrig.loop.instance import Instance
from twinrig.loop.layout import Phase, Trip
from twinrig.loop.procedure import Procedure, Result
from twinrig.loop.tick import FOREVER
from twinrig.record.events import EmulatorTiming, EngineLaunched
from twinrig.runner.executors.base import Executor
from twinrig.runner.executors.standby import AxisStop, build_standby, stops_of
from twinrig.runner.executors.supervisor import Supervisor, engine_settings
from twinrig.runner.labgrid.lease import LeaseWatch
from twinrig.runner.probe_session import ProbeSession
from twinrig.runner.procedure_scheduler import Task
from twinrig.util.errors import Blocked
from twinrig.util.reason_codes import ReasonCode

_RING_S = 30.0  # how long a test may hold the GIL before rows are lost
_FLUSH_PERIOD_S = 0.05
_BUSY_POLL_S, _IDLE_POLL_S = 0.001, 0.005
_REOPEN_TIMEOUT_S, _REOPEN_RETRY_S = 3.0, 0.05


class RealtimeExecutor(Executor):
    supervisor: Supervisor  # set by `start`
    _flushed_at_s = 0.0
    _lease_watch: LeaseWatch | None = None
    _emulator_timing: EmulatorTiming | None = None

    def _build_instance(self) -> Instance:
        graph = self._graph
        stop_s = max((2 * axis.stop.rest_within for axis in graph.parts.axes.values()), default=1.0)
        ring_ticks = math.ceil(min(_RING_S, graph.scenario.keys.duration + stop_s) / graph.period_s)
        settings = engine_settings(graph.rig.keys.timing.max_gap, graph.scenario.period_ns)
        return self._build_with_rings(ring_ticks, **settings)

    def start(self) -> None:
        rig, resources = self._graph.rig, self.resources
        ports, emulator = self.ports.open_ports, self.ports.emulator
        standby, self._standby_parts = build_standby(rig, self._graph.parts.armed_axes, ports)
        # The engine holds the locks too, so that the rig stays locked until both processes are gone.
        assert resources.rig_lock
        locks, stop_flags = resources.rig_lock.locks, resources.rig_lock.stop_flags
        if lease := resources.lease:
            locks, stop_flags = [*locks, lease.files.users], [*stop_flags, lease.files.lost]
            self._lease_watch = LeaseWatch(lease, self.instance, self._writer)
            resources.callback(self._lease_watch.end)
        inherited = [*(port.descriptor for port in ports.values()), *locks, *stop_flags]
        inherited += [emulator.process.keep_alive_pipe] if emulator else []
        self.supervisor = Supervisor(self.instance, standby, inherited, rig.keys.timing.max_gap)
        resources.callback(self.supervisor.end)
        self.ports.start_emulators()
        granted = self.supervisor.launch(stop_flags, pickle.dumps(self._shutdown))
        processes = {"supervisor": os.getpid(), "engine": self.supervisor.engine.pid}
        processes |= {"emulator": emulator.process.pid} if emulator else {}
        self._writer.add_event(EngineLaunched(**granted, processes=processes))

    def step(self, max_ticks: int = 1) -> None:
        self.instance.header.sequencer_beat += 1
        time.sleep(_BUSY_POLL_S if self.procedures.is_busy else _IDLE_POLL_S)
        self._read_emulator_timing()
        self.procedures.poll()
        if time.monotonic() - self._flushed_at_s >= _FLUSH_PERIOD_S:
            self._flush()
            self._flushed_at_s = time.monotonic()

    @property
    def has_ended(self) -> bool:
        return self.supervisor.has_ended

    def has_reached(self, phase: Phase) -> bool:
        return super().has_reached(phase) or self.supervisor.took_over

    def obey_earlier_operator_stop(self) -> None:
        assert self.resources.rig_lock
        if self.resources.rig_lock.was_stopped_since(self._options.began_ns):
            self.instance.request_stop(Trip.OPERATOR)
            self.step_until(Phase.STOPPING)

    def read_stop_row(self, row: str) -> float:
        return max(instance[row] for instance in self._instances_with(row))

    def write_stop_row(self, row: str, value: float) -> None:
        for instance in self._instances_with(row):
            instance[row] = value

    def run_after_stop(self, procedures: Mapping[str, Procedure[Result]]) -> dict[str, Task[Result]]:
        if not (procedures and self.has_reached(Phase.CLOSED)):
            return super().run_after_stop(procedures)
        probe = ProbeSession(self._graph.rig, procedures)  # the engine is gone, so this thread ticks the links
        probe.attach(self.ports.open_ports)
        return probe.run_all(procedures)

    def confirm_stop_and_close_record(self) -> None:
        stops = stops_of(self.instance, self._graph.parts.armed_axes)
        if self.supervisor.took_over:
            self._writer.add_abort(ReasonCode.PROCESS_LOST, self.supervisor.describe_takeover())
            stops = self._record_standby(self.supervisor.standby, self._standby_parts)
        if disconnected := [name for name, stop in stops.items() if stop.outcome == StopOutcome.PORT_LOST]:
            stops |= self._reconnect_and_stop(disconnected)
        self._end_actions(stops)
        is_lease_lost = bool(self._lease_watch and self._lease_watch.end())
        self._shutdown.close(self.instance, self._writer, stops, is_lease_lost, self._emulator_timing)

    def _instances_with(self, row: str) -> list[Instance]:
        return [instance for instance in (self.instance, self.supervisor.standby) if row in instance.compiled.rows]

    def _read_emulator_timing(self) -> None:
        """Only the emulator's lateness during the scenario counts."""
        if self.ports.emulator and self.instance.phase <= Phase.RUNNING:
            header = self.ports.emulator.instance.header
            if self.instance.phase == Phase.SETUP:
                header.periods_lost = header.longest_gap_ns = 0
            self._emulator_timing = EmulatorTiming(missed=header.periods_lost, gap_s=header.longest_gap_ns / 1e9)

    def _record_standby(self, standby: Instance, standby_parts: GraphIndex) -> dict[str, AxisStop]:
        """Add a standby's frames to the record, on this run's clock, and return the results of its stop."""
        frames = standby.frames.take()
        for name in ("time_ns", "due_ns"):
            frames[name] += standby.header.origin_ns - self.instance.header.origin_ns
        numbers = [self._graph.parts.links[name].number for name in standby_parts.links]
        frames["link"] = [numbers[link] for link in frames["link"]]
        self._writer.append(standby.rows.take()[:0], frames)
        return stops_of(standby, standby_parts.axes)

    def _reconnect_and_stop(self, axes: list[str]) -> dict[str, AxisStop]:
        """Wait briefly for lost ports to return, as after a loose USB plug, and stop their axes again."""
        rig, deadline_s = self._graph.rig, time.monotonic() + _REOPEN_TIMEOUT_S
        missing = set(rig.links_of(axes))
        while missing and time.monotonic() < deadline_s:
            time.sleep(_REOPEN_RETRY_S)
            for name in list(missing):
                with suppress(Blocked):
                    self.ports.open(name)
                    missing.remove(name)
        standby, standby_parts = build_standby(rig, axes, self.ports.open_ports)
        for rows in (self._graph.parts.rows[axis] for axis in axes):
            for row in (rows.brake_engaged, rows.keeps_limits):
                standby[row] = self.read_stop_row(row)
        standby.run(FOREVER)
        return self._record_standby(standby, standby_parts)
