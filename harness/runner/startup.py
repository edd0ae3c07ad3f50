"""Brings a run's devices from open ports to where they may move.

Leaves drives to a controller outside, and waits for it.
"""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Mapping

from twinrig.graph.build import RunGraph
from twinrig.graph.external.modes import OPEN, external_of
from twinrig.graph.pipeline import GraphIndex
from twinrig.graph.validation import describe_blinding
from twinrig.loop.axis import Activity
from twinrig.loop.instance import Instance
from twinrig.loop.io.stream import Port
from twinrig.loop.layout import Phase
from twinrig.loop.procedure import DeviceError, Procedure, Until
from twinrig.models.policies.external import External
from twinrig.record.writer import RunWriter
from twinrig.runner.actions.scheduler import ENDED, Acting
from twinrig.runner.arming import ArmingSequence, await_sensor
from twinrig.runner.messages import NOT_AS_REQUIRED
from twinrig.runner.options import Options
from twinrig.runner.procedure_scheduler import ProcedureScheduler
from twinrig.runner.resources import Stage
from twinrig.schema.rig import Rig
from twinrig.sdk.driver import DeviceIdentity
from twinrig.sdk.link import SOURCES, Source
from twinrig.util.errors import Blocked
from twinrig.util.reason_codes import ReasonCode

HOW_TO_BE_HEARD = "Check the wiring, the bit rate and its address. A CANopen node must be heard being started."


def open_to_controller(instance: Instance, parts: GraphIndex) -> None:
    instance.request_value(OPEN, 1)  # first, or a gateway would send a setpoint of its own
    for name in parts.external_axes:
        instance.request_value(f"{name}:watched", 1)
        if name in parts.powered:  # so that a stop brakes
            instance.request_value(f"{name}:requested_activity", Activity.COMMAND)


def _place_of(rig: Rig, link: str, offered: Mapping[str, str]) -> str:
    return offered.get(link) or rig.links[link].port_name or link


def announce(rig: Rig, parts: GraphIndex, external: External, offered: Mapping[str, str]) -> None:
    """On stderr, since the user may have to start the controller by hand, on a port that has only now been made."""
    for link in dict.fromkeys(filter(None, (parts.axes[name].controller_link for name in parts.external_axes))):
        words = f"Waiting up to {external.wait:g} s" if external.wait else "Ready"
        words += f" for the controller on {_place_of(rig, link, offered)} ({rig.links[link].interface})."
        with contextlib.suppress(OSError):
            print("\r\x1b[K" * sys.stderr.isatty() + words, file=sys.stderr, flush=True)  # over a status line


def await_controller(
    scheduler: ProcedureScheduler, rig: Rig, name: str, external: External | None, offered: Mapping[str, str]
) -> Procedure[None]:
    axis, wait_s = scheduler.parts.axes[name], (external or External()).wait
    place = _place_of(rig, axis.controller_link or str(axis.link), offered)
    if wait_s and axis.role == "observed":
        if not (yield Until(lambda: math.isfinite(scheduler[f"{name}.age"]), wait_s)):
            raise DeviceError(f"no readback was heard on {place} in {wait_s:g} s. {HOW_TO_BE_HEARD}")
    elif wait_s and not (yield Until(lambda: scheduler[f"{name}.command.count"] > 0, wait_s)):
        fix = "Start its controller, or raise policy.wait." if rig.realtime else "A controller needs real time."
        port = scheduler.parts.links[str(axis.controller_link)].port
        if port and (count := int(scheduler.instance.view(port, Port).received)):
            fix = f"None of the {count} frames there was one. Check the axis's driver and address."
        raise DeviceError(f"no command for it was heard on {place} in {wait_s:g} s. {fix}")


