"""The steps from open ports to the scenario's first tick. Each raises Blocked if a device is not ready."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Mapping

from twinrig.graph.build import RunGraph
from twinrig.graph.external.modes import OPEN, external_of
from twinrig.graph.plant.wiring import joint_start_position
from twinrig.graph.validation import describe_blocked_polls
from twinrig.loop.axis import Activity, Mode
from twinrig.loop.io.stream import Port
from twinrig.loop.layout import Phase
from twinrig.loop.procedure import DeviceError, Procedure, Result, Until
from twinrig.models.policies.external import External
from twinrig.record.events import AxisArmed, DeviceIdentified, ParametersRead, PortsOffered
from twinrig.record.writer import RunWriter
from twinrig.runner.actions.scheduler import ActionScheduler
from twinrig.runner.arming import ArmingSequence, Barrier
from twinrig.runner.authority_service import AuthorityService
from twinrig.runner.executors.base import Executor
from twinrig.runner.executors.ports import controller_links
from twinrig.runner.messages import HARDWARE_REQUIRED, NO_FEEDBACK_FIX, RUN_ENDED_FIRST
from twinrig.runner.options import Options
from twinrig.runner.results import store_devices
from twinrig.sdk.bus import BusDriver
from twinrig.sdk.driver import DeviceIdentity
from twinrig.sdk.link import SOURCES
from twinrig.util.errors import Blocked
from twinrig.util.reason_codes import ReasonCode


class Startup:
    def __init__(
        self,
        graph: RunGraph,
        options: Options,
        writer: RunWriter,
        executor: Executor,
        armings: Mapping[str, ArmingSequence],
        actions: ActionScheduler,
    ) -> None:
        self._graph, self._parts, self._options, self._writer = graph, graph.parts, options, writer
        self._executor, self._procedures = executor, executor.procedures
        self._armings, self._actions = armings, actions
        self._external = external_of(graph.scenario)
        self._drives = [name for name, axis in graph.parts.axes.items() if axis.needs_arming and axis.is_controlled]
        self._armed: list[str] = []
        self._serial_numbers: dict[str, str | None] = {}

    def identify_devices(self) -> None:
        """Record each device and its source. Only read-only queries are sent."""
        parts, ports = self._parts, self._executor.ports.open_ports
        for name in filter(self._graph.rig.is_served, parts.members):
            self._writer.add_event(DeviceIdentified(axis=name, source="emulated"))
        for name, member in parts.axes.items():
            if name not in self._drives and not member.controller_link:
                port = ports.get(parts.link_of(name).name)
                self._record_source(DeviceIdentified(axis=name, source=port.source if port else "simulated"))
        if self._external:  # the controller has the source of the link that leads to it
            commanded = [parts.axes[name] for name in parts.external_axes if name in parts.modes]
            sources = [ports[axis.controller_link or str(axis.link)].source for axis in commanded]
            self._record_source(DeviceIdentified(axis="policy", source=min(sources, key=SOURCES.index)))
        sensors = self._executor.resources.sensors
        for device in sensors.new_identities():
            self._record_source(device)
        self._run_all({name: sensors.await_first_sample(self._procedures, name) for name in sensors.awaited})
        for device in sensors.new_identities():  # an instrument is known only once it has replied
            self._record_source(device)
        for name, identity in self._run_all({name: self._armings[name].identify() for name in self._drives}).items():
            self._record_drive(name, identity)
        store_devices(self._writer)

    def arm_axes(self) -> None:
        """Configure and enable each commanded drive, test its watchdog, and release its holding brake."""
        executor, armings, brakes = self._executor, self._armings, self._actions.brakes
        executor.obey_earlier_operator_stop()
        if not executor.has_reached(Phase.STOPPING):
            executor.resources.sensors.enforce_limits(self._procedures)
            self._armed = [name for name in self._drives if name in self._parts.modes]
        self._run_all({name: armings[name].check_errors() for name in self._armed})
        for name in self._armed:
            try:
                executor.resources.unconfirmed_stops.mark(
                    name, f"the stop of the run {self._writer.path} was not confirmed"
                )
            except OSError as error:
                raise Blocked(f"the rig cannot be marked as in use: {error}. Free some space.") from error
        self._run_all({name: brakes.engage_before_arming(name) for name in brakes.axes})
        sharing = [name for name in self._armed if self._shares_watchdog(name)]
        together = dict.fromkeys(sharing, Barrier(self._procedures, len(sharing)))
        for name, is_verified in self._run_all(
            {name: armings[name].arm(together.get(name)) for name in self._armed}
        ).items():
            executor.write_stop_row(self._parts.rows[name].keeps_limits, 0.0)
            self._writer.add_event(AxisArmed(axis=name, watchdog_verified=is_verified))
            if restored := armings[name].restored_after_crash:
                self._writer.add_note(f"restored on {name}, after an earlier crash: {', '.join(restored)}")
        for name, values in self._run_all({name: armings[name].parameters.snapshot() for name in self._drives}).items():
            if values:
                self._writer.add_event(ParametersRead(axis=name, values=values))
        executor.obey_earlier_operator_stop()
        self._run_all({name: brakes.release(name) for name in brakes.axes})

    def move_to_start(self) -> None:
        """Move the armed axes to the scenario's starting pose, if it has one. None moves unless all may."""
        rig = self._graph.rig
        for name in rig.plant.real if rig.plant and not self._executor.has_reached(Phase.STOPPING) else ():
            if name in self._armed and name not in rig.start_positions:
                self._armings[name].check_position(joint_start_position(rig, name))
        if not (start := self._graph.scenario.keys.start):
            return
        poses = {name: pose for name, pose in self._graph.rig.start_positions.items() if name in self._armed}
        armings = self._armings
        self._run_all({name: armings[name].check_approach(pose, start.within) for name, pose in poses.items()})
        self._run_all(
            {
                name: armings[name].approach(pose, start.within, start.tolerance_of(self._graph.rig, name))
                for name, pose in poses.items()
            }
        )

    def release_to_external_controller(self) -> None:
        """Start forwarding the external controller's frames, if there is one, and wait for its first command."""
        parts, instance = self._parts, self._executor.instance
        if not parts.external_axes:
            return
        powered = [name for name in parts.external_axes if name in parts.armed_axes]
        self._run_all({name: self._armings[name].configure_emulated() for name in self._served_axes})
        self._run_all({name: self._armings[name].release_to_external() for name in powered})
        if self._executor.has_reached(Phase.STOPPING):
            return
        self._writer.add_event(PortsOffered(ports=self._executor.ports.offered))
        instance.request_value(OPEN, 1)  # first, or a gateway would send a setpoint of its own
        for name in parts.external_axes:
            instance.request_value(parts.rows[name].watched, 1)
            if name in powered:  # so that a stop brakes it
                instance.request_value(parts.rows[name].requested_activity, Activity.COMMAND)
        if self._external and self._graph.rig.realtime:
            self._announce_ports(self._external)
        if self._external and self._external.start:
            self._actions.start(self._external.start)
        self._run_all({name: self._await_controller(name) for name in parts.external_axes}, leave_others=True)

    def start_scenario(self, authority: AuthorityService | None) -> None:
        """Return in the scenario's first tick, unless the run is stopped before it."""
        executor, instance = self._executor, self._executor.instance
        if any(part.has_own_rate for part in self._graph.binding.components):
            self._hold_positions()
        if authority:
            authority.start(instance, self._serial_numbers)
            while instance.has_pending_requests and not executor.has_reached(Phase.STOPPING):
                executor.step()  # or a tick that has just read its requests could start without these
        instance.header.start_request = 1
        executor.step_until(Phase.RUNNING)

    @property
    def _served_axes(self) -> list[str]:
        return [name for name, axis in self._parts.axes.items() if axis.role == "served"]

    def _shares_watchdog(self, name: str) -> bool:
        """Whether the axis's watchdog is tested together with others': it is one of a robot's, or they share it."""
        axis = self._parts.axes[name]
        is_of_robot = name in self._graph.rig.joints or any(name in one for one in self._graph.rig.keys.groups.values())
        return is_of_robot or (isinstance(axis, BusDriver) and axis.shares_watchdog)

    def _hold_positions(self) -> None:
        """Command each position-controlled axis to stay where it is, until the policy first answers."""
        instance = self._executor.instance
        for name in (name for name in self._armed if self._parts.modes[name] >= Mode.POSITION):
            for signal in {f"{name}.command.position", f"{name}.proposed.position"} & instance.compiled.rows.keys():
                instance.request_value(signal, self._procedures[f"{name}.position"])

    def _run_all(self, procedures: Mapping[str, Procedure[Result]], *, leave_others: bool = False) -> dict[str, Result]:
        """Run one procedure for each device concurrently, so that one axis's watchdog is fed while another arms."""
        scheduler = self._procedures
        tasks = {name: scheduler.add(procedure, name) for name, procedure in procedures.items()}

        def is_busy() -> bool:
            return not all(task.done for task in tasks.values()) if leave_others else scheduler.is_busy

        while not self._executor.has_reached(Phase.STOPPING) and is_busy():
            self._executor.step()
            if errors := [task.error for task in tasks.values() if task.error]:
                raise Blocked("\n".join(errors))
        if not leave_others:
            scheduler.cancel_all(RUN_ENDED_FIRST)
        return {name: task.result for name, task in tasks.items() if task.done and not task.error}

    def _record_drive(self, name: str, identity: DeviceIdentity) -> None:
        self._serial_numbers[name] = identity.serial_number
        port = self._executor.ports.open_ports[self._parts.link_of(name).name]
        source = "emulated" if identity.is_emulator else port.source
        self._record_source(DeviceIdentified(axis=name, source=source, **dataclasses.asdict(identity)))
        if not identity.streams_feedback and (blocking := self._graph.poll_blocking_fault(name)):
            placed, silence_s = blocking
            raise Blocked(f"the fault {placed.fault.label} {describe_blocked_polls(name, silence_s)}")

    def _record_source(self, device: DeviceIdentified) -> None:
        self._writer.add_event(device)
        if self._options.require and device.source != self._options.require:
            raise Blocked(f"{device.axis} is {device.source}, {HARDWARE_REQUIRED}", ReasonCode.HARDWARE_REQUIRED)

    def _port_name(self, link: str) -> str:
        return self._executor.ports.offered.get(link) or self._graph.rig.links[link].port_name or link

    def _announce_ports(self, external: External) -> None:
        """The user may have to start the controller by hand, on a port that has only just been created."""
        for link in controller_links(self._graph.rig, self._parts):
            status = f"Waiting up to {external.wait:g} s" if external.wait else "Ready"
            line = f"{status} for the controller on {self._port_name(link)} ({self._graph.rig.links[link].interface})."
            with contextlib.suppress(OSError):
                print("\r\x1b[K" * sys.stderr.isatty() + line, file=sys.stderr, flush=True)  # over a status line

    def _await_controller(self, name: str) -> Procedure[None]:
        axis, signals, wait_s = self._parts.axes[name], self._procedures, (self._external or External()).wait
        port_name = self._port_name(axis.controller_link or str(axis.link))
        if not wait_s:
            return
        if axis.role == "observed":
            if not (yield Until(lambda: math.isfinite(signals[f"{name}.age"]), wait_s)):
                raise DeviceError(f"no feedback was received on {port_name} in {wait_s:g} s. {NO_FEEDBACK_FIX}")
        elif not (yield Until(lambda: signals[f"{name}.command.count"] > 0, wait_s)):
            is_realtime = self._graph.rig.realtime
            fix = "Start its controller, or raise policy.wait." if is_realtime else "A controller needs real time."
            port = self._parts.links[str(axis.controller_link)].port
            if port and (count := self._executor.instance.view(port, Port).received):
                fix = f"None of the {count} frames received was a command for it. Check the axis's driver and address."
            raise DeviceError(f"no command for it was received on {port_name} in {wait_s:g} s. {fix}")