class Opening:
    """Each step raises Blocked."""

    def __init__(
        self,
        graph: RunGraph,
        options: Options,
        stage: Stage,
        writer: RunWriter,
        armings: Mapping[str, ArmingSequence],
        acting: Acting,
    ) -> None:
        self._graph, self._options, self._stage, self._writer = graph, options, stage, writer
        self._armings, self._acting, self._scheduler = armings, acting, stage.scheduler
        self._real = [name for name, axis in graph.parts.axes.items() if axis.needs_arming and axis.is_controlled]
        self.serial_numbers: dict[str, str | None] = {}

    def identify(self) -> None:
        parts, ports = self._graph.parts, self._stage.connections.ports
        for name in (name for name in parts.axes if parts.axes[name].role == "served"):
            self._writer.event("identified", axis=name, source="emulated")
        for name, member in parts.members.items():
            if name not in self._real and not getattr(member, "controller_link", None):
                port = ports.get(parts.link_of(name).name)
                self._admit_source(name, port.source if port else "simulated")
        if external_of(self._graph.scenario):  # it is as real as the wire that leads to it
            heard = [parts.axes[name] for name in parts.external_axes if name in parts.modes]
            sources = [ports[axis.controller_link or str(axis.link)].source for axis in heard]
            self._admit_source("policy", min(sources, key=SOURCES.index))
        self._all({name: await_sensor(self._scheduler, name) for name in parts.sensors if parts.link_of(name).port})
        for name, identity in self._all({name: self._armings[name].identify() for name in self._real}).items():
            self._admit(name, identity)
        self._writer.write_progress()

    def arm(self) -> list[str]:
        """Returns the axes that it has armed."""
        stage, armings, brakes = self._stage, self._armings, self._acting.brakes
        stage.heed_earlier_stop()
        modes = self._graph.parts.modes
        driven = [name for name in self._real if name in modes and not stage.has_reached(Phase.STOPPING)]
        self._all({name: armings[name].check_errors() for name in driven})
        for name in driven:
            try:
                stage.marks.mark(name, f"the stop of the run {self._writer.path} was not confirmed")
            except OSError as error:
                raise Blocked(f"the rig cannot be marked as in use: {error}. Free some space.") from error
        self._all({name: brakes.engage_before_arming(name) for name in brakes.axes})
        for name, proved in self._all({name: armings[name].arm() for name in driven}).items():
            stage.set_stop_row(f"{name}:keeps_limits", 0.0)
            self._writer.event("armed", axis=name, watchdog_proved=proved)
            if restored := armings[name].restored_left_over:
                self._writer.event("note", text=f"restored on {name}, after an earlier crash: {', '.join(restored)}")
        for name, values in self._all({name: armings[name].parameters.snapshot() for name in self._real}).items():
            if values:
                self._writer.event("parameters", axis=name, values=values)
        stage.heed_earlier_stop()
        self._all({name: brakes.release(name) for name in brakes.axes})
        return driven

    def leave_to_controller(self) -> None:
        """Until now its frames went nowhere."""
        parts, connections = self._graph.parts, self._stage.connections
        external = external_of(self._graph.scenario)
        served = [name for name in parts.external_axes if parts.axes[name].role == "served"]
        self._all({name: self._armings[name].configure_emulated() for name in served})
        self._all(
            {name: self._armings[name].release_to_external() for name in parts.external_axes if name in parts.powered}
        )
        if self._stage.has_reached(Phase.STOPPING):
            return
        self._writer.event("opened", ports=connections.offered)
        open_to_controller(self._stage.instance, parts)
        if external and self._graph.rig.realtime:
            announce(self._graph.rig, parts, external, connections.offered)
        if external and external.start:
            self._acting.begin(external.start)
        rig, offered = self._graph.rig, connections.offered
        self._all(
            {name: await_controller(self._scheduler, rig, name, external, offered) for name in parts.external_axes},
            only=True,
        )

    def _all(self, procedures: Mapping[str, Procedure[object]], *, only: bool = False) -> dict[str, object]:
        """Side by side, so that one axis's watchdog is fed while another arms. With `only`, other tasks go on."""
        tasks = {name: self._scheduler.add(procedure, name) for name, procedure in procedures.items()}
        while not self._stage.has_reached(Phase.STOPPING) and (
            not all(task.done for task in tasks.values()) if only else self._scheduler.is_busy
        ):
            self._stage.step()
            if refusals := [task.refusal for task in tasks.values() if task.refusal]:
                raise Blocked("\n".join(refusals))
        if not only:
            self._scheduler.cancel_all(ENDED)
        return {name: task.result for name, task in tasks.items() if not task.refusal}

    def _admit(self, name: str, identity: object) -> None:
        assert isinstance(identity, DeviceIdentity)
        self.serial_numbers[name] = identity.serial_number
        port = self._stage.connections.ports[self._graph.parts.link_of(name).name]
        self._admit_source(name, "emulated" if identity.is_emulator else port.source, **dataclasses.asdict(identity))
        if not identity.streams_feedback and (blinding := self._graph.blinding_fault(name)):
            raise Blocked(f"the fault {blinding[0].fault.label} {describe_blinding(name, blinding[1])}")

    def _admit_source(self, name: str, source: Source, **identity: object) -> None:
        self._writer.event("identified", axis=name, source=source, **identity)
        if self._options.require and source != self._options.require:
            raise Blocked(f"{name} is {source}, {NOT_AS_REQUIRED}", ReasonCode.HARDWARE_REQUIRED)
